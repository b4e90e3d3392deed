"""FGSM, IFGSM, PGD and MIM: steepest ascent on the loss within the perturbation budget `eps`."""

from functools import partial

import torch
from torch import Tensor, nn

from blackbox_audit.attacks.norms import LINF, Norm, get_norm
from blackbox_audit.attacks.validation import validate_inputs, validate_minimum, validate_pixel_scale
from blackbox_audit.torch_utils.gradients import compute_input_gradient
from blackbox_audit.torch_utils.images import round_toward_reference
from blackbox_audit.torch_utils.runner import ProgressCallback, run_in_batches


def fgsm(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: float,
    *,
    targeted: bool = False,
    progress: ProgressCallback | None = None,
) -> Tensor:
    """The fast gradient sign method (Goodfellow et al., 2015): one step of size `eps`."""
    return _run_bounded_attack(model, images, labels, eps, eps, 1, targeted, progress)


def ifgsm(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: float,
    step_size: float | None = None,
    steps: int = 10,
    *,
    targeted: bool = False,
    progress: ProgressCallback | None = None,
) -> Tensor:
    """Iterative FGSM (Kurakin et al., 2017). `step_size` is a tenth of `eps` unless given."""
    return _run_bounded_attack(model, images, labels, eps, step_size, steps, targeted, progress)


def pgd(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: float,
    step_size: float | None = None,
    steps: int = 10,
    *,
    targeted: bool = False,
    norm: str = "linf",
    random_start: float | None = None,
    generator: torch.Generator | None = None,
    progress: ProgressCallback | None = None,
) -> Tensor:
    """Projected gradient descent (Madry et al., 2018): iterative FGSM from a random point.

    `norm` is "linf" or "l2". The default `step_size` is `eps / 10` for "linf" and `2.5 * eps / steps` for "l2".

    The start is uniform within `random_start` (`eps` unless given) of each image, and is drawn from `generator`, a CPU
    generator. Without one it is drawn from a copy of the global generator, so pass your own for independent restarts.
    """
    return _run_bounded_attack(
        model,
        images,
        labels,
        eps,
        step_size,
        steps,
        targeted,
        progress,
        norm=get_norm(norm),
        start_radius=eps if random_start is None else random_start,
        generator=generator,
    )


def mim(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: float,
    step_size: float | None = None,
    steps: int = 10,
    *,
    targeted: bool = False,
    decay: float = 1.0,
    progress: ProgressCallback | None = None,
) -> Tensor:
    """The momentum iterative method (Dong et al., 2018): iterative FGSM along a decaying sum of past gradients."""
    return _run_bounded_attack(model, images, labels, eps, step_size, steps, targeted, progress, decay=decay)


def _compute_log_odds_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return log((1 - p) / p) for the probability p of each label.

    Its gradient is that of the cross-entropy divided by 1 - p, so it has the same direction but does not vanish when p
    rounds to 1.
    """
    index = labels[:, None]
    return logits.scatter(1, index, -torch.inf).logsumexp(1) - logits.gather(1, index).squeeze(1)


def _run_bounded_attack(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: float,
    step_size: float | None,
    steps: int,
    targeted: bool,
    progress: ProgressCallback | None,
    norm: Norm = LINF,
    decay: float = 0.0,
    start_radius: float = 0.0,
    generator: torch.Generator | None = None,
) -> Tensor:
    validate_inputs(images, labels)
    validate_distances = validate_pixel_scale if norm is LINF else partial(validate_minimum, 0)
    validate_distances(eps=eps, random_start=start_radius)
    validate_minimum(0, steps=steps, decay=decay)
    if step_size is None:
        # An L2 step also has to cancel the random start, so the steps sum to 2.5 eps, as in Madry et al.
        step_size = eps / 10 if norm is LINF else 2.5 * eps / max(steps, 1)
    validate_distances(step_size=step_size)
    signed_step_size = -step_size if targeted else step_size
    # Subsequent steps amplify the rounding of an approximate pass. Momentum damps that, and a random start exceeds it.
    approximate_step_count = steps if start_radius else 10 if decay >= 1 else int(steps == 1)

    def attack_batch(clean_images: Tensor, labels: Tensor, noise: Tensor | float = 0.0) -> Tensor:
        loss_function = partial(_compute_log_odds_loss, labels=labels.long())
        adversarial_images = norm.project_onto_ball(clean_images + noise, clean_images, eps)
        momentum = torch.zeros_like(clean_images)
        for remaining_steps in reversed(range(steps)):
            direction = compute_input_gradient(
                model, adversarial_images, loss_function, remaining_steps < approximate_step_count
            )
            if decay:
                l1_norm = direction.abs().sum((1, 2, 3), keepdim=True).clamp_min(torch.finfo(clean_images.dtype).tiny)
                direction = momentum = decay * momentum + direction / l1_norm
            adversarial_images = adversarial_images.add(norm.compute_step(direction), alpha=signed_step_size)
            adversarial_images = norm.project_onto_ball(adversarial_images, clean_images, eps)
        # Rounding to the nearest half-precision value could exceed eps.
        return round_toward_reference(adversarial_images, clean_images, images.dtype)

    run_attack = partial(run_in_batches, progress=progress, concurrent=True, gradients_per_image=steps)
    if not start_radius:
        return run_attack(attack_batch, model, images, labels)
    with torch.inference_mode(False):  # the result is written to `noise` with autograd enabled
        noise = norm.sample_uniform(images, start_radius, generator or torch.default_generator.clone_state())
    # The result overwrites `noise`, so that working memory does not grow with the image count.
    return run_attack(attack_batch, model, images, labels, noise, out=noise)
