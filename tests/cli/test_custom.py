"""defense=custom and dataset=custom on the command line."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from blackbox_audit import audit
from blackbox_audit.defenses.user_code import load_function
from blackbox_audit.results.stored import find_runs, read_run

DEFENSE_SOURCE = """
import torch

def defend(images, shift=0):
    return ((images.mean((1, 2, 3)) * {class_count}).long() + shift).clamp(0, {class_count} - 1)
"""


def generate_intensity_dataset(class_count, images_per_class, shape, seed):
    """Return images whose mean intensity encodes the label, sorted by class as custom datasets often are."""
    labels = np.repeat(np.arange(class_count), images_per_class)
    intensities = (labels + 0.5) / class_count * 255
    noise = np.random.default_rng(seed).uniform(-1.2, 1.2, (len(labels), *shape))
    return (intensities.reshape(-1, *[1] * len(shape)) + noise).round().clip(0, 255).astype(np.uint8), labels


@pytest.fixture
def three_class_inputs(tmp_path):
    (x_train, y_train), (x_test, y_test) = (generate_intensity_dataset(3, 20, (48, 64, 3), seed) for seed in (0, 1))
    np.savez(tmp_path / "data.npz", x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    (tmp_path / "defense.py").write_text(DEFENSE_SOURCE.format(class_count=3))
    arguments = ["dataset=custom", f"dataset.root={tmp_path / 'data.npz'}", "eps=0.2", "defense=custom"]
    return [*arguments, f"defense.function={tmp_path / 'defense.py'}:defend"], (x_train, x_test, y_test)


def test_audit_and_cli_produce_equal_tables(run_cli, three_class_inputs, tmp_path):
    arguments, arrays = three_class_inputs
    cli_table = pd.read_csv(run_cli(*arguments, "attack.methods=[pgd,transfer,guided]", "seed=3") / "results.csv")
    defense_function = load_function(f"{tmp_path / 'defense.py'}:defend", {}, "")
    result = audit(defense_function, *arrays, eps=0.2, attacks=["pgd", "transfer", "guided"], scale="smoke", seed=3)
    ignored_columns = ["settings_id", "search"]  # settings_id hashes the function's name, and search is empty.
    pd.testing.assert_frame_equal(result.table.drop(columns=ignored_columns), cli_table.drop(columns=ignored_columns))
    assert set(result.examples["custom-pgd-untargeted"]["labels"]) == {0, 1, 2}


def test_changed_source_or_arguments_invalidate_custom_defense_cache(run_cli, three_class_inputs, tmp_path):
    def measure_clean_accuracy(*overrides):
        return pd.read_csv(run_cli(*three_class_inputs[0], "attack=rays", *overrides) / "results.csv").clean_accuracy[0]

    assert measure_clean_accuracy() == measure_clean_accuracy("defense.identity=v1") == 1
    (tmp_path / "defense.py").write_text(DEFENSE_SOURCE.format(class_count=3).replace("shift=0", "shift=1 "))
    assert measure_clean_accuracy() == measure_clean_accuracy("defense.identity=v1") == pytest.approx(1 / 3)
    assert measure_clean_accuracy("defense.identity=v1", "+defense.arguments.shift=0") == 1


def test_builtin_defense_runs_on_image_directories_and_stores_class_names(run_cli, tmp_path):
    for seed, split in enumerate(("train", "test")):
        for index, (image, label) in enumerate(zip(*generate_intensity_dataset(3, 12, (48, 64, 3), seed), strict=True)):
            class_directory = tmp_path / split / ("dark é", "gray", "light")[label]
            class_directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(class_directory / f"{index}.PNG")
    output_directory = run_cli(
        "dataset=custom", f"dataset.root={tmp_path}", "eps=0.1", "adversary=adaptive", "attack=fgsm"
    )
    assert pd.read_csv(output_directory / "results.csv").clean_accuracy.min() > 0.9
    assert "dark \\u00e9" in (output_directory / "run.json").read_text()


def test_dataset_with_100_classes(run_cli, tmp_path):
    (x_train, y_train), (x_test, y_test) = (generate_intensity_dataset(100, 2, (16, 16), seed) for seed in (0, 1))
    np.savez(tmp_path / "data.npz", x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    (tmp_path / "defense.py").write_text(DEFENSE_SOURCE.format(class_count=100))
    defense_overrides = ["defense=custom", f"defense.function={tmp_path / 'defense.py'}:defend"]
    table = pd.read_csv(
        run_cli("dataset=custom", f"dataset.root={tmp_path / 'data.npz'}", "eps=0.1", *defense_overrides)
        / "results.csv"
    )
    assert table.attack.tolist() == ["none", "noise", "transfer", "guided"]
    assert table.clean_accuracy[0] > 0.95


def test_user_examples_are_scored_in_results_table(run_cli, three_class_inputs, tmp_path):
    arguments, (_, x_test, _) = three_class_inputs
    indices = np.array([25, 3, 41])  # One per class. The offset changes every label except the highest.
    np.savez(tmp_path / "examples.npz", adversarial=(x_test[indices] / 255 + 0.19).clip(0, 1), indices=indices)
    output_directory = run_cli(*arguments, "attack=user", f"attack.examples={tmp_path / 'examples.npz'}")
    row = pd.read_csv(output_directory / "results.csv").set_index("attack").loc["user"]
    assert (row.n, row.successes, row.queries) == (3, 2, 0)
    assert np.load(output_directory / "examples" / "custom-user-untargeted.npz")["indices"].tolist() == [25, 3, 41]

    with pytest.raises(SystemExit, match=r"3 of the 3 examples exceed the budget eps=0\.1\."):
        run_cli(*arguments, "eps=0.1", "attack=user", f"attack.examples={tmp_path / 'examples.npz'}")


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("", "missing.py:defend", "No such file"),
        ("", "defense.py:defend", "no attribute 'defend'"),
        ("", "defense.py", "expected FILE.py:NAME"),
        ("", "no_such_package.module:defend", "No module named 'no_such_package'"),
        ("defend = 3", "defense.py:defend", "cannot be called"),
        ("\n1 / 0", "defense.py:defend", r"ZeroDivisionError: division by zero \(.*defense.py, line 2\)"),
    ],
)
def test_defense_load_error_names_the_cause(run_cli, tmp_path, monkeypatch, source, name, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "defense.py").write_text(source)
    with pytest.raises(SystemExit, match=message):
        run_cli("defense=custom", f"defense.function={name}")


def test_jobs_import_separate_sibling_modules_and_failed_rerun_is_excluded(run_cli, three_class_inputs, tmp_path):
    for directory_name, shift in (("a", 0), ("b", 1)):
        (tmp_path / directory_name).mkdir()
        (tmp_path / directory_name / "helper.py").write_text(
            DEFENSE_SOURCE.format(class_count=3).replace("shift=0", f"shift={shift}")
        )
        (tmp_path / directory_name / "model.py").write_text("from helper import defend")
    function_sweep = f"defense.function={tmp_path}/a/model.py:defend,{tmp_path}/b/model.py:defend"

    def read_clean_accuracies():
        return sorted(read_run(path).table.clean_accuracy[0] for path in find_runs(tmp_path / "out"))

    run_cli("-m", *three_class_inputs[0][:-1], function_sweep, "attack=rays", output_directory=tmp_path / "out")
    assert read_clean_accuracies() == pytest.approx([1 / 3, 1])
    (tmp_path / "b" / "model.py").write_text("1 / 0")
    with pytest.raises(SystemExit, match="1 job failed"):
        run_cli("-m", *three_class_inputs[0][:-1], function_sweep, "attack=rays", output_directory=tmp_path / "out")
    assert read_clean_accuracies() == [1]


def test_sigterm_terminates_sweep_when_defense_suppresses_exceptions(three_class_inputs, tmp_path):
    lines = ["import contextlib, signal", "def defend(images):", "    with contextlib.suppress(BaseException):"]
    (tmp_path / "defense.py").write_text("\n".join([*lines, "        signal.raise_signal(signal.SIGTERM)"]))
    command = [sys.executable, "-c", "from blackbox_audit.cli.main import main; main()"]
    assert subprocess.call([*command, "-m", *three_class_inputs[0], "seed=0,1", "logger=none"], cwd=tmp_path) == 143
