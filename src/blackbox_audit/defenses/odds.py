"""The Odds are Odd (Roth et al., 2019): rejects an image if noise shifts its log-odds by more than a threshold."""

from typing import Literal, NamedTuple, Self, assert_never

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from blackbox_audit.attacks.gradient.sign import pgd
from blackbox_audit.cache.context import StageContext
from blackbox_audit.config.base import BaseConfig, Fraction, PositiveFraction
from blackbox_audit.config.training import ClassifierConfig
from blackbox_audit.constants import NULL
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.defenses.base import Defense
from blackbox_audit.defenses.build_context import DefenseBuildContext, load_classifier
from blackbox_audit.errors import AuditError
from blackbox_audit.torch_utils.batching import compute_batch_size
from blackbox_audit.torch_utils.freezing import StateDict
from blackbox_audit.torch_utils.images import to_float_images
from blackbox_audit.torch_utils.inference import predict_in_batches


class NoiseConfig(BaseConfig):
    copies: PositiveInt
    std: NonNegativeFloat


class CalibrationConfig(BaseConfig):
    images_per_class: PositiveInt | None
    eps: PositiveFraction
    random_start: Fraction
    step_size: PositiveFraction
    steps: PositiveInt
    smallest_cell: PositiveInt
    smallest_std: PositiveFloat


class Config(BaseConfig):
    rule: Literal["pgd", "literal", "clean"]
    fpr: int = Field(ge=0, le=100)
    quantiles: tuple[tuple[int, float], ...]
    clean_share: Fraction
    noise: NoiseConfig
    calibration: CalibrationConfig

    @model_validator(mode="after")
    def validate_fpr(self) -> Self:
        if self.fpr not in dict(self.quantiles):
            raise ValueError(
                f"fpr must be one of {list(dict(self.quantiles))}, or be added to quantiles; got {self.fpr}"
            )
        return self


class LogOddsShift(NamedTuple):
    """Per image: the predicted class y, and the mean shift under noise of each logit minus y's (the paper's G)."""

    predictions: Tensor
    shifts: Tensor


class CalibrationStatistics(NamedTuple):
    """Moments of the clean shifts and of the PGD scores, indexed by [predicted class, other class]."""

    clean_mean: Tensor
    clean_std: Tensor
    pgd_mean: Tensor
    pgd_std: Tensor
    clean_max_scores: Tensor  # The maximum score of each clean image.
    pgd_max_z_scores: Tensor  # The maximum of (score - pgd_mean) / pgd_std of each successful PGD example.


def compute_log_odds_shift(
    network: nn.Module, images: Tensor, noise: NoiseConfig, generator: torch.Generator | None
) -> LogOddsShift:
    def compute_mean_noisy_logits(batch: Tensor) -> Tensor:
        noisy_images = torch.randn(noise.copies, *batch.shape, generator=generator, device=batch.device)
        noisy_images.mul_(noise.std).add_(batch).clamp_(0, 1)
        return predict_in_batches(network, noisy_images.flatten(0, 1)).unflatten(0, (noise.copies, -1)).mean(0)

    logits = predict_in_batches(network, images)
    predictions = logits.argmax(1)
    logit_shifts = predict_in_batches(compute_mean_noisy_logits, images, noise.copies) - logits
    return LogOddsShift(predictions, logit_shifts - logit_shifts.gather(1, predictions[:, None]))


def standardize_shifts(log_odds_shift: LogOddsShift, mean: Tensor, std: Tensor) -> Tensor:
    """Return the standardized scores S. The predicted class gets NaN, which exceeds no threshold."""
    scores = (log_odds_shift.shifts - mean[log_odds_shift.predictions]) / std[log_odds_shift.predictions]
    return scores.scatter(1, log_odds_shift.predictions[:, None], torch.nan)


def estimate_statistics(
    clean_shift: LogOddsShift, adversarial_shift: LogOddsShift, labels: Tensor, calibration: CalibrationConfig
) -> CalibrationStatistics:
    """Estimate the statistics from the shifts of clean images and of their PGD examples."""
    success_mask = (clean_shift.predictions == labels) & (adversarial_shift.predictions != labels)
    if not success_mask.any():
        raise AuditError(
            "Odds calibration failed: PGD succeeded on no correctly classified image. "
            "Increase defense.calibration.eps and defense.calibration.step_size."
        )
    is_true_class = labels[:, None] == torch.arange(clean_shift.shifts.shape[1], device=labels.device)
    mean, std = _compute_pair_moments(clean_shift.shifts, labels, success_mask[:, None] & ~is_true_class, calibration)
    # Pool scores rather than shifts: for dissimilar classes, even a clean shift would exceed a pooled threshold.
    scores = standardize_shifts(adversarial_shift, mean, std)
    pgd_mean, pgd_std = _compute_pair_moments(
        scores.nan_to_num(0), adversarial_shift.predictions, success_mask[:, None] & is_true_class, calibration
    )
    z_scores = (scores - pgd_mean[adversarial_shift.predictions]) / pgd_std[adversarial_shift.predictions]
    clean_max_scores = standardize_shifts(clean_shift, mean, std).nan_to_num(-torch.inf).amax(1)
    pgd_max_z_scores = z_scores[success_mask].nan_to_num(-torch.inf).amax(1)
    return CalibrationStatistics(mean, std, pgd_mean, pgd_std, clean_max_scores, pgd_max_z_scores)


