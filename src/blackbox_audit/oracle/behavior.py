"""Detection of a randomized or stateful defense, by repeated queries of images that are not test images."""

import math
from typing import Literal, TypedDict

import torch
from torch import Tensor

from blackbox_audit.cache.context import StageContext
from blackbox_audit.constants import MAX_PROBE_BATCH_COUNT
from blackbox_audit.errors import AuditError
from blackbox_audit.oracle.session import Oracle
from blackbox_audit.torch_utils.images import from_float_images, to_float_images
from blackbox_audit.torch_utils.sampling import sample_images, sample_signs

SOURCE_IMAGES_PER_PROBE = 4  # the size of the pool that the probes are blended from, relative to `probe_count`

# A detector assigns one label to most repeats. A random shift has a standard deviation of up to sqrt(image_count / 2).
_MIN_HISTORY_SHIFT = 0.3
_MIN_SHIFT_DEVIATIONS = 3
# Few, because they remain in a snapshot, where a similarity detector rejects the attacker's images that resemble them.
_INITIAL_PROBE_COUNT = 16


class DefenseBehavior(TypedDict):
    is_randomized: bool
    # "reset": the state is cleared before each batch. "first_prediction": an image's first query counts instead.
    state_handling: Literal["none", "reset", "first_prediction"]
    query_count: int


def probe_defense(
    context: StageContext, oracle: Oracle, images: Tensor, probe_count: int, noise_scale: float, has_reset: bool
) -> DefenseBehavior:
    """Send up to MAX_PROBE_BATCH_COUNT batches of `probe_count` blends of `images`.

    `noise_scale` is the per-pixel perturbation at the full budget `eps`. `has_reset` means that the user supplied a
    reset function, and so declared the defense stateful.
    """
    session = oracle.open_session(context.seed, budget=MAX_PROBE_BATCH_COUNT * probe_count)

    def query_probes_twice(image_count: int) -> tuple[Tensor, Tensor, Tensor]:
        probes = _sample_probes(images, image_count)
        return probes, session(probes), session(probes)

    if has_reset:
        oracle.enable_resets()
    probes, first_labels, second_labels = query_probes_twice(min(_INITIAL_PROBE_COUNT, probe_count))
    if len(probes) < probe_count and not _depends_on_history(first_labels, second_labels):
        pairs = zip((probes, first_labels, second_labels), query_probes_twice(probe_count - len(probes)), strict=True)
        probes, first_labels, second_labels = map(torch.cat, pairs)
    state_handling: Literal["none", "reset", "first_prediction"] = "reset" if has_reset else "none"
    if _depends_on_history(first_labels, second_labels) and not has_reset and oracle.enable_resets():
        probes, first_labels, second_labels = query_probes_twice(probe_count)
        state_handling = "reset"
    if not _depends_on_history(first_labels, second_labels):
        is_randomized = not torch.equal(first_labels, second_labels)
        return {"is_randomized": is_randomized, "state_handling": state_handling, "query_count": session.query_count}

    oracle.disable_resets()
    new_probes = _sample_probes(images, len(probes))
    if _depends_on_history(*(session(_add_noise(batch, noise_scale)) for batch in (new_probes, probes))):
        raise AuditError(
            "The defense predicts differently for images that are similar to earlier queries, so it would detect every "
            "adversarial example merely because the audit scored its clean image. Pass a function that clears its "
            "history, as reset_defense in audit() or as defense.reset on the command line."
        )
    return {"is_randomized": False, "state_handling": "first_prediction", "query_count": session.query_count}


def configure_oracle(context: StageContext, oracle: Oracle, state_handling: str) -> Oracle:
    """Apply the result of `probe_defense`, which may have come from the cache."""
    if state_handling == "reset":
        oracle.enable_resets()
    return oracle


def _sample_probes(images: Tensor, image_count: int) -> Tensor:
    """Blends are new images, and those of two classes are near a boundary, where randomness changes the label."""
    start_images, end_images = sample_images(images, 2 * image_count).chunk(2)
    blends = start_images.lerp(end_images.flip(3), torch.empty_like(start_images[:, :1, :1, :1]).uniform_(0.1, 0.5))
    return from_float_images(blends, images.dtype)


def _add_noise(images: Tensor, scale: float) -> Tensor:
    if images.dtype == torch.uint8:
        scale = max(round(255 * scale), 1) / 255
    float_images = to_float_images(images)
    return from_float_images((float_images + scale * sample_signs(float_images)).clamp_(0, 1), images.dtype)


def _depends_on_history(first_labels: Tensor, second_labels: Tensor) -> bool:
    """Return whether one label, such as NULL, is far more frequent in `second_labels` than in `first_labels`."""
    distinct_labels = second_labels.unique()[:, None]
    max_count_increase = int(
        ((second_labels == distinct_labels).sum(1) - (first_labels == distinct_labels).sum(1)).max()
    )
    return max_count_increase >= max(
        _MIN_HISTORY_SHIFT * len(first_labels), _MIN_SHIFT_DEVIATIONS * math.sqrt(len(first_labels) / 2)
    )
