import re

import jax
import jax.numpy as jnp
import numpy as np

import treemod as tm
from examples import vae


def test_it_beats_independent_pixels_and_compiles_its_step_once(capsys):
    vae.step.clear_cache()
    vae.main(steps=300)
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


def test_its_loss_and_gradients_are_those_of_plain_jax():
    x = vae.digits()[0][: vae.BATCH]
    model = vae.VAE().init(0, x)
    noise = jax.random.normal(model.keys.apply()[0], (len(x), 8))

    def plain(weights):
        def mlp(name, h):
            h = h @ weights[f"{name}.layers.0.kernel"] + weights[f"{name}.layers.0.bias"][None]
            h = jnp.maximum(h, 0) @ weights[f"{name}.layers.1.kernel"]
            return h + weights[f"{name}.layers.1.bias"][None]

        code = mlp("encoder", x)
        mean, std = code[:, :8], jnp.exp(code[:, 8:] / 2)
        logits = mlp("decoder", mean + std * noise)
        kl = (mean**2 + std**2 - 1) / 2 - jnp.log(std)
        return (jnp.logaddexp(0, logits).sum() - (x * logits).sum() + kl.sum()) / len(x)

    expected, expected_grads = jax.jit(jax.value_and_grad(plain))(model.parameters().state_dict())
    both = jax.jit(tm.value_and_grad(vae.loss, has_aux=True))
    (value, after), grads = both(model, x)
    np.testing.assert_allclose(value, expected, rtol=1e-5)
    for path, grad in expected_grads.items():
        np.testing.assert_allclose(grads.state_dict()[path], grad, atol=1e-5)
    assert both(after, x)[0][0] != value  # fresh noise
