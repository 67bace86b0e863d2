"""`vmap`: call one module on each example of a batch."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.extend.core import Jaxpr, jaxpr_as_fun

from treemod.core import MutabilityError
from treemod.core.containers import items_of, plain_of, plain_type
from treemod.core.kinds import Log, Rng, State, is_kind
from treemod.core.paths import Role, Site, join, rebuild, walk
from treemod.core.storage import Node
from treemod.core.wording import brief
from treemod.edit.stacks import folded, is_key
from treemod.placement.explicit import resplit, vmap_alike
from treemod.placement.meta import split_arrays
from treemod.run.arguments import Inputs, Method, check_unchanged
from treemod.run.mutation import MutableParts
from treemod.run.runs import is_dry_run
from treemod.run.scope import Passes, describe
from treemod.tracebacks import entry_point
from treemod.transforms.through import Effects, InnerCall, bound, call_through, unbound
from treemod.transforms.totals import SUM, UNTOUCHED, Total, flows, total_of

_KEYWORDS = (
    " Keywords are always mapped: share one with `call_method=lambda m, x: m(x, mask=mask)`."
)


@entry_point
def vmap(
    module: Any,
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    call_method: Method = "__call__",
    axis_name: Hashable = None,
) -> Callable[..., Any]:
    """`jax.vmap` of a module over examples, which share its weights.

    Each example draws its own random numbers. Logs, captures and summary rows are those of a
    Python loop over the examples. For copies with their own weights, use `tm.nn.Stack`.

    The examples run side by side, so none sees what another has updated. Afterwards the module has:

    | for | the result |
    |---|---|
    | a key that was drawn from | a new key. The numbers are not those that a loop would draw |
    | a log updated with `+=`, `jnp.maximum` or `jnp.minimum` | the total over the examples |
    | a log that was set | the last example's |
    | a count, such as `self.calls += 1` | one more for each example, or just one with `axis_name` |
    | other state that is equal for all examples, such as `SpectralNorm`'s | one update |
    | state that differs by example, a count that is read, or any other use of a log | an error |

    The module may not change its arguments, whether a list, a dict, or another module's state and
    logs. With `axis_name`, layers cannot initialize from the values of their inputs.

    Args:
        module: The module, or a method of one. Its state is written back to it.
        in_axes: As in `jax.vmap`, which maps keyword arguments along their first axis. Arguments
            that are not arrays are shared.
        out_axes: As in `jax.vmap`.
        call_method: A method's name, or a function of the module and one example's arguments.
        axis_name: Names the axis for collectives, as in `BatchNorm(axis_name=...)`. The examples
            are then one batch, which updates its state once.

    Raises:
        MutabilityError: From the call, if state would differ by example.

    Examples:
        Every row gets a dropout mask of its own.

        >>> x = jnp.ones((2, 64))
        >>> y, _ = tm.nn.Dropout(0.5).init(0).apply(x, call_method=lambda m, x: tm.vmap(m)(x))
        >>> np.array_equal(y[0], y[1])
        False

        With `axis_name`, BatchNorm sees all the examples.

        >>> xs = jnp.array([[1.0], [3.0]])
        >>> norm = tm.nn.BatchNorm(momentum=0, axis_name="batch").init(0, xs)
        >>> _, norm = norm.apply(xs, call_method=lambda m, xs: tm.vmap(m, axis_name="batch")(xs))
        >>> norm.mean.tolist()
        [2.0]
    """
    module, method = unbound("vmap", module, call_method)

    def run(module: Node, inputs: Inputs) -> Any:
        mapped = Mapped(f"`tm.vmap` of {describe(module)}", inputs, in_axes, 0)
        size = mapped.size()

        def over_examples(
            step: InnerCall, child: Node, key: jax.Array | None
        ) -> tuple[Any, Effects]:
            examples = _Examples(step, child, key, is_one_batch=axis_name is not None)
            indices, axes = jnp.arange(size, dtype=jnp.uint32), (out_axes, 0, None, 0)
            output, each, shared, collected = mapped.vmap(examples.call, indices, axes, axis_name)
            return output, Effects(examples.updates(each, shared), collected)

        first = mapped.first if axis_name is None else None  # a collective needs the axis
        return call_through(
            over_examples, module, method, passes=Passes(size), inputs=inputs, first=first
        )

    return bound(module, run)


class Mapped:
    """The arguments of a mapped call: arrays are mapped as `in_axes` says, and all else is shared.

    `who` names the caller in errors.
    """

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
            watched = MutableParts(inputs)
            result = f(inputs, treedef.unflatten(arrays[: len(leaves)]))
            check_unchanged(watched, self.who)
            return result

        return vmap_alike(one, axes, out_axes=_plain(out_axes), axis_name=axis_name)(*arrays)


def _plain(axes: Any) -> Any:
    """Axes that were a module's setting are in read-only containers, which match no argument."""
    if (items := items_of(axes)) is None:
        return axes
    return plain_of(plain_type(axes), {key: _plain(item) for key, item in items.items()})


