"""Single runs of the command line, verified against their output files."""

import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from omegaconf import OmegaConf
from scipy.stats import binomtest

from blackbox_audit import NULL
from blackbox_audit.config.loading import list_group_options
from blackbox_audit.defenses.buzz import BUZz
from blackbox_audit.defenses.vanilla import Vanilla

PAPER_ATTACKS = {
    (name, targeted) for name in ("fgsm", "ifgsm", "pgd", "mim", "cw", "ead") for targeted in (False, True)
}


def load_examples(output_directory, defense, attack, targeted=False):
    return dict(
        np.load(output_directory / "examples" / f"{defense}-{attack}-{'targeted' if targeted else 'untargeted'}.npz")
    )


def compute_robust_mask(arrays):
    if "targets" in arrays:
        return arrays["answers"] != arrays["targets"]
    return (arrays["answers"] == arrays["labels"]) | (arrays["answers"] == NULL)


@pytest.fixture(scope="module")
def cold_cache_run(run_cli, tmp_path_factory):
    """fmnist_buzz with an empty cache: the output directory, each defense's query count and the cache_dir override."""
    cache_override, query_counts = f"cache_dir={tmp_path_factory.mktemp('cold')}", {"buzz2": 0, "vanilla": 0}

    def wrap_with_query_counter(name, forward):
        def forward_with_query_counter(self, images):
            query_counts[name] += len(images)
            return forward(self, images)

        return forward_with_query_counter

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(BUZz, "forward", wrap_with_query_counter("buzz2", BUZz.forward))
        monkeypatch.setattr(Vanilla, "forward", wrap_with_query_counter("vanilla", Vanilla.forward))
        return run_cli("+experiment=fmnist_buzz", cache_override), query_counts, cache_override


def test_results_table_matches_metrics_recomputed_from_examples(cold_cache_run):
    output_directory, query_counts, _ = cold_cache_run
    table = pd.read_csv(output_directory / "results.csv")
    for defense, rows in table.groupby("defense"):
        assert set(zip(rows.attack, rows.targeted, strict=True)) == PAPER_ATTACKS | {("none", False), ("noise", False)}
        assert set(rows.queries + rows.scoring_queries) == {query_counts[defense]}
    for row in table.itertuples():
        arrays = load_examples(output_directory, row.defense, row.attack, row.targeted)
        clean_arrays = np.load(output_directory / "examples" / f"{row.defense}-clean.npz")
        clean_correct_mask = clean_arrays["answers"] == clean_arrays["labels"]
        assert arrays["indices"].tolist() == np.flatnonzero(clean_correct_mask)[: row.n].tolist()
        assert (row.n, row.successes) == (len(arrays["answers"]), (~compute_robust_mask(arrays)).sum())
        assert row.nulls == (arrays["answers"] == NULL).sum()
        assert row.defense_accuracy == pytest.approx(compute_robust_mask(arrays).mean())
        interval = binomtest(int(compute_robust_mask(arrays).sum()), row.n).proportion_ci(method="wilson")
        assert (row.ci_low, row.ci_high) == pytest.approx(tuple(interval))
        assert (row.clean_accuracy, row.null_rate) == pytest.approx(
            (clean_correct_mask.mean(), (clean_arrays["answers"] == NULL).mean())
        )
        if row.defense == "buzz2":
            vanilla_arrays = load_examples(output_directory, "vanilla", row.attack, row.targeted)
            assert row.improvement == pytest.approx(
                compute_robust_mask(arrays).mean() - compute_robust_mask(vanilla_arrays).mean()
            )
            defense_paired_mask, baseline_paired_mask = (
                np.isin(arrays["indices"], vanilla_arrays["indices"]),
                np.isin(vanilla_arrays["indices"], arrays["indices"]),
            )
            assert row.paired_n == defense_paired_mask.sum()
            assert row.paired_improvement == pytest.approx(
                compute_robust_mask(arrays)[defense_paired_mask].mean()
                - compute_robust_mask(vanilla_arrays)[baseline_paired_mask].mean()
            )


def test_worst_case_of_deterministic_defense_is_union_of_attack_successes(cold_cache_run):
    output_directory = cold_cache_run[0]
    (worst_case,) = json.loads((output_directory / "run.json").read_text())["evaluations"][1]["headlines"]
    success_indices = set()
    for attack in worst_case["attacks"]:
        arrays = load_examples(output_directory, "vanilla", attack)
        within_eps_mask = np.abs(arrays["adversarial"] - arrays["clean"]).max((1, 2, 3)) <= 0.15 + 1e-6
        success_indices |= set(arrays["indices"][within_eps_mask & ~compute_robust_mask(arrays)])
    assert worst_case["n"] - worst_case["survived"] == len(success_indices) > 0


