import json
import os
import re
import struct
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import matplotlib
import pandas as pd
import pytest
from wandb.proto.wandb_internal_pb2 import Record

from blackbox_audit.cli.tracking import sanitize_metric_name, start_wandb_run
from blackbox_audit.config.schema import LoggerConfig

BLOCK_SIZE, HEADER_SIZE = 32768, 7
FULL_CHUNK, LAST_CHUNK = 1, 4
MAIN_WITHOUT_NETWORK = """
import sys

def block_network_access(event, arguments):
    if event == "socket.getaddrinfo" or (event == "socket.connect" and not isinstance(arguments[1], str)):
        print("NETWORK", arguments, file=sys.stderr)
        raise OSError("Network access is blocked.")

sys.addaudithook(block_network_access)
from blackbox_audit.cli.main import main
main()
"""


def read_records(path):
    """A .wandb file is a file header followed by a LevelDB log of protobuf records."""
    content, offset, payload = path.read_bytes(), HEADER_SIZE, b""
    while offset + HEADER_SIZE <= len(content):
        if BLOCK_SIZE - offset % BLOCK_SIZE < HEADER_SIZE:
            offset += BLOCK_SIZE - offset % BLOCK_SIZE
            continue
        _, length, chunk_type = struct.unpack_from("<IHB", content, offset)
        payload += content[offset + HEADER_SIZE : offset + HEADER_SIZE + length]
        offset += HEADER_SIZE + length
        if chunk_type in (FULL_CHUNK, LAST_CHUNK):
            yield Record.FromString(payload)
            payload = b""


def read_offline_run(path):
    records = list(read_records(path))
    run = next(record.run for record in records if record.HasField("run"))
    return SimpleNamespace(
        id=run.run_id,
        name=run.display_name,
        group=run.run_group,
        config={item.key: json.loads(item.value_json) for item in run.config.update},
        metrics={item.key or item.nested_key[0]: item.value_json for record in records for item in record.history.item},
        step_metrics={record.metric.name: record.metric.step_metric for record in records if record.HasField("metric")},
        exit_codes=[record.exit.exit_code for record in records if record.HasField("exit")],
    )


def build_logger_config(mode="offline"):
    return LoggerConfig(mode=mode, project="test", entity=None)


