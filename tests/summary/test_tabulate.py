"""What a table counts, and which calls it hears."""

import copy
import dataclasses
import gc
import json
import math
import pathlib
import pickle
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.summary.models import Block, Gain, Tower, around, cells_of, linear, rows_of, shape

X = shape(2, 4)


def two_layers():
    return tm.nn.Sequential(tm.nn.Linear(3), tm.nn.Linear(2))


@pytest.fixture(scope="module")
def ready():
    return tm.nn.Sequential(Block(4), tm.nn.Linear(4)).init(0, X)


@pytest.mark.parametrize(("depth", "paths"), [(0, "*"), (1, "*01"), (5, "*01"), (-1, "*01")])
def test_every_depth_counts_the_same(depth, paths):
    summary = two_layers().tabulate(X, depth)
    assert isinstance(summary, str)
    assert [row.path for row in summary.rows] == list(paths)
    assert summary.total_parameters == 23
    assert summary.rows[0].parameters == (23 if depth == 0 else 0)
    assert "Total Parameters: 23 (92 B)" in summary


def test_the_whole_text():
    assert two_layers().tabulate(X) == (
        """\
┌───────┬────────────┬─────────────────────────────────┬───────────────┬───────────────┬───────────┐
│ path  │ module     │ params                          │ inputs        │ outputs       │ Parameter │
╞═══════╪════════════╪═════════════════════════════════╪═══════════════╪═══════════════╪═══════════╡
│ *     │ Sequential │                                 │ float32[2, 4] │ float32[2, 2] │           │
├───────┼────────────┼─────────────────────────────────┼───────────────┼───────────────┼───────────┤
│ 0     │ Linear     │ kernel: float32[4, 3] Parameter │ float32[2, 4] │ float32[2, 3] │        15 │
│       │            │ bias: float32[3] Parameter      │               │               │      60 B │
├───────┼────────────┼─────────────────────────────────┼───────────────┼───────────────┼───────────┤
│ 1     │ Linear     │ kernel: float32[3, 2] Parameter │ float32[2, 3] │ float32[2, 2] │         8 │
│       │            │ bias: float32[2] Parameter      │               │               │      32 B │
╞═══════╪════════════╪═════════════════════════════════╪═══════════════╪═══════════════╪═══════════╡
│ total │            │                                 │               │               │        23 │
│       │            │                                 │               │               │      92 B │
└───────┴────────────┴─────────────────────────────────┴───────────────┴───────────────┴───────────┘
Total Parameters: 23 (92 B)
Trainable: 23, frozen: 0
Total size: 92 B"""
    )


@pytest.mark.parametrize(("dtype", "nbytes"), [("float32", 96), ("float16", 48)])
def test_own_parameters_and_an_uncalled_layer(dtype, nbytes):
    @dataclasses.dataclass
    class Parent(tm.Module):
        own: jax.Array = tm.Parameter.node()  # noqa: RUF009

        def __post_init__(self):
            self.used, self.spare = linear(), linear(1, 1)

        def __call__(self, x):
            return self.used(x)

    summary = Parent(tm.Initializer(tm.initializers.ones, (2,))).to(dtype).tabulate(X)
    assert (summary.total_parameters, summary.total_bytes) == (24, nbytes)
    assert [(row.parameters, row.marks) for row in summary.rows] == [
        (2, ()),
        (20, ()),
        (2, ("not called",)),
    ]
    assert cells_of(summary)[2]["module"] == ["Linear", "not called"]


def test_kinds_have_a_fixed_order_and_only_parameters_are_parameters():
    class Adapter(tm.Parameter):
        pass

    class Mixed(tm.Module):
        plain: jax.Array = tm.node()
        count: jax.Array = tm.State.node()
        extra: jax.Array = Adapter.node()
        mean: jax.Array = tm.BatchStat.node()
        table: jax.Array = tm.Buffer.node()
        weight: jax.Array = tm.Parameter.node()

    summary = Mixed(*map(shape, [1, 2, 4, 8, 16]), shape(32, dtype=jnp.int4)).tabulate(
        width=math.inf
    )
    total = cells_of(summary)[-1]
    assert list(total)[3:] == ["Parameter", "Adapter", "Buffer", "BatchStat", "State", "Other"]
    assert [cell[0] for cell in list(total.values())[3:]] == ["32", "4", "16", "8", "2", "1"]
    assert (summary.total_parameters, summary.total_bytes) == (36, 31 * 4 + 16)


