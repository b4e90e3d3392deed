"""Stages: function calls whose results are cached under a hash of all their inputs.

A stage is a module-level function of a `StageContext` and keyword arguments. It reads nothing else, so its key (source,
arguments, seed, precision, device) is complete. A stored stage returns tensors, numbers and strings in lists and dicts.
"""

import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from blackbox_audit.cache import storage
from blackbox_audit.cache.context import Metrics, StageContext
from blackbox_audit.cache.digest import compute_digest
from blackbox_audit.cache.source_hash import compute_source_hash
from blackbox_audit.torch_utils.backends import use_deterministic_cudnn
from blackbox_audit.torch_utils.seeding import derive_seed, fork_and_seed_rng


@dataclass(frozen=True)
class StageRunner:
    """Defines and runs the stages of one run. Nothing is written if `cache_directory` is None."""

    context: StageContext
    cache_directory: Path | None = None
    scope_name: str = ""  # For display only: scopes share the stages whose keys are equal.
    elapsed_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    values_by_digest: dict[str, Any] = field(default_factory=dict)

    def create_scope(self, scope_name: str, seed: int) -> "StageRunner":
        return replace(self, scope_name=scope_name, context=replace(self.context, seed=seed))

    def define_stage[Value](
        self,
        name: str,
        function: Callable[..., Value],
        /,
        *,
        stored: bool = True,
        dynamic_module_name: str = "",
        cache_directory: Path | None = None,
        **arguments: Any,
    ) -> "Stage[Value]":
        """Define a stage without running it. If an argument is another stage, `function` receives its value.

        Args:
            name: The key from which the stage's seed is derived.
            function: A module-level function.
            stored: False keeps the value in memory only.
            dynamic_module_name: A module that `function` imports dynamically, to include in the source hash.
            cache_directory: Replaces the runner's directory for this stage and for all stages that depend on it.
        """
        display_name = f"{self.scope_name}: {name}" if self.scope_name else name
        context = replace(self.context, name=display_name, seed=derive_seed(self.context.seed, name))
        sources = [
            function.__qualname__,
            compute_source_hash(function.__module__),
            compute_source_hash(dynamic_module_name),
        ]
        environment = [context.device.type, context.precision, torch.__version__]
        digest = compute_digest([sources, environment, context.seed, arguments])
        inherited_directories = (
            argument.cache_directory
            for argument in arguments.values()
            if isinstance(argument, Stage) and argument.cache_directory != self.cache_directory
        )
        cache_directory = cache_directory or next(inherited_directories, self.cache_directory)
        return Stage(self, context, function, arguments, digest, stored, cache_directory)

    def run_stage[Value](self, name: str, function: Callable[..., Value], /, **arguments: Any) -> Value:
        return self.define_stage(name, function, **arguments).value

    @contextmanager
    def measure_time(self, name: str) -> Iterator[None]:
        """Add the duration of the block, excluding nested stages, to `elapsed_seconds[name]`."""
        start_time = time.perf_counter() - sum(self.elapsed_seconds.values())
        yield
        self.elapsed_seconds[name] += time.perf_counter() - sum(self.elapsed_seconds.values()) - start_time


@dataclass(eq=False)
class Stage[Value]:
    """A lazy call: it runs when `value` is read, and a cache hit evaluates none of its arguments."""

    runner: StageRunner
    context: StageContext
    function: Callable[..., Value]
    arguments: dict[str, Any]
    digest: str | None
    stored: bool
    cache_directory: Path | None

    @cached_property
    def value(self) -> Value:
        if self.digest in self.runner.values_by_digest:
            return self.runner.values_by_digest[self.digest]
        with self.runner.measure_time(self.context.name):
            if self.cache_directory and self.digest and self.stored:
                value = self._load_or_compute_value(self.cache_directory / self.digest[:2] / f"{self.digest}.pt")
            else:
                value = self._compute_entry(self._resolve_arguments(), None)["value"]
        if self.digest:
            self.runner.values_by_digest[self.digest] = value
        return value

    def _load_or_compute_value(self, path: Path) -> Value:
        if (entry := storage.load_tensors(path, self.context.device)) is None:
            arguments, checkpoint_directory = self._resolve_arguments(), path.with_suffix(".checkpoints")
            lock = FileLock(path.with_suffix(".lock"))
            with storage.translate_write_errors(path):
                acquired_lock = lock.acquire()
            with acquired_lock:
                if (entry := storage.load_tensors(path, self.context.device)) is None:
                    entry = self._compute_entry(arguments, checkpoint_directory)
                    storage.save_tensors(entry, path)
                    shutil.rmtree(checkpoint_directory, ignore_errors=True)
                    return entry["value"]
        for metrics in entry["metrics"]:
            self._log_metrics(metrics)
        return entry["value"]

    def _resolve_arguments(self) -> dict[str, Any]:
        return {
            name: argument.value if isinstance(argument, Stage) else argument
            for name, argument in self.arguments.items()
        }

    def _compute_entry(self, arguments: dict[str, Any], checkpoint_directory: Path | None) -> dict[str, Any]:
        history = []

        def record_metrics(metrics: Metrics) -> None:
            history.append(metrics)
            self._log_metrics(metrics)

        context = replace(self.context, checkpoint_directory=checkpoint_directory, log=record_metrics)
        with fork_and_seed_rng(context.seed, context.device), use_deterministic_cudnn(context.device):
            return {"value": self.function(context, **arguments), "metrics": history}

    def _log_metrics(self, metrics: Metrics) -> None:
        self.context.log({f"{self.context.name}/{name}": value for name, value in metrics.items()})
