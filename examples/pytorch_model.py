"""Audit a PyTorch model that normalizes its input and rejects an image below a confidence threshold.

Run this file, or name its class on the command line: defense.function=examples/pytorch_model.py:Cautious
"""

from functools import cache

import torch
from torch import Tensor, nn

from blackbox_audit import NULL, audit
from blackbox_audit.data.sample import load_sample


class Classifier(nn.Module):
    """Receives images in [0, 1] and standardizes them."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, images: Tensor) -> Tensor:
        return self.layers((images - 0.286) / 0.353)


@cache
def train_classifier() -> Classifier:
    """Load your own weights here instead."""
    dataset = load_sample()
    torch.manual_seed(0)
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(500):
        indices = torch.randint(len(dataset.train_images), (128,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(
            model(dataset.train_images[indices] / 255), dataset.train_labels[indices]
        ).backward()
        optimizer.step()
    return model.eval()


class Cautious:
    def __init__(self, threshold: float = 0.7) -> None:
        self.model, self.threshold = train_classifier(), threshold

    def __call__(self, images: Tensor) -> Tensor:
        confidence, labels = self.model(images).softmax(1).max(1)
        return torch.where(confidence >= self.threshold, labels, NULL)


if __name__ == "__main__":
    dataset = load_sample()
    result = audit(
        Cautious(),
        dataset.train_images,
        dataset.test_images,
        dataset.test_labels,
        eps=0.1,
        attacks=["mim", "transfer"],
        baseline=train_classifier(),
        class_names=dataset.class_names,
    )
    print(result)
    print(result.save("outputs/cautious"))
