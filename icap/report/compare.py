"""`evaluate.py BASE OTHER … --compare`: what differs from the base, and what that did."""

from collections.abc import Callable
from typing import Any, NamedTuple

from icap.markdown import Table, markdown
from icap.report import pooling, results, scoring
from icap.report.scoring import Output
from icap.report.sides import Side, of_methods
from icap.runs import source, variants
from icap.runs.folder import Run

_MOST_DIFF_LINES = 200
# It shows a path, or a value with its flag. A shared page hides the folders.
Naming = Callable[..., str]


def _as_it_is(value: object, flag: str = "") -> str:
    return str(value)


class Section(NamedTuple):
    """All that is said about one side."""

    heading: str
    tables: list[Table]
    cautions: list[str]
    notes: list[str]
    diff: list[str]


def spelt(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def name_of(side: Side, show: Naming = _as_it_is) -> str:
    return " + ".join(show(scored.run.path) for scored in side.runs)


def history(run: Run, show: Naming = _as_it_is) -> list[str]:
    """Say what a run copied from its base, and what it trained before an edit."""
    sentences = []
    if run.borrowed:
        *others, last = [_training_in_words(name) for name in run.borrowed]
        copied = f"{', '.join(others)} and {last}" if others else last
        sentence = f"{show(run.path)} copied {copied} from {show(run.base or 'its base')}"
        predates = run.predates()
        edits = sorted({file for name in run.borrowed for file in predates.get(name, ())})
        if edits:
            sentence += f", so the edit to {source.in_words(edits)} had no part in that training"
        sentences.append(f"{sentence}.")
    older = results.outdated(run)
    if older:
        sentences.append(f"{results.trained_before(older)}, in {show(run.path)}.")
    return sentences


def _training_in_words(name: str) -> str:
    return {"enhance": "the PLM", "oracle": "the oracle"}.get(name, name)


def section(side: Side, by_hops: bool, show: Naming = _as_it_is, to_share: bool = False) -> Section:
    changes = []
    for flag, values in side.changed.items():
        old, new = (show(spelt(value), flag) for value in values)
        changes.append(f"{flag} {old} → {new}")
    if side.edits:
        changes.append(f"edited {source.in_words(list(side.edits))}")
    if side.hardware_changed():
        changes.append("other hardware")
    if side.plms != side.base.plms:
        changes.append("another PLM")
    heading = f"{name_of(side, show)}: {'; '.join(changes) or 'the same settings and source'}"
    notes = [*_why(side), *_about_rows(side), *history(side.run, show)]
    tables = [_table(side, False), _table(side, True)] if by_hops else [_table(side, False)]
    tables = [table for table in tables if table[1:]]
    return Section(heading, tables, side.own_cautions, notes, _diff(side, to_share))


def _table(side: Side, by_hops: bool) -> Table:
    hops = ["hops"] if by_hops else []
    lines = [["row", *hops, "metric", "base", "this", *pooling.HEADINGS]]
    for row in side.partners:
        if side.is_equal(row):
            continue
        paired = side.paired[row]
        moved = [metric for metric, d in paired.items() if d["wins"] or d["losses"]]
        metrics = scoring.headline(paired)
        if not {*metrics} & {*moved}:  # Show what did change, such as the stop accuracy.
            metrics += moved
        for record in side.records(row, by_hops):
            if record["metric"] in metrics:
                names = [str(record[key]) for key in ("row", *hops)]
                both = [f"{record[key]:.1f}" for key in ("base", "this")]
                metric = scoring.heading(record["metric"])
                lines.append([*names, metric, *both, *pooling.cells(record)])
    return lines


def _why(side: Side) -> list[str]:
    """Warn of the wrong conclusions that a difference, or the lack of one, invites."""
    notes = []
    updates = [f"{name} {old:,} → {new:,}" for name, (old, new) in side.updates_changed().items()]
    if updates:
        notes.append(
            "The sides had different numbers of updates, which may explain a difference: "
            f"{', '.join(updates)}. --NAME-min-steps gives a training more."
        )
    hardware = side.hardware_changed()
    if hardware:
        notes.append("The base was trained on {}, and this on {}.".format(*hardware))
    if not side.edits and side.changed.keys() <= {"--train-seed"}:
        if hardware or side.changed:
            what = "training seed" if side.changed else "hardware"
            also = ", and the hardware" if hardware and side.changed else ""
            notes.append(f"Only the {what} differs{also}. Any difference is the luck of training.")
        elif not all(map(side.is_equal, side.partners)):
            notes.append(
                "Nothing that the runs record differs, so this may be the luck of training."
            )
    if side.edit_changed_nothing:
        notes.append(variants.NOTHING_CHANGED)
    return notes


def _about_rows(side: Side) -> list[str]:
    base = side.base
    notes = []
    moved = [row for row in side.partners if not side.is_equal(row) and row.family != "unprompted"]
    if moved and len(base.runs) + len(side.runs) > 2:
        row = moved[0]
        for metric in scoring.headline(side.paired[row])[:1]:
            theirs = ", ".join(f"{score:.1f}" for score in base.by_seed(side.partners[row], metric))
            ours = ", ".join(f"{score:.1f}" for score in side.by_seed(row, metric))
            what = f"{scoring.heading(metric)} of {side.label(row)}"
            notes.append(f"{what} by seed: {theirs} in the base, {ours} here.")
    for each in (base, side):
        copies = [row for row in of_methods(each.scores) if each.distinct[row] != each.runs]
        if copies:
            notes.append(f"Copies of one training count as one seed: {', '.join(copies)}.")
    equal = list(filter(side.is_equal, side.partners))
    if equal:
        notes.append(f"Equal scores on every question: {', '.join(equal)}.")
    every_row = {row for scored in (*base.runs, *side.runs) for row in scored.scores}
    left_out = sorted(every_row - {*side.partners, *side.partners.values()})
    if left_out:
        notes.append(f"Left out, as not every run has them: {', '.join(left_out)}.")
    return notes


def _diff(side: Side, to_share: bool) -> list[str]:
    lines = [line for diff in side.diffs(to_share).values() for line in diff]
    if len(lines) <= _MOST_DIFF_LINES:
        return lines
    rest = f"… and {len(lines) - _MOST_DIFF_LINES:,} more lines. --json has them all."
    return [*lines[:_MOST_DIFF_LINES], rest]


def output(sides: list[Side], by_hops: bool) -> Output:
    base, *others = sides
    blocks = ["\n".join([f"Base: {name_of(base)}", *base.cautions, *history(base.run)])]
    if by_hops:
        blocks.append(markdown(scoring.table_by_hops(base.scores)))
    for side in others:
        heading, tables, cautions, notes, diff = section(side, by_hops)
        blocks += [heading, "\n".join(diff), *map(markdown, tables), "\n".join(cautions + notes)]
    records = [_described(side, by_hops) | _differences(side) for side in others]
    result = {"base": str(base.run.path), **_described(base, by_hops), "others": records}
    return Output(result, [*blocks, pooling.NOTE])


def _described(side: Side, by_hops: bool) -> dict[str, Any]:
    """Return the keys that the base has too. docs/formats.md lists all of them."""
    optional = {
        "pooled": len(side.runs) > 1 and [str(scored.run.path) for scored in side.runs],
        "cautions": side.cautions,
        "by_hops": by_hops and scoring.means_by_hops(side.scores),
    }
    return {key: value for key, value in optional.items() if value}


def _differences(side: Side) -> dict[str, Any]:
    return {
        "path": str(side.run.path),
        "changed": side.changed,
        "code_changed": list(side.edits),
        "diff": {name: "\n".join(lines) for name, lines in side.diffs().items()},
        "edit_changed_nothing": side.edit_changed_nothing,
        "hardware": side.hardware_changed(),
        "updates": side.updates_changed(),
        "other_plm": side.plms != side.base.plms,
        "predates": side.run.predates(),
        "rows": {side.label(row): paired for row, paired in side.paired.items()},
    }
