import math

import foolbox
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from blackbox_audit import attacks
from blackbox_audit.attacks.criteria import MarginCriterion
from blackbox_audit.attacks.gradient.carlini_wagner import AdamInTanhSpace
from blackbox_audit.attacks.gradient.elastic_net import Fista
from blackbox_audit.attacks.gradient.search import InnerOptimizer, _BinarySearchState, _Schedule
from tests.attacks.cases import (
    MINIMUM_NORM_ATTACKS,
    build_linear_case,
    compute_logit_margin,
    get_trained_cnn_case,
    get_trained_mlp_case,
    is_adversarial,
)

parametrize_attack = pytest.mark.parametrize("attack", MINIMUM_NORM_ATTACKS.values(), ids=MINIMUM_NORM_ATTACKS)
parametrize_targeted = pytest.mark.parametrize("targeted", [False, True], ids=["untargeted", "targeted"])


def compute_l2_distance(perturbation):
    return perturbation.flatten(1).norm(dim=1)


def compute_elastic_net_distance(perturbation):
    return compute_l2_distance(perturbation) ** 2 + 0.01 * perturbation.flatten(1).abs().sum(1)


def build_scalar(value):
    return torch.tensor(float(value)).view(1, 1, 1, 1)


def compute_boundary_distance(model, images, labels):
    logits, weight = model(images), model[1].weight
    distances = (logits.gather(1, labels[:, None]) - logits) / (weight[labels, None] - weight).norm(dim=2)
    return distances.nan_to_num(math.inf).amin(1)


def build_case_with_margin():
    """Return images that Adam's first step, 0.005 per pixel for any constant, does not move across the boundary."""
    model, images, labels = build_linear_case(num_classes=2, image_count=16)
    has_margin = compute_boundary_distance(model, images, labels) > 0.05
    return model, images[has_margin], labels[has_margin]


def test_warm_search_rescales_an_excessive_perturbation():
    model, images, labels = build_linear_case(num_classes=2)
    result = attacks.cw(model, images, labels, search_steps=1, steps=10, initial_constant=100, step_size=0.2)
    assert (compute_logit_margin(model, result, labels) < 0).all()
    assert compute_logit_margin(model, result, labels).min() > -0.01


@pytest.mark.parametrize("warm_start", [True, False])
@pytest.mark.parametrize("initial_constant", [1e-5, 100])
def test_cw_finds_the_nearest_boundary_of_a_linear_model(initial_constant, warm_start):
    model, images, labels = build_case_with_margin()
    result = attacks.cw(model, images, labels, steps=300, initial_constant=initial_constant, warm_start=warm_start)
    distance_ratio = compute_l2_distance(result - images) / compute_boundary_distance(model, images, labels)
    assert 1 <= distance_ratio.min() <= distance_ratio.max() <= 1.1


def test_cw_fails_without_binary_search_if_the_initial_constant_is_too_small():
    model, images, labels = build_case_with_margin()
    assert torch.equal(attacks.cw(model, images, labels, search_steps=1, initial_constant=1e-5), images)


def test_cw_updates_match_torch_adam():
    model, clean_images, labels = build_linear_case(image_count=1)
    criterion, optimizer = MarginCriterion(model, targeted=False, confidence=50), AdamInTanhSpace(0.01)
    state = optimizer.create_state(clean_images)
    tanh_variable = torch.atanh((2 * clean_images - 1) * 0.999999).requires_grad_()
    adam = torch.optim.Adam([tanh_variable], 0.01)
    for iteration in range(5):
        optimizer.update_state(state, build_scalar(iteration), criterion, clean_images, labels, build_scalar(0.01))
        image = (tanh_variable.tanh() + 1) / 2
        logits = model(image)[0]
        margin = logits[labels[0]] - logits[torch.arange(4) != labels[0]].max()
        adam.zero_grad()
        ((image - clean_images).square().sum() + 0.01 * margin).backward()
        adam.step()
    torch.testing.assert_close(state["tanh_variable"], tanh_variable.detach())


def test_ead_steps_and_shrinkage_match_the_formulas():
    slopes, pixels, constant, beta, steps = [-3.0, 2.0, 0.05, -40.0], [0.5, 0.5, 0.5, 0.9], 2.0, 0.02, 5
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2, bias=False)).requires_grad_(False)
    model[1].weight.copy_(torch.tensor([slopes, [0] * 4]))
    clean_images, optimizer = torch.tensor(pixels).view(1, 1, 2, 2), Fista(0.1, beta, steps)
    state, criterion = optimizer.create_state(clean_images), MarginCriterion(model, targeted=False, confidence=1000)
    iterates, extrapolated_points = list(pixels), list(pixels)
    for iteration in range(steps):
        image, _ = optimizer.update_state(
            state, build_scalar(iteration), criterion, clean_images, torch.tensor([0]), build_scalar(constant)
        )
        for pixel_index, clean_pixel in enumerate(pixels):
            gradient = 2 * (extrapolated_points[pixel_index] - clean_pixel) + constant * slopes[pixel_index]
            updated_pixel = extrapolated_points[pixel_index] - 0.1 * (1 - iteration / steps) ** 0.5 * gradient
            if updated_pixel - clean_pixel > beta:
                next_iterate = min(updated_pixel - beta, 1)
            elif updated_pixel - clean_pixel < -beta:
                next_iterate = max(updated_pixel + beta, 0)
            else:
                next_iterate = clean_pixel
            momentum = iteration / (iteration + 3) * (next_iterate - iterates[pixel_index])
            iterates[pixel_index], extrapolated_points[pixel_index] = next_iterate, next_iterate + momentum
        assert image.flatten().tolist() == pytest.approx(iterates, abs=1e-3)
    assert iterates[2] == 0.5


