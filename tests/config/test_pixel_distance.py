import pytest
from hydra import compose, initialize_config_module

from blackbox_audit import AuditError, audit
from blackbox_audit.config.loading import parse_audit_config
from blackbox_audit.config.plan import plan_attacks


def test_command_line_fractions_reach_the_attack_arguments():
    overrides = ["attack=pgd", "eps=8/255", "attack.step_size=2/255", "attack.random_start=0.5/255"]
    with initialize_config_module("blackbox_audit.conf", version_base="1.3"):
        config = parse_audit_config(compose("config", overrides))
    expected = {"eps": 8 / 255, "step_size": 2 / 255, "random_start": 0.5 / 255, "steps": 10}
    assert plan_attacks(config)[-1].arguments == expected


@pytest.mark.parametrize("key", ["eps", "protocol.eps", "protocol.fgsm_eps", "protocol.step_size"])
def test_fraction_text_and_float_give_equal_configs(build_config, key):
    assert build_config({key: "8/255"}) == build_config({key: 8 / 255})


def test_audit_accepts_fraction_text(load_small_dataset, predict_nearest_centroid):
    dataset = load_small_dataset("fmnist")
    arrays = dataset.train_images, dataset.test_images, dataset.test_labels
    result = audit(predict_nearest_centroid, *arrays, eps="8/255", attacks="rays", scale="smoke", progress=False)
    assert result.table.set_index("attack").eps["rays"] == 8 / 255


@pytest.mark.parametrize(
    ("eps", "message"),
    [
        (8, "use 8/255"),
        ("16", "use 16/255"),
        (1000, "a fraction such as 8/255"),
        ("8/0", "a finite number, or a fraction"),
        ("1/2/3", "a finite number, or a fraction"),
        ("small", "a finite number, or a fraction"),
        ("-8/255", "greater than or equal to 0"),
        (float("inf"), "a finite number"),
    ],
)
def test_invalid_eps_error_names_the_cause(build_config, eps, message):
    with pytest.raises(AuditError, match=f"^eps: .*{message}"):
        build_config({"eps": eps})
