"""Adapters that run one attack config in each library. The baselines are optional, so each is imported on use."""

from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from blackbox_audit import attacks

CLASS_COUNT = 10
INITIAL_CONSTANT, LEARNING_RATE, BETA = 1e-3, 0.01, 0.01
# Per baseline: its module and its distribution. In the usual order of speed, so that the slower ones time out.
BASELINE_PACKAGES = {
    "torchattacks": ("torchattacks", "torchattacks"),
    "ART": ("art", "adversarial-robustness-toolbox"),
    "foolbox": ("foolbox", "foolbox"),
}


@dataclass(frozen=True)
class AttackConfig:
    name: str
    steps: int
    eps: float = 0.0
    search_steps: int = 9
    targeted: bool = False

    @property
    def step_size(self) -> float:
        return self.eps / 10

    @property
    def is_minimum_norm(self) -> bool:
        return self.name in ("cw", "ead")


def is_installed(baseline_name: str) -> bool:
    return find_spec(BASELINE_PACKAGES[baseline_name][0]) is not None


def get_baseline_version(baseline_name: str) -> str:
    try:
        return version(BASELINE_PACKAGES[baseline_name][1])
    except PackageNotFoundError:  # A source tree on PYTHONPATH has no metadata.
        return "(unknown version)"


def run_blackbox_audit(
    attack: AttackConfig, model: nn.Module, images: Tensor, labels: Tensor, bfloat16: bool, **attack_options: bool
) -> Tensor:
    arguments: tuple[float, ...]
    if attack.is_minimum_norm:
        arguments = attack.search_steps, attack.steps
    else:
        arguments = (attack.eps,) if attack.name == "fgsm" else (attack.eps, attack.step_size, attack.steps)
    run_attack = getattr(attacks, attack.name)
    with torch.autocast(images.device.type, torch.bfloat16, enabled=bfloat16):
        return run_attack(model, images, labels, *arguments, targeted=attack.targeted, **attack_options)


def build_art_classifier(model: nn.Module, images: Tensor, optimizer: torch.optim.Optimizer | None = None) -> Any:
    from art.estimators.classification import PyTorchClassifier

    return PyTorchClassifier(
        model,
        nn.CrossEntropyLoss(),
        tuple(images.shape[1:]),
        CLASS_COUNT,
        optimizer,
        clip_values=(0, 1),
        device_type="gpu" if images.is_cuda else "cpu",
    )


def run_art(attack: AttackConfig, model: nn.Module, images: Tensor, labels: Tensor, batch_size: int) -> Tensor:
    from art.attacks import evasion

    step_options = {"eps": attack.eps, "eps_step": attack.step_size, "max_iter": attack.steps, "verbose": False}
    search_options = {
        "binary_search_steps": attack.search_steps,
        "max_iter": attack.steps,
        "initial_const": INITIAL_CONSTANT,
        "learning_rate": LEARNING_RATE,
        "verbose": False,
    }
    attack_class, options = {
        "fgsm": (evasion.FastGradientMethod, {"eps": attack.eps}),
        "ifgsm": (evasion.BasicIterativeMethod, step_options),
        "pgd": (evasion.ProjectedGradientDescent, {**step_options, "num_random_init": 1}),
        "mim": (evasion.MomentumIterativeMethod, {**step_options, "decay": 1.0}),
        "cw": (evasion.CarliniL2Method, search_options),
        "ead": (evasion.ElasticNet, {**search_options, "beta": BETA}),
    }[attack.name]
    classifier = build_art_classifier(model, images)
    art_attack = attack_class(classifier, targeted=attack.targeted, batch_size=batch_size, **options)
    adversarial_images = art_attack.generate(images.numpy(force=True), one_hot(labels, CLASS_COUNT).numpy(force=True))
    return torch.from_numpy(adversarial_images).to(images.device)


def run_foolbox(attack: AttackConfig, model: nn.Module, images: Tensor, labels: Tensor, batch_size: int) -> Tensor:
    import foolbox

    step_options = {"abs_stepsize": attack.step_size, "steps": attack.steps}
    search_options = {
        "binary_search_steps": attack.search_steps,
        "steps": attack.steps,
        "initial_const": INITIAL_CONSTANT,
    }
    attack_class, options = {
        "fgsm": (foolbox.attacks.FGSM, {}),
        "ifgsm": (foolbox.attacks.LinfBasicIterativeAttack, step_options),
        "pgd": (foolbox.attacks.LinfPGD, step_options),
        "mim": (foolbox.attacks.LinfMomentumIterativeFastGradientMethod, step_options),
        "cw": (foolbox.attacks.L2CarliniWagnerAttack, {**search_options, "stepsize": LEARNING_RATE}),
        "ead": (
            foolbox.attacks.EADAttack,
            {**search_options, "initial_stepsize": LEARNING_RATE, "regularization": BETA},
        ),
    }[attack.name]
    run_attack, foolbox_model = attack_class(**options).run, foolbox.PyTorchModel(model, (0, 1), device=images.device)
    criterion_class = foolbox.TargetedMisclassification if attack.targeted else foolbox.Misclassification
    budget_options = {} if attack.is_minimum_norm else {"epsilon": attack.eps}
    adversarial_images = torch.cat(
        [
            run_attack(foolbox_model, batch_images, criterion_class(batch_labels), **budget_options)
            for batch_images, batch_labels in zip(images.split(batch_size), labels.split(batch_size), strict=True)
        ]
    )
    # A failed search returns an all-zero image, which would count as an untargeted success.
    if attack.is_minimum_norm:
        return adversarial_images.where(adversarial_images.any((1, 2, 3), keepdim=True), images)
    return adversarial_images


def run_torchattacks(attack: AttackConfig, model: nn.Module, images: Tensor, labels: Tensor, batch_size: int) -> Tensor:
    import torchattacks

    step_options = {"eps": attack.eps, "alpha": attack.step_size, "steps": attack.steps}
    search_options = {"binary_search_steps": attack.search_steps, "max_iterations": attack.steps}
    attack_class, options = {
        "fgsm": (torchattacks.FGSM, {"eps": attack.eps}),
        "ifgsm": (torchattacks.BIM, step_options),
        "pgd": (torchattacks.PGD, step_options),
        "mim": (torchattacks.MIFGSM, {**step_options, "decay": 1.0}),
        "ead": (
            torchattacks.EADEN,
            {**search_options, "initial_const": INITIAL_CONSTANT, "lr": LEARNING_RATE, "beta": BETA},
        ),
    }[attack.name]
    run_attack = attack_class(model, **options)
    if attack.targeted:
        run_attack.set_mode_targeted_by_label(quiet=True)
    batches = zip(images.split(batch_size), labels.split(batch_size), strict=True)
    return torch.cat([run_attack(batch_images, batch_labels).detach() for batch_images, batch_labels in batches])


BASELINE_RUNNERS = {"ART": run_art, "foolbox": run_foolbox, "torchattacks": run_torchattacks}
