"""Adapt Equinox, whose module is a pytree, with its state in an `eqx.nn.State`."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from treemod.core.arrays import is_array
from treemod.core.fields import read_signature
from treemod.core.fingerprints import Identity, fingerprint
from treemod.core.storage import is_module, open_node
from treemod.core.wording import brief
from treemod.nn.foreign.adapter import (
    Adapter,
    Address,
    Request,
    Variable,
    omitted_arguments,
    refusing_writes,
    signature_of,
)


# A module is stored as a tree of these classes, since its treedef does not survive pickling.
# `_Array` and `_Index` mark where an array and an `eqx.nn.StateIndex` were.
class _Array(NamedTuple):
    address: Address


class _Index(NamedTuple):
    address: Address


class _Default(NamedTuple):
    """Stands for a function that is a constructor's default. Those of `MLP` would not pickle."""

    cls: type
    name: str


class _Branch(NamedTuple):
    treedef: Any
    children: tuple[Any, ...]


class _Module(NamedTuple):
    cls: Any
    attributes: dict[str, Any]


def adapt(module: Any, state: Any) -> tuple[Adapter, list[Variable]]:
    if state is not None and not isinstance(state, eqx.nn.State):
        raise TypeError(
            "An Equinox module holds its own weights, so its variables can only be an "
            f"`eqx.nn.State`, not {brief(state)}."
        )
    variables: list[Variable] = []
    indices: dict[object, _Index] = {}  # by marker, since layers may share one

    def describe(value: Any, path: Address, state_field: str = "state") -> Any:
        if isinstance(value, eqx.nn.StateIndex):
            if value.marker not in indices:
                indices[value.marker] = _Index(path)
                variables.append(Variable(path, state_field, path, _state_at(value, state, path)))
            return indices[value.marker]
        if is_array(value):
            field = "params" if jnp.issubdtype(value.dtype, jnp.inexact) else "constants"
            variables.append(Variable(path, field, path, value))
            return _Array(path)
        if is_module(value) or (opened := open_node(value)) is None:
            return value
        if isinstance(value, eqx.nn.BatchNorm | eqx.nn.SpectralNorm):
            state_field = "stats"  # which freezing stops, unlike a cache or other state
        parts = {
            key: describe(child, (*path, key), state_field)
            for key, child in zip(*opened[:2], strict=True)
        }
        if isinstance(value, eqx.Module):
            attributes = {name: parts.get(name, item) for name, item in vars(value).items()}
            functions = _default_functions(type(value)).items()
            defaults = {k: _Default(type(value), k) for k, f in functions if attributes.get(k) is f}
            return _Module(type(value), attributes | defaults)
        treedef = jax.tree.structure(value, is_leaf=lambda child: child is not value)
        return _Branch(treedef, tuple(parts.values()))

    training, inference = (eqx.nn.inference_mode(module, mode) for mode in (False, True))
    pairs = zip(jax.tree.leaves(training), jax.tree.leaves(inference), strict=True)
    has_inference = any(one is False and other is True for one, other in pairs)
    return Equinox(describe(training, ()), has_inference), variables


@functools.cache
def _default_functions(cls: type) -> dict[str, Any]:
    parameters = read_signature(cls.__init__).parameters.values()
    return {
        p.name: p.default for p in parameters if p.default is not p.empty and callable(p.default)
    }


def _state_at(index: Any, state: Any, path: Address) -> Any:
    if state is not None:
        with contextlib.suppress(KeyError):
            return state.get(index)
    elif jax.tree.leaves(index.init):  # `make_with_state` leaves a placeholder with no leaves
        return index.init
    raise ValueError(
        f"Foreign was given no state for {'.'.join(map(str, path))!r}. Give it both results "
        "of `make_with_state`: `tm.nn.Foreign(*eqx.nn.make_with_state(Model)(...))`."
    )


