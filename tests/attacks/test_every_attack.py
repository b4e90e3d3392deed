import copy
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from blackbox_audit.torch_utils import batching, runner
from tests.attacks.cases import ALL_ATTACKS, build_linear_case, is_adversarial, use_seed, use_thread_count

pytestmark = pytest.mark.parametrize("attack", ALL_ATTACKS.values(), ids=ALL_ATTACKS)


def test_untargeted_attack_changes_the_prediction(attack):
    model, images, labels = build_linear_case()
    assert is_adversarial(model, attack(model, images, labels), labels, targeted=False).all()


def test_targeted_attack_predicts_the_target(attack):
    model, images, labels = build_linear_case(num_classes=3)
    targets = (labels + 1) % 3
    assert torch.equal(model(attack(model, images, targets, targeted=True)).argmax(1), targets)


@pytest.mark.parametrize(
    ("rescale", "expected_range"), [(lambda x: (x - 0.5) / 0.25, r"\[-2, 2\]"), (lambda x: 255 * x, r"\[0, 255\]")]
)
def test_rejects_images_outside_the_unit_range(attack, rescale, expected_range):
    model, images, labels = build_linear_case()
    images[0, 0, 0, :2] = torch.tensor([0, 1])
    with pytest.raises(ValueError, match=rf"\[0, 1\].*{expected_range}"):
        attack(model, rescale(images), labels)


def test_rejects_malformed_batches(attack):
    model, images, labels = build_linear_case()
    for invalid_images, invalid_labels, message in [
        (images.numpy(), labels, "tensors"),
        (images[:, 0], labels, r"\(N, C, H, W\)"),
        (images.byte(), labels, "float tensor"),
        (images * torch.nan, labels, "nan"),
        (images, labels[1:], "8 integers"),
        (images, labels.float(), "8 integers"),
        (images, labels - 9, "class indices"),
    ]:
        with pytest.raises(ValueError, match=message):
            attack(model, invalid_images, invalid_labels)


