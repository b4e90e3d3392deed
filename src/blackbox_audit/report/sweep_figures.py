"""Robust accuracy against a swept key."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from blackbox_audit.adversaries.registry import ADVERSARIES
from blackbox_audit.report.captions import ROBUST_ACCURACY_NOTE, UNBOUNDED_NOTE
from blackbox_audit.report.estimate import Estimate
from blackbox_audit.report.evaluations import CONDITION_KEYS
from blackbox_audit.report.findings import list_findings
from blackbox_audit.report.labels import build_file_stem, format_labels
from blackbox_audit.report.names import format_attack_title, format_config_value, get_attack_spec, is_control
from blackbox_audit.report.plotting import (
    ERROR_BAR_NOTE,
    PERCENT_LIMITS,
    Plot,
    add_legend,
    compute_error_bars,
    create_panels,
    format_finding_label,
    get_plot_style,
    wrap_label,
)
from blackbox_audit.report.series import Series, find_differing_labels, group_by_labels
from blackbox_audit.report.text import get_natural_sort_key, is_number, join_distinct

_MAX_CURVE_COUNT = 9
_MAX_TICK_COUNT = 6
_CLEAN_LABEL = "clean accuracy"
_CLEAN_STYLE = {"color": "black", "marker": "_"}

Curves = dict[str, list[tuple[str, Estimate]]]  # by legend label, the (key value, result) points


def plot_sweeps(series_list: Sequence[Series]) -> Iterator[Plot]:
    """Yield `robust-against-*` for each swept key, and `against-*` with the paper's per-attack defense accuracy."""
    for key in find_differing_labels(series_list, ignore=("dataset", "norm", "defense", "adversary", "result")):
        for condition_group in group_by_labels(series_list, [name for name in CONDITION_KEYS if name != key]):
            groups = group_by_labels(
                (series for series in condition_group if series.labels[key]), ["defense", "adversary"]
            )
            groups = [group for group in groups if key in find_differing_labels(group)]
            groups.sort(key=lambda group: group[0].is_baseline)
            if not groups:
                continue
            name = build_file_stem("against", condition_group, series_list, key[:60])
            has_findings = any(series.robustness_records for group in groups for series in group)
            is_single_key_sweep = not any(_find_other_keys(group, key) for group in groups)
            if has_findings:
                yield _plot_sweep(key, groups, f"robust-{name}", is_per_attack=False)
            if is_single_key_sweep or not has_findings:
                yield _plot_sweep(key, groups, name, is_per_attack=True)


def _find_other_keys(group: list[Series], key: str) -> list[str]:
    """Each job repeats the baseline, which rounds differently on each machine. Those results share a curve."""
    return find_differing_labels(group, ignore=[key, "result"] if group[0].is_baseline else [key])


def _plot_sweep(key: str, groups: list[list[Series]], name: str, is_per_attack: bool) -> Plot:
    series_list = [series for group in groups for series in group]
    other_keys = sorted({other_key for group in groups for other_key in _find_other_keys(group, key)})
    title_keys = ["defense", *find_differing_labels(series_list, ["defense", "result", key, *other_keys])]
    values = sorted({series.labels[key] for series in series_list}, key=get_natural_sort_key)
    metric = "Defense accuracy" if is_per_attack else "Robust accuracy"
    x_label = "Attacker's data fraction (%)" if key == "data_fraction" else key
    figure, panels = create_panels(len(groups), x_label, f"{metric} (%)", *((5.2, 3.2) if len(groups) == 1 else ()))
    styles: dict[str, dict[str, Any]] = {}
    handles = {}
    for axes, group in zip(panels, groups, strict=True):
        x_coordinates = _configure_x_axis(axes, key, values)
        curves = _collect_curves(group, key, other_keys, is_per_attack)
        # In a random search over several keys, each trial would be a curve of one point.
        is_scatter = bool(other_keys) and (
            len(curves) > _MAX_CURVE_COUNT or all(len(points) == 1 for points in curves.values())
        )
        if is_scatter:
            curves = _collect_curves(group, key, [], is_per_attack)
        line_style = "-" if not is_scatter and all(map(is_number, values)) else ""
        for label, points in curves.items():
            points.sort(key=lambda point: x_coordinates[point[0]])
            style = _CLEAN_STYLE if label == _CLEAN_LABEL else styles.setdefault(label, get_plot_style(len(styles)))
            x = [x_coordinates[value] for value, _ in points]
            y, errors = compute_error_bars([estimate for _, estimate in points])
            container = axes.errorbar(
                x, y, errors, linestyle=line_style, linewidth=1, markersize=3.5, elinewidth=0.7, **style
            )
            handles[label] = container.lines[0]
        axes.set(title=wrap_label(format_labels(group[0], title_keys)), ylim=PERCENT_LIMITS)
        axes.grid(axis="y")
    add_legend(figure, handles)
    key_title = "the attacker's data fraction" if key == "data_fraction" else key
    title = f"{metric} against {key_title}, {series_list[0].labels['dataset']}"
    return Plot(figure, name, title, _format_explanation(key, series_list, is_per_attack), series_list)


