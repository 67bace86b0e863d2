"""Call a module through a JAX transform, with its path and a key going in and its updates out.

JAX copies whatever enters a transform, so the open `apply` would not know the module inside, and
its updates would be lost. `call_through` solves that once. `tm.through`, `tm.scan`, `tm.vmap` and
the wrappers in `nn/` each give it only their transform.
"""

from __future__ import annotations

import contextvars
import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from treemod.core.arrays import is_array
from treemod.core.fields import schema_of
from treemod.core.fingerprints import fingerprint
from treemod.core.kinds import Log, is_kind
from treemod.core.paths import Role, Site, rebuild, swap_children, walk
from treemod.core.storage import Node, fields_of, is_module, leaves_of
from treemod.core.tracing import current_trace, is_eager, is_staged, trace_state
from treemod.core.wording import brief
from treemod.define.hidden_modules import wrapping_fix
from treemod.edit.leaves import clone
from treemod.init.run import InitRun
from treemod.placement.declared import sharded_like
from treemod.placement.explicit import resplit
from treemod.placement.meta import is_meta, split_arrays
from treemod.run.apply import run_copy
from treemod.run.arguments import Inputs, Method, OnArrays, on_shapes, resolve_method
from treemod.run.errors import NeedsPlainCall, updated_twice_error
from treemod.run.keys import KeySource, Seed, key_if_any
from treemod.run.mutation import changed_leaves, same_leaves
from treemod.run.runs import applied_modules, is_applied, is_dry_run, report_update, run_for
from treemod.run.scope import (
    ONCE,
    Hook,
    Passes,
    as_if_traced,
    current_scope,
    path_of,
    within,
)
from treemod.tracebacks import entry_point

# The `trace_state()` of a transform that was entered outside `jit`, and compiles nothing itself.
_OP_BY_OP = contextvars.ContextVar[object]("treemod_op_by_op", default=None)


def is_compiled() -> bool:
    """Whether operations will be compiled together, as under `jit`.

    Outside `jit`, `tm.vmap` and `Remat` record operations too, but then run them one at a time. A
    `jax.lax.scan` or a `jit` that is new in each such record would compile at every call.
    """
    return _OP_BY_OP.get() != trace_state() and is_staged()


class Collector(Hook):
    """A hook that takes values out of calls.

    A tracer must not leave its transform. So it can take a value only in the trace that it was made
    in, or inside `call_through`, which returns the value as an output of the transform.
    """

    def __init__(self) -> None:
        self.trace: object = trace_state()
        self.values: list[tuple[Any, Any]] = []  # a label and a pytree for each

    def can_collect(self) -> bool:
        return self.trace == trace_state()

    @entry_point
    def through(self, passes: Passes) -> Callable[[Any], Self]:
        can_collect = self.can_collect()

        def inside(index: Any) -> Self:
            inner = copy.copy(self)
            inner.trace, inner.values = trace_state() if can_collect else None, []
            return inner

        return inside


class Effects(NamedTuple):
    """What a call gives beside its output."""

    updates: dict[str, Any]  # the child's new leaves, by path
    collected: list[list[Any]]  # the arrays that each `Collector` took
    of_arguments: tuple[dict[str, Any], ...] = ()  # the same for each module among the arguments


_Unpacker = Callable[[list[Any]], list[tuple[Any, Any]]]


class InnerCall:
    """Calls the child inside a transform. It is made outside, and holds no array."""

    def __init__(
        self,
        child: Node,
        method: Method,
        arguments: dict[int, Node],
        passes: Passes,
        new_trace: bool,
    ) -> None:
        """`arguments` are the arguments that are modules and may update state.

        Each is keyed by its index among all the arguments that are modules.
        """
        scope = current_scope()
        self.function = resolve_method(child, method)
        self.path = path_of(child)
        self.applying = is_applied(child)  # if not, the child can update nothing
        self.arguments = tuple((place, path_of(argument)) for place, argument in arguments.items())
        self.passes = passes
        # A loop has a trace of its own only if it is compiled.
        self.is_op_by_op = new_trace and not passes.is_loop and not is_compiled()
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
        modules, arguments = _modules_among(inputs) if self.arguments else [], []
        for place, path in self.arguments:
            argument = modules[place]
            arguments.append((clone(argument), argument))
            enter = functools.partial(within, enter, run=run_for(argument).nested(argument, path))
        token = _OP_BY_OP.set(trace_state() if self.is_op_by_op else _OP_BY_OP.get())
        try:
            output, updates = enter()
        finally:
            _OP_BY_OP.reset(token)
        of_arguments = tuple(changed_leaves(before, after) for before, after in arguments)
        packed = [_pack(hook) for hook in hooks if isinstance(hook, Collector)]
        self.unpackers = [unpack for _, unpack in packed]
        return output, Effects(updates, [arrays for arrays, _ in packed], of_arguments)


