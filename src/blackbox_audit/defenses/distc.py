"""DistC (Kou et al., 2020): classifies the distribution of softmax outputs over random transforms of an image."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn.functional import interpolate, pad

from blackbox_audit.cache.context import StageContext
from blackbox_audit.config.base import BaseConfig, Fraction
from blackbox_audit.config.training import ClassifierConfig, TrainingConfig
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.defenses.base import Defense
from blackbox_audit.defenses.build_context import DefenseBuildContext, load_classifier, train_on_dataset
from blackbox_audit.errors import AuditError
from blackbox_audit.torch_utils.freezing import StateDict, load_frozen_model
from blackbox_audit.torch_utils.inference import predict_in_batches

MAX_CLASS_COUNT = 50  # On synthetic distributions, training converges for 50 classes and fails for 100.


class SamplingConfig(BaseConfig):
    """The random resize and padding, and the kernel density estimate of the softmax values."""

    smallest_side: PositiveInt
    largest_side: PositiveInt
    reference_side: PositiveInt
    canvas: Fraction
    kernel_width: PositiveFloat
    bins: PositiveInt

    @model_validator(mode="after")
    def validate_size_range(self) -> Self:
        if not self.smallest_side <= self.largest_side <= self.reference_side:
            raise ValueError(
                "expected smallest_side <= largest_side <= reference_side, "
                f"got {self.smallest_side}, {self.largest_side} and {self.reference_side}"
            )
        return self


class DistributionTrainingConfig(BaseConfig):
    hidden_nodes: PositiveInt
    hidden_bins: PositiveInt
    images: PositiveInt
    copies: PositiveInt
    recipe: TrainingConfig


class Config(BaseConfig):
    copies: PositiveInt
    sampling: SamplingConfig
    training: DistributionTrainingConfig


class ResizeAndPad(nn.Module):
    """Downscaling and zero padding along one axis, expressed as a matrix product."""

    lengths: Tensor
    matrices: Tensor

    def __init__(self, size: int, sampling: SamplingConfig) -> None:
        super().__init__()
        reference_lengths = range(sampling.smallest_side, sampling.largest_side + 1)
        lengths = [max(round(length * size / sampling.reference_side), 1) for length in reference_lengths]
        weights = [interpolate(torch.eye(size)[None], length, mode="linear")[0].T for length in lengths]
        self.register_buffer("lengths", torch.tensor(lengths))
        self.register_buffer(
            "matrices", torch.stack([pad(matrix, (0, 0, 0, size - len(matrix))) for matrix in weights])
        )

    def forward(self, length_indices: Tensor, offset_fractions: Tensor) -> Tensor:
        """Return one matrix per pair of an index into `lengths` and an offset, as a fraction of its range."""
        size = self.matrices.shape[1]
        offsets = (offset_fractions * (size + 1 - self.lengths[length_indices])).long()
        # Only the zero rows wrap around.
        return self.matrices[
            length_indices[:, None], (torch.arange(size, device=length_indices.device) - offsets[:, None]) % size
        ]


def estimate_density(samples: Tensor, bandwidth: float, bin_count: int) -> Tensor:
    """Map softmax values (N, samples, classes) to their Gaussian kernel density estimate (N, classes, bins)."""
    bin_centers = (torch.arange(bin_count, dtype=samples.dtype, device=samples.device) + 0.5) / bin_count
    # The clamp is negligible in the result, and avoids the slow path of exp for values that underflow.
    exponents = (samples[..., None] - bin_centers).square_().div_(-2 * bandwidth**2).clamp_min_(-60)
    density = exponents.exp_().sum(1)
    return density / density.sum(2, keepdim=True)


class DistributionSampler(nn.Module):
    """Maps images to the distribution of each class's softmax value over `sample_count` random transforms."""

    def __init__(
        self, network: nn.Module, image_shape: Sequence[int], sampling: SamplingConfig, sample_count: int
    ) -> None:
        super().__init__()
        self.network, self.sampling, self.sample_count = network, sampling, sample_count
        self.row_transform, self.column_transform = (ResizeAndPad(size, sampling) for size in image_shape[1:])

    def forward(self, images: Tensor, generator: torch.Generator | None = None) -> Tensor:
        logits = predict_in_batches(
            self.network, self.transform_images(images.repeat_interleave(self.sample_count, 0), generator)
        )
        samples = logits.softmax(1).unflatten(0, (-1, self.sample_count))
        return estimate_density(samples, self.sampling.kernel_width, self.sampling.bins)

    def transform_images(self, images: Tensor, generator: torch.Generator | None) -> Tensor:
        length_indices = torch.randint(
            len(self.row_transform.lengths), (len(images),), generator=generator, device=images.device
        )
        top, left = torch.rand(2, len(images), generator=generator, device=images.device)
        fill_value = self.sampling.canvas
        row_matrices = self.row_transform(length_indices, top)[:, None]
        column_matrices = self.column_transform(length_indices, left)[:, None]
        return row_matrices @ (images - fill_value) @ column_matrices.mT + fill_value


