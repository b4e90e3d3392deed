import math

import pytest
import torch
from torch import nn
from torch.nn.functional import conv2d, linear, max_pool2d, relu

from blackbox_audit.models.synthetic import SyntheticCNN


@pytest.mark.parametrize(
    ("shape", "feature_sizes"), [((1, 28, 28), [26, 24, 12, 10, 8, 4]), ((3, 32, 32), [30, 28, 14, 12, 10, 5])]
)
def test_layers_match_table_a3(shape, feature_sizes):
    output_shapes = [
        f"{channels}x{size}x{size}" for channels, size in zip([64] * 3 + [128] * 3, feature_sizes, strict=True)
    ]
    assert [tuple(row.values()) for row in SyntheticCNN(shape, 10).summarize_layers()] == [
        ("Convolution 3x3x64 + ReLU", output_shapes[0], (9 * shape[0] + 1) * 64),
        ("Convolution 3x3x64 + ReLU", output_shapes[1], (9 * 64 + 1) * 64),
        ("Max pooling 2x2", output_shapes[2], 0),
        ("Convolution 3x3x128 + ReLU", output_shapes[3], (9 * 64 + 1) * 128),
        ("Convolution 3x3x128 + ReLU", output_shapes[4], (9 * 128 + 1) * 128),
        ("Max pooling 2x2", output_shapes[5], 0),
        ("Dense 256 + ReLU", "256", (128 * feature_sizes[5] ** 2 + 1) * 256),
        ("Dropout 0.5", "256", 0),
        ("Dense 256 + ReLU", "256", 257 * 256),
        ("Dense 10", "10", 257 * 10),
    ]


def test_output_matches_relu_before_pooling():
    torch.manual_seed(0)
    model, images = SyntheticCNN((3, 32, 32), 10, width=8).eval(), torch.rand(2, 3, 32, 32)
    layers = [(layer.weight, layer.bias) for layer in model.layers if isinstance(layer, nn.Conv2d | nn.Linear)]
    values = images - 0.5
    for first_layer, second_layer in layers[0:2], layers[2:4]:
        values = max_pool2d(relu(conv2d(relu(conv2d(values, *first_layer)), *second_layer)), 2)
    values = relu(linear(relu(linear(values.flatten(1), *layers[4])), *layers[5]))
    torch.testing.assert_close(model(images), linear(values, *layers[6]))


def test_initialization_is_glorot_uniform_with_zero_biases():
    torch.manual_seed(0)
    for layer in SyntheticCNN((1, 28, 28), 10).layers:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            limit = math.sqrt(6 / (sum(layer.weight.shape[:2]) * layer.weight[0, 0].numel()))
            assert 0.97 * limit < layer.weight.abs().max() <= limit
            assert not layer.bias.any()


@pytest.mark.parametrize("shape", [(1, 16, 16), (3, 17, 45), (3, 64, 64), (3, 224, 100)])
def test_dense_layer_size_is_bounded_for_any_image_size(shape):
    model = SyntheticCNN(shape, 7, width=4)
    assert model(torch.zeros(2, *shape)).shape == (2, 7)
    assert model.layers[11].in_features <= 8 * 13 * 13
