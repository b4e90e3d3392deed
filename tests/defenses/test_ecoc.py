import math

import numpy as np
import pytest
import torch
from scipy.linalg import hadamard
from torch import nn
from torch.nn.functional import conv2d, elu, linear, pad

from blackbox_audit.cache.context import StageContext
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.defenses import ecoc
from blackbox_audit.defenses.ecoc import EcocEnsemble, build_codewords, compute_correlations, compute_hinge_loss
from blackbox_audit.defenses.ecoc_network import BitNetwork, augment_batch
from blackbox_audit.defenses.loading import parse_defense_config
from blackbox_audit.errors import AuditError
from blackbox_audit.torch_utils.affine import apply_affine_transform

RELEASED_CODEWORDS = "9A3D24D1 02DE72CA 92A3EB64 5674CE18 2C6FE116 33B61436 705B9271 8D7A1E44 BC1278B8 85E4D1F1"
CODE = torch.tensor([[2.0 * int(bit) - 1 for bit in f"{int(word, 16):032b}"] for word in RELEASED_CODEWORDS.split()])


@pytest.fixture
def network_config(build_config):
    return parse_defense_config(build_config(defense="ecoc", dataset="cifar10", scale="paper").defense).network


@pytest.fixture
def ecoc_ensemble(build_config, load_small_dataset):
    config = build_config(defense="ecoc")
    return EcocEnsemble(load_small_dataset("fmnist"), config.classifier, parse_defense_config(config.defense))


def test_codewords_match_released_code(ecoc_ensemble):
    assert torch.equal(ecoc_ensemble.code, CODE)
    matrix, generator = hadamard(32), np.random.RandomState(59)
    matrix[::2, 0] = -1
    generator.shuffle(matrix)
    np.testing.assert_array_equal(ecoc_ensemble.code, matrix[:10, generator.permutation(32)])
    assert set((ecoc_ensemble.code @ ecoc_ensemble.code.T - 32 * torch.eye(10)).unique().tolist()) == {0, -2}
    assert (ecoc_ensemble.code.sum(0).abs() < 10).all()


@pytest.mark.parametrize(("num_classes", "bit_count"), [(2, 32), (32, 32), (33, 64), (1000, 1024)])
def test_codewords_are_nearly_orthogonal(num_classes, bit_count):
    code = build_codewords(num_classes, 32, 59)
    assert code.shape == (num_classes, bit_count)
    assert (code @ code.T - bit_count * torch.eye(num_classes)).abs().max() <= 2


def test_decoding_corrects_seven_bit_flips():
    def compute_probabilities(logits):
        weights = compute_correlations(logits, CODE).relu() + 1e-6
        return weights / weights.sum(1, keepdim=True)

    assert (compute_probabilities(20 * CODE).diag() > 0.99999).all()
    torch.testing.assert_close(compute_probabilities(torch.zeros(1, 32)), torch.full((1, 10), 0.1))
    labels = torch.arange(5000) % 10
    flips = torch.where(torch.rand(5000, 32).argsort(1) < 7, -1, 1)
    assert torch.equal(compute_correlations(20 * CODE[labels] * flips, CODE).argmax(1), labels)


@pytest.mark.parametrize(("factor", "expected"), [(0, 4), (1, 0), (-1, 8), (5, 0)])
def test_hinge_loss_values(ecoc_ensemble, factor, expected):
    ecoc_ensemble.compute_bit_logits = lambda images: factor * CODE
    assert compute_hinge_loss(ecoc_ensemble, None, torch.arange(10)) == expected


def test_correlation_gradient_is_nonzero_where_tanh_saturates():
    bit_logits = (50 * CODE[:1]).requires_grad_()
    result = compute_correlations(bit_logits, CODE)
    assert torch.equal(result, CODE[:1] @ CODE.T)
    result[0, 1].backward()
    assert torch.equal(bit_logits.grad.sign(), CODE[1:2])


def test_members_share_no_parameters(ecoc_ensemble):
    ecoc_ensemble.compute_bit_logits(torch.rand(4, 1, 28, 28))[:, 8:16].sum().backward()
    has_gradient = [any(weight.grad.any() for weight in member.parameters()) for member in ecoc_ensemble.members]
    assert has_gradient == [False, True, False, False]


@pytest.mark.parametrize(("key", "value"), [("bits", 24), ("members", 3)])
def test_config_rejects_invalid_bit_count(build_config, key, value):
    with pytest.raises(AuditError, match="power of two"):
        parse_defense_config(build_config({f"defense.{key}": value}, defense="ecoc").defense)


