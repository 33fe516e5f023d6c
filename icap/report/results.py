"""Tables of scores: a run's results, a file of predictions, and the overlap of the splits."""

import argparse
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from data import Example, Template
from icap.corpora import load_split, take
from icap.corpora.records import Prediction, read_predictions
from icap.errors import UserError
from icap.extras import additions
from icap.rows import KINDS, Row
from icap.runs.folder import Run
from icap.settings import AUTHORS_TEMPLATE, SUBJECT_FIRST
from icap.text import markdown

COLUMNS = {
    "evi_r": "Evi.R",
    "evi_r_star": "Evi.R*",
    "exact": "exact",
    "ans_r": "Ans.R",
    "ans_r_hat": "Ans.R^",
    "em": "EM",
    "f1": "F1",
}
Results = dict[str, Any]  # docs/formats.md lists the keys.
Scores = list[dict[str, float]]  # for each question, the metrics that apply to it


@dataclass
class Scored:
    """A run with each row's test predictions, and their scores."""

    run: Run
    predictions: dict[Row, list[Prediction]]
    scores: dict[Row, Scores]

    def __post_init__(self) -> None:
        for row, scores in self.scores.items():
            for e, said, own in zip(self.run.gold, self.predictions[row], scores, strict=True):
                if KINDS[row.kind].cut:
                    own["stop_accuracy"] = len(e.facts) == len(said["recalled"])
                for metric in own.keys() - {"em", "f1"} if not row.recalls else ():
                    del own[metric]  # These rows were given their chains.


def by_metric(scores: Scores) -> dict[str, list[float]]:
    """For each metric, return the scores of the questions that it applies to."""
    found = {m: [float(own[m]) for own in scores if m in own] for m in [*COLUMNS, "stop_accuracy"]}
    return {metric: values for metric, values in found.items() if values}


def percent(values: Sequence[float]) -> float:
    return 100 * sum(values) / len(values)


def means(scores: Scores) -> dict[str, float]:
    return {metric: percent(values) for metric, values in by_metric(scores).items()}


def margin(values: Sequence[float]) -> float:
    """Return 1.96 standard errors of the mean, in percent: half the width of a 95% interval."""
    mean = sum(values) / len(values)
    return 100 * 1.96 * math.sqrt(sum((value - mean) ** 2 for value in values)) / len(values)


def bounds(values: Sequence[float]) -> list[float]:
    """Return the ends of a 95% interval, in percent (Agresti and Coull, 1998).

    Two 0s and two 1s are added first, so that 100% of a few questions does not come out as certain.
    """
    centre, half = percent([*values, 0, 0, 1, 1]), margin([*values, 0, 0, 1, 1])
    return [max(centre - half, 0.0), min(centre + half, 100.0)]


def results(scored: Scored) -> Results:
    run, result = scored.run, Results()
    if known := run.known():
        result["knowledge"] = percent(list(known.values()))
    if run.settings.extra_questions:
        result["extra_questions"] = run.settings.extra_questions
    result["additions"] = additions(run.settings, [*scored.scores], bool(run.relations))
    result["additions"] += run.retired
    result |= {"rows": {}, "intervals": {}, "bounds": {}, "parameters": {}}
    for row, scores in scored.scores.items():
        values = by_metric(scores).items()
        result["rows"][row] = {"n": len(scores)} | means(scores)
        result["intervals"][row] = {metric: margin([*own, 0, 0, 1, 1]) for metric, own in values}
        result["bounds"][row] = {metric: bounds(own) for metric, own in values}
        result["parameters"][row] = run.trained.get(row.training, 0)
    return result


def with_bounds(mean: float, ends: list[float]) -> str:
    return f"{mean:.1f} ({ends[0]:.1f}-{ends[1]:.1f})"


def cells(result: Results) -> list[list[str]]:
    def figure(row: str, metric: str) -> str:
        if "std" in result:
            return f"{rows[row][metric]:.1f} ±{result['std'][row][metric]:.1f}"
        return with_bounds(rows[row][metric], result["bounds"][row][metric])

    rows = result["rows"]
    shown = [metric for metric in COLUMNS if any(metric in scores for scores in rows.values())]
    lines = [["row", "trained", *(COLUMNS[metric] for metric in shown)]]
    for row, scores in rows.items():
        figures = [figure(row, metric) if metric in scores else "" for metric in shown]
        lines.append([row, f"{result['parameters'][row]:,}", *figures])
    return lines


