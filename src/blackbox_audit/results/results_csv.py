"""Serialization and validation of results.csv, which users open and save again in spreadsheets."""

import io
from contextlib import suppress
from pathlib import Path

import pandas as pd

from blackbox_audit.errors import AuditError

TEXT_COLUMNS = [
    *("dataset", "defense", "adversary", "attack", "norm"),
    *("scale", "protocol", "precision", "search", "settings_id"),
]
_INTEGER_COLUMNS = [
    *("n", "successes", "nulls", "paired_n", "successes_within_bound", "no_start", "test_images"),
    *("queries", "scoring_queries", "copy_queries", "attack_queries", "seed", "attack_seed"),
]
_FLOAT_COLUMNS = [
    *("data_fraction", "eps", "defense_accuracy", "ci_low", "ci_high", "improvement", "paired_improvement"),
    *("paired_low", "paired_high", "median_l2", "mean_l2", "median_linf", "clean_accuracy", "null_rate", "agreement"),
]
_NON_EMPTY_COLUMNS = ["defense", "attack", "settings_id", "n", "successes", "test_images", "clean_accuracy", "seed"]
_CONSTANT_COLUMNS = ["dataset", "adversary", "data_fraction", "scale", "protocol", "precision", "seed", "attack_seed"]
# "40.000" and "40,000" are rejected: either could be a thousands separator or a decimal mark.
_INTEGER_PATTERN = r"(-?\d+([.,]00?)?)?"
_FLOAT_PATTERN = r"([-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?)?"
_ROUNDING_TOLERANCE = 1e-6
_RECOVERY_HINT = "Restore the original file, or save it as CSV in UTF-8 with the cells unchanged."


def escape_spreadsheet_text(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r", "'")) else text


def write_results_csv(table: pd.DataFrame, path: Path) -> None:
    escaped_columns = {name: table[name].map(escape_spreadsheet_text) for name in TEXT_COLUMNS if name in table}
    table.assign(**escaped_columns).to_csv(path, index=False)


def read_results_csv(path: Path, format_version: int) -> pd.DataFrame:
    """Parse and validate `path`. Any delimiter, a decimal comma and empty rows are accepted."""
    cells = _read_cells(path)
    required_columns = [*TEXT_COLUMNS, "targeted", *_INTEGER_COLUMNS, *_FLOAT_COLUMNS]
    optional_columns = ["mean_l2", "norm"] if format_version == 1 else ["mean_l2"]
    if missing_columns := [name for name in required_columns if name not in (*cells, *optional_columns)]:
        raise AuditError(f"{path}: the header on line 1 lacks {', '.join(missing_columns)}. {_RECOVERY_HINT}")
    for name in _NON_EMPTY_COLUMNS:
        _validate_cells(path, cells[name], cells[name] != "", "a value")
    table = pd.DataFrame({name: _parse_column(path, cells[name]) for name in cells})

    for name in _CONSTANT_COLUMNS:
        if table[name].nunique(dropna=False) > 1:
            most_common = cells[name].mode().iloc[0]
            _validate_cells(path, cells[name], cells[name] == most_common, f"{most_common!r}, as in the other rows")
    error = (1 - table["successes"] / table["n"] - table["defense_accuracy"]).abs()
    _validate_cells(path, cells["defense_accuracy"], ~(error > _ROUNDING_TOLERANCE), "1 - successes / n, unrounded")
    is_duplicate = table.duplicated(["defense", "attack", "targeted"])
    _validate_cells(path, cells["attack"], ~is_duplicate, "one row per defense, attack and mode")
    return table.reset_index(drop=True)


def _read_cells(path: Path) -> pd.DataFrame:
    """Return the non-empty rows as text, indexed by line number."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        delimiter = max(",;\t|", key=text.partition("\n")[0].count)
        rows = pd.read_csv(
            io.StringIO(text), sep=delimiter, header=None, dtype=str, keep_default_na=False, skip_blank_lines=False
        ).fillna("")
    except UnicodeDecodeError as error:
        raise AuditError(f"{path} is not UTF-8 text. {_RECOVERY_HINT}") from error
    except (pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise AuditError(
            f"{path} is not a table with its header on line 1: {str(error).strip()}. {_RECOVERY_HINT}"
        ) from error
    header = pd.Index([name.strip().lower() for name in rows.iloc[0]])
    cells = rows.iloc[1:].set_axis(header, axis="columns").loc[:, header != ""]
    if cells.columns.has_duplicates:
        duplicate_column = cells.columns[cells.columns.duplicated()][0]
        raise AuditError(f"{path}: the header on line 1 repeats {duplicate_column!r}. {_RECOVERY_HINT}")
    cells.index += 1
    return cells[(cells.map(str.strip) != "").any(axis="columns")]


def _parse_column(path: Path, column: pd.Series) -> pd.Series:
    if column.name in TEXT_COLUMNS:
        return column.str.removeprefix("'")
    values = column.str.strip()
    if column.name == "targeted":
        _validate_cells(path, column, values.str.lower().isin(["true", "false", "1", "0"]), "True or False")
        return values.str.lower().isin(["true", "1"])
    if column.name in _INTEGER_COLUMNS:
        _validate_cells(path, column, values.str.fullmatch(_INTEGER_PATTERN), "an integer without separators")
    elif column.name in _FLOAT_COLUMNS:
        _validate_cells(path, column, values.str.fullmatch(_FLOAT_PATTERN), "a decimal number")
    with suppress(ValueError):  # A column that the user added may contain text.
        return pd.to_numeric(values.str.replace(",", ".").where(values != ""))
    return column


def _validate_cells(path: Path, column: pd.Series, is_valid: pd.Series, expected: str) -> None:
    for line_number, value in column[~is_valid].items():
        raise AuditError(
            f"{path}, line {line_number}, column {column.name}: expected {expected}, got {value!r}. {_RECOVERY_HINT}"
        )
