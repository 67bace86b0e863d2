"""Show what was measured."""

import dataclasses


@dataclasses.dataclass
class Result:
    """`costs` are by contender, and include "treemod" and any `baseline`."""

    work: str
    costs: dict
    baseline: str | None = None
    at_most: float | None = None  # the target for treemod / baseline, or for treemod alone
    sooner: float | None = None  # or for baseline / treemod
    unit: str = "s"
    within: float | None = None  # or for how far that ratio is from 1

    @property
    def ratio(self):
        return self.costs["treemod"] / self.costs[self.baseline]


def show(result):
    if result.baseline is None:
        cost, unit, limit = result.costs["treemod"], result.unit, result.at_most
        met = limit is None or cost <= limit
        target = "no target" if limit is None else f"target: at most {limit} {unit}"
        print(
            f"{'ok  ' if met else 'MISS'} {result.work}: {cost:.3g} {unit} ({target})", flush=True
        )
        return
    if result.sooner is None and result.at_most is None:
        met = result.within is None or abs(result.ratio - 1) <= result.within
        target = "no target" if result.within is None else f"target: within {result.within:.0%}"
        verdict = f"{result.ratio:.2f}x {result.baseline} ({target})"
    elif result.sooner is None:
        met = result.ratio <= result.at_most
        verdict = f"{result.ratio:.2f}x {result.baseline} (target: at most {result.at_most}x)"
    else:
        met = 1 / result.ratio >= result.sooner
        verdict = f"{1 / result.ratio:.1f}x sooner than {result.baseline}"
        verdict += f" (target: at least {result.sooner}x)"
    base = result.costs[result.baseline]
    costs = [
        f"{name} {float(f'{c:.3g}'):g} {result.unit} ({c / base:.2f}x)"
        for name, c in result.costs.items()
    ]
    print(
        f"{'ok  ' if met else 'MISS'} {result.work}: {verdict}\n     {', '.join(costs)}", flush=True
    )


def plot(results, path):
    from matplotlib.figure import Figure

    results = [r for r in results if r.unit == "s" and any("NNX" in name for name in r.costs)]
    figure = Figure(figsize=(7.5, 0.2 + 1.05 * len(results)), layout="constrained")
    for axes, result in zip(
        figure.subplots(len(results), squeeze=False)[:, 0], results, strict=True
    ):
        ratios = {name: cost / result.costs["treemod"] for name, cost in result.costs.items()}
        colours = ["#2a6fbb" if name == "treemod" else "#b4b8be" for name in ratios]
        bars = axes.barh(list(ratios), list(ratios.values()), color=colours)
        axes.bar_label(bars, fmt="%.2fx", padding=3, fontsize=8)
        axes.set_title(result.work, loc="left", fontsize=9)
        axes.set(xticks=[], xlim=(0, 1.1 * max(ratios.values())))
        axes.tick_params(length=0, labelsize=8)
        axes.invert_yaxis()
        axes.spines[:].set_visible(False)
    figure.supxlabel("time as a multiple of treemod's (shorter is better)", fontsize=9)
    figure.savefig(path, dpi=130)
