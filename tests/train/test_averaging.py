import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import treemod as tm
from tests.trees import assert_close, assert_same
from treemod.nn import BatchNorm, Dropout, Linear, Scan, Sequential, Tied

X = np.arange(12, dtype=np.float32).reshape(3, 4)


class Weight(tm.Module):
    w: jax.Array = tm.Parameter.node()


class Everything(tm.Module):
    w: jax.Array = tm.Parameter.node()
    codes: jax.Array = tm.Parameter.node()
    table: jax.Array = tm.Buffer.node()
    steps: jax.Array = tm.State.node()
    mean: jax.Array = tm.BatchStat.node()
    key: jax.Array = tm.Rng.node()
    cache: jax.Array = tm.Cache.node()
    log: jax.Array = tm.Log.node()
    total: jax.Array = tm.MetricState.node()


def everything(n):
    dtypes = ["f4", "i1", "f4", "i4", "f4", "u4", "f4", "f4", "f4"]
    return Everything(*(np.array(n, dtype) for dtype in dtypes))


def weight(value, dtype="float32"):
    return Weight(np.array(value, jnp.dtype(dtype)))


def numbers(model):
    return {path: leaf.item() for path, leaf in model.state_dict().items()}


@pytest.fixture(scope="module")
def models():
    stack = Scan(Sequential(Linear(4), BatchNorm(), Dropout(0.5)), 2)
    tied = Tied(Sequential(stack, Linear(4), Linear(4)), {"2.kernel": "1.kernel"})
    first = tied.init(0, X)
    return first, first.map(lambda w: 1 - 2 * np.asarray(w), tm.Parameter, tm.BatchStat).to("cpu")


@pytest.mark.parametrize("decay", [0, 0.3, 0.99, 1])
def test_against_optax_whatever_the_flags(models, decay):
    average, model = models[0].eval().freeze(), models[1].freeze("**.bias")
    after = tm.moving_average(average, model, decay)
    weights = [m.parameters().state_dict() for m in (model, average)]
    expected = optax.incremental_update(*jax.device_get(weights), 1 - decay)
    assert_close(after.parameters().state_dict(), expected, 1e-6)
    assert jax.tree.structure(after) == jax.tree.structure(average)
    assert_same(after.batch_stats().state_dict(), model.batch_stats().state_dict())


def test_what_is_averaged_copied_and_kept():
    copied, kept = ["codes", "table", "steps", "mean"], ["key", "cache", "log", "total"]
    expected = {"w": 2} | dict.fromkeys(copied, 8) | dict.fromkeys(kept, 0)
    assert numbers(tm.moving_average(everything(0), everything(8), 0.75)) == expected


def test_filters_leave_leaves_out():
    average, model = everything(0), everything(8)
    assert numbers(tm.moving_average(average.filter("w"), model, 0.75)) == {"w": 2}
    expected = numbers(average) | {"w": 2}
    assert numbers(tm.moving_average(average, model.filter("w"), 0.75)) == expected


def test_a_cache_that_only_one_has():
    model = tm.nn.MultiHeadAttention(4, 1, causal=True, device="meta").init(0, X[None])
    cached = model.with_cache(1, 3)
    assert tm.diff(tm.moving_average(model, cached, 0.9), model) == []
    assert tm.diff(tm.moving_average(cached, model, 0.9), cached) == []


def test_nests_and_dicts_by_path():
    after = tm.moving_average([weight(0), 0.0, 0], (weight(8), 4.0, 3), 0.75)
    assert [leaf.item() for leaf in jax.tree.leaves(after)] == [2, 1, 3]
    after = tm.moving_average(everything(0).state_dict(), everything(8), 0.75)
    assert (after["w"], after["mean"], after["key"]) == (2, 8, 0)
    assert tm.moving_average(weight(0, "c8"), weight(8j, "c8"), 0.75).w == 2j


def test_the_ends_and_a_weight_that_stands_still_are_exact():
    values = np.array([0.1, 1e-8, -3.7, 1e8], "f4")
    one, other = weight(values), weight(values[::-1])
    assert_same(tm.moving_average(one, other, 0), other)
    assert_same(tm.moving_average(one, other, 1), one)
    still = weight([0.1, 0.7, -3.7, -np.inf])
    assert_same(tm.moving_average(still, still, 0.9999), still)


def test_a_donated_step_with_a_scheduled_decay_is_traced_once():
    traces = []

    def step(average, model, decay):
        traces.append(1)
        model = model.replace(w=model.w + 8)
        return tm.moving_average(average, model, decay), model

    step = jax.jit(step, donate_argnums=(0, 1))
    average, model = everything(0).eval(), everything(0)
    for decay in (0.25, 0.5, 0.75):
        average, model = step(average, model, decay)
    assert (average.w, len(traces)) == (0.75 * (0.5 * 6 + 0.5 * 16) + 0.25 * 24, 1)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_no_buffer_is_shared_with_the_model(transform):
    model = everything(8)
    average = transform(tm.moving_average)(everything(0), model, 0.0)
    buffers = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves((average, model))]
    assert len(set(buffers)) == len(buffers)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn"])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_narrow_average_becomes_float32(frozen, dtype, transform):
    start, model = (weight(n).to(dtype) for n in (1, 2))
    start, model = (start.freeze(), model.freeze()) if frozen else (start, model)
    average, step = start, transform(lambda a, m: tm.moving_average(a, m, 0.999))
    for _ in range(3):
        average = step(average, model)
    assert average.dtype == average.w.dtype == "float32"
    assert average.w == pytest.approx(2 - 0.999**3, rel=1e-6)
    assert jax.tree.structure(average) == jax.tree.structure(start)
    assert tm.moving_average(start.to("meta"), model, 0.999).w.dtype == "float32"


