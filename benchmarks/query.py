"""Compare the query counts of the standard attack, RayS and ART's HopSkipJump on one model and image set."""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.libraries import is_installed
from benchmarks.query_baselines import AttackTask, QueryCounts, run_hop_skip_jump, run_rays
from benchmarks.table import print_header, print_row
from blackbox_audit import AuditError, AuditResult, audit
from blackbox_audit.data.custom import load_custom_dataset
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.data.sample import load_sample
from blackbox_audit.defenses.user_code import load_function
from blackbox_audit.defenses.user_modules import find_referenced_modules
from blackbox_audit.results.metrics import compute_attack_success
from blackbox_audit.torch_utils.freezing import use_eval_mode
from blackbox_audit.torch_utils.images import to_float_images
from blackbox_audit.torch_utils.model_outputs import ScoreFormat, extract_labels

QUERY_CAPS = (10, 30, 100, 300, 1000, 3000, 10_000, 30_000)
MIN_CAP_RATIO = 2


def main(command_line: Sequence[str]) -> None:
    arguments = _parse_arguments(command_line)
    try:
        dataset = load_custom_dataset(arguments.data) if arguments.data else load_sample()
        model = load_function(arguments.model, {}, "--model")
        start_time = perf_counter()
        result = _run_standard_attack(model, dataset, arguments)
    except AuditError as error:
        raise SystemExit(str(error)) from error
    standard_seconds = perf_counter() - start_time
    arrays = result.examples["custom-guided-untargeted"]
    standard_counts = _count_standard_queries(result, arguments)
    task = AttackTask(
        _build_label_function(model, dataset.num_classes),
        torch.from_numpy(arrays["clean"]),
        torch.from_numpy(arrays["labels"]),
        to_float_images(dataset.train_images[:100]),
        dataset.num_classes,
        arguments.norm,
        float(result.summary["eps"].iloc[0]),
    )
    baselines = [("RayS", run_rays, arguments.rays_images)] if arguments.norm == "linf" else []
    if arguments.hop_skip_jump_images:
        baselines.append(("HopSkipJump", run_hop_skip_jump, arguments.hop_skip_jump_images))

    print_header(
        ["attack", "images", "cap", "success", "mean queries", "seconds", "mean queries at standard success rate"]
    )
    standard_totals = _format_totals(standard_counts)
    print_row(["standard", str(len(task.images)), "-", *standard_totals, f"{standard_seconds:.1f}", "-"])
    curves = [("standard", standard_counts, math.inf)]
    torch.manual_seed(arguments.seed)
    np.random.seed(arguments.seed)  # ART draws its starting point from an unseeded generator nevertheless.
    for name, run_baseline, requested_count in baselines:
        subset_counts = standard_counts.select_first_images(requested_count)
        image_count = len(subset_counts.queries_per_image)
        query_cap = math.ceil(arguments.cap_ratio * subset_counts.queries_per_image.mean())
        if image_count < len(standard_counts.queries_per_image):
            print_row(["standard", str(image_count), "-", *_format_totals(subset_counts), "-", "-"])
            curves.append(("standard", subset_counts, math.inf))
        start_time = perf_counter()
        with use_eval_mode(find_referenced_modules(model)):
            baseline_counts = run_baseline(task, image_count, query_cap)
        seconds = f"{perf_counter() - start_time:.1f}"
        comparison = format_comparison(baseline_counts, subset_counts, query_cap)
        print_row([name, str(image_count), f"{query_cap:,}", *_format_totals(baseline_counts), seconds, comparison])
        curves.append((name, baseline_counts, query_cap))
    _print_success_curves(curves)
    _print_stage_times(result)


def format_comparison(baseline_counts: QueryCounts, standard_counts: QueryCounts, query_cap: int) -> str:
    """Format the baseline's mean query count at the smallest cap that matches the standard attack's success rate."""
    required_cap = baseline_counts.find_required_cap(int(standard_counts.is_success.sum()))
    mean_queries = baseline_counts.compute_mean_queries(query_cap if required_cap is None else required_cap)
    text = f"{mean_queries:,.0f} ({mean_queries / standard_counts.queries_per_image.mean():.2f}x standard)"
    if required_cap is None:
        return f"not reached within {query_cap:,}: more than {text}"
    return f"{text}, with a cap of {required_cap:,.0f}"


def _run_standard_attack(
    model: Callable[[Tensor], Any], dataset: Dataset, arguments: argparse.Namespace
) -> AuditResult:
    """Run the standard attack without its gray-box and white-box references."""
    overrides = {"attack.images": arguments.images, "attack.modes": ["untargeted"]}
    if arguments.cache_dir:
        overrides |= {"cache_dir": arguments.cache_dir, "defense.identity": arguments.identity}
    return audit(
        model,
        dataset.train_images,
        dataset.test_images,
        dataset.test_labels,
        eps=arguments.eps,
        norm=arguments.norm,
        attacks=["transfer", "guided"],
        scale="smoke" if arguments.quick else "laptop",
        seed=arguments.seed,
        class_names=dataset.class_names,
        progress=False,
        overrides=overrides,
    )


