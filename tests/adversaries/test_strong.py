import pytest

from blackbox_audit import NULL, audit
from tests.smoke_audit import predict_nearest_mean, run_smoke_audit


def test_success_rate_exceeds_the_adaptive_adversary_on_a_rejecting_defense(
    load_small_dataset, predict_nearest_centroid
):
    """The defense is a closure, so the adversary cannot inspect weights, a name or a config."""
    dataset = load_small_dataset("fmnist")

    def predict_unanimous_labels(images):
        full_predictions = predict_nearest_centroid(images)
        masked_predictions = predict_nearest_centroid(images.index_fill(2, images.new_tensor([0, 1]).long(), 0))
        return full_predictions.masked_fill(full_predictions != masked_predictions, NULL)

    def run_smoke_audit(adversary, attack):
        overrides = {"attack.images": 60, "attack.modes": ["untargeted"], "attack.transfer_steps": 8}
        arrays = dataset.train_images, dataset.test_images, dataset.test_labels
        result = audit(
            predict_unanimous_labels,
            *arrays,
            eps=0.15,
            adversary=adversary,
            attacks=[attack],
            scale="smoke",
            overrides=overrides,
        )
        return result.table.set_index("attack"), result.info["evaluations"][0]

    adaptive_table, _ = run_smoke_audit("adaptive", "mim")
    strong_table, evaluation = run_smoke_audit("strong", "transfer")
    assert strong_table.successes["transfer"] > max(
        adaptive_table.successes["mim"], 3 * strong_table.successes["noise"]
    )
    assert strong_table.queries["transfer"] == 8 * evaluation["attacker_images"]
    assert evaluation["rounds"][-1]["nulls"] > 0
    assert evaluation["rounds"][-1]["images"] == strong_table.queries["transfer"]


@pytest.mark.parametrize("rounds", [1, 2])
def test_limited_query_budget_is_used_in_full(rounds):
    overrides = {"adversary.rounds": rounds, "adversary.images": 200}
    result = run_smoke_audit(
        predict_nearest_mean, adversary="strong", attacks=["transfer"], max_queries=199, overrides=overrides
    )
    assert result.table.copy_queries[0] == 199
