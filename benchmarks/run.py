"""Time our attacks and training against ART, foolbox and torchattacks, and print Markdown tables. Requires Linux."""

import argparse
import platform
import sys
from pathlib import Path

import torch

from benchmarks import bounded, jacobian, query, scaling, search, stock, training
from benchmarks.flops import measure_peak_flops
from benchmarks.libraries import BASELINE_PACKAGES, get_baseline_version, is_installed
from benchmarks.options import Options
from benchmarks.trials import configure_trial_processes

SECTIONS = {
    "bounded": bounded.run_section,
    "stock": stock.run_section,
    "cw": search.run_cw_section,
    "ead": search.run_ead_section,
    "training": training.run_section,
    "jacobian": jacobian.run_section,
    "scaling": scaling.run_section,
}
SECTION_GROUPS = {"search": ("cw", "ead")}


def main() -> None:
    if sys.argv[1:2] == ["query"]:
        query.main(sys.argv[2:])
        return
    section_names, options = _parse_arguments()
    # Preloading keeps the imports out of each trial's peak memory.
    uses_art = not {"training", "jacobian"}.isdisjoint(section_names)
    baseline_modules = [BASELINE_PACKAGES[name][0] for name in (*options.baselines, *["ART"] * uses_art)]
    configure_trial_processes(["benchmarks.attack_benchmark", "benchmarks.cases", *baseline_modules])
    print(_format_preamble(options), flush=True)
    for name in section_names:
        SECTIONS[name](options)


def _parse_arguments() -> tuple[list[str], Options]:
    epilog = "The section query is not in the default, and runs alone with its own options: see query --help."
    parser = argparse.ArgumentParser("python -m benchmarks.run", description=__doc__, epilog=epilog)
    parser.add_argument("sections", nargs="*", help=f"{', '.join(SECTIONS)}, or search for cw and ead (default: all)")
    parser.add_argument("--quick", action="store_true", help="a smoke test, with few images and steps")
    parser.add_argument("--repeats", type=int, help="trials per implementation (default: 3, or 1 with --quick)")
    parser.add_argument("--peers", nargs="+", choices=BASELINE_PACKAGES, help="the baselines of the attack sections")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--images", type=int, help="the image count of bounded and stock")
    parser.add_argument("--bfloat16", action="store_true", help="run our implementation under bfloat16 autocast")
    parser.add_argument("--cifar10", type=Path, metavar="ROOT", help="a torchvision root, for real RGB images")
    arguments = parser.parse_args()

    section_names = [name for group in arguments.sections or SECTIONS for name in SECTION_GROUPS.get(group, [group])]
    if unknown_names := set(section_names) - set(SECTIONS):
        parser.error(f"unknown sections: {', '.join(sorted(unknown_names))}")
    for flag, value in ("--repeats", arguments.repeats), ("--images", arguments.images):
        if value is not None and value < 1:
            parser.error(f"{flag} must be at least 1, got {value}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no CUDA device")
    requested_baselines = arguments.peers or BASELINE_PACKAGES
    return section_names, Options(
        quick=arguments.quick,
        repeat_count=arguments.repeats or (1 if arguments.quick else 3),
        baselines=tuple(name for name in BASELINE_PACKAGES if name in requested_baselines and is_installed(name)),
        bfloat16=arguments.bfloat16,
        device=torch.device("cuda", 0) if arguments.device == "cuda" else torch.device("cpu"),
        cifar10_root=arguments.cifar10,
        image_count=arguments.images,
    )


def _format_preamble(options: Options) -> str:
    baseline_versions = [
        f"{name} {get_baseline_version(name) if is_installed(name) else 'is not installed and is skipped'}"
        for name in BASELINE_PACKAGES
    ]
    return (
        f"{_describe_device(options.device)}, measured float32 peak {measure_peak_flops(options.device) / 1e9:.0f} "
        f"GFLOP/s. torch {torch.__version__}, {', '.join(baseline_versions)}.\n"
        f"Ours in {'bfloat16' if options.bfloat16 else 'float32'}, baselines in float32. "
        f"Repeats: {options.repeat_count}." + (" With --quick the timings are not meaningful." if options.quick else "")
    )


def _describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, with torch's default TF32 settings"
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu_name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{cpu_name} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


if __name__ == "__main__":
    main()
