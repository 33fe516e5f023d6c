"""The figures of a report. matplotlib is imported only when one is drawn."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from evaluate import percent
from icap.errors import warn
from icap.report import scoring
from icap.report.intervals import bounds
from icap.text import counted

_WIDTH = 4.0  # inches for each panel
_LINE = 0.19  # inches for each line of a legend or of a caution
_FONT = "DejaVu Sans"  # matplotlib brings this one along.
_STYLE: Any = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # A "$" in a run's name stays a "$".
    "text.usetex": False,
    "svg.fonttype": "none",  # Text stays text, so it can be searched and selected.
    "svg.hashsalt": "icap",
    "pdf.fonttype": 42,
}
# With no date in it, the same report gives the same bytes. `sharing.py` knows ours by this name.
_METADATA: Any = {
    "png": {"Software": "icap"},
    "pdf": {"Creator": "icap", "CreationDate": None},
    "svg": {"Creator": "icap", "Date": None},
    "inline": dict.fromkeys(["Creator", "Date", "Format", "Type"]),
}
Escapes = dict[int, str]  # for `str.translate`: how to write the characters that no font has


class Dot(NamedTuple):
    label: str
    mean: float
    ends: list[float]
    seeds: list[float]  # each training seed's own mean
    colour: int


class Curve(NamedTuple):
    label: str
    losses: dict[int, float]  # by step
    colour: int


def _look(colour: int, drawn: Sequence[Dot | Curve]) -> dict[str, Any]:
    """Give each number a colour of its own. Beyond ten, neighbours also differ in their dashes."""
    from matplotlib import colormaps

    count = 1 + max(each.colour for each in drawn)
    if count <= 10:
        return {"color": f"C{colour}", "linestyle": "-"}
    shade = colormaps["turbo"].resampled(count)(colour)
    return {"color": shade, "linestyle": ("-", "--", ":")[colour % 3]}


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

    def draw(self, axes: Any, escapes: Escapes) -> None:
        for y, dot in enumerate(self.dots):
            colour = _look(dot.colour, self.dots)["color"]
            axes.hlines(y, *dot.ends, color=colour)
            axes.plot(dot.mean, y, "o", color=colour, clip_on=False)
            place = {"xytext": (0, 5), "textcoords": "offset points", "ha": "center"}
            axes.annotate(f"{dot.mean:.1f}", (dot.mean, y), fontsize=8, **place)
            if len(dot.seeds) > 1:
                under = [y + 0.2] * len(dot.seeds)
                axes.plot(dot.seeds, under, "o", color=colour, fillstyle="none", markersize=4)
        axes.set_yticks(range(len(self.dots)), [dot.label.translate(escapes) for dot in self.dots])
        axes.set_ylim(len(self.dots) - 0.4, -0.7)
        low, high = axes.get_xlim()
        axes.set_xlim(max(low, -3), min(high, 103))
        axes.set(xlabel=f"{self.metric} (%), with its 95% interval", ylabel=self.axis)
        axes.locator_params(axis="x", nbins=5, steps=[1, 2, 5, 10])
        axes.grid(axis="x", alpha=0.3)


@dataclass
class LossPanel:
    """Losses by step. The axis is logarithmic, unless a loss is negative."""

    title: str
    curves: list[Curve]
    height: float = 2.8

    def draw(self, axes: Any, escapes: Escapes) -> None:
        from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

        for label, losses, colour in self.curves:
            if losses:
                heights = [loss or 1e-6 for loss in losses.values()]  # A loss can round to zero.
                look = _look(colour, self.curves) | {"marker": "." if len(losses) < 20 else ""}
                axes.plot(list(losses), heights, label=label.translate(escapes), lw=1, **look)
        if not any(loss < 0 for curve in self.curves for loss in curve.losses.values()):
            axes.set_yscale("log")
            low, high = axes.get_ylim()
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(NullFormatter())
        axes.set(xlabel="step", ylabel="loss")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.grid(alpha=0.3)


Panel = ScorePanel | LossPanel
Series = tuple[str, list[scoring.Scores], int]  # a label, each seed's scores, and a colour


def score_panels(series: list[Series], of: str, by_hops: bool, axis: str = "") -> list[Panel]:
    """Return a panel for each main metric or, by hops, the first metric's for each length."""
    metrics = scoring.headline({metric for _, seeds, _ in series for metric in seeds[0]})
    panels: list[Panel] = []
    for metric in metrics[:1] if by_hops else metrics:
        name = scoring.heading(metric)
        dots: dict[int | None, list[Dot]] = {}
        for label, seeds, colour in series:
            for hops, dot in _dots(label, seeds, colour, metric, by_hops).items():
                dots.setdefault(hops, []).append(dot)
        for hops in dots:
            title = f"{name} {of}, {counted(hops, 'hop')}" if hops else f"{name} {of}"
            panels.append(ScorePanel(title, name, dots[hops], axis))
    return panels


