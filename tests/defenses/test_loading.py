import sys
from types import ModuleType

import pytest

from blackbox_audit import AuditError
from blackbox_audit.config.base import BaseConfig
from blackbox_audit.defenses.loading import load_defense_specs


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"Settings": BaseConfig, "build": print}, "Rename Settings to Config, build to build_defense"),
        ({"Config": BaseConfig, "build_defense": print, "check": print}, "Rename check to validate_dataset"),
        ({"Config": BaseConfig}, "does not define build_defense"),
    ],
)
def test_obsolete_or_missing_hook_is_an_error(build_config, monkeypatch, hooks, message):
    module = ModuleType("blackbox_audit.defenses.legacy")
    vars(module).update(hooks)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(AuditError, match=message):
        load_defense_specs(build_config({"defense.module": "legacy"}, defense="vanilla"))


def test_custom_only_key_on_a_builtin_defense_is_an_error(build_config):
    with pytest.raises(AuditError, match=r"defense\.batch_size: this key applies only to defense=custom"):
        load_defense_specs(build_config({"defense.batch_size": 4}, defense="vanilla"))
