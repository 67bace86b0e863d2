import re

import jax
import numpy as np
import pytest

from examples import vae


@pytest.mark.slow
def test_it_beats_independent_pixels_and_compiles_its_step_once(capsys):
    vae.step.clear_cache()
    vae.main(steps=200)
    output = capsys.readouterr().out
    loss, kl = map(float, re.search(r"loss: (.*) nats, of which KL: (.*)", output).groups())

    train, test = vae.digits()
    on = (train.sum(0) + 1) / (len(train) + 2)
    independent = -(test @ np.log(on) + (1 - test) @ np.log(1 - on)).mean()
    assert loss < independent - 4
    assert kl > 2  # the code is in use
    assert vae.step._cache_size() == 1

    picture = output.splitlines()[-8:]
    digits = {tuple(row[left : left + 16] for row in picture) for left in range(0, 80, 16)}
    assert len(digits) == 5


def test_its_loss_is_that_of_numpy_with_fresh_noise():
    train, x = vae.digits()
    model = vae.VAE().init(0, train[: vae.BATCH])

    def mlp(net, h):
        first, second = jax.device_get(net).layers
        return np.maximum(h @ first.kernel + first.bias, 0) @ second.kernel + second.bias

    mean, log_var = np.split(mlp(model.encoder, x), 2, axis=1)
    std = np.exp(log_var / 2)
    noise = np.asarray(jax.random.normal(model.keys.apply()[0], mean.shape))
    logits = mlp(model.decoder, mean + std * noise)
    kl = ((mean**2 + std**2 - 1) / 2 - np.log(std)).sum(1).mean()
    rebuilding = (np.logaddexp(0, logits) - x * logits).sum(1).mean()

    value, after = jax.jit(vae.loss)(model, x)
    np.testing.assert_allclose([value, after.kl], [rebuilding + kl, kl], rtol=1e-5)
    assert float(jax.jit(vae.loss)(after, x)[0]) != float(value)
