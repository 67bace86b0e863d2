"""Count the multiply-adds of a jaxpr, and share them out among the modules that made them."""

import functools
import inspect
import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import NamedTuple, TypeVar

import jax
import jax.core
from jax.extend import core

from treemod.core.jaxprs import (
    CONTAINERS,
    RECOMPUTED,
    TRANSPOSED,
    Names,
    Nested,
    lean_passes,
    names_of,
    nested_in,
    split_at_lean_scope,
)
from treemod.summary.recording import Recorded

K = TypeVar("K")

_PRODUCTS = frozenset(["conv_general_dilated", "dot_general", "ragged_dot_general"])
# JAX primitives that do heavy work whose FLOPs cannot be worked out from their shapes.
_OPAQUE = frozenset(
    """cholesky custom_lin custom_linear_solve eig eigh fft hessenberg householder_product lu qr
    schur svd triangular_solve tridiagonal tridiagonal_solve while
    """.split()  # noqa: SIM905
)
# Primitives without products that JAX does not export.
_UNLISTED = frozenset(
    """addupdate all_gather_invariant all_gather_reduced check dce_sink debug_callback debug_print
    empty empty_ref free_ref freeze from_edtype inspect_sharding iota_2x32_shape layout_constraint
    new_ref pbroadcast philox2x32 philox4x32 platform_index preduced psum_invariant pvary
    random_clone random_gamma_grad random_poisson random_unwrap random_wrap raw_bits reduce_scatter
    reduced_vary_cast reduced_vary_cast_p relayout reshard threefry4x32 to_edtype unreduced_pmax
    unreduced_pmin unreduced_psum unreduced_reduce_scatter vary_unreduced_cast vary_unreduced_cast_p
    xla_metadata_value zeros_like
    """.split()  # noqa: SIM905
)


class Cost(NamedTuple):
    """FLOPs that were counted, and the names of operations that could not be."""

    flops: int = 0
    uncounted: frozenset[str] = frozenset()

    def plus(self, other: "Cost") -> "Cost":
        return Cost(self.flops + other.flops, self.uncounted | other.uncounted)


FREE = Cost()


def costs_by_path(jaxpr: core.Jaxpr, calls: list[Recorded]) -> dict[str, Cost]:
    """Add up the work at or beneath the path of each call."""
    paths = {call.scope: call.path for call in calls}
    return tally(jaxpr, lambda names: _with_parents(paths[n] for n in names if n in paths))


def tally(jaxpr: core.Jaxpr, accounts: Callable[[Names], set[K]]) -> dict[K, Cost]:
    """Add up a jaxpr's work under keys of the caller's choice.

    `accounts(names)` gives the keys to charge for an equation whose name stack is `names`.
    """

    @functools.cache  # all calls of a jitted function share one jaxpr
    def visit(jaxpr: core.Jaxpr, around: Names) -> dict[K, Cost]:
        totals: dict[K, Cost] = {}
        for equation in jaxpr.eqns:
            name = equation.primitive.name
            if name in _free_primitives():
                continue
            names = around + names_of(equation)
            if RECOMPUTED in split_at_lean_scope(names)[1]:
                continue
            if name in _PRODUCTS:
                backward = TRANSPOSED in names and RECOMPUTED not in names
                product = Cost(2 * _multiply_adds(equation, backward))
                charges = dict.fromkeys(accounts(names), product)
            else:
                nested = nested_in(equation)
                inner = [visit(each, names) for each in nested.jaxprs]
                passes = lean_passes(names) if nested.name == "scan" else None
                charges = {
                    account: _combine(nested, passes, [each.get(account, FREE) for each in inner])
                    for account in accounts(names).union(*inner)
                }
            for account, cost in charges.items():
                totals[account] = totals.get(account, FREE).plus(cost)
        return totals

    return visit(jaxpr, ())


def is_transparent(name: str) -> bool:
    """Whether this primitive hides no work: it is a product, or is known to hold none."""
    return name in _free_primitives() or name in _PRODUCTS


