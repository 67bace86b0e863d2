"""A mixture of experts on 8x8 digits: train it, see where each image goes, and overrule that.

The images are the test set of the UCI "Optical Recognition of Handwritten Digits" data, by
E. Alpaydin and C. Kaynak, which ships with scikit-learn.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import treemod as tm

EXPERTS = 4
ADAM = optax.adam(1e-2)


class Mixture(tm.Module):
    """Gives each input the output of one expert. All run on every input, for simplicity."""

    imbalance: jax.Array = tm.LossLog.node(0.0)

    def __post_init__(self):
        self.router = tm.nn.Linear(EXPERTS)
        expert = tm.nn.Sequential(
            tm.nn.Linear(32), jax.nn.relu, tm.nn.Dropout(0.1), tm.nn.Linear(10)
        )
        self.experts = tm.nn.Stack(expert, EXPERTS)

    def __call__(self, x):
        gates = jax.nn.softmax(self.router(x))
        chosen = jax.nn.one_hot(gates.argmax(-1), EXPERTS)
        if self.applying:  # the Switch Transformer's loss, which is 1 for an even load
            self.imbalance += EXPERTS * (chosen.mean(0) * gates.mean(0)).sum()
        return jnp.einsum("be,ebc->bc", chosen * gates, self.experts(x))


def loss(model, x, y, balancing):
    logits, model = model.apply(x)
    error = optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
    return error + balancing * model.imbalance, model


@jax.jit
def step(model, opt, x, y, balancing):
    grads, model = tm.grad(loss, has_aux=True)(model, x, y, balancing)
    return opt.update(grads, model)


def train(x, y, balancing, steps):
    model, rng = Mixture().init(0, x), np.random.default_rng(0)
    opt = tm.Optimizer(ADAM).init(model)
    for _ in range(steps):
        batch = rng.choice(len(x), 128)
        model, opt = step(model, opt, x[batch], y[batch], balancing)
    return model.eval()


def routes(model, x, y):
    """For each expert and digit, the share of that digit's images that the expert gets."""
    _, seen = tm.capture(model, "router")(x)
    return share_by_digit(np.arange(EXPERTS)[:, None] == seen["router"][0].argmax(-1)[None], y)


def skills(model, x, y):
    """For each expert and digit, the accuracy when that expert is made to take every image."""

    def is_right(expert):
        forced = tm.intervene(model, {"router": lambda logits, call: logits.at[:, expert].add(100)})
        return forced(x).argmax(-1) == y

    return share_by_digit(jax.vmap(is_right)(jnp.arange(EXPERTS)), y)


def share_by_digit(rows, y):
    return np.stack([np.mean(np.asarray(rows)[:, y == digit], 1) for digit in range(10)], 1)


def draw(panels, file):
    figure = Figure(figsize=(10, 1.8), layout="constrained")
    for axes, (title, shares) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        axes.set(xlabel="digit", ylabel="expert", xticks=range(10), yticks=range(EXPERTS))
        axes.set_title(title, fontsize=10)
    figure.colorbar(image, ax=figure.axes, shrink=0.8, format="{x:.0%}")
    figure.savefig(file)


def main(file="experts.png", steps=600):
    x, y = load_digits(return_X_y=True)
    x_train, x, y_train, y = train_test_split(x.astype("float32") / 16, y, random_state=0)
    print(Mixture().tabulate(x, flops=True))
    panels = {}
    for name, balancing in {"no balancing": 0.0, "balanced": 0.3}.items():
        model = train(x_train, y_train, balancing, steps)
        panels[f"Images routed, {name}"] = shares = routes(model, x, y)
        accuracy = tm.metrics.Accuracy().update(model(x), y).compute()
        print(f"{name}: {accuracy:.1%} right, and one expert gets {shares.mean(1).max():.0%}")
    panels["Accuracy of each expert alone"] = skills(model, x, y)
    draw(panels, file)
    print(f"Drew {file}")
    return panels


if __name__ == "__main__":
    main()
