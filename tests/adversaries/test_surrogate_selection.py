import torch
from torch import nn

from blackbox_audit.adversaries.surrogate_selection import select_accurate_surrogates, select_transferable_surrogates
from blackbox_audit.constants import NULL


def test_transfer_selection_counts_only_the_target_class():
    targets = torch.full((10,), 3)
    labels = torch.tensor([[3] * 10, [3] * 9 + [NULL], [3] * 7 + [NULL] * 3, [4] * 10])
    assert select_transferable_surrogates(["a", "b", "c", "d"], labels, targets) == ["a", "b"]


def test_transfer_selection_keeps_all_surrogates_if_no_example_transfers():
    assert select_transferable_surrogates(["a", "b"], torch.full((2, 5), NULL), torch.zeros(5)) == ["a", "b"]


def test_accuracy_selection_drops_a_surrogate_with_more_errors():
    labels = torch.arange(10) % 2
    images = torch.eye(2)[labels].view(10, 2, 1, 1)
    accurate_model, constant_model = nn.Flatten(), nn.Sequential(nn.Flatten(), nn.Hardtanh(-2, -1))
    assert select_accurate_surrogates([constant_model, accurate_model], images, labels) == [accurate_model]
