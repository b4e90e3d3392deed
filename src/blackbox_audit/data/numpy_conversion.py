"""Conversion of tensors and array-like values to numeric NumPy arrays."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from blackbox_audit.errors import AuditError


def convert_to_numpy(values: Any, source_name: str) -> np.ndarray:
    """The result shares memory with `values` where possible."""
    try:
        if isinstance(values, Tensor):
            values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise AuditError(
            f"{source_name}: expected a tensor or NumPy array whose items have one size ({error})."
        ) from error
    if array.dtype.kind not in "buif":
        actual_type = "text" if array.dtype.kind in "US" else f"{array.dtype} values"
        raise AuditError(f"{source_name}: expected a numeric tensor or NumPy array, got {actual_type}.")
    return array
