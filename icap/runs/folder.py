"""A run folder: what it records, and how models go into it and come back out of it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path

from torch import Tensor

from data import Chains, Example, Template, Triple
from icap.corpora.records import read_predictions
from icap.devices import CPU, Machine, seed_everything
from icap.errors import UserError, warn
from icap.extras import answers
from icap.extras.citing import CitingReader
from icap.files import read_json, read_rows, stems, write_json, write_records
from icap.parts import Parts, build_bart, build_prompter, load_config, save_bart
from icap.rows import WITHOUT_RECALL, Row, Scope
from icap.runs.changes import Source, Values, differing, edited, flat, source
from icap.runs.migrate import FORMAT, UNUSED_KEYS, migrate
from icap.settings import SCRATCH, Recipe, Settings
from icap.tensors import copy_tensors, read_tensors, write_tensors
from icap.tokenizer import Tokenizer
from model import Bart, Encoder
from prompter import METHODS, FineTuning, Method


def is_reader(training: str) -> bool:
    """Tell whether a training is of the second BART. `qa` answers too, but it is the PLM."""
    return answers(training) and training != "qa"


def own_tensors(name: str, method: Method) -> dict[str, Tensor]:
    """Return the tensors to save. The PLM's frozen ones are left out, as `plm/` holds them."""
    frozen = {f"plm.{key}" for key, p in method.plm.named_parameters() if not p.requires_grad}
    whole = not frozen or name == "enhance" or is_reader(name)
    left_out = () if whole else {*frozen, "plm.logit_bias"}
    return {key: tensor for key, tensor in method.state_dict().items() if key not in left_out}


