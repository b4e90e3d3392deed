import numpy as np
import pytest
import torch
from torch import nn

from blackbox_audit import NULL
from blackbox_audit.cache import storage
from blackbox_audit.cache.context import StageContext
from blackbox_audit.config.training import TrainingConfig
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.defenses.build_context import train_on_dataset
from blackbox_audit.defenses.buzz import BUZz, BuzzMember, SecretTransform, TransformConfig, build_member
from blackbox_audit.torch_utils.batching import get_inference_batch_size
from blackbox_audit.torch_utils.images import to_float_images
from blackbox_audit.torch_utils.seeding import fork_and_seed_rng

AFFINE = TransformConfig(secret="affine", affine_std=0.1, offset_share=0.35)
OFFSET = AFFINE.model_copy(update={"secret": "offset"})


class ConstantClassifier(nn.Module):
    def __init__(self, label):
        super().__init__()
        self.label = label

    def forward(self, images):
        return nn.functional.one_hot(torch.full((len(images),), self.label), 10).float()


def test_transform_matches_block_diagonal_map():
    transform, images = SecretTransform(20, 28, (20, 28), AFFINE), torch.rand(3, 3, 20, 28)
    flattened_images = (images.numpy() - 0.5).reshape(9, -1)
    expected = flattened_images @ np.kron(np.eye(20), transform.weight.numpy()) + transform.bias.numpy().ravel()
    np.testing.assert_allclose((transform(images) - 0.5).reshape(9, -1), expected, atol=1e-5)


@pytest.mark.parametrize("size", [32, 40, 104])
def test_identity_transform_resizes_with_aligned_corners(size):
    transform, images = SecretTransform(32, 32, (size, size), OFFSET), torch.rand(2, 3, 32, 32)
    transform.bias.zero_()
    result = transform(images)
    assert result.shape[2:] == (size, size)
    torch.testing.assert_close(result[..., :: size - 1, :: size - 1], images[..., ::31, ::31])
    if size == 32:
        torch.testing.assert_close(result, images)


@pytest.mark.parametrize("seed", range(3))
def test_offset_is_sparse_and_shared_across_channels(seed):
    with fork_and_seed_rng(seed, torch.device("cpu")):
        offset = SecretTransform(32, 32, (32, 32), OFFSET)(torch.full((1, 3, 32, 32), 0.5))[0] - 0.5
    assert torch.equal(offset[0], offset[1])
    assert torch.equal(offset[0], offset[2])
    assert offset.abs().max() <= 0.5
    assert 297 <= offset[0].count_nonzero() <= 419


@pytest.mark.parametrize("disagreeing_index", [None, 0, 3, 7])
def test_one_disagreement_rejects_image(disagreeing_index):
    transform = SecretTransform(28, 28, (28, 28), OFFSET)
    defense = BUZz(
        [BuzzMember(transform, ConstantClassifier(5 if index == disagreeing_index else 3)) for index in range(8)]
    )
    assert defense(torch.rand(2, 1, 28, 28)).tolist() == [3 if disagreeing_index is None else NULL] * 2


@pytest.mark.parametrize("size", [28, 40, 104])
def test_batch_size_is_bounded_by_resized_area(size):
    classifier, batch_shapes = ConstantClassifier(3), []
    classifier.register_forward_pre_hook(lambda _, inputs: batch_shapes.append(inputs[0].shape))
    member = BuzzMember(SecretTransform(28, 28, (size, size), OFFSET), classifier)
    max_batch_size = get_inference_batch_size(torch.empty(1, 1, size, size))
    image_count = 2 * max_batch_size
    assert BUZz([member, member])(torch.rand(image_count, 1, 28, 28)).tolist() == [3] * image_count
    assert max_batch_size / 2 < max(shape[0] for shape in batch_shapes) <= max_batch_size


def test_buzz2_shares_first_and_last_member_with_buzz8(build_defense, load_small_dataset):
    buzz2_defense, buzz8_defense = build_defense("buzz2"), build_defense("buzz8")
    for buzz2_member, buzz8_member in zip(
        buzz2_defense.members, (buzz8_defense.members[0], buzz8_defense.members[7]), strict=True
    ):
        torch.testing.assert_close(buzz2_member.state_dict(), buzz8_member.state_dict(), rtol=0, atol=0)
    images = to_float_images(load_small_dataset("fmnist").test_images)
    predictions = buzz8_defense(images)
    assert 0 < (predictions != NULL).sum() < len(images)
    assert torch.equal(buzz2_defense(images)[predictions != NULL], predictions[predictions != NULL])
    for name in ("weight", "bias"):
        assert len({getattr(network.transform, name).sum().item() for network in buzz8_defense.members}) == 8


@pytest.mark.parametrize(
    ("dataset_name", "size", "feature_count"), [("fmnist", 104, 512 * 9), ("cifar10", 72, 256 * 4)]
)
def test_paper_scale_training_leaves_transform_unchanged(
    build_config, load_small_dataset, tmp_path, dataset_name, size, feature_count
):
    config, full_dataset = (
        build_config(dataset=dataset_name, defense="buzz8", scale="paper"),
        load_small_dataset(dataset_name),
    )
    assert config.defense.specific_values["sizes"] == [32, 40, 48, 64, 72, 80, 96, 104]
    dataset = Dataset(
        full_dataset.train_images[:2],
        full_dataset.train_labels[:2],
        full_dataset.test_images,
        full_dataset.test_labels,
        full_dataset.class_names,
    )
    network = build_member(dataset, config.classifier, (size, size), AFFINE)
    dense_layer = next(layer for layer in network.modules() if isinstance(layer, nn.Linear))
    assert dense_layer.in_features == feature_count
    initial_state = {
        "weight": network.transform.weight.clone(),
        "bias": network.transform.bias.clone(),
        "dense": dense_layer.weight.clone(),
    }
    recipe = TrainingConfig(optimizer="adam", learning_rate=0.1, batch_size=2, epochs=1)
    storage.save_tensors(train_on_dataset(StageContext(), network, dataset, recipe), tmp_path / "member.pt")
    saved_weights = storage.load_tensors(tmp_path / "member.pt", torch.device("cpu"))
    assert not torch.equal(dense_layer.weight, initial_state["dense"])
    assert torch.equal(saved_weights["transform.weight"], initial_state["weight"])
    assert torch.equal(saved_weights["transform.bias"], initial_state["bias"])
