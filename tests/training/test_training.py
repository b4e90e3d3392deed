import signal
from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from blackbox_audit import AuditError
from blackbox_audit.cache.context import StageContext
from blackbox_audit.config.training import TrainingConfig
from blackbox_audit.torch_utils.affine import shift_images
from blackbox_audit.torch_utils.seeding import fork_and_seed_rng
from blackbox_audit.training import trainer as training
from blackbox_audit.training.batches import BatchIterator
from blackbox_audit.training.trainer import TensorDataModule, compute_classification_loss, train_model

CPU = torch.device("cpu")
RECIPE = TrainingConfig(
    optimizer="adam", learning_rate=0.01, batch_size=8, epochs=4, schedule="one_cycle", flip=True, shift=1
)


def build_network_and_data_module(recipe=RECIPE, image_count=20):
    with fork_and_seed_rng(0, CPU):
        network = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(8, 3))
        return network, TensorDataModule(torch.rand(image_count, 1, 4, 4), torch.randint(3, (image_count,)), recipe)


def run_training(context, **options):
    network, data_module = build_network_and_data_module()
    with fork_and_seed_rng(1, CPU):
        train_model(context, network, data_module, **options)
        return network.state_dict(), torch.rand(())


def test_interrupted_training_resumes_from_its_last_epoch_with_the_same_result(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_INTERVAL_SECONDS", 0)
    sigint_handler = signal.getsignal(signal.SIGINT)

    def raise_interrupt(epoch, completed_fraction):
        if completed_fraction > 0.6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_training(StageContext(checkpoint_directory=tmp_path), before_step=raise_interrupt)
    assert signal.getsignal(signal.SIGINT) is sigint_handler

    epochs, curve, reference_curve = [], [], []
    resumed_result = run_training(
        StageContext(checkpoint_directory=tmp_path, log=curve.append), before_step=lambda epoch, _: epochs.append(epoch)
    )
    assert epochs == [2, 2, 2, 3, 3, 3]
    torch.testing.assert_close(resumed_result, run_training(StageContext(log=reference_curve.append)), rtol=0, atol=0)
    assert curve == reference_curve


def test_the_weight_penalty_equals_one_added_to_the_loss():
    recipe = TrainingConfig(optimizer="sgd", learning_rate=0.1, batch_size=20, epochs=1, weight_penalty=0.3)
    network, data_module = build_network_and_data_module(recipe)
    network[3].p = 0
    reference = deepcopy(network)
    train_model(StageContext(), network, data_module)
    (
        compute_classification_loss(reference, data_module.images, data_module.labels)
        + 0.3 * reference[0].weight.square().sum()
    ).backward()
    for actual, weight in zip(network.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(actual, weight - 0.1 * weight.grad)


def test_job_under_slurm_trains_with_world_size_one(monkeypatch):
    expected = run_training(StageContext())
    for name, value in {"NTASKS": 4, "JOB_NAME": "audit", "PROCID": 2, "LOCALID": 2, "NODEID": 0, "JOB_ID": 7}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    torch.testing.assert_close(run_training(StageContext()), expected, rtol=0, atol=0)


def test_training_prints_nothing_and_preserves_the_sigterm_handler(capfd, recwarn):
    initial_handler, observed_handlers = signal.getsignal(signal.SIGTERM), []
    run_training(StageContext(), before_step=lambda *_: observed_handlers.append(signal.getsignal(signal.SIGTERM)))
    assert set(observed_handlers) == {initial_handler}
    assert capfd.readouterr() == ("", "")
    assert not recwarn.list


def test_diverged_training_raises():
    with pytest.raises(AuditError, match="no longer finite"):
        run_training(StageContext(), loss_function=lambda network, images, labels: network(images).sum() * torch.nan)


@pytest.mark.parametrize(("image_count", "sizes"), [(16, [8, 8]), (17, [8, 8]), (18, [8, 8, 2]), (1, [1])])
def test_batches_contain_each_image_once_with_its_label(image_count, sizes):
    batches = list(BatchIterator(torch.arange(image_count).float().view(-1, 1, 1, 1), torch.arange(image_count), 8))
    images, labels = (torch.cat(tensors) for tensors in zip(*batches, strict=True))
    assert [len(batch) for batch, _ in batches] == sizes
    assert images.flatten().tolist() == labels.tolist()
    assert len(labels.unique()) == len(labels)


@settings(derandomize=True, max_examples=20, deadline=None)
@given(row_offset=st.integers(-3, 3), column_offset=st.integers(-3, 3))
def test_shift_is_a_crop_of_the_edge_padded_image(row_offset, column_offset):
    image = torch.rand(1, 3, 5, 7)
    padded_image = np.pad(image.numpy(), ((0, 0), (0, 0), (3, 3), (3, 3)), mode="edge")
    expected = padded_image[:, :, 3 - row_offset : 8 - row_offset, 3 - column_offset : 10 - column_offset]
    np.testing.assert_array_equal(shift_images(image, torch.tensor([[row_offset, column_offset]])), expected)
