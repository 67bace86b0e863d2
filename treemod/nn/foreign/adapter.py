"""What `Foreign` needs to know of a library."""

import inspect
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jax

# The names by which a module is told its mode, each with its value in training.
MODE_FLAGS = {
    **dict.fromkeys(("train", "training", "is_training", "enable_dropout"), True),
    **dict.fromkeys(("deterministic", "use_running_average", "inference"), False),
}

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


class Adapter:
    """A module without its variables.

    Each is a frozen dataclass of plain data, so that two equal builds are one setting, and so that
    a pickle stores any JAX function in it by name. Its fields skip `==`, since a setting is
    compared by what it holds anyway. Pickles name these classes and their fields.
    """

    # Whether the library's norms compute in float32 from 16-bit inputs. If not, a module that has
    # statistics stays out of autocast.
    widens_statistics = True

    def signature(self, method: str) -> inspect.Signature | None:
        """The arguments that a caller may give. None if there is no such method."""
        raise NotImplementedError

    def mode_attributes(self) -> frozenset[str]:
        """The mode flags that `call` sets as attributes, so that their arguments may stay None."""
        return frozenset()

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
    parameters = list(inspect.signature(function).parameters.values())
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
