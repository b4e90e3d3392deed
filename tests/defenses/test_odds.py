import numpy as np
import pytest
import torch
from scipy.stats import norm
from torch import nn

from blackbox_audit import NULL
from blackbox_audit.defenses import odds
from blackbox_audit.defenses.loading import parse_defense_config
from blackbox_audit.defenses.odds import (
    LogOddsShift,
    NoiseConfig,
    Odds,
    compute_log_odds_shift,
    compute_thresholds,
    estimate_statistics,
    generate_pgd_examples,
)
from blackbox_audit.errors import AuditError
from blackbox_audit.oracle.session import Oracle
from blackbox_audit.torch_utils.images import to_float_images

FPR_VALUES = [1, 10, 20, 30, 40, 50, 80]


@pytest.fixture(scope="module")
def odds_config(build_config):
    return parse_defense_config(build_config(defense="odds").defense)


def sample_gaussian_shifts(predictions, num_classes, mean, std):
    return LogOddsShift(
        predictions, (mean + std * torch.randn(len(predictions), num_classes)).scatter(1, predictions[:, None], 0)
    )


def sample_calibration_data(image_count, num_classes):
    """Return clean shifts, PGD shifts whose mean depends on the true class, and the labels."""
    labels = torch.randint(num_classes, (image_count,))
    incorrect_labels = (labels + torch.randint(1, num_classes, (image_count,))) % num_classes
    adversarial_shift = sample_gaussian_shifts(incorrect_labels, num_classes, 0, 0)
    adversarial_shift.shifts.scatter_(1, labels[:, None], (9 + labels + 2 * torch.randn(image_count))[:, None])
    return sample_gaussian_shifts(labels, num_classes, 1, 0.5), adversarial_shift, labels


def test_linear_model_shift_matches_closed_form():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
    predictions, shifts = compute_log_odds_shift(
        model, torch.full((5000, 1, 4, 4), 0.5), NoiseConfig(copies=8, std=0.05), None
    )
    weights = model[1].weight.detach()
    expected = 0.05 * (weights - weights[predictions[0]]).norm(dim=1) / 8**0.5
    torch.testing.assert_close(shifts.std(0), expected, rtol=0.05, atol=0)
    assert (shifts.mean(0).abs() <= 0.05 * expected).all()


def test_shift_is_zero_without_noise(build_defense, load_small_dataset):
    network, images = build_defense("vanilla").network, load_small_dataset("fmnist").test_images
    assert compute_log_odds_shift(network, images, NoiseConfig(copies=3, std=0), None).shifts.abs().max() < 1e-4


def test_quadratic_logit_shift_equals_noise_variance():
    def compute_logits(images):
        return torch.stack([torch.full((len(images),), 5.0), (images - 0.5).square().sum((1, 2, 3))], 1)

    shifts = compute_log_odds_shift(
        compute_logits, torch.full((20, 1, 8, 8), 0.5), NoiseConfig(copies=256, std=0.05), None
    ).shifts
    assert shifts.mean(0).tolist() == pytest.approx([0, 0.0025 * 64], rel=0.01)


def test_quantiles_match_normal_distribution(odds_config):
    assert dict(odds_config.quantiles) == pytest.approx({fpr: norm.ppf(fpr / 100) for fpr in FPR_VALUES}, abs=0.03)


def test_fpr_equals_pgd_acceptance_rate(odds_config):
    statistics = estimate_statistics(*sample_calibration_data(30_000, 3), odds_config.calibration)
    _, held_out, _ = sample_calibration_data(30_000, 3)
    for fpr in FPR_VALUES:
        predictions = Odds(nn.Identity(), statistics, odds_config).apply_thresholds(
            held_out, compute_thresholds(statistics, odds_config, fpr)
        )
        assert (predictions != NULL).float().mean().item() == pytest.approx(fpr / 100, abs=0.02)


def test_fpr_equals_pgd_acceptance_rate_with_skewed_scores_on_all_classes(odds_config):
    def sample_shifts_and_labels():
        labels = torch.randint(10, (20_000,))
        adversarial_shift = sample_gaussian_shifts((labels + torch.randint(1, 10, labels.shape)) % 10, 10, 2, 1.5)
        adversarial_shift.shifts.scatter_(1, labels[:, None], 2 + torch.empty(len(labels), 1).exponential_(0.3))
        return sample_gaussian_shifts(labels, 10, 0, 1), adversarial_shift, labels

    statistics = estimate_statistics(*sample_shifts_and_labels(), odds_config.calibration)
    defense, (_, held_out, _) = Odds(nn.Identity(), statistics, odds_config), sample_shifts_and_labels()
    for fpr in FPR_VALUES:
        predictions = defense.apply_thresholds(held_out, compute_thresholds(statistics, odds_config, fpr))
        assert (predictions != NULL).float().mean().item() == pytest.approx(fpr / 100, abs=0.015, rel=0)
        assert (predictions != NULL).float().mean().item() > fpr / 200


