"""The summary, and the printed, notebook and HTML outputs that start with it."""

import html
import re

import pytest

from blackbox_audit.report.console import format_run_summary, format_sweep_summary
from blackbox_audit.report.names import format_eps
from blackbox_audit.report.page import render_notebook_html
from blackbox_audit.report.summary import build_summary
from blackbox_audit.report.write import save_run, write_report
from tests.report.runs import build_run, write_and_read_tables


def render_outputs(run, output_directory):
    """Return the printed, the notebook and the report text, without markup and with whitespace collapsed."""
    pages = (
        render_notebook_html(run),
        save_run(run, output_directory, include_figures=False).read_text().partition("<body>")[2],
    )
    texts = format_run_summary(run), *(html.unescape(re.sub("<[^>]*>", " ", page)) for page in pages)
    return [" ".join(text.split()) for text in texts]


@pytest.mark.parametrize("format_version", [1, 2])
def test_summary_has_a_row_per_defense_and_threat_model(format_version):
    run = build_run(adversary="strong", attacks=("transfer", "rays"), format_version=format_version)
    robustness_records = [
        robustness_record for evaluation in run.info["evaluations"] for robustness_record in evaluation["headlines"]
    ]
    assert build_summary(run).drop(columns="verdict").to_dict("list") == {
        "defense": ["buzz2", "buzz2", "vanilla", "vanilla"],
        "norm": ["linf"] * 4,
        "eps": [0.15] * 4,
        "image_count": [200] * 4,
        "threat_model": ["transfer", "query"] * 2,
        "clean_accuracy": pytest.approx([0.838, 0.838, 0.9, 0.9]),
        "rejection_rate": pytest.approx([0.028, 0.028, 0, 0]),
        "conditional_robust_accuracy": [robustness_record["accuracy"] for robustness_record in robustness_records],
        "ci_low": [robustness_record["ci_low"] for robustness_record in robustness_records],
        "ci_high": [robustness_record["ci_high"] for robustness_record in robustness_records],
        "robust_accuracy": [robustness_record["overall"] for robustness_record in robustness_records],
        "queries": [40_000, 240_000] * 2,
    }


def test_outputs_start_with_the_title_the_threat_model_and_the_summary(tmp_path):
    run = build_run("custom", attacks=("mim", "rays"), eps=8 / 255, behavior={"info": {"title": "JPEG-75"}})
    row = build_summary(run).iloc[0]
    expected_order = [
        "JPEG-75 on fmnist",
        "Threat model: a hard-label attacker with an L-infinity perturbation budget of 8/255",
        f"{100 * row.conditional_robust_accuracy:.1f} [{100 * row.ci_low:.1f}, {100 * row.ci_high:.1f}]",
        row.verdict,
        "Improvement",
    ]
    for text in render_outputs(run, tmp_path):
        offsets = [text.index(expected_text) for expected_text in expected_order]
        assert offsets == sorted(offsets)
        assert "0.0313" not in text
        for expected_text in ("Below paper scale", "upper bounds on robustness", "not a white-box attack"):
            assert text.count(expected_text) == 1


@pytest.mark.parametrize(("adversary", "attacks"), [("adaptive", ["mim"]), ("strong", ["transfer", "guided"])])
def test_outputs_give_the_interval_to_report_and_only_the_caveats_that_apply(adversary, attacks, tmp_path):
    run = build_run(adversary=adversary, attacks=attacks)
    for text in render_outputs(run, tmp_path):
        assert f"{100 * build_summary(run).robust_accuracy.iloc[0]:.1f} [" in text
        for caveat in "hold only against the paper's adversary", '"Adaptive" is the paper':
            assert (caveat in text) == (adversary == "adaptive")


def test_printed_summary_fits_a_terminal_and_states_each_verdict_once():
    run = build_run(adversary="strong", attacks=["transfer"], baseline=False)
    text = format_run_summary(run)
    assert max(map(len, text.splitlines())) <= 120
    assert text.count(build_summary(run).verdict.item()) == 1


@pytest.mark.parametrize(
    ("eps", "expected"),
    [
        *((8 / 255, "8/255"), (0.5 / 255, "0.5/255"), (0.0313725508749485, "8/255")),
        *((0.2, "0.2"), (0.05, "0.05"), (0.031, "0.031"), (1.0, "1"), (0.0, "0")),
    ],
)
def test_format_eps(eps, expected):
    assert format_eps(eps) == expected


def test_incomplete_run_is_flagged_in_every_output(tmp_path):
    run = build_run(attacks=["mim"], baseline=False)
    run.info["error"] = "HTTP 503"
    assert build_summary(run).verdict.item() == "Incomplete: the run failed"
    for text in render_outputs(run, tmp_path):
        assert re.search("Incomplete run: .* HTTP 503.*Incomplete: the run failed", text)


def test_skipped_attacks_defense_properties_and_duplicates_are_reported(tmp_path):
    info = {"skipped_attacks": {"rays": "no stable starting point"}, "is_randomized": True}
    run = build_run(attacks=["mim"], behavior={"info": info})
    run.info["data"]["duplicate_attacker_images"] = 17
    for text in render_outputs(run, tmp_path):
        assert "RayS is not applicable to BUZz-2: no stable starting point." in text
        assert "BUZz-2 is randomized." in text
        assert "removed from the attacker's images: 17" in text
    table = write_and_read_tables([run], tmp_path)["accuracy-fmnist-adaptive100"].set_index("Defense")
    assert table.loc["buzz2", "RayS U"] == "not applicable"


def test_weak_attack_warning_names_the_cause():
    assert "Weak attack" not in format_run_summary(build_run())
    assert "fidelity to BUZz-2 is only 50.0%" in format_run_summary(build_run(fidelity=0.5))
    assert "random noise against BUZz-2" in format_run_summary(build_run(behavior={"vulnerability": 0.01}))


