"""The Markdown table that all sections share. Each row is printed as soon as it is measured."""

from collections.abc import Callable, Iterable
from typing import Any

from benchmarks.flops import measure_peak_flops
from benchmarks.trials import Implementation


class Table:
    """`metric_names` are the section-specific columns. Each cell shows our value, then the baseline's."""

    def __init__(self, title: str, caption: str, baseline_names: Iterable[str], metric_names: Iterable[str]) -> None:
        self.baseline_names = list(baseline_names)
        print(f"\n### {title}\n\n{caption}\n")
        print_header(["case", "ours", *self.baseline_names, "speedup", *metric_names, "peak MB", "fraction of peak"])

    def add_row(
        self,
        case_name: str,
        candidate: Implementation,
        baselines: list[Implementation],
        fastest_baseline: Implementation | None,
        metric_formatters: Iterable[Callable[[Any], str]],
        flop_count: float,
    ) -> None:
        duration_by_name = {baseline.name: _format_duration(baseline) for baseline in baselines}
        # If no baseline has equal quality, the metrics of one that finished show the difference.
        reference = fastest_baseline or next((baseline for baseline in baselines if baseline.durations), None)
        implementations = [candidate, reference] if reference else [candidate]
        print_row(
            [
                case_name,
                _format_duration(candidate),
                *(duration_by_name.get(name, "-") for name in self.baseline_names),
                f"**{fastest_baseline.median_seconds / candidate.median_seconds:.2f}x**" if fastest_baseline else "-",
                *(
                    " / ".join(format_metric(implementation.result) for implementation in implementations)
                    for format_metric in metric_formatters
                ),
                " / ".join(f"{implementation.peak_megabytes:.0f}" for implementation in implementations),
                f"{flop_count / candidate.median_seconds / measure_peak_flops(candidate.device):.0%}",
            ]
        )


def print_header(column_names: list[str]) -> None:
    print_row(column_names)
    print_row(["---"] * len(column_names))


def print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _format_duration(implementation: Implementation) -> str:
    if implementation.durations:
        duration = f"{implementation.median_seconds:.3g} s"
    else:
        duration = f"timeout at {implementation.exceeded_timeout:.3g} s"
    notes = [f"batch {implementation.batch_size}"] if implementation.batch_size else []
    if not implementation.has_equal_quality:
        notes.append("worse result")
    return f"{duration} ({', '.join(notes)})" if notes else duration