@parametrize_targeted
@pytest.mark.parametrize("warm_start", [True, False])
@pytest.mark.parametrize("search_steps", [2, 7])
def test_ead_result_is_unchanged_by_skipping_ineffective_constants(search_steps, warm_start, targeted, monkeypatch):
    model, images, labels = build_linear_case()
    labels, calls = labels.roll(1), []  # some images are already adversarial
    model.register_forward_hook(lambda *_: calls.append(None))
    options = {"targeted": targeted, "warm_start": warm_start, "initial_constant": 0.01}
    result_with_skipping, call_count_with_skipping = (
        attacks.ead(model, images, labels, search_steps, 60, **options),
        len(calls),
    )
    monkeypatch.setattr(Fista, "compute_min_effective_constant", InnerOptimizer.compute_min_effective_constant)
    torch.testing.assert_close(result_with_skipping, attacks.ead(model, images, labels, search_steps, 60, **options))
    assert call_count_with_skipping < len(calls) - call_count_with_skipping


def test_larger_beta_yields_a_sparser_perturbation():
    model, images, labels = get_trained_mlp_case()
    images, labels = images[:8], labels[:8]
    results = [attacks.ead(model, images, labels, steps=100, beta=beta) for beta in (1e-4, 1e-2)]
    assert all(is_adversarial(model, result, labels, targeted=False).all() for result in results)
    dense_counts, sparse_counts = ((result != images).sum((1, 2, 3)) for result in results)
    assert (sparse_counts < dense_counts).all()
    assert sparse_counts.sum() < 0.6 * dense_counts.sum()


@parametrize_attack
@parametrize_targeted
def test_logit_margin_is_at_least_the_confidence(attack, targeted):
    model, images, labels = build_linear_case(num_classes=3)
    labels = (labels + targeted) % 3
    result = attack(model, images, labels, targeted=targeted, confidence=2)
    margin = compute_logit_margin(model, result, labels) * (1 if targeted else -1)
    assert 2 <= margin.min() <= margin.max() <= 2.5


@parametrize_attack
def test_targeted_attack_returns_the_clean_image_if_only_a_third_class_is_reachable(attack):
    # As the pixel grows, class 1 exceeds class 0 at 0.6. The target, class 2, grows too but stays below class 1.
    model = nn.Sequential(nn.Flatten(), nn.Linear(1, 3)).requires_grad_(False)
    model[1].weight.copy_(torch.tensor([[0.0], [10], [11]]))
    model[1].bias.copy_(torch.tensor([0, -6, -7.5]))
    images = torch.full((1, 1, 1, 1), 0.5)
    assert model(attack(model, images, torch.tensor([0]))).argmax() == 1
    assert torch.equal(attack(model, images, torch.tensor([2]), targeted=True), images)


@parametrize_attack
@parametrize_targeted
def test_under_autocast_success_is_decided_in_float32(attack, targeted):
    model, images, labels = get_trained_mlp_case()
    images, labels = images[:32], (labels[:32] + targeted) % 10
    float32_result = attack(model, images, labels, targeted=targeted, search_steps=4)
    with torch.autocast("cpu", torch.bfloat16):
        autocast_result = attack(model, images, labels, targeted=targeted, search_steps=4)
    assert is_adversarial(model, autocast_result, labels, targeted).all()
    assert (
        compute_l2_distance(autocast_result - images).mean()
        <= 1.03 * compute_l2_distance(float32_result - images).mean()
    )


@parametrize_attack
@pytest.mark.parametrize("warm_start", [True, False])
def test_under_autocast_the_logit_margin_is_minimal(attack, warm_start):
    model, images, labels = build_linear_case()
    with torch.autocast("cpu", torch.bfloat16):
        result = attack(model, images, labels, steps=100, warm_start=warm_start)
    assert (
        -0.003
        < compute_logit_margin(model, result, labels).min()
        <= compute_logit_margin(model, result, labels).max()
        < 0
    )


@parametrize_attack
def test_success_only_under_autocast_is_discarded(attack):
    class AutocastDependentModel(nn.Module):
        def forward(self, images):
            other_logit = images.flatten(1).sum(1) - (2.1 if torch.is_autocast_enabled("cpu") else 10)
            return torch.stack([torch.zeros_like(other_logit), other_logit], 1)

    images = torch.full((1, 1, 2, 2), 0.5)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(attack(AutocastDependentModel(), images, torch.tensor([0])), images)


