import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import conv2d

from blackbox_audit.models.synthetic import SyntheticCNN
from blackbox_audit.torch_utils.gradients import bind_model, compute_input_gradient, compute_logits
from blackbox_audit.torch_utils.kernels import FrozenWinogradKernel, KernelCache, is_winograd_faster
from blackbox_audit.torch_utils.layers import FastConv2d
from blackbox_audit.torch_utils.model_outputs import ScoreFormat
from blackbox_audit.torch_utils.winograd import WinogradKernel
from tests.attacks.cases import get_trained_cnn_case, use_seed


def build_pair_strategy(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def compute_float64_reference(inputs, weight, bias=None, **geometry):
    """Return torch's output, a random output gradient and the corresponding input gradient."""
    inputs = inputs.double().requires_grad_()
    output = conv2d(inputs, weight.double(), None if bias is None else bias.double(), **geometry)
    output_gradient = torch.randn(output.shape)
    output.backward(output_gradient.double())
    return output.detach().float(), output_gradient, inputs.grad.float()


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 9), st.integers(3, 14), st.integers(3, 14)),
    filter_count=st.integers(1, 9),
    padding=build_pair_strategy(0, 2),
)
def test_winograd_matches_the_float64_convolution_and_its_transpose(shape, filter_count, padding):
    with use_seed():
        inputs, weight = torch.randn(shape), torch.randn(filter_count, shape[1], 3, 3)
        output, output_gradient, input_gradient = compute_float64_reference(inputs, weight, padding=padding)
    winograd_kernel = WinogradKernel(weight, *shape[2:], padding)
    torch.testing.assert_close(winograd_kernel.forward(inputs, None), output, atol=1e-4, rtol=0)
    torch.testing.assert_close(winograd_kernel.backward(output_gradient)[0], input_gradient, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("channels", "max_size", "min_stride"), [(3, 12, 2), (5, 2, 1)], ids=["strided", "dense"])
@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(data=st.data(), kernel_size=build_pair_strategy(3, 7), padding=build_pair_strategy(0, 3))
def test_frozen_kernel_matches_the_float64_convolution(channels, max_size, min_stride, data, kernel_size, padding):
    size, stride = data.draw(build_pair_strategy(1, max_size)), (data.draw(st.integers(min_stride, 4)),) * 2
    assume(all(size[axis] + 2 * padding[axis] >= kernel_size[axis] for axis in (0, 1)))
    with use_seed():
        inputs, weight, bias = torch.randn(2, channels, *size), torch.randn(4, channels, *kernel_size), torch.randn(4)
        output, output_gradient, input_gradient = compute_float64_reference(
            inputs, weight, bias, stride=stride, padding=padding
        )
    kernel = KernelCache().select_kernel(inputs, weight, stride, padding)
    torch.testing.assert_close(kernel.forward(inputs, bias, approximate=False), output, atol=1e-4, rtol=0)
    torch.testing.assert_close(kernel.backward(output_gradient), input_gradient, atol=1e-4, rtol=0)


@pytest.mark.parametrize("approximate", [False, True])
def test_gradient_signs_match_torch_on_constant_backgrounds(approximate):
    model, images, _ = get_trained_cnn_case()
    expected = compute_input_gradient(model, images[:16], lambda logits: logits[:, 0])
    with bind_model(model, model, ScoreFormat(), cache := KernelCache()):
        actual = compute_input_gradient(model, images[:16], lambda logits: logits[:, 0], approximate)
    assert sum(isinstance(kernel, FrozenWinogradKernel) for kernel in cache.values()) == 3
    assert (actual.sign() == expected.sign()).float().mean() > 0.9995


def test_fast_conv2d_has_the_state_dict_and_initialization_of_conv2d():
    states = []
    for layer_class in FastConv2d, nn.Conv2d:
        with use_seed():
            states.append((layer_class(4, 5, 3).state_dict(), torch.get_rng_state()))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_trainable_weights_bypass_the_frozen_kernels():
    model = nn.Sequential(FastConv2d(32, 32, 3), nn.Flatten()).eval()
    with bind_model(model, model, ScoreFormat(), cache := KernelCache()):
        compute_logits(model, torch.ones(32, 32, 12, 12)).sum().backward()
    assert not cache
    assert (model[0].weight.grad == 3200).all()


def test_training_gradients_match_torch():
    with use_seed():
        model, images = SyntheticCNN((3, 28, 28), 10, width=32), torch.rand(4, 3, 28, 28)
    model.layers[13].p = 0  # Without dropout, eval mode differs from train mode only in the kernels.
    losses = [model.train(training)(images).square().mean() for training in (True, False)]
    pairs = list(zip(*(torch.autograd.grad(loss, model.parameters()) for loss in losses), strict=True))
    assert all((actual - expected).norm() < 2e-3 * expected.norm() for actual, expected in pairs)
    assert not all(torch.equal(*pair) for pair in pairs)


def test_training_under_autocast_uses_the_autocast_dtype():
    with torch.autocast("cpu", torch.bfloat16):
        assert FastConv2d(32, 32, 3)(torch.ones(4, 32, 8, 8)).dtype == torch.bfloat16


@settings(derandomize=True, deadline=None, max_examples=20, database=None)
@given(signs=st.lists(st.sampled_from([0, 0, 1, -1]), min_size=1, max_size=8))
def test_skipping_zero_gradients_does_not_affect_other_images(signs):
    """A gradient of constant sign has zero as its maximum or minimum, and must not be skipped."""
    with use_seed():
        weight, inputs = torch.randn(5, 4, 3, 3), torch.rand(len(signs), 4, 8, 10, requires_grad=True)
        gradient = torch.randn(len(signs), 5, 6, 8).relu() * torch.tensor(signs).view(-1, 1, 1, 1)
    actual = FrozenWinogradKernel(weight, inputs.shape[2:], (1, 1), (0, 0)).backward(gradient)
    torch.testing.assert_close(
        actual, torch.autograd.grad(conv2d(inputs, weight), inputs, gradient)[0], atol=1e-4, rtol=0
    )
    assert not actual[torch.tensor(signs) == 0].any()


def test_winograd_requires_full_precision_matrix_products():
    arguments = torch.empty(8, 32, 16, 16), torch.empty(32, 32, 3, 3), (1, 1)
    assert is_winograd_faster(*arguments)
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        assert not is_winograd_faster(*arguments)
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"
