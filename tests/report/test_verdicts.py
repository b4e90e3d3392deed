import pytest

from blackbox_audit.report.summary import build_summary
from tests.report.runs import build_run

HELPS = "Helps against these attacks"
INCONCLUSIVE = "Inconclusive: the attack was weak"
MAJORITY_CLASS = "No gain: it favors the majority class"
CHANCE_LEVEL = "No better than chance on clean images"


def get_verdicts(attacks=("mim",), **arguments):
    summary = build_summary(build_run(attacks=attacks, image_count=1000, **arguments)).query("defense == 'buzz2'")
    return dict(zip(summary.threat_model, summary.verdict, strict=True))


@pytest.mark.parametrize("format_version", [1, 2])
@pytest.mark.parametrize(
    ("behavior", "arguments", "expected"),
    [
        ({"vulnerability": 0.3}, {}, HELPS),
        ({"vulnerability": 0.8}, {}, "Helps, but is broken on most images"),
        ({"vulnerability": 1.0}, {}, "No clear gain over the baseline"),
        ({"vulnerability": 1.3}, {}, "Worse than the baseline"),
        ({"vulnerability": 0.3, "clean_accuracy": 0.2}, {}, "Its gain is lost on clean images"),
        ({"vulnerability": 0.3}, {"baseline": False}, "Partly broken"),
        # Low fidelity matters only if the attack did not clearly succeed.
        ({"vulnerability": 0.3}, {"fidelity": 0.5}, INCONCLUSIVE),
        ({"vulnerability": 0.6}, {"fidelity": 0.5}, HELPS),
        ({"vulnerability": 1.0}, {"fidelity": 0.5, "baseline": False}, "Broken on most images"),
        # No attack succeeds against these.
        ({"vulnerability": 0, "clean_accuracy": 0, "rejection_rate": 1}, {}, "Rejects most clean images"),
        ({"vulnerability": 0, "clean_accuracy": 0.05, "rejection_rate": 0.95}, {}, "Rejects most clean images"),
        ({"vulnerability": 0, "clean_accuracy": 0.105, "rejection_rate": 0}, {}, CHANCE_LEVEL),
        ({"vulnerability": 0, "clean_accuracy": 0.9, "rejection_rate": 0}, {}, INCONCLUSIVE),
        # An attack that noise matches supports no gain, whatever the success rate of noise.
        ({"success_rates": {"mim": 0.2, "noise": 0.3}}, {}, INCONCLUSIVE),
        ({"success_rates": {"mim": 0.5, "noise": 0.6}}, {}, "Broken on most images"),
        # Noise matches the attack on the undefended model only because both succeed on every image.
        ({"vulnerability": 0.3}, {"baseline_behavior": {"success_rates": {"mim": 1.0, "noise": 1.0}}}, HELPS),
        # The attack fails on most images of the undefended model.
        ({"vulnerability": 0.2}, {"baseline_behavior": {"vulnerability": 0.55}}, INCONCLUSIVE),
    ],
)
def test_transfer_verdict(behavior, arguments, expected, format_version):
    assert get_verdicts(behavior=behavior, format_version=format_version, **arguments) == {"transfer": expected}


@pytest.mark.parametrize("reference", ["gray_box", "white_box"])
def test_large_gap_to_a_reference_is_reported_and_prevents_a_positive_verdict(reference):
    verdicts = get_verdicts(("transfer", reference), behavior={"success_rates": {"transfer": 0.3, reference: 0.8}})
    assert verdicts == {
        "transfer": f"{INCONCLUSIVE}; much lower under the {reference.replace('_', '-')} attack",
        reference: "Reference, outside the hard-label threat models",
    }


@pytest.mark.parametrize(("baseline_white_box_rate", "expected"), [(0.45, HELPS), (1.0, INCONCLUSIVE)])
def test_reference_of_the_baseline_separates_a_small_eps_from_a_weak_attack(baseline_white_box_rate, expected):
    behavior = {"success_rates": {"transfer": 0.2, "white_box": 0.22}}
    baseline_behavior = {"success_rates": {"transfer": 0.42, "white_box": baseline_white_box_rate}}
    verdicts = get_verdicts(("transfer", "white_box"), behavior=behavior, baseline_behavior=baseline_behavior)
    assert verdicts["transfer"] == expected


def test_reference_above_the_hard_label_result_is_reported_as_weaker():
    verdicts = get_verdicts(("transfer", "white_box"), behavior={"success_rates": {"transfer": 0.4, "white_box": 0.1}})
    assert verdicts == {"transfer": HELPS, "white_box": "Reference, weaker than the hard-label attacks"}


@pytest.mark.parametrize(
    ("class_fractions", "recalls", "robust_rates", "expected"),
    [
        ([0.9, 0.1], [1.0, 0.0], [0.8, 0.0], CHANCE_LEVEL),
        ([0.8, 0.2], [1.0, 0.3], [0.85, 0.2], MAJORITY_CLASS),
        ([0.6, 0.3, 0.1], [1.0, 0.95, 0.0], [0.8, 0.8, 0.0], MAJORITY_CLASS),
        ([0.6, 0.3, 0.1], [0.9, 0.85, 0.8], [0.8, 0.75, 0.7], HELPS),
    ],
)
def test_gain_from_the_majority_class_is_no_gain(class_fractions, recalls, robust_rates, expected):
    behavior = {"vulnerability": 0.3, "recalls": recalls, "robust_rates": robust_rates}
    class_names = list("abc")[: len(recalls)]
    verdicts = get_verdicts(behavior=behavior, class_names=class_names, class_fractions=class_fractions)
    assert verdicts == {"transfer": expected}


def test_successes_outside_eps_do_not_outperform_noise():
    run = build_run(attacks=["cw"], image_count=4000, baseline=False, behavior={"success_rates": {"cw": 0.5}})
    assert build_summary(run).verdict.item() == "Partly broken"
    run.table.loc[run.table.attack == "cw", "successes_within_bound"] = 0
    assert build_summary(run).verdict.item() == INCONCLUSIVE
