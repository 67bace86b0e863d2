"""A plan as HTML, with a bar of the parts of the peak against the limit.

The bar's styles are inline, so that it shows in a notebook that is not trusted too.
"""

from treemod.summary.fitting import first_fit
from treemod.summary.markup import cell_html, page, row_html, table_html
from treemod.summary.steps import DEFAULT_WIDTH
from treemod.summary.table import Table, bytes_text
from treemod.train.planning.tables import Answer, Layers

# Each has a contrast of at least 3 to 1 with white and with black.
_COLOURS = {
    "weights": "#2f7ed8",
    "optimizer_state": "#9467d8",
    "inputs": "#858585",
    "gradients": "#0e9a72",
    "activations": "#d9730d",
    "temporaries": "#d6538f",
}
_STYLE = (
    ".treemod .tm-estimated{background-image:"
    "repeating-linear-gradient(135deg,#fff5 0 2px,transparent 2px 6px)}"
)


def to_html(answer: Answer, layers: Layers) -> str:
    parts = answer.table()
    swatches = [
        _block(part.field, part.is_exact, "width:11px;height:11px") for part in answer.parts()
    ]
    heading = f'<div style="font-size:15px">{cell_html(parts.heading[:1])}</div>{cell_html(parts.heading[1:2])}'
    top = f'<div class="tm-caption" style="margin-bottom:7px">{heading}{_bar(answer)}</div>'
    below = _table(first_fit(layers.tables(), 1.15 * DEFAULT_WIDTH).table, [])
    return page(f'{top}{_table(parts, swatches)}<div style="height:14px"></div>{below}', _STYLE)


def _table(table: Table, swatches: list[str]) -> str:
    rows = [list(map(cell_html, row)) for row in table.rows]
    for row, swatch in zip(rows, swatches, strict=False):
        row[0] = f"{swatch}&nbsp;{row[0]}"
    header = row_html("th", list(map(cell_html, table.header)), table.text_columns, None)
    body = (row_html("td", row, table.text_columns, None) for row in rows)
    return table_html(header, body, "", table.caption)


def _block(field: str, is_exact: bool, size: str, title: str = "") -> str:
    style = f"display:inline-block;vertical-align:middle;{size};background-color:{_COLOURS[field]}"
    kind = "" if is_exact else ' class="tm-estimated"'
    return f'<span{kind} style="{style}"{title}></span>'


def _bar(answer: Answer) -> str:
    """Estimated parts are hatched. A rule beneath the bar ends at the limit."""
    blocks = "".join(
        _block(
            part.field,
            part.is_exact,
            f"width:{part.nbytes / answer.scale:.2%};height:22px",
            f' title="{part.name}: {"" if part.is_exact else "about "}{bytes_text(part.nbytes)}"',
        )
        for part in answer.parts()
    )
    track = "white-space:nowrap;line-height:0;background-color:rgba(128,128,128,0.2)"
    bar = f'<div class="tm-track" style="{track}">{blocks}</div>'
    if answer.memory is not None:
        share, label = answer.memory / answer.scale, f"limit&nbsp;{bytes_text(answer.memory)}"
        rule = f"width:{share:.2%};height:6px;margin-top:2px;border-bottom:2px solid;border-right:2px solid"
        bar += f'<div class="tm-limit" style="box-sizing:border-box;{rule}"></div>'
        bar += f'<div style="width:{max(share, 0.2):.2%};text-align:{"right" if share > 0.2 else "left"};white-space:nowrap">{label}</div>'
    return f'<div style="max-width:640px;margin-top:7px">{bar}</div>'
