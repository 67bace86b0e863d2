"""Open a mapping of names to arrays, such as PyTorch's `state_dict()`, as a checkpoint."""

import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from treemod.checkpoint.format import (
    READABLE,
    Contents,
    Entry,
    Form,
    HostArray,
    form_of,
    unreadable_error,
)
from treemod.core.arrays import is_array, is_donated, is_tracer
from treemod.core.wording import brief, shape_text
from treemod.init.sampling import aligned_empty
from treemod.placement.transfers import on_host, require_whole

_TITLE = "the mapping"


def open_mapping(mapping: Mapping[str, Any]) -> Contents:
    """List the entries of a mapping without looking up their values."""
    for name in mapping:
        if not isinstance(name, str):
            raise TypeError(
                f"Cannot load {_TITLE}: its key {brief(name)} is not text. Name each array by "
                "its path, such as 'head.kernel'."
            )
    entries: dict[str, Entry] = {name: _MappingEntry(mapping, name) for name in mapping}
    return Contents(_TITLE, entries, other_names={}, metadata={}, is_external=True, folder=None)


class _MappingEntry:
    """An `Entry` of a mapping.

    It looks its value up each time and never keeps it. A lazy mapping, such as `numpy.load`
    returns, then has only one array in memory at a time.
    """

    def __init__(self, mapping: Mapping[str, Any], name: str) -> None:
        self.mapping = mapping
        self.name = name
        self.cached_form: Form | None = None

    @property
    def form(self) -> Form:
        return self.cached_form or self._remember_form(self._value())

    def describe(self) -> str:
        value = self._value()
        return str(_form(value) or shape_text(value.dtype, tuple(value.shape)))

    def read(self) -> HostArray:
        value = self._value()
        form = self._remember_form(value)
        if fault := _why_no_values(value):
            raise ValueError(f"Cannot load {self.name!r} from {_TITLE}: {fault}")
        require_whole(value, "load", self.name)
        array = aligned_empty(form.shape, form.dtype)
        try:
            array[...] = _to_numpy(value)
        except Exception as error:
            error.add_note(f"While reading {self.name!r} from {_TITLE}.")
            raise
        return array

    def _remember_form(self, value: Any) -> Form:
        self.cached_form = _form(value)
        if self.cached_form is None:
            raise unreadable_error(_TITLE, self.name, value.dtype)
        return self.cached_form

    def _value(self) -> Any:
        value = self.mapping[self.name]
        if _is_entry(value):
            return value
        inner = [
            f"`source[{name!r}]`"
            for name, part in self.mapping.items()
            if isinstance(part, Mapping) and any(is_array(x) or is_tensor(x) for x in part.values())
        ]
        fix = "convert it with `numpy.asarray`"
        if isinstance(value, Mapping):
            fix = "join its nested names with dots, as in 'head.kernel'"
        start = "Either"
        if inner:
            start = f"Pass the part that holds the weights, {' or '.join(inner)}, as the source. Or"
        raise TypeError(
            f"`tm.load` takes a flat mapping of names to arrays, but {self.name!r} is of type "
            f"{type(value).__name__}. {start} {fix}, or have `rename` give None to skip it."
        )


def _is_entry(value: Any) -> bool:
    return is_array(value) or is_tensor(value) or form_of(value) is not None


def _form(value: Any) -> Form | None:
    """The form of an array or a tensor, or None if its dtype cannot be read."""
    if not is_tensor(value):
        return form_of(value)
    name = _dtype_name(value)
    is_known = name in READABLE.values() or name == "complex128"
    return Form(np.dtype(name), tuple(value.shape)) if is_known else None


def _why_no_values(value: Any) -> str | None:
    if isinstance(value, jax.ShapeDtypeStruct) or (is_tensor(value) and value.is_meta):
        return "it is meta, a shape without values. Take it from a model that has its weights."
    if is_tracer(value):
        return "it is traced by a JAX transform, such as `jit`. Call `tm.load` outside."
    if is_donated(value):
        return "its buffer was donated or deleted. Use what the step returned, not what it took."
    return None


def _to_numpy(value: Any) -> HostArray:
    if is_tensor(value):
        return tensor_to_numpy(value)
    return on_host(value) if isinstance(value, jax.Array) else np.asarray(value)


# PyTorch's tensors, which are read without importing torch.


def is_tensor(value: Any) -> bool:
    """Whether a value is a PyTorch tensor. If torch has not been imported, it cannot be one."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def tensor_to_numpy(tensor: Any) -> HostArray:
    """A PyTorch tensor as a NumPy array of the same dtype, which may share its memory."""
    tensor, dtype = tensor.detach().to_dense(), np.dtype(_dtype_name(tensor))
    if tensor.is_floating_point() and dtype.itemsize <= 2:  # `numpy()` refuses bfloat16 and float8
        bits = getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}")
        tensor = tensor.resolve_neg().view(bits)
    return tensor.numpy(force=True).view(dtype)
