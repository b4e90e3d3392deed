import copy
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from blackbox_audit import NULL, AuditError, audit
from blackbox_audit.defenses.custom import UserDefense
from blackbox_audit.defenses.user_code import UserFunction
from blackbox_audit.defenses.user_logits import build_differentiable_model
from blackbox_audit.oracle.session import Oracle
from blackbox_audit.torch_utils.backends import use_deterministic_cudnn
from tests.smoke_audit import TEST_IMAGES, TEST_LABELS, build_nearest_mean_model, predict_nearest_mean, run_smoke_audit

IMAGES = TEST_IMAGES / 255
GLOBAL_MODELS = {}


def query_defense(function, images=IMAGES, num_classes=10, **options):
    return Oracle(UserDefense(UserFunction(function), num_classes), num_classes, **options).open_session(0)(images)


def call_model(images, model):
    return model(images)


def bind_global_model(model):
    GLOBAL_MODELS["model"] = model
    return lambda images: GLOBAL_MODELS["model"](images)


class Ensemble:
    def __init__(self, model):
        self.members = {"models": [model]}

    def __call__(self, images):
        return sum(model(images) for model in self.members["models"])


class SlotsWrapper:
    __slots__ = ("model",)

    def __init__(self, model):
        self.model = model

    def predict(self, images):
        return self.model(images)


class UnregisteredWrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.models = [model]

    def forward(self, images, scale=1):
        return scale * self.models[0](images)


WRAPPERS = {
    "module": lambda model: model,
    "forward": lambda model: model.forward,
    "partial of forward": lambda model: partial(model.forward),
    "partial argument": lambda model: partial(call_model, model=model),
    "closure": lambda model: lambda images: model(images),
    "default argument": lambda model: lambda images, model=model: model(images),
    "decorated closure": lambda model: torch.no_grad()(lambda images: model(images)),
    "global": bind_global_model,
    "callable object": Ensemble,
    "method with slots": lambda model: SlotsWrapper(model).predict,
    "unregistered submodule": UnregisteredWrapper,
}


@pytest.mark.parametrize("wrapper_name", WRAPPERS)
def test_train_mode_module_runs_in_eval_mode_and_is_unchanged(wrapper_name):
    model = nn.Sequential(nn.BatchNorm2d(1, eps=1e-12), build_nearest_mean_model())
    model[1][0].eval()
    state, modes = copy.deepcopy(model.state_dict()), [module.training for module in model.modules()]
    assert torch.equal(query_defense(WRAPPERS[wrapper_name](model)), predict_nearest_mean(IMAGES))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == modes
    assert all(weight.requires_grad for weight in model.parameters())


def test_bound_forward_receives_the_module_dtype():
    assert torch.equal(query_defense(build_nearest_mean_model().double().forward), predict_nearest_mean(IMAGES))


@pytest.mark.parametrize(
    "format_logits",
    [
        lambda logits: (logits, logits[:, :3]),
        lambda logits: {"logits": logits},
        lambda logits: SimpleNamespace(logits=logits),
        lambda logits: logits.softmax(1).detach().numpy(),
        lambda logits: logits.squeeze(),
        lambda logits: logits * 1000,
    ],
)
def test_output_formats_give_the_argmax(format_logits):
    model = build_nearest_mean_model()
    labels = query_defense(lambda images: format_logits(model(images)), batch_size=33)  # The last batch has one image.
    assert torch.equal(labels, predict_nearest_mean(IMAGES))


@pytest.mark.parametrize("activation", [nn.Identity(), nn.Sigmoid()])
def test_single_score_gives_two_classes(activation):
    labels = query_defense(lambda images: activation(images.mean((2, 3)) - 0.3), num_classes=2, batch_size=33)
    assert torch.equal(labels, (IMAGES.mean((1, 2, 3)) > 0.3).long())


def test_all_zero_scores_are_a_rejection():
    assert query_defense(lambda images: torch.zeros(len(images), 10)).unique().tolist() == [NULL]


def test_defense_runs_under_the_callers_cudnn_settings():
    def get_cudnn_flags():
        return torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32

    def record_cudnn_flags(images):
        observed_flags.append(get_cudnn_flags())
        return predict_nearest_mean(images)

    observed_flags, expected = [], get_cudnn_flags()
    with use_deterministic_cudnn(torch.device("cuda")):
        query_defense(record_cudnn_flags)
        assert torch.backends.cudnn.deterministic
    assert observed_flags == [expected]


def test_defense_runs_in_float32_under_bfloat16_precision():
    def record_precision(images):
        device_type = images.device.type
        observed_precisions.add(
            (images.dtype, torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type))
        )
        return predict_nearest_mean(images)

    observed_precisions = set()
    overrides = {"precision": "bfloat16", "adversary.rounds": 1, "attack.queries": 3}
    run_smoke_audit(record_precision, adversary="strong", attacks=["guided", "rays"], overrides=overrides)
    assert observed_precisions == {(torch.float32, False, torch.get_autocast_dtype("cpu"))}


