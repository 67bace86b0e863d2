"""What `Foreign` needs to know of a library."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from treemod.core.annotations import read_signature
from treemod.core.vocabulary import MutabilityError

# The names by which a module is told its mode, each with its value in training.
MODE_FLAGS = {
    **dict.fromkeys(("train", "training", "is_training", "enable_dropout"), True),
    **dict.fromkeys(("deterministic", "use_running_average", "inference"), False),
}

# The names of random streams: the one that may not draw in eval mode, and one that has no name.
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
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    training: bool
    # Where dropout is off: the key again, as another tracer, so that a jaxpr shows if it is used.
    dropout_key: jax.Array | None = None


class Adapter:
    """A module without its variables.

    Each is a frozen dataclass of plain data, so that two equal builds are one setting, and so that
    a pickle stores any JAX function in it by name. Its fields skip `==`, since a setting is
    compared by what it holds anyway. Pickles name these classes and their fields.
    """

    # Whether the library's norms compute in float32 from 16-bit inputs. If not, a module that has
    # statistics stays out of autocast.
    widens_statistics = True
    # Whether the module draws from the call's key by the names of streams.
    names_streams = False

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


def left_out(signature: inspect.Signature | None, request: Request) -> dict[str, Any]:
    """The default of each argument that the caller did not give, and that a keyword can."""
    return {
        p.name: p.default
        for position, p in enumerate(signature.parameters.values() if signature else ())
        if p.kind is p.KEYWORD_ONLY
        or (p.kind is p.POSITIONAL_OR_KEYWORD and position >= len(request.args))
        if p.name not in request.kwargs
    }


@contextlib.contextmanager
def refusing_writes(
    module: Any, opened: type, key: Callable[[Any], Hashable], fix: str
) -> Iterator[None]:
    """Raise if the block changes an attribute of a module that was built for one call.

    Objects of the class `opened` are looked into. Other values are compared by their `key`, which
    is None for one that may come and go.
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
