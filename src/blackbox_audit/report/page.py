"""report.html, and the notebook display of one run."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field

from jinja2 import Environment, PackageLoader, StrictUndefined

from blackbox_audit.report.captions import (
    describe_threat_model,
    format_caption,
    format_caveats,
    format_conditions,
    format_report_title,
)
from blackbox_audit.report.estimate import Estimate
from blackbox_audit.report.messages import (
    describe_totals,
    list_notices,
    list_run_errors,
    list_warnings,
)
from blackbox_audit.report.result_tables import build_comparison_table
from blackbox_audit.report.series import Series, load_run_series
from blackbox_audit.report.summary import build_summary_table
from blackbox_audit.report.table import Table
from blackbox_audit.report.text import join_distinct
from blackbox_audit.results.stored import Run

_TEMPLATES = Environment(
    loader=PackageLoader("blackbox_audit.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.tests["estimate"] = lambda cell: isinstance(cell, Estimate)
_TEMPLATES.globals["format_conditions"] = format_conditions


@dataclass
class RenderedFigure:
    name: str
    title: str
    explanation: str
    series_list: Sequence[Series]
    png: bytes
    pdf: bytes
    css_width: int

    @property
    def data_url(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png).decode()


@dataclass
class Section:
    heading: str
    tables: list[Table] = field(default_factory=list)
    figures: list[RenderedFigure] = field(default_factory=list)


def render_report_html(runs: Sequence[Run], series_list: Sequence[Series], sections: Sequence[Section]) -> str:
    """The first of `sections` is the summary."""
    commands = {run.info["sweep_command"] if len(runs) > 1 else None for run in runs} - {None}
    commands |= {run.info["command"] for run in runs if run.info["sweep_command"] not in commands} - {None}
    return _TEMPLATES.get_template("report.html").render(
        _build_common_context(series_list),
        conditions=format_conditions(series_list),
        sections=sections,
        commands=sorted(commands),
        has_api_runs=any(run.info["command"] is None for run in runs),
        software=join_distinct(f"{name} {version}" for run in runs for name, version in run.info["versions"].items()),
        devices=join_distinct(str(run.info["device"]) for run in runs),
    )


def render_notebook_html(run: Run) -> str:
    series_list = load_run_series(run)
    return _TEMPLATES.get_template("notebook.html").render(
        _build_common_context(series_list),
        summary_table=build_summary_table(series_list),
        comparison_table=build_comparison_table(series_list[0]),
        totals=[describe_totals(series) for series in series_list],
    )


def _build_common_context(series_list: Sequence[Series]) -> dict[str, object]:
    return {
        "title": format_report_title(series_list),
        "threat_model": describe_threat_model(series_list),
        "errors": list_run_errors(series_list),
        "warnings": list_warnings(series_list),
        "notices": list_notices(series_list),
        "caption": format_caption(series_list),
        "caveat": format_caveats(series_list),
    }
