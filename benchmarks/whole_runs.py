"""Time whole runs from the command line, with an empty and with a filled cache: `python -m benchmarks.whole_runs`."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

from benchmarks.table import print_header, print_row
from blackbox_audit.results.stored import read_run


def measure_command(arguments: list[str]) -> tuple[float, float]:
    """Return the wall-clock seconds and the peak resident memory in GB."""
    start_time = perf_counter()
    with subprocess.Popen([sys.executable, "-m", "src.main", *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(arguments)} failed with exit status {os.waitstatus_to_exitcode(status)}.")
    return perf_counter() - start_time, usage.ru_maxrss * 1024 / 1e9  # Linux reports KiB.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar10", type=Path, metavar="ROOT", required=True, help="a torchvision root")
    runs = {
        "dataset=cifar10 defense=vanilla eps=8/255": [f"dataset.root={parser.parse_args().cifar10}"],
        "+experiment=fmnist_buzz": [],
    }
    print_header(["Run", "Empty cache", "Of which surrogates", "Peak memory", "Cached"])
    for run, overrides in runs.items():
        with tempfile.TemporaryDirectory() as directory:
            arguments = [
                *run.split(),
                "precision=float32",
                "progress=false",
                f"cache_dir={directory}/cache",
                *overrides,
            ]
            seconds, gigabytes = measure_command([*arguments, f"hydra.run.dir={directory}/first"])
            cached_seconds, _ = measure_command([*arguments, f"hydra.run.dir={directory}/second"])
            stage_seconds = read_run(Path(directory, "first")).info["seconds"]
        surrogate_seconds = sum(value for name, value in stage_seconds.items() if name.endswith(" adversary"))
        cells = f"{seconds:.0f} s", f"{surrogate_seconds:.0f} s", f"{gigabytes:.1f} GB", f"{cached_seconds:.1f} s"
        print_row([f"`{run}`", *cells])
    print(f"\n`--help` takes {measure_command(['--help'])[0]:.1f} s.")


if __name__ == "__main__":
    main()
