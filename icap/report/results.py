"""The results of one run, or the mean of several: as JSON, and as a table with its notes."""

from statistics import mean, stdev
from typing import Any

from evaluate import percent
from icap.errors import UserError
from icap.markdown import Table, markdown
from icap.report import scoring
from icap.report.intervals import half_width
from icap.report.pooling import Group, Scored
from icap.rows import Row
from icap.runs import source
from icap.runs.folder import Run
from icap.text import counted

Results = dict[str, Any]  # docs/formats.md lists the keys.


def outdated(run: Run) -> dict[str, list[str]]:
    """Name the edits that each of the run's own trainings is older than."""
    return {name: files for name, files in run.predates().items() if name not in run.borrowed}


def results(group: Group) -> Results:
    run = group.run
    result: Results = {"additions": run.additions_with(list(group.scores)) + run.retired}
    known = [scored.run.known().values() for scored in group.runs]
    if all(known):
        result["knowledge"] = mean(map(percent, known))
    optional = {
        "extra_questions": run.settings.extra_questions,
        "predates": outdated(run),
        "cautions": group.cautions,
    }
    result |= {key: value for key, value in optional.items() if value}

    result |= {"rows": {}, "parameters": {}}
    spreads: Results = {"bounds": {}, "intervals": {}}
    if len(group.runs) > 1:
        spreads = {"runs": len(group.runs), "std": {}, "trainings": {}}
    for row, scores in group.scores.items():
        seeds = {metric: group.by_seed(row, metric) for metric in ("n", *scores)}
        result["rows"][row] = {metric: mean(values) for metric, values in seeds.items()}
        result["parameters"][row] = run.trained.get(row.training, 0)
        if len(group.runs) > 1:
            spreads["std"][row] = {m: stdev(v) if len(v) > 1 else 0.0 for m, v in seeds.items()}
            spreads["trainings"][row] = len(group.seeds[row])
        else:
            spreads["bounds"][row] = scoring.ends(scores)
            spreads["intervals"][row] = {m: half_width(v.values()) for m, v in scores.items()}
    return result | spreads


def cells(group: Group, result: Results) -> Table:
    def figure(row: Row, metric: str) -> str:
        if metric not in group.scores[row]:
            return ""
        if len(group.runs) == 1:
            return scoring.with_interval(group.scores[row], metric)
        text = f"{result['rows'][row][metric]:.1f}"
        return f"{text} ±{result['std'][row][metric]:.1f}" if group.seeds[row][1:] else text

    metrics = scoring.in_order(m for scores in group.scores.values() for m in scores)
    shown = [metric for metric in metrics if metric != "stop_accuracy"]
    lines = [["row", "trained", *map(scoring.heading, shown)]]
    for row in group.scores:
        lines.append([row, f"{result['parameters'][row]:,}", *(figure(row, m) for m in shown)])
    return lines


def notes(group: Group, result: Results) -> list[str]:
    rows = result["rows"]
    settings = group.run.settings
    lines = [f"Our additions to the paper: {', '.join(result['additions']) or 'none'}."]
    if "knowledge" in result:
        lines.append(
            f"Knowledge: the PLM completes {result['knowledge']:.1f}% of the facts exactly."
        )
    if settings.extra_questions:
        lines.append(
            f"The oracle and any pointer had {settings.extra_questions:,} extra questions."
        )
    if settings.train_hops:
        lines.append(f"No training chain had more than {counted(settings.train_hops, 'fact')}.")
    if settings.train_questions:
        lines.append(f"Training had only {counted(settings.train_questions, 'question')}.")
    for row, scores in rows.items():
        if "stop_accuracy" in scores:
            lines.append(f"{row} ends {scores['stop_accuracy']:.1f}% of chains at the gold length.")
    if "predates" in result:
        lines.append(f"{trained_before(result['predates'])}.")
    if rows:
        spread = "brackets hold a 95% interval"
        if "runs" in result:
            spread = f"± is the standard deviation over {result['runs']} runs"
        lines.append(f"{next(iter(rows.values()))['n']:.0f} test questions; {spread}.")
    fewer = [f"{row} {n}" for row, n in result.get("trainings", {}).items() if n < result["runs"]]
    if fewer:
        lines.append(f"Copies of a training count once, which leaves: {', '.join(fewer)}.")
    return lines


def trained_before(predates: dict[str, list[str]]) -> str:
    files = sorted({file for files in predates.values() for file in files})
    return f"Trained before the edit to {source.in_words(files)}: {', '.join(predates)}"


def table(group: Group, result: Results) -> str:
    body = (
        markdown(cells(group, result)) if group.scores else "No method has recalled anything yet."
    )
    return "\n".join([body, "", *group.cautions, *notes(group, result)])


def showcase(run: Run, wanted: str | None, rows: list[Row], kind: str = "stopper") -> Row:
    """Choose the row to show. By default it is of this kind, and `unprompted` comes last."""
    rows = [row for row in rows if row.recalls]
    if not rows:
        raise UserError(f"{run.path} has no row to show yet. Let its training go on first.")
    if wanted and wanted not in rows:
        raise UserError(f"{run.path} has no row {wanted} yet. Choose from: {', '.join(rows)}.")
    return Row(wanted or min(rows, key=lambda row: (row.family == "unprompted", row.kind != kind)))


def worked_example(scored: Scored) -> str:
    """Show the first test question of more than one hop, whether it was answered right or not."""
    if not any(row.recalls for row in scored.scores):
        return ""
    row = showcase(scored.run, None, list(scored.scores))
    pairs = zip(scored.run.gold, scored.predictions[row], strict=True)
    example, prediction = min(pairs, key=lambda pair: len(pair[0].facts) == 1)
    lines = [example.question, *(f"  {i}. {f}" for i, f in enumerate(prediction["recalled"], 1))]
    if "answer" in prediction:
        lines.append(f"Answer: {prediction['answer']}  ({row}; gold: {example.answer})")
    return "\n".join(lines) + "\n\n"
