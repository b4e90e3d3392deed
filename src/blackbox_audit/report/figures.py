"""The kinds of figure in a report."""

import warnings
from collections.abc import Sequence

from matplotlib import style

from blackbox_audit.report import comparison_figures, curve_figures, example_figure, sweep_figures
from blackbox_audit.report.page import RenderedFigure
from blackbox_audit.report.plotting import RC_PARAMS, render_figure
from blackbox_audit.report.series import Series

# The heading of the report's section, and the function that yields its figures.
PLOT_FUNCTIONS = [
    ("Robustness curves", curve_figures.plot_eps_curves),
    ("Robustness curves", curve_figures.plot_query_curves),
    ("Sweep", sweep_figures.plot_sweeps),
    ("Adversaries", comparison_figures.plot_adversaries),
    ("Adversaries", comparison_figures.plot_trade_offs),
    ("Attacks", comparison_figures.plot_improvements),
    ("Examples", example_figure.plot_examples),
]


def render_figures(series_list: Sequence[Series]) -> list[tuple[str, RenderedFigure]]:
    """Return each figure with the heading of its section."""
    with style.context(["default", RC_PARAMS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # The font draws a placeholder for some scripts.
        return [
            (heading, render_figure(plot))
            for heading, create_plots in PLOT_FUNCTIONS
            for plot in create_plots(series_list)
        ]
