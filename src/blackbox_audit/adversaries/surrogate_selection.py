"""The strong adversary's selection among its surrogates.

Neither criterion suffices: against a vote, surrogates of equal accuracy differ in transfer, and at a small budget no
example transfers. Both use only the labels of the attacker's own images.
"""

from itertools import compress

import torch
from torch import Tensor, nn

from blackbox_audit.torch_utils.inference import predict_in_batches

_MAX_ERROR_RATIO = 1.25
_MIN_TRANSFER_RATIO = 0.8


def select_transferable_surrogates(surrogates: list[nn.Module], labels: Tensor, targets: Tensor) -> list[nn.Module]:
    """`labels[i]` are the defense's labels for the examples that `surrogates[i]` generated toward `targets`."""
    success_counts = (labels == targets).sum(1)
    return list(compress(surrogates, success_counts >= _MIN_TRANSFER_RATIO * success_counts.max()))


def select_accurate_surrogates(surrogates: list[nn.Module], images: Tensor, labels: Tensor) -> list[nn.Module]:
    """Select surrogates by their error count on the labeled `images`, which they were not trained on."""
    if len(images) == 0:
        return surrogates
    error_counts = torch.stack([(predict_in_batches(model, images).argmax(1) != labels).sum() for model in surrogates])
    return list(compress(surrogates, error_counts <= _MAX_ERROR_RATIO * error_counts.min()))
