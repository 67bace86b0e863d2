"""Weights and keys that follow from a seed. Each function's result was recorded."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import treemod as tm
from tests.release.cases import X
from treemod import nn


class Drawn(tm.Module):
    """Takes two keys in `rng_init`, and one in a recipe."""

    first: jax.Array = tm.Buffer.node(init=False)
    second: jax.Array = tm.Buffer.node(init=False)
    recipe: jax.Array = tm.Buffer.node(tm.Initializer(jax.random.key_data))

    def rng_init(self):
        self.first = jax.random.key_data(tm.next_key())
        self.second = jax.random.key_data(tm.next_key())

    def __call__(self, x):
        return x


class Late(tm.Module):
    """Makes its children, and takes a key, in its first call."""

    children: Any = tm.node(init=False)
    drawn: jax.Array = tm.Buffer.node(init=False)

    def __call__(self, x):
        if self.initializing():
            self.drawn = jax.random.key_data(tm.next_key())
            self.children = {"dense": nn.Linear(2), "others": [nn.Dropout(0.5), Drawn()]}
        return self.children["dense"](x)


class Keys(tm.Module):
    """Holds a `KeySeq` without calling it."""

    def __init__(self):
        self.keys = tm.KeySeq()

    def __call__(self, x):
        return x


def block():
    return nn.Sequential(
        declared=nn.Linear(2, features_in=2),
        inferred=nn.Linear(2),
        drop=nn.Dropout(0.5),
        keys=Keys(),
        drawn=Drawn(),
        late=Late(),
    )


def declared():
    return nn.Sequential(nn.Linear(2, features_in=2), nn.Dropout(0.5), Drawn())


def wrapped():
    return nn.Sequential(
        plain=block(),
        remat=nn.Remat(nn.Sequential(nn.Linear(2), nn.Dropout(0.5), Drawn())),
        tied=nn.Tied(block(), {"inferred.kernel": "declared.kernel"}),
    )


def stacks():
    inner = nn.Scan(nn.Sequential(nn.Linear(2), nn.Dropout(0.5)), 2)
    return nn.Sequential(
        lazy=nn.Scan(block(), 2),
        declared=nn.Scan(nn.Remat(declared()), 2),
        nested=nn.Scan(nn.Sequential(nn.Linear(2, features_in=2), inner), 2),
    )


def adapted():
    model = nn.Sequential(nn.Linear(2), nn.Scan(nn.Linear(2), 2)).init(7, X)
    return model.at[nn.Linear].apply(lambda layer: nn.LoRA(layer, 1)).init(8)


WEIGHTS = {
    "wrappers": lambda: wrapped().init(7, X).state_dict(),
    "stacks": lambda: stacks().init(7, X).state_dict(),
    "stacks in two steps": lambda: stacks().init(7).init(8, X).state_dict(),
    "after surgery": lambda: adapted().state_dict(),
}


class Draws(tm.Module):
    """Appends a key from `next_key` to its input, and drops the oldest."""

    weight: jax.Array = tm.Parameter.node(0.0)

    def __call__(self, record):
        return jnp.concatenate([record[1:], jax.random.key_data(tm.next_key())[None]])


class Twice(tm.Module):
    child: tm.Module

    def __call__(self, record):
        return self.child(self.child(record))


def room_for(keys):
    return np.zeros((keys, 2), np.uint32)


def keys_in_wrappers():
    model = nn.Sequential(
        scan=Twice(nn.Scan(Draws(), 2)),
        nested=nn.Scan(nn.Scan(nn.Remat(Draws()), 2), 2),
        remat=nn.Remat(Twice(Draws())),
        tied=Twice(nn.Tied(nn.Sequential(a=Draws(), b=Draws()), {"b.weight": "a.weight"})),
    ).init(0)
    return jax.jit(lambda: model.apply(room_for(14), rng=7)[0])()


def keys_in_a_context():
    model = Twice(Draws()).init(0)
    wrappers = nn.Sequential(nn.Scan(Draws(), 2), nn.Remat(Draws())).init(0)
    with tm.rng_key(7):
        return {
            "outside": [tm.next_key(), tm.next_key()],
            "call": model(room_for(2)),
            "apply": model.apply(room_for(2))[0],
            "child": model.child(room_for(1)),
            "wrappers": wrappers(room_for(3)),
        }


def keys_from_apply():
    def draw(key):
        return model.apply(room_for(2), rng=key)[0]

    model = Twice(Draws()).init(0)
    return {"eager": draw(7), "traced": jax.jit(draw)(jax.random.key(7))}


def reseeded():
    model = nn.Sequential(
        drop=nn.Dropout(0.5),
        keys=Keys(),
        nested=nn.Scan(nn.Scan(nn.Remat(Keys()), 2), 3),
    ).init(0)

    def draw(model):
        model = model.apply(X, rng=7)[1]
        drawn, model = model.apply(call_method=lambda m: [m.keys.keys(), m.keys.keys()])
        return {"drawn": drawn, **model.state_dict()}

    return jax.jit(draw)(model)


KEYS = {
    "keys from apply": keys_from_apply,
    "keys in a context": keys_in_a_context,
    "keys in wrappers": keys_in_wrappers,
    "reseeded": reseeded,
}
