"""GRU and LSTM."""

import flax.linen as fnn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import treemod as tm
from tests.nn.reference import (
    assert_close,
    assert_matches,
    assert_same_derivatives,
    data,
    randomized,
)

X = data(4, 5, 2)
LENGTHS = np.array([5, 2, 1, 3])
LIVE = (np.arange(5) < LENGTHS[:, None])[..., None]
BOTH = pytest.mark.parametrize("cls", [tm.nn.GRU, tm.nn.LSTM])


def run_flax(cls, weights, x, **options):
    """Flax keeps a dense layer for each gate."""
    gates, biased = ("rzn", "i") if cls is tm.nn.GRU else ("ifgo", "h")
    cell = {side + gate: {} for side in "ih" for gate in gates}
    for side, ours, theirs in [
        ("i", "kernel", "kernel"),
        ("h", "recurrent_kernel", "kernel"),
        (biased, "bias", "bias"),
    ]:
        for gate, part in zip(gates, jnp.split(weights[ours], len(gates), -1), strict=True):
            cell[side + gate][theirs] = part
    if cls is tm.nn.GRU:
        cell["hn"]["bias"] = weights["recurrent_bias"]
    # Flax traces its initializers on every call, and its default ones are slow.
    inits = dict.fromkeys(["kernel_init", "recurrent_kernel_init"], fnn.initializers.zeros)
    rnn = fnn.RNN(getattr(fnn, f"{cls.__name__}Cell")(3, **inits), keep_order=True)
    return rnn.apply({"params": {"cell": cell}}, x, return_carry=True, **options)


@BOTH
def test_outputs_and_carry_match_flax(cls):
    start = data(4, 3) if cls is tm.nn.GRU else (data(4, 3), data(4, 3, seed=1))
    assert_matches(
        cls(3),
        lambda weights, x: run_flax(cls, weights, x, initial_carry=start),
        X,
        lambda layer, x: layer(x, start, return_carry=True),
    )


@pytest.mark.parametrize(("cls", "reverse"), [(tm.nn.GRU, False), (tm.nn.LSTM, True)])
def test_padding_is_ignored_whatever_it_holds(cls, reverse):
    def reference(weights, x):
        carry, y = run_flax(cls, weights, x, seq_lengths=jnp.asarray(LENGTHS), reverse=reverse)
        return carry, jnp.where(LIVE, y, 0)

    def call(layer, x):
        return layer(jnp.where(LIVE, x, jnp.nan), seq_lengths=LENGTHS, return_carry=True)

    assert_matches(cls(3, reverse=reverse), reference, X, call)


@BOTH
def test_the_carry_continues_a_sequence_with_any_batch_axes(cls):
    @jax.jit
    def run(layer, x):
        carry, _ = layer(x[0, :2], return_carry=True)
        return layer(x[0, 2:], carry), layer(x.reshape(2, 2, 5, 2))[0, 0, 2:]

    assert_close(*run(randomized(cls(3), X), X))


@BOTH
def test_without_biases_it_is_a_layer_whose_biases_are_zero(cls):
    full, bare = cls(3).init(0, X), cls(3, use_bias=False).init(0, X)
    assert list(bare.state_dict()) == ["kernel", "recurrent_kernel"]
    assert_close(bare(X), full(X))
    assert_close(cls(2, use_bias=False).replace(features_out=3).init(0, X), bare, tolerance=0)


def test_the_carry_is_float32_under_autocast():
    layer = randomized(tm.nn.LSTM(3), X).setup_mixed_precision()
    (c, h), y = jax.eval_shape(lambda: layer(X, return_carry=True))
    assert (c.dtype, h.dtype, y.dtype) == (np.float32, np.float32, jnp.bfloat16)


