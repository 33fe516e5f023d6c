"""Paired differences, question by question: between the rows of a run, and between runs."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import mean
from typing import Any

import metrics
from changes import changed_files
from errors import UserError, warn
from results import COLUMNS, combine, markdown, question_scores, results, table
from rows import Row
from runs import Run

_Scores = dict[str, dict[str, dict[object, float]]]  # row -> metric -> question -> score
_Differences = dict[str, dict[str, dict[str, float]]]  # row -> metric -> `metrics.difference`
NOTE = (
    "A win is a question with a higher score, and a loss one with a lower. An interval covers the "
    "draw of test questions, not the luck of training: repeat a run with --train-seed to see that."
)


def _pooled(runs: list[Run]) -> _Scores:
    """Pool the scores that all the runs have. A shared question counts once, by its mean."""
    each = [question_scores(run) for run in runs]
    pooled: _Scores = {}
    for row, own in each[0].items():
        for metric in (m for m in own if all(m in scores.get(row, ()) for scores in each)):
            seen: dict[object, list[float]] = {}
            for run, scores in zip(runs, each, strict=True):
                for i, score in enumerate(scores[row][metric]):
                    seen.setdefault((run.checksums["test"], i), []).append(score)
            pooled.setdefault(row, {})[metric] = {key: mean(v) for key, v in seen.items()}
    return pooled


def _minus(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, dict[str, float]]:
    return {
        metric: metrics.difference([ours[metric][q] - theirs[metric][q] for q in ours[metric]])
        for metric in ours
        if metric in theirs
    }


def _against(runs: list[Run], row: str) -> _Differences:
    """Subtract this row's scores from those of every other row."""
    scores = _pooled(runs)
    if row not in scores:
        raise UserError(f"--against {row} is not in the table. Choose from: {', '.join(scores)}.")
    return {other: _minus(own, scores[row]) for other, own in scores.items() if other != row}


def _code_changed(run: Run, other: Run) -> list[str]:
    shared = run.sources.keys() & other.sources.keys()
    return sorted({f for n in shared for f in changed_files(run.sources[n], other.sources[n])})


def _changed(run: Run, other: Run) -> dict[str, list[Any]]:
    """Return what differs, by flag. The training seed is left out, as it follows --seed."""
    changed = {k: values for k, values in run.differences(other).items() if k != "train-seed"}
    return {key if key.endswith(" data") else f"--{key}": own for key, own in changed.items()}


def _warn_unless_repeats(runs: list[Run]) -> None:
    """A mean and a spread make sense only over runs that differ in a seed and in nothing else."""
    first, seeds = runs[0], {(run.settings.seed, run.settings.training_seed) for run in runs}
    changed = {what for run in runs for what in [*_changed(first, run), *_code_changed(first, run)]}
    if changed := changed - {"--seed"}:
        warn(f"averaging runs that differ in {', '.join(sorted(changed))}. Did you want --compare?")
    elif len(seeds) < len(runs):
        warn("averaging the same run twice, which hides the spread. Did you want --compare?")


@dataclass
class Arm:
    """One side of a comparison: runs that differ only in --train-seed."""

    runs: list[Run]
    scores: _Scores
    changed: dict[str, list[Any]]
    code_changed: list[str]

    def __str__(self) -> str:
        return " + ".join(str(run.path) for run in self.runs)

    def partners(self, base: "Arm") -> dict[str, str]:
        """Pair each row with the base's row of the same name.

        A method that the base lacks is paired with the base's first method, as `mine` with `icap`
        and `mine-stopper` with `icap-stopper`.
        """
        known, pairs = _methods(base.scores), {}
        for row in map(Row.parse, self.scores):
            if str(row) in base.scores:
                pairs[str(row)] = str(row)
            elif known and row.recalls and row.training not in [*known, "unprompted"]:
                same_kind = str(Row(known[0], row.kind))
                pairs[str(row)] = same_kind if same_kind in base.scores else known[0]
        return pairs

    def values(self, row: str, metric: str) -> list[float]:
        return list(self.scores[row][metric].values())

    def by_seed(self, row: str, metric: str) -> list[float]:
        return [metrics.percent(question_scores(run)[row][metric]) for run in self.runs]


def arms(runs: list[Run]) -> list[Arm]:
    """Group the runs into the sides of a comparison. The first side is the base."""
    base = runs[0]
    groups: list[list[Run]] = []
    for run in runs:
        if run.checksums["test"] != base.checksums["test"]:
            raise UserError(
                f"{base.path} and {run.path} have different test questions, so they cannot be "
                "paired. To repeat a run on the same data, use --train-seed, not --seed."
            )
        alike = [
            group
            for group in groups
            if not (_changed(group[0], run) or _code_changed(group[0], run))
            and run.settings.training_seed not in _seeds(group)
        ]
        if repeats := [group for group in alike if _scored(group[0]) == _scored(run)]:
            repeats[0].append(run)
            continue
        groups.append([run])
        if alike:
            other = alike[0][0].path
            warn(f"{run.path} is not pooled with {other}: it has other rows, or one is unfinished")
    if len(groups) == 1:  # Only the seeds differ, so the seeds are what is compared.
        groups = [[run] for run in runs]
    found = []
    for group in groups:
        changed, seeds = _changed(base, group[0]), [_seeds(groups[0]), _seeds(group)]
        if seeds[0] != seeds[1]:
            changed["--train-seed"] = [own if own[1:] else own[0] for own in seeds]
        known, own = (_methods(_scored(run)) for run in (base, group[0]))
        if new := [name for name in own if name not in known]:
            changed["--method"] = [known[:1], new]
        found.append(Arm(group, _pooled(group), changed, _code_changed(base, group[0])))
    if unknown := [str(run.path) for run in runs if not run.sources]:
        warn(f"{', '.join(unknown)} recorded no source, so edits to the code cannot be listed")
    return found


