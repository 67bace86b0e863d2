"""Keep Optax's state in its own buffers, in its dtypes, and in its place."""

from collections.abc import Callable, Container
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from treemod.core.arrays import strongly_typed
from treemod.edit.leaves import copy
from treemod.placement.constraints import constrain
from treemod.placement.devices import members
from treemod.placement.dtypes import is_floating
from treemod.placement.meta import is_meta, shape_of
from treemod.placement.sharding import as_jit_spells
from treemod.train.view import Arrays, Places, Shapes

T = TypeVar("T")

_DEVICE = jax.memory.Space.Device


def new_state(init: Callable[[Arrays], Any], params: Arrays) -> Any:
    """A copy that can be donated. Optax's may hold the weights, a user's key, or an array twice."""
    if is_meta(params):
        return jax.eval_shape(init, params)
    leaves, treedef = jax.tree.flatten(init(params))
    for index, leaf in enumerate(leaves):  # one at a time, so that the state is never held twice
        leaves[index] = copy(strongly_typed(leaf))
    return treedef.unflatten(leaves)


def in_dtypes_of(wanted: Any, state: Any) -> Any:
    """`state`, with each floating leaf in the dtype that it has in `wanted`."""

    def cast(old: Any, new: Any) -> Any:
        differs = getattr(new, "dtype", None) is not getattr(old, "dtype", None)
        if differs and is_floating(old) and is_floating(new):
            return jnp.asarray(new, old.dtype)
        return strongly_typed(new)

    same = jax.tree.structure(wanted) == jax.tree.structure(state)
    return jax.tree.map(cast, wanted, state) if same else state


def owner_of(keys: tuple[Any, ...], paths: Container[str]) -> str | None:
    """The path of the weight that a leaf of the state belongs to, given the leaf's key path."""
    return next((k.key for k in reversed(keys) if hasattr(k, "key") and k.key in paths), None)


def following(state: Any, shapes: Shapes, places: Places) -> Any:
    """State placed as the parameter it belongs to, and the rest of it beside them all."""
    if not any(places.values()):
        return state
    first, *others = dict.fromkeys(places.values())
    together = first and all(p and members(p) == members(first) for p in others)

    def place(keys: tuple[Any, ...], leaf: Any) -> Any:
        owner = owner_of(keys, shapes)
        # State of no one parameter, such as a step count, is placed only if they share devices.
        target = places[owner] if owner is not None else first if together else None
        alike = owner is not None and shapes[owner] == jnp.shape(leaf)
        if isinstance(target, NamedSharding) and not alike:
            target = as_jit_spells(target.update(spec=PartitionSpec()), jnp.ndim(leaf))
        is_shape = type(leaf) is jax.ShapeDtypeStruct
        return shape_of(leaf, target) if is_shape else constrain(leaf, target)

    return jax.tree.map_with_path(place, state)


def fetched(state: T, model: Any) -> tuple[T, Callable[[T], T]]:
    """State in device memory, and a function that sends the next state back to where this was."""
    spaces = memory_spaces(state)
    if all(space is _DEVICE for space in spaces) or _DEVICE not in memory_spaces(model):
        return state, lambda after: after

    def sent(tree: T, targets: list[Any]) -> T:
        leaves, treedef = jax.tree.flatten(tree)
        moves = zip(leaves, spaces, targets, strict=True)
        return treedef.unflatten(
            x if at is _DEVICE else jax.device_put(x, to) for x, at, to in moves
        )

    return sent(state, [_DEVICE] * len(spaces)), lambda after: sent(after, spaces)


def memory_spaces(tree: Any) -> list[Any]:
    return [jax.typeof(leaf).memory_space for leaf in jax.tree.leaves(tree)]
