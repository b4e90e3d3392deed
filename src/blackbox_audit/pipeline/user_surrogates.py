"""Loading of the user's surrogate models."""

from collections.abc import Sequence

import torch
from torch import nn

from blackbox_audit.defenses.user_code import load_function
from blackbox_audit.errors import AuditError
from blackbox_audit.models.pretrained import TimmClassifier, UserSurrogates


def load_user_surrogates(sources: Sequence[str | nn.Module]) -> UserSurrogates:
    """Each source is a module, FILE.py:NAME of a module or its class, or the name of a timm model to download."""
    with torch.random.fork_rng([]):  # Construction draws initial weights.
        return UserSurrogates([_load_surrogate(source) for source in sources])


def _load_surrogate(source: str | nn.Module) -> nn.Module:
    if isinstance(source, nn.Module):
        return source
    if ".py:" not in source:
        return TimmClassifier(source)
    model = load_function(source, {}, "adversary.surrogates")
    if not isinstance(model, nn.Module):
        raise AuditError(f"adversary.surrogates: {source} is a {type(model).__name__}; expected a torch module.")
    return model
