"""Rendering of a table as plain text, Markdown, LaTeX and CSV, with the user's text escaped in each."""

import csv
import io
import re
import textwrap
import unicodedata

from blackbox_audit.report.captions import describe_threat_model, format_caption, get_conditions
from blackbox_audit.report.estimate import Estimate
from blackbox_audit.report.table import Cell, DisplayText, Table
from blackbox_audit.report.text import is_number, replace_unprintable_characters
from blackbox_audit.results.results_csv import escape_spreadsheet_text

_LATEX_LINES_PER_PAGE = 34
_LATEX_ESCAPES = {character: rf"\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After \\, LaTeX would parse [ and * as its arguments.
    "]": "{]}",
    "*": "{*}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "×": r"$\times$",  # noqa: RUF001
    "∞": r"$\infty$",
    "✓": r"$\surd$",
}
_MIN_TEXT_HEADING_WIDTH = 12


def render_text(table: Table) -> str:
    """Render for a terminal. A heading wraps at the width of its column's cells."""
    body = [[replace_unprintable_characters(table.format_cell(cell)) for cell in row] for row in table.body]
    wrapped_headings = [
        _wrap_text(str(heading), max(_MIN_TEXT_HEADING_WIDTH, *map(len, column)))
        for heading, column in zip(table.headings, zip(*body, strict=True), strict=True)
    ]
    line_count = max(map(len, wrapped_headings))
    header = [
        list(line)
        for line in zip(*([""] * (line_count - len(lines)) + lines for lines in wrapped_headings), strict=True)
    ]
    lines = _pad_columns([*header, *body], table)
    lines.insert(line_count, ["-" * len(text) for text in lines[0]])
    return "\n".join("  ".join(line).rstrip() for line in lines)


def render_markdown(table: Table) -> str:
    body = [[_escape_markdown(table.format_cell(cell)) for cell in row] for row in table.body]
    lines = _pad_columns([[_escape_markdown(str(heading)) for heading in table.headings], *body], table)
    separators = [
        "-" * max(len(heading) - 1, 2) + (":" if is_numeric else "-")
        for heading, is_numeric in zip(lines[0], table.is_numeric, strict=True)
    ]
    lines.insert(1, separators)
    grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    title, caption = f"**{_escape_markdown(table.title)}**", _escape_markdown(_format_file_caption(table))
    return "\n\n".join([title, caption, grid, *map(_escape_markdown, table.all_notes)]) + "\n"


def render_latex(table: Table) -> str:
    lines = [
        r"% Requires \usepackage{booktabs}. With \usepackage{graphicx}, a wide table is scaled to \linewidth.",
        r"\providecommand{\resizebox}[3]{#3}",
    ]
    alignments = ["r" if is_numeric else "l" for is_numeric in table.is_numeric]
    # Wrapping keeps the table narrow, so that it is scaled down less.
    heading_width, cell_width = (4, 22) if len(table.headings) > 6 else (40, 40)
    headings = [
        _wrap_latex_cell(str(heading), heading_width, alignment, "b")
        for heading, alignment in zip(table.headings, alignments, strict=True)
    ]
    body = [[_wrap_latex_cell(table.format_cell(cell), cell_width, "l", "t") for cell in row] for row in table.body]
    max_line_count = max(cell.count(r"\\") + 1 for row in body for cell in row)
    rows_per_page = max(_LATEX_LINES_PER_PAGE // max_line_count, 1)
    for start in range(0, len(body), rows_per_page):
        lines += [
            *([r"\clearpage"] if start else []),
            r"\begin{table}[htbp]",
            r"\centering\small\setlength{\tabcolsep}{4pt}",
            rf"\caption{{{_escape_latex(table.title)}{' (continued)' if start else ''}.}}",
            r"\smallskip",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{''.join(alignments)}}}",
            r"\toprule",
            " & ".join(headings) + r" \\",
            r"\midrule",
            *(" & ".join(row) + r" \\" for row in body[start : start + rows_per_page]),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\par\smallskip\raggedright\scriptsize",
            *map(_escape_latex, [_format_file_caption(table), *table.all_notes]),
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"


