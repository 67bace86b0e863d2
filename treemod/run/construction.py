"""Run a module's constructor on a draft, and then seal it."""

from typing import Any

from treemod.checks.constructors import constructor_arguments, is_generated
from treemod.checks.values import check_tree, seal
from treemod.core.fields import COMMON, default_of, has_default, schema_of
from treemod.core.storage import Draft, mark_fresh, pack, storage, store
from treemod.edit.surgery import checked_name
from treemod.placement.devices import resolve_device
from treemod.placement.dtypes import resolve_dtype
from treemod.placement.moving import pass_on_declarations


def construct(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
