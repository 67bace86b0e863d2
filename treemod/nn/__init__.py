"""Layers. Channels come last, the first argument is the output width, and any batch axes work."""

from treemod.nn.attention import MultiHeadAttention
from treemod.nn.conv import Conv, ConvTranspose
from treemod.nn.dropout import Dropout
from treemod.nn.embed import Embed
from treemod.nn.foreign import Foreign
from treemod.nn.linear import Linear
from treemod.nn.lora import LoRA
from treemod.nn.mlp import MLP
from treemod.nn.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from treemod.nn.parametrized import Parametrized
from treemod.nn.pooling import AvgPool, Flatten, MaxPool
from treemod.nn.recurrent import GRU, LSTM
from treemod.nn.remat import Remat
from treemod.nn.sequential import Lambda, Sequential
from treemod.nn.stacks import Scan, Stack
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
    "RMSNorm",
    "Remat",
    "Scan",
    "Sequential",
    "SpectralNorm",
    "Stack",
    "Tied",
    "WeightNorm",
]
