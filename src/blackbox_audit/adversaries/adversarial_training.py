"""Adversarial training of a surrogate at a small radius (Springer et al., 2021).

Such a surrogate's input gradient is closer to that of an adversarially trained defense.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from blackbox_audit.attacks.norms import Norm
from blackbox_audit.torch_utils.gradients import compute_input_gradient


def compute_adversarial_loss(norm: Norm, radius: float, network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy after a steepest-ascent step of length `radius` on half of `images`.

    Perturbing only half of the batch halves the extra cost.
    """
    attacked_count = max(len(images) // 2, 2)  # BatchNorm cannot train on one image.
    inputs = images[:attacked_count]
    gradient = compute_input_gradient(network, inputs, partial(cross_entropy, target=labels[:attacked_count]))
    adversarial_images = inputs + radius * norm.compute_step(gradient)
    return cross_entropy(network(torch.cat([adversarial_images, images[attacked_count:]])), labels)