def _seeds(runs: list[Run]) -> list[int]:
    return sorted(run.settings.training_seed for run in runs)


def _scored(run: Run) -> dict[str, bool]:
    """For each of the run's rows, tell whether it has answers. Repeats must agree in this."""
    return {str(row): run.has_answers(str(row)) for row in run.rows()}


def _methods(rows: Iterable[str]) -> list[str]:
    """List the methods that recall for these rows, with iCAP first."""
    names = dict.fromkeys(row.training for row in map(Row.parse, rows) if row.recalls)
    return sorted((name for name in names if name != "unprompted"), key=lambda n: n != "icap")


def _rows(arm: Arm, base: Arm) -> _Differences:
    return {
        row if row == other else f"{row} - {other}": _minus(arm.scores[row], base.scores[other])
        for row, other in arm.partners(base).items()
    }


def _comparison(every: list[Arm]) -> dict[str, Any]:
    """Return the comparison as the JSON that docs/formats.md describes."""

    def pooled(arm: Arm) -> dict[str, list[str]]:
        return {"pooled": [str(run.path) for run in arm.runs]} if arm.runs[1:] else {}

    base, *others = every
    entries = [
        {"path": str(arm.runs[0].path), **pooled(arm), "changed": arm.changed}
        | {"code_changed": arm.code_changed, "rows": _rows(arm, base)}
        for arm in others
    ]
    return {"base": str(base.runs[0].path), **pooled(base), "others": entries}


def headline(available: Any) -> list[str]:
    """Choose the metrics for a table of differences: one for recall, and one for the answer."""
    recall = [metric for metric in ("evi_r_star", "ans_r") if metric in available][:1]
    return recall + ["em"] * ("em" in available)


def _cells(found: dict[str, float]) -> list[str]:
    interval = f"{found['low']:+.1f} to {found['high']:+.1f}"
    return [f"{found['difference']:+.1f}", interval, str(found["wins"]), str(found["losses"])]


def _against_table(differences: _Differences, row: str) -> str:
    lines = [[f"minus {row}", "metric", "difference", "95% interval", "wins", "losses"]]
    for other, own in differences.items():
        lines += [[other, COLUMNS[metric], *_cells(own[metric])] for metric in headline(own)]
    return f"{markdown(lines)}\n\n{NOTE}"


def spelt(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def section(arm: Arm, base: Arm) -> tuple[str, list[list[str]], list[str]]:
    """Return the heading, the table and the notes that compare one side with the base."""
    what = [f"{flag} {spelt(old)} → {spelt(new)}" for flag, (old, new) in arm.changed.items()]
    what += [f"edited {name}" for name in arm.code_changed]
    heading = f"{arm}: {'; '.join(what) or 'the same'}"
    lines = [["row", "metric", "base", "this", "difference", "95% interval", "wins", "losses"]]
    same, notes, partners, moved = [], [], arm.partners(base), []
    for (name, own), (row, other) in zip(_rows(arm, base).items(), partners.items(), strict=True):
        if row == other and not any(found["wins"] + found["losses"] for found in own.values()):
            same.append(row)
            continue
        for metric in headline(own):
            sides = base.values(other, metric), arm.values(row, metric)
            means = (f"{metrics.percent(values):.1f}" for values in sides)
            lines.append([name, COLUMNS[metric], *means, *_cells(own[metric])])
            moved.append((name, row, metric))
    if (base.runs[1:] or arm.runs[1:]) and moved:
        name, row, metric = min(moved, key=lambda line: line[0] == "unprompted")
        by_seed = base.by_seed(partners[row], metric), arm.by_seed(row, metric)
        old, new = (", ".join(f"{value:.1f}" for value in own) for own in by_seed)
        notes.append(f"{COLUMNS[metric]} of {name} by seed: {old} in the base, {new} here.")
    if same:
        notes.append(f"The same on every question: {', '.join(same)}.")
    if lone := sorted({*arm.scores, *base.scores} - {*partners, *partners.values()}):
        notes.append(f"Only on one side: {', '.join(lone)}.")
    return heading, lines, notes


def _comparison_table(every: list[Arm]) -> str:
    base, *others = every
    blocks = [f"Base: {base}"]
    for heading, lines, notes in (section(arm, base) for arm in others):
        blocks += [heading, markdown(lines) if lines[1:] else "", "\n".join(notes)]
    return "\n\n".join(filter(None, [*blocks, NOTE]))


def scored(runs: list[Run], against: str | None, as_json: bool) -> str:
    """Return what `evaluate.py RUN …` prints."""
    result = combine(runs) if runs[1:] else results(runs[0])
    _warn_unless_repeats(runs)
    if against:
        result["against"] = _against(runs, against)
    if as_json:
        return json.dumps(result)
    return table(result) + (f"\n\n{_against_table(result['against'], against)}" if against else "")


def compared(runs: list[Run], as_json: bool) -> str:
    """Return what `evaluate.py BASE OTHER … --compare` prints."""
    return json.dumps(_comparison(arms(runs))) if as_json else _comparison_table(arms(runs))
