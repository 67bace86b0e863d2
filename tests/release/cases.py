"""What the release pickled and saved, and the steps that were then run on it.

The recorded pickles name `Pair`, `momentum_init` and `momentum_update`, so those must stay here.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import treemod as tm
from treemod import nn

X = np.sin(np.arange(24, dtype=np.float32) ** 2).reshape(3, 4, 2)
IDS = np.array([2, 0])


class Pair(NamedTuple):
    left: Any
    right: Any


def momentum_init(params):
    return jax.tree.map(jnp.zeros_like, params)


def momentum_update(grads, state, params=None):
    state = jax.tree.map(lambda old, grad: 0.5 * old + grad, state, grads)
    return jax.tree.map(lambda step: -0.1 * step, state), state


# Optax's own transformations are closures, which pickle refuses.
MOMENTUM = optax.GradientTransformation(momentum_init, momentum_update)


def layers():
    """Every layer and wrapper of the release, before `init`."""
    return {
        "AvgPool": nn.AvgPool((2,), padding="SAME", count_include_pad=False),
        "BatchNorm": nn.BatchNorm(momentum=0.5),
        "Conv": nn.Conv(2, (2,), padding="CAUSAL"),
        "ConvTranspose": nn.ConvTranspose(1, (2,), 2, use_bias=False),
        "Dropout": nn.Dropout(0.5, broadcast_dims=(1,)),
        "Embed": nn.Embed(3, 2),
        "Flatten": nn.Flatten(),
        "GRU": nn.GRU(2, reverse=True, recurrent_kernel_init=tm.initializers.lecun_normal()),
        "GroupNorm": nn.GroupNorm(1),
        "KeySeq": tm.KeySeq(),
        "LSTM": nn.LSTM(2),
        "Lambda": nn.Lambda(functools.partial(jax.nn.gelu, approximate=False)),
        "LayerNorm": nn.LayerNorm(use_bias=False),
        "Linear": nn.Linear(2, features_in=2, precision="highest"),
        "LoRA": nn.LoRA(nn.Linear(2), 1, alpha=3, b_init=tm.initializers.ones),
        "MLP": nn.MLP([3, 2], jnp.tanh),
        "MaxPool": nn.MaxPool((2,), 2),
        "MultiHeadAttention": nn.MultiHeadAttention(
            2, 2, num_kv_heads=1, qkv_features=4, causal=True, rotary=True, dropout_rate=0.5
        ),
        "RMSNorm": nn.RMSNorm(),
        "Remat": nn.Remat(nn.Linear(2), jax.checkpoint_policies.dots_saveable),
        "Scan": nn.Scan(nn.Sequential(nn.Linear(2), nn.Dropout(0.25)), 2),
        "Sequential": nn.Sequential(nn.Linear(3), jax.nn.relu, head=nn.Linear(1)),
        "Tied": nn.Tied(nn.Sequential(a=nn.Linear(2), b=nn.Linear(2)), {"b.kernel": "a.kernel"}),
    }


def inputs_for(name):
    return {"Embed": (IDS,), "KeySeq": ()}.get(name, (X,))


def initialized(layers):
    return {name: layer.init(0, inputs_for(name)) for name, layer in layers.items()}


@jax.jit
def run_layers(layers):
    """Each layer's output, and its leaves afterwards."""
    results = {name: layer.apply(*inputs_for(name)) for name, layer in layers.items()}
    return {name: {"output": y, **layer.state_dict()} for name, (y, layer) in results.items()}


def flagged():
    """A model with every flag set somewhere."""
    model = nn.Sequential(
        first=nn.Linear(2, name="in", dtype="float16"),
        norm=nn.BatchNorm(),
        last=nn.Linear(2),
    ).init(0, X)
    return model.freeze("first", "last.bias").eval().setup_mixed_precision(True)


def mesh():
    return jax.sharding.Mesh(jax.devices()[:2], ("x",))


def sharded():
    rules = {
        tm.all_of(tm.Parameter, tm.not_(("**.bias", nn.LayerNorm))): jax.P(None, "x"),
        (nn.LayerNorm, tm.BatchStat): jax.P("x"),
    }
    return nn.Sequential(dense=nn.Linear(2), norm=nn.LayerNorm()).shard(mesh(), rules)


