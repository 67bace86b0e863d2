"""The one way to call a child through a JAX transform."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from treemod.core.fields import schema_of
from treemod.core.kinds import Log, is_kind
from treemod.core.paths import Role, Site, rebuild, swap_children, walk
from treemod.core.storage import Node, fields_of, is_module, leaves_of
from treemod.edit.leaves import clone
from treemod.placement.constraints import sharded_like
from treemod.placement.meta import split_arrays
from treemod.run.apply import run_copy
from treemod.run.errors import NeedsPlainCall, updated_twice_error
from treemod.run.hooks import Collector
from treemod.run.inputs import Inputs, Method, resolve_method
from treemod.run.keys import KeySource, Seed, key_if_any
from treemod.run.loops import unstacked
from treemod.run.mutation import changed_leaves, same_leaves
from treemod.run.runs import applied_modules, is_applied, is_dry_run, run_for
from treemod.run.scope import ONCE, Passes, as_if_traced, current_scope, path_of, within
from treemod.run.state import report_update


class Effects(NamedTuple):
    """What a call gives beside its output."""

    updates: dict[str, Any]  # the child's new leaves, by path
    collected: list[list[Any]]  # the arrays that each `Collector` took
    of_guests: tuple[dict[str, Any], ...] = ()  # the new leaves of each of the step's guests


_Unpacker = Callable[[list[Any]], list[tuple[Any, Any]]]


class Step:
    """Calls the child inside a transform. It is made outside, and holds no array."""

    def __init__(
        self, child: Node, method: Method, guests: dict[int, Node], passes: Passes
    ) -> None:
        """`guests` are the applied modules among the arguments, by their place among all there."""
        scope = current_scope()
        self.function = resolve_method(child, method)
        self.path = path_of(child)
        self.applying = is_applied(child)  # if not, the child can update nothing
        self.guests = tuple((place, path_of(guest)) for place, guest in guests.items())
        self.passes = passes
        self.keys_root = scope.keys.root if scope.keys else ""
        self.reseeds = scope.keys is not None and scope.keys.reseeds
        self.hooks = [hook.through(passes) for hook in scope.hooks]
        self.unpackers: list[_Unpacker] = []  # one for each collector, from the latest trace

    def __call__(
        self, child: Node, key: jax.Array | None, inputs: Inputs, index: Any = None
    ) -> tuple[Any, Effects]:
        """`child` is the transform's copy. `index` is the step of a loop."""
        hooks = tuple(inside(index) for inside in self.hooks)
        keys = None if key is None else KeySource(Seed(key), "call", self.keys_root, self.reseeds)

        def call(module: Node) -> Any:
            return self.function(module, *inputs.args, **inputs.kwargs)

        def run() -> tuple[Any, dict[str, Any]]:
            if self.applying:
                output, after = run_copy(child, self.path, call)
                return output, changed_leaves(child, after)  # or a scan would copy every weight
            with run_for(child).precision(child):
                return call(child), {}

        enter = functools.partial(within, run, root=(child, self.path), keys=keys, hooks=hooks)
        modules, guests = _modules_among(inputs) if self.guests else [], []
        for place, path in self.guests:
            guest = modules[place]
            guests.append((clone(guest), guest))
            enter = functools.partial(within, enter, run=run_for(guest).nested(guest, path))
        output, updates = enter()
        of_guests = tuple(changed_leaves(before, after) for before, after in guests)
        packed = [_pack(hook) for hook in hooks if isinstance(hook, Collector)]
        self.unpackers = [unpack for _, unpack in packed]
        return output, Effects(updates, [arrays for arrays, _ in packed], of_guests)


# `transform(step, child, key)` runs `step` inside a transform, and gives what came out of that.
Transform = Callable[[Step, Any, jax.Array | None], tuple[Any, Effects]]


