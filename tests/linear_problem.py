"""A synthetic 8-bit dataset with a linear classifier, whose distances to the decision boundary have a closed form."""

import torch
from torch import nn

from blackbox_audit import audit

CLASS_COUNT = 4
EPS = 16 / 255
_generator = torch.Generator().manual_seed(0)
TEMPLATES = torch.randn(CLASS_COUNT, 1, 8, 8, generator=_generator).sign().kron(torch.ones(1, 1, 2, 2))


def sample_images(image_count):
    """Return uint8 images that are far from saturation, and their labels."""
    labels = torch.arange(image_count) % CLASS_COUNT
    amplitudes = torch.empty(image_count, 1, 1, 1).uniform_(0.02, 0.06, generator=_generator)
    noise = torch.empty(image_count, 1, 16, 16).uniform_(-0.15, 0.15, generator=_generator)
    return (255 * (0.5 + amplitudes * TEMPLATES[labels] + noise)).round().to(torch.uint8), labels


ATTACKER_IMAGES, _ = sample_images(128)
TEST_IMAGES, TEST_LABELS = sample_images(200)


def build_linear_model(weights=TEMPLATES, biases=0.0):
    """`weights` and `biases` apply to the image minus 0.5."""
    weights = torch.as_tensor(weights).flatten(1).float()
    layer = nn.Linear(weights.shape[1], len(weights))
    layer.load_state_dict({"weight": weights, "bias": torch.as_tensor(biases) - weights.sum(1) / 2})
    return nn.Sequential(nn.Flatten(), layer)


def predict_linear_labels(images):
    return ((images - 0.5).flatten(1) @ TEMPLATES.flatten(1).T).argmax(1)


def compute_boundary_distances(images, labels, norm):
    """Return the minimum over the other classes of the logit margin divided by the dual norm of its gradient."""
    normals = (TEMPLATES[labels, None] - TEMPLATES).flatten(2)
    margins = (normals * (images - 0.5).flatten(1)[:, None]).sum(2)
    return (margins / normals.norm({"linf": 1, "l2": 2}[norm], 2)).nan_to_num(torch.inf).amin(1)


def run_standard_audit(defense, overrides=None, image_count=40, **options):
    """Run the default attacks, with one small surrogate that is trained long enough to transfer."""
    overrides = {
        "attack.images": image_count,
        "adversary.copies": ["mlp"],
        "adversary.final_epochs": 4,
        "adversary.recipe.batch_size": 128,
        **(overrides or {}),
    }
    arrays = {"attacker_images": ATTACKER_IMAGES, "test_images": TEST_IMAGES, "test_labels": TEST_LABELS}
    return audit(defense, **{**arrays, "eps": EPS, "scale": "smoke", **options}, overrides=overrides)


def get_accuracies(result, defense="custom"):
    """Return the conditional robust accuracy by threat model."""
    rows = result.summary[result.summary.defense == defense]
    return dict(zip(rows.threat_model, rows.conditional_robust_accuracy, strict=True))
