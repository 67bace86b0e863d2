"""The training benchmark's models in treemod."""

import functools

import jax

import treemod as tm
from examples.resnet import ResNet
from tests.benchmarks.workloads import cross_entropy
from treemod import nn

linear = functools.partial(nn.Linear, use_bias=False)


class Block(tm.Module):
    def __init__(self, norm, attention, mlp):
        self.norm1, self.attention, self.norm2, self.mlp = norm(), attention, norm(), mlp

    def __call__(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Gated(tm.Module):
    def __init__(self, width, hidden):
        self.gate, self.up, self.down = map(linear, (hidden, hidden, width))

    def __call__(self, x):
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))


def transformer(words, width, heads, depth):
    def block():
        attention = nn.MultiHeadAttention(width, heads, causal=True)
        return Block(nn.LayerNorm, attention, nn.MLP([4 * width, width], jax.nn.gelu))

    blocks = (block() for _ in range(depth))
    return nn.Sequential(nn.Embed(words, width), *blocks, nn.LayerNorm(), nn.Linear(words))


def llama(words, width, heads, kv_heads, hidden, depth):
    def block():
        attention = nn.MultiHeadAttention(
            width, heads, num_kv_heads=kv_heads, causal=True, rotary=True, use_bias=False
        )
        return Block(nn.RMSNorm, attention, Gated(width, hidden))

    blocks = (block() for _ in range(depth))
    return nn.Sequential(nn.Embed(words, width), *blocks, nn.RMSNorm(), linear(words))


def cnn(widths, classes):
    stages = (nn.Sequential(nn.Conv(n, (3, 3)), nn.BatchNorm(), jax.nn.relu) for n in widths)
    return nn.Sequential(*stages, lambda x: x.mean((1, 2)), nn.Linear(classes))


def lstm(words, width):
    return nn.Sequential(nn.Embed(words, width), nn.LSTM(width), nn.Linear(words))


def resnet50(classes):
    return ResNet(classes)


def trainer(row, tx, x):
    def init():
        model = globals()[row.model](**row.sizes).setup_mixed_precision(row.bfloat16).init(0, x)
        return model, tm.Optimizer(tx).init(model)

    def step(model, opt, x, labels):
        (loss, model), grads = tm.value_and_grad(cross_entropy, has_aux=True)(model, x, labels)
        return *opt.update(grads, model), loss

    return init, step
