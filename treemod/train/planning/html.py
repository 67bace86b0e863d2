"""A plan as HTML, with a bar of the parts of the peak against the limit.

The bar's styles are inline, so that it shows in a notebook that is not trusted too.
"""

from treemod.summary.fitting import first_fit
from treemod.summary.markup import cell_html, line_html, page, row_html, table_html
from treemod.summary.steps import DEFAULT_WIDTH
from treemod.summary.table import Table, bytes_text
from treemod.train.planning.answer import Answer, Part
from treemod.train.planning.layers import Layers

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
    swatches = [_block(part, "width:11px;height:11px") for part in answer.parts]
    verdict, about, _ = map(line_html, parts.heading)
    return page(
        '<div class="tm-caption" style="margin-bottom:7px">'
        f'<div style="font-size:15px">{verdict}</div>{about}{_bar(answer)}</div>'
        f'{_table(parts, swatches)}<div style="height:14px"></div>'
        f"{_table(first_fit(layers.tables(), DEFAULT_WIDTH).table, [])}",
        _STYLE,
    )


def _table(table: Table, swatches: list[str]) -> str:
    rows = [list(map(cell_html, row)) for row in table.rows]
    for row, swatch in zip(rows, swatches, strict=False):
        row[0] = f"{swatch}&nbsp;{row[0]}"
    header = row_html("th", list(map(cell_html, table.header)), table.text_columns, None)
    body = (row_html("td", row, table.text_columns, None) for row in rows)
    return table_html(header, body, "", table.caption)


def _block(part: Part, size: str) -> str:
    """An estimate is hatched."""
    kind, about = ("", "") if part.is_exact else (' class="tm-estimated"', "about ")
    style = f"display:inline-block;vertical-align:middle;background-color:{_COLOURS[part.field]}"
    title = f"{part.name}: {about}{bytes_text(part.nbytes)}"
    return f'<span{kind} style="{style};{size}" title="{title}"></span>'


def _bar(answer: Answer) -> str:
    def width(nbytes: int) -> str:
        return f"width:{nbytes / answer.scale:.2%}"

    blocks = "".join(_block(part, f"{width(part.nbytes)};height:22px") for part in answer.parts)
    track = "white-space:nowrap;line-height:0;background-color:rgba(128,128,128,0.2)"
    bar = f'<div class="tm-track" style="{track}">{blocks}</div>'
    if answer.memory is not None:  # a rule that ends at the limit
        rule = "height:5px;margin-top:2px;border-bottom:2px solid;border-right:2px solid"
        label = "text-align:right;white-space:nowrap"
        bar += (
            f'<div class="tm-limit" style="{width(answer.memory)}"><div style="{rule}"></div>'
            f'<div style="{label}">limit {bytes_text(answer.memory)}</div></div>'
        )
    return f'<div style="max-width:640px;margin-top:7px">{bar}</div>'