@dataclass
class Run:
    """A run folder. Every field but `path` and `machine` is stored in its run.json."""

    path: Path
    machine: Machine
    settings: Settings  # It holds only the recipes and options that this run uses.
    checksums: dict[str, str]  # for each split of the data, and for the "extra" questions
    relations: list[str]
    steps: int = 0  # the number of facts in a recalled chain
    limit: int = 0  # the most tokens in a recalled fact or an answer
    trained: dict[str, int] = field(default_factory=dict)  # each finished training's parameters
    source: Source = field(default_factory=dict)
    predates: dict[str, list[str]] = field(default_factory=dict)  # files edited after a training
    borrowed: list[str] = field(default_factory=list)  # the trainings that --from copied
    commands: list[str] = field(default_factory=list)  # those that trained it, and its base
    flags: list[str] = field(default_factory=list)  # the flags that gave its settings
    keeps_defaults: bool = False  # whether it began under other code, with that code's defaults
    retired: list[str] = field(default_factory=list)  # what an older release's enhancement had
    data_flags: dict[str, str] = field(default_factory=dict)  # where the data is, for --from
    dtypes: dict[str, str] = field(default_factory=dict)  # the last one used on each kind of device

    @staticmethod
    def open(path: str | Path, machine: Machine = CPU) -> "Run":
        path = Path(path)
        if not (path / "run.json").is_file():
            raise UserError(f"{path} is not a run folder: it has no run.json")
        record = read_json(path / "run.json")
        try:
            if (version := record.pop("format")) not in range(1, FORMAT + 1):
                raise UserError(f"{path} has the newer format {version}. Upgrade icap to open it.")
            record = record if version == FORMAT else migrate(record)
            values = record.pop("settings")
            values["sizes"] = tuple(values["sizes"])
            values["recipes"] = {
                name: Recipe(**recipe | {"lengths": tuple(recipe["lengths"])})
                for name, recipe in values["recipes"].items()
            }
            kept = {key: value for key, value in record.items() if key not in UNUSED_KEYS}
            return Run(path, machine, Settings(**values), **kept)
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path / 'run.json'} is damaged ({error!r}). Restore it.") from None

    @staticmethod
    def started_in(path: Path) -> "Run | None":
        """Open the folder's run. A run that holds no work yet counts as none."""
        run = Run.open(path) if (path / "run.json").exists() else None
        return run if run and run.started() else None

    def save_record(self) -> None:
        record = {name: getattr(self, name) for name in list(self.__dataclass_fields__)[2:]}
        record["settings"] = asdict(self.settings)
        write_json(self.path / "run.json", {"format": FORMAT, **record})

    def values(self) -> Values:
        """Return all that decides the results, apart from the source: settings, data and dtype."""
        data = {f"{split} data": checksum[:12] for split, checksum in self.checksums.items()}
        return flat(self.settings) | data | {"dtype": " and ".join(sorted({*self.dtypes.values()}))}

    def differences(self, other: "Run", apart_from: Iterable[str] = ()) -> Values:
        """Compare two runs' values. A difference that follows from another one is left out."""
        found, hidden = differing(self.values(), other.values()), set(apart_from)
        if "seed" in found:
            hidden.add("train-seed")
        drawn = self.settings.dataset == "world" or any(self.settings.sizes)
        if found.keys() & {"sizes", "dataset"} or ("seed" in found and drawn):
            hidden |= {f"{split} data" for split in self.checksums}
        return {key: both for key, both in found.items() if key not in hidden}

    def note_edits(self, trainings: list[str], files: list[str]) -> None:
        for name in trainings if files else ():
            self.predates[name] = sorted({*self.predates.get(name, ()), *files})

    def warn_if_edited(self) -> None:
        if files := edited(self.source, source()):
            warn(f"{', '.join(files)} changed since {self.path} was trained. Try that with --from.")

    def weights_path(self, name: str) -> Path:
        if name == "enhance":
            return self.path / "plm" / "model.safetensors"
        return self.path / "weights" / f"{name}.safetensors"

    def checkpoint_path(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.pt"

    def predictions_path(self, row: str, split: str = "test") -> Path:
        return self.path / "predictions" / f"{row}.{split}.jsonl"

    def started(self) -> list[str]:
        """List the trainings that are finished or have a checkpoint."""
        return [*self.trained, *stems(self.path / "checkpoints", ".pt")]

    def rows(self) -> list[Row]:
        """List the rows that have test predictions, in the table's order."""
        place = {family: i for i, family in enumerate(["unprompted", *METHODS, *WITHOUT_RECALL])}
        rows = map(Row, stems(self.path / "predictions", ".test.jsonl"))
        return sorted(rows, key=lambda row: place.get(row.family, len(METHODS) + 0.5))

    def has_answers(self, row: str) -> bool:
        path = self.predictions_path(row)
        return path.exists() and any("answer" in record for _, record in read_rows(path))

    def chains(self, row: str, split: str, examples: list[Example]) -> list[list[str]]:
        """Return what a row's reader reads: gold chains for `oracle`, and empty ones for `qa`."""
        if row in WITHOUT_RECALL:
            return [list(example.facts) if row == "oracle" else [] for example in examples]
        if not (path := self.predictions_path(row, split)).exists():
            raise UserError(f"{self.path} has no chains for {row} yet. Run the recall stage first.")
        return [record["recalled"] for record in read_predictions(path, examples)]

    def save_predictions(
        self, row: str, split: str, questions: list[str], chains: Chains, said: Sequence[str] = ()
    ) -> None:
        pairs = zip(questions, chains, strict=True)
        records = [{"question": question, "recalled": list(chain)} for question, chain in pairs]
        for record, answer in zip(records, said, strict=False):
            record["answer"] = answer
        self.machine.write(lambda: write_records(self.predictions_path(row, split), records))

    def save_weights(self, name: str, method: Method) -> None:
        """Save the weights and run.json, then drop the checkpoint. A crash between is harmless."""

        def save() -> None:
            if name == "enhance":
                save_bart(method.plm, self.path / "plm")
            else:
                write_tensors(self.weights_path(name), own_tensors(name, method))
            self.save_record()
            self.checkpoint_path(name).unlink(missing_ok=True)

        self.trained[name] = sum(p.numel() for p in method.parameters() if p.requires_grad)
        self.machine.write(save)

    def require(self, name: str) -> None:
        if name not in self.trained:
            raise UserError(f"{self.path} has not trained {name} yet. Run that stage first.")
        if not self.weights_path(name).is_file():
            raise UserError(f"the weights {self.weights_path(name)} are missing. Restore them.")

    def bart(self, name: str | None = None, role: str = "plm") -> Bart:
        """Load the enhanced PLM, or else the BART `name` in the shape that `role` has here."""
        if name is None:
            self.require("enhance")
        config = load_config(self.path / role, role)
        return build_bart(name or self.path / "plm", config, self.settings)

    def _prompter(self, name: str) -> tuple[Encoder, Tokenizer]:
        config = load_config(self.path / "prompter", "prompter")
        return build_prompter(name, config, self.settings), Tokenizer.load(self.path / "prompter")

    def parts(self, name: str, plm: Bart, prompter: str = SCRATCH) -> Parts:
        settings, tokenizer = self.settings, Tokenizer.load(self.path / "plm")
        lengths = settings.recipes[name].lengths if name in settings.recipes else (0, 0)
        load, template = partial(self._prompter, prompter), Template(settings.template)
        return Parts(plm, tokenizer, settings, lengths, load, self.relations, template)

    def start_of(self, name: str) -> Parts:
        """Return the parts that the training `name` starts from."""
        seed_everything(self.settings.training_seed, name)
        if name == "enhance":
            plm = self.bart(self.settings.plm)
        elif name == "oracle":  # It starts from the original weights, which know no fact.
            plm = self.bart(self.settings.reader, "reader")
        else:
            plm = self.load("oracle").plm if is_reader(name) else self.bart()
        return self.parts(name, plm, self.settings.prompter)

    def build(self, name: str, plm: Bart) -> Method:
        """Build the untrained model of a training."""
        if answers(name) or name == "enhance":
            return (CitingReader if self.settings.cite else FineTuning)(self.parts(name, plm))
        return Row(name).method(self.parts(name, plm))

    def load(self, name: str) -> Method:
        """Load a finished training, ready for use. It needs nothing from outside the folder."""
        method = self.build(name, self.bart(SCRATCH, "reader") if is_reader(name) else self.bart())
        if name != "unprompted":
            self.require(name)
            found, whole = read_tensors(self.weights_path(name)), method.state_dict()
            # An older format's file may also hold frozen tensors of the PLM.
            wanted = own_tensors(name, method) | {k: whole[k] for k in found.keys() & whole.keys()}
            copy_tensors(found, wanted, self.weights_path(name))
        return method.to(self.machine.device).eval()

    def scope(self) -> Scope:
        plm, template = cache(partial(self.load, "unprompted")), Template(self.settings.template)
        return Scope(self.steps, self.limit, self.relations, plm, self.known(), template)

    @cached_property
    def gold(self) -> list[Example]:
        """The test questions."""
        path, examples = self.path / "test.jsonl", []
        try:
            for _, record in read_rows(path):
                record |= {key: tuple(record.get(key, ())) for key in ("facts", "aliases")}
                record["triples"] = tuple(Triple(*triple) for triple in record["triples"])
                examples.append(Example(**record))
        except (KeyError, TypeError):
            examples = []
        if not examples:
            raise UserError(f"{path} is damaged. Restore it.")
        return examples

    def questions(self) -> list[str]:
        """List the questions of all splits. An older format has only those that it recalled for."""
        if (path := self.path / "questions.json").exists():
            return read_json(path)
        paths = self.path.glob("predictions/unprompted.*.jsonl")
        recalled = [record["question"] for path in paths for _, record in read_rows(path)]
        return [*recalled, *(example.question for example in self.gold)]

    def known(self) -> dict[str, bool]:
        """For each fact, tell whether the enhanced PLM completes it exactly."""
        path = self.path / "knowledge.json"
        known = read_json(path) if path.exists() else {}
        if not isinstance(known, dict) or not all(isinstance(v, bool) for v in known.values()):
            raise UserError(f"{path} is damaged. Delete it, and run the training command again.")
        return known

    def taught(self) -> Collection[str]:
        """Return the facts that this run enhanced its PLM on."""
        return self.known() if self.settings.enhances else ()
