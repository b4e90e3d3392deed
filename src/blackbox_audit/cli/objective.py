"""The value that a job returns to Hydra's sweepers."""

from blackbox_audit.attacks.registry import get_attack
from blackbox_audit.config.objective import ObjectiveConfig
from blackbox_audit.errors import AuditError
from blackbox_audit.report.summary import build_summary
from blackbox_audit.results.stored import Run

_THREAT_MODEL_PRIORITY = ("query", "transfer", "user")


def compute_objective(run: Run, objective: ObjectiveConfig) -> float:
    """Return `objective.metric` of the audited defense, whose rows precede the baseline's in `run.table`."""
    defense_name = run.table.defense.iloc[0]
    if objective.is_summary_metric:
        return _select_summary_metric(run, defense_name, objective.metric)
    rows = run.table[run.table.defense == defense_name]
    rows = rows[[not get_attack(name).is_control for name in rows.attack]]
    if objective.attack:
        rows = rows[rows.attack == objective.attack]
    if objective.mode:
        rows = rows[rows.targeted == (objective.mode == "targeted")]
    return float(rows[objective.metric].mean())


def _select_summary_metric(run: Run, defense_name: str, metric: str) -> float:
    summary = build_summary(run)
    values = summary[summary.defense == defense_name].set_index("threat_model")[metric]
    for threat_model in _THREAT_MODEL_PRIORITY:
        if threat_model in values.index:
            return float(values[threat_model])
    raise AuditError(f"objective.metric={metric} requires an untargeted hard-label attack, and the run has none.")
