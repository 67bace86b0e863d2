"""Chains of layers and functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Self

from numpy.typing import DTypeLike

from treemod.core.storage import fields_of, flags_of, with_flags
from treemod.core.wording import brief
from treemod.module import Module
from treemod.nn.layer import Layer
from treemod.placement.devices import DeviceLike


class Sequential(Module):
    """Calls its entries in turn, each on the output of the one before.

    Entries are modules or plain functions. A positional entry's path is its position, and a
    named entry's is its name: `Sequential(Linear(8), jax.nn.relu, head=Linear(2))` has the leaves
    `0.kernel` and `head.kernel`. Index it by position, name or slice.

    Examples:
        >>> model = tm.nn.Sequential(tm.nn.Linear(4), jax.nn.relu, head=tm.nn.Linear(3))
        >>> model = model.init(0, jnp.ones((2, 4)))
        >>> list(model.state_dict())
        ['0.kernel', '0.bias', 'head.kernel', 'head.bias']
        >>> list(model[:-1].state_dict())
        ['0.kernel', '0.bias']
    """

    _init_adds_layers = False

    def __init__(
        self,
        /,
        *layers: Callable[..., Any],
        name: str | None = None,
        device: DeviceLike | None = None,
        dtype: DTypeLike | None = None,
        **named: Callable[..., Any],
    ) -> None:
        super().__init__(name=name, device=device, dtype=dtype)
        entries = {str(position): layer for position, layer in enumerate(layers)}
        if twice := entries.keys() & named.keys():
            raise ValueError(f"Sequential has two entries named {min(twice)!r}. Rename one.")
        for key, layer in (entries | named).items():
            _check_entry(key, layer)
            setattr(self, key, layer)
        self._order = (*entries, *named)

    def _after_replace(self, old: Module, names: frozenset[str]) -> Self:
        fields = fields_of(self)
        for key in names.intersection(fields.get("_order", ())):
            _check_entry(key, fields[key])
        return self

    @property
    def layers(self) -> tuple[Any, ...]:
        """The entries, in order."""
        fields = fields_of(self)
        return tuple(fields[key] for key in self._order)

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Any further arguments go to the first entry."""
        if not self._order and (args or kwargs):
            raise TypeError("An empty Sequential takes one argument.")
        for key in self._order:
            x, args, kwargs = getattr(self, key)(x, *args, **kwargs), (), {}
        return x

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, key) for key in self._order)

    def __getitem__(self, index: int | str | slice) -> Any:
        if isinstance(index, slice):  # the entries keep their paths
            part = Sequential(**{key: getattr(self, key) for key in self._order[index]})
            return with_flags(part, flags_of(self)._replace(tag=None))
        if isinstance(index, str) and index not in self._order:
            raise KeyError(f"Sequential has no entry {index!r}, only {self._order}.")
        return getattr(self, index if isinstance(index, str) else self._order[index])


def _check_entry(key: str, entry: object) -> None:
    if callable(entry) and not isinstance(entry, type):
        return
    message = f"Entry {key!r} of Sequential must be a module or a function, not {brief(entry)}."
    if isinstance(entry, list | tuple):
        message += " Unpack a list: `Sequential(*layers)`."
    elif isinstance(entry, type):
        message += f" Construct it: `{brief(entry)}(...)`."
    raise TypeError(message)


class Lambda(Layer):
    """A function as a module, so that it has a row in summaries and can be captured.

    Args:
        f: The function. It may not refer to a module, whose weights it would hide.

    Examples:
        >>> model = tm.nn.Sequential(jnp.negative, square=tm.nn.Lambda(jnp.square))
        >>> model(jnp.array([2, 3])).tolist()
        [4, 9]
        >>> list(model.named_modules())  # the plain function is not among them
        ['', 'square']
    """

    f: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.f):
            raise TypeError(f"Lambda takes a function, not {brief(self.f)}.")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.f(*args, **kwargs)
