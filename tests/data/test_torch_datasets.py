import random
import tracemalloc
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms

from blackbox_audit.data.arrays import build_dataset_from_arrays
from blackbox_audit.data.selection import select_images
from blackbox_audit.errors import AuditError

pytestmark = pytest.mark.filterwarnings("error", "ignore:This DataLoader will create")

IMAGES = torch.randint(256, (37, 3, 16, 20), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(37) % 3
TENSOR_DATASET = TensorDataset(IMAGES / 255, LABELS)


class MapDataset(data.Dataset):
    def __init__(self, build_item, length=37):
        self.build_item, self.length, self.read_count = build_item, length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read_count += 1
        return self.build_item(index)


class StreamDataset(data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def build_pil_image(index):
    return Image.fromarray(IMAGES[index].permute(1, 2, 0).numpy())


def collate_to_dict(items):
    images, labels = zip(*items, strict=True)
    return {"pixel_values": torch.stack([transforms.ToTensor()(image) for image in images]), "labels": list(labels)}


def build_dataset(source, **options):
    return build_dataset_from_arrays(source, None, source, **options)


PIL_DATASET = MapDataset(lambda index: (build_pil_image(index), index % 3))
SOURCES = {
    "float tensors": TENSOR_DATASET,
    "float16 tensors": TensorDataset((IMAGES / 255).half(), LABELS),
    "bfloat16 tensors": TensorDataset((IMAGES / 255).bfloat16(), LABELS),
    "one-hot labels": TensorDataset(IMAGES, torch.eye(3)[LABELS]),
    "PIL": PIL_DATASET,
    "channels last, array labels": MapDataset(lambda i: (np.asarray(build_pil_image(i)), np.array([i % 3]))),
    "extra field": MapDataset(lambda index: (IMAGES[index], index % 3, "path.png")),
    "dict": MapDataset(lambda index: {"img": build_pil_image(index), "label": index % 3}),
    "nested lists": MapDataset(lambda index: {"pixel_values": (IMAGES[index] / 255).tolist(), "labels": index % 3}),
    "batch axis": MapDataset(lambda index: {"pixel_values": IMAGES[index : index + 1], "label": index % 3}),
    "list": list(zip(IMAGES, LABELS, strict=True)),
    "iterable": StreamDataset(TENSOR_DATASET),
    "shuffle, drop_last": DataLoader(TENSOR_DATASET, 8, shuffle=True, drop_last=True),
    "iterable, drop_last": DataLoader(StreamDataset(TENSOR_DATASET), 8, drop_last=True),
    "unsharded iterable, workers": DataLoader(StreamDataset(TENSOR_DATASET), 8, num_workers=2),
    "weighted": DataLoader(TENSOR_DATASET, 8, sampler=data.WeightedRandomSampler([1.0] * 37, 37)),
    "distributed": DataLoader(TENSOR_DATASET, 8, sampler=data.DistributedSampler(TENSOR_DATASET, 2, 1)),
    "collate_fn": DataLoader(PIL_DATASET, 8, shuffle=True, collate_fn=collate_to_dict),
    "batch items": DataLoader(StreamDataset(DataLoader(TENSOR_DATASET, 8)), batch_size=None),
    "worker": DataLoader(TENSOR_DATASET, 8, shuffle=True, num_workers=1, multiprocessing_context="fork"),
}


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("source_name", SOURCES)
def test_source_yields_all_images_as_uint8_in_dataset_order(source_name):
    dataset = build_dataset(SOURCES[source_name])
    for images, labels in ((dataset.train_images, dataset.train_labels), (dataset.test_images, dataset.test_labels)):
        assert images.dtype == torch.uint8
        assert torch.equal(images, IMAGES)
        assert torch.equal(labels, LABELS)


@pytest.mark.parametrize(
    "options",
    [{"sampler": data.SubsetRandomSampler([9, 2, 4])}, {"sampler": [9, 2, 4]}, {"batch_sampler": [[9, 2], [4]]}],
)
def test_sampler_restricts_the_split_to_its_indices(options):
    assert torch.equal(build_dataset(DataLoader(TENSOR_DATASET, **options)).test_images, IMAGES[[9, 2, 4]])


def test_random_transforms_are_reproducible_and_preserve_global_rng_state():
    def build_item(index):
        return IMAGES[index] / 255 * random.random() * np.random.rand() * torch.rand(()), index % 3

    def seed_rngs(seed):
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)

    digests = set()
    for seed in (1, 2):
        seed_rngs(seed)
        expected_image, _ = build_item(0)
        seed_rngs(seed)
        digests.add(build_dataset(DataLoader(MapDataset(build_item), 8, shuffle=True)).digest)
        assert torch.equal(build_item(0)[0], expected_image)
    assert len(digests) == 1


def test_one_off_grid_image_makes_only_its_split_float32():
    images = IMAGES / 255
    images[20, 0, 0, 0] = 0.5
    dataset = build_dataset_from_arrays(TENSOR_DATASET, None, TensorDataset(images, LABELS))
    assert dataset.train_images.dtype == torch.uint8
    assert torch.equal(dataset.test_images, images)


@pytest.mark.parametrize("modes", [("L", "RGB", "CMYK", "P", "RGBA"), ("RGB", "L", "1")])
def test_mixed_pil_modes_are_converted_to_rgb(modes):
    images = [build_pil_image(index).convert(mode) for index, mode in enumerate(modes)]
    expected = torch.stack([transforms.PILToTensor()(image.convert("RGB")) for image in images])
    assert torch.equal(build_dataset(images, test_labels=LABELS[: len(modes)]).test_images, expected)


@pytest.mark.parametrize("convert_image", [lambda image: image, np.asarray, transforms.ToTensor()])
def test_image_size_matches_torchvision_evaluation_transform(convert_image):
    images = [build_pil_image(0).resize(size) for size in ((50, 37), (33, 91), (8, 9), (24, 24), (1500, 30))]
    transform = transforms.Compose([transforms.Resize(24), transforms.CenterCrop(24), transforms.PILToTensor()])
    dataset = build_dataset([convert_image(image) for image in images], test_labels=LABELS[:5], image_size=(24, 24))
    assert torch.equal(dataset.test_images, torch.stack([transform(image) for image in images]))


def test_class_names_are_read_from_dataset_attributes():
    source = TensorDataset(IMAGES, LABELS)
    source.classes = ["cat", ("dog", "hound"), "fox", "owl"]
    assert build_dataset(DataLoader(Subset(source, range(9)))).class_names == ("cat", "dog", "fox", "owl")
    assert build_dataset(source, class_names=list("abc")).class_names == ("a", "b", "c")
    assert build_dataset(source, num_classes=10).num_classes == 10
    source = MapDataset(lambda index: {"image": IMAGES[index], "label": index % 3})
    source.features = {"image": None, "label": SimpleNamespace(names=list("xyz"))}
    assert build_dataset(source).class_names == ("x", "y", "z")


def test_attacker_item_labels_of_other_classes_are_dropped():
    test_set, other_set = TensorDataset(IMAGES, LABELS), TensorDataset(IMAGES, LABELS)
    test_set.classes, other_set.classes = list("abc"), list("xyz")
    for attacker_set in (other_set, TensorDataset(IMAGES, LABELS * 0 - 1), TensorDataset(IMAGES, LABELS + 50)):
        dataset = build_dataset_from_arrays(attacker_set, None, test_set)
        assert dataset.train_labels is None
        assert dataset.class_names == ("a", "b", "c")


def test_max_attacker_images_reads_only_the_images_that_a_run_selects(build_config):
    config = build_config({"dataset.root": "unused", "eps": 0.1}, dataset="custom")
    source = MapDataset(lambda index: IMAGES[index])
    sampled_dataset = build_dataset_from_arrays(source, LABELS, IMAGES, LABELS, max_attacker_images=10)
    assert source.read_count == 10
    actual = select_images(sampled_dataset, config).dataset
    expected = select_images(build_dataset_from_arrays(IMAGES, LABELS, IMAGES, LABELS), config).dataset
    assert torch.equal(actual.train_images, expected.train_images[:10])
    assert torch.equal(actual.train_labels, expected.train_labels[:10])


@pytest.mark.parametrize("labels", [None, torch.arange(500)])
def test_max_attacker_images_samples_a_prefix_of_an_infinite_iterable(labels):
    source = StreamDataset((torch.full((3, 16, 20), index), index) for index in count())
    dataset = build_dataset_from_arrays(source, labels, IMAGES, LABELS, max_attacker_images=20)
    assert dataset.train_images[:, 0, 0, 0].tolist() == dataset.train_labels.tolist()
    assert len(dataset.train_labels.unique()) == 20
    assert 60 < dataset.train_labels.float().mean() < 140  # The mean of a uniform sample of range(200).


def test_peak_memory_equals_the_uint8_size():
    image = np.full((3, 128, 128), 0.2, np.float32)
    items = [(image, index % 2) for index in range(300)]
    tracemalloc.start()
    try:
        dataset = build_dataset_from_arrays(image[None], None, items)
        _, peak_byte_count = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert dataset.test_images.nbytes == 300 * image.size <= peak_byte_count < 1.25 * 300 * image.size


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (TensorDataset(IMAGES / 127.5 - 1, LABELS), r"test_images: .*\[0, 1\].*floats from -1.0.*normalization"),
        ([(IMAGES[0], 0), (IMAGES[1, :, :, :18], 1)], "16x20 and 16x18.*dataset.image_size"),
        (TensorDataset(IMAGES), "test_labels is required"),
        (IMAGES, "test_labels is required"),
        ([{"photo": IMAGES[0]}], r"pixel_values.*got \['photo'\]"),
        ([(IMAGES[0], "cat")], "test_images labels: .*text"),
        ({"train": TENSOR_DATASET}, "one split.*train"),
        ([], "no images"),
        (StreamDataset([]), "no images"),
        (None, "got NoneType"),
        (MapDataset(lambda index: IMAGES[0], 3_000_000), "2,000,000"),
    ],
)
def test_invalid_source_error_names_the_cause(source, message):
    with pytest.raises(AuditError, match=message):
        build_dataset(source)