def _compute_pair_moments(
    values: Tensor, predictions: Tensor, mask: Tensor, calibration: CalibrationConfig
) -> tuple[Tensor, Tensor]:
    """Return the mean and std of `values[mask]` per class pair. Pairs with too few samples use pooled moments."""
    # A product with this one-hot matrix sums by class. Unlike index_add, it is deterministic on CUDA.
    class_one_hot = (torch.arange(values.shape[1], device=values.device)[:, None] == predictions).to(values.dtype)
    sample_counts = class_one_hot @ mask.to(values.dtype)
    mean = class_one_hot @ (values * mask) / sample_counts.clamp_min(1)
    variance = class_one_hot @ ((values - mean[predictions]).square() * mask) / sample_counts.clamp_min(1)
    pooled_variance, pooled_mean = torch.var_mean(values[mask], correction=0)
    has_min_sample_count = sample_counts >= calibration.smallest_cell
    std = variance.where(has_min_sample_count, pooled_variance).sqrt().clamp_min(calibration.smallest_std)
    return mean.where(has_min_sample_count, pooled_mean), std


def compute_thresholds(statistics: CalibrationStatistics, config: Config, fpr: int) -> Tensor:
    """Return the rejection thresholds (the paper's tau), indexed by [predicted class, other class]."""
    match config.rule:
        case "pgd":
            # An image is accepted only if all its scores are below their thresholds, so the quantile is that of the
            # maximum over the classes. The normal quantile of one score would accept far fewer than `fpr` percent.
            return statistics.pgd_mean + statistics.pgd_max_z_scores.quantile(fpr / 100) * statistics.pgd_std
        case "literal":
            return statistics.clean_mean + dict(config.quantiles)[fpr] * statistics.clean_std
        case "clean":
            return statistics.clean_max_scores.quantile(1 - config.clean_share).expand_as(statistics.clean_mean)
        case _:
            assert_never(config.rule)


class Odds(Defense):
    def __init__(self, network: nn.Module, statistics: CalibrationStatistics, config: Config) -> None:
        super().__init__()
        self.network, self.statistics, self.config = network, statistics, config

    def forward(self, images: Tensor) -> Tensor:
        return self.apply_thresholds(
            self.compute_shift(images), compute_thresholds(self.statistics, self.config, self.config.fpr)
        )

    def compute_shift(self, images: Tensor) -> LogOddsShift:
        return compute_log_odds_shift(
            self.network, images, self.config.noise, self.create_device_generator(images.device)
        )

    def apply_thresholds(self, log_odds_shift: LogOddsShift, thresholds: Tensor) -> Tensor:
        scores = standardize_shifts(log_odds_shift, self.statistics.clean_mean, self.statistics.clean_std)
        return log_odds_shift.predictions.masked_fill((scores >= thresholds[log_odds_shift.predictions]).any(1), NULL)

    def compute_diagnostics(self, images: Tensor, labels: Tensor) -> dict[str, float]:
        """Return the cells of the paper's Table A16. `rule="clean"` ignores `fpr`, so it has none."""
        if self.config.rule == "clean":
            return {}
        log_odds_shift, metrics = self.compute_shift(images), {}
        for fpr, _ in self.config.quantiles:
            predictions = self.apply_thresholds(log_odds_shift, compute_thresholds(self.statistics, self.config, fpr))
            metrics[f"clean_accuracy_at_fpr_{fpr}"] = int((predictions == labels).sum()) / len(labels)
            metrics[f"null_rate_at_fpr_{fpr}"] = int((predictions == NULL).sum()) / len(labels)
        return metrics


def build_defense(config: Config, build_context: DefenseBuildContext) -> Odds:
    arguments = {
        "weights": build_context.load_vanilla_weights(),
        "noise": config.noise,
        "calibration": config.calibration,
    }
    statistics = build_context.run_cached_stage("Odds calibration", _calibrate_on_training_images, **arguments)
    return Odds(build_context.load_vanilla_classifier(), CalibrationStatistics(**statistics), config)


def generate_pgd_examples(network: nn.Module, images: Tensor, labels: Tensor, calibration: CalibrationConfig) -> Tensor:
    return pgd(
        network,
        images,
        labels,
        calibration.eps,
        calibration.step_size,
        calibration.steps,
        random_start=calibration.random_start,
        generator=torch.default_generator,
    )


def _calibrate_on_training_images(
    context: StageContext,
    dataset: Dataset,
    classifier: ClassifierConfig,
    weights: StateDict,
    noise: NoiseConfig,
    calibration: CalibrationConfig,
) -> dict[str, Tensor]:
    assert dataset.train_labels is not None  # The classifier was trained on them.
    network = load_classifier(dataset, classifier, weights, context.device)
    image_count = calibration.images_per_class and calibration.images_per_class * dataset.num_classes
    indices = torch.randperm(len(dataset.train_images))[:image_count].to(context.device)
    clean_shifts, adversarial_shifts = [], []
    with context.create_progress_bar(len(indices)) as progress_bar:
        for batch_indices in indices.split(compute_batch_size(Odds.max_batch_elements, dataset.train_images)):
            images = to_float_images(dataset.train_images[batch_indices])
            examples = generate_pgd_examples(network, images, dataset.train_labels[batch_indices], calibration)
            clean_shifts.append(compute_log_odds_shift(network, images, noise, None))
            adversarial_shifts.append(compute_log_odds_shift(network, examples, noise, None))
            progress_bar.update(len(batch_indices))
    return estimate_statistics(
        _concatenate_shifts(clean_shifts),
        _concatenate_shifts(adversarial_shifts),
        dataset.train_labels[indices],
        calibration,
    )._asdict()


def _concatenate_shifts(batches: list[LogOddsShift]) -> LogOddsShift:
    return LogOddsShift(*map(torch.cat, zip(*batches, strict=True)))
