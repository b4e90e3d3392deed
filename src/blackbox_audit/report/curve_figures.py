"""Robust accuracy against the perturbation budget, and attack success against the number of queries."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import StrMethodFormatter

from blackbox_audit.attacks.registry import THREAT_MODELS
from blackbox_audit.report.captions import ROBUST_ACCURACY_NOTE, format_norm
from blackbox_audit.report.evaluations import CONDITION_KEYS, Record
from blackbox_audit.report.findings import Finding, summarize_defenses
from blackbox_audit.report.labels import (
    build_file_stem,
    format_adversary,
    format_labels,
    select_defense_keys,
)
from blackbox_audit.report.names import AttackKey, format_attack_title, format_eps, get_registry_index
from blackbox_audit.report.plotting import (
    MAX_DEFENSES_PER_FIGURE,
    PERCENT_LIMITS,
    Plot,
    add_legend,
    create_panels,
    format_finding_label,
    get_plot_style,
    wrap_label,
)
from blackbox_audit.report.series import Series, group_by, group_by_labels
from blackbox_audit.results.intervals import compute_wilson_interval


def plot_eps_curves(series_list: Sequence[Series]) -> Iterator[Plot]:
    """Yield one panel per defense, in which each threat model has a curve beside the baseline's."""
    for group in group_by_labels(series_list, CONDITION_KEYS):
        summaries = [summary for summary in summarize_defenses(group) if any(map(_has_eps_curve, summary.findings))]
        summaries = [summary for summary in summaries if not summary.is_baseline] or summaries
        if not summaries or len(summaries) > MAX_DEFENSES_PER_FIGURE:
            continue
        x_label = f"Perturbation budget eps ({format_norm(group[0])})"
        size = (5.2, 3.4) if len(summaries) == 1 else (3.4, 2.7)
        figure, panels = create_panels(len(summaries), x_label, "Robust accuracy (%)", *size)
        handles: dict[str, Line2D] = {}
        for axes, summary in zip(panels, summaries, strict=True):
            findings = list(filter(_has_eps_curve, summary.findings))
            for finding in findings:
                handles[format_finding_label(finding)] = _draw_eps_curve(axes, finding, is_baseline=False)
            for baseline in (finding.baseline for finding in findings):
                if baseline and _has_eps_curve(baseline):
                    label = f"{baseline.series.title}, {format_finding_label(baseline)}"
                    handles[label] = _draw_eps_curve(axes, baseline, is_baseline=True)
            ticks = np.linspace(0, findings[0].eps, 5 if len(summaries) == 1 else 3)
            axes.set_xticks(ticks, [_format_eps_tick(tick, findings[0].eps) for tick in ticks])
            axes.set(title=wrap_label(summary.title), ylim=PERCENT_LIMITS)
            axes.grid()
        add_legend(figure, handles)
        explanation = (
            f"{ROBUST_ACCURACY_NOTE} Dashed lines are the baseline. Bands are the 95% confidence intervals of the "
            "attacked images; several seeds are averaged. The attacks are optimized for the largest eps, so the "
            "upper bound is looser at smaller ones."
        )
        title = f"Robust accuracy against the perturbation budget, {group[0].labels['dataset']}"
        yield Plot(figure, build_file_stem("eps", group, series_list), title, explanation, group)


def _has_eps_curve(finding: Finding) -> bool:
    return any(record["eps_curve"] for record in finding.records)


def _format_eps_tick(tick: float, max_eps: float) -> str:
    return f"{255 * tick:.4g}/255" if tick and "/" in format_eps(max_eps) else f"{tick:.4g}"