def test_signature_and_param_types():
    model = tm.nn.Sequential(Block(4, rate=0.25), linear(use_bias=False))
    rows = cells_of(model.tabulate(X, signature=True, param_types=False, width=math.inf))
    assert rows[1]["module"] == ["Block(features=4, rate=0.25)"]
    assert rows[-2]["module"] == ["Linear(features_out=4, features_in=4, use_bias=False)"]
    assert rows[-2]["params"] == ["kernel: float32[4, 4]"]
    (conv,) = tm.nn.Conv(8, (3, 3), strides=2).tabulate().rows
    assert conv.arguments == ("features_out=8", "kernel_size=(3, 3)", "strides=(2, 2)")


def test_frozen_modules_and_leaves_are_marked(ready):
    summary = ready.freeze("0", "1.bias").tabulate()
    assert (summary.total_parameters, summary.trainable_parameters) == (48, 16)
    assert "Trainable: 16, frozen: 32" in summary
    assert rows_of(summary)["0.dense"].marks == ("frozen",)
    assert cells_of(summary)[-2]["params"] == [
        "kernel: float32[4, 4] Parameter",
        "bias: float32[4] Parameter frozen",
    ]


def test_a_layer_called_twice_shows_both_calls_and_counts_once():
    summary = around(lambda f, x: (f(x), f(x[:1]))).tabulate(X, width=math.inf)
    assert summary.total_parameters == 20
    row = cells_of(summary)[1]
    assert row["inputs"] == row["outputs"] == ["#1 float32[2, 4]", "#2 float32[1, 4]"]


def test_equal_calls_fold():
    model = around(lambda f, x: f(f(f(x))))
    assert cells_of(model.tabulate(X, width=math.inf))[1]["outputs"] == [
        "float32[2, 4] \xd73 calls"
    ]
    assert len(cells_of(model.tabulate(X, fold=False, width=math.inf))[1]["outputs"]) == 3


def test_any_inputs_and_outputs():
    def call(layer, x, y, twice, *, mode, mask):
        return (layer(layer(x)) if twice and mode == "deep" else x), {"z": y, "a": None}

    inputs = tm.Inputs(X, np.zeros(3, "int32"), True, mode="deep", mask=None)
    root, layer = around(call).tabulate(inputs).rows
    assert root.calls[0].inputs == ("float32[2, 4]", "int32[3]", "True", "mode='deep'", "mask=None")
    assert root.calls[0].output == "(float32[2, 4], {'z': int32[3], 'a': None})"
    assert (root.calls[0].output_shapes, root.output_bytes) == (((2, 4), (3,)), 44)
    assert len(layer.calls) == 2


_cached = jax.jit(lambda layer, x: layer(x))


@pytest.mark.parametrize(
    ("how", "calls", "seen"),
    [
        (lambda f, x: jax.vmap(f)(x), [1], "float32[4]"),
        (lambda f, x: jax.checkpoint(lambda f, x: f(x))(f, x), [1], "float32[2, 4]"),
        (lambda f, x: _cached(f, _cached(f, _cached(f, x))), [1, 1, 1], "float32[2, 4]"),
        (lambda f, x: jax.lax.scan(lambda x, _: (f(x), 0), x, length=5), [5], "float32[2, 4]"),
        (lambda f, x: jax.lax.scan(lambda n, x: (n + f(x).sum(), 0), 0, x), [2], "float32[4]"),
        (lambda f, x: jax.lax.cond(x[0, 0] > 0, f, jnp.sin, x), [1], "float32[2, 4]"),
        (lambda f, x: jax.grad(lambda x: f(x).sum())(x), [1], "float32[2, 4]"),
        (lambda f, x: f.apply(x)[0], [1], "float32[2, 4]"),
    ],
    ids=["vmap", "checkpoint", "jit", "scan", "scan traced twice", "cond", "grad", "apply"],
)
def test_calls_under_transforms(how, calls, seen):
    model = around(how).init(0)
    jax.eval_shape(model, X)  # fills whatever caches there are
    for _ in range(2):
        row = model.tabulate(X).rows[1]
        assert [(call.repeats, call.output) for call in row.calls] == [(n, seen) for n in calls]


def test_scan_and_remat_show_their_repeats():
    summary = tm.nn.Scan(tm.nn.Remat(Block(4)), 3).tabulate(X)
    rows = rows_of(summary)
    assert rows["*"].marks == ("\xd73 stacked",)
    assert [call.repeats for call in rows["block.module.dense"].calls] == [3]
    assert rows["block.module.dense"].leaves[0].shape == (3, 4, 4)
    assert summary.total_parameters == 3 * 28


