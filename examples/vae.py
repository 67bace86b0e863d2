"""Train a variational autoencoder on scikit-learn's 8x8 digits, and draw new ones.

The images are the test set of the UCI "Optical Recognition of Handwritten Digits" data, by
E. Alpaydin and C. Kaynak, which ships with scikit-learn.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import treemod as tm

BATCH = 64


class VAE(tm.Module):
    latents: int = 8
    kl: jax.Array = tm.LossLog.node(init=False)

    def __post_init__(self):
        self.encoder = tm.nn.MLP([128, 2 * self.latents])
        self.decoder = tm.nn.MLP([128, 64])
        self.keys = tm.KeySeq()

    def __call__(self, x):
        """The logits of the pixels, rebuilt from a noisy code."""
        mean, log_var = jnp.split(self.encoder(x), 2, axis=-1)
        self.kl = 0.5 * (mean**2 + jnp.exp(log_var) - 1 - log_var).sum(-1).mean()
        noise = jax.random.normal(self.keys(), mean.shape)
        return self.decoder(mean + jnp.exp(log_var / 2) * noise)

    def decode(self, z):
        """The images for some codes. This updates nothing, so it needs no `apply`."""
        return jax.nn.sigmoid(self.decoder(z)).reshape(-1, 8, 8)


def loss(model, x):
    """The negative evidence lower bound, in nats for each image."""
    logits, model = model.apply(x)  # the new model has this call's KL, and the next key
    return optax.sigmoid_binary_cross_entropy(logits, x).sum(-1).mean() + model.kl, model


@jax.jit
def step(model, opt, x):
    (value, model), grads = tm.value_and_grad(loss, has_aux=True)(model, x)
    model, opt = opt.update(grads, model)
    return model, opt, value


def train(model, x, steps):
    opt = tm.Optimizer(optax.adam(optax.cosine_decay_schedule(1e-2, steps))).init(model)
    rng = np.random.default_rng(0)
    for _ in track(range(steps), "Training"):
        model, opt, value = step(model, opt, x[rng.choice(len(x), BATCH, replace=False)])
        value.block_until_ready()  # so that the bar follows the work
    return model


def digits():
    """Training images and held-out images, as rows of pixels that are on or off."""
    return train_test_split((load_digits().data >= 8).astype(np.float32), random_state=0)


def draw(images):
    """Images side by side, as text."""
    shades = np.array(["  ", "░░", "▒▒", "▓▓", "██"])
    pixels = np.hstack(np.asarray(images))
    return "\n".join("".join(row) for row in shades[np.rint(4 * pixels).astype(int)])


def main(steps=1000):
    x_train, x_test = digits()
    model = VAE().init(0, x_train[:BATCH])
    print(model.tabulate(x_train[:BATCH], param_types=False))
    model = train(model, x_train, steps)

    value, model = jax.jit(loss)(model, x_test)
    print(f"Held-out loss: {value:.1f} nats, of which KL: {model.kl:.1f}")
    print("Digits drawn from the prior:")
    print(draw(model.decode(jax.random.normal(jax.random.key(1), (5, model.latents)))))


if __name__ == "__main__":
    main()
