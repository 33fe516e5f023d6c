"""HTML and SVG for the reports. They need no scripts or network, and `tag` escapes all data."""

import math
from collections.abc import Sequence
from html import escape
from itertools import chain, cycle
from pathlib import Path

from icap.files import read_text
from icap.report.results import bounds, percent, with_bounds

STYLE = read_text(Path(__file__).with_name("style.css"))
COLOURS = ("#2563eb", "#d97706", "#059669", "#db2777", "#7c3aed", "#0891b2", "#854d0e", "#475569")
_Points = Sequence[tuple[float, float]]
_LEFT, _RIGHT, _TOP, _BOTTOM = 38, 232, 8, 108  # the edges of a plot, in a 240 x 126 picture


class Html(str):
    """A string that is markup already. `tag` treats any other string as text."""


def tag(name: str, *children: object, **attributes: object) -> Html:
    inside = "".join(c if isinstance(c, Html) else escape(str(c)) for c in children)
    options = "".join(f' {k.rstrip("_")}="{escape(str(v))}"' for k, v in attributes.items())
    return Html(f"<{name}{options}>{inside}</{name}>")


def page(title: str, body: list[Html]) -> str:
    meta = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head = tag("head", Html(meta), tag("title", title), tag("style", Html(STYLE)))
    html = tag("html", head, tag("body", tag("h1", title), *body), lang="en")
    return f"<!doctype html>\n{html}\n"


def table(lines: list[list[str]], kind: str = "") -> Html:
    cells = ([tag("td" if i else "th", cell) for cell in line] for i, line in enumerate(lines))
    rows = (tag("tr", *own) for own in cells)
    return tag("div", tag("table", *rows), class_=f"scroll {kind}".strip())


def grid(blocks: list[Html], kind: str = "") -> Html:
    return tag("div", *blocks, class_=f"grid {kind}")


def glossary(title: str, meanings: dict[str, str]) -> Html:
    entries = ((tag("dt", term), tag("dd", meaning)) for term, meaning in meanings.items())
    return tag("details", tag("summary", title), tag("dl", *chain.from_iterable(entries)))


def _chart(caption: str, top: str, bottom: str, shapes: list[Html]) -> Html:
    axes = tag("path", d=f"M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}", fill="none", stroke="#99a")
    scale = [_label(top, _LEFT - 3, _TOP + 5, "end"), _label(bottom, _LEFT - 3, _BOTTOM, "end")]
    inside = [tag("title", caption), axes, *scale, *shapes]
    svg = tag("svg", *inside, viewBox="0 0 240 126", role="img")
    return tag("figure", tag("figcaption", caption), svg)


def _label(text: str, x: float, y: float, anchor: str) -> Html:
    return tag("text", text, x=x, y=y, style=f"text-anchor: {anchor}")


def _place(x: float, y: float) -> tuple[float, float]:
    """Turn shares of the two axes, from 0 to 1, into a point of the picture."""
    return round(_LEFT + (_RIGHT - _LEFT) * x, 1), round(_BOTTOM - (_BOTTOM - _TOP) * y, 1)


def _line(points: _Points, colour: str) -> Html:
    return tag("polyline", points=" ".join(f"{x},{y}" for x, y in points), stroke=colour)


def curves(caption: str, lines: Sequence[tuple[str, _Points]]) -> Html:
    """Draw a line chart with a logarithmic axis. A line is a colour and its (step, loss) points."""
    last = max(step for _, points in lines for step, _ in points)
    # The axis runs between two powers of ten. A loss can round to zero, so there is a floor.
    logs = {value: math.log10(max(value, 1e-6)) for _, points in lines for _, value in points}
    low, high = math.floor(min(logs.values())), math.floor(max(logs.values())) + 1
    shapes = [_label(f"step {last}", _RIGHT, _BOTTOM + 13, "end")]
    for colour, points in lines:
        coarse = points[:: len(points) // 400 + 1]  # The picture cannot show more points.
        placed = [_place(step / last, (logs[value] - low) / (high - low)) for step, value in coarse]
        shapes.append(_line(placed, colour))
        shapes += [tag("circle", cx=x, cy=y, r=2, fill=colour) for x, y in placed[-1:]]
    return _chart(caption, f"{10**high:g}", f"{10**low:g}", shapes)


def intervals(caption: str, dots: list[tuple[str, list[float], list[float]]]) -> Html:
    """Draw dots with error bars. A dot is a label, its questions' scores, and each seed's mean."""
    lowest = min(min(bounds(scores)[0], *seeds) for _, scores, seeds in dots)
    floor, shapes = 10 * int(lowest / 10), []
    for i, (colour, (label, scores, seeds)) in enumerate(zip(cycle(COLOURS), dots)):
        mean, ends = percent(scores), bounds(scores)
        shares = ((height - floor) / (100 - floor) for height in (*ends, mean, *seeds))
        low, high, (x, y), *rings = (_place((i + 0.5) / len(dots), share) for share in shares)
        title = tag("title", with_bounds(mean, ends))
        shapes += [_line([low, high], colour), _label(label, x, _BOTTOM + 13, "middle")]
        shapes.append(tag("circle", title, cx=x, cy=y, r=2, fill=colour))
        for _, ring in rings if rings[1:] else ():
            shapes.append(tag("circle", cx=x + 6, cy=ring, r=1.5, fill="none", stroke=colour))
    return _chart(caption, "100", str(floor), shapes)
