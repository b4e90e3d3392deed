"""Jacobian-based data augmentation (Papernot et al., 2017)."""

from torch import Tensor, nn

from blackbox_audit.torch_utils.gradients import compute_input_gradient
from blackbox_audit.torch_utils.runner import run_in_batches


def augment_with_jacobian(model: nn.Module, images: Tensor, labels: Tensor, step: float, clip: bool) -> Tensor:
    """Return each image plus `step` times the sign of the gradient of its label's logit; in [0, 1] if `clip`.

    Each image needs one row of its Jacobian, so one backward pass suffices for a batch of mixed labels.
    """

    def perturb_batch(images: Tensor, labels: Tensor) -> Tensor:
        gradient = compute_input_gradient(
            model, images, lambda logits: logits.gather(1, labels.long()[:, None]), approximate=True
        )
        perturbed_images = images + step * gradient.sign()
        return perturbed_images.clamp(0, 1) if clip else perturbed_images

    return run_in_batches(perturb_batch, model, images, labels, concurrent=True)
