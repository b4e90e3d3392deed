"""The strong adversary's query images. A label is informative if its image is new and near a decision boundary."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from blackbox_audit.attacks.ensemble import EnsembleAscent, get_gradient_batch_size
from blackbox_audit.attacks.norms import Norm
from blackbox_audit.attacks.targets import build_target_mask, select_candidate_targets
from blackbox_audit.cache.context import StageContext
from blackbox_audit.torch_utils.affine import augment_images
from blackbox_audit.torch_utils.freezing import freeze_models
from blackbox_audit.torch_utils.images import from_float_images
from blackbox_audit.torch_utils.sampling import sample_images

MAX_BLEND_WEIGHT = 0.4
IMAGE_SIZE_PER_SHIFT = 8
MIN_RADIUS_FRACTION = 0.4
COMPARISON_RADIUS_FRACTION = 0.75
SAMPLED_SURROGATE_COUNT = 2


@dataclass(frozen=True)
class QuerySynthesizer:
    """Generates queries from `images`, in their dtype. With `augment`, it flips and shifts them at random."""

    context: StageContext
    images: Tensor
    num_classes: int
    norm: Norm
    max_radius: float
    steps: int
    augment: bool

    def generate_training_queries(self, surrogates: Sequence[nn.Module], image_count: int) -> Tensor:
        """Return `image_count` random blends, each attacked on a sample of `surrogates` within `max_radius`."""
        query_images = self.images.new_empty(image_count, *self.images.shape[1:])
        with self.context.create_progress_bar(image_count, "generating queries") as progress_bar:
            for batch in query_images.split(get_gradient_batch_size(self.images)):
                blends = sample_blends(self.images, len(batch), self.augment)
                sampled_indices = torch.randperm(len(surrogates))[:SAMPLED_SURROGATE_COUNT].tolist()
                sampled_surrogates = [surrogates[index] for index in sampled_indices]
                radii = self.max_radius * blends.new_empty(len(batch), 1, 1, 1).uniform_(MIN_RADIUS_FRACTION, 1)
                target_mask = self._sample_target_mask(sampled_surrogates, blends)
                batch.copy_(self._attack_blends(sampled_surrogates, blends, target_mask, radii))
                progress_bar.update(len(batch))
        return query_images

    def generate_comparison_queries(self, surrogates: Sequence[nn.Module], blend_count: int) -> tuple[Tensor, Tensor]:
        """Attack the same blends on each surrogate alone. Return the examples of each in turn, and the targets."""
        blends = sample_blends(self.images, blend_count, self.augment)
        target_mask = self._sample_target_mask(surrogates, blends)
        radius = COMPARISON_RADIUS_FRACTION * self.max_radius
        examples = [self._attack_blends([surrogate], blends, target_mask, radius) for surrogate in surrogates]
        return torch.cat(examples), target_mask.int().argmax(1)

    def _attack_blends(
        self, surrogates: Sequence[nn.Module], blends: Tensor, target_mask: Tensor, radius: Tensor | float
    ) -> Tensor:
        with freeze_models(*surrogates), self.context.autocast():
            result = EnsembleAscent(surrogates, self.norm).maximize_log_odds(blends, target_mask, radius, self.steps)
        return from_float_images(result.adversarial, self.images.dtype)

    def _sample_target_mask(self, surrogates: Sequence[nn.Module], blends: Tensor) -> Tensor:
        """Sample one of the most probable classes other than the ensemble's prediction, as a one-hot mask."""
        with freeze_models(*surrogates), self.context.autocast():
            logits = EnsembleAscent(surrogates, self.norm).compute_logits(blends)
        predictions = logits.mean(0)[:, : self.num_classes].argmax(1)
        candidates = select_candidate_targets(logits, build_target_mask(predictions, self.num_classes, targeted=False))
        # Drawn outside `freeze_models`, which restores the RNG state.
        choices = torch.randint(len(candidates), (1, candidates.shape[1], 1), device=logits.device)
        return candidates.take_along_dim(choices, 0)[0]


def sample_blends(images: Tensor, image_count: int, augment: bool) -> Tensor:
    """Sample convex combinations of two of `images`, which are flipped and shifted at random if `augment`."""
    pairs = sample_images(images, 2 * image_count)
    start_images, end_images = (flip_and_shift_images(pairs) if augment else pairs).chunk(2)
    return start_images.lerp(end_images, MAX_BLEND_WEIGHT * torch.rand(image_count, 1, 1, 1, device=images.device))


def flip_and_shift_images(images: Tensor) -> Tensor:
    return augment_images(images, flip=True, max_shift=min(images.shape[2:]) // IMAGE_SIZE_PER_SHIFT)
