import pytest
import torch

from blackbox_audit.cache.context import StageContext
from blackbox_audit.errors import AuditError
from blackbox_audit.models.classifiers import VGG16, SmallCNN, build_classifier
from blackbox_audit.models.surrogates import build_surrogate
from blackbox_audit.torch_utils.batching import get_inference_batch_size
from blackbox_audit.torch_utils.images import to_float_images
from blackbox_audit.training.schedule import compute_learning_rate
from blackbox_audit.training.trainer import TensorDataModule, train_model


@pytest.mark.parametrize(("dataset_name", "expected_count"), [("cifar10", 1_663_338), ("fmnist", 15_254_474)])
def test_paper_networks_match_architecture_and_train(build_config, load_small_dataset, dataset_name, expected_count):
    classifier, dataset = build_config(dataset=dataset_name, scale="paper").classifier, load_small_dataset(dataset_name)
    network = build_classifier(classifier, dataset.image_shape, 10)
    assert sum(weight.numel() for weight in network.parameters()) == expected_count

    initial_weight = next(network.parameters()).clone()
    one_step_config = classifier.recipe.model_copy(update={"epochs": 1})
    train_model(
        StageContext(), network, TensorDataModule(dataset.train_images[:4], dataset.train_labels[:4], one_step_config)
    )
    assert not torch.equal(initial_weight, next(network.parameters()))

    images, state = (
        to_float_images(dataset.test_images[:3]),
        {name: value.clone() for name, value in network.state_dict().items()},
    )
    with torch.no_grad():
        torch.testing.assert_close(network(images[:1]), network(images)[:1], atol=1e-5, rtol=1e-5)
        torch.testing.assert_close(network.state_dict(), state, rtol=0, atol=0)
        if dataset_name == "fmnist":
            assert network.features(torch.rand(1, 1, 32, 32)).shape[1:] == (512, 1, 1)
        else:
            shapes = [network.stages[:stage_count](network.stem(images)).shape[1:] for stage_count in (1, 2, 3)]
            assert shapes == [(64, 32, 32), (128, 16, 16), (256, 8, 8)]


def test_resnet_learning_rate_schedule(build_config):
    recipe = build_config(dataset="cifar10", scale="paper").classifier.recipe
    assert [compute_learning_rate(recipe, epoch, 0.5) for epoch in (80, 81, 121, 161, 181)] == [
        1e-3,
        1e-4,
        1e-5,
        1e-6,
        5e-7,
    ]


@pytest.mark.parametrize("image_size", [(16, 16), (17, 224), (48, 64), (71, 72), (143, 215), (224, 224)])
def test_small_cnn_accepts_any_image_size(image_size):
    assert SmallCNN((3, *image_size), 7, width=4)(torch.rand(2, 3, *image_size)).shape == (2, 7)


def test_vgg16_bounds_inference_batches_by_resized_area():
    network, batch_sizes = VGG16((1, 16, 16), 10).eval(), []
    network.features = torch.nn.Conv2d(1, 512, 1, stride=32)
    network.features.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    max_batch_size = get_inference_batch_size(torch.empty(1, 1, 32, 32))
    assert network(torch.rand(max_batch_size + 3, 1, 16, 16)).shape == (max_batch_size + 3, 10)
    assert batch_sizes == [max_batch_size, 3]


def test_small_network_requires_width(build_config):
    with pytest.raises(AuditError, match=r"classifier\.width"):
        build_classifier(build_config().classifier.model_copy(update={"width": None}), (1, 28, 28), 10)


def test_build_surrogate_rejects_unknown_architecture():
    with pytest.raises(ValueError, match="got 'transformer'"):
        build_surrogate("transformer", (1, 28, 28), 10, 8)
