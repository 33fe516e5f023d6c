"""Runs that differ only in a seed form a group. Both averages and comparisons use groups."""

from statistics import mean

from evaluate import by_metric, means
from icap.report.intervals import difference
from icap.report.results import Scored
from icap.rows import Row
from icap.runs.folder import Run
from icap.runs.values import Differences

Pooled = dict[str, dict[object, float]]  # metric -> question -> score
Paired = dict[str, dict[str, float]]  # metric -> what `difference` returns
HEADINGS = ["difference", "95% interval", "wins", "losses"]
NOTE = (
    "A win is a question with a higher score, and a loss one with a lower. An interval covers the "
    "draw of test questions, not the luck of training: repeat a run with --train-seed to see that."
)


def changed_flags(run: Run, other: Run) -> Differences:
    """Return what differs, by flag. The training seed is left out."""
    differences = run.differences(other, ["train-seed"]).items()
    return {key if key.endswith(" data") else f"--{key}": both for key, both in differences}


def unlike(run: Run, other: Run) -> set[str]:
    """Name the flags and the files that keep two runs from being pooled."""
    return {*changed_flags(run, other), *run.edits(other)} - {"--seed"}


class Group:
    """The pooled scores of some runs, on the rows that all of them have."""

    def __init__(self, runs: list[Scored]) -> None:
        self.runs = runs
        self.run = runs[0].run
        rows = [row for row in runs[0].scores if all(row in other.scores for other in runs)]
        self.distinct = {row: _without_copies(runs, row) for row in rows}
        self.scores = {row: _pool(self.distinct[row], row) for row in rows}

    def by_question(self, row: Row, metric: str) -> list[float]:
        return list(self.scores[row][metric].values())

    def by_seed(self, row: Row, metric: str) -> list[float]:
        return [means(scored.scores[row])[metric] for scored in self.distinct[row]]

    def minus(self, row: Row, other: "Group", partner: Row) -> Paired:
        """Subtract a row of any group from one of ours, question by question."""
        ours, theirs = self.scores[row], other.scores[partner]
        shared = [metric for metric in ours if metric in theirs]
        return {m: difference([ours[m][q] - theirs[m][q] for q in ours[m]]) for m in shared}


def _without_copies(runs: list[Scored], row: Row) -> list[Scored]:
    """Leave out the runs whose row comes from a copy of an earlier run's training."""
    # `unprompted` trains no method, so there the reader tells two trainings apart.
    training = row.reader if row.family == "unprompted" else row.training

    def is_copy(one: Scored, other: Scored) -> bool:
        if any(one.fingerprint(name) != other.fingerprint(name) for name in (training, "enhance")):
            return False
        ours, theirs = ([p["recalled"] for p in scored.predictions[row]] for scored in (one, other))
        return ours == theirs or training in (*one.run.borrowed, *other.run.borrowed)

    kept: list[Scored] = []
    for scored in runs:
        if not any(is_copy(scored, other) for other in kept):
            kept.append(scored)
    return kept


def _pool(runs: list[Scored], row: Row) -> Pooled:
    """Pool the metrics that all the runs have. A shared question counts once, by its mean."""
    each = [by_metric(scored.scores[row]) for scored in runs]
    pooled: Pooled = {}
    for metric in each[0]:
        if not all(metric in scores for scores in each):
            continue
        by_question: dict[object, list[float]] = {}
        for scored, scores in zip(runs, each, strict=True):
            for i, score in enumerate(scores[metric]):
                by_question.setdefault((scored.run.checksums["test"], i), []).append(score)
        pooled[metric] = {question: mean(values) for question, values in by_question.items()}
    return pooled


def cells(paired: dict[str, float]) -> list[str]:
    """Return one difference's cells, under `HEADINGS`."""
    interval = f"{paired['low']:+.1f} to {paired['high']:+.1f}"
    return [f"{paired['difference']:+.1f}", interval, str(paired["wins"]), str(paired["losses"])]
