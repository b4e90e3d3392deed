import pytest

from blackbox_audit.report.write import write_report
from tests.report.runs import SPECIAL_NAMES, build_run


@pytest.fixture(scope="session")
def special_names_report(tmp_path_factory):
    """A report with every kind of table and figure, in which each user-controlled name needs escaping."""
    shared_options = {"dataset": "<script>a_b&c", "class_names": SPECIAL_NAMES, "image_count": 40}
    runs = [
        build_run(name, attacks=("mim", "cw"), format_version=1, **shared_options) for name in [*SPECIAL_NAMES, "odds"]
    ]
    runs.append(build_run(SPECIAL_NAMES[0], adversary="strong", attacks=("transfer", "rays"), **shared_options))
    for value in ("$x$", "=1+1"):
        behavior = {"config": {"defense.a_b&c": value}}
        runs.append(build_run("swept", attacks=("mim",), behavior=behavior, format_version=1, **shared_options))
    for run in runs:
        run.info["command"] += " </pre><script>alert(1)</script>"
    output_directory = tmp_path_factory.mktemp("report")
    write_report(runs, output_directory)
    return output_directory