def test_doubling_eps_doubles_linf_norm(run_cli, cold_cache_run):
    doubled_eps_directory = run_cli(
        "+experiment=fmnist_buzz", cold_cache_run[2], "eps=0.3", "attack.methods=[fgsm,ifgsm,pgd,mim]"
    )
    for attack in ("fgsm", "ifgsm", "pgd", "mim", "noise"):
        example_sets = [
            load_examples(output_directory, "buzz2", attack)
            for output_directory in (cold_cache_run[0], doubled_eps_directory)
        ]
        assert [np.abs(arrays["adversarial"] - arrays["clean"]).max() for arrays in example_sets] == pytest.approx(
            [0.15, 0.3], abs=1e-5
        )


def test_warm_cache_reproduces_results_without_lightning_or_library_output(cold_cache_run, tmp_path):
    output_directory, _, cache_override = cold_cache_run
    script = (
        "import sys; from blackbox_audit.cli.main import main; main(); assert 'pytorch_lightning' not in sys.modules"
    )
    arguments = ["+experiment=fmnist_buzz", "scale=smoke", cache_override, f"hydra.run.dir={tmp_path}"]
    process = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    assert (tmp_path / "results.csv").read_bytes() == (output_directory / "results.csv").read_bytes()
    assert process.stderr.startswith("Smoke scale")
    assert not re.search("warning|wandb|lightning|hydra", process.stderr, re.IGNORECASE)
    for expected in ("buzz", "clean", "queries", str(tmp_path / "report.html")):
        assert expected.lower() in process.stdout.lower()


def test_pure_adversary_uses_same_unfiltered_examples_and_no_queries(run_cli):
    output_directory = run_cli("+experiment=fmnist_buzz", "adversary=pure", "attack=pgd")
    buzz_arrays, vanilla_arrays = (
        load_examples(output_directory, "buzz2", "pgd"),
        load_examples(output_directory, "vanilla", "pgd"),
    )
    assert buzz_arrays["indices"].tolist() == list(range(16))
    np.testing.assert_array_equal(buzz_arrays["adversarial"], vanilla_arrays["adversarial"])
    assert set(pd.read_csv(output_directory / "results.csv").queries) == {0}


def test_attack_seed_changes_examples_but_not_defense(run_cli, cold_cache_run):
    output_directory = run_cli("+experiment=fmnist_buzz", cold_cache_run[2], "attack=pgd", "attack_seed=1")
    original_examples, rerun_examples = (
        load_examples(directory, "buzz2", "pgd") for directory in (cold_cache_run[0], output_directory)
    )
    np.testing.assert_array_equal(original_examples["indices"], rerun_examples["indices"])
    assert not np.array_equal(original_examples["adversarial"], rerun_examples["adversarial"])


def test_validation_split_uses_held_out_training_images(run_cli):
    output_directory = run_cli("+experiment=fmnist_vanilla", "attack=fgsm", "dataset.split=validation")
    assert np.load(output_directory / "examples" / "vanilla-clean.npz")["indices"].min() == 10_000


def test_bfloat16_precision_keeps_examples_in_float32_within_eps(run_cli):
    overrides = ["scale.train_images=256", "adversary.images=32", "adversary.rounds=2", "attack.methods=[pgd,cw]"]
    output_directory = run_cli("+experiment=fmnist_vanilla", "precision=bfloat16", *overrides)
    arrays = load_examples(output_directory, "vanilla", "pgd")
    assert arrays["adversarial"].dtype == np.float32
    assert np.abs(arrays["adversarial"] - arrays["clean"]).max() == pytest.approx(0.15, abs=1e-6)
    assert set(pd.read_csv(output_directory / "results.csv").precision) == {"bfloat16"}


@pytest.mark.parametrize(
    "name", [name for name in list_group_options("experiment") if name.startswith(("fmnist", "cifar10"))]
)
def test_experiment_selects_its_dataset_defense_and_adaptive_adversary(run_cli, capsys, name):
    run_cli("--cfg=job", f"+experiment={name}")
    config = OmegaConf.create(capsys.readouterr().out)
    assert f"{config.dataset.family}_{config.defense.module}" == name
    assert config.adversary.name == "adaptive"
