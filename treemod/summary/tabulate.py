"""`tabulate`: check the arguments, run the model, and survey what happened."""

import contextlib
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from treemod.core.arrays import is_tracer
from treemod.core.paths import Role, Site, walk
from treemod.core.spec import Stage
from treemod.core.storage import Node, flags_of, is_unfinished
from treemod.core.tracing import is_eager
from treemod.core.vocabulary import MISSING
from treemod.core.wording import brief
from treemod.placement.meta import is_meta
from treemod.run.call import is_call
from treemod.run.inputs import Inputs, Method, as_inputs, resolve_method
from treemod.summary.flops import costs
from treemod.summary.forward import Forward, built, measured, traced
from treemod.summary.html import to_html
from treemod.summary.layout import Layout
from treemod.summary.recording import Recorded
from treemod.summary.rows import Report, View
from treemod.summary.stats import gathered
from treemod.summary.steps import DEFAULT_WIDTH
from treemod.summary.summary import Summary
from treemod.summary.survey import Evidence, survey

_SO_FAR = "The table so far:"


def tabulate(
    model: Node,
    inputs: Any = MISSING,
    depth: int = -1,
    signature: bool = False,
    param_types: bool = True,
    *,
    call_method: Method = "__call__",
    flops: bool = False,
    stats: bool = False,
    fold: bool = True,
    width: float | None = None,
) -> Summary:
    _check_integer("depth", depth, -1, "-1 shows every level, and 0 only the model itself")
    if width is not None and not (isinstance(width, float) and width == math.inf):
        _check_integer("width", width, 1, "`math.inf` lets the table be as wide as it needs")
    _check_flags(signature=signature, param_types=param_types, flops=flops, stats=stats, fold=fold)
    view = View(bool(signature), bool(param_types), inputs is not MISSING, bool(stats), bool(fold))
    forward = None
    if inputs is not MISSING:
        on_failure = functools.partial(add_table_so_far, depth, view, width)
        method = resolve_method(model, call_method)
        forward = Forward(method, as_inputs(inputs), is_call(model, call_method), on_failure)
    elif flops or stats or call_method != "__call__":
        resolve_method(model, call_method)
        asked = "flops=True" if flops else "stats=True" if stats else "call_method"
        raise ValueError(
            f"`{asked}` needs a forward pass. Give inputs: `model.tabulate(x, ...)`, or `()` for "
            "a method that takes none."
        )
    return Summary._of(_report(model, depth, forward, bool(flops), bool(stats)), view, width)


def notebook_html(model: Node) -> str:
    """What a notebook shows for a bare model."""
    view = View(signature=True, bare=True, before_init=flags_of(model).stage is Stage.NEW)
    return to_html(Layout(_report(model, -1, None, False, False), view), DEFAULT_WIDTH)


def _report(model: Node, depth: int, forward: Forward | None, flops: bool, stats: bool) -> Report:
    sites, evidence = walk(model), Evidence()
    unfinished = {s.path for s in sites if s.role is Role.MODULE and is_unfinished(s.value)}
    if stats and forward:
        _check_real(model, forward.inputs, unfinished)
    if unfinished and not stats and _can_build(sites):
        existing = {site.path for site in sites if type(site.value) is jax.ShapeDtypeStruct}
        sites, evidence = walk(built(model, forward)), Evidence(existing=existing)
    if forward:
        evidence = _with_calls(evidence, sites, forward, flops, stats)
    return survey(sites, depth, evidence._replace(unfinished=unfinished))


def _with_calls(
    evidence: Evidence, sites: list[Site], forward: Forward, flops: bool, stats: bool
) -> Evidence:
    if stats:
        recorder = measured(sites[0].value, forward)
        found, fault = gathered(recorder.values)
        evidence = evidence._replace(calls=recorder.calls, stats=found, fault=fault)
        if not flops:
            return evidence
    calls, jaxpr = traced(sites, forward)
    by_path = costs(jaxpr, {call.scope: call.path for call in calls}) if flops else None
    return evidence._replace(calls=evidence.calls if stats else calls, costs=by_path)


def _can_build(sites: list[Site]) -> bool:
    """False once a map has put labels or the like in place of leaves."""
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
    with contextlib.suppress(Exception):  # whatever happens here, the user's error comes first
        report = survey(walk(model()), depth, Evidence(calls, failed=True))
        table = Summary._of(
            report._replace(kinds=()), view._replace(stats=False, totals=False), width
        )
        error.add_note(f"{_SO_FAR}\n{table}")


def _check_integer(name: str, value: object, least: int, hint: str) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        if isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct) and name == "depth":
            hint = "for several inputs, write `model.tabulate((x, y))`"
        raise TypeError(f"`{name}` is an integer, not {brief(value)}: {hint}.")
    if value < least:
        raise ValueError(f"`{name}` must be at least {least}, not {value}: {hint}.")


def _check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"`{name}` is True or False, not {brief(value)}.")


def _check_real(model: Node, inputs: Inputs, unfinished: set[str]) -> None:
    start = "`stats=True` runs the model for real, but"
    if "" in unfinished and flags_of(model).stage is Stage.NEW:
        raise ValueError(
            f"{start} this {type(model).__name__} is not initialized. Call "
            "`model = model.init(key, inputs)` first."
        )
    if is_meta(model):
        raise ValueError(
            f"{start} this {type(model).__name__} is on the meta device and has no values. Use "
            "`tm.load`, or `init` the uninitialized model on a real device."
        )
    if is_meta(inputs):
        raise ValueError(f"{start} an input is only a shape. Give real arrays.")
    if not is_eager() or any(map(is_tracer, jax.tree.leaves((model, inputs)))):
        raise ValueError(
            f"{start} this call is inside a JAX transform, where values are not known. Call "
            "`tabulate` outside it, or use `tm.capture`."
        )
