import pytest
import torch
from torch import nn
from torch.nn.functional import softplus

from blackbox_audit.adversaries.adversarial_training import compute_adversarial_loss
from blackbox_audit.attacks.norms import get_norm


@pytest.mark.parametrize(("norm_name", "dual_order"), [("linf", 1), ("l2", 2)])
def test_loss_of_a_linear_model_equals_the_closed_form_worst_case(norm_name, dual_order):
    torch.manual_seed(0)
    model, images, labels = nn.Sequential(nn.Flatten(), nn.Linear(9, 2)), torch.rand(8, 1, 3, 3), torch.arange(8) % 2
    margins = (model(images)[:, 1] - model(images)[:, 0]) * (2 * labels - 1)
    margin_decrease = 0.1 * (model[1].weight[1] - model[1].weight[0]).norm(dual_order)
    expected = softplus(margin_decrease * (torch.arange(8) < 4) - margins).mean()
    torch.testing.assert_close(compute_adversarial_loss(get_norm(norm_name), 0.1, model, images, labels), expected)
