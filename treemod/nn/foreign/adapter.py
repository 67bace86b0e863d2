"""Split another library's module into an `Adapter` and variables, which a `Foreign` stores.

The adapter is the module without its arrays, and each library has a subclass. The variables go
into the fields of the `Foreign`, as nested dicts of bare arrays.
"""

import contextlib
import functools
import inspect
import itertools
import numbers
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from treemod.core import MutabilityError
from treemod.core.arrays import is_array
from treemod.core.fields import read_signature
from treemod.core.jaxprs import evaluate
from treemod.core.kinds import Initializer
from treemod.core.paths import leaves_by_path
from treemod.core.wording import brief
from treemod.placement.meta import split_arrays
from treemod.run.runs import run_for

# The names by which a module is told its mode, each with its value in training.
MODE_FLAGS = {
    **dict.fromkeys(("train", "training", "is_training", "enable_dropout"), True),
    **dict.fromkeys(("deterministic", "use_running_average", "inference"), False),
}

# A stream is a named source of random keys, as in Flax. Drawing from `DROPOUT` is refused in eval
# mode. `UNNAMED` is NNX's default stream, and also stands for Haiku's and Equinox's one key.
DROPOUT, UNNAMED = "dropout", "default"

# Flax's collection for the scales of its float8 layers.
SET_BY_GRADIENT = "_overwrite_with_gradient"

# The library's own name for a variable.
Address = tuple[Hashable, ...]


class Variable(NamedTuple):
    """An array, or a pytree of them, and where `Foreign` should keep it."""

    address: Address
    field: str
    path: Iterable[Hashable]  # within the field
    value: Any


class Request(NamedTuple):
    """One call of the wrapped module."""

    method: str
    signature: inspect.Signature  # from `Adapter.signature`, which may be slow
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    training: bool
    # In eval mode, the key to use for dropout. It is a separate input of the call's jaxpr, which
    # therefore shows whether the module dropped out.
    dropout_key: jax.Array | None = None


class Adapter:
    """A module without its variables.

    Each subclass is a frozen dataclass of plain data. So two modules that were built alike are
    equal as a setting, and a pickle stores any JAX function in one by name. Fields may have
    `compare=False`, because treemod compares a setting by its contents and not by `==`. Pickles
    name the subclasses and their fields, so do not rename them.
    """

    # Whether the library's norms compute in float32 from 16-bit inputs. If not, a module that has
    # statistics stays out of autocast.
    widens_statistics = True
    # Whether the module draws from the call's key by the names of streams.
    names_streams = False
    # Whether the library makes variables from example inputs, in `init`.
    makes_variables = False

    def signature(self, method: str) -> inspect.Signature | None:
        """The arguments that a caller may give. None if there is no such method."""
        raise NotImplementedError

    def mode_attributes(self) -> frozenset[str]:
        """The mode flags that `call` sets as attributes, so that their arguments may stay None."""
        return frozenset()

    def stream_at(self, address: Address) -> str | None:
        """The name of the random stream whose key this variable is."""
        return None

    def is_set_by_gradient(self, address: Address) -> bool:
        """Whether the library's training step replaces this variable by its gradient."""
        return False

    def init(self, key: jax.Array, request: Request) -> list[Variable]:
        """The variables that a call needs, if the library makes them from the inputs."""
        return []

    def call(
        self, values: Mapping[Address, Any], key: jax.Array, request: Request
    ) -> tuple[Any, list[Variable]]:
        """The output, and at least those variables that the call changed."""
        raise NotImplementedError


def signature_of(function: object, skip: int = 0) -> inspect.Signature | None:
    """A function's signature without its first `skip` arguments. None if it is not callable."""
    if not callable(function):
        return None
    parameters = list(read_signature(function).parameters.values())
    named = [p for p in parameters[:skip] if p.kind is not p.VAR_POSITIONAL]
    return inspect.Signature(parameters[len(named) :])