@functools.cache
def _free_primitives() -> frozenset[str]:
    """Name the primitives known to hold no product. Any other, such as a user's, may hold one."""
    members = [*vars(jax.lax).values(), *vars(core.primitives).values()]
    exported = {member.name for member in members if isinstance(member, core.Primitive)}
    return frozenset((exported | _UNLISTED) - CONTAINERS - _OPAQUE - _PRODUCTS)


def _with_parents(paths: Iterable[str]) -> set[str]:
    found = {""}
    for path in paths:
        while path not in found:
            found.add(path)
            path = path.rpartition(".")[0]
    return found


def _combine(nested: Nested, passes: Fraction | None, inner: list[Cost]) -> Cost:
    """Work out an equation's cost from that of each jaxpr inside it."""
    if nested.times is None:
        return Cost(0, frozenset(["while_loop" if nested.name == "while" else nested.name]))
    flops = (max if nested.name == "cond" else sum)([cost.flops for cost in inner])
    uncounted = frozenset(name for cost in inner for name in cost.uncounted)
    return Cost(nested.times * flops if passes is None else round(passes * flops), uncounted)


def _multiply_adds(equation: core.JaxprEqn, backward: bool) -> int:
    if equation.primitive.name == "conv_general_dilated":
        return _convolution(equation, backward)
    return _dot(equation) if equation.primitive.name == "dot_general" else _ragged_dot(equation)


def _shape(operand: core.Var | core.Literal) -> tuple[int, ...]:
    assert isinstance(operand.aval, jax.core.ShapedArray)
    return operand.aval.shape


def _dot(equation: core.JaxprEqn) -> int:
    (contracted, _), _ = equation.params["dimension_numbers"]
    left, out = _shape(equation.invars[0]), _shape(equation.outvars[0])
    return math.prod(out) * math.prod(left[axis] for axis in contracted)


def _ragged_dot(equation: core.JaxprEqn) -> int:
    """Count as for one matrix, since each row is multiplied by only its own group's."""
    numbers = equation.params["ragged_dot_dimension_numbers"]
    (_, contracted), (_, batch) = numbers.dot_dimension_numbers
    left, right = (_shape(var) for var in equation.invars[:2])
    shared = {*contracted, *batch, *numbers.rhs_group_dimensions}
    return math.prod(left) * math.prod(n for axis, n in enumerate(right) if axis not in shared)


def _convolution(equation: core.JaxprEqn, backward: bool) -> int:
    """Count taps on padding, as is usual, but not on the zeros of a transposed convolution.

    With a stride of 1, a transposed convolution is the same equation as a padded one, and only its
    origin tells them apart: `jax.lax.conv_transpose`, or the gradient of an unpadded convolution.
    """
    params = equation.params
    arrays = (*equation.invars, *equation.outvars)
    image, kernel, out = (
        [_shape(array)[axis] for axis in order]
        for array, order in zip(arrays, params["dimension_numbers"], strict=True)
    )
    count = out[0] * out[1] * kernel[1]  # a kernel's input axis spans one group
    # A kernel's gradient sums over the batch, so JAX swaps that axis with the features.
    batch_axis, feature_axis, *_ = params["dimension_numbers"].lhs_spec
    is_for_kernel = backward and batch_axis > feature_axis
    for axis, (size, taps, places) in enumerate(zip(image[2:], kernel[2:], out[2:], strict=True)):
        inputs = -(-size // params["window_strides"][axis])
        reach = (taps - 1) * params["rhs_dilation"][axis]
        is_spread = params["lhs_dilation"][axis] > 1
        if is_for_kernel:
            taps = min(taps, size) if is_spread or _is_transposed(equation) else taps
        elif places > inputs and (
            is_spread
            or (min(params["padding"][axis]) >= reach > 0 if backward else _is_transposed(equation))
        ):
            places = inputs
        count *= places * taps
    return count


def _is_transposed(equation: core.JaxprEqn) -> bool:
    """Whether `jax.lax.conv_transpose` made this convolution."""
    frames = getattr(equation.source_info.traceback, "frames", ())
    source = inspect.getsourcefile(jax.lax.conv_transpose)
    return any((f.function_name, f.file_name) == ("conv_transpose", source) for f in frames)
