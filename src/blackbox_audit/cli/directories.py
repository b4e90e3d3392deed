"""Names of output directories, and the check that they are writable."""

import hashlib
import secrets
import tempfile
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from blackbox_audit.cli.messages import USER_ERRORS, exit_with_error
from blackbox_audit.errors import AuditError
from blackbox_audit.results.file_names import sanitize_file_name

_RESULT_INDEPENDENT_PREFIXES = ("launcher=", "logger=", "logger.", "progress=", "cache_dir=")
# A directory name joins up to three components and a suffix, and common file systems limit it to 255 bytes.
_MAX_COMPONENT_BYTES = 64


def register_resolvers() -> None:
    """Register the resolvers that conf/command_line.yaml uses."""
    OmegaConf.register_new_resolver("job_hash", hash_overrides, replace=True)
    OmegaConf.register_new_resolver("path_component", sanitize_path_component, replace=True)
    # Hydra copies the resolver cache from a sweep to its jobs, so that all of them resolve the same suffix.
    OmegaConf.register_new_resolver("random_suffix", lambda: secrets.token_hex(4), use_cache=True, replace=True)


def hash_overrides(overrides: list[str]) -> str:
    """Hash the overrides that affect results, so that a job's directory is the same under any launcher or logger."""
    result_overrides = sorted(
        override for override in overrides if not override.lstrip("+").startswith(_RESULT_INDEPENDENT_PREFIXES)
    )
    return hashlib.sha256(repr(result_overrides).encode()).hexdigest()[:8]


def sanitize_path_component(name: object) -> str:
    return sanitize_file_name(str(name), _MAX_COMPONENT_BYTES)


def validate_writable_directory(directory: Path, key: str) -> None:
    """Raise unless files can be created in `directory`, the value of the config key `key`. It need not exist yet."""
    directory = directory.absolute()
    try:
        existing_path = next(path for path in (directory, *directory.parents) if path.exists())
        tempfile.TemporaryFile(dir=existing_path).close()
    except OSError as error:
        raise AuditError(f"{key}: cannot write to {directory}: {error.strerror}.") from error


def validate_cache_directory(config: DictConfig) -> None:
    if config.cache_dir is not None:
        validate_writable_directory(Path(str(config.cache_dir)).expanduser(), "cache_dir")


class OutputDirectoryCallback(Callback):
    """Checks the output directory before Hydra creates it."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        _validate_directory_or_exit(config, "hydra.run.dir")

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        _validate_directory_or_exit(config, "hydra.sweep.dir")


def _validate_directory_or_exit(config: DictConfig, key: str) -> None:
    # Hydra converts a callback's Exception to a warning and continues. SystemExit propagates.
    try:
        validate_writable_directory(Path(str(OmegaConf.select(config, key))), key)
    except USER_ERRORS as error:
        exit_with_error(error)
