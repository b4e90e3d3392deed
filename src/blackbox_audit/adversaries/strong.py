"""The strong adversary, which trains diverse surrogates on new images near the defense's decision boundaries."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from blackbox_audit.adversaries.adversarial_training import compute_adversarial_loss
from blackbox_audit.adversaries.base import MIN_IMAGE_COUNT, SurrogateTrainingResult
from blackbox_audit.adversaries.query_synthesis import QuerySynthesizer, flip_and_shift_images
from blackbox_audit.adversaries.surrogate_selection import select_accurate_surrogates, select_transferable_surrogates
from blackbox_audit.attacks.norms import get_norm
from blackbox_audit.cache.context import StageContext
from blackbox_audit.config.adversary import StrongConfig
from blackbox_audit.constants import NULL
from blackbox_audit.models.pretrained import UserSurrogates
from blackbox_audit.models.surrogates import build_surrogate
from blackbox_audit.oracle.session import Oracle

if TYPE_CHECKING:
    from blackbox_audit.adversaries.datamodule import OracleLabeledDataModule

_ROBUST_PREFIX = "robust_"  # of an architecture that is trained adversarially in the last round
_FIRST_SELECTION_ROUND = 3  # In earlier rounds, the surrogates have trained too briefly to be compared.
_COMPARISON_QUERY_FRACTION = 0.2  # of a round's queries
_MIN_COMPARISON_BLEND_COUNT = 100  # With fewer, the success counts differ mostly by chance.
_HELD_OUT_IMAGE_COUNT = 2048
_INVARIANCE_IMAGE_COUNT = 200


def build_surrogates(config: StrongConfig, image_shape: Sequence[int], num_classes: int) -> list[nn.Module]:
    """Each surrogate has one extra logit, for rejection."""
    channels, height, width = image_shape
    return [
        build_surrogate(name.removeprefix(_ROBUST_PREFIX), (channels, height, width), num_classes + 1, config.width)
        for name in config.copies
    ]


def train_surrogates(
    context: StageContext,
    config: StrongConfig,
    images: Tensor,
    oracle: Oracle,
    budget: int | None,
    eps: float,
    norm: str,
    user_surrogates: UserSurrogates,
) -> SurrogateTrainingResult:
    """Round 1 queries `images`. Each later round queries new images, generated with the current surrogates."""
    # Importing Lightning takes seconds, and a cached run does not need it.
    from blackbox_audit.adversaries.datamodule import OracleLabeledDataModule
    from blackbox_audit.training.trainer import compute_classification_loss, train_model

    query_count = config.compute_max_query_count(len(images))
    if budget is not None and budget < query_count:
        first_round_budget = budget if config.rounds == 1 else max(budget // 4, MIN_IMAGE_COUNT)
        query_count, images = budget, images[:first_round_budget]
    # Round 1 also queries flipped and shifted images, to test whether the defense is invariant to them.
    transformed_count = min(_INVARIANCE_IMAGE_COUNT, len(images), (query_count - len(images)) // 8)
    queries_per_round = (query_count - len(images) - transformed_count) // max(config.rounds - 1, 1)

    image_shape, num_classes = images.shape[1:], oracle.num_classes
    builtin_models = build_surrogates(config, image_shape, num_classes)
    architectures = dict(zip(builtin_models, config.copies, strict=True))
    adapted_models = user_surrogates.build_adapted_models(image_shape, num_classes, context.device)
    fine_tuned_models = [
        model for model in adapted_models if config.fine_tune_matching or not model.has_matching_outputs
    ]
    round_count = (config.rounds if queries_per_round else 1) if builtin_models or fine_tuned_models else 0
    null_class = num_classes if config.learn_rejections else None
    data_module = OracleLabeledDataModule(
        context, oracle.open_session(context.seed, query_count), config.recipe, null_class
    )
    adversarial_loss = partial(compute_adversarial_loss, get_norm(norm), config.robust_radius * eps)

    selected_surrogates = builtin_models
    for round_number in range(1, round_count + 1):
        if round_number == 1:
            is_invariant = _query_initial_images(data_module, images, transformed_count)
            synthesizer = QuerySynthesizer(
                context, images, num_classes, get_norm(norm), config.probe_reach * eps, config.probe_steps, is_invariant
            )
        else:
            selected_surrogates = _query_new_images(
                data_module, synthesizer, selected_surrogates, adapted_models, queries_per_round, round_number
            )
        is_last_round = round_number == round_count
        recipe = config.recipe.model_copy(update={"epochs": config.final_epochs}) if is_last_round else config.recipe
        for surrogate_number, model in enumerate([*selected_surrogates, *fine_tuned_models], 1):
            is_robust = is_last_round and architectures.get(model, "").startswith(_ROBUST_PREFIX)
            data_module.recipe = recipe if model in builtin_models else config.fine_tuning
            train_model(
                context,
                model,
                data_module,
                f"round {round_number}, surrogate {surrogate_number}",
                adversarial_loss if is_robust else compute_classification_loss,
            )
    state_dicts = [
        model.state_dict() if model in [*selected_surrogates, *adapted_models] else None
        for model in [*builtin_models, *adapted_models]
    ]
    return {"state_dicts": state_dicts, "attacker_image_count": len(images), "rounds": data_module.rounds}


def _query_initial_images(data_module: "OracleLabeledDataModule", images: Tensor, transformed_count: int) -> bool:
    """Label `images`, and return whether most accepted ones keep their label when they are flipped and shifted."""
    labels = data_module.label_and_append(torch.cat([images, flip_and_shift_images(images[:transformed_count])]))
    original_labels, transformed_labels = labels[:transformed_count], labels[len(images) :]
    is_accepted = original_labels != NULL
    return bool(2 * (original_labels == transformed_labels)[is_accepted].sum() > is_accepted.sum())


def _query_new_images(
    data_module: "OracleLabeledDataModule",
    synthesizer: QuerySynthesizer,
    surrogates: list[nn.Module],
    user_models: Sequence[nn.Module],
    query_count: int,
    round_number: int,
) -> list[nn.Module]:
    """Label `query_count` new images, and return those of `surrogates` that remain in the ensemble."""
    is_selecting = round_number >= _FIRST_SELECTION_ROUND and len(surrogates) > 1
    blend_count = int(_COMPARISON_QUERY_FRACTION * query_count / len(surrogates)) if is_selecting else 0
    is_comparing = blend_count >= _MIN_COMPARISON_BLEND_COUNT
    training_query_count = query_count - is_comparing * blend_count * len(surrogates)
    queries = synthesizer.generate_training_queries([*surrogates, *user_models], training_query_count)
    held_out_slice = slice(len(data_module.images), len(data_module.images) + _HELD_OUT_IMAGE_COUNT)
    if is_comparing:
        examples, targets = synthesizer.generate_comparison_queries(surrogates, blend_count)
        example_labels = data_module.label_and_append(torch.cat([queries, examples]))[training_query_count:]
        surrogates = select_transferable_surrogates(surrogates, example_labels.view(len(surrogates), -1), targets)
    else:
        data_module.label_and_append(queries)
    if not is_selecting:
        return surrogates
    held_out_images, held_out_labels = data_module.images[held_out_slice], data_module.labels[held_out_slice]
    return select_accurate_surrogates(surrogates, held_out_images, held_out_labels)
