"""The training benchmark's models in Equinox, which takes one example with its channels first."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from equinox import nn

from tests.benchmarks.training_flax import cross_entropy, rotate


def make(layer, *sizes, **options):
    return layer(*sizes, **options, key=jax.random.key(0))


linear = functools.partial(make, nn.Linear, use_bias=False)
relu = nn.Lambda(jax.nn.relu)


class Each(eqx.Module):
    """A layer that is applied to each token."""

    layer: eqx.Module

    def __call__(self, x, key=None):
        return jax.vmap(self.layer)(x)


class Residual(eqx.Module):
    norm: eqx.Module
    layer: eqx.Module

    def __call__(self, x, key=None):
        return x + self.layer(jax.vmap(self.norm)(x))


class Causal(eqx.Module):
    attention: nn.MultiheadAttention

    def __call__(self, x):
        return self.attention(x, x, x, mask=jnp.tri(len(x), dtype=bool))


class Grouped(eqx.Module):
    projections: list
    depth: int = eqx.field(static=True)

    def __call__(self, x):
        *inputs, out = map(jax.vmap, self.projections)
        q, k, v = (project(x).reshape(len(x), -1, self.depth) for project in inputs)
        y = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        return out(y.reshape(x.shape))


class Gated(eqx.Module):
    gate: nn.Linear
    up: nn.Linear
    down: nn.Linear

    def __call__(self, x):
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))


class Recurrent(eqx.Module):
    cell: nn.LSTMCell

    def __call__(self, xs, key=None):
        def step(carry, x):
            h, c = self.cell(x, carry)
            return (h, c), h

        return jax.lax.scan(step, (jnp.zeros(self.cell.hidden_size),) * 2, xs)[1]


class Bottleneck(nn.StatefulLayer):
    path: nn.Sequential
    shortcut: nn.Sequential

    def __call__(self, x, state, key=None):
        y, state = self.path(x, state)
        x, state = self.shortcut(x, state)
        return jax.nn.relu(x + y), state


def language_model(words, width, layers, head):
    return nn.Sequential([Each(make(nn.Embedding, words, width)), *layers, *map(Each, head)])


def transformer(words, width, heads, depth):
    biases, layers = {f"use_{name}_bias": True for name in ("query", "key", "value", "output")}, []
    for _ in range(depth):
        attention = Causal(make(nn.MultiheadAttention, heads, width, **biases))
        mlp = Each(make(nn.MLP, width, width, 4 * width, 1, jax.nn.gelu))
        layers += [Residual(nn.LayerNorm(width), layer) for layer in (attention, mlp)]
    head = nn.LayerNorm(width), make(nn.Linear, width, words)
    return language_model(words, width, layers, head)


def llama(words, width, heads, kv_heads, hidden, depth):
    norm, layers = functools.partial(nn.RMSNorm, width, use_bias=False), []
    narrow = width // heads * kv_heads
    for _ in range(depth):
        attention = Grouped(
            [linear(width, n) for n in (width, narrow, narrow, width)], width // heads
        )
        mlp = Each(Gated(linear(width, hidden), linear(width, hidden), linear(hidden, width)))
        layers += [Residual(norm(), layer) for layer in (attention, mlp)]
    return language_model(words, width, layers, (norm(), linear(width, words)))


def lstm(words, width):
    layer = Recurrent(make(nn.LSTMCell, width, width))
    return language_model(words, width, [layer], [make(nn.Linear, width, words)])


def conv_norm(before, width, size, stride=1, bias=False):
    conv = make(nn.Conv2d, before, width, size, stride, size // 2, use_bias=bias)
    return [conv, nn.BatchNorm(width, "batch", mode="batch")]


def classifier(layers, width, classes):
    first, mean = nn.Lambda(lambda x: x.transpose(2, 0, 1)), nn.Lambda(lambda x: x.mean((1, 2)))
    return nn.Sequential([first, *layers, mean, make(nn.Linear, width, classes)])


def cnn(widths, classes):
    layers = []
    for before, width in zip((3, *widths), widths, strict=False):
        layers += [*conv_norm(before, width, 3, bias=True), relu]
    return classifier(layers, widths[-1], classes)


def resnet50(classes):
    before, layers = 64, [*conv_norm(3, 64, 7, 2), relu, nn.MaxPool2d(3, 2, 1)]
    for stage, depth in enumerate((3, 4, 6, 3)):
        for block in range(depth):
            width, stride = 64 * 2**stage, 2 if stage and not block else 1
            path = [*conv_norm(before, width, 1), relu, *conv_norm(width, width, 3, stride), relu]
            path += conv_norm(width, 4 * width, 1)
            shortcut = [] if block else conv_norm(before, 4 * width, 1, stride)
            layers.append(Bottleneck(nn.Sequential(path), nn.Sequential(shortcut)))
            before = 4 * width
    return classifier(layers, before, classes)


def trainer(row, tx, x):
    build = functools.partial(nn.make_with_state(globals()[row.model]), **row.sizes)
    static = None

    def init():
        nonlocal static
        model, state = build()
        params, static = eqx.partition(model, eqx.is_inexact_array)
        return (params, state), tx.init(params)

    def loss_of(params, state, x, labels):
        if row.bfloat16:
            params = jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), params)
        model = jax.vmap(eqx.combine(params, static), (0, None), (0, None), axis_name="batch")
        logits, state = model(x, state)
        return cross_entropy(logits, labels), state

    def step(variables, opt, x, labels):
        (loss, state), grads = jax.value_and_grad(loss_of, has_aux=True)(*variables, x, labels)
        updates, opt = tx.update(grads, opt, variables[0])
        return (eqx.apply_updates(variables[0], updates), state), opt, loss

    return init, step
