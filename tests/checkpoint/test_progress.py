"""The progress bar shows on long loads, in a terminal or a notebook."""

import contextlib
import io
import itertools

import numpy as np
import pytest

import treemod as tm
from treemod.checkpoint import filling


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture
def shown(path, monkeypatch):
    def load(stream, seconds_each):
        tree = [np.zeros(10**6, np.uint8)] * 4
        tm.save(tree, path)
        monkeypatch.setattr(filling, "monotonic", itertools.count(0, seconds_each).__next__)
        with contextlib.redirect_stderr(stream):
            tm.load(tree, path)
        return stream.getvalue()

    return load


@pytest.mark.parametrize("stream", [Terminal, Notebook])
def test_a_long_load(shown, stream):
    text = shown(stream(), seconds_each=0.6)
    assert text.startswith("\rLoading [############------------] 2 of 4 MB\r")
    assert text.endswith("\rLoading [########################] 4 of 4 MB\n")


def test_a_short_load_and_a_pipe_are_silent(shown):
    assert shown(Terminal(), seconds_each=0.01) == ""
    assert shown(io.StringIO(), seconds_each=5) == ""
