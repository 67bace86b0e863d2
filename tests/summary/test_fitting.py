"""A table fits its width, is tightened only as far as needed, and loses no name, shape or count."""

import math
import re

import jax.numpy as jnp
import numpy as np
import pytest
from rich.cells import cell_len

import treemod as tm
from tests.summary.models import Block, Tower, around, linear, shape
from tests.summary.real_models import MODELS, golden_file, summary_of

X = shape(2, 4)


def widest(text):
    return max(map(cell_len, text.splitlines()))


def is_table(text):
    return re.match(r"(┌.*\n│ )?path\b", text) is not None


def assert_whole(summary):
    """Every name, shape and parameter count of the rows is in the text, unbroken."""
    words = set(re.findall(r"\[[\d,]*\]|\d[\d,]*\d(?![\w.])|\w+", summary.replace(", ", ",")))
    for row in summary.rows:
        assert row.module in words
        assert row.path.rpartition(".")[2] in {*words, "*"} or row.path[-1].isdigit()
        assert not row.parameters or f"{row.parameters:,}" in summary
        assert {leaf.name for leaf in row.leaves} <= words
        shapes = [leaf.shape for leaf in row.leaves]
        shapes += [each for call in row.calls for each in call.output_shapes]
        assert {f"[{','.join(map(str, each))}]" for each in shapes} <= words


@pytest.mark.parametrize("flops", [False, True])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_real_models(name, flops):
    summary = summary_of(name, flops)
    assert is_table(summary)
    assert widest(summary) <= 100
    assert len(summary.splitlines()) <= 200
    assert_whole(summary)
    assert summary + "\n" == golden_file(name, flops).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_real_models_are_tables_in_a_terminal_of_80_columns(name):
    model, inputs = MODELS[name]
    summary = model().tabulate(inputs, flops=True, width=80)
    assert is_table(summary)
    assert widest(summary) <= 80
    assert_whole(summary)


@pytest.fixture(scope="module")
def busy():
    """A function of the width, for a model with every column of the plain table."""
    blocks = Tower([Block(1024), Block(1024), Block(1024)])
    model = tm.nn.Sequential(embed=tm.nn.Embed(10, 1024), encoder=blocks, head=tm.nn.Linear(2))
    tokens = np.zeros((2, 3), "int32")
    model = model.init(0, tokens)
    return lambda width: model.tabulate(tokens, flops=True, width=width)


@pytest.mark.slow
def test_at_every_width_it_fits_and_only_the_text_changes(busy):
    full, signs = busy(math.inf), []
    for width in range(widest(full), 19, -4):
        summary = busy(width)
        assert widest(summary) <= width
        assert_whole(summary)
        assert (summary.rows, summary.to_markdown()) == (full.rows, full.to_markdown())
        assert summary.to_records() == full.to_records()
        if is_table(summary):
            header = summary.partition("\n")[0]
            present = [
                "┌",
                "float32[",
                "i32[",
                "Arrays are",
                "encoder.blocks.0.dense",
                "12,582,912",
            ]
            signs.append([each in summary for each in present] + ["No column" in summary, header])
    assert busy(widest(full)) == full
    assert signs[0][:-1] == [True, True, False, False, True, True, False]
    assert signs[-1][:-1] == [False, False, True, True, False, False, True]
    assert signs[-1][-1].split("  ")[0] == "path, module"
    assert len({tuple(each[:-1]) for each in signs}) >= 6  # it did not all happen at once


def test_what_is_left_out_is_named_and_counted(busy):
    summary = " ".join(busy(88).split())
    assert "No column for BatchStat, Rng, output bytes (try width=math.inf)." in summary
    assert "with BatchStat: 6,144 (24.6 kB), Rng: 3 (24 B)" in summary
    assert f"Forward FLOPs: {2 * 6 * 1024 * (3 * 1024 + 2):,}" in summary


