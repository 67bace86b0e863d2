"""Initialize each copy in a stack with a key of its own."""

from collections.abc import Callable
from typing import Any

import jax

from treemod.core.initializer import Initializer
from treemod.core.paths import Site, module_sites
from treemod.core.storage import Node, flags_of, map_flags
from treemod.core.vocabulary import MISSING
from treemod.placement.explicit import vmap_alike
from treemod.placement.meta import shape_of, split_arrays
from treemod.run.inputs import Inputs
from treemod.run.scope import describe


def stack_initializer(site: Site, inputs: Inputs | None, init: Callable[..., Any]) -> Initializer:
    """An `Initializer` for a stacked field, which maps `init` over the copies that it holds."""
    assert site.owner is not None
    shapes: Any = MISSING
    if inputs is not None:
        arrays, rebuild_inputs = split_arrays(inputs)
        shapes = rebuild_inputs(map(shape_of, arrays))
    device, length = flags_of(site.owner.value).device, site.stacks[-1].length
    _check_one_device(site.owner, site)

    def one(copy: Node, key: jax.Array) -> Node:
        return init(copy, key, shapes, finish=inputs is not None, path=site.path)

    def initialized(key: jax.Array) -> Node:
        # One copy is not what gets placed: the outer `init` places the whole stack.
        copies = map_flags(
            lambda f: f._replace(device=None, own_device=False, tag=None), site.value
        )
        stack = vmap_alike(one)(copies, jax.random.split(key, length))
        return map_flags(lambda flags: flags._replace(device=device), stack)

    return Initializer(initialized)


def _check_one_device(owner: Site, stack: Site) -> None:
    for site in module_sites(stack):
        if flags_of(site.value).device != flags_of(owner.value).device:
            raise ValueError(
                f"{describe(site.value, site.path)} names its own device, but the copies in "
                f"{describe(owner.value)} are created together and run in one loop. Give the "
                f"device to the {type(owner.value).__name__}, or shard that."
            )
