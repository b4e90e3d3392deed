"""The classes that count as an attack success, and a differentiable objective for reaching them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad

from blackbox_audit.torch_utils.gradients import compute_logits

_CANDIDATE_TARGET_COUNT = 4


def is_attack_success(predictions: Tensor, labels: Tensor, targeted: bool) -> Tensor:
    """`labels` are the targets if `targeted`. A negative prediction is a rejection, which is never a success."""
    return predictions == labels if targeted else (predictions != labels) & (predictions >= 0)


def build_target_mask(labels: Tensor, num_classes: int, targeted: bool) -> Tensor:
    """Return the (N, num_classes) mask of the classes that count as a success."""
    return one_hot(labels, num_classes).bool() == targeted


def compute_ensemble_logits(models: Sequence[nn.Module], images: Tensor) -> Tensor:
    """Return logits of shape (models, N, outputs). An output after the last class is the logit of a rejection."""
    return torch.stack([compute_logits(model, images) for model in models])


def compute_target_log_odds(logits: Tensor, target_mask: Tensor) -> Tensor:
    """Return the ensemble's log-odds of the target classes against all other outputs, rejection included.

    The target term uses the mean logits, so that all models move toward the same class. Unlike a probability, the
    log-odds keep their gradient when the models are confident.
    """
    target_mask = pad(target_mask, (0, logits.shape[2] - target_mask.shape[1]))
    target_logit = logits.mean(0).masked_fill(~target_mask, -torch.inf).logsumexp(1)
    return target_logit - logits.masked_fill(target_mask, -torch.inf).logsumexp(2).mean(0)


def select_candidate_targets(logits: Tensor, target_mask: Tensor) -> Tensor:
    """Return one-hot masks (targets, N, classes) of the few targets with the highest mean logits."""
    num_classes = target_mask.shape[1]
    target_logits = logits.detach().mean(0)[:, :num_classes].masked_fill(~target_mask, -torch.inf)
    target_count = min(_CANDIDATE_TARGET_COUNT, int(target_mask.sum(1).min()))
    return one_hot(target_logits.topk(target_count).indices.T, num_classes).bool()
