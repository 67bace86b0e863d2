"""`Foreign` under mixed precision, at sizes where a 16-bit sum would stop growing."""

import equinox as eqx
import flax.linen as linen
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import treemod as tm
from tests.nn.foreign_nets import KEY, needs_nnx, nnx
from tests.nn.reference import data
from treemod.nn import Foreign

ROWS, STEPS, IDS = data(16_384, 4) + 1, data(2, 2048, 4) + 1, np.arange(16_384) % 3


def gradients(model, call):
    return jax.jit(tm.grad(lambda m: (call(m).astype("f4") * 0.25).sum()))(model).state_dict()


def assert_within_two_percent(model, call):
    exact, mixed = gradients(model, call), gradients(model.setup_mixed_precision(), call)
    for path, expected in exact.items():
        assert np.linalg.norm(mixed[path] - expected) < 0.02 * np.linalg.norm(expected), path


def unrolled_by_haiku(x):
    core = hk.GRU(4)
    return hk.dynamic_unroll(core, x, jnp.zeros((2, 4), x.dtype), time_major=False)[0]


LIBRARIES = {
    "linen Dense": (lambda: linen.Dense(4), ROWS),
    "linen LayerNorm": (linen.LayerNorm, ROWS * np.float32([1, 2, 3, 9])),
    "linen Embed": (lambda: linen.Embed(3, 4), IDS),
    "linen remat": (lambda: linen.remat(linen.Dense)(4), ROWS),
    "linen RNN": (lambda: linen.RNN(linen.GRUCell(4)), STEPS),
    "nnx Linear": (lambda: nnx.Linear(4, 4, rngs=nnx.Rngs(0)), ROWS),
    "nnx Embed": (lambda: nnx.Embed(3, 4, rngs=nnx.Rngs(0)), IDS),
    "haiku Linear": (lambda: hk.transform(lambda x: hk.Linear(4)(x)), ROWS),
    "haiku Embed": (lambda: hk.transform(lambda x: hk.Embed(3, 4)(x)), IDS),
    "haiku GRU": (lambda: hk.transform(unrolled_by_haiku), STEPS),
    "equinox MLP": (lambda: eqx.nn.MLP(4, 4, 8, 1, key=KEY), ROWS),
    "equinox Embedding": (lambda: eqx.nn.Embedding(3, 4, key=KEY), IDS),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_nnx] * ("nnx" in name)) for name in LIBRARIES]
)
def test_gradients_are_within_two_percent_of_float32(name):
    make, x = LIBRARIES[name]
    if "equinox" in name:
        assert_within_two_percent(Foreign(make()).init(0), lambda m: jax.vmap(m)(x))
    else:
        assert_within_two_percent(Foreign(make()).init(0, x), lambda m: m.copy().apply(x)[0])


def using(f, **options):
    """`f(w, x)` as a module, with a weight of four ones."""
    net = hk.transform(lambda x: f(hk.get_parameter("w", (4,), init=jnp.ones), x))
    return Foreign(net, **options).init(0, ROWS[:1])


def with_own_vjp(f):
    custom = jax.custom_vjp(f)
    custom.defvjp(lambda *args: jax.vjp(f, *args), lambda pull, cotangent: pull(cotangent))
    return custom


def add(w, x):
    return x + w[None]


def scanned(w, x):
    return jax.lax.scan(lambda carry, row: (row, carry + row * w), w, x)[1]


def sharded(w, x):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("rows",))
    return jax.shard_map(add, mesh=mesh, in_specs=(P(), P("rows")), out_specs=P("rows"))(w, x)


REPEATS = {
    "add": add,
    "mul": lambda w, x: x * w[None],
    "where": lambda w, x: jnp.where(x > 0, w, x),
    "tile": lambda w, x: jnp.tile(w, (len(x), 1)),
    "concatenate": lambda w, x: jnp.concatenate([w[None], x]),
    "set": lambda w, x: x.at[0].set(w),
    "scatter": lambda w, x: x.at[np.arange(len(x))].add(w),
    "jit": jax.jit(add),
    "checkpoint": jax.checkpoint(add),
    "cond": lambda w, x: jax.lax.cond(x[0, 0] > -9, add, lambda w, x: x, w, x),
    "scan": scanned,
    "shard_map": sharded,
    "custom_jvp": lambda w, x: jnp.logaddexp(w[None], x),
    "custom_vjp": with_own_vjp(add),
}


@pytest.mark.parametrize("name", REPEATS)
@pytest.mark.slow
def test_whatever_repeats_a_weight_is_summed_in_float32(name):
    model = using(REPEATS[name])
    assert_within_two_percent(model, lambda m: m(ROWS))
    assert model.setup_mixed_precision()(ROWS[:1]).dtype == jnp.bfloat16


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in REPEATS if name != "tile"])
def test_so_it_is_under_a_vmap_around_the_call(name):
    assert_within_two_percent(using(REPEATS[name]), lambda m: jax.vmap(m)(ROWS[:, None]))


