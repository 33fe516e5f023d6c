"""Means over runs, and paired differences between the rows of a run and between runs."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from statistics import mean, stdev
from typing import Any

from icap.errors import UserError, tell, warn
from icap.report import results
from icap.report.results import COLUMNS, Results, Scored, by_metric, margin, means, percent
from icap.rows import Row
from icap.runs.changes import edited
from icap.runs.folder import Run
from icap.text import markdown

Pooled = dict[Row, dict[str, dict[object, float]]]  # row -> metric -> question -> score
_HEADINGS = ["difference", "95% interval", "wins", "losses"]
NOTE = (
    "A win is a question with a higher score, and a loss one with a lower. An interval covers the "
    "draw of test questions, not the luck of training: repeat a run with --train-seed to see that."
)


def difference(gaps: Sequence[float]) -> dict[str, float]:
    """Return the mean of paired differences and its 95% interval in percent, wins and losses.

    One win and one loss are added for the interval (Bonett and Price, 2012), so that a few
    disagreements do not come out as certain.
    """
    centre, half = percent([*gaps, 1, -1]), margin([*gaps, 1, -1])
    ends = {"low": max(centre - half, -100), "high": min(centre + half, 100)}
    counts = {"wins": sum(gap > 1e-9 for gap in gaps), "losses": sum(gap < -1e-9 for gap in gaps)}
    return {"difference": percent(gaps), **ends, **counts}


def _pool(runs: list[Scored]) -> Pooled:
    """Pool the scores that all the runs have. A shared question counts once, by its mean."""
    pooled: Pooled = {}
    for row in runs[0].scores:
        each = [by_metric(own.scores.get(row, [])) for own in runs]
        for metric in (metric for metric in each[0] if all(metric in own for own in each)):
            seen: dict[object, list[float]] = {}
            for own, scores in zip(runs, each, strict=True):
                for i, score in enumerate(scores[metric]):
                    seen.setdefault((own.run.checksums["test"], i), []).append(score)
            pooled.setdefault(row, {})[metric] = {key: mean(v) for key, v in seen.items()}
    return pooled


def _minus(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, dict[str, float]]:
    shared = [metric for metric in ours if metric in theirs]
    return {m: difference([ours[m][q] - theirs[m][q] for q in ours[m]]) for m in shared}


def headline(available: Any) -> list[str]:
    """Choose the metrics for a table of differences: one for recall, and one for the answer."""
    recall = [metric for metric in ("evi_r_star", "ans_r") if metric in available][:1]
    return recall + ["em"] * ("em" in available)


def _cells(found: dict[str, float]) -> list[str]:
    interval = f"{found['low']:+.1f} to {found['high']:+.1f}"
    return [f"{found['difference']:+.1f}", interval, str(found["wins"]), str(found["losses"])]


def _changed(run: Run, other: Run) -> dict[str, list[Any]]:
    """Return what differs, by flag. The training seed is left out."""
    found = run.differences(other, ["train-seed"])
    return {key if key.endswith(" data") else f"--{key}": both for key, both in found.items()}


def _unlike(run: Run, other: Run) -> set[str]:
    return {*_changed(run, other), *edited(run.source, other.source)}


def _combine(each: list[Scored]) -> Results:
    """Return the mean and the standard deviation of the scores that all the runs have."""
    runs, every = [own.run for own in each], list(map(results.results, each))
    if len(datasets := {run.settings.dataset for run in runs}) > 1:
        raise UserError(f"these runs are on different datasets: {', '.join(sorted(datasets))}")
    if found := {what for run in runs for what in _unlike(runs[0], run)} - {"--seed"}:
        warn(f"averaging runs that differ in {', '.join(sorted(found))}. Did you want --compare?")
    elif len({(run.settings.seed, run.settings.training_seed) for run in runs}) < len(runs):
        warn("averaging the same run twice, which hides the spread. Did you want --compare?")
    combined: Results = {"runs": len(runs), "rows": {}, "std": {}, "parameters": {}}
    for row in dict.fromkeys(row for result in every for row in result["rows"]):
        scores = [result["rows"].get(row, {}) for result in every]
        if values := {m: [s[m] for s in scores] for m in scores[0] if all(m in s for s in scores)}:
            combined["rows"][row] = {metric: mean(own) for metric, own in values.items()}
            combined["std"][row] = {metric: stdev(own) for metric, own in values.items()}
            combined["parameters"][row] = every[0]["parameters"][row]
        else:
            tell(f"{row} is left out: not every run has it")
    for key in ("knowledge", "extra_questions"):
        if all(key in result for result in every):
            combined[key] = mean(result[key] for result in every)
    return combined | {"additions": [*dict.fromkeys(n for own in every for n in own["additions"])]}


def averaged(each: list[Scored], against: str | None, as_json: bool) -> str:
    """Return what `evaluate.py RUN …` prints. `against` is a row to subtract from the others."""
    result = _combine(each) if each[1:] else results.results(each[0])
    text = results.table(result)
    if against:
        if against not in (scores := _pool(each)):
            raise UserError(f"the table has no row {against}. Choose from: {', '.join(scores)}.")
        base = scores.pop(Row(against))
        result["against"] = {row: _minus(own, base) for row, own in scores.items()}
        lines = [[f"minus {against}", "metric", *_HEADINGS]]
        for row, own in result["against"].items():
            lines += [[row, COLUMNS[metric], *_cells(own[metric])] for metric in headline(own)]
        text += f"\n\n{markdown(lines)}\n\n{NOTE}"
    return json.dumps(result) if as_json else text


def _methods(rows: Iterable[Row]) -> list[str]:
    """List the methods that recall for these rows, with iCAP first."""
    names = dict.fromkeys(row.training for row in rows if row.recalls and row != "unprompted")
    return sorted(names, key=lambda name: name != "icap")


def history(run: Run) -> list[str]:
    """Say which of a run's trainings came from another run, or from before an edit."""
    lines = [f"{run.path} borrowed {', '.join(run.borrowed)} with --from."] * bool(run.borrowed)
    for name, files in run.predates.items():
        how = "copied from" if name in run.borrowed else "trained"
        lines.append(f"In {run.path}, {name} was {how} before the edit to {', '.join(files)}.")
    return lines


