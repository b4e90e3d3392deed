import shutil
import subprocess

import pytest

from tests.report.runs import PAPER_ATTACKS, build_run, write_and_read_tables

ADVERSARIES = {"pure": ("pure", 1.0)} | {f"adaptive{n}": ("adaptive", n / 100) for n in (1, 25, 50, 75, 100)}
TITLES = dict(zip(PAPER_ATTACKS, ("FGSM", "IFGSM", "PGD", "MIM", "C&W*", "EAD*"), strict=True))


@pytest.fixture(scope="module")
def paper_grid(tmp_path_factory):
    """The paper's grid for one defense, and a second defense with a single attack."""
    runs = {
        f"accuracy-{dataset}-{name}": build_run("odds", dataset=dataset, adversary=adversary, data_fraction=fraction)
        for dataset in ("fmnist", "cifar10")
        for name, (adversary, fraction) in ADVERSARIES.items()
    }
    directory = tmp_path_factory.mktemp("grid")
    return (
        runs,
        write_and_read_tables([*runs.values(), build_run("buzz2", attacks=["mim"])], directory),
        directory / "tables",
    )


def test_accuracy_tables_contain_every_stored_accuracy(paper_grid):
    runs, tables, _ = paper_grid
    assert {name for name in tables if name.startswith("accuracy-")} == set(runs)
    for name, run in runs.items():
        table = tables[name].set_index("Defense")
        for row in run.table.query("attack in @TITLES").itertuples():
            cell = table.loc[row.defense, f"{TITLES[row.attack]} {'T' if row.targeted else 'U'}"]
            assert float(cell) == pytest.approx(row.defense_accuracy)
            assert float(table.loc[row.defense, "Clean"]) == pytest.approx(row.clean_accuracy)


def test_absent_result_is_displayed_as_missing(paper_grid):
    _, tables, directory = paper_grid
    partial_row = tables["accuracy-fmnist-adaptive100"].set_index("Defense").loc["buzz2"]
    assert partial_row["PGD U"] == "NA" != partial_row["MIM U"]
    assert tables["accuracy-fmnist-pure"].set_index("Defense").loc["buzz2", "MIM U"] == "NA"
    for suffix in ("md", "tex"):
        lines = (directory / f"accuracy-fmnist-pure.{suffix}").read_text().splitlines()
        assert next(line for line in lines if "BUZz-2" in line).count("missing") == 16
        assert "missing" not in (directory / f"accuracy-cifar10-pure.{suffix}").read_text()


def test_every_table_states_its_conditions(paper_grid):
    _, tables, directory = paper_grid
    for name, table in tables.items():
        assert {"scale", "protocol", "precision", "search", "attacked_images"} <= set(table.columns)
        for suffix in ("md", "tex"):
            text = (directory / f"{name}.{suffix}").read_text()
            for expected_text in (
                "scale laptop",
                "protocol paper",
                "float32",
                "search warm",
                "200 images",
                "Below paper",
            ):
                assert expected_text in text


def test_paper_scale_has_no_scale_caveat(tmp_path):
    write_and_read_tables([build_run(scale="paper")], tmp_path)
    assert "Below paper" not in (tmp_path / "report.html").read_text()


def test_setup_tables_contain_the_config(paper_grid):
    _, tables, directory = paper_grid
    assert list(tables["table-1-mechanisms"].query("Defense == 'odds'")["Paper"]) == ["The paper of odds"]
    training = tables["table-a1-training"]
    assert len(training) == 12
    assert list(training.loc[1, ["Data share", "Rounds", "Lambda", "Learning rate", "Batch"]]) == [
        0.01,
        4,
        0.1,
        1e-4,
        64,
    ]
    attacks = tables["table-a2-attacks"].query("Dataset == 'fmnist'").set_index("Attack")
    assert list(attacks.index) == list(PAPER_ATTACKS)
    assert attacks.loc["mim", "Settings"] == "eps 0.15, step size 0.015, steps 10"
    assert list(tables["table-a3-synthetic-model"]["Output"]) == ["64x26x26"] * 2
    odds_table = tables["table-a16-odds"].query("Dataset == 'fmnist'")
    assert list(odds_table['"FPR" setting']) == [1, 10, 20, 30, 40, 50, 80]
    assert list(odds_table["Clean null rate"]) == pytest.approx(list(0.2 - odds_table['"FPR" setting'] / 500))
    assert "adversarial examples accepted" in (directory / "table-a16-odds.md").read_text()