@pytest.mark.slow
def test_so_is_a_weight_in_a_python_loop():
    model = using(lambda w, x: jnp.stack([x[0] @ w for _ in range(300)])).setup_mixed_precision()
    (grad,) = gradients(model, lambda m: m(np.ones((1, 4), "f4"))).values()
    assert grad.tolist() == [75] * 4


@pytest.mark.slow
def test_a_backward_loop_that_cannot_be_widened_is_refused():
    model = using(with_own_vjp(scanned)).setup_mixed_precision()
    assert model(ROWS).dtype == jnp.bfloat16
    with pytest.raises(TypeError, match=r"custom_vjp.*dtype='float32'"):
        gradients(model, lambda m: m(ROWS))
    exempt = tm.nn.Sequential(using(with_own_vjp(scanned), dtype="float32")).init(0)
    (grad,) = gradients(exempt.setup_mixed_precision(), lambda m: m(ROWS)).values()
    np.testing.assert_allclose(grad, (ROWS.sum(0) + 1) / 4, rtol=1e-3)


def test_products_names_and_remat_are_kept():
    dense = Foreign(linen.remat(linen.Dense)(4, name="inner")).init(0, ROWS)
    loss = tm.grad(lambda m: (m.copy().apply(ROWS)[0].astype("f4") ** 2).sum())
    text = jax.jit(loss).lower(dense.setup_mixed_precision()).as_text(debug_info=True)
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert len(products) == 2 and not any("f32" in line for line in products)
    assert "inner/dot_general" in text and "optimization_barrier" in text


def test_effects_are_kept():
    seen = []

    @jax.jit
    def noisy(w, x):
        jax.debug.callback(seen.append, w)
        return x + w[None]

    model = using(noisy).setup_mixed_precision()
    jax.effects_barrier()
    seen.clear()
    model(ROWS)
    jax.effects_barrier()
    assert [w.dtype for w in seen] == [jnp.bfloat16]


def test_a_sharded_weight_is_gathered_in_16_bits():
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))
    model = using(lambda w, x: jax.jit(add)(w, x) * w[None]).shard(mesh, {"**": P("data")})
    with jax.set_mesh(mesh):
        x = jax.device_put(ROWS, P("data"))
        jaxpr = jax.make_jaxpr(lambda m: m(x))(model.setup_mixed_precision())
        assert_within_two_percent(model, lambda m: m(x))
    gathers = [e for e in jaxpr.eqns if e.primitive.name == "reshard"]
    assert {e.outvars[0].aval.dtype.name for e in gathers} == {"bfloat16"}


def linen_attention(x):
    whole = linen.MultiHeadDotProductAttention(2)
    variables = jax.jit(whole.init)(KEY, x)
    expected = jax.jit(whole.apply)(variables, x, mask=linen.make_causal_mask(x[..., 0]))
    return Foreign(whole.clone(decode=True), variables).setup_mixed_precision().init(0, x), expected


def nnx_attention(x):
    net = nnx.MultiHeadAttention(2, 4, decode=True, rngs=nnx.Rngs(0))
    expected = jax.jit(lambda: net(x, mask=nnx.make_causal_mask(x[..., 0]), decode=False))()
    net.init_cache(x.shape)
    return Foreign(net).setup_mixed_precision().init(0), expected


@pytest.mark.parametrize(
    "build", [linen_attention, pytest.param(nnx_attention, marks=[needs_nnx, pytest.mark.slow])]
)
def test_attention_decodes_in_the_dtype_of_its_cache(build):
    x = data(1, 3, 4)
    net, expected = build(x)
    net, step = net.eval(), jax.jit(lambda m, x: m.apply(x))
    for model, dtype, tolerance in ((net, "float32", 1e-5), (net.to("bf16"), "bfloat16", 0.05)):
        for n in range(3):
            y, model = step(model, x[:, n : n + 1])
            assert y.dtype == dtype
            np.testing.assert_allclose(np.float32(y[:, 0]), expected[:, n], atol=tolerance)


def remembered_by_haiku(x):
    last = jax.lax.dynamic_update_slice(hk.get_state("last", (2,), init=jnp.zeros), x, (1,))
    hk.set_state("last", last)
    return last[1:]


class RememberedByEquinox(eqx.Module):
    last: eqx.nn.StateIndex

    def __call__(self, x, state):
        return x, state.set(self.last, x)


def test_state_that_takes_no_16_bits_is_written_in_float32():
    x = np.float32([1.001])
    equinox = RememberedByEquinox(eqx.nn.StateIndex(jnp.zeros(1)))
    for net in (hk.transform_with_state(remembered_by_haiku), equinox):
        y, model = Foreign(net).init(0, 0 * x).setup_mixed_precision().apply(x)
        assert y == x == jax.tree.leaves(model.state)[0][-1]


def test_other_state_stays_wide_beside_16_bit_products():
    def net(x):
        hk.set_state("total", hk.get_state("total", (), init=hk.initializers.Constant(256)) + x[0])
        return x @ x

    x = np.float32([1])
    model = Foreign(hk.transform_with_state(net)).init(0, 0 * x).setup_mixed_precision()
    y, model = model.apply(x)
    assert (y.dtype, jax.tree.leaves(model.state)) == (jnp.bfloat16, [257])
