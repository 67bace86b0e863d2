"""Activations and peaks, against values worked by hand and against XLA."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import PartitionSpec as P

import treemod as tm
from tests.benchmarks import planning, workloads
from tests.summary.models import shape
from tests.tools.planning.models import (
    ADAM,
    AXIS_TYPES,
    SGD,
    Block,
    by_path,
    linear,
    mesh,
    squares,
    tower,
)
from treemod import nn

X = shape(4096, 64)
NARROW, WIDE = 4 * 4096 * 64, 4 * 4096 * 256  # a block's input, and what is inside it


def saved(model, inputs=X, prefix="blocks"):
    plan = tm.plan(model, inputs, SGD, squares)
    return sum(row.activations for row in plan.rows if row.path.startswith(prefix))


def test_a_block_saves_its_output_and_one_tanh():
    assert saved(tower()) == 6 * (NARROW + WIDE)
    assert saved(tower(), prefix="blocks.2") == NARROW + WIDE


def test_remat_saves_only_what_passes_between_blocks():
    assert saved(tower(lambda: nn.Remat(Block()))) == 6 * NARROW


def test_a_scan_saves_for_every_copy_and_says_which_layer_made_it():
    def block():
        return nn.Sequential(linear(256), nn.Lambda(jnp.exp), linear(64))

    model = nn.Sequential(blocks=nn.Scan(block(), 5), head=linear(8))
    assert saved(model, prefix="blocks.block.1") == 5 * WIDE
    assert saved(model) == 5 * WIDE + 6 * NARROW
    assert saved(model.replace(blocks=nn.Scan(nn.Remat(block()), 5))) == 6 * NARROW


def test_frozen_layers_before_the_first_trained_one_save_only_their_output():
    assert saved(tower().freeze("blocks")) == NARROW


def test_inference_holds_one_layer_at_a_time():
    plan = tm.plan(nn.Sequential(*(linear(64) for _ in range(9))), X)
    assert plan.peak == plan.weights + 3 * NARROW  # the input, and one product's input and output


@pytest.mark.cpu_only
def test_a_scan_updates_its_caches_in_place():
    layer = nn.MultiHeadAttention(16, 2, causal=True, features_in=16, device="meta").init(0)
    given = nn.Scan(layer.with_cache(2, 4096), 16), shape(2, 1, 16)
    needed = tm.plan(*given).compiled().peak
    assert [tm.plan(*given, memory=m * needed).fits for m in (0.8, 1.2)] == [False, True]


@pytest.mark.cpu_only
def test_a_stack_of_scans_copies_its_weights():
    """One transposed copy, and a step's slice. Newer XLA needs more, within the range."""
    given = nn.Stack(nn.Scan(linear(256), 4), 4), shape(2, 256)
    plan = tm.plan(*given)
    assert plan.peak == pytest.approx(plan.weights * (2 + 1 / 4), rel=0.01)
    assert tm.plan(*given, memory=plan.compiled().peak - 1).fits is None


def test_a_global_norm_keeps_every_gradient():
    """And the squares of one. Otherwise each of the eight goes as soon as it is used."""
    model, x = nn.Sequential(*(linear(1024) for _ in range(8))), shape(1, 1024)
    plain = tm.plan(model, x, SGD)
    clipped = tm.plan(model, x, optax.chain(optax.clip_by_global_norm(1.0), SGD))
    assert plain.peak - plain.weights == pytest.approx(plain.gradients / 8, rel=0.02)
    assert clipped.peak - clipped.weights == pytest.approx(plain.gradients * 9 / 8, rel=0.02)


def test_a_model_that_the_loss_returns_is_not_held_twice():
    model, x = nn.Sequential(linear(1024), nn.BatchNorm()), shape(2, 1024)

    def nested(model, x):
        value, model = squares(model, x)
        return value, {"model": model}

    def plain(model, x):
        return (model(x) ** 2).mean()

    peaks = {tm.plan(model, x, SGD, loss).peak for loss in (squares, nested, plain)}
    assert len(peaks) == 1


