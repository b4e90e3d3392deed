"""The labels that identify a series in a table, a legend or a file name."""

import re
from collections.abc import Iterable, Sequence

from blackbox_audit.report.evaluations import ADVERSARY_KEYS, CONDITION_KEYS, LABEL_KEYS
from blackbox_audit.report.series import Series, find_differing_labels


def select_label_keys(series_list: Sequence[Series], ignore: Sequence[str] = ()) -> list[str]:
    """Return the labels that identify a row: the defense, the varied keys, and any other label that differs."""
    keys = {"defense", *find_differing_labels(series_list), *(series_list[0].labels.keys() - LABEL_KEYS)}
    return [key for key in series_list[0].labels if key in keys and key not in ignore]


def select_adversary_keys(series: Series) -> list[str]:
    return [key for key in series.labels if key.partition(".")[0] in ADVERSARY_KEYS]


def select_defense_keys(series_list: Sequence[Series]) -> list[str]:
    """Return the labels that identify a defense, whichever adversary attacked it."""
    return select_label_keys(series_list, ignore=select_adversary_keys(series_list[0]))


def format_labels(series: Series, keys: Iterable[str]) -> str:
    """Format the labels `keys` for a sentence or a legend."""
    return ", ".join(
        ("" if key in ("dataset", "defense") else f"{key.removeprefix('adversary.')}=") + series.format_label(key)
        for key in keys
        if series.labels[key]
    )


def format_adversary(series: Series) -> str:
    """Format the adversary with those of its config keys that varied."""
    config_text = format_labels(series, [key for key in select_adversary_keys(series) if key not in ADVERSARY_KEYS])
    return f"{series.adversary_title}, {config_text}" if config_text else series.adversary_title


def format_dataset_and_adversary(series: Series) -> str:
    return f"{series.labels['dataset']}, adversary {series.adversary_title}"


def build_file_stem(kind: str, group: Sequence[Series], all_series: Sequence[Series], *suffixes: str) -> str:
    """Join `kind`, the dataset, the conditions that distinguish `group` within `all_series`, and `suffixes`."""
    distinguishing_keys = find_differing_labels(all_series, ignore=find_differing_labels(group))
    values = [group[0].labels[key][:40] for key in CONDITION_KEYS if key == "dataset" or key in distinguishing_keys]
    return re.sub(r"[^A-Za-z0-9-]+", "_", "-".join([kind, *values, *suffixes]))


def format_adversary_suffix(series: Series) -> str:
    return series.adversary_title.replace(" ", "").removesuffix("%")
