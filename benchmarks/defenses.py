"""Benchmarks each defense at laptop scale: `python -m benchmarks.defenses --root DIR --dataset NAME [defense ...]`.

Prints the clean accuracy, the rejection rate on the test set, and wall-clock seconds. The vanilla classifier is trained
first, so its time is excluded from the defenses that wrap it, as is every other cached stage. For Odds, the table also
has the rejection rate on PGD examples generated against its own network.
"""

import argparse
import time
from importlib import import_module
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.table import print_header, print_row
from blackbox_audit import NULL
from blackbox_audit.cache.context import StageContext
from blackbox_audit.cache.stages import StageRunner
from blackbox_audit.config.loading import compose_config, parse_audit_config
from blackbox_audit.config.schema import AuditConfig
from blackbox_audit.data.standard import load_standard_dataset
from blackbox_audit.defenses.build_context import DefenseBuildContext
from blackbox_audit.defenses.loading import load_defense_specs, parse_defense_config, validate_dataset
from blackbox_audit.defenses.odds import generate_pgd_examples
from blackbox_audit.pipeline.defense_stage import define_oracle_stage
from blackbox_audit.torch_utils.devices import select_device, select_precision
from blackbox_audit.torch_utils.images import to_float_images
from blackbox_audit.torch_utils.seeding import fork_and_seed_rng
from scripts.study import list_reported_defenses

PGD_IMAGE_COUNT = 1_000


def build_config(defense: str, dataset: str) -> AuditConfig:
    return parse_audit_config(compose_config({"defense": defense, "dataset": dataset, "scale": "laptop"}, {}))


def format_rate(mask: Tensor) -> str:
    return f"{mask.float().mean():.1%}"


def benchmark_defense(config: AuditConfig, build_context: DefenseBuildContext, query_count: int) -> list[str]:
    """Build and query one defense, and return its table row."""
    dataset, defense_spec = build_context.dataset, load_defense_specs(config)[0]
    validate_dataset(defense_spec, dataset)
    start_time = time.perf_counter()
    session = define_oracle_stage(defense_spec, build_context).value.open_session(config.seed)
    training_end_time = time.perf_counter()
    indices = torch.arange(query_count, device=build_context.device) % len(dataset.test_images)
    predictions = session(dataset.test_images[indices])
    seconds = [f"{training_end_time - start_time:.0f}", f"{time.perf_counter() - training_end_time:.0f}"]
    predictions, labels = predictions[: len(dataset.test_labels)], dataset.test_labels[:query_count]
    pgd_rejection_rate = ""
    if config.defense.module == "odds":
        images = to_float_images(dataset.test_images[:PGD_IMAGE_COUNT])
        calibration = parse_defense_config(config.defense).calibration
        with fork_and_seed_rng(config.seed, build_context.device):
            examples = generate_pgd_examples(
                build_context.load_vanilla_classifier(), images, dataset.test_labels[:PGD_IMAGE_COUNT], calibration
            )
        pgd_rejection_rate = format_rate(session(examples) == NULL)
    return [
        config.defense.name,
        format_rate(predictions == labels),
        format_rate(predictions == NULL),
        pgd_rejection_rate,
        *seconds,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, required=True, help="a torchvision root")
    parser.add_argument("--dataset", choices=["fmnist", "cifar10"], required=True)
    parser.add_argument("--cache", type=Path, help="cache directory for the trained models")
    parser.add_argument("--images", type=int, default=20_000, help="query count; the test set is repeated as needed")
    parser.add_argument(
        "--precision", choices=["auto", "float32", "bfloat16"], default="auto", help="training precision"
    )
    parser.add_argument("defenses", nargs="*", help="default: all defenses that the paper reports on the dataset")
    arguments = parser.parse_args()
    names = dict.fromkeys(["vanilla", *(arguments.defenses or list_reported_defenses(arguments.dataset))])
    vanilla_config, *other_configs = [build_config(name, arguments.dataset) for name in names]

    device = select_device(vanilla_config.device)
    context = StageContext(
        seed=vanilla_config.seed, device=device, precision=select_precision(arguments.precision, device)
    )
    dataset = load_standard_dataset(arguments.dataset, arguments.root).to(device)
    build_context = DefenseBuildContext(StageRunner(context, arguments.cache), dataset, vanilla_config.classifier)
    import_module("blackbox_audit.training.trainer")  # Excludes Lightning's import time from the measurements.

    print(f"{arguments.dataset}, {device}, {context.precision}, {torch.get_num_threads()} threads\n")
    header = ["defense", "clean accuracy", "rejection rate", "rejection rate on PGD", "seconds to train"]
    print_header([*header, f"seconds to label {arguments.images:,}"])
    for config in (vanilla_config, *other_configs):
        print_row(benchmark_defense(config, build_context, arguments.images))


if __name__ == "__main__":
    main()
