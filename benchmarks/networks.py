"""Networks made of standard torch layers only, for the baselines and for measuring success."""

import copy

import torch
from torch import Tensor, nn

from blackbox_audit.models.synthetic import SyntheticCNN

_PREDICTION_BATCH_SIZE = 64


class CenterPixels(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images - 0.5


def build_plain_model(model: nn.Module) -> nn.Module:
    """A `SyntheticCNN` as a user would write it, with the same weights. Any other model is returned unchanged.

    The result has the default memory format, trainable weights, and out-of-place ReLUs before the pooling layers.
    """
    if not isinstance(model, SyntheticCNN):
        return model
    layers = [_build_plain_layer(layer) for layer in model.layers]
    for index in [index for index, layer in enumerate(layers) if isinstance(layer, nn.MaxPool2d)]:
        layers[index], layers[index + 1] = layers[index + 1], layers[index]
    return nn.Sequential(CenterPixels(), *layers).to(next(model.parameters()).device).eval()


@torch.no_grad()
def predict_labels(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([model(batch).argmax(1) for batch in images.split(_PREDICTION_BATCH_SIZE)])


def _build_plain_layer(layer: nn.Module) -> nn.Module:
    match layer:
        case nn.Conv2d():
            plain_layer = nn.Conv2d(layer.in_channels, layer.out_channels, layer.kernel_size)
        case nn.Linear():
            plain_layer = nn.Linear(layer.in_features, layer.out_features)
        case nn.MaxPool2d():
            return nn.MaxPool2d(layer.kernel_size)
        case nn.ReLU():
            return nn.ReLU()
        case nn.Flatten() | nn.Dropout():
            return copy.deepcopy(layer)
        case _:
            raise TypeError(f"No plain equivalent is defined for {type(layer).__name__}.")
    plain_layer.load_state_dict(layer.state_dict())
    return plain_layer
