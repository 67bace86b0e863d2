"""The three steps of `init`: prepare, trace and evaluate.

1. Prepare: copy the model, and make all that needs no inputs (`prepare.py`).
2. Trace: call the copy, so that layers create fields from their inputs (`run.py`).
3. Evaluate: compute the fields that depend on the inputs' values, and nothing else of the call.

The first two happen inside one `jax.make_jaxpr`, whose outputs are the fields of the third.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

from treemod.core import MISSING, MutabilityError
from treemod.core.arrays import is_tracer
from treemod.core.jaxprs import evaluate, needed_equations, pruned
from treemod.core.kinds import Rng, is_kind
from treemod.core.paths import Role, Site, join, leaves_by_path, rebuild, walk, walk_from
from treemod.core.storage import (
    Node,
    flags_of,
    is_fresh,
    is_initialized,
    leaves_of,
    mark_fresh,
    modules_in,
    storage,
    store,
)
from treemod.core.tracing import current_trace, is_eager
from treemod.define.values import check_tree
from treemod.edit.leaves import copy
from treemod.edit.modes import with_freezes_replayed
from treemod.edit.stacks import with_distinct_keys
from treemod.init.leaves import InitOptions
from treemod.init.prepare import Preparer
from treemod.init.run import InitRun
from treemod.init.sampling import ShapeCounts
from treemod.placement.autocast import casting_to
from treemod.placement.declared import declared_device, is_meta_device
from treemod.placement.devices import META
from treemod.placement.meta import split_arrays, unknown, unknown_p
from treemod.placement.moving import check_rules, put
from treemod.placement.sharding import Partitioning
from treemod.placement.transfers import require_same_on_hosts
from treemod.run.arguments import Inputs, Method, as_inputs, note_unpacking, resolve_method
from treemod.run.call import TRACED_BEFORE_INIT
from treemod.run.keys import KeyLike, KeySource, Seed, as_key
from treemod.run.scope import within

N = TypeVar("N", bound=Node)

# `watcher(call, tag, so_far)` lets a summary record the call that `init` makes. It must run
# `call()`. The modules are tagged with `tag`, and `so_far()` gives the partly built model.
Watcher = Callable[[Callable[[], object], object, Callable[[], Any]], object]


@dataclasses.dataclass
class _Output:
    """Stands for a leaf that is an output of the jaxpr."""

    number: int


class Traced(NamedTuple):
    """What is kept of the trace. It holds none of its tracers."""

    model: Site  # with an `_Output` in place of each tracer
    unplaced: set[str]  # the paths of fields that were given arrays, and not Initializers
    from_constructor: set[str]  # the paths of leaves whose arrays the user may still hold
    early_sources: set[str]  # as in `Preparer`
    overwritten: dict[str, bool]  # as in `Preparer`


def init(
    module: N,
    key: KeyLike,
    inputs: Any = MISSING,
    method: Method = "__call__",
    *,
    abstract: bool = False,
    finish: bool = True,
    path: str = "",
    watcher: Watcher | None = None,
) -> N:
    """An initialized copy of `module`, which is at `path` in some larger model.

    With `abstract`, every new leaf is a shape. Without `finish`, no module is marked as
    initialized, since an `init` with inputs may follow.
    """
    function = None if inputs is MISSING else resolve_method(module, method)
    arrays, rebuild_inputs = split_arrays(None if function is None else as_inputs(inputs))
    real = [array for array in arrays if type(array) is not jax.ShapeDtypeStruct]

    def prepare_and_call(run: InitRun, model: Node, tracers: Iterator[Any]) -> Node:
        root, on_shapes = run.preparer.prepare(Site(path, model)), run.preparer.options.abstract
        if function is not None:
            given = rebuild_inputs(
                unknown(a, on_shapes) if type(a) is jax.ShapeDtypeStruct else next(tracers)
                for a in arrays
            )
            _call(run, Site(path, root), function, given, watcher)
        return run.result(root, finish)

    def trace(model: Node, options: InitOptions) -> tuple[Traced, ClosedJaxpr]:
        traced: list[Traced] = []

        def new_leaves(*tracers: Any) -> list[Any]:
            run = InitRun(options)
            with casting_to(None):
                made = within(lambda: prepare_and_call(run, model, iter(tracers)), run=run)
            kept, outputs = _take_tracers(Site(path, made), run.preparer)
            traced.append(kept)
            return outputs

        closed = jax.make_jaxpr(new_leaves)(*real)
        return traced[0], closed

    options = InitOptions(Seed(key), current_trace(), abstract, init, ShapeCounts())
    traced, closed = trace(module, options)
    if any(traced.overwritten.values()):
        # The call assigned state that already had a value. Did it create that state, or update it?
        # If a second call assigns it too, it was an update, so start again and drop it.
        later, _ = trace(_evaluated(traced, closed, real, True), options._replace(abstract=True))
        updated = {field for field, initializing in later.overwritten.items() if not initializing}
        traced, closed = trace(module, options := options._replace(updated=updated))
    model = _evaluated(traced, closed, real, abstract)
    if traced.early_sources and closed.out_avals and not abstract:
        # A field may have been computed from a tied leaf before the leaf that it is tied to was
        # made. Start again, now that the value of that one is known.
        leaves = {site.path: site.value for site in walk_from(Site(path, model))}
        sources = {source: leaves.get(source) for source in traced.early_sources}
        model = _evaluated(*trace(module, options._replace(sources=sources)), real, abstract)
    if not abstract:
        require_same_on_hosts(lambda: _new_places(module, model), lambda _: [as_key(key)], "seed")
        model = _with_key_seed(module, model, key) if is_eager() else model
    # With a path, this is one copy in a stack. A predicate given to `freeze` must see the whole
    # stack, so the outer `init` replays the freezes.
    return _finished(model if path else with_freezes_replayed(model))


def init_in_place(module: N, key: KeyLike, inputs: Any, method: Method) -> N:
    """`init(inplace=True)`, which is allowed only while nothing else can hold the module."""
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
    if TRACED_BEFORE_INIT.pop(id(module), None) is not None:
        jax.clear_caches()  # a trace that closed over this object holds its old values
    return module


def _call(
    run: InitRun, root: Site, function: Callable[..., Any], inputs: Inputs, watcher: Watcher | None
) -> None:
    def call() -> object:
        try:
            return within(
                lambda: function(root.value, *inputs.args, **inputs.kwargs),
                root=(root.value, root.path),
                keys=KeySource(run.preparer.options.seed, "init"),
            )
        except TypeError as error:
            note_unpacking(error, inputs)
            raise

    run.preparer.in_call = True
    if watcher is None:
        call()
    else:
        watcher(call, run.tag, lambda: run.result(root.value, False))
    run.note_return(root.value)


def _new_places(before: Node, after: Node) -> Iterator[tuple[str, jax.sharding.Sharding]]:
    """The path and the sharding of each array that `init` made."""
    old = leaves_by_path(before)
    for path, leaf in leaves_by_path(after).items():
        if isinstance(leaf, jax.Array) and not isinstance(old.get(path), jax.Array):
            yield path, leaf.sharding


def _with_key_seed(before: Node, after: N, key: KeyLike) -> N:
    """The model, with the seed stored beside its new meta keys, so that `load` can make them."""
    if not any(type(leaf) is jax.ShapeDtypeStruct for leaf in leaves_of(after)):
        return after
    sites, old = walk(after), leaves_by_path(before)
    seed = np.asarray(jax.random.key_data(as_key(key))).tobytes()
    flags = {
        site.owner: flags_of(site.owner.value)._replace(key_seed=seed)
        for site in sites
        if site.owner and type(site.value) is jax.ShapeDtypeStruct and is_kind(site.kind, Rng)
        if type(old.get(site.path)) is not jax.ShapeDtypeStruct
    }
    return rebuild(sites, flags=flags)


def _finished(model: N) -> N:
    """The checked model, with no key held twice."""
    model = with_distinct_keys(model)
    check_tree(model)
    for module in modules_in(model):
        flags = flags_of(module)
        if flags.own_device and isinstance(flags.device, Partitioning) and is_initialized(module):
            check_rules(flags.device, module)
    return model


def _take_tracers(model: Site, preparer: Preparer) -> tuple[Traced, list[Any]]:
    """Inside the trace: split the model from its tracers, which become the jaxpr's outputs."""
    tracers: list[Any] = []

    def kept(leaf: Any) -> Any:
        if id(leaf) in preparer.stand_ins:
            return preparer.stand_ins[id(leaf)][1]
        if not is_tracer(leaf):
            return leaf
        tracers.append(leaf)
        return _Output(len(tracers) - 1)

    records = preparer.records.items()
    traced = Traced(
        model.holding(jax.tree.map(kept, model.value)),
        {join(path, name) for path, record in records for name in record.unplaced},
        {leaf for _, record in records for leaf in record.from_constructor},
        preparer.early_sources,
        preparer.overwritten,
    )
    return traced, tracers


