"""`init`: trace one pass over a model, and compute only what some weight depends on."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from treemod.core.paths import Role, Site, join, rebuild, walk, walk_from
from treemod.core.sealing import check_tree
from treemod.core.storage import (
    Node,
    flags_of,
    is_fresh,
    is_initialized,
    mark_fresh,
    storage,
    store,
)
from treemod.core.vocabulary import MISSING, MutabilityError
from treemod.placement.autocast import casting_to
from treemod.placement.declared import declared_device, is_meta_device
from treemod.placement.devices import META
from treemod.placement.meta import split_arrays, unknown, unknown_p
from treemod.placement.moving import check_rules, put
from treemod.placement.sharding import Plan
from treemod.run.frames import entered
from treemod.run.inputs import as_inputs, resolve_method
from treemod.run.keys import Seed
from treemod.run.lazy import InitPass
from treemod.run.state import writable
from treemod.run.tracing import current_trace, evaluate, is_eager, is_tracer, needed_equations

N = TypeVar("N", bound=Node)

# Given a pass and its root, a context for the call. On leaving, both are still usable.
Watcher = Callable[[InitPass, Any], contextlib.AbstractContextManager[Any]]


def init_in_place(module: N, key: Any, inputs: Any, method: Any) -> N:
    if not is_fresh(module) or not is_eager():
        why = (
            "this call is inside a JAX transform, whose tracers would leak"
            if is_fresh(module)
            else "this one is a child, a copy or already initialized, and others may rely on it"
        )
        raise MutabilityError(
            f"`init(inplace=True)` is only for a {type(module).__name__} fresh from its "
            f"constructor, but {why}. Use `model = model.init(key)`."
        )
    store(module, storage(init(module, key, inputs, method)))
    mark_fresh(module, not is_initialized(module))
    return module


def init(
    module: N,
    key: Any,
    inputs: Any = MISSING,
    method: Any = "__call__",
    *,
    abstract: bool = False,
    finish: bool = True,
    path: str = "",
    watcher: Watcher | None = None,
) -> N:
    """An initialized copy of `module`, which is at `path` in some larger model.

    With `abstract`, every new leaf is a shape. Without `finish`, modules are not marked as
    initialized, since a pass with inputs is to follow.
    """
    seed, outer = Seed(key), current_trace()
    call = None if inputs is MISSING else resolve_method(module, method)
    arrays, rebuild_inputs = split_arrays(None if call is None else as_inputs(inputs))
    real = [array for array in arrays if type(array) is not jax.ShapeDtypeStruct]
    outcome = _Outcome(abstract)

    def run(*tracers: Any) -> list[Any]:
        state = InitPass(seed, outer, abstract=abstract, has_inputs=call is not None or not finish)
        with state.active(), casting_to(None):
            root = state.adopt(Site(path, module))
            if call is not None:
                given = iter(tracers)
                traced = rebuild_inputs(
                    unknown(a) if type(a) is jax.ShapeDtypeStruct else next(given) for a in arrays
                )
                watching = watcher(state, root) if watcher else contextlib.nullcontext()
                with watching, writable(root, True), entered(root, path), state.calling(root):
                    call(root, *traced.args, **traced.kwargs)
            return outcome.take(state, state.result(root, finish))

    closed = jax.make_jaxpr(run)(*real)
    result = outcome.computed(closed, real, path)
    _check(result)
    return result


class _Outcome:
    """Carries the model out of the trace: its tracers as outputs, and all else as it is."""

    def __init__(self, abstract: bool) -> None:
        self.abstract = abstract

    def take(self, state: InitPass, model: Any) -> list[Any]:
        self.unplaced = state.unplaced
        leaves, self.treedef = jax.tree.flatten(model)
        leaves = [state.shapes.get(id(leaf), (None, leaf))[1] for leaf in leaves]
        tracers = list(filter(is_tracer, leaves))
        numbers = iter(range(len(tracers)))
        self.leaves = [_Output(next(numbers)) if is_tracer(leaf) else leaf for leaf in leaves]
        return tracers

    def computed(self, closed: Any, args: list[Any], path: str) -> Any:
        sites = walk_from(Site(path, self.treedef.unflatten(self.leaves)))
        outvars = closed.jaxpr.outvars
        values: dict[Site, Any] = {}
        wanted: dict[Site, Any] = {}
        for site in sites:
            if type(site.value) is _Output:
                var = outvars[site.value.number]
                if self.abstract or is_meta_device(declared_device(site)):
                    values[site] = jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype)
                else:
                    wanted[site] = var
            elif isinstance(site.value, jax.Array) and self._was_assigned(site):
                values[site] = site.value
        _check_known(closed.jaxpr, wanted)
        results = evaluate(closed.jaxpr, closed.consts, args, list(wanted.values()))
        # A literal comes back as a NumPy scalar.
        values |= {s: jax.numpy.asarray(value) for s, value in zip(wanted, results, strict=True)}
        devices = [self._device(site, value) for site, value in values.items()]
        placed = put(list(values), list(values.values()), devices)
        return rebuild(sites, dict(zip(values, placed, strict=True)))

    def _was_assigned(self, site: Site) -> bool:
        return site.owner is not None and join(site.owner.path, site.field) in self.unplaced

    def _device(self, site: Site, value: Any) -> Any:
        device = declared_device(site)
        if type(value) is not jax.ShapeDtypeStruct or is_meta_device(device):
            return device
        return Plan(device.mesh, device.rules, meta=True) if isinstance(device, Plan) else META


class _Output:
    def __init__(self, number: int) -> None:
        self.number = number


def _check_known(jaxpr: Any, wanted: dict[Site, Any]) -> None:
    def is_unknown(outvars: list[Any]) -> bool:
        return any(e.primitive is unknown_p for e in needed_equations(jaxpr, outvars))

    if is_unknown(list(wanted.values())):
        path = next(site.path for site, var in wanted.items() if is_unknown([var]))
        raise ValueError(
            f"{path!r} is computed from the values of an array that is only a shape. Give `init` "
            "real inputs. (The layers inside `tm.nn.Scan` see only the shapes of theirs.)"
        )


def _check(model: Node) -> None:
    check_tree(model)
    for site in walk(model):
        if site.role is Role.MODULE:
            flags = flags_of(site.value)
            if flags.own_device and isinstance(flags.device, Plan) and is_initialized(site.value):
                check_rules(flags.device, site.value)
