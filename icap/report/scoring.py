"""One row's scores, question by question, and all that is computed from them.

A run, a group of seeds and a file of predictions all come down to these, so each of them is split
by hops, subtracted and written to a table in the same way.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import evaluate
from data import Example, Prediction
from evaluate import percent
from icap.markdown import Table, markdown
from icap.report.intervals import bounds, difference
from icap.text import counted

HEADINGS = {
    "evi_r": "Evi.R",
    "evi_r_star": "Evi.R*",
    "exact": "exact",
    "ans_r": "Ans.R",
    "ans_r_hat": "Ans.R^",
    "em": "EM",
    "f1": "F1",
}


class Question(NamedTuple):
    number: int  # its place in the split
    text: str
    hops: int  # the length of its gold chain


Scores = dict[str, dict[Question, float]]  # for each metric, the questions that it applies to
Rows = Mapping[Any, Scores]  # by the row's name
Means = dict[str, float]  # each metric in percent, and under "n" the number of questions
Paired = dict[str, dict[str, float]]  # for each metric, what `difference` returns


def heading(metric: str) -> str:
    """A metric that a user has added to `score_one` is headed by its key."""
    return HEADINGS.get(metric, metric)


def headline(available: Collection[str]) -> list[str]:
    """Choose the main metrics: those for recall, and one for the answer."""
    recall = "evi_r_star" if "evi_r_star" in available else "ans_r"
    return [metric for metric in (recall, "exact", "em") if metric in available]


def in_order(metrics: Iterable[str]) -> list[str]:
    """List each metric once, in the order of a table's columns."""
    present = dict.fromkeys(metrics)
    return [metric for metric in HEADINGS | present if metric in present]


def score(examples: list[Example], predictions: list[Prediction]) -> Scores:
    questions = [Question(i, e.question, len(e.facts)) for i, e in enumerate(examples)]
    scores = evaluate.by_metric(examples, predictions)
    return {m: {questions[i]: value for i, value in scores[m].items()} for m in in_order(scores)}


def pooled(seeds: list[Scores]) -> Scores:
    """Pool the metrics that all the seeds have. A shared question counts once, by its mean."""
    scores: Scores = {}
    for metric in seeds[0]:
        if all(metric in seed for seed in seeds):
            values: dict[Question, list[float]] = {}
            for seed in seeds:
                for question, value in seed[metric].items():
                    values.setdefault(question, []).append(value)
            scores[metric] = {question: sum(v) / len(v) for question, v in values.items()}
    return scores


def by_hops(scores: Scores) -> dict[int, Scores]:
    """Split the scores by the length of the gold chain."""
    parts: dict[int, Scores] = {}
    for metric, values in scores.items():
        for question, value in values.items():
            parts.setdefault(question.hops, {}).setdefault(metric, {})[question] = value
    return dict(sorted(parts.items()))


def means(scores: Scores) -> Means:
    figures = {metric: percent(values.values()) for metric, values in scores.items()}
    return {"n": max(map(len, scores.values()), default=0), **figures}


def ends(scores: Scores) -> dict[str, list[float]]:
    """Return each metric's 95% interval."""
    return {metric: bounds(values.values()) for metric, values in scores.items()}


def minus(ours: Scores, theirs: Scores) -> Paired:
    """Subtract question by question."""
    shared = [metric for metric in ours if metric in theirs]
    return {m: difference([ours[m][q] - theirs[m][q] for q in ours[m]]) for m in shared}


def means_by_hops(rows: Rows) -> dict[str, dict[int, Means]]:
    return {row: {n: means(part) for n, part in by_hops(rows[row]).items()} for row in rows}


def with_interval(scores: Scores, metric: str) -> str:
    values = scores[metric].values()
    return "{:.1f} ({:.1f}-{:.1f})".format(percent(values), *bounds(values))


def table(rows: Rows, title: str) -> Table:
    """Tabulate each row's scores, with their intervals."""
    metrics = in_order(metric for scores in rows.values() for metric in scores)
    lines = [[title, *map(heading, metrics)]]
    for row, scores in rows.items():
        lines.append([row, *(with_interval(scores, m) if m in scores else "" for m in metrics)])
    return lines


def table_by_hops(rows: Rows) -> Table:
    """Tabulate the main metrics, with a column for each length and its number of questions."""
    split = means_by_hops(rows)
    sizes = {n: part["n"] for parts in split.values() for n, part in parts.items()}
    lines = [["row", "metric", *(f"{counted(n, 'hop')} ({size})" for n, size in sizes.items())]]
    for row in rows:
        for metric in headline(rows[row]):
            figures = (split[row].get(n, {}).get(metric) for n in sizes)
            cells = ["" if figure is None else f"{figure:.1f}" for figure in figures]
            lines.append([row, heading(metric), *cells])
    return lines


def parts(scores: Scores, split: bool) -> Mapping[Any, Scores]:
    """Return the scores by hops or, if they are not to be split, whole under None."""
    return by_hops(scores) if split else {None: scores}


def records(rows: Rows, split: bool) -> list[dict[str, Any]]:
    """Return the lines of a CSV file, with one for each row and metric."""
    lines = []
    for row in rows:
        for hops, scores in parts(rows[row], split).items():
            for metric, values in scores.items():
                low, high = bounds(values.values())
                mean = percent(values.values())
                line = {"row": row, "hops": hops, "metric": metric, "score": mean}
                lines.append(line | {"low": low, "high": high, "questions": len(values)})
    return lines


@dataclass
class Output:
    """What a command prints: one object for --json, and otherwise blocks of text."""

    json: dict[str, Any]
    blocks: list[str]

    def add_by_hops(self, rows: Rows) -> None:
        self.json["by_hops"] = means_by_hops(rows)
        self.blocks.append(markdown(table_by_hops(rows)))

    def add_cautions(self, cautions: list[str]) -> None:
        if cautions:
            self.json["cautions"] = cautions
            self.blocks.append("\n".join(cautions))
