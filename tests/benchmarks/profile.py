"""How far `tm.profile`'s shares are from those of timing each layer alone.

Each model is a chain of layers with work planted in one of them. Its error is that of the layer
whose share is furthest off, in points of the layers' total.
"""

import json
import os
import statistics
import sys
from unittest import mock

import jax
import jax.numpy as jnp

import treemod as tm
from tests.benchmarks.measure import call_of, race, race_in_new_processes
from tests.benchmarks.report import Result
from treemod import nn

IS_CPU = jax.default_backend() == "cpu"
ROWS, WIDTH = (1024, 256) if IS_CPU else (32768, 1024)
BATCH, LENGTH = (8, 128) if IS_CPU else (64, 512)
IMAGES = (8, 32, 32, 32) if IS_CPU else (128, 64, 64, 64)
CALLS = 1 if IS_CPU else 5  # queued together, so that a GPU does not wait for each dispatch


class MemoryBound(tm.Module):
    """Has no product, so a count of FLOPs takes it for free."""

    def __call__(self, x):
        for axis in (0, 1) * 4:
            x = jnp.tanh(x - x.mean(axis, keepdims=True))
        return x


def mlp(work=1):
    return nn.MLP([work * WIDTH, WIDTH])


def conv(size):
    return nn.Conv(IMAGES[-1], (size, size))


def models():
    """Each model's name, its layers and its input, and whether to train it."""
    rows = jax.random.normal(jax.random.key(0), (ROWS, WIDTH))
    tokens = rows.reshape(BATCH, LENGTH, WIDTH)
    images = jax.random.normal(jax.random.key(1), IMAGES)
    ids = jax.random.randint(jax.random.key(2), (BATCH, LENGTH), 0, 4 * WIDTH)
    yield "a layer with 4x the work", [mlp(), mlp(4), mlp()], rows, True
    yield "a layer with 10x the work", [mlp(), mlp(), mlp(10)], rows, True
    yield "that in inference", [mlp(10), mlp(), mlp()], rows, False
    yield "a memory-bound layer", [mlp(), MemoryBound(), mlp()], rows, True
    yield "a Scan of 4", [mlp(), nn.Scan(mlp(), 4), mlp()], rows, True
    yield "4x the work in a Scan", [nn.Scan(nn.Sequential(mlp(), mlp(4)), 3), mlp()], rows, True
    yield "Remat", [mlp(), nn.Remat(mlp(4)), mlp(4)], rows, True
    yield "a Stack of 4", [mlp(), mlp(), nn.Stack(mlp(), 4)], rows, True
    yield "convolutions", [conv(3), nn.GroupNorm(8), conv(5), conv(1)], images, True
    attention = nn.MultiHeadAttention(WIDTH, 8, causal=True)
    yield "attention", [nn.Embed(4 * WIDTH, WIDTH), nn.LayerNorm(), attention, mlp(4)], ids, True
    yield "an LSTM", [mlp(), nn.LSTM(WIDTH), mlp(4)], tokens, True
    steps = jax.random.normal(jax.random.key(4), (4, 500, 32))
    yield "500 small steps", [nn.LSTM(32), nn.MLP([1024, 32]), nn.GRU(32)], steps, True


@jax.jit
def infer(model, x):
    return model(x)


@jax.jit
def train(model, x):
    """As with a loss, the backward pass needs the output, so it cannot overlap the forward pass."""
    y, backward = jax.vjp(lambda model, x: model(x), model, x)
    return y, backward(y)


def parts(chain, x, path=""):
    """Each layer's path, the layer, its input, and how often it runs."""
    for index, layer in enumerate(chain):
        here = f"{path}{index}"
        if isinstance(layer, nn.Scan) and isinstance(layer.block, nn.Sequential):
            yield from ((*each[:3], len(layer)) for each in parts(layer[0], x, f"{here}.block."))
        else:
            yield here, layer, x, 1
        x = noise_like(jax.eval_shape(layer, x))


def noise_like(shape):
    return jax.random.normal(jax.random.key(3), shape.shape, shape.dtype)


def shares(times):
    return {path: 100 * time / sum(times.values()) for path, time in times.items()}


def compare(layers, x, is_training):
    """The layers' shares by the profile, and by timing each alone."""
    model, step = nn.Sequential(*layers).init(0, x), train if is_training else infer

    def alone(*arguments):
        return lambda: jax.block_until_ready([step(*arguments) for _ in range(CALLS)])

    found = list(parts(model, x))
    # Many rounds, since a share of the small steps can move by 20 points within a second.
    seconds = race({path: alone(layer, x) for path, layer, x, _ in found}, rounds=100)
    rows = tm.profile(step, model, x).rows
    profiled = {p: sum(r.share for r in rows if f"{r.path}.".startswith(f"{p}.")) for p in seconds}
    return shares(profiled), shares({path: times * seconds[path] for path, *_, times in found})


def print_errors():
    errors = {}
    for name, *model in models():
        profiled, alone = compare(*model)
        errors[name] = max(abs(profiled[path] - alone[path]) for path in alone)
        pairs = ", ".join(f"{profiled[path]:.0f} for {alone[path]:.0f}" for path in alone)
        print(f"     {name}: {errors[name]:.1f} points off ({pairs})", file=sys.stderr)
    print(json.dumps(errors))


def run():
    # By default glibc gives large arrays back to the system, and the page faults of the next call
    # can double the time of a layer that runs alone. Whether they do depends on what ran before.
    keep_memory = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
    with mock.patch.dict(os.environ, keep_memory, MALLOC_ARENA_MAX="1"):
        figures = race_in_new_processes({"treemod": call_of(print_errors)}, rounds=1)
    errors = [each["treemod"] for each in figures.values()]
    for name, error, limit in ("median", statistics.median(errors), 5), ("worst", max(errors), 12):
        work = f"profile's {name} error on {len(errors)} models"
        yield Result(work, {"treemod": error}, at_most=limit, unit="points")
