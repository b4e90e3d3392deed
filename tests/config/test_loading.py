import pytest
import torch
from hydra import compose as hydra_compose
from hydra import initialize_config_module
from omegaconf import OmegaConf

from blackbox_audit.attacks import pgd
from blackbox_audit.config.loading import (
    FAMILIES,
    SCALES,
    compose_config,
    flatten_config,
    list_group_options,
    parse_audit_config,
)
from blackbox_audit.config.plan import plan_attacks
from blackbox_audit.defenses.loading import parse_defense_config


@pytest.mark.parametrize(
    "choices",
    [{}, {"defense": "bart7", "dataset": "cifar10", "adversary": "adaptive25", "protocol": "released_code"}],
    ids=str,
)
def test_compose_config_equals_hydra_compose(choices):
    with initialize_config_module("blackbox_audit.conf", version_base="1.3"):
        hydra_config = hydra_compose("config", [f"{group}={name}" for group, name in choices.items()])
    assert parse_audit_config(compose_config(choices, {})) == parse_audit_config(hydra_config)


@pytest.mark.parametrize("defense", list_group_options("defense"))
def test_per_scale_and_per_dataset_lists_are_wrapped_in_oc_create(defense):
    config = OmegaConf.to_container(compose_config({"defense": defense}, {}))
    list_keys = [key for key, value in flatten_config(config).items() if isinstance(value, list)]
    assert list_keys
    assert [key for key in list_keys if key.split(".")[-1] in SCALES | FAMILIES] == []


def test_list_override_replaces_per_scale_mapping():
    overrides = {"adversary.copies": ["mlp"], "defense.sizes": [28] * 8, "classifier.recipe.drops": [[1, 0.5]]}
    with initialize_config_module("blackbox_audit.conf", version_base="1.3"):
        hydra_config = hydra_compose("config", [f"{key}={value}" for key, value in overrides.items()])
    for config in parse_audit_config(hydra_config), parse_audit_config(compose_config({}, overrides)):
        assert config.adversary.copies == ("mlp",)
        assert parse_defense_config(config.defense).sizes == (28,) * 8
        assert config.classifier.recipe.drops == ((1, 0.5),)


@pytest.mark.parametrize("name", sorted(set(list_group_options("defense")) - {"custom"}))
def test_defense_config_is_valid_at_paper_scale_and_matches_file_name(build_config, name):
    for dataset in ("fmnist", "cifar10"):
        defense = build_config(defense=name, dataset=dataset, scale="paper").defense
        assert defense.name == name
        assert parse_defense_config(defense).model_fields_set == defense.specific_values.keys()


@pytest.mark.parametrize(
    ("dataset", "image_count", "eps", "step_size", "random_start"),
    [("fmnist", 60_000, 0.15, 0.015, 0.15), ("cifar10", 50_000, 0.05, 0.005, 8 / 255)],
)
def test_paper_scale_matches_tables_a1_and_a2(build_config, dataset, image_count, eps, step_size, random_start):
    config = build_config(dataset=dataset, scale="paper", attack="all")
    adversary, training_config = config.adversary, config.adversary.recipe
    assert (adversary.images, adversary.rounds, adversary.jacobian_step, adversary.width) == (image_count, 4, 0.1, 64)
    assert training_config == type(training_config)(optimizer="adam", learning_rate=1e-4, batch_size=64, epochs=100)

    iterative_arguments = {"eps": eps, "step_size": step_size, "steps": 10}
    search_arguments = {"search_steps": 9, "steps": 1000, "initial_constant": 1e-3, "step_size": 0.01, "confidence": 0}
    attacks = plan_attacks(config)[2:]
    assert [attack.images for attack in attacks] == [1000] * 12
    assert {attack.method: attack.arguments for attack in attacks} == {
        "fgsm": {"eps": eps},
        "ifgsm": iterative_arguments,
        "pgd": {**iterative_arguments, "random_start": random_start},
        "mim": {**iterative_arguments, "decay": 1.0},
        "cw": {**search_arguments, "warm_start": True},
        "ead": {**search_arguments, "warm_start": True, "beta": 0.01},
    }


def test_released_code_protocol_values(build_config):
    config = build_config(dataset="fmnist", scale="paper", attack="all", protocol="released_code")
    adversary, attacks = config.adversary, {attack.method: attack.arguments for attack in plan_attacks(config)}
    assert (adversary.recipe.batch_size, adversary.recipe.epochs, adversary.jacobian_sign) == (128, 10, -1)
    assert (adversary.relabel, adversary.clip_new_images, attacks["cw"]["warm_start"]) == (True, False, False)
    assert (attacks["fgsm"]["eps"], attacks["pgd"]["eps"], attacks["pgd"]["random_start"]) == (0.15, 0.1, 0.1)
    assert build_config(dataset="cifar10", protocol="released_code").effective_eps == 0.05


def test_default_config_selects_strong_adversary_and_standard_attack():
    config = parse_audit_config(compose_config({}, {}))
    assert (config.dataset.name, config.defense.name, config.adversary.name) == (
        "fmnist_sample",
        "buzz2",
        "strong",
    )
    assert [attack.method for attack in plan_attacks(config)][2:] == ["transfer", "guided", "gray_box", "white_box"]


def test_planned_l2_pgd_reaches_the_optimum_of_a_linear_model(build_config):
    """The optimum is eps along the weight vector. The steps must first cancel the random start."""
    config = build_config({"norm": "l2", "eps": 0.5}, attack="pgd")
    arguments = next(attack.arguments for attack in plan_attacks(config) if attack.method == "pgd")
    torch.manual_seed(0)
    model, images = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(256, 2)), torch.full((8, 1, 16, 16), 0.5)
    direction = torch.nn.functional.normalize(model[1].weight[1] - model[1].weight[0], dim=0).detach()
    perturbations = pgd(model, images, torch.zeros(8, dtype=torch.long), **arguments) - images
    assert (perturbations.flatten(1) @ direction).min() > 0.95 * 0.5
