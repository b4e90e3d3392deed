"""The cascade: a query attack receives only the images that the transfer attack has not solved."""

import numpy as np

from blackbox_audit.attacks.registry import INCLUDED_THREAT_MODELS
from blackbox_audit.config.plan import PlannedAttack
from blackbox_audit.results.metrics import AttackResult


def find_previous_result(attack: PlannedAttack, results: list[AttackResult]) -> AttackResult | None:
    """Return the result whose solved images `attack` skips: one of the same mode, from a weaker threat model."""
    if not attack.spec.skips_solved_images:
        return None
    threat_models = INCLUDED_THREAT_MODELS.get(str(attack.spec.threat_model), ())
    for result in results:
        is_same_task = (result.attack.targeted, result.attack.images) == (attack.targeted, attack.images)
        if is_same_task and result.attack.spec.threat_model in threat_models and "solved" in result.arrays:
            return result
    return None


def merge_with_previous_result(arrays: dict[str, np.ndarray], previous_result: AttackResult) -> dict[str, np.ndarray]:
    """Extend `arrays`, which cover the unsolved images, to all images of `previous_result`."""
    is_solved = previous_result.arrays["solved"]
    solved_values = {
        "adversarial": previous_result.arrays["adversarial"],
        "first_predictions": previous_result.arrays["answers"],
        "queries": np.zeros(len(is_solved), np.int64),
        "found_at": previous_result.arrays["scoring_queries"],  # An attacker would query the same candidates in order.
        "started": is_solved,
    }
    merged_arrays = {name: solved_values[name].copy() for name in arrays}
    for name, array in arrays.items():
        merged_arrays[name][~is_solved] = array
    return merged_arrays
