"""A diffusion model trains in mixed precision, and its moving average samples two clusters."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import treemod as tm
from tests.programs import plain
from tests.trees import assert_same, values
from treemod import nn

pytestmark = pytest.mark.slow

LEVELS, WIDTH, GROUPS, BATCH, STEPS = 16, 32, 4, 64, 400
BETAS = np.linspace(0.01, 0.5, LEVELS, dtype="float32")
SIGNAL = np.cumprod(1 - BETAS)
CENTRES = np.float32([[1, -1], [-1, 1]])
DATA = np.tile(CENTRES, (BATCH // 2, 1))


class Denoiser(tm.Module):
    def __init__(self):
        self.level = nn.Embed(LEVELS, WIDTH)
        self.stem, self.hidden, self.head = nn.Linear(WIDTH), nn.Linear(WIDTH), nn.Linear(2)
        self.norm, self.dropout = nn.GroupNorm(GROUPS), nn.Dropout(0.1)

    def __call__(self, x, level):
        h = self.stem(x) + self.level(level)
        return self.head(jax.nn.silu(h + self.hidden(self.dropout(jax.nn.silu(self.norm(h))))))


class Diffusion(tm.Module):
    signal: jax.Array = tm.Constant.node()

    def __init__(self):
        self.signal = SIGNAL
        self.denoiser, self.keys = Denoiser(), tm.KeySeq()

    def __call__(self, clean):
        level = jax.random.randint(self.keys(), (len(clean),), 0, LEVELS)
        noise = jax.random.normal(self.keys(), clean.shape)
        signal = self.signal[level][:, None]
        predicted = self.denoiser(jnp.sqrt(signal) * clean + jnp.sqrt(1 - signal) * noise, level)
        return jnp.square(predicted.astype("float32") - noise).mean()


@jax.jit
def step(model, average, opt, clean, decay):
    (value, model), grads = tm.value_and_grad(lambda m: m.apply(clean), has_aux=True)(model)
    model, opt = opt.update(grads, model)
    return model, tm.moving_average(average, model, decay), opt, value


@jax.jit
def sample(model, noises):
    def denoise(x, inputs):
        level, beta, noise = inputs
        predicted = model.denoiser(x, jnp.full(len(x), level)).astype("float32")
        x = (x - beta / jnp.sqrt(1 - model.signal[level]) * predicted) / jnp.sqrt(1 - beta)
        return x + (level > 0) * jnp.sqrt(beta) * noise, None

    return jax.lax.scan(denoise, noises[0], (jnp.arange(LEVELS), BETAS, noises[1:]), reverse=True)[
        0
    ]


def decay_at(index):
    return min(0.98, (1 + index) / (10 + index))


@pytest.fixture(scope="module")
def history():
    """The model and its average before and after each step, and the losses."""
    model = Diffusion().init(0, DATA).setup_mixed_precision(True)
    average = model.copy().eval()
    opt = tm.Optimizer(optax.adamw(2e-2)).init(model)
    models, averages, losses = [model], [average], []
    for index in range(STEPS):
        model, average, opt, value = step(model, average, opt, DATA, decay_at(index))
        models.append(model)
        averages.append(average)
        losses.append(float(value))
    return models, averages, losses


def test_the_loss_falls(history):
    _, _, losses = history
    assert np.mean(losses[-50:]) < losses[0] / 4


def test_the_average_samples_both_clusters(history):
    _, averages, _ = history
    noises = np.random.default_rng(0).normal(size=(LEVELS + 1, 256, 2)).astype("float32")
    distances = np.linalg.norm(np.asarray(sample(averages[-1], noises))[:, None] - CENTRES, axis=-1)
    assert np.median(distances.min(1)) < 0.25
    assert 0.3 < distances.argmin(1).mean() < 0.7


def test_the_average_is_that_of_numpy(history):
    models, averages, _ = history
    expected = plain.weights_of(models[0])
    for index, model in enumerate(models[1:]):
        decay, live = decay_at(index), model.state_dict()
        expected = {
            p: decay * values(w) + (1 - decay) * values(live[p]) for p, w in expected.items()
        }
    for path, weight in plain.weights_of(averages[-1]).items():
        assert weight.dtype == "float32"
        np.testing.assert_allclose(weight, expected[path], atol=1e-4)


def test_each_step_has_new_keys_and_the_average_keeps_its_own(history):
    models, averages, _ = history
    keys = [values(key).tobytes() for model in models for key in jax.tree.leaves(model.rngs())]
    assert len(set(keys)) == 2 * len(models)
    assert_same(averages[-1].rngs(), averages[0].rngs())


def test_a_key_from_the_caller_decides_the_noise(history):
    models, _, _ = history
    loss = jax.jit(lambda model, seed: model.apply(DATA, rng=jax.random.key(seed))[0])
    model = models[-1]
    assert loss(model, 0) == loss(model.merge(models[0].rngs()), 0) != loss(model, 1)


def test_the_mixed_gradient_is_near_that_of_plain_float32(history):
    models, _, _ = history
    x, noise = np.random.default_rng(1).normal(size=(2, BATCH, 2)).astype("float32")
    level = np.arange(BATCH) % LEVELS

    def loss(model):
        predicted = model.denoiser(x, level)
        assert predicted.dtype == "bfloat16"
        return jnp.square(predicted.astype("float32") - noise).mean()

    def plain_loss(weights):
        w = {path.removeprefix("denoiser."): weight for path, weight in weights.items()}
        h = plain.linear(w, "stem", x) + w["level.embedding"][level]
        normed = jax.nn.standardize(h.reshape(BATCH, GROUPS, -1), epsilon=1e-6).reshape(h.shape)
        normed = normed * w["norm.scale"][None] + w["norm.bias"][None]
        h = jax.nn.silu(h + plain.linear(w, "hidden", jax.nn.silu(normed)))
        return jnp.square(plain.linear(w, "head", h) - noise).mean()

    expected = jax.jit(jax.grad(plain_loss))(plain.weights_of(models[0]))
    plain.assert_gradients(jax.jit(tm.grad(loss))(models[0].eval()), expected, 0.03)