def _format_explanation(key: str, series_list: list[Series], is_per_attack: bool) -> str:
    sentences = ["Untargeted attacks." if is_per_attack else ROBUST_ACCURACY_NOTE, ERROR_BAR_NOTE]
    if key == "data_fraction":
        adversaries = (series.evaluations[0].run.info["config"]["adversary"] for series in series_list)
        pool_sizes = join_distinct(str(adversary["images"]) for adversary in adversaries)
        sentences.append(f"The fraction is of a pool of at most {pool_sizes} images.")
    if is_per_attack:
        specs = (ADVERSARIES.get(series.labels["adversary"]) for series in series_list)
        if any(spec and not spec.uses_oracle for spec in specs):
            sentences.append("Under an adversary that sends no queries, clean errors count as attack successes.")
        if not all(get_attack_spec(attack.name).is_bounded for series in series_list for attack in series.rows):
            sentences.append(UNBOUNDED_NOTE)
    return " ".join(sentences)


def _configure_x_axis(axes: Axes, key: str, values: list[str]) -> dict[str, float]:
    """Set the scale and the ticks, and return the x coordinate of each of the sorted `values`."""
    if not all(map(is_number, values)):
        axes.set_xticks(range(len(values)), [wrap_label(value, 12) for value in values])
        axes.set_xlim(-0.5, len(values) - 0.5)
        return {value: index for index, value in enumerate(values)}
    x_coordinates = {value: float(value) * (100 if key == "data_fraction" else 1) for value in values}
    numbers = list(x_coordinates.values())
    is_geometric = len(numbers) > 2 and all(
        0 < 3 * lower_value <= upper_value for lower_value, upper_value in pairwise(numbers)
    )
    # A log-uniform sample spans orders of magnitude, and has its median far below the middle of its range.
    is_log_uniform = len(numbers) > 2 and 0 < 100 * numbers[0] <= numbers[-1] >= 5 * numbers[len(numbers) // 2]
    if is_geometric or is_log_uniform:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter("{x:g}")
    labels = [format_config_value(key, value) for value in values]
    labels = [label if "/" in label else f"{number:.4g}" for label, number in zip(labels, numbers, strict=True)]
    min_gap = min(upper_value - lower_value for lower_value, upper_value in pairwise(numbers))
    has_space_for_ticks = len(numbers) <= _MAX_TICK_COUNT and min_gap >= 0.12 * (numbers[-1] - numbers[0])
    if is_geometric or has_space_for_ticks:
        axes.set_xticks(numbers, labels)
    elif all("/" in label for label in labels):
        axes.xaxis.set_major_formatter(lambda tick, _: f"{255 * tick:.3g}/255")
    return x_coordinates


def _collect_curves(group: list[Series], key: str, other_keys: list[str], is_per_attack: bool) -> Curves:
    """Return one curve per attack or per threat model, at each combination of the values of `other_keys`."""
    curves: Curves = {}
    for series in group:
        if is_per_attack:
            attacks = [attack for attack in series.rows if not attack.targeted and not is_control(attack.name)]
            estimates = {format_attack_title(attack.name): series.estimate_attack(attack) for attack in attacks}
        else:
            estimates = {} if other_keys else {_CLEAN_LABEL: series.estimate_total("clean_accuracy")}
            estimates |= {format_finding_label(finding): finding.robust_accuracy for finding in list_findings(series)}
        for label, estimate in estimates.items():
            if estimate:
                full_label = f"{label}: {format_labels(series, other_keys)}" if other_keys else label
                curves.setdefault(full_label, []).append((series.labels[key], estimate))
    return curves