def test_a_tie_is_shown_and_counted_once():
    summary = tm.nn.Tied(tm.nn.Sequential(linear(), linear()), {"1.kernel": "0.kernel"}).tabulate(X)
    assert summary.total_parameters == 24
    assert summary.complete
    assert "kernel: tied to module.0.kernel" in summary
    assert len(rows_of(summary)["module.1"].calls) == 1


def test_other_methods():
    class Coder(tm.Module):
        def __post_init__(self):
            self.encoder, self.decoder = tm.nn.Linear(3), linear(3, 4)

        def encode(self, x):
            return self.encoder(x)

    for method in ("encode", lambda model, x: model.encoder(x)):
        root, encoder, decoder = Coder().tabulate(X, call_method=method, flops=True).rows
        assert root.calls[0].output == encoder.calls[0].output == "float32[2, 3]"
        assert root.flops == 48
        assert decoder.marks == ("not called",)


def test_uninitialized_and_initialized_models_agree(ready):
    new = tm.nn.Sequential(Block(4), tm.nn.Linear(4))
    assert new.tabulate(X, flops=True) == ready.tabulate(np.ones((2, 4)), flops=True)
    assert new.to("meta").init(0, X).tabulate(X).to_records() == ready.tabulate(X).to_records()
    assert not new.initialized


def test_mixed_precision_shows_before_init():
    summary = two_layers().setup_mixed_precision(True).tabulate(X)
    assert summary.rows[0].calls[0].output == "bfloat16[2, 2]"
    assert summary.total_bytes == 92


def test_lazy_layers_without_inputs_make_the_totals_incomplete():
    summary = tm.nn.Sequential(linear(), tm.nn.Linear(3)).tabulate()
    assert not summary.complete
    assert "Total Parameters: at least 20" in summary
    assert "Incomplete: 1.kernel, 1.bias not built" in summary
    assert not around(lambda f, x: x, tm.nn.Linear(3)).tabulate(X).complete
    assert tm.nn.Scan(linear(), 2).tabulate().complete


def test_children_that_only_a_call_makes_count_as_incomplete():
    class Grower(tm.Module):
        def __call__(self, x):
            if self.initializing():
                self.layer = tm.nn.Linear(x.shape[-1])
            return self.layer(x)

    assert not Grower().tabulate().complete
    summary = Grower().tabulate(X)
    assert (summary.complete, summary.total_parameters) == (True, 20)


def test_filtered_and_mapped_models(ready):
    assert ready.parameters().tabulate().total_bytes == 48 * 4
    assert "mean: Nothing" in ready.parameters().tabulate()
    assert "kernel: 'label'" in jax.tree.map(lambda _: "label", ready).tabulate()
    assert Gain(2.0).tabulate(X).total_parameters == 1
    assert tm.Module().tabulate().total_parameters == 0


def test_it_computes_nothing_and_changes_nothing(ready):
    ran = []

    def call(layer, x):
        jax.debug.callback(ran.append, x)
        return layer(x) + jax.random.normal(tm.next_key(), x.shape)

    model = around(call, ready.copy())
    before = jax.tree.flatten(model)
    assert model.tabulate(np.ones((2, 4), "float32"), flops=True).total_flops == 128
    leaves, treedef = jax.tree.flatten(model)
    assert not ran
    assert treedef == before[1]
    assert all(a is b for a, b in zip(leaves, before[0], strict=True))


def test_under_jit(ready):
    seen = []
    jax.eval_shape(lambda model, x: seen.append(model.tabulate(x)), ready, X)
    assert seen == [ready.tabulate(X)]


@pytest.mark.parametrize("initialized", [False, True])
def test_a_failure_carries_the_table_so_far(initialized):
    class Broken(Exception):
        pass

    def fussy(layer, x):
        if x.shape[0] == 3:
            raise Broken("three")
        return layer(x)

    model = tm.nn.Sequential(first=tm.nn.Linear(4), second=around(fussy), third=linear())
    model = model.init(0, X) if initialized else model
    with pytest.raises(Broken, match="three") as caught:
        model.tabulate(shape(3, 4))
    (note,) = (note for note in caught.value.__notes__ if note.startswith("The table so far"))
    root, first, second = cells_of(note.partition("\n")[2])
    assert first["outputs"] == ["float32[3, 4]"]
    assert first["params"][0] == "kernel: float32[4, 4] Parameter"
    assert (second["module"], root["outputs"]) == (["Around", "failed"], ["raised"])
    assert model.tabulate(X).total_parameters == 60
    with pytest.raises(RuntimeError, match="no seed was given"):
        tm.next_key()


