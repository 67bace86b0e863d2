"""`tm.scan`, against a Python loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treemod as tm
from tests.run.models import Around, Cell, Centre, Noise, compilations, looped, rows
from tests.trees import assert_close, assert_same, shapes
from treemod import nn

H, XS = np.zeros(3, "float32"), np.random.default_rng(0).normal(size=(5, 2)).astype("float32")


@pytest.fixture(scope="module")
def cell():
    return Cell(0.5).init(0, (H, XS[0]))


def test_init_makes_the_weights_of_the_loop():
    made = [Around(Cell(0.5), how).init(0, (H, XS)).child for how in (tm.scan, looped)]
    assert_same(*made)


@pytest.mark.beyond_scan3
@pytest.mark.parametrize(("jit", "reverse"), [(False, True), (True, False), (True, True)])
def test_outputs_state_logs_masks_captures_and_gradients(cell, jit, reverse):
    def step(cell, how):
        def loss(cell):
            run = functools.partial(how, reverse=reverse)
            seen = lambda cell: tm.capture(cell, "dense", call_method=run)(H, XS)  # noqa: E731
            ((h, ys), seen), cell = cell.apply(call_method=seen)
            return (ys * np.arange(5)[:, None]).sum() + cell.penalty, (h, ys, seen, cell)

        return tm.grad(loss, has_aux=True)(cell)

    got = (jax.jit(step, static_argnums=1) if jit else step)(cell, tm.scan)
    assert_close(got, jax.jit(step, static_argnums=1)(cell, looped))
    _, (_, ys, seen, after) = got
    assert (after.calls, len(seen["dense"])) == (5, 5)
    assert len(np.unique(ys == 0, axis=0)) > 1
    assert tm.diff(after, cell) == []


def test_a_plain_call_works_unless_it_would_repeat_a_mask(cell):
    assert_close(tm.scan(cell.eval(), H, XS), looped(cell.eval(), H, XS))
    with pytest.raises(tm.MutabilityError, match=r"Dropout at 'child\.dropout'"):
        Around(cell, tm.scan)(H, XS)


def test_rows_are_those_of_the_loop(cell):
    assert rows(Around(cell, tm.scan), (H, XS)) == rows(Around(cell, looped), (H, XS))
    tables = [Around(cell, how).init(0).tabulate((H, XS), stats=True) for how in (tm.scan, looped)]
    means = [np.mean([c.stats[0].mean for c in table.rows[2].calls]) for table in tables]
    assert_close(*means)


@pytest.mark.parametrize("jit", [False, True])
def test_each_step_draws_its_own_key(jit):
    def run(noise):
        return noise.apply(
            rng=0, call_method=lambda m: tm.scan(m, None, length=4, call_method=step)
        )[0][1]

    def step(noise, carry, x):
        return carry, noise(0.0)

    assert len(np.unique((jax.jit(run) if jit else run)(Noise().init(0)))) == 4


class Sums(tm.Module):
    total: jax.Array = tm.State.node(0.0)

    def __post_init__(self):
        self.centre = Centre()

    def step(self, carry, x):
        self.total += x
        return carry + x, self.centre(x)

    def __call__(self, xs, **options):
        return tm.scan(self.step, 0, xs, **options)


@pytest.mark.beyond_scan3
def test_a_method_of_the_caller_and_a_weight_made_from_the_first_step():
    xs = jnp.array([2.0, 3.0, 5.0])
    (carry, ys), model = Sums().init(0, xs).apply(xs)
    assert (carry, model.total, ys.tolist()) == (10, 10, [0, 1, 3])
    assert Sums().init(0, tm.Inputs(xs, reverse=True)).centre.shift == -5


@pytest.mark.beyond_scan3
def test_a_long_sequence_outside_jit():
    xs = jnp.arange(500.0)
    run = lambda model: tm.capture(model, "centre")(xs)  # noqa: E731
    ((carry, _), seen), model = Sums().init(0, xs).apply(call_method=run)
    assert carry == model.total == xs.sum() and seen["centre"] == xs.tolist()


@pytest.mark.beyond_scan3
def test_no_steps():
    (carry, ys), model = Sums().init(0, jnp.ones(1)).apply(jnp.ones(0))
    assert (carry, ys.shape, model.total) == (0, (0,), 0)


@pytest.mark.beyond_scan3
def test_a_step_may_swap_a_childs_weights():
    class Decaying(tm.Module):
        def __post_init__(self):
            self.centre = Centre()

        def __call__(self, carry, x):
            y = self.centre(x)
            self.centre = self.centre.map(lambda weight: weight / 2)
            return carry, y

    model = Around(Decaying().init(0, (None, -8.0)), tm.scan)
    (_, ys), model = jax.jit(model.apply)(None, jnp.zeros(3))
    assert (ys.tolist(), model.child.centre.shift) == ([8, 4, 2], 1)


@pytest.mark.beyond_scan3
def test_only_state_is_carried_and_what_did_not_change_keeps_its_identity(cell):
    model = Around(cell.eval(), tm.scan)
    (loop,) = (e for e in jax.make_jaxpr(model.apply)(H, XS).eqns if len(e.outvars) > 2)
    assert sorted(var.aval.shape for var in loop.outvars) == [(), (), (), (3,), (5, 3)]
    assert model.apply(H, XS)[1].child.dropout.key is cell.dropout.key


def test_mixed_precision_and_meta(cell):
    half = Around(cell.eval(), tm.scan).setup_mixed_precision(True)
    for run in (half, jax.jit(half), lambda h, xs: jax.vjp(half, h, xs)[0]):
        assert_close(run(H, XS), looped(half.child, H, XS), 1e-2)
    h, ys = tm.scan(half.child.to("meta"), H, XS)
    assert (h.dtype, ys) == (jnp.bfloat16, jax.ShapeDtypeStruct((5, 3), jnp.bfloat16))
    assert shapes(Around(Cell(), tm.scan, device="meta").init(0, (H, XS)).child) == shapes(cell)


@pytest.mark.beyond_scan3
def test_a_plan_counts_every_step(cell):
    plans = [
        tm.plan(Around(cell, how), (H, XS), optimizer=optax.sgd(0.1)) for how in (tm.scan, looped)
    ]
    # The loop alone can skip the gradient of its first carry.
    assert (plans[0].flops, plans[1].flops) == (5 * 3 * 30, 5 * 3 * 30 - 30)


@pytest.mark.beyond_scan3
def test_under_shard_map_a_log_may_come_to_differ_by_device(cell):
    mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    model = Around(cell.eval(), tm.scan)

    @jax.shard_map(mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    def penalties(xs):
        return model.apply(H, xs)[1].child.penalty[None]

    want = [model.apply(H, half)[1].child.penalty for half in (XS[:2], XS[2:4])]
    assert_close(jax.jit(penalties)(XS[:4]), np.stack(want))


def test_an_eager_call_compiles_once(cell, caplog):
    assert compilations(caplog, lambda: Around(cell, tm.scan).apply(H, XS)) == 0


@pytest.mark.parametrize(
    ("step", "xs", "message"),
    [
        (lambda h, x: h, XS, r"Lambda at 'child' must return a pair"),
        (lambda h, x: (x, x), XS, r"'child' turned float32\[3\] into float32\[2\]"),
        (lambda h, x: (h > 0, x), XS, "Cast the input to bool"),
        (lambda h, x: (h, x), (XS, H), r"how many steps to scan Lambda at 'child'"),
        (lambda h, x: (h, x), None, "`length` is None"),
    ],
)
def test_errors(step, xs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Around(nn.Lambda(step), tm.scan)(H, xs)


def test_a_function_is_not_a_module():
    with pytest.raises(TypeError, match="call_method="):
        tm.scan(lambda h, x: (h, x), H, XS)
