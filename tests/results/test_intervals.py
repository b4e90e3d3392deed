import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

from blackbox_audit.results.intervals import compute_paired_difference, compute_wilson_interval


@settings(derandomize=True, deadline=None)
@given(trial_count=st.integers(1, 5000), rate=st.floats(0, 1))
def test_wilson_interval_matches_scipy(trial_count, rate):
    success_count = round(trial_count * rate)
    assert compute_wilson_interval(success_count, trial_count) == pytest.approx(
        tuple(binomtest(success_count, trial_count).proportion_ci(method="wilson")), abs=1e-12
    )


@pytest.mark.parametrize("probabilities", [(0.5, 0.3, 0.05, 0.15), (0.8, 0.05, 0.05, 0.1), (0.1, 0.1, 0.4, 0.4)])
def test_paired_interval_has_95_percent_coverage(probabilities):
    """`probabilities` are those of: both masks true, only the first, only the second, and neither."""
    samples = np.random.default_rng(0).choice(4, (2000, 200), p=probabilities)
    intervals = np.array([compute_paired_difference(row < 2, row % 2 == 0)[1:] for row in samples])
    true_difference = probabilities[1] - probabilities[2]
    assert 0.935 <= ((intervals[:, 0] <= true_difference) & (true_difference <= intervals[:, 1])).mean() <= 0.975
