"""The tables that describe the experiment: the paper's Tables 1, A1 to A3 and A16, and the diagnostics."""

from collections.abc import Iterable, Sequence
from typing import Any

from blackbox_audit.report.estimate import estimate_field
from blackbox_audit.report.evaluations import ADVERSARY_KEYS, CONDITION_KEYS
from blackbox_audit.report.labels import select_defense_keys
from blackbox_audit.report.names import format_attack_title, format_eps, sort_attack_names
from blackbox_audit.report.series import Series, find_differing_labels, group_by_labels
from blackbox_audit.report.table import DisplayText, Heading, Row, Table, build_label_cells
from blackbox_audit.report.text import get_natural_sort_key, serialize_value

_TRAINING_HEADINGS: dict[str, Heading] = {
    "images": "Image pool",
    "rounds": "Rounds",
    "jacobian_step": "Lambda",
    "jacobian_sign": "Sign",
    "copies": DisplayText("Surrogates", "Copies"),
    "width": "Width",
    "optimizer": DisplayText("Optimizer", "Optimiser"),
    "learning_rate": "Learning rate",
    "schedule": "Schedule",
    "batch_size": DisplayText("Batch size", "Batch"),
    "epochs": "Epochs",
    "min_steps": DisplayText("Minimum steps", "Least steps"),
}
_CLEAN_ACCURACY_PREFIX = "clean_accuracy_at_fpr_"
_REJECTION_RATE_PREFIX = "null_rate_at_fpr_"


def build_setup_tables(series_list: Sequence[Series]) -> list[Table]:
    return [
        _build_mechanism_table(series_list),
        _build_training_table(series_list),
        _build_attack_config_table(series_list),
        _build_synthetic_model_table(series_list),
        _build_odds_table(series_list),
        _build_diagnostics_table(series_list),
    ]


def _build_mechanism_table(series_list: Sequence[Series]) -> Table:
    rows = []
    for series in series_list:
        info = series.evaluations[0].info
        cells: Row = {"Mechanisms": ", ".join(info["mechanisms"]) or "none stated", "Paper": info["paper"] or ""}
        rows.append(build_label_cells(series, ["defense"]) | cells)
    title = "The mechanisms of each defense (the paper's Table 1)"
    return Table("table-1-mechanisms", title, _deduplicate_rows(rows), series_list)


def _build_training_table(series_list: Sequence[Series]) -> Table:
    keys = [*_find_differing_conditions(series_list), *ADVERSARY_KEYS]
    rows = []
    for series in series_list:
        has_surrogates = any(evaluation.info["attacker_images"] for evaluation in series.evaluations)
        if not has_surrogates:
            continue
        adversary = series.evaluations[0].run.info["config"]["adversary"]
        values = adversary | adversary.get("recipe", {}) | {"copies": ", ".join(adversary.get("copies", []))}
        values["min_steps"] = values.get("min_steps") or None
        cells: Row = {heading: _build_config_cell(key, values.get(key)) for key, heading in _TRAINING_HEADINGS.items()}
        rows.append(build_label_cells(series, keys) | cells)
    title = "Surrogate training (the paper's Table A1)"
    note = "Epochs and steps are per round. Width is that of the first layer. Lambda and Sign set the Jacobian step."
    return Table("table-a1-training", title, _deduplicate_rows(rows), series_list, [note])


def _build_attack_config_table(series_list: Sequence[Series]) -> Table:
    keys = _find_differing_conditions(series_list)
    rows = []
    for series in series_list:
        for evaluation in series.evaluations:
            arguments_by_attack = evaluation.run.info["attacks"]
            for name in sort_attack_names(arguments_by_attack):
                arguments = ", ".join(
                    f"{key.replace('_', ' ')} {_build_config_cell(key, value)}"
                    for key, value in arguments_by_attack[name].items()
                    if value is not None
                )
                cells: Row = {"Attack": DisplayText(format_attack_title(name), name), "Settings": arguments}
                rows.append(build_label_cells(series, keys) | cells)
    return Table("table-a2-attacks", "Attack parameters (the paper's Table A2)", _deduplicate_rows(rows), series_list)


