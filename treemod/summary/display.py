"""The methods by which Python, rich, notebooks and treescope display a result made of tables."""

from collections.abc import Sequence
from typing import Any

from rich.console import Group

from treemod.summary.html import cell_html, heading_html, page, table_html
from treemod.summary.table import DEFAULT_WIDTH, Tables, first_fit
from treemod.summary.text import Colored, stdout_options, to_text


class Displayed:
    """A result that is shown as one or more tables.

    A subclass defines `_sections`. It may also override `to_html`, to draw more than plain tables.
    """

    def _sections(self) -> Sequence[Tables]:
        """Return the tables to show, from top to bottom."""
        raise NotImplementedError

    @property
    def _max_width(self) -> float:
        return DEFAULT_WIDTH

    def to_html(self) -> str:
        """What a notebook shows: one element with its own styles and no scripts."""
        parts = []
        for tables in self._sections():
            table = first_fit(tables(), self._max_width).table
            parts += heading_html(cell_html(table.heading)), table_html(table)
        return page("".join(parts))

    def __str__(self) -> str:
        options = stdout_options()
        return "\n".join(to_text(each, self._max_width, options) for each in self._sections())

    def __repr__(self) -> str:
        return str(self)

    def __rich__(self) -> Group:
        # Not `__rich_console__`: rich would take a `Summary` for a `str`, and read names as markup.
        return Group(*(Colored(each, self._max_width) for each in self._sections()))

    def _repr_html_(self) -> str:
        return self.to_html()

    def __treescope_repr__(self, path: Any, subtree_renderer: Any) -> Any:
        return lines_for_treescope(self, path)


def lines_for_treescope(result: object, path: Any) -> Any:
    """Give treescope a result's text. Its own view of a `str` fails on a `repr` of many lines."""
    from treescope import rendering_parts as parts

    lines = [parts.text(line) for line in str(result).splitlines()]
    return parts.build_custom_foldable_tree_node(
        label=parts.text(f"<{type(result).__name__}>"),
        contents=parts.fold_condition(expanded=parts.indented_children(lines)),
        path=path,
        expand_state=parts.ExpandState.EXPANDED,
    )
