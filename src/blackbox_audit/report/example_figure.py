"""Clean images beside their adversarial examples, with the defense's predictions."""

import textwrap
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from blackbox_audit.attacks.registry import format_mode
from blackbox_audit.constants import NULL
from blackbox_audit.errors import AuditError
from blackbox_audit.report.estimate import get_value_or_zero
from blackbox_audit.report.evaluations import ADVERSARY_KEYS, CONDITION_KEYS
from blackbox_audit.report.labels import build_file_stem, format_labels
from blackbox_audit.report.names import AttackKey, format_attack_title, is_control
from blackbox_audit.report.plotting import BLUE, VERMILION, Plot
from blackbox_audit.report.series import Series, find_differing_labels, group_by_labels
from blackbox_audit.report.text import replace_unprintable_characters
from blackbox_audit.results.metrics import compute_attack_success
from blackbox_audit.results.stored import Arrays, get_examples_name

_PAIRS_PER_ROW = 5
_LEFT_MARGIN, _PAIR_WIDTH, _ROW_HEIGHT = 2.0, 2.45, 1.42  # in image widths
_INCHES_PER_IMAGE = 0.75
_MAX_CLASS_NAME_LENGTH = 13


@dataclass
class _ExampleRow:
    title: str
    examples: Arrays
    clean_predictions: dict[int, int]  # by index in the test set
    class_names: list[str]

    def format_class_name(self, label: int) -> str:
        name = "rejected" if label == NULL else replace_unprintable_characters(self.class_names[label])
        return name if len(name) <= _MAX_CLASS_NAME_LENGTH else name[: _MAX_CLASS_NAME_LENGTH - 1] + "…"


def plot_examples(series_list: Sequence[Series]) -> Iterator[Plot]:
    for group in group_by_labels(series_list, CONDITION_KEYS):
        defenses = group_by_labels([series for series in group if not series.is_baseline] or group, ["defense"])
        rows = [row for members in defenses for row in _select_rows(members, include_all_attacks=len(defenses) == 1)]
        if not rows:
            continue
        width, height = _LEFT_MARGIN + _PAIRS_PER_ROW * _PAIR_WIDTH, 0.5 + len(rows) * _ROW_HEIGHT
        figure = Figure((_INCHES_PER_IMAGE * width, _INCHES_PER_IMAGE * height))
        axes = figure.add_axes((0, 0, 1, 1))
        axes.set_axis_off()
        for pair_index in range(_PAIRS_PER_ROW):
            for column_index, heading in enumerate(("clean", "adversarial")):
                axes.text(_compute_center_x(pair_index, column_index), -0.1, heading, ha="center", fontsize=8)
        for row_index, row in enumerate(rows):
            _draw_row(axes, row, top=row_index * _ROW_HEIGHT)
        axes.set(xlim=(0, width), ylim=(height - 0.3, -0.3))
        explanation = (
            "The first attacked images, not a selection, each with the defense's prediction. Bold orange is an attack "
            "success, which a rejection never is. The true class is in parentheses under a clean error."
        )
        if len(defenses) > 1:
            explanation += " Each defense is shown under its most successful attack."
        title = f"Adversarial examples, {group[0].labels['dataset']}"
        yield Plot(figure, build_file_stem("examples", group, series_list), title, explanation, group)


def _select_rows(group: list[Series], include_all_attacks: bool) -> list[_ExampleRow]:
    """Select the defense's most successful attack, or every attack with that adversary and mode."""
    candidates = [
        (series, attack)
        for series in group
        for attack in series.rows
        if not is_control(attack.name) and series.estimate_attack(attack)
    ]
    if not candidates:
        return []
    series, strongest_attack = min(
        candidates, key=lambda pair: (pair[1].targeted, get_value_or_zero(pair[0].estimate_attack(pair[1])))
    )
    attacks = [strongest_attack]
    if include_all_attacks:
        attacks = [
            key
            for candidate_series, key in candidates
            if candidate_series is series and key.targeted == strongest_attack.targeted
        ]
    title = format_labels(series, ["defense", *find_differing_labels(group, ignore=ADVERSARY_KEYS)])
    title = textwrap.fill(replace_unprintable_characters(title), 22, max_lines=3, placeholder="…")
    if len(group) > 1:
        title += f"\n{series.adversary_title}"
    return [row for attack in attacks if (row := _load_row(series, attack, title))]


def _load_row(series: Series, attack: AttackKey, title: str) -> _ExampleRow | None:
    defense = series.labels["defense"]
    names = get_examples_name(defense, *attack), get_examples_name(defense, "clean")
    for run in (evaluation.run for evaluation in series.evaluations):
        if all(name in run.examples for name in names):
            try:
                examples, clean_arrays = (run.examples[name] for name in names)
            except (ValueError, EOFError, zipfile.BadZipFile) as error:
                raise AuditError(f"examples/{names[0]}.npz or {names[1]}.npz is corrupt. Remove it.") from error
            title += f"\n{format_attack_title(attack.name)}, {format_mode(attack.targeted)}"
            clean_predictions = dict(
                zip(clean_arrays["indices"].tolist(), clean_arrays["answers"].tolist(), strict=True)
            )
            return _ExampleRow(title, examples, clean_predictions, series.class_names)
    return None


def _compute_center_x(pair_index: int, column: int) -> float:
    return _LEFT_MARGIN + pair_index * _PAIR_WIDTH + column * 1.1 + 0.5


def _draw_row(axes: Axes, row: _ExampleRow, top: float) -> None:
    examples = row.examples
    axes.text(0.15, top + 0.5, row.title, verticalalignment="center", fontsize=8)
    success_mask = compute_attack_success(examples["answers"], examples["labels"], examples.get("targets"))
    for pair_index, test_index in enumerate(examples["indices"][:_PAIRS_PER_ROW]):
        label, prediction = examples["labels"][pair_index], examples["answers"][pair_index]
        clean_prediction, is_success = row.clean_predictions[test_index], success_mask[pair_index]
        clean_text = row.format_class_name(clean_prediction)
        if clean_prediction != label:
            clean_text += f"\n({row.format_class_name(label)})"
        prediction_color = VERMILION if is_success else BLUE if prediction == NULL else "black"
        columns = [
            ("clean", clean_text, "black", "normal"),
            ("adversarial", row.format_class_name(prediction), prediction_color, "bold" if is_success else "normal"),
        ]
        for column_index, (array_name, text, color, font_weight) in enumerate(columns):
            image = examples[array_name][pair_index].clip(0, 1).transpose(1, 2, 0)
            half_height, half_width = (length / max(image.shape[:2]) / 2 for length in image.shape[:2])
            x, y = _compute_center_x(pair_index, column_index), top + 0.5
            extent = (x - half_width, x + half_width, y + half_height, y - half_height)
            pixels = np.broadcast_to(image, (*image.shape[:2], 3))
            axes.imshow(pixels, extent=extent, aspect="auto", interpolation="none")
            axes.text(x, top + 1.05, text, color=color, weight=font_weight, size=7, ha="center", va="top")
