"""Give arrays the leading axes of a stack, and keep copies from sharing a random key.

A stack, as in `Scan`, stores many copies of a block as one module, in which each array has a
leading axis with an entry for each copy. An edit inside a stack must keep that true.
"""

import functools
import numbers
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax.core
import jax.numpy as jnp
import numpy as np

from treemod.core.arrays import is_array, is_legacy_key, is_tracer, is_typed_key
from treemod.core.kinds import Cache, Rng, is_kind
from treemod.core.paths import Role, Site, rebuild, walk, walk_from
from treemod.core.storage import holds_modules

T = TypeVar("T")
Shape = tuple[int, ...]
Edit = Callable[[Any], Any]


def stacked(block: T, length: int) -> T:
    """`block` with each leaf that it has so far repeated along a new leading axis."""
    sites = walk(block)
    return rebuild(sites, {site: _repeated(site, (length,)) for site in _existing_leaves(sites)})


def stacked_from(modules: list[T]) -> T:
    """Modules of one structure, with each leaf of theirs stacked along a new leading axis."""

    def stack(*leaves: Any) -> Any:
        if isinstance(leaves[0], jax.ShapeDtypeStruct):
            return _with_axes(leaves[0], (len(leaves),))
        return jnp.stack(leaves)

    return jax.tree.map(stack, *with_distinct_keys(modules))


def _existing_leaves(sites: list[Site]) -> list[Site]:
    return [site for site in sites if site.role is Role.LEAF and not site.is_waiting]


def _repeated(site: Site, axes: Shape) -> jax.Array | jax.ShapeDtypeStruct:
    """A leaf repeated along new leading axes. A random key is split instead."""
    leaf = site.value
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return _with_axes(leaf, axes)
    # Repeated, a key would give every copy the same dropout mask.
    if is_key(site):
        return _on_keys(lambda keys: jax.random.split(keys.ravel()[0], (*axes, *keys.shape)), leaf)
    return jnp.broadcast_to(leaf, (*axes, *jnp.shape(leaf)))


def _with_axes(leaf: jax.ShapeDtypeStruct, axes: Shape) -> jax.ShapeDtypeStruct:
    """A meta leaf with new leading axes. They are not sharded, and the others stay as they were."""
    sharding = leaf.sharding if isinstance(leaf.sharding, jax.NamedSharding) else None
    if sharding is not None:
        sharding = sharding.update(spec=jax.P(*[None] * len(axes), *sharding.spec))
    return jax.ShapeDtypeStruct((*axes, *leaf.shape), leaf.dtype, sharding=sharding)


# Edits inside a stack.


def fitted_to_stack(old: Site, new: Any, edit: Edit | None = None) -> Any:
    """The value `new` for the site `old`, with the stack's axes on every array.

    The user may give a layer that was made for one copy, whose arrays are then repeated, or arrays
    that are stacked already. `edit` is the function that made `new` from the old value, if any did.
    """
    keeps_shape = old.role in (Role.LEAF, Role.HOLE) and not old.is_waiting
    if not old.stacks or (keeps_shape and not holds_modules(new)):
        return new
    sites = walk_from(old.holding(new))
    # Skip a number that goes into an undeclared field of the edited module, as it may be a setting.
    leaves = [site for site in _arrays(sites) if site.kind or site.owner is not old.owner]
    if not leaves:
        return new
    stack = _StackBeforeEdit(old, edit)
    repeated = {site: _repeated(site, stack.axes) for site in leaves if not stack.is_stacked(site)}
    return rebuild(sites, repeated) if repeated else new


class _StackBeforeEdit:
    """What the innermost stack around a site holds before an edit.

    It is used to tell whether a new array is for one copy or for all. Its shape alone may not say:
    in a stack of 4, shape `(4,)` could be one copy's vector or a scalar for each copy.
    """

    def __init__(self, site: Site, edit: Edit | None) -> None:
        self.edited, self.edit, self.axes = site, edit, _lengths(site)
        while not site.starts_stack and site.parent is not None:
            site = site.parent
        self.name = type(site.owner and site.owner.value).__name__
        self.leaves = _arrays(walk_from(site.holding(site.value)))
        self.is_in_ensemble = any(map(_has_other_axes, self.leaves))
        self.ids = {id(leaf.value) for leaf in self.leaves if is_array(leaf.value)}
        self.shapes = {_identify_leaf(leaf): _shape(leaf) for leaf in self.leaves}

    def is_stacked(self, leaf: Site) -> bool:
        """Whether a new leaf has the stack's axes already. Raises if that cannot be known."""
        answer, shape, depth = self._known_to_be_stacked(leaf), _shape(leaf), len(self.axes)
        if answer:
            return True
        if not self.is_in_ensemble and (answer is False or shape[:depth] != self.axes):
            return False
        if len(shape) >= depth and self._shapes_for_one_copy.get(leaf.path) == shape[depth:]:
            return True
        if self.is_in_ensemble:
            raise ValueError(
                f"Cannot give {leaf.path!r} the axes of its stack, whose arrays have other axes "
                "first, as in an ensemble. Edit each member: `jax.vmap(edit)(ensemble)`."
            )
        raise ValueError(
            f"{leaf.path!r} has shape {shape} and goes into a stack of {self.axes[-1]}, so "
            "it could be meant for one copy or for all. Edit each copy, and stack them again: "
            f"`{self.name}.from_list([edit(block) for block in stack])`."
        )

    def _known_to_be_stacked(self, leaf: Site) -> bool | None:
        """True or False if the leaf's layer, or the array that it replaces, shows it; else None."""
        depth, lengths, shape = len(self.axes), _lengths(leaf), _shape(leaf)
        if id(leaf.value) in self.ids:
            return True
        if (leading := _leading_axes(leaf)) == lengths[depth:]:
            return False
        if leading and leading[-len(lengths) :] == lengths and not self._is_in_new_stack(leaf):
            return True
        old_shape = self.shapes.get(_identify_leaf(leaf))
        if old_shape == shape:
            return True
        return False if old_shape == self.axes + shape else None

    @functools.cached_property
    def _shapes_for_one_copy(self) -> dict[str, Shape]:
        """The shapes, by path, that the edit gives when it is run again on the first copy alone.

        A new array with the stack's axes in front of that shape was computed from the whole stack.
        """
        if self.edit is None:
            return {}
        old, first = self.edited, (0,) * len(self.axes)
        try:
            new = self.edit(jax.tree.map(lambda leaf: _entry(leaf, first), old.value))
        except Exception:  # the edit works only on the whole stack, so nothing is learnt
            return {}
        leaves = _arrays(walk_from(old.holding(new)))
        return {leaf.path: _shape(leaf) for leaf in leaves if not self._is_in_new_stack(leaf)}

    def _is_in_new_stack(self, leaf: Site) -> bool:
        """Whether the edit put a stack around a leaf, whose axes may then be in the wrong order."""
        lengths = _lengths(leaf)
        return lengths != self.axes and all(_lengths(old) != lengths for old in self.leaves)


