"""Merging of runs into table cells."""

import numpy as np
import pytest

from tests.report.runs import build_run, write_and_read_tables


def get_accuracy(run, defense="buzz2", attack="mim"):
    return run.table.query("defense == @defense and attack == @attack and not targeted").defense_accuracy.item()


def build_small_run(defense="buzz2", **config):
    return build_run(defense, **{"attacks": ("fgsm", "mim", "cw")} | config)


def test_seeds_are_averaged_and_duplicate_rows_count_once(tmp_path):
    runs = [
        build_small_run(seed=0),
        build_small_run(seed=1),
        build_small_run(seed=2),
        build_small_run("buzz8", seed=0),
        build_small_run("odds", seed=0),
    ]
    table = write_and_read_tables(runs, tmp_path)["accuracy-fmnist-adaptive100"].set_index("Defense")
    assert list(table.index) == ["vanilla", "buzz2", "buzz8", "odds"]
    for defense in ("vanilla", "buzz2"):
        values = [get_accuracy(run, defense) for run in runs[:3]]
        assert len(set(values)) > 1
        cell = table.loc[defense, ["MIM U", "MIM U sd", "MIM U seeds"]]
        assert list(cell) == pytest.approx([np.mean(values), np.std(values, ddof=1), 3])
    single_seed_row = runs[3].table.query("defense == 'buzz8' and attack == 'mim' and not targeted")
    assert table.loc["buzz8", "MIM U low"] == pytest.approx(single_seed_row.ci_low.item())


def test_query_threat_model_includes_the_transfer_attacks_of_another_run(tmp_path):
    runs = [build_small_run(adversary="strong", attacks=(name,), image_count=2000) for name in ("transfer", "rays")]
    transfer_accuracy, rays_accuracy = (run.info["evaluations"][0]["headlines"][0]["accuracy"] for run in runs)
    row = write_and_read_tables(runs, tmp_path)["sweep"].set_index("Defense").loc["buzz2"]
    assert row["Worst case, query"] == pytest.approx(transfer_accuracy)
    assert transfer_accuracy < rays_accuracy


def test_paper_attacks_are_not_missing_under_the_strong_adversary(tmp_path):
    tables = write_and_read_tables(
        [build_small_run(), build_small_run(adversary="strong", attacks=("transfer",))], tmp_path
    )
    assert "Transfer U" in tables["accuracy-fmnist-strong"]
    assert "MIM U" not in tables["accuracy-fmnist-strong"]


def test_diagnostic_counts_once_per_training_seed(tmp_path):
    runs = [
        build_small_run("comdefend", seed=0),
        build_small_run("comdefend", seed=0, adversary="pure"),
        build_small_run("comdefend", seed=1),
    ]
    for run, value in zip(runs, (20, 20, 30), strict=True):
        run.info["evaluations"][0]["diagnostics"] = {"psnr_db": value}
    assert write_and_read_tables(runs, tmp_path)["diagnostics"][["Figure", "Value"]].to_numpy().tolist() == [
        ["psnr_db", 25]
    ]


def test_duplicate_robustness_record_counts_once(tmp_path):
    runs = [build_small_run(seed=0), build_small_run(seed=1), build_small_run("buzz8", seed=0)]
    row = write_and_read_tables(runs, tmp_path)["headlines"].set_index("Defense").loc["vanilla"]
    values = [run.info["evaluations"][1]["headlines"][0]["accuracy"] for run in runs[:2]]
    assert (row["Worst case"], row["Worst case seeds"]) == pytest.approx((np.mean(values), 2))


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("scale", ("laptop", "paper")),
        ("protocol", ("paper", "released_code")),
        ("precision", ("float32", "bfloat16")),
        ("norm", ("linf", "l2")),
    ],
)
def test_each_scale_protocol_precision_and_norm_has_separate_tables(tmp_path, key, values):
    runs = [build_small_run(seed=seed, **{key: value}) for seed, value in enumerate(values)]
    tables = write_and_read_tables(runs, tmp_path)
    for run, value in zip(runs, values, strict=True):
        table = tables[f"accuracy-fmnist-{value}-adaptive100"].set_index("Defense")
        assert table.loc["buzz2", "MIM U"] == pytest.approx(get_accuracy(run))
        assert set(table[key]) == {value}
    assert set(tables["sweep"][key.capitalize()]) == set(values)


