"""The adversary registry, which the schema, the planner, the pipeline and the report read. It imports no torch."""

from dataclasses import dataclass
from typing import Literal

from blackbox_audit.errors import AuditError

AdversaryInput = Literal["labels", "num_classes", "oracle", "budget", "eps", "norm", "user_surrogates"]


@dataclass(frozen=True, kw_only=True)
class AdversarySpec:
    """`module` defines two functions, and is imported only when the adversary is used:

    - `build_surrogates(config, image_shape, num_classes)` returns the untrained networks;
    - `train_surrogates(context, config, images, **inputs)` returns a `SurrogateTrainingResult`.
    """

    name: str
    module: str
    config_class: str  # a "module:name" reference
    inputs: tuple[AdversaryInput, ...]
    is_paper_adversary: bool = False
    has_float_queries: bool = False  # False if its queries keep the dtype of the attacker's images
    extra_attacks: tuple[str, ...] = ()  # added to the paper's attacks when attack.methods is null

    @property
    def uses_oracle(self) -> bool:
        return "oracle" in self.inputs


_SPECS = (
    AdversarySpec(
        name="pure",
        module="blackbox_audit.adversaries.pure",
        config_class="blackbox_audit.config.adversary:PureConfig",
        inputs=("labels", "num_classes"),
        is_paper_adversary=True,
    ),
    AdversarySpec(
        name="adaptive",
        module="blackbox_audit.adversaries.adaptive",
        config_class="blackbox_audit.config.adversary:AdaptiveConfig",
        inputs=("oracle", "budget"),
        is_paper_adversary=True,
        has_float_queries=True,
    ),
    AdversarySpec(
        name="strong",
        module="blackbox_audit.adversaries.strong",
        config_class="blackbox_audit.config.adversary:StrongConfig",
        inputs=("oracle", "budget", "eps", "norm", "user_surrogates"),
        extra_attacks=("transfer",),
    ),
)

ADVERSARIES = {spec.name: spec for spec in _SPECS}
"""In display order."""


def get_adversary(name: str) -> AdversarySpec:
    if name not in ADVERSARIES:
        raise AuditError(f"Unknown adversary {name!r}; expected one of {', '.join(ADVERSARIES)}")
    return ADVERSARIES[name]
