"""The worst case over an attack's candidate examples, as a cascade."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from blackbox_audit.attacks.targets import is_attack_success
from blackbox_audit.constants import NULL

# On a randomized defense a candidate is confirmed by this many successes before its second failure. With fewer,
# a small budget is often confirmed by chance, although the full budget would succeed more reliably.
_CONFIRMING_SUCCESS_COUNT = 32
_MAX_FAILURE_COUNT = 2
# An unconfirmed candidate replaces another only if its success count is higher by this margin.
_MIN_SUCCESS_COUNT_MARGIN = 3


class SelectionResult(NamedTuple):
    adversarial: Tensor
    solved: Tensor  # whether a candidate was confirmed, so that later attacks of the cascade can skip the image
    first_predictions: Tensor  # the first prediction for the selected candidate
    scoring_queries: Tensor


class CandidateSelector:
    """Scores candidates on the defense, and keeps the first that succeeds for each image.

    It exposes only `pending_indices` to an attack. The candidates therefore depend on no prediction about the
    attacked image, and the selection is scoring, like the worst case over several attacks.
    """

    def __init__(
        self,
        query_oracle: Callable[[Tensor], Tensor],
        images: Tensor,
        labels: Tensor,
        targeted: bool,
        is_randomized: bool,
        max_queries_per_image: int,
    ) -> None:
        self._query_oracle, self._labels, self._targeted = query_oracle, labels, targeted
        self._required_successes = _CONFIRMING_SUCCESS_COUNT if is_randomized else 1
        self._max_failures = _MAX_FAILURE_COUNT if is_randomized else 1
        self._max_queries_per_image = max_queries_per_image
        self._success_counts = torch.zeros_like(labels)
        self.result = SelectionResult(
            images.clone(), torch.zeros_like(labels).bool(), torch.full_like(labels, NULL), torch.zeros_like(labels)
        )

    @property
    def pending_indices(self) -> Tensor:
        return torch.where(~self.result.solved)[0]

    def submit_candidates(self, indices: Tensor, candidates: Tensor, is_default: bool = False) -> None:
        """Score `candidates` for the images at `indices`. A default candidate is kept even if it fails."""
        result = self.result
        success_counts, failure_counts = torch.zeros_like(indices), torch.zeros_like(indices)
        first_predictions = torch.full_like(indices, NULL)
        while True:
            is_undecided = (success_counts < self._required_successes) & (failure_counts < self._max_failures)
            (active_indices,) = torch.where(
                is_undecided & (result.scoring_queries[indices] < self._max_queries_per_image)
            )
            if len(active_indices) == 0:
                break
            predictions = self._query_oracle(candidates[active_indices])
            first_predictions[active_indices] = predictions.where(
                (success_counts + failure_counts)[active_indices] == 0, first_predictions[active_indices]
            )
            is_success = is_attack_success(predictions, self._labels[indices[active_indices]], self._targeted)
            success_counts[active_indices] += is_success
            failure_counts[active_indices] += ~is_success
            result.scoring_queries[indices[active_indices]] += 1

        is_confirmed = success_counts == self._required_successes
        is_selected = (
            is_confirmed | is_default | (success_counts >= self._success_counts[indices] + _MIN_SUCCESS_COUNT_MARGIN)
        )
        selected_indices = indices[is_selected]
        result.adversarial[selected_indices] = candidates[is_selected]
        result.first_predictions[selected_indices] = first_predictions[is_selected]
        self._success_counts[selected_indices] = success_counts[is_selected]
        result.solved[indices] = is_confirmed
