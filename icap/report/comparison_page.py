"""The report about a comparison."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from icap.checkpoints import read_log
from icap.errors import UserError
from icap.report import compare, figures, pooling, results, sharing
from icap.report.intervals import bounds, percent
from icap.report.sides import Side
from icap.rows import Row


class Plotted(NamedTuple):
    side: Side
    row: Row
    label: str


def report(sides: list[Side], wanted: str | None = None) -> sharing.Report:
    base, *others = sides
    show = _naming(sides)
    flag = _varied_flag(sides)
    plotted = _plotted(sides, _rows_to_plot(sides, wanted), flag, show)
    panels = _panels(plotted, flag)

    keys = ["difference", "low", "high", "wins", "losses"]
    table: list[list[Any]] = [["run", "row", "metric", "base", "this", *keys]]
    for side in others:
        for row in side.partners:
            for metric, paired in side.paired[row].items():
                names = [compare.name_of(side, show), side.label(row), metric]
                table.append([*names, *side.both(row, metric), *(paired[key] for key in keys)])

    def page() -> str:
        return sharing.render(
            "comparison.html",
            title=f"icap: a comparison by {flag or 'run'} on {base.run.settings.dataset}",
            panels=panels,
            base=compare.name_of(base, show),
            notes=[*compare.history(base.run, show), pooling.NOTE],
            sections=[compare.section(side, show, to_share=True) for side in others],
        )

    return sharing.Report(page, panels, table)


def _naming(sides: list[Side]) -> compare.Naming:
    """Show only a path's last part. Two runs whose folders have one name are numbered."""
    runs = [scored.run for side in sides for scored in side.runs]
    last_part = partial(sharing.last_part, hub_names={name for r in runs for name in r.revisions})
    paths = list(dict.fromkeys(run.path for run in runs))

    def show(path: str | Path) -> str:
        namesakes = [other for other in paths if last_part(other) == last_part(path)]
        if Path(path) in namesakes and len(namesakes) > 1:
            return f"{last_part(path)} ({namesakes.index(Path(path)) + 1})"
        return last_part(path)

    return show


def _rows_to_plot(sides: list[Side], wanted: str | None) -> list[Row]:
    """Choose a row for each side: `wanted`, or else the one that has the most to show."""
    others = sides[1:]
    choices = {row for side in others for pair in side.partners.items() for row in pair}
    if not all(side.partners for side in others) or (wanted and wanted not in choices):
        raise UserError(f"--row must be one that the runs share: {', '.join(sorted(choices))}")

    def interest(side: Side, row: Row) -> tuple[bool, ...]:
        partner = side.partners[row]
        is_new = row != partner
        return (
            row == wanted,
            partner == wanted,
            is_new,
            not side.is_equal(row),
            row.family != "unprompted",
        )

    rows = [max(side.partners, key=partial(interest, side)) for side in others]
    return [others[0].partners[rows[0]], *rows]


def _varied_flag(sides: list[Side]) -> str:
    """Return the one flag in which the sides differ, or "" if there is no such flag."""
    flags = {flag for side in sides for flag in side.changed} - {"--train-seed"}
    flags = {flag for flag in flags if not flag.endswith("-min-steps")}  # --NAME-epochs resets it.
    if len(flags) != 1 or any(side.edits for side in sides):
        return ""
    (flag,) = flags
    return flag if flag.startswith("--") and flag != "--method" else ""


def _plotted(sides: list[Side], rows: list[Row], flag: str, show: compare.Naming) -> list[Plotted]:
    """Label the sides by the flag's value, in its order. With no flag, label them by folder."""
    pairs = list(zip(sides, rows, strict=True))
    if flag:
        value = {side: side.run.values().get(flag.removeprefix("--")) for side in sides}
        pairs.sort(key=lambda pair: (value[pair[0]] is not None, value[pair[0]]))
    plotted = []
    for side, row in pairs:
        label = show(compare.spelt(value[side]) if flag else side.run.path)
        if len(side.runs) > 1 and not flag:
            label += f" and {len(side.runs) - 1} more"
        if len(set(rows)) > 1:
            label += f" ({row})"
        plotted.append(Plotted(side, row, label))
    return plotted


def _panels(plotted: list[Plotted], flag: str) -> list[figures.Panel]:
    rows = " and ".join(dict.fromkeys(row for _, row, _ in plotted))
    shared = set.intersection(*(set(side.scores[row]) for side, row, _ in plotted))
    panels: list[figures.Panel] = []
    for metric in results.headline(shared):
        dots = []
        for colour, (side, row, label) in enumerate(plotted):
            scores = side.by_question(row, metric)
            seeds = side.by_seed(row, metric)
            dots.append(figures.Dot(label, percent(scores), bounds(scores), seeds, colour))
        name = results.heading(metric)
        panels.append(figures.ScorePanel(f"{name} of {rows}", name, dots, flag))

    curves = []
    for colour, (side, row, label) in enumerate(plotted):
        for scored in side.distinct[row]:
            log = read_log(scored.run.path)
            curves.append(
                figures.curve(log, row.training, "loss", f"{flag} {label}".strip(), colour)
            )
    if any(curve.points for curve in curves):
        panels.append(figures.LossPanel(f"Training loss of {rows}", curves))
    return panels
