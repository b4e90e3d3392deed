"""Grouping of the evaluations that differ only in their seeds, and therefore share a table cell."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from blackbox_audit.adversaries.registry import ADVERSARIES
from blackbox_audit.attacks.registry import INCLUDED_THREAT_MODELS, THREAT_MODELS
from blackbox_audit.errors import AuditError
from blackbox_audit.report.estimate import Estimate, Unit, estimate_field, get_value_or_zero
from blackbox_audit.report.evaluations import ADVERSARY_KEYS, CONDITION_KEYS, Record, StoredEvaluation, load_evaluations
from blackbox_audit.report.names import (
    AttackKey,
    format_config_value,
    get_registry_index,
    sort_attack_names,
    sort_attacks,
    sort_threat_models,
)
from blackbox_audit.report.text import get_natural_sort_key
from blackbox_audit.report.varied_keys import find_varied_keys, get_config_value
from blackbox_audit.results.stored import Run


class RobustnessKey(NamedTuple):
    threat_model: str
    attacks: tuple[str, ...]


@dataclass(eq=False)
class Series:
    """One defense under one adversary and one config, with one result per seed."""

    labels: dict[str, str]  # the labels of its evaluations, then the varied keys
    title: str
    evaluations: list[StoredEvaluation]
    rows: dict[AttackKey, list[Record]]
    robustness_records: dict[RobustnessKey, list[Record]]
    baseline: "Series | None" = None

    @property
    def is_baseline(self) -> bool:
        return any(evaluation.info["baseline"] for evaluation in self.evaluations)

    @property
    def has_paper_adversary(self) -> bool:
        spec = ADVERSARIES.get(self.labels["adversary"])
        return spec is not None and spec.is_paper_adversary

    @property
    def adversary_title(self) -> str:
        name, fraction = self.labels["adversary"], self.labels["data_fraction"]
        # The paper names its querying adversary by the data fraction, even at 100%.
        shows_fraction = fraction not in ("", "1") or (self.has_paper_adversary and ADVERSARIES[name].uses_oracle)
        return f"{name} {self.format_label('data_fraction')}" if shows_fraction else name

    @property
    def seed_evaluations(self) -> list[StoredEvaluation]:
        """One evaluation per seed, preferably one that trained surrogates."""
        sorted_evaluations = sorted(self.evaluations, key=lambda evaluation: evaluation.totals["agreement"] is not None)
        return list({evaluation.seeds: evaluation for evaluation in sorted_evaluations}.values())

    @property
    def threat_models(self) -> list[str]:
        return sort_threat_models(key.threat_model for key in self.robustness_records)

    @property
    def skipped_attacks(self) -> dict[str, str]:
        """The reason for each attack that was not applicable."""
        reasons = {
            name: reason
            for evaluation in self.evaluations
            for name, reason in evaluation.info["skipped_attacks"].items()
        }
        return {name: reasons[name] for name in sort_attack_names(reasons) if AttackKey(name) not in self.rows}

    @property
    def class_names(self) -> list[str]:
        return self.evaluations[0].run.info["data"]["class_names"]

    def format_label(self, key: str) -> str:
        value = self.labels[key]
        if key == "data_fraction" and value:
            return f"{100 * float(value):.10g}%"
        return self.title if key == "defense" else format_config_value(key, value)

    def estimate_attack(
        self, attack: AttackKey, column: str = "defense_accuracy", unit: Unit = "rate"
    ) -> Estimate | None:
        return estimate_field(self.rows.get(attack, []), column, unit)

    def estimate_image_fraction(self, attack: AttackKey, count_column: str) -> Estimate | None:
        rows = [row for row in self.rows[attack] if row["n"] and row[count_column] is not None]
        return estimate_field(({"fraction": row[count_column] / row["n"]} for row in rows), "fraction")

    def estimate_total(self, column: str, unit: Unit = "rate") -> Estimate | None:
        return estimate_field((evaluation.totals for evaluation in self.seed_evaluations), column, unit)

    def estimate_robustness(self, key: RobustnessKey, field: str = "accuracy", unit: Unit = "rate") -> Estimate | None:
        # The conditional robust accuracy is undefined if no clean image is classified correctly.
        records = (record for record in self.robustness_records.get(key, []) if record["n"] or field != "accuracy")
        return estimate_field(records, field, unit)

    def find_lowest_robustness_key(self, threat_model: str) -> RobustnessKey | None:
        """Runs with different attacks have different keys. The lowest accuracy is the tightest upper bound."""
        keys = [key for key in self.robustness_records if key.threat_model == threat_model]
        return min(keys, key=lambda key: get_value_or_zero(self.estimate_robustness(key)), default=None)


def group_by[Item, Key: Hashable](items: Iterable[Item], get_key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return dict(groups)


def group_by_labels(series_list: Iterable[Series], keys: Sequence[str]) -> list[list[Series]]:
    return list(group_by(series_list, lambda series: tuple(series.labels[key] for key in keys)).values())


def group_by_adversary(series_list: Iterable[Series]) -> list[list[Series]]:
    return group_by_labels(series_list, (*CONDITION_KEYS, *ADVERSARY_KEYS))


def find_differing_labels(series_list: Sequence[Series], ignore: Sequence[str] = ()) -> list[str]:
    keys = [key for key in series_list[0].labels if key not in ignore]
    return [key for key in keys if len({series.labels[key] for series in series_list}) > 1]


def group_runs(runs: Sequence[Run]) -> list[Series]:
    """Return the series of `runs`, in an order that is independent of the order of `runs`."""
    try:
        evaluations = [evaluation for run in runs for evaluation in load_evaluations(run)]
    except (KeyError, TypeError) as error:
        raise AuditError(f"A run's results.csv or run.json lacks a required field: {error!r}") from error
    if not evaluations:
        raise AuditError("There are no results to report: results.csv has no rows.")
    evaluations.sort(
        key=lambda evaluation: (evaluation.seeds, sorted(row["settings_id"] for row in evaluation.rows.values()))
    )
    varied_keys = find_varied_keys(evaluations)
    labels = {
        evaluation: evaluation.labels | {key: get_config_value(evaluation, key) for key in varied_keys}
        for evaluation in evaluations
    }
    groups = group_by(evaluations, lambda evaluation: tuple(labels[evaluation].values()))
    partitions = [_partition_conflicts(group) for group in groups.values()]
    has_conflicts = any(len(partition) > 1 for partition in partitions)
    titles = _select_titles(evaluations)

    series_list = []
    for partition in partitions:
        for model_number, members in enumerate(partition, 1):
            result_label = {"result": str(model_number) if len(partition) > 1 else ""} if has_conflicts else {}
            title = titles[members[0].labels["defense"]]
            series_list.append(_build_series(labels[members[0]] | result_label, title, members))
    series_by_evaluation = {evaluation: series for series in series_list for evaluation in series.evaluations}
    for series in series_list:
        baselines = (
            series_by_evaluation[evaluation.baseline] for evaluation in series.evaluations if evaluation.baseline
        )
        series.baseline = next(baselines, None)
    return sorted(series_list, key=_get_sort_key)


def load_run_series(run: Run) -> list[Series]:
    """Return the series of one run: the audited defense, then its baseline."""
    return sorted(group_runs([run]), key=lambda series: series.is_baseline)


def _partition_conflicts(evaluations: list[StoredEvaluation]) -> list[list[StoredEvaluation]]:
    """Separate different models that have the same name and config."""
    partition: list[list[StoredEvaluation]] = []
    for evaluation in evaluations:
        for members in partition:
            if not any(_has_conflict(evaluation, member) for member in members):
                members.append(evaluation)
                break
        else:
            partition.append([evaluation])
    return partition


def _has_conflict(first_evaluation: StoredEvaluation, second_evaluation: StoredEvaluation) -> bool:
    if len({first_evaluation.info["fingerprint"], second_evaluation.info["fingerprint"]} - {None}) > 1:
        return True
    common_attacks = (
        first_evaluation.rows.keys() & second_evaluation.rows.keys()
        if first_evaluation.seeds == second_evaluation.seeds
        else set()
    )
    return any(
        first_evaluation.rows[attack]["settings_id"] != second_evaluation.rows[attack]["settings_id"]
        for attack in common_attacks
    )


def _select_titles(evaluations: list[StoredEvaluation]) -> dict[str, str]:
    """Map each defense's name to its title, or to the name itself if the title is ambiguous."""
    pairs = {(evaluation.labels["defense"], evaluation.info["title"]) for evaluation in evaluations}
    return {
        name: title if sum(name == pair[0] or title == pair[1] for pair in pairs) == 1 else name
        for name, title in pairs
    }


