"""The values that identify a custom defense, and so select its cache directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from blackbox_audit.cache.digest import compute_digest
from blackbox_audit.config.loading import validate_config
from blackbox_audit.config.schema import AuditConfig
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.defenses import custom
from blackbox_audit.defenses.loading import DefenseSpec
from blackbox_audit.oracle.defense_cache import open_persistent_cache, open_resume_cache

# Keys that a user may change between a failed run and its rerun without losing the query log.
_OPERATIONAL_KEYS: dict[str, Any] = {
    "defense": {"batch_size", "max_retries", "reset", "title"},
    **dict.fromkeys(("cache_dir", "logger", "max_total_queries", "objective", "progress", "threads"), True),
}


@contextmanager
def open_defense_cache(spec: DefenseSpec, config: AuditConfig, dataset: Dataset) -> Iterator[DefenseSpec]:
    """Yield `spec` with its cache directory, if it is a custom defense. An exception marks the run unfinished."""
    if spec.user_function is None or config.cache_dir is None:
        yield spec
        return
    custom_config = validate_config(custom.Config, spec.config.specific_values, ("defense",))
    key_values: list[Any] = [
        config.defense.name,
        custom_config.identity,
        custom_config.function,
        custom_config.arguments,
    ]
    if custom_config.identity is None:
        open_cache = open_resume_cache
        key_values += [spec.is_baseline, dataset, config.model_dump(mode="json", exclude=_OPERATIONAL_KEYS)]
    else:
        open_cache = open_persistent_cache
        key_values += [dataset.image_shape, dataset.num_classes]
    with open_cache(config.cache_dir.expanduser(), str(compute_digest(key_values))) as cache:
        yield replace(spec, cache=cache)
