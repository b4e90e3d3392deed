"""Hard-label query interface to a defense, with validation, batching, retries, query counting and budgets."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from blackbox_audit.cache.context import StageContext
from blackbox_audit.config.budget import count_reserved_queries
from blackbox_audit.constants import NULL
from blackbox_audit.defenses.base import Defense
from blackbox_audit.errors import AuditError, QueryBudgetError
from blackbox_audit.oracle.query_log import SessionLog, compute_query_keys
from blackbox_audit.oracle.retry import call_with_retries
from blackbox_audit.torch_utils.batching import compute_batch_size
from blackbox_audit.torch_utils.images import to_float_images
from blackbox_audit.torch_utils.model_outputs import MIN_PROBABILITY_SAMPLE_COUNT
from blackbox_audit.torch_utils.seeding import draw_seed

_MIN_RESERVED_BATCH_COUNT = 16


@dataclass(eq=False)
class Oracle:
    """The only caller of a defense.

    Attributes:
        batch_size: The maximum number of images per call. None derives it from the defense's `max_batch_elements`.
        max_retries: The number of retries of a call after a transient error.
        max_total_queries: A hard cap on `total_query_count`.
        log_directory: The directory of the query log. None disables the log.
        total_query_count: All images sent to the defense, including failed calls and excluding replayed labels.
    """

    _defense: Defense
    num_classes: int
    _: KW_ONLY
    batch_size: int | None = None
    max_retries: int = 0
    max_total_queries: int | None = None
    log_directory: Path | None = None
    reset_defense: Callable[[], object] | None = None
    log_message: Callable[[str], None] = lambda message: None
    total_query_count: int = field(default=0, init=False)
    _before_batch_hook: Callable[[], object] | None = field(default=None, init=False)

    @property
    def can_reset(self) -> bool:
        return self.reset_defense is not None

    def reset_state(self) -> None:
        """Clear the query history of a stateful defense. Requires `can_reset`."""
        assert self.reset_defense
        call_with_retries(self.reset_defense, self.max_retries, self.log_message)

    def enable_resets(self) -> bool:
        """Reset the defense before each batch from now on, and return whether that is possible.

        Without `reset_defense`, a reset restores a snapshot of the defense's current state.
        """
        self.reset_defense = self.reset_defense or self._defense.create_state_snapshot()
        self._before_batch_hook = self.reset_defense  # Not reset_state, whose retries would multiply with the query's.
        return self.can_reset

    def disable_resets(self) -> None:
        """Stop resetting, and send queries to the original defense again instead of a restored snapshot."""
        self._before_batch_hook = None
        self._defense.discard_state_snapshot()

    def open_session(self, seed: int, budget: int | None = None) -> "QuerySession":
        """Start a query count and reseed a randomized defense, so that no stage depends on an earlier one."""
        if self.log_directory is None:
            return self.open_unlogged_session(seed, budget)
        self._defense.generator.manual_seed(seed)
        replay_or_query = partial(self._replay_or_query_batch, SessionLog(self.log_directory, seed))
        return QuerySession(replay_or_query, self._get_batch_size, budget)

    def open_unlogged_session(self, seed: int, budget: int | None = None) -> "QuerySession":
        """Like `open_session`, but neither read nor write the query log."""
        self._defense.generator.manual_seed(seed)
        return QuerySession(lambda images, query_offset: self._query_batch(images), self._get_batch_size, budget)

    def compute_diagnostics(self, seed: int, images: Tensor, labels: Tensor) -> dict[str, float]:
        self._defense.generator.manual_seed(seed)
        with torch.no_grad():
            return self._defense.compute_diagnostics(images, labels)

    def _get_batch_size(self, images: Tensor) -> int:
        batch_size = self.batch_size or compute_batch_size(self._defense.max_batch_elements, images)
        if self.max_total_queries is None or self.max_retries == 0:
            return batch_size
        # A retry repeats a whole batch, so the reserved queries must hold many batches.
        retry_batch_size = count_reserved_queries(self.max_total_queries) // _MIN_RESERVED_BATCH_COUNT
        return min(batch_size, max(retry_batch_size, MIN_PROBABILITY_SAMPLE_COUNT))

    def _replay_or_query_batch(self, log: SessionLog, images: Tensor, query_offset: int) -> Tensor:
        keys = compute_query_keys(images, query_offset)
        logged_labels = log.find_labels(keys)
        labels = torch.tensor([NULL if label is None else label for label in logged_labels], device=images.device)
        if missing_indices := [index for index, label in enumerate(logged_labels) if label is None]:
            missing_images = images[missing_indices]
            labels[missing_indices] = new_labels = self._query_batch(missing_images)
            log.append_labels([keys[index] for index in missing_indices], missing_images, new_labels, query_offset)
        else:
            draw_seed(self._defense.generator)  # A custom defense draws one seed per call, and later seeds must match.
        return labels

    def _query_batch(self, images: Tensor) -> Tensor:
        generator_state = self._defense.generator.get_state()

        def attempt_query() -> Tensor:
            if self._before_batch_hook:
                self._before_batch_hook()
            self._count_queries(len(images))
            self._defense.generator.set_state(generator_state)  # A retry repeats the random draws of the failed call.
            # The defense runs in float32 even inside an attack's autocast block. If it enables autocast itself, it
            # gets torch's default dtype and not the attack's.
            default_dtype = torch.bfloat16 if images.is_cpu else torch.float16
            with torch.no_grad(), torch.autocast(images.device.type, default_dtype, enabled=False):
                return self._defense(images)

        predictions = call_with_retries(attempt_query, self.max_retries, self.log_message)
        return _validate_labels(predictions, len(images), self.num_classes).to(images.device)

    def _count_queries(self, image_count: int) -> None:
        if self.max_total_queries is not None and self.total_query_count + image_count > self.max_total_queries:
            raise QueryBudgetError(
                f"max_total_queries={self.max_total_queries} would be exceeded: {self.total_query_count} images were "
                f"sent to the defense, including retries, and the next batch has {image_count}."
            )
        self.total_query_count += image_count


def _validate_labels(predictions: Tensor, image_count: int, num_classes: int) -> Tensor:
    """Return `predictions` as int64 labels on the CPU."""
    if predictions.shape != (image_count,):
        raise AuditError(
            f"The defense must return one label for each image, but for {image_count} images it returned "
            f"the shape {tuple(predictions.shape)}."
        )
    values = predictions.cpu().double()
    for invalid_mask, description in (
        (values.isnan(), "NaN"),
        (values != values.round(), "a fraction"),
        ((values < NULL) | (values >= num_classes), "a label out of range"),
    ):
        if invalid_mask.any():
            raise AuditError(
                f"The defense returned {description} ({values[invalid_mask][0]:g}). A label is an integer from 0 to "
                f"{num_classes - 1}, or {NULL} (NULL) for a rejection."
            )
    return values.long()


@dataclass
class QuerySession:
    """A function from images to labels: an attacker's only access to the defense."""

    _predict_labels: Callable[[Tensor, int], Tensor]  # of a batch and the index of its first image in the session
    _get_batch_size: Callable[[Tensor], int]
    budget: int | None
    query_count: int = 0

    def __call__(self, images: Tensor, progress: Callable[[int], object] | None = None) -> Tensor:
        if self.budget is not None and self.query_count + len(images) > self.budget:
            raise AuditError(
                f"{len(images)} more queries after {self.query_count} would exceed the budget of {self.budget}."
            )
        labels = images.new_empty(len(images), dtype=torch.long)
        batch_size = self._get_batch_size(images)
        for start in range(0, len(images), batch_size):
            batch = to_float_images(images[start : start + batch_size])
            labels[start : start + batch_size] = self._predict_labels(batch, self.query_count)
            self.query_count += len(batch)
            if progress:
                progress(len(batch))
        return labels


def label_images(context: StageContext, oracle: Oracle, images: Tensor) -> Tensor:
    """The scoring stage: one new predicted label per image, which no attacker receives."""
    with context.create_progress_bar(len(images)) as progress_bar:
        return oracle.open_session(context.seed)(images, progress_bar.update)


def compute_diagnostics(context: StageContext, oracle: Oracle, images: Tensor, labels: Tensor) -> dict[str, float]:
    return {name: float(value) for name, value in oracle.compute_diagnostics(context.seed, images, labels).items()}
