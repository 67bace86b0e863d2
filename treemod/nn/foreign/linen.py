"""Adapt Flax Linen, whose module is a dataclass of settings, with its variables in collections."""

import dataclasses
import functools
import inspect
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import errors, linen, traverse_util
from flax.core import DenyList

from treemod.core.wording import brief
from treemod.nn.foreign.adapter import (
    DROPOUT,
    MODE_FLAGS,
    SET_BY_GRADIENT,
    Adapter,
    Address,
    Request,
    Variable,
    signature_of,
)

_FIELDS = {"params": "params", "batch_stats": "stats", "cache": "cache"}
_NOT_KEPT = ("intermediates", "perturbations")


class _Recipe(NamedTuple):
    """A module's class and its arguments. Defaults are left out, since many do not pickle."""

    cls: type
    arguments: dict[str, Any]


class _Earlier(NamedTuple):
    """Stands for a module among the arguments of another, by the index of its recipe.

    A module that is used twice is built once, so that Linen still shares its variables.
    """

    number: int


def adapt(module: Any, variables: Any) -> tuple[Adapter, list[Variable] | None]:
    if module.scope is not None:
        module, bound = module.unbind()
        variables = bound if variables is None else variables
    recipes: list[_Recipe] = []
    _add_recipe(module, recipes, {})
    if variables is not None:
        _check_collections(variables)
    return Linen(tuple(recipes)), None if variables is None else list(_variables(variables))


def _add_recipe(module: Any, recipes: list[_Recipe], seen: dict[int, _Earlier]) -> _Earlier:
    """Append the recipes of the modules among a module's arguments, and then its own."""
    if id(module) not in seen:
        arguments = {
            field.name: _replace_instances(
                linen.Module, lambda m: _add_recipe(m, recipes, seen), value
            )
            for field in dataclasses.fields(module)
            if field.init and field.name != "parent"
            if (value := getattr(module, field.name)) is not field.default
            or field.name in MODE_FLAGS
        }
        seen[id(module)] = _Earlier(len(recipes))
        recipes.append(_Recipe(type(module), arguments))
    return seen[id(module)]


def _replace_instances(cls: type, f: Callable[[Any], Any], value: Any) -> Any:
    """A value with `f(x)` in place of each `x` of this class."""
    leaves, treedef = jax.tree.flatten(value, is_leaf=lambda x: isinstance(x, cls))
    if not any(isinstance(x, cls) for x in leaves):
        return value
    return treedef.unflatten([f(x) if isinstance(x, cls) else x for x in leaves])


def _check_collections(variables: Any) -> None:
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
        elif _is_loss(collection) or ("loss" in collection and type(value) is tuple):
            total = sum(jnp.sum(leaf, dtype=float) for leaf in jax.tree.leaves(value))
            yield Variable(address, "losses", address[collection == "losses" :], total)
        elif collection not in _NOT_KEPT and type(value) is not tuple:  # `sow` makes tuples
            yield Variable(address, "state", address, value)


def _is_loss(collection: str) -> bool:
    return collection.endswith(("loss", "losses"))


@dataclasses.dataclass(frozen=True, repr=False)
class Linen(Adapter):
    recipes: tuple[_Recipe, ...] = dataclasses.field(compare=False)  # the outermost is last
    names_streams = True
    makes_variables = True

    def signature(self, method: str) -> inspect.Signature | None:
        cls = self.recipes[-1].cls
        is_own = any(method in vars(base) for base in cls.__mro__ if not _is_linen_base(base))
        return signature_of(getattr(cls, method), skip=1) if is_own else None

    def mode_attributes(self) -> frozenset[str]:
        arguments = self.recipes[-1].arguments
        return frozenset(name for name in MODE_FLAGS if type(arguments.get(name)) is bool)

    def is_set_by_gradient(self, address: Address) -> bool:
        return address[0] == SET_BY_GRADIENT

    def _module(self, request: Request) -> Any:
        taken = request.signature.parameters
        # If the outermost module has no flag, it cannot pass one to those among its attributes.
        passes_none = MODE_FLAGS.keys().isdisjoint([*taken, *self.recipes[-1].arguments])
        modules: list[Any] = []
        for recipe in self.recipes:
            arguments = {
                name: _replace_instances(_Earlier, lambda earlier: modules[earlier.number], value)
                for name, value in recipe.arguments.items()
            }
            for name in MODE_FLAGS.keys() & arguments.keys():
                # A flag of None is to come from the call, and Linen refuses to be given both.
                has_no_argument = name not in taken if recipe is self.recipes[-1] else passes_none
                if type(arguments[name]) is bool or (arguments[name] is None and has_no_argument):
                    arguments[name] = MODE_FLAGS[name] == request.training
            modules.append(recipe.cls(**arguments, parent=None))
        return modules[-1]

    def init(self, key: jax.Array, request: Request) -> list[Variable]:
        def run(rngs: dict[str, jax.Array]) -> Any:
            module, mutable = self._module(request), DenyList(_NOT_KEPT)
            return module.init(rngs | {"params": key}, method=_method(request), mutable=mutable)

        return list(_variables(_with_streams(run, key, None)))

    def call(
        self, values: Mapping[Address, Any], key: jax.Array, request: Request
    ) -> tuple[Any, list[Variable]]:
        def run(rngs: dict[str, jax.Array]) -> Any:
            return self._module(request).apply(
                traverse_util.unflatten_dict(values),
                rngs=rngs,
                method=_method(request),
                mutable=DenyList(("params", *_NOT_KEPT)),
            )

        output, collections = _with_streams(run, key, request.dropout_key)
        return output, list(_variables(collections))


