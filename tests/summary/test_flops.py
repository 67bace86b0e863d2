"""FLOPs against values worked by hand."""

import math

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import hijax, pallas
from jax.extend.core import Primitive
from jax.sharding import PartitionSpec as P

import treemod as tm
from tests.summary.models import Block, Tower, around, cells_of, linear, rows_of, shape

X = shape(2, 4)
ONE = 2 * 2 * 4 * 4  # a 4 -> 4 layer on X


def flops(f, *inputs):
    return tm.nn.Lambda(f).tabulate(inputs, flops=True).total_flops


def scanned(layer, x, length=10):
    return jax.lax.scan(lambda x, _: (layer(x), None), x, length=length)[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Tower([linear(16, 16) for _ in range(10)]),
        lambda: around(scanned, linear(16, 16)),
        lambda: tm.nn.Scan(tm.nn.Linear(16), 10),
        lambda: tm.nn.Scan(tm.nn.Remat(tm.nn.Scan(tm.nn.Linear(16), 5)), 2),
        lambda: around(lambda f, x: jax.lax.fori_loop(0, 10, lambda _, x: f(x), x), linear(16, 16)),
    ],
    ids=["loop", "scan", "Scan", "nested", "fori_loop"],
)
def test_ten_products(make):
    summary = make().tabulate(shape(1, 16), flops=True)
    assert summary.total_flops == summary.rows[0].flops == 5120
    assert sum(row.flops for row in summary.rows if row.module == "Linear") == 5120
    assert sum(row.output_bytes for row in summary.rows if row.module == "Linear") == 640
    assert "Forward FLOPs: 5,120" in summary


@pytest.mark.parametrize(
    ("make", "sizes", "multiply_adds"),
    [
        (lambda: tm.nn.Linear(7), (2, 3, 5), 2 * 3 * 5 * 7),
        (lambda: tm.nn.Conv(6, (3, 3)), (2, 8, 8, 4), 2 * 8 * 8 * 6 * 9 * 4),
        (lambda: tm.nn.Conv(6, (3, 3), padding="VALID"), (2, 8, 8, 4), 2 * 6 * 6 * 6 * 9 * 4),
        (lambda: tm.nn.Conv(6, (3, 3), strides=2), (2, 8, 8, 4), 2 * 4 * 4 * 6 * 9 * 4),
        (lambda: tm.nn.Conv(6, (3,), feature_group_count=2), (1, 8, 4), 8 * 6 * 3 * 2),
        (lambda: tm.nn.Conv(4, (3,), feature_group_count=4), (1, 8, 4), 8 * 4 * 3),
        (lambda: tm.nn.Conv(6, (3,), kernel_dilation=2, padding="VALID"), (1, 8, 4), 4 * 6 * 3 * 4),
        # Transposed, each input position meets the whole kernel once.
        (lambda: tm.nn.ConvTranspose(6, (4, 4), strides=2), (1, 5, 5, 3), 25 * 16 * 3 * 6),
        (lambda: tm.nn.ConvTranspose(6, (4, 4), padding="VALID"), (1, 1, 1, 3), 16 * 3 * 6),
        (lambda: tm.nn.Embed(10, 4), None, 0),
    ],
)
def test_layers(make, sizes, multiply_adds):
    x = shape(3, dtype=jnp.int32) if sizes is None else shape(*sizes)
    assert make().tabulate(x, flops=True).total_flops == 2 * multiply_adds


def test_batched_products_and_attention():
    assert flops(jnp.matmul, shape(7, 2, 3), shape(7, 3, 5)) == 2 * 7 * 2 * 3 * 5
    query, key = shape(2, 5, 4, 8), shape(2, 7, 2, 8)  # batch, length, heads, width
    assert flops(jax.nn.dot_product_attention, query, key, key) == 2 * (2 * 2 * 4 * 5 * 7 * 8)
    groups = shape(3, dtype=jnp.int32)
    assert flops(jax.lax.ragged_dot, shape(6, 4), shape(3, 4, 5), groups) == 2 * 6 * 4 * 5


_cached = jax.jit(lambda layer, x: layer(x))


def _sharded(layer, x):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    specs = {"in_specs": (P(), P("data")), "out_specs": P("data")}
    return jax.shard_map(lambda layer, x: layer(x), mesh=mesh, **specs)(layer, x)


@pytest.mark.parametrize(
    ("how", "times"),
    [
        (lambda f, x: jax.vmap(f)(x), 1),
        (lambda f, x: jax.vmap(lambda x: scanned(f, x, 3))(x), 3),
        (lambda f, x: _cached(f, _cached(f, x)), 2),
        (lambda f, x: jax.checkpoint(lambda x: f(x))(x), 1),
        (lambda f, x: jax.vjp(f, x)[1](x), 2),
        (_sharded, 1),
    ],
    ids=["vmap", "vmap of scan", "jit", "checkpoint", "vjp", "shard_map"],
)
def test_through_transforms(how, times):
    summary = around(how).tabulate(X, flops=True)
    assert [summary.total_flops, *(row.flops for row in summary.rows)] == [times * ONE] * 3


