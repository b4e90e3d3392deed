"""Everything that precedes the first query: image selection, the query plan, and the validation of all inputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from blackbox_audit.adversaries.base import MIN_IMAGE_COUNT
from blackbox_audit.adversaries.inputs import compute_max_query_count, validate_adversary
from blackbox_audit.adversaries.registry import get_adversary
from blackbox_audit.config.budget import QUERIES_PER_UNTARGETED_EXAMPLE, QueryPlan, plan_queries
from blackbox_audit.config.plan import plan_attacks, requires_surrogate_training
from blackbox_audit.config.schema import AuditConfig
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.data.duplicates import find_duplicate_indices
from blackbox_audit.data.selection import select_images
from blackbox_audit.defenses.loading import DefenseSpec, validate_dataset
from blackbox_audit.errors import AuditError
from blackbox_audit.models.pretrained import UserSurrogates
from blackbox_audit.oracle.behavior import SOURCE_IMAGES_PER_PROBE
from blackbox_audit.oracle.change_detection import MAX_CACHE_PROBE_QUERIES
from blackbox_audit.pipeline.memory import validate_memory
from blackbox_audit.pipeline.user_examples import UserExamples, validate_user_examples
from blackbox_audit.pipeline.user_surrogates import load_user_surrogates
from blackbox_audit.torch_utils.devices import select_device


@dataclass(frozen=True, eq=False)
class AuditInputs:
    """What the evaluations of the audited defense and of its baseline have in common."""

    config: AuditConfig
    device: torch.device
    dataset: Dataset
    attacker_dataset: Dataset  # `dataset` without test images among the training images that are queried
    test_indices: np.ndarray  # of `dataset.test_images` in the user's test set
    plan: QueryPlan
    user_surrogates: UserSurrogates
    user_examples: UserExamples | None
    memory_bytes: float
    max_query_count: int  # for each defense; includes retries only under `max_total_queries`


def prepare_audit(
    config: AuditConfig,
    dataset: Dataset,
    defense_specs: list[DefenseSpec],
    examples: Mapping[str, Any] | None,
    surrogates: Sequence[str | nn.Module] | None,
) -> AuditInputs:
    selection = select_images(dataset, config, uses_full_test_set=examples is not None)
    user_examples = None
    if examples is not None:
        user_examples = validate_user_examples(examples, selection, config.norm, config.effective_eps)
    test_image_count = len(selection.test_indices)
    user_example_count = len(user_examples.selection_indices) if user_examples else 0
    plan = plan_queries(plan_attacks(config, test_image_count), config, test_image_count, user_example_count)
    selection = selection.truncate_test_set(plan.test_image_count)
    attacker_dataset = remove_test_images(
        selection.dataset, max(config.adversary.images, SOURCE_IMAGES_PER_PROBE * plan.probe_count)
    )

    surrogate_query_count = 0
    if requires_surrogate_training(config, plan.attacks):
        validate_adversary(config.adversary, attacker_dataset, plan.surrogate_queries)
        surrogate_query_count = compute_max_query_count(config.adversary, attacker_dataset, plan.surrogate_queries)
    for spec in defense_specs:
        validate_dataset(spec, selection.dataset)
    user_surrogates = load_user_surrogates(config.adversary.user_surrogate_names if surrogates is None else surrogates)
    device = select_device(config.device)
    memory_bytes = _validate_run_memory(
        config, selection.dataset, plan, surrogate_query_count, len(defense_specs), device
    )

    query_count = plan.max_scoring_queries + QUERIES_PER_UNTARGETED_EXAMPLE * user_example_count
    query_count += surrogate_query_count + sum(attack.max_query_count for attack in plan.attacks)
    if config.cache_dir and any(spec.user_function for spec in defense_specs):
        query_count += MAX_CACHE_PROBE_QUERIES
    device_dataset = selection.dataset.to(device)
    return AuditInputs(
        config=config,
        device=device,
        dataset=device_dataset,
        attacker_dataset=device_dataset if attacker_dataset is selection.dataset else attacker_dataset.to(device),
        test_indices=selection.test_indices.numpy(),
        plan=plan,
        user_surrogates=user_surrogates,
        user_examples=user_examples,
        memory_bytes=memory_bytes,
        max_query_count=config.max_total_queries or query_count,
    )


def _validate_run_memory(
    config: AuditConfig, dataset: Dataset, plan: QueryPlan, query_count: int, defense_count: int, device: torch.device
) -> float:
    has_float_queries = get_adversary(config.adversary.name).has_float_queries
    query_dtype = torch.float32 if has_float_queries else dataset.train_images.dtype
    example_count = defense_count * sum(attack.images for attack in plan.attacks)
    bytes_per_element = query_count * query_dtype.itemsize + example_count * torch.float32.itemsize
    dataset_bytes = dataset.train_images.nbytes + dataset.test_images.nbytes
    return validate_memory(dataset_bytes, bytes_per_element * math.prod(dataset.image_shape), device)


def remove_test_images(dataset: Dataset, used_image_count: int) -> Dataset:
    """Remove duplicates of test images until the first `used_image_count` training images contain none."""
    is_kept = torch.ones(len(dataset.train_images), dtype=torch.bool)
    is_kept[find_duplicate_indices(dataset.train_images, dataset.test_images, used_image_count)] = False
    if is_kept.all():
        return dataset
    if is_kept.sum() < min(MIN_IMAGE_COUNT, len(is_kept)):
        raise AuditError(
            f"attacker_images: {int((~is_kept).sum()):,} of the {len(is_kept):,} images are also test images, which "
            f"the attacker must not have. Pass at least {MIN_IMAGE_COUNT} other images."
        )
    train_labels = None if dataset.train_labels is None else dataset.train_labels[is_kept]
    return replace(dataset, train_images=dataset.train_images[is_kept], train_labels=train_labels)
