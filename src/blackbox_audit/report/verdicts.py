"""The verdict on a finding."""

from statistics import fmean

from blackbox_audit.report.estimate import Estimate, get_value_or_zero
from blackbox_audit.report.findings import Finding, get_finding
from blackbox_audit.report.names import (
    HARD_LABEL_THREAT_MODELS,
    REFERENCE_THREAT_MODELS,
    format_threat_model,
)
from blackbox_audit.report.series import Series
from blackbox_audit.report.weaknesses import (
    find_stronger_reference,
    is_matched_by_noise,
    list_direct_weaknesses,
    list_finding_weaknesses,
)

# A test set is unbalanced if its largest class has this many times the images of its smallest.
IMBALANCE_RATIO = 2
MIN_CLASS_IMAGE_COUNT = 10

INCOMPLETE = "Incomplete: the run failed"
INCONCLUSIVE = "Inconclusive: the attack was weak"
MAJORITY_ATTACK_SUCCESS = "Broken on most images"


def decide_verdict(finding: Finding) -> str:
    """Return the first verdict that applies. None is "robust", which failed attacks cannot establish."""
    accuracy = finding.conditional_robust_accuracy
    if any(record["run_error"] is not None for record in finding.records):
        return INCOMPLETE
    if get_value_or_zero(finding.series.estimate_total("null_rate")) >= 0.5:
        return "Rejects most clean images"
    if accuracy is None or _is_at_chance_level(finding.series):
        return "No better than chance on clean images"
    if finding.threat_model in REFERENCE_THREAT_MODELS:
        return _decide_reference_verdict(finding, accuracy)
    verdict = _compare_with_baseline(finding, accuracy)
    if reference := find_stronger_reference(finding):
        return f"{verdict}; much lower under the {format_threat_model(reference.threat_model)} attack"
    return verdict


def _compare_with_baseline(finding: Finding, accuracy: Estimate) -> str:
    is_broken = finding.is_broken_on_most_images
    if list_direct_weaknesses(finding):
        return INCONCLUSIVE
    baseline = finding.baseline
    if baseline is None or (baseline_accuracy := baseline.conditional_robust_accuracy) is None:
        if is_broken:
            return MAJORITY_ATTACK_SUCCESS
        return "Partly broken" if accuracy.value < 1 else "Not broken here"
    if accuracy.high < baseline_accuracy.low:
        return "Worse than the baseline"
    if accuracy.low <= baseline_accuracy.high:
        return "No clear gain over the baseline"
    if get_value_or_zero(finding.robust_accuracy) <= get_value_or_zero(baseline.robust_accuracy):
        return "Its gain is lost on clean images"
    if _is_gain_from_majority_class(finding, baseline):
        return "No gain: it favors the majority class"
    # An attack that random noise matches supports no gain, even if it succeeds on most images.
    if is_matched_by_noise(finding) or list_finding_weaknesses(finding):
        return MAJORITY_ATTACK_SUCCESS if is_broken else INCONCLUSIVE
    return "Helps, but is broken on most images" if is_broken else "Helps against these attacks"


def _decide_reference_verdict(finding: Finding, accuracy: Estimate) -> str:
    for threat_model in HARD_LABEL_THREAT_MODELS:
        hard_label_finding = get_finding(finding.series, threat_model)
        hard_label_accuracy = hard_label_finding.conditional_robust_accuracy if hard_label_finding else None
        if hard_label_accuracy and hard_label_accuracy.high < accuracy.low:
            return "Reference, weaker than the hard-label attacks"
    return "Reference, outside the hard-label threat models"


def _is_at_chance_level(series: Series) -> bool:
    """Chance level is the accuracy of always predicting the majority class. Format 1 stores no class counts."""
    stored_counts = (evaluation.info["clean_per_class"] for evaluation in series.evaluations)
    class_counts = next((counts["n"] for counts in stored_counts if counts), [1] * len(series.class_names))
    clean_accuracy = series.estimate_total("clean_accuracy")
    return clean_accuracy is None or clean_accuracy.low <= max(class_counts) / sum(class_counts)


def _is_gain_from_majority_class(finding: Finding, baseline: Finding) -> bool:
    """Return whether, on an unbalanced test set, the gain vanishes once the classes are weighted equally."""
    image_counts = {
        index: get_value_or_zero(finding.estimate_class(index, "test_images")) for index in finding.class_indices
    }
    if not image_counts or max(image_counts.values()) < IMBALANCE_RATIO * min(image_counts.values()):
        return False
    gains = {}
    for index, image_count in image_counts.items():
        recall, baseline_recall = (
            get_value_or_zero(compared_finding.estimate_class(index, "recall"))
            for compared_finding in (finding, baseline)
        )
        if image_count >= MIN_CLASS_IMAGE_COUNT and recall == 0 and baseline_recall >= 0.5:
            return True
        robust_recall, baseline_robust_recall = (
            compared_finding.estimate_class(index, "robust_recall") for compared_finding in (finding, baseline)
        )
        if robust_recall and baseline_robust_recall:
            gains[index] = robust_recall.value - baseline_robust_recall.value
    majority_class = max(image_counts, key=image_counts.__getitem__)
    minority_gains = [gain for index, gain in gains.items() if index != majority_class]
    return bool(minority_gains) and min(fmean(minority_gains), fmean(gains.values())) <= 0
