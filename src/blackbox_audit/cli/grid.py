"""The jobs of a grid sweep, enumerated before Hydra launches them."""

from collections import Counter
from itertools import product

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig

from blackbox_audit.errors import AuditError

# The overrides that determine a job's data, its scale and whether it is skipped.
_GROUPING_PREFIXES = ("dataset", "defense=", "scale=", "experiment=", "only_reported=")


def is_job_skipped(config: DictConfig) -> bool:
    family = config.dataset.family
    return bool(config.only_reported and family and family not in config.defense.reported_on)


def is_grid_sweep(config: DictConfig) -> bool:
    return bool(config.hydra.sweeper._target_.endswith(".BasicSweeper"))


def compose_job_groups(config: DictConfig) -> list[tuple[DictConfig, int]]:
    """Return one job's config and the job count for each combination of dataset, defense and scale in the grid.

    Composing every job's config would take about 0.1 s per job.
    """
    loader = GlobalHydra.instance().config_loader()
    configured_axes = [f"{key}={values}" for key, values in (config.hydra.sweeper.params or {}).items()]
    overrides = OverridesParser.create(loader).parse_overrides([*configured_axes, *config.hydra.overrides.task])
    axes = {override.get_key_element(): _expand_override(override) for override in overrides}
    jobs = list(product(*axes.values()))
    group_keys = [
        tuple(override for override in job if override.lstrip("+").startswith(_GROUPING_PREFIXES)) for job in jobs
    ]
    job_by_key = dict(zip(group_keys, jobs, strict=True))
    return [
        (
            loader.load_configuration("config", list(job_by_key[key]), RunMode.RUN, validate_sweep_overrides=False),
            job_count,
        )
        for key, job_count in Counter(group_keys).items()
    ]


def _expand_override(override: Override) -> list[str]:
    key = override.get_key_element()
    if not override.is_sweep_override():
        return [f"{key}={override.get_value_element_as_str()}"]
    if not override.is_discrete_sweep():
        raise AuditError(
            f"{override.input_line}: a grid requires a list or a range. For an interval, add +sweeper=optuna."
        )
    return [f"{key}={value}" for value in override.sweep_string_iterator()]