def test_a_row_includes_what_it_calls_and_its_own_work():
    model = around(lambda f, x: f(x) @ x.T, Tower([linear(), linear()]))
    rows = rows_of(model.tabulate(X, flops=True))
    assert [row.flops for row in rows.values()] == [2 * ONE + 32, 2 * ONE, ONE, ONE]
    assert model.tabulate(X, depth=0, flops=True).rows[0].flops == 2 * ONE + 32
    assert model.tabulate(X).total_flops is None


def test_a_module_that_is_bypassed_still_sums_its_children():
    model = around(lambda tower, x: tower.blocks[0](x), Tower([linear(), linear()]))
    summary = model.tabulate(X, flops=True)
    assert [row.flops for row in summary.rows] == [ONE, ONE, ONE, None]
    assert [row.marks for row in summary.rows] == [(), (), (), ("not called",)]


def test_recursion_counts_once():
    class Recursive(tm.Module):
        def __call__(self, x, n=3):
            return x if n == 0 else self(x @ jnp.ones((4, 4)), n - 1)

    assert Recursive().tabulate(X, flops=True).rows[0].flops == 3 * ONE


def test_a_cond_costs_its_dearest_branch():
    def call(tower, x):
        cheap, dear = tower.blocks
        return jax.lax.cond(x[0, 0] > 0, cheap, lambda x: dear(dear(x)), x)

    summary = around(call, Tower([linear(), linear()])).tabulate(X, flops=True)
    assert summary.total_flops == 2 * ONE
    assert [row.flops for row in summary.rows] == [2 * ONE, 2 * ONE, ONE, 2 * ONE]
    both = around(lambda f, x: jax.lax.cond(x[0, 0] > 0, f, lambda x: -f(x), x))
    assert both.tabulate(X, flops=True).rows[1].flops == ONE


_mystery = Primitive("mystery")
_mystery.def_abstract_eval(lambda x: x)


def _kernel(x_ref, out_ref):
    out_ref[...] = x_ref[...]


@pytest.mark.parametrize(
    ("f", "name"),
    [
        (lambda x: jax.lax.while_loop(lambda x: x.sum() < 9, jnp.exp, x), "while_loop"),
        (lambda x: jax.pure_callback(abs, X, x), "pure_callback"),
        (lambda x: jax.ffi.ffi_call("fused", X)(x), "ffi_call"),
        (lambda x: pallas.pallas_call(_kernel, X)(x), "pallas_call"),
        (lambda x: jax.jit(_mystery.bind)(x), "mystery"),
    ],
)
def test_work_that_cannot_be_counted_is_unknown(f, name):
    summary = tm.nn.Sequential(linear(), tm.nn.Lambda(f)).tabulate(X, flops=True, width=math.inf)
    assert summary.total_flops is None
    assert [row.flops for row in summary.rows] == [None, ONE, None]
    assert [row["FLOPs"] for row in cells_of(summary)[:3]] == [["unknown"], ["64"], ["unknown"]]
    assert f"Forward FLOPs: unknown (64 and the work of {name})" in summary


def test_a_layer_in_a_while_loop_is_unknown():
    model = around(lambda f, x: jax.lax.while_loop(lambda x: x.sum() < 9, f, x))
    assert model.tabulate(X, flops=True).rows[1].uncounted == ("while_loop",)


def test_everyday_operations_are_known():
    def busy(x):
        key = jax.random.fold_in(jax.random.split(tm.next_key())[0], 1)
        x = x * jax.random.bernoulli(key, 0.5, x.shape) + jax.random.normal(key, x.shape)
        for f in (jax.nn.gelu, jax.nn.relu, jax.nn.silu, jax.nn.softplus, jax.nn.log_softmax):
            x = f(x)
        x = jnp.tril(jnp.sort(x)).at[0].add(jnp.cumsum(x, 0)[1]) + jax.nn.standardize(x)
        jax.debug.print("{}", x)
        return jax.nn.one_hot(jax.lax.top_k(x, 2)[1], 4), jnp.empty(3), jax.nn.logsumexp(x)

    assert flops(busy, X) == 0


def test_recurrent_and_attention_layers_are_known():
    x = shape(2, 5, 4)
    assert tm.nn.LSTM(3).tabulate(x, flops=True).total_flops == 2 * 2 * 5 * (4 + 3) * 4 * 3
    attention = tm.nn.MultiHeadAttention(4, num_heads=2).tabulate(x, flops=True)
    assert attention.total_flops == 2 * (4 * 2 * 5 * 4 * 4 + 2 * 2 * 5 * 5 * 4)


