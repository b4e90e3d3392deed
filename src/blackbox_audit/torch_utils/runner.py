"""Batched, multithreaded execution of an attack on a frozen model."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue

import torch
from torch import Tensor, nn

from blackbox_audit.torch_utils.batching import split_into_batches
from blackbox_audit.torch_utils.freezing import freeze_models
from blackbox_audit.torch_utils.gradients import bind_model
from blackbox_audit.torch_utils.kernels import KernelCache
from blackbox_audit.torch_utils.model_copies import create_optimized_copies
from blackbox_audit.torch_utils.model_outputs import ScoreFormat

ProgressCallback = Callable[[float], object]
"""Called with the number of images just finished, which may be a fraction."""

# Preparing and verifying a copy costs as much as 10 to 60 single-image gradients.
_MIN_GRADIENTS_FOR_COPY = 200


def run_in_batches(
    attack: Callable[..., Tensor],
    model: nn.Module,
    images: Tensor,
    *per_image: Tensor,
    progress: ProgressCallback | None = None,
    out: Tensor | None = None,
    concurrent: bool = False,
    gradients_per_image: int = 1,
) -> Tensor:
    """Freeze `model`, call `attack(images, *per_image)` on each batch, and gather a tensor like `images`.

    Batches are on the model's device, with images in at least float32. `out` receives the result, and may be one of
    `per_image`. `attack` must not write to its arguments, and must evaluate `model` through `compute_logits`, which
    uses a private optimized copy if `gradients_per_image` is large enough to amortize it; 0 selects the original.

    With `concurrent`, batches run in parallel on a CPU, each thread with its own copy, so the calls of `attack` must
    share no mutable state, such as a generator. The original model is only ever called from the calling thread.
    """
    device = next(model.parameters(), images).device
    dtype = torch.promote_types(images.dtype, torch.float32)
    autocast_state = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
    kernel_cache, score_format = KernelCache(), ScoreFormat()
    available_models: SimpleQueue[nn.Module] = SimpleQueue()

    def attack_batch(batch: slice) -> int:
        # Copies, because autograd cannot save tensors that were created in inference mode.
        batch_images = images[batch].detach().to(device, dtype, copy=True)
        batch_arguments = [tensor[batch].to(device, copy=True) for tensor in per_image]
        worker_model = available_models.get()
        try:
            # Autocast is thread-local. Its cache would retain every step's images until the context exits.
            with (
                torch.autocast(device.type, *autocast_state, cache_enabled=False),
                bind_model(model, worker_model, score_format, kernel_cache),
            ):
                result[batch] = attack(batch_images, *batch_arguments)
        finally:
            available_models.put(worker_model)
        return len(batch_images)

    batches = split_into_batches(model, images, device)
    with freeze_models(model):
        result = torch.empty_like(images) if out is None else out
        worker_models = [model]
        if device.type == "cpu" and len(images) * gradients_per_image >= _MIN_GRADIENTS_FOR_COPY:
            copy_count = min(len(batches), torch.get_num_threads()) if concurrent else 1
            worker_models = create_optimized_copies(model, images, kernel_cache, copy_count) or worker_models
        for worker_model in worker_models:
            available_models.put(worker_model)
        with _create_thread_pool(len(worker_models)) as map_over_workers:
            for image_count in map_over_workers(attack_batch, batches):
                if progress:
                    progress(image_count)
    return result


@contextmanager
def _create_thread_pool(worker_count: int) -> Iterator[Callable]:
    """Yield a `map` over `worker_count` threads, among which torch's intra-op threads are divided.

    Batches on separate cores need no synchronization, whereas intra-op threads reach a barrier after every operation.
    """
    if worker_count <= 1:
        yield map
        return
    thread_count = torch.get_num_threads()
    pool = ThreadPoolExecutor(worker_count, initializer=torch.set_num_threads, initargs=(thread_count // worker_count,))
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)
