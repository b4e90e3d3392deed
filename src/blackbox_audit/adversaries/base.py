"""Definitions common to all adversaries."""

from typing import TypedDict

from blackbox_audit.torch_utils.freezing import StateDict

MIN_IMAGE_COUNT = 32  # Neither data_fraction nor max_queries reduces the attacker's images below this.


class SurrogateTrainingResult(TypedDict):
    state_dicts: list[StateDict | None]  # one per surrogate; None if it was dropped
    attacker_image_count: int
    rounds: list[dict[str, int]]  # "round", "queries", "nulls" and "images", as stored in run.json
