"""Give arrays the leading axes of a stack, and keep copies from sharing a random key."""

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
from treemod.core.spec import Stage
from treemod.core.storage import flags_of, holds_modules

T = TypeVar("T")


def stacked(block: T, length: int) -> T:
    """`block` with each leaf that it has so far repeated along a new leading axis."""
    sites = walk(block)
    return rebuild(sites, {site: _repeated(site, (length,)) for site in _made(sites)})


def stacked_from(modules: list[T]) -> T:
    """Modules of one structure, with each leaf of theirs stacked along a new leading axis."""

    def stack(*leaves: Any) -> Any:
        if isinstance(leaves[0], jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct((len(leaves), *leaves[0].shape), leaves[0].dtype)
        return jnp.stack(leaves)

    return jax.tree.map(stack, *with_distinct_keys(modules))


def _made(sites: list[Site]) -> list[Site]:
    return [site for site in sites if site.role is Role.LEAF and not site.is_waiting]


def _repeated(site: Site, axes: tuple[int, ...]) -> jax.Array | jax.ShapeDtypeStruct:
    leaf = site.value
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct((*axes, *leaf.shape), leaf.dtype)
    # Repeated, a key would give every copy the same dropout mask.
    if is_key(site):
        return _on_keys(lambda keys: jax.random.split(keys.ravel()[0], (*axes, *keys.shape)), leaf)
    return jnp.broadcast_to(leaf, (*axes, *jnp.shape(leaf)))


def is_key(site: Site) -> bool:
    return is_typed_key(site.value) or (is_kind(site.kind, Rng) and is_legacy_key(site.value))


def _on_keys(f: Callable[[jax.Array], jax.Array], keys: jax.Array) -> jax.Array:
    """`f` of typed keys, for keys that are typed or legacy."""
    return f(keys) if is_typed_key(keys) else jax.random.key_data(f(jax.random.wrap_key_data(keys)))


def fitted_to_stack(old: Site, new: Any) -> Any:
    """A new value for a site, in which a module made for one copy has its arrays repeated."""
    if not old.stacks or not holds_modules(new):
        return new
    axes = tuple(stack.length for stack in old.stacks)
    stack = old
    while not stack.starts_stack and stack.parent is not None:
        stack = stack.parent
    before = {site.path: site for site in _made(walk_from(stack))}
    shapes = set(map(_shape, before.values()))
    if any(shape[: len(axes)] != axes for shape in shapes):
        return new  # other axes come first, as in an ensemble, so there is no telling
    sites = walk_from(old.holding(new))
    leaves = [s for s in _made(sites) if is_array(s.value) or isinstance(s.value, numbers.Number)]
    for_one = {site for site in leaves if _is_like_one_copy(site, before.get(site.path))}
    are_stacked = {site.owner for site in leaves if _shape(site) in shapes}
    widths = {size for shape in shapes for size in shape[len(axes) :]}
    for site in leaves:
        is_new = site.owner is not None and flags_of(site.owner.value).stage is Stage.NEW
        could_be_either = _shape(site)[: len(axes)] == axes and widths.issuperset(axes)
        if is_new and could_be_either and site.owner not in are_stacked and site not in for_one:
            raise ValueError(
                f"{site.path!r} has shape {_shape(site)} and goes into a stack of {axes[-1]}, "
                f"whose layers are also {axes[-1]} wide, so it could be meant for one copy or for "
                "all. For one, assign a `tm.Initializer` instead. If it is stacked already, say "
                "so by initializing its module first: `new_layer.init(key)`."
            )
    lacking = {site: _lacking(site, axes, site in for_one) for site in leaves}
    return rebuild(sites, {site: _repeated(site, more) for site, more in lacking.items() if more})


def _is_like_one_copy(new: Site, old: Site | None) -> bool:
    """Whether a leaf takes the place of one in a layer of the same class, without its stack."""
    if old is None or not (old.owner and new.owner) or old.stacks != new.stacks:
        return False
    same_class = type(old.owner.value) is type(new.owner.value)
    return same_class and _shape(new) == _shape(old)[len(old.stacks) :]


def _lacking(site: Site, axes: tuple[int, ...], is_for_one: bool) -> tuple[int, ...]:
    """The leading axes that a leaf has yet to get.

    A batch may be as long as the stack, so a layer with a cache names a field that holds one number
    for each copy, whose shape tells.
    """
    owner = site.owner.value if site.owner and is_kind(site.kind, Cache) else None
    counter: Any = getattr(owner, getattr(owner, "_copy_counter", ""), None)
    if is_array(counter) and site.field.startswith("cache"):
        return axes[: max(0, len(site.stacks) - len(counter.shape))]
    return () if _shape(site)[: len(axes)] == axes and not is_for_one else axes


def _shape(site: Site) -> tuple[int, ...]:
    return tuple(getattr(site.value, "shape", ()))


def with_distinct_keys(model: T) -> T:
    """The model with a new key in place of each that repeats an earlier one, as a copy's does."""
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


def _is_readable_key(site: Site) -> bool:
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
