"""The distribution of BaRT's chains and parameters, and the invariants of every chain."""

from unittest.mock import patch

import pytest
import torch

from blackbox_audit.defenses.bart_transforms import (
    apply_random_chains,
    get_groups,
    groups,
    sample_training_group_counts,
)
from blackbox_audit.defenses.bart_transforms.chain import END_OF_CHAIN, sample_chains, schedule_groups
from blackbox_audit.defenses.bart_transforms.sampler import ParameterSampler
from blackbox_audit.errors import AuditError

SAMPLE_COUNT = 20_000


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def apply_chains(images, group_count, seed=0):
    return apply_random_chains(images, torch.full((len(images),), group_count), create_generator(seed))


def compute_frequencies(values):
    return (values.bincount() / len(values)).tolist()


def test_transform_counts_for_rgb_and_grayscale():
    def count_transforms(channels):
        return sum(1 if group is groups.NOISE else len(group.transforms) for group in get_groups(channels))

    assert (len(get_groups(3)), count_transforms(3)) == (10, 25)
    assert (len(get_groups(1)), count_transforms(1)) == (8, 17)
    assert set(get_groups(3)) - set(get_groups(1)) == {groups.COLOR_SPACE, groups.GRAYSCALE_MIX}


@pytest.mark.parametrize(
    ("total_groups", "group_count"), [(10, 1), (10, 4), (10, 7), (10, 10), (8, 1), (8, 4), (8, 6), (8, 8)]
)
def test_chain_groups_are_distinct_and_uniform(total_groups, group_count):
    chains = sample_chains(torch.full((SAMPLE_COUNT,), group_count), total_groups, create_generator())
    assert (chains[:, group_count:] == END_OF_CHAIN).all()
    occurrence_counts = torch.nn.functional.one_hot(chains[:, :group_count], total_groups).sum(1)
    assert occurrence_counts.max() == 1
    assert occurrence_counts.float().mean(0).tolist() == pytest.approx(
        [group_count / total_groups] * total_groups, abs=0.015
    )
    assert compute_frequencies(chains[:, 0]) == pytest.approx([1 / total_groups] * total_groups, abs=0.015)


def test_training_group_counts_are_rounded_uniform():
    assert compute_frequencies(sample_training_group_counts(SAMPLE_COUNT, 5, create_generator())) == pytest.approx(
        [0.1, 0.2, 0.2, 0.2, 0.2, 0.1], abs=0.015
    )


@pytest.mark.parametrize(
    ("group", "expected"),
    [
        (groups.NOISE, [1 / 6] * 6),
        (groups.CONTRAST, [1 / 4, 1 / 2, 1 / 4]),
        (groups.DENOISING, [1 / 12, *[1 / 6] * 5, 1 / 12]),
    ],
)
def test_transform_index_distribution(group, expected):
    assert compute_frequencies(
        group.sample_transform_indices(ParameterSampler(torch.empty(SAMPLE_COUNT, 0), create_generator()))
    ) == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize(("size", "max_radius", "max_margin"), [(32, 25, 6), (28, 22, 5)])
def test_length_ranges_match_released_code(size, max_radius, max_margin):
    sampler = ParameterSampler(torch.empty(()).expand(2000, 3, size, size), create_generator())
    swirl_parameters, crop_parameters, seam_parameters, clahe_parameters = (
        transform.sample_parameters(sampler)
        for transform in (*groups.SWIRL.transforms, *groups.ZOOM.transforms, groups.CONTRAST.transforms[1])
    )
    assert swirl_parameters["radius"].unique().tolist() == list(range(1, max_radius + 1))
    assert crop_parameters["margins"].unique().tolist() == list(range(1, max_margin + 1))
    assert (
        seam_parameters["vertical_count"].unique().tolist()
        == seam_parameters["horizontal_count"].unique().tolist()
        == list(range(max_margin + 1))
    )
    assert (seam_parameters["vertical_count"] + seam_parameters["horizontal_count"]).min() == 1
    assert clahe_parameters["tile_sizes"].unique().tolist() == [3, 4, 5]


def test_schedule_preserves_chain_order():
    chains = sample_chains(torch.arange(220) % 11, 10, create_generator())
    applied_groups = [[] for _ in chains]
    for group, pending_indices in schedule_groups(chains, groups.GROUPS):
        for image in pending_indices.tolist():
            applied_groups[image].append(groups.GROUPS.index(group))
    assert applied_groups == [chain[chain != END_OF_CHAIN].tolist() for chain in chains]


def test_group_count_is_exact_across_batches():
    group_counts = torch.arange(3000) % 11
    with (
        patch.object(groups.Transform, "__call__", lambda self, images, generator: images + 1),
        patch("blackbox_audit.defenses.bart_transforms.chain.MAX_CHUNK_ELEMENTS", 2**21),
    ):
        result = apply_random_chains(torch.zeros(3000, 3, 16, 16), group_counts, create_generator())
    assert torch.equal(result, group_counts.view(-1, 1, 1, 1).expand_as(result).float())


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 28), (3, 16, 37), (1, 224, 16)], ids=str)
def test_transforms_keep_shape_dtype_and_range(shape):
    images = torch.stack(
        [torch.zeros(shape), torch.ones(shape), torch.rand(shape, generator=create_generator())]
    ).repeat(3, 1, 1, 1)
    results = [
        transform(images, create_generator()) for group in get_groups(shape[0]) for transform in group.transforms
    ]
    for result in (*results, apply_chains(images, len(get_groups(shape[0])))):
        assert (result.shape, result.dtype) == (images.shape, images.dtype)
        assert ((result >= 0) & (result <= 1)).all()


def test_empty_chain_is_identity():
    images = torch.rand(4, 3, 32, 32, generator=create_generator())
    assert torch.equal(apply_chains(images, 0), images)


def test_chains_are_seeded_and_independent_per_image():
    image = torch.rand(1, 3, 20, 16, generator=create_generator())
    images, global_state = image.repeat(12, 1, 1, 1), torch.get_rng_state()
    result = apply_chains(images, 4)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(apply_chains(images, 4), result)
    assert not torch.equal(apply_chains(images, 4, seed=1), result)
    assert len(result.unique(dim=0)) == 12
    assert (images == image).all()
    assert torch.equal(torch.get_rng_state(), global_state)


@pytest.mark.parametrize(
    ("shape", "group_count", "message"),
    [
        ((1, 28, 28), 10, "0 to 8 transform groups for grayscale images, got 10"),
        ((3, 32, 32), 11, "0 to 10 transform groups"),
        ((2, 32, 32), 1, "2 channels"),
    ],
)
def test_invalid_chain_raises(shape, group_count, message):
    with pytest.raises(AuditError, match=message):
        apply_chains(torch.zeros(2, *shape), group_count)
