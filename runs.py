"""A run folder: what it records, and how models come back out of it. See docs/formats.md."""

import json
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor

from _support.parts import build_bart, build_prompter
from changes import SOURCE, changed_files, flat, inputs
from corpora import read_predictions
from data import SPLITS, Example, Triple
from devices import CPU, Machine, seed_everything
from errors import UserError, warn
from files import read_json, read_records, stems, write_json, write_records
from metrics import as_predictions, scoring_of
from model import Bart, Encoder
from prompter import METHODS, Method, Parts
from rows import WITHOUT_RECALL as WITHOUT_RECALL
from rows import Row, Scope, recipe_of
from settings import ROUNDS, SCRATCH, Recipe, Settings
from tokenizer import Tokenizer
from weights import KINDS, copy_tensors, load_config, read_tensors, write_tensors

# Format 2 lacks the fields of `Settings` from `options` on, `Run.trained_in` and the extra
# questions' checksum. Format 1 also lacks the other fields of `Run` after `trained`.
FORMAT = 3


def method_class(name: str) -> type[Method]:
    return Row.parse(name).method


def method_of(row: str) -> str:
    return Row.parse(row).training


def own_tensors(method: Method) -> dict[str, Tensor]:
    """Return the tensors to save for a method. A frozen PLM is left out, as `plm/` holds it."""
    tuned = any(parameter.requires_grad for parameter in method.plm.parameters())
    return {k: v for k, v in method.state_dict().items() if tuned or not k.startswith("plm.")}