def _dots(
    label: str, seeds: list[scoring.Scores], colour: int, metric: str, by_hops: bool
) -> dict[int | None, Dot]:
    """Return one series' dot for a metric, or its dot for each length of chain."""
    seeds = [{metric: seed[metric]} if metric in seed else {} for seed in seeds]
    each = [scoring.parts(seed, by_hops) for seed in seeds]
    dots = {}
    for hops, scores in scoring.parts(scoring.pooled(seeds), by_hops).items():
        if scores:
            values = scores[metric].values()
            by_seed = [percent(parts[hops][metric].values()) for parts in each]
            dots[hops] = Dot(label, percent(values), bounds(values), by_seed, colour)
    return dots


def _fonts_for(text: str) -> tuple[list[str], set[int]]:
    """Return the installed fonts that the text needs, and the characters that none of them has."""
    from matplotlib import font_manager

    usual = font_manager.get_font(font_manager.findfont(_FONT))
    lacking = set(map(ord, text)) - usual.get_charmap().keys()
    families = [_FONT]
    for path in sorted(font_manager.findSystemFonts()) if lacking else []:
        with suppress(RuntimeError, OSError):  # matplotlib cannot read every font.
            font = font_manager.get_font(path)
            # A Mac's LastResort has every character, but each of them is a box.
            if lacking & font.get_charmap().keys() and "Resort" not in font.family_name:
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                lacking -= font.get_charmap().keys()
    return families, lacking


def drawn(panels: list[Panel], kind: str, cautions: Sequence[str] = ()) -> bytes:
    """Return the content of a "png", "pdf" or "svg" file. An "inline" figure is an SVG too."""
    from matplotlib import rc_context

    families, lacking = _fonts_for(f"{panels}{cautions}")
    is_svg = kind in ("svg", "inline")  # Whoever views an SVG draws its text, with their own fonts.
    escapes = {} if is_svg else {code: ascii(chr(code))[1:-1] for code in lacking}
    if escapes:
        some = "".join(map(chr, sorted(escapes)[:10]))
        warn(f"no font here has {some}, so the figure gives their codes. An .svg file shows them.")
    content = io.BytesIO()
    with rc_context(_STYLE | {"font.family": [*families, "sans-serif"]}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = _figure(panels, cautions, escapes)
        figure.savefig(content, format="svg" if is_svg else kind, dpi=200, metadata=_METADATA[kind])
    return content.getvalue()


def _figure(panels: list[Panel], cautions: Sequence[str], escapes: Escapes) -> Any:
    """Lay out up to three panels in a row. The cautions stand above them, and the legend below."""
    from matplotlib.figure import Figure

    rows = math.ceil(len(panels) / 3)
    columns = math.ceil(len(panels) / rows)
    figure = Figure(layout="constrained")
    line_of: dict[Any, Any] = {}  # The seeds of a side share a label, so it comes once.
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number, title=panel.title.translate(escapes))
        panel.draw(axes, escapes)
        if isinstance(panel, LossPanel):
            line_of |= {line.get_label(): line for line in axes.lines}

    characters = 55 * columns  # About this many fit across the figure.
    lines = [
        line for text in cautions for line in textwrap.wrap(text.translate(escapes), characters)
    ]
    if lines:
        figure.suptitle("\n".join(lines), fontsize=8, color="firebrick")
    across = max(characters // (8 + max(map(len, line_of), default=0)), 1)
    if line_of:
        look: Any = {"ncols": across, "fontsize": 8, "frameon": False}
        figure.legend(list(line_of.values()), list(line_of), loc="outside lower center", **look)
    margins = _LINE * (len(lines) + math.ceil(len(line_of) / across))
    figure.set_size_inches(_WIDTH * columns, max(panel.height for panel in panels) * rows + margins)
    return figure


def inline(panel: Panel) -> str:
    """Return a panel as an <svg> element. matplotlib escapes its text."""
    return "<svg" + drawn([panel], "inline").decode().partition("<svg")[2]
