"""Validation of the user's own adversarial examples against the test set and `eps`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from blackbox_audit.attacks.norms import get_norm
from blackbox_audit.config.plan import PlannedAttack
from blackbox_audit.config.schema import AuditConfig
from blackbox_audit.data.images import convert_images
from blackbox_audit.data.labels import convert_labels
from blackbox_audit.data.selection import Selection
from blackbox_audit.errors import AuditError
from blackbox_audit.results.metrics import compute_max_distance
from blackbox_audit.torch_utils.images import to_float_images


@dataclass(frozen=True, eq=False)
class UserExamples:
    selection_indices: Tensor  # indices into the selected test images
    adversarial: Tensor
    targets: Tensor | None

    def build_planned_attack(self, config: AuditConfig) -> PlannedAttack:
        targeted, arguments = self.targets is not None, {"eps": config.effective_eps}
        return PlannedAttack(method="user", targeted=targeted, images=len(self.selection_indices), arguments=arguments)


def validate_user_examples(arrays: Mapping[str, Any], selection: Selection, norm: str, eps: float) -> UserExamples:
    """`arrays` has `adversarial`, and optionally `targets` and test set `indices` (by default 0 to N - 1)."""
    dataset = selection.dataset
    if not {"adversarial"} <= arrays.keys() <= {"adversarial", "indices", "targets"}:
        raise AuditError(
            f"examples: expected the key adversarial, and optionally indices and targets; got {list(arrays)}."
        )
    adversarial_images = to_float_images(convert_images(arrays["adversarial"], "The examples"))
    example_count = len(adversarial_images)
    if adversarial_images.shape[1:] != dataset.image_shape:
        raise AuditError(
            f"examples: expected images of shape {dataset.image_shape}, got {tuple(adversarial_images.shape[1:])}."
        )

    index_array = arrays.get("indices", np.arange(example_count))
    indices = np.ravel(index_array.cpu() if isinstance(index_array, Tensor) else index_array).tolist()
    selection_index_by_test_index = {
        index: selection_index for selection_index, index in enumerate(selection.test_indices.tolist())
    }
    if not len(indices) == len(selection_index_by_test_index.keys() & indices) == example_count:
        raise AuditError(f"examples: expected {example_count} different indices, each that of a test image.")
    selection_indices = torch.tensor([selection_index_by_test_index[index] for index in indices])

    distances = get_norm(norm).compute_distance(
        adversarial_images - to_float_images(dataset.test_images[selection_indices])
    )
    if (exceeds_eps := distances > compute_max_distance(norm, eps)).any():
        max_distance_index = int(distances.argmax())
        raise AuditError(
            f"{int(exceeds_eps.sum())} of the {example_count} examples exceed the budget eps={eps:g}. The one for "
            f"test image {indices[max_distance_index]} has {norm} distance {distances[max_distance_index]:.6g}."
        )

    targets = None
    if "targets" in arrays:
        targets = convert_labels(arrays["targets"], example_count, "The examples' targets")
        _validate_targets(targets, dataset.test_labels[selection_indices], dataset.num_classes)
    return UserExamples(selection_indices, adversarial_images, targets)


def _validate_targets(targets: Tensor, labels: Tensor, num_classes: int) -> None:
    if invalid_indices := torch.where((targets == labels) | (targets >= num_classes))[0].tolist():
        index = invalid_indices[0]
        raise AuditError(
            f"examples: targets[i] must be in [0, {num_classes}) and differ from labels[i]; "
            f"got target {int(targets[index])} and label {int(labels[index])} at index {index}."
        )
