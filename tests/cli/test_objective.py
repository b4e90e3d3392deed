import shlex
from types import SimpleNamespace

import pandas as pd
import pytest
from omegaconf import OmegaConf

from blackbox_audit.cli.objective import compute_objective
from blackbox_audit.config.objective import ObjectiveConfig
from blackbox_audit.errors import AuditError
from blackbox_audit.results.stored import find_runs, read_run
from tests.doc_pages import find_commands

RESULTS_TABLE = pd.DataFrame(
    [
        ("fd", "none", False, 1.0),
        ("fd", "noise", False, 0.9),
        ("fd", "pgd", False, 0.2),
        ("fd", "pgd", True, 0.6),
        ("fd", "mim", False, 0.1),
        ("vanilla", "pgd", False, 0.0),
    ],
    columns=["defense", "attack", "targeted", "defense_accuracy"],
)


@pytest.mark.parametrize(
    ("attack", "mode", "expected"),
    [(None, None, 0.3), ("pgd", None, 0.4), (None, "untargeted", 0.15), ("pgd", "targeted", 0.6)],
)
def test_table_metric_is_mean_over_selected_attacks_of_audited_defense(attack, mode, expected):
    objective = ObjectiveConfig(metric="defense_accuracy", attack=attack, mode=mode)
    assert compute_objective(SimpleNamespace(table=RESULTS_TABLE), objective) == pytest.approx(expected)


def compute_summary_objective(monkeypatch, threat_models):
    accuracies = {"white_box": 0.1, "query": 0.2, "transfer": 0.3, "user": 0.4}
    rows = [("vanilla", "query", 0.0), *(("fd", name, accuracies[name]) for name in threat_models)]
    summary = pd.DataFrame(rows, columns=["defense", "threat_model", "conditional_robust_accuracy"])
    monkeypatch.setattr("blackbox_audit.cli.objective.build_summary", lambda run: summary)
    objective = ObjectiveConfig(metric="conditional_robust_accuracy", attack=None, mode=None)
    return compute_objective(SimpleNamespace(table=RESULTS_TABLE), objective)


@pytest.mark.parametrize(
    ("threat_models", "expected"),
    [(["transfer", "query", "white_box", "user"], 0.2), (["user", "transfer"], 0.3), (["user"], 0.4)],
)
def test_summary_metric_uses_strongest_hard_label_threat_model(monkeypatch, threat_models, expected):
    assert compute_summary_objective(monkeypatch, threat_models) == expected


def test_summary_metric_without_hard_label_attack_raises(monkeypatch):
    with pytest.raises(AuditError, match="requires an untargeted hard-label attack"):
        compute_summary_objective(monkeypatch, ["white_box"])


def test_documented_optuna_command_maximizes_robust_accuracy(run_cli, capsys):
    (arguments,) = find_commands("blackbox-audit +sweeper=optuna")
    sweep_directory = run_cli("+sweeper=optuna", *shlex.split(arguments), "attack=rays", "hydra.sweeper.n_trials=3")

    accuracy_by_step = {}
    for run_directory in find_runs(sweep_directory):
        config = read_run(run_directory).info["config"]
        assert config["dataset"]["split"] == "validation"
        summary = pd.read_csv(run_directory / "summary.csv")
        accuracy_by_step[config["defense"]["high_step"]] = summary.robust_accuracy[0]
    results = OmegaConf.load(sweep_directory / "optimization_results.yaml")
    assert min(accuracy_by_step.values()) < max(accuracy_by_step.values()) == pytest.approx(results.best_value)
    assert accuracy_by_step[results.best_params["defense.high_step"]] == pytest.approx(results.best_value)
    assert set(pd.read_csv(sweep_directory / "tables" / "sweep.csv")["defense.high_step"].dropna()) == {
        *accuracy_by_step
    }
    assert "best_params" in capsys.readouterr().out
