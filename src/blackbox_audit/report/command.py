"""blackbox-audit-report: rebuild a report from stored results."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from blackbox_audit.errors import AuditError
from blackbox_audit.report.write import write_report
from blackbox_audit.results.stored import find_runs, read_run


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="blackbox-audit-report",
        description="Rebuild the tables, the figures and report.html from stored results, without training.",
    )
    parser.add_argument("directories", nargs="+", type=Path, metavar="DIR", help="a directory with one or more runs")
    parser.add_argument("-o", "--output", type=Path, metavar="DIR", help="output directory (default: the first DIR)")
    options = parser.parse_args(arguments)
    try:
        runs = [read_run(directory) for directory in _find_run_directories(options.directories)]
        *_, html_path = write_report(runs, options.output or options.directories[0])
    except (AuditError, OSError) as error:
        sys.exit(f"Error: {error}")
    print(f"Wrote {html_path}, tables and figures from {len(runs)} run{'s' if len(runs) > 1 else ''}.")


def _find_run_directories(roots: Sequence[Path]) -> list[Path]:
    run_directories = set()
    for root in roots:
        if not root.is_dir():
            raise AuditError(f"{root} is not a directory.")
        if not (directories := find_runs(root)):
            raise AuditError(
                f"{root} contains no finished run: each run.json at or below it is absent or records a failed run."
            )
        run_directories |= {directory.resolve() for directory in directories}
    return sorted(run_directories)
