"""The tables of results. A `DisplayText` heading keeps the CSV header that users' scripts read."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from blackbox_audit.attacks.registry import ATTACKS, format_mode
from blackbox_audit.report.captions import CONDITIONAL_ACCURACY_NOTE, ROBUST_ACCURACY_NOTE, format_norm
from blackbox_audit.report.estimate import Estimate, estimate_field
from blackbox_audit.report.evaluations import CONDITION_KEYS
from blackbox_audit.report.findings import Finding, get_finding, list_findings, summarize_defenses
from blackbox_audit.report.labels import (
    build_file_stem,
    format_adversary,
    format_adversary_suffix,
    format_dataset_and_adversary,
    select_defense_keys,
    select_label_keys,
)
from blackbox_audit.report.names import (
    AttackKey,
    format_attack_heading,
    format_attack_title,
    format_eps,
    format_threat_model,
    get_attack_spec,
    is_control,
    sort_attacks,
    sort_threat_models,
)
from blackbox_audit.report.series import Series, group_by, group_by_adversary, group_by_labels
from blackbox_audit.report.table import Cell, DisplayText, Row, Table, build_label_cells
from blackbox_audit.report.text import serialize_value
from blackbox_audit.report.verdicts import decide_verdict
from blackbox_audit.report.weaknesses import list_finding_weaknesses, list_series_weaknesses

_CLEAN_ACCURACY = DisplayText("Clean accuracy (%)", "Clean")
_REJECTION_RATE = DisplayText("Rejection rate (%)", "Null rate")
_NOT_APPLICABLE = "not applicable"


def build_robustness_table(series_list: Sequence[Series]) -> Table:
    keys = select_label_keys(series_list)
    rows: list[Row] = []
    for series in series_list:
        for finding in (Finding(series, key) for key in series.robustness_records):
            threat_model = DisplayText(format_threat_model(finding.threat_model), finding.threat_model)
            cells: Row = {
                DisplayText("Threat model", "Threat"): threat_model,
                "Attacks": finding.attack_titles,
                DisplayText("Budget", "Bound"): DisplayText(format_eps(finding.eps), serialize_value(finding.eps)),
                "Images": finding.image_count,
                DisplayText("Conditional robust accuracy (%)", "Worst case"): finding.conditional_robust_accuracy or "",
                **_build_clean_cells(series),
                DisplayText("Robust accuracy (%)", "Right and unbroken"): series.estimate_robustness(
                    finding.key, "overall"
                ),
                "Weak attack": "yes" if list_finding_weaknesses(finding) else "no",
                DisplayText("Verdict", "Finding"): decide_verdict(finding),
            }
            rows.append(build_label_cells(series, keys) | cells)
    title = "Robust accuracy for each defense, adversary and threat model"
    return Table("headlines", title, rows, series_list, [CONDITIONAL_ACCURACY_NOTE, ROBUST_ACCURACY_NOTE])


def build_sweep_table(series_list: Sequence[Series], include_attacks: bool = True) -> Table:
    keys = select_label_keys(series_list)
    attacks = sort_attacks(attack for series in series_list for attack in series.rows) if include_attacks else []
    threat_models = sort_threat_models(name for series in series_list for name in series.threat_models)
    has_several_seeds = any(len(series.seed_evaluations) > 1 for series in series_list)
    # A result that no run of an adversary has does not apply to it. Any other absent result is missing.
    expected_results = {
        adversary: {result for series in group for result in (*series.rows, *series.threat_models)}
        for adversary, group in group_by(series_list, lambda series: series.adversary_title).items()
    }
    rows = []
    for series in series_list:
        expected = expected_results[series.adversary_title]
        row = build_label_cells(series, keys)
        row["Seeds"] = Estimate(float(len(series.seed_evaluations)), "count") if has_several_seeds else ""
        for name in threat_models:
            heading = DisplayText(
                f"Conditional robust accuracy, {format_threat_model(name)} (%)", f"Worst case, {name}"
            )
            row[heading] = _get_threat_model_cell(series, name) if name in expected else ""
        row |= _build_clean_cells(series)
        row["Weak attack"] = "yes" if list_series_weaknesses(series) else "no"
        for attack in attacks:
            row[format_attack_heading(attack)] = _get_attack_cell(series, attack) if attack in expected else ""
        rows.append(row)
    notes = [CONDITIONAL_ACCURACY_NOTE]
    if attacks:
        notes.append("The attacks' columns are defense accuracy (%). U: untargeted; T: targeted.")
    return Table("sweep", "Results against the varied keys", rows, series_list, notes, is_wide=True)


def build_adversary_tables(series_list: Sequence[Series]) -> Iterator[Table]:
    for group in group_by_labels(series_list, CONDITION_KEYS):
        adversary_groups = group_by_adversary(group)
        if len(adversary_groups) < 2:
            continue
        keys = select_defense_keys(group)
        cells = {
            (series, f"{format_adversary(series)}: {finding.threat_model} (%)"): finding.conditional_robust_accuracy
            or ""
            for adversary_group in adversary_groups
            for series in adversary_group
            for finding in list_findings(series)
        }
        headings = dict.fromkeys(heading for _, heading in cells)
        rows = []
        for defense_group in group_by_labels(group, keys):
            row = build_label_cells(defense_group[0], keys)
            for heading in headings:
                row[heading] = next(
                    (
                        cells[adversary_series, heading]
                        for adversary_series in defense_group
                        if (adversary_series, heading) in cells
                    ),
                    None,
                )
            rows.append(row | {_REJECTION_RATE: defense_group[0].estimate_total("null_rate")})
        name = build_file_stem("adversaries", group, series_list)
        title = f"Conditional robust accuracy under each adversary, {group[0].labels['dataset']}"
        yield Table(name, title, rows, group, [CONDITIONAL_ACCURACY_NOTE], is_wide=len(headings) > 3)


def build_per_class_tables(series_list: Sequence[Series]) -> Iterator[Table]:
    for group in group_by_labels(series_list, CONDITION_KEYS):
        rows = []
        for summary in summarize_defenses(group):
            findings = [finding for finding in summary.findings if finding.class_indices]
            for class_index in findings[0].class_indices if findings else ():
                row = build_label_cells(findings[0].series, summary.label_keys)
                row["Class"] = findings[0].series.class_names[class_index]
                row["Test images"] = findings[0].estimate_class(class_index, "test_images", "count")
                row["Attacked images"] = findings[0].estimate_class(class_index, "attacked_images", "count")
                row["Clean accuracy (%)"] = findings[0].estimate_class(class_index, "recall")
                for finding in findings:
                    heading = f"Robust accuracy, {format_threat_model(finding.threat_model)} (%)"
                    row[heading] = finding.estimate_class(class_index, "robust_recall") or ""
                rows.append(row)
        note = (
            "A class's robust accuracy is its clean accuracy times its conditional robust accuracy. It is empty if no "
            "image of the class was attacked."
        )
        title = f"Per-class robust accuracy, {group[0].labels['dataset']}"
        yield Table(build_file_stem("per-class", group, series_list), title, rows, group, [note])


def build_accuracy_tables(series_list: Sequence[Series]) -> Iterator[Table]:
    """Yield the paper's Tables A4 to A15. Under a paper adversary, a paper attack that was not run is missing."""
    paper_attacks = {key for series in series_list for key in series.rows if get_attack_spec(key.name).is_paper_attack}
    for condition_group in group_by_labels(series_list, CONDITION_KEYS):
        series_by_defense = group_by(condition_group, lambda series: series.labels["defense"])
        for group in group_by_adversary(condition_group):
            attacks = {attack for series in group for attack in series.rows}
            attacks |= {AttackKey(name) for series in group for name in series.skipped_attacks}
            columns = sort_attacks(attacks | paper_attacks if group[0].has_paper_adversary else attacks)
            keys = select_label_keys(group)
            rows: list[Row] = []
            for defense_group in series_by_defense.values():
                members = [series for series in defense_group if series in group]
                rows += [build_label_cells(series, keys) | _build_accuracy_cells(series, columns) for series in members]
                if not members:
                    row: Row = dict.fromkeys(build_label_cells(group[0], keys), "")
                    row |= build_label_cells(defense_group[0], ["defense"])
                    rows.append(row | dict.fromkeys(_build_accuracy_cells(group[0], columns)))
            notes = [
                "A rejection counts for the defense under attack, and against it on clean images. U: untargeted; "
                "T: targeted. The controls are the clean images scored again, and random noise of norm eps."
            ]
            if eps_values := {records[0]["eps"] for series in group for records in series.rows.values()} - {None, 0}:
                budgets = ", ".join(map(format_eps, sorted(eps_values)))
                notes.append(f"{format_norm(group[0])} perturbation budget: {budgets}.")
            name = build_file_stem("accuracy", group, series_list, format_adversary_suffix(group[0]))
            title = f"Defense accuracy (%), {format_dataset_and_adversary(group[0])}"
            yield Table(name, title, rows, group, notes, is_wide=True)


