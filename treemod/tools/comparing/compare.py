"""`compare`: run two models, and find the first layer at which they differ."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from treemod.checkpoint.loading import check_functions
from treemod.checkpoint.matching import Rename
from treemod.core import MISSING
from treemod.core.arrays import is_tracer
from treemod.core.storage import is_module
from treemod.core.tracing import is_eager
from treemod.core.wording import brief, warn
from treemod.placement.meta import is_meta, is_traceable
from treemod.run.arguments import Inputs, arguments_text, as_inputs
from treemod.run.scope import Hook
from treemod.tools.comparing import pytorch
from treemod.tools.comparing.calls import Recording, named_arrays, record
from treemod.tools.comparing.comparison import Comparison, caption, doubts, heading, line
from treemod.tools.comparing.padding import without_padding
from treemod.tools.comparing.pairing import Pairing
from treemod.tools.comparing.rows import REORDERED, measure_pairs, rows_of
from treemod.tracebacks import entry_point
from treemod.transforms.through import unbound


@entry_point
def compare(
    model: Any,
    other: Any,
    inputs: Any,
    *,
    other_inputs: Any = MISSING,
    rename: Rename | None = None,
    atol: float | None = None,
    rtol: float | None = None,
) -> Comparison:
    """Run two models, and tabulate the largest difference at each layer that both have.

    Print the result, or read `.first`: the path of the first layer that disagrees, `"*"` if only
    the models' outputs do, or None. A layer comes after those that it calls, and a copy in a `Scan`
    counts as in a list. `.rows` has every compared call, and `.unmatched` and `.other_unmatched`
    name the layers that found no partner. Neither model is changed.

    Two arrays agree where `abs(ours - theirs) <= atol + rtol * abs(theirs)`. A NaN never agrees.
    A layer also agrees if its values turn up "a step later", as when one model has an activation
    outside the layer. One whose values are only "reordered" agrees if nothing else differs and the
    models' outputs agree. Otherwise it counts as a difference, and its row has that note.

    Padding that sees no key in our `MultiHeadAttention`, as on the left of a causal batch, is
    passed over, and the table says so. It is not if it changes the outputs of real tokens.

    During the comparison, PyTorch's `TransformerEncoderLayer` leaves its fused path, which would
    skip an adapter.

    Args:
        model: A treemod model, or a method of one.
        other: A `torch.nn.Module`, or a treemod model.
        inputs: As in `init`: a tuple is `*args`, a dict is `**kwargs`, and `tm.Inputs` is both.
        other_inputs: Those of `other`. By default it gets `inputs`. PyTorch gets arrays as tensors
            of its own dtype, and by default gets images with their channels first.
        rename: From the other model's names to ours: the function that `from_torch` was given, or
            one for the names of modules.
        atol: By default, `rtol` times the root mean square along the last axis.
        rtol: By default 1e-4 for float32, and more for 16 bits. It grows with the rounding errors
            that earlier layers show, to at most 30 times that. Integers must be equal.

    Examples:
        >>> x = np.float32([[1, 2, 4]])
        >>> model = tm.nn.Sequential(tm.nn.Linear(4), jax.nn.relu, norm=tm.nn.LayerNorm())
        >>> model = model.init(0, x).eval()
        >>> tm.compare(model, model, x).first is None
        True
        >>> other = model.replace(norm=model.norm.replace(epsilon=0.1))
        >>> tm.compare(model, other, x).first
        'norm'
    """
    check_functions(rename, None)
    _check_tolerances(atol=atol, rtol=rtol)
    if pytorch.is_torch_module(model):
        raise TypeError("`compare` takes the treemod model first: `tm.compare(ours, theirs, x)`.")
    is_torch = pytorch.is_torch_module(other)
    if is_torch:
        pytorch.check_can_record(other)
    elif not is_module(other.__self__ if isinstance(other, types.MethodType) else other):
        raise TypeError(
            f"`other` is a `torch.nn.Module` or a treemod model, not {brief(other)}. Wrap a "
            "function in `tm.nn.Lambda`, or another JAX library's module in `tm.nn.Foreign`."
        )
    inputs = pytorch.as_arrays(as_inputs(inputs)) if is_torch else as_inputs(inputs)
    mine = _record("model", model, inputs)
    again = functools.partial(_record, "model", model, inputs)
    unpadded = functools.cache(lambda: without_padding(mine, again))

    def judge(theirs: Recording) -> Comparison:
        result = _comparison(mine, theirs, rename, atol, rtol)
        if result.first is None:
            return result
        marked, note = unpadded()
        result = result if marked is mine else _comparison(marked, theirs, rename, atol, rtol)
        if result.first is None:  # the padding did differ, so the verdict must say so too
            result = dataclasses.replace(result, _heading=(*result._heading, line(note, "mark")))
        elif note:
            result = _with_note(result, note, "mark")
        return result

    given = inputs if other_inputs is MISSING else as_inputs(other_inputs)
    if not is_torch:
        result = judge(_record("other", other, given))
    elif other_inputs is MISSING:
        result = _with_best_layout(other, _layouts(inputs, mine), judge)
    else:
        result = judge(pytorch.record(other, given))
    if result.first is None and result._doubts:
        warn(" ".join(result._doubts))
    return result


def _check_tolerances(**tolerances: Any) -> None:
    for name, value in tolerances.items():
        if value is not None and not (isinstance(value, numbers.Real) and float(value) >= 0):
            raise ValueError(f"`{name}` is a number of at least 0, or None, not {brief(value)}.")


def _record(name: str, model: Any, inputs: Inputs, *hooks: Hook) -> Recording:
    model, method = unbound("compare", model, "__call__")
    start = "`compare` runs the models for real, but"
    if is_meta(model):
        raise ValueError(f"{start} `{name}` is on the meta device. Fill it with `tm.load` first.")
    if is_meta(inputs):
        raise ValueError(f"{start} an input is only a shape. Give real arrays.")
    if not is_eager() or any(map(is_tracer, jax.tree.leaves((model, inputs)))):
        raise ValueError(f"{start} this call is inside a JAX transform. Call it outside.")
    return record(model, method, inputs, *hooks)


def _with_note(result: Comparison, text: str, style: str = "dim") -> Comparison:
    return dataclasses.replace(result, _caption=(line(text, style), *result._caption))


def _layouts(inputs: Inputs, mine: Recording) -> list[tuple[Inputs, bool]]:
    """List the layouts of the inputs that PyTorch may want, the likelier first.

    Each comes with whether its channels were moved first.
    """
    spatial = next((call for call in mine.calls if call.is_spatial), None)
    rank = np.ndim(spatial.given) if spatial and spatial.given is not None else 0
    arrays = named_arrays((inputs.args, inputs.kwargs), is_traceable).values()
    if spatial is None or rank < 3 or all(array.ndim != rank for array in arrays):
        return [(inputs, False)]

    def moved(x: Any) -> Any:
        return np.moveaxis(x, -1, 1) if is_traceable(x) and x.ndim == rank else x

    layouts = [(jax.tree.map(moved, inputs), True), (inputs, False)]
    first = next(call for call in mine.calls if call.is_spatial or call.layer.entries)
    return layouts if first.is_spatial else layouts[::-1]


def _with_best_layout(
    other: Any, layouts: list[tuple[Inputs, bool]], judge: Callable[[Recording], Comparison]
) -> Comparison:
    """Run PyTorch on each layout, and keep the one with which the models agree the longest.

    An input's shape may fit either way.
    """
    results, errors = [], []
    for inputs, is_moved in layouts:
        shapes = arguments_text(inputs.args, inputs.kwargs)
        try:
            theirs = pytorch.record(other, inputs)
        except Exception as error:
            error.add_note(f"PyTorch was given {shapes}. For other inputs, pass `other_inputs=`.")
            errors.append(error)
            continue
        result = judge(theirs)
        if is_moved:
            result = _with_note(result, f"PyTorch was given channels first: {shapes}.")
        if result.first is None:
            return result
        results.append(result)
    if not results:
        raise errors[0]
    return max(results, key=_rows_alike)


def _rows_alike(result: Comparison) -> tuple[int, int]:
    """Count the leading rows that agree or are only reordered, and then those that agree."""
    alike = [row.agrees or row.note == REORDERED for row in result.rows]
    return [*alike, False].index(False), [row.agrees for row in result.rows].index(False)


def _comparison(
    mine: Recording,
    theirs: Recording,
    rename: Rename | None,
    atol: float | None,
    rtol: float | None,
) -> Comparison:
    for name, recording in ("model", mine), ("other", theirs):
        if not any(array.size for array in recording.calls[-1].outputs.values()):
            raise ValueError(
                f"`{name}` returned no values to compare. Have it return arrays, alone or in "
                "tuples, lists, dicts or dataclasses."
            )
    pairing = Pairing(mine, theirs, rename)
    matchings = measure_pairs(mine, theirs, pairing.pairs, atol, rtol)
    rows = rows_of(mine, theirs, matchings)
    return Comparison(
        tuple(rows),
        tuple(pairing.ours_alone),
        tuple(pairing.theirs_alone),
        tuple(doubts(matchings, pairing)),
        tuple(heading(rows, matchings, pairing)),
        tuple(caption(mine, theirs, rows, matchings, pairing)),
    )
