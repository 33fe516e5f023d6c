"""What a run's run.json records, and how two records differ."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from icap.errors import UserError
from icap.files import read_json, write_json
from icap.runs.migrate import FORMAT, migrate
from icap.runs.origin import Edits, Origin
from icap.runs.source import Checksums
from icap.runs.values import Differences, Values, differing, flat, with_tuples
from settings import Recipe, Settings


@dataclass(kw_only=True)
class Record:
    # What decides the results.
    settings: Settings  # It holds only the recipes and options that this run uses.
    checksums: dict[str, str]  # of each split, the "extra" questions and the "enhancement" pairs
    revisions: dict[str, str] = field(default_factory=dict)  # each hub model, with its commit
    # The origin of each piece of work, such as "icap" or "icap.test". The newest comes last.
    made: dict[str, Origin] = field(default_factory=dict)
    # What recall needs to know about the data.
    relations: list[str]
    steps: int = 0  # the number of facts in a recalled chain
    limit: int = 0  # the most tokens in a recalled fact or an answer
    # The finished trainings.
    trained: dict[str, int] = field(default_factory=dict)  # the number of trained parameters
    additions: list[str] = field(default_factory=list)  # those of ours that any training had
    # The commands.
    commands: list[str] = field(default_factory=list)  # those that trained it, and its base
    typed: Values = field(default_factory=dict)  # the settings that were given as flags
    data_flags: dict[str, str] = field(default_factory=dict)  # where the data is, for --from
    base: str = ""  # the run that --from named
    borrowed: list[str] = field(default_factory=list)  # the trainings that --from copied
    # What remains of older code.
    first_format: int = FORMAT  # This decides how its data is read.
    flags_unknown: bool = False  # `typed` may lack flags, as an older format did not keep them.
    retired: list[str] = field(default_factory=list)  # what an older release's enhancement had

    @property
    def newest(self) -> Origin:
        """The origin of the run's newest work."""
        return next(reversed(self.made.values()), Origin({}))

    @property
    def dtypes(self) -> dict[str, str]:
        """The dtype that was last used on each kind of device."""
        return {o.device: o.values["dtype"].split()[-1] for o in self.made.values()}

    def own_work(self) -> list[Origin]:
        """List the origins of all that the run did not copy."""
        return [origin for work, origin in self.made.items() if work not in self.borrowed]

    def edited_since(self, running: Checksums) -> list[str]:
        """Name the files that changed since the run last did any work of its own."""
        return self.newest.edited_since(running) if self.own_work() else []

    def predates(self) -> dict[str, list[str]]:
        """For each training that is older than an edit to the run's source, name the files."""
        edits = {name: self.made[name].edits(self.newest) for name in self.trained}
        return {name: list(files) for name, files in edits.items() if files}

    def origins_beside(self, other: "Record") -> list[tuple[Origin, Origin]]:
        """Pair the origins of the work that both runs have, and last those of their newest work."""
        shared = [(self.made[work], other.made[work]) for work in self.made if work in other.made]
        return [*shared, (self.newest, other.newest)]

    def edits(self, other: "Record") -> Edits:
        """Return the files in which the code behind two runs' results differs."""
        edits: Edits = {}
        for ours, theirs in self.origins_beside(other):
            edits |= ours.edits(theirs)
        return dict(sorted(edits.items()))

    def values(self) -> Values:
        """Return all that decides the results, apart from the source: settings, data and dtype."""
        data = {f"{name} data": checksum[:12] for name, checksum in self.checksums.items()}
        return self.newest.values | flat(self.settings) | data

    def differences(self, other: "Record", apart_from: Iterable[str] = ()) -> Differences:
        """Compare two runs' values. A difference that follows from another one is left out."""
        differences = differing(self.values(), other.values())
        for ours, theirs in self.origins_beside(other):  # A copy keeps its original's values.
            differences = differing(ours.values, theirs.values) | differences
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
            record = migrate(record, version, folder)
        values = with_tuples(record["settings"])
        recipes = values["recipes"].items()
        values["recipes"] = {name: Recipe(**with_tuples(recipe)) for name, recipe in recipes}
        record |= {"settings": Settings(**values), "typed": with_tuples(record["typed"])}
        sources = record.pop("sources")
        for work, origin in record["made"].items():
            record["made"][work] = Origin(**origin | {"source": sources[origin["source"]]})
        return vars(Record(**record))
    except (LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Restore it.") from None


def write_record(folder: Path, record: Record) -> None:
    stored = {key.name: getattr(record, key.name) for key in fields(Record)}
    stored["settings"] = asdict(record.settings)
    sources: list[Checksums] = []  # Most work shares one source, so an origin has only its index.
    stored["made"] = {}
    for work, origin in record.made.items():
        if origin.source not in sources:
            sources.append(origin.source)
        stored["made"][work] = vars(origin) | {"source": sources.index(origin.source)}
    write_json(folder / "run.json", {"format": FORMAT, **stored, "sources": sources})
