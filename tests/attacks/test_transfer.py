"""The multi-budget attack against linear models."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blackbox_audit.attacks.norms import get_norm
from blackbox_audit.attacks.selection import CandidateSelector
from blackbox_audit.attacks.transfer import list_intermediate_budgets, run_multi_budget_attack
from tests.linear_problem import (
    CLASS_COUNT,
    TEST_IMAGES,
    TEST_LABELS,
    build_linear_model,
    compute_boundary_distances,
    predict_linear_labels,
)

GRAY_IMAGE = torch.full((1, 1, 2, 2), 0.5)
IMAGES, LABELS = TEST_IMAGES[:60] / 255, TEST_LABELS[:60]


@pytest.fixture(autouse=True)
def seed_rng():
    torch.manual_seed(0)


def run_attack(defense, models, images, labels, class_count, eps, targeted=False, max_queries=100, **options):
    selector = CandidateSelector(defense, images, labels, targeted, False, max_queries)
    return run_multi_budget_attack(selector, models, images, labels, class_count, eps, 10, targeted=targeted, **options)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 10 / 255), ("l2", 0.45)])
def test_attack_succeeds_on_the_images_whose_boundary_is_within_eps(norm, eps):
    distances = compute_boundary_distances(IMAGES, LABELS, norm)
    result = run_attack(predict_linear_labels, [build_linear_model()], IMAGES, LABELS, CLASS_COUNT, eps, norm=norm)
    assert 0.2 < result.solved.float().mean() < 0.9
    assert result.solved[distances < 0.9 * eps].all()
    assert not result.solved[distances > eps].any()
    assert torch.equal(predict_linear_labels(result.adversarial) != LABELS, result.solved)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 24 / 255), ("l2", 1.0)])
def test_example_is_within_a_factor_of_two_of_the_minimum_distance(norm, eps):
    distances = compute_boundary_distances(IMAGES, LABELS, norm)
    result = run_attack(predict_linear_labels, [build_linear_model()], IMAGES, LABELS, CLASS_COUNT, eps, norm=norm)
    ratios = get_norm(norm).compute_distance(result.adversarial - IMAGES) / distances
    assert result.solved.all()
    assert 1 <= ratios[distances > 0].median() < 2


@pytest.mark.parametrize(("norm", "eps"), [("linf", 32 / 255), ("l2", 1.5)])
def test_targeted_attack_reaches_every_target(norm, eps):
    targets = (LABELS + 1) % CLASS_COUNT
    result = run_attack(
        predict_linear_labels, [build_linear_model()], IMAGES, targets, CLASS_COUNT, eps, True, norm=norm
    )
    assert torch.equal(predict_linear_labels(result.adversarial), targets)


def test_attack_targets_the_nearest_class_and_not_the_second_highest_logit():
    model = build_linear_model([[0, 0, 0, 0], [0.1, 0, 0, 0], [-9, 9, -9, 9]], [0, -0.5, -3.3])
    result = run_attack(lambda images: model(images).argmax(1), [model], GRAY_IMAGE, torch.tensor([0]), 3, 0.1)
    assert model(result.adversarial).argmax().item() == 2


def test_attack_minimizes_the_rejection_logit():
    """The first pixel has weight 1 for class 1, and weight 60 for the rejection logit."""
    model = build_linear_model([[0, 0, 0, 0], [1, 9, 9, 9], [60, 0, 0, 0]], [0, -2, 3])

    def predict_labels_or_reject(images):
        return torch.tensor([0, 1, -1])[model(images).argmax(1)]

    result = run_attack(predict_labels_or_reject, [model], GRAY_IMAGE, torch.tensor([0]), 2, 0.1)
    assert predict_labels_or_reject(result.adversarial).item() == 1


@settings(derandomize=True, max_examples=8, deadline=None)
@given(eps=st.floats(0, 1, width=16), max_queries=st.integers(0, 15), targeted=st.booleans(), is_8_bit=st.booleans())
@pytest.mark.parametrize(("norm", "uses_autocast"), [("linf", False), ("linf", True), ("l2", False), ("l2", True)])
def test_attack_respects_eps_and_the_query_budget(norm, uses_autocast, eps, max_queries, targeted, is_8_bit):
    torch.manual_seed(0)
    models = [build_linear_model(torch.randn(4, 16), torch.randn(4)) for _ in range(2)]
    images, labels, batches = torch.randint(6, (5, 1, 4, 4)) * 51 / (255 if is_8_bit else 256), torch.arange(5) % 3, []

    def predict_random_labels(batch):
        batches.append(batch)
        return torch.randint(-1, 3, (len(batch),))

    with torch.autocast("cpu", enabled=uses_autocast):
        result = run_attack(predict_random_labels, models, images, labels, 3, eps, targeted, max_queries, norm=norm)
    assert result.scoring_queries.max() <= max_queries
    assert result.scoring_queries.sum() == sum(map(len, batches))
    assert get_norm(norm).compute_distance(result.adversarial - images).max() <= eps + 1e-6
    all_images = torch.cat([result.adversarial, *batches])
    assert 0 <= all_images.min() <= all_images.max() <= 1
    assert not is_8_bit or torch.equal((all_images * 255).round() / 255, all_images)


def test_runs_with_different_eps_have_common_intermediate_budgets():
    small_eps_budgets, large_eps_budgets = (
        list_intermediate_budgets(8 / 255, True),
        list_intermediate_budgets(13 / 255, True),
    )
    assert small_eps_budgets == sorted(small_eps_budgets) == large_eps_budgets[: len(small_eps_budgets)]
    assert 0 < small_eps_budgets[0] < small_eps_budgets[-1] < 8 / 255
