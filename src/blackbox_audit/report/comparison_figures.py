"""Figures that compare defenses."""

from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from blackbox_audit.attacks.registry import ATTACKS, format_mode
from blackbox_audit.report.captions import CONDITIONAL_ACCURACY_NOTE, UNBOUNDED_NOTE
from blackbox_audit.report.estimate import Estimate
from blackbox_audit.report.evaluations import CONDITION_KEYS
from blackbox_audit.report.findings import list_findings, summarize_defenses
from blackbox_audit.report.labels import (
    build_file_stem,
    format_adversary,
    format_adversary_suffix,
    format_dataset_and_adversary,
    format_labels,
    select_defense_keys,
)
from blackbox_audit.report.names import (
    AttackKey,
    format_attack_title,
    get_attack_spec,
    get_registry_index,
    get_threat_model_title,
    is_control,
    sort_attacks,
)
from blackbox_audit.report.plotting import (
    COLORS,
    ERROR_BAR_NOTE,
    MAX_DEFENSES_PER_FIGURE,
    PERCENT_LIMITS,
    Plot,
    add_legend,
    compute_error_bars,
    create_panels,
    format_finding_label,
    get_plot_style,
    wrap_label,
)
from blackbox_audit.report.series import Series, find_differing_labels, group_by, group_by_adversary, group_by_labels
from blackbox_audit.report.weaknesses import is_at_noise_level

_ACCURACY_LABEL = "Conditional robust accuracy (%)"
_BAR_GROUP_WIDTH = 0.84


def plot_improvements(series_list: Sequence[Series]) -> Iterator[Plot]:
    for group in group_by_adversary(series_list):
        defenses = [
            series for series in group if any(series.estimate_attack(attack, "improvement") for attack in series.rows)
        ]
        attacks = sort_attacks(attack for series in defenses for attack in series.rows if not is_control(attack.name))
        if not attacks or len(defenses) > MAX_DEFENSES_PER_FIGURE:
            continue
        attacks_by_mode = group_by(attacks, lambda attack: attack.targeted)
        mode_count, is_stacked = len(attacks_by_mode), len(defenses) > 3
        size = (min(4.5 + 0.7 * len(defenses), 14), 3.1 * mode_count) if is_stacked else (8.5, 3.4)
        figure = Figure(size, layout="constrained")
        shape = (mode_count, 1) if is_stacked else (1, mode_count)
        panels = figure.subplots(*shape, sharey=True, sharex=is_stacked, squeeze=False)
        handles: dict[str, Any] = {}
        for axes, (targeted, mode_attacks) in zip(panels.flat, attacks_by_mode.items(), strict=True):
            handles |= _draw_improvement_bars(axes, defenses, mode_attacks)
            axes.set_title(f"{format_mode(targeted).capitalize()}, adversary {group[0].adversary_title}")
        for axes in panels[:, 0]:
            axes.set_ylabel("Improvement (points)")
        add_legend(figure, handles)
        explanation = (
            "Bars: defense accuracy minus the baseline's (the paper's Equation 1). Dots: the same on the clean images "
            f"that both classify correctly. {ERROR_BAR_NOTE}"
        )
        if not all(get_attack_spec(attack.name).is_bounded for attack in attacks):
            explanation += f" {UNBOUNDED_NOTE}"
        name = build_file_stem("improvement", group, series_list, format_adversary_suffix(group[0]))
        title = f"Improvement over the baseline, {format_dataset_and_adversary(group[0])}"
        yield Plot(figure, name, title, explanation, group)


def _draw_improvement_bars(axes: Axes, defenses: list[Series], attacks: list[AttackKey]) -> dict[str, Any]:
    """Draw one group of bars per defense, and return the legend handles."""
    bar_width = _BAR_GROUP_WIDTH / len(attacks)
    offsets = [(index + 0.5) * bar_width - _BAR_GROUP_WIDTH / 2 for index in range(len(attacks))]
    handles: dict[str, Any] = {}
    paired_improvements: dict[float, Estimate] = {}
    for attack, offset in zip(attacks, offsets, strict=True):
        heights = {}
        for index, series in enumerate(defenses):
            if improvement := series.estimate_attack(attack, "improvement"):
                heights[index + offset] = 100 * improvement.value
            if paired_improvement := series.estimate_attack(attack, "paired_improvement"):
                paired_improvements[index + offset] = paired_improvement
        cycle, color_index = divmod(get_registry_index(attack.name, ATTACKS), len(COLORS))
        style: dict[str, Any] = {"facecolor": COLORS[color_index], "edgecolor": "white", "hatch": "///" * cycle}
        axes.bar(list(heights), list(heights.values()), bar_width, linewidth=0.3, **style)
        handles[format_attack_title(attack.name)] = Patch(**style)
    values, errors = compute_error_bars(list(paired_improvements.values()))
    handles["Paired"] = axes.errorbar(
        list(paired_improvements), values, errors, fmt="o", color="black", markersize=2.2, elinewidth=0.7
    )
    axes.axhline(0, color="black", linewidth=0.8)
    axes.grid(axis="y")
    keys = ["defense", *find_differing_labels(defenses, ignore=["defense"])]
    labels = [wrap_label(format_labels(series, keys), 32 if len(defenses) > 3 else 18) for series in defenses]
    rotation: dict[str, Any] = {"rotation": 30, "horizontalalignment": "right", "rotation_mode": "anchor"}
    if len(defenses) == 1:
        axes.set_xticks(offsets, [format_attack_title(attack.name) for attack in attacks], **rotation)
        axes.set_xlabel(labels[0])
    else:
        axes.set_xticks(range(len(defenses)), labels, **(rotation if len(defenses) > 3 else {}))
    axes.set_xlim(-0.55, len(defenses) - 0.45)
    return handles


