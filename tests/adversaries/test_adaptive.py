import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim.optimizer import register_optimizer_step_post_hook

from blackbox_audit import NULL, AuditError
from blackbox_audit.adversaries import adaptive
from blackbox_audit.adversaries.datamodule import OracleLabeledDataModule
from blackbox_audit.cache.context import StageContext
from blackbox_audit.defenses.base import Defense
from blackbox_audit.models.synthetic import SyntheticCNN
from blackbox_audit.oracle.session import Oracle


class PixelThresholdDefense(Defense):
    """Predicts class 0 or 1 from the top left pixel, and rejects if the top right one exceeds `rejection_threshold`."""

    def __init__(self, rejection_threshold=9.0):
        super().__init__()
        self.rejection_threshold, self.query_batches, self.training_flags = rejection_threshold, [], set()

    def forward(self, images):
        self.query_batches.append(images)
        self.training_flags.add(self.training)
        return (images[:, 0, 0, 0] > 0.5).long().masked_fill(images[:, 0, 0, -1] > self.rejection_threshold, NULL)


def sample_images(image_count=40):
    return torch.rand(image_count, 1, 16, 16, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("protocol", "expected_queries", "is_clipped"),
    [("paper", [40, 40, 80, 160], True), ("released_code", [40, 80, 160, 320], False)],
)
def test_each_round_queries_and_trains_on_the_augmented_dataset(
    build_config, monkeypatch, protocol, expected_queries, is_clipped
):
    adversary, defense = build_config(protocol=protocol).adversary, PixelThresholdDefense().eval()
    optimizer_steps, training_flags, forward = [], [], SyntheticCNN.forward

    def record_mode_and_forward(model, batch):
        if torch.is_grad_enabled() and not batch.requires_grad and next(model.parameters()).requires_grad:
            training_flags.append(model.training)
        return forward(model, batch)

    monkeypatch.setattr(SyntheticCNN, "forward", record_mode_and_forward)
    with register_optimizer_step_post_hook(lambda *_: optimizer_steps.append(1)):
        training = adaptive.train_surrogates(StageContext(), adversary, sample_images(), Oracle(defense, 2), None)

    assert (
        [len(batch) for batch in defense.query_batches]
        == [round_record["queries"] for round_record in training["rounds"]]
        == expected_queries
    )
    assert [round_record["images"] for round_record in training["rounds"]] == [40, 80, 160, 320]
    assert len(optimizer_steps) == sum(
        math.ceil(image_count / adversary.recipe.batch_size) for image_count in (40, 80, 160, 320)
    )
    assert len(training_flags) >= len(optimizer_steps)
    assert all(training_flags)
    assert defense.training_flags == {False}
    assert (defense.query_batches[-1].min() >= 0 and defense.query_batches[-1].max() <= 1) == is_clipped
    assert (defense.query_batches[1][-40:] - sample_images()).abs().max() == pytest.approx(0.1)


@pytest.mark.parametrize("relabel", [False, True])
def test_rejected_images_are_excluded_from_training(build_config, relabel):
    data_module = OracleLabeledDataModule(
        StageContext(), Oracle(PixelThresholdDefense(0.5), 2).open_session(0), build_config().adversary.recipe
    )
    images = sample_images(80)
    data_module.label_and_append(images[:40], relabel)
    data_module.label_and_append(images[40:], relabel)
    accepted_images = images[images[:, 0, 0, -1] <= 0.5]
    assert torch.equal(data_module.images, accepted_images)
    assert torch.equal(data_module.labels, (accepted_images[:, 0, 0, 0] > 0.5).long())
    assert sum(round_record["nulls"] for round_record in data_module.rounds) == 80 - len(accepted_images)


def test_training_raises_if_all_images_are_rejected(build_config):
    with pytest.raises(AuditError, match="rejected all 40 of the attacker's images"):
        adaptive.train_surrogates(
            StageContext(), build_config().adversary, sample_images(), Oracle(PixelThresholdDefense(-1), 2), None
        )


@settings(derandomize=True)
@given(
    image_count=st.integers(1, 5000),
    round_count=st.integers(1, 6),
    relabel=st.booleans(),
    budget=st.integers(32, 100_000),
)
def test_fit_to_budget_never_exceeds_the_query_budget(image_count, round_count, relabel, budget):
    def count_queries(image_count, round_count):
        sizes = [image_count * 2**round_index for round_index in range(round_count)]
        return sum(sizes) if relabel else sizes[-1]

    plan = adaptive.fit_to_budget(image_count, round_count, relabel, budget)
    assert count_queries(*plan) <= budget
    assert plan[0] >= min(image_count, 32)
    assert plan == (image_count, round_count) or count_queries(image_count, round_count) > budget


def test_session_raises_before_exceeding_its_budget():
    defense = PixelThresholdDefense()
    session = Oracle(defense, 2).open_session(0, budget=50)
    session(sample_images())
    with pytest.raises(AuditError, match="budget of 50"):
        session(sample_images(11))
    assert session.query_count == sum(map(len, defense.query_batches)) == 40
