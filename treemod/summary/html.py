"""A summary's table as HTML that folds without scripts."""

import itertools

from treemod.summary.cells import is_fault
from treemod.summary.fitting import first_fit
from treemod.summary.layout import Layout
from treemod.summary.markup import HIDDEN, cell_html, line_html, page, row_html, table_html
from treemod.summary.steps import Step
from treemod.summary.table import Cell

_MOST_OPEN_ROWS = 60  # deeper levels start closed once the table would be longer


def to_html(layout: Layout, width: float) -> str:
    """Each row with rows beneath it holds a `<details>`, whose state a style rule passes on."""
    table, position, _ = first_fit(layout.tables(), width)
    step = list(Step)[position]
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
        path = _path(cells[0], 0 if step >= Step.TREE else row.depth, is_group)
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


def _depth_to_open(layout: Layout) -> int:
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