def build_detail_tables(series_list: Sequence[Series]) -> Iterator[Table]:
    for group in group_by_adversary(series_list):
        keys = select_label_keys(group)
        rows = [
            build_label_cells(series, keys) | _build_detail_cells(series, attack)
            for series in group
            for attack in series.rows
        ]
        notes = [
            "Improvement: defense accuracy minus the baseline's, each on its own images (the paper's Equation 1). "
            "Paired: the same on the clean images that both classify correctly.",
            "Distances are medians over the perturbed images.",
        ]
        if any(row["No start (%)"] for row in rows):
            notes.append("No start: the fraction of images for which the attack found no starting point.")
        name = build_file_stem("details", group, series_list, format_adversary_suffix(group[0]))
        title = f"Improvement, rejections and distances, {format_dataset_and_adversary(group[0])}"
        yield Table(name, title, rows, group, notes)


def build_attacker_table(series_list: Sequence[Series]) -> Table:
    keys = select_label_keys(series_list)
    rows = []
    for series in series_list:
        infos = [evaluation.info for evaluation in series.seed_evaluations]
        cells: Row = {
            "Attacker's images": estimate_field(infos, "attacker_images", "count") or "",
            DisplayText("Surrogate queries", "Queries for the copies"): series.estimate_total("copy_queries", "count")
            or "",
            DisplayText("Fidelity (%)", "Agreement"): series.estimate_total("agreement") or "",
        }
        rows.append(build_label_cells(series, keys) | cells)
    note = "Fidelity: how often the surrogate predicts the defense's label, on the test images that are not rejected."
    return Table("attacker", "The attacker's data, queries and surrogate fidelity", rows, series_list, [note])


