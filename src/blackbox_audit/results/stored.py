"""Reading and writing the stored format of docs/format.md. This module imports no torch."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from blackbox_audit.constants import ERROR_FILE
from blackbox_audit.errors import AuditError
from blackbox_audit.results.file_names import sanitize_file_name
from blackbox_audit.results.migration import FORMAT_VERSION, migrate_info, migrate_table
from blackbox_audit.results.output_files import (
    create_staging_directory,
    find_generated_files,
    iterate_candidate_names,
    move_files,
)
from blackbox_audit.results.results_csv import read_results_csv, write_results_csv

FALLBACK_SUBDIRECTORY = "blackbox-audit"
_MAX_STEM_BYTES = 251  # File systems allow 255 bytes, and ".npz" takes 4.
_TRUNCATED_NAME_BYTES = 90

Arrays = dict[str, np.ndarray]


class ExampleFiles(Mapping[str, Arrays]):
    """A run's examples, loaded lazily from `paths`."""

    def __init__(self, paths: dict[str, Path]) -> None:
        self.paths = paths

    def __getitem__(self, name: str) -> Arrays:
        with np.load(self.paths[name], allow_pickle=False) as arrays:
            return dict(arrays)

    def __contains__(self, name: object) -> bool:
        return name in self.paths

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)

    def __len__(self) -> int:
        return len(self.paths)


@dataclass(eq=False, repr=False)
class Run:
    table: pd.DataFrame  # results.csv
    info: dict[str, Any]  # run.json
    examples: Mapping[str, Arrays] = field(default_factory=dict)  # examples/, which a shared run may lack


def get_examples_name(defense: str, attack: str, targeted: bool | None = None) -> str:
    """Return the key in `Run.examples`, which is a valid file stem. `attack="clean"` selects the whole test set."""
    mode_suffix = {None: "", True: "-targeted", False: "-untargeted"}[targeted]
    prefix, suffix = sanitize_file_name(defense), sanitize_file_name(f"-{attack}{mode_suffix}")
    if len(f"{prefix}{suffix}".encode()) > _MAX_STEM_BYTES:
        digest = hashlib.sha256(defense.encode(errors="backslashreplace")).hexdigest()[:8]
        prefix = f"{sanitize_file_name(defense, _TRUNCATED_NAME_BYTES)}-{digest}"
    return prefix + suffix


def write_run(run: Run, output_directory: Path) -> Path:
    """Store `run` as one transaction, and return the directory that contains it.

    That is `output_directory`, or its subdirectory FALLBACK_SUBDIRECTORY if run.json, results.csv or examples is the
    name of a user's file. A previous run with different results moves to a new `replaced-N` subdirectory.
    """
    previous_info = _read_info_if_valid(output_directory)
    examples_directory = output_directory / "examples"
    has_user_files = previous_info is None and any(
        (output_directory / name).exists(follow_symlinks=False) for name in ("run.json", "results.csv")
    )
    if has_user_files or examples_directory.is_file():
        return write_run(run, output_directory / FALLBACK_SUBDIRECTORY)

    with create_staging_directory(output_directory, "the results") as staging_directory:
        previous_paths = [] if previous_info is None else _list_run_files(output_directory, previous_info)
        user_file_names = [path.name for path in examples_directory.glob("*") if path not in previous_paths]
        example_files = _assign_file_names(run.examples, user_file_names)
        info = {**run.info, "format_version": FORMAT_VERSION, "example_files": example_files}
        (staging_directory / "examples").mkdir()
        for name, arrays in run.examples.items():
            np.savez(staging_directory / "examples" / example_files[name], allow_pickle=False, **arrays)
        write_results_csv(run.table, staging_directory / "results.csv")
        (staging_directory / "run.json").write_text(json.dumps(info, indent=1, allow_nan=False), encoding="utf-8")

        results_path = output_directory / "results.csv"
        if results_path.is_file() and results_path.read_bytes() == (staging_directory / "results.csv").read_bytes():
            archive_directory = staging_directory / "repeated"
        else:
            candidates = (output_directory / f"replaced-{suffix_number}" for suffix_number in count(1))
            archive_directory = next(path for path in candidates if not path.exists())
            if previous_paths:
                previous_paths += [output_directory / name for name in find_generated_files(output_directory)]
        # run.json marks a run as stored, so it is removed first and added last.
        staged_paths = reversed(_list_run_files(staging_directory, info))
        move_files(
            [(path, archive_directory / path.relative_to(output_directory)) for path in previous_paths]
            + [(path, output_directory / path.relative_to(staging_directory)) for path in staged_paths]
        )
    return output_directory


