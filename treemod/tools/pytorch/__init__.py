"""Convert weights from and to PyTorch's names and layouts, by the type of each layer.

`layers` and `parametrized` list the entries that PyTorch would have for a model, using the types in
`entries`. `reading` and `writing` both work from that one list, so they stay inverses.
"""

from treemod.tools.pytorch.reading import from_torch
from treemod.tools.pytorch.writing import to_torch

__all__ = ["from_torch", "to_torch"]