def containers():
    """The read-only lists, dicts and tuples that a module hands out."""

    def linear():
        return nn.Linear(1, features_in=2)

    class Holder(tm.Module):
        items: Any

    held = [[linear(), "a"], {"z": linear(), "a": 1}, (linear(), 2), Pair(linear(), "b")]
    return list(Holder(held).items)


def treedef():
    return jax.tree.structure([flagged(), containers()[:3]])


def methods():
    return [
        tm.Module.apply,
        nn.Linear.__call__,
        nn.GRU.__call__,
        nn.Embed.attend,
        tm.Optimizer.update,
    ]


def public_names():
    homes = {"tm": tm, "nn": nn, "initializers": tm.initializers}
    return {
        f"{prefix}.{name}": getattr(home, name)
        for prefix, home in homes.items()
        for name in home.__all__
        if name not in ("nn", "initializers", "MISSING")
    }


def initializers():
    functions = [
        tm.initializers.constant(2.0),
        tm.initializers.he_uniform(),
        tm.initializers.orthogonal(2.0),
        tm.initializers.truncated_normal(0.5, upper=1.0),
    ]
    return [*(tm.Initializer(f, (2, 2)) for f in functions), tm.Initializer(str)]


def summary():
    return nn.Sequential(dense=nn.Linear(3)).init(0, X).tabulate(X, flops=True, stats=True)


def pickled():
    small = nn.Sequential(nn.Linear(2), nn.BatchNorm()).init(0, X)
    training = small, tm.Optimizer(MOMENTUM).init(small), tm.LossScale(8.0, period=2)
    attention = nn.MultiHeadAttention(2, 1, causal=True).init(0, X).with_cache(3, 8)
    return {
        "new layers": layers(),
        "initialized layers": initialized(layers()),
        "seeded": nn.Sequential(nn.Dropout(0.5), nn.Scan(nn.Linear(2), 2)).init(0),
        "cached attention": attention.apply(X[:, :3])[1],
        "flagged": flagged(),
        "node data": jax.tree.structure(flagged().last).node_data(),
        "new sharded": sharded(),
        "sharded": sharded().init(0, X),
        "replicated": nn.Linear(2).init(0, X).to(jax.NamedSharding(mesh(), jax.P())),
        "training": _scaled_step(*training),
        "new optimizer": tm.Optimizer(MOMENTUM),
        "containers": containers(),
        "inputs": tm.Inputs(X, mask=None),
        "initializers": initializers(),
        "selector": tm.all_of(tm.Parameter, tm.not_(("first", nn.BatchNorm), "**.bias")),
        "summary": summary(),
        "public names": public_names(),
        "methods": methods(),
        "error": tm.MutabilityError("text"),
    }


def loss(model):
    y, model = model.apply(X)
    return jnp.square(y - X[::-1]).mean(), model


@jax.jit
def _scaled_step(model, opt, scale):
    (_, model), grads = scale.value_and_grad(loss, has_aux=True)(model)
    return scale.update(opt, grads, model)


def scaled_step(model, opt, scale):
    return [part.state_dict() for part in _scaled_step(model, opt, scale)]


@jax.jit
def _step(model, opt):
    grads, model = tm.grad(loss, has_aux=True)(model)
    return opt.update(grads, model)


def init_and_train(model):
    model = model.init(0, X)
    return _step(model, tm.Optimizer(MOMENTUM).init(model))[0].state_dict()


ADAM = optax.adam(0.1)


def training_state(seed):
    # No gradient may be zero but for rounding, since Adam would scale that up to a full step.
    block = nn.Sequential(nn.BatchNorm(momentum=0.5), jnp.tanh)
    model = nn.Sequential(
        first=nn.LoRA(nn.Linear(2).freeze(), 1),
        drop=nn.Dropout(0.25),
        blocks=nn.Scan(nn.Remat(block), 2),
        ends=nn.Tied(nn.Sequential(a=nn.Linear(2), b=nn.Linear(2)), {"b.kernel": "a.kernel"}),
    ).init(seed, X)
    return {"model": model, "opt": tm.Optimizer(ADAM).init(model)}


def train(state):
    return dict(zip(("model", "opt"), _step(state["model"], state["opt"]), strict=True))


def decoder(seed):
    model = nn.Scan(nn.MultiHeadAttention(2, 1, causal=True), 2).init(seed, X)
    return model.at["block"].apply(lambda layer: layer.with_cache(3, 8))
