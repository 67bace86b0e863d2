"""Flax Linen: a module is a dataclass of settings, and its variables are in collections."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import errors, linen, traverse_util
from flax.core import DenyList

from treemod.core.wording import brief
from treemod.nn.foreign.adapter import (
    MODE_FLAGS,
    Adapter,
    Address,
    Request,
    Variable,
    signature_of,
)

_FIELDS = {"params": "params", "batch_stats": "stats", "cache": "cache"}
_NOT_KEPT = ("intermediates", "perturbations")


class _Recipe(NamedTuple):
    """A module's class, and its arguments but for the defaults, many of which do not pickle."""

    cls: type
    arguments: dict[str, Any]


class _Earlier(NamedTuple):
    """Stands for a module among the arguments of another. Linen shares one that is used twice."""

    number: int


def adapt(module: Any, variables: Any) -> tuple[Adapter, list[Variable] | None]:
    if module.scope is not None:
        module, bound = module.unbind()
        variables = bound if variables is None else variables
    recipes: list[_Recipe] = []
    _add_recipe(module, recipes, {})
    if variables is not None:
        _check(variables)
    return Linen(tuple(recipes)), None if variables is None else list(_variables(variables))


def _add_recipe(module: Any, recipes: list[_Recipe], seen: dict[int, _Earlier]) -> _Earlier:
    if id(module) not in seen:
        arguments = {
            field.name: _swapped(linen.Module, lambda m: _add_recipe(m, recipes, seen), value)
            for field in dataclasses.fields(module)
            if field.init and field.name != "parent"
            if (value := getattr(module, field.name)) is not field.default
            or field.name in MODE_FLAGS
        }
        seen[id(module)] = _Earlier(len(recipes))
        recipes.append(_Recipe(type(module), arguments))
    return seen[id(module)]


def _swapped(cls: type, f: Callable[[Any], Any], value: Any) -> Any:
    """A value with `f(x)` in place of each `x` of this class."""
    leaves, treedef = jax.tree.flatten(value, is_leaf=lambda x: isinstance(x, cls))
    if not any(isinstance(x, cls) for x in leaves):
        return value
    return treedef.unflatten([f(x) if isinstance(x, cls) else x for x in leaves])


def _check(variables: Any) -> None:
    if isinstance(variables, Mapping) and all(isinstance(v, Mapping) for v in variables.values()):
        names = {address[-1] for address in traverse_util.flatten_dict(dict(variables))}
        if "params" in variables or names.isdisjoint(("kernel", "embedding")):
            return
    raise TypeError(
        "The variables of a Linen module are a dict of collections, as its `init` gives, not "
        f"{brief(variables, depth=1)}. For weights alone, give `{{'params': params}}`."
    )


def _variables(collections: Any) -> Iterator[Variable]:
    for address, value in sorted(traverse_util.flatten_dict(dict(collections)).items()):
        collection = address[0]
        if collection in _FIELDS:
            yield Variable(address, _FIELDS[collection], address[1:], value)
        elif collection.endswith(("loss", "losses")) or (
            "loss" in collection and type(value) is tuple
        ):
            total = sum(jnp.sum(leaf, dtype=float) for leaf in jax.tree.leaves(value))
            yield Variable(address, "losses", address[collection == "losses" :], total)
        elif collection not in _NOT_KEPT and type(value) is not tuple:  # `sow` makes tuples
            yield Variable(address, "state", address, value)


@dataclasses.dataclass(frozen=True, repr=False)
class Linen(Adapter):
    recipes: tuple[_Recipe, ...] = dataclasses.field(compare=False)  # the outermost is last

    def signature(self, method: str) -> inspect.Signature | None:
        cls = self.recipes[-1].cls
        is_own = any(method in vars(base) for base in cls.__mro__ if not _is_linens(base))
        return signature_of(getattr(cls, method), skip=1) if is_own else None

    def mode_attributes(self) -> frozenset[str]:
        arguments = self.recipes[-1].arguments
        return frozenset(name for name in MODE_FLAGS if type(arguments.get(name)) is bool)

    def _module(self, request: Request) -> Any:
        taken = (self.signature(request.method) or inspect.Signature()).parameters
        # If the outermost module has no flag, it cannot pass one to those among its attributes.
        passes_none = MODE_FLAGS.keys().isdisjoint([*taken, *self.recipes[-1].arguments])
        modules: list[Any] = []
        for recipe in self.recipes:
            arguments = {
                name: _swapped(_Earlier, lambda earlier: modules[earlier.number], value)
                for name, value in recipe.arguments.items()
            }
            for name in MODE_FLAGS.keys() & arguments.keys():
                # None waits for an argument of the call, and Linen refuses to be given both.
                has_no_argument = name not in taken if recipe is self.recipes[-1] else passes_none
                if type(arguments[name]) is bool or (arguments[name] is None and has_no_argument):
                    arguments[name] = MODE_FLAGS[name] == request.training
            modules.append(recipe.cls(**arguments, parent=None))
        return modules[-1]

    def init(self, key: jax.Array, request: Request) -> list[Variable]:
        collections = self._module(request).init(
            {"params": key, "dropout": jax.random.fold_in(key, 0)},
            method=_method(request),
            mutable=DenyList(_NOT_KEPT),
        )
        return list(_variables(collections))

    def call(
        self, values: Mapping[Address, Any], key: jax.Array, request: Request
    ) -> tuple[Any, list[Variable]]:
        # Linen would draw any stream from "params", but its `scan` and `vmap` split streams by
        # name. So each stream that the call misses is added under its own name.
        streams = ["dropout"]
        while True:
            try:
                output, collections = self._module(request).apply(
                    traverse_util.unflatten_dict(values),
                    rngs={name: jax.random.fold_in(key, n) for n, name in enumerate(streams)},
                    method=_method(request),
                    mutable=DenyList(("params", *_NOT_KEPT)),
                )
                return output, list(_variables(collections))
            except errors.InvalidRngError as error:
                missed = [*re.findall(r'needs PRNG for "(.*?)"', str(error)), "params"]
                if not (new := [name for name in missed if name not in streams]):
                    raise
                streams.append(new[0])


def _is_linens(cls: type) -> bool:
    return cls in linen.Module.__mro__


def _method(request: Request) -> Callable[[Any], Any]:
    """The arguments go in a closure, since `apply` has keywords of its own."""
    return lambda module: getattr(module, request.method)(*request.args, **request.kwargs)
