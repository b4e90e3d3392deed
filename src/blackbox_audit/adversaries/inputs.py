"""The adversary's image and query counts, and the validation of its inputs."""

from blackbox_audit.adversaries.base import MIN_IMAGE_COUNT
from blackbox_audit.adversaries.registry import get_adversary
from blackbox_audit.config.adversary import AdversaryConfig
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.errors import AuditError


def count_attacker_images(config: AdversaryConfig, dataset: Dataset) -> int:
    pool_size = min(config.images, len(dataset.train_images))
    return min(pool_size, max(round(pool_size * config.data_fraction), MIN_IMAGE_COUNT))


def compute_max_query_count(config: AdversaryConfig, dataset: Dataset, budget: int | None) -> int:
    """Return the maximum number of queries for surrogate training."""
    query_count = config.compute_max_query_count(count_attacker_images(config, dataset))
    return query_count if budget is None else min(query_count, budget)


def validate_adversary(config: AdversaryConfig, dataset: Dataset, budget: int | None) -> None:
    spec = get_adversary(config.name)
    if "labels" in spec.inputs and dataset.train_labels is None:
        raise AuditError(f"The {spec.name} adversary requires attacker_labels, got None.")
    if spec.uses_oracle and budget is not None and budget < MIN_IMAGE_COUNT:
        raise AuditError(
            f"max_queries or max_total_queries leaves {budget} queries for surrogate training, and the {spec.name} "
            f"adversary requires at least {MIN_IMAGE_COUNT}. Increase it, or choose an adversary that makes no query."
        )
