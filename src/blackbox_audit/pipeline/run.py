"""A complete audit, from a validated config and a loaded dataset to results. Shared by the command line and audit()."""

import platform
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.metadata import version
from typing import Any

import torch
from torch import nn

from blackbox_audit.cache.context import Metrics, StageContext
from blackbox_audit.cache.stages import StageRunner
from blackbox_audit.config.schema import AuditConfig
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.defenses.loading import DefenseSpec
from blackbox_audit.errors import AuditError
from blackbox_audit.pipeline.defense_identity import open_defense_cache
from blackbox_audit.pipeline.evaluation import Evaluator
from blackbox_audit.pipeline.preparation import AuditInputs, prepare_audit
from blackbox_audit.results.metrics import select_partial_evaluations
from blackbox_audit.results.record import build_run_record
from blackbox_audit.results.stored import Run
from blackbox_audit.torch_utils.devices import select_precision
from blackbox_audit.version import VERSION


def run_audit(
    config: AuditConfig,
    dataset: Dataset,
    defense_specs: list[DefenseSpec],
    examples: Mapping[str, Any] | None = None,
    log_message: Callable[[str], None] = lambda message: None,
    log_metrics: Callable[[Metrics], None] = lambda metrics: None,
    *,
    surrogates: Sequence[str | nn.Module] | None = None,
    store_run: Callable[[Run], object] = lambda run: None,
) -> Run:
    """Evaluate each of `defense_specs`. `surrogates` replaces the names in `adversary.surrogates`.

    `store_run` receives the results before the cache of a custom defense without an identity is deleted. If it raises,
    as on a full disk, a rerun recomputes no stage. If the run fails after an attack has finished, `store_run` and
    `AuditError.partial_result` receive what is finished.
    """
    inputs = prepare_audit(config, dataset, defense_specs, examples, surrogates)
    device, precision = inputs.device, select_precision(config.precision, inputs.device)
    log_message(
        f"{config.scale.name.capitalize()} scale, on {device} in {precision}. It requires about "
        f"{inputs.memory_bytes / 1e9:.1f} GB of memory, and sends up to {inputs.max_query_count:,} images to each "
        f"defense, {'including' if config.max_total_queries else 'excluding'} retries."
    )
    context = StageContext(device=device, precision=precision, log=log_metrics, show_progress=config.progress)
    stages = StageRunner(context, config.cache_dir and config.cache_dir.expanduser())
    with _isolate_torch_state(config.threads, device), ExitStack() as cache_stack:
        specs = [cache_stack.enter_context(open_defense_cache(spec, config, inputs.dataset)) for spec in defense_specs]
        baseline = next((spec for spec in specs if spec.is_baseline), None)
        evaluators = [Evaluator(inputs, stages, spec, baseline, log_message) for spec in specs]
        evaluations = [evaluator.evaluation for evaluator in evaluators]
        try:
            for evaluator in evaluators:
                evaluator.evaluate_defense()
        except AuditError as error:
            if finished_evaluations := select_partial_evaluations(evaluations):
                metadata = _collect_run_metadata(inputs, stages) | {"error": str(error)}
                error.partial_result = build_run_record(config, finished_evaluations, metadata)
                store_run(error.partial_result)
            raise
        run = build_run_record(config, evaluations, _collect_run_metadata(inputs, stages))
        store_run(run)
    return run


@contextmanager
def _isolate_torch_state(thread_count: int | None, device: torch.device) -> Iterator[None]:
    """Disable the caller's autocast and inference mode, and restore its thread count and `random` state on exit."""
    caller_thread_count = torch.get_num_threads()
    random_state = random.getstate()  # Lightning imports rich, which draws from `random` at import time.
    try:
        torch.set_num_threads(thread_count or caller_thread_count)
        with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_num_threads(caller_thread_count)
        random.setstate(random_state)


def _collect_run_metadata(inputs: AuditInputs, stages: StageRunner) -> dict[str, Any]:
    dataset, device = inputs.dataset, inputs.device
    return {
        "error": None,
        "versions": _get_library_versions(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "precision": stages.context.precision,
        "threads": torch.get_num_threads(),
        "data": {
            "name": inputs.config.dataset.name,
            "hash": dataset.digest,
            "image_shape": list(dataset.image_shape),
            "class_names": list(dataset.class_names),
            "train_images": len(dataset.train_images),
            "test_images": len(dataset.test_images),
            "duplicate_attacker_images": len(dataset.train_images) - len(inputs.attacker_dataset.train_images),
        },
        "seconds": {name: round(seconds, 3) for name, seconds in stages.elapsed_seconds.items()},
    }


@cache
def _get_library_versions() -> dict[str, str]:
    packages = ("torch", "pytorch-lightning", "numpy")
    return {
        "python": platform.python_version(),
        "blackbox-audit": VERSION,
        **{name: version(name) for name in packages},
    }