def notes(result: Results) -> list[str]:
    lines = [f"Our additions to the paper: {', '.join(result['additions']) or 'none'}."]
    if (known := result.get("knowledge")) is not None:
        lines.append(f"Knowledge: the PLM completes {known:.1f}% of the facts exactly.")
    if extra := result.get("extra_questions"):
        lines.append(f"The oracle and any pointer had {extra:,} extra questions.")
    for row, scores in result["rows"].items():
        if "stop_accuracy" in scores:
            lines.append(f"{row} ends {scores['stop_accuracy']:.1f}% of chains at the gold length.")
    for scores in list(result["rows"].values())[:1]:
        spread = "brackets hold a 95% interval"
        if "runs" in result:
            spread = f"± is the standard deviation over {result['runs']} runs"
        lines.append(f"{scores['n']:.0f} test questions; {spread}.")
    return lines


def table(result: Results) -> str:
    body = markdown(cells(result)) if result["rows"] else "No method has recalled anything yet."
    return "\n".join([body, "", *notes(result)])


def showcase(run: Run, wanted: str | None = None) -> Row:
    """Choose the row to show. By default it is one with a stopper, and `unprompted` comes last."""
    if not (rows := [row for row in run.rows() if row.recalls]):
        raise UserError(f"{run.path} has recalled no chains yet. Run the recall stage first.")
    if wanted and wanted not in rows:
        raise UserError(f"{run.path} has no chains for {wanted}. Choose from: {', '.join(rows)}.")
    return Row(wanted or min(rows, key=lambda row: (row == "unprompted", not KINDS[row.kind].cut)))


def worked_example(scored: Scored) -> str:
    """Show the first test question of more than one hop, whether it was answered right or not."""
    if not any(row.recalls for row in scored.scores):
        return ""
    pairs = zip(scored.run.gold, scored.predictions[row := showcase(scored.run)], strict=True)
    example, predicted = min(pairs, key=lambda pair: len(pair[0].facts) == 1)
    lines = [example.question, *(f"  {i}. {f}" for i, f in enumerate(predicted["recalled"], 1))]
    if "answer" in predicted:
        lines.append(f"Answer: {predicted['answer']}  ({row}; gold: {example.answer})")
    return "\n".join(lines) + "\n\n"


def _examples(args: argparse.Namespace, split: str) -> list[Example]:
    whole = load_split(args.dataset, split, args.data_dir, args.seed)
    return take(whole, split, args.sizes, args.seed)


def score_file(args: argparse.Namespace, score: Callable[[Example, Prediction], Any]) -> str:
    """Only `exact` depends on the wording. With no --template, the better of ours counts."""
    examples = _examples(args, args.split)
    pairs = list(zip(examples, read_predictions(args.predictions, examples), strict=True))
    patterns = [args.template] if args.template else [AUTHORS_TEMPLATE, SUBJECT_FIRST]
    each = ([score(e.reworded(Template(), Template(p)), own) for e, own in pairs] for p in patterns)
    scores = max(each, key=lambda own: means(own)["exact"])
    if args.json:
        return json.dumps({"n": len(examples), **means(scores)})
    figures = {COLUMNS[m]: with_bounds(percent(v), bounds(v)) for m, v in by_metric(scores).items()}
    return markdown([["questions", *figures], [str(len(examples)), *figures.values()]])


def overlap(args: argparse.Namespace) -> str:
    """Count the valid and test questions by the share of their facts that training also has."""
    seen, counts = {fact for example in _examples(args, "train") for fact in example.facts}, {}
    lines = [["training facts", "questions", "none", "under half", "half or more", "all"]]
    for split in ("valid", "test"):
        shares = [sum(f in seen for f in e.facts) / len(e.facts) for e in _examples(args, split)]
        bins = {
            "none": shares.count(0),
            "under_half": sum(0 < share < 0.5 for share in shares),
            "half_or_more": sum(0.5 <= share < 1 for share in shares),
            "all": shares.count(1),
        }
        counts[split] = {"n": (n := len(shares)), **bins}
        lines.append([split, f"{n:,}", *(f"{k:,} ({k / n:.1%})" for k in bins.values())])
    return json.dumps(counts) if args.json else markdown(lines)
