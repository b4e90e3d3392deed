"""A user's module as a differentiable model, for the white-box and gray-box references."""

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from blackbox_audit.defenses.user_errors import translate_user_errors
from blackbox_audit.defenses.user_modules import find_referenced_modules, get_primary_module
from blackbox_audit.errors import AuditError
from blackbox_audit.torch_utils.backends import use_caller_backend_settings
from blackbox_audit.torch_utils.freezing import freeze_models
from blackbox_audit.torch_utils.images import copy_images_to_module
from blackbox_audit.torch_utils.model_outputs import ScoreFormat, extract_logits


class UserLogitsModel(nn.Module):
    """A user's module, with its inputs moved to its device and dtype and its output converted to logits."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        super().__init__()
        self.module, self.args, self.keywords = module, args, keywords
        # Registers the networks in plain lists and globals too, so that an attack sets them to eval mode.
        self.referenced_modules = nn.ModuleList(find_referenced_modules(partial(module, *args, **keywords)))
        self.score_format = ScoreFormat()

    def forward(self, images: Tensor) -> Tensor:
        with use_caller_backend_settings():
            output = self.module(*self.args, copy_images_to_module(images, self.module), **self.keywords)
        return extract_logits(output, len(images), self.score_format).to(images.device)


def build_differentiable_model(function: Callable[..., Any], images: Tensor, num_classes: int) -> nn.Module | None:
    """Return the module that `function` calls, if its logits for the float `images` have an input gradient."""
    args, keywords = (function.args, function.keywords) if isinstance(function, partial) else ((), {})
    target = function.func if isinstance(function, partial) else function
    module = get_primary_module(target)
    # Any other method, such as `predict`, may compute something other than `forward`.
    if module is None or (isinstance(target, MethodType) and target not in (module.forward, module.__call__)):
        return None
    model = UserLogitsModel(module, args, keywords)
    try:
        with translate_user_errors("The gradient probe failed"), freeze_models(model):
            images = images.clone().requires_grad_()
            logits = model(images)
            (gradient,) = torch.autograd.grad(logits.amax(1).sum(), images)
    except AuditError:  # The output contains labels, or is detached from the input.
        return None
    return model if logits.shape[1] == num_classes and gradient.isfinite().all() else None
