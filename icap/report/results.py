"""A run's scores, and their table."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import evaluate
from data import Prediction
from evaluate import HEADINGS, Scores, by_metric, means
from icap.errors import UserError
from icap.markdown import Table, markdown
from icap.report.intervals import bounds, margin, percent, with_bounds
from icap.rows import Row
from icap.runs import source
from icap.runs.folder import Run

Results = dict[str, Any]  # docs/formats.md lists the keys.


@dataclass(eq=False)
class Scored:
    """A run with each row's test predictions, and their scores."""

    run: Run
    predictions: dict[Row, list[Prediction]]
    scores: dict[Row, Scores]
    _fingerprints: dict[str, str] = field(default_factory=dict)

    def fingerprint(self, training: str) -> str:
        if training not in self._fingerprints:  # A file of weights can have gigabytes.
            self._fingerprints[training] = self.run.fingerprint(training)
        return self._fingerprints[training]


def scored(run: Run) -> Scored:
    """Score each row's stored predictions, question by question."""
    predictions = {row: run.predictions(row) for row in run.rows()}
    scores = {}
    for row in predictions:
        if row.kind == "stopper":  # An older format does not say which chains ran out of steps.
            predictions[row] = [{"stopped": True} | prediction for prediction in predictions[row]]
        scores[row] = list(map(evaluate.score_one, run.gold, predictions[row]))
        if not row.recalls:  # This row was given its chains, so only its answers count.
            scores[row] = [{m: s[m] for m in ("em", "f1") if m in s} for s in scores[row]]
    return Scored(run, predictions, scores)


def heading(metric: str) -> str:
    """A metric that a user has added to `score_one` is headed by its key."""
    return HEADINGS.get(metric, metric)


def headline(available: Collection[str]) -> list[str]:
    """Choose the main metrics: those for recall, and one for the answer."""
    recall = "evi_r_star" if "evi_r_star" in available else "ans_r"
    return [metric for metric in (recall, "exact", "em") if metric in available]


def outdated(run: Run) -> dict[str, list[str]]:
    """Name the edits that each of the run's own trainings is older than."""
    return {name: files for name, files in run.predates().items() if name not in run.borrowed}


def results(scored: Scored) -> Results:
    run = scored.run
    result: Results = {}
    known = run.known()
    if known:
        result["knowledge"] = percent(list(known.values()))
    if run.settings.extra_questions:
        result["extra_questions"] = run.settings.extra_questions
    result["additions"] = run.additions_with(list(scored.scores)) + run.retired
    older = outdated(run)
    if older:
        result["predates"] = older
    result |= {"rows": {}, "intervals": {}, "bounds": {}, "parameters": {}}
    for row, scores in scored.scores.items():
        metrics = by_metric(scores).items()
        result["rows"][row] = {"n": len(scores)} | means(scores)
        result["intervals"][row] = {m: margin([*values, 0, 0, 1, 1]) for m, values in metrics}
        result["bounds"][row] = {m: bounds(values) for m, values in metrics}
        result["parameters"][row] = run.trained.get(row.training, 0)
    return result


def cells(result: Results) -> Table:
    rows = result["rows"]

    def figure(row: str, metric: str) -> str:
        if metric not in rows[row]:
            return ""
        if "std" not in result:
            return with_bounds(rows[row][metric], result["bounds"][row][metric])
        if result["trainings"][row] == 1:
            return f"{rows[row][metric]:.1f}"
        return f"{rows[row][metric]:.1f} ±{result['std'][row][metric]:.1f}"

    present = [metric for scores in rows.values() for metric in scores]
    metrics = dict.fromkeys([*(metric for metric in HEADINGS if metric in present), *present])
    shown = [metric for metric in metrics if metric not in ("n", "stop_accuracy")]
    lines = [["row", "trained", *map(heading, shown)]]
    for row in rows:
        lines.append([row, f"{result['parameters'][row]:,}", *(figure(row, m) for m in shown)])
    return lines


def notes(result: Results) -> list[str]:
    rows = result["rows"]
    lines = [f"Our additions to the paper: {', '.join(result['additions']) or 'none'}."]
    if "knowledge" in result:
        lines.append(
            f"Knowledge: the PLM completes {result['knowledge']:.1f}% of the facts exactly."
        )
    if "extra_questions" in result:
        lines.append(
            f"The oracle and any pointer had {result['extra_questions']:,} extra questions."
        )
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


def table(result: Results) -> str:
    body = markdown(cells(result)) if result["rows"] else "No method has recalled anything yet."
    return "\n".join([body, "", *notes(result)])


def showcase(run: Run, wanted: str | None = None) -> Row:
    """Choose the row to show. By default it is one with a stopper, and `unprompted` comes last."""
    rows = [row for row in run.rows() if row.recalls]
    if not rows:
        raise UserError(f"{run.path} has recalled no chains yet. Run the recall stage first.")
    if wanted and wanted not in rows:
        raise UserError(f"{run.path} has no chains for {wanted}. Choose from: {', '.join(rows)}.")
    return Row(
        wanted or min(rows, key=lambda row: (row.family == "unprompted", row.kind != "stopper"))
    )


def worked_example(scored: Scored) -> str:
    """Show the first test question of more than one hop, whether it was answered right or not."""
    if not any(row.recalls for row in scored.scores):
        return ""
    row = showcase(scored.run)
    pairs = zip(scored.run.gold, scored.predictions[row], strict=True)
    example, prediction = min(pairs, key=lambda pair: len(pair[0].facts) == 1)
    lines = [example.question, *(f"  {i}. {f}" for i, f in enumerate(prediction["recalled"], 1))]
    if "answer" in prediction:
        lines.append(f"Answer: {prediction['answer']}  ({row}; gold: {example.answer})")
    return "\n".join(lines) + "\n\n"
