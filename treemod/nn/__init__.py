"""Layers. Channels come last, the first argument is the output width, and any batch axes work."""

from treemod.nn.dropout import Dropout
from treemod.nn.linear import Linear
from treemod.nn.sequential import Lambda, Sequential
from treemod.nn.wrappers import Remat, Scan, Tied

__all__ = ["Dropout", "Lambda", "Linear", "Remat", "Scan", "Sequential", "Tied"]