def test_arrays_that_the_loss_closes_over_or_is_given_count():
    teacher, x = linear(512).init(0, shape(1, 512)), shape(2, 512)
    alone = tm.plan(linear(512), x, SGD, lambda model, x: model(x).sum())
    closed = tm.plan(linear(512), x, SGD, lambda model, x: (model(x) * teacher(x)).sum())
    given = tm.plan(linear(512), (x, teacher), SGD, lambda model, x, t: (model(x) * t(x)).sum())
    assert closed.peak == given.peak == pytest.approx(alone.peak + 4 * 512 * 512, rel=0.01)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f, x: jax.lax.cond(x[0, 0] > 0, f, jnp.negative, x),
        lambda f, x: jax.lax.while_loop(lambda x: x[0, 0] > 0, f, x),
        lambda f, x: jax.lax.fori_loop(0, 3, lambda _, x: f(x), x),
        lambda f, x: jax.jit(f)(x),
    ],
)
def test_what_happens_inside_a_transform_is_seen(wrap):
    plan = tm.plan(nn.Lambda(lambda x: wrap(lambda x: (x @ x.T) @ x, x)), X)
    assert plan.peak == pytest.approx(4 * 4096 * 4096, rel=0.06)
    assert plan.unknown == ()


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize("scan", [False, True])
def test_a_device_holds_what_it_would_for_its_share_of_the_batch(axis_type, scan):
    """Masks, random bits and zeros are all split with the batch, though no input says so."""

    def model():
        attention = nn.MultiHeadAttention(32, 4, causal=True, dropout_rate=0.1)
        block = nn.Sequential(attention, nn.LayerNorm(), nn.Dropout(0.1), jax.nn.relu)
        return nn.Sequential(nn.Embed(50, 32), nn.Scan(block, 2) if scan else block, nn.Linear(50))

    def plan(model, batch):
        return tm.plan(model, (shape(batch, 64, dtype="int32"),) * 2, SGD, workloads.cross_entropy)

    split, alone = plan(model().shard(mesh(axis_type, data=256), {}), 1024), plan(model(), 4)
    assert split.peak == pytest.approx(alone.peak, rel=0.1)
    assert split.activations == pytest.approx(alone.activations, rel=0.1)


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_tensor_parallelism_splits_what_is_inside_a_block(axis_type):
    rules = {"**.up.kernel": P(None, "model"), "**.down.kernel": P("model")}
    model = tower().shard(mesh(axis_type, data=2, model=4), rules)
    assert saved(model) == 6 * (NARROW // 2 + WIDE // 8)


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_fsdp_gathers_each_weight(axis_type):
    model = nn.Sequential(linear(1024), linear(1024)).shard(mesh(axis_type, data=64))
    plan = tm.plan(model, shape(64, 1024), memory="11MB")  # XLA may gather both at once
    assert plan.peak == pytest.approx(plan.weights + 4 * 1024 * 1024, rel=0.01)
    is_auto = axis_type is jax.sharding.AxisType.Auto
    assert (plan.fits, "On Auto axes" in str(plan)) == (None if is_auto else True, is_auto)


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_a_scan_that_is_split_over_its_layers_is_gathered_whole(axis_type):
    model = nn.Scan(linear(512), 8).shard(mesh(axis_type, model=4), {"**.kernel": P("model")})
    plan = tm.plan(model, shape(4, 512))
    assert 4 * plan.weights < plan.peak - plan.weights < 5 * plan.weights


def test_shard_map():
    over = mesh(data=8)
    f = jax.shard_map(lambda x: x @ x.T, mesh=over, in_specs=P("data"), out_specs=P("data"))
    x = X.update(sharding=jax.NamedSharding(over, P("data")))
    plan = tm.plan(nn.Lambda(f), x)
    assert (plan.peak, plan.flops) == (NARROW // 8 + 4 * 512 * 512, 8 * 2 * 512 * 512 * 64)


def test_unknown_scratch_space_is_named_and_never_fits():
    def kernel(x):
        return jax.ffi.ffi_call("fused", X)(x)

    model = nn.Sequential(nn.Lambda(kernel), linear(8))
    plan = tm.plan(model, X, ADAM, memory="1TB")
    assert (plan.unknown, plan.fits, plan.flops) == (("ffi_call",), None, None)
    assert by_path(plan)["0"].forward_flops is None
    assert "Not estimated: the scratch space of ffi_call at 0." in str(plan)
    assert "and unknown scratch space" in str(plan).splitlines()[0]
    assert tm.plan(model, X, ADAM, memory="1MB").fits is False


def test_fits_has_a_margin_on_the_estimates_alone():
    """XLA needs 0.67 or 0.84 of this peak, as it is told to order its work."""

    def fits(memory, x=X):
        return tm.plan(tower(depth=2), x, SGD, memory=memory).fits

    peak = tm.plan(tower(depth=2), X, SGD).peak
    assert [fits(m) for m in (None, peak * 0.5, peak * 0.7, peak * 1.2, peak * 1.5)] == [
        None,
        False,
        None,
        None,
        True,
    ]
    one = shape(1, 1024)
    peak = tm.plan(linear(1024), one).peak
    assert [tm.plan(linear(1024), one, memory=peak * m).fits for m in (0.99, 1.01)] == [False, True]


def test_offloaded_state_is_said_to_count():
    model = linear(8).init(0, X)
    opt = jax.device_put(tm.Optimizer(ADAM).init(model), jax.memory.Space.Host)
    assert "offloaded, but counts" in str(tm.plan(model, X, opt))
    assert "offloaded" not in str(tm.plan(model, X, ADAM))


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.cpu_only
def test_compiled_is_the_figure_of_a_step_written_by_hand(sharded):
    model = tower(depth=2).shard(jax.make_mesh((4,), ("data",))) if sharded else tower(depth=2)
    plan = tm.plan(model, X, planning.TX, squares)
    for options, given in ((planning.FOR_MEMORY, None), ({}, {})):
        peak, backend = plan.compiled(given)
        assert peak == pytest.approx(
            sum(planning.xla_sizes(model, (X,), squares, options)), rel=0.01
        )
        assert backend == "cpu"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "one block called eight times",
        "a CNN with BatchNorm",
        "an LSTM",
        "a transformer with Scan",
        "three Llama blocks",
    ],
)
def test_the_peak_is_near_that_of_xla(name):
    """The benchmark has more models. The tests' own flags would change what XLA fuses."""
    costs, _ = planning.compared(name)
    assert costs["treemod"] == pytest.approx(costs["XLA"], rel=0.2)
    assert costs["False below"] <= costs["XLA"] <= costs["True from"]


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
def test_a_model_may_name_mesh_axes_before_it_is_initialized(axis_type):
    is_auto = axis_type is jax.sharding.AxisType.Auto
    constrain = jax.lax.with_sharding_constraint if is_auto else jax.sharding.reshard
    model = nn.Sequential(linear(256), lambda x: jnp.exp(constrain(x, P("data", "model"))))
    model = nn.Sequential(blocks=nn.Scan(nn.Sequential(model, linear(64)), 3))
    assert saved(model.shard(mesh(axis_type, data=2, model=4), {})) >= 3 * WIDE // 8
    assert saved(model.shard(mesh(axis_type, data=2, model=4), {})) <= 3 * WIDE // 8 + 2 * NARROW


