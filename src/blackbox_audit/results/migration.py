"""Migration of a stored run to the current format version."""

from typing import Any

import pandas as pd

FORMAT_VERSION = 2
DEFAULT_NORM = "linf"


def migrate_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return a copy of `table` with the columns that format 2 added."""
    return table.assign(norm=DEFAULT_NORM)


def migrate_info(info: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of `info` with the keys that format 2 added, null or empty where they were not measured."""
    return {
        "error": None,
        **info,
        "format_version": FORMAT_VERSION,
        "data": {"duplicate_attacker_images": None, **info["data"]},
        "evaluations": [_migrate_evaluation(evaluation) for evaluation in info["evaluations"]],
    }


def _migrate_evaluation(evaluation: dict[str, Any]) -> dict[str, Any]:
    robustness_defaults = {"norm": DEFAULT_NORM, **dict.fromkeys(("queries", "eps_curve", "per_class"))}
    return {
        **dict.fromkeys(("clean_per_class", "fingerprint", "is_randomized", "is_stateful")),
        "skipped_attacks": {},
        **evaluation,
        "headlines": [robustness_defaults | robustness_record for robustness_record in evaluation["headlines"]],
    }
