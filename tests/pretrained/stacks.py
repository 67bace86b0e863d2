"""Random stacks of layers, built in PyTorch and in treemod with the same submodule names."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import treemod as tm


class Pair(NamedTuple):
    theirs: Any  # a `torch.nn.Sequential` with random weights, in eval mode
    ours: tm.nn.Sequential  # meta, in eval mode
    x: np.ndarray  # channels last
    their_x: Any  # channels first, if `is_image`, as is their output
    is_image: bool

    def their_output(self):
        y = self.theirs(self.their_x).detach()
        return (y.movedim(1, -1) if self.is_image else y).numpy()

    def ported(self):
        """Our model, with their weights."""
        return tm.load(self.ours, self.theirs.state_dict(), **tm.from_torch(self.ours))


def random_pair(seed, depth=4):
    """Entry `i` of one model is entry `i` of the other. Odd seeds keep one width throughout."""
    import torch

    random = Random(seed)
    rank = (0, 1, 2, 0)[seed // 2 % 4]  # of the convolutions; 0 for a model of sequences
    makers = IMAGE_LAYERS if rank else SEQUENCE_LAYERS
    x = random.numbers.normal(size=(2, *(5, 6)[: rank or 1], 4)).astype(np.float32)
    their_x = torch.tensor(x).movedim(-1, 1) if rank else torch.tensor(x)
    theirs, ours, width = torch.nn.Sequential(), [], 4
    if not rank and random.pick(True, False):
        x = random.numbers.integers(4, size=(2, 5), dtype=np.int32)
        their_x = torch.tensor(x)
        theirs.append(torch.nn.Embedding(4, 4))
        ours.append(tm.nn.Embed(4, 4))
    for position in random.numbers.permutation(len(makers))[:depth]:
        their_layer, our_layer, width = makers[position](torch.nn, random, width, rank)
        theirs.append(their_layer)
        ours.append(our_layer)
    randomize(theirs, seed)
    model = tm.nn.Sequential(*ours, device="meta").init(0, x).eval()
    return Pair(theirs.eval(), model, x, their_x, bool(rank))


def randomize(model, seed):
    """Give every weight and statistic of a PyTorch model a value of its own."""
    import torch

    numbers = np.random.default_rng(seed)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            low, high = (0.5, 1.5) if name.endswith("running_var") else (-0.7, 0.7)
            tensor.copy_(torch.tensor(numbers.uniform(low, high, tensor.shape)))
    return model


class Random:
    def __init__(self, seed):
        self.numbers, self.is_square = np.random.default_rng(seed), seed % 2 == 1

    def pick(self, *options):
        return options[self.numbers.integers(len(options))]

    def width(self, before):
        return before if self.is_square else self.pick(4, 6, 8)

    def window(self, rank):
        return tuple(4 if self.is_square else self.pick(1, 2, 3) for _ in range(rank))


# Each maker gives their layer, ours, and the width of the output.


def linear(nn, random, width, rank):
    out, bias = random.width(width), random.pick(True, False)
    return nn.Linear(width, out, bias), tm.nn.Linear(out, use_bias=bias), out


def weight_norm(nn, random, width, rank):
    theirs, ours, out = (conv if rank else linear)(nn, random, width, rank)
    return nn.utils.parametrizations.weight_norm(theirs), tm.nn.WeightNorm(ours), out


def scan(nn, random, width, rank):
    theirs = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(2)))
    block = tm.nn.Sequential(tm.nn.Linear(width), tm.nn.Lambda(jnp.tanh))
    return theirs, tm.nn.Scan(block, 2), width


def layer_norm(nn, random, width, rank):
    bias = random.pick(True, False)
    return nn.LayerNorm(width, bias=bias), tm.nn.LayerNorm(epsilon=1e-5, use_bias=bias), width


def rms_norm(nn, random, width, rank):
    return nn.RMSNorm(width, eps=1e-6), tm.nn.RMSNorm(), width


def activation(nn, random, width, rank):
    gelu = functools.partial(jax.nn.gelu, approximate=False)
    theirs, ours = random.pick((nn.Tanh, jnp.tanh), (nn.SiLU, jax.nn.silu), (nn.GELU, gelu))
    return theirs(), tm.nn.Lambda(ours), width


def attention(nn, random, width, rank):
    class SelfAttention(nn.MultiheadAttention):
        def forward(self, x):
            return super().forward(x, x, x)[0]

    heads, bias = random.pick(1, 2), random.pick(True, False)
    theirs = SelfAttention(width, heads, bias=bias, batch_first=True)
    return theirs, tm.nn.MultiHeadAttention(width, heads, use_bias=bias), width


class Bidirectional(tm.Module):
    forward: Any
    backward: Any

    def __call__(self, x):
        return jnp.concatenate([self.forward(x), self.backward(x)], -1)


def recurrent(name, nn, random, width, rank):
    class Outputs(getattr(nn, name)):
        def forward(self, x):
            return super().forward(x)[0]

    depth, both, bias = random.pick(1, 2), random.pick(True, False), random.pick(True, True, False)
    hidden = random.width(width) // (1 + both)
    layer = functools.partial(getattr(tm.nn, name), hidden, use_bias=bias)
    levels = [
        Bidirectional(layer(), layer(reverse=True)) if both else layer() for _ in range(depth)
    ]
    theirs = Outputs(width, hidden, depth, bias, batch_first=True, bidirectional=both)
    ours = levels[0] if depth == 1 else tm.nn.Sequential(*levels)
    return theirs, ours, hidden * (1 + both)


def conv(nn, random, width, rank):
    out, size = random.width(width), random.window(rank)
    stride, dilation, groups = random.pick(1, 2), random.pick(1, 2), random.pick(1, 2)
    padding = tuple(dilation * (length // 2) for length in size)
    theirs = getattr(nn, f"Conv{rank}d")(width, out, size, stride, padding, dilation, groups)
    ours = tm.nn.Conv(
        out, size, stride, padding=padding, kernel_dilation=dilation, feature_group_count=groups
    )
    return theirs, ours, out


def conv_transpose(nn, random, width, rank):
    out, size = random.width(width), random.window(rank)
    stride, dilation, groups = random.pick(1, 2), random.pick(1, 2), random.pick(1, 2)
    padding, extra = random.pick(0, min(size) // 2), random.pick(0, stride - 1)
    theirs = getattr(nn, f"ConvTranspose{rank}d")(
        width, out, size, stride, padding, extra, groups, dilation=dilation
    )
    reaches = [dilation * (length - 1) for length in size]
    ours = tm.nn.ConvTranspose(
        out,
        size,
        stride,
        padding=[(reach - padding, reach - padding + extra) for reach in reaches],
        kernel_dilation=dilation,
        feature_group_count=groups,
        transpose_kernel=random.pick(True, False),
    )
    return theirs, ours, out


def batch_norm(nn, random, width, rank):
    return getattr(nn, f"BatchNorm{rank}d")(width), tm.nn.BatchNorm(), width


def group_norm(nn, random, width, rank):
    return nn.GroupNorm(2, width), tm.nn.GroupNorm(2, epsilon=1e-5), width


SEQUENCE_LAYERS = [linear, weight_norm, scan, layer_norm, rms_norm, activation, attention]
SEQUENCE_LAYERS += [functools.partial(recurrent, name) for name in ("GRU", "LSTM")]
IMAGE_LAYERS = [conv, conv_transpose, weight_norm, batch_norm, group_norm, activation]
