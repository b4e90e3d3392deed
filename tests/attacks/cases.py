"""Small models and batches that the attack tests share."""

from contextlib import contextmanager
from functools import cache, partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy, interpolate

from blackbox_audit import attacks
from blackbox_audit.data.sample import load_sample
from blackbox_audit.models.synthetic import SyntheticCNN

BOUNDED_ATTACKS = {
    "fgsm": partial(attacks.fgsm, eps=0.3),
    "ifgsm": partial(attacks.ifgsm, eps=0.3),
    "pgd": partial(attacks.pgd, eps=0.3, step_size=0.06),
    "mim": partial(attacks.mim, eps=0.3),
}
MINIMUM_NORM_ATTACKS = {
    "cw": partial(attacks.cw, search_steps=2, steps=40, initial_constant=10, step_size=0.05),
    "ead": partial(attacks.ead, search_steps=2, steps=40, initial_constant=10),
}
ALL_ATTACKS = BOUNDED_ATTACKS | MINIMUM_NORM_ATTACKS


@contextmanager
def use_seed(seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        yield


@contextmanager
def use_thread_count(thread_count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def build_linear_case(image_count=8, num_classes=4, size=6, seed=0):
    """Return a linear model, images far from the limits of [0, 1], and the predicted labels."""
    with use_seed(seed):
        model = nn.Sequential(nn.Flatten(), nn.Linear(size * size, num_classes)).requires_grad_(False)
        nn.init.normal_(model[1].weight)
        model[1].bias.copy_(-0.5 * model[1].weight.sum(1))
        images = 0.35 + 0.3 * torch.rand(image_count, 1, size, size)
    return model, images, model(images).argmax(1)


def compute_logit_margin(model, images, labels):
    """Return the label's logit minus the largest other logit."""
    logits = model(images).detach()
    return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -torch.inf).amax(1)


def is_adversarial(model, images, labels, targeted):
    return (model(images).argmax(1) == labels) == targeted


@cache
def get_trained_cnn_case():
    """Return the narrowest synthetic model that uses Winograd, and test images that it classifies correctly."""
    return _train_case(lambda: SyntheticCNN((1, 28, 28), 10, width=32), size=28, steps=40, learning_rate=2e-3)


@cache
def get_trained_mlp_case():
    def build_model():
        return nn.Sequential(nn.Flatten(), nn.Linear(196, 48), nn.ReLU(), nn.Linear(48, 10))

    return _train_case(build_model, size=14, steps=300, learning_rate=5e-3)


def _train_case(build_model, size, steps, learning_rate):
    dataset = load_sample()
    images = interpolate(dataset.train_images / 255, size, mode="area")
    with use_seed():
        model = build_model()
        optimizer = torch.optim.Adam(model.parameters(), learning_rate)
        for indices in torch.arange(32 * steps).view(steps, 32):
            optimizer.zero_grad()
            cross_entropy(model(images[indices]), dataset.train_labels[indices]).backward()
            optimizer.step()
    model.eval().requires_grad_(False)
    images, labels = interpolate(dataset.test_images[:100] / 255, size, mode="area"), dataset.test_labels[:100]
    is_correct = model(images).argmax(1) == labels
    return model, images[is_correct], labels[is_correct]