@pytest.mark.parametrize(
    ("dataset_name", "shape", "parameter_count"),
    [("cifar10", (3, 32, 32), 2_627_104), ("fmnist", (1, 28, 28), 437_536)],
)
def test_paper_scale_parameter_count_and_training_step(build_config, dataset_name, shape, parameter_count):
    paper_config = build_config({"defense.recipe.paper.epochs": 1}, defense="ecoc", dataset=dataset_name, scale="paper")
    images, labels = torch.rand(3, *shape), torch.arange(3)
    dataset, config = (
        Dataset(images, labels, images, labels, tuple("0123456789")),
        parse_defense_config(paper_config.defense),
    )
    ecoc_ensemble = EcocEnsemble(dataset, paper_config.classifier, config)
    ecoc_ensemble.load_state_dict(ecoc._train_ensemble(StageContext(), dataset, paper_config.classifier, config))
    assert sum(weight.numel() for weight in ecoc_ensemble.parameters()) == parameter_count
    assert all(
        bias.any() for name, bias in ecoc_ensemble.named_parameters() if name.endswith("bias")
    )  # Initialized to 0.


@pytest.mark.parametrize("image_size", [(32, 32), (17, 28)])
def test_grouped_heads_match_separate_heads(network_config, image_size):
    network, images = BitNetwork((3, *image_size), 8, network_config).eval(), torch.rand(2, 3, *image_size)
    for name, weight in network.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(weight, std=0.1)

    def apply_same_padding_conv(values, weight, bias, stride):
        total_paddings = [
            (math.ceil(length / stride) - 1) * stride + weight.shape[2] - length for length in values.shape[:1:-1]
        ]
        padded_values = pad(
            values, [padding for total in total_paddings for padding in (total // 2, total - total // 2)]
        )
        return elu(conv2d(padded_values, weight, bias, stride))

    def compute_head_logit(bit):
        def get_head_parameters(layer):
            return layer.weight.chunk(8)[bit], layer.bias.chunk(8)[bit]

        values = conv2d(images, torch.tensor([0.2989, 0.5870, 0.1140]).view(1, 3, 1, 1)) - 0.5
        for layer in network.heads[::2]:
            values = apply_same_padding_conv(values, *get_head_parameters(layer), 2)
        weight, bias = get_head_parameters(network.head_projection)
        concatenated_weight = torch.cat([network.trunk_projection.weight.chunk(8)[bit], weight], 1)
        values = apply_same_padding_conv(
            torch.cat([network.trunk(images - 0.5), values], 1), concatenated_weight, bias, 1
        )
        values = apply_same_padding_conv(values, *get_head_parameters(network.fusion), 1).flatten(1)
        for layer_index, layer in enumerate(layer for layer in network.dense if isinstance(layer, nn.Conv2d)):
            weight, bias = get_head_parameters(layer)
            values = linear(values, weight.flatten(1), bias)
            values = elu(values) if layer_index < 3 else values
        return values

    torch.testing.assert_close(
        network(images), torch.cat([compute_head_logit(bit) for bit in range(8)], 1), atol=1e-4, rtol=0
    )


def test_affine_transform_matches_shift_and_rotation():
    image, zero = torch.rand(1, 1, 8, 12), torch.zeros(1)
    shifted_image = apply_affine_transform(image, zero + 2, zero - 3, zero)
    torch.testing.assert_close(shifted_image, pad(image, (-3, 3, 2, -2)))
    rotated_image = apply_affine_transform(image, zero, zero, zero + math.pi / 2)
    torch.testing.assert_close(rotated_image, pad(image[..., 2:10].rot90(1, (2, 3)), (2, 2)))


def test_augmentation_adds_noise_and_blends_images(network_config):
    identity_config = network_config.model_copy(
        update={"augment": False, "shift": 0, "blend_degrees": 0, "noise": 0, "blend": 0}
    )
    noisy_images = augment_batch(torch.zeros(8, 3, 32, 32), identity_config.model_copy(update={"noise": 0.3}))
    assert noisy_images.std().item() == pytest.approx(0.3, rel=0.02)
    images = torch.linspace(-0.5, 0.5, 8).view(8, 1, 1, 1).expand(8, 1, 16, 16)
    blend_images = (augment_batch(images, identity_config.model_copy(update={"blend": 0.3})) - 0.7 * images) / 0.3
    torch.testing.assert_close(blend_images.sort(0).values, images)
    assert not torch.allclose(blend_images, images, atol=0.01)
