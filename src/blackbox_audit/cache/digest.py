"""The hashes of the values in a cache key."""

import hashlib
import json
from typing import Any

from pydantic import BaseModel
from torch import Tensor, nn


class _MissingDigestError(Exception):
    """An argument's `digest` is None, as for a custom defense that is not cached."""


def compute_digest(value: Any) -> str | None:
    """Hash JSON values, configs, tensors and objects with a `digest`. Return None if any such `digest` is None."""

    def serialize_item(item: Any) -> Any:
        if isinstance(item, BaseModel):
            return item.model_dump(mode="json")
        if isinstance(item, Tensor):
            return compute_tensor_digest(item)
        if item.digest is None:
            raise _MissingDigestError
        return item.digest

    try:
        return hashlib.sha256(json.dumps(value, default=serialize_item, sort_keys=True).encode()).hexdigest()[:32]
    except _MissingDigestError:
        return None


def compute_tensor_digest(*tensors: Tensor) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()


def compute_module_digest(module: nn.Module) -> str:
    return compute_tensor_digest(*(tensor.float() for tensor in (*module.parameters(), *module.buffers())))
