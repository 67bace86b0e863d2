"""What users write to declare a field: `node`, `static`, the kinds, and `Initializer`.

A kind says what a leaf is for. An `Initializer` stands in a field until `init` makes its array.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from types import MappingProxyType, NoneType
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from treemod.core import KindMixin, field
from treemod.core.wording import brief

_NO_DEFAULT: Any = dataclasses.MISSING


def _declare(default: Any, kw_only: bool, replaceable: bool = False, **options: Any) -> Any:
    declared = field(default, **options)
    declared.kw_only = kw_only
    declared.metadata = MappingProxyType({**declared.metadata, "replaceable": replaceable})
    return declared


def node(
    default: Any = _NO_DEFAULT,
    *,
    kind: type = NoneType,
    default_factory: Any = _NO_DEFAULT,
    init: bool = True,
    repr: bool = True,
    kw_only: bool = _NO_DEFAULT,
) -> Any:
    """Declare a field whose arrays JAX sees, with no kind unless one is given.

    The other arguments are those of `dataclasses.field`. A field that is left unset
    (`init=False` and no default) keeps its module uninitialized until `init` fills it. Write
    `default=` as a keyword, or type checkers will think that the argument is required.

    The field may hold an array, an `Initializer`, `None`, or any pytree of them. A NumPy array is
    copied into a JAX array. Use a field with no kind for modules that are inside another library's
    pytree. A kind on a field that holds modules is refused, since their leaves have kinds already.

    Examples:
        JAX sees the leaf, but it is not a parameter.

        >>> class Masked(tm.Module):
        ...     mask: jax.Array = tm.node()
        >>> model = Masked(np.array([True, False]))
        >>> list(model.state_dict()), list(model.parameters().state_dict())
        (['mask'], [])
    """
    if not isinstance(kind, type):
        raise TypeError(f"A kind is a class, such as tm.Parameter, not {kind!r}.")
    return _declare(
        default,
        kw_only,
        node=True,
        kind=kind,
        default_factory=default_factory,
        init=init,
        repr=repr,
    )


def static(
    default: Any = _NO_DEFAULT,
    *,
    default_factory: Any = _NO_DEFAULT,
    init: bool = True,
    repr: bool = True,
    kw_only: bool = _NO_DEFAULT,
    replaceable: bool = False,
) -> Any:
    """Declare a field that is part of the treedef, so that changing it recompiles.

    `replaceable=True` says that no child was built from the value, so `replace` may change it.
    The other arguments are those of `dataclasses.field`.

    An undeclared field whose value holds no array and no module is static too. The value decides
    that, never the annotation. A static value must be hashable, or be a list, a dict or an
    immutable pytree of hashable values. A subclass of `list` or `dict` keeps only its items, unless
    it is wrapped in `tm.Hashable`.

    Modules with the same settings have one treedef, and share compilations.

    | setting | compared by |
    |---|---|
    | numbers, strings, and containers | type, value and order, so `1`, `1.0` and `True` differ |
    | a function, a class, `tm.Hashable` | identity |
    | a `partial` or a bound method | its function and what it is bound to |
    | an object of the standard library, NumPy or JAX, such as a path or a mesh | its own `==` |
    | any other object, such as a config or a callable | its class and all its attributes |

    Those attributes include nested ones, but not locks or the values of a `cached_property`. An
    object with no `==` of its own is also compared by identity.

    A module keeps its own copy of such an object's attributes. It shares functions, locks, meshes
    and JAX arrays, and any object that has no attributes, has a `__del__`, or is of an extension
    type. It also shares a config that is inside an `Initializer` or another library's pytree.

    Examples:
        >>> class Block(tm.Module):
        ...     child: tm.Module
        ...     gain: float = tm.static(default=1.0, replaceable=True)
        >>> block = Block(tm.nn.Linear(2))
        >>> tm.diff(block, block.replace(gain=0.5))
        ['gain: 1.0 != 0.5']
    """
    return _declare(
        default,
        kw_only,
        replaceable,
        node=False,
        default_factory=default_factory,
        init=init,
        repr=repr,
    )


class TreePart(KindMixin):
    """The root of all kinds. Subclass a kind to make your own.

    Examples:
        A kind of your own is a selector, and its parent kind selects it too.

        >>> class Gain(tm.Parameter): ...
        >>> class Scale(tm.Module):
        ...     gain: jax.Array = Gain.node()
        ...     bias: jax.Array = tm.Parameter.node()
        >>> model = Scale(np.ones(2), np.zeros(2))
        >>> list(model.filter(Gain).state_dict()), list(model.parameters().state_dict())
        (['gain'], ['gain', 'bias'])
    """

    @classmethod
    def node(  # pyright: ignore[reportIncompatibleMethodOverride]
        cls,
        default: Any = _NO_DEFAULT,
        *,
        default_factory: Any = _NO_DEFAULT,
        init: bool = True,
        repr: bool = True,
        kw_only: bool = _NO_DEFAULT,
    ) -> Any:
        """Declare a field whose leaves have this kind. The arguments are those of `tm.node`."""
        return node(
            default,
            kind=cls,
            default_factory=default_factory,
            init=init,
            repr=repr,
            kw_only=kw_only,
        )


class Parameter(TreePart):
    """A weight that training changes.

    Examples:
        >>> class Scale(tm.Module):
        ...     gain: jax.Array = tm.Parameter.node()
        >>> grads = tm.grad(lambda model: 3 * model.gain)(Scale(jnp.array(1.0)))
        >>> float(grads.gain)
        3.0
    """


class Buffer(TreePart):
    """An array that is never trained or updated.

    Examples:
        It gets no gradient, but it is moved and cast with the weights.

        >>> class Positions(tm.Module):
        ...     table: jax.Array = tm.Buffer.node()
        >>> model = Positions(np.ones(2))
        >>> model.trainable_parameters().table, model.to("bf16").table.dtype.name
        (Nothing, 'bfloat16')
    """


class Constant(Buffer):
    """A `Buffer` that casts leave alone, for frequencies and scales that 16 bits would spoil.

    Examples:
        >>> class Waves(tm.Module):
        ...     frequencies: jax.Array = tm.Constant.node()
        >>> Waves(np.array([1.0, 1.001])).to("bf16").frequencies.dtype.name
        'float32'
    """


class State(TreePart):
    """An array that a module may update inside `apply`.

    Its kinds are `Rng`, `OptState`, `MetricState` and `ModelState`, which has `BatchStat` and
    `Cache`.

    State keeps its structure, shape and dtype. A new value is cast to the old dtype, and it is an
    error if that loses more than precision, as with a float for an integer, or an integer that does
    not fit. Under `jit` the value is unknown, so an integer of another width that might not fit is
    an error too: cast it yourself.

    A method or a property that changes a mutable pytree in place, as in `self.stats.total += 1`,
    assigns that field. A jitted method works on JAX's copy of the module, and changes only that.

    Examples:
        The update is in the copy that `apply` returns.

        >>> class Counter(tm.Module):
        ...     count: jax.Array = tm.State.node()
        ...     def __call__(self):
        ...         self.count += 1
        >>> counter = Counter(jnp.array(0))
        >>> _, after = counter.apply()
        >>> int(counter.count), int(after.count)
        (0, 1)
    """


class Rng(State):
    """A random key, reseeded by `apply(rng=...)`.

    Examples:
        >>> class Noise(tm.Module):
        ...     key: jax.Array = tm.Rng.node()
        ...     def __call__(self):
        ...         return jax.random.key_data(self.key).tolist()
        >>> noise = Noise(jax.random.key(0))
        >>> noise.apply()[0] == noise(), noise.apply(rng=1)[0] == noise()
        (True, False)
    """


class OptState(State):
    """An optimizer's state. Casts leave it alone.

    Examples:
        >>> class Momentum(tm.Module):
        ...     velocity: jax.Array = tm.OptState.node()
        >>> Momentum(np.zeros(2)).to("bf16").velocity.dtype.name
        'float32'
    """


class MetricState(State):
    """A metric's running totals. Casts leave it alone.

    Examples:
        Unlike a `Log`, it lasts from one `apply` to the next.

        >>> class Total(tm.Module):
        ...     total: jax.Array = tm.MetricState.node()
        ...     def __call__(self, x):
        ...         self.total += x
        >>> _, metric = Total(jnp.array(0.0)).apply(2.0)
        >>> _, metric = metric.apply(3.0)
        >>> float(metric.total)
        5.0
    """


class ModelState(State):
    """State that the model's outputs depend on.

    Examples:
        It selects running statistics and caches, but not random keys.

        >>> model = tm.nn.Sequential(tm.nn.BatchNorm(), tm.nn.Dropout(0.1), device="meta")
        >>> list(model.init(0, np.ones((4, 2))).filter(tm.ModelState).state_dict())
        ['0.mean', '0.var']
    """


class BatchStat(ModelState):
    """A running statistic. Casts leave it alone. When it is frozen, assignments to it are ignored.

    Examples:
        >>> norm = tm.nn.BatchNorm(device="meta").init(0, np.ones((4, 2))).to("bf16")
        >>> list(norm.filter(tm.BatchStat).state_dict())
        ['mean', 'var']
        >>> norm.scale.dtype.name, norm.mean.dtype.name
        ('bfloat16', 'float32')
    """


class Cache(ModelState):
    """Results kept between calls, such as attention's keys and values.

    Examples:
        >>> class Delay(tm.Module):
        ...     last: jax.Array = tm.Cache.node()
        ...     def __call__(self, x):
        ...         output, self.last = self.last, x
        ...         return output
        >>> output, delay = Delay(jnp.array(0.0)).apply(jnp.array(7.0))
        >>> float(output), float(delay.caches().last)
        (0.0, 7.0)
    """


class Log(TreePart):
    """A value reported by one `apply`, which zeroes it on entry.

    `init` zeroes the logs that it sees assigned. With `=` in place of `+=`, a module that is called
    twice keeps only the last value. An inner `apply` of a child goes on from the total so far. For
    the logs of that call alone, apply `self.child.copy()`.

    Examples:
        It starts from zero in each `apply`, so `+=` adds up the calls of that one alone.

        >>> class Counted(tm.Module):
        ...     calls: jax.Array = tm.Log.node()
        ...     def __call__(self):
        ...         self.calls += 1
        >>> _, model = Counted(jnp.array(0)).apply()
        >>> _, model = model.apply()
        >>> int(model.calls)
        1
    """


class LossLog(Log):
    """An auxiliary loss.

    Examples:
        Collect them from the whole model, and add them to the loss yourself.

        >>> class Penalized(tm.Module):
        ...     penalty: jax.Array = tm.LossLog.node()
        ...     def __call__(self, x):
        ...         self.penalty += x * x
        ...         return x
        >>> _, model = Penalized(jnp.array(0.0)).apply(3.0)
        >>> float(sum(jax.tree.leaves(model.filter(tm.LossLog))))
        9.0
    """


class MetricLog(Log):
    """A measurement.

    Examples:
        `state_dict` names each one by its path, ready for a logger.

        >>> class Probe(tm.Module):
        ...     peak: jax.Array = tm.MetricLog.node()
        ...     def __call__(self, x):
        ...         self.peak = x.max()
        ...         return x
        >>> _, model = tm.nn.Sequential(Probe(jnp.array(0.0))).apply(np.array([1.0, 4.0]))
        >>> {path: float(x) for path, x in model.filter(tm.MetricLog).state_dict().items()}
        {'0.peak': 4.0}
    """


def is_kind(kind: type | None, parents: type | tuple[type, ...]) -> bool:
    """Whether a leaf's kind, which may be absent, is one of `parents` or beneath one."""
    return kind is not None and issubclass(kind, parents)