def _evaluated(traced: Traced, closed: ClosedJaxpr, args: list[Any], abstract: bool) -> Any:
    """After the trace: the model with all its leaves computed, and on their declared devices."""
    sites = walk_from(traced.model)
    values: dict[Site, Any] = {}
    wanted: dict[int, Site] = {}
    for site in sites:
        if type(site.value) is not _Output:
            is_unplaced = site.owner and join(site.owner.path, site.field) in traced.unplaced
            if is_unplaced and isinstance(site.value, jax.Array):
                values[site] = site.value
        elif abstract or is_meta_device(declared_device(site)):
            aval: Any = closed.out_avals[site.value.number]
            values[site] = jax.ShapeDtypeStruct(aval.shape, aval.dtype)
        else:
            wanted[site.value.number] = site
    values |= _outputs(closed, args, wanted)
    if not abstract:
        shared = _maybe_shared(sites, values, traced.from_constructor)
        values |= zip(shared, copy([values.get(s, s.value) for s in shared]), strict=True)
    devices = [_device(site, value) for site, value in values.items()]
    placed = put(list(values), list(values.values()), devices)
    return rebuild(sites, dict(zip(values, placed, strict=True)))


def _maybe_shared(
    sites: list[Site], values: dict[Site, Any], from_constructor: set[str]
) -> list[Site]:
    """The leaves whose buffer may be another's or the caller's, and so unsafe to donate."""
    eager = is_eager()  # else the transform gives its results buffers of their own
    shared, seen = [], set()
    for site in sites:
        value = values.get(site, site.value)
        if site.role is Role.LEAF and isinstance(value, jax.Array):
            if id(value) in seen or (eager and (site in values or site.path in from_constructor)):
                shared.append(site)
            seen.add(id(value))
    return shared


