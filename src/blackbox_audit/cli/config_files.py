"""Validation of the YAML files that a command selects, with errors that name the file and the cause."""

import codecs
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import yaml
from omegaconf import DictConfig, OmegaConf

from blackbox_audit.cli.command_line import parse_overrides
from blackbox_audit.errors import AuditError

_PACKAGE_HEADER = "# @package _global_"
_PACKAGE_HEADER_PATTERN = re.compile(r"\s*# *@package +\S+[ \t]*$", re.MULTILINE)
_UTF16_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def validate_config_files(overrides: Iterable[str], search_path: Sequence[Path]) -> None:
    """Validate each option that `overrides` select from a config group, and the options in its defaults list."""
    pending_options = [
        (group, name.strip(" '\""))
        for group, names in parse_overrides(overrides).items()
        if any((directory / group).is_dir() for directory in search_path)
        for name in names.strip("[]").split(",")
    ]
    visited_paths = set()
    while pending_options:
        group, name = pending_options.pop()
        path = _find_option_file(group, name, search_path)
        if path and path not in visited_paths:
            visited_paths.add(path)
            pending_options += _list_default_options(_load_option_file(path, group), group)


def _find_option_file(group: str, name: str, search_path: Sequence[Path]) -> Path | None:
    """Return None for an unknown option, which Hydra reports with the list of valid ones."""
    for suffix in (".yaml", ".yml"):
        for directory in search_path:
            if (path := directory / group / f"{name.removesuffix(suffix)}{suffix}").is_file():
                return path
    return None


def _load_option_file(path: Path, group: str) -> DictConfig:
    if path.suffix != ".yaml":
        raise AuditError(f"{path}: Hydra reads only the extension .yaml. Rename the file to {path.stem}.yaml.")
    try:
        text = path.read_text(encoding="utf-8")
    except UnicodeDecodeError as error:
        encoding = "UTF-16" if error.object.startswith(_UTF16_BYTE_ORDER_MARKS) else "not UTF-8"
        raise AuditError(f"{path}: the encoding is {encoding}. Save it as UTF-8 without a byte order mark.") from error
    try:
        option = OmegaConf.create(text)
    except yaml.YAMLError as error:
        raise AuditError(f"{path}{_format_yaml_error(error, text)}") from error
    if not isinstance(option, DictConfig):
        raise AuditError(f"{path}: the top level must be a mapping of keys to values, got a list.")
    if group == "experiment":
        _validate_package_header(path, text)
    return option


def _format_yaml_error(error: yaml.YAMLError, text: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return f": invalid YAML: {str(error).splitlines()[0]}. The encoding must be UTF-8."
    line_index = error.problem_mark.line
    if "\t" in "".join(text.splitlines()[line_index : line_index + 1]):
        return f", line {line_index + 1}: YAML does not allow a tab here. Replace it with spaces."
    return f", line {line_index + 1}: invalid YAML: {error.problem}."


def _validate_package_header(path: Path, text: str) -> None:
    """Hydra reads the header only at the start of the file. Without it, all keys are nested under `experiment`."""
    if text.startswith("\N{BYTE ORDER MARK}"):
        raise AuditError(
            f"{path}: Hydra ignores '{_PACKAGE_HEADER}' after a byte order mark (BOM). Save it as UTF-8 without a BOM."
        )
    if not _PACKAGE_HEADER_PATTERN.match(text):
        first_line = text.lstrip().partition("\n")[0]
        raise AuditError(f"{path}: the first line of an experiment must be '{_PACKAGE_HEADER}', got {first_line!r}.")


def _list_default_options(option: DictConfig, group: str) -> Iterator[tuple[str, str]]:
    """Yield the group and the name of each entry in the defaults list of `option`, which belongs to `group`."""
    for entry in OmegaConf.select(option, "defaults", default=None) or []:
        if isinstance(entry, DictConfig):
            for key, name in entry.items_ex(resolve=False):
                yield str(key).rpartition(" ")[2].lstrip("/"), str(name)
        else:
            yield group, str(entry)
