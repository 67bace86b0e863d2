"""Prove that a transformation does the same to a whole stack as to the list of its copies.

It is traced on the shapes of both, so whatever it decides in Python shows in the traces. Each value
in them gets a formula, and the two agree if their results have the same formulas. A stack may pass
only through elementwise operations, and through sums that take in all of its copies. Anything
else leaves a value without a formula, and then nothing is proved.

A formula is stored as a number. `_FormulaReader._number` gives the same number to the same
operation on the same operands, so two formulas are equal if their numbers are. A "reading" finds
the formulas for one of the two forms: whole stacks, or lists.
"""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from treemod.core.fingerprints import Identity
from treemod.core.jaxprs import propagate
from treemod.train.view import Arrays, Shapes, in_lists, owner_of

_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min", "clamp", "select_n"),
    *("pow", "integer_pow", "square", "sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log"),
    *("log1p", "logistic", "tanh", "sin", "cos", "atan2", "erf", "floor", "ceil", "round"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "is_finite"),
    *("real", "imag", "conj", "complex", "convert_element_type", "reduce_precision"),
}
# Each reduction, with the operation that joins its results for two copies.
_REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_and": "and",
    "reduce_or": "or",
}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}

Init: TypeAlias = Callable[[Arrays], Any]
Update: TypeAlias = Callable[[Arrays, Any, Arrays, Any], tuple[Arrays, Any]]


def is_same_on_whole_stacks(
    init: Init, update: Update, shapes: Arrays, lengths: Shapes, extra: Any
) -> bool | None:
    """Whether whole stacks are proved to get the same updates and state as lists of their copies.

    None means that `update` cannot be called with these `extra` arguments at all. `lengths` has the
    sizes of the leading axes of each weight that is in a stack.
    """
    numbers: dict[Hashable, int] = {}

    def results(lengths: Shapes, named: bool = False) -> dict[Hashable, int] | None:
        return _FormulaReader(shapes, lengths, numbers, named).results(init, update, extra)

    expected = None
    try:
        expected = results(dict.fromkeys(lengths, ()))
        if expected is None:
            return False
        with contextlib.suppress(AttributeError):  # a mask may expect a name in each last key
            if (found := results(lengths)) in (None, expected):
                return found is not None
        return results(lengths, named=True) == expected
    except Exception as error:  # it needs more arguments or concrete values, or refuses one form
        return None if expected is None and type(error) is TypeError else False


def depends_on_lists(init: Init, update: Update, shapes: Arrays, lengths: Shapes) -> bool:
    """Whether the transformation traces differently for `{path: [w]}` than for `{path: w}`.

    It does if a mask looks for the path in a leaf's last key, which in a list is the position.
    """

    def traced(params: Arrays, extra: dict[str, Any]) -> str:
        def step(grads: Arrays, params: Arrays) -> Any:
            return jax.tree.leaves(update(grads, init(params), params, extra))

        return str(jax.make_jaxpr(step)(params, params))

    one = {p: shapes[p].update(shape=shapes[p].shape[len(lengths[p]) :]) for p in lengths}
    for extra in ({}, {"value": np.float32(1)}):
        try:
            alone = traced(shapes | one, extra)
        except Exception:  # it is written for lists, or needs more arguments
            continue
        return traced(shapes | {path: [shape] for path, shape in one.items()}, extra) != alone
    return False


class _Copy(NamedTuple):
    """One copy of a stacked weight. A whole stack is read as the only copy of its weight."""

    path: str
    position: int  # in row-major order
    total: int
    shape: tuple[int, ...]


class _Formula(NamedTuple):
    """How a value is computed. If `copy` is set, it is an elementwise function of that copy."""

    number: int
    copy: _Copy | None = None


class _PartialSum(NamedTuple):
    """A reduction that has taken in only the copies from `start` to `stop`, out of `total`.

    Each copy gives a scalar with the formula `term`. The operation `join`, such as "add", combines
    these with each other, and with the formula `base` if there is one.
    """

    join: str
    term: int
    start: int
    stop: int
    total: int
    base: int | None = None


class _Scalars(NamedTuple):
    """A vector that was put together from scalars, which can only be reduced."""

    items: list["_Value"]


_Value: TypeAlias = _Formula | _PartialSum | _Scalars | None  # None: nothing is known of it


