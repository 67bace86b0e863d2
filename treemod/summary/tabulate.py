"""`tabulate`: check its arguments, trace or run the model, and make a `Summary`."""

import contextlib
import functools
import math
import numbers
import traceback
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from treemod.core import MISSING
from treemod.core.arrays import is_donated, is_tracer
from treemod.core.paths import Role, Site, walk
from treemod.core.spec import Stage
from treemod.core.storage import Node, flags_of, is_unfinished
from treemod.core.tracing import is_eager
from treemod.core.wording import brief
from treemod.placement.meta import is_meta, is_traceable
from treemod.run.arguments import Inputs, Method, as_inputs, resolve_method
from treemod.run.call import is_call
from treemod.summary.backward import check_loss, measure_gradients, without_aux
from treemod.summary.flops import costs_by_path
from treemod.summary.layout import SummaryTables
from treemod.summary.recording import (
    Forward,
    Recorded,
    init_abstractly,
    leaves_read,
    run_for_real,
    trace_calls,
)
from treemod.summary.rows import Report, View
from treemod.summary.stats import gather_stats, measure_leaves, probe
from treemod.summary.summary import Summary
from treemod.summary.survey import Evidence, survey
from treemod.summary.table import DEFAULT_WIDTH


def tabulate(
    model: Node,
    inputs: Any,
    depth: int,
    call_method: Method,
    loss: Callable[..., Any] | None,
    width: float | None,
    **flags: bool,
) -> Summary:
    """Check the arguments of `Module.tabulate`, which documents them, and make the summary."""
    _check_integer("depth", depth, -1, "-1 shows every level, and 0 only the model itself")
    if width is not None and not (isinstance(width, float) and width == math.inf):
        _check_integer("width", width, 1, "`math.inf` lets the table be as wide as it needs")
    flags = {name: _checked_flag(name, value) for name, value in flags.items()}
    flops = flags.pop("flops")
    view, forward = View(calls=inputs is not MISSING, **flags), None
    if loss is not None:
        check_loss(loss, call_method)
        if not view.stats:
            raise ValueError("`loss` runs the model for real, so give `stats=True` too.")
    if inputs is not MISSING:
        on_failure = functools.partial(add_table_so_far, depth, view, width)
        method = without_aux(loss) if loss else resolve_method(model, call_method)
        is_plain = loss is None and is_call(model, call_method)
        forward = Forward(method, as_inputs(inputs), is_plain, on_failure, loss is not None)
    elif flops or loss or call_method != "__call__":
        asked = "flops=True" if flops else "loss" if loss else "call_method"
        if loss is None:
            resolve_method(model, call_method)
        raise ValueError(
            f"`{asked}` needs a forward pass. Give inputs: `model.tabulate(x, ...)`, or `()` for "
            "a method that takes none."
        )
    if view.stats:
        report = _measure(model, depth, forward, flops)
    else:
        report = _trace(model, depth, forward, flops)
    return Summary._of(report, view, width)


def notebook_html(model: Node) -> str:
    """Draw the table that a notebook shows for a model that is the value of a cell."""
    view = View(signature=True, bare=True, before_init=flags_of(model).stage is Stage.NEW)
    return SummaryTables(_trace(model, read_scalars=True), view).to_html(DEFAULT_WIDTH)


def _trace(
    model: Node,
    depth: int = -1,
    forward: Forward | None = None,
    flops: bool = False,
    read_scalars: bool = False,
) -> Report:
    """Survey a model, after an abstract `init` if it needs one, and a trace of any forward pass."""
    sites = walk(model)
    evidence = Evidence(unfinished=_unfinished(sites), read_scalars=read_scalars)
    if evidence.unfinished and _can_build(sites):
        existing = {site.path for site in sites if type(site.value) is jax.ShapeDtypeStruct}
        sites = walk(init_abstractly(model, forward))
        evidence = evidence._replace(existing=existing)
    if forward:
        calls, jaxpr = trace_calls(sites, forward)
        costs = costs_by_path(jaxpr, calls) if flops else None
        find_read = functools.partial(leaves_read, sites, jaxpr)
        evidence = evidence._replace(calls=calls, costs=costs, find_read=find_read)
    return survey(sites, depth, evidence)


