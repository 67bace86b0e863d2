"""Whatever a call takes and returns, `init` and `tabulate` do too."""

import collections
import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest

import treemod as tm
from tests.summary.models import around, linear, shape

X = np.arange(8, dtype="float32").reshape(2, 4)


class Unprintable:
    def __repr__(self):
        raise RuntimeError("closed")


@dataclasses.dataclass
class Result:
    logits: object
    parent: object = None


def looped():
    result = Result(1)
    result.parent = result
    return result


NOTES = {
    "strings": (np.array(["a.png", "b.png"]), "<U5[2]"),
    "bytes": (np.array([b"a"]), "|S1[1]"),
    "objects": (np.array([{}, None]), "object[2]"),
    "dates": (np.array(["2020-01-01"], "M8[D]"), "datetime64[D][1]"),
    "durations": (np.array([1], "m8[s]"), "timedelta64[s][1]"),
    "records": (np.zeros(1, [("id", "i4")]), "[('id', '<i4')][1]"),
    "a scalar": (np.str_("a"), "np.str_('a')"),
    "a frame": (pandas.DataFrame({"a": [1]}), "a 0 1"),
    "a namespace": (types.SimpleNamespace(a=1), "namespace(a=1)"),
    "no repr": (Unprintable(), "<Unprintable>"),
    "a cycle": (looped(), "Result(logits=1, parent=...)"),
}


@pytest.mark.parametrize("name", NOTES)
def test_other_objects_pass_through(name):
    notes, text = NOTES[name]

    def call(layer, x, batch):
        assert batch["notes"][0] is notes
        return layer(x), batch["notes"]

    inputs = tm.Inputs(X, {"notes": [notes], "mask": np.ones(2)})
    new = tm.nn.Remat(around(call, tm.nn.Linear(3)))
    ready = new.init(0, inputs)
    for model, options in (new, {"flops": True}), (ready, {"stats": True}), (ready.to("meta"), {}):
        summary = model.tabulate(inputs, **options)
        (seen,) = summary.rows[1].calls
        assert summary.total_parameters == 15
        assert seen.inputs[1] == f"{{'notes': [{text}], 'mask': float32[2]}}"
        assert (seen.output_shapes, seen.output_bytes) == (((2, 3),), 24)


def test_strings_reach_the_layers_of_a_scan():
    block = around(lambda layer, x, names: layer(x) * len(names[0]), tm.nn.Linear(4))
    inputs = X, np.array(["ab", "c"])
    assert tm.nn.Scan(block, 3).init(0, inputs).tabulate(inputs).total_parameters == 60


@pytest.mark.parametrize("dtype", [bool, "int8", "float64", "complex64", jnp.bfloat16, jnp.int4])
def test_numpy_arrays_of_numbers_are_traced(dtype):
    def call(x):
        assert isinstance(x, jax.core.Tracer)

    tm.nn.Lambda(call).tabulate(np.zeros(2, dtype))


def test_arrays_in_a_plain_dataclass_are_counted_and_measured():
    model = around(lambda layer, x: Result(jnp.log(-jnp.abs(layer(x))))).init(0)
    with jax.checking_leaks():
        (call,) = model.tabulate(X).rows[0].calls
    assert call.output == "Result(logits=float32[2, 4], parent=None)"
    assert (call.output_shapes, call.output_bytes) == (((2, 4),), 32)
    assert "First NaN: made by Around at *" in model.tabulate(X, stats=True)


@pytest.mark.parametrize("metadata", [np.array([np.nan]), shape(3), np.ma.ones(2)])
def test_metadata_in_a_plain_dataclass_is_not_measured(metadata):
    model = around(lambda layer, x, notes: (layer(-x - 1), notes), tm.nn.Lambda(jnp.log)).init(0)
    summary = model.tabulate((X, Result(metadata)), stats=True)
    assert "First NaN: made by Lambda at layer" in summary
    assert summary.rows[0].output_bytes == 32


def test_a_large_graph_of_dataclasses_passes_through():
    @dataclasses.dataclass
    class Vertex:
        neighbours: list = dataclasses.field(repr=False)

    vertices, chain = [], None
    for _ in range(2000):
        vertices.append(Vertex(vertices))
        chain = Result(0, chain)
    summary = around(lambda layer, x, *notes: layer(x)).tabulate((X, vertices[0], chain))
    assert summary.total_parameters == 20


def test_an_argument_is_shown_as_it_was_at_the_call():
    def call(layer, x):
        queue = collections.deque([1])
        layer(x, queue)
        queue.clear()

    model = around(call, around(lambda layer, x, queue: layer(x), linear()))
    assert model.tabulate(shape(2, 4)).rows[1].calls[0].inputs[1] == "deque([1])"
