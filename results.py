"""A run's results: scored from its predictions, combined over runs, and set as a table."""

import argparse
import json
import statistics
from dataclasses import dataclass
from typing import Any

import metrics
from attention import closest
from corpora import load_split, read_predictions, take
from data import SPLITS, Example
from errors import UserError, printable, tell
from prompter import STOP_ABOVE
from rows import KINDS, Row
from runs import Run

COLUMNS = {
    "evi_r": "Evi.R",
    "evi_r_star": "Evi.R*",
    "ans_r": "Ans.R",
    "ans_r_hat": "Ans.R^",
    "em": "EM",
    "f1": "F1",
}
Results = dict[str, Any]  # docs/formats.md lists the keys.


def predictions(run: Run) -> dict[str, list[metrics.Prediction]]:
    """Return each row's predictions for the test split, in the table's order."""
    gold, rows = run.gold(), map(str, run.rows())
    return {row: read_predictions(run.predictions_path(row), gold) for row in rows}


def question_scores(run: Run) -> dict[str, dict[str, list[float]]]:
    """By row and metric, return the score of each test question that the metric applies to."""
    gold, rows = run.gold(), {}
    for row, predicted in predictions(run).items():
        scores = metrics.score(gold, predicted)
        if not Row.parse(row).recalls:
            scores = {metric: scores[metric] for metric in ("em", "f1") if metric in scores}
        if KINDS[Row.parse(row).kind].cut:
            pairs = zip(gold, predicted, strict=True)
            scores["stop_accuracy"] = [len(e.facts) == len(p["recalled"]) for e, p in pairs]
        rows[row] = scores
    return rows


def results(run: Run) -> Results:
    rows, intervals, bounds, parameters, n = {}, {}, {}, {}, len(run.gold())
    for row, scores in question_scores(run).items():
        rows[row] = {"n": n} | {m: metrics.percent(v) for m, v in scores.items()}
        intervals[row] = {metric: metrics.interval(values) for metric, values in scores.items()}
        bounds[row] = {metric: metrics.bounds(values) for metric, values in scores.items()}
        parameters[row] = run.trained.get(Row.parse(row).training, 0)
    known = list(run.known().values())
    knowledge = {"knowledge": metrics.percent(known)} if known else {}
    if run.settings.extra_questions:
        knowledge["extra_questions"] = run.settings.extra_questions
    return knowledge | {
        "rows": rows,
        "intervals": intervals,
        "bounds": bounds,
        "parameters": parameters,
    }


def combine(runs: list[Run]) -> Results:
    """Return the mean and the standard deviation of the scores that all the runs have."""
    if len(datasets := {run.settings.dataset for run in runs}) > 1:
        raise UserError(f"these runs are on different datasets: {', '.join(sorted(datasets))}")
    each = [results(run) for run in runs]
    rows, spread = {}, {}
    for row in dict.fromkeys(row for result in each for row in result["rows"]):
        scores = [result["rows"].get(row, {}) for result in each]
        if values := {m: [s[m] for s in scores] for m in scores[0] if all(m in s for s in scores)}:
            rows[row] = {metric: statistics.mean(v) for metric, v in values.items()}
            spread[row] = {metric: statistics.stdev(v) for metric, v in values.items()}
        else:
            tell(f"{row} is left out: not every run has it")
    parameters = {row: each[0]["parameters"][row] for row in rows}
    combined = {"runs": len(runs), "rows": rows, "std": spread, "parameters": parameters}
    for key in ("knowledge", "extra_questions"):
        if all(key in result for result in each):
            combined[key] = statistics.mean(result[key] for result in each)
    return combined


def _with_bounds(mean: float, bounds: list[float]) -> str:
    return f"{mean:.1f} ({bounds[0]:.1f}-{bounds[1]:.1f})"


def cells(result: Results) -> list[list[str]]:
    def figure(row: str, metric: str) -> str:
        if "bounds" in result:
            return _with_bounds(rows[row][metric], result["bounds"][row][metric])
        margins = result.get("std") or result["intervals"]
        return f"{rows[row][metric]:.1f} ±{margins[row][metric]:.1f}"

    rows = result["rows"]
    shown = [metric for metric in COLUMNS if any(metric in scores for scores in rows.values())]
    lines = [["row", "trained", *(COLUMNS[metric] for metric in shown)]]
    for row, scores in rows.items():
        figures = [figure(row, metric) if metric in scores else "" for metric in shown]
        lines.append([row, f"{result['parameters'][row]:,}", *figures])
    return lines


def notes(result: Results) -> list[str]:
    lines = []
    if "knowledge" in result:
        lines.append(
            f"Knowledge: the PLM completes {result['knowledge']:.1f}% of the facts exactly."
        )
    if "extra_questions" in result:
        had = [row for row in result["rows"] if Row.parse(row).method.takes_extra_questions]
        lines.append(
            f"{result['extra_questions']:,} extra questions trained {', '.join([*had, 'oracle'])}, "
            "and every row's reader starts from the oracle."
        )
    for row, scores in result["rows"].items():
        if "stop_accuracy" in scores:
            lines.append(f"{row} ends {scores['stop_accuracy']:.1f}% of chains at the gold length.")
    for scores in list(result["rows"].values())[:1]:
        margin = "brackets hold a 95% interval"
        if "runs" in result:
            margin = f"± is the standard deviation over {result['runs']} runs"
        lines.append(f"{scores['n']:.0f} test questions; {margin}.")
    return lines