def test_it_runs_under_shard_map():
    layer, mesh = randomized(tm.nn.GRU(3), X), Mesh(np.array(jax.devices()), "batch")
    spread = jax.shard_map(lambda x: layer(x), mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
    assert_close(*jax.jit(lambda x: (spread(x), layer(x)))(X))


def stepped(layer, x):
    """The last carry and the outputs, from a `scan` of `step`."""
    start, xs = layer.initial_carry(x[:, 0]), jnp.swapaxes(x, 0, 1)
    carry, ys = jax.lax.scan(lambda carry, x: layer.step(carry, x), start, xs)
    return carry, ys.swapaxes(0, 1)


@BOTH
def test_steps_match_flax(cls):
    assert_matches(cls(3), lambda weights, x: run_flax(cls, weights, x), X, stepped)


def test_init_apply_and_scan_go_through_step():
    layer = tm.nn.LSTM(3).init(0, (None, X[:, 0]), call_method="step")
    assert_close(layer, tm.nn.LSTM(3).init(0, X), tolerance=0)
    (carry, first), layer = layer.apply(None, X[:, 0], call_method="step")
    carry, rest = tm.scan(layer.step, carry, X.swapaxes(0, 1)[1:])
    ys = np.concatenate([first[None], rest]).swapaxes(0, 1)
    assert_close((carry, ys), layer(X, return_carry=True))


@pytest.mark.parametrize(
    "edit",
    [
        lambda layer: layer.setup_mixed_precision(),
        lambda layer: layer.to("bfloat16"),
        lambda layer: tm.nn.Tied(layer, {}).init(0),
    ],
)
def test_steps_equal_the_call_in_16_bits_and_in_a_wrapper(edit):
    both = jax.jit(lambda layer, x: (stepped(layer, x), layer(x, return_carry=True)))
    (carry, ys), (last, outputs) = both(edit(randomized(tm.nn.GRU(3), X)), X)
    assert carry.dtype == np.float32 and ys.dtype == outputs.dtype
    assert_close((carry, ys.astype("float32")), (last, outputs.astype("float32")), 1e-2)


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize("axes", ["Auto", "Explicit", "Manual"])
def test_gradients_of_steps_and_calls_on_a_mesh(cls, axes):
    kind = jax.sharding.AxisType["Auto" if axes == "Manual" else axes]
    mesh, layer = Mesh(np.array(jax.devices()), "batch", (kind,)), randomized(cls(3), X)

    def outputs(layer, x):
        return stepped(layer, x)[1] * layer(x)

    def gradients(f, x):
        return jax.jit(jax.grad(lambda *args: f(*args).sum(), (0, 1)))(layer, x)

    expected = gradients(outputs, X)
    with jax.set_mesh(mesh):
        if axes == "Manual":
            outputs = jax.shard_map(outputs, in_specs=(P(), P("batch")), out_specs=P("batch"))
        assert_close(gradients(outputs, jax.device_put(X, P("batch"))), expected)


@pytest.mark.slow
@BOTH
@pytest.mark.parametrize("reverse", [False, True])
def test_tangents_and_second_derivatives_are_those_of_a_loop_of_steps(cls, reverse):
    def call(layer, start, x):
        return layer.replace(reverse=reverse)(x, start, seq_lengths=LENGTHS, return_carry=True)

    def loop(layer, start, x):
        def step(old, inputs):
            new, y = layer.step(old, inputs[0])
            return jax.tree.map(lambda a, b: jnp.where(inputs[1], a, b), new, old), y * inputs[1]

        carry, ys = jax.lax.scan(step, start, (x.swapaxes(0, 1), LIVE.swapaxes(0, 1)), 5, reverse)
        return carry, ys.swapaxes(0, 1)

    start = data(4, 3) if cls is tm.nn.GRU else (data(4, 3), data(4, 3, seed=1))
    args = randomized(cls(3), X), start, X
    assert_same_derivatives(call, loop, args)


@BOTH
def test_the_backward_pass_keeps_only_the_input_the_gates_and_the_carries(cls):
    x = jax.ShapeDtypeStruct((8, 100, 16), np.float32)
    layer = jax.eval_shape(lambda x: cls(16).init(0, x), x)
    pull = jax.eval_shape(lambda *args: jax.vjp(lambda f, x: f(x), *args)[1], layer, x)
    assert sum(leaf.size for leaf in jax.tree.leaves(pull)) < 8.5 * x.size


def test_the_default_precision_holds_in_a_gradient_that_is_taken_outside_its_context():
    @jax.checkpoint
    def loss(layer):
        with jax.default_matmul_precision("highest"):
            return layer(X).sum()

    text = jax.jit(jax.grad(loss)).lower(jax.eval_shape(tm.nn.GRU(3).init, 0, X)).as_text()
    assert {"HIGHEST" in line for line in text.splitlines() if "dot_general" in line} == {True}


@pytest.mark.skipif(not hasattr(jax.config, "jax_remat3"), reason="this JAX has one remat")
def test_it_has_gradients_under_remat3():
    layer, was_on = randomized(tm.nn.GRU(3), X), jax.config.jax_remat3
    gradient = jax.jit(jax.grad(lambda layer: layer(X).sum()))
    expected = gradient(layer)
    jax.config.update("jax_remat3", True)
    try:
        assert_close(gradient(layer), expected)
    finally:
        jax.config.update("jax_remat3", was_on)


@pytest.mark.parametrize(
    ("layer", "carry", "message"),
    [
        (tm.nn.GRU(3), data(3), r"an array of shape \(4, 3\) for `carry`.* shape \(4, 2\)"),
        (tm.nn.GRU(3), (data(4, 3), data(4, 3)), "expected an array"),
        (tm.nn.LSTM(3), data(2, 4, 3), r"a pair \(c, h\) of arrays"),
        (tm.nn.LSTM(3), (data(4, 3), None), r"a pair \(c, h\) of arrays"),
        (tm.nn.LSTM(3, reverse=True), None, "depends on the later steps"),
    ],
)
def test_bad_steps(layer, carry, message):
    with pytest.raises(ValueError, match=message):
        randomized(layer, X).step(carry, X[:, 0])


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (tm.nn.GRU, {"initial_carry": data(3)}, r"an array of shape \(4, 3\)"),
        (tm.nn.LSTM, {"initial_carry": data(4, 3)}, r"a pair \(c, h\) of arrays"),
        (tm.nn.GRU, {"seq_lengths": LENGTHS[:1]}, r"integers of shape \(4,\)"),
        (tm.nn.GRU, {"seq_lengths": LENGTHS + 1}, "from 0 to 5, but they run from 2 to 6"),
    ],
)
def test_bad_arguments(cls, options, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: randomized(cls(3), X)(X, **options))
