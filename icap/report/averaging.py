"""`evaluate.py RUN …`: one run's table or the mean of several, and differences between rows."""

import json
from itertools import combinations
from statistics import mean, stdev

from icap.errors import UserError, tell, warn
from icap.markdown import markdown
from icap.report import pooling, results
from icap.report.pooling import Group
from icap.report.results import Results, Scored
from icap.rows import Row
from icap.runs import source


def averaged(runs: list[Scored], against: str | None, as_json: bool) -> str:
    """Return what the command prints. `against` is a row to subtract from the others."""
    unlike = {what for a, b in combinations(runs, 2) for what in pooling.unlike(a.run, b.run)}
    if unlike:
        raise UserError(
            f"these runs differ in {source.in_words(sorted(unlike))}. Only runs that differ in "
            "a seed are averaged. To see what a difference does, use --compare."
        )
    group = Group(runs)
    result = _mean(group) if len(runs) > 1 else results.results(runs[0])
    text = results.table(result)
    if against:
        if against not in group.scores:
            choices = ", ".join(group.scores)
            raise UserError(f"the table has no row {against}. Choose from: {choices}.")
        others = [row for row in group.scores if row != against]
        result["against"] = {row: group.minus(row, group, Row(against)) for row in others}
        lines = [[f"minus {against}", "metric", *pooling.HEADINGS]]
        for row, paired in result["against"].items():
            for metric in results.headline(paired):
                lines.append([row, results.heading(metric), *pooling.cells(paired[metric])])
        text += f"\n\n{markdown(lines)}\n\n{pooling.NOTE}"
    return json.dumps(result) if as_json else text


def _mean(group: Group) -> Results:
    """Return the mean and the standard deviation of the scores that all the runs have."""
    runs = group.runs
    if len({(s.run.settings.seed, s.run.settings.training_seed) for s in runs}) < len(runs):
        warn("averaging the same run twice, which hides the spread. Did you want --compare?")
    for row in dict.fromkeys(row for scored in runs for row in scored.scores):
        if row not in group.scores:
            tell(f"{row} is left out: not every run has it")

    combined: Results = {"runs": len(runs), "rows": {}, "std": {}, "trainings": {}}
    for row, distinct in group.distinct.items():
        values: dict[str, list[float]] = {"n": [len(scored.scores[row]) for scored in distinct]}
        values |= {metric: group.by_seed(row, metric) for metric in group.scores[row]}
        combined["rows"][row] = {m: mean(values[m]) for m in values}
        combined["std"][row] = {m: stdev(values[m]) if distinct[1:] else 0.0 for m in values}
        combined["trainings"][row] = len(distinct)
    every = list(map(results.results, runs))
    combined["parameters"] = {row: every[0]["parameters"][row] for row in group.scores}
    for key in ("knowledge", "extra_questions"):
        if all(key in result for result in every):
            combined[key] = mean(result[key] for result in every)
    combined["additions"] = list(dict.fromkeys(n for result in every for n in result["additions"]))
    return combined
