"""Weights of fewer than 32 bits keep their updates, against plain Optax in float32."""

import functools
import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import treemod as tm
from tests.trees import assert_close
from treemod import nn

# The smallest are subnormal in float16, and the last is in the top binade of float8_e4m3fn.
START = np.float32([3, -0.3, 0, 2e-5, -3e-7, 40, 300])
GRADS = np.float32([1, 1, -1e-3, 1e-12, -1e-12, -1, 1])
ADAM, SGD = optax.adam(1e-3), optax.sgd(1.0)
OPTIMIZED = {"xla_backend_optimization_level": 3, "xla_allow_excess_precision": True}


def wide(array):
    return np.asarray(array).astype("float32")


def in_float32(start, grads, steps):
    def step(_, both):
        updates, state = ADAM.update(grads, both[1])
        return both[0] + updates, state

    return np.asarray(jax.lax.fori_loop(0, steps, step, (start, ADAM.init(start)))[0])


def assert_one_rounding_apart(weight, exact):
    info = jnp.finfo(weight.dtype)
    rtol, atol = 0.501 * float(info.eps), 0.501 * float(info.smallest_subnormal)
    np.testing.assert_allclose(wide(weight), exact, rtol, atol, equal_nan=False)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.slow
def test_a_thousand_compiled_steps_end_where_float32_does(dtype):
    weights = {"w": START.astype(dtype)}

    @functools.partial(jax.jit, compiler_options=OPTIMIZED)
    def train(weights, opt):  # unrolled, so that XLA sees a cast down and the next cast up
        def step(_, both):
            return both[1].update({"w": GRADS}, both[0])

        return jax.lax.fori_loop(0, 1000, step, (weights, opt), unroll=2)

    after, opt = train(weights, tm.Optimizer(ADAM).init(weights))
    exact = in_float32(wide(weights["w"]), GRADS, 1000)
    assert after["w"].dtype == dtype
    assert_one_rounding_apart(after["w"], exact)
    np.testing.assert_allclose(wide(after["w"]) + opt.remainder["w"], exact, 1e-4, 1e-9)


