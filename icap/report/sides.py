"""The sides of a comparison. A side is one run, or several that differ only in --train-seed."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from evaluate import percent
from icap.errors import UserError, warn
from icap.report import pooling, scoring
from icap.report.pooling import Group, Scored
from icap.rows import Row
from icap.runs import source, variants
from icap.runs.values import Differences


def of_methods(rows: Iterable[Row]) -> list[Row]:
    """Leave out the rows that every run has."""
    return [row for row in rows if row.family not in ("unprompted", "oracle")]


def _methods(rows: Iterable[Row]) -> list[str]:
    """List the methods that recall for these rows, with iCAP first."""
    names = dict.fromkeys(row.training for row in of_methods(rows) if row.recalls)
    return sorted(names, key=lambda name: name != "icap")


class Side(Group):
    """A group, and how it differs from the base, which is a side too."""

    def __init__(self, runs: list[Scored], base: "Side | None" = None) -> None:
        super().__init__(runs)
        self.base = base or self
        self.train_seeds = sorted(scored.run.settings.training_seed for scored in runs)
        self.plms = {scored.fingerprint("enhance") for scored in runs}

        self.changed = self._changed_flags()
        self.edits = self.base.run.edits(self.run)
        self.own_cautions = [text for text in self.cautions if text not in self.base.cautions]
        self.partners = self._partners()
        self.paired = {
            row: scoring.minus(self.scores[row], self.base.scores[partner])
            for row, partner in self.partners.items()
        }

    def _new_methods(self) -> list[str]:
        return [name for name in _methods(self.scores) if name not in _methods(self.base.scores)]

    def _changed_flags(self) -> Differences:
        changed = pooling.changed_flags(self.base.run, self.run)
        if self.base.train_seeds != self.train_seeds:
            both = (self.base.train_seeds, self.train_seeds)
            changed["--train-seed"] = [seeds if len(seeds) > 1 else seeds[0] for seeds in both]
        if self._new_methods():
            changed["--method"] = [_methods(self.base.scores)[:1], self._new_methods()]
        return changed

    def _partners(self) -> dict[Row, Row]:
        """Pair each row with the base's row of the same name.

        A method that the base lacks is paired with the base's first method: `mine` with `icap`,
        and `mine-stopper` with `icap-stopper`.
        """
        partners = {row: row for row in self.scores if row in self.base.scores}
        for first in _methods(self.base.scores)[:1]:
            for row in self.scores:
                if row.training in self._new_methods():
                    same_kind = Row(f"{first}-{row.kind}")
                    partners[row] = same_kind if same_kind in self.base.scores else Row(first)
        return partners

    def label(self, row: Row) -> str:
        """Name a difference: `icap` if the base has that row, and otherwise `mine - icap`."""
        return row if self.partners[row] == row else f"{row} - {self.partners[row]}"

    def is_equal(self, row: Row) -> bool:
        """Tell whether a row has the same scores as in the base, on every question."""
        has_moved = any(d["wins"] or d["losses"] for d in self.paired[row].values())
        return self.partners[row] == row and not has_moved

    def records(self, row: Row, by_hops: bool) -> Iterator[dict[str, Any]]:
        """Yield the base's score, this side's and their difference, for each metric of a row."""
        of_base = scoring.parts(self.base.scores[self.partners[row]], by_hops)
        for hops, ours in scoring.parts(self.scores[row], by_hops).items():
            theirs = of_base[hops]
            for metric, paired in scoring.minus(ours, theirs).items():
                both = {
                    "base": percent(theirs[metric].values()),
                    "this": percent(ours[metric].values()),
                }
                yield {"row": self.label(row), "hops": hops, "metric": metric, **both, **paired}

    def updates_changed(self) -> dict[str, list[int]]:
        """Return the base's updates and this side's, for each training where they differ."""
        theirs = {entry["training"]: entry["step"] for entry in self.base.run.log}
        ours = {entry["training"]: entry["step"] for entry in self.run.log}
        partners = {row.training: partner.training for row, partner in self.partners.items()}
        changed = {}
        for name in self.run.trained:
            both = [theirs.get(partners.get(name, name), 0), ours.get(name, 0)]
            if all(both) and both[0] != both[1]:
                changed[name] = both
        return changed

    @cached_property
    def edit_changed_nothing(self) -> bool:
        """This may hash gigabytes of weights, so it is worked out at most once."""
        return all(
            any(variants.edit_changed_nothing(base.run, scored.run) for base in self.base.runs)
            for scored in self.runs
        )

    def hardware_changed(self) -> list[str]:
        """Return the base's hardware and this side's, if work that both have had another."""
        for theirs, ours in self.base.run.origins_beside(self.run):
            if theirs.hardware and ours.hardware and ours.hardware != theirs.hardware:
                return [_in_words(theirs.hardware), _in_words(ours.hardware)]
        return []

    def diffs(self, to_share: bool = False) -> dict[str, list[str]]:
        """Return the diff of each edited file whose texts were kept.

        What is shared has only the changed lines of our own files. A user's may hold a secret.
        """
        texts = {"": ""} | source.kept_in(self.base.run.path) | source.kept_in(self.run.path)
        diffs = {}
        for name, (before, after) in self.edits.items():
            if before in texts and after in texts and (source.is_ours(name) or not to_share):
                diffs[name] = source.diff(name, texts[before], texts[after], 0 if to_share else 2)
        return diffs


def _in_words(hardware: dict[str, object]) -> str:
    if "threads" not in hardware:
        return str(hardware["processor"])
    return f"{hardware['processor']}, threads: {hardware['threads']}"


def _is_a_repeat(scored: Scored, group: list[Scored]) -> bool:
    """Tell whether a run is another seed of a group, and has a method's row in common with it."""
    run = scored.run
    for other in group:
        if run.settings.training_seed == other.run.settings.training_seed:
            return False
        if pooling.unlike(run, other.run):
            return False
    return any(all(row in other.scores for other in group) for row in of_methods(scored.scores))


def sides_of(runs: list[Scored]) -> list[Side]:
    """Group the runs into sides. The first side is the base."""
    first = runs[0].run
    groups: list[list[Scored]] = []
    for scored in runs:
        if scored.run.checksums["test"] != first.checksums["test"]:
            raise UserError(
                f"{first.path} and {scored.run.path} have different test questions, so they "
                "cannot be paired. To repeat a run on the same data, use --train-seed, not --seed."
            )
        if not scored.run.newest.source:
            warn(f"{scored.run.path} is of an older format, so edits to the code cannot be listed")
        for group in groups:
            if _is_a_repeat(scored, group):
                group.append(scored)
                break
        else:
            groups.append([scored])
    if len(groups) == 1:  # Only the seeds differ, so the seeds are what is compared.
        groups = [[scored] for scored in runs]
    base = Side(groups[0])
    return [base, *(Side(group, base) for group in groups[1:])]
