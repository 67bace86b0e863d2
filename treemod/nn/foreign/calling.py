"""Call the module that a `Foreign` wraps, and keep what the call changes.

No library says whether a call used its key, and their transforms return new arrays for variables
that did not change. So each call is traced, and its jaxpr answers both questions. Throughout,
`module` is the `Foreign`.
"""

import contextlib
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from treemod.core import MutabilityError, jaxprs
from treemod.core.arrays import is_array, is_tracer, is_typed_key
from treemod.core.jaxprs import nested_in, propagate, walk_equations
from treemod.core.paths import Site, walk_from
from treemod.core.wording import brief
from treemod.edit.stacks import folded
from treemod.init.run import add_fields
from treemod.key_seq import is_seeded
from treemod.nn.arithmetic import compiled, read_operand
from treemod.nn.dropout import key_for_rows, shard_axes_of, varying_axes
from treemod.nn.foreign.adapter import (
    DROPOUT,
    MODE_FLAGS,
    SET_BY_GRADIENT,
    UNNAMED,
    Adapter,
    Path,
    Place,
    Request,
    Variable,
    nested,
    omitted_arguments,
    paths_of,
    read,
    store_new,
)
from treemod.nn.foreign.summing import Context, evaluate
from treemod.placement.autocast import autocast_input, compute_dtype
from treemod.placement.dtypes import FLOAT32, cast
from treemod.placement.meta import split_arrays
from treemod.run.arguments import OnArrays
from treemod.run.runs import is_dry_run, require_initialized
from treemod.run.scope import describe

# The jaxpr of a call has a path for each input and output. These stand in for those that are not
# variables: the key, its copy for dropout, and the arrays in the call's arguments or result.
KEY, DROPOUT_KEY, ARGUMENT = ("key",), ("dropout key",), ("",)

# The operations that a library's transform may apply to a variable that it does not change.
_ONLY_MOVE = frozenset({"copy", "transpose", "reshard", "sharding_constraint"})

Sources = frozenset[Path]  # the inputs that a value is computed from


