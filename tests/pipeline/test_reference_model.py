import pytest

from blackbox_audit.attacks.registry import get_attack
from blackbox_audit.cache.context import StageContext
from blackbox_audit.cache.stages import StageRunner
from blackbox_audit.defenses.build_context import DefenseBuildContext
from blackbox_audit.defenses.loading import DefenseSpec
from blackbox_audit.defenses.user_code import UserFunction
from blackbox_audit.pipeline.reference_model import load_reference_model
from tests.smoke_audit import build_nearest_mean_model, predict_nearest_mean

MODULE = build_nearest_mean_model()


@pytest.mark.parametrize(
    ("attack", "defense", "baseline", "max_total_queries", "expected_reason"),
    [
        ("white_box", MODULE, None, None, None),
        ("white_box", MODULE, None, 1000, "max_total_queries cannot limit gradient computations."),
        ("white_box", predict_nearest_mean, MODULE, None, "The defense is not a differentiable module."),
        ("gray_box", predict_nearest_mean, MODULE, 1000, None),
        ("gray_box", MODULE, None, None, "There is no baseline that is a differentiable module."),
        ("gray_box", MODULE, predict_nearest_mean, None, "There is no baseline that is a differentiable module."),
    ],
)
def test_reference_attack_gets_a_model_or_a_reason(
    build_config, load_small_dataset, attack, defense, baseline, max_total_queries, expected_reason
):
    config = build_config({"defense.function": "-"}, defense="custom")
    build_context = DefenseBuildContext(StageRunner(StageContext()), load_small_dataset("fmnist"), config.classifier)
    specs = [
        None if function is None else DefenseSpec(config.defense, user_function=UserFunction(function))
        for function in (defense, baseline)
    ]
    stage, skip_reason = load_reference_model(get_attack(attack), *specs, build_context, max_total_queries)
    assert skip_reason == expected_reason
    assert (stage is None) == (expected_reason is not None)
