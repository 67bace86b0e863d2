"""Flax NNX: a module is a mutable graph of variables, which each call builds anew."""

import dataclasses
import importlib
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from treemod.core.arrays import is_array
from treemod.core.wording import warn
from treemod.nn.foreign.adapter import (
    MODE_FLAGS,
    Adapter,
    Address,
    Request,
    Variable,
    left_out,
    signature_of,
)

# By the name of a class of variables, its field. Variables of any other class are in `state`.
_FIELDS = {"Param": "params", "BatchStat": "stats", "Cache": "cache", "RngState": "streams"}


def _nnx() -> Any:
    """Not imported above, since Flax has releases in which NNX alone fails to import."""
    return importlib.import_module("flax.nnx")


def adapt(module: Any, variables: Any) -> tuple[Adapter, list[Variable]]:
    if variables is not None:
        raise TypeError(
            "An NNX module holds its own variables, so Foreign takes no others. Put them in "
            "first, with `nnx.update(module, state)`."
        )
    module = _nnx().clone(module)
    flags = _set_mode(module, True)  # so that a module given in either mode is the same setting
    graph, leaves = _split(module)
    forms = {address: _form(leaf) for address, leaf in leaves.items()}
    return Nnx(graph, forms, flags), _variables(leaves)


def _set_mode(module: Any, training: bool) -> frozenset[str]:
    """Set the mode in place. Gives the names of the attributes that hold it."""
    (module.train if training else module.eval)()
    found = set()
    for _, part in _nnx().iter_modules(module):
        for name in MODE_FLAGS.keys() & vars(part).keys():
            if type(getattr(part, name)) is bool:
                setattr(part, name, MODE_FLAGS[name] == training)
                found.add(name)
    return frozenset(found)


def _split(module: Any) -> tuple[Any, dict[Address, Any]]:
    """The graph and the leaves of a private module. What it has sown is left out."""
    nnx = _nnx()
    nnx.pop(module, nnx.Intermediate)
    graph, state = nnx.split(module)
    return graph, dict(nnx.to_flat_state(state))


def _form(leaf: Any) -> tuple[Any, Any]:
    """A variable's class and metadata; or None, and a leaf that is a setting."""
    if isinstance(leaf, _nnx().Variable):
        return type(leaf), dict(leaf.get_metadata())
    return None, None if is_array(leaf) else leaf


def _variables(leaves: dict[Address, Any]) -> list[Variable]:
    nnx, variables = _nnx(), []
    for address, leaf in leaves.items():
        if isinstance(leaf, nnx.Variable):
            fields = (f for name, f in _FIELDS.items() if isinstance(leaf, getattr(nnx, name)))
            value = leaf.get_raw_value()
            if isinstance(leaf, nnx.RngCount):  # a stack of two uint32s would be taken for a key
                value = _as(jnp.int32, value)
            variables.append(Variable(address, next(fields, "state"), address, value))
        elif is_array(leaf):
            variables.append(Variable(address, "constants", address, leaf))
    return variables


def _as(dtype: Any, array: Any) -> Any:
    is_shape = isinstance(array, jax.ShapeDtypeStruct)
    return jax.ShapeDtypeStruct(array.shape, dtype) if is_shape else array.astype(dtype)


@dataclasses.dataclass(frozen=True, repr=False)
class Nnx(Adapter):
    graph: Any = dataclasses.field(compare=False)
    forms: dict[Address, tuple[Any, Any]] = dataclasses.field(compare=False)
    flags: frozenset[str]

    def _module(self, values: Mapping[Address, Any]) -> Any:
        nnx, leaves = _nnx(), []
        for address, (cls, about) in self.forms.items():
            value = values.get(address, None if cls else about)
            if cls is not None:
                is_count = value is not None and issubclass(cls, nnx.RngCount)
                value = cls.from_metadata(_as(jnp.uint32, value) if is_count else value, {**about})
            leaves.append((address, value))
        return nnx.merge(self.graph, nnx.from_flat_state(leaves))

    def signature(self, method: str) -> inspect.Signature | None:
        if method != "__call__" and hasattr(_nnx().Module, method):
            return None
        return signature_of(getattr(self._module({}), method, None))

    def mode_attributes(self) -> frozenset[str]:
        return self.flags

    def call(
        self, values: Mapping[Address, Any], key: jax.Array, request: Request
    ) -> tuple[Any, list[Variable]]:
        nnx, module, kwargs = _nnx(), self._module(values), request.kwargs
        _set_mode(module, request.training)
        method, before = getattr(module, request.method), nnx.graphdef(module)
        defaults = left_out(signature_of(method), request)
        has_streams = any(cls and issubclass(cls, nnx.RngKey) for cls, _ in self.forms.values())
        # To many a module, `rngs=None` means that it is not training.
        is_wanted = request.training and not has_streams
        if "rngs" in defaults and (is_wanted or defaults["rngs"] is not None):
            kwargs = kwargs | {"rngs": nnx.Rngs(key)}
        output = method(*request.args, **kwargs)
        graph, leaves = _split(module)
        if graph != before and leaves.keys() == self.forms.keys():
            warn(
                f"{type(module).__name__} changed one of its attributes during a call. In Foreign "
                "that lasts for this call only. To keep the value, hold it in an `nnx.Variable`."
            )
        return output, _variables(leaves)
