"""A run folder: how models and predictions go into it, and come back out of it."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from torch import Tensor

from data import Chains, Example, Prediction, Template, Triple
from icap import extras, hub
from icap.building import build_bart, build_prompter, load_config, save_bart
from icap.checkpoints import Entry, read_log
from icap.corpora.records import read_predictions
from icap.devices import CPU, Machine, seed_everything
from icap.errors import UserError, warn
from icap.files import read_json, read_rows, stems, write_records
from icap.rows import WITHOUT_RECALL, Row, Scope
from icap.runs import migrate, source
from icap.runs.origin import Origin
from icap.runs.record import Record, read_record, write_record
from icap.tensors import copy_tensors, read_tensors, write_tensors
from icap.tokenizer import Tokenizer
from model import Bart, Encoder
from prompter import METHODS, Chain, FineTuning, Method, Parts
from settings import SCRATCH


def is_reader(training: str) -> bool:
    """Tell whether a training is of the second BART. `qa` answers too, but it is the PLM."""
    return training == "oracle" or training.startswith("reader-")


def tensors_to_save(name: str, method: Method) -> dict[str, Tensor]:
    """Return a training's tensors. The PLM's frozen ones are left out, as `plm/` holds them."""
    frozen = {f"plm.{key}" for key, p in method.plm.named_parameters() if not p.requires_grad}
    is_whole = not frozen or name == "enhance" or is_reader(name)
    left_out = () if is_whole else {*frozen, "plm.logit_bias"}
    return {key: tensor for key, tensor in method.state_dict().items() if key not in left_out}


@dataclass
class Run(Record):
    """A run's record, its folder, and the machine on which its models are loaded."""

    path: Path
    machine: Machine
    running: source.Texts = field(default_factory=dict)  # the source, as the command began

    @staticmethod
    def open(path: str | Path, machine: Machine = CPU) -> "Run":
        return Run(Path(path), machine, **read_record(Path(path)))

    @staticmethod
    def started_in(path: Path) -> "Run | None":
        """Open the folder's run. A run that holds no work yet counts as none."""
        run = Run.open(path) if (path / "run.json").exists() else None
        return run if run and run.started() else None

    def save_record(self) -> None:
        write_record(self.path, self)

    def started(self) -> list[str]:
        """List the trainings that are finished or have a checkpoint."""
        return [*self.trained, *stems(self.path / "checkpoints", ".pt")]

    def note(self, work: str) -> None:
        """Record that the running command made this work. That comes before the work is saved."""
        loaded = source.current()
        running = self.running or loaded
        origin = Origin.of(running, loaded, self.settings, self.machine)
        is_new = all((o.source, o.late) != (origin.source, origin.late) for o in self.own_work())
        earlier = self.made.pop(work, None)
        is_resumed = self.checkpoint_path(work).exists()
        self.made[work] = earlier.continued(origin) if earlier and is_resumed else origin

        def save() -> None:
            (self.path / "results.json").unlink(missing_ok=True)  # New work outdates it.
            if is_new:
                source.keep(self.path, source.to_keep(loaded | running).items())
            self.save_record()

        self.machine.write(save)

    def warn_if_edited(self) -> None:
        """A script that trained the run need not be imported to score it, so it does not count."""
        running = source.checksums(source.current())
        edits = self.newest.edits(Origin(running))
        files = [name for name, checksums in edits.items() if all(checksums)]
        if files:
            warn(f"{source.in_words(files)} changed since {self.path} was trained")

    @cached_property
    def log(self) -> list[Entry]:
        """The losses of its trainings, as they were when a report first asked for them."""
        return read_log(self.path)

    # Weights.

    def weights_path(self, name: str) -> Path:
        if name == "enhance":
            return self.path / "plm" / "model.safetensors"
        return self.path / "weights" / f"{name}.safetensors"

    def checkpoint_path(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.pt"

    def require(self, name: str) -> None:
        if name not in self.trained:
            raise UserError(f"{self.path} has not trained {name} yet. Run that stage first.")
        if not self.weights_path(name).is_file():
            raise UserError(f"the weights {self.weights_path(name)} are missing. Restore them.")

    def fingerprint(self, name: str) -> str:
        """Hash a training's weights. The result is empty if the folder lacks them."""
        path = self.weights_path(name)
        if name not in self.trained or not path.is_file():
            return ""
        return hashlib.sha256(path.read_bytes()).hexdigest()

    def save_weights(self, name: str, method: Method) -> None:
        """Save the weights and run.json, then drop the checkpoint. A crash between is harmless."""

        def save() -> None:
            if name == "enhance":
                save_bart(method.plm, self.path / "plm")
            else:
                write_tensors(self.weights_path(name), tensors_to_save(name, method))
            self.save_record()
            self.checkpoint_path(name).unlink(missing_ok=True)

        self.note(name)
        self.trained[name] = sum(p.numel() for p in method.parameters() if p.requires_grad)
        # They are noted now, because a user's own method may not be imported when the run is shown.
        self.additions = self.additions_with([Row(name)])
        self.machine.write(save)

    def save_plm(self, plm: Bart) -> None:
        self.save_weights("enhance", self.build("enhance", plm))

    def additions_with(self, rows: Sequence[Row]) -> list[str]:
        """Name our additions to the paper that the run has, if it has these rows."""
        has_lists = migrate.began_with_lists(self.first_format, self.settings)
        is_lot = bool(self.gold[0].hypernym) and not has_lists
        named = extras.additions(self.settings, rows, bool(self.relations), is_lot)
        return list(dict.fromkeys([*named, *self.additions]))

    # Models.

    def original_name(self, role: str) -> str:
        """Name the original of "plm", "prompter" or "reader". A hub's model keeps its commit."""
        name = getattr(self.settings, role)
        if name == SCRATCH or Path(name).is_dir():
            return name
        if name not in self.revisions:
            self.revisions[name] = hub.pinned(name)
        return self.revisions[name]

    def original(self, role: str) -> Bart:
        """Return the "plm" or the "reader" as it is before any training of ours."""
        seed_everything(self.settings.training_seed, "enhance" if role == "plm" else "oracle")
        return self.bart(self.original_name(role), role)

    def enhanced_plm(self) -> Bart:
        self.require("enhance")
        return self.bart(self.path / "plm", "plm")

    def bart(self, name: str | Path, role: str) -> Bart:
        """Load the BART `name`, in the shape that `role` has in this run."""
        return build_bart(name, load_config(self.path / role, role), self.settings)

    def parts(self, plm: Bart, pretrained: bool = True) -> Parts:
        """Put the parts together. A prompter that is about to be loaded needs no pretraining."""
        tokenizer = Tokenizer.load(self.path / "plm")
        prompter = partial(self._prompter, pretrained)
        template = Template(self.settings.template)
        return Parts(
            plm, tokenizer, self.settings, None, prompter, self.relations, template, self.limit
        )

    def reader_parts(self, bart: Bart) -> Parts:
        """Put the parts for a reader's training together. It keeps the tokens of its run."""
        parts = self.parts(bart)
        if not self.relations:
            return parts
        tokenizer = migrate.reader_tokenizer(self.first_format, self.settings, parts.tokenizer)
        return replace(parts, tokenizer=tokenizer)

    def _prompter(self, pretrained: bool) -> tuple[Encoder, Tokenizer]:
        folder = self.path / "prompter"
        name = self.original_name("prompter") if pretrained else SCRATCH
        prompter = build_prompter(name, load_config(folder, "prompter"), self.settings)
        return prompter, Tokenizer.load(folder)

    def build(self, name: str, plm: Bart) -> Method:
        """Build a model that has the shape of a training's."""
        recipe = self.settings.recipes.get(name)
        parts = replace(self.parts(plm, False), lengths=recipe.lengths if recipe else (0, 0))
        if is_reader(name) or name == "enhance":
            return FineTuning(parts)
        return Row(name).method(parts)

    def load(self, name: str) -> Method:
        """Load a finished training, ready for use. It needs nothing from outside the folder."""
        plm = self.bart(SCRATCH, "reader") if is_reader(name) else self.enhanced_plm()
        method = self.build(name, plm)
        if name != "unprompted":
            self.require(name)
            stored = read_tensors(self.weights_path(name))
            # An older format's file may also hold frozen tensors of the PLM.
            also = {key: tensor for key, tensor in method.state_dict().items() if key in stored}
            copy_tensors(stored, tensors_to_save(name, method) | also, self.weights_path(name))
        return method.to(self.machine.device).eval()

    def scope(self, method: Method) -> Scope:
        """Return what a loaded method needs in order to recall or answer."""
        return Scope(method.parts, self.steps, self.known())

    # Predictions.

    def predictions_path(self, row: str, split: str = "test") -> Path:
        return self.path / "predictions" / f"{row}.{split}.jsonl"

    def rows(self) -> list[Row]:
        """List the rows that have test predictions, in the table's order."""
        place = {family: i for i, family in enumerate(["unprompted", *METHODS, *WITHOUT_RECALL])}
        rows = map(Row, stems(self.path / "predictions", ".test.jsonl"))
        return sorted(rows, key=lambda row: place.get(row.family, len(METHODS) + 0.5))

    def usable_rows(self) -> list[Row]:
        """List the rows that can recall, whether or not they have recalled the test chains yet."""
        names = ["unprompted" if name == "enhance" else name for name in self.trained]
        trained = [Row(name) for name in names if not is_reader(name)]
        variants = [variant for row in trained for variant in row.variants(self.settings)]
        return list(dict.fromkeys([*self.rows(), *trained, *variants]))

    def predictions(self, row: str) -> list[Prediction]:
        """Return a row's predictions for the test questions."""
        return read_predictions(self.predictions_path(row), self.gold)

    def has_answers(self, row: str) -> bool:
        path = self.predictions_path(row)
        return path.exists() and any("answer" in record for _, record in read_rows(path))

    def chains(self, row: str, split: str, examples: list[Example]) -> list[list[str]]:
        """Return the chains that a row's reader reads."""
        if row in WITHOUT_RECALL:
            return [Row(row).given_chain(example) for example in examples]
        predictions = read_predictions(self.predictions_path(row, split), examples)
        return [prediction["recalled"] for prediction in predictions]

    def save_chains(self, row: str, split: str, questions: list[str], chains: Chains) -> None:
        predictions = list(map(self._prediction, questions, chains))
        self.note(f"{row}.{split}")
        self.machine.write(lambda: write_records(self.predictions_path(row, split), predictions))

    def _prediction(self, question: str, chain: Iterable[str]) -> Prediction:
        prediction: Prediction = {"question": question, "recalled": list(chain)}
        if isinstance(chain, Chain):
            if self.settings.has_stopper and any(chain.stops):
                prediction["stops"] = [round(stop, 4) for stop in chain.stops]
            if chain.ended is not None:
                prediction["stopped"] = chain.ended
        return prediction

    def save_answers(self, row: Row, questions: list[str], answers: list[str]) -> None:
        """Add the answers to a row's predictions for the test questions."""
        if row.recalls:
            predictions = self.predictions(row)
        else:
            predictions = list(map(self._prediction, questions, map(row.given_chain, self.gold)))
        for prediction, answer in zip(predictions, answers, strict=True):
            prediction["answer"] = answer
        self.note(f"{row}.answers")
        self.machine.write(lambda: write_records(self.predictions_path(row), predictions))

    # The data.

    @cached_property
    def gold(self) -> list[Example]:
        """The test questions."""
        path = self.path / "test.jsonl"
        examples = []
        try:
            for number, (_, record) in enumerate(read_rows(path), 1):
                record["origin"] = record.get("origin") or f"test question {number}"
                record |= {key: tuple(record.get(key, ())) for key in ("facts", "aliases")}
                record["triples"] = tuple(Triple(*triple) for triple in record["triples"])
                examples.append(Example(**record))
        except (KeyError, TypeError):
            examples = []
        if not examples:
            raise UserError(f"{path} is damaged. Restore it.")
        return examples

    def questions(self) -> list[str]:
        """List the questions, with the test split last. An older format may lack some."""
        if (self.path / "questions.json").exists():
            return read_json(self.path / "questions.json")
        paths = [self.predictions_path("unprompted", split) for split in ("train", "valid")]
        rows = [row for path in paths if path.exists() for row in read_rows(path)]
        recalled = [record["question"] for _, record in rows]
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