def markdown(lines: list[list[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    padded = [
        [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]
        for first, *rest in [lines[0], rule, *lines[1:]]
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)


def table(result: Results) -> str:
    body = markdown(cells(result)) if result["rows"] else "No method has recalled anything yet."
    return "\n".join([body, "", *notes(result)])


def showcase(run: Run, wanted: str | None = None) -> str:
    """Choose the row to show. By default it is one with a stopper, and `unprompted` comes last."""
    rows = {str(row): row for row in run.rows() if row.recalls}
    if not rows:
        raise UserError(f"{run.path} has recalled no chains yet. Run the recall stage first.")
    if wanted and wanted not in rows:
        raise UserError(f"{run.path} has no chains for {wanted}. Choose from: {', '.join(rows)}.")
    return wanted or min(
        rows, key=lambda name: (name == "unprompted", not KINDS[rows[name].kind].cut)
    )


def worked_example(run: Run) -> str:
    """Show the first test question of more than one hop, whether it was answered right or not."""
    if not any(row.recalls for row in run.rows()):
        return ""
    row, gold = showcase(run), run.gold()
    pairs = zip(gold, read_predictions(run.predictions_path(row), gold), strict=True)
    example, predicted = min(pairs, key=lambda pair: len(pair[0].facts) == 1)
    lines = [example.question, *(f"  {i}. {f}" for i, f in enumerate(predicted["recalled"], 1))]
    if "answer" in predicted:
        lines.append(f"Answer: {predicted['answer']}  ({row}; gold: {example.answer})")
    return "\n".join(lines) + "\n\n"


def on_dataset(args: argparse.Namespace) -> str:
    """Return what `evaluate.py --overlap` or `--predictions` prints."""

    def load(split: str) -> list[Example]:
        whole = load_split(args.dataset, split, args.data_dir, args.seed)
        return take(dict.fromkeys(SPLITS, whole), args.sizes or (0, 0, 0), args.seed)[split]

    if args.overlap:
        counts = metrics.overlap({split: load(split) for split in SPLITS})
        lines = [["training facts", "questions", "none", "under half", "half or more", "all"]]
        for split, row in counts.items():
            n, *bins = row.values()
            lines.append([split, f"{n:,}", *(f"{k:,} ({k / n:.1%})" for k in bins)])
        return json.dumps(counts) if args.json else markdown(lines)
    examples = load(args.split)
    scores = metrics.score(examples, read_predictions(args.predictions, examples))
    means = {metric: metrics.percent(scores[metric]) for metric in COLUMNS if metric in scores}
    if args.json:
        return json.dumps({"n": len(examples), **means})
    figures = [_with_bounds(mean, metrics.bounds(scores[m])) for m, mean in means.items()]
    return markdown([["questions", *(COLUMNS[m] for m in means)], [str(len(examples)), *figures]])


@dataclass(frozen=True)
class Reply:
    """What a run says to a question. Printed, it shows the chain step by step."""

    question: str
    facts: list[str]
    answer: str | None  # It is None if the read stage has not run.
    steps: list[dict[str, Any]]  # each fact, with what is known about how it came
    unknown: list[str]  # the question's words that the PLM has no token for
    citation: str = ""  # what the reader said before its answer

    @property
    def doubts(self) -> list[str]:
        """Why the answer may be wrong: it rests on an unknown word, or on an untaught fact."""
        doubts = [f"The run does not know the word {word}." for word in dict.fromkeys(self.unknown)]
        for number, step in enumerate(self.steps, 1):
            if step.get("taught") is False:
                doubts.append(f"Fact {number} was never taught.")
            if step.get("stop", 0) > STOP_ABOVE:  # Any later facts are surplus.
                break
        return doubts

    def as_json(self) -> str:
        """Return one line, in the format of predictions."""
        steps = [{k: v for k, v in step.items() if k != "attended"} for step in self.steps]
        answer: dict[str, Any] = {} if self.answer is None else {"answer": self.answer}
        answer |= {"citation": self.citation} if self.citation else {}
        answer |= {"doubts": self.doubts} if self.doubts else {}
        record = {"question": self.question, "recalled": self.facts, **answer, "steps": steps}
        return json.dumps(record)

    def __str__(self) -> str:
        lines = [self.question]
        if self.unknown:
            lines.append(f"Outside this run's vocabulary, read as <unk>: {', '.join(self.unknown)}")
        for number, step in enumerate(self.steps, 1):
            invented = step.get("taught") is False
            lines.append(f"  {number}. {step['fact']}" + "  (never taught)" * invented)
            details = [f"stop probability {step['stop']:.2f}"] if "stop" in step else []
            if "attended" in step:
                details.append(f"most attended: {', '.join(step['attended'])}")
            if "cloze" in step:
                details.append(f"asked: {step['cloze']}")
            if "nearest" in step:
                details.append(f"prompts nearest to: {closest(step['nearest'])}")
            lines += [f"     {'; '.join(details)}"] if details else []
        lines += [f"Citing: {self.citation}"] if self.citation else []
        if self.answer is None:
            lines.append("No answer: the read stage has not run for this row.")
        else:
            doubts = f"  (Doubtful. {' '.join(self.doubts)})" if self.doubts else ""
            lines.append(f"Answer: {self.answer}{doubts}")
        return printable("\n".join(lines))
