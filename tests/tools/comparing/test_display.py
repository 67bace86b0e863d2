"""A comparison in a terminal and in a notebook."""

import io

import jax.numpy as jnp
import numpy as np
from rich.console import Console

import treemod as tm

X = np.float32([[1, 2]])


def compared(ours, theirs):
    return tm.compare(tm.nn.Sequential(**ours).eval(), tm.nn.Sequential(**theirs).eval(), X)


def test_the_text():
    ours = {"a": jnp.negative, "b": jnp.abs, "c": jnp.positive}
    assert str(compared(ours, {"a": jnp.negative, "b": jnp.square})).splitlines() == [
        "First difference: b (function).",
        "Its first input agrees: check its weights, its settings and its code.",
        "",
        "path  module      output         result              difference",
        "─" * 63,
        "a     function    float32[1, 2]  agrees                       0",
        "b     function    float32[1, 2]  differs, at [0, 1]     2.0e+00",
        "*     Sequential  float32[1, 2]  differs, at [0, 1]     2.0e+00",
        "─" * 63,
        "rtol: 1.0e-04.",
        "Unmatched in our model (1): c.",
    ]


def test_a_deep_model_shows_the_rows_around_the_first_difference():
    ours = {f"f{index}": jnp.negative for index in range(100)}
    result = compared(ours, ours | {"f50": jnp.square})
    lines = str(result).splitlines()
    assert len(result.rows) == 101 and len(lines) < 25
    shown = [line.split()[0] for line in lines if line.startswith("f")]
    assert shown == ["f0", *(f"f{index}" for index in range(46, 55)), "f98", "f99"]
    assert [line.split() for line in lines if "more" in line] == [
        ["(45", "more)", "agree"],
        ["(43", "more)", "43", "differ"],
    ]


def test_names_stay_text():
    name = "<script>[bold]\x1b$x$"
    result = compared({name: jnp.abs, f"{name}2": jnp.abs}, {name: jnp.square})
    console = Console(file=io.StringIO(), width=60)
    console.print(result)
    for text in str(result), console.file.getvalue():
        assert text.count(r"<script>[bold]\x1b$x$") == 3
    assert max(map(len, console.file.getvalue().splitlines())) <= 60
    html = result._repr_html_()
    assert "<script>" not in html and html.count("&lt;script&gt;") == 3
