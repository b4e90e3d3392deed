"""The default attacks through audit(), on a linear classifier with closed-form distances."""

import io
import json

import numpy as np
import pytest
import torch
from PIL import Image

from blackbox_audit import NULL, audit
from blackbox_audit.defenses.base import Defense
from blackbox_audit.defenses.loading import build_custom_defense_specs, load_defense_specs
from blackbox_audit.defenses.user_code import UserFunction
from blackbox_audit.pipeline.run import run_audit
from blackbox_audit.report.curve_figures import plot_eps_curves, plot_query_curves
from blackbox_audit.report.result_tables import build_per_class_tables, build_sweep_table
from blackbox_audit.report.series import group_runs
from blackbox_audit.results.stored import read_run, write_run
from tests.linear_problem import (
    ATTACKER_IMAGES,
    CLASS_COUNT,
    EPS,
    TEMPLATES,
    TEST_IMAGES,
    TEST_LABELS,
    build_linear_model,
    compute_boundary_distances,
    get_accuracies,
    predict_linear_labels,
    run_standard_audit,
)
from tests.smoke_audit import QueryRecorder, predict_nearest_mean

REFERENCE_EPS = 10 / 255
RAYS_OPTIONS = {"attacks": "rays", "overrides": {"attack.queries": 5}}


@pytest.fixture(scope="module")
def reference_result():
    return run_standard_audit(build_linear_model(), baseline=build_linear_model(), eps=REFERENCE_EPS)


def get_robustness_records(result):
    return {
        robustness_record["threat"]: robustness_record
        for robustness_record in result.info["evaluations"][0]["headlines"]
    }


def compute_exact_accuracy(result, norm, eps):
    indices = result.examples["custom-headline-query"]["indices"]
    return (compute_boundary_distances(TEST_IMAGES[indices] / 255, TEST_LABELS[indices], norm) > eps).float().mean()


def test_references_match_the_closed_form_and_bound_the_hard_label_attacks(reference_result):
    accuracies = get_accuracies(reference_result)
    expected = compute_exact_accuracy(reference_result, "linf", REFERENCE_EPS).item()
    assert 0.1 < expected < 0.9
    assert [accuracies["gray_box"], accuracies["white_box"]] == pytest.approx([expected] * 2, abs=0.051)
    assert expected - 1e-6 <= accuracies["query"] <= accuracies["transfer"] < 1


def test_eps_curve_is_non_increasing_and_bounded_below_by_the_closed_form(reference_result):
    for robustness_record in get_robustness_records(reference_result).values():
        curve = robustness_record["eps_curve"]
        assert (np.diff(curve["accuracy"]) <= 0).all()
        assert (curve["accuracy"][0], curve["accuracy"][-1]) == (1, robustness_record["accuracy"])
        for eps, accuracy in zip(curve["eps"], curve["accuracy"], strict=True):
            assert accuracy >= compute_exact_accuracy(reference_result, "linf", eps + 1e-5) - 1e-6
    assert len(set(get_robustness_records(reference_result)["white_box"]["eps_curve"]["accuracy"])) > 2


def test_guided_skips_the_images_that_transfer_solved(reference_result):
    transfer_arrays, guided_arrays = (
        reference_result.examples[f"custom-{name}-untargeted"] for name in ("transfer", "guided")
    )
    is_solved = transfer_arrays["solved"]
    assert 0 < is_solved.sum() < len(is_solved)
    np.testing.assert_equal(guided_arrays["queries"] == 0, is_solved)
    np.testing.assert_equal(guided_arrays["adversarial"][is_solved], transfer_arrays["adversarial"][is_solved])
    np.testing.assert_equal(guided_arrays["found_at"][is_solved], transfer_arrays["scoring_queries"][is_solved])


def test_stored_run_renders_its_curves_and_classes_and_no_missing_cell(reference_result, tmp_path):
    series_list = group_runs([read_run(write_run(reference_result, tmp_path))])
    (eps_plot,), (query_plot,) = plot_eps_curves(series_list), plot_query_curves(series_list)
    evaluation = reference_result.info["evaluations"][0]
    for plot, values in (
        (
            eps_plot,
            [
                value * reference_result.table.clean_accuracy[0]
                for value in evaluation["headlines"][-1]["eps_curve"]["accuracy"]
            ],
        ),
        (query_plot, evaluation["query_curves"][0]["success"]),
    ):
        curves = [line.get_ydata() for axes in plot.figure.axes for line in axes.lines]
        assert any(len(curve) == len(values) and np.allclose(curve, 100 * np.array(values)) for curve in curves)
    (class_table,) = build_per_class_tables(series_list)
    assert len(class_table.rows) == 2 * CLASS_COUNT
    assert all(cell is not None for row in build_sweep_table(series_list).body for cell in row)
    assert "missing" not in repr(reference_result)
    assert json.loads((tmp_path / "run.json").read_text())["error"] is None


