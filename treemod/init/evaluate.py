"""Carry a model out of the trace of `init`, computing only what its leaves depend on."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr

from treemod.core.arrays import is_tracer
from treemod.core.paths import Role, Site, join, rebuild, walk_from
from treemod.core.tracing import is_eager
from treemod.edit.leaves import copy
from treemod.init.prepare import Preparer
from treemod.placement.declared import declared_device, is_meta_device
from treemod.placement.devices import META
from treemod.placement.meta import unknown_p
from treemod.placement.moving import put
from treemod.placement.sharding import Partitioning
from treemod.run.jaxprs import evaluate, needed_equations, pruned


@dataclasses.dataclass
class _Output:
    """Stands for a leaf that is an output of the jaxpr."""

    number: int


class Traced(NamedTuple):
    """What is kept of the trace. It holds none of its tracers."""

    model: Site
    unplaced: set[str]  # fields that were given arrays, and not Initializers
    borrowed: set[str]  # leaves that came from a constructor
    early_sources: set[str]
    overwritten: dict[str, bool]


def take_tracers(model: Site, preparer: Preparer) -> tuple[Traced, list[Any]]:
    """Inside the trace: the model without its tracers, and those, for the trace to return."""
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
        {leaf for _, record in records for leaf in record.borrowed},
        preparer.early_sources,
        preparer.overwritten,
    )
    return traced, tracers


def evaluated(traced: Traced, closed: ClosedJaxpr, args: list[Any], abstract: bool) -> Any:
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
        shared = _maybe_shared(sites, values, traced.borrowed)
        values |= zip(shared, copy([values.get(s, s.value) for s in shared]), strict=True)
    devices = [_device(site, value) for site, value in values.items()]
    placed = put(list(values), list(values.values()), devices)
    return rebuild(sites, dict(zip(values, placed, strict=True)))


def _maybe_shared(sites: list[Site], values: dict[Site, Any], borrowed: set[str]) -> list[Site]:
    """The leaves whose buffer may be another's or the caller's, and so unsafe to donate."""
    eager = is_eager()  # else the transform gives its results buffers of their own
    shared, seen = [], set()
    for site in sites:
        value = values.get(site, site.value)
        if site.role is Role.LEAF and isinstance(value, jax.Array):
            if id(value) in seen or (eager and (site in values or site.path in borrowed)):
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
    device = declared_device(site)
    if type(value) is not jax.ShapeDtypeStruct or is_meta_device(device):
        return device
    return (
        Partitioning(device.mesh, device.rules, meta=True)
        if isinstance(device, Partitioning)
        else META
    )
