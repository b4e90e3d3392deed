"""The text that is printed at the end of a run or a sweep."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace

from blackbox_audit.report.captions import (
    describe_threat_model,
    format_caption,
    format_caveats,
    format_report_title,
)
from blackbox_audit.report.estimate import Estimate
from blackbox_audit.report.findings import list_findings
from blackbox_audit.report.formats import render_text
from blackbox_audit.report.messages import (
    describe_totals,
    list_notices,
    list_run_errors,
    list_warnings,
)
from blackbox_audit.report.names import format_threat_model
from blackbox_audit.report.result_tables import build_comparison_table, build_sweep_table
from blackbox_audit.report.series import Series, group_runs, load_run_series
from blackbox_audit.report.summary import build_summary_table
from blackbox_audit.report.table import Row
from blackbox_audit.report.text import replace_unprintable_characters
from blackbox_audit.report.verdicts import decide_verdict
from blackbox_audit.results.stored import Run

_LINE_WIDTH = 110
_MAX_SWEEP_ROWS = 30


def format_run_summary(run: Run) -> str:
    series_list = load_run_series(run)
    comparison_table = build_comparison_table(series_list[0])
    blocks = [
        _format_header(series_list),
        *_format_summary_blocks(series_list),
        _wrap_paragraphs(*list_warnings(series_list), *list_notices(series_list)),
        _wrap_paragraphs(comparison_table.title),
        render_text(comparison_table),
        _wrap_paragraphs(*comparison_table.all_notes, *map(describe_totals, series_list)),
        _wrap_paragraphs(format_caption(series_list), format_caveats(series_list)),
    ]
    return "\n\n".join(block for block in blocks if block)


def format_sweep_summary(runs: Sequence[Run]) -> str:
    series_list = group_runs(runs)
    table = build_sweep_table(series_list, include_attacks=False)
    omitted_count = len(table.rows) - _MAX_SWEEP_ROWS
    omission_notes = [f"And {omitted_count} more rows, which the report includes."] if omitted_count > 0 else []
    blocks = [
        _format_header(series_list),
        render_text(replace(table, rows=table.rows[:_MAX_SWEEP_ROWS])),
        _wrap_paragraphs(*omission_notes, *table.all_notes, format_caption(series_list)),
    ]
    return "\n\n".join(blocks)


def _format_header(series_list: list[Series]) -> str:
    title = format_report_title(series_list)
    return _wrap_paragraphs(title, describe_threat_model(series_list), *list_run_errors(series_list))


def _format_summary_blocks(series_list: list[Series]) -> list[str]:
    table = build_summary_table(series_list)
    if not table.rows:
        return []
    table = replace(table, rows=[_shorten_summary_row(row) for row in table.rows])
    verdicts = [
        f"{series.title}, {format_threat_model(finding.threat_model)}: {decide_verdict(finding)}."
        for series in series_list
        for finding in list_findings(series)
    ]
    return [render_text(table), _wrap_paragraphs(*table.notes), _wrap_paragraphs(*verdicts)]


def _shorten_summary_row(row: Row) -> Row:
    """To fit a terminal, clean accuracy loses its interval, and the verdict moves below the table."""
    row = {heading: cell for heading, cell in row.items() if heading != "Verdict"}
    if isinstance(cell := row["Clean accuracy (%)"], Estimate):
        row["Clean accuracy (%)"] = replace(cell, interval=None)
    return row


def _wrap_paragraphs(*paragraphs: str) -> str:
    return "\n".join(
        textwrap.fill(replace_unprintable_characters(paragraph), _LINE_WIDTH, break_on_hyphens=False)
        for paragraph in paragraphs
    )