@dataclass
class Run:
    """A run folder. Every field but `path` and `machine` is stored in its run.json."""

    path: Path
    machine: Machine
    settings: Settings  # It holds only the recipes that this run uses.
    checksums: dict[str, str]  # for each split of the data, and for the "extra" questions
    relations: list[str]
    steps: int  # the number of facts in a recalled chain
    limit: int  # the most tokens in a recalled fact or an answer
    # For each finished training, `trained` counts the parameters that it trained. For each started
    # one, `sources` has the fingerprints of the source files that it ran with.
    trained: dict[str, int] = field(default_factory=dict)
    sources: dict[str, dict[str, str]] = field(default_factory=dict)
    borrowed: list[str] = field(default_factory=list)  # the PLM and oracle, if --from lent them
    data_flags: dict[str, str] = field(default_factory=dict)  # where the data is, for --from
    dtypes: dict[str, str] = field(default_factory=dict)  # the last one used on each kind of device
    trained_in: dict[str, str] = field(default_factory=dict)  # the dtype of each started training

    @staticmethod
    def open(path: str | Path, machine: Machine = CPU) -> "Run":
        path = Path(path)
        if not (path / "run.json").is_file():
            raise UserError(f"{path} is not a run folder: it has no run.json")
        record = read_json(path / "run.json")
        try:
            if (version := record.pop("format")) not in range(1, FORMAT + 1):
                raise UserError(
                    f"{path} has run format {version}, but this icap reads up to {FORMAT}. "
                    "Upgrade icap to open it."
                )
            values = record.pop("settings")
            values["sizes"] = tuple(values["sizes"])
            values["recipes"] = {
                name: Recipe(**recipe | {"lengths": tuple(recipe["lengths"])})
                for name, recipe in values["recipes"].items()
            }
            return Run(path, machine, Settings(**values), **record)
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path / 'run.json'} is damaged ({error!r}). Restore it.") from None

    def write(self, action: Callable[[], object]) -> None:
        """Let one process write while the others wait, so that all of them see the same files."""
        self.machine.barrier()
        if self.machine.is_writer:
            action()
        self.machine.barrier()

    def tell(self, message: str) -> None:
        self.machine.tell(message)

    def save_record(self) -> None:
        record = {k: v for k, v in vars(self).items() if k not in ("path", "machine")}
        record["settings"] = asdict(self.settings)
        write_json(self.path / "run.json", {"format": FORMAT, **record})

    def decisive(self, trainings: Collection[str] = ()) -> dict[str, Any]:
        """Return the record of all that decides the results: the settings, data and dtype.

        The dtype is that of these trainings, or else of all that this run did not borrow.
        """
        record = flat(self.settings) | {f"{k} data": v[:12] for k, v in self.checksums.items()}
        names = trainings or self.trained.keys() - self.borrowed
        used = {self.trained_in[n] for n in names if n in self.trained_in} or {
            *self.dtypes.values()
        }
        return record | ({"dtype": " and ".join(sorted(used))} if used else {})

    def differences(self, other: "Run", trainings: Collection[str] = ()) -> dict[str, list[Any]]:
        """Compare two runs' records, as far as they matter to these trainings, or else in full.

        Resuming, --from and --compare all ask this. What an older format lacks is skipped.
        """
        ours, theirs = self.decisive(trainings), other.decisive(trainings)
        keys = {key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]}
        if trainings:
            used = {
                key for n in trainings for run in (self, other) for key in inputs(n, run.settings)
            }
            used |= {"extra data"} if "extra-questions" in used else set()
            keys &= {*used, "dtype", *(f"{split} data" for split in SPLITS)}
        # A setting that draws other data explains that difference, so it is listed alone.
        if keys & {"seed", "extra-questions", "sizes"}:
            keys -= {"extra data"}
        is_drawn = self.settings.dataset == "world" or any(self.settings.sizes)
        if "sizes" in keys or ("seed" in keys and is_drawn):
            keys -= {f"{split} data" for split in SPLITS}
        return {key: [ours[key], theirs[key]] for key in sorted(keys)}

    def weights_path(self, name: str) -> Path:
        if name == "enhance":
            return self.path / "plm" / "model.safetensors"
        return self.path / "weights" / f"{name}.safetensors"

    def checkpoint_path(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.pt"

    def predictions_path(self, row: str, split: str = "test") -> Path:
        return self.path / "predictions" / f"{row}.{split}.jsonl"

    def save_predictions(
        self,
        row: str,
        split: str,
        questions: list[str],
        chains: Iterable[Iterable[str]],
        answers: Sequence[str] = (),
    ) -> None:
        records = as_predictions(questions, chains, answers)
        self.write(lambda: write_records(self.predictions_path(row, split), records))

    def rows(self) -> list[Row]:
        """List the rows that have test predictions, in the table's order."""
        order = ["unprompted", *METHODS, *WITHOUT_RECALL]
        place = {family: i for i, family in enumerate(order)}
        rows = map(Row.parse, stems(self.path / "predictions", ".test.jsonl"))
        return sorted(rows, key=lambda row: (place.get(row.family, len(order)), str(row)))

    def has_answers(self, row: str) -> bool:
        path = self.predictions_path(row)
        return path.exists() and any("answer" in r for _, r in islice(read_records(path), 1))

    def chains(self, row: str, split: str, examples: list[Example]) -> list[list[str]]:
        """Return what a row's reader reads: gold chains for `oracle`, and empty ones for `qa`."""
        if row in WITHOUT_RECALL:
            return [list(example.facts) if row == "oracle" else [] for example in examples]
        if not (path := self.predictions_path(row, split)).exists():
            raise UserError(f"{self.path} has no chains for {row} yet. Run the recall stage first.")
        return [record["recalled"] for record in read_predictions(path, examples)]

    def require(self, name: str) -> None:
        if name not in self.trained:
            raise UserError(f"{self.path} has not trained {name} yet. Run that stage first.")
        if not self.weights_path(name).is_file():
            raise UserError(
                f"the trained weights {self.weights_path(name)} are missing. "
                "Restore the file, or train again with a new --out."
            )

    def unfinished(self) -> list[str]:
        """List the trainings that have a checkpoint."""
        return stems(self.path / "checkpoints", ".pt")

    def has_moved_past(self, name: str) -> bool:
        """Tell whether a later round of enhancement has a checkpoint, which includes this round."""
        return name in ROUNDS and bool({*ROUNDS[ROUNDS.index(name) + 1 :]} & {*self.unfinished()})

    def begin(self, name: str, step: int) -> None:
        if step == 0:
            self.sources[name] = SOURCE
        self.trained_in[name] = str(self.machine.dtype).removeprefix("torch.")
        self.write(self.save_record)
        self.write(partial(self.rewind_log, name, step))

    def warn_if_source_changed(self) -> None:
        kept = {*self.trained, *self.unfinished()} - {*self.borrowed}
        files = {file for n in kept for file in changed_files(self.sources.get(n, {}), SOURCE)}
        if files:
            warn(
                f"{', '.join(sorted(files))} changed since {self.path} was trained, so its weights "
                "and chains come from other code. To try the change on the same PLM, run: "
                f"train.py --from {self.path} --out NEW. To retrain the PLM too, leave out --from."
            )

    def finish(self, name: str, method: Method, save: Callable[[], None] | None = None) -> None:
        """Save the weights and run.json, then drop the checkpoint. A crash between is harmless."""
        self.trained[name] = sum(p.numel() for p in method.parameters() if p.requires_grad)
        self.write(save or (lambda: write_tensors(self.weights_path(name), own_tensors(method))))
        self.write(self.save_record)
        self.write(self.remove_old_checkpoints)

    def remove_old_checkpoints(self) -> None:
        for name in [*self.trained, *(ROUNDS if "enhance" in self.trained else ())]:
            self.checkpoint_path(name).unlink(missing_ok=True)

    def bart(self, name: str | Path | None = None, shape: str = "plm") -> Bart:
        """Load the enhanced PLM, or the BART `name`. "scratch" builds a new one of that `shape`."""
        if name is None:
            self.require("enhance")
            name = self.path / "plm"
        stored = name in (SCRATCH, getattr(self.settings, shape))
        config = load_config(self.path / shape if stored else name, ("bart",))
        return build_bart(name, config, self.settings)

    def _prompter(self, pretrained: bool) -> tuple[Encoder, Tokenizer]:
        name, folder = self.settings.prompter if pretrained else SCRATCH, self.path / "prompter"
        config = load_config(folder, KINDS["prompter"])
        return build_prompter(name, config, self.settings), Tokenizer.load(folder)

    def parts(self, name: str, plm: Bart, pretrained: bool = True) -> Parts:
        recipe = self.settings.recipes.get(name)
        return Parts(
            plm,
            Tokenizer.load(self.path / "plm"),
            self.settings,
            recipe.lengths if recipe else (0, 0),
            partial(self._prompter, pretrained),
            self.relations,
        )

    def start_of(self, name: str) -> Parts:
        """Return the parts that the training `name` starts from."""
        seed_everything(self.settings.training_seed, name)
        if name == "enhance":
            plm = self.bart(self.settings.plm)
        elif name == "oracle":  # It starts from the original weights, which know no fact.
            plm = self.bart(self.settings.reader, shape="reader")
        elif recipe_of(name) == "reader":
            plm = self.load("oracle").plm
        else:
            plm = self.bart()
        return self.parts(name, plm)

    def scope(self, reasking: bool = False) -> Scope:
        unprompted = cache(partial(self.load, "unprompted"))
        return Scope(self.steps, self.limit, self.relations, unprompted, reasking, self.known())

    def rule(self, row: str) -> Callable[[str, Sequence[str]], str] | None:
        """Return the rule that replaces this row's reader, if any. `qa` has no chain for a rule."""
        return None if row == "qa" else scoring_of(self.gold(1)[0]).rule

    def load(self, name: str) -> Method:
        """Load a finished training, ready for use. It needs nothing from outside the folder."""
        reads = recipe_of(name) in ("oracle", "reader")
        plm = self.bart(SCRATCH, shape="reader") if reads else self.bart()
        method = method_class(name)(self.parts(name, plm, pretrained=False))
        if name != "unprompted":
            self.require(name)
            path = self.weights_path(name)
            copy_tensors(read_tensors(path), own_tensors(method), path)
        return method.to(self.machine.device).eval()

    def save_gold(self, examples: list[Example]) -> None:
        records = [asdict(example) for example in examples]
        for record in records:
            del record["origin"]
            if not record["aliases"]:
                del record["aliases"]
        write_records(self.path / "test.jsonl", records)

    def gold(self, most: int | None = None) -> list[Example]:
        path = self.path / "test.jsonl"
        try:
            examples = [
                Example(
                    record["question"],
                    tuple(record["facts"]),
                    record["answer"],
                    tuple(Triple(*triple) for triple in record["triples"]),
                    record["hypernym"],
                    aliases=tuple(record.get("aliases", ())),
                )
                for _, record in islice(read_records(path), most)
            ]
        except (KeyError, TypeError):
            examples = []
        if not examples:
            raise UserError(f"{path} is damaged. Restore it.")
        return examples

    def known(self) -> dict[str, bool]:
        """For each fact, tell whether the enhanced PLM completes it exactly."""
        path = self.path / "knowledge.json"
        known = read_json(path) if path.exists() else {}
        if not isinstance(known, dict) or not all(isinstance(v, bool) for v in known.values()):
            raise UserError(f"{path} is damaged. Delete it, and run the training command again.")
        return known

    def taught(self) -> Collection[str]:
        """Return the facts that this run enhanced its PLM on."""
        return self.known() if self.settings.rounds else ()

    def log(self, entry: dict[str, Any]) -> None:
        if self.machine.is_writer:
            try:
                with (self.path / "log.jsonl").open("a", encoding="utf-8") as file:
                    file.write(json.dumps(entry) + "\n")
            except OSError as error:
                raise UserError(
                    f"could not write the log: {error}. Free some space and run the command again."
                ) from None

    def history(self) -> list[dict[str, Any]]:
        path, entries = self.path / "log.jsonl", []
        # What follows the last newline is empty, or a line that was cut short.
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        for number, line in enumerate(lines, 1):
            with suppress(ValueError, RecursionError):
                match json.loads(line):
                    case {"training": str(), "step": int(), "loss": float() | int()} as entry:
                        entries.append(entry)
                        continue
            if line.strip():
                warn(f"{path}, line {number} is damaged, and is left out of the loss curves")
        return entries

    def save_history(self, entries: Iterable[dict[str, Any]]) -> None:
        write_records(self.path / "log.jsonl", entries)

    def rewind_log(self, name: str, step: int) -> None:
        """Forget the steps after the checkpoint, because they are about to be taken again."""
        self.save_history(e for e in self.history() if e["training"] != name or e["step"] <= step)
