import itertools

import numpy as np
import pytest
import torch
from scipy.fft import dctn, idctn

from blackbox_audit.defenses.block_dct import quantize_blocks


@pytest.mark.parametrize("table_shape", [(), (8, 8), (3, 8, 8), (2, 1, 8, 8), (2, 3, 8, 8)])
def test_quantize_blocks_matches_scipy(table_shape):
    rng = np.random.default_rng(0)
    planes = rng.uniform(0, 255, (2, 3, 16, 24))
    steps = rng.uniform(5, 80, table_shape)
    tables = np.broadcast_to(steps, (2, 3, 8, 8))
    expected = np.empty_like(planes)
    for image, channel, top, left in itertools.product(range(2), range(3), (0, 8), (0, 8, 16)):
        block = np.s_[image, channel, top : top + 8, left : left + 8]
        table = tables[image, channel]
        quantized_coefficients = table * np.round(dctn(planes[block], norm="ortho") / table)
        expected[block] = idctn(quantized_coefficients, norm="ortho")
    result = quantize_blocks(torch.tensor(planes), torch.tensor(steps))
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_quantize_blocks_preserves_dtype(dtype):
    steps = torch.full((8, 8), 40.0, dtype=torch.float64)
    result = quantize_blocks(torch.full((1, 1, 8, 8), 103, dtype=dtype), steps)
    torch.testing.assert_close(result, torch.full((1, 1, 8, 8), 105, dtype=dtype))
