"""HTML and SVG for the reports. They need no scripts or network, and `tag` escapes all data."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 62rem; margin: 0 auto; padding: 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccd } h3, h4 { margin: .6rem 0 .3rem }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-size: .9rem }
th, td { padding: .25rem .6rem; text-align: right; white-space: nowrap; overflow-wrap: normal }
tr { border-bottom: 1px solid #e3e6ec } tr > :first-child { text-align: left }
.grid { display: grid; gap: .5rem 1.5rem;
        grid-template-columns: repeat(auto-fill, minmax(min(14rem, 45%), 1fr)) }
.pair { grid-template-columns: repeat(auto-fit, minmax(min(17rem, 100%), 1fr)) }
.wide { grid-template-columns: repeat(auto-fill, minmax(min(24rem, 100%), 1fr)) }
article { border: 1px solid #ccd; border-radius: 6px; padding: .3rem 1rem 1rem; margin: 1rem 0 }
ol { margin: 0; padding-left: 1.5rem } figure { margin: 0 } small { color: #566 }
pre { white-space: pre-wrap; background: #f3f4f7; padding: .6rem; border-radius: 6px }
dl { display: grid; grid-template-columns: fit-content(40%) 1fr; gap: .2rem 1rem; font-size: .9rem }
dt { font-weight: 600 } dd { margin: 0 } summary { cursor: pointer }
.hit { color: #116329 } .miss { color: #b3261e }
mark { background: #fde8e6; color: #b3261e; font-size: .8rem; padding: 0 .3rem; white-space: pre }
.layer { display: grid; grid-template-columns: 4rem 1fr; font-size: .9rem; margin: .15rem 0 }
.layer span { padding: 0 .1rem; border-radius: 3px }
svg text { font-size: 10px; fill: #566 } polyline { fill: none; stroke-width: 1.3 }
@media (max-width: 46rem) {
  body { padding: .6rem } h1 { font-size: 1.4rem } table { font-size: .72rem; width: 100% }
  th, td { padding: .2rem .15rem; white-space: normal }
  .scores tr > :nth-child(2), .paired tr > :is(:nth-child(3), :nth-child(4)) { display: none }
}
"""
COLOURS = ("#2563eb", "#d97706", "#059669", "#db2777", "#7c3aed", "#0891b2", "#854d0e", "#475569")
_Points = Sequence[tuple[float, float]]
_LEFT, _RIGHT, _TOP, _BOTTOM = 30, 232, 8, 108  # the edges of a plot, in a 240 x 126 picture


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
    rows = [
        tag("tr", *(tag("td" if i else "th", cell) for cell in line))
        for i, line in enumerate(lines)
    ]
    return tag("div", tag("table", *rows), class_=f"scroll {kind}".strip())


def glossary(meanings: dict[str, str]) -> Html:
    entries = ((tag("dt", term), tag("dd", meaning)) for term, meaning in meanings.items())
    return tag("dl", *(part for entry in entries for part in entry))


def _chart(caption: str, top: str, bottom: str, shapes: list[Html]) -> Html:
    axes = tag("path", d=f"M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}", fill="none", stroke="#99a")
    scale = [_label(top, _LEFT - 3, _TOP + 5, "end"), _label(bottom, _LEFT - 3, _BOTTOM, "end")]
    svg = tag(
        "svg", tag("title", caption), axes, *scale, *shapes, viewBox="0 0 240 126", role="img"
    )
    return tag("figure", tag("figcaption", caption), svg)


def _label(text: str, x: float, y: float, anchor: str) -> Html:
    return tag("text", text, x=x, y=y, style=f"text-anchor: {anchor}")


def _place(x: float, y: float) -> tuple[float, float]:
    """Turn shares of the two axes, from 0 to 1, into a point of the picture."""
    return round(_LEFT + (_RIGHT - _LEFT) * x, 1), round(_BOTTOM - (_BOTTOM - _TOP) * y, 1)


def _line(points: _Points, colour: str) -> Html:
    return tag("polyline", points=" ".join(f"{x},{y}" for x, y in points), stroke=colour)


def curves(caption: str, lines: list[tuple[str, _Points]]) -> Html:
    """Draw a line chart. Each line is given as a colour and its (step, value) points."""
    last = max(step for _, points in lines for step, _ in points)
    top = max(value for _, points in lines for _, value in points) or 1
    shapes = [_label(f"step {last}", _RIGHT, _BOTTOM + 13, "end")]
    for colour, points in lines:
        coarse = points[:: len(points) // 400 + 1]  # The picture cannot show more points.
        placed = [_place(step / last, value / top) for step, value in coarse]
        shapes.append(_line(placed, colour))
        shapes += [tag("circle", cx=x, cy=y, r=2, fill=colour) for x, y in placed[-1:]]
    return _chart(caption, f"{top:.2g}", "0", shapes)


class Dot(NamedTuple):
    colour: str
    label: str
    value: float  # in percent
    margin: float
    singles: list[float]  # the values whose mean this is
    bounds: Sequence[float] = ()  # the ends of the error bar, if it is not centred on the value

    @property
    def _ends(self) -> Sequence[float]:
        return self.bounds or (self.value - self.margin, self.value + self.margin)


def intervals(caption: str, dots: list[Dot], joined: bool) -> Html:
    """Draw evenly spaced dots with error bars. A ring shows one of the values behind a mean."""
    lowest = min(min(dot._ends[0], *dot.singles) for dot in dots)
    floor, shapes, centres = max(10 * int(lowest / 10), 0), [], []
    for i, dot in enumerate(dots):
        colour, label, (least, most) = dot.colour, dot.label, dot._ends
        heights = (max(least, floor), min(most, 100), dot.value, *dot.singles)
        shares = ((height - floor) / (100 - floor) for height in heights)
        low, high, (x, y), *rings = (_place((i + 0.5) / len(dots), share) for share in shares)
        title = tag("title", f"{dot.value:.1f} ({least:.1f}-{most:.1f})")
        shapes += [_line([low, high], colour), _label(label, x, _BOTTOM + 13, "middle")]
        shapes.append(tag("circle", title, cx=x, cy=y, r=2, fill=colour))
        for _, ring in rings if rings[1:] else ():
            shapes.append(tag("circle", cx=x + 6, cy=ring, r=1.5, fill="none", stroke=colour))
        centres.append((x, y))
    return _chart(caption, "100", str(floor), [_line(centres, "#ccd")] * joined + shapes)
