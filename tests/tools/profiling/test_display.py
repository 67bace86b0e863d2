"""A profile as text and in a browser, with made-up times in place of those that were measured."""

import numpy as np
import pytest
from rich.cells import cell_len

import treemod as tm
from treemod import nn

X = np.ones((8, 16), "float32")


def with_equal_times(model, slow=1):
    """A profile in which each `Linear` takes a millisecond, and nothing else takes any time."""
    result = tm.profile(model.init(0, X), X)
    count = sum(row.module == "Linear" for row in result.rows)
    result.seconds, result.traced_seconds = count / 1000, slow * count / 1000
    result.rows = tuple(
        row._replace(forward=(n := row.module == "Linear") / 1000, share=n / count)
        for row in result.rows
    )
    return result


def test_a_row_counts_its_folded_copies_and_all_beneath_it():
    blocks = [nn.Sequential(nn.Linear(16), nn.Linear(16)) for _ in range(2)]
    result = with_equal_times(nn.Sequential(*blocks, head=nn.Linear(4)), slow=3)
    assert str(result).rstrip("\n") == EXPECTED


EXPECTED = """\
One run takes 5.00 ms

path       module                     share  forward  FLOP/s
────────────────────────────────────────────────────────────
*          Sequential  ████████████  100.0%  5.00 ms   3.5 M
  0 ×2     Sequential  ██████████     80.0%  4.00 ms   4.1 M
    0 ×2   Linear      ██████████     80.0%  4.00 ms   4.1 M
  head     Linear      ██             20.0%  1.00 ms   1.0 M
(outside)                              0.0%
────────────────────────────────────────────────────────────
A row counts all its copies, and all that is beneath it.
The shares are rough: they come from a traced run that took 3.0 times as long."""  # noqa: RUF001


@pytest.mark.slow
def test_a_large_table_keeps_to_its_size_and_names_stay_text(page):
    layers = {f"<b>{'long_' * 14}{n}": nn.Linear(16, use_bias=n % 2 == 0) for n in range(30)}
    result = with_equal_times(nn.Sequential(**layers))
    assert max(map(cell_len, str(result).splitlines())) <= 100
    assert "has 7 smaller ones" in str(result) and "rough" not in str(result)
    page.set_content(result._repr_html_())
    assert "<b>long_" in page.inner_text("table") and "100.0%" in page.inner_text("table")
