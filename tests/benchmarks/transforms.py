"""What `tm.scan`, `tm.vmap` and `nn.Stack` cost in a compiled training step."""

import jax
import jax.numpy as jnp

import treemod as tm
from tests.benchmarks.dispatch import stepper
from tests.benchmarks.measure import race
from tests.benchmarks.report import Result

WIDTH, STEPS, BATCH, EXPERTS = 128, 32, 32, 8
XS = jax.random.normal(jax.random.key(0), (STEPS, BATCH, WIDTH))


class Cell(tm.Module):
    activity: jax.Array = tm.LossLog.node(0.0)

    def __post_init__(self):
        self.dense, self.dropout = tm.nn.Linear(WIDTH), tm.nn.Dropout(0.1)

    def __call__(self, h, x):
        h = jnp.tanh(self.dense(h + x))
        self.activity += jnp.square(h).mean()
        return h, self.dropout(h)


def plain_cell(weights, key, h, x):
    """The new key and carry, the output, and the activity."""
    h = jnp.tanh((h + x) @ weights[0] + weights[1])
    key, now = jax.random.split(key)
    y = jnp.where(jax.random.bernoulli(now, 0.9, h.shape), h / 0.9, 0)
    return key, h, y, jnp.square(h).mean()


def scanned(cell, xs):
    return tm.scan(cell, jnp.zeros_like(xs[0]), xs)[1]


def plain_scanned(weights, key, xs):
    def body(carry, x):
        key, h, y, activity = plain_cell(weights, *carry[:2], x)
        return (key, h, carry[2] + activity), y

    (key, _, activity), ys = jax.lax.scan(body, (key, jnp.zeros_like(xs[0]), 0.0), xs)
    return key, ys, activity


def mapped(cell, xs):
    return tm.vmap(cell)(xs, xs)[1]


def plain_mapped(weights, key, xs):
    keys = jax.random.split(key, len(xs) + 1)
    _, _, ys, activity = jax.vmap(plain_cell, (None, 0, 0, 0))(weights, keys[1:], xs, xs)
    return keys[0], ys, activity.sum()


def stacked(stack, xs):
    return stack(*[xs[:4].reshape(-1, WIDTH)] * 2)[1]


def plain_stacked(weights, keys, xs):
    x = xs[:4].reshape(-1, WIDTH)
    keys, _, ys, activity = jax.vmap(plain_cell, (0, 0, None, None))(weights, keys, x, x)
    return keys, ys, activity.sum()


def steps(model, method, plain):
    """The same step of gradient descent, as two functions from a state to the next and the loss."""

    def ours(model, xs):
        def loss(model):
            ys, model = model.apply(xs, call_method=method)
            return jnp.square(ys).mean() + sum(map(jnp.sum, jax.tree.leaves(model.logs()))), model

        (value, model), grads = tm.value_and_grad(loss, has_aux=True)(model)
        return model.merge(descend(model.parameters(), grads)), value

    def theirs(state, xs):
        def loss(weights):
            key, ys, activity = plain(weights, state[1], xs)
            return jnp.square(ys).mean() + activity, (key, activity)

        (value, rest), grads = jax.value_and_grad(loss, has_aux=True)(state[0])
        return (descend(state[0], grads), *rest), value

    model = model.init(0, XS, method)
    copy = model.copy()
    state = jax.tree.leaves(copy.parameters()), *jax.tree.leaves(copy.rngs()), jnp.zeros(())
    return {"treemod": (ours, model), "plain JAX": (theirs, state)}


def descend(weights, grads):
    return jax.tree.map(lambda weight, grad: weight - 0.01 * grad, weights, grads)


def run():
    works = {
        "`tm.scan`": (Cell(), scanned, plain_scanned),
        "`tm.vmap`": (Cell(), mapped, plain_mapped),
        "`nn.Stack`": (tm.nn.Stack(Cell(), EXPERTS), stacked, plain_stacked),
    }
    for name, work in works.items():
        contenders, values = {}, []
        for who, (step, state) in steps(*work).items():
            with jax.default_matmul_precision("highest"):
                values.append(jax.jit(step)(state, XS)[1])
            donating = jax.jit(step, donate_argnums=0)
            contenders[who] = stepper(lambda state, f=donating: f(state, XS), state)
        assert jnp.allclose(*values, rtol=1e-4), "the two steps should compute the same"
        costs = race(contenders, rounds=600)
        yield Result(f"a compiled step through {name}", costs, "plain JAX", 1.03)
