"""`evaluate.py RUN …`: one run's table or the mean of several, and differences between rows."""

import json
from statistics import mean, stdev

from icap.errors import UserError, tell, warn
from icap.markdown import markdown
from icap.report import pooling, results
from icap.report.results import Results, Scored
from icap.rows import Row


def averaged(runs: list[Scored], against: str | None, as_json: bool) -> str:
    """Return what the command prints. `against` is a row to subtract from the others."""
    result = _combine(runs) if len(runs) > 1 else results.results(runs[0])
    text = results.table(result)
    if against:
        pooled = {row: pooling.pool(runs, row) for row in pooling.shared_rows(runs)}
        if against not in pooled:
            raise UserError(f"the table has no row {against}. Choose from: {', '.join(pooled)}.")
        base = pooled.pop(Row(against))
        result["against"] = {row: pooling.minus(scores, base) for row, scores in pooled.items()}
        lines = [[f"minus {against}", "metric", *pooling.HEADINGS]]
        for row, paired in result["against"].items():
            for metric in results.headline(paired):
                lines.append([row, results.heading(metric), *pooling.cells(paired[metric])])
        text += f"\n\n{markdown(lines)}\n\n{pooling.NOTE}"
    return json.dumps(result) if as_json else text


def _check(runs: list[Scored]) -> None:
    """Refuse to average different datasets, and warn unless only a seed differs."""
    unlike = {what for other in runs for what in pooling.unlike(runs[0].run, other.run)}
    settings = [scored.run.settings for scored in runs]
    if "--dataset" in unlike:
        datasets = ", ".join(sorted({each.dataset for each in settings}))
        raise UserError(f"these runs are on different datasets: {datasets}")
    unlike.discard("--seed")
    if unlike:
        warn(f"averaging runs that differ in {', '.join(sorted(unlike))}. Did you want --compare?")
    elif len({(each.seed, each.training_seed) for each in settings}) < len(runs):
        warn("averaging the same run twice, which hides the spread. Did you want --compare?")


def _combine(runs: list[Scored]) -> Results:
    """Return the mean and the standard deviation of the scores that all the runs have."""
    _check(runs)
    result_of = {scored: results.results(scored) for scored in runs}
    shared = pooling.shared_rows(runs)
    for row in dict.fromkeys(row for scored in runs for row in scored.scores):
        if row not in shared:
            tell(f"{row} is left out: not every run has it")

    combined: Results = {"runs": len(runs), "rows": {}, "std": {}, "trainings": {}}
    for row in shared:
        each = [result_of[scored]["rows"][row] for scored in pooling.distinct(runs, row)]
        metrics = [metric for metric in each[0] if all(metric in scores for scores in each)]
        values = {metric: [scores[metric] for scores in each] for metric in metrics}
        combined["rows"][row] = {m: mean(values[m]) for m in metrics}
        combined["std"][row] = {m: stdev(values[m]) if len(each) > 1 else 0.0 for m in metrics}
        combined["trainings"][row] = len(each)
    every = list(result_of.values())
    combined["parameters"] = {row: every[0]["parameters"][row] for row in shared}
    for key in ("knowledge", "extra_questions"):
        if all(key in result for result in every):
            combined[key] = mean(result[key] for result in every)
    combined["additions"] = list(dict.fromkeys(n for result in every for n in result["additions"]))
    return combined
