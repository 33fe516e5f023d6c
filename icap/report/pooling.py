"""Pooling the scores of several runs, and subtracting them question by question."""

from statistics import mean

from icap.report.intervals import difference
from icap.report.results import Scored, by_metric
from icap.rows import Row
from icap.runs import source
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
    """Name the flags and the files in which two runs differ, apart from the training seed."""
    return {*changed_flags(run, other), *source.edited(run.source, other.source)}


def shared_rows(runs: list[Scored]) -> list[Row]:
    return [row for row in runs[0].scores if all(row in other.scores for other in runs)]


def distinct(runs: list[Scored], row: Row) -> list[Scored]:
    """Leave out the runs whose row comes from a copy of an earlier run's training."""
    # `unprompted` trains no method, so there the reader tells two trainings apart.
    training = row.reader if row == "unprompted" else row.training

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


def pool(runs: list[Scored], row: Row) -> Pooled:
    """Pool the metrics that all the runs have. A shared question counts once, by its mean."""
    runs = distinct(runs, row)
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


def minus(ours: Pooled, theirs: Pooled) -> Paired:
    shared = [metric for metric in ours if metric in theirs]
    return {m: difference([ours[m][q] - theirs[m][q] for q in ours[m]]) for m in shared}


def cells(paired: dict[str, float]) -> list[str]:
    """Return one difference's cells, under `HEADINGS`."""
    interval = f"{paired['low']:+.1f} to {paired['high']:+.1f}"
    return [f"{paired['difference']:+.1f}", interval, str(paired["wins"]), str(paired["losses"])]
