"""C&W and EAD on the network of Table A3, and the transfer rates of the warm-started and cold-started searches."""

import torch

from benchmarks.attack_benchmark import METRIC_NAMES, AttackBenchmark
from benchmarks.cases import load_grayscale_case
from benchmarks.libraries import CLASS_COUNT, AttackConfig
from benchmarks.networks import predict_labels
from benchmarks.options import Options
from benchmarks.table import Table, print_header, print_row
from blackbox_audit.results.intervals import compute_wilson_interval


def run_cw_section(options: Options) -> None:
    note = "Distances are L2. torchattacks' C&W has no binary search over its constant, and is omitted."
    _run_section(options, "cw", "C&W", note, ("foolbox", "ART"))


def run_ead_section(options: Options) -> None:
    note = "Distances are squared L2 plus 0.01 times L1."
    _run_section(options, "ead", "EAD", note, ("foolbox", "torchattacks", "ART"))


def _run_section(options: Options, attack_name: str, title: str, note: str, baseline_names: tuple[str, ...]) -> None:
    image_count = options.select_size(32, quick_size=4)
    search_steps, steps = options.select_size(9, quick_size=6), options.select_size(1000, quick_size=30)
    case = load_grayscale_case(options)
    model, vanilla_classifier = case.load_synthetic_model(), case.load_vanilla_classifier()
    images, labels = case.get_test_set(8 * image_count)
    correct_mask = (predict_labels(model, images) == labels) & (predict_labels(vanilla_classifier, images) == labels)
    images, labels = images[correct_mask][:image_count], labels[correct_mask][:image_count]
    offsets = torch.randint(1, CLASS_COUNT, labels.shape, generator=torch.Generator().manual_seed(0))
    targets = (labels + offsets.to(options.device)) % CLASS_COUNT

    caption = f"{len(images)} images of {case.name}, {search_steps} search steps of up to {steps:,} iterations. {note}"
    table, transfer_rows = Table(title, caption, options.baselines, METRIC_NAMES), []
    for mode, labels_or_targets in ("untargeted", labels), ("targeted", targets):
        attack = AttackConfig(attack_name, steps, search_steps=search_steps, targeted=mode == "targeted")
        benchmark = AttackBenchmark(attack, model, images, labels_or_targets, options)
        warm_search = benchmark.add_table_row(table, mode, baseline_names)
        cold_search = benchmark.build_candidate(warm_start=False)
        cold_search.run_trial()
        warm_success_count, cold_success_count = (
            int(benchmark.compute_success_mask(search.result, vanilla_classifier).sum())
            for search in (warm_search, cold_search)
        )
        lower_bound, upper_bound = compute_wilson_interval(cold_success_count, len(images))
        transfer_rows.append(
            [
                mode,
                f"{warm_success_count / len(images):.1%}",
                f"{cold_success_count / len(images):.1%} ({lower_bound:.1%} to {upper_bound:.1%})",
                f"{cold_search.median_seconds:.3g} s",
            ]
        )

    print("\nSuccess rate of the same examples on the vanilla classifier:\n")
    print_header(["case", "warm search", "cold search (95% interval)", "cold search's time"])
    for row in transfer_rows:
        print_row(row)
