"""The Python examples in the README, the manual and examples/ run unmodified, at smoke scale."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image
from torch import nn

import blackbox_audit
from blackbox_audit import api
from blackbox_audit.data.custom import load_custom_dataset
from blackbox_audit.results.stored import read_run
from scripts import generate_api_reference
from tests.doc_pages import PAGES, ROOT, extract_code_blocks

IMAGENET_EXAMPLE = ROOT / "examples" / "imagenet_model.py"


@pytest.fixture
def force_smoke_scale(monkeypatch, tmp_path):
    monkeypatch.setattr(blackbox_audit, "audit", partial(api.audit, scale="smoke"))
    monkeypatch.chdir(tmp_path)


def test_readme_example_has_at_most_ten_lines_and_runs(force_smoke_scale, capsys):
    (example,) = extract_code_blocks(ROOT / "README.md", "python")
    assert len(example.splitlines()) <= 10
    exec(example, {})
    assert re.search(r"Transfer +untargeted +16 ", capsys.readouterr().out)


def test_attack_function_example_reaches_its_targets():
    (example,) = extract_code_blocks(ROOT / "docs" / "auditing.md", "python")
    exec(example, namespace := {})
    assert namespace["model"](namespace["adversarial"]).argmax(1).tolist() == namespace["labels"].tolist()


@pytest.mark.parametrize(
    "script", sorted(set(ROOT.glob("examples/*.py")) - {IMAGENET_EXAMPLE}), ids=lambda path: path.stem
)
def test_example_script_audits_an_accurate_model(force_smoke_scale, capsys, script):
    runpy.run_path(str(script), run_name="__main__")
    stdout = capsys.readouterr().out
    assert float(re.search(r"custom: clean accuracy ([\d.]+)%", stdout)[1]) > 60
    assert re.search(r"Transfer +untargeted +16 ", stdout)


def test_data_loader_example_runs_the_standard_attack(force_smoke_scale):
    exec(extract_code_blocks(ROOT / "docs" / "data.md", "python")[-1], namespace := {})
    summary = namespace["result"].summary
    assert summary.threat_model.tolist() == ["transfer", "query"]
    assert summary.clean_accuracy.min() > 0.6


def test_array_example_writes_a_dataset_that_loads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, labels = np.zeros((4, 16, 16), np.uint8), np.arange(4) % 2
    arrays = {"x_train": images, "y_train": labels, "x_test": images + 1, "y_test": labels}
    exec(extract_code_blocks(ROOT / "docs" / "data.md", "python")[0], {"numpy": np, **arrays})
    assert load_custom_dataset(tmp_path / "data.npz").class_names == ("cat", "dog")


def test_api_reference_is_current():
    assert generate_api_reference.PAGE.read_text() == generate_api_reference.render_reference(), "Run make docs."


def test_imagenet_example_audits_a_directory_of_photographs(force_smoke_scale, monkeypatch, tmp_path):
    model_names = []

    def create_tiny_model(name, pretrained):
        model_names.append(name)
        torch.manual_seed(0)
        model = nn.Sequential(nn.AvgPool2d(56), nn.Flatten(), nn.Linear(3 * 4 * 4, 1000))
        model.pretrained_cfg = {"mean": (0.5, 0.5, 0.5), "std": (0.25, 0.25, 0.25), "input_size": (3, 224, 224)}
        return model

    (photograph_directory := tmp_path / "photographs").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(36, 4, 4, 3), dtype=np.uint8)):
        Image.fromarray(pixels).resize((40 + index, 50)).save(photograph_directory / f"{index}.jpg")
    monkeypatch.setattr("timm.create_model", create_tiny_model)
    monkeypatch.setattr("blackbox_audit.report.figures.PLOT_FUNCTIONS", [])
    monkeypatch.setattr(sys, "argv", [str(IMAGENET_EXAMPLE), str(photograph_directory)])
    summary = runpy.run_path(str(IMAGENET_EXAMPLE), run_name="__main__")["result"].summary

    assert model_names == ["resnet18.a1_in1k", "resnet50.a1_in1k"]
    assert summary.threat_model.tolist() == ["transfer", "query", "white_box"]
    assert summary[["clean_accuracy", "image_count", "eps"]].drop_duplicates().values.tolist() == [[1, 4, 8 / 255]]
    assert (tmp_path / "outputs" / "resnet18" / "report.html").exists()


def install_contributing_examples(package_directory):
    """Write each code block of contributing.md to the file named in its first line, or add it to the registry."""
    page = ROOT / "docs" / "contributing.md"
    for block in extract_code_blocks(page, "python") + extract_code_blocks(page, "yaml"):
        path = package_directory / block.split()[1].removeprefix("src/blackbox_audit/")
        if path.exists():
            path.write_text(path.read_text().replace("_SPECS = (\n", f"_SPECS = (\n{block},\n"))
        else:
            path.write_text(block)


def test_contributing_examples_add_a_defense_and_an_attack(tmp_path):
    package_directory = shutil.copytree(ROOT / "src" / "blackbox_audit", tmp_path / "blackbox_audit")
    install_contributing_examples(package_directory)
    arguments = [
        "defense=rounding",
        "attack.methods=[random_search]",
        "scale=smoke",
        "logger=none",
        "hydra.run.dir=out",
    ]
    script = [sys.executable, "-c", "from blackbox_audit.cli.main import main; main()"]
    subprocess.run([*script, *arguments], cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(tmp_path)}, check=True)

    run = read_run(tmp_path / "out")
    rows = run.table.query("defense == 'rounding'").set_index("attack")
    assert rows.index.tolist() == ["none", "noise", "random_search"]
    assert rows.clean_accuracy.min() > 0.5
    assert run.info["attacks"]["random_search"] == {"images": 16, "eps": 0.15, "queries": 20}
    assert 16 <= rows.attack_queries["random_search"] <= 16 * 20
    assert [entry["threat"] for entry in run.info["evaluations"][0]["headlines"]] == ["query"]
    assert "Random search" in (tmp_path / "out" / "report.html").read_text()


def test_bibtex_entry_matches_the_citation_file():
    (entry,) = extract_code_blocks(ROOT / "docs" / "report.md", "bibtex")
    fields = dict(re.findall(r"(\w+) += \{(.*)\}", entry))
    citation = OmegaConf.load(ROOT / "CITATION.cff")["preferred-citation"]
    authors = (
        f"{name.get('name-particle', '')} {name['family-names']}, {name['given-names']}" for name in citation.authors
    )
    assert fields.pop("author") == " and ".join(author.strip() for author in authors)
    assert fields == {field: str(citation[{"number": "issue", "pages": "start"}.get(field, field)]) for field in fields}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda path: path.name)
def test_relative_links_and_anchors_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
