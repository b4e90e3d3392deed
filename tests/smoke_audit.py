"""A smoke-scale audit() on a slice of the embedded sample, and simple defenses for it."""

from functools import cache

import torch
from torch import nn

from blackbox_audit import audit
from blackbox_audit.data.sample import load_sample

TRAIN_IMAGES, TRAIN_LABELS = load_sample().train_images[:768], load_sample().train_labels[:768]
TEST_IMAGES, TEST_LABELS = load_sample().test_images[:100], load_sample().test_labels[:100]


def run_smoke_audit(defense, **options):
    options = {"eps": 0.15, "attacks": ["fgsm"], "adversary": "adaptive", "scale": "smoke", **options}
    return audit(defense, TRAIN_IMAGES, TEST_IMAGES, TEST_LABELS, **options)


@cache
def compute_class_means():
    return torch.stack([TRAIN_IMAGES[label == TRAIN_LABELS].float().mean(0).flatten() / 255 for label in range(10)])


def build_nearest_mean_model():
    """Return the nearest-mean classifier as a linear model with dropout, in train mode."""
    model, means = nn.Sequential(nn.Flatten(), nn.Dropout(0.9), nn.Linear(784, 10)), compute_class_means()
    model[2].load_state_dict({"weight": means, "bias": -means.square().sum(1) / 2})
    return model


def predict_nearest_mean(images):
    return (images.flatten(1)[:, None] - compute_class_means()).square().sum(2).argmin(1)


class QueryRecorder:
    """Wraps a defense, records each batch that it labels, and raises `error` after `max_call_count` calls."""

    def __init__(self, defense=predict_nearest_mean, max_call_count=None, error=KeyboardInterrupt):
        self.defense, self.max_call_count, self.error = defense, max_call_count, error
        self.batches = []

    @property
    def query_count(self):
        return sum(map(len, self.batches))

    def __call__(self, images):
        if len(self.batches) == self.max_call_count:
            raise self.error
        self.batches.append(images)
        return self.defense(images)
