"""Notice a module being called on an input that is on another device."""

from typing import Any

import jax
import jax.core
import numpy as np

from treemod.core.storage import Draft, Node, flags_of, is_module, leaves_of, storage
from treemod.placement.declared import Declared
from treemod.placement.devices import MOCK, Device, device_name, location, members
from treemod.placement.sharding import Partitioning


def clash_note(module: Node, inputs: Any) -> str:
    """A sentence, with a leading space, if JAX would refuse these inputs for their device."""
    clash = device_clash(module, inputs, unmoved_counts=False)
    return f" It is on {clash[0]}, but an input is on {clash[1]}." if clash else ""


def has_unmoved(inputs: Any) -> bool:
    return any(map(_is_unmoved, leaves_of(inputs)))


def device_clash(module: Node, inputs: Any, unmoved_counts: bool) -> tuple[str, str] | None:
    """The device of the module's own arrays and that of an input, if they differ."""
    children, spec = storage(module)
    own = () if type(spec) is Draft else jax.tree.leaves(children, is_leaf=is_module)
    weight = next((leaf for leaf in own if isinstance(leaf, jax.Array)), None)
    if weight is None:
        return None
    traced = isinstance(weight, jax.core.Tracer)
    home = flags_of(module).device if traced else location(weight)
    if home is None:
        return None
    for leaf in leaves_of(inputs):
        if _is_unmoved(leaf):
            clashes = unmoved_counts and _is_mocked(home)
        elif traced or not isinstance(leaf, jax.Array) or (there := location(leaf)) is None:
            clashes = False  # traced weights have no known device, so skip the check
        else:
            both_placed = leaf.committed and (weight.committed or _is_mocked(there))
            clashes = both_placed and _devices(there) != _devices(home)
        if clashes:
            there = location(leaf)
            return device_name(home), "cpu:0 (in NumPy)" if there is None else device_name(there)
    return None


def _is_unmoved(leaf: object) -> bool:
    """Whether a leaf is data that was never placed. Scalars and keys need no moving."""
    if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array | np.ndarray):
        return False
    if isinstance(leaf, jax.Array) and (leaf.committed or _is_mocked(leaf.sharding)):
        return False
    return leaf.ndim > 0 and (leaf.shape, leaf.dtype) != ((2,), np.uint32)


def _devices(place: Declared) -> set[Device | str]:
    return members(place.replicated if isinstance(place, Partitioning) else place)


def _is_mocked(place: Declared) -> bool:
    mock = MOCK.get()
    return mock is not None and not _devices(place).isdisjoint(mock.devices)
