"""White-box attacks as functions from a model, images and labels to adversarial images.

`model` is any module that returns logits, and `images` is a float tensor (N, C, H, W) in [0, 1]. With `targeted=True`,
`labels` are the targets. The model, the inputs and the global random state are not modified.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from blackbox_audit.attacks.registry import get_attack

if TYPE_CHECKING:
    from blackbox_audit.attacks.gradient.carlini_wagner import cw
    from blackbox_audit.attacks.gradient.elastic_net import ead
    from blackbox_audit.attacks.gradient.sign import fgsm, ifgsm, mim, pgd

__all__ = ["cw", "ead", "fgsm", "ifgsm", "mim", "pgd"]


def __getattr__(name: str) -> Any:
    # Lazy, so that importing the registry does not import torch.
    if name in __all__ and (function := get_attack(name).function):
        return resolve_name(function)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
