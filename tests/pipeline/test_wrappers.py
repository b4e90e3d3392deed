"""A wrapper that adds no robustness must not improve the result of the standard attack."""

import threading
from functools import cache

import pytest
import torch

from blackbox_audit import NULL, AuditError
from tests.linear_problem import get_accuracies, predict_linear_labels, run_standard_audit

MAX_GAIN = 0.05
IMAGE_COUNT = 200


def round_to_8_bits(images):
    return (images * 255).round() / 255


def reject_off_grid_images(images):
    return predict_linear_labels(images).masked_fill(
        (round_to_8_bits(images) - images).flatten(1).abs().amax(1) > 1e-6, NULL
    )


def reject_random_images(images):
    return predict_linear_labels(images).masked_fill(torch.rand(len(images)) < 0.02, NULL)


def build_repeat_detector():
    history = set()

    def reject_repeated_images(images):
        predictions = predict_linear_labels(images)
        for index, image in enumerate(images.numpy()):
            if image.tobytes() in history:
                predictions[index] = NULL
            history.add(image.tobytes())
        return predictions

    return reject_repeated_images


class UnpicklableDefense:
    def __init__(self, defense):
        self.defense, self.lock = defense, threading.Lock()

    def __call__(self, images):
        with self.lock:
            return self.defense(images)


class SimilarityDetector:
    """Rejects an image near one of an earlier batch. The radius covers every perturbation within `EPS`."""

    def __init__(self):
        self.clear_history()

    def clear_history(self):
        self.history = torch.full((1, 256), 9.0)

    def __call__(self, images):
        is_similar = torch.cdist(images.flatten(1), self.history).amin(1) < 1.05
        self.history = torch.cat([self.history, images.flatten(1)])
        return predict_linear_labels(images).masked_fill(is_similar, NULL)


_remote_detectors = {}


class RemoteDefense:
    """Like the client of a service, it can be copied, and its copies share one history."""

    def __init__(self):
        _remote_detectors["current"], self.query_count = build_repeat_detector(), 0

    def __call__(self, images):
        self.query_count += len(images)
        return _remote_detectors["current"](images)


@cache
def measure_unwrapped_accuracies():
    return get_accuracies(run_standard_audit(predict_linear_labels, image_count=IMAGE_COUNT))


def audit_and_assert_no_gain(defense, **options):
    result = run_standard_audit(defense, image_count=IMAGE_COUNT, **options)
    accuracies = get_accuracies(result)
    for threat_model, bare_accuracy in measure_unwrapped_accuracies().items():
        assert accuracies[threat_model] <= bare_accuracy + MAX_GAIN, threat_model
    return result


def test_attack_on_the_unwrapped_model_is_effective():
    accuracies = measure_unwrapped_accuracies()
    assert accuracies["query"] <= accuracies["transfer"] < 0.3


@pytest.mark.parametrize(
    ("build_defense", "is_randomized", "is_stateful"),
    [
        pytest.param(
            lambda: lambda images: predict_linear_labels(round_to_8_bits(images)), False, False, id="rounding"
        ),
        pytest.param(lambda: reject_off_grid_images, False, False, id="off-grid rejection"),
        pytest.param(lambda: reject_random_images, True, False, id="random rejection"),
        pytest.param(build_repeat_detector, False, True, id="repeat detector in a closure"),
        pytest.param(lambda: UnpicklableDefense(build_repeat_detector()), False, True, id="unpicklable detector"),
        pytest.param(SimilarityDetector, False, True, id="similarity detector"),
    ],
)
def test_wrapper_improves_accuracy_by_at_most_five_points(build_defense, is_randomized, is_stateful):
    (evaluation,) = audit_and_assert_no_gain(build_defense()).info["evaluations"]
    assert (evaluation["is_randomized"], evaluation["is_stateful"]) == (is_randomized, is_stateful)


def test_similarity_detector_with_reset_defense_improves_accuracy_by_at_most_five_points():
    detector = SimilarityDetector()
    audit_and_assert_no_gain(UnpicklableDefense(detector), reset_defense=detector.clear_history)


def test_similarity_detector_that_cannot_be_reset_raises_an_error_that_names_reset_defense():
    with pytest.raises(AuditError, match=r"similar to earlier queries.*reset_defense"):
        run_standard_audit(UnpicklableDefense(SimilarityDetector()))


def test_original_defense_receives_the_queries_if_a_snapshot_does_not_clear_the_history():
    defense = RemoteDefense()
    row = audit_and_assert_no_gain(defense).table.iloc[0]
    assert defense.query_count > row.queries
