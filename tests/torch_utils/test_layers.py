import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blackbox_audit.torch_utils.layers import Elu, InPlaceReLU6, MaxPool2x2


@settings(derandomize=True, deadline=None, database=None)
@given(shape=st.tuples(st.integers(0, 3), st.integers(1, 5), st.integers(2, 9), st.integers(2, 9)))
def test_max_pool_2x2_matches_torch_with_and_without_gradient(shape):
    inputs = torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(0)).float()  # full of ties
    assert torch.equal(MaxPool2x2()(inputs), torch.max_pool2d(inputs, 2))
    inputs.requires_grad_()
    gradients = [
        torch.autograd.grad(pooled_outputs.sum(), inputs)[0]
        for pooled_outputs in (MaxPool2x2()(inputs), torch.max_pool2d(inputs, 2))
    ]
    assert torch.equal(*gradients)


@pytest.mark.parametrize(("dtype", "relative_tolerance"), [(torch.float32, 0), (torch.bfloat16, 2**-8)])
def test_elu_and_its_gradient_match_torch(dtype, relative_tolerance):
    magnitudes = torch.logspace(-12, 6, 2000)
    values = (
        torch.cat([-magnitudes, magnitudes, torch.tensor([0, torch.inf, -torch.inf, torch.nan])])
        .to(dtype)
        .requires_grad_()
    )
    float64_values = values.detach().double().requires_grad_()
    weights = torch.randn(len(values), generator=torch.Generator().manual_seed(0)).clamp(-1, 1).to(dtype)
    actual, expected = Elu()(values), torch.nn.functional.elu(float64_values)
    assert actual.dtype == dtype
    torch.testing.assert_close(actual.double(), expected, rtol=relative_tolerance, atol=1e-7, equal_nan=True)
    actual.backward(weights)
    expected.backward(weights.double())
    torch.testing.assert_close(
        values.grad[:-1].double(), float64_values.grad[:-1], rtol=0, atol=2 * relative_tolerance + 2e-7
    )


def test_in_place_relu6_and_its_gradient_match_torch():
    values = torch.arange(-2, 8, 0.25).requires_grad_()  # includes both kinks
    actual, expected = InPlaceReLU6()(values.clone()), torch.nn.functional.relu6(values)
    assert torch.equal(actual, expected)
    assert torch.equal(*(torch.autograd.grad(outputs, values, values + 3)[0] for outputs in (actual, expected)))
