"""The first tables of a report: the summary, with one row per defense and threat model, and the leaderboard."""

from collections.abc import Sequence

import pandas as pd

from blackbox_audit.report.captions import CONDITIONAL_ACCURACY_NOTE, ROBUST_ACCURACY_NOTE
from blackbox_audit.report.estimate import Estimate, get_value_or_zero
from blackbox_audit.report.findings import DefenseSummary, Finding, list_findings, summarize_defenses
from blackbox_audit.report.names import (
    HARD_LABEL_THREAT_MODELS,
    REFERENCE_THREAT_MODELS,
    format_threat_model,
    sort_threat_models,
)
from blackbox_audit.report.series import Series, load_run_series
from blackbox_audit.report.table import DisplayText, Row, Table, build_label_cells
from blackbox_audit.report.verdicts import INCOMPLETE, INCONCLUSIVE, decide_verdict
from blackbox_audit.report.weaknesses import is_at_noise_level
from blackbox_audit.results.stored import Run

SUMMARY_COLUMNS = [
    *("defense", "norm", "eps", "image_count", "threat_model", "clean_accuracy", "rejection_rate"),
    *("conditional_robust_accuracy", "ci_low", "ci_high", "robust_accuracy", "queries", "verdict"),
]
_REFERENCE_NOTE = (
    "Gray-box attacks the undefended model's weights, and white-box the defense's; a cell is empty if its attack was "
    "not run. A reference above the hard-label result shows a weaker attack, not a more robust defense."
)


def build_summary(run: Run) -> pd.DataFrame:
    """Return the content of summary.csv. The audited defense precedes its baseline."""
    rows = [_build_summary_record(finding) for series in load_run_series(run) for finding in list_findings(series)]
    return pd.DataFrame(rows, columns=SUMMARY_COLUMNS)


def _build_summary_record(finding: Finding) -> dict[str, object]:
    (robustness_record,), totals = finding.records, finding.series.evaluations[0].totals
    return {
        "defense": totals["defense"],
        "norm": totals["norm"],
        "eps": robustness_record["eps"],
        "image_count": robustness_record["n"],
        "threat_model": finding.threat_model,
        "clean_accuracy": totals["clean_accuracy"],
        "rejection_rate": totals["null_rate"],
        "conditional_robust_accuracy": robustness_record["accuracy"],
        "ci_low": robustness_record["ci_low"],
        "ci_high": robustness_record["ci_high"],
        "robust_accuracy": robustness_record["overall"],
        "queries": robustness_record["queries"] or 0,
        "verdict": decide_verdict(finding),
    }


def build_summary_table(series_list: Sequence[Series]) -> Table:
    summaries = summarize_defenses(series_list)
    has_several_adversaries = any(len(summary.series_list) > 1 for summary in summaries)
    rows = [
        build_label_cells(finding.series, summary.label_keys)
        | {
            "Threat model": DisplayText(format_threat_model(finding.threat_model), finding.threat_model),
            "Adversary": summary.describe_adversary(finding) if has_several_adversaries else "",
            "Clean accuracy (%)": finding.series.estimate_total("clean_accuracy"),
            "Rejection rate (%)": finding.series.estimate_total("null_rate"),
            "Conditional robust accuracy (%)": finding.conditional_robust_accuracy or "",
            "Robust accuracy (%)": finding.robust_accuracy or "",
            "Images": finding.image_count,
            "Queries": finding.query_count or "",
            "Verdict": decide_verdict(finding),
        }
        for summary in summaries
        for finding in summary.findings
    ]
    return Table(
        "summary",
        "Robust accuracy under each threat model",
        rows,
        series_list,
        [CONDITIONAL_ACCURACY_NOTE, ROBUST_ACCURACY_NOTE],
        states_threat_model=True,
    )


def build_leaderboard_table(series_list: Sequence[Series], name: str) -> Table:
    """Rank the defenses of one dataset by their lowest hard-label robust accuracy."""
    summaries = [summary for summary in summarize_defenses(series_list) if summary.findings]
    threat_models = sort_threat_models(finding.threat_model for summary in summaries for finding in summary.findings)
    deciding_findings = {id(summary): _select_deciding_finding(summary) for summary in summaries}
    summaries.sort(key=lambda summary: _get_rank_key(deciding_findings[id(summary)]))
    has_several_adversaries = len({series.adversary_title for series in series_list}) > 1
    rows: list[Row] = []
    for rank, summary in enumerate(summaries, 1):
        deciding_finding = deciding_findings[id(summary)]
        accuracies: dict[str, Estimate | str | None] = {
            finding.threat_model: "noise level" if is_at_noise_level(finding) else finding.robust_accuracy
            for finding in summary.findings
        }
        row: Row = {"Rank": str(rank) if _is_ranked(deciding_finding) else ""}
        row |= build_label_cells(deciding_finding.series, summary.label_keys)
        row["Clean accuracy (%)"] = deciding_finding.series.estimate_total("clean_accuracy")
        row["Rejection rate (%)"] = deciding_finding.series.estimate_total("null_rate")
        for threat_model in threat_models:
            row[f"Robust accuracy, {format_threat_model(threat_model)} (%)"] = accuracies.get(threat_model, "")
        row["Adversary"] = summary.describe_adversary(deciding_finding) if has_several_adversaries else ""
        rows.append(row | {"Verdict": decide_verdict(deciding_finding)})
    notes = [
        "Rank and verdict follow the lowest hard-label robust accuracy. An inconclusive or incomplete result has no "
        "rank. Noise level: the attacks neither clearly outperformed random noise nor succeeded on most images.",
        ROBUST_ACCURACY_NOTE,
    ]
    if any(name in REFERENCE_THREAT_MODELS for name in threat_models):
        notes.append(_REFERENCE_NOTE)
    title = f"Leaderboard, {series_list[0].labels['dataset']}"
    return Table(name, title, rows, series_list, notes, states_threat_model=True)


def _select_deciding_finding(summary: DefenseSummary) -> Finding:
    hard_label_findings = [finding for finding in summary.findings if finding.threat_model in HARD_LABEL_THREAT_MODELS]
    # Reversed, so that a tie selects the stronger threat model.
    candidates = reversed(hard_label_findings or summary.findings)
    return min(candidates, key=lambda finding: get_value_or_zero(finding.robust_accuracy))


def _is_ranked(finding: Finding) -> bool:
    return not decide_verdict(finding).startswith((INCONCLUSIVE, INCOMPLETE))


def _get_rank_key(finding: Finding) -> tuple[bool, float]:
    return not _is_ranked(finding), -get_value_or_zero(finding.robust_accuracy)
