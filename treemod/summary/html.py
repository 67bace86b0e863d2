"""A table as HTML, which folds without scripts and takes its colours from the page."""

import html
import itertools
from collections.abc import Iterable

from treemod.summary.cells import is_fault
from treemod.summary.layout import Tables
from treemod.summary.table import Cell, Line, Span, Tightening, first_fit

# Styled text and tables as HTML, which takes its colours from the page.
#
# A notebook that is not trusted loses its style sheets. So indentation and alignment are in the
# elements themselves, and whatever needs the style sheet to be right stays hidden without it.


HIDDEN = ' hidden="hidden"'  # JupyterLab strips a bare `hidden`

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
    return f'<div class="treemod" style="{_FONT}"><style>{_STYLE}{style}</style>{content}</div>'


def table_html(header: str, rows: Iterable[str], footer: str, caption: Cell) -> str:
    return (
        '<div class="tm-scroll"><table style="margin:0;font-family:inherit;font-size:12px">'
        f"<thead>{header}</thead><tbody>{''.join(rows)}</tbody>{footer}</table></div>"
        f'<div class="tm-caption" style="margin-top:7px">{cell_html(caption)}</div>'
    )


def row_html(tag: str, contents: list[str], left: int, share: str | None, classes: str = "") -> str:
    def element(content: str, side: str, more: str = "") -> str:
        style = f"text-align:{side};vertical-align:top;white-space:nowrap"
        attributes = f' align="{side}" style="{style}"' if content else ""
        return f"<{tag}{attributes}{more}>{content}</{tag}>"

    cells = [element(text, "left" if at < left else "right") for at, text in enumerate(contents)]
    if share is not None:
        cells.append(element(share, "right", f' class="tm-share"{HIDDEN}'))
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


# A summary's table as HTML that folds without scripts.


_MOST_OPEN_ROWS = 60  # deeper levels start closed once the table would be longer


def to_html(layout: Tables, width: float) -> str:
    """Each row with rows beneath it holds a `<details>`, whose state a style rule passes on."""
    table, position, _ = first_fit(layout.tables(), width)
    step = list(Tightening)[position]
    report, amounts, left = layout.report, layout.amounts, table.text_columns
    total = amounts.sums(amounts.parameter_kinds, range(len(report.rows))).size
    has_shares = total > 0 and not layout.is_sketch
    open_above = _depth_to_open(layout)
    body, groups, above = [], [], []
    for number, (shown, cells) in enumerate(zip(layout.shown, table.rows, strict=True)):
        row, subtree = report.rows[shown.position], range(shown.position, shown.end)
        del above[row.depth :]
        classes = [f"tm-in{group}" for group in above]
        is_group = len(subtree) > 1
        path = _path(cells[0], 0 if step >= Tightening.TREE else row.depth, is_group)
        contents = [path, *map(cell_html, cells[1:])]
        if is_group:
            above.append(number)
            groups.append(number)
            classes += "tm-group", f"tm-g{number}"
            state = ' open="open"' if row.depth < open_above else ""
            summary = f'<summary style="display:block">{path}</summary>'
            contents[0] = f"<details{state}>{summary}</details>"
            for at, (_, kinds) in enumerate(amounts.columns(step), left):
                whole = () if layout.is_sketch else amounts.cell(kinds, subtree, shown.times, step)
                contents[at] = _own_or_whole(contents[at], whole)
        if any(map(is_fault, row.marks)):
            classes.append("tm-fault")
        count = amounts.sums(amounts.parameter_kinds, subtree).size * shown.times
        share = _share(count / total) if has_shares else None
        body.append(row_html("td", contents, left, share, " ".join(classes)))
    header = row_html(
        "th", list(map(cell_html, table.header)), left, "share" if has_shares else None
    )
    footer = ""
    if table.footer:
        totals = row_html(
            "td", list(map(cell_html, table.footer)), left, "" if has_shares else None
        )
        footer = f"<tfoot>{totals}</tfoot>"
    return page(table_html(header, body, footer, table.caption), _folding(groups))


def _folding(groups: list[int]) -> str:
    """The rules by which a closed row hides those beneath it, and shows their totals."""
    if not groups:
        return ""
    closed = ":has(details:not([open]))"
    beneath = ",".join(f".tm-g{number}{closed}~.tm-in{number}" for number in groups)
    row = f":is({','.join(f'.tm-g{number}' for number in groups)}){closed}"
    return f"{beneath},{row} .tm-own{{display:none}}{row} .tm-all{{display:block!important}}"


def _depth_to_open(layout: Tables) -> int:
    """Groups above this depth start open. Nothing that is marked as a fault starts hidden."""
    depths = sorted(layout.report.rows[shown.position].depth for shown in layout.shown)
    if len(depths) <= _MOST_OPEN_ROWS or layout.report.finding:
        return depths[-1]
    return max(1, depths[_MOST_OPEN_ROWS] - 1)


def _path(cell: Cell, indent: int, is_group: bool) -> str:
    """A path's lines, indented further, with a group's triangle where its name starts."""
    lines = [((" " * indent, "indent"), *line) for line in cell]
    margin = tuple(itertools.takewhile(lambda span: span[1] == "indent", lines[0]))
    toggle = '<span class="tm-toggle"></span>' if is_group else ""
    first = line_html(margin) + toggle + line_html(lines[0][len(margin) :])
    return "<br>".join([first, *map(line_html, lines[1:])])


def _own_or_whole(own: str, whole: Cell) -> str:
    """The subtotal is labelled, for pages that strip even `hidden`."""
    if not whole:
        return own
    subtotal = f'{cell_html(whole)}<div class="tm-label">in all</div>'
    return f'<div class="tm-own">{own}</div><div class="tm-all"{HIDDEN}>{subtotal}</div>'


def _share(share: float) -> str:
    if not share:
        return ""
    text = "&lt;0.1%" if share < 0.001 else f"{share:.1%}"
    bar = f'<span class="tm-bar" style="--share:{max(share, 0.02):.1%}"></span>'
    return f'<span class="tm-dim">{text}</span>{bar}'
