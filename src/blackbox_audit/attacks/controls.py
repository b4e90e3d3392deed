"""The control against which an attack's success rate is compared."""

from torch import Tensor

from blackbox_audit.attacks.norms import get_norm
from blackbox_audit.attacks.quantization import is_8_bit, quantize_within_eps
from blackbox_audit.torch_utils.runner import ProgressCallback
from blackbox_audit.torch_utils.sampling import sample_signs


def add_sign_noise(
    images: Tensor, eps: float, *, norm: str = "linf", quantize: bool = False, progress: ProgressCallback
) -> Tensor:
    """Add random signs scaled to a `norm` of `eps`, and clip to [0, 1]. `quantize` keeps 8-bit images on their grid."""
    budget_norm = get_norm(norm)
    noisy_images = (images + eps * budget_norm.compute_step(sample_signs(images))).clamp_(0, 1)
    progress(len(images))
    if quantize and is_8_bit(images):
        return quantize_within_eps(noisy_images, images, eps, budget_norm)
    return noisy_images