def test_input_mutation_does_not_affect_the_result():
    def mutate_input(images):
        labels = predict_nearest_mean(images)
        images.zero_()
        return labels

    attacker_images, test_images = IMAGES.flip(2), IMAGES.clone()
    options = {"eps": 0.1, "attacks": ["fgsm"], "adversary": "adaptive", "scale": "smoke"}
    result, expected = (
        audit(defense, attacker_images, test_images, TEST_LABELS, **options)
        for defense in (mutate_input, predict_nearest_mean)
    )
    assert torch.equal(attacker_images, IMAGES.flip(2))
    assert torch.equal(test_images, IMAGES)
    np.testing.assert_equal(result.examples, expected.examples)


@pytest.mark.parametrize(
    ("defense", "message"),
    [
        (lambda images: torch.zeros(len(images) - 1), r"for 10 images it returned the shape \(9,\)"),
        (lambda images: torch.full((len(images),), 0.5), r"a fraction \(0.5\)"),
        (lambda images: np.full(len(images), np.nan), "NaN"),
        (lambda images: torch.full((len(images), 10), torch.nan), "NaN"),
        (lambda images: [10] * len(images), r"out of range \(10\)"),
        (lambda images: [-2] * len(images), r"out of range \(-2\)"),
        (lambda images: ["coat"] * len(images), "one class index for each image"),
        (lambda images: None, "one class index for each image"),
        (lambda images: {}["weights"], r"KeyError: 'weights' \(.*test_custom.py, line"),
        (lambda images: [NULL] * len(images), "rejects all 100 clean test images"),
        (lambda images: [3] * len(images), "class 3 for every clean test image"),
        (lambda images: torch.rand(len(images), 5), "5 scores for each image, and the data has 10 classes"),
        ("buzz2", "expected a function or a module"),
    ],
)
def test_invalid_defense_raises_a_specific_error(defense, message):
    with pytest.raises(AuditError, match=message):
        run_smoke_audit(defense, batch_size=10)


def test_exported_module_matches_the_eager_module():
    model = build_nearest_mean_model().eval()
    exported_program = torch.export.export(
        model, (torch.rand(2, 1, 28, 28),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
    )
    result, expected = (run_smoke_audit(defense, attacks=["rays"]) for defense in (exported_program.module(), model))
    pd.testing.assert_frame_equal(result.table, expected.table)


@pytest.mark.parametrize("wrapper_name", ["module", "forward", "partial of forward"])
def test_differentiable_model_has_the_module_gradient(wrapper_name):
    module = build_nearest_mean_model().double()
    model = build_differentiable_model(WRAPPERS[wrapper_name](module), IMAGES[:8], 10)
    assert module.training
    image = IMAGES[:1].clone().requires_grad_()
    (gradient,) = torch.autograd.grad(model.eval()(image)[0, 3], image)
    torch.testing.assert_close(gradient.flatten(), module[2].weight[3].detach().float())


@pytest.mark.parametrize("reference", ["list", "global"])
def test_reference_attacks_leave_an_unregistered_network_unchanged(reference, monkeypatch):
    network = nn.Sequential(nn.BatchNorm2d(1), build_nearest_mean_model())
    monkeypatch.setitem(GLOBAL_MODELS, "unregistered", network)
    defense = UnregisteredWrapper(
        network if reference == "list" else lambda images: GLOBAL_MODELS["unregistered"](images)
    )
    expected_state = copy.deepcopy(network.state_dict())
    result = run_smoke_audit(defense, attacks=["white_box"])
    assert result.table.set_index("attack").successes["white_box"] > 0
    torch.testing.assert_close(network.state_dict(), expected_state, rtol=0, atol=0)
    assert network.training


def test_differentiable_model_keeps_partial_arguments():
    module = build_nearest_mean_model().eval()
    model = build_differentiable_model(partial(UnregisteredWrapper(module), scale=2), IMAGES[:8], 10)
    torch.testing.assert_close(model(IMAGES), 2 * module(IMAGES))


@pytest.mark.parametrize(
    "defense",
    [
        predict_nearest_mean,
        UnregisteredWrapper(predict_nearest_mean),
        UnregisteredWrapper(lambda images: images.flatten(1)[:, :10].detach()),
        UnregisteredWrapper(lambda images: images.numpy()),
    ],
    ids=["function", "labels", "detached logits", "numpy conversion"],
)
def test_non_differentiable_defense_has_no_differentiable_model(defense):
    assert build_differentiable_model(defense, IMAGES[:8], 10) is None
