import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.stats import entropy
from torch import nn
from torch.nn.functional import cross_entropy

from blackbox_audit.cache.context import StageContext
from blackbox_audit.data.dataset import Dataset
from blackbox_audit.defenses import adp
from blackbox_audit.defenses.adp import AdpEnsemble, compute_adp_loss
from blackbox_audit.defenses.loading import parse_defense_config
from blackbox_audit.errors import AuditError

OPTIMAL_LOSS = -1.572586


@pytest.fixture(scope="module")
def adp_config(build_config):
    return parse_defense_config(build_config(defense="adp").defense)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_loss_of_zero_logits(adp_config, dtype):
    loss = compute_adp_loss(torch.zeros(2, 3, 10, dtype=dtype), torch.tensor([0, 7]), adp_config)
    assert loss.item() == pytest.approx(15.56879, abs=1e-5)


def test_loss_at_analytic_optimum(adp_config):
    true_class_probability = brentq(
        lambda probability: 1 / probability - 2 / 3 * np.log(9 * probability / (1 - probability)), 0.2, 0.99
    )
    assert true_class_probability == pytest.approx(0.587775, abs=1e-6)
    incorrect_probabilities = (
        torch.eye(3, dtype=torch.float64).repeat_interleave(3, 1) * (1 - true_class_probability) / 3
    )
    probabilities = torch.cat([torch.full((3, 1), true_class_probability), incorrect_probabilities + 1e-30], 1)
    assert compute_adp_loss(probabilities.log()[None], torch.tensor([0]), adp_config).item() == pytest.approx(
        OPTIMAL_LOSS, abs=1e-6
    )


def test_gradient_descent_reaches_analytic_optimum(adp_config):
    logits = (0.1 * torch.randn(4, 3, 10, dtype=torch.float64)).requires_grad_()
    labels, optimizer = torch.arange(4), torch.optim.Adam([logits], 0.1, betas=(0.9, 0.9))
    for _ in range(300):
        optimizer.zero_grad()
        compute_adp_loss(logits, labels, adp_config).backward()
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.995
    # A run may converge to an uneven partition of the nine incorrect classes, with a slightly higher loss.
    min_loss = min(compute_adp_loss(logits[[index]], labels[[index]], adp_config).item() for index in range(4))
    assert min_loss == pytest.approx(OPTIMAL_LOSS, abs=1e-3)


@pytest.mark.parametrize(("member_count", "num_classes"), [(3, 10), (2, 3), (5, 1000)])
def test_loss_terms_match_reference(adp_config, member_count, num_classes):
    logits, labels = (
        3 * torch.randn(6, member_count, num_classes, dtype=torch.float64),
        torch.randint(num_classes, (6,)),
    )

    def compute_loss(alpha, beta):
        return compute_adp_loss(logits, labels, adp_config.model_copy(update={"alpha": alpha, "beta": beta})).item()

    assert compute_loss(0, 0) == pytest.approx(sum(cross_entropy(member, labels) for member in logits.unbind(1)).item())
    probabilities = logits.softmax(2).numpy()
    assert compute_loss(0, 0) - compute_loss(1, 0) == pytest.approx(entropy(probabilities.mean(1), axis=1).mean())
    non_maximal_probabilities = np.stack(
        [np.delete(image, label, 1) for image, label in zip(probabilities, labels.tolist(), strict=True)]
    )
    non_maximal_probabilities /= np.linalg.norm(non_maximal_probabilities, axis=2, keepdims=True)
    log_determinants = np.linalg.slogdet(
        non_maximal_probabilities @ non_maximal_probabilities.transpose(0, 2, 1) + 1e-6 * np.eye(member_count)
    ).logabsdet
    assert compute_loss(0, 0) - compute_loss(0, 1) == pytest.approx(log_determinants.mean())


@pytest.mark.parametrize("logit_pattern", ["identical", "extreme"])
def test_loss_is_numerically_stable_under_autocast(adp_config, logit_pattern):
    logits = (
        torch.randn(8, 1, 10).repeat(1, 3, 1) if logit_pattern == "identical" else 100 * torch.randn(8, 3, 10).sign()
    )
    with torch.autocast("cpu", torch.bfloat16):
        loss = compute_adp_loss(logits.requires_grad_(), torch.arange(8), adp_config)
    loss.backward()
    assert loss.item() == pytest.approx(compute_adp_loss(logits.double(), torch.arange(8), adp_config).item(), rel=1e-5)
    assert logits.grad.isfinite().all()


def test_ensemble_averages_probabilities():
    logits = torch.tensor([[[0.0, 100], [3, 0], [3, 0]]])
    assert logits.mean(1).argmax(1).tolist() == [1]
    ensemble = AdpEnsemble(nn.Linear(3, 2, bias=False) for _ in range(3))
    for member, member_logits in zip(ensemble, logits[0], strict=True):
        member.weight.data.copy_(member_logits[:, None].expand(2, 3))
    log_probabilities = ensemble(torch.eye(3)[:1])
    torch.testing.assert_close(log_probabilities.exp(), logits.softmax(2).mean(1))
    assert log_probabilities.argmax(1).tolist() == [0]


@pytest.mark.parametrize(("num_classes", "expected_message"), [(2, "Binary datasets"), (3, "defense.members=2")])
def test_validate_dataset_rejects_too_few_classes(adp_config, num_classes, expected_message):
    adp.validate_dataset(adp_config, (1, 28, 28), 4)
    with pytest.raises(AuditError, match=expected_message):
        adp.validate_dataset(adp_config, (1, 28, 28), num_classes)


@pytest.mark.parametrize(
    ("dataset_name", "shape", "parameter_count"),
    [("cifar10", (3, 32, 32), 1_663_338), ("fmnist", (1, 28, 28), 15_254_474)],
)
def test_paper_scale_parameter_count_and_training_step(build_config, dataset_name, shape, parameter_count):
    paper_config = build_config({"defense.recipe.paper.epochs": 1}, defense="adp", dataset=dataset_name, scale="paper")
    images, labels = torch.rand(2, *shape), torch.arange(2)
    dataset, adp_config = (
        Dataset(images, labels, images, labels, tuple("0123456789")),
        parse_defense_config(paper_config.defense),
    )
    with torch.device("meta"):
        ensemble = adp.build_ensemble(dataset, paper_config.classifier, adp_config)
    ensemble.load_state_dict(
        adp._train_ensemble(StageContext(), dataset, paper_config.classifier, adp_config), assign=True
    )
    assert [sum(weight.numel() for weight in member.parameters()) for member in ensemble] == 3 * [parameter_count]
    assert all(layer.bias.any() for layer in ensemble.modules() if isinstance(layer, nn.Linear))  # Initialized to 0.
