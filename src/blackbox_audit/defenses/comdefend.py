"""ComDefend (Jia et al., 2019): compresses each pixel to a few bits and reconstructs it before classification."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from blackbox_audit.cache.context import StageContext
from blackbox_audit.config.base import BaseConfig
from blackbox_audit.config.training import ClassifierConfig, TrainingConfig
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.defenses.base import Defense
from blackbox_audit.defenses.build_context import DefenseBuildContext, train_on_dataset
from blackbox_audit.models.building_blocks import initialize_weights
from blackbox_audit.torch_utils.freezing import StateDict, load_frozen_model
from blackbox_audit.torch_utils.images import normalize_levels
from blackbox_audit.torch_utils.inference import predict_in_batches
from blackbox_audit.torch_utils.layers import Elu, FastConv2d


class CompressorConfig(BaseConfig):
    encoder: tuple[PositiveInt, ...]
    bits: PositiveInt
    decoder: tuple[PositiveInt, ...]
    gain: PositiveFloat


class CompressorTrainingConfig(BaseConfig):
    noise: NonNegativeFloat
    code_penalty: NonNegativeFloat
    images: PositiveInt | None
    patch: PositiveInt
    recipe: TrainingConfig


class Config(BaseConfig):
    networks: CompressorConfig
    training: CompressorTrainingConfig
    test_noise: NonNegativeFloat
    binarise: bool


class Compressor(nn.Module):
    """The paper's ComCNN and RecCNN."""

    def __init__(self, channels: int, network_config: CompressorConfig) -> None:
        super().__init__()
        self.gain = network_config.gain
        self.encoder = _build_convolution_stack([channels, *network_config.encoder, network_config.bits])
        self.decoder = _build_convolution_stack([network_config.bits, *network_config.decoder, channels])
        initialize_weights(self, nn.init.kaiming_normal_)

    def encode_images(self, images: Tensor, noise_std: float, generator: torch.Generator | None = None) -> Tensor:
        """Return the soft code in (0, 1), with Gaussian noise of standard deviation `noise_std` on its logits."""
        logits = self.gain * self.encoder(images - 0.5).float()
        return (logits + noise_std * torch.randn(logits.shape, generator=generator, device=logits.device)).sigmoid()

    def decode_images(self, code: Tensor) -> Tensor:
        return self.decoder(code).float().sigmoid()


def _build_convolution_stack(channels: Sequence[int]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for in_channels, out_channels in pairwise(channels):
        layers += [FastConv2d(in_channels, out_channels, 3, padding=1), Elu()]
    return nn.Sequential(*layers[:-1])


def compute_compression_loss(
    training_config: CompressorTrainingConfig, compressor: Compressor, images: Tensor, labels: Tensor
) -> Tensor:
    """Return the reconstruction error plus the code penalty. The noise forces a nearly binary code."""
    for axis in (2, 3):
        if (max_offset := images.shape[axis] - training_config.patch) > 0:
            # The offset stays on the device, so that the training step has no host synchronization.
            offset = torch.randint(max_offset + 1, (), device=images.device)
            images = images.index_select(axis, offset + torch.arange(training_config.patch, device=images.device))
    code = compressor.encode_images(images, training_config.noise)
    return mse_loss(compressor.decode_images(code), images) + training_config.code_penalty * code.square().mean()


class ComDefend(Defense):
    def __init__(self, compressor: Compressor, network: nn.Module, noise_std: float, binarize: bool) -> None:
        super().__init__()
        self.compressor, self.network, self.noise_std, self.binarize = compressor, network, noise_std, binarize

    def forward(self, images: Tensor) -> Tensor:
        return predict_in_batches(lambda batch: self.network(self.reconstruct_images(batch)).argmax(1), images)

    def compute_code(self, images: Tensor) -> Tensor:
        code = self.compressor.encode_images(
            images.clamp(0, 1), self.noise_std, self.create_device_generator(images.device)
        )
        return (code > 0.5).float() if self.binarize else code

    def reconstruct_images(self, images: Tensor) -> Tensor:
        # Every layer has the image's resolution, so the compressor uses a quarter of the classifier's batch size.
        decoded_images = predict_in_batches(
            lambda batch: self.compressor.decode_images(self.compute_code(batch)), images, 4
        )
        return normalize_levels((decoded_images * 255).floor())

    def compute_diagnostics(self, images: Tensor, labels: Tensor) -> dict[str, float]:
        mean_squared_errors = predict_in_batches(
            lambda batch: (self.reconstruct_images(batch) - batch).square().mean((1, 2, 3)), images
        )
        return {"psnr_db": -10 * mean_squared_errors.mean().log10().item()}


def build_defense(config: Config, build_context: DefenseBuildContext) -> ComDefend:
    weights = build_context.run_cached_stage(
        "compressor", _train_compressor, network_config=config.networks, training_config=config.training
    )
    compressor = Compressor(build_context.dataset.image_shape[0], config.networks)
    load_frozen_model(compressor, weights, build_context.device)
    return ComDefend(compressor, build_context.load_vanilla_classifier(), config.test_noise, config.binarise)


def _train_compressor(
    context: StageContext,
    dataset: Dataset,
    classifier: ClassifierConfig,
    network_config: CompressorConfig,
    training_config: CompressorTrainingConfig,
) -> StateDict:
    indices = torch.randperm(len(dataset.train_images))[: training_config.images].to(context.device)
    # The loss ignores the labels, so the indices serve as placeholders.
    dataset = replace(dataset, train_images=dataset.train_images[indices], train_labels=indices)
    compressor = Compressor(dataset.image_shape[0], network_config)
    return train_on_dataset(
        context,
        compressor,
        dataset,
        training_config.recipe,
        loss_function=partial(compute_compression_loss, training_config),
    )
