"""A custom defense: a user's callable from images to labels or scores."""

from collections.abc import Callable
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from blackbox_audit.config.base import BaseConfig
from blackbox_audit.defenses.base import Defense
from blackbox_audit.defenses.user_code import UserFunction
from blackbox_audit.defenses.user_errors import translate_user_errors
from blackbox_audit.defenses.user_modules import find_referenced_modules, get_primary_module, unwrap_callable
from blackbox_audit.torch_utils.backends import use_caller_backend_settings
from blackbox_audit.torch_utils.freezing import freeze_models, use_eval_mode
from blackbox_audit.torch_utils.images import copy_images_to_module
from blackbox_audit.torch_utils.model_outputs import ScoreFormat, extract_labels
from blackbox_audit.torch_utils.seeding import draw_seed, fork_and_seed_rng


class Config(BaseConfig):
    function: str
    arguments: dict[str, Any]
    identity: str | None
    baseline: str | None


class UserDefense(Defense):
    """Calls the user's function with a copy of the images: on the CPU, or on a module's device and in its dtype."""

    max_batch_elements = 2**19

    def __init__(self, user_function: UserFunction, num_classes: int) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.score_format = ScoreFormat()
        self._original_user_function = user_function
        self._set_user_function(user_function)

    def _set_user_function(self, user_function: UserFunction) -> None:
        # Neither attribute is a submodule, so `to` and `eval` on this module do not affect the user's.
        self.user_function = user_function
        self.referenced_modules = find_referenced_modules(user_function.function)

    @property
    def can_reset(self) -> bool:
        return self.user_function.reset is not None or self.user_function.create_instance is not None

    def reset_state(self) -> None:
        """Call the user's reset function if there is one, or else construct a new instance of the user's class."""
        # Construction may initialize weights randomly, which must not advance the calling stage's generator.
        with (
            translate_user_errors("The reset of the defense failed"),
            use_caller_backend_settings(),
            torch.random.fork_rng([]),
        ):
            if self.user_function.reset is not None:
                self.user_function.reset()
            else:
                assert self.user_function.create_instance
                self._set_user_function(
                    UserFunction(self.user_function.create_instance(), None, self.user_function.create_instance)
                )

    def create_state_snapshot(self) -> Callable[[], None] | None:
        """After a restore, queries go to a private copy of the user's callable, with its attributes and closure."""
        try:
            snapshot = cloudpickle.dumps(self.user_function.function)
            cloudpickle.loads(snapshot)
        except Exception:  # Any object may fail to pickle or unpickle, as a network connection does.
            return None
        return lambda: self._set_user_function(UserFunction(cloudpickle.loads(snapshot)))

    def discard_state_snapshot(self) -> None:
        self._set_user_function(self._original_user_function)

    def forward(self, images: Tensor) -> Tensor:
        module = get_primary_module(self.user_function.function)
        images = copy_images_to_module(images, module)
        seed = draw_seed(self.generator)
        with (
            translate_user_errors(f"The defense failed on a batch of shape {tuple(images.shape)}"),
            use_caller_backend_settings(),
            use_eval_mode(self.referenced_modules),
            # This also enables autograd, which some defenses use to purify an image.
            freeze_models(*([] if module is None else [module])),
            fork_and_seed_rng(seed, images.device),
        ):
            output = self.user_function.function(images)
        return extract_labels(output, len(images), self.num_classes, self.score_format)


def get_callable_name(function: Callable[..., Any]) -> str | None:
    """Return the name of a function, or the class name of an instance or a bound method. A lambda has none."""
    target = unwrap_callable(function)
    name = str(getattr(target, "__name__", type(target).__name__))
    return name if name.isidentifier() else None
