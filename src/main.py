"""python -m src.main: the blackbox-audit command, run from this checkout whether or not the package is installed."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    source_directory = str(Path(__file__).resolve().parent)
    sys.path.insert(0, source_directory)
    # Launcher workers are new interpreters, and must import the same code.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [source_directory, os.environ.get("PYTHONPATH")]))

    from blackbox_audit.cli.main import main

    main()
