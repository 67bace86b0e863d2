"""A table as HTML that folds without scripts, and takes its colours from the page."""

import html
import itertools
import re

from treemod.summary.rows import ROOT, Report
from treemod.summary.table import Cell, Line, Span, Table, amount

_MOST_OPEN_ROWS = 60  # deeper levels start closed once the table would be longer
_SHAPE = re.compile(r"(\w+(?:&lt;\w+&gt;)?\[[\d, ]*\]|\([\d, ]+\))")

# Notebooks choose a theme by setting colours, so every colour here is mixed from the text's own.
# The selectors are heavy enough to beat the styles that notebooks give every table.
_STYLE = """
.treemod{--line:color-mix(in srgb,currentColor 14%,transparent);--hue:#3d8bfd;
font:12.5px/1.5 ui-monospace,SFMono-Regular,Menlo,Consolas,"DejaVu Sans Mono",monospace;
max-width:100%;margin:.4em 0}
.treemod>.tm-scroll{overflow-x:auto}
.treemod.treemod.treemod table{border:0;border-collapse:collapse;table-layout:auto;width:auto;
margin:0;font:inherit;color:inherit;background:none}
.treemod.treemod.treemod :is(thead,tbody,tfoot,tr,th,td){border:0;background:none;color:inherit;
line-height:inherit}
.treemod.treemod.treemod :is(th,td){padding:.35em .8em;text-align:left;vertical-align:top;
white-space:nowrap;max-width:none;border-bottom:1px solid var(--line)}
.treemod.treemod.treemod :is(thead th,tbody tr:last-child td){
border-bottom:1px solid color-mix(in srgb,currentColor 45%,transparent)}
.treemod.treemod.treemod th{font-weight:600}
.treemod.treemod.treemod .tm-number{text-align:right;font-variant-numeric:tabular-nums}
.treemod.treemod.treemod tbody tr:hover{background:color-mix(in srgb,currentColor 5%,transparent)}
.treemod.treemod.treemod tr.tm-fault{background:color-mix(in srgb,#f03e3e 13%,transparent)}
.treemod .tm-long{display:inline-block;width:44ch;white-space:normal;vertical-align:top;
overflow-wrap:anywhere;box-sizing:border-box;padding-left:2ch;text-indent:-2ch}
.treemod .tm-whole{white-space:nowrap}
.treemod .tm-path{padding-left:calc(min(var(--depth),12)*1.2ch + 2ch)}
.treemod.treemod details{margin:0;padding:0;border:0;background:none;box-shadow:none;font:inherit}
.treemod.treemod summary{display:block;position:relative;cursor:pointer;margin:0;padding:0}
.treemod summary::-webkit-details-marker{display:none}
.treemod summary::before{content:"";position:absolute;left:-1.7ch;top:.42em;opacity:.6;
border:.33em solid transparent;border-left:.5em solid;border-right:0;transition:rotate .1s}
.treemod details[open]>summary::before{rotate:90deg}
.treemod .tm-strong{font-weight:600}
.treemod .tm-dim{opacity:.66;font-weight:400}
.treemod .tm-type{color:color-mix(in srgb,#3d8bfd 68%,currentColor)}
.treemod .tm-shape{color:color-mix(in srgb,#12a77c 62%,currentColor)}
.treemod .tm-mark{color:color-mix(in srgb,#d9800a 70%,currentColor)}
.treemod .tm-alert{color:color-mix(in srgb,#f03e3e 78%,currentColor);font-weight:600}
.treemod .tm-bar{display:inline-block;width:7ch;height:.6em;margin-left:1ch;border-radius:1em;
background:linear-gradient(var(--hue) 0 0) 0/var(--share) 100% no-repeat var(--line)}
.treemod .tm-group .tm-bar{--hue:#3d8bfd80}
.treemod .tm-caption{padding:.6em .8em 0;overflow-wrap:anywhere}
.treemod.treemod tr:has(details:not([open])) .tm-own{display:none}
.treemod.treemod tr:has(details:not([open])) .tm-all{display:block!important}
"""


