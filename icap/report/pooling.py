"""Runs that differ only in a seed form a group. Tables, averages and comparisons all use groups."""

from functools import cache

from icap.report import scoring
from icap.report.cautions import cautions
from icap.rows import Row
from icap.runs.folder import Run
from icap.runs.values import Differences

HEADINGS = ["difference", "95% interval", "wins", "losses"]
NOTE = (
    "A win is a question with a higher score, and a loss one with a lower. An interval covers the "
    "draw of test questions, not the luck of training: repeat a run with --train-seed to see that."
)


class Scored:
    """A run with each row's test predictions, and their scores."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.fingerprint = cache(run.fingerprint)  # A file of weights can have gigabytes.
        self.predictions = {row: run.predictions(row) for row in run.rows()}
        self.scores = {row: self._score(row) for row in self.predictions}

    def _score(self, row: Row) -> scoring.Scores:
        predictions = self.predictions[row]
        if row.kind == "stopper":  # An older format does not say which chains ran out of steps.
            predictions = [{"stopped": True} | prediction for prediction in predictions]
        scores = scoring.score(self.run.gold, predictions)
        # A row that was given its chains is scored only on its answers.
        return scores if row.recalls else {m: scores[m] for m in ("em", "f1") if m in scores}


class Group:
    """The pooled scores of one or more runs, on the rows that all of them have."""

    def __init__(self, runs: list[Scored]) -> None:
        self.runs = runs
        self.run = runs[0].run
        rows = [row for row in runs[0].scores if all(row in other.scores for other in runs)]
        self.distinct = {row: _without_copies(runs, row) for row in rows}
        self.seeds = {row: [scored.scores[row] for scored in self.distinct[row]] for row in rows}
        self.scores = {row: scoring.pooled(self.seeds[row]) for row in rows}

        # A caution that holds only for some of the runs names them.
        each = {scored: cautions(scored.run) for scored in runs}
        self.cautions = []
        for text in dict.fromkeys(text for texts in each.values() for text in texts):
            names = [scored.run.path.name for scored in runs if text in each[scored]]
            self.cautions.append(text if len(names) == len(runs) else f"{', '.join(names)}: {text}")

    def by_seed(self, row: Row, metric: str) -> list[float]:
        return [scoring.means(seed)[metric] for seed in self.seeds[row]]


def changed_flags(run: Run, other: Run) -> Differences:
    """Return what differs, by flag. The training seed is left out."""
    differences = run.differences(other, ["train-seed"]).items()
    return {key if key.endswith(" data") else f"--{key}": both for key, both in differences}


def unlike(run: Run, other: Run) -> set[str]:
    """Name the flags and the files that keep two runs from being pooled."""
    return {*changed_flags(run, other), *run.edits(other)} - {"--seed"}


def _without_copies(runs: list[Scored], row: Row) -> list[Scored]:
    """Leave out each run whose row has the same weights and the same chains as an earlier one's."""
    # `unprompted` trains no method, so there the reader tells two trainings apart.
    trainings = (row.reader if row.family == "unprompted" else row.training, "enhance")

    def is_copy(one: Scored, other: Scored) -> bool:
        ours, theirs = ([p["recalled"] for p in scored.predictions[row]] for scored in (one, other))
        return ours == theirs and all(one.fingerprint(t) == other.fingerprint(t) for t in trainings)

    kept: list[Scored] = []
    for scored in runs:
        if not any(is_copy(scored, other) for other in kept):
            kept.append(scored)
    return kept


def cells(paired: dict[str, float]) -> list[str]:
    """Return one difference's cells, under `HEADINGS`."""
    interval = f"{paired['low']:+.1f} to {paired['high']:+.1f}"
    return [f"{paired['difference']:+.1f}", interval, str(paired["wins"]), str(paired["losses"])]
