"""Layers. Channels come last, the first argument is the output width, and any batch axes work."""

import typing

from treemod.nn.attention import MultiHeadAttention
from treemod.nn.conv import Conv, ConvTranspose
from treemod.nn.dropout import Dropout
from treemod.nn.embed import Embed
from treemod.nn.linear import MLP, Linear
from treemod.nn.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from treemod.nn.quantized import Quantized
from treemod.nn.remat import Remat
from treemod.nn.sequential import Lambda, Sequential
from treemod.nn.stacks import Scan, Stack
from treemod.on_use import load_on_use

if typing.TYPE_CHECKING:
    from treemod.nn.foreign import Foreign
    from treemod.nn.lora import LoRA
    from treemod.nn.parametrized import Parametrized
    from treemod.nn.pooling import AvgPool, Flatten, MaxPool
    from treemod.nn.recurrent import GRU, LSTM
    from treemod.nn.tied import Tied
    from treemod.nn.weight_norms import SpectralNorm, WeightNorm

__all__ = [
    "GRU",
    "LSTM",
    "MLP",
    "AvgPool",
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "Dropout",
    "Embed",
    "Flatten",
    "Foreign",
    "GroupNorm",
    "Lambda",
    "LayerNorm",
    "Linear",
    "LoRA",
    "MaxPool",
    "MultiHeadAttention",
    "Parametrized",
    "Quantized",
    "RMSNorm",
    "Remat",
    "Scan",
    "Sequential",
    "SpectralNorm",
    "Stack",
    "Tied",
    "WeightNorm",
]

_ON_USE = {
    "AvgPool": "pooling",
    "Flatten": "pooling",
    "Foreign": "foreign",
    "GRU": "recurrent",
    "LSTM": "recurrent",
    "LoRA": "lora",
    "MaxPool": "pooling",
    "Parametrized": "parametrized",
    "SpectralNorm": "weight_norms",
    "Tied": "tied",
    "WeightNorm": "weight_norms",
}
load_on_use(globals(), _ON_USE)
