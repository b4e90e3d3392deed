import errno
from itertools import takewhile
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch

from blackbox_audit import NULL, AuditError
from blackbox_audit.defenses.loading import build_custom_defense_specs
from blackbox_audit.defenses.user_code import UserFunction
from blackbox_audit.oracle.defense_cache import open_resume_cache
from blackbox_audit.oracle.query_log import PROBE_COUNT
from blackbox_audit.pipeline.run import run_audit
from tests.smoke_audit import (
    TEST_IMAGES,
    QueryRecorder,
    build_nearest_mean_model,
    predict_nearest_mean,
    run_smoke_audit,
)


def predict_with_noise(images):
    return predict_nearest_mean(images + torch.randn_like(images) / 2).masked_fill(torch.rand(len(images)) < 0.1, NULL)


def predict_five_classes(images):
    return predict_nearest_mean(images).clamp(max=4)


@pytest.fixture
def run_cached_audit(tmp_path):
    def run_rays_audit(defense, identity=None, **options):
        overrides = {"cache_dir": str(tmp_path), "defense.identity": identity, "attack.queries": 20}
        return run_smoke_audit(defense, **{"attacks": "rays", "batch_size": 16, "overrides": overrides, **options})

    return run_rays_audit


def count_probe_queries(recorder, function):
    """Return `PROBE_COUNT`, or for the randomized defense the size of the leading batches of probe images."""
    if function is not predict_with_noise:
        return PROBE_COUNT
    probe_keys = {image.numpy().tobytes() for image in recorder.batches[0]}
    batches = takewhile(lambda batch: {image.numpy().tobytes() for image in batch} <= probe_keys, recorder.batches)
    return sum(map(len, batches))


def assert_results_equal(result, expected):
    pd.testing.assert_frame_equal(result.table, expected.table)
    np.testing.assert_equal(result.examples, expected.examples)


@pytest.mark.parametrize("function", [predict_nearest_mean, predict_with_noise])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ConnectionError])
def test_rerun_repeats_only_the_probes_and_matches_an_uninterrupted_run(run_cached_audit, tmp_path, function, error):
    reference_recorder, resumed_recorder = QueryRecorder(function), QueryRecorder(function)
    expected = run_cached_audit(reference_recorder)
    interrupted_recorder = QueryRecorder(function, len(reference_recorder.batches) * 2 // 3, error)
    with pytest.raises((KeyboardInterrupt, AuditError)):
        run_cached_audit(interrupted_recorder, max_retries=0)
    assert_results_equal(run_cached_audit(resumed_recorder), expected)
    repeated_count = interrupted_recorder.query_count + resumed_recorder.query_count - reference_recorder.query_count
    assert repeated_count == count_probe_queries(resumed_recorder, function)
    assert not [path for path in (tmp_path / "unfinished").iterdir() if path.is_dir()]


def test_rerun_with_another_batch_size_reuses_the_log(run_cached_audit):
    reference_recorder, interrupted_recorder, resumed_recorder = (
        QueryRecorder(),
        QueryRecorder(max_call_count=3),
        QueryRecorder(),
    )
    expected = run_cached_audit(reference_recorder)
    with pytest.raises(KeyboardInterrupt):
        run_cached_audit(interrupted_recorder)
    assert_results_equal(run_cached_audit(resumed_recorder, batch_size=10), expected)
    assert (
        interrupted_recorder.query_count + resumed_recorder.query_count == reference_recorder.query_count + PROBE_COUNT
    )


def test_unfinished_run_of_another_model_is_discarded(run_cached_audit):
    expected = run_cached_audit(predict_five_classes)
    with pytest.raises(KeyboardInterrupt):
        run_cached_audit(QueryRecorder(max_call_count=15))
    assert_results_equal(run_cached_audit(predict_five_classes), expected)


def test_concurrent_runs_use_separate_directories(tmp_path):
    with open_resume_cache(tmp_path, "key") as first_cache, open_resume_cache(tmp_path, "key") as second_cache:
        assert first_cache.directory != second_cache.directory


def test_rerun_after_a_full_disk_recomputes_no_stage(build_config, load_small_dataset, tmp_path):
    config = build_config({"cache_dir": str(tmp_path), "defense.function": "-"}, defense="custom", attack="fgsm")

    def run_job(defense, **options):
        specs = build_custom_defense_specs(config.defense, UserFunction(defense), None)
        return run_audit(config, load_small_dataset("fmnist"), specs, **options)

    store_run, resumed_recorder = Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")), QueryRecorder()
    with pytest.raises(OSError, match="No space"):
        run_job(predict_nearest_mean, store_run=store_run)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("blackbox_audit.cache.storage.save_tensors", Mock(side_effect=AssertionError("recomputed")))
        assert_results_equal(run_job(resumed_recorder), store_run.call_args.args[0])
    assert resumed_recorder.query_count == PROBE_COUNT


@pytest.mark.parametrize("function", [predict_nearest_mean, predict_with_noise])
def test_unchanged_model_with_an_identity_receives_only_probes(run_cached_audit, function):
    expected, defense = run_cached_audit(function, "v1"), QueryRecorder(function)
    assert_results_equal(run_cached_audit(defense, "v1", max_retries=1), expected)
    assert defense.query_count == count_probe_queries(defense, function)


def test_fine_tuned_model_with_the_same_identity_is_recomputed(run_cached_audit):
    model = build_nearest_mean_model().eval()
    run_cached_audit(model, "v1")
    with torch.no_grad():
        model[2].weight += 0.02 * torch.randn(10, 784, generator=torch.Generator().manual_seed(0))
    fidelity = (model(TEST_IMAGES / 255).argmax(1) == predict_nearest_mean(TEST_IMAGES / 255)).float().mean()
    assert fidelity > 0.95
    defense = QueryRecorder(model)
    result = run_cached_audit(defense, "v1")
    assert defense.query_count > result.table.queries[0] + result.table.scoring_queries[0]
    np.testing.assert_equal(result.examples, run_cached_audit(model).examples)


def test_changed_randomized_model_with_the_same_identity_is_recomputed(run_cached_audit):
    def predict_three_classes(images):
        return predict_with_noise(images).clamp(max=2)

    run_cached_audit(predict_with_noise, "v1")
    result = run_cached_audit(predict_three_classes, "v1")
    assert result.examples["custom-clean"]["answers"].max() == 2


def test_defenses_with_one_identity_and_different_names_have_separate_caches(run_cached_audit):
    run_cached_audit(predict_nearest_mean, "v1", name="a")
    run_cached_audit(predict_five_classes, "v1", name="b")
    defense = QueryRecorder()
    run_cached_audit(defense, "v1", name="a")
    assert defense.query_count == PROBE_COUNT
