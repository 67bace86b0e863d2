"""Read and assign a module's attributes."""

from types import MappingProxyType
from typing import Any

import jax

from treemod.core.arrays import DType
from treemod.core.containers import Container
from treemod.core.fields import COMMON, check_name, schema_of
from treemod.core.spec import Spec
from treemod.core.storage import Draft, Node, fields_of, flags_of, storage
from treemod.core.tracing import is_eager, trace_state
from treemod.core.vocabulary import MISSING, MutabilityError
from treemod.placement.dtypes import cast
from treemod.placement.sharding import Partitioning, gathered
from treemod.run.construction import set_common
from treemod.run.mutation import watched_member
from treemod.run.runs import run_for
from treemod.run.scope import SCOPE, current_scope, describe, open_run_of

_lookup = object.__getattribute__


def read(module: Node, name: str, dtype: DType | None = None) -> Any:
    """`__getattribute__`: a field if there is one, so that the instance always wins.

    A layer gives `dtype` to have a weight cast first, so that a sharded one travels in 16 bits.
    """
    children, spec = storage(module)
    if type(spec) is Draft:
        value = spec.fields.get(name, MISSING)
        return _from_class(module, name) if value is MISSING else value
    if SCOPE.get()[-1] and (run := open_run_of(module)) is not None:  # [-1] is the runs
        value = run.read(module, name)
        if value is not MISSING:
            return _for_call(module, name, value, dtype)
    layout = spec.layout
    if name in layout.index:
        value = children[layout.index[name]]
        as_stored = dtype is None and type(spec.flags.device) is not Partitioning
        return value if as_stored else _for_call(module, name, value, dtype)
    if name in layout.statics:
        return layout.statics[name]
    if layout.is_watched:
        return watched_member(module, name, _from_class)
    return _from_class(module, name)


def reads_as_stored(spec: Spec) -> bool:
    """Whether `read` would now give each field of a module with this spec just as it is stored."""
    return not SCOPE.get()[-1] and type(spec.flags.device) is not Partitioning


def _for_call(module: Node, name: str, value: Any, dtype: DType | None) -> Any:
    """A field as a call computes with it: in `dtype`, if given, and gathered if it is sharded."""
    kind, call = schema_of(type(module)).kinds.get(name), current_scope().call
    partitioning = flags_of(module).device
    gathers = (
        type(partitioning) is Partitioning
        and partitioning.gathers
        and (call is not None or not is_eager())
    )
    if kind is None or (dtype is None and not gathers):
        return value

    def converted() -> Any:
        narrow = jax.tree.map(lambda leaf: cast(leaf, dtype), value)
        return gathered(narrow, partitioning) if gathers else narrow

    if call is None or not isinstance(value, Container | tuple):
        return converted()
    # A loop over `self.weights[i]` would otherwise gather every weight at every step.
    key, trace = (id(value), str(dtype)), trace_state()
    if key not in call.notes and trace == call.trace:
        call.notes[key] = value, converted()
    return call.notes[key][1] if key in call.notes else converted()


def _from_class(module: Node, name: str) -> Any:
    if name == "__dict__":
        return MappingProxyType(fields_of(module))
    if name in type(module)._schema.kinds:  # pyright: ignore[reportAttributeAccessIssue]
        raise AttributeError(
            f"{describe(module)} has not set {name!r} yet. Assign it in the constructor, or call "
            "`model = model.init(key, inputs)` if it is created from the inputs.",
            name=name,
        )
    return _lookup(module, name)


def write(module: Node, name: str, value: Any) -> None:
    """`__setattr__`: free in the constructor, and after that only as a run allows."""
    spec = storage(module)[1]
    if name == "__orig_class__":  # `Box[int](...)` offers its type arguments; they are not kept
        return
    if name in COMMON and type(spec) is Draft:
        set_common(spec, name, value)
    elif getattr(getattr(type(module), name, None), "fset", None) is not None:
        object.__setattr__(module, name, value)  # a property, whose setter comes back here
    elif type(spec) is Draft:
        check_name(type(module), name)
        spec.fields.pop(name, None)  # a field's place is that of its last assignment
        spec.fields[name] = value
    else:
        run_for(module).assign(module, name, value)


def delete(module: Node, name: str) -> None:
    """`__delattr__`: only in the constructor."""
    spec = storage(module)[1]
    if type(spec) is not Draft:
        raise MutabilityError(
            f"Cannot delete {name!r}: a {type(module).__name__} is immutable once constructed. "
            f"Use `model = model.replace({name}=None)`."
        )
    if spec.fields.pop(name, MISSING) is MISSING:
        raise AttributeError(f"{type(module).__name__} has no field {name!r} to delete.")
