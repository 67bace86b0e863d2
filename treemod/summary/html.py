"""Draw a table as HTML, which folds without scripts and takes its colours from the page.

A notebook that is not trusted loses its style sheets. So indentation and alignment are in the
elements themselves, and whatever needs the style sheet to be right stays hidden without it.
"""

import html
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from treemod.summary.table import Cell, Line, Span, Table

_HIDDEN = ' hidden="hidden"'  # JupyterLab strips a bare `hidden`
_MOST_OPEN_ROWS = 60  # deeper levels start closed once the table would be longer

# Notebooks choose a theme by setting colours, so every colour here is mixed from the text's own.
# The CSS selectors are specific enough to override the styles that notebooks give every table.
_STYLE = """
.treemod{--line:color-mix(in srgb,currentColor 12%,transparent);--hue:#3d8bfd;line-height:1.5;
max-width:100%;margin:.4em 0}
.treemod>.tm-scroll{overflow-x:auto}
.treemod.treemod.treemod table{border:0;border-collapse:collapse;table-layout:auto;width:auto;
color:inherit;background:none}
.treemod.treemod.treemod :is(thead,tbody,tfoot,tr,th,td){border:0;background:none;color:inherit;
line-height:inherit}
.treemod.treemod.treemod :is(th,td){padding:.3em 1ch;max-width:none;
border-bottom:1px solid var(--line)}
.treemod.treemod.treemod :is(th,td):first-child{padding-left:2.2ch}
.treemod.treemod.treemod :is(thead th,tbody tr:last-child td){
border-bottom:1px solid color-mix(in srgb,currentColor 45%,transparent)}
.treemod.treemod.treemod tbody tr:hover{background:color-mix(in srgb,currentColor 5%,transparent)}
.treemod.treemod.treemod tr.tm-fault{background:color-mix(in srgb,#f03e3e 13%,transparent)}
.treemod.treemod details{margin:0;padding:0;border:0;background:none;box-shadow:none;font:inherit}
.treemod.treemod summary{cursor:pointer;margin:0;padding:0}
.treemod summary::-webkit-details-marker{display:none}
.treemod .tm-toggle{position:relative}
.treemod .tm-toggle::before{content:"";position:absolute;left:-1.6ch;top:.33em;opacity:.6;
border:.33em solid transparent;border-left:.5em solid;border-right:0;transition:rotate .1s}
.treemod [open] .tm-toggle::before{rotate:90deg}
.treemod :is(b,th){font-weight:600}
.treemod .tm-dim{opacity:.66}
.treemod .tm-type{color:color-mix(in srgb,#3d8bfd 68%,currentColor)}
.treemod .tm-shape{color:color-mix(in srgb,#12a77c 62%,currentColor)}
.treemod .tm-mark{color:color-mix(in srgb,#d9800a 70%,currentColor)}
.treemod .tm-alert{color:color-mix(in srgb,#f03e3e 78%,currentColor)}
.treemod .tm-all::before{content:"\\3a3\\a0";opacity:.66}
.treemod .tm-label{display:none}
.treemod .tm-share{display:table-cell!important}
.treemod .tm-bar{display:inline-block;width:5ch;height:.6em;margin-left:1ch;border-radius:1em;
background:linear-gradient(var(--hue) 0 0) 0/var(--share) 100% no-repeat var(--line)}
.treemod .tm-group .tm-bar{--hue:#3d8bfd80}
.treemod .tm-caption{padding:0 2.2ch;overflow-wrap:anywhere}
"""
_FONT = "font-family:ui-monospace,Menlo,Consolas,monospace;font-size:12px"


def page(content: str, style: str = "") -> str:
    """Wrap HTML in the one element that a notebook shows, with our style sheet and `style`."""
    return f'<div class="treemod" style="{_FONT}"><style>{_STYLE}{style}</style>{content}</div>'


def heading_html(content: str) -> str:
    """Wrap the HTML that goes above a table."""
    return f'<div class="tm-caption" style="margin-bottom:7px">{content}</div>'


def table_html(table: Table, icons: Sequence[str] = ()) -> str:
    """Draw a table and its caption, without its heading. `icons` is HTML to start each row with."""
    rows = [list(map(cell_html, row)) for row in table.rows]
    for row, icon in zip(rows, icons, strict=False):
        row[0] = f"{icon}&nbsp;{row[0]}"
    return _around_rows(table, (_row("td", row, table.text_columns) for row in rows))


def _around_rows(table: Table, rows: Iterable[str], has_shares: bool = False) -> str:
    """Put a table's header, footer and caption around rows that are already HTML."""

    def edge(tag: str, cells: tuple[Cell, ...], share: str) -> str:
        contents = list(map(cell_html, cells))
        return _row(tag, contents, table.text_columns, share if has_shares else None)

    header = edge("th", table.header, "share")
    footer = f"<tfoot>{edge('td', table.footer, '')}</tfoot>" if table.footer else ""
    return (
        '<div class="tm-scroll"><table style="margin:0;font-family:inherit;font-size:12px">'
        f"<thead>{header}</thead><tbody>{''.join(rows)}</tbody>{footer}</table></div>"
        f'<div class="tm-caption" style="margin-top:7px">{cell_html(table.caption)}</div>'
    )


