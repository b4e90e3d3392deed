"""audit(): the Python interface to the pipeline that the command line runs."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from blackbox_audit.config.loading import compose_config, parse_audit_config
from blackbox_audit.data.arrays import build_dataset_from_arrays
from blackbox_audit.defenses.loading import build_custom_defense_specs
from blackbox_audit.defenses.user_code import UserFunction
from blackbox_audit.errors import AuditError
from blackbox_audit.pipeline.run import run_audit
from blackbox_audit.report.console import format_run_summary
from blackbox_audit.report.page import render_notebook_html
from blackbox_audit.report.summary import build_summary
from blackbox_audit.report.write import save_run
from blackbox_audit.results.stored import Run

Array = Tensor | np.ndarray


class AuditResult(Run):
    """`table` has the columns of results.csv, `examples` the arrays of examples/, and `info` the keys of run.json."""

    @property
    def summary(self) -> pd.DataFrame:
        """The columns of summary.csv, with one row per defense and threat model."""
        return build_summary(self)

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Store the results with their tables and figures, and return the path of the HTML report."""
        return save_run(self, Path(folder).expanduser())

    def __repr__(self) -> str:
        return format_run_summary(self)

    def _repr_html_(self) -> str:
        return render_notebook_html(self)


def audit(
    defense: Callable[[Tensor], Any],
    attacker_images: Array | Dataset | DataLoader,
    test_images: Array | Dataset | DataLoader,
    test_labels: Array | None = None,
    *,
    eps: float | str | None = None,
    norm: str = "linf",
    attacks: str | Sequence[str] | None = None,
    surrogates: str | nn.Module | Sequence[str | nn.Module] | None = None,
    adversary: str = "strong",
    scale: str = "laptop",
    seed: int = 0,
    max_queries: int | None = None,
    max_total_queries: int | None = None,
    baseline: Callable[[Tensor], Any] | None = None,
    batch_size: int | None = None,
    max_retries: int | None = None,
    reset_defense: Callable[[], object] | None = None,
    num_classes: int | None = None,
    class_names: Sequence[str] | None = None,
    attacker_labels: Array | None = None,
    examples: Array | Mapping[str, Array] | None = None,
    name: str = "custom",
    progress: bool = True,
    overrides: Mapping[str, Any] | None = None,
) -> AuditResult:
    """Measure the robust accuracy of `defense` against a hard-label attacker.

    Args:
        defense: A function or module from a float tensor (N, C, H, W) in [0, 1] to scores, or to one label per image
            with `NULL` for a rejection.
        attacker_images: The attacker's unlabeled images. All images are uint8, or floats in [0, 1].
        test_images: The images to attack.
        test_labels: Their true classes. Optional if `test_images` yields (image, label) pairs.
        eps: The perturbation budget for pixels in [0, 1], as a float or a string such as "8/255". Required.
        norm: "linf" or "l2".
        attacks: "standard" (the default), "all" for the paper's twelve and "transfer", or names such as "mim".
        surrogates: Modules, or names of timm models to download, that the strong adversary adds to its own.
        adversary: "strong", "adaptive" or "pure".
        scale: "smoke", "laptop" or "paper".
        seed: Determines the result on a given machine.
        max_queries: The attacker's query budget. Scoring queries are counted separately.
        max_total_queries: A hard cap on all images sent to `defense`, scoring and retries included.
        baseline: The undefended model, against which the improvement is computed.
        batch_size: The maximum number of images per call of `defense` and of `baseline`.
        max_retries: The retries of a call after a transient error. None selects the default of `defense.max_retries`.
        reset_defense: A function without arguments that clears the query history of a stateful `defense`.
        num_classes: Required only if the highest class does not occur in the labels.
        class_names: The class names in the report.
        attacker_labels: The true labels of `attacker_images`, for the pure adversary and `dataset.split=validation`.
        examples: Your own adversarial examples for the first test images, or a dict with `adversarial` and optionally
            `indices` and `targets`.
        name: The defense's name in the results. By default the report shows the name of its function or class.
        progress: False disables all output.
        overrides: Any other key of the command line, such as {"attack.images": 200}.
    """
    for parameter, value in (("defense", defense), ("baseline", baseline), ("reset_defense", reset_defense)):
        if not callable(value) and (value is not None or parameter == "defense"):
            raise AuditError(f"{parameter}: expected a function or a module, got a {type(value).__name__}.")
    methods = [attacks] if isinstance(attacks, str) else None if attacks is None else list(attacks)
    is_suite = methods in (["standard"], ["all"])
    surrogate_sources = [surrogates] if isinstance(surrogates, str | nn.Module) else list(surrogates or ())
    if invalid_sources := [source for source in surrogate_sources if not isinstance(source, str | nn.Module)]:
        raise AuditError(f"surrogates: expected modules or timm names, got a {type(invalid_sources[0]).__name__}.")
    surrogate_names = [source if isinstance(source, str) else type(source).__name__ for source in surrogate_sources]
    values = {
        "dataset.root": "<arrays>",
        "defense.function": "<defense>",
        "defense.baseline": None if baseline is None else "<baseline>",
        "defense.name": name.replace("${", r"\${"),
        "defense.batch_size": batch_size,
        **({} if max_retries is None else {"defense.max_retries": max_retries}),
        **({} if methods is None else {"attack": methods[0]} if is_suite else {"attack.methods": methods}),
        **({"adversary.surrogates": surrogate_names} if surrogate_names else {}),
        "attack.examples": None if examples is None else "<examples>",
        "eps": eps,
        "norm": norm,
        "seed": seed,
        "max_queries": max_queries,
        "max_total_queries": max_total_queries,
        "progress": progress,
        "cache_dir": None,
        **(overrides or {}),
    }
    if fixed_groups := sorted(values.keys() & {"dataset", "defense", "logger"}):
        raise AuditError(f"overrides: the group {fixed_groups[0]} can be selected only on the command line.")
    if "defense.reset" in values:
        raise AuditError("overrides: pass reset_defense to audit() instead of defense.reset.")
    choices = {"dataset": "custom", "defense": "custom", "adversary": adversary, "scale": scale, "logger": "none"}
    choices |= {group: values.pop(group) for group in ("adversary", "attack", "protocol", "scale") if group in values}
    values = {key: value.tolist() if isinstance(value, Array | np.generic) else value for key, value in values.items()}
    composed_config = compose_config(choices, values)
    # The image size is not known yet. Small images have the larger pool, so this bounds the attacker's images to read.
    preliminary_config = parse_audit_config(composed_config)
    reads_full_pool = preliminary_config.dataset.split == "validation" or preliminary_config.scale.name == "paper"
    dataset = build_dataset_from_arrays(
        attacker_images,
        attacker_labels,
        test_images,
        test_labels,
        num_classes,
        class_names,
        image_size=preliminary_config.dataset.image_size,
        max_attacker_images=None if reads_full_pool else preliminary_config.adversary.images,
    )
    config = parse_audit_config(composed_config, dataset.image_shape)

    example_arrays = examples if examples is None or isinstance(examples, Mapping) else {"adversarial": examples}
    defense_specs = build_custom_defense_specs(
        config.defense, UserFunction(defense, reset_defense), None if baseline is None else UserFunction(baseline)
    )
    log_message = print if config.progress else lambda message: None
    try:
        run = run_audit(
            config, dataset, defense_specs, example_arrays, log_message, surrogates=surrogate_sources or None
        )
    except AuditError as error:
        if partial_run := error.partial_result:
            error.partial_result = AuditResult(partial_run.table, partial_run.info, partial_run.examples)
        raise
    return AuditResult(run.table, run.info, run.examples)
