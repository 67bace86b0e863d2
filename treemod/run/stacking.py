"""Make many copies of a block, stacked along a leading axis, and initialize them."""

from typing import Any

import jax
import jax.numpy as jnp

from treemod.core.arrays import is_legacy_key, is_typed_key
from treemod.core.kinds import Rng, is_kind
from treemod.core.paths import Role, Site, rebuild, walk, walk_from
from treemod.core.recipe import Initializer
from treemod.core.storage import Node, flags_of, map_flags
from treemod.core.vocabulary import MISSING
from treemod.placement.meta import shape_of, split_arrays
from treemod.run.frames import describe, path_of
from treemod.run.init import init
from treemod.run.inputs import Inputs
from treemod.run.lazy import pass_of


def stacked(block: Node, length: int) -> Any:
    """`block` with each leaf that it has so far repeated along a new leading axis."""
    sites = walk(block)
    return rebuild(sites, {site: _repeated(site, length) for site in _made(sites)})


def _made(sites: list[Site]) -> list[Site]:
    return [s for s in sites if s.role is Role.LEAF and type(s.value) is not Initializer]


def _repeated(site: Site, length: int) -> Any:
    leaf = site.value
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct((length, *leaf.shape), leaf.dtype)
    # Repeated, a key would give every copy the same dropout mask.
    if is_typed_key(leaf):
        return _split(leaf, length)
    if is_kind(site.kind, Rng) and is_legacy_key(leaf):
        return jax.random.key_data(_split(jax.random.wrap_key_data(leaf), length))
    return jnp.broadcast_to(leaf, (length, *jnp.shape(leaf)))


def _split(keys: jax.Array, length: int) -> jax.Array:
    return jax.random.split(keys.ravel()[0], (length, *keys.shape))


def stacked_init(wrapper: Node, block: Node, length: int, inputs: Inputs | None) -> Initializer:
    """A recipe for `block`, whose leaves are already stacked, with each copy initialized."""
    outer = pass_of(wrapper)
    assert outer is not None
    path, finish = path_of(block), inputs is not None or not outer.has_inputs
    shapes: Any = MISSING
    if inputs is not None:
        arrays, rebuild_inputs = split_arrays(inputs)
        shapes = rebuild_inputs(map(shape_of, arrays))
    sites = walk_from(Site(path, block))
    _check_one_device(wrapper, sites)
    # A layer that surgery has put in may have scalar defaults.
    scalars = [site for site in _made(sites) if jnp.ndim(site.value) == 0]
    # One copy is not what gets placed: the outer pass places the whole stack.
    device = flags_of(wrapper).device

    def recipe(key: jax.Array) -> Any:
        def one(block: Node, key: jax.Array) -> Any:
            return init(block, key, shapes, finish=finish, path=path)

        blocks = rebuild(sites, {site: _repeated(site, length) for site in scalars})
        blocks = map_flags(lambda f: f._replace(device=None, own_device=False, tag=None), blocks)
        stack = jax.vmap(one)(blocks, jax.random.split(key, length))
        return map_flags(lambda flags: flags._replace(device=device), stack)

    return Initializer(recipe)


def _check_one_device(wrapper: Node, sites: list[Site]) -> None:
    for site in sites:
        if site.role is Role.MODULE and flags_of(site.value).device != flags_of(wrapper).device:
            raise ValueError(
                f"{describe(site.value, site.path)} names its own device, but the copies in "
                f"{describe(wrapper)} are created together and run in one loop. Give the device "
                f"to the {type(wrapper).__name__}, or shard that."
            )