def _row(
    tag: str, contents: list[str], left: int, share: str | None = None, classes: str = ""
) -> str:
    """Make a `<tr>`. Its first `left` cells are aligned left, and any `share` is a last cell."""

    def element(content: str, side: str, more: str = "") -> str:
        style = f"text-align:{side};vertical-align:top;white-space:nowrap"
        attributes = f' align="{side}" style="{style}"' if content else ""
        return f"<{tag}{attributes}{more}>{content}</{tag}>"

    cells = [element(text, "left" if at < left else "right") for at, text in enumerate(contents)]
    if share is not None:
        cells.append(element(share, "right", f' class="tm-share"{_HIDDEN}'))
    start = f'<tr class="{classes}">' if classes else "<tr>"
    return f"{start}{''.join(cells)}</tr>\n"


def cell_html(cell: Cell) -> str:
    return "<br>".join(map(line_html, cell))


def line_html(line: Line) -> str:
    return "".join(map(_span, line))


def _span(span: Span) -> str:
    text, style = span
    if style == "indent":
        return "&nbsp;" * len(text)
    # Notebooks typeset what lies between two dollars, unless an element interrupts it.
    text = html.escape(text).replace("$", "<span>$</span>")
    if style in ("strong", "alert"):
        return f'<b class="tm-alert">{text}</b>' if style == "alert" else f"<b>{text}</b>"
    return f'<span class="tm-{style}">{text}</span>' if style else text


# A table whose rows form a tree, in which a reader can close a row to hide those beneath it.


class TreeRow(NamedTuple):
    """What `tree_page` needs to know of a row, beside its cells.

    Attributes:
        depth: Its level in the tree, from 0. The deeper rows that follow it are beneath it.
        indent: How many spaces to put before its first cell.
        totals: By the number of a column, the cell to show instead while the row is closed.
        share: A fraction of some whole, drawn as a bar in a last column. Give it for all or none.
        is_fault: Whether to highlight the row.
        icon: HTML to start the row with.
    """

    depth: int
    indent: int = 0
    totals: Mapping[int, Cell] = {}
    share: float | None = None
    is_fault: bool = False
    icon: str = ""


def tree_page(table: Table, tree: Sequence[TreeRow], all_open: bool = False) -> str:
    """Draw a table that folds, as a whole page. `tree` has an entry for each of its rows.

    A row with rows beneath it holds a `<details>`, and a style rule hides those rows while it is
    closed. The deep levels of a long table start closed, unless `all_open` is set.
    """
    depths = [row.depth for row in tree]
    open_above = max(depths) if all_open else _depth_to_open(depths)
    body, groups, above = [], [], []
    for number, (row, cells) in enumerate(zip(tree, table.rows, strict=True)):
        del above[row.depth :]
        classes = [f"tm-in{group}" for group in above]
        is_group = number + 1 < len(depths) and depths[number + 1] > row.depth
        contents = [_first_cell(cells[0], row.indent, is_group), *map(cell_html, cells[1:])]
        if is_group:
            above.append(number)
            groups.append(number)
            classes += "tm-group", f"tm-g{number}"
            state = ' open="open"' if row.depth < open_above else ""
            summary = f'<summary style="display:block">{contents[0]}</summary>'
            contents[0] = f"<details{state}>{summary}</details>"
            for column, total in row.totals.items():
                contents[column] = _own_or_whole(contents[column], total)
        contents[0] = row.icon + contents[0]
        if row.is_fault:
            classes.append("tm-fault")
        share = None if row.share is None else _share_bar(row.share)
        body.append(_row("td", contents, table.text_columns, share, " ".join(classes)))
    heading = heading_html(cell_html(table.heading)) if table.heading else ""
    return page(
        heading + _around_rows(table, body, tree[0].share is not None), _folding_rules(groups)
    )


def _depth_to_open(depths: list[int]) -> int:
    """Find the depth above which rows start open, so that not too many show."""
    if len(depths) <= _MOST_OPEN_ROWS:
        return max(depths)
    return max(1, sorted(depths)[_MOST_OPEN_ROWS] - 1)


def _folding_rules(groups: list[int]) -> str:
    """Write the CSS by which a closed row hides those beneath it, and shows their totals."""
    if not groups:
        return ""
    closed = ":has(details:not([open]))"
    beneath = ",".join(f".tm-g{number}{closed}~.tm-in{number}" for number in groups)
    row = f":is({','.join(f'.tm-g{number}' for number in groups)}){closed}"
    return f"{beneath},{row} .tm-own{{display:none}}{row} .tm-all{{display:block!important}}"


def _first_cell(cell: Cell, indent: int, is_group: bool) -> str:
    """Indent a row's first cell, and put a group's triangle where its text starts."""
    lines = [((" " * indent, "indent"), *line) for line in cell]
    margin = tuple(itertools.takewhile(lambda span: span[1] == "indent", lines[0]))
    toggle = '<span class="tm-toggle"></span>' if is_group else ""
    first = line_html(margin) + toggle + line_html(lines[0][len(margin) :])
    return "<br>".join([first, *map(line_html, lines[1:])])


def _own_or_whole(own: str, whole: Cell) -> str:
    """Hold a row's own figure for when it is open, and its total for when it is closed.

    A page that strips even `hidden` shows both, so the total has a label.
    """
    if not whole:
        return own
    subtotal = f'{cell_html(whole)}<div class="tm-label">in all</div>'
    return f'<div class="tm-own">{own}</div><div class="tm-all"{_HIDDEN}>{subtotal}</div>'


def _share_bar(share: float) -> str:
    if not share:
        return ""
    text = "&lt;0.1%" if share < 0.001 else f"{share:.1%}"
    bar = f'<span class="tm-bar" style="--share:{max(share, 0.02):.1%}"></span>'
    return f'<span class="tm-dim">{text}</span>{bar}'