def _padded(x, kernel):
    return jax.lax.conv_general_dilated(x, kernel, (1,), [(2, 2)])


def _input_gradient(f):
    return lambda x, kernel: jax.grad(lambda x: f(x, kernel).sum())(x)


def _unpadded(x, kernel):
    return jax.lax.conv(x, kernel, (1,), "VALID")


def _transposed(x, kernel):
    return jax.lax.conv_transpose(x.mT, kernel.T, (1,), "VALID")


@pytest.mark.parametrize(
    ("f", "places"),
    [
        (_padded, 6),
        (_transposed, 4),
        (jax.jit(_transposed), 4),
        (_input_gradient(_unpadded), 2 + 2),
        (_input_gradient(jax.jit(_unpadded)), 2 + 2),
    ],
)
def test_full_padding_is_told_from_a_transposed_convolution(f, places):
    assert flops(f, shape(1, 1, 4), shape(1, 1, 3)) == 2 * 3 * places


@pytest.mark.parametrize("padding", [0, 1, 2, 3, 5])
@pytest.mark.parametrize("options", [{}, {"strides": 2}, {"kernel_dilation": 2}])
def test_a_convolution_counts_each_output_position_whatever_its_padding(padding, options):
    layer = tm.nn.Conv(5, (3, 3), padding=padding, **options)
    summary = layer.tabulate(shape(1, 6, 7, 2), flops=True)
    ((_, height, width, _),) = summary.rows[0].calls[0].output_shapes
    assert summary.total_flops == 2 * height * width * 9 * 2 * 5


@pytest.mark.parametrize("padding", [2, 3])
def test_a_transposed_convolution_counts_each_input_position(padding):
    layer = tm.nn.ConvTranspose(5, (4,), padding=padding)
    assert layer.tabulate(shape(1, 6, 2), flops=True).total_flops == 2 * 6 * 4 * 2 * 5


@jax.custom_vjp
def _own_gradient(x):
    return x @ jnp.ones((4, 4))


_own_gradient.defvjp(lambda x: (_own_gradient(x), None), lambda _, g: (g,))

LOOPS = {
    "Scan": (lambda: tm.nn.Scan(tm.nn.Sequential(tm.nn.Linear(4), jax.nn.relu), 3), 3),
    "Remat": (lambda: tm.nn.Scan(tm.nn.Scan(tm.nn.Remat(Block(4)), 2), 3), 6),
    "scan": (lambda: around(scanned), 10),
    "vmap": (lambda: around(lambda f, x: jax.vmap(jax.checkpoint(f))(jax.nn.relu(x))), 1),
    "shard_map": (lambda: around(_sharded, tm.nn.Remat(linear())), 1),
    "custom_vjp": (lambda: around(lambda f, x: f(jax.vmap(_own_gradient)(x))), 2),
    "vjp": (lambda: around(lambda f, x: jax.vjp(lambda x: jax.nn.relu(f(x)), x)[1](x)), 2),
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("flag", ["scan3", "remat3", "custom_jvp3", "custom_vjp3", "disable_jit"])
def test_the_flags_of_jax_change_no_row(name, flag):
    flag = f"jax_{flag}"
    if flag not in jax.config.values:
        pytest.skip(f"this JAX has no {flag}")
    make, products = LOOPS[name]
    expected, before = make().tabulate(X, flops=True), jax.config.values[flag]
    jax.config.update(flag, not before)
    try:
        summary = make().tabulate(X, flops=True)
    finally:
        jax.config.update(flag, before)
    assert summary.total_flops == products * ONE
    assert summary.rows == expected.rows


@pytest.mark.slow
def test_statistics_of_a_scan_under_disable_jit():
    model, x = tm.nn.Scan(linear(), 3).init(0), jnp.ones((2, 4))
    with jax.disable_jit():
        summary = model.tabulate(x, flops=True, stats=True)
    (call,) = summary.rows[1].calls
    assert (summary.rows[1].flops, call.repeats) == (3 * ONE, 3)
    (traced,) = model.tabulate(x, stats=True).rows[1].calls[0].stats
    assert call.stats[0][:-1] == pytest.approx(traced[:-1])
    assert call.stats[0].histogram == traced.histogram


def test_a_hijax_primitive_costs_its_expansion():
    class Abstract(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
        def __init__(self, x):
            self.in_avals, self.out_aval, self.params = (jax.typeof(x),), jax.typeof(x), {}
            super().__init__()

    class Product(Abstract):
        def expand(self, x):
            return x @ jnp.ones((4, 4))

    assert flops(lambda x: Product(x)(Product(x)(x)), X) == 2 * ONE
    (row,) = tm.nn.Lambda(lambda x: Abstract(x)(x)).tabulate(X, flops=True).rows
    assert (row.flops, row.uncounted) == (None, ("Abstract",))
