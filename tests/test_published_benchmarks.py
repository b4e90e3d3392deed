"""The timings and query counts in the README and the manual agree with the benchmarks' stored output."""

import re

from tests.published_runs import list_markdown_tables, parse_markdown_table, read_page

BENCHMARK_DIRECTORY = "docs/results/benchmarks"
CASE_TITLES = {
    "ResNet-18": "PGD, stock ResNet-18 at 224x224",
    "MobileNetV2": "PGD, stock MobileNetV2 at 224x224",
    "Table A3": "Training",
}


def load_benchmark_rows(name, first_heading="case"):
    return [row for table in list_markdown_tables(f"{BENCHMARK_DIRECTORY}/{name}.md", first_heading) for row in table]


def load_query_rows(name):
    """Return the rows of the table of totals by (attack, image count)."""
    return {(row["attack"], row["images"]): row for row in load_benchmark_rows(name, "attack") if "success" in row}


def describe_query_cap(rows, image_count):
    cap, mean = rows["HopSkipJump", image_count]["cap"], rows["standard", image_count]["mean queries"]
    return f"stopped at {int(cap.replace(',', '')) / int(mean):.0f} times our mean"


def find_fastest_peer_time(row):
    """A peer that timed out has no time."""
    matches = (re.match(r"([\d.]+) s", row.get(peer, "")) for peer in ("torchattacks", "ART", "foolbox"))
    return min((match for match in matches if match), key=lambda match: float(match[1]))[0]


def compute_timing_cells():
    return {
        CASE_TITLES.get(row["case"], row["case"]): {
            "Ours": row["ours"],
            "Fastest peer": find_fastest_peer_time(row),
            "Speedup": row["speedup"].strip("*"),
            "Success": row.get("success") or row["accuracy"],
            "Peak MB": row["peak MB"],
            "Fraction of peak": row["fraction of peak"],
        }
        for row in load_benchmark_rows("bounded") + load_benchmark_rows("stock-training")
    }


def test_manual_matches_the_timings():
    assert parse_markdown_table("docs/performance.md", "Case") == compute_timing_cells()
    (row,) = load_benchmark_rows("jacobian")
    baseline_time = row["autograd by class"].partition(" (")[0]
    assert f"in {row['ours']}, and one backward pass per class takes {baseline_time}" in read_page(
        "docs/performance.md"
    )


def test_readme_matches_the_speedups():
    speedups = {case: float(row["Speedup"].removesuffix("x")) for case, row in compute_timing_cells().items()}
    training_speedup, page = speedups.pop("Training"), read_page("README.md")
    assert f"are {min(speedups.values()):.1f}x to {max(speedups.values()):.1f}x as fast" in page
    assert f"training is {training_speedup:.1f}x as fast" in page


def test_manual_matches_the_linf_query_attacks():
    rows = load_query_rows("query-linf")
    output = read_page(f"{BENCHMARK_DIRECTORY}/query-linf.md")
    stage_seconds = {name: float(seconds) for name, seconds in re.findall(r"(\w+ \w+) ([\d.]+) s[,.]", output)}
    attack_seconds = stage_seconds["transfer untargeted"] + stage_seconds["guided untargeted"]
    times = f"{attack_seconds / 500:.2f}, after {stage_seconds['strong adversary'] / 500:.2f} for the surrogates"
    for title, cells in parse_markdown_table("docs/standard-attack.md", "Attack").items():
        row = rows[title.removeprefix("ART's "), cells["Images"]]
        assert cells == {
            "Images": row["images"],
            "Success": row["success"].removesuffix("%"),
            "Mean queries per image": row["mean queries"],
            "Seconds per image": times if title == "standard" else f"{float(row['seconds']) / int(row['images']):.2f}",
        }
    success_rates = (rows["standard", image_count]["success"] for image_count in ("100", "50"))
    assert "reaches {} and {} on those 100 and 50".format(*success_rates) in read_page("docs/standard-attack.md")
    assert f"was {describe_query_cap(rows, '50')}" in read_page("docs/standard-attack.md")


def test_manual_matches_the_l2_query_attacks():
    rows = load_query_rows("query-l2")
    cells = (
        rows[name, "100"][column] for name in ("standard", "HopSkipJump") for column in ("success", "mean queries")
    )
    sentence = "reached {} of 100 images with {} queries each, and HopSkipJump {} with {}"
    assert f"{sentence.format(*cells)}, when {describe_query_cap(rows, '100')}" in read_page("docs/standard-attack.md")


def test_manual_matches_the_bart_speedups():
    ratios = (row["ratio"] for row in load_benchmark_rows("bart", "images"))
    assert "are {}x (grayscale) and {}x (RGB) as fast".format(*ratios) in read_page("docs/performance.md")


def test_manual_matches_the_cost_of_paper_scale():
    rows = load_benchmark_rows("paper-scale", "dataset")
    assert list(parse_markdown_table("docs/results.md", "One training").values()) == [
        {"Images per second": row["images per second"], "Hours": row["hours"]} for row in rows
    ]
    for training_count, network_rows in (46, rows[::2]), (35, rows[1::2]):
        hours = training_count * sum(float(row["hours"]) for row in network_rows)
        pattern = rf"equivalent of {training_count} [^.]* about {round(hours, -2):,.0f} hours"
        assert re.search(pattern, read_page("docs/results.md"))


def test_manual_matches_the_whole_runs():
    output_page = f"{BENCHMARK_DIRECTORY}/whole-runs.md"
    assert parse_markdown_table("docs/performance.md", "Run") == parse_markdown_table(output_page, "Run")
    audit_minutes, first_run_minutes = (
        float(row["Empty cache"].removesuffix(" s")) / 60 for row in load_benchmark_rows("whole-runs", "Run")
    )
    assert round(audit_minutes) == 5 and "takes about five minutes" in read_page("README.md")
    assert first_run_minutes < 10 and "under ten minutes" in read_page("README.md")
    assert re.search(r"`--help` takes .*", read_page(output_page))[0] in read_page("docs/performance.md")


def test_manual_matches_the_defense_timings():
    assert parse_markdown_table("docs/defenses.md", "Defense") == {
        f"`{row['defense']}`": {
            "Training, s": row["seconds to train"],
            "20,000 queries, s": row["seconds to label 20,000"],
        }
        for row in load_benchmark_rows("defenses", "defense")
    }