# `transform(step, child, key)` calls `step` inside a JAX transform, and returns its results.
TransformRunner = Callable[[InnerCall, Any, jax.Array | None], tuple[Any, Effects]]


def call_through(
    transform: TransformRunner,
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
    arguments = {place: m for place, m in among if is_applied(m) and not is_dry_run(m)}
    applied = [module for root in (child, *arguments.values()) for module in applied_modules(root)]
    for module in applied:
        run_for(module).note_call(module)  # only a copy of it will be called
    step = InnerCall(child, method, arguments, passes, new_trace)
    fields_before = {id(module): fields_of(module) for module in applied}
    key = key_if_any() if new_trace else None
    enter = functools.partial(transform, step, child, key)
    if passes is not ONCE:  # a loop may repeat a step, so even eagerly it may update only the child
        enter = functools.partial(as_if_traced, enter)
    try:
        output, effects = enter()
    except NeedsPlainCall:
        # Inside another transform a plain call would fail too, so only the outermost one tries.
        if first is None or not _is_directly_in_init(child):
            raise
        step(child, key, first(), jnp.int32(0) if passes.is_loop else None)
        output, effects = enter()
    all_updates = effects.updates, *effects.of_arguments
    for module, updates in zip((child, *arguments.values()), all_updates, strict=False):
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


def _is_directly_in_init(module: Node) -> bool:
    run = run_for(module)
    return isinstance(run, InitRun) and current_trace() is run.preparer.trace


def _modules_among(inputs: Inputs | None) -> list[Node]:
    return list(filter(is_module, leaves_of(inputs, is_module)))


def _write_back(child: Node, updates: dict[str, Any], before: dict[int, dict[str, Any]]) -> None:
    """Assign the updates that the transform's copy made to the modules that it was a copy of."""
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


def unstacked(arrays: list[Any], indices: range) -> Iterable[list[jax.Array]]:
    """For each index, every array's slice along its first axis."""
    arrays = [resplit(array, 0, None) for array in arrays]
    if is_eager():  # one at a time, so that a stack is never in memory twice
        return (_sliced(arrays, jax.device_put(np.int32(index))) for index in indices)
    parts = [jnp.unstack(array) for array in arrays]  # so that their gradients are stacked once
    return ([part[index] for part in parts] for index in indices)


@jax.jit
def _sliced(leaves: list[jax.Array], index: jax.Array) -> list[jax.Array]:
    return [jax.lax.dynamic_index_in_dim(leaf, index, keepdims=False) for leaf in leaves]


def unbound(caller: str, target: Any, method: Method) -> tuple[Node, Method]:
    """The module and the method to call, given a module or a bound method of one."""
    if isinstance(target, types.MethodType) and isinstance(target.__self__, Node):
        if method != "__call__":
            raise TypeError(f"`{caller}` was given both a method and `call_method`. Give one.")
        return target.__self__, target.__func__
    if not isinstance(target, Node):
        fix = wrapping_fix(
            target,
            "For a function that calls a module, give the module, and "
            "`call_method=lambda module, *args: ...`.",
        )
        raise TypeError(f"`{caller}` takes a module, not {brief(target)}. {fix}")
    resolve_method(target, method)
    return target, method


def bound(module: Node, run: Callable[[Any, Inputs], Any]) -> Callable[..., Any]:
    """`run` as a method of `module`. On a meta model it gives shapes, as a call does.

    The transforms take bound methods and return them, so they nest.
    """

    @entry_point
    def call(module: Node, /, *args: Any, **kwargs: Any) -> Any:
        is_abstract = current_scope().call is None and is_meta(module, args, kwargs)
        f = functools.partial(on_shapes, run) if is_abstract else run
        return f(module, Inputs(*args, **kwargs))

    return types.MethodType(call, module)


def through(
    transform: Callable[[Callable[..., Any]], Callable[..., Any]],
    module: Any,
    *,
    call_method: Method = "__call__",
) -> Callable[..., Any]:
    """A function that calls `module` under a transform that keeps shapes.

    JAX rebuilds what enters a transform, so a module's updates would be lost there. This brings
    them out: state, logs, captures and summary rows are those of a plain call. Like `tm.scan` and
    `tm.vmap`, it works in `init`, `apply`, a plain call, `tabulate` and `tm.plan`. What it returns
    counts as a method of the module, as does what `tm.vmap`, `tm.capture` and `tm.intervene`
    return, so they nest: `tm.scan(tm.vmap(cell), init, xs)`.

    A Python number among the arguments is static, so the transform needs no `static_argnums`. The
    module may change a list or a dict that it is given. Dropout and `KeySeq` draw as they would
    without the transform, but `tm.next_key()` gives other keys.

    For `cond` or `while_loop`, call `child.apply` inside, and assign the new child back. JAX reuses
    a function's trace for arguments with equal treedefs, so pass the child as an argument instead
    of closing over it. Don't give that same function a module from outside the model too: `apply`
    zeroes the logs of such a module and adds to those of a child, and one trace can't do both.

    Args:
        transform: Such as `jax.checkpoint` or `jax.jit`. It is given a function of arrays alone:
            the module's leaves, and those of the arguments. Other arguments are static. A module
            among the arguments keeps its updates too.
        module: The module, or a method of one. Its state is written back to it.
        call_method: A method's name, or a function of the module and the arguments.

    Examples:
        >>> class MyRemat(tm.Module):
        ...     module: tm.Module
        ...     def __call__(self, x):
        ...         return tm.through(jax.checkpoint, self.module)(x)
        >>> x = np.array([[1.0], [3.0]], "float32")
        >>> _, model = MyRemat(tm.nn.BatchNorm(momentum=0.5)).init(0, x).apply(x)
        >>> model.module.mean.tolist()
        [1.0]
    """
    if not callable(transform) or isinstance(transform, Node):
        raise TypeError(
            f"`through` takes a transform first, not {brief(transform)}: "
            "`tm.through(jax.checkpoint, module)(x)`."
        )
    module, method = unbound("through", module, call_method)

    def run(module: Node, inputs: Inputs) -> Any:
        def transformed(step: InnerCall, child: Node, key: jax.Array | None) -> tuple[Any, Effects]:
            given = child, key, inputs
            arrays, rebuild = split_arrays(given)
            f = OnArrays(step, rebuild, type(child).__name__)
            call = transform(f)
            is_jit = isinstance(call, jax.stages.Wrapped)
            shares = is_jit and step.is_op_by_op and _can_share(step, method, inputs)
            step.is_op_by_op &= not is_jit
            if shares:
                about = (
                    method,
                    step.path,
                    step.applying,
                    step.arguments,
                    step.keys_root,
                    step.reseeds,
                )
                types = fingerprint(rebuild), *map(jax.typeof, arrays)
                f = _first_like(_ChildFunction((*about, *types), f))
                call = transform(f)
            return f.result(call(*arrays), given)

        return call_through(transformed, module, method, inputs=inputs, first=lambda: inputs)

    return bound(module, run)


@dataclasses.dataclass(frozen=True)
class _ChildFunction:
    about: Hashable  # all that its trace depends on
    f: OnArrays = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=256)
def _first_like(function: _ChildFunction) -> OnArrays:
    """`jax.jit` tells functions apart by identity, and would compile a new one at every call."""
    return function.f


def _can_share(step: InnerCall, method: Method, inputs: Inputs) -> bool:
    """Whether a call may reuse an earlier one's function: it holds nothing that can change."""
    is_closed = isinstance(method, str) or getattr(method, "__closure__", True) is None
    return (
        is_closed
        and not step.hooks
        and all(is_array(x) or type(x) in (bool, int, float, str) for x in leaves_of(inputs))
    )
