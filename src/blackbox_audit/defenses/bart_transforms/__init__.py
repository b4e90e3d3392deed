"""BaRT's 25 image transforms, batched, with separate parameters for each image.

`groups` lists the transforms and their parameter distributions, and `chain` composes them at random. The other modules
implement them as functions of images (N, C, H, W) in [0, 1] and of parameter tensors with one row per image.
"""

from blackbox_audit.defenses.bart_transforms.chain import (
    apply_random_chains,
    sample_training_group_counts,
    validate_chain,
)
from blackbox_audit.defenses.bart_transforms.groups import get_groups

__all__ = ["apply_random_chains", "get_groups", "sample_training_group_counts", "validate_chain"]
