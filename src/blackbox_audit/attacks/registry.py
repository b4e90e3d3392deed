"""The attack registry, which the planner, the pipeline, the metrics and the report read. It imports no torch."""

from dataclasses import dataclass
from typing import Literal

from blackbox_audit.errors import AuditError

Mode = Literal["untargeted", "targeted"]

AttackInput = Literal[
    "images",
    "labels",
    "num_classes",
    "model",  # the surrogate ensemble as one module
    "surrogates",  # the list of its members
    "oracle",  # a query session
    "is_randomized",  # whether the defense's predictions vary between queries
    "selector",  # a CandidateSelector
    "undefended_model",  # a list with the baseline as a differentiable module
    "defense_model",  # a list with the defense as a differentiable module
]

_ALL_NORMS = ("linf", "l2")

THREAT_MODELS = {
    "transfer": "Transfer attacks",
    "query": "Query attacks",
    "gray_box": "Gray-box attacks",
    "white_box": "White-box attacks",
    "user": "Your own examples",
}

# An attacker who may query the attacked image can also run a transfer attack on it.
INCLUDED_THREAT_MODELS = {"query": ("transfer",)}


@dataclass(frozen=True, kw_only=True)
class AttackSpec:
    """`function` and `config_class` are "module:name" references, resolved only when the attack is used.

    The pipeline calls `function(*inputs, **arguments, progress=callback)`, where `config_class` builds `arguments`. It
    adds `targeted=` if `modes` has "targeted"; `labels` are then the targets. The function returns the adversarial
    images, or a named tuple of per-image tensors with the field `adversarial`.
    """

    name: str
    title: str
    function: str | None  # None if the examples are generated outside the pipeline
    config_class: str
    threat_model: str | None  # a key of THREAT_MODELS; None if no robust accuracy counts the attack
    inputs: tuple[AttackInput, ...] = ("model", "images", "labels")
    norms: tuple[str, ...] = ("linf",)
    modes: tuple[Mode, ...] = ("untargeted", "targeted")
    is_bounded: bool = True  # False if it minimizes the perturbation and ignores eps
    is_control: bool = False
    is_paper_attack: bool = False
    is_standard_attack: bool = False
    skips_solved_images: bool = False  # those that an attack of an included threat model has solved
    has_optional_surrogates: bool = False
    supports_randomized_defense: bool = True

    @property
    def uses_surrogates(self) -> bool:
        return "model" in self.inputs or "surrogates" in self.inputs

    @property
    def requires_surrogates(self) -> bool:
        return self.uses_surrogates and not self.has_optional_surrogates

    @property
    def uses_selector(self) -> bool:
        return "selector" in self.inputs

    @property
    def uses_undefended_model(self) -> bool:
        return "undefended_model" in self.inputs

    @property
    def uses_oracle(self) -> bool:
        return "oracle" in self.inputs


