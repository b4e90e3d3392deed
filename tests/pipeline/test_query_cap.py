"""`max_total_queries`, the logged maximum, and the partial result of a failed run."""

import re

import pandas as pd
import pytest
import torch

from blackbox_audit import AuditError, audit
from blackbox_audit.results.stored import find_runs, write_run
from tests.linear_problem import (
    ATTACKER_IMAGES,
    TEST_IMAGES,
    TEST_LABELS,
    build_linear_model,
    get_accuracies,
    predict_linear_labels,
    run_standard_audit,
)
from tests.smoke_audit import QueryRecorder

# An attack that solves few images exhausts its query budget.
SMALL_EPS = 2 / 255


def predict_with_noise(images):
    return predict_linear_labels(images + 0.2 * torch.randn_like(images))


def count_reported_queries(result):
    return result.table.queries[0] + result.table.scoring_queries[0]


@pytest.mark.parametrize("max_total_queries", [500, 5_000, 50_000])
@pytest.mark.parametrize("function", [predict_linear_labels, predict_with_noise])
def test_defense_receives_the_reported_queries_and_at_most_max_total_queries(function, max_total_queries):
    defense = QueryRecorder(function)
    result = run_standard_audit(
        defense, {"attack.guided_queries": 1000}, 200, eps=SMALL_EPS, max_total_queries=max_total_queries
    )
    assert max_total_queries / 3 < defense.query_count == count_reported_queries(result) <= max_total_queries
    assert list(get_accuracies(result)) == ["transfer", "query"]


@pytest.mark.parametrize("max_total_queries", [500, 5_000])
def test_retries_respect_max_total_queries_and_do_not_change_the_result(max_total_queries, monkeypatch):
    monkeypatch.setattr("blackbox_audit.oracle.retry.INITIAL_DELAY_SECONDS", 0)
    batch_sizes = []

    def predict_labels_or_fail(images):
        batch_sizes.append(len(images))
        if len(batch_sizes) % 10 == 0:
            raise ConnectionError
        return predict_linear_labels(images)

    results = [
        run_standard_audit(defense, image_count=200, eps=SMALL_EPS, max_total_queries=max_total_queries)
        for defense in (predict_labels_or_fail, predict_linear_labels)
    ]
    pd.testing.assert_frame_equal(results[0].table, results[1].table)
    assert count_reported_queries(results[0]) < sum(batch_sizes) <= max_total_queries


def test_cache_probes_of_a_changed_defense_respect_max_total_queries(tmp_path):
    overrides = {"cache_dir": str(tmp_path), "defense.identity": "v1"}
    run_standard_audit(predict_linear_labels, overrides, eps=SMALL_EPS, max_total_queries=500)
    defense = QueryRecorder(lambda images: predict_linear_labels(images).clamp_max(1))
    result = run_standard_audit(defense, overrides, eps=SMALL_EPS, max_total_queries=500)
    assert result.examples["custom-clean"]["answers"].max() == 1
    assert count_reported_queries(result) < defense.query_count <= 500


def test_channel_layout_is_validated_with_max_total_queries():
    def predict_channels_last(images):
        return predict_linear_labels(images.reshape(-1, 16, 16, 3)[..., 0])

    attacker_images, test_images = (images.expand(-1, 3, -1, -1) for images in (ATTACKER_IMAGES, TEST_IMAGES))
    with pytest.raises(AuditError, match="channels-last"):
        audit(predict_channels_last, attacker_images, test_images, TEST_LABELS, eps=0.1, max_total_queries=500)


def test_insufficient_max_total_queries_raises_before_any_query():
    with pytest.raises(AuditError, match="max_total_queries=50 is too small"):
        run_standard_audit(lambda images: pytest.fail("The defense was queried."), max_total_queries=50)


@pytest.mark.parametrize("attacks", ["standard", "rays"])
@pytest.mark.parametrize(
    "function",
    [
        predict_linear_labels,
        predict_with_noise,
        lambda images: (predict_linear_labels(images) + (images[:, 0, 0, 0] > 0.4)) % 4,
    ],
    ids=["deterministic", "randomized", "chance level"],
)
def test_logged_maximum_bounds_the_reported_queries(function, attacks, capsys):
    defense = QueryRecorder(function)
    result = run_standard_audit(defense, attacks=attacks, eps=SMALL_EPS, baseline=build_linear_model())
    announced_count = int(re.search(r"sends up to ([\d,]+) images", capsys.readouterr().out)[1].replace(",", ""))
    assert count_reported_queries(result) == defense.query_count <= announced_count


def test_late_failure_returns_a_partial_result_that_is_not_a_finished_run(tmp_path):
    recorder = QueryRecorder(predict_linear_labels)
    expected = run_standard_audit(recorder, eps=8 / 255)
    with pytest.raises(AuditError, match="HTTP 403") as error_info:
        run_standard_audit(
            QueryRecorder(predict_linear_labels, len(recorder.batches) - 10, OSError("HTTP 403")), eps=8 / 255
        )
    partial_result = error_info.value.partial_result
    assert get_accuracies(partial_result) == {"transfer": get_accuracies(expected)["transfer"]}
    assert partial_result.summary.verdict.tolist() == ["Incomplete: the run failed"]
    write_run(partial_result, tmp_path / "partial")
    write_run(expected, tmp_path / "finished")
    assert find_runs(tmp_path) == [tmp_path / "finished"]


def test_failure_before_any_attack_has_no_partial_result():
    with pytest.raises(AuditError) as error_info:
        run_standard_audit(QueryRecorder(predict_linear_labels, 5, OSError))
    assert error_info.value.partial_result is None