@pytest.mark.parametrize("has_findings", [True, False])
def test_attack_that_succeeds_on_most_images_is_not_weak_even_if_noise_does_too(has_findings):
    behavior = {"success_rates": {"mim": 0.98, "noise": 0.98}, "info": {} if has_findings else {"headlines": []}}
    text = format_run_summary(build_run(attacks=["mim"], baseline=False, fidelity=0.5, behavior=behavior))
    assert "Weak attack" not in text
    assert "Random noise of norm eps alone succeeds on most images against BUZz-2." in text


def test_leaderboard_keeps_the_figure_of_a_defense_on_which_noise_succeeds(tmp_path):
    behavior = {"success_rates": {"mim": 1.0, "noise": 1.0}}
    runs = [build_run("a", attacks=["mim"], behavior=behavior), build_run("b", attacks=["mim"])]
    tables = write_and_read_tables(runs, tmp_path)
    assert tables["leaderboard-fmnist"].set_index("Defense").loc["a", "Robust accuracy, transfer"] == 0
    assert tables["headlines"].set_index("Defense").loc["a", "Weak attack"] == "no"


def test_summary_table_selects_the_strongest_adversary_per_threat_model(tmp_path):
    runs = [build_run(attacks=["fgsm"]), build_run(adversary="strong", attacks=("transfer", "guided"))]
    table = write_and_read_tables(runs, tmp_path)["summary"].query("Defense == 'buzz2'")
    expected = [robustness_record["overall"] for robustness_record in runs[1].info["evaluations"][0]["headlines"]]
    assert list(table["Robust accuracy"]) == pytest.approx(expected)
    assert list(table["Adversary"]) == ["strong, the strongest of 2", "strong"]


def test_leaderboard_ranks_by_robust_accuracy_and_leaves_weak_attacks_unranked(tmp_path):
    vulnerabilities = {"a": 0.6, "b": 0.0, "c": 0.3}
    runs = [
        build_run(name, attacks=("transfer", "guided"), image_count=1000, behavior={"vulnerability": vulnerability})
        for name, vulnerability in vulnerabilities.items()
    ]
    table = write_and_read_tables(runs, tmp_path)["leaderboard-fmnist"].set_index("Defense")
    assert list(table.index) == ["c", "a", "vanilla", "b"]
    assert list(table["Rank"].fillna(0)) == [1, 2, 3, 0]
    assert table.loc["b", "Robust accuracy, transfer"] == "noise level"
    value, low, high = (float(table.loc["c", f"Robust accuracy, query{suffix}"]) for suffix in ("", " low", " high"))
    robustness_record = runs[2].info["evaluations"][0]["headlines"][1]
    clean_accuracy = table.loc["c", "Clean accuracy"]
    assert value == pytest.approx(robustness_record["overall"])
    assert (
        low
        < clean_accuracy * robustness_record["ci_low"]
        < clean_accuracy * robustness_record["ci_high"]
        < high
        < low + 0.07
    )


def test_summary_and_leaderboard_files_state_the_threat_model(tmp_path):
    runs = [build_run(name, attacks=("mim", "gray_box"), eps=8 / 255) for name in "ab"]
    write_report(runs, tmp_path, include_figures=False)
    for name in ("summary.md", "summary.tex", "leaderboard-fmnist.md", "leaderboard-fmnist.tex"):
        assert "L-infinity perturbation budget of 8/255" in (tmp_path / "tables" / name).read_text()
    assert "not a more robust defense" in (tmp_path / "tables" / "leaderboard-fmnist.md").read_text()


@pytest.mark.parametrize(("cifar10_eps", "expected"), [(0.15, "0.15,"), (0.05, "0.05 on cifar10 and 0.15 on fmnist,")])
def test_threat_model_names_the_datasets_whose_budgets_differ(cifar10_eps, expected):
    runs = [build_run(attacks=["mim"]), build_run(attacks=["mim"], dataset="cifar10", eps=cifar10_eps)]
    assert f"perturbation budget of {expected} who" in " ".join(format_sweep_summary(runs).split())


def test_printed_output_has_a_line_per_attack():
    run = build_run(attacks=("mim", "rays"))
    text = format_run_summary(run)
    row, baseline_row = run.table.query("attack == 'mim' and targeted").itertuples()
    line = next(line for line in text.splitlines() if line.split()[:2] == ["MIM", "targeted"])
    assert line.split()[3:8] == [
        f"{100 * row.defense_accuracy:.1f}",
        f"[{100 * row.ci_low:.1f},",
        f"{100 * row.ci_high:.1f}]",
        f"{100 * baseline_row.defense_accuracy:.1f}",
        f"{100 * row.improvement:+.1f}",
    ]
    assert "rejection rate 2.8%, surrogate fidelity 90.0%, 40,000 queries" in text
    assert "no starting point for 10.0%" in text


@pytest.mark.parametrize("defense", ["vanilla", "buzz2"])
def test_run_without_baseline_shows_no_improvement(defense):
    run = build_run(defense, baseline=False)
    assert "MIM" in format_run_summary(run)
    assert "Improvement" not in format_run_summary(run) + render_notebook_html(run)


def test_sweep_summary_is_truncated_and_names_the_swept_key():
    text = format_sweep_summary([build_run(eps=level / 255, attacks=["mim"], image_count=20) for level in range(1, 21)])
    first_words = [line.split()[:2] for line in text.splitlines()]
    assert ["Defense", "eps"] in first_words
    assert ["BUZz-2", "8/255"] in first_words
    assert "And 10 more rows" in text
    assert len(text.splitlines()) < 55
