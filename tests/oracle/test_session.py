from unittest.mock import Mock

import pytest
import torch

from blackbox_audit import QueryBudgetError
from blackbox_audit.defenses.custom import UserDefense
from blackbox_audit.defenses.user_code import UserFunction
from blackbox_audit.oracle.session import Oracle
from tests.smoke_audit import TEST_IMAGES, QueryRecorder


def build_oracle(function, **options):
    return Oracle(UserDefense(UserFunction(function), 10), 10, **options)


def draw_labels(images):
    return torch.randint(10, (len(images),))


def test_max_total_queries_counts_all_sessions_and_failed_calls(monkeypatch):
    monkeypatch.setattr("time.sleep", Mock())
    defense = Mock(side_effect=[[0] * 4, ConnectionError, [0] * 4, ConnectionError])
    oracle = build_oracle(defense, max_retries=5, max_total_queries=19)
    for seed in (0, 1):
        oracle.open_session(seed)(TEST_IMAGES[:4])
    with pytest.raises(QueryBudgetError, match="max_total_queries=19"):
        oracle.open_session(2)(TEST_IMAGES[:4])
    assert oracle.total_query_count == 4 * defense.call_count == 16


def test_retry_repeats_the_random_draws(monkeypatch):
    monkeypatch.setattr("time.sleep", Mock())
    failures = iter([False, True, True, False])

    def draw_labels_or_fail(images):
        labels = draw_labels(images)
        if next(failures, False):
            raise TimeoutError
        return labels

    labels, expected = (
        build_oracle(function, batch_size=16, max_retries=2).open_session(0)(TEST_IMAGES)
        for function in (draw_labels_or_fail, draw_labels)
    )
    assert torch.equal(labels, expected)


def test_log_keeps_separate_labels_for_a_repeated_image_and_ignores_a_truncated_record(tmp_path):
    images = TEST_IMAGES[:1].expand(40, -1, -1, -1)
    expected = build_oracle(draw_labels, batch_size=10, log_directory=tmp_path).open_session(0)(images)
    assert len(expected.unique()) > 5
    (log_path,) = tmp_path.glob("*.labels")
    log_path.write_bytes(log_path.read_bytes()[: 30 * 16 + 5])
    defense = QueryRecorder(draw_labels)
    assert torch.equal(build_oracle(defense, batch_size=10, log_directory=tmp_path).open_session(0)(images), expected)
    assert defense.query_count == 10


def test_log_is_not_replayed_for_another_seed_or_image(tmp_path):
    oracle = build_oracle(draw_labels, log_directory=tmp_path)
    for seed, images in ((0, TEST_IMAGES[:5]), (1, TEST_IMAGES[:5]), (0, TEST_IMAGES[5:10])):
        oracle.open_session(seed)(images)
    assert oracle.total_query_count == 15