def test_a_failure_leaves_plain_calls_strict(ready):
    with pytest.raises(ValueError, match=r"'0\.dense'"):
        ready.tabulate(shape(2, 5))
    with pytest.raises(tm.MutabilityError, match="apply"):
        jax.eval_shape(ready, X)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"depth": 1.5}, TypeError, "`depth` is an integer, not 1.5"),
        ({"depth": "2"}, TypeError, "`depth` is an integer"),
        ({"depth": True}, TypeError, "`depth` is an integer"),
        ({"depth": X}, TypeError, r"tabulate\(\(x, y\)\)"),
        ({"depth": -2}, ValueError, "at least -1"),
        ({"width": 0}, ValueError, "at least 1"),
        ({"width": 0}, ValueError, "`math.inf` lets"),
        ({"width": math.nan}, TypeError, "`width` is an integer, not nan"),
        ({"fold": "no"}, TypeError, "`fold` is True or False"),
        ({"inputs": X, "call_method": "encode"}, AttributeError, "no method 'encode'"),
        ({"call_method": "encode"}, AttributeError, "no method 'encode'"),
        ({"flops": True}, ValueError, "`flops=True` needs a forward pass"),
        ({"stats": True, "loss": sum}, ValueError, "`loss` needs a forward pass"),
        ({"loss": sum}, ValueError, "give `stats=True` too"),
        ({"stats": True, "loss": 1.0}, TypeError, "`loss` is a function"),
        ({"loss": sum, "call_method": "init"}, TypeError, "`loss` or `call_method`, not both"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        linear().tabulate(**options)


def test_inputs_for_a_module_that_is_not_callable():
    with pytest.raises(TypeError, match="Module is not callable"):
        tm.Module().tabulate(X)


def test_records_are_unfolded_and_fit_json_and_pandas():
    pandas = pytest.importorskip("pandas")
    summary = Tower([linear() for _ in range(3)]).tabulate(X, flops=True)
    records = json.loads(json.dumps(summary.to_records()))
    assert records[-1] == {
        "path": "blocks.2",
        "module": "Linear",
        "name": None,
        "depth": 1,
        "marks": [],
        "parameters": 20,
        "trainable_parameters": 20,
        "bytes": 80,
        "calls": 1,
        "inputs": ["float32[2, 4]"],
        "outputs": ["float32[2, 4]"],
        "flops": 64,
        "output_bytes": 32,
    }
    assert pandas.DataFrame(records)["parameters"].sum() == summary.total_parameters == 60


def test_a_summary_pickles_and_copies_and_keeps_nothing_alive():
    model = around(lambda layer, x, f: f(layer(x))).init(0)
    summary = model.tabulate((X, lambda x: x), flops=True)
    for twin in pickle.loads(pickle.dumps(summary)), copy.copy(summary), copy.deepcopy(summary):
        assert type(twin) is tm.Summary
        assert (twin, twin.rows, twin.to_html()) == (summary, summary.rows, summary.to_html())
    kernel = weakref.ref(model.layer.kernel)
    del model
    gc.collect()
    assert kernel() is None


def test_a_summary_pickled_in_format_1_opens():
    file = pathlib.Path(__file__).parent / "fixtures" / "format1.pickle"
    summary, records = pickle.loads(file.read_bytes())
    layers = tm.nn.Conv(8, (3, 3)), tm.nn.BatchNorm(), tm.nn.Flatten()
    model = tm.nn.Sequential(*layers, head=tm.nn.Scan(tm.nn.Linear(128), 2))
    new = model.tabulate(shape(2, 4, 4, 1), flops=True)
    assert (summary.rows, summary.to_records(), records) == (new.rows, records, new.to_records())
    assert (summary.to_html(), summary.to_markdown()) == (new.to_html(), new.to_markdown())
    assert str(summary) == model.tabulate(shape(2, 4, 4, 1), flops=True, width=math.inf)


def test_threads_hear_only_their_own_calls():
    meeting = threading.Barrier(2, timeout=60)

    def call(layer, x):
        meeting.wait()
        return layer(x)

    model, found = around(call).init(0), {}

    def work(batch):
        found[batch] = [c.output_shapes for c in model.tabulate(shape(batch, 4)).rows[1].calls]

    threads = [threading.Thread(target=work, args=(batch,)) for batch in (2, 3)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert found == {2: [((2, 4),)], 3: [((3, 4),)]}