def omitted_arguments(request: Request) -> dict[str, Any]:
    """The default of each argument that the caller left out, and that can be given by keyword."""
    return {
        p.name: p.default
        for position, p in enumerate(request.signature.parameters.values())
        if p.kind is p.KEYWORD_ONLY
        or (p.kind is p.POSITIONAL_OR_KEYWORD and position >= len(request.args))
        if p.name not in request.kwargs
    }


@contextlib.contextmanager
def refusing_writes(
    module: Any, opened: type, key: Callable[[Any], Hashable], fix: str
) -> Iterator[None]:
    """Raise if the block changes an attribute of `module`, which is thrown away after the call.

    Instances of `opened`, lists, tuples and dicts are searched in turn. Any other value is compared
    by `key(value)`, which is None for a value that the call may add or remove.
    """
    before = _attributes(module, opened, key)
    yield
    after = _attributes(module, opened, key)
    for path in reversed(before | after):
        if before.get(path) != after.get(path):
            raise MutabilityError(
                f"{type(module).__name__} changed its attribute {'.'.join(path)!r} in a call, but "
                f"Foreign keeps only variables, so the new value would be lost. {fix}"
            )


def _is_derived(cls: type, name: str) -> bool:
    """Whether an attribute is one of NNX's own records, or the value of a `cached_property`."""
    member = getattr(cls, name, None)
    return name.startswith("_pytree__") or isinstance(member, functools.cached_property)


def _attributes(
    module: Any, opened: type, key: Callable[[Any], Hashable]
) -> dict[tuple[str, ...], Hashable]:
    """Everything in a module that `refusing_writes` compares, by path."""
    found: dict[tuple[str, ...], Hashable] = {}
    seen: set[int] = set()
    queue: list[tuple[tuple[str, ...], Any]] = [((), module)]
    for path, value in queue:
        if isinstance(value, opened):
            parts = {k: v for k, v in vars(value).items() if not _is_derived(type(value), str(k))}
        elif isinstance(value, list | tuple | dict):
            parts = value if isinstance(value, dict) else dict(enumerate(value))
        else:
            found[path] = key(value)
            continue
        found[path] = type(value)
        if isinstance(value, tuple) or id(value) not in seen:
            seen.add(id(value))
            queue += [((*path, str(name)), parts[name]) for name in sorted(parts, key=str)]
    return found


# Storing the variables. In the rest of this file, `module` is the `Foreign`.


Path = tuple[str, ...]  # a field, and then the keys within it


class Place(NamedTuple):
    """Where a `Foreign` keeps one variable."""

    address: Address
    paths: tuple[Path, ...]  # one for each of its arrays
    structure: Any  # its treedef; None for a bare array

    def is_in(self, field: str) -> bool:
        return any(path[0] == field for path in self.paths)

    def value(self, leaves: list[Any]) -> Any:
        return leaves[0] if self.structure is None else self.structure.unflatten(leaves)


def store_given(module: Any, variables: list[Variable] | None) -> None:
    """Set the fields in the constructor. Without variables, `params` is left for `init` to set."""
    module.key = Initializer(_itself)
    module._is_pretrained = variables is not None
    module._places, leaves = _assign_places(variables or [], ())
    if variables is not None:
        module.params = None
    for field, value in nested(leaves).items():
        setattr(module, field, value)


