import pytest
import torch

from blackbox_audit import AuditError
from blackbox_audit.cache.context import StageContext
from blackbox_audit.defenses.custom import UserDefense
from blackbox_audit.defenses.user_code import UserFunction
from blackbox_audit.oracle.layout import validate_channel_layout
from blackbox_audit.oracle.session import Oracle


@pytest.fixture
def validate_defense(load_small_dataset):
    """A function that validates `wrapper(predict_channels_last, images)` and returns the layout query count."""
    dataset = load_small_dataset("cifar10")
    pixels = dataset.train_images.permute(0, 2, 3, 1).flatten(1) / 255
    means = torch.stack([pixels[dataset.train_labels == label].mean(0) for label in range(10)])

    def predict_channels_last(images):
        return torch.cdist(images.flatten(1), means).argmin(1)

    def validate_layout(wrapper):
        oracle = Oracle(UserDefense(UserFunction(lambda images: wrapper(predict_channels_last, images)), 10), 10)
        predictions = oracle.open_session(0)(dataset.test_images)
        images, labels = dataset.test_images, dataset.test_labels
        query_count = validate_channel_layout(StageContext(), oracle, images, labels, predictions, max_queries=100)
        assert query_count == oracle.total_query_count - len(predictions)
        return query_count

    return validate_layout


def test_channels_last_model_raises_a_layout_error(validate_defense):
    with pytest.raises(AuditError, match=r"channels-last layout \(N, H, W, C\)"):
        validate_defense(lambda model, images: model(images))


def test_accurate_model_receives_no_layout_query(validate_defense):
    assert validate_defense(lambda model, images: model(images.permute(0, 2, 3, 1))) == 0


@pytest.mark.parametrize(
    "wrapper",
    [lambda model, images: torch.randint(10, (len(images),)), lambda model, images: images.squeeze()[:, 0, 0, :10]],
    ids=["accepts both layouts", "fails on channels last"],
)
def test_chance_level_model_raises_no_layout_error(validate_defense, wrapper):
    assert validate_defense(wrapper) == 64
