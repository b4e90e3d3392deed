"""Times BaRT's batched transforms against per-image scikit-image calls: `python -m benchmarks.bart`.

Both apply the maximum number of groups. The last column times the whole defense, with the laptop-scale network.
All times are wall-clock. Set OMP_NUM_THREADS=1 for a single-threaded comparison.
"""

import time
import warnings
from unittest.mock import patch

import torch
from skimage.data import astronaut
from torch import Tensor
from torch.nn.functional import avg_pool2d

from benchmarks.bart_reference import apply_reference_transform
from benchmarks.table import print_header, print_row
from blackbox_audit.config.loading import compose_config, parse_audit_config
from blackbox_audit.data.sample import load_sample
from blackbox_audit.defenses.bart import BaRT
from blackbox_audit.defenses.bart_transforms import apply_random_chains, get_groups
from blackbox_audit.defenses.bart_transforms.groups import Transform
from blackbox_audit.defenses.bart_transforms.sampler import ParameterSampler
from blackbox_audit.models.classifiers import build_classifier
from blackbox_audit.oracle.session import Oracle
from blackbox_audit.torch_utils.images import to_float_images

QUERY_COUNT, BATCHED_IMAGE_COUNT, REFERENCE_IMAGE_COUNT = 20_000, 5_000, 1_000


def load_grayscale_images() -> Tensor:
    return load_sample().train_images.repeat(2, 1, 1, 1)[:QUERY_COUNT]


def load_color_images() -> Tensor:
    """Return 32x32 crops of a scikit-image photograph, downscaled to the level of detail of CIFAR-10."""
    source_image = avg_pool2d(torch.from_numpy(astronaut()).permute(2, 0, 1).float(), 2).byte()
    corners = torch.randint(256 - 32, (QUERY_COUNT, 2), generator=torch.Generator().manual_seed(0))
    return torch.stack([source_image[:, top : top + 32, left : left + 32] for top, left in corners.tolist()])


def apply_with_scikit_image(transform: Transform, images: Tensor, generator: torch.Generator) -> Tensor:
    return apply_reference_transform(
        transform.apply.__name__, images, transform.sample_parameters(ParameterSampler(images, generator))
    )


def measure_milliseconds_per_image(images: Tensor, group_count: int) -> float:
    images, group_counts = to_float_images(images), torch.full((len(images),), group_count)
    generator = torch.Generator().manual_seed(0)
    apply_random_chains(images[:50], group_counts[:50], generator)  # Warm-up: libraries import modules on first use.
    start_time = time.perf_counter()
    apply_random_chains(images, group_counts, generator)
    return (time.perf_counter() - start_time) / len(images) * 1000


def measure_prediction_seconds(images: Tensor, group_count: int, dataset_name: str) -> float:
    classifier = parse_audit_config(
        compose_config({"dataset": dataset_name, "scale": "laptop", "adversary": "adaptive"}, {})
    ).classifier
    network = build_classifier(classifier, images.shape[1:], 10)  # Untrained: the weights do not affect the time.
    defense = BaRT(network, group_count).eval()
    start_time = time.perf_counter()
    Oracle(defense, 10).open_session(seed=0)(images)
    return time.perf_counter() - start_time


def main() -> None:
    warnings.simplefilter("ignore")  # scikit-image warns about clipped colors and constant images.
    print(f"{torch.get_num_threads()} threads\n")
    timing_names = ["scikit-image, ms per image", "batched, ms per image", "ratio", f"{QUERY_COUNT:,} labels, s"]
    print_header(["images", "groups", *timing_names])
    for dataset_name, images in (("fmnist", load_grayscale_images()), ("cifar10", load_color_images())):
        group_count = len(get_groups(images.shape[1]))
        with patch.object(Transform, "__call__", apply_with_scikit_image):
            reference_ms = measure_milliseconds_per_image(images[:REFERENCE_IMAGE_COUNT], group_count)
        batched_ms = measure_milliseconds_per_image(images[:BATCHED_IMAGE_COUNT], group_count)
        seconds = measure_prediction_seconds(images, group_count, dataset_name)
        timings = [f"{reference_ms:.2f}", f"{batched_ms:.3f}", f"{reference_ms / batched_ms:.1f}", f"{seconds:.1f}"]
        shape = "x".join(map(str, images.shape[1:]))
        print_row([shape, str(group_count), *timings])


if __name__ == "__main__":
    main()
