"""Adapt Flax NNX, whose module is a mutable graph of variables. Each call builds it anew."""

import dataclasses
import importlib
import inspect
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from treemod.core.arrays import is_array
from treemod.core.fingerprints import fingerprint
from treemod.nn.foreign.adapter import (
    MODE_FLAGS,
    SET_BY_GRADIENT,
    UNNAMED,
    Adapter,
    Address,
    Request,
    Variable,
    omitted_arguments,
    refusing_writes,
    signature_of,
)

# By the name of a class of variables, its field. Variables of any other class are in `state`.
_FIELDS = {"Param": "params", "BatchStat": "stats", "Cache": "cache", "RngState": "streams"}


def _nnx() -> Any:
    """Import NNX on use, since Flax has releases in which NNX alone fails to import."""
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
    forms = {address: _describe_leaf(leaf) for address, leaf in leaves.items()}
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
    """The graph and the leaves of our own copy of a module. This removes what it has sown."""
    nnx = _nnx()
    nnx.pop(module, nnx.Intermediate)
    graph, state = nnx.split(module)
    return graph, dict(nnx.to_flat_state(state))


def _describe_leaf(leaf: Any) -> tuple[Any, Any]:
    """`(class, metadata)` for a variable, `(None, None)` for an array, or else `(None, leaf)`."""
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
                value = _cast(jnp.int32, value)
            variables.append(Variable(address, next(fields, "state"), address, value))
        elif is_array(leaf):
            variables.append(Variable(address, "constants", address, leaf))
    return variables


def _comparison_key(value: Any) -> Hashable:
    """The part of an attribute that a call may not change. Arrays are checked in the jaxpr."""
    nnx = _nnx()
    if isinstance(value, nnx.Variable):
        return None if isinstance(value, nnx.Intermediate) else fingerprint(_describe_leaf(value))
    leaves, treedef = jax.tree.flatten(value, is_leaf=lambda x: isinstance(x, nnx.Variable))
    if any(is_array(leaf) or isinstance(leaf, nnx.Variable) for leaf in leaves):
        return treedef, *(None if is_array(leaf) else _comparison_key(leaf) for leaf in leaves)
    return fingerprint(value)


def _cast(dtype: Any, array: Any) -> Any:
    is_shape = isinstance(array, jax.ShapeDtypeStruct)
    return jax.ShapeDtypeStruct(array.shape, dtype) if is_shape else array.astype(dtype)


@dataclasses.dataclass(frozen=True, repr=False)
class Nnx(Adapter):
    graph: Any = dataclasses.field(compare=False)
    forms: dict[Address, tuple[Any, Any]] = dataclasses.field(compare=False)
    flags: frozenset[str]  # the names of the attributes that hold the mode

    def _module(self, values: Mapping[Address, Any]) -> Any:
        """Build a new NNX module that holds these values."""
        nnx, leaves = _nnx(), []
        for address, (cls, about) in self.forms.items():
            value = values.get(address, None if cls else about)
            if cls is not None:
                is_count = value is not None and issubclass(cls, nnx.RngCount)
                value = cls.from_metadata(
                    _cast(jnp.uint32, value) if is_count else value, {**about}
                )
            leaves.append((address, value))
        return nnx.merge(self.graph, nnx.from_flat_state(leaves))

    def signature(self, method: str) -> inspect.Signature | None:
        if method != "__call__" and hasattr(_nnx().Module, method):
            return None
        return signature_of(getattr(self._module({}), method, None))

    def mode_attributes(self) -> frozenset[str]:
        return self.flags

    def stream_at(self, address: Address) -> str | None:
        cls, about = self.forms[address]
        return about.get("tag", UNNAMED) if cls and issubclass(cls, _nnx().RngKey) else None

    def is_set_by_gradient(self, address: Address) -> bool:
        cls = self.forms[address][0]
        return cls is not None and cls.__name__ == SET_BY_GRADIENT  # as `nnx.bridge` names it

    def call(
        self, values: Mapping[Address, Any], key: jax.Array, request: Request
    ) -> tuple[Any, list[Variable]]:
        nnx, module, kwargs = _nnx(), self._module(values), request.kwargs
        _set_mode(module, request.training)
        method = getattr(module, request.method)
        defaults = omitted_arguments(request)
        has_streams = any(map(self.stream_at, self.forms))
        # Many modules take `rngs=None` to mean that they are not training.
        is_wanted = request.training and not has_streams
        if "rngs" in defaults and (is_wanted or defaults["rngs"] is not None):
            kwargs = kwargs | {"rngs": nnx.Rngs(key)}
        fix = "Hold it in an `nnx.Variable`, made in the constructor, or use a local variable."
        with refusing_writes(module, nnx.Pytree, _comparison_key, fix):
            output = method(*request.args, **kwargs)
        return output, _variables(_split(module)[1])
