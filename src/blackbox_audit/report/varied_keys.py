"""Selection of the config keys that distinguish the evaluations of a report."""

from collections.abc import Sequence

from blackbox_audit.report.evaluations import ADVERSARY_KEYS, CONDITION_KEYS, StoredEvaluation

# A key with one of these prefixes is compared only among evaluations that also share these labels.
_SCOPE_BY_PREFIX = {"adversary": ADVERSARY_KEYS, "defense": ("defense",), "baseline": ("defense",)}


def find_varied_keys(evaluations: Sequence[StoredEvaluation]) -> list[str]:
    """Return a small set of keys such that evaluations that agree on them agree on their whole config.

    A swept key is always included. A key derived from another, as a step size is from `eps`, is not.
    """
    overridden_keys = {key for evaluation in evaluations for key in evaluation.run.info["overrides"]}
    required_keys = {key for evaluation in evaluations for key in evaluation.config}
    optional_keys = {key for evaluation in evaluations for key in evaluation.optional_config} - required_keys
    all_keys = required_keys | optional_keys
    varied_keys = sorted(
        key for key in all_keys & overridden_keys if _is_varied(evaluations, key, [], key in optional_keys)
    )
    for key in sorted(all_keys - set(varied_keys), key=lambda key: (key in optional_keys, key.count("."), key)):
        if _is_varied(evaluations, key, varied_keys, key in optional_keys):
            varied_keys.append(key)
    return varied_keys


def get_config_value(evaluation: StoredEvaluation, key: str) -> str:
    return evaluation.config.get(key) or evaluation.optional_config.get(key, "")


def _is_varied(evaluations: Sequence[StoredEvaluation], key: str, fixed_keys: list[str], is_optional: bool) -> bool:
    scope = CONDITION_KEYS + _SCOPE_BY_PREFIX.get(key.partition(".")[0], ())
    value_by_group: dict[tuple[str, ...], str] = {}
    for evaluation in evaluations:
        if is_optional and key not in evaluation.optional_config:
            continue
        group = (
            *(evaluation.labels[label] for label in scope),
            *(get_config_value(evaluation, fixed_key) for fixed_key in fixed_keys),
        )
        # A key that an earlier release lacked equals one that is null.
        value = get_config_value(evaluation, key) or "null"
        if value_by_group.setdefault(group, value) != value:
            return True
    return False
