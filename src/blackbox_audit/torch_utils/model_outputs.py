"""Conversion of a model's output, in any of its common formats, to logits or labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from blackbox_audit.constants import NULL
from blackbox_audit.errors import AuditError

# The number of single scores, all in [0, 1], from which they are taken to be probabilities and not logits.
MIN_PROBABILITY_SAMPLE_COUNT = 8
_PROBABILITY_SUM_TOLERANCE = 1e-2  # covers bfloat16 rounding


@dataclass
class ScoreFormat:
    """Whether a model's scores are probabilities or logits, as inferred from the first batch that determines it.

    Keep one instance per model and pass it with every batch: a single score of 0.3 is class 0 as a probability and
    class 1 as a logit, so a small batch alone can be ambiguous.
    """

    is_probability: bool | None = None


def extract_logits(output: Any, batch_size: int, score_format: ScoreFormat) -> Tensor:
    """Return differentiable logits of shape (`batch_size`, classes), in float32 or float64.

    A single score per image becomes two classes, and probabilities become their logarithms. Once `score_format` is
    determined, the conversion does not synchronize with the device.
    """
    scores = extract_scores(output, batch_size)
    if score_format.is_probability is None:
        score_format.is_probability = infer_is_probability(scores.detach())
    if scores.shape[1] == 1:
        scores = torch.cat([1 - scores if score_format.is_probability else torch.zeros_like(scores), scores], 1)
    if not score_format.is_probability:
        return scores
    # The offset keeps the logarithm and its gradient finite for a probability of 0.
    return (scores.clamp_min(0) + torch.finfo(scores.dtype).tiny ** 0.5).log()


def extract_scores(output: Any, batch_size: int) -> Tensor:
    """Return the model's scores as a matrix with `batch_size` rows, in float32 or float64."""
    scores = _convert_to_matrix(output, batch_size, num_classes=None)
    if not scores.is_floating_point():
        raise AuditError(f"The model must return floating-point logits or probabilities, got {scores.dtype}.")
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


def extract_labels(output: Any, batch_size: int, num_classes: int, score_format: ScoreFormat) -> Tensor:
    """Return a new tensor of `batch_size` labels, with NULL for each all-zero row of scores.

    Labels that the model returns itself keep their dtype, and their values are not validated.
    """
    values = _convert_to_matrix(output, batch_size, num_classes).detach()
    if values.shape[1] == 1:
        if num_classes == 2 and values.is_floating_point():
            return _threshold_binary_scores(values, score_format)
        return values[:, 0].clone()  # The model may reuse its output buffer.
    if not values.is_floating_point():
        values = values.long()
        if (values < 0).any() or (values.sum(1) > 1).any():  # neither one-hot nor all zero
            raise _build_shape_error(values.shape, batch_size)
    if values.shape[1] != num_classes:
        raise AuditError(
            f"The model returned {values.shape[1]} scores for each image, and the data has {num_classes} classes. "
            "If some classes do not occur in the labels, pass num_classes to audit()."
        )
    _validate_no_nan(values)
    return values.argmax(1).masked_fill_((values == 0).all(1), NULL)


def _threshold_binary_scores(scores: Tensor, score_format: ScoreFormat) -> Tensor:
    """Convert a float column of a binary model, which contains labels, probabilities or logits, to labels."""
    _validate_no_nan(scores)
    column = scores[:, 0]
    if score_format.is_probability is None:
        # 0 and 1 are the same class in all three formats. 2 is left to the caller's range check.
        if ((column == column.round()) & (column >= NULL) & (column <= 2)).all():
            return column.clone()
        score_format.is_probability = infer_is_probability(scores[column != NULL])
    if not score_format.is_probability:
        return (column > 0).long()
    is_out_of_range = ((column < 0) | (column > 1)) & (column != NULL)
    if is_out_of_range.any():
        raise _build_ambiguity_error(f"earlier scores were all in [0, 1], but one is {column[is_out_of_range][0]:g}")
    return (column > 0.5).long().masked_fill_(column == NULL, NULL)


