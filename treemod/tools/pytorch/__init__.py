"""PyTorch's names and layouts, both ways, worked out from the type of each layer."""

from treemod.tools.pytorch.reading import from_torch
from treemod.tools.pytorch.writing import to_torch

__all__ = ["from_torch", "to_torch"]
