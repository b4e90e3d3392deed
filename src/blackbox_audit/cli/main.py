"""The Hydra entry point. It imports torch only after the config has been validated."""

import argparse
import gc
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from unittest.mock import patch

import hydra
import psutil
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from blackbox_audit.cli.config_files import validate_config_files
from blackbox_audit.cli.directories import register_resolvers, validate_cache_directory
from blackbox_audit.cli.grid import is_job_skipped
from blackbox_audit.cli.job_status import SweepManifest, read_manifest, record_job_status
from blackbox_audit.cli.messages import USER_ERRORS, exit_with_error
from blackbox_audit.cli.sweep import report_on_exit
from blackbox_audit.config.loading import parse_audit_config
from blackbox_audit.torch_utils.allocator import set_malloc_thresholds

_CONFIG_PACKAGE = "blackbox_audit.conf"
_HYDRA_MAIN_MODULE = import_module("hydra.main")  # The attribute hydra.main is the decorator, not the module.

# At import time, because launcher workers import this module but do not call main().
register_resolvers()


def main() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then propagates exceptions instead of printing them.
    # Imports, configs and figures allocate millions of objects, and each full collection traverses all of torch's.
    gc.set_threshold(50_000)
    signal.signal(signal.SIGTERM, _terminate_process_tree)
    parser = _build_argument_parser()
    arguments = parser.parse_args()
    search_path = [Path(str(directory)) for directory in (files(_CONFIG_PACKAGE), arguments.config_dir) if directory]
    application = hydra.main(f"pkg://{_CONFIG_PACKAGE}", "config", version_base="1.3")(run_job)
    try:
        validate_config_files(arguments.overrides, search_path)
        with patch.object(_HYDRA_MAIN_MODULE, "get_args_parser", return_value=parser), report_on_exit():
            application()
    except KeyboardInterrupt:
        print("\nInterrupted. Rerun the command to resume from the cached stages.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    except USER_ERRORS as error:
        exit_with_error(error)


def run_job(composed_config: DictConfig) -> float | None:
    """Hydra's task function. Return the objective, or None for a skipped job."""
    set_malloc_thresholds()  # Here and not in main(), so that it also applies to launcher workers.
    hydra_config = HydraConfig.get()
    output_directory = Path(hydra_config.runtime.output_dir)
    overrides = list(hydra_config.overrides.task)
    try:
        if hydra_config.mode == RunMode.MULTIRUN:
            manifest = read_manifest(Path(hydra_config.sweep.dir))
            with record_job_status(output_directory, manifest.group, overrides, str(hydra_config.job.id)):
                return _validate_and_run_job(composed_config, output_directory, overrides, manifest)
        try:
            return _validate_and_run_job(composed_config, output_directory, overrides, None)
        except USER_ERRORS as error:
            exit_with_error(error)  # Hydra would print "Error executing job" before the message.
    finally:
        with suppress(OSError):
            output_directory.rmdir()  # Succeeds only if the directory is empty.


def _validate_and_run_job(
    composed_config: DictConfig, output_directory: Path, overrides: list[str], manifest: SweepManifest | None
) -> float | None:
    config = parse_audit_config(composed_config)
    if is_job_skipped(composed_config):
        return None
    validate_cache_directory(composed_config)
    from blackbox_audit.cli.job import Job

    return Job(output_directory, overrides, manifest).run_and_store_audit(composed_config, config)


def _build_argument_parser() -> argparse.ArgumentParser:
    """Hydra 1.3 passes a lazy object as `help`, which Python 3.14 rejects when the argument is added."""
    with patch.object(argparse.ArgumentParser, "_check_help", create=True):
        return _HYDRA_MAIN_MODULE.get_args_parser()


def _terminate_process_tree(signal_number: int, frame: object) -> None:
    """Exit without raising SystemExit, which a defense could catch. Every write is atomic, so no file is corrupted."""
    for child_process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child_process.terminate()
    os._exit(128 + signal_number)