@pytest.fixture(scope="module")
def finished_sweep(tmp_path_factory):
    """Three jobs with the default logger and WANDB_RUN_ID set. The last job fails."""
    working_directory, home_directory = tmp_path_factory.mktemp("sweep"), tmp_path_factory.mktemp("home")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "XDG"))}
    environment["MPLCONFIGDIR"] = matplotlib.get_cachedir()  # Rebuilding the font cache takes seconds.
    arguments = ["-m", "+experiment=fmnist_vanilla", "scale=smoke", "attack=fgsm", "max_queries=300,400,1"]
    process = subprocess.run(
        [sys.executable, "-c", MAIN_WITHOUT_NETWORK, *arguments],
        cwd=working_directory,
        env={**environment, "HOME": str(home_directory), "WANDB_RUN_ID": "shared"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    (sweep_directory,) = working_directory.glob("outputs/*_sweep_*")
    runs = [read_offline_run(path) for path in sweep_directory.glob("**/offline-run-*/*.wandb")]
    job_runs = {run.config["max_queries"]: run for run in runs if run.name != "summary"}
    return SimpleNamespace(
        process=process, directory=sweep_directory, home_directory=home_directory, runs=runs, job_runs=job_runs
    )


@pytest.fixture
def wandb_init_mock(monkeypatch):
    monkeypatch.setattr("wandb.init", mock_init := Mock())
    monkeypatch.delenv("WANDB_MODE", raising=False)
    return mock_init


def test_each_job_has_a_separate_run_and_exit_code(finished_sweep):
    assert finished_sweep.process.returncode == 1
    assert {budget: run.exit_codes for budget, run in finished_sweep.job_runs.items()} == {300: [0], 400: [0], 1: [1]}
    assert len({run.id for run in finished_sweep.runs}) == 4
    assert len({run.group for run in finished_sweep.runs}) == 1


def test_job_logs_nested_config_tables_and_summary_scalars(finished_sweep):
    run = finished_sweep.job_runs[300]
    assert run.config["adversary"]["recipe"]["optimizer"] == "adam"
    assert run.metrics.keys() >= {"agreement", "fgsm_untargeted_defense_accuracy", "summary", "results", "examples"}
    summary = pd.read_csv(finished_sweep.directory / run.name / "summary.csv")
    assert float(run.metrics["transfer_robust_accuracy"]) == pytest.approx(summary.robust_accuracy[0])


def test_curves_use_epoch_or_round_as_step_metric(finished_sweep):
    run, stage = finished_sweep.job_runs[300], "vanilla_adaptive_adversary"
    expected = {f"{stage}_round_{index}_loss": f"{stage}_round_{index}_epoch" for index in (1, 2, 3, 4)}
    expected[f"{stage}_queries"] = f"{stage}_round"
    assert run.step_metrics.items() >= expected.items()
    assert run.metrics.keys() >= {*expected, *expected.values()}


def test_metric_names_are_graphql_identifiers(finished_sweep):
    names = {name for run in finished_sweep.runs for name in run.metrics}
    assert [name for name in names if not re.fullmatch("[_a-zA-Z][_a-zA-Z0-9]*", name)] == []
    assert sanitize_metric_name("防御 2: strong adversary/loss") == "_2_strong_adversary_loss"


def test_summary_run_contains_tables_and_figures(finished_sweep):
    (summary_run,) = (run for run in finished_sweep.runs if run.name == "summary")
    assert "sweep" in summary_run.metrics
    assert any(name.startswith("figure_") for name in summary_run.metrics)


def test_offline_mode_uses_neither_network_nor_home_directory(finished_sweep):
    assert "NETWORK" not in finished_sweep.process.stderr
    assert "wandb" not in finished_sweep.process.stderr
    assert [path for path in finished_sweep.home_directory.rglob("*") if "wandb" in path.name] == []


@pytest.mark.parametrize(
    ("configured_mode", "environment_mode", "expected_modes"),
    [
        ("offline", "disabled", []),
        ("online", "disabled", []),
        ("disabled", "online", []),
        ("offline", "online", ["offline"]),
        ("online", "offline", ["offline"]),
        ("online", "dryrun", ["offline"]),
        ("online", "online", ["online"]),
    ],
)
def test_more_restrictive_mode_applies_and_environment_is_restored(
    wandb_init_mock, monkeypatch, tmp_path, configured_mode, environment_mode, expected_modes
):
    monkeypatch.setenv("WANDB_MODE", environment_mode)
    monkeypatch.setenv("WANDB_RUN_ID", "shared")
    original_environment = dict(os.environ)
    with start_wandb_run(build_logger_config(configured_mode), tmp_path, "job", {}, "group"):
        assert [call.kwargs["mode"] for call in wandb_init_mock.call_args_list] == expected_modes
    assert dict(os.environ) == original_environment


def test_periods_in_config_keys_are_replaced(wandb_init_mock, tmp_path):
    with start_wandb_run(build_logger_config(), tmp_path, "job", {"arguments": {"layer.1": 0.5}}):
        assert wandb_init_mock.call_args.kwargs["config"] == {"arguments": {"layer_1": 0.5}}


def test_system_exit_propagates_when_wandb_finish_fails(wandb_init_mock, tmp_path):
    wandb_init_mock.return_value.finish.side_effect = ConnectionError
    with pytest.raises(SystemExit), start_wandb_run(build_logger_config(), tmp_path, "job", {}):
        sys.exit(-1)  # submitit calls this after it has requeued a preempted job.
