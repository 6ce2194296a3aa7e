"""Draws each contender's gain over Inductor."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from benchmarks.cases import Result


def plot(results: Sequence[Result], backend: str, path: Path) -> None:
    panels: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        panels[f"{result.metric}, {result.case.size}, {result.case.shapes}"].append(result)
    labels = list(dict.fromkeys(map(_label, results)))
    styles = {backend: ("o", "tab:blue"), "eager": ("x", "tab:orange"), "copy": ("|", "black")}
    figure = Figure((3 + 3.5 * len(panels), 1.8 + 0.2 * len(labels)), layout="constrained")
    (row,) = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)
    legend = {}
    for axes, (title, members) in zip(row, panels.items(), strict=True):
        for contender, (marker, color) in styles.items():
            gains = {labels.index(_label(r)): r.gain(contender, "inductor") for r in members}
            points = {line: gain for line, gain in gains.items() if gain is not None}
            if points:
                xs, ys = list(points.values()), list(points)
                legend[contender] = axes.scatter(xs, ys, marker=marker, color=color)
        axes.axvline(1, color="gray")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set(title=title, xlabel="times better than Inductor", ylim=(len(labels) - 0.5, -0.5))
        axes.set_yticks(range(len(labels)), labels)
        axes.grid(alpha=0.3)
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=len(styles))
    figure.savefig(path, dpi=120)


def _label(result: Result) -> str:
    return f"{result.case.name} {result.case.dtype}"