def _draw_eps_curve(axes: Axes, finding: Finding, is_baseline: bool) -> Line2D:
    records = [record for record in finding.records if record["eps_curve"]]
    eps_values = sorted({eps for record in records for eps in record["eps_curve"]["eps"]})
    curves = []
    for record in records:
        # An upper bound holds until the next measured eps, so seeds with different grids are joined as steps.
        indices = np.searchsorted(record["eps_curve"]["eps"], eps_values, side="right") - 1
        rates = np.array(record["eps_curve"]["accuracy"])[indices]
        curves.append(100 * record["clean_accuracy"] * np.array([rates, *_compute_band(rates, record["n"])]))
    values, low, high = np.mean(curves, axis=0)
    style = get_plot_style(get_registry_index(finding.threat_model, THREAT_MODELS))
    if is_baseline:
        return axes.plot(eps_values, values, linestyle="--", linewidth=1, color=style["color"])[0]
    axes.fill_between(eps_values, low, high, color=style["color"], alpha=0.15, linewidth=0)
    return axes.plot(eps_values, values, markersize=3.5, **style)[0]


def plot_query_curves(series_list: Sequence[Series]) -> Iterator[Plot]:
    for condition_group in group_by_labels(series_list, CONDITION_KEYS):
        queried_series = [series for series in condition_group if _list_query_curves(series)]
        if not queried_series:
            continue
        keys = select_defense_keys(queried_series)
        groups = group_by_labels(sorted(queried_series, key=lambda series: series.is_baseline), keys)
        if len(groups) > MAX_DEFENSES_PER_FIGURE:
            continue
        has_several_adversaries = any(len(group) > 1 for group in groups)
        figure, panels = create_panels(len(groups), "Queries per image", "Attack success rate (%)")
        handles: dict[str, Line2D] = {}
        styles: dict[str, dict[str, Any]] = {}
        for axes, group in zip(panels, groups, strict=True):
            for series in group:
                for row, curve in _list_query_curves(series):
                    label = format_attack_title(curve["attack"]) + (", targeted" if curve["targeted"] else "")
                    label += f" ({format_adversary(series)})" if has_several_adversaries else ""
                    style = styles.setdefault(label, get_plot_style(len(styles)))
                    handles[label] = _draw_query_curve(axes, curve, row["n"], style)
            axes.set(title=wrap_label(format_labels(group[0], keys)), ylim=PERCENT_LIMITS)
            axes.set_xscale("symlog", linthresh=1, linscale=0.3)
            axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
            axes.set_xlim(left=min(axes.dataLim.x0, 1))
            axes.grid()
        add_legend(figure, handles)
        explanation = (
            "One curve per seed, with its 95% confidence interval as a band. "
            "The queries that trained the surrogates are not included; the tables give them."
        )
        title = f"Attack success against queries, {condition_group[0].labels['dataset']}"
        yield Plot(figure, build_file_stem("queries", condition_group, series_list), title, explanation, queried_series)


def _list_query_curves(series: Series) -> list[tuple[Record, Record]]:
    """Return each distinct query curve with its row of results.csv."""
    pairs = [
        (row, curve)
        for evaluation in series.evaluations
        for curve in evaluation.info["query_curves"]
        if (row := evaluation.rows.get(AttackKey(curve["attack"], curve["targeted"])))
    ]
    return [duplicates[0] for duplicates in group_by(pairs, lambda pair: pair[0]["settings_id"]).values()]


def _draw_query_curve(axes: Axes, curve: Record, image_count: int, style: dict[str, Any]) -> Line2D:
    success_rates = np.array(curve["success"])
    low, high = 100 * _compute_band(success_rates, image_count)
    axes.fill_between(curve["queries"], low, high, color=style["color"], alpha=0.18, linewidth=0)
    return axes.plot(curve["queries"], 100 * success_rates, markersize=3.5, markevery=0.15, **style)[0]


def _compute_band(rates: np.ndarray, image_count: int) -> np.ndarray:
    """Return the lower and upper ends of each rate's Wilson interval, with shape (2, len(rates))."""
    return np.array([compute_wilson_interval(round(rate * image_count), image_count) for rate in rates]).T
