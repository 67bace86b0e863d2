"""A model that only waits for `init` shows nothing alarming."""

import html
import math
import re

import treemod as tm
from tests.summary.models import Block, Tower, around, cells_of, linear, shape
from tests.summary.real_models import MODELS

LAZY = "Not initialized yet: init(key, inputs) will infer the input sizes of"


def shown(model):
    """The words of a bare model's HTML."""
    body = model._repr_html_().partition("</style>")[2]
    return html.unescape(re.sub(r"<[^>]+>", " ", body))


def test_layers_settings_and_one_line():
    model = Tower([Block(8), tm.nn.Linear(2)])
    summary = model.tabulate()
    assert cells_of(summary)[2] == {
        "path": ["blocks.0.dense"],
        "module": ["Linear(features_out=8)"],
    }
    assert summary.partition("┘\n")[2] == f"{LAZY} Linear, BatchNorm."
    assert not summary.complete
    assert summary.rows[2].leaves[0].note == "not built"
    text = shown(model)
    assert text.rstrip().endswith(f"{LAZY} Linear, BatchNorm.")
    assert "(features=8, rate=0.1)" in text
    assert not re.search("not built|at least|Total|Incomplete", text)
    assert "tm-mark" not in model._repr_html_().partition("</style>")[2]


def test_weights_that_are_known_are_shown_without_totals_or_shares():
    text = shown(tm.nn.Sequential(tm.nn.Embed(100, 20), tm.nn.Linear(2)))
    assert "2,000" in text
    assert f"{LAZY} Linear." in text
    assert not re.search("not built|at least|Total|%", text)


def test_it_names_the_lazy_layers_at_any_depth():
    assert Tower([Block(8)]).tabulate(depth=0).endswith(f"{LAZY} Linear, BatchNorm.")


def test_a_block_that_is_partly_known_has_no_subtotal_and_keeps_its_ties():
    layers = tm.nn.Sequential(tm.nn.Embed(10, 4), tm.nn.Embed(10, 4), tm.nn.Linear(2))
    text = shown(tm.nn.Tied(layers, {"1.embedding": "0.embedding"}))
    assert "tied to" in text
    assert "in all" not in text


def test_with_every_shape_known_there_is_nothing_to_infer():
    assert re.search("Total Parameters: +20 .*init will create the weights", shown(linear()))
    assert "Not initialized" not in shown(linear().init(0))


def test_a_bare_model_says_how_to_see_what_is_left_out():
    model = MODELS["gpt2"][0]()
    assert "No column for Rng (try .tabulate(width=math.inf))." in shown(model)
    assert "Rng" in cells_of(model.tabulate(width=math.inf))[0]


def test_a_layer_that_the_inputs_missed_is_still_pointed_out():
    model = around(lambda _, x: x, tm.nn.Linear(3))
    assert "Incomplete: layer.kernel" in model.tabulate(shape(2, 4))
    ready = tm.nn.Sequential(linear(), model).init(0, shape(2, 4))
    assert "Incomplete: 1.layer.kernel" in shown(ready)
