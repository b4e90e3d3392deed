import pytest
from omegaconf import OmegaConf

EXPERIMENT = "# @package _global_\ndefaults:\n  - override /defense: fd\n\nattack:\n  steps: 7\n"


@pytest.fixture
def compose_experiment(run_cli, tmp_path, capsys):
    def write_and_compose_experiment(content, file_name="custom.yaml"):
        (tmp_path / "experiment").mkdir()
        (tmp_path / "experiment" / file_name).write_bytes(content)
        run_cli("--cfg=job", f"--config-dir={tmp_path}", "+experiment=custom")
        return OmegaConf.create(capsys.readouterr().out)

    return write_and_compose_experiment


@pytest.mark.parametrize(
    "text",
    [EXPERIMENT, EXPERIMENT.replace("\n", "\r\n"), f"\n{EXPERIMENT}", EXPERIMENT.replace("defaults", "---\ndefaults")],
    ids=["lf", "crlf", "leading_blank_line", "document_marker_after_header"],
)
def test_valid_experiment_is_applied(compose_experiment, text):
    config = compose_experiment(text.encode())
    assert (config.defense.name, config.attack.steps) == ("fd", 7)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (EXPERIMENT.encode("utf-8-sig"), "byte order mark"),
        (EXPERIMENT.encode("utf-16"), "the encoding is UTF-16"),
        (EXPERIMENT.encode("utf-16-le"), "must be UTF-8"),
        (f"{EXPERIMENT}# é".encode("cp1252"), "the encoding is not UTF-8"),
        (f"---\n{EXPERIMENT}".encode(), "first line .* must be '# @package _global_', got '---'"),
        (f"# Comment\n{EXPERIMENT}".encode(), "first line .* got '# Comment'"),
        (b"eps: 0.1", "first line .* got 'eps: 0.1'"),
        (EXPERIMENT.replace("  steps", "\tsteps").encode(), "line 6: YAML does not allow a tab"),
        (f"{EXPERIMENT}attack: {{}}".encode(), "line 7: .*duplicate key attack"),
        (b"# @package _global_\n- eps", "must be a mapping"),
    ],
    ids=lambda value: value if isinstance(value, str) else "file",
)
def test_invalid_experiment_error_names_file_and_cause(compose_experiment, content, message):
    with pytest.raises(SystemExit, match=rf"custom\.yaml.*{message}"):
        compose_experiment(content)


def test_yml_extension_error_names_expected_extension(compose_experiment):
    with pytest.raises(SystemExit, match=r"Rename the file to custom\.yaml"):
        compose_experiment(EXPERIMENT.encode(), "custom.yml")


def test_option_in_defaults_list_is_validated(compose_experiment, tmp_path):
    (tmp_path / "defense").mkdir()
    (tmp_path / "defense" / "variant.yaml").write_text("defaults: [fd]", encoding="utf-16")
    with pytest.raises(SystemExit, match=r"variant\.yaml: the encoding is UTF-16"):
        compose_experiment(EXPERIMENT.replace("fd", "variant").encode())
