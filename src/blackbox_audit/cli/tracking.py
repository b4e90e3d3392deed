"""Weights & Biases logging: one run for each job, and one for the report of a sweep."""

import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from blackbox_audit.attacks.registry import format_mode, get_attack
from blackbox_audit.config.schema import LoggerConfig, WandbMode
from blackbox_audit.constants import NULL
from blackbox_audit.errors import AuditError
from blackbox_audit.report.summary import build_summary
from blackbox_audit.results.stored import Run, get_examples_name

_EXAMPLE_IMAGE_COUNT = 8
_STEP_METRICS = ("epoch", "round")
_DEFENSE_COLUMNS = ("clean_accuracy", "null_rate", "agreement", "queries")
_SUMMARY_COLUMNS = ("robust_accuracy", "conditional_robust_accuracy", "ci_low", "ci_high", "queries")


@dataclass(frozen=True)
class WandbTracker:
    wandb_run: Any = None  # None if W&B is disabled. Every method is then a no-op.
    defined_metrics: set[str] = field(default_factory=set)

    def log_stage_metrics(self, metrics: Mapping[str, float]) -> None:
        """Log one step of a stage. A key that ends in "/epoch" or "/round" is the x-axis of the other keys."""
        if not self.wandb_run:
            return
        values = {sanitize_metric_name(key): value for key, value in metrics.items()}
        step_key = next((key for key in metrics if key.rpartition("/")[2] in _STEP_METRICS), None)
        if step_key:
            step_metric = sanitize_metric_name(step_key)
            for name in sorted(values.keys() - self.defined_metrics):
                options = {"hidden": True} if name == step_metric else {"step_metric": step_metric}
                self.wandb_run.define_metric(name, **options)
            self.defined_metrics.update(values)
        self.wandb_run.log(values)

    def log_results(self, run: Run) -> None:
        if not self.wandb_run:
            return
        import wandb

        summary = build_summary(run)
        pixels, caption = _render_strongest_examples(run)
        self.wandb_run.log(
            {
                **_collect_result_scalars(run.table, summary),
                "summary": _create_table(summary),
                "results": _create_table(run.table),
                "examples": wandb.Image(pixels, caption=caption),
            }
        )

    def log_report(self, report_paths: list[Path]) -> None:
        if not self.wandb_run:
            return
        import wandb

        tables = {path.stem: _create_table(pd.read_csv(path)) for path in report_paths if path.suffix == ".csv"}
        figures = {f"figure_{path.stem}": wandb.Image(str(path)) for path in report_paths if path.suffix == ".png"}
        self.wandb_run.log({sanitize_metric_name(name): media for name, media in (tables | figures).items()})


@contextmanager
def start_wandb_run(
    logger_config: LoggerConfig, output_directory: Path, name: str, run_config: dict[str, Any], group: str | None = None
) -> Iterator[WandbTracker]:
    """Start a run in `output_directory`, which is marked as failed if the block raises. `group` identifies a sweep."""
    mode = select_wandb_mode(logger_config.mode)
    if mode == "disabled":
        yield WandbTracker()
        return
    # W&B reads these only from the environment. By default it sends error reports and stages files under $HOME.
    staging_directory = str(output_directory.absolute() / "wandb" / "staging")
    defaults = {
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_SILENT": "true",
        "WANDB_DATA_DIR": staging_directory,
        "WANDB_CACHE_DIR": staging_directory,
    }
    variables: dict[str, str | None] = {key: value for key, value in defaults.items() if key not in os.environ}
    variables["WANDB_MODE"] = mode
    if group:  # These identify a single run, and a sweep has one run per job.
        variables |= {"WANDB_RUN_ID": None, "WANDB_RESUME": None}
    with _override_environment(variables):
        import wandb

        try:
            wandb_run = wandb.init(
                project=logger_config.project,
                entity=logger_config.entity,
                dir=output_directory,
                id=secrets.token_hex(6) if group else None,
                name=name,
                group=group,
                config=_sanitize_config_keys(run_config),
                mode=mode,
                reinit="create_new",
                settings=wandb.Settings(console="off", disable_git=True, x_disable_meta=True, x_disable_stats=True),
            )
        except wandb.Error as error:
            raise AuditError(f"W&B failed to start: {error} (logger=none disables it.)") from error
        try:
            yield WandbTracker(wandb_run)
        except BaseException:
            # The signal that preempts a job also ends W&B's service process. Its error must not replace the job's.
            with suppress(Exception):
                wandb_run.finish(exit_code=1)
            raise
        wandb_run.finish()


