"""`tm.through`, against a plain call."""

import ast
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.run.models import Around, Cell, Centre, Noise, compilations, rows
from tests.trees import assert_close, assert_same
from treemod import nn

H, X = np.ones(3, "float32"), np.arange(2, dtype="float32")
TRANSFORMS = [jax.checkpoint, jax.jit, jax.named_call]


def under(transform):
    return lambda module, *args, **kwargs: tm.through(transform, module)(*args, **kwargs)


@pytest.fixture(scope="module")
def cell():
    return Cell(0.5).init(0, (H, X))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_all_is_as_in_a_plain_call(cell, transform):
    def step(model):
        def loss(model):
            twice = lambda m: tm.capture(m, nn.Linear)(m(H, X)[1], X)  # noqa: E731
            (output, seen), model = model.apply(call_method=twice)
            return output[1].sum() + model.child.penalty, (output, seen, model)

        return tm.grad(loss, has_aux=True)(model)

    model, plain = Around(cell, under(transform)), Around(cell, lambda m, *args: m(*args))
    assert_close(jax.jit(step)(model), jax.jit(step)(plain))
    assert_close(model.apply(H, X), plain.apply(H, X))
    assert rows(model, (H, X)) == rows(plain, (H, X))
    assert_same(*(Around(Cell(), m.how).init(0, (H, X)).child for m in (model, plain)))


class Host(tm.Module):
    def __call__(self, h, *, guest):
        return guest(h, X)[1]


class Pair(tm.Module):
    host: tm.Module
    guest: tm.Module

    def __call__(self, h):
        return self.host(self.host(h, guest=self.guest), guest=self.guest)


class TestAModuleAmongTheArguments:
    @pytest.mark.parametrize(
        "how",
        [
            under(jax.jit),
            lambda m, *args, **kwargs: nn.Remat(nn.Remat(m))(*args, **kwargs),
            lambda _, *args, **kwargs: nn.Remat(Host())(*args, **kwargs),  # no part of the model
        ],
    )
    def test_it_keeps_its_state_logs_and_keys(self, how):
        def loss(model):
            y, model = model.apply(H)
            return y.sum() + model.guest.penalty, (y, model.guest)

        def results(host):
            model = Pair(host, Cell(0.5)).init(0, H)
            grads, aux = jax.jit(tm.grad(loss, has_aux=True))(model)
            calls = {row["path"]: row["calls"] for row in model.tabulate(H).to_records()}
            return grads.guest, aux, loss(model), calls["guest"]

        got = results(Around(Host(), how))
        assert_close(got, results(Host()))
        assert got[1][1].calls == 2

    @pytest.mark.parametrize(
        "how",
        [
            lambda m, cell: tm.scan(m, cell, length=2, call_method=lambda _, c, x: (c, c(H, X))),
            lambda m, cell: nn.Scan(nn.Lambda(lambda c: (c(H, X), c)[1]), 2)(cell),
            lambda m, cell: tm.vmap(m, call_method=lambda _, c: c(H, X))(
                nn.Stack.from_list([cell, cell]).module
            ),
            lambda m, cell: tm.through(
                jax.jit, m, call_method=lambda _: jax.jit(lambda c: c(H, X))(cell)
            )(),
        ],
    )
    def test_where_it_cannot_it_raises(self, cell, how):
        model = Pair(Host(), cell.eval())
        how(model.host, model.guest)
        with pytest.raises(tm.MutabilityError, match="'calls'"):
            model.apply(call_method=lambda m: how(m.host, m.guest))

    def test_it_may_be_in_a_dict_whose_keys_cannot_be_sorted(self, cell):
        def call(wrapper, guest):
            return wrapper(H, {"cell": guest, 0: X})

        read = nn.Lambda(lambda h, parts: h + parts[0].sum())
        for wrapper, y in ((nn.Scan(read, 2), H + 2), (nn.Stack(read, 1), H[None] + 1)):
            model = Pair(wrapper, cell).init(0)
            assert_close(model.apply(call_method=lambda m: call(m.host, m.guest))[0], y)
        model = Pair(nn.Remat(nn.Lambda(lambda h, parts: parts["cell"](h, parts[0]))), cell).init(0)
        assert model.apply(call_method=lambda m: call(m.host, m.guest))[1].guest.calls == 1

    def test_one_from_outside_the_model_is_left_alone(self, cell):
        model = Pair(nn.Remat(Host()), teacher := cell.eval()).init(0, H)
        step = lambda m, teacher: m.apply(call_method=lambda m: m.host(H, guest=teacher))  # noqa: E731
        y, after = jax.jit(step)(model, teacher)
        assert_close(y, teacher(H, X)[1])
        assert after.guest.calls == 0


