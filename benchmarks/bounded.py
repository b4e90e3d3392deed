"""FGSM, IFGSM, PGD and MIM on the network of Table A3."""

from benchmarks.attack_benchmark import METRIC_NAMES, AttackBenchmark
from benchmarks.cases import load_grayscale_case, load_rgb_case
from benchmarks.libraries import AttackConfig
from benchmarks.options import Options
from benchmarks.table import Table


def run_section(options: Options) -> None:
    image_count = options.image_count or options.select_size(512, quick_size=48, cuda_size=8192)
    steps = options.select_size(10, quick_size=2)
    caption = f"{image_count:,} images, untargeted, {steps} steps (FGSM one). Distances are L-infinity."
    table = Table("Bounded attacks", caption, options.baselines, METRIC_NAMES)
    for case in load_grayscale_case(options), load_rgb_case(options):
        model, (images, labels) = case.load_synthetic_model(), case.get_test_set(image_count)
        for attack_name in "fgsm", "ifgsm", "pgd", "mim":
            benchmark = AttackBenchmark(AttackConfig(attack_name, steps, case.eps), model, images, labels, options)
            benchmark.add_table_row(table, f"{attack_name.upper()}, {case.name}")
