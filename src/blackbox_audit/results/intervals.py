"""95% confidence intervals for proportions."""

import math
from statistics import NormalDist

import numpy as np

Z = NormalDist().inv_cdf(0.975)


def compute_wilson_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    """Return Wilson's score interval for `success_count / trial_count`."""
    if trial_count == 0:
        return 0.0, 1.0
    failure_count = trial_count - success_count
    center = (success_count + Z**2 / 2) / (trial_count + Z**2)
    radius = Z * math.sqrt(success_count * failure_count / trial_count + Z**2 / 4) / (trial_count + Z**2)
    return (center - radius if success_count else 0.0), (center + radius if failure_count > 0 else 1.0)


def compute_paired_difference(first_mask: np.ndarray, second_mask: np.ndarray) -> tuple[float, float, float]:
    """Return the difference between the means of two paired boolean arrays, and its lower and upper limits.

    Newcombe's score method (Statistics in Medicine 17, 1998) combines the Wilson intervals using their correlation.
    """
    trial_count = len(first_mask)
    rate_1, rate_2 = float(first_mask.mean()), float(second_mask.mean())
    low_1, high_1 = compute_wilson_interval(int(first_mask.sum()), trial_count)
    low_2, high_2 = compute_wilson_interval(int(second_mask.sum()), trial_count)
    covariance = float((first_mask & second_mask).mean()) - rate_1 * rate_2
    if covariance > 0:  # Continuity correction: identical masks must not give an interval of zero width.
        covariance = max(covariance - 0.5 / trial_count, 0.0)
    std_product = math.sqrt(rate_1 * (1 - rate_1) * rate_2 * (1 - rate_2))
    correlation = covariance / std_product if std_product else 0.0

    def combine_margins(margin_1: float, margin_2: float) -> float:
        return math.sqrt(max(margin_1 * margin_1 - 2 * correlation * margin_1 * margin_2 + margin_2 * margin_2, 0.0))

    difference = rate_1 - rate_2
    return (
        difference,
        difference - combine_margins(rate_1 - low_1, high_2 - rate_2),
        difference + combine_margins(high_1 - rate_1, rate_2 - low_2),
    )
