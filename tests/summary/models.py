"""Small models for the summary tests. Most are never initialized, so nothing is compiled."""

import jax
import jax.numpy as jnp
import numpy as np

import treemod as tm


def shape(*sizes, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(sizes, dtype)


def rows_of(summary):
    return {row.path: row for row in summary.rows}


def cells_of(summary):
    """Each row of a boxed text table as {header: the lines of its cell}."""
    blocks = [[]]
    for line in summary.splitlines()[1:]:
        if line.startswith("│"):
            blocks[-1].append([cell.strip() for cell in line.split("│")[1:-1]])
        else:
            blocks.append([])
    (headers,), *rows = filter(None, blocks)
    columns = ([list(filter(None, cell)) for cell in zip(*row, strict=True)] for row in rows)
    return [dict(zip(headers, row, strict=True)) for row in columns]


def paths_shown(summary):
    return [row["path"][0] for row in cells_of(summary)]


def linear(features_in=4, features_out=4, **options):
    return tm.nn.Linear(features_out, features_in=features_in, **options)


def around(how, layer=None):
    """A module whose call is `how(its one layer, *inputs)`."""

    class Around(tm.Module):
        def __post_init__(self):
            self.layer = linear() if layer is None else layer

        def __call__(self, *args, **kwargs):
            return how(self.layer, *args, **kwargs)

    return Around()


class Block(tm.Module):
    features: int
    rate: float = 0.1

    def __post_init__(self):
        self.dense = tm.nn.Linear(self.features)
        self.norm = tm.nn.BatchNorm()
        self.drop = tm.nn.Dropout(self.rate)

    def __call__(self, x):
        return self.drop(jax.nn.relu(self.norm(self.dense(x))))


class Tower(tm.Module):
    blocks: list

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Gain(tm.Module):
    gain: jax.Array = tm.Parameter.node()

    def __call__(self, x):
        return x * self.gain


def nested(levels):
    model = linear()
    for _ in range(levels):
        model = tm.nn.Sequential(inner=model)
    return model


HOSTILE = ["[/x]", "[bold]hi", "<script>alert(1)</script>", "a|b", "层", "*a* `b` $c$ &amp; \\"]


def hostile():
    layers = [linear(name=name) for name in HOSTILE]
    return tm.nn.Sequential(*layers, **{"<img src=x onerror=alert(1)>": around(lambda f, x: f(x))})


def assert_like_numpy(stats, array, exact_bins=True):
    array = np.asarray(array)
    array = abs(array.astype("complex128")) if array.dtype.kind == "c" else array.astype("float64")
    good = array[np.isfinite(array)]
    found = stats.mean, stats.std, stats.min, stats.max, stats.norm
    wanted = good.mean(), good.std(), good.min(), good.max(), np.linalg.norm(array.ravel())
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-7 * abs(good).max())
    assert (stats.non_finite, sum(stats.histogram)) == (array.size - good.size, good.size)
    np.testing.assert_allclose(stats.zeros, (array == 0).mean())
    if exact_bins and good.min() < good.max():  # but for a value on the edge of two bins
        bins = np.histogram(good, 9)[0]
        assert abs(np.cumsum(stats.histogram) - np.cumsum(bins)).max() <= 1 + good.size / 1e4
