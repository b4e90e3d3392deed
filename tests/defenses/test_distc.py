import numpy as np
import pytest
import torch
from scipy.stats import gaussian_kde
from torch import nn
from torch.nn.functional import interpolate, pad

from blackbox_audit.cache.context import StageContext
from blackbox_audit.defenses import distc
from blackbox_audit.defenses.distc import DistributionClassifier, DistributionSampler, RegressionLayer, estimate_density
from blackbox_audit.defenses.loading import parse_defense_config
from blackbox_audit.errors import AuditError
from blackbox_audit.torch_utils.images import to_float_images
from blackbox_audit.training.trainer import TensorDataModule, train_model

BIN_CENTERS = (np.arange(100) + 0.5) / 100


@pytest.fixture
def build_paper_config(build_config):
    return lambda dataset_name: parse_defense_config(
        build_config(defense="distc", dataset=dataset_name, scale="paper").defense
    )


@pytest.mark.parametrize(("fill_value", "shape"), [(0, (3, 28, 28)), (0.5, (1, 28, 56))])
def test_transform_matches_resize_and_pad(build_paper_config, fill_value, shape):
    sampling = build_paper_config("fmnist").sampling.model_copy(update={"canvas": fill_value, "smallest_side": 26})
    image, aspect_ratio = torch.rand(1, *shape), shape[2] // 28
    candidates = []
    for size in (26, 27, 28):
        resized_image, max_offset = interpolate(image, (size, size * aspect_ratio), mode="bilinear"), 28 - size
        for top, left in np.ndindex(max_offset + 1, max_offset * aspect_ratio + 1):
            candidates.append(
                pad(resized_image, (left, max_offset * aspect_ratio - left, top, max_offset - top), value=fill_value)
            )
    transformed_images = DistributionSampler(nn.Identity(), shape, sampling, 1).transform_images(
        image.expand(400, *shape), None
    )
    distances, nearest_indices = torch.cdist(
        transformed_images.flatten(1), torch.cat(candidates).flatten(1), p=torch.inf
    ).min(1)
    assert distances.max() < 1e-5
    assert len(nearest_indices.unique()) == len(candidates)
    assert torch.equal(candidates[-1], image)
    assert (nearest_indices == len(candidates) - 1).float().mean().item() == pytest.approx(1 / 3, abs=0.07)


def test_density_matches_scipy_kde():
    samples = torch.randn(2, 30, 3, dtype=torch.float64).mul(2).softmax(2)
    for image, label in np.ndindex(2, 3):
        values = samples[image, :, label].numpy()
        density = gaussian_kde(values, 0.05 / values.std(ddof=1))(BIN_CENTERS)
        np.testing.assert_allclose(
            estimate_density(samples, 0.05, 100)[image, label], density / density.sum(), atol=1e-12
        )


def test_density_of_equal_samples_is_gaussian_kernel():
    density = estimate_density(torch.full((1, 8, 1), 0.5), 0.05, 100)[0, 0].numpy()
    moments = [density @ BIN_CENTERS, np.sqrt(density @ (BIN_CENTERS - 0.5) ** 2), density.max()]
    assert moments == pytest.approx([0.5, 0.05, 0.079391], abs=1e-6)


def build_layer_without_bias(inputs, weight):
    layer = RegressionLayer(inputs, 2, 10).requires_grad_(False)
    layer.weight.fill_(weight), layer.absolute_bias.zero_(), layer.quadratic_bias.zero_()
    return layer


def test_zero_weight_layer_outputs_uniform_distribution():
    output = build_layer_without_bias(4, 0)(torch.randn(3, 4, 100).softmax(2)).softmax(2)
    torch.testing.assert_close(output, torch.full((3, 2, 10), 0.1))


def test_layer_maps_point_mass_to_gaussian():
    expected = torch.exp(-7 * (torch.arange(10) / 10 - 0.32) ** 2)
    output = build_layer_without_bias(1, 7)(torch.eye(100)[32].view(1, 1, 100)).softmax(2)
    torch.testing.assert_close(output[0, 0], expected / expected.sum())


