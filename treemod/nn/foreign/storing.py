"""Keep a library's variables in the fields of a `Foreign`, as nested dicts of bare arrays."""

import functools
import itertools
import numbers
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from treemod.core.arrays import is_array
from treemod.core.initializer import Initializer
from treemod.core.paths import leaves_by_path
from treemod.core.wording import brief
from treemod.nn.foreign.adapter import Address, Request, Variable
from treemod.placement.meta import split_arrays
from treemod.run.jaxprs import evaluate
from treemod.run.runs import run_for

Path = tuple[str, ...]  # a field, and then the keys within it


class Place(NamedTuple):
    """Where one variable is kept."""

    address: Address
    paths: tuple[Path, ...]  # one for each of its arrays
    structure: Any  # its treedef; None for a bare array

    def is_in(self, field: str) -> bool:
        return any(path[0] == field for path in self.paths)

    def value(self, leaves: list[Any]) -> Any:
        return leaves[0] if self.structure is None else self.structure.unflatten(leaves)


def store_given(module: Any, variables: list[Variable] | None) -> None:
    """Set the fields in the constructor. Without variables, `params` waits for `init`."""
    module.key = Initializer(_itself)
    module._is_pretrained = variables is not None
    module._places, leaves = _placed(variables or [], ())
    if variables is not None:
        module.params = None
    for field, value in nested(leaves).items():
        setattr(module, field, value)


def store_new(module: Any, request: Request) -> None:
    """In `init`, add the variables that a call needs, and that no earlier call has made."""
    known = {place.address for place in module._places}
    # A name that is missing from pretrained weights is a mistake, which the call will report.
    given = ("params", "stats") if module._is_pretrained else ()
    arrays, rebuild = split_arrays((request.args, request.kwargs))
    places: list[Place] = []

    def init(key: jax.Array, *arrays: Any) -> list[Any]:
        args, kwargs = rebuild(arrays)
        # Calls use the first two parts of this key.
        made = module._adapter.init(
            jax.random.split(key, 3)[2], request._replace(args=args, kwargs=kwargs)
        )
        new = [v for v in made if v.address not in known and v.field not in given]
        places[:], leaves = _placed(new, module._places)
        return list(leaves.values())

    closed = jax.make_jaxpr(init)(module.key, *arrays)
    paths = paths_of(places)
    # All fields need one seed. Made again and read as stored, it belongs to no inner transform.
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
    return key


def _placed(
    variables: list[Variable], earlier: Sequence[Place]
) -> tuple[tuple[Place, ...], dict[Path, Any]]:
    """A place for each variable, and all their arrays by path."""
    names = _Names()
    for path in paths_of(earlier):
        names.take(path)
    places, leaves = [], {}
    for variable in variables:
        start = (variable.field, *variable.path)
        parts = leaves_by_path(variable.value)
        # A box around one array, as for partitioning, adds nothing to its path.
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


class _Names:
    """Makes paths that have no dots in their keys, and that do not run into each other."""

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
    """The value of each field that these paths are in."""
    fields: dict[str, Any] = {}
    for (*above, last), leaf in leaves.items():
        functools.reduce(lambda branch, key: branch.setdefault(key, {}), above, fields)[last] = leaf
    return fields