def build_comparison_table(series: Series) -> Table:
    """Compare one defense with its baseline, attack by attack."""
    rows = []
    for attack in series.rows:
        row = _build_attack_cells(attack)
        row["Images"] = series.estimate_attack(attack, "n", "count")
        row[f"{series.title} (%)"] = series.estimate_attack(attack)
        if baseline := series.baseline:
            cell = _get_attack_cell(baseline, attack)
            row[f"{baseline.title} (%)"] = replace(cell, interval=None) if isinstance(cell, Estimate) else cell
            row["Improvement"] = series.estimate_attack(attack, "improvement", "difference") or ""
            row["Paired"] = series.estimate_attack(attack, "paired_improvement", "difference") or ""
        rows.append(row)
    notes = ["Defense accuracy is the fraction of the attacked images on which the attack fails or is rejected."]
    if series.baseline:
        notes.append("Improvement is in points; Paired is the same on the clean images that both classify correctly.")
    title = f"Defense accuracy under each attack, adversary {series.adversary_title}"
    return Table("comparison", title, rows, [series], notes)


def _get_threat_model_cell(series: Series, threat_model: str) -> Cell:
    if finding := get_finding(series, threat_model):
        return finding.conditional_robust_accuracy or ""
    is_skipped = any(spec.threat_model == threat_model and _is_skipped(series, name) for name, spec in ATTACKS.items())
    return _NOT_APPLICABLE if is_skipped else None


def _get_attack_cell(series: Series, attack: AttackKey) -> Cell:
    return _NOT_APPLICABLE if _is_skipped(series, attack.name) else series.estimate_attack(attack)


def _is_skipped(series: Series, attack_name: str) -> bool:
    """A baseline has no `baseline` model, so an attack that requires one is skipped without a stored reason."""
    is_model_missing = series.is_baseline and get_attack_spec(attack_name).uses_undefended_model
    return attack_name in series.skipped_attacks or (is_model_missing and AttackKey(attack_name) not in series.rows)


def _build_clean_cells(series: Series) -> Row:
    return {
        _CLEAN_ACCURACY: series.estimate_total("clean_accuracy"),
        _REJECTION_RATE: series.estimate_total("null_rate"),
    }


def _build_accuracy_cells(series: Series, attacks: list[AttackKey]) -> Row:
    cells: Row = {format_attack_heading(attack): _get_attack_cell(series, attack) for attack in attacks}
    return cells | _build_clean_cells(series)


def _build_attack_cells(attack: AttackKey) -> Row:
    return {
        "Attack": DisplayText(format_attack_title(attack.name), attack.name),
        "Mode": "control" if is_control(attack.name) else format_mode(attack.targeted),
    }


def _build_detail_cells(series: Series, attack: AttackKey) -> Row:
    query_count = series.estimate_attack(attack, "attack_queries", "count")
    success_heading = DisplayText("Success within eps (%)", "Won in bound")
    cells: Row = {
        "Images": series.estimate_attack(attack, "n", "count"),
        "Accuracy (%)": series.estimate_attack(attack),
        "Improvement (points)": series.estimate_attack(attack, "improvement", "difference"),
        "Paired (points)": series.estimate_attack(attack, "paired_improvement", "difference"),
        "Paired images": series.estimate_attack(attack, "paired_n", "count"),
        "Rejected (%)": series.estimate_image_fraction(attack, "nulls"),
        success_heading: series.estimate_image_fraction(attack, "successes_within_bound"),
        "L2": series.estimate_attack(attack, "median_l2", "float"),
        "L-infinity": series.estimate_attack(attack, "median_linf", "float"),
        "Queries": query_count if query_count and query_count.value else None,
        "No start (%)": series.estimate_image_fraction(attack, "no_start"),
    }
    return _build_attack_cells(attack) | {heading: cell or "" for heading, cell in cells.items()}
