import pytest
import torch

from blackbox_audit.data.duplicates import find_duplicate_indices

IMAGES = torch.randint(1, 255, (12, 3, 16, 16), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
CONVERSIONS = {
    "uint8": lambda images: images,
    "division": lambda images: images / 255,
    "reciprocal": lambda images: images * (1 / 255),
    "channels last": lambda images: images.contiguous(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("attacker_format", CONVERSIONS)
@pytest.mark.parametrize("test_format", CONVERSIONS)
def test_duplicates_are_found_across_dtypes(attacker_format, test_format):
    attacker_images = IMAGES[[0, 9, 1, 8, 9, 10, 0]]
    attacker_images[5, 2, 15, 15] += 1
    indices = find_duplicate_indices(
        CONVERSIONS[attacker_format](attacker_images), CONVERSIONS[test_format](IMAGES[8:]), 7
    )
    assert indices.tolist() == [1, 3, 4]


def test_off_grid_images_match_only_equal_values():
    test_images = IMAGES[:2] / 255
    test_images[:, 0, 0, :2] = torch.tensor([0.5, 0.0])
    attacker_images = test_images.clone()
    attacker_images[0, 0, 0, 0] = 0.5001
    attacker_images[1, 0, 0, 1] = -0.0
    assert find_duplicate_indices(attacker_images, test_images, 2).tolist() == [1]


@pytest.mark.parametrize(("max_kept_count", "expected"), [(1, [0]), (2, [0, 2, 3]), (3, [0, 2, 3, 5])])
def test_search_stops_after_max_kept_count_images(max_kept_count, expected):
    assert find_duplicate_indices(IMAGES[[8, 0, 9, 10, 1, 11]], IMAGES[8:], max_kept_count).tolist() == expected


def test_disjoint_sets_give_an_empty_index_tensor():
    indices = find_duplicate_indices(IMAGES[:8], IMAGES[8:], 8)
    assert (indices.shape, indices.dtype) == ((0,), torch.int64)
