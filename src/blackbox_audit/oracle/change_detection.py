"""Probe queries that detect whether a defense has changed since its labels were logged."""

import math
from itertools import chain, pairwise, zip_longest
from pathlib import Path

import torch
from torch import Tensor

from blackbox_audit.attacks.quantization import quantize_images
from blackbox_audit.config.budget import count_reserved_queries
from blackbox_audit.oracle.query_log import PROBE_COUNT, load_probes, save_probes
from blackbox_audit.oracle.session import Oracle

DRAW_COUNT = 8
BOUNDARY_PAIR_COUNT = 4
BISECTION_STEPS = 10
_MAX_DETECTION_QUERIES = 2 * DRAW_COUNT * PROBE_COUNT
MAX_CACHE_PROBE_QUERIES = _MAX_DETECTION_QUERIES + BOUNDARY_PAIR_COUNT * (BISECTION_STEPS + 2)

_BOUNDARY_FILE_NAME = "boundary.pt"


def has_defense_changed(oracle: Oracle, log_directory: Path) -> bool:
    """Compare the logged labels of at most `PROBE_COUNT` images with new ones.

    Each image is queried until its label recurs, at most `DRAW_COUNT` times. If one does not, `DRAW_COUNT` further
    draws measure how many such labels randomness explains. For a deterministic defense, one mismatch is a change.

    Under `max_total_queries`, the probes get half of the reserved queries. A mismatch that needs more is a change.
    """
    query_cap = oracle.max_total_queries
    max_queries = _MAX_DETECTION_QUERIES if query_cap is None else count_reserved_queries(query_cap) // 2
    probes = [*load_probes(log_directory / _BOUNDARY_FILE_NAME), *_load_session_probes(log_directory)]
    probes = probes[: min(PROBE_COUNT, max_queries)]
    if not probes:
        return any(log_directory.glob("*.labels"))  # Labels that cannot be verified must not be reused.
    images = torch.stack([image for image, _ in probes])
    logged_labels = torch.tensor([label for _, label in probes])
    session = oracle.open_unlogged_session(seed=0)
    pending_indices = torch.arange(len(probes))
    for _ in range(DRAW_COUNT):
        if session.query_count + len(pending_indices) > max_queries:
            return True
        pending_indices = pending_indices[session(images[pending_indices]) != logged_labels[pending_indices]]
        if not len(pending_indices):
            return False
    if session.query_count + DRAW_COUNT * len(images) > max_queries:
        return True
    sampled_labels = torch.stack([session(images) for _ in range(DRAW_COUNT)])
    unreproduced_count = int((sampled_labels != logged_labels).all(0).sum())
    # The leave-one-out estimate: the mean number of labels per draw that no other draw reproduces.
    expected_count = int(((sampled_labels[:, None] == sampled_labels).sum(0) == 1).sum()) / DRAW_COUNT
    return unreproduced_count > expected_count + _compute_tolerance(expected_count, len(probes))


def _compute_tolerance(expected_count: float, probe_count: int) -> float:
    """Return four standard deviations of a binomial count with the mean `expected_count`."""
    return 4 * math.sqrt(expected_count * (1 - expected_count / probe_count))


def record_boundary_probes(oracle: Oracle, log_directory: Path) -> None:
    """Store images on both sides of the decision boundary, where even a slightly fine-tuned model changes its label."""
    path = log_directory / _BOUNDARY_FILE_NAME
    if path.exists():
        return
    pairs = [pair for pair in pairwise(_load_session_probes(log_directory)) if pair[0][1] != pair[1][1]]
    if not (pairs := pairs[:BOUNDARY_PAIR_COUNT]):
        return
    start_images, end_images = (torch.stack([pair[endpoint_index][0] for pair in pairs]) for endpoint_index in (0, 1))
    start_labels = torch.tensor([start[1] for start, _ in pairs])

    def interpolate_images(weights: Tensor) -> Tensor:
        images = start_images.lerp(end_images, weights.clamp(0, 1).view(-1, 1, 1, 1))
        return quantize_images(images)  # Some services accept only 8-bit images.

    session = oracle.open_unlogged_session(seed=1)
    lower_weights = torch.zeros(len(pairs))
    for step in range(1, BISECTION_STEPS + 1):
        middle_weights = lower_weights + 2**-step
        has_start_label = session(interpolate_images(middle_weights)) == start_labels
        lower_weights = middle_weights.where(has_start_label, lower_weights)
    # A margin of one interval on each side keeps floating-point noise from changing a label.
    interval = 2**-BISECTION_STEPS
    images = torch.cat([interpolate_images(lower_weights - interval), interpolate_images(lower_weights + 2 * interval)])
    save_probes(images, session(images), path)


def _load_session_probes(log_directory: Path) -> list[tuple[Tensor, int]]:
    """Interleave the probes of the latest sessions, which contain adversarial examples and the last attack queries."""
    paths = sorted(log_directory.glob("*.probes"), key=lambda path: path.stat().st_mtime_ns, reverse=True)
    interleaved_probes = chain.from_iterable(zip_longest(*map(load_probes, paths[:PROBE_COUNT])))
    # A stateful defense may reject an image that occurs twice in one batch.
    return list({probe[0].numpy().tobytes(): probe for probe in interleaved_probes if probe is not None}.values())
