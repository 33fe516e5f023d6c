"""What made one piece of a run's work: a training, a file of chains, or a row's answers.

An origin is written with its work, and it never changes. A copy of the work keeps it. Whether some
weights are older than an edit, and whether two results may be pooled, is read from the origins.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from icap.devices import Machine, dtype_name
from icap.runs import source
from icap.runs.source import Checksums, Texts
from icap.runs.values import Values
from settings import Settings

Edits = dict[str, tuple[str, str]]  # a file's two checksums. That of a missing file is "".


@dataclass(frozen=True)
class Origin:
    source: Checksums  # of the files that were there when the command began
    late: Checksums = field(default_factory=dict)  # of the user's modules that it imported later
    # The seed, the cap on updates and the dtype. A copy's other settings are those of its new run.
    values: Values = field(default_factory=dict)
    device: str = ""
    hardware: Values = field(default_factory=dict)  # the processor and its threads

    @staticmethod
    def of(at_start: Texts, now: Texts, settings: Settings, machine: Machine) -> "Origin":
        """Describe the running command, given its source as it began and as it is now."""
        late = source.checksums({name: now[name] for name in now if name not in at_start})
        values = {
            "train-seed": settings.training_seed,
            "max-steps": settings.max_steps,
            "dtype": dtype_name(machine.dtype),
        }
        return Origin(
            source.checksums(at_start), late, values, machine.device.type, machine.hardware()
        )

    def edits(self, other: "Origin") -> Edits:
        """Return the files that were changed, added or dropped. The oldest runs have no source."""
        if not (self.source and other.source):
            return {}
        ours, theirs = self.late | self.source, other.late | other.source
        # Work that never called for a late module says nothing about that module.
        names = {*self.source, *other.source, *(self.late.keys() & other.late)}
        both = {name: (ours.get(name, ""), theirs.get(name, "")) for name in sorted(names)}
        return {name: pair for name, pair in both.items() if pair[0] != pair[1]}

    def edited_since(self, running: Checksums) -> list[str]:
        """Name the files in which the running command's source differs."""
        return list(self.edits(Origin(running, source.on_disk(self.late))))

    def continued(self, later: "Origin") -> "Origin":
        """Return the origin of a training that another command took up. It has both values."""
        code = {name: _both(*pair) for name, pair in self.edits(later).items()}
        values = {key: _both(self.values.get(key, new), new) for key, new in later.values.items()}
        late = self.late | later.late
        return replace(later, source=later.source | code, late=late, values=values)


def _both(old: Any, new: Any) -> Any:
    return old if str(new) in str(old).split(" and ") else f"{old} and {new}"
