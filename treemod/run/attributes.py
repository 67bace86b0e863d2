"""Read and assign a module's attributes, in its constructor and after it.

A constructor writes freely to a `Draft`, which `construct` then seals into the module's storage.
After that, `read` finds fields in that storage, and `write` asks the module's run.
"""

from types import MappingProxyType
from typing import Any

import jax

from treemod.core import MISSING, MutabilityError
from treemod.core.arrays import DType
from treemod.core.containers import Container
from treemod.core.fields import COMMON, check_name, default_of, has_default, schema_of
from treemod.core.spec import Spec
from treemod.core.storage import Draft, Node, fields_of, flags_of, mark_fresh, pack, storage, store
from treemod.core.tracing import is_eager, trace_state
from treemod.define.classes import constructor_arguments, is_generated
from treemod.define.values import check_tree, seal
from treemod.edit.surgery import checked_name
from treemod.placement.devices import resolve_device
from treemod.placement.dtypes import cast, resolve_dtype
from treemod.placement.explicit import gathered
from treemod.placement.moving import pass_on_declarations
from treemod.placement.sharding import Partitioning
from treemod.run.mutation import watched_member
from treemod.run.runs import run_for
from treemod.run.scope import SCOPE, current_scope, describe, open_run_of
from treemod.tracebacks import entry_point

_lookup = object.__getattribute__


@entry_point
def construct(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`cls(*args, **kwargs)`: run the constructor on a draft, then check and seal each field."""
    module, draft = object.__new__(cls), Draft(cls)
    store(module, (draft, draft))
    if not is_generated(cls.__init__):
        kwargs = _prepare_for_written_constructor(module, kwargs)
    cls.__init__(module, *args, **kwargs)
    # `object.__setattr__(self, ...)`, the habit of frozen dataclasses, writes here.
    loose = object.__getattribute__(module, "__dict__")
    for name in list(loose):
        setattr(module, name, loose.pop(name))
    sealed = {name: seal(cls, name, value) for name, value in draft.fields.items()}
    store(module, pack(cls, sealed, draft.flags))
    check_tree(module)
    if draft.flags.own_device or draft.flags.own_dtype:
        store(module, storage(pass_on_declarations(module)))
    mark_fresh(module, True)
    return module


def _prepare_for_written_constructor(module: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Set the class's defaults, and any of `name`, `device` and `dtype` it has no parameter for."""
    for name, field in schema_of(type(module)).fields.items():
        if has_default(field):
            setattr(module, name, default_of(field))
    takes = constructor_arguments(type(module))
    for name in COMMON:
        if kwargs.get(name) is not None and name not in takes:
            setattr(module, name, kwargs[name])
    if "**" in takes:
        return kwargs
    return {name: value for name, value in kwargs.items() if name in takes or name not in COMMON}


def set_common(draft: Draft, name: str, value: Any) -> None:
    """Set `name`, `device` or `dtype` during construction. None leaves it as it is."""
    if value is None:
        return
    if name == "name":
        draft.flags = draft.flags._replace(name=checked_name(value))
    elif name == "device":
        draft.flags = draft.flags._replace(device=resolve_device(value), own_device=True)
    else:
        dtype = resolve_dtype(value)
        draft.flags = draft.flags._replace(dtype=dtype, own_dtype=True, keeps_precision=True)


def read(module: Node, name: str, dtype: DType | None = None) -> Any:
    """`__getattribute__`: the field of this name if there is one, and else the class's attribute.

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