# To a type checker, an Initializer may be assigned wherever its array could be.
if TYPE_CHECKING:
    from typing import Any as _StandIn
else:
    _StandIn = object


class Initializer(_StandIn):
    """A recipe for a field's value, which `init` runs with a key made from the field's path.

    `Initializer(f)` calls `f(key)`. `Initializer(f, shape)` calls `f(key, shape, dtype)`, which
    fits `tm.initializers` and `jax.nn.initializers`; `dtype` defaults to the module's.
    One recipe may be used in many fields, and each gets its own key. Random weights narrower than
    float32 are drawn in float32, and then cast.

    Examples:
        >>> class Scale(tm.Module):
        ...     gain: jax.Array = tm.Parameter.node()
        ...     def __init__(self, features):
        ...         self.gain = tm.Initializer(jax.nn.initializers.ones, (features,))
        >>> Scale(2).initialized
        False
        >>> Scale(2).init(0).gain.tolist()
        [1.0, 1.0]
    """

    __slots__ = ("dtype", "f", "shape")
    f: Callable[..., Any]
    shape: tuple[int, ...] | None
    dtype: Any

    def __init__(
        self,
        f: Callable[..., Any],
        shape: int | Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if not callable(f):
            raise TypeError(
                f"Initializer takes a function of a key, not {brief(f)}. Write "
                "`tm.Initializer(lambda key: ...)`, or assign the array itself."
            )
        if shape is None and dtype is not None:
            raise TypeError("Initializer was given a dtype but no shape. Give both, or neither.")
        object.__setattr__(self, "f", f)
        object.__setattr__(self, "shape", None if shape is None else _checked_shape(shape))
        object.__setattr__(self, "dtype", dtype)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("An Initializer cannot be changed; make a new one.")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __reduce__(self) -> tuple[object, ...]:
        return Initializer, (self.f, self.shape, self.dtype)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Initializer) and self._identity() == other._identity()

    def _identity(self) -> tuple[object, ...]:
        return self.f, self.shape, self.dtype is None, self.dtype  # NumPy: float64 == None

    def __hash__(self) -> int:
        return hash(self.shape)

    def __repr__(self) -> str:
        shape = "" if self.shape is None else f", {self.shape}"
        return f"Initializer({brief(self.f)}{shape})"


def _checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise TypeError(f"A shape is a tuple of integers, not {shape!r}.") from None
    if any(size < 0 for size in sizes):
        raise ValueError(f"A shape cannot have a negative size, but got {sizes}.")
    return sizes


# With no leaves, an uninitialized model can be an argument of `jit` or `vmap`.
jax.tree_util.register_static(Initializer)