class _FormulaReader:
    """Finds the formulas of a transformation that is given the stacks as lists of these lengths.

    Empty lengths give it whole stacks. If `named`, each copy is in a dict with its weight's path,
    for masks that read the last key.
    """

    def __init__(
        self, shapes: Arrays, lengths: Shapes, numbers: dict[Hashable, int], named: bool
    ) -> None:
        self.lengths, self.named = lengths, named
        self.shapes = {path: shapes[path].shape[len(lengths[path]) :] for path in lengths}
        self.params = shapes | {p: in_lists(shapes[p], 0, len(lengths[p])) for p in lengths}
        for path in lengths if named else ():
            self.params[path] = jax.tree.map(lambda x, p=path: {p: x}, self.params[path])
        self.numbers = numbers  # the number of each formula; the readings share this dict

    def results(self, init: Init, update: Update, extra: Any) -> dict[Hashable, int] | None:
        """The formulas of the first state, the updates and the next state, if all are known.

        State that is not like its stack, such as a flag for each weight, is left out. It has no
        formula as an input, so it passes only if nothing else reads it.
        """
        first, state = self._trace(init, self.params)
        then, (updates, after) = self._trace(update, self.params, state, self.params, extra)
        if jax.tree.structure(after) != jax.tree.structure(state):
            return None
        if None in self._labels(updates):
            return None
        formulas: dict[Hashable, int] = {}
        copies: collections.Counter[tuple[Hashable, int]] = collections.Counter()
        labels = self._labels([state, updates, after])
        for label, value in zip(labels, first + then, strict=True):
            if label is None:
                continue
            name, copy = label
            if not isinstance(value, _Formula) or value.copy not in (None, copy):
                return None
            if formulas.setdefault(name, value.number) != value.number:
                return None
            copies[name, copy.total if copy else 1] += 1
        return formulas if all(count == total for (_, total), count in copies.items()) else None

    def _trace(self, f: Callable[..., Any], *args: Any) -> tuple[list[_Value], Any]:
        closed, results = jax.make_jaxpr(lambda *args: f(*args), return_shape=True)(*args)
        inputs = [
            label and _Formula(self._number("input", label[0]), label[1])
            for label in self._labels(args)
        ]
        return self._read(closed, inputs), results

    def _labels(self, tree: Any) -> list[tuple[Hashable, _Copy | None] | None]:
        """For each leaf, a name that both readings give it, and the copy that it belongs to."""

        def label(keys: tuple[Any, ...], leaf: Any) -> tuple[Hashable, _Copy | None] | None:
            if (path := owner_of(keys, self.lengths)) is None:
                return (keys, leaf.dtype, leaf.shape), None
            lengths = self.lengths[path]
            keys = keys[:-1] if self.named else keys
            end = len(keys) - len(lengths)
            if (
                end < 1
                or getattr(keys[end - 1], "key", None) != path
                or leaf.shape != self.shapes[path]
            ):
                return None
            position = int(np.ravel_multi_index([key.idx for key in keys[end:]], lengths))
            return (keys[:end], leaf.dtype), _Copy(path, position, math.prod(lengths), leaf.shape)

        return [label(keys, leaf) for keys, leaf in jax.tree.leaves_with_path(tree)]

    def _number(self, *parts: Hashable) -> int:
        return self.numbers.setdefault(parts, len(self.numbers))

    def _constant(self, value: Any) -> _Formula:
        kind = jax.typeof(value)
        if isinstance(value, jax.core.Tracer) or not isinstance(kind.dtype, np.dtype):
            return _Formula(self._number("object", Identity(value)))
        return _Formula(self._number("constant", kind.dtype, kind.shape, np.array(value).tobytes()))

    def _read(self, closed: Any, inputs: Sequence[_Value]) -> list[_Value]:
        consts = map(self._constant, closed.consts)
        return propagate(
            closed.jaxpr, inputs, self._outputs, lambda var: self._constant(var.val), consts=consts
        )

    def _outputs(self, eqn: JaxprEqn, inputs: list[_Value]) -> list[_Value]:
        name = eqn.primitive.name
        types: list[Any] = [var.aval for var in eqn.outvars]
        if name in _CALLS:
            return self._read(eqn.params[_CALLS[name]], inputs)
        if name == "cond":
            ends = [self._read(branch, inputs[1:]) for branch in eqn.params["branches"]]
            return [
                self._elementwise(name, (), [inputs[0], *choices], result)
                for result, *choices in zip(types, *ends, strict=True)
            ]
        if len(types) == 1 and (value := self._known_operation(eqn, inputs, types[0])):
            return [value]
        # Any other operation gives the same in both readings, as long as no stack goes into it.
        if eqn.effects or not all(map(_is_free_of_stacks, inputs)):
            return [None] * len(types)
        given = [(value, var.aval) for value, var in zip(inputs, eqn.invars, strict=True)]
        number = self._number(name, *eqn.params.items(), *given)
        return [_Formula(self._number(number, index)) for index in range(len(types))]

    def _known_operation(self, eqn: JaxprEqn, inputs: list[_Value], result: Any) -> _Value:
        name, first = eqn.primitive.name, inputs[0] if inputs else None
        given: list[Any] = [var.aval for var in eqn.invars]
        if name in ("copy", "stop_gradient"):
            return first
        if name == "convert_element_type":
            if given[0].dtype == result.dtype:
                return first
            # Optax adds up the sums of 16-bit arrays in 16 bits. That differs only by rounding.
            floats = all(jnp.issubdtype(each.dtype, jnp.floating) for each in (given[0], result))
            if floats and isinstance(first, _PartialSum) and _is_one_term(first):
                return first._replace(term=self._number(name, (), result.dtype, first.term))
        if name in _ELEMENTWISE:
            ignored = ("sharding", "weak_type", "new_dtype")
            settings = [(k, v) for k, v in eqn.params.items() if v is not None and k not in ignored]
            return self._elementwise(name, tuple(settings), inputs, result)
        if name in _REDUCTIONS and not result.shape:
            return self._reduce(_REDUCTIONS[name], first, result)
        if name == "broadcast_in_dim" and not given[0].shape:
            if _is_free_of_stacks(first):
                return first
            return _Scalars([first]) if result.shape == (1,) else None
        if name in ("concatenate", "stack") and result.ndim == 1:
            items: list[_Value] = []
            for value, each in zip(inputs, given, strict=True):
                if not isinstance(value, _Scalars) and each.size != 1:
                    return None
                items += value.items if isinstance(value, _Scalars) else [value]
            return _Scalars(items)
        return None

    def _elementwise(
        self, name: str, settings: Hashable, inputs: Sequence[_Value], result: Any
    ) -> _Value:
        if isinstance(last := inputs[-1], _PartialSum) and name == last.join:
            return self._extend_sum(inputs[0], last, result)
        formulas = [value for value in inputs if isinstance(value, _Formula)]
        copies = {formula.copy for formula in formulas if formula.copy}
        if len(formulas) < len(inputs) or len(copies) > 1:
            return None
        if (copy := next(iter(copies), None)) and copy.shape != result.shape:
            return None
        numbers = (formula.number for formula in formulas)
        return _Formula(self._number(name, settings, result.dtype, *numbers), copy)

    def _reduce(self, join: str, value: _Value, result: Any) -> _Value:
        if isinstance(value, _Scalars):
            return functools.reduce(
                lambda *pair: self._elementwise(join, (), pair, result), value.items
            )
        if isinstance(value, _Formula) and (copy := value.copy):
            term, start = self._number("reduce", join, value.number), copy.position
            return self._complete_sum(_PartialSum(join, term, start, start + 1, copy.total), result)
        return None

    def _extend_sum(self, left: _Value, right: _PartialSum, result: Any) -> _Value:
        """Join the next copies' terms to a sum, or the first ones to a value that has no copy."""
        if right.base is not None or result.shape:
            return None
        if isinstance(left, _Formula) and left.copy is None:
            return right._replace(base=left.number)
        if isinstance(left, _PartialSum) and (left.term, left.stop) == (right.term, right.start):
            return self._complete_sum(left._replace(stop=right.stop), result)
        return None

    def _complete_sum(self, partial: _PartialSum, result: Any) -> _Value:
        """Once a sum has taken in every copy, it is what the whole stack gives."""
        if (partial.start, partial.stop) != (0, partial.total):
            return partial
        if partial.base is None:
            return _Formula(partial.term)
        both = _Formula(partial.base), _Formula(partial.term)
        return self._elementwise(partial.join, (), both, result)


def _is_free_of_stacks(value: _Value) -> bool:
    return isinstance(value, _Formula) and value.copy is None


def _is_one_term(partial: _PartialSum) -> bool:
    return partial.base is None and partial.stop == partial.start + 1
