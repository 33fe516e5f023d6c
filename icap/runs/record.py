"""What a run's run.json records, and how two records differ."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from icap.errors import UserError
from icap.files import read_json, write_json
from icap.runs.migrate import FORMAT, migrate
from icap.runs.source import Checksums
from icap.runs.values import Differences, Values, differing, flat, with_tuples
from icap.settings import Recipe, Settings


@dataclass(kw_only=True)
class Record:
    # What decides the results.
    settings: Settings  # It holds only the recipes and options that this run uses.
    checksums: dict[str, str]  # of each split, the "extra" questions and the "enhancement" pairs
    source: Checksums = field(default_factory=dict)
    dtypes: dict[str, str] = field(default_factory=dict)  # the last one on each kind of device
    revisions: dict[str, str] = field(default_factory=dict)  # each hub model, with its commit
    # What recall needs to know about the data.
    relations: list[str]
    steps: int = 0  # the number of facts in a recalled chain
    limit: int = 0  # the most tokens in a recalled fact or an answer
    # The finished trainings.
    trained: dict[str, int] = field(default_factory=dict)  # the number of trained parameters
    hardware: dict[str, Values] = field(default_factory=dict)  # the processor and its threads
    predates: dict[str, list[str]] = field(default_factory=dict)  # the files edited afterwards
    additions: list[str] = field(default_factory=list)  # those of ours that any training had
    # The commands.
    commands: list[str] = field(default_factory=list)  # those that trained it, and its base
    typed: Values = field(default_factory=dict)  # the settings that were given as flags
    data_flags: dict[str, str] = field(default_factory=dict)  # where the data is, for --from
    base: str = ""  # the run that --from named
    borrowed: list[str] = field(default_factory=list)  # the trainings that --from copied
    # What remains of older code.
    keeps_defaults: bool = False  # It began under other code, and keeps that code's defaults.
    first_format: int = FORMAT  # This decides how its data is read.
    flags_unknown: bool = False  # `typed` may lack flags, as an older format did not keep them.
    retired: list[str] = field(default_factory=list)  # what an older release's enhancement had

    def values(self) -> Values:
        """Return all that decides the results, apart from the source: settings, data and dtype."""
        data = {f"{name} data": checksum[:12] for name, checksum in self.checksums.items()}
        return flat(self.settings) | data | {"dtype": " and ".join(sorted({*self.dtypes.values()}))}

    def differences(self, other: "Record", apart_from: Iterable[str] = ()) -> Differences:
        """Compare two runs' values. A difference that follows from another one is left out."""
        differences = differing(self.values(), other.values())
        keys = differences.keys()
        splits = {"train data", "valid data", "test data"}
        hidden = set(apart_from)
        if not keys & splits:  # The same data in a renamed folder is the same data.
            hidden.add("dataset")
        if "seed" in keys:
            hidden.add("train-seed")
        seed_draws_data = self.settings.dataset == "world" or any(self.settings.sizes)
        if keys & {"sizes", "dataset"} or ("seed" in keys and seed_draws_data):
            hidden |= {*splits, "extra data"}
        if keys & {*splits, "template", "mask", "scatter"}:
            hidden.add("enhancement data")
        return {key: both for key, both in differences.items() if key not in hidden}

    def outdated(self) -> dict[str, list[str]]:
        """Return `predates` for the run's own trainings, without those that it copied."""
        return {name: files for name, files in self.predates.items() if name not in self.borrowed}

    def note_edits(self, trainings: Iterable[str], files: list[str]) -> None:
        """Record that these trainings are older than the edits to these files."""
        if files:
            for name in trainings:
                self.predates[name] = sorted({*self.predates.get(name, ()), *files})


def read_record(folder: Path) -> dict[str, Any]:
    """Read a run.json of any format, and return the arguments of a `Record`."""
    path = folder / "run.json"
    if not path.is_file():
        raise UserError(f"{folder} is not a run folder: it has no run.json")
    record = read_json(path)
    try:
        version = record.pop("format")
        if version not in range(1, FORMAT + 1):
            raise UserError(f"{folder} has the newer format {version}. Upgrade icap to open it.")
        if version < FORMAT:
            record = migrate(record, version)
        values = with_tuples(record["settings"])
        recipes = values["recipes"].items()
        values["recipes"] = {name: Recipe(**with_tuples(recipe)) for name, recipe in recipes}
        record |= {"settings": Settings(**values), "typed": with_tuples(record["typed"])}
        return vars(Record(**record))
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Restore it.") from None


def write_record(folder: Path, record: Record) -> None:
    stored = {key.name: getattr(record, key.name) for key in fields(Record)}
    stored["settings"] = asdict(record.settings)
    write_json(folder / "run.json", {"format": FORMAT, **stored})
