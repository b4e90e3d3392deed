import pytest
import torch
from scipy.stats import norm
from skimage.metrics import peak_signal_noise_ratio
from torch import nn

from blackbox_audit.cache.context import StageContext
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.defenses import comdefend
from blackbox_audit.defenses.comdefend import ComDefend, Compressor, compute_compression_loss
from blackbox_audit.defenses.loading import parse_defense_config
from blackbox_audit.torch_utils.images import to_float_images


@pytest.fixture
def build_comdefend_config(build_config):
    return lambda **choices: parse_defense_config(build_config(defense="comdefend", **choices).defense)


def zero_parameters(network):
    for weight in network.parameters():
        nn.init.zeros_(weight)
    return network


@pytest.mark.parametrize(
    ("dataset_name", "shape", "parameter_counts", "bit_count"),
    [("cifar10", (3, 32, 32), [783_372, 783_363], 12), ("fmnist", (1, 28, 28), [813_220, 813_217], 4)],
)
def test_paper_scale_parameter_count_and_training_step(
    build_comdefend_config, dataset_name, shape, parameter_counts, bit_count
):
    config, images, labels = (
        build_comdefend_config(dataset=dataset_name, scale="paper"),
        torch.rand(2, *shape),
        torch.arange(2),
    )
    training_config = config.training.model_copy(
        update={"recipe": config.training.recipe.model_copy(update={"epochs": 1})}
    )
    dataset = Dataset(images, labels, images, labels, ("a", "b"))
    compressor = Compressor(shape[0], config.networks)
    compressor.load_state_dict(
        comdefend._train_compressor(StageContext(), dataset, None, config.networks, training_config)
    )
    assert [
        sum(weight.numel() for weight in submodule.parameters()) for submodule in compressor.children()
    ] == parameter_counts
    assert all(layer.bias.any() for layer in compressor.modules() if isinstance(layer, nn.Conv2d))  # Initialized to 0.
    assert compressor.encode_images(images[:1], 0).shape == (1, bit_count, *shape[1:])


@pytest.mark.parametrize(("dataset_name", "is_binary"), [("fmnist", False), ("cifar10", True)])
def test_code_binarization_and_8_bit_output(build_defense, load_small_dataset, dataset_name, is_binary):
    defense, images = (
        build_defense("comdefend", dataset_name),
        to_float_images(load_small_dataset(dataset_name).test_images[:8]),
    )
    assert (defense.compute_code(images).unique().tolist() == [0, 1]) == is_binary
    levels = defense.reconstruct_images(images) * 255
    torch.testing.assert_close(levels, levels.round())
    assert 0 <= levels.min() < levels.max() <= 255


def test_loss_with_zero_weights_and_zero_noise(build_comdefend_config):
    config, images = build_comdefend_config(), torch.rand(3, 1, 28, 28)
    noiseless_config = config.training.model_copy(update={"noise": 0})
    loss = compute_compression_loss(noiseless_config, zero_parameters(Compressor(1, config.networks)), images, None)
    assert loss.item() == pytest.approx((images - 0.5).square().mean().item() + 2.5e-5, abs=1e-7)


def test_loss_crops_large_images(build_comdefend_config):
    config, encoder_inputs = build_comdefend_config(), []
    compressor = Compressor(3, config.networks)
    compressor.encoder.register_forward_pre_hook(lambda _, inputs: encoder_inputs.append(inputs[0]))
    images = torch.rand(2, 3, 17, 224)
    compute_compression_loss(config.training, compressor, images, None)
    assert [crop.shape for crop in encoder_inputs] == [(2, 3, 17, 32)]
    assert any(torch.equal(encoder_inputs[0], images[..., left : left + 32] - 0.5) for left in range(224 - 31))


def test_bit_flip_rate_matches_normal_cdf(build_comdefend_config):
    config = build_comdefend_config(dataset="cifar10")
    compressor = zero_parameters(Compressor(3, config.networks))
    nn.init.constant_(compressor.encoder[-1].bias, 1 / config.networks.gain)
    code = ComDefend(compressor, nn.Identity(), config.test_noise, config.binarise).compute_code(
        torch.rand(9, 3, 32, 32)
    )
    assert (code == 0).float().mean().item() == pytest.approx(norm.cdf(-1), abs=0.01)


def test_encoder_receptive_field_radius(build_comdefend_config):
    # In train mode the convolutions use Winograd's algorithm, which spreads rounding errors over each tile.
    compressor = Compressor(3, build_comdefend_config(dataset="cifar10", scale="paper").networks).eval()
    images = torch.rand(1, 3, 24, 24).repeat(2, 1, 1, 1)
    images[1, :, 12, 12] += 1
    original_code, perturbed_code = compressor.encode_images(images, 0)
    row_indices, column_indices = torch.where((original_code - perturbed_code).abs().amax(0) > 1e-6)
    assert (row_indices - 12).abs().max() == (column_indices - 12).abs().max() == 9


def test_training_reduces_reconstruction_error_and_reuses_vanilla_weights(build_defense, load_small_dataset):
    defense, images = build_defense("comdefend"), to_float_images(load_small_dataset("fmnist").test_images)
    assert (defense.reconstruct_images(images) - images).square().mean() < (images.mean(0) - images).square().mean() / 2
    torch.testing.assert_close(defense.network.state_dict(), build_defense("vanilla").network.state_dict())


def test_psnr_matches_scikit_image(build_defense, load_small_dataset):
    defense, dataset = build_defense("comdefend", overrides={"defense.test_noise": 0}), load_small_dataset("fmnist")
    images = to_float_images(dataset.test_images)
    expected = peak_signal_noise_ratio(images.numpy(), defense.reconstruct_images(images).numpy(), data_range=1)
    assert defense.compute_diagnostics(dataset.test_images, dataset.test_labels) == {
        "psnr_db": pytest.approx(expected, abs=1e-3)
    }