@pytest.mark.parametrize("eps", [EPS, 0.0735])  # The second is 18.74 levels, which rounding would exceed.
@pytest.mark.parametrize("attack", ["standard", "rays"])
def test_queries_are_8_bit_and_examples_are_unchanged_by_a_png_round_trip(attack, eps):
    def save_and_load_png(image):
        file = io.BytesIO()
        Image.fromarray((image[0] * 255).round().astype(np.uint8)).save(file, "PNG")
        return torch.from_numpy(np.array(Image.open(file)))[None] / 255

    defense = QueryRecorder(predict_linear_labels)
    overrides = {"attack.rays_queries": 300}
    result = run_standard_audit(defense, overrides, 20, attacks=attack, eps=eps, baseline=build_linear_model())
    assert get_accuracies(result)["query"] < 0.9
    # Outside the standard suite, the noise control is the paper's, which is not rounded.
    names = [
        name for name in result.examples if name.endswith("untargeted") and (attack != "rays" or "noise" not in name)
    ]
    for arrays in map(result.examples.get, names):
        loaded_images = torch.stack([save_and_load_png(image) for image in arrays["adversarial"]])
        np.testing.assert_equal(loaded_images.numpy(), arrays["adversarial"])
        np.testing.assert_equal(predict_linear_labels(loaded_images).numpy(), arrays["answers"])
        assert np.abs(loaded_images.numpy() - arrays["clean"]).max() <= eps + 1e-6
    queries = torch.cat(defense.batches)
    off_grid_count = ((queries * 255).round() / 255 != queries).flatten(1).any(1).sum()
    assert off_grid_count <= (2 * 20 if attack == "rays" else 0)


def test_robust_accuracy_of_a_noise_detector_does_not_increase_with_eps():
    clean_pixels = torch.cat([ATTACKER_IMAGES, TEST_IMAGES]).flatten(1) / 255

    def reject_large_perturbations(images):
        distances = torch.cdist(images.flatten(1), clean_pixels).amin(1)
        return predict_linear_labels(images).masked_fill(distances > 16 * 13 / 255, NULL)

    overrides = {"adversary.rounds": 1, "adversary.final_epochs": 30}
    results = [
        run_standard_audit(reject_large_perturbations, overrides, eps=eps_levels / 255) for eps_levels in (6, 12, 48)
    ]
    accuracies = [get_accuracies(result)["query"] for result in results]
    # Separate runs share the intermediate budgets but not the queries of the guided attack.
    assert accuracies[0] > accuracies[1] >= accuracies[2] - 0.051
    assert results[2].table.set_index("attack").nulls["noise"] == 40


def test_l2_audit_matches_the_closed_form():
    result = run_standard_audit(build_linear_model(), norm="l2", eps=0.5)
    accuracies, expected = get_accuracies(result), compute_exact_accuracy(result, "l2", 0.5).item()
    assert set(result.summary.norm) == set(result.table.norm) == {"l2"}
    assert 0.1 < expected - 1e-6 <= accuracies["white_box"] <= expected + 0.1
    assert expected - 1e-6 <= accuracies["query"] <= accuracies["transfer"] < 0.9
    assert result.table.median_l2.max() <= 0.5 + 1e-6


def test_l2_pgd_accepts_an_eps_above_one():
    result = run_standard_audit(predict_linear_labels, norm="l2", eps=1.5, attacks="pgd")
    assert get_accuracies(result)["transfer"] < 0.3
    assert 1 < result.table.median_l2.iloc[-1] <= 1.5 + 1e-5


def test_gray_box_attack_replays_the_baseline_on_a_preprocessing_defense():
    def predict_after_quantization(images):
        return predict_linear_labels((images * 31).round() / 31)

    result = run_standard_audit(predict_after_quantization, baseline=build_linear_model(), eps=REFERENCE_EPS)
    assert get_accuracies(result)["gray_box"] <= get_accuracies(result, "baseline")["white_box"] + 0.1
    assert list(result.info["evaluations"][0]["skipped_attacks"]) == ["white_box"]
    assert not result.summary.verdict.str.startswith("Helps").any()


def test_randomized_smoothing_is_attacked_and_rays_is_not_applicable():
    def predict_with_smoothing(images):
        return predict_linear_labels(images + 0.25 * torch.randn(4, *images.shape).mean(0))

    result = run_standard_audit(predict_with_smoothing, attacks=["transfer", "guided", "rays"])
    assert "rays" not in set(result.table.attack)
    assert "RayS is not applicable" in repr(result)
    assert get_accuracies(result)["query"] < 0.4
    rays_result = run_standard_audit(predict_with_smoothing, attacks="rays")
    assert rays_result.summary.empty
    assert "RayS is not applicable" in repr(rays_result)


