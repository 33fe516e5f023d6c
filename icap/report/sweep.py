"""The HTML page that compares several runs."""

from itertools import cycle

from icap.errors import UserError
from icap.report import markup
from icap.report.compare import NOTE, Side, headline, section, sides, spelt
from icap.report.markup import COLOURS, tag
from icap.report.page import legend, losses
from icap.report.results import COLUMNS, Scored, bounds, cells, percent, results
from icap.rows import Row


def _plotted_rows(every: list[Side], wanted: str | None) -> list[Row]:
    """Choose the row to plot for each side. A new method stands beside the base's method."""
    choices = []
    for row in every[0].scores:
        paired = [[own for own, other in side.partners.items() if other == row] for side in every]
        if all(paired):
            # Prefer the row that was asked for, and after that a method that the base lacks.
            choices.append([min(own, key=lambda r: (r != wanted, r == row)) for own in paired])
    if not (found := [rows for rows in choices if wanted in [*rows, None]]):
        names = dict.fromkeys(row for rows in choices for row in rows)
        raise UserError(f"--row must be one that the runs can be compared on: {', '.join(names)}")

    def dullness(rows: list[Row]) -> tuple[bool, ...]:
        scores = [side.scores[row] for side, row in zip(every, rows, strict=True)]
        return len(set(rows)) == 1, all(own == scores[0] for own in scores), "unprompted" in rows

    return min(found, key=dullness)


def _axis(every: list[Side], rows: list[Row]) -> tuple[str, list[tuple[str, Side, Row]]]:
    """Find the one flag that varies, and sort the sides by it. If none does, number the sides."""
    flags = {flag for side in every for flag in side.changed}
    flags = flags - {"--train-seed"} or flags
    if len(flags) > 1:  # --NAME-epochs also resets --NAME-min-steps, which is no second flag.
        flags = {flag for flag in flags if not flag.endswith("-min-steps")}
    pairs = list(zip(every, rows, strict=True))
    if len(flags) != 1 or "--method" in flags or any(side.code_changed for side in every):
        return "run", [(f"{i} {row}", side, row) for i, (side, row) in enumerate(pairs, 1)]
    (flag,) = flags
    values = [(side.run.values().get(flag.removeprefix("--")), side, row) for side, row in pairs]
    values.sort(key=lambda own: (own[0] is not None, own[0]))
    return flag, [(spelt(value), side, row) for value, side, row in values]


def page(each: list[Scored], wanted: str | None = None) -> str:
    base, *others = every = sides(each)
    flag, labelled = _axis(every, rows := _plotted_rows(every, wanted))
    coloured = [(colour, *own) for colour, own in zip(cycle(COLOURS), labelled, strict=False)]
    plots, title = [], " and ".join(dict.fromkeys(rows))
    for metric in headline(set.intersection(*(set(side.scores[row]) for _, side, row in labelled))):
        dots = []
        for colour, label, side, row in coloured:
            values, singles = side.values(row, metric), side.by_seed(row, metric)
            dots.append(markup.Dot(colour, label, percent(values), singles, bounds(values)))
        caption = f"{COLUMNS[metric]} of {title} by {flag}, with 95% intervals"
        plots.append(markup.intervals(caption, dots, joined=flag != "run"))
    logs = [(colour, row, losses(o.run)) for colour, _, side, row in coloured for o in side.each]
    if methods := [(colour, log[row.training]) for colour, row, log in logs if row.training in log]:
        plots.append(markup.curves(f"Training loss of {title}", methods))
    plms = [(colour, log["enhance"]) for colour, _, log in logs if "enhance" in log]
    if any(points != plms[0][1] for _, points in plms):
        plots.append(markup.curves("Training loss of enhance", plms))

    body = [
        tag("div", tag("span", "■ ", style=f"color: {colour}"), f"{flag} {label}: {side}")
        for colour, label, side, _ in coloured
    ]
    body += [tag("p", "A ring is a single training seed." * any(side.each[1:] for side in every))]
    body += [markup.grid(plots, "wide")]
    body += [tag("h2", f"Paired differences from {base}"), tag("p", NOTE)]
    for heading, figures, remarks in (section(side, base) for side in others):
        tables = [markup.table(figures, "paired")] if figures[1:] else []
        body += [tag("h3", heading), *tables, tag("p", " ".join(remarks))]
    body += legend(cells(results(each[0])))
    return markup.page(f"icap: a comparison by {flag} on {base.run.settings.dataset}", body)
