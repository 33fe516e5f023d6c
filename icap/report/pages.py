"""The HTML pages about one run, and about a comparison. They need no scripts or network.

This file gathers what a page shows, and `templates/` lays it out. Jinja escapes every value, so a
user's text stays text.
"""

import math
from collections import Counter
from functools import partial
from typing import Any

from jinja2 import Environment, PackageLoader

from data import Example
from icap.attention import word_attention
from icap.checkpoints import read_log
from icap.errors import UserError
from icap.report import compare, results
from icap.report.compare import Side
from icap.report.replies import describe_step, details
from icap.report.results import COLUMNS, Scored, bounds, means, percent
from icap.rows import Row
from icap.runs.changes import flat
from icap.runs.folder import Run
from prompter import ICap

SAMPLES, PICTURES = 6, 3
Curve = list[tuple[int, float]]  # Each point is a step and a loss.
_PAGES = Environment(loader=PackageLoader("icap.report"), autoescape=True)
_PAGES.globals |= {"compare": compare, "results": results}


def _curve(log: list[dict[str, Any]], training: str, key: str = "loss") -> Curve:
    return [(own["step"], own[key]) for own in log if own["training"] == training and key in own]


def loss_chart(caption: str, curves: list[tuple[int, Curve]]) -> dict[str, Any]:
    """Turn curves, each with its colour's number, into shares of the chart's two axes."""
    last = max(step for _, points in curves for step, _ in points)
    # The loss axis is logarithmic, and runs between two powers of ten. A loss can round to zero.
    logs = {loss: math.log10(max(loss, 1e-6)) for _, points in curves for _, loss in points}
    low, high = math.floor(min(logs.values())), math.floor(max(logs.values())) + 1
    lines = []
    for colour, points in curves:
        coarse = points[:: len(points) // 400 + 1]  # The picture cannot show more points.
        lines.append((colour, [(x / last, (logs[y] - low) / (high - low)) for x, y in coarse]))
    return {"caption": caption, "lines": lines, "last": last, "bottom": 10**low, "top": 10**high}


def _by_hops(scored: Scored) -> list[list[str]]:
    """Tabulate the main metrics by the length of the gold chain."""
    hops = [len(example.facts) for example in scored.run.gold]
    lengths = sorted(set(hops))
    lines = [["row", "metric", *(f"{n} hop{'s' * (n > 1)} ({hops.count(n)})" for n in lengths)]]
    for row, scores in scored.scores.items():
        each = [means([s for s, h in zip(scores, hops, strict=True) if h == n]) for n in lengths]
        for metric in compare.headline(means(scores)):
            figures = (f"{own[metric]:.1f}" if metric in own else "" for own in each)
            lines.append([row, COLUMNS[metric], *figures])
    return lines


def _pictures(scored: Scored, row: Row) -> dict[str, list[Any]]:
    """For the first few questions of several hops, describe each step of the row's recall."""
    method, pictures = scored.run.load(row.training), dict[str, list[Any]]()
    pairs = zip(scored.run.gold, scored.predictions[row], strict=True)
    for example, said in sorted(pairs, key=lambda pair: len(pair[0].facts) == 1)[:PICTURES]:
        for j, fact in enumerate(said["recalled"]):
            context = (example.question, *said["recalled"][:j])
            words = word_attention(method, context) if isinstance(method, ICap) else []
            if told := details(describe_step(method, context)):
                pictures.setdefault(example.question, []).append((fact, told, words))
    return pictures


def first_error(example: Example, chain: list[str]) -> int | None:
    """Return the index of the first gold fact that the chain lacks at its place."""
    said = chain + [""] * len(example.facts)
    wrong = (j for j, fact in enumerate(example.facts) if fact.lower() != said[j].lower())
    return next(wrong, None)


def _failures(run: Run, errors: dict[int, int]) -> list[list[object]]:
    """Count chains by their first wrong step, and by whether the PLM knew that step's fact."""
    known = run.known()
    counts = Counter((j + 1, known.get(run.gold[i].facts[j])) for i, j in errors.items())
    kinds: dict[bool | None, str] = {True: "PLM knew it", False: "did not know it"}
    kinds |= {None: "not probed"} if any(knew is None for _, knew in counts) else {}
    rows = {step: [counts[step, knew] for knew in kinds] for step, _ in counts}
    lines: list[list[object]] = [[step, sum(rows[step]), *rows[step]] for step in sorted(rows)]
    return [["first wrong step", "chains", *kinds.values()], *lines]


def run_page(scored: Scored, wanted: str | None = None) -> str:
    run, row, log = scored.run, results.showcase(scored.run, wanted), read_log(scored.run.path)
    # Beside each of the row's chains stands that of the best other method.
    others = [r for r in scored.scores if r.recalls and r.family != row.family and not r.kind]
    others.sort(key=lambda r: (r == "unprompted", -sum(means(scored.scores[r]).values())))
    chains = (said["recalled"] for said in scored.predictions[row])
    errors = {i: j for i, j in enumerate(map(first_error, run.gold, chains)) if j is not None}
    losses = [
        loss_chart(name, [(0, _curve(log, name)), (1, _curve(log, name, "valid_loss"))])
        for name in dict.fromkeys(entry["training"] for entry in log)
    ]
    return _PAGES.get_template("run.html").render(
        title="icap: {dataset}, {preset} preset, seed {seed}".format(**vars(run.settings)),
        scored=scored,
        settings=flat(run.settings),
        by_hops=_by_hops(scored),
        losses=losses,
        shown=[row, *others[:1]],
        first=range(len(run.gold))[:SAMPLES],
        pictures=_pictures(scored, row),
        failed=errors,
        failures=_failures(run, errors),
    )


def _plotted(others: list[Side], wanted: str | None) -> list[Row]:
    """Choose a row to plot for the base and for each other side: `wanted`, or one that differs."""
    choices = {row for side in others for pair in side.partners.items() for row in pair}
    if not all(side.partners for side in others) or wanted not in [*choices, None]:
        raise UserError(f"--row must be one that the runs share: {', '.join(sorted(choices))}")

    def dullness(side: Side, row: Row) -> tuple[bool, ...]:
        other = side.partners[row]  # It is another row only for a method that the base lacks.
        return wanted != row, wanted != other, row == other, row in side.equal, row == "unprompted"

    rows = [min(side.partners, key=partial(dullness, side)) for side in others]
    return [others[0].partners[rows[0]], *rows]


def _axis(plotted: list[tuple[Side, Row]]) -> tuple[str, list[str]]:
    """Sort and label the sides by the one setting that varies. Failing that, number them."""
    flags = {flag for side, _ in plotted for flag in side.changed} - {"--train-seed"}
    flags = {flag for flag in flags if not flag.endswith("-min-steps")}  # --NAME-epochs resets it.
    if len(flags) != 1 or "--method" in flags or any(side.code_changed for side, _ in plotted):
        return "run", [f"{i} {row}" for i, (_, row) in enumerate(plotted, 1)]
    value = {side: side.run.values().get(min(flags).removeprefix("--")) for side, _ in plotted}
    plotted.sort(key=lambda pair: (value[pair[0]] is not None, value[pair[0]]))
    return min(flags), [compare.spelt(value[side]) for side, _ in plotted]


def comparison_page(each: list[Scored], wanted: str | None = None) -> str:
    base, *others = sides = compare.sides(each)
    axis, labels = _axis(plotted := list(zip(sides, _plotted(others, wanted), strict=True)))
    rows, plots, curves = " and ".join(dict.fromkeys(row for _, row in plotted)), [], []
    for metric in compare.headline(set.intersection(*(set(s.scores[row]) for s, row in plotted))):
        figures = (side.figures(row, metric) for side, row in plotted)
        dots = [(percent(scores), bounds(scores), seeds) for scores, seeds in figures]
        floor = 10 * int(min(min(*ends, *seeds) for _, ends, seeds in dots) / 10)
        plots.append((f"{COLUMNS[metric]} of {rows} by {axis}", floor, dots))
    for colour, (side, row) in enumerate(plotted):
        curves += [(colour, _curve(read_log(own.run.path), row.training)) for own in side.each]
    return _PAGES.get_template("comparison.html").render(
        title=f"icap: a comparison by {axis} on {base.run.settings.dataset}",
        base=base,
        sides=[side for side, _ in plotted],
        labels=labels,
        plots=plots,
        losses=any(own for _, own in curves) and loss_chart(f"Training loss of {rows}", curves),
        sections=[compare.section(side, base) for side in others],
    )
