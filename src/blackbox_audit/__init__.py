"""Evaluate an image classifier's defense against a hard-label attacker."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from blackbox_audit.constants import NULL
from blackbox_audit.errors import AuditError, QueryBudgetError

if TYPE_CHECKING:
    from blackbox_audit import attacks
    from blackbox_audit.api import AuditResult, audit

__all__ = ["NULL", "AuditError", "AuditResult", "QueryBudgetError", "attacks", "audit"]


def __getattr__(name: str) -> Any:
    # Imported lazily, so that --help and config validation do not import torch.
    if name == "attacks":
        return import_module("blackbox_audit.attacks")
    if name in ("audit", "AuditResult"):
        return getattr(import_module("blackbox_audit.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