def store_new(module: Any, request: Request) -> None:
    """In `init`, add the variables that a call needs, and that no earlier call has made.

    The library's `init` is only traced here. Each field gets an `Initializer` that evaluates its
    part of that jaxpr, so nothing is allocated on the meta device.
    """
    known = {place.address for place in module._places}
    # A name that is missing from pretrained weights is a mistake, which the call will report.
    given = ("params", "stats") if module._is_pretrained else ()
    arrays, rebuild = split_arrays((request.args, request.kwargs))
    places: list[Place] = []

    def init(key: jax.Array, *arrays: Any) -> list[Any]:
        args, kwargs = rebuild(arrays)
        # A call uses the first two keys of this split, so take the third.
        made = module._adapter.init(
            jax.random.split(key, 3)[2], request._replace(args=args, kwargs=kwargs)
        )
        new = [v for v in made if v.address not in known and v.field not in given]
        places[:], leaves = _assign_places(new, module._places)
        return list(leaves.values())

    closed = jax.make_jaxpr(init)(module.key, *arrays)
    paths = paths_of(places)
    # All the initializers must use the same key. It is created again, and read as `init` stored it,
    # so that it is not a tracer of a transform inside the model's call.
    module.key = Initializer(_itself)
    inputs = [run_for(module).read(module, "key"), *arrays]

    def initializer(field: str) -> Initializer:
        old = read(module, [path for path in paths_of(module._places) if path[0] == field])
        wanted = [path[0] == field for path in paths]
        jaxpr, used = dce_jaxpr(closed.jaxpr, wanted)

        def make(_key: jax.Array) -> Any:
            values = evaluate(jaxpr, closed.consts, list(itertools.compress(inputs, used)))
            new = dict(zip(itertools.compress(paths, wanted), values, strict=True))
            return nested(dict(sorted((old | new).items())))[field]

        return Initializer(make)

    if not hasattr(module, "params"):
        module.params = None
    for field in dict.fromkeys(path[0] for path in paths):
        if field == "losses":
            logs = [path for path in paths_of((*module._places, *places)) if path[0] == field]
            module.losses = nested(dict.fromkeys(sorted(logs), 0.0))[field]
        else:
            setattr(module, field, initializer(field))
    module._places = (*module._places, *places)


def _itself(key: jax.Array) -> jax.Array:
    """An initializer whose value is the key that it is given."""
    return key


def _assign_places(
    variables: list[Variable], earlier: Sequence[Place]
) -> tuple[tuple[Place, ...], dict[Path, Any]]:
    """A place for each variable, and all their arrays by path."""
    names = _PathMaker()
    for path in paths_of(earlier):
        names.take(path)
    places, leaves = [], {}
    for variable in variables:
        start = (variable.field, *variable.path)
        parts = leaves_by_path(variable.value)
        # A wrapper around one array, such as Flax's `Partitioned`, adds nothing to its path.
        own = {
            names.take(start if len(parts) == 1 else (*start, *inner.split("."))): leaf
            for inner, leaf in parts.items()
        }
        is_bare = list(parts) == [""]
        structure = None if is_bare else jax.tree.structure(variable.value)
        places.append(Place(variable.address, tuple(own), structure))
        leaves |= own
    for path, leaf in leaves.items():
        if not is_array(leaf) and not isinstance(leaf, numbers.Number | np.bool_):
            raise TypeError(
                f"Foreign cannot keep {brief(leaf)} at {'.'.join(path)!r}: a variable must hold "
                "arrays or numbers. Make it a plain attribute of its module."
            )
    return tuple(places), leaves


class _PathMaker:
    """Makes unique paths whose keys have no dots. A key that is taken gains a "_"."""

    def __init__(self) -> None:
        self.leaves: set[Path] = set()
        self.branches: set[Path] = set()

    def take(self, keys: Sequence[Hashable]) -> Path:
        path: Path = ()
        for position, key in enumerate(keys, 1):
            name = str(key).replace(".", "_") or "_"
            is_last = position == len(keys)
            while (*path, name) in self.leaves or (is_last and (*path, name) in self.branches):
                name += "_"
            path = (*path, name)
            (self.leaves if is_last else self.branches).add(path)
        return path


def paths_of(places: Iterable[Place]) -> list[Path]:
    return [path for place in places for path in place.paths]


def read(module: Any, paths: list[Path], get: Callable[..., Any] = getattr) -> dict[Path, Any]:
    """The arrays at these paths. `get` reads a field of the module."""
    fields = {field: get(module, field) for field in {path[0] for path in paths}}
    return {path: functools.reduce(operator.getitem, path, fields) for path in paths}


def nested(leaves: dict[Path, Any]) -> dict[str, Any]:
    """Turn arrays by path into a nested dict for each field."""
    fields: dict[str, Any] = {}
    for (*above, last), leaf in leaves.items():
        functools.reduce(lambda branch, key: branch.setdefault(key, {}), above, fields)[last] = leaf
    return fields
