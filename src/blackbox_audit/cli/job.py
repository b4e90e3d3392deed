"""One job of the command line: load its inputs, run the audit, and store and print the results."""

import sys
from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig

from blackbox_audit.cli.command_line import format_command, parse_overrides
from blackbox_audit.cli.job_status import SweepManifest
from blackbox_audit.cli.objective import compute_objective
from blackbox_audit.cli.tracking import start_wandb_run
from blackbox_audit.config.loading import parse_audit_config
from blackbox_audit.config.schema import AuditConfig
from blackbox_audit.data.npz import load_examples
from blackbox_audit.data.selection import load_dataset
from blackbox_audit.defenses.loading import load_defense_specs
from blackbox_audit.pipeline.run import run_audit
from blackbox_audit.report.console import format_run_summary
from blackbox_audit.report.write import save_run
from blackbox_audit.results.stored import Run


@dataclass(frozen=True)
class Job:
    output_directory: Path
    overrides: list[str]
    manifest: SweepManifest | None = None  # None for a single run

    def run_and_store_audit(self, composed_config: DictConfig, config: AuditConfig) -> float:
        """Return the objective. `config` is `composed_config` after validation."""
        defense_specs = load_defense_specs(config)
        dataset = load_dataset(config.dataset)
        if config.dataset.name == "custom" or config.dataset.image_size:
            # The image shape selects the per-dataset defaults, including those of a built-in defense.
            config = parse_audit_config(composed_config, dataset.image_shape)
            if config.defense.module != "custom":
                defense_specs = load_defense_specs(config)
        examples = None if config.attack.examples is None else load_examples(config.attack.examples)

        run_name, group = self.output_directory.name, self.manifest.group if self.manifest else None
        run_config = config.model_dump(mode="json")
        with start_wandb_run(config.logger, self.output_directory, run_name, run_config, group) as tracker:
            run = run_audit(
                config,
                dataset,
                defense_specs,
                examples,
                self._log_message,
                tracker.log_stage_metrics,
                store_run=self._store_run,
            )
            tracker.log_results(run)
        return compute_objective(run, config.objective)

    def _store_run(self, run: Run) -> None:
        run.info.update(
            command=format_command(self.overrides, self.manifest.program if self.manifest else None),
            sweep_command=self.manifest.command if self.manifest else None,
            overrides=parse_overrides(self.overrides),
        )
        if self.manifest:
            save_run(run, self.output_directory, include_figures=False)
            return
        try:
            report_path = save_run(run, self.output_directory)
        finally:  # The summary is printed even if the run cannot be stored.
            print(f"\n{format_run_summary(run)}", flush=True)
        print(f"\nResults and examples: {report_path.parent}\nReport: {report_path}")

    def _log_message(self, message: str) -> None:
        if self.manifest is None:
            print(message, file=sys.stderr)