def test_the_transform_is_applied(cell):
    def stopped(f):
        return lambda *arrays: jax.lax.stop_gradient(f(*arrays))

    grads = tm.grad(lambda cell: tm.through(stopped, cell)(H, X)[0].sum())(cell.eval())
    assert not grads.dense.kernel.any()


@pytest.mark.parametrize("wrap", [nn.Remat, lambda m: nn.Remat(Around(m, under(jax.jit)))])
def test_a_weight_is_made_from_the_values_of_the_inputs(wrap):
    model = wrap(nn.Sequential(nn.Linear(2), Centre(), nn.Linear(3), Centre())).init(0, X)
    assert_close(model(X), np.zeros(3))


class TestEagerJit:
    def test_it_compiles_once(self, cell, caplog):
        model = Around(cell, under(jax.jit))
        assert compilations(caplog, lambda: model.apply(H, X, rng=0)) == 0

    def test_but_never_reuses_a_trace_that_would_differ(self):
        def f(x, scale, parts):
            return [x * scale, *parts.values()]

        run = tm.through(jax.jit, nn.Lambda(f))
        assert_same(run(H, 2, {"a": X, "b": H})[1], jnp.asarray(X))
        assert_same(run(H, 2, {"b": X, "a": H})[1], jnp.asarray(X))
        assert [run(jnp.int32(1), scale, {})[0].dtype for scale in (1, 1.0)] == ["int32", "float32"]
        noise = Around(Noise(), under(jax.jit))
        assert len({float(noise.apply(0.0, rng=seed)[0]) for seed in range(3)}) == 3

    def test_nor_one_from_a_plain_call_in_apply(self, cell):
        model = Around(cell.eval(), under(jax.jit))
        model(H, X)
        assert model.apply(H, X)[1].child.calls == 1


@pytest.mark.parametrize("wrap", [nn.Remat, lambda m: Around(m, under(jax.checkpoint))])
def test_an_eager_checkpoint_runs_its_python_at_each_call_and_on_jax_arrays(wrap):
    def add(x):
        x += settings["amount"]
        return x

    settings, x = {"amount": 1}, np.zeros(1, "float32")
    model = wrap(nn.Lambda(add))
    first, settings["amount"] = model(x), 2
    assert (first, model(x), x) == (1, 2, 0)


def test_another_method_runs_in_the_models_precision():
    class Reads(tm.Module):
        weight: jax.Array = tm.Parameter.node()

        def read(self):
            return tm.cast_operands(self.weight)[0]

    model = Reads(H).setup_mixed_precision(True)
    assert tm.through(jax.jit, model, call_method="read")().dtype == jnp.bfloat16
    assert tm.through(jax.jit, model.to("meta").read)().dtype == jnp.bfloat16


def test_remat_uses_only_public_names_but_for_its_base_class():
    imports = ast.walk(ast.parse(inspect.getsource(inspect.getmodule(nn.Remat))))
    ours = [n for n in imports if isinstance(n, ast.ImportFrom) and n.module.startswith("treemod")]
    assert {alias.name for node in ours for alias in node.names} - set(tm.__all__) == {"Wrapper"}


def test_bad_arguments(cell):
    with pytest.raises(TypeError, match="a transform first"):
        tm.through(cell, jax.jit)
    with pytest.raises(AttributeError, match="no method 'step'"):
        tm.through(jax.jit, cell, call_method="step")
    with pytest.raises(TypeError, match="both a method and `call_method`"):
        tm.through(jax.jit, cell.__call__, call_method="dense")