@pytest.mark.parametrize("axis_type", AXIS_TYPES)
@pytest.mark.parametrize("rules", [None, {}], ids=["fsdp", "data parallel"])
@pytest.mark.cpu_only
@pytest.mark.slow
def test_fits_allows_for_summing_all_gradients_at_once(axis_type, rules):
    model = nn.MLP([1024] * 6).shard(mesh(axis_type, data=4), rules)
    needed = tm.plan(model, shape(8, 1024), ADAM).compiled().peak
    plan = tm.plan(model, shape(8, 1024), ADAM, memory=0.99 * needed)
    assert plan.fits is None
    assert "has 50.3 MB for summing all gradients" in str(plan)  # twice 6 x 1024 x 1024 floats
    stacked = nn.Scan(linear(1024), 6).shard(mesh(axis_type, data=4), rules)
    assert "summing" not in str(tm.plan(stacked, shape(8, 1024), ADAM))


def test_the_upper_figure_for_sixteen_bits_is_said_to_be_a_cpus():
    model = tower(depth=2)
    assert "is for a CPU" in str(tm.plan(model.setup_mixed_precision(True), X, SGD))
    assert "is for a CPU" not in str(tm.plan(model, X, SGD))


def test_fits_is_not_false_for_scratch_space_that_only_a_cpu_needs():
    """A CPU finds the maxima again with four arrays of indices, each as large as the image."""
    model = nn.Sequential(nn.Conv(64, (3, 3)), jax.nn.relu, nn.MaxPool((2, 2), 2))
    image = 4 * 8 * 64 * 64 * 64
    plan = tm.plan(model, shape(8, 64, 64, 3), SGD, memory=3 * image)
    assert plan.peak > 6 * image and plan.fits is None


@pytest.mark.slow
@pytest.mark.cpu_only
def test_fits_allows_for_xla_undoing_a_remat():
    def block():
        return nn.Remat(nn.Sequential(nn.RMSNorm(), nn.MLP([1024, 128], jax.nn.gelu)))

    given = nn.Sequential(*(block() for _ in range(8))), shape(8192, 128), SGD, squares
    plan = tm.plan(*given, memory=tm.plan(*given).compiled().peak - 1)
    assert plan.fits is None and "undoes much of a Remat" in str(plan)
    assert "undoes" not in str(tm.plan(nn.Scan(block(), 8), *given[1:]))


def test_pairwise_differences_are_held_once():
    def loss(model, x):
        z = model(x)
        return jnp.exp(-((z[:, None] - z[None]) ** 2).sum(-1)).mean()

    assert tm.plan(linear(64), X, SGD, loss).peak == pytest.approx(4096 * NARROW, rel=0.05)
