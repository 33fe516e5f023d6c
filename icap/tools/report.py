"""`evaluate.py --report FILE`: a page, a figure or a table, by the file's suffix.

A report is made to be shared, so it shows no code and no path, and a user's text stays text.
"""

import argparse
import csv
import io
import math
import os
import re
import textwrap
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
from jinja2 import Environment, FileSystemLoader
from matplotlib import ticker
from matplotlib.figure import Figure

import evaluate
from icap import attention, rows
from icap.checkpoints import losses_in, read_log
from icap.errors import UserError
from icap.files import Record, write
from icap.rows import Row, Scores, percent
from icap.runs import Run
from icap.tools import compare, failures, predictions

Series = dict[str, list[Scores]]  # by label, the scores of each training seed
Curves = dict[str, list[dict[int, float]]]  # by label, each seed's losses by step
Panels = dict[str, Callable[[Any], None]]  # by title, a function that draws on matplotlib's axes
# For each suffix, this is how a file begins if it is one of our reports.
OURS = {
    ".html": rb"\s*<!doctype html>.{0,200}<title>icap: ",
    ".png": rb".{0,100}Software\0icap",
    ".pdf": rb"%PDF-1\.4\n%\xac\xdc.*/Creator \(icap\)",
    ".svg": rb".{0,1000}<dc:title>icap</dc:title>",
    ".csv": rb"(run,)?row,(hops,)?metric,(score|base,this,difference),low,high,",
}
# With no date in it, the same report gives the same bytes.
METADATA: Any = {
    "png": {"Software": "icap"},
    "pdf": {"Creator": "icap", "CreationDate": None},
    "svg": {"Creator": "icap", "Date": None},
}
STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # A "$" in a run's name stays a "$".
    "svg.fonttype": "none",  # Text stays text, so it can be searched and selected.
    "svg.hashsalt": "icap",
}


def main(args: argparse.Namespace) -> rows.Output:
    path = args.report
    suffix = path.suffix.lower()
    if suffix not in OURS or (args.predictions and suffix == ".html"):
        raise UserError(f"Name a file that ends in {', '.join(OURS)}. Only a run has a page.")
    if path.exists() and path.read_bytes() and not re.match(OURS[suffix], path.read_bytes(), re.S):
        raise UserError(f"{path} exists, and is not a report of ours. Name a file that is new.")

    runs = tuple(map(Run.open, args.runs))
    cautions = compare.cautions(runs)
    losses: Panels = {}
    if args.compare:
        base, *others = sides = compare.sides_of(runs)
        series, losses = of_sides(sides, args.row)
        records = []
        for side in others:
            lines = compare.paired_lines(base, side, args.by_hops)
            records += [{"run": name_of(side)} | line for line in lines]
    elif runs:
        series = {str(row): seeds for row, seeds in compare.seeds_of(runs).items()}
        records = score_lines(series, args.by_hops)
    else:
        file = predictions.read(args)
        series = {"predictions": [evaluate.by_question(file.examples, file.predictions)]}
        records = score_lines(series, args.by_hops)
        cautions = file.cautions
    if not records or not series:
        raise UserError("there is no score to show. Has the run recalled, and is --row right?")

    panels = score_panels(series, args.by_hops) | losses
    if suffix == ".csv":
        write(path, spreadsheet(records, cautions))
    elif suffix != ".html":
        write(path, drawn(panels, suffix[1:], cautions))
    elif args.compare:
        write(path, comparison_page(sides, panels, cautions, args.by_hops))
    else:
        write(path, run_page(runs[0].on(args.device, args.dtype), args.row, panels))
    return [], [f"Wrote {path}"]


def score_lines(series: Series, by_hops: bool) -> list[Record]:
    """Return a line for each label and metric, and perhaps for each length of chain."""
    lines = []
    for label, seeds in series.items():
        for hops, scores in compare.split_up(compare.pool(seeds), by_hops).items():
            for metric, values in scores.items():
                low, high = rows.bounds(values.values())
                line = {"row": label, "hops": hops or None, "metric": metric}
                figures = {"score": percent(values.values()), "low": low, "high": high}
                lines.append(line | figures | {"questions": len(values)})
    return lines


def spreadsheet(records: list[Record], cautions: list[str]) -> str:
    """Every line has the cautions, so that no filter loses them. An empty column is dropped."""

    def inert(cell: object) -> object:  # A spreadsheet would run a text that starts like a formula.
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell

    records = [record | {"cautions": " ".join(cautions) or None} for record in records]
    columns = [key for key, value in records[0].items() if value is not None]
    text = io.StringIO()
    csv.writer(text).writerows([columns, *([inert(r[key]) for key in columns] for r in records)])
    return text.getvalue()


