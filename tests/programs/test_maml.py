"""Second-order MAML learns a network that fits a new sine wave in two gradient steps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treemod as tm
from tests.programs import plain
from tests.trees import values
from treemod import nn

pytestmark = pytest.mark.slow

TASKS, SHOTS, INNER_STEPS, INNER_RATE, STEPS = 8, 10, 2, 0.05, 300
EVERYTHING, HEAD = tm.Parameter, "head"
ADAM = tm.Optimizer(optax.adam(1e-2))


def draw_tasks(rng, count=TASKS):
    """Waves of any phase, so that no one function fits them. Each has two sets of points."""
    x = rng.uniform(-3, 3, (2, count, SHOTS, 1)).astype("float32")
    y = np.sin(x + rng.uniform(0, 2 * np.pi, (count, 1, 1))).astype("float32")
    return (x[0], y[0]), (x[1], y[1])


def create(dropout_rate):
    model = nn.Sequential(
        body=nn.MLP([16, 16], jnp.tanh),
        activation=jnp.tanh,
        dropout=nn.Dropout(dropout_rate),
        head=nn.Linear(1),
    )
    return model.init(0, np.zeros((SHOTS, 1), "float32"))


def error(model, x, y):
    predicted, model = model.apply(x)
    return jnp.square(predicted - y).mean(), model


def adapt(model, support, inner):
    def inner_loss(fast, model):
        return error(model.merge(fast), *support)

    for _ in range(INNER_STEPS):
        fast = model.parameters(inner)
        grads, model = tm.grad(inner_loss, has_aux=True)(fast, model)
        model = model.merge(jax.tree.map(lambda w, grad: w - INNER_RATE * grad, fast, grads))
    return model


def meta_loss(model, tasks, inner):
    def task_loss(support, query):
        value, adapted = error(adapt(model, support, inner), *query)
        return value, adapted.states()

    losses, states = jax.vmap(task_loss, out_axes=(0, None))(*tasks)
    return losses.mean(), model.merge(states)


@functools.partial(jax.jit, static_argnames="inner")
def step(model, opt, tasks, inner):
    (value, model), grads = tm.value_and_grad(meta_loss, has_aux=True)(model, tasks, inner)
    model, opt = opt.update(grads, model)
    return model, opt, value, grads


@pytest.mark.parametrize(("inner", "dropout_rate"), [(EVERYTHING, 0.05), (HEAD, 0.0)])
def test_it_learns_to_adapt(inner, dropout_rate):
    model, rng = create(dropout_rate), np.random.default_rng(0)
    opt = ADAM.init(model)
    losses, keys = [], set()
    for _ in range(STEPS):
        model, opt, value, _ = step(model, opt, draw_tasks(rng), inner)
        losses.append(float(value))
        keys.add(values(model.dropout.key).tobytes())
    assert np.mean(losses[-30:]) < np.mean(losses[:5]) / 2.5
    assert len(keys) == (STEPS if dropout_rate else 1)


@pytest.mark.parametrize(("inner", "prefix"), [(EVERYTHING, ""), (HEAD, "head.")])
def test_the_gradient_is_that_of_second_order_plain_jax(inner, prefix):
    def plain_error(weights, x, y):
        features = jnp.tanh(plain.mlp(weights, "body.", x, jnp.tanh, depth=2))
        return jnp.square(plain.linear(weights, "head", features) - y).mean()

    def plain_task_loss(weights, support, query):
        paths = [path for path in weights if path.startswith(prefix)]
        for _ in range(INNER_STEPS):
            grads = jax.grad(plain_error)(weights, *support)
            weights = weights | {path: weights[path] - INNER_RATE * grads[path] for path in paths}
        return plain_error(weights, *query)

    def plain_loss(weights):
        return jax.vmap(plain_task_loss, in_axes=(None, 0, 0))(weights, *tasks).mean()

    model, tasks = create(0.0), draw_tasks(np.random.default_rng(1))
    *_, grads = step(model, ADAM.init(model), tasks, inner)
    plain.assert_gradients(grads, jax.jit(jax.grad(plain_loss))(plain.weights_of(model)))


def test_a_key_for_each_task_gives_the_gradient_of_a_loop_over_tasks():
    def task_loss(model, support, query, key):
        def seeded_error(model, x, y, key):
            predicted, model = model.apply(x, rng=key)
            return jnp.square(predicted - y).mean(), model

        inner_key, outer_key = jax.random.split(key)
        grads, model = tm.grad(seeded_error, has_aux=True)(model, *support, inner_key)
        model, _ = tm.Optimizer(optax.sgd(INNER_RATE)).init(model).update(grads, model)
        return seeded_error(model, *query, outer_key)[0]

    def loss(model):
        return jax.vmap(task_loss, in_axes=(None, None, None, 0))(model, *task, keys).sum()

    model, keys = create(0.5), jax.random.split(jax.random.key(0), 2)
    task = jax.tree.map(lambda array: array[0], draw_tasks(np.random.default_rng(2)))
    of_one = jax.jit(tm.grad(task_loss))
    first, second = (of_one(model, *task, key).state_dict() for key in keys)
    assert not np.allclose(first["head.kernel"], second["head.kernel"], atol=1e-2)
    expected = {path: np.add(first[path], second[path]) for path in first}
    plain.assert_gradients(jax.jit(tm.grad(loss))(model), expected)
