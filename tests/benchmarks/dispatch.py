"""What a model costs under `jit`."""

import functools

import jax
import jax.numpy as jnp
import optax

import treemod as tm
from tests.benchmarks import towers
from tests.benchmarks.measure import has_nnx, race
from tests.benchmarks.report import Result


def run():
    x = towers.inputs()
    tower = towers.Tower().init(0, x)
    models = {
        "treemod": tower,
        "a nested dict": towers.as_dict(tower.copy()),
        "Equinox": towers.EquinoxTower(),
    }
    if has_nnx():
        models["Flax NNX"] = towers.flax_tower()

    # The computation is as small as can be, so that dispatch is all that is measured.
    def taking(model):
        f = jax.jit(lambda model, x: x + jax.tree.leaves(model)[0].sum())
        return lambda: f(model, x).block_until_ready()

    def returning(model):
        f = jax.jit(lambda m: (jax.tree.map(lambda w: w + 1, m), jnp.ones(())), donate_argnums=0)
        return stepper(f, model)

    costs = race({name: taking(model) for name, model in models.items()}, rounds=25, calls=40)
    yield Result("a jitted call taking 512 arrays in 321 modules", costs, "a nested dict", 1.15)
    costs = race({name: returning(model) for name, model in models.items()}, rounds=25, calls=10)
    yield Result("the same, also returning the model, donated", costs, "a nested dict", 1.3)
    yield Result("a compiled training step", training_steps(), "plain JAX", 1.03)


def stepper(f, state):
    """Calls `f`, which gives a new state and a value to wait for, on its own last state."""

    def step():
        nonlocal state
        state, value = f(state)
        value.block_until_ready()

    return step


def training_steps():
    """A 784-256-256-10 perceptron with AdamW, on batches of 128."""
    x = jax.random.normal(jax.random.key(0), (128, 784))
    y = jnp.arange(128) % 10
    tx = optax.adamw(1e-3)
    model = tm.nn.MLP([256, 256, 10]).init(0, x)
    weights = list(model.copy().state_dict().values())

    def error(logits, y):
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def ours(state, x, y):
        def loss(model):
            logits, model = model.apply(x)
            return error(logits, y), model

        model, opt = state
        (value, model), grads = tm.value_and_grad(loss, has_aux=True)(model)
        return opt.update(grads, model), value

    def plain(state, x, y):
        def loss(w):
            hidden = jax.nn.relu(jax.nn.relu(x @ w[0] + w[1]) @ w[2] + w[3])
            return error(hidden @ w[4] + w[5], y)

        weights, opt = state
        value, grads = jax.value_and_grad(loss)(weights)
        updates, opt = tx.update(grads, opt, weights)
        return (optax.apply_updates(weights, updates), opt), value

    def on_batch(step):
        return functools.partial(jax.jit(step, donate_argnums=0), x=x, y=y)

    steps = {
        "treemod": stepper(on_batch(ours), (model, tm.Optimizer(tx).init(model))),
        "plain JAX": stepper(on_batch(plain), (weights, tx.init(weights))),
    }
    return race(steps, rounds=1500)