def render_csv(table: Table) -> str:
    """Rates are unrounded fractions. Intervals, standard deviations and conditions have their own columns."""
    columns: dict[str, list[object]] = {}
    for heading, cells in zip(table.headings, zip(*table.body, strict=True), strict=True):
        header = heading.csv_text if isinstance(heading, DisplayText) else re.sub(r" \((%|points)\)$", "", heading)
        columns[header] = [_get_csv_value(cell) for cell in cells]
        uncertainties = [_get_uncertainty_fields(cell) for cell in cells]
        for field in ("low", "high", "sd", "seeds"):
            if any(field in uncertainty for uncertainty in uncertainties):
                columns[f"{header} {field}"] = [uncertainty.get(field, "") for uncertainty in uncertainties]
    existing_headers = {header.lower() for header in columns}
    for key, value in get_conditions(table.series_list).items():
        if key not in existing_headers:
            columns[key] = [_get_csv_value(value)] * len(table.body)
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerows([[_get_csv_value(header) for header in columns], *zip(*columns.values(), strict=True)])
    return output.getvalue()


def _format_file_caption(table: Table) -> str:
    """A file is read without report.html, whose first sentence states the threat model and `eps`."""
    caption = format_caption(table.series_list)
    return f"{describe_threat_model(table.series_list)} {caption}" if table.states_threat_model else caption


def _wrap_text(text: str, width: int) -> list[str]:
    return textwrap.wrap(replace_unprintable_characters(text), width, break_long_words=False, break_on_hyphens=False)


def _wrap_latex_cell(text: str, width: int, alignment: str, anchor: str) -> str:
    lines = _wrap_text(text, width)
    content = r" \\ ".join(map(_escape_latex, lines))
    if len(lines) <= 1:
        return content
    return rf"\begin{{tabular}}[{anchor}]{{@{{}}{alignment}@{{}}}}{content}\end{{tabular}}"


def _pad_columns(lines: list[list[str]], table: Table) -> list[list[str]]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return [
        [
            text.rjust(width) if is_numeric else text.ljust(width)
            for text, width, is_numeric in zip(line, widths, table.is_numeric, strict=True)
        ]
        for line in lines
    ]


def _escape_markdown(text: str) -> str:
    # HTML entities work in every Markdown dialect, whereas a backslash before < does not.
    text = re.sub(r"[\\`*|$~]|\](?=[(:\[])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", replace_unprintable_characters(text))
    return re.sub(r"&(?=#?\w+;)", "&amp;", text).replace("<", "&lt;").replace(">", "&gt;")


def _escape_latex(text: str) -> str:
    text = re.sub(
        r"[^A-Za-z0-9 .,()+-]", lambda match: _escape_latex_character(match[0]), replace_unprintable_characters(text)
    )
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", text).replace("--", "-{}-")


def _escape_latex_character(character: str) -> str:
    """pdfLaTeX fails on a character that its fonts lack, so such a character is written as its code point."""
    if character in _LATEX_ESCAPES:
        return _LATEX_ESCAPES[character]
    has_latin_base = character <= "ÿ" and unicodedata.normalize("NFD", character)[0].isascii()
    return character if has_latin_base else f"(U+{ord(character):04X})"


def _get_csv_value(cell: Cell) -> object:
    if cell is None:
        return "NA"
    if isinstance(cell, Estimate):
        return int(cell.value) if cell.unit == "count" and cell.value.is_integer() else cell.value
    text = cell.csv_text if isinstance(cell, DisplayText) else cell
    return text if is_number(text) else escape_spreadsheet_text(replace_unprintable_characters(text))


def _get_uncertainty_fields(cell: Cell) -> dict[str, float]:
    if not isinstance(cell, Estimate):
        return {}
    if cell.standard_deviation is not None:
        return {"sd": cell.standard_deviation, "seeds": cell.seed_count}
    return {"low": cell.low, "high": cell.high} if cell.interval else {}
