import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from zipfile import ZipFile

import pytest
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[2]
COMPOSE_EXPERIMENTS = """
from importlib.resources import files
from hydra import compose, initialize_config_module
from blackbox_audit.config.loading import list_group_options, parse_audit_config

with initialize_config_module("blackbox_audit.conf", version_base="1.3"):
    names = list_group_options("experiment")
    configs = [parse_audit_config(compose("config", [f"+experiment={name}"])) for name in names]
print(files("blackbox_audit.conf"), len(configs))
"""


def list_files(directory):
    """List relative paths, without following the symbolic link src/blackbox_audit/conf."""
    paths = (parent / name for parent, _, names in directory.walk() for name in names)
    return {path.relative_to(directory) for path in paths if path.suffix != ".pyc" and not path.is_symlink()}


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """A directory outside the checkout that contains the extracted wheel, which is built from the sdist."""
    source_directory, site_directory = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    ignore_build_files = shutil.ignore_patterns("*.egg-info", "__pycache__")
    for name in ("src", "conf"):
        shutil.copytree(ROOT / name, source_directory / name, symlinks=True, ignore=ignore_build_files)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source_directory)
    command = [sys.executable, "-m", "build", "--no-isolation"]
    subprocess.run(command, cwd=source_directory, check=True, capture_output=True)
    with ZipFile(next(source_directory.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site_directory)
    return site_directory


def test_wheel_contains_all_source_and_config_files(site_directory):
    expected = list_files(ROOT / "src" / "blackbox_audit") | {"conf" / path for path in list_files(ROOT / "conf")}
    assert list_files(site_directory / "blackbox_audit") == expected


def test_all_experiments_compose_outside_checkout(site_directory, tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(site_directory)}
    output = subprocess.check_output(
        [sys.executable, "-c", COMPOSE_EXPERIMENTS], cwd=tmp_path, env=environment, text=True
    )
    experiment_count = len(list(ROOT.glob("conf/experiment/*.yaml")))
    assert output.strip() == f"{site_directory / 'blackbox_audit' / 'conf'} {experiment_count}"


def test_checkout_runs_without_installed_package():
    # -S skips the .pth file of the editable install, and PYTHONPATH supplies only the dependencies.
    dependency_paths = [path for path in sys.path if path.endswith("-packages")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(dependency_paths)}
    command = [sys.executable, "-S", "-m", "src.main", "+experiment=fmnist_buzz", "--cfg=job"]
    assert "name: buzz2" in subprocess.check_output(command, cwd=ROOT, env=environment, text=True)


def test_requires_python_starts_at_pinned_version_without_upper_bound():
    versions = SpecifierSet(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"])
    assert versions == SpecifierSet(f">={(ROOT / '.python-version').read_text().strip()}")


def test_lock_file_references_only_pypi():
    packages = tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    assert {package["source"].get("registry") for package in packages} == {"https://pypi.org/simple", None}
    urls = [wheel["url"] for package in packages for wheel in package.get("wheels", [])]
    assert [url for url in urls if not url.startswith("https://files.pythonhosted.org/")] == []
