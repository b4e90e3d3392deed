import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["adversary.round=2"], "adversary.round: There is no such key"),
        (["+adversary.round=2"], "adversary.round: There is no such key"),
        (["+defense.member=2"], "defense.member: There is no such key"),
        (["defense.members=[9]"], "members must be indices into sizes"),
        (["eps=-0.1"], "eps: Input should be greater than or equal to 0"),
        (["eps=8"], "eps: Input should be less than or equal to 1"),
        (["eps=nan"], "eps: Input should be a finite number"),
        (["adversary.data_fraction=1.5"], "adversary.data_fraction: Input should be less than or equal to 1"),
        (["attack.steps=many"], "attack.steps: Input should be a valid integer"),
        (["attack=rays", "attack.modes=[targeted]"], "RayS is untargeted only"),
        (["defense=buz"], "Could not find 'defense/buz'"),
        (["experiment=fmnist_buzz"], r"requires a plus sign: \+experiment"),
        (["defense=custom"], "defense.function: this key has no default"),
        (["dataset=custom", "dataset.root=images"], "eps: custom data has no default budget"),
        (["scale=paper"], "scale=paper requires 60,000 training images, and fmnist_sample has 12,000"),
        (["device=cuda:99"], "device: this machine has no cuda:99"),
        (["max_queries=5"], "max_queries or max_total_queries leaves 5 queries"),
        (["defense.title=防御"], "must be quoted for Hydra: \"defense.title='防御'\""),
        (["-m", "eps=interval(0.1,0.2)"], r"add \+sweeper=optuna"),
        (["objective.metric=robust_accuracy", "objective.mode=targeted"], "objective.mode must be null"),
        (["defense=bart10"], "0 to 8 transform groups"),
    ],
)
def test_invalid_override_fails_before_any_file_is_written(run_cli, tmp_path, arguments, message):
    with pytest.raises(SystemExit, match=message):
        run_cli(*arguments, f"cache_dir={tmp_path / 'cache'}", output_directory=tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("argument", "expected"), [("--help", "== Examples =="), ("eps=-1", "Error: eps:")])
def test_help_and_config_errors_need_no_torch_and_print_no_traceback(tmp_path, argument, expected):
    script = "import sys; sys.modules['torch'] = None; from blackbox_audit.cli.main import main; main()"
    process = subprocess.run([sys.executable, "-c", script, argument], capture_output=True, text=True, cwd=tmp_path)
    assert expected in process.stdout + process.stderr
    assert "Traceback" not in process.stderr
    assert (process.returncode == 0) == (argument == "--help")
