from functools import partial

import foolbox
import pytest
import torch
from foolbox.attacks.gradient_descent_base import normalize_lp_norms
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from blackbox_audit import attacks
from tests.attacks.cases import BOUNDED_ATTACKS, build_linear_case, get_trained_cnn_case, is_adversarial, use_seed

ITERATIVE_ATTACKS = [attacks.ifgsm, attacks.pgd, attacks.mim]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    attack=st.sampled_from([attacks.fgsm, *ITERATIVE_ATTACKS]),
    eps=st.floats(0, 1),
    step_size=st.floats(0, 1),
    steps=st.integers(0, 8),
    targeted=st.booleans(),
    shape=st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(1, 6), st.integers(1, 6)),
    seed=st.integers(0, 1000),
)
def test_result_is_within_eps_and_the_unit_range(attack, eps, step_size, steps, targeted, shape, seed):
    with use_seed(seed):
        images = (1.4 * torch.rand(shape) - 0.2).clamp(0, 1)
        model = nn.Sequential(nn.Flatten(), nn.Linear(images[0].numel(), 8), nn.Tanh(), nn.Linear(8, 3))
        labels = torch.randint(3, shape[:1])
    schedule = () if attack is attacks.fgsm else (step_size, steps)
    result = attack(model, images, labels, eps, *schedule, targeted=targeted)
    assert 0 <= result.min() <= result.max() <= 1
    assert (result - images).abs().max() <= eps + 1e-6


@pytest.mark.parametrize("attack", ITERATIVE_ATTACKS)
@pytest.mark.parametrize("eps", [0, 0.05, 0.1])
def test_steps_exceeding_eps_are_projected_onto_the_ball(attack, eps):
    model, images, labels = build_linear_case()
    result = attack(model, images, labels, eps, step_size=0.04, steps=20)
    assert (result - images).abs().amax((1, 2, 3)).tolist() == pytest.approx([eps] * 8, abs=1e-6)


@pytest.mark.parametrize("attack", BOUNDED_ATTACKS.values(), ids=BOUNDED_ATTACKS)
def test_zero_eps_returns_the_images(attack):
    model, images, labels = build_linear_case()
    assert torch.equal(attack(model, images, labels, eps=0), images)


@pytest.mark.parametrize("attack", BOUNDED_ATTACKS.values(), ids=BOUNDED_ATTACKS)
@pytest.mark.parametrize("eps", [-0.1, torch.nan, torch.inf, "8/255"])
def test_rejects_invalid_eps(attack, eps):
    with pytest.raises(ValueError, match="eps"):
        attack(*build_linear_case(), eps=eps)


def test_pgd_random_start_is_uniform_and_determined_by_the_generator():
    model, images, labels = build_linear_case(image_count=200)

    def sample_random_start(seed, radius):
        generator = torch.Generator().manual_seed(seed)
        return attacks.pgd(model, images, labels, 0.2, steps=0, random_start=radius, generator=generator) - images

    quartiles = sample_random_start(0, 0.1).quantile(torch.linspace(0, 1, 5))
    assert quartiles.tolist() == pytest.approx([-0.1, -0.05, 0, 0.05, 0.1], abs=0.004)
    assert sample_random_start(0, 0.9).abs().max() == pytest.approx(0.2)
    assert torch.equal(sample_random_start(0, 0.1), sample_random_start(0, 0.1))
    assert not torch.equal(sample_random_start(0, 0.1), sample_random_start(1, 0.1))


class QuadraticModel(nn.Module):
    """For label 0, the loss is maximal at the point (0.57, 0.9), so its gradient is parallel to that point minus x."""

    def forward(self, images):
        squared_distance = (images.flatten(1) - torch.tensor([0.57, 0.9])).square().sum(1)
        return torch.stack([squared_distance, torch.zeros_like(squared_distance)], 1)


@pytest.mark.parametrize(("decay", "first_pixel"), [(1, [0.6, 0.7, 0.6]), (0, [0.6, 0.5, 0.6])])
def test_mim_matches_the_analytic_trace(decay, first_pixel):
    # From (0.5, 0.5) the normalized gradients' first components are 0.07/0.47, -0.03/0.33 and -0.13/0.33, whose
    # cumulative sums are 0.149, 0.058 and -0.336. Summed signs would give 1, 0, -1 instead.
    images, labels = torch.full((1, 1, 1, 2), 0.5), torch.tensor([0])
    trace = torch.cat(
        [attacks.mim(QuadraticModel(), images, labels, 1, 0.1, steps, decay=decay) for steps in (1, 2, 3)]
    )
    torch.testing.assert_close(trace.view(3, 2).T, torch.tensor([first_pixel, [0.6, 0.7, 0.8]]))