def test_worst_case_of_an_unprobed_randomized_defense_is_scored_by_a_new_query(
    build_config, load_small_dataset, monkeypatch
):
    class RandomRejectionDefense(Defense):
        def forward(self, images):
            return predict_nearest_mean(images).masked_fill(
                torch.rand(len(images), generator=self.generator) < 0.5, NULL
            )

    monkeypatch.setattr("blackbox_audit.defenses.vanilla.build_defense", lambda *arguments: RandomRejectionDefense())
    config = build_config({"cache_dir": None, "attack.images": 100, "eps": 0.5}, defense="vanilla", attack="mim")
    run = run_audit(config, load_small_dataset("fmnist"), load_defense_specs(config))
    assert run.info["evaluations"][0]["is_stateful"] is None
    assert (run.examples["vanilla-headline-transfer"]["answers"] == NULL).mean() > 0.3


def test_defense_that_ignores_the_minority_class_has_no_gain():
    indices = torch.where((TEST_LABELS == 0) | (torch.arange(200) < 60) & (TEST_LABELS < 3))[0]
    result = run_standard_audit(
        build_linear_model(biases=[4, 0, -1e3, -1e3]),
        test_images=TEST_IMAGES[indices],
        test_labels=TEST_LABELS[indices],
        num_classes=CLASS_COUNT,
        baseline=build_linear_model(),
        eps=REFERENCE_EPS,
        image_count=200,
    )
    assert result.info["evaluations"][0]["clean_per_class"]["correct"][2] == 0
    assert get_accuracies(result)["query"] > get_accuracies(result, "baseline")["query"]
    assert result.summary.verdict[:2].tolist() == ["No gain: it favors the majority class"] * 2


def test_targets_are_classes_that_occur_if_labels_start_at_one():
    result = run_standard_audit(
        lambda images: predict_linear_labels(images) + 1, test_labels=TEST_LABELS + 1, attacks="fgsm"
    )
    assert set(result.examples["custom-fgsm-targeted"]["targets"]) == {1, 2, 3, 4}


def test_different_models_under_one_name_are_not_merged_as_seeds():
    first_result, second_result = (
        run_standard_audit(predict_linear_labels, seed=seed, **RAYS_OPTIONS) for seed in (0, 1)
    )
    other_model_result = run_standard_audit(build_linear_model(biases=[5, 0, 0, 0]), seed=1, **RAYS_OPTIONS)
    assert (len(group_runs([first_result, second_result])), len(group_runs([first_result, other_model_result]))) == (
        1,
        2,
    )


def test_gray_box_examples_are_recomputed_if_only_the_baseline_changes(tmp_path):
    def measure_accuracy(baseline):
        overrides = {"cache_dir": str(tmp_path), "defense.identity": "v1"}
        return get_accuracies(
            run_standard_audit(predict_linear_labels, overrides, attacks="gray_box", baseline=baseline)
        )

    assert measure_accuracy(build_linear_model(TEMPLATES * (torch.arange(16) < 3)))["gray_box"] > 0.5
    assert measure_accuracy(build_linear_model())["gray_box"] < 0.1


def test_test_images_are_removed_from_the_attacker_images_and_counted():
    defense, attacker_images = (
        QueryRecorder(predict_linear_labels),
        torch.cat([ATTACKER_IMAGES[:100], TEST_IMAGES[:20]]),
    )
    result = run_standard_audit(defense, attacker_images=attacker_images, attacks="fgsm")
    assert result.info["data"]["duplicate_attacker_images"] == 20
    assert result.info["evaluations"][0]["attacker_images"] == 100
    first_round_size = result.info["evaluations"][0]["rounds"][0]["queries"]
    (first_round_images,) = (batch for batch in defense.batches if len(batch) == first_round_size)
    assert torch.cdist(first_round_images.flatten(1), TEST_IMAGES.flatten(1) / 255).min() > 0.5


def test_attack_with_a_larger_budget_than_eps_gives_no_worst_case(build_config, load_small_dataset):
    """Under this protocol, FGSM has a budget of 0.15 and the run has one of 0.1."""
    config = build_config(
        {"cache_dir": None, "defense.function": "-"}, defense="custom", attack="fgsm", protocol="released_code"
    )
    specs = build_custom_defense_specs(config.defense, UserFunction(predict_nearest_mean), None)
    run = run_audit(config, load_small_dataset("fmnist"), specs)
    assert "fgsm" in set(run.table.attack)
    assert run.info["evaluations"][0]["headlines"] == []


@pytest.mark.parametrize(("attack", "threat_model"), [(None, "query"), ("fgsm", "transfer")])
def test_224_pixel_images_run_with_the_default_adversary(attack, threat_model):
    def upscale_images(images):
        return images.repeat_interleave(14, 2).repeat_interleave(14, 3).expand(-1, 3, -1, -1)

    def predict_on_downscaled_images(images):
        return predict_linear_labels(torch.nn.functional.avg_pool2d(images.mean(1, keepdim=True), 14))

    images = upscale_images(ATTACKER_IMAGES[:32]), upscale_images(TEST_IMAGES[:8])
    scale = "smoke" if attack else "laptop"
    options = {"attacks": attack, "scale": scale, "overrides": {"attack.guided_queries": 10}}
    result = audit(predict_on_downscaled_images, *images, TEST_LABELS[:8], eps="8/255", **options)
    assert result.summary.threat_model.tolist() == [threat_model]