def _with_streams(
    run: Callable[[dict[str, jax.Array]], Any], key: jax.Array, dropout_key: jax.Array | None
) -> Any:
    """Call `run(rngs)`. Whenever it fails for lack of a random stream, add that and start again.

    Linen would draw any stream from "params", but its `scan` and `vmap` split streams by name.
    """
    training = dropout_key is None
    dropout_key = key if dropout_key is None else dropout_key
    rngs = {DROPOUT: jax.random.fold_in(dropout_key, 0)}
    # Nothing draws from this stream. Its name makes `linen.jit` trace again for the other mode, in
    # which `has_rng` gives other answers.
    mode = {"treemod_training" if training else "treemod_eval": key}
    while True:
        try:
            with linen.intercept_methods(functools.partial(_intercept, rngs, training)):
                return run(rngs | mode)
        except errors.InvalidRngError as error:
            missed = [*re.findall(r'needs PRNG for "(.*?)"', str(error)), "params"]
            if not (new := [name for name in missed if name not in rngs]):
                raise
            # Inside a transform that lifts no stream for dropout, "params" stands in for it.
            rngs[new[0]] = jax.random.fold_in(dropout_key if DROPOUT in missed else key, len(rngs))


def _intercept(
    rngs: Mapping[str, Any], training: bool, method: Any, args: Any, kwargs: Any, context: Any
) -> Any:
    """Run a method of a bound module, with its `has_rng`, `variable` and `put_variable` replaced.

    The first then answers by the mode, and the others refuse tuples. The module is a copy that
    Linen made for this call, so nothing else sees its new attributes.
    """
    module, cls = weakref.proxy(context.module), type(context.module)

    def has_rng(name: str) -> bool:
        # Many modules take a "params" stream to mean that they are being initialized.
        if training and name not in (*rngs, "params"):
            raise errors.InvalidRngError(f'{module.name} needs PRNG for "{name}"')
        return cls.has_rng(module, name) and (training or name != DROPOUT)

    def variable(col: str, name: str, *args: Any, **kwargs: Any) -> Any:
        found = cls.variable(module, col, name, *args, **kwargs)
        _refuse_tuple(module, col, name)
        return found

    def put_variable(col: str, name: str, value: Any) -> None:
        cls.put_variable(module, col, name, value)
        _refuse_tuple(module, col, name)

    for own in (has_rng, variable, put_variable):
        if getattr(cls, own.__name__) is getattr(linen.Module, own.__name__):
            vars(context.module).setdefault(own.__name__, own)
    return method(*args, **kwargs)


def _refuse_tuple(module: Any, collection: str, name: str) -> None:
    is_state = collection not in (*_FIELDS, *_NOT_KEPT) and not _is_loss(collection)
    if is_state and type(module.get_variable(collection, name)) is tuple:
        raise TypeError(
            f"The Linen variable {'.'.join((collection, *module.path, name))!r} is a tuple, which "
            "Foreign would take for sown values, and not keep. Hold a list there instead."
        )


def _is_linen_base(cls: type) -> bool:
    return cls in linen.Module.__mro__


def _method(request: Request) -> Callable[[Any], Any]:
    """The arguments go in a closure, since `apply` has keywords of its own."""
    return lambda module: getattr(module, request.method)(*request.args, **request.kwargs)
