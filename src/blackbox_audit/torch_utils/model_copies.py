"""Private, optimized copies of a model, verified against the original."""

import logging
import math
from copy import deepcopy

import torch
from torch import Tensor, nn

from blackbox_audit.torch_utils.backends import use_full_float32
from blackbox_audit.torch_utils.gradients import bind_model, compute_logits
from blackbox_audit.torch_utils.kernels import MIN_BATCH_PIXELS, KernelCache
from blackbox_audit.torch_utils.layer_rewriting import rewrite_layers
from blackbox_audit.torch_utils.model_outputs import ScoreFormat

logger = logging.getLogger(__name__)

# Both are relative errors in L2 norm. The gradient's is larger because rounding flips a few ReLUs at their kink.
_LOGIT_TOLERANCE = 1e-4
_GRADIENT_TOLERANCE = 5e-2


def create_optimized_copies(
    model: nn.Module, images: Tensor, kernel_cache: KernelCache, copy_count: int
) -> list[nn.Module]:
    """Return `copy_count` faster copies of the frozen CPU `model`, or none if they do not reproduce the original.

    The logits and the input gradient are compared on the first few `images`.
    """
    if _has_callbacks(model):
        return []
    with torch.random.fork_rng([]), use_full_float32(torch.device("cpu")):
        try:
            model_copy = _rewrite_and_verify_model(model, _build_probe_batch(images), kernel_cache)
            if model_copy is not None:
                return [model_copy, *(_copy_with_shared_parameters(model_copy) for _ in range(copy_count - 1))]
        except Exception:  # An error of the original model recurs when the caller falls back to it.
            logger.debug("Using the original model, because preparing its copy failed.", exc_info=True)
    return []


def _copy_with_shared_parameters(model: nn.Module) -> nn.Module:
    memo: dict[int, Tensor] = {id(parameter): parameter for parameter in model.parameters()}
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # a stored activation, which deepcopy rejects
                memo[id(value)] = value.detach().clone()
    return deepcopy(model, memo)


def _has_callbacks(model: nn.Module) -> bool:
    """Detect hooks and closures, which `deepcopy` shares and which may therefore refer to the original's state."""
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, dict):  # torch stores hooks in dictionaries
                if any(callable(entry) and not isinstance(entry, nn.Module) for entry in value.values()):
                    return True
            elif any(getattr(entry, "__closure__", None) for entry in (value if isinstance(value, list) else [value])):
                return True
    return False


def _build_probe_batch(images: Tensor) -> Tensor:
    """Return enough images to enable the kernels, and a constant one, whose ties expose comparisons of activations."""
    samples = images[: math.ceil(MIN_BATCH_PIXELS / images.shape[2:].numel())].detach().to("cpu", torch.float32)
    return torch.cat([samples, torch.full_like(samples[:1], 0.25)])


def _rewrite_and_verify_model(model: nn.Module, probe_images: Tensor, kernel_cache: KernelCache) -> nn.Module | None:
    rng_state = torch.get_rng_state()
    expected = _evaluate_probe(model, probe_images, kernel_cache=None)
    if not torch.equal(rng_state, torch.get_rng_state()):  # Threads would draw in a nondeterministic order.
        return None
    model_copy = nn.Sequential(_copy_with_shared_parameters(model))
    convolutions = rewrite_layers(model_copy, probe_images[:1])
    for approximate in (True, False) if convolutions else (False,):
        for convolution in convolutions:
            convolution.allow_approximation = approximate
        logits, gradient = _evaluate_probe(model_copy, probe_images, kernel_cache, approximate)
        if _is_close(logits, expected[0], _LOGIT_TOLERANCE) and _is_close(gradient, expected[1], _GRADIENT_TOLERANCE):
            return model_copy
    return None


def _evaluate_probe(
    model: nn.Module, probe_images: Tensor, kernel_cache: KernelCache | None, approximate: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the logits and a vector-Jacobian product. The latter omits the constant image, where it is ambiguous."""
    images = probe_images.clone().requires_grad_()
    with bind_model(model, model, ScoreFormat(is_probability=False), kernel_cache):
        logits = compute_logits(model, images, approximate)
        cotangent = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
        (gradient,) = torch.autograd.grad((logits * cotangent).sum(), images)  # grad_outputs would import sympy.
    return logits.detach(), gradient[:-1]


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((actual - expected).norm() <= tolerance * expected.norm())
