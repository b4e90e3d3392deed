"""Reads the stored runs in docs/results/ and the manual's tables, without the package."""

import csv
import json
import re
from typing import NamedTuple

from tests.doc_pages import ROOT

STUDY_DIRECTORY = ROOT / "docs" / "results"
DATASET_TITLES = {"fmnist": "Fashion-MNIST", "cifar10": "CIFAR-10"}


def format_percent(fraction):
    return f"{100 * float(fraction):.1f}"


def iterate_stored_runs(report_name, dataset=None):
    """Yield each run's rows of results.csv, config and evaluations, read without the package."""
    for path in sorted((STUDY_DIRECTORY / report_name).rglob("run.json")):
        info = json.loads(path.read_text())
        if dataset in (None, info["data"]["name"]):
            rows = list(csv.DictReader(path.with_name("results.csv").read_text().splitlines()))
            yield rows, info["config"], info["evaluations"]


class GridCell(NamedTuple):
    title: str
    rows: dict  # by (attack, targeted)
    robustness_record: dict

    @property
    def totals(self):
        return self.rows["none", False]

    @property
    def largest_gain(self):
        return max(float(row["improvement"]) for row in self.rows.values() if row["attack"] not in ("none", "noise"))


def load_grid_cells(dataset):
    """Return the cells by (defense, adversary, percentage of the data). Vanilla's own job overrides a baseline."""
    cells = {}
    for rows, config, evaluations in iterate_stored_runs("grid", dataset):
        for evaluation in evaluations:
            defense, adversary = evaluation["defense"], config["adversary"]
            key = defense, adversary["name"], round(100 * adversary["data_fraction"])
            if key not in cells or evaluation is evaluations[0]:
                cells[key] = GridCell(
                    evaluation["title"],
                    {(row["attack"], row["targeted"] == "True"): row for row in rows if row["defense"] == defense},
                    evaluation["headlines"][0],
                )
    return cells


def read_page(page):
    """Return the text of `page` on one line, so that a test is independent of its line breaks."""
    return " ".join((ROOT / page).read_text().split())


def list_markdown_tables(page, first_heading):
    """Return each table that starts with `first_heading` as a list of {heading: text}, without its empty cells."""
    tables = []
    for text in re.findall(rf"^\| {re.escape(first_heading)} \|.*\n(?:\|.*\n)+", (ROOT / page).read_text(), re.M):
        header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines())
        tables.append([{heading: cell for heading, cell in zip(header, row, strict=True) if cell} for row in rows])
    return tables


def parse_markdown_table(page, first_heading):
    """Return the only table that starts with `first_heading` as {row: {column: text}}."""
    (rows,) = list_markdown_tables(page, first_heading)
    return {row.pop(first_heading): row for row in rows}
