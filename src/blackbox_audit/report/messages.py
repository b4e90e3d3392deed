"""The errors, warnings and notices that accompany the summary, in the printed output and in HTML."""

from collections.abc import Sequence

from blackbox_audit.report.estimate import format_percent
from blackbox_audit.report.labels import format_labels
from blackbox_audit.report.names import NOISE_CONTROL, AttackKey, format_attack_title
from blackbox_audit.report.series import Series, find_differing_labels
from blackbox_audit.report.weaknesses import list_series_weaknesses, succeeds_on_most_images

_PAPER_ADVERSARY_NOTICE = (
    "These results hold only against the paper's adversary. The default audit (adversary=strong attack=standard) is "
    "far stronger."
)


def list_run_errors(series_list: Sequence[Series]) -> list[str]:
    errors = (evaluation.run_error for series in series_list for evaluation in series.evaluations)
    return [
        f"Incomplete run: only the stages that finished are reported. The error was: {error}"
        for error in dict.fromkeys(errors)
        if error is not None
    ]


def list_warnings(series_list: Sequence[Series]) -> list[str]:
    """Return the evidence of weak attacks. It includes the baseline's, which distorts the improvement."""
    keys = find_differing_labels(series_list, ignore=["defense"])
    warnings = []
    for series in series_list:
        weaknesses = list_series_weaknesses(series)
        labels = format_labels(series, keys)
        warnings += [f"Weak attack{f' ({labels})' if labels else ''}: {text}" for text in weaknesses]
    return list(dict.fromkeys(warnings))


def list_notices(series_list: Sequence[Series]) -> list[str]:
    """Return the limits of the attacks, each defense's detected properties, and the changes to the attacker's data."""
    notices = []
    if all(series.has_paper_adversary and series.threat_models == ["transfer"] for series in series_list):
        notices.append(_PAPER_ADVERSARY_NOTICE)
    for series in series_list:
        for name, reason in series.skipped_attacks.items():
            notices.append(f"{format_attack_title(name)} is not applicable to {series.title}: {reason.rstrip('.')}.")
        if succeeds_on_most_images(series, AttackKey(NOISE_CONTROL)):
            notices.append(f"Random noise of norm eps alone succeeds on most images against {series.title}.")
        for attack in series.rows:
            fraction = series.estimate_image_fraction(attack, "no_start")
            if fraction and fraction.value:
                notices.append(
                    f"{format_attack_title(attack.name)} found no starting point for {format_percent(fraction)} of "
                    f"the images against {series.title}."
                )
        for evaluation in series.evaluations:
            if properties := [name for name in ("randomized", "stateful") if evaluation.info[f"is_{name}"]]:
                notices.append(f"{series.title} is {' and '.join(properties)}.")
            if duplicate_count := evaluation.run.info["data"]["duplicate_attacker_images"]:
                notices.append(f"Test images removed from the attacker's images: {duplicate_count:,}.")
    return list(dict.fromkeys(notices))


def describe_totals(series: Series) -> str:
    fidelity = series.estimate_total("agreement")
    return (
        f"{series.title}: clean accuracy {format_percent(series.estimate_total('clean_accuracy'))}, "
        f"rejection rate {format_percent(series.estimate_total('null_rate'))}, "
        + (f"surrogate fidelity {format_percent(fidelity)}, " if fidelity else "")
        + f"{series.estimate_total('queries', 'count')} queries."
    )
