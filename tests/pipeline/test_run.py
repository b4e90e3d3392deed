import numpy as np
import pytest
import torch

from blackbox_audit import NULL
from tests.smoke_audit import TEST_IMAGES, TEST_LABELS, QueryRecorder, predict_nearest_mean, run_smoke_audit


def test_only_correctly_classified_images_are_attacked():
    result = run_smoke_audit(predict_nearest_mean, eps=0, attacks=["pgd"], overrides={"attack.images": 1000})
    correct_mask = (predict_nearest_mean(TEST_IMAGES / 255) == TEST_LABELS).numpy()
    assert 0 < correct_mask.sum() < len(correct_mask)
    assert sorted(result.examples["custom-pgd-untargeted"]["indices"]) == np.flatnonzero(correct_mask).tolist()
    assert result.table[["n", "successes"]].drop_duplicates().to_numpy().tolist() == [[correct_mask.sum(), 0]]


@pytest.mark.parametrize(
    ("adversary", "attacks", "max_queries"),
    [
        ("adaptive", ["fgsm"], None),
        ("adaptive", ["fgsm"], 100),
        ("strong", ["transfer", "guided", "rays"], None),
        ("strong", ["transfer", "guided", "rays"], 401),
        ("strong", ["transfer"], 33),
        ("strong", ["rays"], 50),
    ],
)
def test_reported_query_count_is_exact_and_within_max_queries(adversary, attacks, max_queries):
    defense = QueryRecorder()
    result = run_smoke_audit(defense, adversary=adversary, attacks=attacks, max_queries=max_queries)
    row = result.table.iloc[0]
    assert row.queries + row.scoring_queries == defense.query_count
    example_counts = [
        len(arrays["answers"]) + np.sum(arrays.get("scoring_queries", 0)) for arrays in result.examples.values()
    ]
    assert row.scoring_queries == len(TEST_IMAGES) + sum(example_counts)  # Half as many probes are sent twice.
    assert 0 < row.queries <= (max_queries or np.inf)
    assert row.copy_queries <= 8 * 128
    for name, arrays in result.examples.items():
        if "adversarial" in arrays:
            assert np.abs(arrays["adversarial"] - arrays["clean"]).max() <= 0.15 + 1e-6, name
            assert 0 <= arrays["adversarial"].min() <= arrays["adversarial"].max() <= 1


def test_max_queries_is_divided_by_the_available_image_count():
    result = run_smoke_audit(predict_nearest_mean, attacks=["rays"], max_queries=1000, overrides={"attack.images": 500})
    assert result.info["attacks"]["rays"] == {"images": 100, "eps": 0.15, "queries": 10}


def test_success_against_a_randomized_defense_is_scored_by_a_new_query():
    """The defense ignores the perturbation and mislabels 20% of queries, so the attacker's own labels are biased."""
    clean_pixels = TEST_IMAGES.flatten(1) / 255

    def predict_with_label_noise(images):
        true_labels = TEST_LABELS[torch.cdist(images.flatten(1), clean_pixels).argmin(1)]
        return (true_labels + (torch.rand(len(images)) < 0.2)) % 10

    overrides = {"attack.images": 70, "attack.modes": ["untargeted"], "attack.queries": 1}
    result = run_smoke_audit(predict_with_label_noise, eps=0.01, attacks="guided", overrides=overrides)
    (worst_case,) = result.info["evaluations"][0]["headlines"]
    assert result.table.defense_accuracy.between(0.6, 0.95).all()
    assert 0.6 < worst_case["accuracy"] < 0.95
    arrays = result.examples["custom-guided-untargeted"]
    assert (arrays["started"] & (arrays["answers"] == arrays["labels"])).any()


def test_query_curves_and_no_start_count_match_the_examples():
    def predict_or_reject_bright_images(images):
        return predict_nearest_mean(images).masked_fill(images.mean((1, 2, 3)) > 0.45, NULL)

    overrides = {"attack.images": 40, "attack.modes": ["untargeted"], "attack.rays_queries": 3}
    result = run_smoke_audit(predict_or_reject_bright_images, attacks=["guided", "rays"], overrides=overrides)
    table = result.table.set_index("attack")
    curves = {curve["attack"]: curve["success"] for curve in result.info["evaluations"][0]["query_curves"]}
    assert curves["guided"][-1] > curves["guided"][0]
    for attack, success_rates in curves.items():
        assert success_rates[-1] == pytest.approx(table.successes[attack] / table.n[attack])
    started_mask = result.examples["custom-rays-untargeted"]["started"]
    assert table.no_start["rays"] == (~started_mask).sum() != started_mask.sum()
