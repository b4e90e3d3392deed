from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from blackbox_audit.constants import NULL
from blackbox_audit.errors import AuditError
from blackbox_audit.torch_utils.model_outputs import ScoreFormat, extract_labels, extract_logits

LOGITS = torch.tensor([[2.0, -1, 0], [0, 1, 3], [-2, 4, 1], [1, 0, -3]])
LABELS = [0, 2, 1, 0]
BINARY_LOGITS = torch.tensor([-3, 0.25, 2, -0.5, 0.75, -1, 1, 6])
BINARY_LABELS = [0, 1, 1, 0, 1, 0, 1, 1]
DIFFERENTIABLE_FORMATS = {
    "tensor": lambda logits: logits,
    "tuple": lambda logits: (logits, torch.ones(len(logits), 7)),
    "tuple with loss": lambda logits: (logits.sum(), logits),
    "list of outputs": lambda logits: [logits],
    "list of rows": list,
    "named tuple": lambda logits: namedtuple("Output", "auxiliary logits")(-logits, logits),
    "object": lambda logits: SimpleNamespace(logits=logits),
    "dict": lambda logits: {"features": -logits, "logits": logits},
    "dict with one key": lambda logits: {"out": logits},
    "probabilities": lambda logits: logits.softmax(1),
    "log-probabilities": lambda logits: logits.log_softmax(1),
    "squeezed": torch.squeeze,
    "unflattened": lambda logits: logits[:, :, None, None],
    "float16": lambda logits: logits.half(),
    "bfloat16": lambda logits: logits.bfloat16(),
}
LABEL_ONLY_FORMATS = {
    "array": lambda logits: logits.numpy(),
    "nested list": lambda logits: logits.tolist(),
    "list of arrays": lambda logits: list(logits.numpy()),
    "features first": lambda logits: (torch.ones(len(logits), 7), logits),
    "labels": lambda logits: logits.argmax(1),
    "squeezed labels": lambda logits: logits.argmax(1).squeeze(),
    "float label column": lambda logits: logits.argmax(1, keepdim=True).float(),
    "label tuple": lambda logits: tuple(logits.argmax(1).tolist()),
    "labels and confidences": lambda logits: (logits.argmax(1), logits.amax(1)),
    "max result": lambda logits: logits.max(1),
    "one-hot": lambda logits: np.eye(3, dtype=int)[logits.argmax(1).numpy()],
}


@pytest.mark.parametrize("batch_size", [1, 2, 3, 4])
def test_every_format_yields_the_same_labels(batch_size):
    for name, convert in (DIFFERENTIABLE_FORMATS | LABEL_ONLY_FORMATS).items():
        assert (
            extract_labels(convert(LOGITS[:batch_size]), batch_size, 3, ScoreFormat()).tolist() == LABELS[:batch_size]
        ), name


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("name", DIFFERENTIABLE_FORMATS)
def test_every_format_yields_the_same_logit_differences_and_gradient(name, batch_size):
    leaf_logits = LOGITS[:batch_size].clone().requires_grad_()
    logits = extract_logits(DIFFERENTIABLE_FORMATS[name](leaf_logits), batch_size, ScoreFormat())
    torch.testing.assert_close(logits - logits[:, :1], leaf_logits - leaf_logits[:, :1])
    (logits[:, 1] - logits[:, 0]).sum().backward()
    torch.testing.assert_close(leaf_logits.grad, torch.tensor([-1.0, 1, 0]).expand(batch_size, 3))


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("activation", [torch.clone, torch.sigmoid])
def test_single_score_yields_two_classes_at_every_batch_size(activation, shape):
    scores, score_format = activation(BINARY_LOGITS).view(shape), ScoreFormat()
    logits = extract_logits(scores, 8, ScoreFormat())
    torch.testing.assert_close(logits[:, 1] - logits[:, 0], BINARY_LOGITS, atol=1e-4, rtol=0)
    assert extract_labels(scores, 8, 2, score_format).tolist() == BINARY_LABELS
    assert [extract_labels(score, 1, 2, score_format).item() for score in scores] == BINARY_LABELS


def test_binary_float_labels_are_not_thresholded():
    assert extract_labels(np.array([1.0, NULL, 0]), 3, 2, ScoreFormat()).tolist() == [1, NULL, 0]


def test_ambiguous_single_score_raises():
    with pytest.raises(AuditError, match="a logit or a probability: the first batch has only 1"):
        extract_labels([0.3], 1, 2, ScoreFormat())
    score_format = ScoreFormat()
    extract_labels(BINARY_LOGITS.sigmoid(), 8, 2, score_format)
    with pytest.raises(AuditError, match=r"a logit or a probability: earlier scores .* one is -0.2"):
        extract_labels([-0.2], 1, 2, score_format)


def test_all_zero_row_is_the_null_label():
    assert extract_labels(np.array([[0.0, 0, 0], [1, 0, 0], [0, -1, -1]]), 3, 3, ScoreFormat()).tolist() == [NULL, 0, 0]


def test_labels_do_not_alias_the_output_buffer():
    buffer = torch.tensor([1, 2])
    labels = extract_labels(buffer, 2, 3, ScoreFormat())
    buffer.zero_()
    assert labels.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (None, "not None"),
        (["cat", "dog"], "one class index for each image"),
        ({"first": 1, "second": 2}, r"keys are \['first', 'second'\]"),
        (torch.zeros(3), r"for 2 images it returned the shape \(3,\)"),
        (torch.zeros(2, 3, 3), r"shape \(2, 3, 3\)"),
        (torch.tensor([[2, 0, 1], [0, 1, 2]]), r"shape \(2, 3\)"),
        (torch.ones(2, 5), "5 scores for each image, and the data has 3 classes"),
        (torch.full((2, 3), torch.nan), "NaN"),
    ],
)
def test_invalid_output_raises_with_the_cause(output, message):
    with pytest.raises(AuditError, match=message):
        extract_labels(output, 2, 3, ScoreFormat())


def test_integer_output_has_no_logits():
    with pytest.raises(AuditError, match="floating-point logits"):
        extract_logits(torch.tensor([0, 1]), 2, ScoreFormat())