@pytest.mark.parametrize("steps", [20, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_eager_steps_end_where_float32_does(dtype, steps):
    weights, grads = {"w": START.astype(dtype)}, {"w": GRADS.astype(dtype)}
    exact, opt = in_float32(wide(weights["w"]), wide(grads["w"]), steps), tm.Optimizer(ADAM)
    opt = opt.init(weights)
    for _ in range(steps):
        weights, opt = opt.update(grads, weights)
    assert_one_rounding_apart(weights["w"], exact)


@pytest.fixture(scope="module")
def model():
    return nn.Linear(4, features_in=4, use_bias=False).init(0).map(jnp.ones_like).to("bf16")


def nudged(model, opt, size=2**-10):
    """A step of a quarter of the gap between 1 and the bfloat16 beneath it."""
    return opt.update(model.map(lambda w: size * jnp.ones_like(w)), model)


def test_only_narrow_weights_have_a_remainder(model):
    models = {"narrow": model, "wide": model.to("float32"), "frozen": model.freeze()}
    assert list(tm.Optimizer(SGD).init(models).state_dict()) == ["remainder.narrow.kernel"]
    assert tm.Optimizer(SGD).init(models["wide"]).remainder is None


def test_low_precision_keeps_narrow_state_and_no_remainder(model):
    opt = tm.Optimizer(optax.sgd(1.0, 0.0), allow_low_precision=True).init(model)
    for _ in range(4):
        model, opt = nudged(model, opt)
    assert (model.kernel == 1).all()
    assert (opt.state[0].trace["kernel"].dtype, opt.remainder) == ("bfloat16", None)


@pytest.mark.parametrize("grad_dtype", ["float16", "float32"])
def test_low_precision_keeps_the_squares_of_small_float16_gradients(grad_dtype):
    weights, grads = {"w": np.zeros(1, "float16")}, {"w": np.full(1, 2**-10, grad_dtype)}
    opt = tm.Optimizer(optax.adam(2**-10), allow_low_precision=True).init(weights)
    train = jax.jit(jax.lax.fori_loop, static_argnums=2)
    after, _ = train(0, 100, lambda _, both: both[1].update(grads, both[0]), (weights, opt))
    assert after["w"].dtype == "float16"
    assert after["w"][0] == pytest.approx(-100 * 2**-10, rel=0.01)


def test_an_edited_weight_loses_its_old_remainder(model):
    model, opt = nudged(model, tm.Optimizer(SGD).init(model))
    pruned = model.map(lambda kernel: kernel.at[0].set(0))
    after, opt = nudged(pruned, opt, 0)
    assert wide(after.kernel)[:2, 0].tolist() == [0, 1]
    assert opt.remainder["kernel"][:2, 0].tolist() == [0, -(2**-10)]


def test_an_infinite_weight_has_no_remainder(model):
    after, opt = nudged(model, tm.Optimizer(SGD).init(model), np.inf)
    assert (after.kernel[0, 0], opt.remainder["kernel"][0, 0]) == (-np.inf, 0)


def test_a_model_that_is_cast_after_init_keeps_its_updates(model):
    opt = tm.Optimizer(SGD).init(model.to("float32"))
    for _ in range(4):
        model, opt = nudged(model, opt)
    assert (model.kernel == 1 - 2**-8).all()
    assert nudged(model.to("float32"), opt)[1].remainder is None


def test_optax_and_map_params_see_the_float32_weights(model):
    model, opt = nudged(model, tm.Optimizer(SGD).init(model))
    after = opt.map_params(lambda params: {"kernel": params["kernel"] - 1}, model)
    assert (after.kernel.dtype, after.kernel[0, 0]) == ("bfloat16", -(2**-10))


def test_a_line_search_is_given_float32(model):
    def loss(model):
        return (model.kernel.astype("float32") ** 2).sum()

    @jax.jit
    def step(model, opt):
        value, grads = tm.value_and_grad(loss)(model)
        return opt.update(grads, model, value=value, grad=grads, value_fn=loss)[0]

    search = optax.scale_by_backtracking_linesearch(2, decrease_factor=0.25, store_grad=True)
    assert (step(model, tm.Optimizer(optax.chain(SGD, search)).init(model)).kernel == 0.5).all()


def test_gradients_pass_through_two_steps_once(model):
    def end(start):
        weights = {"w": start.astype("float16")}
        opt = tm.Optimizer(SGD).init(weights)
        for _ in range(2):
            weights, opt = opt.update({"w": weights["w"] / 2}, weights)
        return weights["w"].astype("float32").sum()

    assert jax.jit(jax.grad(end))(np.float32([0, 0.3])).tolist() == [0.25, 0.25]


def test_a_stack_in_lists_has_one_remainder(model):
    model = nn.Scan.from_list([model, model.copy()])
    tx = optax.chain(optax.clip_by_block_rms(2**-10), SGD)
    _, opt = jax.jit(nudged)(model, tm.Optimizer(tx).init(model), 1.0)
    np.testing.assert_array_equal(opt.remainder["block.kernel"], np.full((2, 4, 4), -(2**-10)))


def test_a_skipped_step_keeps_the_remainder(model):
    model, opt = nudged(model, tm.Optimizer(SGD).init(model))
    grads = model.map(lambda w: w.at[0, 0].set(np.inf))
    after, opt, _ = jax.jit(tm.LossScale().update)(opt, grads, model)
    assert (after.kernel == 1).all()
    assert (opt.remainder["kernel"] == -(2**-10)).all()


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_the_remainder_stays_in_its_place_through_donated_steps(model, axis_type, offload):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(axis_type,))
    model = model.copy().shard(mesh, {"kernel": P("data")})
    opt, meta = (tm.Optimizer(optax.sgd(1.0, 0.0)).init(m) for m in (model, model.to("meta")))
    for each in (opt, meta):
        assert each.remainder["kernel"].sharding == model.kernel.sharding
    opt = jax.device_put(opt, jax.memory.Space.Host) if offload else opt
    before = [leaf.sharding for leaf in jax.tree.leaves((model, opt))]
    step = jax.jit(lambda model, opt: nudged(model, opt), donate_argnums=(0, 1))
    for _ in range(4):
        model, opt = step(model, opt)
    assert [leaf.sharding for leaf in jax.tree.leaves((model, opt))] == before
    assert (wide(model.kernel) == 1 - 2**-8).all()
    assert step._cache_size() == 1


@pytest.mark.parametrize("tx", [SGD, optax.sgd(1.0, 0.5)], ids=["no state", "state"])
def test_a_remainder_is_stored_and_is_zero_if_it_was_not(model, tx, tmp_path):
    path, fresh = tmp_path / "opt.safetensors", tm.Optimizer(tx).init(model)
    _, opt = nudged(model, fresh)
    tm.save(opt, path)
    for opened in (tm.load(fresh, path), pickle.loads(cloudpickle.dumps(opt))):
        assert (opened.remainder["kernel"] == -(2**-10)).all()
    _, cheap = nudged(model, tm.Optimizer(tx, allow_low_precision=True).init(model))
    tm.save(cheap, path)
    for like in (opt, fresh.init(model.to("meta"))):
        opened = tm.load(like, path)
        assert not opened.remainder["kernel"].any()
        assert_close(opened.state, jax.tree.map(wide, cheap.state))
        assert {leaf.dtype.name for leaf in jax.tree.leaves(opened)} == {"float32"}


def test_a_vocabulary_grows_with_its_remainder():
    def add_rows(table):
        return jnp.pad(table, ((0, 2), (0, 0)), mode="mean")

    model = nn.Sequential(embed=nn.Embed(2, 4)).init(0).map(jnp.ones_like).to("bf16")
    model, opt = nudged(model, tm.Optimizer(optax.sgd(1.0, 0.0)).init(model))
    grown = model.at["embed"].apply(lambda embed: embed.map(add_rows).replace(num_embeddings=4))
    opt = opt.init(grown).merge(opt.map(add_rows, "**.embed.embedding"))
    grown, opt = nudged(grown, opt, 3 * 2**-10)
    np.testing.assert_array_equal(wide(grown.embed.embedding), np.full((4, 4), 1 - 2**-8))
    assert not opt.remainder["embed.embedding"].any()
