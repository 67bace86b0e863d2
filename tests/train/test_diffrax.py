"""Neural ODEs, against the same network as a dict of arrays."""

import pickle

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treemod as tm
from tests.trees import assert_close, assert_same
from treemod.nn import BatchNorm, Dropout, Linear, Sequential

X = np.linspace(-1, 1, 6, dtype="f4").reshape(3, 2)
STEPS = 64


@pytest.fixture(autouse=True)
def _no_leak_check():
    """diffrax fails JAX's check for leaked tracers by itself, with plain arrays for arguments."""
    with jax.check_tracer_leaks(False):
        yield


def solve(f, y, args, adjoint):
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(f), diffrax.Euler(), 0.0, 1.0, 1 / STEPS, y, args, adjoint=adjoint
    )
    return solution.ys[-1]


class Field(tm.Module):
    def __init__(self):
        self.net = Sequential(Linear(3), BatchNorm(), Dropout(0.5), jnp.tanh, Linear(2))

    def __call__(self, t, y, args=None):
        return self.net(y) * (1 + t)


class ODE(tm.Module):
    field: tm.Module
    adjoint: diffrax.AbstractAdjoint
    passed_as: str = "args"

    def __call__(self, y):
        f, args = {
            "args": (lambda t, y, field: field(t, y), self.field),
            "term": (self.field, None),
            "closure": (lambda t, y, _: self.field(t, y), None),
        }[self.passed_as]
        return solve(f, y, args, self.adjoint)


def built(adjoint, passed_as="args"):
    model = ODE(Field(), adjoint, passed_as).init(0, X)
    return model.map(lambda s: s + 0.5, tm.BatchStat).freeze("**.4.bias")


def plain_field(t, y, weights):
    w = {path.removeprefix("field.net."): value[None] for path, value in weights.items()}
    hidden = (y @ w["0.kernel"][0] + w["0.bias"] - 0.5) / np.sqrt(1.5 + 1e-5)
    hidden = jnp.tanh(hidden * w["1.scale"] + w["1.bias"])
    return (hidden @ w["4.kernel"][0] + w["4.bias"]) * (1 + t)


@jax.jit
@jax.value_and_grad
def by_euler(weights):
    def step(y, t):
        return y + plain_field(t, y, weights) / STEPS, None

    return jnp.square(jax.lax.scan(step, X, jnp.arange(STEPS) / STEPS)[0]).sum()


@jax.jit
@jax.value_and_grad
def by_backsolve(weights):
    return jnp.square(solve(plain_field, X, weights, diffrax.BacksolveAdjoint())).sum()


def loss(model):
    return jnp.square(model.apply(X)[0]).sum()


def reference(plain, model):
    value, grads = plain(model.parameters().state_dict())
    del grads["field.net.4.bias"]  # frozen
    return value, grads


@pytest.mark.slow
@pytest.mark.parametrize("passed_as", ["args", "closure"])
def test_the_checkpointed_adjoint_gives_the_gradients_of_a_plain_loop(passed_as):
    model = built(diffrax.RecursiveCheckpointAdjoint(4), passed_as).eval("field")
    value, grads = jax.jit(tm.value_and_grad(loss))(model)
    assert_close((value, grads.state_dict()), reference(by_euler, model), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("passed_as", ["args", "term"])
def test_backsolve_gives_the_gradients_that_it_gives_for_a_dict(passed_as):
    model = built(diffrax.BacksolveAdjoint(), passed_as).eval("field")
    value, grads = jax.jit(tm.value_and_grad(loss))(model)
    assert_close((value, grads.state_dict()), reference(by_backsolve, model), 1e-4)
    for path, exact in reference(by_euler, model)[1].items():  # to within the solver's error
        assert np.abs(grads.state_dict()[path] - exact).max() < 0.1 * np.abs(exact).max()


@pytest.mark.slow
@pytest.mark.parametrize("passed_as", ["term", "closure"])
def test_init_and_tabulate_see_through_the_solver(passed_as):
    model = ODE(Field(), diffrax.BacksolveAdjoint(), passed_as)
    without_solver = model.init(0, X, call_method=lambda model, y: model.field(0.0, y))
    assert_same(model.init(0, X), without_solver)
    assert model.tabulate(X).total_parameters == (2 * 3 + 3) + 2 * 3 + (3 * 2 + 2)


@pytest.mark.slow
def test_what_a_solver_cannot_do_raises():
    model = built(diffrax.BacksolveAdjoint(), "closure")
    with pytest.raises(tm.MutabilityError, match=r"BatchNorm at 'field\.net\.1'"):
        jax.eval_shape(loss, model)
    with pytest.raises(Exception, match="closed-over value"):
        jax.eval_shape(tm.grad(loss), model.eval("field"))


@pytest.mark.slow
def test_one_dropout_mask_for_a_whole_solve():
    class Noisy(tm.Module):
        def __init__(self):
            self.field, self.keys = Dropout(0.5), tm.KeySeq()

        def __call__(self, y):
            def f(t, y, args):
                field, key = args
                return field.copy().apply(jnp.ones_like(y), rng=key)[0]

            return solve(f, y, (self.field, self.keys()), diffrax.BacksolveAdjoint())

    step = jax.jit(lambda model: model.apply(jnp.zeros(32)))
    first, model = step(Noisy().init(0))
    assert np.unique(first).tolist() == [0, 2] and (first != step(model)[0]).any()


@pytest.mark.slow
def test_batch_statistics_in_a_solve_need_a_copy():
    def solved(duplicate):
        def call(norm, y):
            return solve(lambda t, y, f: duplicate(f).apply(y)[0], y, norm, diffrax.DirectAdjoint())

        return BatchNorm().init(0, y).apply(y, call_method=call)

    y = np.array([[1.0], [-1.0]], np.float32)
    with pytest.raises(tm.MutabilityError, match="its new module was dropped"):
        solved(lambda field: field)
    end, norm = solved(tm.Module.copy)
    np.testing.assert_allclose(end, 2 * y, rtol=1e-3)  # each normalized row moves at speed 1
    assert norm.var == 1


def test_an_adjoint_is_a_setting():
    def structure(solver):
        model = ODE(Linear(2), diffrax.BacksolveAdjoint(solver=solver))
        return jax.tree.structure(pickle.loads(pickle.dumps(model)))

    assert structure(diffrax.Heun()) == structure(diffrax.Heun()) != structure(diffrax.Euler())
    with pytest.raises(TypeError, match="must be hashable"):
        ODE(Linear(2), diffrax.BacksolveAdjoint(solver={1}))
