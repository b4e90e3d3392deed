import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset
from torchvision.transforms.functional import pil_to_tensor

from blackbox_audit.config.dataset import DatasetConfig
from blackbox_audit.data import selection
from blackbox_audit.data.arrays import build_dataset_from_arrays
from blackbox_audit.data.selection import load_dataset, select_images
from blackbox_audit.errors import AuditError


@pytest.mark.parametrize(("split", "train_count"), [("test", 768), ("validation", 668)])
def test_builtin_dataset_selection_shares_memory(load_small_dataset, build_config, split, train_count):
    dataset = load_small_dataset("fmnist")
    result = select_images(dataset, build_config({"dataset.split": split}))
    source_images = dataset.test_images if split == "test" else dataset.train_images
    assert torch.equal(result.dataset.train_images, dataset.train_images[:train_count])
    assert torch.equal(result.dataset.test_images, source_images[result.test_indices])
    assert result.dataset.train_images.data_ptr() == dataset.train_images.data_ptr()
    assert result.dataset.test_images.data_ptr() == source_images[result.test_indices[0]].data_ptr()


def test_images_read_from_a_torch_dataset_are_permuted_without_a_copy(load_small_dataset, build_config):
    source = load_small_dataset("fmnist")
    config = build_config({"dataset.root": "<arrays>", "eps": 0.1}, dataset="custom")
    original_images = source.test_images.clone()
    for test_source, is_in_place in (
        (TensorDataset(source.test_images, source.test_labels), True),
        (source.test_images, False),
    ):
        dataset = build_dataset_from_arrays(source.train_images, None, test_source, source.test_labels)
        result = select_images(dataset, config)
        assert torch.equal(result.dataset.test_images, original_images[result.test_indices])
        assert (result.dataset.test_images.data_ptr() == dataset.test_images.data_ptr()) == is_in_place
        assert torch.equal(source.test_images, original_images)


@pytest.mark.parametrize(("image_size", "box"), [(32, (0, 0, 32, 32)), ([16, 32], (0, 8, 32, 24))])
def test_image_size_resizes_a_builtin_dataset(load_small_dataset, build_config, monkeypatch, image_size, box):
    monkeypatch.setattr(selection, "load_sample", lambda: load_small_dataset("fmnist"))
    dataset = load_dataset(build_config({"dataset.image_size": image_size}).dataset)
    original_image = Image.fromarray(load_small_dataset("fmnist").test_images[3, 0].numpy())
    expected = pil_to_tensor(original_image.resize((32, 32), Image.Resampling.BILINEAR).crop(box))
    assert torch.equal(dataset.test_images[3], expected)
    assert dataset.train_images.shape[1:] == expected.shape


@pytest.mark.parametrize("image_size", ["224x224", [3, 224, 224], 0, 8, [32, 2000], 32.5])
def test_invalid_image_size_error_names_the_key(build_config, image_size):
    with pytest.raises(AuditError, match=r"dataset\.image_size"):
        load_dataset(build_config({"dataset.image_size": image_size}).dataset)


def test_dataset_config_without_image_size_keeps_the_original_size():
    config = DatasetConfig(name="fmnist_sample", family="fmnist", root=None, split="test")
    assert load_dataset(config).image_shape == (1, 28, 28)