def name_of(side: compare.Seeds) -> str:
    """Name a side by its folders. The runs cls-0, cls-1 and cls-2 are "cls-*"."""
    names = [run.path.resolve().name for run in side]
    start = os.path.commonprefix(names)
    return f"{start}*" if names[1:] and start else " + ".join(names)


def labelled(sides: list[compare.Seeds]) -> dict[compare.Seeds, str]:
    """Name the sides by their folders or, if just one flag tells them apart, by its values."""
    flags = {key for side in sides for key in sides[0][0].differences(side[0], ["train-seed"])}
    if len(flags) == 1:
        (flag,) = flags
        values = {side: side[0].values()[flag] for side in sides}
        if len(set(map(str, values.values()))) == len(sides):
            # A limit of 0 means all, so it comes last.
            order = sorted(sides, key=lambda side: (not values[side], values[side] or 0))
            return {side: f"--{flag} {compare.spelt(flag, values[side])}" for side in order}
    names = list(map(name_of, sides))
    if len(set(names)) < len(names):
        names = [f"{name} ({number})" for number, name in enumerate(names, 1)]
    return dict(zip(sides, names, strict=True))


def of_sides(sides: list[compare.Seeds], wanted: str | None) -> tuple[Series, Panels]:
    """Choose what a comparison plots: each side's methods, or only `wanted` and its partner."""
    base, *others = sides
    shown: dict[compare.Seeds, list[Row]] = {side: [] for side in sides}
    for side in others:
        for row, partner in compare.partners(base, side).items():
            if wanted in (row, partner) or (not wanted and row in compare.methods_of(side)):
                shown[side].append(row)
                shown[base].append(partner)
    series: Series = {}
    train: Curves = {}
    valid: Curves = {}
    for side, name in labelled(sides).items():
        logs = [read_log(run.path) for run in side]
        for row in shown[side]:
            series[f"{name}: {row}"] = compare.seeds_of(side)[row]
            train[f"{name}: {row}"] = [losses_in(log, row.training) for log in logs]
            valid[f"{name}: {row}"] = [losses_in(log, row.training, "valid_loss") for log in logs]
    titled = {"Training loss": train, "Valid loss": valid}
    return series, {title: partial(draw_losses, curves) for title, curves in titled.items()}


# Figures.


def score_panels(series: Series, by_hops: bool) -> Panels:
    """Return a panel for each main metric or, by hops, one of `exact` for each length."""
    lines = score_lines(series, by_hops)
    panels: Panels = {}
    for metric in ["exact"] if by_hops else compare.headline({line["metric"] for line in lines}):
        for hops in sorted({line["hops"] or 0 for line in lines}):
            dots = [x for x in lines if (x["metric"], x["hops"] or 0) == (metric, hops)]
            title = rows.HEADINGS[metric] + (f", {compare.in_hops(hops)}" if hops else "")
            panels[title] = partial(draw_scores, dots, series)
    return panels


def draw_scores(dots: list[Record], series: Series, axes: Any) -> None:
    """Draw each score as a dot with its 95% interval, and each training seed's as a ring."""
    for y, dot in enumerate(dots):
        colour = f"C{list(series).index(dot['row'])}"
        axes.hlines(y, dot["low"], dot["high"], color=colour)
        axes.plot(dot["score"], y, "o", color=colour, clip_on=False)
        axes.text(dot["score"], y - 0.2, f"{dot['score']:.1f}", fontsize=8, ha="center")
        if len(series[dot["row"]]) == 1:
            continue
        for seed in series[dot["row"]]:
            part = compare.split_up(seed, bool(dot["hops"]))[dot["hops"] or 0]
            place = (rows.means(part)[dot["metric"]], y + 0.2)
            axes.plot(*place, "o", color=colour, fillstyle="none", markersize=4)
    axes.set_yticks(range(len(dots)), [dot["row"] for dot in dots])
    axes.set(xlim=(-6, 106), ylim=(len(dots) - 0.4, -0.7), xlabel="%, with its 95% interval")