def _entry(leaf: Any, index: Shape) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(leaf.shape[len(index) :], leaf.dtype)
    return leaf[index]


def _arrays(sites: list[Site]) -> list[Site]:
    return [
        s
        for s in _existing_leaves(sites)
        if is_array(s.value) or isinstance(s.value, numbers.Number)
    ]


def _lengths(site: Site) -> Shape:
    """The number of copies in each stack around a site, outermost first."""
    return tuple(stack.length for stack in site.stacks)


def _identify_leaf(leaf: Site) -> object:
    """A value that is equal for a leaf and the one that replaces it, in a layer of one class."""
    return type(leaf.owner and leaf.owner.value), leaf.path, _lengths(leaf)


def _leading_axes(leaf: Site) -> Shape | None:
    """The axes that a leaf has in front of its shape in a single layer; None if that is unknown.

    A layer gives the shapes of its weights by a method `_shapes`. For a cache, its `_copy_counter`
    names a field that is a scalar in a single layer, so that field's shape is the answer.
    """
    layer: Any = leaf.owner and leaf.owner.value
    counter: Any = getattr(layer, getattr(layer, "_copy_counter", ""), None)
    if is_array(counter) and is_kind(leaf.kind, Cache) and leaf.field.startswith("cache"):
        return counter.shape
    if not hasattr(type(layer), "_shapes") or getattr(layer, "features_in", None) is None:
        return None
    own, shape = layer._shapes(layer.features_in).get(leaf.local_path), _shape(leaf)
    return shape[: -len(own)] if own and shape[-len(own) :] == own else None


def _has_other_axes(leaf: Site) -> bool:
    """Whether a leaf has leading axes that no stack explains, as in a `jax.vmap` ensemble."""
    lengths = _lengths(leaf)
    return _shape(leaf)[: len(lengths)] != lengths or _leading_axes(leaf) not in (None, lengths)


def _shape(site: Site) -> Shape:
    return tuple(getattr(site.value, "shape", ()))


# Random keys.


def with_distinct_keys(model: T) -> T:
    """The model with a new key in place of each that repeats an earlier one.

    Two copies of a `Dropout` would otherwise draw the same masks. The new key comes from the old
    one and the leaf's path.
    """
    sites, seen = walk(model), set()
    new: dict[Site, Any] = {}
    keys = [site for site in sites if is_kind(site.kind, Rng) and _is_readable_key(site)]
    with jax.core.eval_context():
        for site in keys if len(keys) > 1 else ():
            key = site.value
            bits = np.asarray(jax.random.key_data(key) if is_typed_key(key) else key).tobytes()
            if bits in seen:
                key = folded(np.uint32(zlib.crc32(site.path.encode())), key)
                new[site] = jax.device_put(
                    key, site.value.sharding if site.value.committed else None
                )
            seen.add(bits)
    return rebuild(sites, new) if new else model


def is_key(site: Site) -> bool:
    return is_typed_key(site.value) or (is_kind(site.kind, Rng) and is_legacy_key(site.value))


def _on_keys(f: Callable[[jax.Array], jax.Array], keys: jax.Array) -> jax.Array:
    """Apply `f`, which takes and returns typed keys, to keys that may be typed or legacy."""
    return f(keys) if is_typed_key(keys) else jax.random.key_data(f(jax.random.wrap_key_data(keys)))


def _is_readable_key(site: Site) -> bool:
    """Whether a site holds a concrete key, all of which is on this host."""
    is_real = isinstance(site.value, jax.Array) and not is_tracer(site.value)
    if not is_real or not is_key(site):
        return False
    sharding = site.value.sharding
    is_here = sharding.is_fully_replicated and bool(sharding.addressable_devices)
    return sharding.is_fully_addressable or is_here


def folded(number: Any, keys: jax.Array) -> jax.Array:
    """Each of an array of keys, typed or legacy, with a number folded in."""
    fold = jax.vmap(lambda key: jax.random.fold_in(key, number))
    return _on_keys(lambda keys: fold(keys.ravel()).reshape(keys.shape), keys)