def test_the_list_is_the_last_resort_and_keeps_numbers_and_shapes_whole():
    names = ["a_rather_long_encoder_name", "multi_head_attention_block", "output_projection_layer"]
    model = linear(12288, 49152)
    for name in reversed(names):
        model = tm.nn.Sequential(**{name: model})
    assert is_table(model.tabulate(shape(32, 2048, 12288), width=80))
    for width in (40, 24, 1):
        summary = model.tabulate(shape(32, 2048, 12288), width=width)
        assert widest(summary) <= max(width, 24)
        assert ".".join(names) in "".join(summary.split())
        for whole in ["[12288, 49152]", "[32, 2048, 49152]", "604,028,928", "2.4 GB"]:
            assert whole in summary


def test_parameters_of_a_users_kind_are_always_counted():
    class Adapter(tm.Parameter):
        pass

    class Adapted(tm.Module):
        weight: object = tm.Parameter.node()
        extra: object = Adapter.node()
        mean: object = tm.BatchStat.node()

    summary = Adapted(shape(1000), shape(200), shape(30)).tabulate(width=47)
    assert summary.splitlines()[2].split()[-1] == "1,200"
    assert "extra [200] Adapter" in summary


def test_only_the_usual_dtype_goes_unsaid():
    dtypes = ["bfloat16", "bfloat16", "float32", "uint8", "complex64", "bool", jnp.float8_e4m3fn]
    inputs = *(shape(n, dtype=dtype) for n, dtype in enumerate(dtypes)), "bfloat16[2, 3]"
    summary = tm.nn.Lambda(lambda *xs: xs[0]).tabulate(inputs, width=45)
    seen = [line.split("  ")[-1].strip() for line in summary.splitlines()[2:10]]
    short = ["[0]", "[1]", "f32[2]", "u8[3]", "c64[4]", "bool[5]", "f8_e4m3fn[6]"]
    assert seen == [*short, "'bfloat16[2, 3]'"]
    assert "Arrays are bfloat16 unless marked." in summary


@pytest.mark.parametrize("value", ["/" + "7" * 150, [77777] * 16, type("T7" * 60, (), {})])
def test_a_long_value_is_wrapped_rather_than_the_table_lost(value):
    summary = around(lambda layer, x, value: layer(x)).tabulate((X, value), flops=True)
    assert is_table(summary) and widest(summary) <= 100
    assert summary.count("7") >= getattr(value, "__name__", str(value)).count("7")


def test_a_long_setting_is_wrapped():
    summary = tm.nn.MLP([1024] * 16).tabulate(X, signature=True, flops=True)
    assert is_table(summary) and widest(summary) <= 100
    assert_whole(summary)


def test_nothing_else_is_taken_for_an_array():
    class Queue:
        def __repr__(self):
            return "Queue(items[0], items[1, 2], items[3])"

    first = tm.nn.Lambda(lambda x, *_: x)
    summary = first.tabulate((shape(4), Queue()), width=60)
    assert "items[1, 2]" in summary
    assert "Arrays are float32" in summary
    summary = first.tabulate((shape(4), [4]), width=40)
    assert sorted(re.findall(r"\w*\[4\]", summary)) == ["[4]", "f32[4]", "f32[4]"]


def test_a_run_names_its_end_unless_its_length_tells_it():
    names = ["fc1", "fc2", "fc3", "out1", "out5"]
    model = tm.nn.Sequential(inner=tm.nn.Sequential(**{name: linear() for name in names}))
    paths = [line[:11].strip() for line in model.tabulate(X, width=66).splitlines()[2:8]]
    assert paths == ["*", "inner", "fc1 \xd73", "", "out1 \xd72", "to out5"]


def test_the_table_so_far_fits():
    model = tm.nn.Sequential(encoder=Tower([Block(512)]), head=linear(256, 10))
    with pytest.raises(ValueError, match="expected 256") as caught:
        model.tabulate(shape(32, 128, 512))
    (note,) = (note for note in caught.value.__notes__ if note.startswith("The table so far"))
    table = note.partition("\n")[2]
    assert widest(table) <= 100
    assert "raised" in table
    assert "f32[32,128,512]" in table