def test_statistics_match_numpy_on_successful_examples(odds_config):
    clean_shift, adversarial_shift, labels = sample_calibration_data(600, 3)
    clean_shift = LogOddsShift(torch.cat([(labels[:50] + 1) % 3, labels[50:]]), clean_shift.shifts)
    adversarial_shift.predictions[50:100] = labels[50:100]
    statistics = estimate_statistics(clean_shift, adversarial_shift, labels, odds_config.calibration)
    success_mask = np.arange(600) >= 100
    shifts = clean_shift.shifts[success_mask & (labels == 2).numpy(), 0].numpy()
    assert [statistics.clean_mean[2, 0], statistics.clean_std[2, 0]] == pytest.approx(
        [shifts.mean(), shifts.std()], rel=1e-4
    )
    pair_mask = success_mask & ((adversarial_shift.predictions == 2) & (labels == 0)).numpy()
    scores = (adversarial_shift.shifts[pair_mask, 0].numpy() - shifts.mean()) / shifts.std()
    assert [statistics.pgd_mean[2, 0], statistics.pgd_std[2, 0]] == pytest.approx(
        [scores.mean(), scores.std()], rel=1e-4
    )
    literal_thresholds = compute_thresholds(statistics, odds_config.model_copy(update={"rule": "literal"}), 10)
    assert literal_thresholds[2, 0].item() == pytest.approx(shifts.mean() - 1.28 * shifts.std(), rel=1e-4)


def test_clean_rule_rejects_configured_fraction(odds_config):
    odds_config = odds_config.model_copy(update={"rule": "clean", "clean_share": 0.1})
    statistics = estimate_statistics(*sample_calibration_data(20_000, 4), odds_config.calibration)
    held_out, _, _ = sample_calibration_data(20_000, 4)
    predictions = Odds(nn.Identity(), statistics, odds_config).apply_thresholds(
        held_out, compute_thresholds(statistics, odds_config, odds_config.fpr)
    )
    assert (predictions == NULL).float().mean().item() == pytest.approx(0.1, abs=0.015)


@pytest.mark.parametrize(("image_count", "num_classes"), [(1, 2), (30, 10), (200, 1000)])
def test_empty_class_pairs_give_finite_statistics(odds_config, image_count, num_classes):
    statistics = estimate_statistics(*sample_calibration_data(image_count, num_classes), odds_config.calibration)
    assert all(statistic.isfinite().all() for statistic in statistics)
    assert statistics.clean_std.min() > 0


def test_class_pair_without_pgd_examples_accepts_clean_images(odds_config):
    labels = torch.arange(3000) % 2
    clean_shift = sample_gaussian_shifts(labels, 3, torch.tensor([0, 0, 20]), 1)
    statistics = estimate_statistics(
        clean_shift, sample_gaussian_shifts(1 - labels, 3, 8, 1), labels, odds_config.calibration
    )
    predictions = Odds(nn.Identity(), statistics, odds_config).apply_thresholds(
        clean_shift, compute_thresholds(statistics, odds_config, 1)
    )
    assert torch.equal(predictions, labels)


def test_calibration_raises_without_successful_examples(odds_config):
    clean_shift, _, labels = sample_calibration_data(50, 3)
    with pytest.raises(AuditError, match="PGD succeeded on no correctly classified image"):
        estimate_statistics(clean_shift, clean_shift, labels, odds_config.calibration)


def test_config_rejects_unknown_fpr(build_config):
    with pytest.raises(AuditError, match=r"fpr must be one of \[1, 10"):
        parse_defense_config(build_config({"defense.fpr": 5}, defense="odds").defense)


@pytest.mark.parametrize(("dataset_name", "fpr"), [("fmnist", 1), ("cifar10", 40)])
def test_default_fpr_matches_paper(build_config, dataset_name, fpr):
    odds_config = parse_defense_config(build_config(defense="odds", dataset=dataset_name, scale="paper").defense)
    assert (odds_config.fpr, odds_config.noise.copies) == (fpr, 256)


def test_infinite_thresholds_accept_or_reject_all(build_defense, load_small_dataset):
    defense, images = build_defense("odds"), to_float_images(load_small_dataset("fmnist").test_images)
    log_odds_shift = defense.compute_shift(images)
    assert torch.equal(
        defense.apply_thresholds(log_odds_shift, torch.full((10, 10), torch.inf)), build_defense("vanilla")(images)
    )
    assert (defense.apply_thresholds(log_odds_shift, torch.full((10, 10), -torch.inf)) == NULL).all()


def test_variants_share_calibration_and_rejection_decreases_with_fpr(build_defense, load_small_dataset, monkeypatch):
    defense, dataset = build_defense("odds"), load_small_dataset("fmnist")
    images, labels = to_float_images(dataset.test_images), dataset.test_labels
    images[50:] = generate_pgd_examples(defense.network, images[50:], labels[50:], defense.config.calibration)
    metrics = Oracle(defense, 10).compute_diagnostics(3, images, labels)
    monkeypatch.delattr(odds, "estimate_statistics")
    predictions = torch.stack([Oracle(build_defense(f"odds{fpr}"), 10).open_session(3)(images) for fpr in FPR_VALUES])
    is_rejected = predictions == NULL
    assert (is_rejected[1:] <= is_rejected[:-1]).all()
    assert is_rejected[0].sum() > is_rejected[-1].sum()
    assert (is_rejected | (predictions == build_defense("vanilla")(images))).all()
    for fpr, variant_predictions in zip(FPR_VALUES, predictions, strict=True):
        assert metrics[f"clean_accuracy_at_fpr_{fpr}"] == pytest.approx((variant_predictions == labels).float().mean())
        assert metrics[f"null_rate_at_fpr_{fpr}"] == pytest.approx((variant_predictions == NULL).float().mean())


@pytest.mark.parametrize("dataset_name", ["fmnist", "cifar10"])
def test_pgd_rejection_rate_exceeds_clean_rejection_rate(build_defense, load_small_dataset, dataset_name):
    defense, dataset = build_defense("odds10", dataset_name), load_small_dataset(dataset_name)
    images = to_float_images(dataset.test_images)
    examples = generate_pgd_examples(defense.network, images, dataset.test_labels, defense.config.calibration)
    assert (defense(examples) == NULL).sum() > 2 * (defense(images) == NULL).sum()