def _build_series(labels: dict[str, str], title: str, evaluations: list[StoredEvaluation]) -> Series:
    # Among duplicates the last is kept, so complete runs and runs with a baseline come last.
    evaluations = sorted(
        evaluations, key=lambda evaluation: (evaluation.run_error is None, evaluation.baseline is not None)
    )
    rows: dict[AttackKey, dict[str, Record]] = defaultdict(dict)
    robustness_records: dict[RobustnessKey, dict[tuple[int, int], Record]] = defaultdict(dict)
    for evaluation in evaluations:
        for attack, row in evaluation.rows.items():
            rows[attack][row["settings_id"]] = row
        for robustness_record in evaluation.robustness_records:
            key = RobustnessKey(robustness_record["threat"], tuple(sort_attack_names(robustness_record["attacks"])))
            robustness_records[key][evaluation.seeds] = robustness_record
    # A threat model includes the attacks of a weaker one, even those of another run.
    for threat_model, included_threat_models in INCLUDED_THREAT_MODELS.items():
        attack_sets = [set(key.attacks) for key in robustness_records if key.threat_model == threat_model]
        for key in [key for key in robustness_records if key.threat_model in included_threat_models]:
            if attack_sets and not any(set(key.attacks) <= attack_set for attack_set in attack_sets):
                robustness_records[RobustnessKey(threat_model, key.attacks)] = robustness_records[key]
    robustness_keys = sorted(
        robustness_records, key=lambda key: (get_registry_index(key.threat_model, THREAT_MODELS), key)
    )
    return Series(
        labels,
        title,
        evaluations,
        {attack: list(rows[attack].values()) for attack in sort_attacks(rows)},
        {key: list(robustness_records[key].values()) for key in robustness_keys},
    )


def _get_sort_key(series: Series) -> tuple:
    labels = series.labels
    return (
        [labels[key] for key in CONDITION_KEYS],
        not series.is_baseline,
        get_natural_sort_key(labels["defense"]),
        get_registry_index(labels["adversary"], ADVERSARIES),
        [get_natural_sort_key(value) for value in labels.values()],
    )