def select_wandb_mode(configured_mode: WandbMode) -> WandbMode:
    """Return the more restrictive of `configured_mode` and the environment variable WANDB_MODE."""
    environment_mode = os.environ.get("WANDB_MODE", "").lower()
    if "disabled" in (configured_mode, environment_mode):
        return "disabled"
    return "offline" if environment_mode in ("offline", "dryrun") else configured_mode


def sanitize_metric_name(name: str) -> str:
    """W&B can sort and filter only by names that match `[_a-zA-Z][_a-zA-Z0-9]*`, and it ignores their case."""
    identifier = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
    return identifier if identifier[:1].isalpha() else f"_{identifier}"


def _sanitize_config_keys(value: Any) -> Any:
    """W&B uses the period to address nested keys, so a key must not contain one."""
    if not isinstance(value, Mapping):
        return value
    return {str(key).replace(".", "_"): _sanitize_config_keys(item) for key, item in value.items()}


@contextmanager
def _override_environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    previous_values = {key: os.environ.get(key) for key in variables}
    _update_environment(variables)
    try:
        yield
    finally:
        _update_environment(previous_values)


def _update_environment(variables: Mapping[str, str | None]) -> None:
    for key, value in variables.items():
        if value is None:
            os.environ.pop(key, None)
        else:
            os.environ[key] = value


def _collect_result_scalars(table: pd.DataFrame, summary: pd.DataFrame) -> dict[str, float]:
    """Names omit the defense's name, so that the runs of a sweep over defenses share their columns in W&B."""
    prefixes = {name: "baseline_" if index else "" for index, name in enumerate(table.defense.unique())}
    scalars = {}
    for row in table.to_dict("records"):
        prefix, mode = prefixes[row["defense"]], format_mode(row["targeted"])
        scalars[f"{prefix}{row['attack']}_{mode}_defense_accuracy"] = row["defense_accuracy"]
        scalars |= {f"{prefix}{column}": row[column] for column in _DEFENSE_COLUMNS}
    for row in summary.to_dict("records"):
        prefix = f"{prefixes[row['defense']]}{row['threat_model']}_"
        scalars |= {f"{prefix}{column}": row[column] for column in _SUMMARY_COLUMNS}
    return {sanitize_metric_name(name): value for name, value in scalars.items()}


def _create_table(frame: pd.DataFrame) -> Any:
    import wandb

    return wandb.Table(dataframe=frame, allow_mixed_types=True)


def _render_strongest_examples(run: Run) -> tuple[np.ndarray, str]:
    """Return the pixels and the caption of an image grid for the attack with the lowest `defense_accuracy`."""
    rows = run.table[run.table.defense == run.table.defense.iloc[0]]
    row = min(rows.itertuples(), key=lambda row: (get_attack(row.attack).is_control, row.defense_accuracy))
    arrays = run.examples[get_examples_name(row.defense, row.attack, row.targeted)]
    image_rows = [np.concatenate(arrays[name][:_EXAMPLE_IMAGE_COUNT], axis=2) for name in ("clean", "adversarial")]
    pixels = (np.concatenate(image_rows, axis=1).transpose(1, 2, 0) * 255).round().astype(np.uint8)
    class_names = run.info["data"]["class_names"]
    predictions = [
        "null" if label == NULL else class_names[label] for label in arrays["answers"][:_EXAMPLE_IMAGE_COUNT]
    ]
    return pixels, f"Top: clean images. Bottom: {row.attack} examples. Predicted labels: {', '.join(predictions)}"
