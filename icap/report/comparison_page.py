"""The report about a comparison."""

import math
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from icap.checkpoints import losses_in
from icap.errors import UserError
from icap.report import compare, figures, pooling, sharing
from icap.report.sides import Side, of_methods
from icap.rows import Row

_LIMITS = ("--train-hops", "--train-questions", "--max-steps")  # For these, 0 means no limit.


class Plotted(NamedTuple):
    side: Side
    row: Row
    label: str


def report(sides: list[Side], wanted: str | None = None, by_hops: bool = False) -> sharing.Report:
    base, *others = sides
    show = _naming(sides)
    flag = _varied_flag(sides)
    panels = _panels(_plotted(_rows_to_plot(sides, wanted), flag, show), flag, by_hops)
    records = []
    cautions = list(base.cautions)
    for side in others:
        name = compare.name_of(side, show)
        cautions += [f"{name}: {text}" for text in side.own_cautions]
        for row in side.partners:
            records += [{"run": name} | record for record in side.records(row, by_hops)]

    def page() -> str:
        return sharing.render(
            "comparison.html",
            title=f"icap: a comparison by {flag or 'run'} on {base.run.settings.dataset}",
            panels=panels,
            base=compare.name_of(base, show),
            notes=[*compare.history(base.run, show), pooling.NOTE],
            cautions=base.cautions,
            sections=[compare.section(side, by_hops, show, to_share=True) for side in others],
        )

    return sharing.Report(page, panels, records, cautions)


def _naming(sides: list[Side]) -> compare.Naming:
    """Show only a path's last part. Two runs whose folders have one name are numbered."""
    runs = [scored.run for side in sides for scored in side.runs]
    last_part = partial(sharing.last_part, hub_names={name for r in runs for name in r.revisions})
    paths = list(dict.fromkeys(run.path for run in runs))

    def show(path: str | Path, flag: str = "") -> str:
        namesakes = [other for other in paths if last_part(other) == last_part(path)]
        if Path(path) in namesakes and len(namesakes) > 1:
            return f"{last_part(path)} ({namesakes.index(Path(path)) + 1})"
        return last_part(path, flag)

    return show


def _rows_to_plot(sides: list[Side], wanted: str | None) -> dict[Side, Row]:
    """Choose one row of the base, and for each other side the row that is paired with that one."""
    base, *others = sides
    names = {row for side in others for pair in side.partners.items() for row in pair}
    if not names or (wanted and wanted not in names):
        raise UserError(f"--row must be one that the runs share: {', '.join(sorted(names))}")

    def rows_for(partner: Row) -> dict[Side, Row]:
        rows = {base: partner}
        for side in others:
            paired = [row for row in side.partners if side.partners[row] == partner]
            if paired:  # A method that the base lacks has more to show.
                rows[side] = max(paired, key=lambda row: (row == wanted, row != partner))
        return rows

    def interest(rows: dict[Side, Row]) -> tuple[int, ...]:
        is_method = bool(of_methods(rows.values())) and len(rows) > 1
        has_moved = not all(side.is_equal(row) for side, row in rows.items())
        return wanted in rows.values(), is_method, len(rows), len({*rows.values()}), has_moved

    return max(map(rows_for, base.scores), key=interest)


def _varied_flag(sides: list[Side]) -> str:
    """Return the one flag in which the sides differ, or "" if there is no such flag."""
    flags = {flag for side in sides for flag in side.changed} - {"--train-seed"}
    flags = {flag for flag in flags if not flag.endswith("-min-steps")}  # --NAME-epochs resets it.
    if len(flags) != 1 or any(side.edits for side in sides):
        return ""
    (flag,) = flags
    tells_them_apart = len({_value(side, flag) for side in sides}) == len(sides)
    return flag if flag.startswith("--") and tells_them_apart else ""


def _value(side: Side, flag: str) -> Any:
    value = side.run.values().get(flag.removeprefix("--"))
    return math.inf if flag in _LIMITS and not value else value


def _plotted(rows: dict[Side, Row], flag: str, show: compare.Naming) -> list[Plotted]:
    """Label the sides by the flag's value, in its order. With no flag, label them by folder."""
    pairs = list(rows.items())
    if flag:
        value = {side: _value(side, flag) for side in rows}
        pairs.sort(key=lambda pair: (value[pair[0]] is not None, value[pair[0]]))
    plotted = []
    for side, row in pairs:
        label = show(compare.spelt(value[side]) if flag else side.run.path, flag)
        if flag and value[side] == math.inf:
            label = "all"
        if len(side.runs) > 1 and not flag:
            label += f" and {len(side.runs) - 1} more"
        if len(set(rows.values())) > 1:
            label += f" ({row})"
        plotted.append(Plotted(side, row, label))
    return plotted


def _panels(plotted: list[Plotted], flag: str, by_hops: bool) -> list[figures.Panel]:
    rows = " and ".join(dict.fromkeys(row for _, row, _ in plotted))
    series = [(label, side.seeds[row], colour) for colour, (side, row, label) in enumerate(plotted)]
    panels = figures.score_panels(series, f"of {rows}", by_hops, flag)

    # A training loss that falls while the valid loss rises shows overfitting.
    for title, key in {"Training loss": "loss", "Valid loss": "valid_loss"}.items():
        curves = []
        for colour, (side, row, label) in enumerate(plotted):
            for scored in side.distinct[row]:
                losses = losses_in(scored.run.log, row.training, key)
                curves.append(figures.Curve(f"{flag} {label}".strip(), losses, colour))
        if any(curve.losses for curve in curves):
            panels.append(figures.LossPanel(f"{title} of {rows}", curves))
    return panels