@parametrize_attack
def test_successes_persist_with_torch_kernels_at_any_batch_size(attack):
    model, images, labels = get_trained_cnn_case()
    result = attack(model, images[:6], labels[:6], search_steps=2, steps=60)
    is_perturbed = (result != images[:6]).any((1, 2, 3))
    assert is_perturbed.sum() >= 4
    assert torch.equal(is_adversarial(model, result, labels[:6], targeted=False), is_perturbed)
    assert torch.equal(torch.cat([model(image[None]) for image in result]).argmax(1) != labels[:6], is_perturbed)


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(
    attack=st.sampled_from([attacks.cw, attacks.ead]),
    search_steps=st.integers(1, 3),
    steps=st.integers(1, 25),
    initial_constant=st.floats(0, 1000),
    targeted=st.booleans(),
    warm_start=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_each_result_is_adversarial_or_the_clean_image(attack, search_steps, steps, targeted, seed, **options):
    model, images, labels = build_linear_case(image_count=4, seed=seed)
    images, passes = (6 * images - 2.5).clamp(0, 1), []
    model.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].requires_grad))
    result = attack(model, images, labels, search_steps, steps, targeted=targeted, **options)
    assert sum(passes) <= search_steps * steps + (attack is attacks.ead)  # one more for the minimum effective constant
    assert 0 <= result.min() <= result.max() <= 1
    assert (is_adversarial(model, result, labels, targeted) | (result == images).all((1, 2, 3))).all()


@pytest.mark.parametrize("warm_start", [True, False])
def test_only_the_cold_search_restarts_from_the_clean_image(warm_start):
    model, images, labels = build_linear_case(image_count=1)
    is_clean_input = []
    model.register_forward_pre_hook(
        lambda _, inputs: is_clean_input.append(torch.allclose(inputs[0], images, atol=1e-5))
    )
    attacks.cw(model, images, labels, search_steps=3, steps=20, initial_constant=10, warm_start=warm_start)
    assert sum(is_clean_input) == (1 if warm_start else 3)


@parametrize_attack
@pytest.mark.parametrize("parameter", ["search_steps", "steps", "initial_constant", "step_size", "confidence"])
def test_rejects_a_negative_parameter(attack, parameter):
    with pytest.raises(ValueError, match=f"^{parameter} "):
        attack(*build_linear_case(), **{parameter: -1})


@parametrize_targeted
@pytest.mark.parametrize(
    ("attack", "reference_attack", "compute_distance"),
    [
        (attacks.cw, foolbox.attacks.L2CarliniWagnerAttack(9, 300, stepsize=0.01), compute_l2_distance),
        (
            attacks.ead,
            foolbox.attacks.EADAttack(9, 300, initial_stepsize=0.01, regularization=0.01),
            compute_elastic_net_distance,
        ),
    ],
    ids=["cw", "ead"],
)
def test_matches_foolbox_in_success_and_distance(attack, reference_attack, compute_distance, targeted):
    model, images, labels = get_trained_mlp_case()
    images, labels = images[:16], (labels[:16] + 3 * targeted) % 10
    criterion = foolbox.TargetedMisclassification(labels) if targeted else foolbox.Misclassification(labels)
    expected = reference_attack.run(foolbox.PyTorchModel(model, (0, 1), device="cpu"), images, criterion)
    assert is_adversarial(model, expected, labels, targeted).all()
    assert expected.any((1, 2, 3)).all()  # foolbox marks a failure with a black image
    for warm_start in True, False:
        result = attack(model, images, labels, 9, 300, targeted=targeted, warm_start=warm_start)
        assert is_adversarial(model, result, labels, targeted).all()
        assert compute_distance(result - images).median() <= 1.03 * compute_distance(expected - images).median()


@pytest.mark.parametrize("optimizer", [AdamInTanhSpace(0.01), Fista(0.01, 0.01, 100)], ids=["cw", "ead"])
def test_step_does_not_synchronize_with_the_device(optimizer, monkeypatch):
    # Meta tensors have no values, so any read raises. They do not support autocast.
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    model, images, labels = (value.to("meta") for value in build_linear_case())
    schedule = _Schedule(9, 100, True, 10, 0.998, 2)
    search_state = _BinarySearchState(optimizer, MarginCriterion(model, False, 0), schedule, images, labels, 1.0)
    search_state.run_iteration()
    search_state.check_progress()
    assert search_state.best_example.shape == images.shape


@pytest.mark.cuda
@parametrize_attack
def test_final_verification_on_cuda_disables_tf32(attack):
    model, images, labels = (value.cuda() for value in build_linear_case())
    backends, precisions = (torch.backends.cudnn.conv, torch.backends.cuda.matmul), []
    model.register_forward_hook(lambda *_: precisions.append([backend.fp32_precision for backend in backends]))
    with torch.backends.flags(fp32_precision="tf32"):
        attack(model, images, labels)
    assert (precisions[0], precisions[-1]) == (["tf32", "tf32"], ["ieee", "ieee"])
