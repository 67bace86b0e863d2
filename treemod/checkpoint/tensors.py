"""Read PyTorch's tensors. Whoever has one has imported torch, so this file only looks it up."""

import sys
from typing import Any

import numpy as np

from treemod.checkpoint.format import HostArray


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def in_numpy(tensor: Any) -> HostArray:
    """The values in the same dtype. They may share the tensor's memory."""
    tensor, dtype = tensor.detach().to_dense(), np.dtype(dtype_name(tensor))
    if tensor.is_floating_point() and dtype.itemsize <= 2:  # PyTorch gives NumPy no bfloat16
        bits = getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}")
        tensor = tensor.resolve_neg().view(bits)
    return tensor.numpy(force=True).view(dtype)
