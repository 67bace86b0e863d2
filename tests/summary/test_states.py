"""What a table or an outline says of a model's mode, its scalars and its donated arrays."""

import html
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treemod as tm
from tests.summary.models import Block, Gain, around, cells_of, linear, rows_of

X = np.ones((2, 4), "float32")


def shown(module):
    text = re.sub(r"<style.*?</style>|<[^>]+>", " ", module._repr_html_(), flags=re.S)
    return " ".join(html.unescape(text).split())


def marks(summary):
    return {row.path: row.marks for row in summary.rows if row.marks}


def test_a_mode_is_marked_where_it_changes():
    model = Block(4).init(0, X)
    assert marks(model.tabulate()) == {}
    assert marks(model.eval().train("drop").tabulate()) == {"*": ("eval",), "drop": ("training",)}
    assert "rate=0.1) eval" in shown(model.eval())


def test_donated_arrays_are_marked():
    model = tm.nn.Sequential(linear(), Gain(2.0), linear()).init(0)
    assert "donated" not in shown(model).lower() + repr(model)
    jax.jit(lambda m: m.map(jnp.negative), donate_argnums=0)(model[:2])
    for text in shown(model), repr(model), model.tabulate(X):
        assert text.count("donated") == 3
    assert "3 donated" in model.tabulate(depth=0)


def test_scalars_show_their_values():
    model = Gain(1.25).init(0)
    grads = tm.grad(lambda model: model(3.0))(model)
    assert "= 1.25" in shown(model) and "gain=float32(1.25)" in repr(model)
    assert "gradients" in shown(grads) and "= 3" in shown(grads)
    jax.eval_shape(lambda model: print(model, shown(model)), model)
    assert "1.25" not in shown(model.to("meta")) + repr(model.to("meta"))


def test_the_step_counts_of_a_large_optimizer_are_not_cut_off():
    model = tm.nn.Sequential(*(linear() for _ in range(9))).init(0)
    optimizer = tm.Optimizer(optax.adam(optax.constant_schedule(0.1))).init(model)
    optimizer = optimizer.map(lambda x: x + 7, lambda field: field.path.endswith("count"))
    assert re.search(r"state.0.count.*state.1.count\S* \S+ = 7", shown(optimizer))
    assert repr(optimizer).count("count=int32(7)") == 2


def test_a_metric_shows_its_result():
    metric = tm.metrics.Accuracy().update(np.eye(4), np.array([0, 1, 2, 0]))
    assert "compute()=0.75" in shown(metric) and "compute()=0.75" in repr(metric)
    assert not jax.make_jaxpr(lambda metric: print(metric))(metric).eqns
    for other in metric.to("meta"), metric.parameters(), metric.map(str):
        assert "compute()" not in shown(other) + repr(other)


def test_a_closed_block_counts_its_arrays():
    model = tm.nn.Sequential(block=Block(4), head=linear()).init(0, X).freeze("block.dense")
    _, block, head, _ = cells_of(model.tabulate(depth=1, width=200))
    assert block["params"] == ["7 arrays", "2 frozen"]
    assert block["Parameter"][0] == "28"
    assert head["params"] == ["kernel: float32[4, 4] Parameter", "bias: float32[4] Parameter"]


@pytest.mark.parametrize("stats", [False, True])
@pytest.mark.parametrize(
    ("call", "is_read"),
    [
        (lambda layer, x: x @ layer.kernel.T, True),
        (lambda layer, x: x + sum(map(jnp.sum, jax.tree.leaves(layer))), True),
        (lambda layer, x: jax.jit(lambda layer, x: x @ layer.kernel)(layer, x), True),
        (lambda layer, x: jax.jit(lambda layer, x: x)(layer, x), False),
        (lambda layer, x: x * len(layer.kernel), False),
    ],
)
def test_a_module_whose_weights_are_read_says_so(call, is_read, stats):
    summary = around(call).init(0).tabulate(X, stats=stats)
    assert rows_of(summary)["layer"].marks == ("weights read" if is_read else "not called",)


def test_a_class_name_stays_text():
    named = type("A\x1b[2J\n", (tm.nn.Sequential,), {})
    model = named(linear(), named(linear())).init(0)
    with pytest.raises(TypeError) as caught:
        model()
    assert repr(model).count("A\\x1b[2J\\n(") == 2
    assert "\x1b" not in model.tabulate(X) + model.tabulate(stats=True) + caught.value.__notes__[0]