def _count_standard_queries(result: AuditResult, arguments: argparse.Namespace) -> QueryCounts:
    """Return per-image query counts with amortized surrogate queries, and print their components."""
    transfer_arrays, guided_arrays = (result.examples[f"custom-{name}-untargeted"] for name in ("transfer", "guided"))
    surrogate_queries, image_count = int(result.table["copy_queries"].max()), len(guided_arrays["labels"])
    print(
        f"\n### Queries: {arguments.model}, {arguments.norm}, eps {arguments.eps}\n\n"
        f"Standard attack, mean queries per image: {surrogate_queries / image_count:.1f} for the surrogates "
        f"({surrogate_queries:,} over {image_count} images), "
        f"{transfer_arrays['scoring_queries'].mean():.1f} for candidate selection and "
        f"{guided_arrays['queries'].mean():.1f} for the query attack. Threads: {torch.get_num_threads()}."
        + (" Its time excludes cached stages." if arguments.cache_dir else "")
        + (" With --quick the figures are not meaningful." if arguments.quick else ""),
        end="\n\n",
    )
    return QueryCounts(
        compute_attack_success(guided_arrays["answers"], guided_arrays["labels"]),
        surrogate_queries / image_count + transfer_arrays["scoring_queries"] + guided_arrays["queries"],
    )


def _build_label_function(model: Callable[[Tensor], Any], num_classes: int) -> Callable[[Tensor], Tensor]:
    """Wrap `model` without the oracle's seeding and logging, which would increase the baselines' time."""
    score_format = ScoreFormat()

    @torch.no_grad()
    def predict_labels(images: Tensor) -> Tensor:
        return extract_labels(model(images.clone()), len(images), num_classes, score_format).long()

    return predict_labels


def _format_totals(counts: QueryCounts) -> list[str]:
    return [f"{counts.is_success.mean():.1%}", f"{counts.queries_per_image.mean():,.0f}"]


def _print_success_curves(curves: list[tuple[str, QueryCounts, float]]) -> None:
    max_queries = max(counts.queries_per_image.max() for _, counts, _ in curves)
    query_caps = QUERY_CAPS[: np.searchsorted(QUERY_CAPS, max_queries) + 1]
    print("\nSuccess rate within each number of queries per image:\n")
    print_header(["attack", "images", *(f"{threshold:,}" for threshold in query_caps)])
    for name, counts, query_cap in curves:
        success_rates = [
            f"{counts.compute_success_rate(threshold):.1%}" if threshold <= query_cap else "-"
            for threshold in query_caps
        ]
        print_row([name, str(len(counts.queries_per_image)), *success_rates])


def _print_stage_times(result: AuditResult) -> None:
    stage_times = [
        f"{name.removeprefix('custom: ')} {seconds:.1f} s"
        for name, seconds in result.info["seconds"].items()
        if seconds >= 1
    ]
    print(f"\nThe standard attack's stages of at least a second: {', '.join(stage_times)}.")


def _parse_arguments(command_line: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.run query", description=__doc__)
    parser.add_argument(
        "--model",
        default="examples/pytorch_model.py:Cautious",
        help="a deterministic classifier on the CPU, as FILE.py:NAME of a module, a class or a function of images",
    )
    parser.add_argument("--data", type=Path, help="as dataset.root of dataset=custom (default: the embedded sample)")
    parser.add_argument("--eps", default="0.1", help="a number, or a fraction such as 8/255")
    parser.add_argument("--norm", choices=("linf", "l2"), default="linf", help="RayS runs only under linf")
    parser.add_argument("--images", type=int, help="image count of the standard attack (default: 500)")
    parser.add_argument("--rays-images", type=int, help="image count of RayS (default: that of the standard attack)")
    parser.add_argument(
        "--hop-skip-jump-images", type=int, help="image count of HopSkipJump (default: 100; 0 skips it)"
    )
    parser.add_argument(
        "--cap-ratio",
        type=float,
        default=4,
        help="a baseline's per-image query cap, as a multiple of the standard attack's mean",
    )
    parser.add_argument("--cache-dir", help="cache directory of the standard attack; requires --identity")
    parser.add_argument("--identity", help="defense.identity: a string that identifies the model in the cache")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="a smoke test, with few images and queries")
    is_quick = parser.parse_args(command_line).quick
    parser.set_defaults(images=8 if is_quick else 500, hop_skip_jump_images=4 if is_quick else 100)
    arguments = parser.parse_args(command_line)
    if arguments.rays_images is None:
        arguments.rays_images = arguments.images

    for flag, value, minimum in (
        ("--images", arguments.images, 1),
        ("--rays-images", arguments.rays_images, 1),
        ("--hop-skip-jump-images", arguments.hop_skip_jump_images, 0),
        ("--cap-ratio", arguments.cap_ratio, MIN_CAP_RATIO),
    ):
        if value < minimum:
            parser.error(f"{flag} must be at least {minimum}, got {value}")
    if bool(arguments.cache_dir) != bool(arguments.identity):
        parser.error("--cache-dir and --identity must be given together")
    if arguments.hop_skip_jump_images and not is_installed("ART"):
        parser.error("HopSkipJump requires ART: use make bench, or skip it with --hop-skip-jump-images 0")
    return arguments
