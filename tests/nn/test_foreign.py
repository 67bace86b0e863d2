"""What holds for a `Foreign` of any library."""

import functools
import pickle
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treemod as tm
from tests.nn.foreign_nets import (
    LIBRARIES,
    X,
    assert_close,
    foreign,
    in_equinox,
    in_haiku,
    in_linen,
)
from treemod.nn import Foreign, Remat, Scan, Sequential, Stack

each_library = pytest.mark.parametrize("library", LIBRARIES)
apply = jax.jit(lambda model, x: model.apply(x))


def build(library, rate=0.5, **options):
    return Sequential(net=foreign(library, rate), head=tm.nn.Linear(2), **options)


@functools.cache
def ready(library):
    return build(library).init(0, X)


def dropped(y):
    return np.asarray(y == 0).tolist()


@each_library
@pytest.mark.slow
def test_outputs_and_statistics_are_the_librarys_own(library):
    arguments, run = library(0.5)
    model = Foreign(*arguments).init(0)
    for x in (X, X[::-1] * 2):
        expected, stats = run(x, True, jax.random.split(model.key)[1])
        y, model = apply(model, x)
        assert 0 < np.mean(dropped(y)) < 1
        assert_close((y, model.batch_stats()), (expected, stats))
    assert_close(model.eval()(X), run(X, False)[0])


@each_library
@pytest.mark.slow
def test_it_trains_as_a_child_and_two_builds_compile_once(library):
    traces = []

    @jax.jit
    def step(model, opt):
        traces.append(model)

        def loss(model):
            y, model = model.apply(X)
            return jnp.mean((y - 3) ** 2), model

        (value, model), grads = tm.value_and_grad(loss, has_aux=True)(model)
        return value, *opt.update(grads, model)

    model = start = ready(library)
    opt, losses = tm.Optimizer(optax.sgd(0.05)).init(model), []
    for _ in range(20):
        loss, model, opt = step(model, opt)
        losses.append(loss)
    assert losses[-1] < losses[0] / 4
    for part in (tm.Parameter, tm.BatchStat):
        before, after = (jax.tree.leaves(m.net.filter(part)) for m in (start, model))
        assert sum(np.any(a != b) for a, b in zip(before, after, strict=True)) >= 2
    step(build(library).init(1, X), opt)
    assert len(traces) == 1


@each_library
def test_a_plain_call_raises_unless_it_is_in_eval_mode_or_frozen(library):
    model = apply(ready(library), X)[1]
    with pytest.raises(tm.MutabilityError, match=r"Foreign at 'net' tried to update .* plain call"):
        model(X)
    y, after = model.freeze("net").apply(X)
    assert_close((y, model.freeze("net")(X)), [model.eval()(X)] * 2)
    assert all(a is b for a, b in zip(*map(jax.tree.leaves, (model, after)), strict=True))
    assert list(after.trainable_parameters().state_dict()) == ["head.kernel", "head.bias"]


@each_library
@pytest.mark.slow
def test_masks_advance_and_follow_a_seed(library):
    run = jax.jit(lambda net, rng: net.apply(X, rng=rng))
    first, net = run(ready(library).net, None)
    second, net = run(net, None)
    assert dropped(first) != dropped(second)
    assert dropped(run(net, 1)[0]) == dropped(run(ready(library).net, 1)[0])
    assert dropped(run(net, 1)[0]) != dropped(run(net, 2)[0])


@each_library
def test_checkpoints_and_pickles_resume(library, tmp_path):
    model = apply(ready(library), X)[1]
    tm.save(model, tmp_path / "model")
    meta = build(library, device="meta").init(1, X)
    assert {type(leaf) for leaf in jax.tree.leaves(meta)} == {jax.ShapeDtypeStruct}
    assert meta.apply(X)[0].shape == (8, 2)
    unpickled = pickle.loads(pickle.dumps(model))
    assert jax.tree.structure(unpickled) == jax.tree.structure(model)
    for copy in (tm.load(meta, tmp_path / "model"), unpickled):
        assert_close(apply(copy, X)[0], apply(model, X)[0])
        assert_close(copy.batch_stats(), model.batch_stats())
    assert_close(
        apply(pickle.loads(pickle.dumps(build(library))).init(0, X), X)[1].head, model.head
    )


@each_library
def test_a_table_needs_no_init(library):
    text = str(build(library).tabulate(X, flops=True))
    assert "Total Parameters: 38 " in text  # 4 * 4 + 4, 4 + 4 for the norm, and 4 * 2 + 2
    assert f"Forward FLOPs: {2 * 8 * 4 * (4 + 2)}" in text
    assert "BatchStat" in text


@pytest.mark.slow
@each_library
def test_a_plan_needs_no_init(library):
    plan = tm.plan(build(library), X, optimizer=optax.adam(1e-3))
    assert re.search(r"net +Foreign +\d+ B +112 B +224 B", str(plan))  # gradients, and Adam's state


