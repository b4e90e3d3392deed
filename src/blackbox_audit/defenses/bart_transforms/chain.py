"""Applies an independent random chain of transforms to each image."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from blackbox_audit.defenses.bart_transforms.groups import TransformGroup, get_groups
from blackbox_audit.defenses.bart_transforms.sampler import ParameterSampler
from blackbox_audit.errors import AuditError
from blackbox_audit.torch_utils.batching import compute_batch_size

END_OF_CHAIN = -1
MAX_CHUNK_ELEMENTS = 2**24  # Bounds the peak memory.
LOW_COST_BATCH_ELEMENTS = 2**19  # Low-cost transforms are fastest on batches that fit in the CPU cache.
HIGH_COST_BATCH_SIZE = 512  # In images. High-cost transforms need large batches to amortize their overhead.


def validate_chain(image_shape: Sequence[int], group_count: int) -> None:
    """Raise `AuditError` unless images of `image_shape` (C, H, W) support a chain of `group_count` groups."""
    channels = image_shape[0]
    max_group_count = len(get_groups(channels))
    if not 0 <= group_count <= max_group_count:
        color_mode = "grayscale" if channels == 1 else "color"
        raise AuditError(
            f"BaRT supports 0 to {max_group_count} transform groups for {color_mode} images, got {group_count}."
        )


def sample_training_group_counts(image_count: int, max_groups: int, generator: torch.Generator) -> Tensor:
    """Sample the group count of each training image: uniform in [0, `max_groups`], rounded to an integer."""
    return (torch.rand(image_count, generator=generator) * max_groups).round().long()


def apply_random_chains(images: Tensor, group_counts: Tensor, generator: torch.Generator) -> Tensor:
    """Clip float images (N, C, H, W) to [0, 1] and apply one transform from each of `group_counts` (N,) groups.

    The groups, their order, the transforms and the parameters are sampled per image from the CPU `generator`.
    """
    for group_count in group_counts.unique().tolist():
        validate_chain(images.shape[1:], group_count)
    groups = get_groups(images.shape[1])
    result = images.detach().clamp(0, 1).to(torch.promote_types(images.dtype, torch.float32)).contiguous()
    chunk_size = compute_batch_size(MAX_CHUNK_ELEMENTS, images)
    with torch.inference_mode(), torch.autocast(images.device.type, enabled=False):
        for chunk, chunk_counts in zip(result.split(chunk_size), group_counts.cpu().split(chunk_size), strict=True):
            for group, pending_indices in schedule_groups(sample_chains(chunk_counts, len(groups), generator), groups):
                _apply_group_in_place(group, chunk, pending_indices.to(chunk.device), generator)
    return result.to(images.dtype)


def sample_chains(group_counts: Tensor, total_groups: int, generator: torch.Generator) -> Tensor:
    """Return one row per image: `group_counts` distinct group indices in random order, padded with `END_OF_CHAIN`."""
    permutations = torch.rand(len(group_counts), total_groups, generator=generator).argsort(dim=1)
    return F.pad(permutations, (0, 1)).masked_fill(
        torch.arange(total_groups + 1) >= group_counts[:, None], END_OF_CHAIN
    )


def schedule_groups(chains: Tensor, groups: Sequence[TransformGroup]) -> Iterator[tuple[TransformGroup, Tensor]]:
    """Yield a group and the indices of the images to apply it to, until every chain is complete.

    The group with the lowest `scheduling_cost` runs first, and among those the one with the longest queue. Groups with
    a high cost per call therefore run few times, on large batches.
    """
    chain_offsets = torch.zeros(len(chains), 1, dtype=torch.long)
    while True:
        next_groups = chains.gather(1, chain_offsets)[:, 0]
        queue_lengths = next_groups[next_groups != END_OF_CHAIN].bincount(minlength=len(groups)).tolist()
        ready_groups = [index for index, queue_length in enumerate(queue_lengths) if queue_length]
        if not ready_groups:
            return
        group_index = max(ready_groups, key=lambda index: (-groups[index].scheduling_cost, queue_lengths[index]))
        pending_indices = (next_groups == group_index).nonzero()[:, 0]
        yield groups[group_index], pending_indices
        chain_offsets[pending_indices] += 1


def _apply_group_in_place(
    group: TransformGroup, images: Tensor, pending_indices: Tensor, generator: torch.Generator
) -> None:
    transform_indices = group.sample_transform_indices(ParameterSampler(images[: len(pending_indices)], generator))
    batch_size = HIGH_COST_BATCH_SIZE if group.scheduling_cost else compute_batch_size(LOW_COST_BATCH_ELEMENTS, images)
    for index in transform_indices.unique().tolist():
        image_indices = pending_indices[transform_indices == index]
        for batch_indices in image_indices.chunk(math.ceil(len(image_indices) / batch_size)):
            images.index_copy_(
                0, batch_indices, group.transforms[index](images.index_select(0, batch_indices), generator)
            )