def infer_is_probability(scores: Tensor) -> bool:
    if not ((scores >= 0) & (scores <= 1)).all():
        return False
    if scores.shape[1] > 1:
        row_sums = scores.sum(1)
        is_normalized = (row_sums - 1).abs() <= _PROBABILITY_SUM_TOLERANCE
        return bool(is_normalized.any() and (is_normalized | (row_sums == 0)).all())
    if len(scores) < MIN_PROBABILITY_SAMPLE_COUNT:
        raise _build_ambiguity_error(f"the first batch has only {len(scores)} of them, all in [0, 1]")
    return True


def _convert_to_matrix(output: Any, batch_size: int, num_classes: int | None) -> Tensor:
    """Return the predictions in `output` as a tensor with one row per image."""
    values = _convert_to_tensor(_select_predictions(output, batch_size, num_classes))
    if batch_size == 1 and values.ndim <= 1:  # squeeze() has removed the batch dimension
        values = values.reshape(1, -1)
    row_shape = values.shape[1:]
    if values.shape[:1] != (batch_size,) or not 0 < row_shape.numel() == max(row_shape, default=1):
        raise _build_shape_error(values.shape, batch_size)
    return values.reshape(batch_size, row_shape.numel())


def _select_predictions(output: Any, batch_size: int, num_classes: int | None) -> Any:
    """Unwrap a mapping, an object with `logits`, or a sequence of several outputs."""
    if isinstance(output, Tensor | np.ndarray):
        return output
    if isinstance(output, Mapping):
        if "logits" not in output and len(output) != 1:
            raise AuditError(f'The model returned a mapping without the key "logits". Its keys are {list(output)}.')
        predictions = output["logits"] if "logits" in output else next(iter(output.values()))
        return _select_predictions(predictions, batch_size, num_classes)
    if hasattr(output, "logits"):
        return output.logits
    if not isinstance(output, tuple | list):
        return output
    if isinstance(getattr(output, "indices", None), Tensor):  # the result of logits.max(1)
        return output.indices  # type: ignore[union-attr]
    arrays = [entry for entry in output if isinstance(entry, Tensor | np.ndarray) and entry.ndim > 0]
    has_entry_per_image = (
        isinstance(output, list)
        and len(arrays) == len(output) == batch_size
        and all(array.shape == arrays[0].shape and (array.ndim == 1 or len(array) == 1) for array in arrays)
    )
    if has_entry_per_image or not arrays:
        return output
    if num_classes is None:
        return arrays[0]
    # Skip feature matrices that precede the predictions.
    return next((array for array in arrays if array.shape[1:] in ((), (1,), (num_classes,))), arrays[0])


def _convert_to_tensor(predictions: Any) -> Tensor:
    if isinstance(predictions, Tensor):
        return predictions
    try:
        if isinstance(predictions, tuple | list) and predictions and isinstance(predictions[0], Tensor):
            return torch.stack([torch.as_tensor(entry, device=predictions[0].device) for entry in predictions])
        return torch.from_numpy(np.array(predictions))
    except (TypeError, ValueError, RuntimeError) as error:
        raise AuditError(
            "The model must return one class index for each image, or one row of scores, as a tensor or an array, "
            f"not {predictions!r:.80}."
        ) from error


def _validate_no_nan(scores: Tensor) -> None:
    if scores.isnan().any():
        raise AuditError("The model returned NaN among its scores.")


def _build_shape_error(shape: torch.Size, batch_size: int) -> AuditError:
    return AuditError(
        f"The model must return one label for each image, or one row of floating-point scores, but for {batch_size} "
        f"images it returned the shape {tuple(shape)}."
    )


def _build_ambiguity_error(reason: str) -> AuditError:
    return AuditError(
        f"The model returns one score for each image, which may be a logit or a probability: {reason}. "
        "Return two scores for each image: [0, logit] or [1 - probability, probability]."
    )