def spelt(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


class Side:
    """One side of a comparison: runs that differ only in --train-seed. The base is a side too."""

    def __init__(self, each: list[Scored], base: "Side | None" = None) -> None:
        base, self.each, self.run = base or self, each, each[0].run
        self.scores, self.paths = _pool(self.each), [str(own.run.path) for own in self.each]
        self.seeds = sorted(own.run.settings.training_seed for own in self.each)
        plms = (path for own in each for path in own.run.path.glob("plm/model.safetensors"))
        self.plms = {hashlib.sha256(path.read_bytes()).digest() for path in plms}
        self.changed = _changed(base.run, self.run)
        self.code_changed = edited(base.run.source, self.run.source)
        if base.seeds != self.seeds:
            self.changed["--train-seed"] = [s if s[1:] else s[0] for s in (base.seeds, self.seeds)]
        known = _methods(base.scores)
        if new := [name for name in _methods(self.scores) if name not in known]:
            self.changed["--method"] = [known[:1], new]
        # Each row is paired with the base's row of the same name. A method that the base lacks is
        # paired with the base's first: `mine` with `icap`, and `mine-stopper` with `icap-stopper`.
        self.partners = {row: row for row in self.scores if row in base.scores}
        for row in (row for row in self.scores if known and row.training in new):
            same_kind = Row(f"{known[0]}-{row.kind}")
            self.partners[row] = same_kind if same_kind in base.scores else Row(known[0])
        self.rows = {}
        for row, other in self.partners.items():
            name = row if row == other else f"{row} - {other}"
            self.rows[name] = _minus(self.scores[row], base.scores[other])
        moved = {n for n, own in self.rows.items() for d in own.values() if d["wins"] + d["losses"]}
        self.equal = [row for row in self.rows if row in base.scores and row not in moved]

    def __str__(self) -> str:
        return " + ".join(self.paths)

    def figures(self, row: Row, metric: str) -> tuple[list[float], list[float]]:
        """Return each question's pooled score, and each training seed's mean."""
        by_seed = [means(own.scores[row])[metric] for own in self.each]
        return list(self.scores[row][metric].values()), by_seed


def sides(each: list[Scored]) -> list[Side]:
    """Group the runs into the sides of a comparison. The first side is the base."""

    def repeats(one: Scored, other: Scored) -> bool:
        ours, theirs = ([(r, *means(s)) for r, s in own.scores.items()] for own in (one, other))
        same_seed = one.run.settings.training_seed == other.run.settings.training_seed
        return ours == theirs and not same_seed and not _unlike(one.run, other.run)

    groups: list[list[Scored]] = []
    for own in each:
        if own.run.checksums["test"] != each[0].run.checksums["test"]:
            raise UserError(
                f"{each[0].run.path} and {own.run.path} have different test questions, so they "
                "cannot be paired. To repeat a run on the same data, use --train-seed, not --seed."
            )
        if not own.run.source:
            warn(f"{own.run.path} is of an older format, so edits to the code cannot be listed")
        if group := next((g for g in groups if all(repeats(other, own) for other in g)), None):
            group.append(own)
        else:
            groups.append([own])
    # If only the seeds differ, the seeds are what is compared.
    first, *others = groups if groups[1:] else [[own] for own in each]
    base = Side(first)
    return [base, *(Side(group, base) for group in others)]


def section(side: Side, base: Side) -> tuple[str, list[list[str]], list[str]]:
    """Return the heading, the table and the notes that compare one side with the base."""
    what = [f"{flag} {spelt(old)} → {spelt(new)}" for flag, (old, new) in side.changed.items()]
    what += [f"edited {name}" for name in side.code_changed]
    what += ["another PLM"] * (side.plms != base.plms)
    lines, notes = [["row", "metric", "base", "this", *_HEADINGS]], list[str]()
    for (name, own), (row, other) in zip(side.rows.items(), side.partners.items(), strict=True):
        for metric in headline(own) if row not in side.equal else ():
            scores, seeds = zip(base.figures(other, metric), side.figures(row, metric), strict=True)
            figures = (f"{percent(values):.1f}" for values in scores)
            lines.append([name, COLUMNS[metric], *figures, *_cells(own[metric])])
            if (base.each[1:] or side.each[1:]) and row != "unprompted" and not notes:
                old, new = (", ".join(f"{value:.1f}" for value in values) for values in seeds)
                notes.append(f"{COLUMNS[metric]} of {name} by seed: {old} in the base, {new} here.")
    if side.equal:
        notes.append(f"Equal scores on every question: {', '.join(side.equal)}.")
    if lone := sorted({*side.scores, *base.scores} - {*side.partners, *side.partners.values()}):
        notes.append(f"Only on one side: {', '.join(lone)}.")
    notes += history(base.run) + history(side.run)
    return f"{side}: {'; '.join(what) or 'the same'}", lines, notes


def compared(each: list[Scored], as_json: bool) -> str:
    """Return what `evaluate.py BASE OTHER … --compare` prints. docs/formats.md lists the keys."""
    base, *others = sides(each)
    if as_json:
        pooled: Any = [{"pooled": side.paths} if side.each[1:] else {} for side in (base, *others)]
        for side, own in zip(others, pooled[1:], strict=True):
            own |= {"path": side.paths[0], "changed": side.changed, "rows": side.rows}
            own |= {"code_changed": side.code_changed, "predates": side.run.predates}
            own["other_plm"] = side.plms != base.plms
        return json.dumps({"base": base.paths[0], **pooled[0], "others": pooled[1:]})
    blocks = [f"Base: {base}"]
    for heading, lines, notes in (section(side, base) for side in others):
        blocks += [heading, markdown(lines) if lines[1:] else "", "\n".join(notes)]
    return "\n\n".join(filter(None, [*blocks, NOTE]))
