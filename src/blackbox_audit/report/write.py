"""Writing of a run and of its report."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from blackbox_audit.report import formats, result_tables
from blackbox_audit.report.evaluations import CONDITION_KEYS
from blackbox_audit.report.labels import build_file_stem
from blackbox_audit.report.page import RenderedFigure, Section, render_report_html
from blackbox_audit.report.series import Series, group_by_labels, group_runs
from blackbox_audit.report.setup_tables import build_setup_tables
from blackbox_audit.report.summary import build_leaderboard_table, build_summary, build_summary_table
from blackbox_audit.report.table import Table
from blackbox_audit.results.output_files import write_generated_files
from blackbox_audit.results.results_csv import escape_spreadsheet_text
from blackbox_audit.results.stored import Run, read_run, write_run

_TABLE_RENDERERS = {"md": formats.render_markdown, "tex": formats.render_latex, "csv": formats.render_csv}
_MIN_LEADERBOARD_DEFENSE_COUNT = 3


def save_run(run: Run, output_directory: Path, include_figures: bool = True) -> Path:
    """Store `run`, its summary.csv and its report in `output_directory`, and return the path of the HTML report.

    No user file is replaced, so that path is not always `output_directory / "report.html"`.
    """
    run_directory = write_run(run, output_directory)
    return write_report([read_run(run_directory)], run_directory, include_figures)[-1]


def write_report(runs: Sequence[Run], output_directory: Path, include_figures: bool = True) -> list[Path]:
    """Write tables/, figures/, summary.csv (for one run) and report.html, and return their paths in that order."""
    series_list = group_runs(runs)
    sections = _build_sections(series_list, is_sweep=len(runs) > 1)
    if include_figures:
        from blackbox_audit.report.figures import render_figures  # Deferred: importing matplotlib is slow.

        for heading, figure in render_figures(series_list):
            sections[heading].figures.append(figure)
    tables = [table for section in sections.values() for table in section.tables]
    rendered_figures = [figure for section in sections.values() for figure in section.figures]
    _deduplicate_names(tables)
    _deduplicate_names(rendered_figures)

    contents = {
        Path("tables", f"{table.name}.{extension}"): render(table).encode()
        for table in tables
        for extension, render in _TABLE_RENDERERS.items()
    }
    for figure in rendered_figures:
        contents[Path("figures", f"{figure.name}.png")] = figure.png
        contents[Path("figures", f"{figure.name}.pdf")] = figure.pdf
    if len(runs) == 1:
        summary = build_summary(runs[0])
        summary["defense"] = summary["defense"].map(escape_spreadsheet_text)
        contents[Path("summary.csv")] = summary.to_csv(index=False, lineterminator="\n").encode()
    first_section, *other_sections = sections.values()
    page_sections = [first_section, *(section for section in other_sections if section.tables or section.figures)]
    contents[Path("report.html")] = render_report_html(runs, series_list, page_sections).encode()
    pruned_patterns = {"tables": "*", "figures": "*"}
    # A sweep's directory has a summary from when only one job had finished. A run's own summary stays valid.
    if not (output_directory / "run.json").exists():
        pruned_patterns["."] = "summary*.csv"
    return write_generated_files(contents, output_directory, pruned_patterns)


def _build_sections(series_list: list[Series], is_sweep: bool) -> dict[str, Section]:
    leaderboards = [
        build_leaderboard_table(group, build_file_stem("leaderboard", group, series_list))
        for group in group_by_labels(series_list, CONDITION_KEYS)
        if len({series.labels["defense"] for series in group}) >= _MIN_LEADERBOARD_DEFENSE_COUNT
    ]
    tables_by_heading = {
        "Summary": [*leaderboards, build_summary_table(series_list)],
        "Robustness curves": [],
        "Sweep": [result_tables.build_sweep_table(series_list)] if is_sweep else [],
        "Classes": [*result_tables.build_per_class_tables(series_list)],
        "Adversaries": [
            result_tables.build_robustness_table(series_list),
            *result_tables.build_adversary_tables(series_list),
            result_tables.build_attacker_table(series_list),
        ],
        "Attacks": [*result_tables.build_accuracy_tables(series_list), *result_tables.build_detail_tables(series_list)],
        "Examples": [],
        "Setup": build_setup_tables(series_list),
    }
    return {
        heading: Section(heading, [table for table in tables if table.rows])
        for heading, tables in tables_by_heading.items()
    }


def _deduplicate_names(items: Sequence[Table | RenderedFigure]) -> None:
    """Number the names that collide after sanitizing, or on a case-insensitive file system."""
    name_counts: Counter[str] = Counter()
    for item in items:
        name_counts[name := item.name.lower()] += 1
        if name_counts[name] > 1:
            item.name += f".{name_counts[name]}"
