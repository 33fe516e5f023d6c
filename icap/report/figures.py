"""The figures of a report. matplotlib is imported only when one is drawn."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from icap.checkpoints import Entry
from icap.files import atomic

_WIDTH = 4.0  # inches for each panel
_STYLE: Any = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # A "$" in a run's name stays a "$".
    "text.usetex": False,
    "svg.fonttype": "none",  # Text stays text, so it can be searched and selected.
    "svg.hashsalt": "icap",  # The same report gives the same bytes.
    "pdf.fonttype": 42,
}


class Dot(NamedTuple):
    label: str
    mean: float
    ends: list[float]
    seeds: list[float]  # each training seed's own mean
    colour: int


class Curve(NamedTuple):
    label: str
    points: list[tuple[int, float]]  # Each point is a step and a loss.
    colour: int


def curve(log: list[Entry], training: str, key: str, label: str, colour: int) -> Curve:
    entries = [entry for entry in log if entry["training"] == training and key in entry]
    return Curve(label, [(entry["step"], entry[key]) for entry in entries], colour)


@dataclass
class ScorePanel:
    """One metric: a dot and a 95% interval for each row or run."""

    title: str
    metric: str
    dots: list[Dot]
    axis: str = ""  # what the labels are, such as "--icap-lr"

    @property
    def height(self) -> float:
        return max(1.2 + 0.3 * len(self.dots), 2.4)

    def draw(self, axes: Any) -> None:
        for y, dot in enumerate(self.dots):
            colour = f"C{dot.colour % 10}"
            axes.hlines(y, *dot.ends, color=colour)
            axes.plot(dot.mean, y, "o", color=colour, clip_on=False)
            place = {"xytext": (0, 5), "textcoords": "offset points", "ha": "center"}
            axes.annotate(f"{dot.mean:.1f}", (dot.mean, y), fontsize=8, **place)
            if len(dot.seeds) > 1:
                under = [y + 0.2] * len(dot.seeds)
                axes.plot(dot.seeds, under, "o", color=colour, fillstyle="none", markersize=4)
        axes.set_yticks(range(len(self.dots)), [dot.label for dot in self.dots])
        axes.set_ylim(len(self.dots) - 0.4, -0.7)
        low, high = axes.get_xlim()
        axes.set_xlim(max(low, -3), min(high, 103))
        axes.set(title=self.title, xlabel=f"{self.metric} (%), with its 95% interval")
        axes.set_ylabel(self.axis)
        axes.locator_params(axis="x", nbins=5, steps=[1, 2, 5, 10])
        axes.grid(axis="x", alpha=0.3)


@dataclass
class LossPanel:
    """Losses by step, on a logarithmic axis."""

    title: str
    curves: list[Curve]
    height: float = 2.8

    def draw(self, axes: Any) -> None:
        from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

        line_of = {}  # The seeds of a side share a label, which the legend shows once.
        for label, points, colour in self.curves:
            if points:
                steps = [step for step, _ in points]
                losses = [max(loss, 1e-6) for _, loss in points]  # A loss can round to zero.
                marker = "." if len(points) < 20 else ""
                (line_of[label],) = axes.plot(steps, losses, f"C{colour % 10}{marker}-", lw=1)
        axes.set(title=self.title, xlabel="step", ylabel="loss", yscale="log")
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.grid(alpha=0.3)
        axes.legend(line_of.values(), line_of.keys(), fontsize=8, frameon=False)


Panel = ScorePanel | LossPanel


@contextmanager
def _drawn(panels: list[Panel]) -> Iterator[Any]:
    """Yield a figure with up to three panels in a row, or four in a square."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = 1 if len(panels) < 4 else 2
    columns = math.ceil(len(panels) / rows)
    size = (_WIDTH * columns, max(panel.height for panel in panels) * rows)
    with rc_context(_STYLE):
        figure = Figure(size, layout="constrained")
        for number, panel in enumerate(panels, 1):
            panel.draw(figure.add_subplot(rows, columns, number))
        yield figure


def inline(panel: Panel) -> str:
    """Return a panel as an <svg> element. matplotlib escapes its text."""
    text = io.StringIO()
    with _drawn([panel]) as figure:
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    return "<svg" + text.getvalue().partition("<svg")[2]


def save(panels: list[Panel], path: Path) -> None:
    """Write a .png, .pdf or .svg file."""
    with _drawn(panels) as figure, atomic(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=200)