def _build(value: Any, fill: Callable[[Any], Any]) -> Any:
    """Build a module from its stored form. `fill` gives the value for each `_Array` or `_Index`."""
    if isinstance(value, _Array | _Index):
        return fill(value)
    if isinstance(value, _Default):
        return _default_functions(value.cls)[value.name]
    if isinstance(value, _Branch):
        return value.treedef.unflatten([_build(child, fill) for child in value.children])
    if not isinstance(value, _Module):
        return value
    module = object.__new__(value.cls)
    for name, attribute in value.attributes.items():
        object.__setattr__(module, name, _build(attribute, fill))
    return module


@dataclasses.dataclass(frozen=True, repr=False)
class Equinox(Adapter):
    root: _Module = dataclasses.field(compare=False)
    has_inference: bool  # whether `inference_mode` changes anything
    widens_statistics = False

    def _method(self, method: str) -> tuple[list[inspect.Parameter], int | None] | None:
        """A method's arguments, and the position of the one for the state, if there is any."""
        indices: list[Any] = []
        module = _build(self.root, lambda x: indices.append(x) if type(x) is _Index else None)
        if (signature := signature_of(getattr(module, method, None))) is None:
            return None
        parameters = list(signature.parameters.values())
        found = (n for n, p in enumerate(parameters) if indices and _takes_state(p))
        return parameters, next(found, None)

    def signature(self, method: str) -> inspect.Signature | None:
        if (found := self._method(method)) is None:
            return None
        parameters, state = found
        return inspect.Signature([p for n, p in enumerate(parameters) if n != state])

    def mode_attributes(self) -> frozenset[str]:
        return frozenset({"inference", "deterministic"} if self.has_inference else ())

    def call(
        self, values: Mapping[Address, Any], key: jax.Array, request: Request
    ) -> tuple[Any, list[Variable]]:
        indices: dict[Address, Any] = {}

        def fill(slot: _Array | _Index) -> Any:
            value = values[slot.address]
            if type(slot) is _Array:
                return value
            return indices.setdefault(slot.address, eqx.nn.StateIndex(value))

        module = _build(self.root, fill)
        module = module if request.training else eqx.nn.inference_mode(module)
        args, kwargs = list(request.args), dict(request.kwargs)
        defaults = omitted_arguments(request)
        # Many modules take `key=None` to mean that they are not training.
        if "key" in defaults and (request.training or defaults["key"] is not None):
            kwargs["key"] = key
        parameters, position = self._method(request.method) or ([], None)

        def run() -> Any:
            fix = "Hold it in an `eqx.nn.StateIndex`, or use a local variable."
            with refusing_writes(module, eqx.Module, _comparison_key, fix):
                return getattr(module, request.method)(*args, **kwargs)

        if position is None:
            return run(), []
        state, parameter = eqx.nn.State(module), parameters[position]
        if parameter.kind is parameter.KEYWORD_ONLY or position > len(args):
            kwargs[parameter.name] = state
        else:
            args.insert(position, state)
        output, state = _without_state(run(), state)
        return output, [Variable(a, "state", a, state.get(index)) for a, index in indices.items()]


def _comparison_key(value: Any) -> Hashable:
    return Identity(value) if is_array(value) else fingerprint(value)


def _takes_state(parameter: inspect.Parameter) -> bool:
    if parameter.annotation is eqx.nn.State or str(parameter.annotation).endswith("nn.State"):
        return True
    return parameter.name == "state"


def _without_state(output: Any, given: Any) -> tuple[Any, Any]:
    """A method's output without the new state, and that state, or else the given one."""
    if isinstance(output, eqx.nn.State):
        return None, output
    items = output if type(output) is tuple else ()
    for position, item in enumerate(items):
        if isinstance(item, eqx.nn.State):
            rest = (*items[:position], *items[position + 1 :])
            return rest[0] if len(rest) == 1 else rest, item
    if any(map(_is_state, jax.tree.leaves(output, _is_state))):
        raise TypeError(
            f"The Equinox module returned its state deep inside {brief(output)}, where Foreign "
            "cannot take it out. Return it beside the output: `return output, state`."
        )
    return output, given


def _is_state(value: object) -> bool:
    return isinstance(value, eqx.nn.State)
