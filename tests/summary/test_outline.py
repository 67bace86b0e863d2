"""`repr`, and the hooks of IPython and treescope."""

import jax
import pytest

import treemod as tm
from tests.summary.models import Gain, Tower, linear, shape


@pytest.fixture(scope="module")
def ready():
    return Tower([linear(), linear(), jax.nn.relu, linear(4, 2, name="head")]).init(0)


def test_repr_is_compact(ready):
    assert repr(ready.eval().freeze("blocks.3.bias")) == (
        """\
Tower(
  training=False,
  blocks=[
    2 \xd7 Linear(features_out=4, features_in=4, kernel=float32[4, 4], bias=float32[4]),
    relu,
    Linear(
      features_out=2, features_in=4, name='head', frozen=['bias'],
      kernel=float32[4, 2], bias=float32[2],
    ),
  ],
)"""
    )


def test_repr_of_an_uninitialized_chain():
    model = tm.nn.Sequential(tm.nn.Linear(3), jax.nn.relu, tm.nn.Linear(2, use_bias=False))
    assert repr(model.to("bf16")) == (
        """\
Sequential(
  dtype=bfloat16, initialized=False,
  0=Linear(features_out=3),
  1=relu,
  2=Linear(features_out=2, use_bias=False, bias=None),
)"""
    )


@pytest.mark.parametrize(("leaf", "text"), [(None, "None"), ("x", "'x'"), (0, "0"), ((), "()")])
def test_repr_with_any_leaves(ready, leaf, text):
    mapped = jax.tree.map(lambda _: leaf, ready)
    assert f"kernel={text}" in repr(mapped)
    assert "<table" in mapped._repr_html_()


def test_repr_under_a_trace(ready):
    seen = []
    jax.eval_shape(lambda model: seen.append(repr(model)), ready)
    assert seen == [repr(ready)]


def test_fields_can_be_hidden():
    class Quiet(tm.Module):
        shown: int
        token: str = tm.static(repr=False)
        table: jax.Array = tm.Buffer.node(repr=False)

    model = Quiet(1, "hush", shape(3))
    assert repr(model) == "Quiet(shown=1, initialized=False)"
    assert "hush" not in model.tabulate(signature=True)


def test_a_child_may_have_its_own_repr_and_a_constructor_may_print():
    seen = []

    class Own(Gain):
        def __post_init__(self):
            seen.append(super().__repr__())

        def __repr__(self):
            return f"<{super().__repr__()}>"

    assert "<Own(initialized=False, gain=float32[3])>" in repr(Tower([Own(shape(3))]))
    assert seen == ["Own(<under construction>)"]


def test_ipython_gets_one_table_and_readable_text(ready):
    formatter = pytest.importorskip("IPython.core.formatters").DisplayFormatter()
    summary = ready.tabulate()
    for shown, text in (ready, repr(ready)), (summary, str(summary)):
        bundle, _ = formatter.format(shown)
        assert bundle.keys() == {"text/plain", "text/html"}
        assert bundle["text/plain"] == text
        assert bundle["text/html"].count("<table") == 1
        assert "<script" not in bundle["text/html"]


# Treescope lists NumPy's and JAX's names, deprecated ones too.
@pytest.mark.filterwarnings("ignore::DeprecationWarning:treescope")
def test_treescope(ready):
    treescope = pytest.importorskip("treescope")
    with treescope.using_expansion_strategy(max_height=None):
        text = treescope.render_to_text(ready)
    assert text.startswith("Tower(")
    assert text.count("kernel=") == 3
    assert "_inits" not in text


@pytest.mark.filterwarnings("ignore::DeprecationWarning:treescope")
def test_treescope_shows_a_summary(ready):
    treescope, summary = pytest.importorskip("treescope"), ready.tabulate()
    text = treescope.render_to_text(summary)
    assert all(line in text for line in summary.splitlines())
    assert treescope.render_to_html(summary)
