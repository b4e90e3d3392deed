import pytest
import torch

from blackbox_audit import NULL, QueryBudgetError
from blackbox_audit.cache.context import StageContext
from blackbox_audit.cache.stages import StageRunner
from blackbox_audit.defenses.build_context import DefenseBuildContext
from blackbox_audit.defenses.loading import load_defense_specs
from blackbox_audit.pipeline.defense_stage import define_differentiable_model_stage, define_oracle_stage

SOURCE = """
import torch

history = []

def predict(images):
    history.append(images)
    return [0 if len(history) == 1 else -1] * len(images)

def clear_history():
    history.clear()

class Detector:
    def __init__(self, label):
        self.labels = iter([label])

    def __call__(self, images):
        return [next(self.labels, -1)] * len(images)

model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 10))
"""
IMAGE = torch.zeros(1, 1, 28, 28)


@pytest.fixture
def load_custom_defense(build_config, load_small_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stateful.py").write_text(SOURCE)

    def load_spec_and_context(name, overrides=None):
        config = build_config({"defense.function": f"stateful.py:{name}", **(overrides or {})}, defense="custom")
        build_context = DefenseBuildContext(
            StageRunner(StageContext()), load_small_dataset("fmnist"), config.classifier
        )
        return load_defense_specs(config)[0], build_context

    return load_spec_and_context


@pytest.mark.parametrize(
    ("name", "overrides", "label"),
    [("predict", {"defense.reset": "stateful.py:clear_history"}, 0), ("Detector", {"defense.arguments.label": 4}, 4)],
)
def test_reset_state_clears_the_query_history(load_custom_defense, name, overrides, label):
    oracle = define_oracle_stage(*load_custom_defense(name, overrides)).value
    session = oracle.open_session(0)
    assert [session(IMAGE).item(), session(IMAGE).item()] == [label, NULL]
    assert oracle.can_reset
    oracle.reset_state()
    assert session(IMAGE).item() == label


def test_function_without_reset_cannot_be_reset(load_custom_defense):
    oracle = define_oracle_stage(*load_custom_defense("predict")).value
    assert not oracle.can_reset


def test_max_total_queries_reaches_the_oracle(load_custom_defense):
    oracle = define_oracle_stage(*load_custom_defense("predict"), max_total_queries=1).value
    oracle.open_session(0)(IMAGE)
    with pytest.raises(QueryBudgetError):
        oracle.open_session(1)(IMAGE)


def test_differentiable_model_stage_requires_a_module(load_custom_defense):
    spec, build_context = load_custom_defense("model")
    model = define_differentiable_model_stage(spec, build_context).value
    assert torch.equal(model(IMAGE), spec.user_function.function(IMAGE))
    assert define_differentiable_model_stage(*load_custom_defense("predict")).value is None


def test_builtin_differentiable_model_agrees_with_the_oracle(build_config, load_small_dataset):
    config, dataset = build_config(defense="vanilla"), load_small_dataset("fmnist")
    arguments = (
        load_defense_specs(config)[0],
        DefenseBuildContext(StageRunner(StageContext()), dataset, config.classifier),
    )
    logits = define_differentiable_model_stage(*arguments).value(dataset.test_images / 255)
    assert torch.equal(logits.argmax(1), define_oracle_stage(*arguments).value.open_session(0)(dataset.test_images))


@pytest.mark.parametrize(("max_retries", "expected"), [(None, 8), (0, 0), (3, 3)])
def test_only_an_unset_max_retries_gets_the_default(load_custom_defense, max_retries, expected):
    spec, build_context = load_custom_defense("predict", {"defense.max_retries": max_retries})
    assert define_oracle_stage(spec, build_context).value.max_retries == expected
