"""The result of a defense under a threat model, and the selection of the results for a report's summary."""

from collections.abc import Sequence
from dataclasses import dataclass

from blackbox_audit.report.estimate import Estimate, Unit, estimate_field, get_value_or_zero
from blackbox_audit.report.evaluations import ADVERSARY_KEYS, Record
from blackbox_audit.report.labels import format_labels
from blackbox_audit.report.names import get_attack_spec, sort_threat_models
from blackbox_audit.report.series import RobustnessKey, Series, find_differing_labels, group_by_labels


@dataclass(frozen=True)
class Finding:
    """One defense against the worst case, per image, of the attacks of one threat model."""

    series: Series
    key: RobustnessKey

    @property
    def threat_model(self) -> str:
        return self.key.threat_model

    @property
    def records(self) -> list[Record]:
        """One robustness record per seed."""
        return self.series.robustness_records[self.key]

    @property
    def eps(self) -> float:
        return self.records[0]["eps"]

    @property
    def conditional_robust_accuracy(self) -> Estimate | None:
        return self.series.estimate_robustness(self.key)

    @property
    def robust_accuracy(self) -> Estimate | None:
        return self.series.estimate_robustness(self.key, "robust_accuracy")

    @property
    def is_broken_on_most_images(self) -> bool:
        accuracy = self.conditional_robust_accuracy
        return accuracy is not None and accuracy.high < 0.5

    @property
    def image_count(self) -> Estimate | None:
        return self.series.estimate_robustness(self.key, "n", "count")

    @property
    def query_count(self) -> Estimate | None:
        return self.series.estimate_robustness(self.key, "queries", "count")

    @property
    def attack_titles(self) -> str:
        return ", ".join(get_attack_spec(name).title for name in self.key.attacks)

    @property
    def class_indices(self) -> list[int]:
        return sorted({class_index for record in self.records for class_index in record["classes"]})

    @property
    def baseline(self) -> "Finding | None":
        """The baseline under the same attacks or, if it has no such record, under the same threat model."""
        baseline = self.series.baseline
        if baseline is None:
            return None
        return (
            Finding(baseline, self.key)
            if self.key in baseline.robustness_records
            else get_finding(baseline, self.threat_model)
        )

    def estimate_class(self, class_index: int, field: str, unit: Unit = "rate") -> Estimate | None:
        return estimate_field((record["classes"].get(class_index, {}) for record in self.records), field, unit)


def get_finding(series: Series, threat_model: str) -> Finding | None:
    key = series.find_lowest_robustness_key(threat_model)
    return Finding(series, key) if key else None


def list_findings(series: Series) -> list[Finding]:
    """Return one finding per threat model."""
    return [finding for name in series.threat_models if (finding := get_finding(series, name))]


@dataclass(frozen=True)
class DefenseSummary:
    """One defense at one config, with the finding of the strongest adversary under each threat model."""

    title: str
    label_keys: list[str]  # the labels that `title` shows
    series_list: list[Series]
    findings: list[Finding]

    @property
    def is_baseline(self) -> bool:
        return self.series_list[0].is_baseline

    def describe_adversary(self, finding: Finding) -> str:
        config = format_labels(finding.series, find_differing_labels(self.series_list, ignore=ADVERSARY_KEYS))
        adversary_count = sum(finding.threat_model in series.threat_models for series in self.series_list)
        selection = f", the strongest of {adversary_count}" if adversary_count > 1 else ""
        return finding.series.adversary_title + (f" ({config})" if config else "") + selection


def summarize_defenses(series_list: Sequence[Series]) -> list[DefenseSummary]:
    """Return one summary per defense, defense config and `eps`. Within a dataset, the baselines come last."""
    attack_names = {attack.name for series in series_list for attack in series.rows}
    attacker_prefixes = {*ADVERSARY_KEYS, "attack", "search", *attack_names}
    keys = [key for key in series_list[0].labels if key.partition(".")[0] not in attacker_prefixes]
    label_keys = ["defense", *(key for key in find_differing_labels(series_list, ["defense"]) if key in keys)]
    sorted_series = sorted(series_list, key=lambda series: (series.labels["dataset"], series.is_baseline))
    summaries = []
    for group in group_by_labels(sorted_series, keys):
        findings = [finding for series in group for finding in list_findings(series)]
        findings.sort(key=lambda finding: get_value_or_zero(finding.conditional_robust_accuracy))
        lowest_findings = [
            next(finding for finding in findings if finding.threat_model == threat_model)
            for threat_model in sort_threat_models(finding.threat_model for finding in findings)
        ]
        summaries.append(DefenseSummary(format_labels(group[0], label_keys), label_keys, group, lowest_findings))
    return summaries