@pytest.mark.parametrize(
    ("column", "arguments"),
    [
        ("eps", {"eps": 0.1}),
        ("adversary.jacobian_step", {"jacobian_step": 0.1000001}),
        ("mim.steps", {"steps": 20}),
        ("search", {"search": "cold"}),
        ("scale.images", {"image_count": 100}),
        ("defense.members", {"behavior": {"config": {"defense.members": 3}}}),
    ],
)
def test_varied_key_is_the_only_added_column(tmp_path, column, arguments):
    runs = [build_small_run(seed=0), build_small_run(seed=1, **arguments)]
    table = write_and_read_tables(runs, tmp_path)["sweep"].query("Defense == 'buzz2'")
    assert sorted(table["MIM U"]) == pytest.approx(sorted(map(get_accuracy, runs)))
    assert {"Defense", column} == set(table.columns[:2])
    assert table.columns[2] in ("Seeds", "Worst case, transfer")


def test_different_data_hashes_are_not_merged(tmp_path):
    runs = [build_small_run(seed=0), build_small_run(seed=1)]
    runs[1].info["data"]["hash"] = "def"
    assert list(write_and_read_tables(runs, tmp_path)["sweep"]["data.hash"]) == ["abc", "def"] * 2


def test_jointly_swept_keys_each_have_a_column(tmp_path):
    pairs = [(0.05, 0.3), (0.1, 0.2)]
    runs = [
        build_small_run(eps=eps, jacobian_step=step, overrides={"eps": str(eps), "adversary.jacobian_step": str(step)})
        for eps, step in pairs
    ]
    table = write_and_read_tables(runs, tmp_path)["sweep"]
    assert set(zip(table["eps"], table["adversary.jacobian_step"], strict=True)) == set(pairs)


def test_equal_config_and_seed_with_different_results_are_not_merged(tmp_path):
    runs = [build_small_run("custom", behavior={"vulnerability": vulnerability}) for vulnerability in (0.1, 0.9)]
    table = write_and_read_tables(runs, tmp_path)["sweep"]
    assert list(table["Defense"]) == ["vanilla", "custom", "custom"]
    assert sorted(table["MIM U"][1:]) == pytest.approx(sorted(get_accuracy(run, "custom") for run in runs))


def test_single_attack_runs_share_a_row_and_keep_separate_robustness_records(tmp_path):
    runs = [build_run(attacks=[name]) for name in ("fgsm", "mim")]
    tables = write_and_read_tables(runs, tmp_path)
    row = tables["accuracy-fmnist-adaptive100"].query("Defense == 'buzz2'")
    assert (row["FGSM U"].item(), row["MIM U"].item()) == (get_accuracy(runs[0], attack="fgsm"), get_accuracy(runs[1]))
    assert list(tables["headlines"].query("Defense == 'buzz2'")["Attacks"]) == ["FGSM, Noise", "MIM, Noise"]


@pytest.mark.parametrize("seed", range(4))
def test_fidelity_comes_from_the_run_that_trained_surrogates(tmp_path, seed):
    runs = [build_run(attacks=[name], seed=seed) for name in ("mim", "rays")]
    runs[1].table["agreement"] = None
    assert list(write_and_read_tables(runs, tmp_path)["attacker"]["Agreement"]) == [0.9, 0.9]


@pytest.mark.parametrize(
    ("fingerprints", "expected_seed_counts"), [(("a", "a"), [2]), (("a", None), [2]), (("a", "b"), [1, 1])]
)
def test_different_fingerprints_are_not_merged_as_seeds(tmp_path, fingerprints, expected_seed_counts):
    runs = [
        build_small_run("custom", seed=seed, behavior={"info": {"fingerprint": fingerprint}})
        for seed, fingerprint in enumerate(fingerprints)
    ]
    table = write_and_read_tables(runs, tmp_path)["sweep"].query("Defense == 'custom'")
    assert list(table["Seeds"]) == expected_seed_counts


def test_format_1_and_format_2_runs_merge_as_seeds(tmp_path):
    runs = [build_small_run(seed=version, format_version=version) for version in (1, 2)]
    for evaluation in runs[1].info["evaluations"]:
        evaluation["settings"] |= {"norm": "linf", "max_total_queries": None}
    row = write_and_read_tables(runs, tmp_path)["sweep"].set_index("Defense").loc["buzz2"]
    assert (row["Seeds"], row["MIM U"]) == pytest.approx((2, np.mean([get_accuracy(run) for run in runs])))


@pytest.mark.parametrize("incomplete_index", [0, 1])
def test_complete_rerun_supersedes_an_incomplete_run(tmp_path, incomplete_index):
    runs = [build_small_run(), build_small_run()]
    runs[incomplete_index].info["error"] = "timeout"
    assert not write_and_read_tables(runs, tmp_path)["headlines"]["Finding"].str.startswith("Incomplete").any()
