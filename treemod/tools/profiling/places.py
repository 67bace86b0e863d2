"""Trace a function, and find which of its models each call belongs to, and where in that model.

A call's path starts at the outermost running module, which may be any module of any argument, and
which JAX's transforms have copied. Tags would name it, but they change treedefs, and the function
may pair its model with another tree. So it is known by its outline, and by the weights it reads.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from treemod.core.arrays import is_tracer
from treemod.core.jaxprs import Names, names_of, nested_in, propagate
from treemod.core.kinds import Parameter, is_kind
from treemod.core.paths import Role, Site, join, lineage, module_sites, relative, walk
from treemod.core.storage import Node, leaves_of, modules_in, storage
from treemod.run.scope import Call, Run, current_scope, with_own_traces, within
from treemod.summary.recording import Recorded, Recorder
from treemod.summary.rows import Report
from treemod.summary.survey import Evidence, survey

_CONSTANT = 0  # in place of an argument's id, for any array that the function closes over
# After these, the first operand is still the same weight: cast, placed, frozen or updated.
_SAME_WEIGHT = frozenset(
    "add convert_element_type copy reshard sharding_constraint stop_gradient sub".split()  # noqa: SIM905
)


class ModulePlace(NamedTuple):
    """A module: the name of its model, and its path there."""

    model: str
    path: str


class TracedCalls(NamedTuple):
    jaxpr: ClosedJaxpr
    places: dict[str, ModulePlace]  # for the named scope of each call
    reports: dict[str, Report]  # for the name of each model that was called


class RootRecorder(Recorder):
    """Records every call, with the call at which the known part of its path begins."""

    def __init__(self) -> None:
        super().__init__(object())
        self.roots: dict[Recorded, Call] = {}

    def sees(self, call: Call) -> bool:
        return True

    def enter(self, call: Call) -> None:
        super().enter(call)
        callers = list(call.and_callers())  # a path has `<Class>` for an unknown part
        unknown = (c.path for c in callers if c.path.endswith(f"<{type(c.module).__name__}>"))
        head = next(filter(call.path.startswith, unknown), "")
        starts = [each for each in callers if each.path == head]
        self.roots[self.calls[-1]] = (starts or callers)[-1]


def trace(
    run: Callable[..., Any], arrays: list[Any], arguments: Mapping[str, Any], shapes: list[Any]
) -> TracedCalls:
    """Trace `run(*arrays)`. `arguments` are their trees, by name, with `shapes` in their place."""
    recorders: list[RootRecorder] = []

    def watched(*arrays: Any) -> Any:
        recorders.append(RootRecorder())
        hooks = (*current_scope().hooks, recorders[-1])
        # While a run is open, no `apply` in the function goes back to an earlier version.
        return within(lambda: run(*arrays), hooks=hooks, run=Run())

    with with_own_traces():
        closed = jax.make_jaxpr(watched)(*arrays)
    recorder, reads = recorders[-1], collections.defaultdict(set)
    for names, array in _reads(closed.jaxpr, list(map(id, shapes)), ()):
        for name in names:
            reads[name].add(array)
    read_by_root: dict[Call, set[int]] = collections.defaultdict(set)
    for call in recorder.calls:
        read_by_root[recorder.roots[call]] |= reads[call.scope]

    models, found = _Models(arguments), dict[Call, ModulePlace | None]()
    places: dict[str, ModulePlace] = {}
    calls: dict[str, list[Recorded]] = collections.defaultdict(list)
    for call in recorder.calls:
        if (root := recorder.roots[call]) not in found:
            found[root] = models.find(root.module, read_by_root[root])
            if found[root] is None and call.parent is None:
                found[root] = models.add(root.module)
        # A module that has no row, such as one made during the call, counts as part of its caller.
        if (start := found[root]) is not None:
            place = models.nearest(start.model, join(start.path, relative(call.path, root.path)))
            places[call.scope] = place
            calls[place.model].append(dataclasses.replace(call, path=place.path))
    reports = {
        name: survey(sites, -1, Evidence(calls[name]))
        for name, sites in models.sites.items()
        if name in calls
    }
    return TracedCalls(closed, places, reports)


def _reads(jaxpr: Jaxpr, given: list[int | None], around: Names) -> list[tuple[Names, int]]:
    """The name stack of each equation that reads an argument, and the id of that array."""
    found: list[tuple[Names, int]] = []

    def note(equation: JaxprEqn, operands: list[int | None]) -> list[int | None]:
        names = around + names_of(equation)
        if inner := nested_in(equation).jaxprs:
            found.extend(read for each in inner for read in _reads(each, operands, names))
        else:
            found.extend((names, array) for array in operands if array is not None)
        is_same = equation.primitive.name in _SAME_WEIGHT
        return [operands[0] if is_same else None] * len(equation.outvars)

    # A loop's or a condition's own operands come first, so match from the end.
    inputs = ([None] * len(jaxpr.invars) + given)[len(given) :]
    propagate(jaxpr, inputs, note, lambda var: _CONSTANT if isinstance(var, Var) else None)
    return found


class _Models:
    """The outermost modules of the arguments, and any others that the function calls."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.sites: dict[str, list[Site]] = {}
        self._modules: dict[ModulePlace, Node] = {}
        # By outline, and then by the id of a leaf.
        self._holders: dict[Hashable, dict[int, ModulePlace]] = collections.defaultdict(dict)
        self._alike: dict[Hashable, set[ModulePlace]] = collections.defaultdict(set)
        self._others: dict[Hashable, ModulePlace] = {}
        for name, tree in arguments.items():
            for site in module_sites(Site(name, tree)):
                if site.owner is None:
                    self._add(site.path, site.value)
        for place, module in self._modules.items():
            outline = _outline(module)
            self._holders[outline] |= dict.fromkeys(map(id, leaves_of(module)), place)
            self._alike[outline, _settings(module)].add(place)

    def _add(self, name: str, model: Node) -> None:
        self.sites[name] = sites = walk(model)
        self._modules |= {
            ModulePlace(name, s.path): s.value for s in sites if s.role is Role.MODULE
        }

    def find(self, module: Node, read: set[int]) -> ModulePlace | None:
        """Find the module of the arguments that this is a copy of, given the arrays it read."""
        if _constants(module):
            return None
        outline = _outline(module)
        holders, alike = self._holders[outline], self._alike[outline, _settings(module)]
        found = {holders[array] for array in read if array in holders}
        if not found and _CONSTANT not in read:  # it has no weights, or they were computed
            found = alike
        elif len(found) > 1:
            found &= alike
        return next(iter(found)) if len(found) == 1 else None

    def add(self, module: Node) -> ModulePlace:
        """Name a model that is not known to be an argument after its class, as in `<MLP>`."""
        if (key := (_settings(module), _constants(module))) not in self._others:
            cls = type(module).__name__
            names = (f"<{cls} {n}>" if n > 1 else f"<{cls}>" for n in itertools.count(1))
            self._others[key] = ModulePlace(
                next(name for name in names if name not in self.sites), ""
            )
            self._add(self._others[key].model, module)
        return self._others[key]

    def nearest(self, model: str, path: str) -> ModulePlace:
        return next(p for each in lineage(path) if (p := ModulePlace(model, each)) in self._modules)


def _outline(module: Node) -> Hashable:
    """The paths and classes of a module and those beneath it, which no transform changes."""
    return tuple((site.path, type(site.value)) for site in module_sites(Site("", module)))


def _settings(module: Node) -> Hashable:
    return tuple(storage(each)[1].layout for each in modules_in(module))


def _constants(module: Node) -> tuple[int, ...]:
    """The ids of a module's parameters, if the function closes over them all."""
    sites = [site for site in walk(module) if site.role is Role.LEAF]
    weights = [site.value for site in sites if is_kind(site.kind, Parameter)]
    return () if any(map(is_tracer, weights)) else tuple(map(id, weights))
