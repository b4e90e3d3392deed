import numpy as np
import pytest
from scipy.fft import dct

from blackbox_audit.torch_utils.dct import build_dct_matrix


@pytest.mark.parametrize("size", [1, 3, 8, 28])
def test_dct_matrix_matches_scipy(size):
    np.testing.assert_allclose(build_dct_matrix(size).numpy(), dct(np.eye(size), norm="ortho", axis=0), atol=1e-12)
