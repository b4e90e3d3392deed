"""A table, independent of any output format."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from blackbox_audit.attacks.registry import ATTACKS
from blackbox_audit.report.captions import UNBOUNDED_NOTE, format_range
from blackbox_audit.report.estimate import Estimate
from blackbox_audit.report.evaluations import LABEL_KEYS
from blackbox_audit.report.names import format_attack_title
from blackbox_audit.report.series import Series


@dataclass(frozen=True)
class DisplayText:
    """A heading or a cell that is displayed as `title`, and written to CSV as the stable `csv_text`."""

    title: str
    csv_text: str

    def __str__(self) -> str:
        return self.title


Heading = str | DisplayText
Cell = str | DisplayText | Estimate | None  # None is a missing result; "" is one that does not apply
Row = dict[Heading, Cell]


@dataclass
class Table:
    name: str
    title: str
    rows: list[Row]
    series_list: Sequence[Series]
    notes: list[str] = field(default_factory=list)
    is_wide: bool = False  # True omits the intervals from the displayed cells
    states_threat_model: bool = False  # in the caption of its Markdown and LaTeX files

    def __post_init__(self) -> None:
        headings = dict.fromkeys(heading for row in self.rows for heading in row)
        self.headings = [heading for heading in headings if any(row.get(heading, "") != "" for row in self.rows)]
        self.body = [[row.get(heading, "") for heading in self.headings] for row in self.rows]
        self.is_numeric = [
            any(cell is None or isinstance(cell, Estimate) for cell in column)
            for column in zip(*self.body, strict=True)
        ]

    @property
    def all_notes(self) -> list[str]:
        return [*self.notes, *self._generate_notation_notes()]

    def hides_interval(self, estimate: Estimate) -> bool:
        return self.is_wide and estimate.seed_count == 1

    def format_cell(self, cell: Cell) -> str:
        if cell is None:
            return "missing"
        return cell.value_text if isinstance(cell, Estimate) and self.hides_interval(cell) else str(cell)

    def _generate_notation_notes(self) -> Iterator[str]:
        cells = [cell for row in self.body for cell in row]
        texts = [*self.headings, *(cell for cell in cells if isinstance(cell, DisplayText))]
        unbounded_titles = tuple(format_attack_title(name) for name, spec in ATTACKS.items() if not spec.is_bounded)
        if any(str(text).startswith(unbounded_titles) for text in texts):
            yield UNBOUNDED_NOTE
        estimates = [cell for cell in cells if isinstance(cell, Estimate)]
        if seed_counts := [estimate.seed_count for estimate in estimates if estimate.seed_count > 1]:
            yield f"± is the standard deviation over {format_range(seed_counts)} seeds, beside their mean."
        if interval_estimates := [estimate for estimate in estimates if estimate.interval and estimate.seed_count == 1]:
            max_error = 100 * max(
                max(estimate.value - estimate.low, estimate.high - estimate.value) for estimate in interval_estimates
            )
            yield (
                f"The 95% confidence intervals extend at most {max_error:.1f} points; the CSV file has each one."
                if self.is_wide
                else "Brackets are 95% confidence intervals."
            )


def build_label_cells(series: Series, keys: Iterable[str]) -> Row:
    return {
        _get_label_heading(key): DisplayText(series.format_label(key), series.labels[key]) if series.labels[key] else ""
        for key in keys
    }


def _get_label_heading(key: str) -> Heading:
    if key == "data_fraction":
        return DisplayText("Data fraction", "Data share")
    return key.capitalize() if key in LABEL_KEYS else key