def test_mim_equals_ifgsm_only_with_zero_decay():
    model, images, labels = get_trained_cnn_case()
    case = model, images[:2], labels[:2], 0.1
    assert torch.equal(attacks.mim(*case, decay=0), attacks.ifgsm(*case))
    assert not torch.equal(attacks.mim(*case, decay=1), attacks.ifgsm(*case))


class FoolboxMim(foolbox.attacks.LinfMomentumIterativeFastGradientMethod):
    """foolbox sums the gradients' signs. Dong et al. sum the gradients divided by their L1 norms."""

    def normalize(self, gradients, *, x, bounds):
        return normalize_lp_norms(gradients, p=1)


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize(
    ("attack", "reference_attack"),
    [
        (attacks.fgsm, foolbox.attacks.LinfBasicIterativeAttack(rel_stepsize=1, steps=1)),
        (attacks.ifgsm, foolbox.attacks.LinfBasicIterativeAttack(rel_stepsize=0.1, steps=10)),
        (attacks.mim, FoolboxMim(rel_stepsize=0.1, steps=10)),
        (partial(attacks.mim, steps=30), FoolboxMim(rel_stepsize=0.1, steps=30)),
    ],
    ids=["fgsm", "ifgsm", "mim", "long mim"],
)
def test_matches_foolbox_on_99_percent_of_pixels(attack, reference_attack, targeted):
    model, images, labels = get_trained_cnn_case()
    images, labels = images[:24], (labels[:24] + 3 * targeted) % 10
    criterion = foolbox.TargetedMisclassification(labels) if targeted else foolbox.Misclassification(labels)
    expected = reference_attack.run(foolbox.PyTorchModel(model, (0, 1), device="cpu"), images, criterion, epsilon=0.15)
    result = attack(model, images, labels, 0.15, targeted=targeted)
    assert ((result - expected).abs() < 1e-5).float().mean() >= 0.99


@pytest.mark.cuda
@pytest.mark.parametrize("attack", ITERATIVE_ATTACKS)
def test_steps_do_not_synchronize_with_cuda(attack):
    model, images, labels = build_linear_case()
    # Input validation and the first pass, which infers the score format, may synchronize.
    modes = iter(["default"])
    model.cuda().register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode(next(modes, "error")))
    try:
        result = attack(model, images.cuda(), labels.cuda(), 0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(result.cpu(), images)


@pytest.mark.parametrize("attack", BOUNDED_ATTACKS.values(), ids=BOUNDED_ATTACKS)
def test_eps_on_the_8_bit_scale_suggests_the_fraction(attack):
    with pytest.raises(ValueError, match=r"^eps .* 8/255"):
        attack(*build_linear_case(), eps=8)


@pytest.mark.parametrize("attack", BOUNDED_ATTACKS.values(), ids=BOUNDED_ATTACKS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_result_is_within_eps(attack, dtype):
    model, images, labels = build_linear_case()
    images, eps = images.to(dtype), 2 / 255
    distance = (attack(model.to(dtype), images, labels, eps=eps).double() - images.double()).abs().max()
    assert eps - torch.finfo(dtype).eps / 2 <= distance <= eps


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize(
    ("options", "tolerance"), [({"random_start": 0}, 1e-5), ({"step_size": 2, "steps": 20}, 1e-5), ({}, 0.05)]
)
def test_l2_pgd_matches_the_closed_form_on_a_linear_model(options, tolerance, targeted):
    model, images, labels = build_linear_case(num_classes=2, size=40)
    weight, eps = model[1].weight.mul_(0.02), 1.5
    model[1].bias.mul_(0.02)
    direction = weight[1 - labels] - weight[labels]
    expected = images + eps * (direction / direction.norm(dim=1, keepdim=True)).view_as(images)
    assert 0 < expected.min() < expected.max() < 1
    result = attacks.pgd(
        model, images, 1 - labels if targeted else labels, eps, norm="l2", targeted=targeted, **options
    )
    assert (result - images).flatten(1).norm(dim=1).max() <= eps + 1e-5
    torch.testing.assert_close(result, expected, atol=tolerance, rtol=0)


def test_pgd_rejects_an_unknown_norm():
    with pytest.raises(ValueError, match="linf, l2"):
        attacks.pgd(*build_linear_case(), 0.1, norm="l1")


@pytest.mark.parametrize("attack", BOUNDED_ATTACKS.values(), ids=BOUNDED_ATTACKS)
@pytest.mark.parametrize("targeted", [False, True])
def test_success_is_unchanged_by_scaling_the_logits_by_1000(attack, targeted):
    model, images, labels = build_linear_case(num_classes=3)
    labels = (labels + targeted) % 3
    assert is_adversarial(model, attack(model, images, labels, targeted=targeted), labels, targeted).all()
    for parameter in model.parameters():
        parameter.mul_(1000)
    assert is_adversarial(model, attack(model, images, labels, targeted=targeted), labels, targeted).all()
