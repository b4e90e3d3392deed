import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from blackbox_audit import NULL
from blackbox_audit.config.plan import PlannedAttack
from blackbox_audit.results.metrics import (
    AttackResult,
    compute_attack_success,
    group_by_threat_model,
    select_worst_case_examples,
)


def build_attack_result(method, predictions, perturbation=0.1, targeted=False, clean_correct_mask=None):
    image_count = len(predictions)
    arrays = {
        "indices": np.arange(image_count),
        "labels": np.zeros(image_count, int),
        "answers": np.array(predictions),
        "clean": np.zeros((image_count, 1, 1, 1), np.float32),
        "adversarial": np.zeros((image_count, 1, 1, 1), np.float32) + np.float32(perturbation).reshape(-1, 1, 1, 1),
    }
    attack = PlannedAttack(method=method, targeted=targeted, images=image_count, arguments={})
    return AttackResult(
        attack, arrays, np.ones(image_count, bool) if clean_correct_mask is None else np.array(clean_correct_mask)
    )


@settings(derandomize=True)
@given(prediction=st.integers(NULL, 3), label=st.integers(0, 3), offset=st.integers(1, 3))
def test_rejection_is_never_a_success_and_a_third_class_is_an_untargeted_success_only(prediction, label, offset):
    predictions, labels, targets = np.array([prediction]), np.array([label]), np.array([(label + offset) % 4])
    assert compute_attack_success(predictions, labels)[0] == (prediction in set(range(4)) - {label})
    assert compute_attack_success(predictions, labels, targets)[0] == (prediction == targets[0])


def test_worst_case_prefers_successes_within_eps_on_correctly_classified_images():
    clean_correct_mask = [True, True, True, False]
    results = [
        build_attack_result("noise", [0, 0, 0, 1], clean_correct_mask=clean_correct_mask),
        build_attack_result("mim", [1, 0, NULL, 1], clean_correct_mask=clean_correct_mask),
        build_attack_result("cw", [0, 1, 1], perturbation=[0.05, 0.05, 0.2], clean_correct_mask=clean_correct_mask[:3]),
    ]
    worst_case = select_worst_case_examples(results, "linf", eps=0.1)
    assert worst_case["indices"].tolist() == [0, 1, 2]
    assert worst_case["attacks"].tolist() == ["mim", "cw", "mim"]


def test_worst_case_selects_the_nearest_success_if_requested():
    results = [build_attack_result("mim", [1, 1]), build_attack_result("transfer", [1, 0], perturbation=0.05)]
    worst_case = select_worst_case_examples(results, "linf", 0.1, prefer_nearest=True)
    assert worst_case["attacks"].tolist() == ["transfer", "mim"]
    np.testing.assert_allclose(worst_case["distances"], [0.05, 0.1])


def test_l2_tolerance_covers_the_float32_error_of_a_large_image():
    result = build_attack_result("noise", [1, 1], perturbation=[1.00001, 1.001])
    assert result.compute_within_eps_mask("l2", 1.0).tolist() == [True, False]
    assert result.compute_within_eps_mask("linf", 1.0).tolist() == [False, False]


def test_worst_case_excludes_images_that_only_an_unbounded_attack_covers():
    noise_result, mim_result, cw_result = (
        build_attack_result("noise", [0, 0]),
        build_attack_result("mim", [1, 1]),
        build_attack_result("cw", [0, 0, 0, 0]),
    )
    assert select_worst_case_examples([noise_result, mim_result, cw_result], "linf", eps=0.1)["indices"].tolist() == [
        0,
        1,
    ]
    assert select_worst_case_examples([noise_result, cw_result], "linf", eps=0.1)["indices"].tolist() == [0, 1, 2, 3]


def test_each_threat_model_counts_its_direct_and_included_untargeted_attacks():
    results = [build_attack_result(method, [0]) for method in ("none", "noise", "mim", "rays", "user")] + [
        build_attack_result("pgd", [0], targeted=True)
    ]
    methods = {
        threat_model: [result.attack.method for result in members]
        for threat_model, members in group_by_threat_model(results, eps=0.1).items()
    }
    assert methods == {"transfer": ["noise", "mim"], "query": ["rays", "noise", "mim"], "user": ["user"]}
    assert group_by_threat_model(results[:2] + results[-1:], eps=0.1) == {}
