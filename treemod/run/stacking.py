"""Initialize many copies of a block, stacked along a leading axis."""

from typing import Any

import jax

from treemod.core.recipe import Initializer
from treemod.core.storage import Node, flags_of, map_flags
from treemod.core.vocabulary import MISSING
from treemod.placement.meta import shape_of, split_arrays
from treemod.run.frames import path_of
from treemod.run.init import init
from treemod.run.inputs import Inputs
from treemod.run.lazy import pass_of


def stacked_init(wrapper: Node, block: Node, length: int, inputs: Inputs | None) -> Initializer:
    """A recipe for `block`, whose leaves are already stacked, with each copy initialized."""
    outer = pass_of(wrapper)
    assert outer is not None
    path, finish = path_of(block), inputs is not None or not outer.has_inputs
    shapes: Any = MISSING
    if inputs is not None:
        arrays, rebuild = split_arrays(inputs)
        shapes = rebuild(map(shape_of, arrays))
    # One copy is not what gets placed: the outer pass places the whole stack.
    unplaced = map_flags(lambda f: f._replace(device=None, own_device=False, tag=None), block)
    device = flags_of(wrapper).device

    def recipe(key: jax.Array) -> Any:
        def one(block: Node, key: jax.Array) -> Any:
            return init(block, key, shapes, finish=finish, path=path)

        stack = jax.vmap(one)(unplaced, jax.random.split(key, length))
        return map_flags(lambda flags: flags._replace(device=device), stack)

    return Initializer(recipe)
