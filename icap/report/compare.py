"""`evaluate.py BASE OTHER … --compare`: what differs from the base, and what that did."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from icap.markdown import Table, markdown
from icap.report import pooling, results
from icap.report.sides import Side, of_methods
from icap.runs import source, variants
from icap.runs.folder import Run
from icap.runs.values import MODEL_ROLES

_MOST_DIFF_LINES = 200
Naming = Callable[[str | Path], str]  # how to show a path. A shared page hides its folders.


class Section(NamedTuple):
    """All that is said about one side."""

    heading: str
    table: Table
    notes: list[str]
    diff: list[str]


def spelt(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def name_of(side: Side, show: Naming = str) -> str:
    return " + ".join(show(scored.run.path) for scored in side.runs)


def history(run: Run, show: Naming = str) -> list[str]:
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


def section(side: Side, show: Naming = str, to_share: bool = False) -> Section:
    changes = []
    for flag, values in side.changed.items():
        is_a_path = flag.removeprefix("--") in MODEL_ROLES
        old, new = map(show if is_a_path else spelt, values)
        changes.append(f"{flag} {old} → {new}")
    if side.edits:
        changes.append(f"edited {source.in_words(list(side.edits))}")
    if side.hardware_changed():
        changes.append("other hardware")
    if side.plms != side.base.plms:
        changes.append("another PLM")
    heading = f"{name_of(side, show)}: {'; '.join(changes) or 'the same settings and source'}"
    notes = [*_why(side), *_about_rows(side), *history(side.run, show)]
    return Section(heading, _table(side), notes, _diff(side, to_share))


def _table(side: Side) -> Table:
    lines = [["row", "metric", "base", "this", *pooling.HEADINGS]]
    for row in side.partners:
        if side.is_equal(row):
            continue
        paired = side.paired[row]
        moved = [metric for metric, d in paired.items() if d["wins"] or d["losses"]]
        metrics = results.headline(paired)
        if not {*metrics} & {*moved}:  # Show what did change, such as the stop accuracy.
            metrics += moved
        for metric in metrics:
            figures = [
                *map("{:.1f}".format, side.both(row, metric)),
                *pooling.cells(paired[metric]),
            ]
            lines.append([side.label(row), results.heading(metric), *figures])
    return lines


def _why(side: Side) -> list[str]:
    """Warn of the wrong conclusions that a difference, or the lack of one, invites."""
    notes = []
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
    if _edit_changed_nothing(side):
        notes.append(variants.NOTHING_CHANGED)
    return notes


def _edit_changed_nothing(side: Side) -> bool:
    return all(
        any(variants.edit_changed_nothing(base.run, scored.run) for base in side.base.runs)
        for scored in side.runs
    )


def _about_rows(side: Side) -> list[str]:
    base = side.base
    notes = []
    moved = [row for row in side.partners if not side.is_equal(row) and row.family != "unprompted"]
    if moved and len(base.runs) + len(side.runs) > 2:
        row = moved[0]
        for metric in results.headline(side.paired[row])[:1]:
            theirs = ", ".join(f"{score:.1f}" for score in base.by_seed(side.partners[row], metric))
            ours = ", ".join(f"{score:.1f}" for score in side.by_seed(row, metric))
            what = f"{results.heading(metric)} of {side.label(row)}"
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


def as_text(sides: list[Side]) -> str:
    base, *others = sides
    blocks = ["\n".join([f"Base: {name_of(base)}", *history(base.run)])]
    for heading, table, notes, diff in map(section, others):
        blocks += [heading, "\n".join(diff), markdown(table) if table[1:] else "", "\n".join(notes)]
    return "\n\n".join(filter(None, [*blocks, pooling.NOTE]))


def as_json(sides: list[Side]) -> str:
    """docs/formats.md lists the keys."""

    def pooled(side: Side) -> dict[str, Any]:
        return {"pooled": [str(each.run.path) for each in side.runs]} if side.runs[1:] else {}

    base, *others = sides
    records = [
        pooled(side)
        | {
            "path": str(side.run.path),
            "changed": side.changed,
            "code_changed": list(side.edits),
            "diff": {name: "\n".join(lines) for name, lines in side.diffs().items()},
            "edit_changed_nothing": _edit_changed_nothing(side),
            "hardware": side.hardware_changed(),
            "other_plm": side.plms != base.plms,
            "predates": side.run.predates(),
            "rows": {side.label(row): paired for row, paired in side.paired.items()},
        }
        for side in others
    ]
    return json.dumps({"base": str(base.run.path), **pooled(base), "others": records})