def test_train_mode_model_is_attacked_in_eval_mode_and_restored(attack):
    linear_model, images, labels = build_linear_case()
    model = nn.Sequential(nn.BatchNorm2d(1), nn.Dropout(0.5), nn.Dropout(0.1).eval(), linear_model)
    model[0].bias.requires_grad_(False)
    original_model = copy.deepcopy(model)
    inputs, random_state = (images.clone(), labels.clone()), torch.get_rng_state()

    result = attack(model, images, labels)

    assert not torch.equal(result, images)
    assert [module.training for module in model.modules()] == [module.training for module in original_model.modules()]
    assert [weight.requires_grad for weight in model.parameters()] == [True, False, False, False]
    assert all(weight.grad is None for weight in model.parameters())
    torch.testing.assert_close(model.state_dict(), original_model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close((images, labels), inputs, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.equal(result, attack(original_model.eval(), images, labels))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_result_is_unchanged_with_autograd_disabled(attack, context):
    model, images, labels = build_linear_case()
    with context():
        result = attack(model, images.clone(), labels.clone())
    assert torch.equal(result, attack(model, images, labels))


@pytest.mark.parametrize(
    ("model_dtype", "image_dtype"),
    [(torch.float64, torch.float64), (torch.float32, torch.float64), (torch.bfloat16, torch.float32)],
)
def test_result_has_the_shape_and_dtype_of_the_images(attack, model_dtype, image_dtype):
    model, images, labels = build_linear_case()
    result = attack(model.to(model_dtype), images.to(image_dtype).requires_grad_(), labels.int())
    assert (result.shape, result.dtype, result.requires_grad) == (images.shape, image_dtype, False)
    assert is_adversarial(model, result.to(model_dtype), labels, targeted=False).all()


def test_empty_batch_returns_an_empty_batch(attack):
    model, images, labels = build_linear_case()
    assert attack(model, images[:0], labels[:0]).shape == (0, 1, 6, 6)


def test_workers_inherit_the_autocast_state(attack, monkeypatch):
    monkeypatch.setattr(runner, "_MIN_GRADIENTS_FOR_COPY", 1)
    worker_dtypes = set()

    class DtypeRecorder(nn.Module):
        def forward(self, logits):
            if threading.current_thread() is not threading.main_thread():
                worker_dtypes.add(logits.dtype)
            return logits

    model, images, labels = build_linear_case(image_count=4, size=70)
    with use_thread_count(2), torch.autocast("cpu", torch.bfloat16):
        result = attack(nn.Sequential(model, DtypeRecorder()), images, labels)
    assert worker_dtypes == {torch.bfloat16}
    assert result.dtype == torch.float32
    assert not torch.equal(result, result.bfloat16().float())


def test_result_is_independent_of_batch_size_and_thread_count(attack, monkeypatch):
    model, images, labels = build_linear_case(image_count=7)
    model, images = model.double(), images.double()
    expected = attack(model, images, labels)
    monkeypatch.setattr(batching, "_CPU_BATCH_PIXELS", 2 * 36)
    monkeypatch.setattr(runner, "_MIN_GRADIENTS_FOR_COPY", 1)
    progress_counts = []
    with use_thread_count(3):
        torch.testing.assert_close(attack(model, images, labels, progress=progress_counts.append), expected)
        assert torch.get_num_threads() == 3
    assert progress_counts == [1, 2, 2, 2]


@pytest.mark.cuda
@pytest.mark.parametrize("input_device", ["cpu", "cuda"])
@pytest.mark.parametrize("autocast", [False, True])
def test_runs_on_cuda(attack, input_device, autocast):
    model, images, labels = build_linear_case()
    with use_seed(), torch.autocast("cuda", enabled=autocast):
        result = attack(model.cuda(), images.to(input_device), labels.to(input_device))
    assert result.device.type == input_device
    assert is_adversarial(model, result.cuda(), labels.cuda(), targeted=False).all()


class OutputConverter(nn.Module):
    def __init__(self, model, convert_output):
        super().__init__()
        self.model, self.convert_output = model, convert_output

    def forward(self, images):
        return self.convert_output(self.model(images))


@pytest.mark.parametrize(
    ("convert_output", "image_count"),
    [
        pytest.param(lambda logits: (logits, logits.sum()), 8, id="tuple"),
        pytest.param(lambda logits: SimpleNamespace(logits=logits), 8, id="object"),
        pytest.param(lambda logits: {"logits": logits}, 8, id="dict"),
        pytest.param(torch.squeeze, 1, id="squeezed"),
        pytest.param(lambda logits: logits.softmax(1), 8, id="probabilities"),
        pytest.param(lambda logits: logits.diff(dim=1), 8, id="one logit"),
        pytest.param(lambda logits: logits.diff(dim=1).sigmoid().squeeze(), 1, id="one probability"),
    ],
)
def test_result_is_independent_of_the_output_format(attack, convert_output, image_count):
    model, images, labels = build_linear_case(image_count=image_count, num_classes=2)
    result = attack(OutputConverter(model, convert_output), images, labels)
    assert is_adversarial(model, result, labels, targeted=False).all()
    torch.testing.assert_close(result, attack(model, images, labels), atol=5e-3, rtol=0)


def test_logits_that_sum_to_one_are_not_read_as_probabilities(attack):
    model, images, _ = build_linear_case(image_count=1, num_classes=2)
    model[1].bias += torch.tensor([0.3, 0.7]) - model(images)[0]
    shifted_model, labels = OutputConverter(model, lambda logits: logits + 5), torch.tensor([1])
    torch.testing.assert_close(attack(model, images, labels), attack(shifted_model, images, labels), atol=5e-3, rtol=0)


def test_single_logit_in_the_unit_range_is_not_read_as_a_probability(attack):
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 1)).requires_grad_(False)
    model[1].weight.fill_(1)
    model[1].bias.fill_(-1.75)
    result = attack(model, torch.full((1, 1, 2, 2), 0.5), torch.tensor([1]))  # The clean logit is 0.25.
    assert model(result) < 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("convert_model", [False, True])
def test_half_precision_result_is_adversarial(attack, dtype, convert_model):
    model, images, labels = build_linear_case()
    model_dtype = dtype if convert_model else torch.float32
    result = attack(model.to(model_dtype), images.to(dtype), labels)
    assert result.dtype == dtype
    assert is_adversarial(model, result.to(model_dtype), labels, targeted=False).all()