def _outputs(closed: ClosedJaxpr, args: list[Any], wanted: dict[int, Site]) -> dict[Site, Any]:
    """The wanted outputs, which are given by number."""

    def only(*numbers: int) -> Jaxpr:
        chosen = set(numbers)
        return pruned(closed.jaxpr, [number in chosen for number in range(len(closed.out_avals))])

    if not wanted:
        return {}
    jaxpr = only(*wanted)
    if _needs_unknown(jaxpr):
        path = next(site.path for number, site in wanted.items() if _needs_unknown(only(number)))
        raise ValueError(
            f"{path!r} is computed from the values of an array that is only a shape. Give `init` "
            "real inputs. (The layers inside `tm.nn.Scan` see only the shapes of theirs.)"
        )
    results = evaluate(jaxpr, closed.consts, args)
    # A literal comes back as a NumPy scalar.
    return {wanted[n]: jnp.asarray(value) for n, value in zip(sorted(wanted), results, strict=True)}


def _needs_unknown(jaxpr: Jaxpr) -> bool:
    return any(equation.primitive is unknown_p for equation in needed_equations(jaxpr))


def _device(site: Site, value: Any) -> Any:
    """Where a new leaf goes: to its declared device, or the meta form of that if it is a shape."""
    device = declared_device(site)
    if type(value) is not jax.ShapeDtypeStruct or is_meta_device(device):
        return device
    return (
        Partitioning(device.mesh, device.rules, meta=True)
        if isinstance(device, Partitioning)
        else META
    )