def test_layer_matches_formula_under_autocast():
    layer, inputs = RegressionLayer(3, 2, 4), torch.randn(1, 3, 5).softmax(2)
    for weight in layer.parameters():
        nn.init.normal_(weight, std=2)
    with torch.autocast("cpu", torch.bfloat16):
        output = layer(inputs)
    x = torch.arange(5) / 5
    for node, bin_index in np.ndindex(2, 4):
        y = bin_index / 4
        expected = sum(
            (inputs[0, input_node] @ torch.exp(-layer.weight[node, input_node] * (y - x) ** 2)).log()
            for input_node in range(3)
        )
        expected -= layer.absolute_bias[node, 0] * (y - layer.absolute_center[node, 0]).abs()
        expected -= layer.quadratic_bias[node, 0] * (y - layer.quadratic_center[node, 0]) ** 2
        torch.testing.assert_close(output[0, node, bin_index], expected)


@pytest.mark.parametrize("weight", [-1e4, 1e4])
def test_extreme_weights_give_finite_logits_and_gradients(weight):
    layer = build_layer_without_bias(1, weight).requires_grad_(True)
    output = layer(torch.eye(100)[:, None])
    output.sum().backward()
    assert output.isfinite().all()
    assert layer.weight.grad.isfinite().all()


@pytest.mark.parametrize("dataset_name", ["fmnist", "cifar10"])
def test_paper_scale_parameter_count_and_training_step(build_paper_config, dataset_name):
    training = build_paper_config(dataset_name).training
    network = DistributionClassifier(10, training)
    initial_weights = [weight.clone() for weight in network.parameters()]
    assert sum(weight.numel() for weight in initial_weights) == 280
    recipe = training.recipe.model_copy(update={"epochs": 1})
    train_model(
        StageContext(),
        network,
        TensorDataModule(estimate_density(torch.rand(4, 5, 10), 0.05, 100), torch.arange(4), recipe),
    )
    assert not any(map(torch.equal, initial_weights, network.parameters()))


def test_sampler_is_seeded_and_resamples_per_query(build_defense, load_small_dataset):
    sampler, images = build_defense("distc").sampler, to_float_images(load_small_dataset("fmnist").test_images[:4])
    generator = torch.Generator().manual_seed(1)
    first_densities, second_densities = sampler(images, generator), sampler(images, generator)
    assert torch.equal(first_densities, sampler(images, generator.manual_seed(1)))
    assert not torch.equal(first_densities, second_densities)


def test_sampler_reuses_vanilla_weights(build_defense):
    network = build_defense("distc").sampler.network
    torch.testing.assert_close(network.state_dict(), build_defense("vanilla").network.state_dict(), rtol=0, atol=0)


def test_training_indices_are_correctly_classified():
    def predict_class_zero(images):
        return torch.tensor([1.0, 0, 0]).expand(len(images), 3)

    images, labels = torch.zeros(30, 1, 16, 16), torch.arange(30) % 3
    assert labels[distc._sample_correct_indices(predict_class_zero, images, labels, 7)].tolist() == 7 * [0]
    assert sorted(distc._sample_correct_indices(predict_class_zero, images, labels, 20).tolist()) == list(
        range(0, 30, 3)
    )
    with pytest.raises(AuditError, match="requires correctly classified training images"):
        distc._sample_correct_indices(predict_class_zero, images, labels + 1, 7)


def test_validate_dataset_rejects_too_many_classes(build_paper_config):
    distc.validate_dataset(build_paper_config("fmnist"), (1, 28, 28), 50)
    with pytest.raises(AuditError, match="at most 50 classes"):
        distc.validate_dataset(build_paper_config("fmnist"), (1, 28, 28), 51)


def test_config_rejects_size_above_reference(build_config):
    with pytest.raises(AuditError, match="largest_side <= reference_side, got 22, 29 and 28"):
        parse_defense_config(build_config({"defense.sampling.largest_side": 29}, defense="distc").defense)
