"""The evidence that the attacks of a finding were too weak to support a verdict."""

from collections.abc import Iterable

from blackbox_audit.report.estimate import get_value_or_zero
from blackbox_audit.report.evaluations import Record
from blackbox_audit.report.findings import Finding, get_finding, list_findings
from blackbox_audit.report.names import (
    HARD_LABEL_THREAT_MODELS,
    NOISE_CONTROL,
    REFERENCE_THREAT_MODELS,
    AttackKey,
    format_threat_model,
    is_control,
)
from blackbox_audit.report.series import Series
from blackbox_audit.results.intervals import compute_wilson_interval

MIN_FIDELITY = 0.8
# An attack has clearly succeeded if its success rate exceeds that of noise by this margin, or exceeds one half.
CLEAR_SUCCESS_MARGIN = 0.25
# The gap to a reference is large if it is at least MIN_REFERENCE_GAP, and the attack reaches less than
# MIN_RELATIVE_SUCCESS of the reference's success rate.
MIN_REFERENCE_GAP = 0.1
MIN_RELATIVE_SUCCESS = 0.8


def list_finding_weaknesses(finding: Finding) -> list[str]:
    """Return the evidence that the attacks of `finding` were weak, against the defense or against its baseline."""
    return _list_attack_weaknesses(finding) + _list_baseline_weaknesses(finding)


def _list_attack_weaknesses(finding: Finding) -> list[str]:
    """Return the evidence, from the defense's own results, that the attacks of `finding` were weak."""
    series = finding.series
    weaknesses = list_direct_weaknesses(finding)
    if reference := find_stronger_reference(finding):
        reference_accuracy = get_value_or_zero(reference.conditional_robust_accuracy)
        weaknesses.append(
            f"The {format_threat_model(reference.threat_model)} attack reduces {series.title} to a conditional robust "
            f"accuracy of {reference_accuracy:.1%}, so its {finding.threat_model} result depends on secret weights."
        )
    return weaknesses


def list_series_weaknesses(series: Series) -> list[str]:
    """Return the weaknesses of every finding and its baseline or, if there is no finding, of the individual attacks."""
    if series.robustness_records:
        texts = (text for finding in list_findings(series) for text in list_finding_weaknesses(finding))
        return list(dict.fromkeys(texts))
    attacks = [attack for attack in series.rows if not is_control(attack.name)]
    if any(succeeds_on_most_images(series, attack) for attack in attacks):
        return []
    weaknesses = _describe_low_fidelity(series)
    if _are_attacks_matched_by_noise(series, (attack.name for attack in attacks)):
        weaknesses.append(f"No attack clearly outperformed random noise against {series.title}.")
    return weaknesses


def _list_baseline_weaknesses(finding: Finding) -> list[str]:
    """Return the evidence that the attacks of `finding` were weak even against the undefended model."""
    baseline = finding.baseline
    if baseline is None or finding.threat_model in REFERENCE_THREAT_MODELS:
        return []
    weaknesses = _list_attack_weaknesses(baseline)
    # With a reference, a small eps may explain a high accuracy, so the gap to the reference is tested instead.
    has_reference = any(name in REFERENCE_THREAT_MODELS for name in baseline.series.threat_models)
    if not has_reference and get_value_or_zero(baseline.conditional_robust_accuracy) >= 0.5:
        weaknesses.append(f"The {finding.threat_model} attacks fail on most images of the undefended model.")
    return weaknesses


def list_direct_weaknesses(finding: Finding) -> list[str]:
    """Return the weaknesses that need no reference: low fidelity, and success at noise level."""
    series, accuracy = finding.series, finding.conditional_robust_accuracy
    weaknesses = []
    min_success_rate = 1 - accuracy.high if accuracy else 0.0
    has_clearly_succeeded = min_success_rate > min(0.5, _compute_noise_upper_bound(series) + CLEAR_SUCCESS_MARGIN)
    if finding.threat_model == "transfer" and not has_clearly_succeeded:
        weaknesses += _describe_low_fidelity(series)
    if is_at_noise_level(finding):
        weaknesses.append(f"No {finding.threat_model} attack clearly outperformed random noise against {series.title}.")
    return weaknesses


def is_at_noise_level(finding: Finding) -> bool:
    """Return whether the attacks of `finding` succeed neither on most images, nor clearly more often than noise."""
    if finding.threat_model in REFERENCE_THREAT_MODELS or finding.is_broken_on_most_images:
        return False
    return is_matched_by_noise(finding)


def is_matched_by_noise(finding: Finding) -> bool:
    """Return whether no attack of `finding` has a success rate clearly above that of random noise."""
    series, accuracy = finding.series, finding.conditional_robust_accuracy
    # The union of transfer and query attacks can outperform noise although none of them does alone.
    if finding.threat_model == "query" and accuracy and 1 - accuracy.high > _compute_noise_upper_bound(series):
        return False
    return _are_attacks_matched_by_noise(series, finding.key.attacks)


def succeeds_on_most_images(series: Series, attack: AttackKey) -> bool:
    """Return whether the interval of the attack's success rate, at any distance, lies above one half."""
    return _compute_success_interval(series.rows.get(attack, []), "successes")[0] > 0.5


def find_stronger_reference(finding: Finding) -> Finding | None:
    """Return the strongest reference whose gap to the hard-label `finding` is large."""
    accuracy = finding.conditional_robust_accuracy
    if finding.threat_model not in HARD_LABEL_THREAT_MODELS or accuracy is None:
        return None
    references = [
        reference
        for threat_model in REFERENCE_THREAT_MODELS
        if (reference := get_finding(finding.series, threat_model))
        and (reference_accuracy := reference.conditional_robust_accuracy)
        and reference_accuracy.high < accuracy.low
        and accuracy.value - reference_accuracy.value >= MIN_REFERENCE_GAP
        and 1 - accuracy.value < MIN_RELATIVE_SUCCESS * (1 - reference_accuracy.value)
    ]
    return min(references, key=lambda reference: get_value_or_zero(reference.conditional_robust_accuracy), default=None)


def _describe_low_fidelity(series: Series) -> list[str]:
    fidelity = series.estimate_total("agreement")
    if fidelity and fidelity.value < MIN_FIDELITY:
        return [f"The surrogate's fidelity to {series.title} is only {fidelity.value_text}%."]
    return []


def _are_attacks_matched_by_noise(series: Series, attack_names: Iterable[str]) -> bool:
    keys = [AttackKey(name) for name in attack_names if not is_control(name) and AttackKey(name) in series.rows]
    if not keys or AttackKey(NOISE_CONTROL) not in series.rows:
        return False
    lower_bounds = (_compute_success_interval(series.rows[key], "successes_within_bound")[0] for key in keys)
    return max(lower_bounds) <= _compute_noise_upper_bound(series)


def _compute_noise_upper_bound(series: Series) -> float:
    rows = series.rows.get(AttackKey(NOISE_CONTROL))
    return _compute_success_interval(rows, "successes")[1] if rows else 0.0


def _compute_success_interval(rows: list[Record], column: str) -> tuple[float, float]:
    return compute_wilson_interval(sum(row[column] or 0 for row in rows), sum(row["n"] for row in rows))