def to_html(report: Report, table: Table) -> str:
    """Each row with rows beneath it holds a `<details>`, whose state a style rule passes on."""
    running = _running_totals(report)
    total, left = running[""][0][-1], table.text_columns
    open_above = _depth_to_open(report, table)
    rules, body, groups = [], [], []
    for number, (shown, cells) in enumerate(zip(table.shown, table.rows, strict=True)):
        row, start, end = report.rows[shown.position], shown.position, shown.end
        del groups[row.depth :]
        classes = [f"tm-in{group}" for group, _ in groups]
        path = _cell(_with_dim_prefix(cells[0], groups[-1][1] if groups else ""))
        contents = list(map(_cell, cells))
        if end > start + 1:
            groups.append((number, "" if row.path == ROOT else f"{row.path}."))
            classes += "tm-group", f"tm-g{number}"
            rules.append(f".tm-g{number}:has(details:not([open]))~.tm-in{number}")
            state = " open" * (row.depth < open_above)
            path = f"<details{state}><summary>{path}</summary></details>"
            for at, kind in enumerate(report.kinds, left):
                size, nbytes = (sums[end] - sums[start] for sums in running[kind])
                whole = _cell(amount(size, nbytes, shown.times)) if size else ""
                own = f'<div class="tm-own">{contents[at]}</div>'
                contents[at] = f'{own}<div class="tm-all" hidden>{whole}</div>'
        contents[0] = f'<div class="tm-path" style="--depth:{row.depth}">{path}</div>'
        if any(style == "alert" for line in cells[1] for _, style in line):
            classes.append("tm-fault")
        if total:
            counts = running[""][0]
            contents.append(_share((counts[end] - counts[start]) * shown.times / total))
        body.append(_row(contents, "td", left, " ".join(classes)))
    headers = [*map(html.escape, table.headers), *["share"] * bool(total)]
    footer = [*map(_cell, table.footer), *[""] * bool(total)] if table.footer else []
    foot = f"<tfoot>{_row(footer, 'td', left)}</tfoot>" if footer else ""
    caption = "<br>".join(map(_line, table.caption))
    folding = f"{','.join(rules)}{{display:none}}" * bool(rules)
    return (
        f'<div class="treemod"><style>{_STYLE}{folding}</style><div class="tm-scroll"><table>'
        f"<thead>{_row(headers, 'th', left)}</thead><tbody>{''.join(body)}</tbody>"
        f'{foot}</table></div><div class="tm-caption">{caption}</div></div>'
    )


def _running_totals(report: Report) -> dict[str, tuple[list[int], list[int]]]:
    """For each kind, and under "" for all parameters, the count and bytes before each row."""
    totals = {}
    for kind in ("", *report.kinds):
        chosen = [
            [leaf for leaf in row.leaves if (leaf.kind == kind if kind else leaf.is_parameter)]
            for row in report.rows
        ]
        sizes = (sum(leaf.size for leaf in leaves) for leaves in chosen)
        nbytes = (sum(leaf.nbytes for leaf in leaves) for leaves in chosen)
        totals[kind] = [0, *itertools.accumulate(sizes)], [0, *itertools.accumulate(nbytes)]
    return totals


def _depth_to_open(report: Report, table: Table) -> int:
    """Groups above this depth start open. Nothing that is marked as a fault starts hidden."""
    depths = sorted(report.rows[shown.position].depth for shown in table.shown)
    if len(depths) <= _MOST_OPEN_ROWS or report.finding:
        return depths[-1]
    return max(1, depths[_MOST_OPEN_ROWS] - 1)


def _with_dim_prefix(cell: Cell, prefix: str) -> Cell:
    ((path, style), *rest), *others = cell
    if not prefix or not path.startswith(prefix):
        return cell
    return ((prefix, "dim"), (path[len(prefix) :], style), *rest), *others


def _share(share: float) -> str:
    if not share:
        return ""
    text = "&lt;0.1%" if share < 0.001 else f"{share:.1%}"
    bar = f'<span class="tm-bar" style="--share:{max(share, 0.02):.1%}"></span>'
    return f'<span class="tm-dim">{text}</span>{bar}'


def _row(contents: list[str], tag: str, left: int, classes: str = "") -> str:
    starts = [f"<{tag}>"] * left + [f'<{tag} class="tm-number">'] * (len(contents) - left)
    cells = "".join(f"{start}{text}</{tag}>" for start, text in zip(starts, contents, strict=True))
    return f'<tr class="{classes}">{cells}</tr>\n' if classes else f"<tr>{cells}</tr>\n"


def _cell(cell: Cell) -> str:
    lines = []
    for line in cell:
        text = _line(line)
        if sum(len(piece) for piece, _ in line) > 60:
            text = _SHAPE.sub(r'<span class="tm-whole">\1</span>', text)
            text = f'<span class="tm-long">{text}</span>'
        lines.append(text)
    return "<br>".join(lines)


def _line(line: Line) -> str:
    return "".join(map(_span, line))


def _span(span: Span) -> str:
    text, style = span
    # Notebooks typeset what lies between two dollars, unless an element interrupts it.
    text = html.escape(text).replace("$", "<span>$</span>")
    return f'<span class="tm-{style}">{text}</span>' if style else text