_SPECS = (
    AttackSpec(
        name="fgsm",
        title="FGSM",
        function="blackbox_audit.attacks.gradient.sign:fgsm",
        config_class="blackbox_audit.config.attacks:FgsmConfig",
        threat_model="transfer",
        is_paper_attack=True,
    ),
    AttackSpec(
        name="ifgsm",
        title="IFGSM",
        function="blackbox_audit.attacks.gradient.sign:ifgsm",
        config_class="blackbox_audit.config.attacks:IfgsmConfig",
        threat_model="transfer",
        is_paper_attack=True,
    ),
    AttackSpec(
        name="pgd",
        title="PGD",
        function="blackbox_audit.attacks.gradient.sign:pgd",
        config_class="blackbox_audit.config.attacks:PgdConfig",
        norms=_ALL_NORMS,
        threat_model="transfer",
        is_paper_attack=True,
    ),
    AttackSpec(
        name="mim",
        title="MIM",
        function="blackbox_audit.attacks.gradient.sign:mim",
        config_class="blackbox_audit.config.attacks:MimConfig",
        threat_model="transfer",
        is_paper_attack=True,
    ),
    AttackSpec(
        name="cw",
        title="C&W",
        function="blackbox_audit.attacks.gradient.carlini_wagner:cw",
        config_class="blackbox_audit.config.attacks:CarliniWagnerConfig",
        threat_model="transfer",
        norms=_ALL_NORMS,
        is_bounded=False,
        is_paper_attack=True,
    ),
    AttackSpec(
        name="ead",
        title="EAD",
        function="blackbox_audit.attacks.gradient.elastic_net:ead",
        config_class="blackbox_audit.config.attacks:ElasticNetConfig",
        threat_model="transfer",
        norms=_ALL_NORMS,
        is_bounded=False,
        is_paper_attack=True,
    ),
    AttackSpec(
        name="transfer",
        title="Transfer",
        function="blackbox_audit.attacks.transfer:run_multi_budget_attack",
        config_class="blackbox_audit.config.attacks:TransferConfig",
        threat_model="transfer",
        inputs=("selector", "surrogates", "images", "labels", "num_classes"),
        norms=_ALL_NORMS,
        is_standard_attack=True,
    ),
    AttackSpec(
        name="guided",
        title="Guided",
        function="blackbox_audit.attacks.query.guided:run_guided_attack",
        config_class="blackbox_audit.config.attacks:GuidedConfig",
        threat_model="query",
        inputs=("oracle", "is_randomized", "surrogates", "images", "labels", "num_classes"),
        norms=_ALL_NORMS,
        is_standard_attack=True,
        skips_solved_images=True,
        has_optional_surrogates=True,
    ),
    AttackSpec(
        name="rays",
        title="RayS",
        function="blackbox_audit.attacks.query.rays:run_rays_attack",
        config_class="blackbox_audit.config.attacks:RaysConfig",
        threat_model="query",
        inputs=("oracle", "images", "labels"),
        modes=("untargeted",),
        supports_randomized_defense=False,
    ),
    AttackSpec(
        name="gray_box",
        title="Gray box",
        function="blackbox_audit.attacks.transfer:run_multi_budget_attack",
        config_class="blackbox_audit.config.attacks:TransferConfig",
        threat_model="gray_box",
        inputs=("selector", "undefended_model", "images", "labels", "num_classes"),
        norms=_ALL_NORMS,
        modes=("untargeted",),
        is_standard_attack=True,
    ),
    AttackSpec(
        name="white_box",
        title="White box",
        function="blackbox_audit.attacks.transfer:run_multi_budget_attack",
        config_class="blackbox_audit.config.attacks:WhiteBoxConfig",
        threat_model="white_box",
        inputs=("selector", "defense_model", "images", "labels", "num_classes"),
        norms=_ALL_NORMS,
        modes=("untargeted",),
        is_standard_attack=True,
    ),
    # The access that the user's attack had is unknown, so no hard-label threat model includes it.
    AttackSpec(
        name="user",
        title="User's",
        function=None,
        config_class="blackbox_audit.config.attacks:AttackMethodConfig",
        threat_model="user",
        inputs=(),
    ),
    AttackSpec(
        name="none",
        title="No attack",
        function="blackbox_audit.attacks.controls:add_sign_noise",
        config_class="blackbox_audit.config.attacks:NoAttackConfig",
        threat_model=None,
        inputs=("images",),
        modes=("untargeted",),
        is_control=True,
    ),
    AttackSpec(
        name="noise",
        title="Noise",
        function="blackbox_audit.attacks.controls:add_sign_noise",
        config_class="blackbox_audit.config.attacks:NoiseConfig",
        threat_model="transfer",
        inputs=("images",),
        modes=("untargeted",),
        is_control=True,
    ),
)

ATTACKS = {spec.name: spec for spec in _SPECS}
"""In display order."""


def get_attack(name: str) -> AttackSpec:
    if name not in ATTACKS:
        raise AuditError(f"Unknown attack {name!r}; expected one of {', '.join(ATTACKS)}")
    return ATTACKS[name]


def format_mode(targeted: bool) -> Mode:
    return "targeted" if targeted else "untargeted"