def draw_losses(curves: Curves, axes: Any) -> None:
    """Draw losses by step. The axis is logarithmic, unless a loss is not positive."""
    for i, (label, seeds) in enumerate(curves.items()):
        dashes = ("-", "--", ":")[i // 10 % 3]  # There are only ten colours.
        for losses in filter(None, seeds):
            marker = "." if len(losses) < 20 else ""
            axes.plot(
                losses.keys(), losses.values(), f"C{i % 10}{marker}{dashes}", lw=1, label=label
            )
    if axes.lines and all(min(line.get_ydata()) > 0 for line in axes.lines):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(ticker.LogFormatter(minor_thresholds=(2, 0.5)))
    axes.set(xlabel="step", ylabel="loss")


def drawn(panels: Panels, kind: str, cautions: Sequence[str] = ()) -> bytes:
    """Lay out up to three panels in a row. The cautions stand above them, and the legend below."""
    content = io.BytesIO()
    with matplotlib.rc_context(STYLE):
        figure = Figure(layout="constrained")
        columns = min(len(panels), 3)
        depth = math.ceil(len(panels) / columns)
        for number, (title, draw) in enumerate(panels.items(), 1):
            draw(figure.add_subplot(depth, columns, number, title=title))
        curves = [line for axes in figure.axes for line in axes.get_legend_handles_labels()[0]]
        legend = {line.get_label(): line for line in curves}  # Each label comes once.
        if legend:
            place: Any = {"loc": "outside lower center", "ncols": max(columns, 2), "frameon": False}
            figure.legend(legend.values(), map(str, legend), **place)
        lines = [line for text in cautions for line in textwrap.wrap(text, 60 * columns)]
        figure.suptitle("\n".join(lines), fontsize=8, color="firebrick")
        labels = [label.get_text() for axes in figure.axes for label in axes.get_yticklabels()]
        height = max(1.2 + 0.3 * len(figure.axes[0].get_yticks()), 2.8) * depth
        width = (3.4 + 0.08 * max(map(len, labels), default=0)) * columns
        figure.set_size_inches(width, height + 0.2 * (len(lines) + len(legend) / columns))
        figure.savefig(content, format=kind, dpi=200, metadata=METADATA[kind])
    return content.getvalue()


# Pages.


def render(template: str, **values: Any) -> str:
    """Fill in a file of `templates/`. Jinja escapes every value, and matplotlib a figure's text."""

    def svg(title: str, draw: Callable[[Any], None]) -> str:
        figure = drawn({title: draw}, "svg").decode()
        return re.sub(r"(?s)\A.*?(?=<svg)|<metadata>.*</metadata>", "", figure)

    pages = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"), autoescape=True
    )
    return pages.get_template(template).render(svg=svg, **values)


def comparison_page(
    sides: list[compare.Seeds], panels: Panels, cautions: list[str], by_hops: bool
) -> str:
    base = sides[0]
    sections = [
        (name_of(side), *compare.section(base, side, compare.describe(base, side), by_hops))
        for side in sides[1:]
    ]
    title = f"icap: a comparison on {base[0].settings.dataset}"
    values = {"base": name_of(base), "sections": sections, "note": compare.NOTE}
    return render("comparison.html", title=title, panels=panels, cautions=cautions, **values)


def run_page(run: Run, wanted: str | None, panels: Panels) -> str:
    scores = compare.scores_of(run)
    row = run.choose_row(wanted, list(scores))
    # Beside each of the row's chains stands that of the best other method.
    others = [other for other in scores if other.recalls and row.family != other.family == other]
    others.sort(key=lambda other: -rows.means(scores[other])["exact"])
    log = read_log(run.path)
    losses: Panels = {}
    for name, key in dict.fromkeys((entry["training"], key) for entry in log for key in entry):
        curves = {"train": [losses_in(log, name, key)]}
        if key == "loss":
            losses[name] = partial(
                draw_losses, curves | {"valid": [losses_in(log, name, "valid_loss")]}
            )
        elif key.endswith("_loss") and key != "valid_loss":
            losses[f"{name}: {key}"] = partial(draw_losses, curves)
    counts = failures.of_run(run, row)
    pictures = pictures_of(run, row)
    return render(
        "run.html",
        title="icap: {dataset}, {preset} preset, seed {seed}".format(**vars(run.settings)),
        gold=run.gold,
        summary=rows.summary(evaluate.results(run, scores)),
        cautions=run.cautions(runs_a_model=bool(pictures)),
        panels=panels,
        by_hops=compare.hops_table(scores),
        settings={
            flag: compare.spelt(flag, value) for flag, value in run.settings.values().items()
        },
        losses=losses,
        shown={name: run.predictions(name) for name in [row, *others[:1]]},
        score_one=evaluate.score_one,
        pictures=pictures,
        failure_summary=failures.summary(counts),
        failure_tables=failures.tables(counts),
    )


def pictures_of(run: Run, row: Row) -> dict[str, list[Any]]:
    """For three questions of several hops, show what the prompter reads and writes at each step."""
    pictures: dict[str, list[Any]] = {}
    pairs = zip(run.gold, run.predictions(row), strict=True)
    with suppress(Exception):  # An edit can break a picture in any way. Then it is left out.
        method: Any = run.load(row.training)
        for example, prediction in sorted(pairs, key=lambda pair: len(pair[0].facts) == 1)[:3]:
            for j, fact in enumerate(prediction["recalled"]):
                context = (example.question, *prediction["recalled"][:j])
                words = attention.word_attention(method, context)
                nearest = attention.beyond_chance(method, attention.nearest_words(method, context))
                if words or nearest:
                    pictures.setdefault(example.question, []).append((fact, words, nearest))
    return pictures
