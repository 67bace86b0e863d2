"""`jax.vmap` over any arguments: arrays are mapped as `in_axes` says, and all else is shared."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treemod.core.containers import items_of, plain_of, plain_type
from treemod.core.wording import brief
from treemod.placement.explicit import resplit, vmap_alike
from treemod.placement.meta import split_arrays
from treemod.run.arguments import check_unchanged
from treemod.run.inputs import Inputs
from treemod.run.mutation import Watched

_KEYWORDS = (
    " Keywords are always mapped: share one with `call_method=lambda m, x: m(x, mask=mask)`."
)


class Mapped:
    """The arguments of a call that is mapped. `who` begins an error."""

    def __init__(self, who: str, inputs: Inputs, in_axes: Any, keywords_axis: int | None) -> None:
        self.who = who
        self._maps_keywords = keywords_axis is not None and bool(inputs.kwargs)
        in_axes = _plain(in_axes)
        in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        axes, self._treedef = jax.tree.flatten((in_axes, keywords_axis), lambda x: x is None)
        try:
            parts = self._treedef.flatten_up_to((inputs.args, inputs.kwargs))
        except ValueError:
            parts = None
        if parts is None or not all(a is None or isinstance(a, int | np.integer) for a in axes):
            raise ValueError(
                f"{who} has `in_axes={brief(in_axes)}`, which does not fit the arguments "
                f"{brief(inputs.args)}. Give one axis for all, or a tuple with an axis or None for "
                "each positional argument."
            )
        self.arrays: list[Any] = []
        self.axes: list[Any] = []
        self._parts: list[Callable[[Iterable[Any]], Any]] = []
        for axis, part in zip(axes, parts, strict=True):
            arrays, rebuild = ([], lambda _, x=part: x) if axis is None else split_arrays(part)
            self.arrays += arrays
            self.axes += [axis] * len(arrays)
            self._parts.append(rebuild)

    def size(self, expected: int | None = None) -> int:
        """The length of the mapped axes."""
        pairs = list(zip(self.arrays, self.axes, strict=True))
        sizes = {x.shape[axis] if -x.ndim <= axis < x.ndim else None for x, axis in pairs}
        sizes |= set() if expected is None else {expected}
        if len(sizes) != 1 or (size := sizes.pop()) is None:
            found = ", ".join(f"axis {axis} of {brief(x)}" for x, axis in pairs) or "no array"
            wanted = "one length" if expected is None else f"length {expected}"
            raise ValueError(
                f"{self.who} needs mapped axes of {wanted}, but maps {found}. In `in_axes`, give "
                f"None for an argument that is shared.{_KEYWORDS if self._maps_keywords else ''}"
            )
        return size

    def inputs(self, arrays: Iterable[Any]) -> Inputs:
        """The arguments, with these in place of the mapped arrays."""
        arrays = iter(arrays)
        args, kwargs = self._treedef.unflatten([rebuild(arrays) for rebuild in self._parts])
        return Inputs(*args, **kwargs)

    def first(self) -> Inputs:
        pairs = zip(self.arrays, self.axes, strict=True)
        return self.inputs(jnp.take(resplit(x, axis, None), 0, axis) for x, axis in pairs)

    def vmap(
        self, f: Callable[[Inputs, Any], Any], own: Any, out_axes: Any, axis_name: Hashable = None
    ) -> Any:
        """Map `f(inputs, own)`, where `own` is a pytree that is mapped along its first axes."""
        leaves, treedef = jax.tree.flatten(own)
        arrays, axes = [*leaves, *self.arrays], [0] * len(leaves) + self.axes

        def one(*arrays: Any) -> Any:
            inputs = self.inputs(arrays[len(leaves) :])
            watched = Watched(inputs)
            result = f(inputs, treedef.unflatten(arrays[: len(leaves)]))
            check_unchanged(watched, self.who)
            return result

        return vmap_alike(one, axes, out_axes=_plain(out_axes), axis_name=axis_name)(*arrays)


def _plain(axes: Any) -> Any:
    """Axes that were a module's setting are in read-only containers, which match no argument."""
    if (items := items_of(axes)) is None:
        return axes
    return plain_of(plain_type(axes), {key: _plain(item) for key, item in items.items()})
