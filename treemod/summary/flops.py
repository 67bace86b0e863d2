"""Count the multiply-adds of a jaxpr, and share them out among the modules that made them."""

import functools
import math
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from jax.extend import core

# Primitives that run the jaxprs in their parameters, once unless `_times` says otherwise.
_CONTAINERS = frozenset(
    """closed_call composite cond core_call custom_jvp_call custom_partitioning custom_vjp_call
    custom_vmap_call eval_jaxpr jit remat2 run_state scan shard_map xla_metadata_call
    """.split()  # noqa: SIM905
)
# Primitives of JAX's own that do heavy work, but not a number of products that shapes tell.
_OPAQUE = frozenset(
    """cholesky custom_lin custom_linear_solve eig eigh fft hessenberg householder_product lu qr
    schur svd triangular_solve tridiagonal tridiagonal_solve while""".split()  # noqa: SIM905
)
# Primitives without products that JAX does not export.
_UNLISTED = frozenset(
    """addupdate all_gather_invariant all_gather_reduced check dce_sink debug_callback debug_print
    empty empty_ref free_ref freeze from_edtype inspect_sharding iota_2x32_shape layout_constraint
    new_ref pbroadcast platform_index preduced psum_invariant pvary random_clone random_gamma_grad
    random_poisson random_unwrap random_wrap reduce_scatter relayout reshard to_edtype
    unreduced_psum unreduced_reduce_scatter xla_metadata_value zeros_like
    """.split()  # noqa: SIM905
)


class Cost(NamedTuple):
    """FLOPs that were counted, and the names of operations that could not be."""

    flops: int = 0
    uncounted: frozenset[str] = frozenset()

    def plus(self, other: "Cost") -> "Cost":
        return Cost(self.flops + other.flops, self.uncounted | other.uncounted)


FREE = Cost()


def costs(jaxpr: Any, paths: Mapping[str, str]) -> dict[str, Cost]:
    """The cost of all that is done at or beneath each path, given the path of each named scope."""
    known: dict[int, dict[str, Cost]] = {}
    free = _free_primitives()

    def visit(jaxpr: Any) -> dict[str, Cost]:
        if id(jaxpr) in known:
            return known[id(jaxpr)]
        by_path = known[id(jaxpr)] = {"": FREE}
        for equation in jaxpr.eqns:
            if equation.primitive.name in free:
                continue
            inner = list(map(visit, _jaxprs_in(equation)))
            whole = _cost(equation, [each[""] for each in inner])
            if whole == FREE:
                continue
            around = _with_parents(paths[scope] for scope in _scopes_of(equation, paths))
            for path in around:
                by_path[path] = by_path.get(path, FREE).plus(whole)
            for path in {path for each in inner for path in each} - around:
                part = _cost(equation, [each.get(path, FREE) for each in inner])
                by_path[path] = by_path.get(path, FREE).plus(part)
        return by_path

    return visit(jaxpr)


def repeats(jaxpr: Any, scopes: Container[str], times: int = 1) -> dict[str, int]:
    """How often each named scope that has an equation runs, given the `scan`s around it."""
    found: dict[str, int] = {}
    for equation in jaxpr.eqns:
        length = equation.params["length"] if equation.primitive.name == "scan" else 1
        found |= dict.fromkeys(_scopes_of(equation, scopes), times)
        for inner in _jaxprs_in(equation):
            for scope, count in repeats(inner, scopes, times * length).items():
                found.setdefault(scope, count)
    return found


@functools.cache
def _free_primitives() -> frozenset[str]:
    """Those known to hold no product. Any other, such as a user's own, may hold anything."""
    members = [*vars(jax.lax).values(), *vars(core.primitives).values()]
    exported = {member.name for member in members if isinstance(member, core.Primitive)}
    return frozenset((exported | _UNLISTED) - _CONTAINERS - _OPAQUE - _PRODUCTS.keys())


def _scopes_of(equation: Any, scopes: Container[str]) -> set[str]:
    return {e.name for e in equation.source_info.name_stack.stack if e.name in scopes}


def _with_parents(paths: Iterable[str]) -> set[str]:
    found = {""}
    for path in paths:
        while path not in found:
            found.add(path)
            path = path.rpartition(".")[0]
    return found


def _jaxprs_in(equation: Any) -> Iterator[Any]:
    for value in equation.params.values():
        for item in value if type(value) is tuple else (value,):
            if isinstance(item, core.Jaxpr):
                yield item
            elif hasattr(item, "consts") and hasattr(item, "jaxpr"):
                yield item.jaxpr


def _times(equation: Any) -> int | None:
    """How often an equation runs its jaxprs; None if that is not known."""
    name, params = equation.primitive.name, equation.params
    if name == "scan":
        return params["length"]
    if name == "shard_map":
        mesh = params["mesh"]
        axes = params.get("manual_axes", params.get("newly_manual_axes", mesh.axis_names))
        return math.prod(mesh.shape[axis] for axis in axes)
    return 1 if name in _CONTAINERS else None


def _cost(equation: Any, inner: list[Cost]) -> Cost:
    name = equation.primitive.name
    if name in _PRODUCTS:
        return Cost(2 * _PRODUCTS[name](equation))
    times = _times(equation)
    if times is None:
        return Cost(0, frozenset(["while_loop" if name == "while" else name]))
    flops = (max if name == "cond" else sum)([cost.flops for cost in inner])
    uncounted = frozenset(name for cost in inner for name in cost.uncounted)
    return Cost(times * flops, uncounted)


def _dot(equation: Any) -> int:
    (contracted, _), _ = equation.params["dimension_numbers"]
    left, out = equation.invars[0].aval.shape, equation.outvars[0].aval.shape
    return math.prod(out) * math.prod(left[axis] for axis in contracted)


def _ragged_dot(equation: Any) -> int:
    """Each row meets one group's matrix, so the groups add no work."""
    numbers = equation.params["ragged_dot_dimension_numbers"]
    (_, contracted), (_, batch) = numbers.dot_dimension_numbers
    left, right = (var.aval.shape for var in equation.invars[:2])
    shared = {*contracted, *batch, *numbers.rhs_group_dimensions}
    return math.prod(left) * math.prod(n for axis, n in enumerate(right) if axis not in shared)


def _convolution(equation: Any) -> int:
    """Padding counts, as is usual. The zeros that a transposed convolution inserts do not."""
    params = equation.params
    arrays = (*equation.invars, *equation.outvars)
    image, kernel, out = (
        [array.aval.shape[axis] for axis in order]
        for array, order in zip(arrays, params["dimension_numbers"], strict=True)
    )
    count = out[0] * out[1] * kernel[1]  # a kernel's input axis spans one group
    for axis, (size, taps, places) in enumerate(zip(image[2:], kernel[2:], out[2:], strict=True)):
        reach = (taps - 1) * params["rhs_dilation"][axis]
        if params["lhs_dilation"][axis] > 1 or min(params["padding"][axis]) >= reach > 0:
            places = min(places, -(-size // params["window_strides"][axis]))
        count *= places * taps
    return count


_PRODUCTS = {
    "dot_general": _dot,
    "ragged_dot_general": _ragged_dot,
    "conv_general_dilated": _convolution,
}