class _Examples:
    """Calls a module on each example, and merges their updates into one."""

    def __init__(
        self, step: InnerCall, child: Node, key: jax.Array | None, is_one_batch: bool
    ) -> None:
        self.step, self.key, self.is_one_batch = step, key, is_one_batch
        self.is_dry = is_dry_run(child)
        self.sites = walk(child)
        self.leaves = {s.path: s for s in self.sites if s.role is Role.LEAF and not s.is_waiting}
        self.state = {
            path: site.value
            for path, site in self.leaves.items()
            if step.applying and is_kind(site.kind, (State, Log))
        }
        # What the call turns out to do with that state.
        self.keys: list[str] = []  # those that it draws from
        self.totals: dict[str, Total] = {}

    def call(self, inputs: Inputs, index: jax.Array) -> tuple[Any, Any, Any, Any]:
        """The output, the updates that are the example's own, the rest, and what hooks took."""
        key = None if self.key is None else jax.random.fold_in(self.key, index)

        def from_state(state: dict[str, Any]) -> tuple[Any, Effects]:
            child = rebuild(self.sites, {self.leaves[path]: state[path] for path in state})
            return self.step(child, key, inputs)

        misused: dict[str, str] = {}
        if self.state:  # where an example's state starts depends on what the call does with it
            closed, shapes = jax.make_jaxpr(from_state, return_shape=True)(self.state)
            unflatten = jax.tree.structure(shapes).unflatten
            _, (outputs, _, _) = unflatten(range(len(closed.out_avals)))
            self.keys = self._keys_beside(outputs)
            misused = self._find_totals(closed.jaxpr, outputs)
            starts = [self._start(path, index) for path in sorted(self.state)]
            output, (updates, collected, _) = unflatten(jaxpr_as_fun(closed)(*starts))
        else:
            output, (updates, collected, _) = from_state({})
        updates = {path: value for path, value in updates.items() if path not in self.keys}
        state = {path: value for path, value in updates.items() if not self._is(path, Log)}
        for path, why in (dict.fromkeys(_differing(state, index), _DIFFERS) | misused).items():
            if not self.is_dry:  # the model may be meant for `eval()` alone
                raise self._error(self.leaves[path], why)
            updates.pop(path, None)
        own = {p: updates.pop(p) for p in list(updates) if p in self.totals or p not in state}
        return output, own, updates, collected

    def updates(self, each: dict[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
        merged = {path: folded(0, self.state[path]) for path in self.keys}
        for path, values in each.items():
            if path in self.totals:
                merged[path] = self.totals[path].end(jnp.asarray(self.state[path]), values)
            elif len(values):
                merged[path] = resplit(values, 0, None)[-1]
        return shared | merged

    def _is(self, path: str, kind: type) -> bool:
        return is_kind(self.leaves[path].kind, kind)

    def _keys_beside(self, updated: Iterable[str]) -> list[str]:
        """A module may draw by advancing a counter, and leave the key beside it as it is."""
        drawing = {self.leaves[path].owner for path in updated if self._is(path, Rng)}
        sites = (self.leaves[path] for path in self.state if self._is(path, Rng))
        return [site.path for site in sites if site.owner in drawing and is_key(site)]

    def _find_totals(self, jaxpr: Jaxpr, outputs: dict[str, int]) -> dict[str, str]:
        """Fill in `totals`, and return the error text for each leaf that cannot be merged.

        `outputs` has the position of each updated leaf among the jaxpr's outputs.
        """
        followed = {path for path in outputs if not self._is(path, Rng)}
        given = [{path: UNTOUCHED} if path in followed else {} for path in sorted(self.state)]
        found, misused = dict(enumerate(flows(jaxpr, given))), {}
        for path in filter(followed.__contains__, outputs):
            flow = found[outputs[path]]
            total = total_of(flow, path)
            is_count = total is SUM and not self.is_one_batch
            if is_count and len(flow) > 1 and not self._is(path, Log):
                misused[path] = _DIFFERS  # what it adds depends on state that moves
            if total is not None and (is_count or self._is(path, Log)):
                self.totals[path] = total
                found[outputs[path]] = {other: flow[other] for other in flow if other != path}
        return misused | {
            path: _READS_LOG if self._is(path, Log) else _READS_COUNT
            for flow in found.values()
            for path in flow
            if path in self.totals or self._is(path, Log)
        }

    def _start(self, path: str, index: jax.Array) -> Any:
        old = self.state[path]
        if path in self.keys:
            return folded(index + 1, old)
        return self.totals[path].start(jnp.asarray(old)) if path in self.totals else old

    def _error(self, leaf: Site, why: str) -> MutabilityError:
        assert leaf.owner is not None
        who = describe(leaf.owner.value, join(self.step.path, leaf.owner.path))
        return MutabilityError(f"Under `tm.vmap`, {who} {why.format(name=leaf.local_path)}")


_DIFFERS = (
    "gave {name!r} a different value for each example, but can keep only one. Call it on the "
    "whole batch, or turn the update off, as `eval()` does for BatchNorm. Or give `tm.vmap` an "
    "`axis_name`, and reduce over that: `BatchNorm(axis_name=...)`, or "
    "`jax.lax.pmean(value, axis_name)`."
)
_READS_COUNT = (
    "adds to {name!r}, which the call also reads, so it would differ by example. To add to it once "
    "for the whole batch, give `tm.vmap` an `axis_name`."
)
_READS_LOG = (
    "reads the log {name!r}, which would depend on the examples before. Here a log may be set, or "
    "be updated with `+=`, `jnp.maximum` or `jnp.minimum`. Keep any other use in a local variable."
)


def _differing(values: dict[str, Any], index: jax.Array) -> list[str]:
    """The paths of the values that the innermost `vmap`, whose index this is, has mapped."""
    found: list[str] = []
    probe = custom_vmap(lambda values, index: jnp.zeros(()))

    @probe.def_vmap
    def note(size: int, mapped: Any, *_: Any) -> tuple[Any, bool]:
        found.extend(path for path in values if mapped[0][path])
        return jnp.zeros(()), False

    if values:
        probe(values, index)
    return found