def test_detail_and_adversary_tables_contain_the_stored_values(tmp_path):
    runs = [build_run(), build_run(adversary="strong", attacks=("transfer", "rays"))]
    tables = write_and_read_tables(runs, tmp_path)
    row = tables["details-fmnist-adaptive100"].query("Defense == 'buzz2' and Attack == 'cw' and Mode == 'untargeted'")
    stored_row = runs[0].table.query("defense == 'buzz2' and attack == 'cw' and not targeted")
    headers = ["Improvement", "Paired", "Paired low", "Paired high", "Paired images", "L2"]
    columns = ["improvement", "paired_improvement", "paired_low", "paired_high", "paired_n", "median_l2"]
    assert list(row[headers].iloc[0]) == pytest.approx(list(stored_row[columns].iloc[0]))
    assert list(tables["details-fmnist-strong"].query("Attack == 'rays'")["No start"]) == [0.1, 0.1]

    adversary_row = tables["adversaries-fmnist"].set_index("Defense").loc["buzz2"]
    robustness_records = [
        robustness_record["accuracy"] for run in runs for robustness_record in run.info["evaluations"][0]["headlines"]
    ]
    assert list(adversary_row[["adaptive 100%: transfer", "strong: transfer", "strong: query"]]) == pytest.approx(
        robustness_records
    )


def test_per_class_table_multiplies_clean_accuracy_by_conditional_robust_accuracy(tmp_path):
    run = build_run(attacks=["mim"], class_names=["cat", "dog", "fox", "absent"], baseline=False)
    (evaluation,) = run.info["evaluations"]
    evaluation["clean_per_class"] = {"n": [100, 50, 10, 0], "correct": [80, 0, 5, 0]}
    evaluation["headlines"][0]["per_class"] = {"n": [40, 0, 0, 0], "survived": [10, 0, 0, 0]}
    table = write_and_read_tables([run], tmp_path)["per-class-fmnist"]
    assert list(table["Class"]) == ["cat", "dog", "fox"]
    assert list(table["Clean accuracy"]) == [0.8, 0, 0.5]
    assert list(table["Robust accuracy, transfer"]) == pytest.approx([0.2, 0, float("nan")], nan_ok=True)


def test_unregistered_attack_and_adversary_are_displayed_by_name(tmp_path):
    run = build_run(attacks=("mim", "unregistered"), adversary="other")
    table = write_and_read_tables([run], tmp_path)["accuracy-fmnist-other"].set_index("Defense")
    expected = run.table.query("attack == 'unregistered'").defense_accuracy.iloc[0]
    assert table.loc["buzz2", "unregistered U"] == pytest.approx(expected)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="requires pdflatex")
@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_latex_tables_compile(paper_grid, special_names_report, tmp_path, packages):
    tables = [*paper_grid[2].glob("*.tex"), *special_names_report.glob("tables/*.tex")]
    body = "".join(path.read_text() for path in tables)
    source = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}" + "\n" + body + r"\end{document}"
    (tmp_path / "all.tex").write_text(source)
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-draftmode", "all.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", check=False)
    assert process.returncode == 0, process.stdout[-2000:]
    assert "Float too large" not in process.stdout
    if "graphicx" in packages:
        assert "Overfull" not in process.stdout


@pytest.mark.parametrize(("baseline_vulnerability", "expected"), [(0.55, "yes"), (1.0, "no")])
def test_sweep_and_headlines_agree_on_an_attack_that_is_weak_against_the_baseline(
    baseline_vulnerability, expected, tmp_path
):
    behaviors = {"behavior": {"vulnerability": 0.3}, "baseline_behavior": {"vulnerability": baseline_vulnerability}}
    runs = [build_run(name, attacks=["mim"], image_count=2000, **behaviors) for name in ("buzz2", "buzz8")]
    tables = write_and_read_tables(runs, tmp_path)
    for name in "sweep", "headlines":
        assert tables[name].set_index("Defense").loc[["buzz2", "buzz8"], "Weak attack"].tolist() == [expected] * 2