def test_what_would_not_be_rounded_stays_narrow():
    one, two = weight(1, "bfloat16"), weight(2, "bfloat16")
    assert_same(tm.moving_average(one, two, 0), two)
    assert_same(tm.moving_average(one, two, 1), one)
    assert_same(tm.moving_average(one, one.copy().freeze(), 0.999), one)
    assert_same(tm.moving_average(one, weight(1.001), 0), weight(1.001))


def test_a_widened_stack_takes_16_bit_inputs():
    x = X.astype(jnp.bfloat16)
    model = Scan(Linear(4), 2, dtype="bfloat16").init(0, x)
    assert_close(tm.moving_average(model, model, 0.9)(x), model.to("float32")(X), 1e-6)


def test_the_carry_of_a_loop_starts_in_float32():
    class Pair(tm.Module):
        base: Weight
        head: Weight

    model = Pair(weight(1, "bfloat16").freeze(), weight(1, "bfloat16"))
    target = model.map(lambda w: w + 1, "head")

    @jax.jit
    def loop(average, target):
        return jax.lax.fori_loop(0, 1000, lambda _, a: tm.moving_average(a, target, 0.999), average)

    with pytest.raises(TypeError, match=r"bfloat16.*float32"):
        loop(model, target)
    expected = {"base.w": 1, "head.w": pytest.approx(2 - 0.999**1000, rel=1e-4)}
    assert numbers(loop(model.to("float32").copy(), target)) == expected
    # This average holds no copy of the frozen weights.
    whole = target.merge(loop(model.trainable_parameters().to("float32").copy(), target))
    assert numbers(whole) == expected and whole.base.w.dtype == "bfloat16"


def test_the_average_stays_on_its_device():
    first, second = jax.devices()[1:3]
    after = tm.moving_average(everything(0).to(first), everything(8).to(second), 0.75)
    assert {device for leaf in jax.tree.leaves(after) for device in leaf.devices()} == {first}
    assert (after.w, after.mean) == (2, 8)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_average_stays_in_host_memory(transform):
    average = jax.device_put(weight(0), jax.memory.Space.Host)
    after = transform(tm.moving_average)(average, weight(8), 0.75)
    assert (after.w.sharding.memory_kind, after.w.item()) == (average.w.sharding.memory_kind, 2)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_the_average_keeps_its_sharding(axis_type, transform):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(axis_type,))
    average = weight(np.zeros((4, 4))).shard(mesh, {"w": jax.P("x")})
    model = weight(8 * np.eye(4)).shard(mesh, {"w": jax.P(None, "x")})
    after = transform(tm.moving_average)(average, model, 0.75)
    assert after.w.sharding.is_equivalent_to(average.w.sharding, 2)
    np.testing.assert_array_equal(after.w, 2 * np.eye(4))


def test_a_target_network_inside_a_model():
    class Pair(tm.Module):
        def __init__(self):
            self.online, self.target = weight(8), weight(0).freeze()

        def __call__(self):
            self.target = tm.moving_average(self.target, self.online, 0.75)

    assert Pair().init(0, ()).apply()[1].target.w == 2


@pytest.mark.parametrize(
    ("average", "model", "message"),
    [
        (
            {"head": weight(0)},
            {"haed": weight(0)},
            "average has 'head.w', which the model lacks. Did you mean 'haed.w'",
        ),
        ([weight(0)], [weight(0), weight(0)], "model has '1.w', which the average lacks"),
        (weight([0]), weight([0, 0]), r"'w' is float32\[1\] in the average, but float32\[2\]"),
        (weight(0), weight(1j, "c8"), "but complex64"),
        (Linear(1, features_in=1), weight(0), "`init` has yet to create 'kernel', 'bias'"),
        (Linear(1), Linear(1), "no floating parameter in common"),
        (everything(0).states(), everything(0), "no floating parameter in common"),
    ],
)
def test_models_that_do_not_fit(average, model, message):
    with pytest.raises(ValueError, match=f"{message}.*average = model.copy"):
        tm.moving_average(average, model, 0.9)


@pytest.mark.parametrize(
    ("decay", "error", "message"),
    [
        (1.5, ValueError, "from 0 to 1"),
        (np.nan, ValueError, "from 0 to 1"),
        (np.ones(2), TypeError, "one number"),
        (optax.constant_schedule(0.9), TypeError, r"schedule\(step\)"),
        (np.array(0.999, jnp.bfloat16), TypeError, "Compute it in float32"),
    ],
)
def test_a_bad_decay(decay, error, message):
    with pytest.raises(error, match=message):
        tm.moving_average(weight(0), weight(0), decay)
