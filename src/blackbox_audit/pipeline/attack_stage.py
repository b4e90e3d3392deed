"""The stage that generates one attack's adversarial examples."""

from pkgutil import resolve_name
from typing import Any

from torch import Tensor, nn

from blackbox_audit.adversaries.surrogates import SurrogateEnsemble
from blackbox_audit.attacks.registry import AttackInput
from blackbox_audit.attacks.selection import CandidateSelector
from blackbox_audit.cache.context import StageContext
from blackbox_audit.cache.stages import Stage, StageRunner
from blackbox_audit.config.plan import PlannedAttack
from blackbox_audit.oracle.session import Oracle


def define_attack_stage(
    stages: StageRunner,
    attack: PlannedAttack,
    images: Tensor,
    labels_or_targets: Tensor,
    num_classes: int,
    surrogates: Stage[SurrogateEnsemble] | None,
    reference_model: Stage[nn.Module | None] | None,
    oracle: Stage[Oracle],
    is_randomized: bool,
    selection_queries: int,
) -> Stage[dict[str, Tensor]]:
    """The stage's key covers the attack's own module, and only the inputs that its registry entry lists."""
    spec = attack.spec
    assert spec.function is not None
    mode_arguments = {"targeted": attack.targeted} if "targeted" in spec.modes else {}
    uses_defense = spec.uses_oracle or spec.uses_selector
    return stages.define_stage(
        attack.stage_name,
        generate_adversarial_examples,
        dynamic_module_name=spec.function.partition(":")[0],
        function_reference=spec.function,
        input_names=spec.inputs,
        keyword_arguments={**attack.arguments, **mode_arguments},
        images=images,
        labels_or_targets=labels_or_targets,
        num_classes=num_classes,
        surrogates=surrogates if spec.uses_surrogates else None,
        # The stage inherits the cache directory of its first such argument, which must not be the baseline's.
        oracle=oracle if uses_defense else None,
        reference_model=reference_model,
        is_randomized=is_randomized and uses_defense,
        query_budget=selection_queries if spec.uses_selector else attack.max_query_count,
    )


def generate_adversarial_examples(
    context: StageContext,
    function_reference: str,
    input_names: tuple[AttackInput, ...],
    keyword_arguments: dict[str, Any],
    images: Tensor,
    labels_or_targets: Tensor,
    num_classes: int,
    surrogates: SurrogateEnsemble | None,
    reference_model: nn.Module | None,
    oracle: Oracle | None,
    is_randomized: bool,
    query_budget: int,
) -> dict[str, Tensor]:
    """Call the attack's function as `AttackSpec` describes, and return its per-image tensors by name.

    `query_budget` is per image for a selector, and in total for an oracle.
    """
    inputs: dict[AttackInput, Any] = {
        "images": images,
        "labels": labels_or_targets,
        "num_classes": num_classes,
        "is_randomized": is_randomized,
        "model": surrogates,
        "surrogates": list(surrogates.members) if surrogates else [],
        "undefended_model": [reference_model],
        "defense_model": [reference_model],
    }
    if oracle and "oracle" in input_names:
        inputs["oracle"] = oracle.open_session(context.seed, query_budget)
    if oracle and "selector" in input_names:
        session, targeted = oracle.open_session(context.seed), keyword_arguments.get("targeted", False)
        inputs["selector"] = CandidateSelector(
            session, images, labels_or_targets, targeted, is_randomized, query_budget
        )
    function = resolve_name(function_reference)
    # A reference row differentiates the user's own model, whose arithmetic is never changed.
    with context.create_progress_bar(len(images)) as progress_bar, context.autocast(enabled=reference_model is None):
        result = function(*(inputs[name] for name in input_names), **keyword_arguments, progress=progress_bar.update)
    return {"adversarial": result} if isinstance(result, Tensor) else result._asdict()
