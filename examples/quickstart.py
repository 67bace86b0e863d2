"""Train a small convolutional network on scikit-learn's 8x8 digits.

The images are the test set of the UCI "Optical Recognition of Handwritten Digits" data, by
E. Alpaydin and C. Kaynak, which ships with scikit-learn.
"""

import jax
import numpy as np
import optax
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import treemod as tm

BATCH = 64


class Block(tm.Module):
    features: int

    def __post_init__(self):
        self.conv = tm.nn.Conv(self.features, (3, 3), use_bias=False)  # init infers the input width
        self.norm = tm.nn.BatchNorm(momentum=0.9)

    def __call__(self, x):
        return jax.nn.relu(self.norm(self.conv(x)))


class CNN(tm.Module):
    classes: int = 10

    def __post_init__(self):
        self.blocks = [Block(16), Block(32)]
        self.pool = tm.nn.MaxPool((2, 2), strides=(2, 2))
        self.flatten = tm.nn.Flatten()
        self.drop = tm.nn.Dropout(0.3)
        self.head = tm.nn.Linear(self.classes)

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(self.drop(self.flatten(self.pool(x))))


def digits():
    """Training images, held-out images, and the labels of each."""
    data = load_digits()
    images = (data.images[..., None] / 16).astype(np.float32)
    return train_test_split(images, data.target, test_size=0.25, random_state=0)


@jax.jit
def step(model, opt, x, y):
    def loss(model):
        logits, model = model.apply(x)  # the new model has the new statistics and dropout key
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), model

    (value, model), grads = tm.value_and_grad(loss, has_aux=True)(model)
    model, opt = opt.update(grads, model)
    return model, opt, value


def train(model, x, y, steps=400):
    opt = tm.Optimizer(optax.adamw(optax.cosine_decay_schedule(5e-3, steps))).init(model)
    rng = np.random.default_rng(0)
    for _ in track(range(steps), "Training"):
        batch = rng.choice(len(x), BATCH, replace=False)
        model, opt, loss = step(model, opt, x[batch], y[batch])
        loss.block_until_ready()  # so that the bar follows the work
    return model


def accuracy(model, x, y):
    logits = jax.jit(lambda model, x: model(x))(model.eval(), x)
    return float((logits.argmax(-1) == y).mean())


def main():
    x_train, x_test, y_train, y_test = digits()
    model = CNN().init(0, x_train[:BATCH])
    print(model.tabulate(x_train[:BATCH]))
    model = train(model, x_train, y_train)
    print(f"Held-out accuracy: {accuracy(model, x_test, y_test):.1%}")


if __name__ == "__main__":
    main()
