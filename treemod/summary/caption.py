"""The lines beneath a summary's table."""

import itertools

from treemod.core.wording import listing, printable
from treemod.summary.amounts import Sums
from treemod.summary.rows import NOT_BUILT, Report
from treemod.summary.table import Line, bytes_text


def totals(report: Report, others: dict[str, Sums]) -> list[Line]:
    """`others` are the kinds to give beside the total size."""
    leaves = [leaf for row in report.rows for leaf in row.leaves]
    parameters = [leaf for leaf in leaves if leaf.is_parameter]
    total = sum(leaf.size for leaf in parameters)
    frozen = sum(leaf.size for leaf in parameters if leaf.frozen)
    least = "at least " if report.unbuilt else ""
    size = bytes_text(sum(leaf.nbytes for leaf in parameters))
    whole = f"Total size: {least}{bytes_text(sum(leaf.nbytes for leaf in leaves))}"
    counts = ", ".join(
        f"{printable(kind)}: {sums.size:,} ({bytes_text(sums.nbytes)})"
        for kind, sums in others.items()
    )
    lines: list[Line] = [
        (("Total Parameters: ", ""), (f"{least}{total:,}", "strong"), (f" ({size})", "dim")),
        ((f"Trainable: {total - frozen:,}, frozen: {frozen:,}", ""),),
        ((whole, ""), (f", with {counts}", "dim")) if others else ((whole, ""),),
    ]
    devices = {leaf.device for leaf in leaves if leaf.shape is not None}
    lines += [((printable(text), ""),) for text in _placement(report, devices)]
    if report.uncounted:
        known = f"{report.flops:,} and the work of {', '.join(report.uncounted)}"
        lines.append((("Forward FLOPs: ", ""), ("unknown", "mark"), (f" ({known})", "dim")))
    elif report.flops is not None:
        lines.append((("Forward FLOPs: ", ""), (f"{report.flops:,}", "strong")))
    if report.unbuilt:
        text = (
            f"Incomplete: {printable(listing(report.unbuilt, 3))} {NOT_BUILT} yet. Give `tabulate` "
            "inputs that reach every layer."
        )
        lines.append(((text, "mark"),))
    if report.finding:
        lines.append(((printable(report.finding), "alert"),))
    return lines


def before_init(lazy: tuple[str, ...]) -> Line:
    """What `init` has to do, given the class of each layer that infers its shapes."""
    work = "init will create the weights, in the shapes shown"
    if lazy:
        classes = printable(listing(lazy, 3))
        work = f"init(key, inputs) will infer the input sizes of {classes}"
    return ((f"Not initialized yet: {work}.", ""),)


def notes(usual_dtype: str, left_out: list[str], is_bare: bool) -> list[Line]:
    """What a tightened table says only once, or not at all."""
    sentences = [f"Arrays are {usual_dtype} unless marked."] if usual_dtype else []
    if left_out:
        fix = ".tabulate(width=math.inf)" if is_bare else "width=math.inf"
        sentences.append(f"No column for {printable(', '.join(left_out))} (try {fix}).")
    return [((" ".join(sentences), "dim"),)] if sentences else []


def _placement(report: Report, devices: set[str]) -> list[str]:
    """Nothing for a model that is all on the default device."""
    if devices <= {report.home}:
        return []
    meshes = sorted({f"mesh({d.partition(' on mesh(')[2]}" for d in devices if " on mesh(" in d})
    lines = [f"Device: {device}" for device in devices] if len(devices) == 1 else []
    if len(devices) > 1 and meshes:
        lines.append(f"Sharded over: {', '.join(meshes)}")
    if len(report.held) > 1:
        parts = []
        for nbytes, run in itertools.groupby(report.held, key=lambda pair: pair[1]):
            names = [name for name, _ in run]
            where = names[0] if len(names) == 1 else f"each of {names[0]} to {names[-1]}"
            parts.append(f"{bytes_text(nbytes)} on {where}")
        lines.append(f"Per device: {', '.join(parts)}")
    return lines
