import sys
from copy import deepcopy
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from blackbox_audit import AuditError
from blackbox_audit.models.pretrained import TimmClassifier
from tests.linear_problem import (
    TEMPLATES,
    build_linear_model,
    get_accuracies,
    predict_linear_labels,
    run_standard_audit,
)

OVERRIDES = {"adversary.copies": [], "adversary.fine_tuning.epochs": 3}


@pytest.fixture
def create_timm_model(monkeypatch):
    """Replace timm with a module whose one model takes normalized RGB images of 32x32 pixels."""
    model = nn.Sequential(nn.AdaptiveAvgPool3d((1, 16, 16)), build_linear_model())
    model.pretrained_cfg = {"input_size": (3, 32, 32), "fixed_input_size": True, "mean": [0.25] * 3, "std": [0.5] * 3}
    create_model = Mock(return_value=model)
    monkeypatch.setitem(sys.modules, "timm", Mock(create_model=create_model))
    return create_model


@pytest.mark.parametrize("output_indices", [[0, 1, 2, 3], [3, 3, 2, 0, 1, 2]], ids=["matching", "other outputs"])
def test_user_surrogate_transfers_and_is_not_modified(output_indices):
    surrogate = nn.Sequential(nn.BatchNorm2d(1, momentum=0.0), build_linear_model(TEMPLATES[output_indices]))
    initial_state_dict = deepcopy(surrogate.state_dict())
    result = run_standard_audit(predict_linear_labels, OVERRIDES, attacks="transfer", surrogates=surrogate)
    assert result.table.agreement[0] > 0.9
    assert get_accuracies(result)["transfer"] < 0.2
    torch.testing.assert_close(surrogate.state_dict(), initial_state_dict, rtol=0, atol=0)
    assert all(module.training for module in surrogate.modules())
    assert all(weight.requires_grad and weight.grad is None for weight in surrogate.parameters())


def test_named_timm_model_is_the_surrogate(create_timm_model):
    result = run_standard_audit(predict_linear_labels, OVERRIDES, attacks="transfer", surrogates="tiny.in1k")
    create_timm_model.assert_called_once_with("tiny.in1k", pretrained=True)
    assert get_accuracies(result)["transfer"] < 0.2


def test_timm_model_receives_normalized_rgb_images_of_its_size(create_timm_model):
    inputs = []
    create_timm_model.return_value.register_forward_pre_hook(lambda module, arguments: inputs.extend(arguments))
    TimmClassifier("tiny.in1k")(torch.ones(2, 1, 16, 16))
    torch.testing.assert_close(inputs, [torch.full((2, 3, 32, 32), 1.5)])


def test_unknown_timm_model_raises_before_any_query(create_timm_model):
    create_timm_model.side_effect = RuntimeError("Unknown model")
    with pytest.raises(AuditError, match=r"timm model 'absent'.*Unknown model"):
        run_standard_audit(lambda images: pytest.fail("The defense was queried."), surrogates="absent")


def test_surrogate_for_another_image_shape_raises_an_error_that_names_the_shape():
    with pytest.raises(AuditError, match=r"fails on images of shape \(1, 16, 16\)"):
        run_standard_audit(predict_linear_labels, surrogates=nn.Conv2d(3, 4, 16))
