"""The config class of each built-in attack, which derives the arguments of the attack's function."""

from typing import Any

from blackbox_audit.config.base import BaseConfig
from blackbox_audit.config.schema import AuditConfig


class AttackMethodConfig(BaseConfig):
    """A subclass's fields are the keys of `attack.<name>`, with their defaults in conf/attack/<name>.yaml."""

    def get_image_count(self, config: AuditConfig) -> int:
        return config.attack.images

    def build_arguments(self, config: AuditConfig) -> dict[str, Any]:
        """Return the function's keyword arguments. A query attack must include `queries`, its budget per image."""
        return {"eps": config.effective_eps, **self.model_dump()}


class NoAttackConfig(AttackMethodConfig):
    def build_arguments(self, config: AuditConfig) -> dict[str, Any]:
        return {"eps": 0.0}


class NoiseConfig(AttackMethodConfig):
    def build_arguments(self, config: AuditConfig) -> dict[str, Any]:
        # With the paper's attacks, whose examples are not rounded to 8 bits, the control is not rounded either.
        quantization = {"quantize": True} if config.attack.is_standard_suite else {}
        return {"eps": config.effective_eps, **_build_norm_argument(config), **quantization}


class FgsmConfig(AttackMethodConfig):
    def build_arguments(self, config: AuditConfig) -> dict[str, Any]:
        return {"eps": config.protocol.fgsm_eps if config.eps is None else config.eps}


class IfgsmConfig(AttackMethodConfig):
    def build_arguments(self, config: AuditConfig) -> dict[str, Any]:
        step_size = config.attack.step_size
        if step_size is None:
            step_size = self._get_default_step_size(config)
        return {"eps": config.effective_eps, "step_size": step_size, "steps": config.attack.steps}

    def _get_default_step_size(self, config: AuditConfig) -> float | None:
        return _scale_with_eps(config.protocol.step_size, config)


class PgdConfig(IfgsmConfig):
    def build_arguments(self, config: AuditConfig) -> dict[str, Any]:
        random_start = config.attack.random_start
        if random_start is None:
            random_start = _scale_with_eps(config.protocol.random_start, config)
        return {**super().build_arguments(config), "random_start": random_start, **_build_norm_argument(config)}

    def _get_default_step_size(self, config: AuditConfig) -> float | None:
        # The protocol's steps sum to eps, which cannot also cancel an L2 random start. None selects pgd's default.
        return None if config.norm == "l2" else super()._get_default_step_size(config)


class MimConfig(IfgsmConfig):
    def build_arguments(self, config: AuditConfig) -> dict[str, Any]:
        return {**super().build_arguments(config), "decay": config.attack.decay}


class CarliniWagnerConfig(AttackMethodConfig):
    def get_image_count(self, config: AuditConfig) -> int:
        return config.attack.search.images

    def build_arguments(self, config: AuditConfig) -> dict[str, Any]:
        return config.attack.search.model_dump(exclude={"images", "beta"})


class ElasticNetConfig(CarliniWagnerConfig):
    def build_arguments(self, config: AuditConfig) -> dict[str, Any]:
        return config.attack.search.model_dump(exclude={"images"})


class TransferConfig(AttackMethodConfig):
    def build_arguments(self, config: AuditConfig) -> dict[str, Any]:
        return {"eps": config.effective_eps, "norm": config.norm, "steps": config.attack.transfer_steps}


class WhiteBoxConfig(TransferConfig):
    def build_arguments(self, config: AuditConfig) -> dict[str, Any]:
        return {**super().build_arguments(config), "augment": False}


class GuidedConfig(TransferConfig):
    def build_arguments(self, config: AuditConfig) -> dict[str, Any]:
        return {**super().build_arguments(config), "queries": config.attack.queries or config.attack.guided_queries}


class RaysConfig(AttackMethodConfig):
    def build_arguments(self, config: AuditConfig) -> dict[str, Any]:
        return {"eps": config.effective_eps, "queries": config.attack.queries or config.attack.rays_queries}


def _build_norm_argument(config: AuditConfig) -> dict[str, str]:
    """The default is omitted, because the arguments are hashed into `settings_id`, by which stored runs are merged."""
    return {} if config.norm == "linf" else {"norm": config.norm}


def _scale_with_eps(protocol_distance: float, config: AuditConfig) -> float:
    return protocol_distance * (config.effective_eps / config.protocol.eps)