class RegressionLayer(nn.Module):
    """A layer of a distribution regression network (Kou et al., 2019), in which each node contains a distribution."""

    def __init__(self, input_nodes: int, output_nodes: int, output_bins: int) -> None:
        super().__init__()
        self.output_bins = output_bins
        self.weight = nn.Parameter(torch.empty(output_nodes, input_nodes).uniform_(-0.1, 0.1))
        self.absolute_bias, self.quadratic_bias = map(nn.Parameter, torch.empty(2, output_nodes, 1).uniform_(-0.1, 0.1))
        self.absolute_center, self.quadratic_center = map(nn.Parameter, torch.rand(2, output_nodes, 1))

    def forward(self, distributions: Tensor) -> Tensor:
        """Map (N, input_nodes, bins) to the logits of the output distributions, (N, output_nodes, output_bins)."""
        input_positions, output_positions = (
            torch.arange(bin_count, device=distributions.device) / bin_count
            for bin_count in (distributions.shape[2], self.output_bins)
        )
        squared_distances = (output_positions[:, None] - input_positions).square()
        # Above 80, exp would overflow float32 before the clamp below applies.
        kernel = (-self.weight[:, :, None, None] * squared_distances).clamp_max(80).exp()
        with torch.autocast(distributions.device.type, enabled=False):
            propagated_distributions = torch.einsum("niv,jiuv->njiu", distributions, kernel).clamp(1e-15, 1e15)
        absolute_term = self.absolute_bias * (output_positions - self.absolute_center).abs()
        quadratic_term = self.quadratic_bias * (output_positions - self.quadratic_center).square()
        return propagated_distributions.log().sum(2) - absolute_term - quadratic_term


class DistributionClassifier(nn.Module):
    def __init__(self, num_classes: int, training: DistributionTrainingConfig) -> None:
        super().__init__()
        self.hidden = RegressionLayer(num_classes, training.hidden_nodes, training.hidden_bins)
        self.output = RegressionLayer(training.hidden_nodes, num_classes, 2)

    def forward(self, distributions: Tensor) -> Tensor:
        """Return the class logits: the first bin of each output node."""
        return self.output(self.hidden(distributions).softmax(2))[:, :, 0]


class DistC(Defense):
    def __init__(self, sampler: DistributionSampler, classifier: nn.Module) -> None:
        super().__init__()
        self.sampler, self.classifier = sampler, classifier

    def forward(self, images: Tensor) -> Tensor:
        generator = self.create_device_generator(images.device)
        logits = predict_in_batches(
            lambda batch: self.classifier(self.sampler(batch, generator)), images, self.sampler.sample_count
        )
        return logits.argmax(1)


def validate_dataset(config: Config, image_shape: Sequence[int], num_classes: int) -> None:
    if num_classes > MAX_CLASS_COUNT:
        raise AuditError(
            f"DistC supports at most {MAX_CLASS_COUNT} classes, got {num_classes:,}. "
            "The hidden layer of its distribution classifier is too small for more."
        )


def build_defense(config: Config, build_context: DefenseBuildContext) -> DistC:
    dataset, sampling, training = build_context.dataset, config.sampling, config.training
    arguments = {"weights": build_context.load_vanilla_weights(), "sampling": sampling, "training": training}
    weights = build_context.run_cached_stage("distribution classifier", _train_distribution_classifier, **arguments)
    classifier = load_frozen_model(DistributionClassifier(dataset.num_classes, training), weights, build_context.device)
    return DistC(
        DistributionSampler(build_context.load_vanilla_classifier(), dataset.image_shape, sampling, config.copies),
        classifier,
    )


def _train_distribution_classifier(
    context: StageContext,
    dataset: Dataset,
    classifier: ClassifierConfig,
    weights: StateDict,
    sampling: SamplingConfig,
    training: DistributionTrainingConfig,
) -> StateDict:
    assert dataset.train_labels is not None  # The classifier was trained on them.
    network = load_classifier(dataset, classifier, weights, context.device)
    indices = _sample_correct_indices(network, dataset.train_images, dataset.train_labels, training.images)
    sampler = DistributionSampler(network, dataset.image_shape, sampling, training.copies).to(context.device)
    distributions = predict_in_batches(sampler, dataset.train_images[indices], training.copies)
    dataset = replace(dataset, train_images=distributions, train_labels=dataset.train_labels[indices])
    return train_on_dataset(context, DistributionClassifier(dataset.num_classes, training), dataset, training.recipe)


def _sample_correct_indices(network: nn.Module, images: Tensor, labels: Tensor, max_count: int) -> Tensor:
    """Return the indices of at most `max_count` randomly sampled images that `network` classifies correctly."""
    correct_indices = labels.new_empty(0)
    for indices in torch.randperm(len(images)).to(labels.device).split(max_count):
        is_correct = predict_in_batches(network, images[indices]).argmax(1) == labels[indices]
        correct_indices = torch.cat([correct_indices, indices[is_correct]])
        if len(correct_indices) >= max_count:
            break
    if not len(correct_indices):
        raise AuditError("DistC requires correctly classified training images, but the classifier's accuracy is 0.")
    return correct_indices[:max_count]
