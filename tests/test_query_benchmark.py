"""The query counts of benchmarks/query.py, against values computed in closed form."""

import numpy as np
import pytest
import torch

from benchmarks.query import format_comparison
from benchmarks.query_baselines import AttackTask, QueryCounts, run_hop_skip_jump


@pytest.mark.parametrize(
    ("standard_success_count", "expected"),
    [
        (0, "0 (0.00x standard), with a cap of 0"),
        (2, "35 (3.50x standard), with a cap of 40"),
        (4, "not reached within 100: more than 60 (6.00x standard)"),
    ],
)
def test_comparison_counts_baseline_queries_at_equal_success_rate(standard_success_count, expected):
    baseline_counts = QueryCounts(np.array([True, False, True, True]), np.array([80, 100, 20, 40]))
    standard_counts = QueryCounts(np.arange(4) < standard_success_count, np.full(4, 10))
    assert format_comparison(baseline_counts, standard_counts, query_cap=100) == expected


def test_hop_skip_jump_succeeds_only_where_the_boundary_is_within_eps():
    pytest.importorskip("art")
    images = torch.tensor([0.45, 0.1]).view(2, 1, 1, 1).expand(2, 1, 4, 4)
    labels = torch.zeros(2, dtype=torch.long)
    task = AttackTask(lambda batch: (batch.mean((1, 2, 3)) > 0.5).long(), images, labels, 1 - images, 2, "linf", 0.2)
    counts = run_hop_skip_jump(task, image_count=2, query_cap=2000)
    assert counts.is_success.tolist() == [True, False]  # The boundary is at distances 0.05 and 0.4.
    assert counts.queries_per_image[0] < counts.queries_per_image[1] == 2000
