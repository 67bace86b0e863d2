"""`init`: trace one pass over a model, and compute only what some weight depends on."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from treemod.core.paths import Role, Site, walk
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
from treemod.placement.meta import split_arrays, unknown
from treemod.placement.moving import check_rules
from treemod.placement.sharding import Plan
from treemod.run.frames import entered
from treemod.run.inputs import as_inputs, resolve_method
from treemod.run.keys import Seed
from treemod.run.lazy import InitPass
from treemod.run.outcome import Outcome
from treemod.run.state import writable
from treemod.run.tracing import current_trace, is_eager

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
    outcome = Outcome(path, abstract)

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
    result = outcome.computed(closed, real)
    _check(result)
    return result


def _check(model: Node) -> None:
    check_tree(model)
    for site in walk(model):
        if site.role is Role.MODULE:
            flags = flags_of(site.value)
            if flags.own_device and isinstance(flags.device, Plan) and is_initialized(site.value):
                check_rules(flags.device, site.value)
