"""The paper's surrogate model: the network of Table A3 in Mahmood et al. (2021)."""

import torch
from torch import Tensor, nn

from blackbox_audit.models.building_blocks import initialize_weights
from blackbox_audit.torch_utils.layers import FastConv2d, TieStableMaxPool2d

_MAX_FEATURE_SIZE = 13  # the size of the last feature map for 64-pixel images


class SyntheticCNN(nn.Module):
    """Four unpadded convolutions and three dense layers, from images in [0, 1] to logits. Width 64 is the paper's."""

    def __init__(self, image_shape: tuple[int, int, int], num_classes: int, width: int = 64) -> None:
        super().__init__()
        channels, *image_size = image_shape
        self.image_shape = tuple(image_shape)
        feature_size = [((size - 4) // 2 - 4) // 2 for size in image_size]
        pooling_factors = [-(-size // _MAX_FEATURE_SIZE) for size in feature_size]
        row_count, column_count = (size // factor for size, factor in zip(feature_size, pooling_factors, strict=True))
        # Pooling before the ReLU is the same function as after it, on a quarter of the values.
        self.layers = nn.Sequential(
            FastConv2d(channels, width, 3, allow_approximation=True),
            nn.ReLU(inplace=True),
            FastConv2d(width, width, 3, allow_approximation=True),
            TieStableMaxPool2d(2),
            nn.ReLU(inplace=True),
            FastConv2d(width, 2 * width, 3, allow_approximation=True),
            nn.ReLU(inplace=True),
            FastConv2d(2 * width, 2 * width, 3, allow_approximation=True),
            TieStableMaxPool2d((2 * pooling_factors[0], 2 * pooling_factors[1])),
            nn.ReLU(inplace=True),
            nn.Flatten(),
            nn.Linear(2 * width * row_count * column_count, 4 * width),
            nn.ReLU(inplace=True),
            nn.Dropout(0.5),
            nn.Linear(4 * width, 4 * width),
            nn.ReLU(inplace=True),
            nn.Linear(4 * width, num_classes),
        )
        initialize_weights(self, nn.init.xavier_uniform_)

    def forward(self, images: Tensor) -> Tensor:
        # The authors' network takes pixels in [-0.5, 0.5].
        return self.layers(images - 0.5)

    @torch.no_grad()
    def summarize_layers(self) -> list[dict]:
        """Return the rows of Table A3: each layer's name, output shape and parameter count."""
        rows = []
        values = next(self.parameters()).new_zeros(1, *self.image_shape)
        for layer in self.layers:
            if isinstance(layer, nn.Dropout):
                name = f"Dropout {layer.p}"
            else:
                values = layer(values)
                name = _format_layer_name(layer, is_last=layer is self.layers[-1])
            if name:
                output = "x".join(map(str, values.shape[1:]))
                rows.append({"layer": name, "output": output, "parameters": sum(map(Tensor.numel, layer.parameters()))})
        return rows


def _format_layer_name(layer: nn.Module, is_last: bool) -> str:
    """Return the layer's name in Table A3, which merges each ReLU into the preceding layer."""
    if isinstance(layer, nn.Conv2d):
        return f"Convolution 3x3x{layer.out_channels} + ReLU"
    if isinstance(layer, nn.MaxPool2d):
        size = layer.kernel_size if isinstance(layer.kernel_size, tuple) else (layer.kernel_size,) * 2
        return f"Max pooling {size[0]}x{size[1]}"
    if isinstance(layer, nn.Linear):
        return f"Dense {layer.out_features}" + ("" if is_last else " + ReLU")
    return ""
