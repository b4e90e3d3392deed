import numpy as np
import pytest
import torch
from torch import nn

from blackbox_audit.cache import storage
from blackbox_audit.cache.context import StageContext
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.defenses import kwta
from blackbox_audit.defenses.kwta import KWinnersTakeAll, anneal_gamma, build_kwta_network, compute_fine_tuning_gamma
from blackbox_audit.defenses.loading import parse_defense_config
from blackbox_audit.errors import AuditError
from blackbox_audit.torch_utils.images import to_float_images


def list_gammas(network):
    return [layer.gamma_per_mille for layer in network.modules() if isinstance(layer, KWinnersTakeAll)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    ("values", "gamma", "expected"),
    [
        ([3, -1, 2, 0, 5], 0.4, [3, 0, 0, 0, 5]),
        ([-4, -1, -3, -2], 0.5, [0, -1, 0, -2]),
        ([3, -1, 2, 0, 5], 1, [3, -1, 2, 0, 5]),
        ([3, -1, 2], 0.1, [3, 0, 0]),
        ([2, 1, 2, 2], 0.5, [2, 0, 2, 2]),
    ],
)
def test_activation_matches_known_outputs(values, gamma, expected, dtype):
    assert KWinnersTakeAll(gamma)(torch.tensor([values], dtype=dtype)).tolist() == [expected]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_top_k_is_selected_per_image_over_all_axes(memory_format):
    values = (torch.randn(6, 4, 5, 5) * torch.arange(1, 7).view(6, 1, 1, 1)).contiguous(memory_format=memory_format)
    nonzero_mask = KWinnersTakeAll(0.29)(values).flatten(1) != 0  # 0.29 * 100 is 28.999... in floating point.
    for image, row in zip(values.flatten(1).numpy(), nonzero_mask.numpy(), strict=True):
        assert set(np.flatnonzero(row)) == set(np.argsort(image)[-29:])


def test_gradient_equals_mask_and_activation_is_homogeneous():
    values, activation = torch.randn(3, 40, requires_grad=True), KWinnersTakeAll(0.2)
    output = activation(values)
    output.sum().backward()
    assert torch.equal(values.grad, (output != 0).float())
    torch.testing.assert_close(activation(3.7 * values), 3.7 * output)


@pytest.mark.parametrize("gap", [1e-2, 1e-12])
def test_activation_is_discontinuous(gap):
    assert KWinnersTakeAll(0.5)(torch.tensor([[1, 1 - gap], [1 - gap, 1]], dtype=torch.float64)).tolist() == [
        [1, 0],
        [0, 1],
    ]


def test_paper_scale_gamma_schedule(build_config):
    config = parse_defense_config(build_config(defense="kwta", scale="paper").defense)
    assert anneal_gamma(config, 0.99) == 0.2
    schedule = [compute_fine_tuning_gamma(config, config.fine_tuning, epoch) for epoch in (0, 1, 2, 37, 38, 39, 60)]
    assert schedule == pytest.approx([0.195, 0.195, 0.19, 0.105, 0.1, 0.1, 0.1])


def test_laptop_scale_gamma_schedule(build_config):
    config = parse_defense_config(build_config(defense="kwta", scale="laptop").defense)
    schedule = [anneal_gamma(config, completed_fraction) for completed_fraction in (0, 0.5, 0.65, 0.8, 1)]
    assert schedule == pytest.approx([0.2, 0.2, 0.15, 0.1, 0.1])


def test_state_dict_round_trip_preserves_gamma(tmp_path):
    storage.save_tensors(KWinnersTakeAll(0.195).state_dict(), tmp_path / "weights.pt")
    loaded_activation = KWinnersTakeAll()
    loaded_activation.load_state_dict(storage.load_tensors(tmp_path / "weights.pt", torch.device("cpu")))
    assert loaded_activation.gamma_per_mille == 195


def test_trained_network_uses_final_gamma(build_defense):
    assert list_gammas(build_defense("kwta")) == 4 * [100]


@pytest.mark.parametrize("dataset_name", ["fmnist", "cifar10"])
def test_logits_are_bitwise_independent_of_batch_size(build_defense, load_small_dataset, dataset_name):
    defense, images = build_defense("kwta", dataset_name), to_float_images(load_small_dataset(dataset_name).test_images)
    batch_logits = defense.network(images)
    for batch_size in (1, 7):
        assert torch.equal(
            torch.cat([defense.network(batch) for batch in images[-45:].split(batch_size)]), batch_logits[-45:]
        )


@pytest.mark.parametrize(("key", "value"), [("gamma", 0), ("gamma", 0.3), ("fall_from", 0.8)])
def test_config_rejects_invalid_gamma_schedule(build_config, key, value):
    with pytest.raises(AuditError, match=key):
        parse_defense_config(build_config({f"defense.{key}": value}, defense="kwta").defense)


@pytest.mark.parametrize(
    ("dataset_name", "shape", "parameter_count", "relu_count"),
    [("cifar10", (3, 32, 32), 1_663_338, 1), ("fmnist", (1, 28, 28), 15_254_474, 0)],
)
def test_paper_scale_training_and_fine_tuning(
    build_config, monkeypatch, dataset_name, shape, parameter_count, relu_count
):
    overrides = {"classifier.recipe.epochs": 1, "defense.fine_tuning.paper.recipe.epochs": 1}
    paper_config = build_config(overrides, defense="kwta", dataset=dataset_name, scale="paper")
    images, labels = torch.rand(4, *shape), torch.arange(4)
    dataset = Dataset(images, labels, images, labels, tuple("0123456789"))
    network, recorded_gammas = build_kwta_network(dataset, paper_config.classifier), []
    network.register_forward_pre_hook(lambda module, _: recorded_gammas.append(set(list_gammas(module))))
    monkeypatch.setattr(kwta, "build_kwta_network", lambda *_: network)
    kwta._train_classifier(StageContext(), dataset, paper_config.classifier, parse_defense_config(paper_config.defense))
    assert recorded_gammas == [{200}, {195}]
    assert sum(weight.numel() for weight in network.parameters()) == parameter_count
    assert sum(isinstance(layer, nn.ReLU) for layer in network.modules()) == relu_count
    assert network.head[-1].bias.any()  # Initialized to 0.
