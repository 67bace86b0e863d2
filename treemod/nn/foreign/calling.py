"""Call the module that a `Foreign` wraps, and keep what the call changes.

No library says whether a call used its key, and their transforms return new arrays for variables
that did not change. So each call is traced, and its jaxpr answers both questions.
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend.core
from jax.interpreters.partial_eval import dce_jaxpr

from treemod.core.paths import Site, walk_from
from treemod.core.wording import brief, warn
from treemod.init.run import add_fields
from treemod.nn.foreign.adapter import MODE_FLAGS, Adapter, Request, Variable, left_out
from treemod.nn.foreign.storing import Path, Place, nested, paths_of, read, store_new
from treemod.nn.foreign.summing import Context, evaluate
from treemod.nn.precision import read_operand
from treemod.placement.autocast import autocast_input, compute_dtype
from treemod.placement.dtypes import FLOAT32, cast
from treemod.placement.meta import split_arrays
from treemod.run.arguments import on_arrays
from treemod.run.runs import is_dry_run, require_initialized
from treemod.run.scope import describe

# What a transform may do to a variable on its way through.
_ONLY_MOVE = frozenset({"copy", "transpose", "reshard", "sharding_constraint"})


def call(module: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    adapter: Adapter = module._adapter
    if adapter.signature(method) is None:
        raise TypeError(
            f"{describe(module)} wraps a module that has no `{method}`. Call one of its methods "
            "by name: `foreign.encode(x)`, or `foreign.apply(x, call_method='encode')`."
        )
    asked = Request(method, args, kwargs, module.training and not module.frozen)
    known = len(module._places)
    if type(adapter).init is not Adapter.init:
        # Some variables are only made in training.
        in_training = _with_mode(adapter, asked._replace(training=True))
        add_fields(module, lambda: store_new(module, in_training))
    require_initialized(module)
    request = _with_mode(adapter, asked)
    stored = read(
        module, paths_of(module._places), getattr if _stays_wide(module) else read_operand
    )
    # Each call's losses start from nothing. A call that has just made a cache does not use it.
    given = [
        place
        for n, place in enumerate(module._places)
        if not place.is_in("losses") and (n < known or not place.is_in("cache"))
    ]
    output, changes, drew = _traced_call(module, stored, given, request)
    if not is_dry_run(module):
        if not asked.training and not _names_a_mode(adapter, asked):
            has_mode = bool(adapter.mode_attributes()) or request.kwargs.keys() != kwargs.keys()
            _warn_if_still_training(module, changes, drew and not has_mode)
        _keep(module, stored, changes)
        if drew:
            module.key = jax.random.split(module.key)[0]
    return output


def _stays_wide(module: Any) -> bool:
    return module.stats is not None and not module._adapter.widens_statistics


def _with_mode(adapter: Adapter, request: Request) -> Request:
    """The request with each mode flag that the method takes, and that the caller left out."""
    flags = {
        name: MODE_FLAGS[name] == request.training
        for name, default in left_out(adapter.signature(request.method), request).items()
        if name in MODE_FLAGS and not (default is None and name in adapter.mode_attributes())
    }
    return request._replace(kwargs=request.kwargs | flags)


def _names_a_mode(adapter: Adapter, request: Request) -> bool:
    """Whether the caller has passed a mode flag."""
    signature = adapter.signature(request.method)
    names = {*request.kwargs, *(signature.parameters if signature else ())}
    return not names.difference(left_out(signature, request)).isdisjoint(MODE_FLAGS)


def _warn_if_still_training(module: Any, changes: dict[Path, Any], drew: bool) -> None:
    moved = next((".".join(path) for path in changes if path[0] == "stats"), None)
    if moved or drew:
        warn(
            f"{describe(module)} is in eval mode or frozen, but the module that it wraps still "
            f"{f'updates {moved!r}' if moved else 'draws random numbers'}. Give that module an "
            "argument named `train` or `is_training`, which Foreign fills in, or pass its own "
            "flag in the call: `self.net(x, testing=not self.training)`."
        )


def _traced_call(
    module: Any, stored: dict[Path, Any], given: list[Place], request: Request
) -> tuple[Any, dict[Path, Any], bool]:
    """The output, the arrays that the call changed, and whether it used the module's own key."""
    replaced: list[Path] = []  # those for which the call gave another array
    jaxprs: list[Any] = []

    def run(key: jax.Array, leaves: list[Any], inputs: Any) -> tuple[list[Any], Any, Any]:
        old = dict(zip(stored, leaves, strict=True))
        values = {p.address: p.value([old[path] for path in p.paths]) for p in given}
        args, kwargs = inputs = _autocast(module, inputs, _stays_wide(module))
        passed = [(variable, variable.get_raw_value()) for variable in _nnx_variables(inputs)]
        output, variables = module._adapter.call(
            values, jax.random.split(key)[1], request._replace(args=args, kwargs=kwargs)
        )
        new = {path: leaf for path, leaf in _by_path(module, variables) if leaf is not old[path]}
        replaced.extend(new)
        advanced = {
            n: value
            for n, (variable, before) in enumerate(passed)
            if (value := variable.get_raw_value()) is not before
        }
        return list(map(jax.numpy.asarray, new.values())), output, advanced

    def traced(f: Callable[..., Any], *arrays: Any) -> Any:
        closed = jax.make_jaxpr(f)(*arrays)
        jaxprs.append(closed.jaxpr)
        if compute_dtype(module) is None:
            return jax.extend.core.jaxpr_as_fun(closed)(*arrays)
        return evaluate(Context(describe(module)), closed, *arrays)

    inputs = request.args, request.kwargs
    new, output, advanced = on_arrays(traced, run, module.key, list(stored.values()), inputs)
    for n, variable in enumerate(_nnx_variables(inputs)):
        if n in advanced:
            variable.set_raw_value(advanced[n])
    used = _Dependencies(jaxprs[0], [("key",), *stored], replaced)
    drawn = used.fields_behind_results()
    fields = {path[0] for path in replaced}
    changed = {f for f in fields if (f in drawn if f == "streams" else not used.passes_through(f))}
    changes = {path: leaf for path, leaf in zip(replaced, new, strict=True) if path[0] in changed}
    return output, changes, "key" in drawn


