"""Style, layout and rendering shared by all figures."""

import io
import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from blackbox_audit.report.captions import format_caption, get_conditions
from blackbox_audit.report.estimate import Estimate
from blackbox_audit.report.findings import Finding
from blackbox_audit.report.names import format_threat_model
from blackbox_audit.report.page import RenderedFigure
from blackbox_audit.report.series import Series
from blackbox_audit.report.text import replace_unprintable_characters
from blackbox_audit.report.weaknesses import is_at_noise_level

# The Okabe-Ito palette, which is safe for color-blind readers. Markers encode the same information.
BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY_BLUE = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
YELLOW, GRAY = "#F0E442", "#777777"
COLORS = [BLUE, ORANGE, GREEN, VERMILION, PURPLE, SKY_BLUE, YELLOW, GRAY]
RC_PARAMS = {
    "text.parse_math": False,  # A name such as $x$ is not mathtext.
    "pdf.fonttype": 42,  # Publishers reject the default, Type 3.
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#E4E4E4",
    "legend.frameon": False,
}
ERROR_BAR_NOTE = "Error bars are 95% confidence intervals, or one standard deviation over several seeds."
MAX_DEFENSES_PER_FIGURE = 30
PERCENT_LIMITS = (-3, 103)
_MARKERS = "osD^vPX<>"
_DPI = 150
_CSS_PIXELS_PER_INCH = 105
_FOOTER_INCHES = 0.2


@dataclass
class Plot:
    figure: Figure
    name: str
    title: str
    explanation: str
    series_list: Sequence[Series]


def get_plot_style(index: int) -> dict[str, Any]:
    """Return a color and a marker. Yellow is excluded, because its thin lines have too little contrast."""
    colors = [color for color in COLORS if color != YELLOW]
    return {"color": colors[index % len(colors)], "marker": _MARKERS[index % len(_MARKERS)]}


def wrap_label(text: str, width: int = 36) -> str:
    """Wrap `text` at `width`, and truncate it after 4 lines or 40 characters of one word."""
    text = re.sub(r"(\S{40})\S+", r"\1...", replace_unprintable_characters(text))
    return textwrap.fill(text, width, max_lines=4, placeholder="...", break_long_words=False, break_on_hyphens=False)


def format_finding_label(finding: Finding) -> str:
    return format_threat_model(finding.threat_model) + (" (noise level)" if is_at_noise_level(finding) else "")


def create_panels(
    panel_count: int, x_label: str, y_label: str, width: float = 3.4, height: float = 2.7
) -> tuple[Figure, list[Axes]]:
    """Create a grid of axes, with space for a legend on the right."""
    column_count = min(panel_count, 3 if panel_count in (5, 6, 9) else 4)
    row_count = math.ceil(panel_count / column_count)
    scale = 0.75 if column_count == 4 else 1
    figure = Figure((scale * width * column_count + 2, scale * height * row_count + 0.6), layout="constrained")
    panels = [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]
    for axes in panels[-column_count:]:
        axes.set_xlabel(wrap_label(x_label))
    for axes in panels[::column_count]:
        axes.set_ylabel(y_label)
    return figure, panels


def compute_error_bars(estimates: Sequence[Estimate]) -> tuple[list[float], list[list[float]]]:
    """Return the values and the (lower, upper) errors in percent, as `Axes.errorbar` takes them."""
    lower_errors = [100 * max(estimate.value - estimate.error_bar[0], 0) for estimate in estimates]
    upper_errors = [100 * max(estimate.error_bar[1] - estimate.value, 0) for estimate in estimates]
    return [100 * estimate.value for estimate in estimates], [lower_errors, upper_errors]


def add_legend(figure: Figure, handles: dict[str, Any]) -> None:
    # matplotlib hides a label that starts with an underscore.
    labels = [re.sub("^_", " _", wrap_label(label, 26)) for label in handles]
    figure.legend(handles.values(), labels, loc="outside right center")


def render_figure(plot: Plot) -> RenderedFigure:
    figure = plot.figure
    _add_conditions_footer(figure, plot.series_list)
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=_DPI)
    figure.set_layout_engine("none")  # The PDF reuses the layout, which takes half of the rendering time.
    description_text = f"{plot.explanation} {format_caption(plot.series_list)}"
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None, "Title": plot.title, "Subject": description_text})
    css_width = round(_CSS_PIXELS_PER_INCH * figure.get_figwidth())
    return RenderedFigure(
        plot.name, plot.title, plot.explanation, plot.series_list, png.getvalue(), pdf.getvalue(), css_width
    )


def _add_conditions_footer(figure: Figure, series_list: Sequence[Series]) -> None:
    """Add the conditions to the figure, because an image file may be used without its caption."""
    text = "{dataset}; norm {norm}; scale {scale}; protocol {protocol}; {precision}".format_map(
        get_conditions(series_list)
    )
    footer_fraction = _FOOTER_INCHES / figure.get_figheight()
    figure.text(0.008, 0.3 * footer_fraction, replace_unprintable_characters(text), fontsize=7, color="#666666")
    if isinstance(engine := figure.get_layout_engine(), ConstrainedLayoutEngine):
        engine.set(rect=(0, footer_fraction, 1, 1 - footer_fraction))
