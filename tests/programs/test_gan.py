"""A Wasserstein GAN with spectral norm and a gradient penalty learns a Gaussian."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treemod as tm
from tests.programs import plain
from tests.trees import assert_same
from treemod import nn

pytestmark = pytest.mark.slow

CENTRE, SPREAD = np.float32([[2, -1]]), np.float32([[0.5, 0.25]])
BATCH, STEPS = 64, 600


class Generator(tm.Module):
    def __init__(self):
        self.keys = tm.KeySeq()
        self.body = nn.Sequential(nn.Linear(16), nn.BatchNorm(momentum=0.9), jnp.tanh, nn.Linear(2))

    def __call__(self, count):
        return self.body(jax.random.normal(self.keys(), (count, 4)))


def slopes_by_sum(critic, x):
    def total(x):
        scores, new = critic.apply(x)
        return scores.sum(), new

    return jax.grad(total, has_aux=True)(x)


def slopes_by_example(critic, x):
    def score(row):
        scores, new = critic.apply(row)
        return scores[0], new

    return jax.vmap(jax.grad(score, has_aux=True), out_axes=(0, None))(x)


def slopes_without_the_update(critic, x):
    return jax.vmap(jax.grad(lambda row: critic.apply(row)[0][0]))(x), critic


def slopes_in_eval(critic, x):
    return jax.vmap(jax.grad(lambda row: critic.eval()(row)[0]))(x), critic


def penalty(slopes):
    return 0.1 * jnp.square(jnp.linalg.norm(slopes, axis=-1) - 1).mean()


def critic_loss(critic, real, fake, share, find_slopes):
    on_real, critic = critic.apply(real)
    on_fake, critic = critic.apply(fake)
    slopes, critic = find_slopes(critic, share * real + (1 - share) * fake)
    return on_fake.mean() - on_real.mean() + penalty(slopes), critic


def generator_loss(generator, critic):
    fake, generator = generator.apply(BATCH)
    scores, critic = critic.apply(fake)
    return -scores.mean(), (generator, critic)


@jax.jit
def step(generator, critic, g_opt, c_opt, real, share):
    fake, generator = generator.apply(BATCH)
    grads, critic = tm.grad(critic_loss, has_aux=True)(critic, real, fake, share, slopes_by_example)
    critic, c_opt = c_opt.update(grads, critic)

    grads, (generator, critic) = tm.grad(generator_loss, has_aux=True)(generator, critic)
    generator, g_opt = g_opt.update(grads, generator)
    return generator, critic, g_opt, c_opt


def draw(rng):
    real = CENTRE + SPREAD * rng.normal(size=(BATCH, 2)).astype("float32")
    return real, rng.uniform(size=(BATCH, 1)).astype("float32")


@pytest.fixture(scope="module")
def untrained():
    critic = nn.SpectralNorm(nn.MLP([16, 16, 1], jax.nn.leaky_relu))
    return Generator().init(0, BATCH), critic.init(1, CENTRE)


@pytest.fixture(scope="module")
def trained(untrained):
    generator, critic = untrained
    g_rate = optax.linear_schedule(5e-3, 0, STEPS)
    g_opt = tm.Optimizer(optax.adam(g_rate, b1=0.0)).init(generator)
    c_opt = tm.Optimizer(optax.adam(2e-2, b1=0.0)).init(critic)
    rng = np.random.default_rng(0)
    for _ in range(STEPS):
        generator, critic, g_opt, c_opt = step(generator, critic, g_opt, c_opt, *draw(rng))
    return generator, critic


def test_the_generator_learns_the_gaussian(trained):
    samples, _ = jax.jit(lambda generator: generator.eval().apply(2000))(trained[0])
    np.testing.assert_allclose(np.mean(samples, 0), CENTRE[0], atol=0.3)
    np.testing.assert_allclose(np.std(samples, 0), SPREAD[0], rtol=0.4)


def test_the_generator_keeps_its_statistics_and_both_draws_of_each_step(untrained, trained):
    (old, _), (new, _) = untrained, trained
    drawn = jax.lax.fori_loop(0, 2 * STEPS, lambda _, generator: generator.apply(2)[1], old)
    assert_same(new.rngs(), drawn.rngs())

    dense, norm = new.body[0], new.body[1]  # the noise has a mean of 0 and a variance of 1
    np.testing.assert_allclose(norm.var, np.square(dense.kernel).sum(0), rtol=0.2)


def test_the_power_iteration_follows_the_trained_kernels(untrained, trained):
    before, after = (jax.tree.leaves(critic.states())[0] for _, critic in (untrained, trained))
    assert not np.allclose(before, after, atol=0.05)
    for layer in jax.jit(lambda critic: critic.merged())(trained[1]).layers:
        assert np.linalg.norm(layer.kernel, 2) == pytest.approx(1, abs=0.01)


@pytest.fixture(scope="module")
def settled(untrained):
    """A critic whose power iteration has converged, a batch, and the gradient by exact norms."""

    def loss(weights, real, fake, share):
        weights = {
            path.removeprefix("layer."): w / jnp.linalg.norm(w, 2) if w.ndim == 2 else w
            for path, w in weights.items()
        }
        score = functools.partial(plain.mlp, weights, "", activation=jax.nn.leaky_relu, depth=3)
        slopes = jax.grad(lambda x: score(x).sum())(share * real + (1 - share) * fake)
        return score(fake).mean() - score(real).mean() + penalty(slopes)

    critic = jax.lax.fori_loop(0, 500, lambda _, critic: critic.apply(CENTRE)[1], untrained[1])
    real, share = draw(np.random.default_rng(1))
    batch = real, real[::-1] - CENTRE, share
    return critic, batch, jax.jit(jax.grad(loss))(plain.weights_of(critic), *batch)


@pytest.mark.parametrize(
    "find_slopes", [slopes_by_sum, slopes_by_example, slopes_without_the_update, slopes_in_eval]
)
def test_a_penalized_step_is_that_of_plain_jax(settled, find_slopes):
    critic, batch, expected = settled

    @jax.jit
    def descend(critic):
        grads, new = tm.grad(critic_loss, has_aux=True)(critic, *batch, find_slopes)
        new, _ = tm.Optimizer(optax.sgd(1.0)).init(new).update(grads, new)
        return jax.tree.map(jnp.subtract, critic.parameters(), new.parameters())

    plain.assert_gradients(descend(critic), expected)