def _autocast(module: Any, inputs: Any, wide: bool) -> Any:
    if compute_dtype(module) is None:
        return inputs
    arrays, rebuild = split_arrays(inputs)
    return rebuild(cast(x, FLOAT32) if wide else autocast_input(module, x) for x in arrays)


def _nnx_variables(inputs: Any) -> list[Any]:
    """Those among the arguments, as in `rngs=rngs`, which the caller expects the call to change."""
    nnx = sys.modules.get("flax.nnx")
    values = (site.value for site in walk_from(Site("", inputs))) if nnx else ()
    return [x for x in values if nnx and isinstance(x, nnx.Variable)]


def _by_path(module: Any, variables: list[Variable]) -> Iterator[tuple[Path, Any]]:
    places = {place.address: place for place in module._places}
    for variable in variables:
        name = ".".join(map(str, (variable.field, *variable.path)))
        if (place := places.get(variable.address)) is None:
            raise ValueError(
                f"{describe(module)} has no variable {name!r}, which this call needs. For Linen or "
                "Haiku, give `init` inputs that reach it, or include it in the `variables` of "
                "Foreign. For NNX, create it before wrapping the module, as with `init_cache`."
            )
        leaves = jax.tree.leaves(variable.value)
        if len(leaves) != len(place.paths):
            raise ValueError(
                f"{describe(module)} tried to change {name!r} from {len(place.paths)} arrays to "
                f"{brief(variable.value)}. State keeps its structure, so that each step has the "
                "same treedef. Create it in full before the first call."
            )
        yield from zip(place.paths, leaves, strict=True)


class _Dependencies:
    """Reads a jaxpr whose first inputs and first outputs are the arrays at these paths."""

    def __init__(self, jaxpr: Any, inputs: list[Path], outputs: list[Path]) -> None:
        self.jaxpr, self.outputs = jaxpr, outputs
        self.inputs = _padded(inputs, len(jaxpr.invars))

    def _behind(self, is_wanted: Callable[[str], bool]) -> tuple[Any, set[Path]]:
        """The part that computes the outputs in some fields, and the inputs that it uses."""
        wanted = [is_wanted(path[0]) for path in _padded(self.outputs, len(self.jaxpr.outvars))]
        jaxpr, used = dce_jaxpr(self.jaxpr, wanted)
        return jaxpr, set(itertools.compress(self.inputs, used))

    def fields_behind_results(self) -> set[str]:
        """The fields on which anything depends, other than the random streams themselves."""
        return {path[0] for path in self._behind(lambda field: field != "streams")[1]}

    def passes_through(self, field: str) -> bool:
        """Whether the new arrays of a field are only its old ones, back from a transform."""
        jaxpr, used = self._behind(lambda other: other == field)
        return used == {path for path in self.outputs if path[0] == field} and _only_moves(jaxpr)


def _padded(paths: list[Path], length: int) -> list[Path]:
    """The call's own arguments and results are in no field."""
    return paths + [("",)] * (length - len(paths))


def _only_moves(jaxpr: Any) -> bool:
    for equation in jaxpr.eqns:
        inner = [value for value in jax.tree.leaves(equation.params) if hasattr(value, "eqns")]
        if not (all(map(_only_moves, inner)) if inner else equation.primitive.name in _ONLY_MOVE):
            return False
    return True


def _keep(module: Any, stored: dict[Path, Any], changes: dict[Path, Any]) -> None:
    """Assign each field that has changed, as any module assigns its state."""
    totals = {path: stored[path] + loss for path, loss in changes.items() if path[0] == "losses"}
    fields = nested(stored | changes | totals) if changes else {}
    for field, first in {path[0]: path for path in reversed(changes)}.items():
        if field in ("params", "constants"):
            warn(
                f"The module in {describe(module)} overwrote {'.'.join(first)!r}, which is not "
                "state, so the new value lasts for that call only. To keep it, make it an "
                "`nnx.Variable` or an `nnx.BatchStat`."
            )
        elif field == "losses":
            if module.applying:
                module.losses = fields[field]
        elif field != "stats" or not module.frozen:
            setattr(module, field, fields[field])