def call(module: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a method of the wrapped module, with its variables, mode and keys filled in."""
    adapter: Adapter = module._adapter
    if (signature := adapter.signature(method)) is None:
        raise TypeError(
            f"{describe(module)} wraps a module that has no `{method}`. Call one of its methods "
            "by name: `foreign.encode(x)`, or `foreign.apply(x, call_method='encode')`."
        )
    asked = Request(method, signature, args, kwargs, module.training and not module.frozen)
    known = len(module._places)
    if adapter.makes_variables:
        # Some variables are only made in training.
        in_training = _with_mode(adapter, asked._replace(training=True))
        add_fields(module, lambda: store_new(module, in_training))
    require_initialized(module)
    # The module is not given earlier losses, so it returns those of this call alone. Nor is it
    # given a cache that this call has just made, so it acts as in its library's own `init`.
    given = [
        place
        for n, place in enumerate(module._places)
        if not place.is_in("losses") and (n < known or not place.is_in("cache"))
    ]
    is_eval = not asked.training and not _asks_for_training(asked)
    request = _with_mode(adapter, asked)
    traced = _trace(module, given, request, is_eval)
    if is_dry_run(module):
        return traced.run({})[0]
    _refuse_changes(module, traced, is_eval, is_eval and _takes_mode(request))
    keys = _keys_per_row_and_shard(module, traced.dependencies, traced.arrays)
    output, changes = traced.run(keys)
    _store_changes(module, traced.stored, changes)
    if KEY in traced.dependencies.used:
        module.key = jax.random.split(module.key)[0]
    return output


def _with_mode(adapter: Adapter, request: Request) -> Request:
    """The request with each mode flag that the method takes, and that the caller left out."""
    flags = {
        name: MODE_FLAGS[name] == request.training
        for name, default in omitted_arguments(request).items()
        if name in MODE_FLAGS and not (default is None and name in adapter.mode_attributes())
    }
    return request._replace(kwargs=request.kwargs | flags)


def _passed_arguments(request: Request) -> dict[str, Any]:
    """The arguments of a call by name, including those that were given by position."""
    parameters = request.signature.parameters.values()
    names = (p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return dict(zip(names, request.args, strict=False)) | request.kwargs


def _takes_mode(request: Request) -> bool:
    """Whether the method is given a flag by which it can turn its dropout off."""
    passed = _passed_arguments(request)
    return any(passed.get(name) is not None for name in MODE_FLAGS.keys() - {"use_running_average"})


def _asks_for_training(request: Request) -> bool:
    """Whether the caller has passed a mode flag that is an array, or has its value in training."""
    passed = _passed_arguments(request)
    return any(
        is_array(passed[name]) or passed[name] == MODE_FLAGS[name]
        for name in passed.keys() & MODE_FLAGS.keys()
    )


def _trace(module: Any, given: list[Place], request: Request, is_eval: bool) -> "_TracedCall":
    """Trace the call. Under autocast, `is_wide` keeps it in float32 where 16 bits would not do."""
    is_wide = module.stats is not None and not module._adapter.widens_statistics
    if compute_dtype(module) is not None and not is_wide and _has_floating_state(module):
        # A module may refuse to write 16 bits into wider state, as Flax's attention does. To
        # narrow that state instead would stop a running total, so the call is made in float32.
        with contextlib.suppress(TypeError, ValueError):
            return _TracedCall(module, given, request, is_eval, is_wide=False)
        is_wide = True
    return _TracedCall(module, given, request, is_eval, is_wide)


def _has_floating_state(module: Any) -> bool:
    return any(map(_is_floating, jax.tree.leaves((module.cache, module.state))))


def _is_floating(leaf: Any) -> bool:
    return jnp.issubdtype(jax.typeof(leaf).dtype, jnp.floating)


class _TracedCall:
    """One call as a jaxpr, from the keys, the variables and the arguments' arrays."""

    def __init__(
        self, module: Any, given: list[Place], request: Request, is_eval: bool, is_wide: bool
    ) -> None:
        self.module = module
        self.stored = read(module, paths_of(module._places), getattr if is_wide else read_operand)
        # Only arrays are inputs of a jaxpr, so a variable that is a Python number becomes one.
        leaves = [x if is_array(x) else jnp.asarray(x) for x in self.stored.values()]
        self.arguments = (module.key, module.key), leaves, (request.args, request.kwargs)
        self.arrays, rebuild = split_arrays(self.arguments)
        paths, replaced = list(self.stored), list[Path]()

        def function(keys: Any, leaves: list[Any], inputs: Any) -> tuple[list[Any], Any, Any]:
            old = dict(zip(paths, leaves, strict=True))
            values = {p.address: p.value([old[path] for path in p.paths]) for p in given}
            args, kwargs = inputs = _autocast(module, inputs, is_wide)
            passed = [(variable, variable.get_raw_value()) for variable in _nnx_variables(inputs)]
            key = jax.random.split(keys[0])[1]
            dropout_key = jax.random.split(keys[1])[1] if is_eval else None
            output, variables = module._adapter.call(
                values, key, request._replace(args=args, kwargs=kwargs, dropout_key=dropout_key)
            )
            new = {path: x for path, x in _by_path(module, variables) if x is not old[path]}
            replaced[:] = new
            advanced = {
                n: value
                for n, (variable, before) in enumerate(passed)
                if (value := variable.get_raw_value()) is not before
            }
            return list(map(jnp.asarray, new.values())), output, advanced

        self.function = OnArrays(function, rebuild)
        self.closed = jax.make_jaxpr(self.function)(*self.arrays)
        self.replaced = replaced  # the paths for which the call gave another array
        self.dependencies = Dependencies(self.closed.jaxpr, [KEY, DROPOUT_KEY, *paths], replaced)

    def run(self, keys: dict[int, jax.Array]) -> tuple[Any, dict[Path, Any]]:
        """The output and the changed variables. `keys` replaces inputs, by index in `arrays`."""
        module, closed = self.module, self.closed
        arrays = [keys.get(n, array) for n, array in enumerate(self.arrays)]
        if any(jax.typeof(key) != jax.typeof(self.arrays[n]) for n, key in keys.items()):
            closed = jax.make_jaxpr(self.function)(*arrays)  # the keys now vary over shards
        if compute_dtype(module) is None:
            results = jax.extend.core.jaxpr_as_fun(closed)(*arrays)
        else:
            results = evaluate(Context(describe(module)), closed, *arrays)
        if any(module._adapter.is_set_by_gradient(place.address) for place in module._places):
            results = [
                _refuse_gradient(describe(module), x) if _is_floating(x) else x for x in results
            ]
        new, output, advanced = self.function.result(results, self.arguments)
        for n, variable in enumerate(_nnx_variables(self.arguments[2])):
            if n in advanced:
                variable.set_raw_value(advanced[n])
        changes = dict(zip(self.replaced, new, strict=True))
        if keys:
            changes |= self._shared_streams()
        return output, {path: changes[path] for path in self.dependencies.changed}

    def _shared_streams(self) -> dict[Path, Any]:
        """NNX's next streams. They come from the stored keys, so all rows and shards agree."""
        wanted = [path[0] == "streams" for path in self.dependencies.outputs]
        if not any(wanted):
            return {}
        jaxpr = jaxprs.pruned(self.closed.jaxpr, wanted)
        values = jaxprs.evaluate(jaxpr, self.closed.consts, self.arrays)
        return dict(zip(itertools.compress(self.dependencies.outputs, wanted), values, strict=True))


def _refuse_gradient(who: str, x: jax.Array) -> jax.Array:
    """Return `x`, but raise if it is differentiated."""

    def refuse(*_: Any) -> NoReturn:
        raise TypeError(
            f"{who} wraps Flax's float8 layers, which can only predict here: their gradients "
            f"underflow unless each step replaces the scales in {SET_BY_GRADIENT!r}. To train, "
            "build them without `dot_general_cls`, give Foreign only `{'params': params}`, and use "
            "`setup_mixed_precision()`."
        )

    same = jax.custom_vjp(lambda x: x)
    same.defvjp(lambda x: (x, None), refuse)
    return same(x)


def _refuse_changes(module: Any, traced: _TracedCall, is_eval: bool, takes_mode: bool) -> None:
    """Refuse a call that overwrites a weight, or that goes on training in eval mode."""
    first = {path[0]: ".".join(path) for path in reversed(traced.dependencies.changed)}
    if name := first.get("params", first.get("constants")):
        raise MutabilityError(
            f"The module in {describe(module)} overwrote {name!r}, which is not state, so the new "
            "value would be lost. Make it an `nnx.Variable`. In place of NNX's `WeightNorm` or "
            "`SpectralNorm`, put treemod's around the Foreign."
        )
    if is_eval and ("stats" in first or _may_drop_out(module, traced.dependencies, takes_mode)):
        what, otherwise = f"updates {first.get('stats')!r}", ""
        if "stats" not in first:
            what = "drops out, or draws from a key that could be for dropout"
            otherwise = (
                " If the noise is meant for eval too, pass the module a key in the call, or draw "
                "from a Flax stream of its own, as in `nnx.Rngs(0, noise=1)`. Haiku's and "
                "Equinox's key is also allowed once the module takes `is_training`."
            )
        raise RuntimeError(
            f"{describe(module)} is in eval mode or frozen, but the module that it wraps still "
            f"{what}. Give that module an argument named `train` or `is_training`, which Foreign "
            "fills in, or pass its own flag in the call: "
            f"`self.net(x, testing=not self.net.training or self.net.frozen)`.{otherwise}"
        )


def _autocast(module: Any, inputs: Any, wide: bool) -> Any:
    if compute_dtype(module) is None:
        return inputs
    arrays, rebuild = split_arrays(inputs)
    return rebuild(cast(x, FLOAT32) if wide else autocast_input(module, x) for x in arrays)


def _nnx_variables(inputs: Any) -> list[Any]:
    """The NNX variables in the arguments, as in `rngs=rngs`. The caller expects them to change."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return []
    values = (site.value for site in walk_from(Site("", inputs)))
    return [
        x for x in values if isinstance(x, nnx.Variable) and not isinstance(x, nnx.Intermediate)
    ]


def _by_path(module: Any, variables: list[Variable]) -> Iterator[tuple[Path, Any]]:
    """Each array of the variables that a call returned, with the path where it is stored."""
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


def _store_changes(module: Any, stored: dict[Path, Any], changes: dict[Path, Any]) -> None:
    """Assign each field that has changed, as any module assigns its state."""
    totals = {path: stored[path] + loss for path, loss in changes.items() if path[0] == "losses"}
    fields = nested(stored | changes | totals) if changes else {}
    for field in dict.fromkeys(path[0] for path in changes):
        if field == "losses":
            if module.applying:
                module.losses = fields[field]
        elif field != "stats" or not module.frozen:
            setattr(module, field, fields[field])


# Reading the jaxpr of a call.


class Dependencies:
    """Which variables a call uses, and which it changes, according to its jaxpr.

    The first inputs and outputs of the jaxpr are the arrays at the paths `inputs` and `outputs`.
    """

    def __init__(self, jaxpr: Any, inputs: list[Path], outputs: list[Path]) -> None:
        self._jaxpr = jaxpr
        self.inputs = inputs + [ARGUMENT] * (len(jaxpr.invars) - len(inputs))
        self.outputs = outputs + [ARGUMENT] * (len(jaxpr.outvars) - len(outputs))
        # An input is not counted as used if it only serves to advance NNX's random streams.
        _, self.used = self._prune_to(lambda field: field != "streams")
        drew = any(path[0] == "streams" for path in self.used)
        fields = {
            field
            for field in {path[0] for path in outputs}
            if (drew if field == "streams" else not self._passes_through(field))
        }
        self.changed = [path for path in outputs if path[0] in fields]

    def _prune_to(self, is_wanted: Callable[[str], bool]) -> tuple[Any, list[Path]]:
        """The part of the jaxpr that computes the wanted fields, and the inputs that it uses."""
        jaxpr, used = dce_jaxpr(self._jaxpr, [is_wanted(path[0]) for path in self.outputs])
        return jaxpr, list(itertools.compress(self.inputs, used))

    def _passes_through(self, field: str) -> bool:
        """Whether each new array of a field is only the old one, back from a transform."""
        jaxpr, used = self._prune_to(lambda other: other == field)
        own = [path for path in self.outputs if path[0] == field]
        if set(used) != set(own) or not _only_moves(jaxpr):
            return False
        return _sources(jaxpr, [frozenset({path}) for path in used]) == [{path} for path in own]


def _only_moves(jaxpr: Any) -> bool:
    return all(
        at.equation.primitive.name in _ONLY_MOVE or nested_in(at.equation).jaxprs
        for at in walk_equations(jaxpr)
    )


def _sources(jaxpr: Any, given: Sequence[Sources]) -> list[Sources]:
    """For each output, the paths of the inputs that it is computed from. A loop is read once."""

    def results(equation: core.JaxprEqn, operands: list[Sources]) -> list[Sources]:
        count = len(equation.outvars)
        # The inputs of a branch or of a loop's body are the last of the operands.
        bodies = [
            _sources(inner, operands[len(operands) - len(inner.invars) :])
            for inner in nested_in(equation).jaxprs
            if len(inner.invars) <= len(operands) and len(inner.outvars) == count
        ]
        return [Sources().union(*([body[n] for body in bodies] or operands)) for n in range(count)]

    return propagate(jaxpr, given, results, lambda _: Sources())


# The random keys of a call: whether it may drop out, and a key for each row and shard.


def _used_keys(module: Any, call: Dependencies) -> dict[Path, str | None]:
    """The keys that a call uses, each with its stream's name, or None if it feeds several."""
    adapter = module._adapter
    streams: dict[Path, str | None] = {DROPOUT_KEY: DROPOUT}
    streams[KEY] = None if adapter.names_streams else UNNAMED
    for place in module._places:
        if place.is_in("streams") and (name := adapter.stream_at(place.address)):
            streams |= dict.fromkeys(place.paths, name)
    return {path: streams[path] for path in call.used if path in streams}


def _may_drop_out(module: Any, call: Dependencies, takes_mode: bool) -> bool:
    """Whether a call draws from the stream for dropout, or from a key that may stand for it.

    A key with no name serves for all noise, so only a module that is told its mode may use it.
    """
    streams = _used_keys(module, call).values()
    return DROPOUT in streams or (UNNAMED in streams and not takes_mode)


def _keys_per_row_and_shard(
    module: Any, call: Dependencies, arrays: list[Any]
) -> dict[int, jax.Array]:
    """Replace the keys that a call uses, so that each row of a `vmap` and each shard has its own.

    The result has the new keys, by their index in `arrays`.
    """
    drawn, is_sharded = _used_keys(module, call), jax.sharding.get_abstract_mesh().manual_axes
    if not drawn or not (is_sharded or any(map(is_tracer, arrays))):
        return {}

    def mapped_like(*fields: str) -> jax.Array:
        pairs = zip(call.inputs, arrays, strict=True)
        return _mapped_like([x for path, x in pairs if path[0] in fields and is_tracer(x)])

    data, weights = mapped_like(*ARGUMENT, "cache", "state"), mapped_like("params", "constants")
    seeded = is_seeded()
    if (
        is_sharded
        and not seeded
        and (ARGUMENT not in call.inputs or varying_axes(weights) - varying_axes(data))
    ):
        raise RuntimeError(
            f"{describe(module)} draws random numbers under `shard_map` or `pmap`, and its inputs "
            "do not show which shards need their own. Say which key each gets: `model.apply(x, "
            "rng=jax.random.fold_in(key, jax.lax.axis_index(axes)))`, or `rng=key` for the same."
        )
    axes = shard_axes_of(module, data, seeded)
    keys = {n: arrays[n] for n, path in enumerate(call.inputs) if path in drawn}
    if axes:
        keys = {n: folded(jax.lax.axis_index(axes), key) for n, key in keys.items()}
    if seeded:
        return keys if axes else {}
    either = data | weights
    return {n: key_for_rows(key, either) for n, key in keys.items()}


@compiled
def _mapped_like(arrays: list[jax.Array]) -> jax.Array:
    """A scalar that is batched, or varies by shard, wherever any array is. Its value is unused."""
    numbers = (jax.random.key_data(x) if is_typed_key(x) else x for x in arrays)
    return functools.reduce(operator.or_, (x.any() for x in numbers), jnp.zeros((), bool))