@pytest.mark.slow
@each_library
def test_casts_reach_weights_but_not_statistics(library):
    model = apply(ready(library), X)[1]
    for narrow in (model.to("bf16"), build(library, dtype="bf16").init(0, X)):
        assert {leaf.dtype.name for leaf in jax.tree.leaves(narrow.parameters())} == {"bfloat16"}
        assert "bfloat16" not in {leaf.dtype.name for leaf in jax.tree.leaves(narrow.batch_stats())}
    mixed = model.setup_mixed_precision()
    jaxpr = str(jax.make_jaxpr(lambda net: net.apply(X)[0])(mixed.net))
    stays_wide = library in (in_equinox, in_haiku)  # or their norms would compute in 16 bits
    assert ("bf16[8,4] = dot_general" in jaxpr) != stays_wide
    y, after = apply(mixed, X)
    np.testing.assert_allclose(y.astype(float), apply(model, X)[0], atol=0.1)
    assert list(map(jax.typeof, jax.tree.leaves(after))) == list(
        map(jax.typeof, jax.tree.leaves(model))
    )


@pytest.mark.slow
@each_library
def test_sharding_changes_no_result(library):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    rules = {
        tm.all_of("net", tm.Parameter, lambda leaf: np.shape(leaf.value) == (4, 4)): jax.P("data")
    }
    model = build(library).shard(mesh, rules).init(0, X)
    assert any(not leaf.is_fully_replicated for leaf in jax.tree.leaves(model.net.parameters()))
    assert_close(apply(model, X)[0], apply(ready(library), X)[0])


@pytest.mark.slow
@each_library
def test_remat_changes_no_result(library):
    model = Remat(foreign(library)).init(0, X)
    (y, after), (expected, plain) = apply(model, X), apply(model.module, X)
    assert_close((y, after.batch_stats()), (expected, plain.batch_stats()))
    assert dropped(apply(after, X)[0]) == dropped(apply(plain, X)[0]) != dropped(y)


@pytest.mark.slow
@each_library
def test_scan_is_a_loop_over_copies_with_their_own_masks(library):
    model = Scan(foreign(library), 2).init(0, X)
    y, after = apply(model, X)
    expected, masks = X, []
    for n in range(2):
        expected, copy = apply(jax.tree.map(lambda leaf, n=n: leaf[n], model.block), expected)
        assert_close(jax.tree.map(lambda leaf, n=n: leaf[n], after.block.stats), copy.stats)
        masks.append(dropped(expected))
    assert_close(y, expected)
    assert masks[0] != masks[1]
    assert dropped(jax.jit(lambda model: model.apply(X, rng=1)[0])(model)) != masks[1]
    if library in (in_linen, in_haiku):
        assert any(np.any(w[0] != w[1]) for w in jax.tree.leaves(model.parameters()))


@pytest.mark.parametrize("library", [in_linen, in_haiku])
def test_lazy_variables_wait_for_inputs_and_need_only_their_shapes(library):
    model = build(library).init(0)
    with pytest.raises(RuntimeError, match="Foreign at 'net' is not initialized: 'params'"):
        model(X)
    model = model.eval().init(0, jax.ShapeDtypeStruct(X.shape, X.dtype))
    assert_close(
        model.filter(tm.Parameter, tm.BatchStat), ready(library).filter(tm.Parameter, tm.BatchStat)
    )


@pytest.mark.parametrize(
    ("value", "advice"),
    [(np.sin, "tm.nn.Lambda"), (tm.nn.Linear(2), "a child as it is"), (dict, "give an instance")],
)
def test_anything_else_is_refused(value, advice):
    with pytest.raises(TypeError, match=f"Foreign wraps a Flax Linen.*{advice}"):
        Foreign(value)


@pytest.mark.slow
@each_library
def test_a_stack_of_existing_networks_and_a_scan_over_time(library):
    members = [foreign(library).init(seed, X).apply(X, rng=seed)[1] for seed in range(2)]
    y, after = apply(Stack.from_list(members), X)
    for i, member in enumerate(members):
        want, stepped = apply(member, X)
        assert_close((y[i], after[i].batch_stats()), (want, stepped.batch_stats()))

    def over_time(net):
        return tm.scan(net, X, length=2, call_method=lambda net, x, _: (net(x), None))[0]

    y, after = jax.jit(lambda net: net.apply(call_method=over_time))(members[1])
    want, stepped = apply(stepped, want)
    assert_close((y, after.batch_stats()), (want, stepped.batch_stats()))


@each_library
@pytest.mark.slow
def test_under_vmap_each_example_and_each_step_has_its_own_mask(library):
    net = ready(library).net.freeze(tm.BatchStat)
    step = jax.jit(lambda net: net.apply(call_method=lambda net: tm.vmap(net)(np.stack([X, X]))))
    first, net = step(net)
    assert len({str(dropped(y)) for y in (*first, *step(net)[0])}) == 4


def test_an_equinox_layer_for_one_example_keeps_batch_statistics_under_vmap():
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", mode="batch")
    want = jax.vmap(norm, (0, None), (0, None), axis_name="batch")(X, state)
    net = Foreign(norm, state).init(0)
    y, net = net.apply(X, call_method=lambda net, x: tm.vmap(net, axis_name="batch")(x))
    assert_close((y, net.batch_stats()), want)