def _measure(model: Node, depth: int, forward: Forward | None, flops: bool) -> Report:
    """Survey a model with the values of its leaves, and of any forward and backward pass."""
    sites = walk(model)
    _check_real(sites, forward.inputs if forward else Inputs())
    leaves = {s.path: s.value for s in sites if s.role is Role.LEAF and _is_numeric(s.value)}
    evidence = Evidence(unfinished=_unfinished(sites), leaf_stats=measure_leaves(leaves))
    if forward is None:
        return survey(sites, depth, evidence)

    traced = functools.cache(lambda: trace_calls(sites, forward))

    def find_read() -> list[Site]:
        try:
            return leaves_read(sites, traced()[1])
        except Exception:  # the model has just run, so it is one that cannot be traced
            return []

    recorder = run_for_real(model, forward, probe)
    stats, fault = gather_stats(recorder)
    evidence = evidence._replace(
        calls=recorder.calls, stats=stats, fault=fault, find_read=find_read
    )
    if forward.is_loss:
        evidence = evidence._replace(gradients=measure_gradients(model, forward))
    if flops:
        calls, jaxpr = traced()
        evidence = evidence._replace(costs=costs_by_path(jaxpr, calls))
    return survey(sites, depth, evidence)


def _unfinished(sites: list[Site]) -> set[str]:
    return {s.path for s in sites if s.role is Role.MODULE and is_unfinished(s.value)}


def _is_numeric(leaf: object) -> bool:
    return is_traceable(leaf) or isinstance(leaf, int | float | complex | np.number | np.bool_)


def _can_build(sites: list[Site]) -> bool:
    """Whether `init` can run. It cannot once `tree.map` has put labels in place of leaves."""
    kinds = (jax.Array, np.ndarray, jax.ShapeDtypeStruct, numbers.Number, np.generic)
    leaves = (site.value for site in sites if site.role is Role.LEAF)
    return all(isinstance(leaf, kinds) or not jax.tree.leaves(leaf) for leaf in leaves)


def add_table_so_far(
    depth: int,
    view: View,
    width: float | None,
    error: Exception,
    model: Callable[[], Node],
    calls: list[Recorded],
) -> None:
    """Attach to a forward pass's exception the table of the calls that it had made."""
    with contextlib.suppress(Exception):  # whatever happens here, the user's error comes first
        report = survey(walk(model()), depth, Evidence(calls, failed=True))
        table = Summary._of(
            report._replace(kinds=()), view._replace(stats=False, totals=False), width
        )
        # The error is said again at the end, since a long table would push it off the screen.
        said = "".join(traceback.format_exception_only(error)).rstrip()
        error.add_note(f"The table so far:\n{table}\n")
        error.add_note(said)


def _check_integer(name: str, value: object, least: int, hint: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        if isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct) and name == "depth":
            hint = "for several inputs, write `model.tabulate((x, y))`"
        raise TypeError(f"`{name}` is an integer, not {brief(value)}: {hint}.")
    if value < least:
        raise ValueError(f"`{name}` must be at least {least}, not {value}: {hint}.")


def _checked_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` is True or False, not {brief(value)}.")
    return bool(value)


def _check_real(sites: list[Site], inputs: Inputs) -> None:
    """Raise unless the model and the inputs have values, as `stats=True` needs."""
    model, start = sites[0].value, "`stats=True` needs values, but"
    if is_unfinished(model) and flags_of(model).stage is Stage.NEW:
        raise ValueError(
            f"{start} this {type(model).__name__} is not initialized. Call "
            "`model = model.init(key, inputs)` first."
        )
    if is_meta(model):
        raise ValueError(
            f"{start} this {type(model).__name__} is on the meta device and has none. Use "
            "`tm.load`, or `init` the uninitialized model on a real device."
        )
    if donated := next((site for site in sites if is_donated(site.value)), None):
        raise ValueError(
            f"{start} {donated.path!r} was donated or deleted. Use what the step returned, not "
            "what it took."
        )
    if is_meta(inputs):
        raise ValueError(f"{start} an input is only a shape. Give real arrays.")
    if not is_eager() or any(map(is_tracer, jax.tree.leaves((model, inputs)))):
        raise ValueError(
            f"{start} this call is inside a JAX transform, where they are not known. Call "
            "`tabulate` outside it, or use `tm.capture`."
        )
