"""Styled text and tables as HTML, which takes its colours from the page.

A notebook that is not trusted loses its style sheets. So indentation and alignment are in the
elements themselves, and whatever needs the style sheet to be right stays hidden without it.
"""

import html
from collections.abc import Iterable

from treemod.summary.table import Cell, Line, Span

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