def call_through(
    transform: Transform,
    child: Node,
    method: Method = "__call__",
    *,
    passes: Passes = ONCE,
    new_trace: bool = True,
    is_one_call: bool = True,
    inputs: Inputs | None = None,
    first: Callable[[], Inputs] | None = None,
) -> Any:
    """Call a child inside a transform, as if there were none.

    Its path, the hooks and a key go in. Its state, its logs and what the hooks collected come out.

    Args:
        transform: Hands the child and the key to the transform, and the effects back.
        child: The module, which gets the updates.
        method: What to call, as in `apply`.
        passes: How often the transform runs the step. Unless that is `ONCE`, the collected arrays
            come back with a leading axis, in the order of the calls.
        new_trace: False for a transform that starts none, so that keys are drawn as outside.
        is_one_call: False if each pass counts as a call of its own, as a step of `tm.scan` does.
        inputs: The arguments, if the step gets copies of them. Under a transform that runs `ONCE`,
            a module among them gets its updates as the child does.
        first: Gives the inputs of the first call. `init` makes that call outside the transform
            if a field is computed from them.
    """
    # If there are several passes, only the child's state goes from one to the next.
    among = enumerate(_modules_among(inputs) if current_scope().runs and passes is ONCE else ())
    guests = {place: m for place, m in among if is_applied(m) and not is_dry_run(m)}
    applied = [module for root in (child, *guests.values()) for module in applied_modules(root)]
    for module in applied:
        run_for(module).note_call(module)  # only a copy of it will be called
    step = Step(child, method, guests, passes)
    fields_before = {id(module): fields_of(module) for module in applied}
    key = key_if_any() if new_trace else None
    enter = functools.partial(transform, step, child, key)
    if passes is not ONCE:  # a loop may repeat a step, so even eagerly it may update only the child
        enter = functools.partial(as_if_traced, enter)
    try:
        output, effects = enter()
    except NeedsPlainCall:
        if first is None:
            raise
        step(child, key, first(), jnp.int32(0) if passes.is_loop else None)
        output, effects = enter()
    all_updates = effects.updates, *effects.of_guests
    for module, updates in zip((child, *guests.values()), all_updates, strict=False):
        if updates:
            _write_back(module, updates, fields_before)
    for module in applied if is_one_call else ():
        report_update(module, fields_before[id(module)])
    collectors = [hook for hook in current_scope().hooks if isinstance(hook, Collector)]
    for collector, unpack, arrays in zip(
        collectors, step.unpackers, effects.collected, strict=True
    ):
        for each in [arrays] if passes is ONCE else unstacked(arrays, range(passes.times)):
            collector.values += unpack(each)
    return output


def _modules_among(inputs: Inputs | None) -> list[Node]:
    return list(filter(is_module, leaves_of(inputs, is_module)))


def _write_back(child: Node, updates: dict[str, Any], before: dict[int, dict[str, Any]]) -> None:
    sites = walk(child)

    def swap(site: Site, changes: dict[Any, Any]) -> Any:
        if site.role is not Role.MODULE:
            return swap_children(site.value, changes)
        module, run = site.value, run_for(site.value)
        fields, kinds = fields_of(module), schema_of(type(module)).kinds
        for name, value in changes.items():
            if same_leaves(value, fields[name], is_module):
                continue
            if not same_leaves(fields[name], before.get(id(module), fields)[name], is_module):
                raise updated_twice_error(module, name)
            # A module from outside the model skips its logs, as it would without the transform.
            if run.is_applying(module) or not is_kind(kinds.get(name), Log):
                run.commit(module, name, value)
        return site.value

    new = {s: sharded_like(updates[s.path], s.value) for s in sites if s.path in updates}
    rebuild(sites, new, swap=swap)


def _pack(collector: Collector) -> tuple[list[Any], _Unpacker]:
    """A collector's arrays, which a transform can return, and the way back to its values."""
    labels = [label for label, _ in collector.values]
    arrays, rebuild_values = split_arrays([value for _, value in collector.values])
    return arrays, lambda arrays: list(zip(labels, rebuild_values(arrays), strict=True))
