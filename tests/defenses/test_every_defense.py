"""Invariants of every defense in conf/defense/, on grayscale and RGB images."""

from dataclasses import replace
from importlib import import_module

import pytest
import torch

from blackbox_audit import NULL
from blackbox_audit.attacks import pgd
from blackbox_audit.cache.context import StageContext
from blackbox_audit.cache.stages import StageRunner
from blackbox_audit.config.loading import compose_config, list_group_options
from blackbox_audit.defenses.build_context import DefenseBuildContext
from blackbox_audit.defenses.loading import parse_defense_config
from blackbox_audit.oracle.session import Oracle
from blackbox_audit.torch_utils.backends import use_deterministic_cudnn
from blackbox_audit.torch_utils.images import to_float_images

# One variant per module. The other variants have their own tests.
NAME_BY_MODULE = {
    compose_config({"defense": name}, {}).defense.module: name for name in reversed(list_group_options("defense"))
}
DEFENSE_NAMES = sorted(name for module, name in NAME_BY_MODULE.items() if module != "custom")


@pytest.fixture(
    scope="module",
    params=[(name, dataset_name) for name in DEFENSE_NAMES for dataset_name in ("fmnist", "cifar10")],
    ids=str,
)
def defense_and_dataset(request, build_defense, load_small_dataset):
    name, dataset_name = request.param
    return build_defense(name, dataset_name), load_small_dataset(dataset_name)


def compute_accuracy(defense, dataset):
    predictions = Oracle(defense, 10).open_session(0)(dataset.test_images)
    return (predictions == dataset.test_labels).float().mean()


def test_accuracy_exceeds_chance(defense_and_dataset):
    assert compute_accuracy(*defense_and_dataset) > 0.25


@pytest.mark.parametrize("name", DEFENSE_NAMES)
def test_accuracy_exceeds_chance_in_bfloat16(name, build_defense, load_small_dataset):
    # A CPU without native bfloat16 emulates it slowly, so this trains on few images.
    dataset = load_small_dataset("fmnist")
    dataset = replace(dataset, train_images=dataset.train_images[:128], train_labels=dataset.train_labels[:128])
    overrides = {"classifier.recipe.batch_size": 16, "classifier.recipe.min_steps": 24}
    assert (
        compute_accuracy(build_defense(name, overrides=overrides, dataset=dataset, precision="bfloat16"), dataset)
        > 0.25
    )


def test_constant_and_single_images_get_valid_predictions(defense_and_dataset):
    defense, dataset = defense_and_dataset
    for images in (
        torch.zeros(3, *dataset.image_shape),
        torch.ones(3, *dataset.image_shape),
        to_float_images(dataset.test_images[:1]),
    ):
        with torch.no_grad():
            predictions = defense(images)
        assert predictions.shape == (len(images),)
        assert predictions.dtype == torch.long
        assert ((predictions >= NULL) & (predictions < 10)).all()


def test_prediction_is_seeded_and_has_no_side_effects(defense_and_dataset):
    defense, dataset = defense_and_dataset
    images = to_float_images(dataset.test_images[:24])
    initial_state = {name: value.clone() for name, value in defense.state_dict().items()}
    original_images, global_state = images.clone(), torch.get_rng_state()
    oracle = Oracle(defense, 10)
    assert torch.equal(oracle.open_session(5)(images), oracle.open_session(5)(images))
    assert torch.equal(images, original_images)
    assert torch.equal(global_state, torch.get_rng_state())
    assert all(torch.equal(value, initial_state[name]) for name, value in defense.state_dict().items())


def test_deterministic_prediction_is_independent_of_batch(defense_and_dataset):
    defense, dataset = defense_and_dataset
    session = Oracle(defense, 10).open_session(0)
    state = defense.generator.get_state()
    batch_predictions = session(dataset.test_images[:12])
    if not torch.equal(state, defense.generator.get_state()):
        pytest.skip("This defense is randomized.")
    assert batch_predictions.tolist() == [session(image[None]).item() for image in dataset.test_images[:12]]


@pytest.mark.parametrize("name", ["adp", "ecoc", "kwta", "vanilla"])
def test_differentiable_model_matches_prediction_and_has_usable_gradient(name, build_defense, load_small_dataset):
    defense, dataset = build_defense(name), load_small_dataset("fmnist")
    model, images = defense.get_differentiable_model(), to_float_images(dataset.test_images[:40])
    predictions = defense(images)
    logits = model(images.clone().requires_grad_())
    assert logits.shape == (40, 10)
    assert torch.equal(logits.argmax(1), predictions)
    examples = pgd(model, images, predictions, 0.15, 0.04, 5, generator=torch.default_generator)
    noisy_images = (images + 0.15 * torch.randn_like(images).sign()).clamp(0, 1)
    assert (defense(examples) != predictions).sum() > (defense(noisy_images) != predictions).sum() + 10


@pytest.mark.parametrize("name", ["bart4", "buzz2", "comdefend", "distc", "fd", "odds"])
def test_randomized_quantized_and_rejecting_defenses_have_no_differentiable_model(name, build_defense):
    assert build_defense(name).get_differentiable_model() is None


def build_defense_on_cuda(config, dataset, precision):
    """Train the defense of `config` without a cache. `dataset` is on the CUDA device."""
    context = StageContext(device=dataset.train_images.device, precision=precision)
    build_context = DefenseBuildContext(StageRunner(context, None), dataset, config.classifier)
    module = import_module(f"blackbox_audit.defenses.{config.defense.module}")
    return module.build_defense(parse_defense_config(config.defense), build_context).to(context.device).eval()


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("dataset_name", ["fmnist", "cifar10"])
@pytest.mark.parametrize("name", DEFENSE_NAMES)
def test_cuda_training_and_prediction_are_reproducible(name, dataset_name, precision, build_config, load_small_dataset):
    config, device = build_config(defense=name, dataset=dataset_name), torch.device("cuda", 0)
    dataset = load_small_dataset(dataset_name).to(device)
    with use_deterministic_cudnn(device):
        first_defense, second_defense = (build_defense_on_cuda(config, dataset, precision) for _ in range(2))
        predictions = [
            Oracle(defense, 10).open_session(0)(dataset.test_images) for defense in (first_defense, second_defense)
        ]
        assert compute_accuracy(first_defense, dataset) > 0.25
    torch.testing.assert_close(first_defense.state_dict(), second_defense.state_dict(), rtol=0, atol=0)
    assert torch.equal(*predictions)


@pytest.mark.cuda
@pytest.mark.parametrize("dataset_name", ["fmnist", "cifar10"])
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("buzz2", {}),
        ("comdefend", {"defense.training.recipe.epochs": 1, "defense.training.patch": 24}),
        ("ecoc", {"defense.recipe.paper.epochs": 2}),
        ("kwta", {"defense.fine_tuning.paper.recipe.epochs": 3}),
    ],
    ids=["buzz2", "comdefend", "ecoc", "kwta"],
)
def test_cuda_training_is_reproducible_at_paper_scale(name, overrides, dataset_name, build_config, load_small_dataset):
    overrides = {"classifier.recipe.epochs": 1, **overrides}
    config, device = build_config(overrides, defense=name, dataset=dataset_name, scale="paper"), torch.device("cuda", 0)
    dataset = load_small_dataset(dataset_name).to(device)
    with use_deterministic_cudnn(device):
        first_defense, second_defense = (build_defense_on_cuda(config, dataset, "bfloat16") for _ in range(2))
    torch.testing.assert_close(first_defense.state_dict(), second_defense.state_dict(), rtol=0, atol=0)
