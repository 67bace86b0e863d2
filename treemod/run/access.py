"""Read and assign a module's attributes."""

from types import MappingProxyType
from typing import Any, NoReturn

import jax

from treemod.core.fields import COMMON, check_name, schema_of
from treemod.core.kinds import Parameter, is_kind
from treemod.core.storage import Draft, Node, fields_of, flags_of, storage
from treemod.core.vocabulary import MISSING, MutabilityError
from treemod.placement.autocast import CONTEXT, compute_dtype
from treemod.placement.dtypes import cast
from treemod.placement.sharding import Plan, gathered
from treemod.run.construction import set_common
from treemod.run.frames import FRAME, describe
from treemod.run.lazy import pass_of
from treemod.run.state import update
from treemod.run.tracing import is_eager

_lookup = object.__getattribute__


def read(module: Node, name: str) -> Any:
    """`__getattribute__`: a field if there is one, so that the instance always wins."""
    children, spec = storage(module)
    if type(spec) is Draft:
        value = spec.fields.get(name, MISSING)
        return _from_class(module, name) if value is MISSING else value
    init = None if spec.flags.tag is None else pass_of(module)
    if init is not None and (value := init.read(module, name)) is not MISSING:
        return _as_used(module, name, value)
    layout = spec.layout
    if name in layout.index:
        value = children[layout.index[name]]
        as_stored = CONTEXT.value is None and type(spec.flags.device) is not Plan
        return value if as_stored else _as_used(module, name, value)
    return layout.statics[name] if name in layout.statics else _from_class(module, name)


def _as_used(module: Node, name: str, value: Any) -> Any:
    """A field's leaves, cast for autocast and gathered for a call on a sharded model."""
    kind = schema_of(type(module)).kinds.get(name)
    if kind is None:
        return value
    if is_kind(kind, Parameter) and (dtype := compute_dtype(module)) is not None:
        value = jax.tree.map(lambda leaf: cast(leaf, dtype), value)
    plan = flags_of(module).device
    if type(plan) is Plan and plan.gathers and (FRAME.get() is not None or not is_eager()):
        value = gathered(value, plan)
    return value


def _from_class(module: Node, name: str) -> Any:
    if name == "__dict__":
        return MappingProxyType(fields_of(module))
    if name in schema_of(type(module)).kinds:
        raise AttributeError(
            f"{describe(module)} has not set {name!r} yet. Assign it in the constructor, or call "
            "`model = model.init(key, inputs)` if it is created from the inputs.",
            name=name,
        )
    return _lookup(module, name)


def write(module: Node, name: str, value: Any) -> None:
    """`__setattr__`: free in the constructor, and after that only as `init` and `apply` allow."""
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
    elif (init := pass_of(module)) is not None:
        init.assign(module, name, value)
    else:
        update(module, name, value)


def delete(module: Node, name: str) -> None:
    """`__delattr__`: only in the constructor."""
    spec = storage(module)[1]
    if type(spec) is not Draft:
        _refuse_deletion(module, name)
    if spec.fields.pop(name, MISSING) is MISSING:
        raise AttributeError(f"{type(module).__name__} has no field {name!r} to delete.")


def _refuse_deletion(module: Node, name: str) -> NoReturn:
    raise MutabilityError(
        f"Cannot delete {name!r}: a {type(module).__name__} is immutable once constructed. "
        f"Use `model = model.replace({name}=None)`."
    )
