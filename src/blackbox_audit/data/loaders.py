"""Deterministic iteration over a torch Dataset, or over the dataset of a DataLoader."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
    default_convert,
)

from blackbox_audit.data.items import LABEL_KEYS, Example, find_key, parse_item
from blackbox_audit.errors import AuditError

_BATCH_SIZE = 16


def list_item_indices(source: Any, source_name: str) -> Sequence[int] | None:
    """The dataset indices that `source` can yield, without shuffling or `drop_last`. None for an iterable dataset."""
    dataset = _get_dataset(source)
    if isinstance(dataset, Mapping):
        raise AuditError(f"{source_name}: expected one split, got a mapping with the keys {list(dataset)[:10]}.")
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        if not isinstance(dataset, Iterable):
            raise AuditError(
                f"{source_name}: expected a tensor, a NumPy array, a DataLoader, or a Dataset with __len__ or "
                f"__iter__, got {type(dataset).__name__}."
            )
        return None
    if not isinstance(source, DataLoader):
        return range(len(dataset))
    return _list_sampler_indices(source.sampler if source.batch_sampler is None else source.batch_sampler)


def iterate_examples(source: Any, item_indices: Sequence[int] | None, source_name: str) -> Iterator[Example]:
    """The examples at `item_indices`. A DataLoader's `collate_fn` is applied, because it may transform the images."""
    loader = source if isinstance(source, DataLoader) else None
    item_batches: Iterable[Sequence[Any]]
    if item_indices is None:
        # In this process: each worker would repeat an iterable dataset that does not shard itself.
        item_batches = batched(_get_dataset(source), _BATCH_SIZE)
    else:
        worker_options = ("num_workers", "worker_init_fn", "multiprocessing_context", "timeout") if loader else ()
        item_batches = DataLoader(
            _get_dataset(source),
            _BATCH_SIZE,
            sampler=item_indices,
            collate_fn=list,
            **{option: getattr(loader, option) for option in worker_options},
        )
    for items in item_batches:
        if loader is None or loader.collate_fn in (default_collate, default_convert):
            outputs, is_batch = items, False
        elif loader.batch_sampler is None:
            outputs, is_batch = [loader.collate_fn(item) for item in items], False
        else:
            outputs, is_batch = [loader.collate_fn(list(items))], True
        for output in outputs:
            yield from parse_item(output, source_name, is_batch)


def find_class_names(source: Any) -> list[str] | None:
    """torchvision's `classes`, or the names of a Hugging Face `ClassLabel`."""
    dataset = _get_dataset(source)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    if getattr(dataset, "target_transform", None) is not None:  # The labels may no longer index `classes`.
        return None
    class_names = getattr(dataset, "classes", None)
    features = getattr(dataset, "features", None)
    if class_names is None and isinstance(features, Mapping) and (label_key := find_key(features, LABEL_KEYS)):
        class_names = getattr(features[label_key], "names", None)
    if not isinstance(class_names, Iterable) or isinstance(class_names, Mapping | set):
        return None
    return [str(name[0] if isinstance(name, tuple) else name) for name in class_names]  # ImageNet lists synonyms.


def _get_dataset(source: Any) -> Any:
    return source.dataset if isinstance(source, DataLoader) else source


def _list_sampler_indices(sampler: Any) -> Sequence[int]:
    """The population of torch's random samplers is read from their attributes: one epoch may omit part of it."""
    if isinstance(sampler, BatchSampler):
        return _list_sampler_indices(sampler.sampler)
    if isinstance(sampler, RandomSampler):
        return range(len(sampler.data_source))
    if isinstance(sampler, DistributedSampler):
        return range(len(sampler.dataset))  # type: ignore[arg-type]
    if isinstance(sampler, WeightedRandomSampler):
        return sampler.weights.nonzero().flatten().tolist()
    if isinstance(sampler, SubsetRandomSampler):
        return [int(index) for index in sampler.indices]
    indices = [int(index) for entry in sampler for index in (entry if _is_index_batch(entry) else [entry])]
    return indices if isinstance(sampler, Sequence) else sorted(set(indices))


def _is_index_batch(entry: Any) -> bool:
    return isinstance(entry, Sequence) or getattr(entry, "ndim", 0) > 0
