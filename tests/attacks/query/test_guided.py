"""The guided attack against linear models."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blackbox_audit import NULL
from blackbox_audit.attacks.norms import get_norm
from blackbox_audit.attacks.query.guided import run_guided_attack
from tests.linear_problem import build_linear_model

WEIGHTS, WEIGHT_NOISE = torch.randn(2, 3, 36, generator=torch.Generator().manual_seed(0))
IMAGES, LABELS = torch.full((16, 1, 6, 6), 128 / 255), torch.zeros(16).long()
# Class 2 is farther than every eps below.
BIASES = torch.tensor([0.0, -4.0, -30.0])
MODEL = build_linear_model(WEIGHTS, BIASES)


@pytest.fixture(autouse=True)
def seed_rng():
    torch.manual_seed(0)


def predict_labels(images):
    return MODEL(images).argmax(1)


def compute_boundary_distance(norm):
    logits = MODEL(IMAGES)[0]
    return ((logits[0] - logits[1]) / (WEIGHTS[1] - WEIGHTS[0]).norm({"linf": 1, "l2": 2}[norm])).item()


def run_attack(defense, eps, has_surrogate=True, is_randomized=False, targeted=False, queries=600, **options):
    surrogates = [build_linear_model(WEIGHTS + WEIGHT_NOISE, BIASES)] if has_surrogate else []
    labels = LABELS + targeted
    return run_guided_attack(
        defense, is_randomized, surrogates, IMAGES, labels, 3, eps, 3, queries, targeted=targeted, **options
    )


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize(("has_surrogate", "targeted"), [(True, False), (True, True), (False, False)])
def test_attack_reaches_the_closed_form_distance_within_15_percent(norm, has_surrogate, targeted):
    eps = 1.15 * compute_boundary_distance(norm)
    result = run_attack(predict_labels, eps, has_surrogate, targeted=targeted, norm=norm)
    is_success = predict_labels(result.adversarial) == 1
    assert is_success.float().mean() >= 0.85
    assert get_norm(norm).compute_distance(result.adversarial - IMAGES).max() <= eps + 1e-6
    assert result.found_at.min() > 10  # The initial direction alone is insufficient.
    assert is_success[result.first_predictions == 1].all()


def test_examples_against_a_randomized_defense_succeed_on_new_queries():
    def predict_with_noise(images):
        return predict_labels(images + 0.03 * torch.randn_like(images))

    result = run_attack(predict_with_noise, 1.5 * compute_boundary_distance("linf"), is_randomized=True)
    assert predict_with_noise(result.adversarial.repeat(50, 1, 1, 1)).ne(0).float().mean() > 0.85


@pytest.mark.parametrize(
    ("targeted", "prediction", "is_success"),
    [(False, 2, True), (False, NULL, False), (True, 1, True), (True, 2, False)],
)
def test_attack_stops_on_success_and_not_on_rejection_or_a_third_class(targeted, prediction, is_success):
    result = run_attack(lambda images: torch.full((len(images),), prediction), 0.1, targeted=targeted, queries=30)
    assert result.started.unique().tolist() == (result.queries < 30).unique().tolist() == [is_success]


@settings(derandomize=True, max_examples=8, deadline=None)
@given(
    eps=st.floats(0, 1, width=16),
    queries=st.integers(1, 25),
    options=st.fixed_dictionaries(dict.fromkeys(("has_surrogate", "is_randomized", "targeted"), st.booleans())),
)
@pytest.mark.parametrize(("norm", "uses_autocast"), [("linf", False), ("linf", True), ("l2", False), ("l2", True)])
def test_attack_respects_eps_the_query_budget_and_the_8_bit_grid(norm, uses_autocast, eps, queries, options):
    torch.manual_seed(0)
    batches = []

    def predict_random_labels(batch):
        batches.append(batch)
        return torch.randint(-1, 3, (len(batch),))

    with torch.autocast("cpu", enabled=uses_autocast):
        result = run_attack(predict_random_labels, eps, queries=queries, norm=norm, **options)
    assert result.queries.max() <= queries
    assert result.queries.sum() == sum(map(len, batches))
    assert get_norm(norm).compute_distance(result.adversarial - IMAGES).max() <= eps + 1e-6
    all_images = torch.cat([result.adversarial, *batches])
    assert torch.equal((all_images * 255).round().to(torch.uint8) / 255, all_images)
