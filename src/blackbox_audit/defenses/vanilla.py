"""The undefended classifier, which is the baseline of every built-in defense."""

from blackbox_audit.config.base import BaseConfig
from blackbox_audit.defenses.base import ArgmaxDefense
from blackbox_audit.defenses.build_context import DefenseBuildContext


class Config(BaseConfig):
    pass


class Vanilla(ArgmaxDefense):
    pass


def build_defense(config: Config, build_context: DefenseBuildContext) -> Vanilla:
    return Vanilla(build_context.load_vanilla_classifier())
