"""Captions and notes shared by the tables, the figures and the printed output."""

from collections.abc import Iterable, Sequence

from blackbox_audit.report.evaluations import CONDITION_KEYS
from blackbox_audit.report.names import (
    HARD_LABEL_THREAT_MODELS,
    NORM_TITLES,
    REFERENCE_THREAT_MODELS,
    format_config_value,
    format_threat_model,
    sort_threat_models,
)
from blackbox_audit.report.series import Series, group_by
from blackbox_audit.report.text import join_distinct

_UPPER_BOUND_CAVEAT = (
    "These results are upper bounds on robustness against a hard-label attacker: a stronger attack can only lower them."
)
_ADAPTIVE_CAVEAT = (
    "\"Adaptive\" is the paper's term for an adversary that trains a surrogate on the defense's labels, and its "
    "percentage is the fraction of the attacker's images that it uses. It is not a white-box attack designed for the "
    "defense."
)
UNBOUNDED_NOTE = "* The attack is unbounded. Its examples count toward robust accuracy only where they are within eps."
CONDITIONAL_ACCURACY_NOTE = (
    "Conditional robust accuracy: the fraction of the correctly classified clean images on which every untargeted "
    "attack within eps fails."
)
ROBUST_ACCURACY_NOTE = (
    "Robust accuracy is clean accuracy times conditional robust accuracy, so clean errors and rejections count "
    "against it."
)
_SCALE_CAVEAT = "Below paper scale: fewer images, smaller networks and less training than in the paper."
_ACCESS_DESCRIPTIONS = {
    "transfer": "queries the defense on its own images only",
    "query": "may also query the attacked image",
}
_MAX_LISTED_VALUES = 4


def describe_threat_model(series_list: Sequence[Series]) -> str:
    """Return one sentence that states the attacker's access and perturbation budget."""
    norms = " or ".join(dict.fromkeys(format_norm(series) for series in series_list))
    budget = f"an {norms} perturbation budget of {_describe_eps(series_list)}"
    threat_models = sort_threat_models(name for series in series_list for name in series.threat_models)
    access_descriptions = [
        f"{_ACCESS_DESCRIPTIONS[name]} ({name})" for name in threat_models if name in HARD_LABEL_THREAT_MODELS
    ]
    clauses = [
        f"a hard-label attacker with {budget}"
        + (f", who {' or '.join(access_descriptions)}" if access_descriptions else "")
    ]
    if "user" in threat_models:
        clauses = clauses if access_descriptions else [budget]
        clauses.append("the access of the attack that generated your examples (user) is unknown")
    if references := [format_threat_model(name) for name in threat_models if name in REFERENCE_THREAT_MODELS]:
        clauses.append(f"the {' and '.join(references)} reference rows use model weights, which it lacks")
    return f"Threat model: {'; '.join(clauses)}."


def _describe_eps(series_list: Sequence[Series]) -> str:
    """Name the datasets only if their budgets differ."""
    texts = {
        dataset: _format_eps_values(group)
        for dataset, group in group_by(series_list, lambda series: series.labels["dataset"]).items()
    }
    if len(set(texts.values())) == 1:
        return _format_eps_values(series_list)
    return " and ".join(f"{text} on {dataset}" for dataset, text in texts.items())


def _format_eps_values(series_list: Sequence[Series]) -> str:
    eps_values = {evaluation.config["eps"] for series in series_list for evaluation in series.evaluations} - {"null"}
    eps_texts = [format_config_value("eps", text) for text in sorted(eps_values, key=float)] or ["eps"]
    return ", ".join(eps_texts) if len(eps_texts) <= _MAX_LISTED_VALUES else f"{eps_texts[0]} to {eps_texts[-1]}"


def format_norm(series: Series) -> str:
    return NORM_TITLES.get(series.labels["norm"], series.labels["norm"])


def format_report_title(series_list: Sequence[Series]) -> str:
    defenses = [series for series in series_list if not series.is_baseline] or series_list
    titles = {series.title for series in defenses}
    defense_titles = join_distinct(titles) if len(titles) <= _MAX_LISTED_VALUES else f"{len(titles)} defenses"
    # "custom" is the default name of the user's data, and identifies nothing.
    datasets = join_distinct(series.labels["dataset"] for series in series_list)
    return defense_titles if datasets == "custom" else f"{defense_titles} on {datasets}"


def get_conditions(series_list: Sequence[Series]) -> dict[str, str]:
    rows = [row for series in series_list for attack_rows in series.rows.values() for row in attack_rows]
    return {key: join_distinct(series.labels[key] for series in series_list) for key in CONDITION_KEYS} | {
        "search": join_distinct(row["search"] for row in rows if row["search"]) or "none",
        "attacked_images": format_range(row["n"] for row in rows),
        "test_images": format_range(row["test_images"] for row in rows),
    }


def format_conditions(series_list: Sequence[Series]) -> str:
    conditions = get_conditions(series_list)
    search = "" if conditions["search"] == "none" else f"search {conditions['search']}; "
    infos = [evaluation.run.info for series in series_list for evaluation in series.evaluations]
    splits = join_distinct(info["config"]["dataset"]["split"] for info in infos)
    return (
        f"Dataset {conditions['dataset']}; norm {conditions['norm']}; scale {conditions['scale']}; "
        f"protocol {conditions['protocol']}; precision {conditions['precision']}; {search}"
        f"{conditions['attacked_images']} images per attack; "
        f"{conditions['test_images']} clean images from the {splits} split."
    )


def format_caption(series_list: Sequence[Series]) -> str:
    """Return the conditions and the scale's caveat, which a document states once."""
    is_paper_scale = all(series.labels["scale"] == "paper" for series in series_list)
    return format_conditions(series_list) + ("" if is_paper_scale else f" {_SCALE_CAVEAT}")


def format_caveats(series_list: Sequence[Series]) -> str:
    has_adaptive_adversary = any(series.labels["adversary"] == "adaptive" for series in series_list)
    return f"{_UPPER_BOUND_CAVEAT} {_ADAPTIVE_CAVEAT}" if has_adaptive_adversary else _UPPER_BOUND_CAVEAT


def format_range(image_counts: Iterable[int]) -> str:
    values = [int(image_count) for image_count in image_counts]
    return str(values[0]) if len(set(values)) == 1 else f"{min(values)} to {max(values)}"
