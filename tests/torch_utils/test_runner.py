import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchvision.models import mobilenet_v2, resnet18

from blackbox_audit.torch_utils.batching import compute_batch_size, split_into_batches
from blackbox_audit.torch_utils.gradients import compute_logits
from blackbox_audit.torch_utils.runner import run_in_batches
from tests.attacks.cases import use_thread_count

IMAGES = torch.linspace(0, 1, 4 * 140 * 140).view(4, 1, 140, 140)  # one image per batch


@settings(derandomize=True, deadline=None, database=None)
@given(image_count=st.integers(0, 3000), size=st.integers(1, 300), device=st.sampled_from(["cpu", "cuda"]))
def test_batches_partition_the_images_evenly(image_count, size, device):
    images = torch.empty(image_count, 1, size, size, device="meta")
    batches = [range(image_count)[batch] for batch in split_into_batches(nn.Identity(), images, torch.device(device))]
    assert [index for batch in batches for index in batch] == list(range(image_count))
    assert all(0 < len(batch) <= len(batches[0]) + 1 for batch in batches)


@pytest.mark.parametrize(
    ("build_model", "image_size", "expected"), [(resnet18, 224, 8), (resnet18, 32, 114), (mobilenet_v2, 224, 5)]
)
def test_cpu_batch_size_of_stock_models(build_model, image_size, expected):
    with torch.device("meta"):
        model, images = build_model(), torch.empty(40 * expected, 3, image_size, image_size)
    assert split_into_batches(model, images, torch.device("cpu"))[0] == slice(0, expected)


class RandomizedModel(nn.Flatten):
    def forward(self, images):
        return super().forward(images + 1e-9 * torch.rand_like(images))


def build_hooked_model():
    model = nn.Flatten()
    model.register_forward_hook(lambda *_: None)
    return model


def build_model_with_closure():
    model = nn.Flatten()
    model.forward = lambda images: images.flatten(model.start_dim)
    return model


def build_uncopyable_model():
    model = nn.Flatten()
    model.lock = threading.Lock()
    return model


@pytest.mark.parametrize(
    ("build_model", "options", "expect_workers"),
    [
        (nn.Flatten, {}, True),
        (nn.Flatten, {"concurrent": False}, False),
        (nn.Flatten, {"gradients_per_image": 1}, False),
        (RandomizedModel, {}, False),
        (build_hooked_model, {}, False),
        (build_model_with_closure, {}, False),
        (build_uncopyable_model, {}, False),
    ],
)
def test_worker_threads_require_a_verified_copy(build_model, options, expect_workers):
    model, thread_states = build_model(), set()

    def record_thread_state(images):
        thread_states.add((threading.current_thread() is not threading.main_thread(), torch.get_num_threads()))
        return compute_logits(model, images).view_as(images)

    with use_thread_count(2):
        run_in_batches(record_thread_state, model, IMAGES, **{"concurrent": True, "gradients_per_image": 100} | options)
    assert thread_states == {(True, 1) if expect_workers else (False, 2)}


def test_model_that_is_not_thread_safe_is_never_shared_between_threads():
    barrier, worker_models = threading.Barrier(2, timeout=30), []

    class StatefulModel(nn.Module):
        def forward(self, images):
            self.features = images.flatten(1)
            if threading.current_thread() is not threading.main_thread():
                worker_models.append(self)
                barrier.wait()  # Both workers have now written `features`.
            return self.features

    model = StatefulModel()

    def evaluate_model(images):
        return compute_logits(model, images).view_as(images)

    with use_thread_count(2):
        result = run_in_batches(evaluate_model, model, IMAGES, concurrent=True, gradients_per_image=100)
    assert torch.equal(result, IMAGES)
    assert len(set(worker_models) - {model}) == 2


def test_worker_exception_propagates_and_state_is_restored():
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Flatten())

    def raise_error(images):
        raise ZeroDivisionError

    with use_thread_count(2):
        with pytest.raises(ZeroDivisionError):
            run_in_batches(raise_error, model, IMAGES, concurrent=True, gradients_per_image=100)
        new_thread_counts = []
        thread = threading.Thread(target=lambda: new_thread_counts.append(torch.get_num_threads()))
        thread.start()
        thread.join()
        assert [torch.get_num_threads(), *new_thread_counts] == [2, 2]
    assert model.training
    assert model[0].weight.requires_grad


@pytest.mark.parametrize(("image_size", "expected"), [(32, 682), (836, 1), (1024, 1)])
def test_batch_has_at_least_one_image_beyond_the_element_limit(image_size, expected):
    assert compute_batch_size(2**21, torch.empty(0, 3, image_size, image_size)) == expected
