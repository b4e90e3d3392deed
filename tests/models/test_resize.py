import pytest
import torch
from torch.nn.functional import interpolate

from blackbox_audit.models.resize import BicubicResize

SIZE_PAIRS = [((28, 28), (32, 32)), ((32, 32), (24, 24)), ((17, 40), (104, 40))]


def compute_output_and_gradient(function, images):
    images = images.clone().requires_grad_()
    output = function(images)
    return output.detach(), torch.autograd.grad(output.square().sum(), images)[0]


@pytest.mark.parametrize(("input_size", "output_size"), SIZE_PAIRS)
def test_matrix_products_match_interpolate_under_autocast(input_size, output_size):
    images = torch.rand(2, 3, *input_size, generator=torch.Generator().manual_seed(0))
    resize = torch.autocast("cpu", torch.bfloat16)(BicubicResize(input_size, output_size).apply_matrices)
    expected = compute_output_and_gradient(
        lambda batch: interpolate(batch, output_size, mode="bicubic", align_corners=True), images
    )
    torch.testing.assert_close(compute_output_and_gradient(resize, images), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.cuda
@pytest.mark.parametrize(("input_size", "output_size"), SIZE_PAIRS)
def test_cuda_gradient_is_deterministic_and_matches_cpu(input_size, output_size):
    images, resize = torch.rand(64, 3, *input_size), BicubicResize(input_size, output_size)
    expected = compute_output_and_gradient(resize, images)
    first_result, second_result = (compute_output_and_gradient(resize.cuda(), images.cuda()) for _ in range(2))
    torch.testing.assert_close(first_result, second_result, rtol=0, atol=0)
    torch.testing.assert_close(first_result, expected, rtol=1e-4, atol=1e-4, check_device=False)
