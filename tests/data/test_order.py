import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blackbox_audit.data.order import compute_representative_order


def test_each_block_of_balanced_data_has_every_class_once():
    labels = torch.arange(10).repeat_interleave(30)
    label_blocks = labels[compute_representative_order(labels, 300)].view(30, 10)
    assert torch.equal(label_blocks.sort().values, torch.arange(10).expand(30, 10))


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(st.lists(st.integers(1, 200), min_size=2, max_size=6))
def test_every_prefix_is_stratified_by_class(class_sizes):
    labels = torch.arange(len(class_sizes)).repeat_interleave(torch.tensor(class_sizes))
    order = compute_representative_order(labels, len(labels))
    assert sorted(order.tolist()) == list(range(len(labels)))

    class_fractions = torch.tensor(class_sizes) / len(labels)
    prefix_counts = torch.nn.functional.one_hot(labels[order]).cumsum(0)
    expected = torch.arange(1, len(labels) + 1)[:, None] * class_fractions
    # Each class deviates by at most one image per quantile, so the prefix length deviates by at most the class count.
    assert ((prefix_counts - expected).abs() <= 1 + class_fractions * len(class_sizes)).all()


def test_unlabeled_data_is_shuffled():
    order = compute_representative_order(None, 5000)
    assert sorted(order.tolist()) == list(range(5000))
    assert torch.bincount(order[:500] // 500).min() >= 30


def test_order_is_deterministic_and_preserves_global_rng_state():
    labels = torch.arange(4).repeat_interleave(5)
    orders = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        np.random.seed(seed)
        orders.append(compute_representative_order(labels, 20))
        assert np.random.rand() == np.random.RandomState(seed).rand()
    assert torch.equal(*orders)
    assert compute_representative_order(None, 10).tolist() == [2, 8, 4, 9, 1, 6, 7, 3, 0, 5]
