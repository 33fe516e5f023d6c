"""`evaluate.py RUN …`: one run's table or the mean of several, and differences between rows."""

from itertools import combinations

from icap.errors import UserError, tell, warn
from icap.markdown import markdown
from icap.report import pooling, results, scoring
from icap.report.pooling import Group, Scored
from icap.report.scoring import Output
from icap.rows import Row
from icap.runs import source


def group_of(runs: list[Scored]) -> Group:
    """Pool the runs, or refuse them if they differ in more than a seed."""
    unlike = {what for a, b in combinations(runs, 2) for what in pooling.unlike(a.run, b.run)}
    if unlike:
        raise UserError(
            f"these runs differ in {source.in_words(sorted(unlike))}. Only runs that differ in "
            "a seed are averaged. To see what a difference does, use --compare."
        )
    if len({(s.run.settings.seed, s.run.settings.training_seed) for s in runs}) < len(runs):
        warn("averaging the same run twice, which hides the spread. Did you want --compare?")
    group = Group(runs)
    for row in dict.fromkeys(row for scored in runs for row in scored.scores):
        if row not in group.scores:
            tell(f"{row} is left out: not every run has it")
    return group


def averaged(group: Group, against: str | None, by_hops: bool) -> Output:
    """Return what the command prints. `against` is a row to subtract from the others."""
    result = results.results(group)
    output = Output(result, [results.table(group, result)])
    if by_hops:
        output.add_by_hops(group.scores)
    if against:
        if against not in group.scores:
            choices = ", ".join(group.scores)
            raise UserError(f"the table has no row {against}. Choose from: {choices}.")
        others = dict(group.scores)
        theirs = others.pop(Row(against))
        result["against"] = {row: scoring.minus(ours, theirs) for row, ours in others.items()}
        lines = [[f"minus {against}", "metric", *pooling.HEADINGS]]
        for row, paired in result["against"].items():
            for metric in scoring.headline(paired):
                lines.append([row, scoring.heading(metric), *pooling.cells(paired[metric])])
        output.blocks += [markdown(lines), pooling.NOTE]
    return output
