"""A physics-informed network solves Poisson's equation on a square, with Adam and then L-BFGS."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treemod as tm
from tests.programs import plain
from treemod import nn

pytestmark = pytest.mark.slow

POINTS, UNSEEN = np.random.default_rng(0).uniform(0, 2, (2, 64, 2)).astype("float32")
CENTRE = np.float32([1, 1])


def solution(points):
    return np.sin(np.pi / 2 * points).prod(-1)


SOURCE = -(np.pi**2) / 2 * solution(POINTS)


class Field(tm.Module):
    """The value at one point, which is zero on the boundary by construction."""

    centre: jax.Array = tm.Buffer.node()

    def __post_init__(self):
        self.net = nn.MLP([16, 1], jnp.tanh)

    def __call__(self, point):
        x, y = point - self.centre
        return (1 - x**2) * (1 - y**2) * self.net(point - self.centre)[0]


def loss(field, hessian=jax.hessian):
    laplacians = jax.vmap(lambda point: jnp.trace(hessian(field)(point)))(POINTS)
    return jnp.square(laplacians - SOURCE).mean()


@jax.jit
def adam_step(model, opt):
    return opt.update(tm.grad(loss)(model), model)


@jax.jit
def lbfgs_step(model, opt):
    value, grads = tm.value_and_grad(loss)(model)
    return opt.update(grads, model, value=value, grad=grads, value_fn=loss)


@jax.jit
def worst_error(model):
    return abs(jax.vmap(model)(UNSEEN) - solution(UNSEEN)).max()


@pytest.fixture(scope="module")
def model():
    return Field(CENTRE).init(0, POINTS[0])


def test_adam_and_then_lbfgs_solve_the_equation(model):
    errors = [worst_error(model)]
    for tx, step in [(optax.adam(1e-2), adam_step), (optax.lbfgs(), lbfgs_step)]:
        opt = tm.Optimizer(tx).init(model)
        for _ in range(100):
            model, opt = step(model, opt)
        errors.append(worst_error(model))
    untrained, after_adam, after_lbfgs = errors
    assert after_adam < untrained / 10
    assert after_lbfgs < min(after_adam / 3, 0.005)
    np.testing.assert_array_equal(model.centre, CENTRE)


def test_the_gradient_by_jacfwd_is_that_of_plain_jax(model):
    def field(weights, point):
        x, y = point - CENTRE
        return (1 - x**2) * (1 - y**2) * plain.mlp(weights, "net.", point - CENTRE, jnp.tanh, 2)[0]

    of_weights = jax.grad(lambda weights: loss(functools.partial(field, weights)))
    of_model = tm.grad(lambda model: loss(model, lambda f: jax.jacfwd(jax.jacfwd(f))))
    plain.assert_gradients(jax.jit(of_model)(model), jax.jit(of_weights)(plain.weights_of(model)))