def plot_trade_offs(series_list: Sequence[Series]) -> Iterator[Plot]:
    for group in group_by_labels(series_list, CONDITION_KEYS):
        summaries = summarize_defenses(group)
        # Defenses that were attacked by different adversaries are not comparable, so the legend names the adversary.
        adversary_sets = {
            frozenset(series.labels["adversary"] for series in summary.series_list) for summary in summaries
        }
        points = [
            (index, finding, clean_accuracy, robust_accuracy)
            for index, summary in enumerate(summaries)
            for finding in summary.findings
            if (robust_accuracy := finding.conditional_robust_accuracy)
            and (clean_accuracy := finding.series.estimate_total("clean_accuracy"))
            and not is_at_noise_level(finding)
        ]
        if not points or len(summaries) > MAX_DEFENSES_PER_FIGURE:
            continue
        points_by_threat_model = group_by(points, lambda point: point[1].threat_model)
        panel_count = len(points_by_threat_model)
        height = max(3, 0.21 * len(summaries)) / (0.75 if panel_count >= 4 else 1)
        figure, panels = create_panels(
            panel_count, "Clean accuracy (%)", _ACCURACY_LABEL, 4.2 if panel_count < 3 else 3.2, height
        )
        handles = {}
        for axes, (threat_model, panel_points) in zip(panels, points_by_threat_model.items(), strict=True):
            for index, finding, clean_accuracy, robust_accuracy in panel_points:
                x, x_errors = compute_error_bars([clean_accuracy])
                y, y_errors = compute_error_bars([robust_accuracy])
                container = axes.errorbar(
                    x, y, y_errors, x_errors, linestyle="", elinewidth=0.9, **get_plot_style(index)
                )
                suffix = f" ({finding.series.adversary_title})" if len(adversary_sets) > 1 else ""
                handles[summaries[index].title + suffix] = container.lines[0]
            axes.set(title=get_threat_model_title(threat_model), ylim=PERCENT_LIMITS)
            axes.margins(x=0.12)
            axes.grid()
        add_legend(figure, handles)
        title = f"Conditional robust accuracy against clean accuracy, {group[0].labels['dataset']}"
        explanation = (
            "Each defense under its strongest adversary. Results at noise level are omitted. "
            f"{CONDITIONAL_ACCURACY_NOTE} {ERROR_BAR_NOTE}"
        )
        yield Plot(figure, build_file_stem("trade-off", group, series_list), title, explanation, group)


def plot_adversaries(series_list: Sequence[Series]) -> Iterator[Plot]:
    for group in group_by_labels(series_list, CONDITION_KEYS):
        if all(series.has_paper_adversary for series in group) or "adversary" not in find_differing_labels(group):
            continue
        keys = select_defense_keys(group)
        defenses = group_by_labels(group, keys)
        points = [
            (f"{format_adversary(series)}: {format_finding_label(finding)}", index, accuracy)
            for index, defense_group in enumerate(defenses)
            for series in defense_group
            for finding in list_findings(series)
            if (accuracy := finding.conditional_robust_accuracy)
        ]
        points_by_label = group_by(points, lambda point: point[0])
        if not (label_count := len(points_by_label)):
            continue
        height = 1.1 + max(len(defenses) * (0.15 + 0.08 * label_count), 0.25 * label_count)
        figure = Figure((7.5, height), layout="constrained")
        axes = figure.add_subplot()
        handles = {}
        for label_index, (label, label_points) in enumerate(points_by_label.items()):
            x, errors = compute_error_bars([accuracy for *_, accuracy in label_points])
            y = [index + 0.7 * ((label_index + 0.5) / label_count - 0.5) for _, index, _ in label_points]
            style = get_plot_style(label_index)
            container = axes.errorbar(x, y, xerr=errors, linestyle="", markersize=5, elinewidth=1, **style)
            handles[label] = container.lines[0]
        for index in range(0, len(defenses), 2):
            axes.axhspan(index - 0.5, index + 0.5, color="#F4F4F4", zorder=0)
        axes.set_yticks(range(len(defenses)), [wrap_label(format_labels(members[0], keys)) for members in defenses])
        axes.set(xlabel=_ACCURACY_LABEL, xlim=(-2, 102), ylim=(len(defenses) - 0.5, -0.5))
        axes.grid(axis="x")
        add_legend(figure, handles)
        title = f"Conditional robust accuracy under each adversary, {group[0].labels['dataset']}"
        explanation = f"{CONDITIONAL_ACCURACY_NOTE} {ERROR_BAR_NOTE}"
        yield Plot(figure, build_file_stem("adversaries", group, series_list), title, explanation, group)
