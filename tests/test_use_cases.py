"""Whole programs, written as a user would: a GAN, and an ensemble with averaged weights."""

import jax
import numpy as np
import optax
import pytest

import treemod as tm
from treemod import nn

CENTRE, SPREAD, NOISE = np.float32([[2, -1]]), 0.5, (64, 2)
MEMBERS, STEPS, RATE = 3, 40, 0.2
SGD = tm.Optimizer(optax.sgd(0.2, momentum=0.9))

X = np.random.default_rng(0).normal(size=NOISE).astype(np.float32)
Y = (X[:, 0] * X[:, 1] > 0).astype(np.int32)


def generator_loss(generator, critic, z):
    fake, generator = generator.apply(z)
    score, critic = critic.apply(fake)
    return jax.nn.softplus(-score).mean(), (generator, critic, fake)


def critic_loss(critic, real, fake):
    on_real, critic = critic.apply(real)
    on_fake, critic = critic.apply(fake)
    return (jax.nn.softplus(-on_real) + jax.nn.softplus(on_fake)).mean(), critic


@pytest.mark.slow
def test_a_gan_with_two_optimizers_learns_a_gaussian():
    @jax.jit
    def step(generator, critic, g_opt, c_opt, z, real):
        grads, (generator, critic, fake) = tm.grad(generator_loss, has_aux=True)(
            generator, critic, z
        )
        generator, g_opt = g_opt.update(grads, generator)
        grads, critic = tm.grad(critic_loss, has_aux=True)(critic, real, fake)
        critic, c_opt = c_opt.update(grads, critic)
        return generator, critic, g_opt, c_opt

    generator = nn.Sequential(nn.Linear(16), nn.BatchNorm(), jax.nn.relu, nn.Linear(2)).init(0, X)
    critic = nn.Sequential(nn.Linear(16), jax.nn.relu, nn.Dropout(0.1), nn.Linear(1)).init(1, X)
    slow, fast = (optax.adam(optax.linear_schedule(r, 0.0, 500), b1=0.5) for r in (4e-3, 4e-2))
    state = generator, critic, tm.Optimizer(slow).init(generator), tm.Optimizer(fast).init(critic)
    for z, noise in np.random.default_rng(1).normal(size=(500, 2, *NOISE)).astype(np.float32):
        state = step(*state, z, CENTRE + SPREAD * noise)

    samples = np.asarray(jax.jit(state[0].eval())(X))  # by the running statistics
    np.testing.assert_allclose(samples.mean(0), CENTRE[0], atol=0.15)
    np.testing.assert_allclose(samples.std(0), SPREAD, atol=0.15)
    assert step._cache_size() == 1


def create(seed):
    layers = nn.Linear(16), nn.BatchNorm(momentum=0.8), jax.nn.relu, nn.Dropout(0.1), nn.Linear(2)
    return nn.Sequential(*layers).init(seed, X)


def member_loss(model):
    logits, model = model.apply(X)
    return optax.softmax_cross_entropy_with_integer_labels(logits, Y).mean(), model


@jax.jit
@jax.vmap
def ensemble_step(model, opt, average):
    grads, model = tm.grad(member_loss, has_aux=True)(model)
    model, opt = opt.update(grads, model)
    return model, opt, optax.incremental_update(model.parameters(), average, RATE)


def predict(ensemble, x):
    return jax.vmap(lambda member: jax.nn.softmax(member(x)))(ensemble).mean(0)


def train_ensemble(seeds):
    """The ensemble, its optimizer and its average, at the start and after each step."""
    ensemble = jax.vmap(create)(np.array(seeds))
    states = [(ensemble, jax.vmap(SGD.init)(ensemble), ensemble.parameters())]
    for _ in range(STEPS):
        states.append(ensemble_step(*states[-1]))
    return states


@pytest.fixture(scope="module")
def history():
    return train_ensemble(range(MEMBERS))


@pytest.fixture(scope="module")
def averaged(history):
    ensemble, _, average = history[-1]
    return ensemble.merge(average).eval()


def test_a_member_depends_on_its_own_seed_alone(history):
    kernels = np.asarray(history[-1][0][0].kernel)
    others = np.asarray(train_ensemble([1, 7, 8])[-1][0][0].kernel)
    np.testing.assert_allclose(others[0], kernels[1], atol=1e-5)
    assert not np.allclose(kernels[0], kernels[1], atol=0.1)
    assert ensemble_step._cache_size() == 1


def test_the_average_is_that_of_numpy(history, averaged):
    expected, *kernels = (np.asarray(ensemble[0].kernel) for ensemble, _, _ in history)
    for kernel in kernels:
        expected = (1 - RATE) * expected + RATE * kernel
    np.testing.assert_allclose(averaged[0].kernel, expected, atol=1e-5)
    np.testing.assert_array_equal(averaged[1].mean, history[-1][0][1].mean)


def test_the_averaged_ensemble_classifies_well(averaged):
    assert (np.asarray(jax.jit(predict)(averaged, X)).argmax(-1) == Y).mean() > 0.9


def test_the_summary_counts_every_member(averaged):
    summary = averaged.tabulate(X, call_method=predict, flops=True)
    assert summary.total_parameters == MEMBERS * (3 * 16 + 2 * 16 + 17 * 2)
    assert summary.total_flops == MEMBERS * len(X) * 2 * (2 * 16 + 16 * 2)


def test_the_ensemble_loads_into_shapes(averaged, tmp_path):
    tm.save(averaged, tmp_path / "ensemble.safetensors")
    like = jax.eval_shape(jax.vmap(create), np.arange(MEMBERS)).eval()
    loaded = tm.load(like, tmp_path / "ensemble.safetensors")
    assert tm.diff(loaded, averaged) == []
    np.testing.assert_array_equal(jax.jit(predict)(loaded, X), jax.jit(predict)(averaged, X))
