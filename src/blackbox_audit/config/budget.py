"""The allocation of `max_queries` and `max_total_queries`, before the first query."""

import math
from dataclasses import dataclass

from blackbox_audit.adversaries.registry import get_adversary
from blackbox_audit.config.plan import PlannedAttack, requires_surrogate_training
from blackbox_audit.config.schema import AuditConfig
from blackbox_audit.constants import MAX_PROBE_BATCH_COUNT
from blackbox_audit.errors import AuditError

# Per image, for choosing among an attack's candidates. A deterministic defense needs one query for each candidate.
_SELECTION_QUERIES = 200
_LIMITED_SELECTION_QUERIES = 14
_MIN_IMAGES_WITH_SELECTION = 100
_PROBE_COUNT, _MIN_PROBE_COUNT = 192, 8
_RESERVED_FRACTION = 0.1
QUERIES_PER_UNTARGETED_EXAMPLE = 2  # one to score the example, and one for the worst case


@dataclass(frozen=True)
class QueryPlan:
    attacks: list[PlannedAttack]
    test_image_count: int
    surrogate_queries: int | None  # None: as many as the adversary requests
    selection_queries: int
    probe_count: int  # images per batch of the test for randomness and state

    @property
    def max_probe_queries(self) -> int:
        """The channel layout test uses the probe queries that remain after the test for randomness and state."""
        return MAX_PROBE_BATCH_COUNT * self.probe_count

    @property
    def max_scoring_queries(self) -> int:
        queries_per_image = [_count_scoring_queries(attack, self.selection_queries) for attack in self.attacks]
        example_queries = sum(
            attack.images * query_count for attack, query_count in zip(self.attacks, queries_per_image, strict=True)
        )
        return self.test_image_count + self.max_probe_queries + example_queries


def count_reserved_queries(max_total_queries: int) -> int:
    """Return the part of `max_total_queries` that is not allocated, for retries and the probes of a cached defense."""
    return math.ceil(_RESERVED_FRACTION * max_total_queries)


def plan_queries(
    attacks: list[PlannedAttack], config: AuditConfig, test_image_count: int, user_example_count: int = 0
) -> QueryPlan:
    """Under `max_total_queries`, scoring gets at most half of the queries, and the attacker the rest.

    With user examples, every test image is scored, because the examples refer to them by index.
    """
    probe_count = min(_PROBE_COUNT, max(test_image_count // 2, _MIN_PROBE_COUNT))
    if config.max_total_queries is None:
        attacks, surrogate_queries = _allocate_attacker_queries(attacks, config, config.max_queries, "max_queries")
        return QueryPlan(attacks, test_image_count, surrogate_queries, _SELECTION_QUERIES, probe_count)

    available_queries = (
        config.max_total_queries
        - count_reserved_queries(config.max_total_queries)
        - QUERIES_PER_UNTARGETED_EXAMPLE * user_example_count
    )
    scoring_queries = available_queries // 2
    probe_count = min(probe_count, max(scoring_queries // (10 * MAX_PROBE_BATCH_COUNT), _MIN_PROBE_COUNT))
    if not user_example_count:
        test_image_count = min(test_image_count, scoring_queries // 4)
    example_queries = scoring_queries - test_image_count - MAX_PROBE_BATCH_COUNT * probe_count

    def count_affordable_images(selection_queries: int) -> int:
        return example_queries // sum(_count_scoring_queries(attack, selection_queries) for attack in attacks)

    required_image_count = min(_MIN_IMAGES_WITH_SELECTION, max(attack.images for attack in attacks))
    has_selection = count_affordable_images(_LIMITED_SELECTION_QUERIES) >= required_image_count
    selection_queries = _LIMITED_SELECTION_QUERIES if has_selection else 0
    image_count = min(count_affordable_images(selection_queries), test_image_count)
    if image_count < 1:
        raise AuditError(
            f"max_total_queries={config.max_total_queries} is too small to score one example of each attack. "
            "Increase it, or select fewer attacks."
        )
    attacks = [attack.model_copy(update={"images": min(attack.images, image_count)}) for attack in attacks]
    scoring_plan = QueryPlan(attacks, test_image_count, None, selection_queries, probe_count)
    attacker_queries, key = available_queries - scoring_plan.max_scoring_queries, "max_total_queries"
    if config.max_queries is not None and config.max_queries < attacker_queries:
        attacker_queries, key = config.max_queries, "max_queries"
    attacks, surrogate_queries = _allocate_attacker_queries(attacks, config, attacker_queries, key)
    return QueryPlan(attacks, test_image_count, surrogate_queries, selection_queries, probe_count)


def _count_scoring_queries(attack: PlannedAttack, selection_queries: int) -> int:
    """Return an upper bound per image. Controls and targeted attacks are not part of a worst case."""
    spec = attack.spec
    example_queries = 1 if spec.is_control or attack.targeted else QUERIES_PER_UNTARGETED_EXAMPLE
    return example_queries + (selection_queries if spec.uses_selector else 0)


def _allocate_attacker_queries(
    attacks: list[PlannedAttack], config: AuditConfig, budget: int | None, key: str
) -> tuple[list[PlannedAttack], int | None]:
    """Fit the query attacks to `budget`, and return them with the remainder, which is for surrogate training.

    At least half is reserved for surrogate training if that queries the oracle. `key` names the budget in errors.
    """
    if budget is None:
        return attacks, None
    reserves_half = requires_surrogate_training(config, attacks) and get_adversary(config.adversary.name).uses_oracle
    available_queries = budget // 2 if reserves_half else budget
    requested_queries = sum(attack.max_query_count for attack in attacks)
    if requested_queries > available_queries:
        attacks = [_reduce_queries(attack, available_queries, requested_queries, key) for attack in attacks]
    return attacks, budget - sum(attack.max_query_count for attack in attacks)


def _reduce_queries(attack: PlannedAttack, available_queries: int, requested_queries: int, key: str) -> PlannedAttack:
    if not attack.spec.uses_oracle:
        return attack
    queries_per_image = attack.arguments["queries"] * available_queries // requested_queries
    if queries_per_image == 0 and not attack.spec.skips_solved_images:
        raise AuditError(
            f"{key} leaves {attack.method} no query for each of its {attack.images} images. "
            f"Increase {key}, or decrease attack.images."
        )
    return attack.model_copy(update={"arguments": {**attack.arguments, "queries": queries_per_image}})