def _build_synthetic_model_table(series_list: Sequence[Series]) -> Table:
    keys = _find_differing_conditions(series_list)
    rows = []
    for group in group_by_labels(series_list, CONDITION_KEYS):
        architectures = (
            evaluation.run.info["synthetic_model"] for series in group for evaluation in series.evaluations
        )
        for layers in {serialize_value(layers): layers for layers in architectures}.values():
            for layer in layers:
                parameter_count = estimate_field([layer], "parameters", "count")
                cells: Row = {"Layer": layer["layer"], "Output": layer["output"], "Parameters": parameter_count}
                rows.append(build_label_cells(group[0], keys) | cells)
    return Table("table-a3-synthetic-model", "The synthetic model (the paper's Table A3)", rows, series_list)


def _build_odds_table(series_list: Sequence[Series]) -> Table:
    odds_series = [series for series in series_list if _list_fpr_settings(series)]
    rows = []
    for label_cells, diagnostics, first_series in _group_diagnostics(odds_series):
        for fpr in _list_fpr_settings(first_series):
            rejection_rate = estimate_field(diagnostics, _REJECTION_RATE_PREFIX + fpr)
            cells: Row = {
                '"FPR" setting': fpr,
                "Clean accuracy (%)": estimate_field(diagnostics, _CLEAN_ACCURACY_PREFIX + fpr),
                DisplayText("Clean rejection rate (%)", "Clean null rate"): rejection_rate,
            }
            rows.append(label_cells | cells)
    note = (
        'The "FPR" setting is the percentage of adversarial examples accepted, so a larger value rejects fewer '
        "images. It is not the rejection rate on clean images, which is measured."
    )
    title = "Clean accuracy of Odds at each setting (the paper's Table A16)"
    return Table("table-a16-odds", title, rows, odds_series, [note])


def _build_diagnostics_table(series_list: Sequence[Series]) -> Table:
    measured_series = [
        series for series in series_list if series.evaluations[0].info["diagnostics"] and not _list_fpr_settings(series)
    ]
    rows: list[Row] = [
        {**label_cells, DisplayText("Metric", "Figure"): name, "Value": estimate_field(diagnostics, name, "float")}
        for label_cells, diagnostics, _ in _group_diagnostics(measured_series)
        for name in diagnostics[0]
    ]
    return Table("diagnostics", "Defense-specific metrics on clean images", rows, measured_series)


def _group_diagnostics(series_list: Sequence[Series]) -> list[tuple[Row, list[dict[str, float]], Series]]:
    """Return each defense's label cells, diagnostics per training seed (no adversary changes them) and first series."""
    if not series_list:
        return []
    keys = select_defense_keys(series_list)
    groups = []
    for group in group_by_labels(series_list, keys):
        diagnostics_by_seed = {
            evaluation.seeds[0]: evaluation.info["diagnostics"] for series in group for evaluation in series.evaluations
        }
        groups.append((build_label_cells(group[0], keys), list(diagnostics_by_seed.values()), group[0]))
    return groups


def _list_fpr_settings(series: Series) -> list[str]:
    names = [name for name in series.evaluations[0].info["diagnostics"] if name.startswith(_CLEAN_ACCURACY_PREFIX)]
    return sorted((name.removeprefix(_CLEAN_ACCURACY_PREFIX) for name in names), key=get_natural_sort_key)


def _deduplicate_rows(rows: Iterable[Row]) -> list[Row]:
    return list({frozenset(row.items()): row for row in rows}.values())


def _find_differing_conditions(series_list: Sequence[Series]) -> list[str]:
    return [key for key in find_differing_labels(series_list) if key in CONDITION_KEYS]


def _build_config_cell(key: str, value: Any) -> str | DisplayText:
    text = "" if value is None else serialize_value(value)
    if isinstance(value, float):
        return DisplayText(format_eps(value) if key == "eps" else f"{value:.6g}", text)
    return text
