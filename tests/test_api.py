import logging
import random
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hydra import initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from torch.utils.data import DataLoader, TensorDataset

from blackbox_audit import AuditError, audit
from blackbox_audit.results.stored import read_run
from tests.smoke_audit import (
    TEST_IMAGES,
    TEST_LABELS,
    TRAIN_IMAGES,
    QueryRecorder,
    build_nearest_mean_model,
    predict_nearest_mean,
    run_smoke_audit,
)


def test_audit_preserves_global_state_and_writes_no_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")  # set by Lightning's seed_everything

    def get_global_state():
        rng_states = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        logging_state = logging.root.level, list(logging.root.handlers), logging.root.manager.disable
        return rng_states, logging_state, torch.get_num_threads(), torch.is_grad_enabled(), GlobalHydra.instance().hydra

    with initialize_config_module("blackbox_audit.conf", version_base="1.3"), torch.inference_mode():
        initial_state = get_global_state()
        run_smoke_audit(lambda images: predict_nearest_mean(images + torch.randn_like(images) / 9), adversary="strong")
        assert get_global_state() == initial_state
    assert list(tmp_path.iterdir()) == []
    output = capsys.readouterr().out
    assert "GB of memory" in output
    assert "clean accuracy" in output


def test_threads_override_applies_only_during_the_audit():
    # RayS needs no training, which is very slow with two threads while parallel tests occupy the cores.
    initial_thread_count = torch.get_num_threads()
    result = run_smoke_audit(predict_nearest_mean, attacks="rays", max_queries=16, overrides={"threads": 2})
    assert result.info["threads"] == 2
    assert torch.get_num_threads() == initial_thread_count == 1


def test_numpy_inputs_match_tensor_inputs():
    float_arrays = [images.numpy()[:, 0] / np.float32(255) for images in (TRAIN_IMAGES, TEST_IMAGES)]
    options = {"eps": np.float64(0.15), "attacks": "fgsm", "adversary": "adaptive", "scale": "smoke"}
    result = audit(
        lambda images: predict_nearest_mean(images).tolist(), *float_arrays, TEST_LABELS.numpy()[:, None], **options
    )
    expected = run_smoke_audit(predict_nearest_mean)
    pd.testing.assert_frame_equal(result.table.drop(columns="settings_id"), expected.table.drop(columns="settings_id"))


def test_data_loaders_match_tensor_inputs():
    loaders = DataLoader(TensorDataset(TRAIN_IMAGES), 50), DataLoader(TensorDataset(TEST_IMAGES, TEST_LABELS), 32)
    result = audit(predict_nearest_mean, *loaders, eps=0.15, attacks="fgsm", adversary="adaptive", scale="smoke")
    expected = run_smoke_audit(predict_nearest_mean)
    # Only the attacker's pool is read from a loader, so the data hash in settings_id differs.
    pd.testing.assert_frame_equal(result.table.drop(columns="settings_id"), expected.table.drop(columns="settings_id"))


def test_image_size_override_resizes_the_images():
    defense = QueryRecorder(lambda images: predict_nearest_mean(images[..., ::2, ::2]))
    run_smoke_audit(defense, attacks="rays", max_queries=16, overrides={"dataset.image_size": 56})
    assert {batch.shape[1:] for batch in defense.batches} == {(1, 56, 56)}


def test_result_is_displayed_summarized_and_saved(tmp_path):
    result = run_smoke_audit(build_nearest_mean_model().double(), baseline=predict_nearest_mean, name="=mine ${x}")
    assert result.table.defense.unique().tolist() == ["=mine ${x}", "baseline"]
    assert result.table.improvement.dropna().tolist() == [0] * 4
    clean_accuracy = (predict_nearest_mean(TEST_IMAGES / 255) == TEST_LABELS).float().mean().item()
    assert result.summary.clean_accuracy.tolist() == pytest.approx([clean_accuracy] * 2)

    assert "<table" in result._repr_html_()
    assert "Improvement" in repr(result)
    assert result.save(folder=tmp_path / "saved").is_file()
    assert (tmp_path / "saved" / "summary.csv").is_file()
    pd.testing.assert_frame_equal(read_run(tmp_path / "saved").table, result.table)


@pytest.mark.parametrize(
    ("defense", "options", "expected_title"),
    [
        (predict_nearest_mean, {}, "predict_nearest_mean"),
        (partial(predict_nearest_mean), {}, "predict_nearest_mean"),
        (QueryRecorder(), {}, "QueryRecorder"),
        (QueryRecorder().__call__, {}, "QueryRecorder"),
        (lambda images: predict_nearest_mean(images), {}, "custom"),
        (predict_nearest_mean, {"name": "mine"}, "mine"),
    ],
)
def test_default_title_is_the_callable_name(defense, options, expected_title):
    result = run_smoke_audit(defense, attacks="rays", max_queries=16, **options)
    assert result.info["evaluations"][0]["title"] == expected_title
    assert f"{options.get('name', 'custom')}-clean" in result.examples


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": None}, "eps: custom data has no "),
        ({"adversary": "weak"}, "adversary: .*'weak'"),
        ({"adversary": "pure"}, "attacker_labels"),
        ({"attacks": ["square"]}, "attack.methods.*square"),
        ({"batch_size": 0}, "defense.batch_size: .*greater than 0"),
        ({"max_retries": -1}, "defense.max_retries: .*greater than or equal to 0"),
        ({"baseline": "vanilla"}, "baseline: expected a function or a module, got a str"),
        ({"reset_defense": True}, "reset_defense: expected a function"),
        ({"overrides": {"attack.image": 5}}, "attack.image: "),
        ({"overrides": {"defense": "buzz2"}}, "the group defense can be selected only on the command line"),
        ({"examples": {"adversarial": torch.zeros(2, 1, 28, 28), "target": [1, 2]}}, "indices.*targets"),
        ({"examples": {"adversarial": torch.zeros(1, 1, 28, 28), "indices": ["a"]}}, "indices.*test"),
        ({"examples": torch.zeros(2, 1, 28, 28)}, "2 of the 2 examples"),
        ({"examples": {"adversarial": torch.zeros(2, 1, 28, 28), "indices": [0, 100]}}, "indices.*test"),
    ],
)
def test_invalid_argument_raises_before_any_query(options, message):
    with pytest.raises(AuditError, match=message):
        run_smoke_audit(lambda images: pytest.fail("The defense was queried."), **options)


def test_overrides_select_groups_and_eps_accepts_a_tensor():
    overrides = {"protocol": "released_code", "attack": "rays"}
    result = run_smoke_audit(predict_nearest_mean, attacks=None, eps=torch.tensor(0.5), overrides=overrides)
    assert result.table.iloc[-1][["protocol", "attack", "eps"]].tolist() == ["released_code", "rays", 0.5]
