import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import max_pool2d
from torch.utils.checkpoint import checkpoint
from torchvision.models import resnet18

from blackbox_audit.torch_utils.gradients import compute_input_gradient, compute_logits
from blackbox_audit.torch_utils.kernels import KernelCache
from blackbox_audit.torch_utils.layers import FastConv2d, InPlaceReLU6
from blackbox_audit.torch_utils.model_copies import create_optimized_copies
from blackbox_audit.torch_utils.runner import run_in_batches
from tests.attacks.cases import get_trained_cnn_case, use_seed


class MixedConvolutions(nn.Module):
    """Every convolution option, functional pooling, and a `view` that rejects channels-last tensors."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 32, 3, padding="same"),
            nn.Conv2d(32, 32, 3, padding=1, padding_mode="reflect", bias=False),
            nn.BatchNorm2d(32, affine=False),
            nn.Tanh(),
            nn.ReLU(),
            nn.Conv2d(32, 32, 3, padding="valid"),
            nn.Conv2d(32, 32, 3, groups=2),
            nn.Conv2d(32, 32, 3, dilation=2),
            nn.Conv2d(32, 32, 3, stride=2),
        )

    def forward(self, images):
        return max_pool2d(self.layers(images), 2).view(len(images), -1).cumsum(1).flip(1)


class TwoConvolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_convolution, self.second_convolution = nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3)
        self.batch_norm, self.relu = nn.BatchNorm2d(32), nn.ReLU()


class LocalMaximumFilter(TwoConvolutions):
    def forward(self, images):
        features = self.second_convolution(self.first_convolution(images))
        return (features * (max_pool2d(features, 3, 1, 1) == features)).mean((2, 3))


class KWinnersNetwork(TwoConvolutions):
    def forward(self, images):
        features = self.second_convolution(self.first_convolution(images))
        threshold = features.detach().flatten(1).topk(features[0].numel() // 5).values[:, -1]
        return (features * (features >= threshold.view(-1, 1, 1, 1))).mean((2, 3))


class CheckpointedNetwork(TwoConvolutions):
    def forward(self, images):
        features = checkpoint(self.second_convolution, self.first_convolution(images), use_reentrant=False)
        return checkpoint(max_pool2d, self.second_convolution(features), 2, use_reentrant=False).mean((2, 3))


class SharedActivations(TwoConvolutions):
    """Skip connections read the inputs of the batch norm and of the ReLU."""

    def forward(self, images):
        features = self.first_convolution(images)
        features = self.second_convolution(self.batch_norm(features) + features)
        return (self.relu(features) + features).mean((2, 3))


class ReLU6Network(TwoConvolutions):
    """Only the first ReLU6 may work in place: the second's input is read again, and the third's output is modified."""

    def __init__(self):
        super().__init__()
        self.activations = nn.ModuleList([nn.ReLU6(inplace=True), nn.ReLU6(), nn.ReLU6()])

    def forward(self, images):
        features = self.second_convolution(self.activations[0](self.first_convolution(20 * images)))
        output = self.activations[2](self.batch_norm(self.activations[1](features) + features))
        output += features
        return output.mean((2, 3))


class SharedConvolution(TwoConvolutions):
    def forward(self, images):
        return self.second_convolution(self.batch_norm(self.second_convolution(self.first_convolution(images)))).mean(
            (2, 3)
        )


class DetachedSkipConnection(TwoConvolutions):
    """The autograd graph does not show the second use of the batch norm's input."""

    def forward(self, images):
        features = self.first_convolution(images)
        return (self.batch_norm(features) * features.detach()).mean((2, 3))


def build_hooked_network():
    model = SharedConvolution()
    model.first_convolution.register_full_backward_hook(lambda _module, gradients, _outputs: (-gradients[0],))
    return model


def build_frozen_model(build_model):
    with use_seed():
        model = build_model().eval().requires_grad_(False)
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.running_mean.normal_(0, 0.1)
                layer.running_var.uniform_(0.5, 2)
    return model


def load_images(start):
    return get_trained_cnn_case()[1][start : start + 4].expand(-1, 3, -1, -1)


def assert_runner_matches_original(model, approximate, tolerance):
    images = load_images(0).repeat(2, 1, 1, 1)
    images[4:] = load_images(4)  # images outside the probe batch
    expected_logits = model(images)

    def compute_gradient(batch):
        torch.testing.assert_close(compute_logits(model, batch, approximate), expected_logits, atol=1e-4, rtol=1e-4)
        return compute_input_gradient(model, batch, lambda logits: logits[:, 0], approximate)

    actual = run_in_batches(compute_gradient, model, images, gradients_per_image=1000)
    expected = compute_input_gradient(model, images, lambda logits: logits[:, 0])
    assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(
    ("build_model", "expect_copy"),
    [
        (MixedConvolutions, True),
        (resnet18, True),
        (LocalMaximumFilter, True),
        (KWinnersNetwork, True),
        (CheckpointedNetwork, True),
        (SharedActivations, True),
        (ReLU6Network, True),
        (SharedConvolution, True),
        (DetachedSkipConnection, False),
        (build_hooked_network, False),
    ],
)
def test_logits_and_gradient_match_the_unmodified_original(build_model, expect_copy):
    model = build_frozen_model(build_model)
    state, structure = copy.deepcopy(model.state_dict()), repr(model)
    assert len(create_optimized_copies(model, load_images(0), KernelCache(), 1)) == expect_copy
    assert_runner_matches_original(model, approximate=False, tolerance=1e-5)
    assert_runner_matches_original(model, approximate=True, tolerance=1e-2)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0, check_stride=True)
    assert repr(model) == structure


def test_exported_model_has_the_correct_gradient():
    dynamic_shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(
        build_frozen_model(SharedActivations), (load_images(0),), dynamic_shapes=dynamic_shapes
    )
    assert_runner_matches_original(program.module(), approximate=True, tolerance=1e-5)


def test_copy_folds_batch_norm_and_pools_before_relu():
    model = build_frozen_model(resnet18)
    ((model_copy,),) = create_optimized_copies(model, load_images(0), KernelCache(), 1)
    assert not any(type(layer) in (nn.BatchNorm2d, nn.Conv2d) for layer in model_copy.modules())
    assert model_copy.conv1.weight.is_contiguous(memory_format=torch.channels_last)
    assert (type(model_copy.relu), type(model_copy.maxpool[1])) == (nn.Identity, nn.ReLU)
    assert model_copy.fc.weight is model.fc.weight


@pytest.mark.parametrize(
    ("build_model", "expected"), [(SharedConvolution, True), (LocalMaximumFilter, False), (KWinnersNetwork, False)]
)
def test_approximation_is_disabled_if_the_model_compares_activations(build_model, expected):
    model = build_frozen_model(build_model)
    with use_seed():
        (model_copy,) = create_optimized_copies(model, torch.rand(4, 3, 28, 28), KernelCache(), 1)
    assert {layer.allow_approximation for layer in model_copy.modules() if isinstance(layer, FastConv2d)} == {expected}


def test_relu6_is_replaced_only_where_it_may_work_in_place():
    ((model_copy,),) = create_optimized_copies(build_frozen_model(ReLU6Network), load_images(0), KernelCache(), 1)
    assert list(map(type, model_copy.activations)) == [InPlaceReLU6, nn.ReLU6, nn.ReLU6]