def read_run(run_directory: Path) -> Run:
    """Load a stored run, migrated to the current format version."""
    try:
        info = json.loads((run_directory / "run.json").read_bytes())
        version = info["format_version"]
        if version not in range(1, FORMAT_VERSION + 1):
            raise AuditError(
                f"{run_directory} has format version {version}; this release reads versions 1 to {FORMAT_VERSION}. "
                "Upgrade blackbox-audit."
            )
        table = read_results_csv(run_directory / "results.csv", version)
        examples = ExampleFiles(_find_example_files(run_directory, info))
        if version < FORMAT_VERSION:
            table, info = migrate_table(table), migrate_info(info)
        defenses = [evaluation["defense"] for evaluation in info["evaluations"]]
    except AuditError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise AuditError(f"{run_directory} does not contain a readable run.json and results.csv: {error!r}") from error
    if unknown_defenses := sorted(set(table["defense"]) - set(defenses)):
        raise AuditError(
            f"{run_directory / 'results.csv'} has the defense {unknown_defenses[0]!r}, but run.json lists {defenses}. "
            "Restore the original file."
        )
    info.pop("example_files", None)
    return Run(table, info, examples)


def find_runs(root: Path) -> list[Path]:
    """Return the directories of the finished runs at or below `root`."""
    run_directories = []
    for directory, subdirectories, file_names in os.walk(root):
        subdirectories[:] = [name for name in subdirectories if not re.fullmatch(r"\..*|replaced-\d+|wandb", name)]
        path = Path(directory)
        info = _read_info_if_valid(path)
        is_user_file = FALLBACK_SUBDIRECTORY in subdirectories and info is None
        # A failed run leaves a partial result, or error.txt beside the previous run.json.
        has_failed = ERROR_FILE in file_names or (info is not None and info.get("error") is not None)
        if "run.json" in file_names and not has_failed and not is_user_file:
            run_directories.append(path)
    return sorted(run_directories)


def _read_info_if_valid(directory: Path) -> dict[str, Any] | None:
    """Return the content of run.json, or None if it is absent or was not written by this package."""
    try:
        info = json.loads((directory / "run.json").read_bytes())
        _find_example_files(directory, info)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return info


def _find_example_files(run_directory: Path, info: dict[str, Any]) -> dict[str, Path]:
    if info["format_version"] == 1:
        file_names = {name: f"{name}.npz" for name in _iterate_format_1_example_names(info)}
    else:
        file_names = info["example_files"]
    paths = {name: run_directory / "examples" / Path(file_name).name for name, file_name in file_names.items()}
    return {name: path for name, path in sorted(paths.items()) if path.is_file()}


def _iterate_format_1_example_names(info: dict[str, Any]) -> Iterator[str]:
    for evaluation in info["evaluations"]:
        defense = evaluation["defense"]
        yield get_examples_name(defense, "clean")
        yield from (get_examples_name(defense, f"headline-{entry['threat']}") for entry in evaluation["headlines"])
        yield from (get_examples_name(defense, name, mode) for name in info["attacks"] for mode in (False, True))


def _list_run_files(run_directory: Path, info: dict[str, Any]) -> list[Path]:
    paths = [run_directory / "run.json", run_directory / "results.csv"]
    return [path for path in paths if path.is_file()] + list(_find_example_files(run_directory, info).values())


def _assign_file_names(names: Iterable[str], reserved_file_names: list[str]) -> dict[str, str]:
    """Map each name to a file name that is distinct even on a case-insensitive file system."""
    used_names = {file_name.casefold() for file_name in reserved_file_names}
    file_names = {}
    for name in names:
        candidates = iterate_candidate_names(f"{name}.npz")
        file_names[name] = next(candidate for candidate in candidates if candidate.casefold() not in used_names)
        used_names.add(file_names[name].casefold())
    return file_names
