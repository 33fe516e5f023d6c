"""A run folder: its record, and how models and predictions go into it and come back out."""

import hashlib
import json
import os
import re
from collections.abc import Collection
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from data import SPLITS, Chains, Example, Prediction, Template, Triple
from icap import corpora, devices, pretrained, source
from icap.checkpoints import checkpoint_path, has_diverged, read_log
from icap.errors import UserError
from icap.files import json_lines, read_json, read_records, write, write_json
from icap.method import Parts
from icap.pretrained import Blueprint, load_config
from icap.rows import WITHOUT_RECALL, Row, Scope, all_methods
from icap.tokenizer import Tokenizer
from prompter import Chain, FineTuning, Method
from settings import PAPER_DATASETS, SCRATCH, Recipe, Settings, Values

FORMAT = 8
ROLES = ("plm", "reader", "prompter")
Differences = dict[str, list[Any]]  # such as {"icap-lr": [1e-4, 3e-4]}


def is_reader(training: str) -> bool:
    """Tell whether a training is of the second BART. `qa` answers too, but it is the PLM."""
    return training == "oracle" or training.startswith("reader-")


@dataclass(eq=False)
class Run:
    """A run's folder. All but the first two fields are its record, which is run.json."""

    path: Path
    machine: devices.Machine
    settings: Settings  # It holds only the recipes and options that this run uses.
    checksums: dict[str, str]  # of each split
    source: source.Checksums
    relations: list[str]
    steps: int  # the number of facts in a recalled chain
    limit: int = 0  # the most tokens in a recalled fact or an answer
    trained: dict[str, int] = field(default_factory=dict)  # the number of trained parameters
    borrowed: list[str] = field(default_factory=list)  # the trainings that --from copied
    predates: dict[str, list[str]] = field(default_factory=dict)  # the edits since each training
    late: list[str] = field(default_factory=list)  # the source that was imported during training
    typed: Values = field(default_factory=dict)  # the settings that were given as flags
    data_flags: dict[str, str] = field(default_factory=dict)  # where the data is, for --from
    revisions: dict[str, str] = field(default_factory=dict)  # each hub model, with its commit
    dtypes: dict[str, str] = field(default_factory=dict)  # by kind of device, the newest last
    additions: list[str] = field(default_factory=list)  # ours, to the paper
    retired: list[str] = field(default_factory=list)  # what it has that icap no longer does

    @staticmethod
    def open(path: str | Path) -> "Run":
        path = Path(path)
        if not (path / "run.json").is_file():
            raise UserError(f"{path} is not a run folder: it has no run.json")
        record = read_json(path / "run.json")
        try:
            version = record.pop("format")
            if version > FORMAT:
                raise UserError(f"{path} has the newer format {version}. Upgrade icap to open it.")
            if version < FORMAT:
                record = migrate(record, version, path)
            return Run(path, devices.CPU, **record | {"settings": _settings(record["settings"])})
        except (LookupError, TypeError, AttributeError) as error:
            raise UserError(f"{path / 'run.json'} is damaged ({error!r}). Restore it.") from None

    def on(self, device: str | None, dtype: str | None) -> "Run":
        """Choose where the run's models are loaded. By default they keep their dtype."""
        device = devices.device_for(self.settings.preset, device)
        self.machine = devices.Machine.on(device, dtype or devices.dtype_for(device, self.dtypes))
        return self

    def save_record(self) -> None:
        record = {key: vars(self)[key] for key in list(self.__dataclass_fields__)[2:]}
        record["settings"] = asdict(self.settings)
        write_json(self.path / "run.json", {"format": FORMAT} | record)

    # What decides its results.

    def values(self) -> Values:
        values = {f"{split} data": checksum for split, checksum in self.checksums.items()}
        dtype = next(reversed(self.dtypes.values()), None)
        values |= {"dtype": dtype} if dtype else {}
        return self.settings.values() | values | {"retired features": self.retired}

    def differences(self, other: "Run", apart_from: Collection[str] = ()) -> Differences:
        """Return the values that differ, without those that follow from another difference."""
        ours, theirs = self.values(), other.values()
        keys = {key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]}
        # Two spellings of a model's folder, or of the data's, are the same.
        keys -= {r for r in ROLES if os.path.realpath(ours[r]) == os.path.realpath(theirs[r])}
        data = {key for key in keys if key.endswith(" data")}
        if not data:
            keys.discard("dataset")
        if "seed" in keys:
            keys.discard("train-seed")
        seed_draws_data = self.settings.dataset == "world" or any(self.settings.sizes)
        if keys & {"sizes", "dataset"} or ("seed" in keys and seed_draws_data):
            keys -= data
        return {key: [ours[key], theirs[key]] for key in sorted(keys - {*apart_from})}

    def edits(self) -> list[str]:
        """Name the files in which the running source differs from this run's."""
        now = source.checksums()
        unloaded = [n for n in self.source if n in self.late or source.is_ours(n)]
        return source.differing(self.source, source.on_disk({*unloaded} - {*now}) | now)

    def cautions(self, runs_a_model: bool = False) -> list[str]:
        """Say what makes the run's scores, or its models' replies, mean less than they seem to."""
        log = read_log(self.path)
        diverged = [name for name in self.trained if has_diverged(log, name)]
        cautions = [
            f"The training of {name} diverged. Lower its learning rate." for name in diverged
        ]
        cautions += corpora.flaws("test", self.gold, self.questions()[: -len(self.gold)])
        return cautions + self.code_cautions(runs_a_model)

    def code_cautions(self, runs_a_model: bool) -> list[str]:
        # A script that only asks the run's models is not among their source.
        edits = [name for name in self.edits() if name in self.source] if runs_a_model else []
        older = with_edits(self.predates, self.trained, edits)
        files = ", ".join(sorted({name for names in older.values() for name in names}))
        return [f"Trained under other code ({files}): {', '.join(older)}."] if older else []

    # Its models.

    def weights_path(self, name: str) -> Path:
        folder, stem = ("plm", "model") if name == "enhance" else ("weights", name)
        return self.path / folder / f"{stem}.safetensors"

    def require(self, name: str) -> None:
        if name not in self.trained:
            raise UserError(f"{self.path} has not trained {name} yet. Run that stage first.")
        if not self.weights_path(name).is_file():
            raise UserError(f"the weights {self.weights_path(name)} are missing. Restore them.")

    def fingerprint(self, name: str) -> str:
        path = self.weights_path(name)
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""

    def started(self) -> list[str]:
        """List the trainings that are finished or have a checkpoint."""
        return [*self.trained, *(path.stem for path in self.path.glob("checkpoints/*.pt"))]

    def pinned_settings(self) -> Settings:
        """Return the settings, with each hub model at the commit that the run began with."""
        names = {role: getattr(self.settings, role) for role in ROLES}
        return self.settings.with_values({r: self.revisions.get(n, n) for r, n in names.items()})

    def save(self, name: str, method: Method) -> None:
        """Save the weights and run.json, then drop the checkpoint. A crash between is harmless."""

        def save() -> None:
            if name == "enhance":
                Blueprint(name, method.plm.config, method.tokenizer).save(self.path / "plm")
                pretrained.save_weights(method.plm, self.path / "plm")
            else:
                pretrained.write_tensors(self.weights_path(name), _own_tensors(name, method))
            if is_reader(name):
                pretrained.save_config(method.plm.config, self.path / "reader")
            elif name != "enhance" and not (self.path / "prompter" / "config.json").exists():
                method.parts.prompter.save(self.path / "prompter")
            self.save_record()
            checkpoint_path(self.path, name).unlink(missing_ok=True)

        self.trained[name] = sum(p.numel() for p in method.parameters() if p.requires_grad)
        self.limit = method.parts.limit
        self.note_dtype()
        self.note_imports()
        self.machine.write(save)

    def note_imports(self) -> None:
        """Add to the source any module that the command has imported since it began."""
        late = {key: value for key, value in source.checksums().items() if key not in self.source}
        self.source |= late
        self.late += late

    def note_dtype(self) -> None:
        self.dtypes.pop(self.machine.device.type, None)
        self.dtypes[self.machine.device.type] = devices.dtype_name(self.machine.dtype)

    def parts(self) -> Parts:
        """Put the parts together from the folder alone, with no dataset and no hub."""
        self.require("enhance")
        plm = stored_model(self.path, "plm")
        # A run that has trained no method yet describes no prompter, and needs none.
        prompter = stored_model(self.path, "prompter") if (self.path / "prompter").exists() else plm
        template = Template(self.settings.template)
        parts = Parts(plm.build(), plm.tokenizer, self.settings, prompter, limit=self.limit)
        return replace(parts, template=template, relations=self.relations)

    def load(self, name: str, parts: Parts | None = None) -> Method:
        """Load a finished training, or "unprompted", ready for use."""
        parts = parts or self.parts()
        if is_reader(name):
            config = load_config(self.path / "reader", "reader", self.settings.dropout)
            reader = Blueprint(SCRATCH, config, parts.tokenizer).build()
            method: Method = FineTuning(replace(parts, plm=reader, lengths=(0, 0)))
        else:
            self.require("enhance")
            lengths = self.settings.recipes.get(name, Recipe(0, 0, 0)).lengths
            parts = replace(parts, prompter=replace(parts.prompter, name=SCRATCH), lengths=lengths)
            method = Row(name).method(replace(parts, plm=deepcopy(parts.plm)))
        if name != "unprompted":
            self.require(name)
            own = _own_tensors(name, method)
            frozen = {key: tensor for key, tensor in method.state_dict().items() if key not in own}
            path = self.weights_path(name)
            pretrained.fill(method, frozen | pretrained.read_tensors(path), path)
        return method.to(self.machine.device).eval()

    def scope(self, parts: Parts) -> Scope:
        return Scope(parts, self.steps, self.known())

    # Its predictions and its data.

    def predictions_path(self, row: str, split: str = "test") -> Path:
        return self.path / "predictions" / f"{row}.{split}.jsonl"

    def rows(self) -> list[Row]:
        """List the rows that have test predictions, in the table's order."""
        order = ["unprompted", *all_methods(), "a method that is not registered", *WITHOUT_RECALL]
        places = {family: place for place, family in enumerate(order)}
        paths = self.path.glob("predictions/*.test.jsonl")
        names = sorted(path.name.removesuffix(".test.jsonl") for path in paths)
        rows = [Row(name) for name in names if re.fullmatch(r"[\w-]+", name)]  # and no strays
        return sorted(rows, key=lambda row: places.get(row.family, len(order) - 3))

    def usable_rows(self) -> list[Row]:
        """List the rows that can recall, whether or not they have recalled the test chains yet."""
        names = ["unprompted" if name == "enhance" else name for name in self.trained]
        trained = [Row(name) for name in names if not is_reader(name)]
        variants = [row for each in trained for row in each.variants(self.settings)]
        return list(dict.fromkeys(self.rows() + variants))

    def choose_row(self, wanted: str | None, rows: list[Row], kind: str = "stopper") -> Row:
        """Choose the row to show. By default it is of this kind, and `unprompted` comes last."""
        rows = [row for row in rows if row.recalls]
        if not rows or (wanted and wanted not in rows):
            raise UserError(
                f"{self.path} has no such row yet. It has: {', '.join(rows) or 'none'}."
            )
        return Row(
            wanted or min(rows, key=lambda row: (row.family == "unprompted", row.kind != kind))
        )

    def predictions(self, row: str) -> list[Prediction]:
        """Return a row's predictions for the test questions."""
        return corpora.read_predictions(self.predictions_path(row), self.gold)

    def has_chains(self, row: str, split: str) -> bool:
        return self.predictions_path(row, split).exists()

    def has_answers(self, row: str) -> bool:
        return self.has_chains(row, "test") and "answer" in self.predictions(row)[0]

    def sample(self) -> str:
        """Show the first test question of more than one hop, whether it went right or not."""
        if not any(row.recalls for row in self.rows()):
            return ""
        row = self.choose_row(None, self.rows())
        pairs = zip(self.gold, self.predictions(row), strict=True)
        example, prediction = min(pairs, key=lambda pair: len(pair[0].facts) == 1)
        lines = [f"  {j}. {fact}" for j, fact in enumerate(prediction["recalled"], 1)]
        if "answer" in prediction:
            lines.append(f"Answer: {prediction['answer']}  ({row}; gold: {example.answer})")
        return "\n".join([example.question, *lines, "\n"])

    def chains(self, row: str, split: str, examples: list[Example]) -> list[list[str]]:
        """Return the chains that a row's reader reads: recalled or gold ones, or for `qa` none."""
        if row in WITHOUT_RECALL:
            return [list(example.facts) if row == "oracle" else [] for example in examples]
        path = self.predictions_path(row, split)
        if not path.exists():
            raise UserError(f"{self.path} has no chains for {row} yet. Run the recall stage too.")
        return [prediction["recalled"] for prediction in corpora.read_predictions(path, examples)]

    def save_chains(self, row: str, split: str, questions: list[str], chains: Chains) -> None:
        predictions = []
        for question, chain in zip(questions, chains, strict=True):
            prediction: Prediction = {"question": question, "recalled": list(chain)}
            if isinstance(chain, Chain) and self.settings.has_stopper and any(chain.stops):
                prediction["stops"] = [round(stop, 4) for stop in chain.stops]
            if isinstance(chain, Chain) and chain.ended is not None:
                prediction["stopped"] = chain.ended
            predictions.append(prediction)
        self.machine.write(write, self.predictions_path(row, split), json_lines(predictions))

    def save_answers(self, row: Row, answers: list[str]) -> None:
        """Add the answers to a row's predictions for the test questions."""
        path = self.predictions_path(row)
        if not row.recalls:
            questions = [example.question for example in self.gold]
            self.save_chains(row, "test", questions, self.chains(row, "test", self.gold))
        lines = zip(path.read_bytes().splitlines(), answers, strict=True)
        answered = [json.loads(line) | {"answer": answer} for line, answer in lines]
        self.machine.write(write, path, json_lines(answered))

    @cached_property
    def gold(self) -> list[Example]:
        """The test questions."""
        examples = []
        records = read_records(self.path / "test.jsonl", "question", "facts", "answer", "triples")
        for place, record in records.items():
            record |= {key: tuple(record.get(key, ())) for key in ("facts", "aliases")}
            record["triples"] = tuple(Triple(*triple) for triple in record["triples"])
            record.setdefault("origin", place)
            examples.append(Example(**record))
        return examples

    def questions(self) -> list[str]:
        """List the text of every question, with the test split last."""
        return read_json(self.path / "questions.json", [example.question for example in self.gold])

    def known(self) -> dict[str, bool]:
        """For each taught fact, tell whether the enhanced PLM completes it exactly."""
        return read_json(self.path / "knowledge.json", {})


def as_flag(key: str) -> str:
    return key if " " in key else f"--{key}"


def _settings(stored: dict[str, Any]) -> Settings:
    recipes = {name: Recipe(**recipe) for name, recipe in stored["recipes"].items()}
    return replace(Settings(**stored), recipes=recipes).with_values({})  # This makes lists tuples.


def stored_model(path: Path, role: str) -> Blueprint:
    return Blueprint(str(path / role), load_config(path / role, role), Tokenizer.load(path / role))


def _own_tensors(name: str, method: Method) -> dict[str, Tensor]:
    """Return a training's tensors. The PLM's frozen ones are left out, as `plm/` holds them."""
    frozen = {f"plm.{key}" for key, p in method.plm.named_parameters() if not p.requires_grad}
    left_out = {*frozen, "plm.logit_bias"} if frozen and not is_reader(name) else ()
    return {key: tensor for key, tensor in method.state_dict().items() if key not in left_out}


def with_edits(
    predates: dict[str, list[str]], names: Collection[str], edits: list[str]
) -> dict[str, list[str]]:
    """Add edits to those that each of these trainings is older than."""
    older = {name: sorted({*predates.get(name, ()), *edits}) for name in names}
    return {name: files for name, files in older.items() if files}


def migrate(old: dict[str, Any], version: int, path: Path) -> dict[str, Any]:
    """Turn the record of an older format into today's. A run's other files have not changed."""
    same = "relations steps limit trained borrowed predates typed data_flags revisions additions"
    record = {key: old[key] for key in same.split() if key in old}
    # A setting that a format lacks had the value that is the default of `Settings`.
    settings = old["settings"]
    record["settings"] = {key: settings[key] for key in settings if key in vars(Settings())}
    gone = {"cite": "citing", "extra_questions": "extra questions", "respell": "respelling"}
    gone |= dict.fromkeys(["quick_enhance", "enhance_until"], "shortcuts in enhancement")
    retired = {gone[key] for key in gone if settings.get(key)} | {*old.get("retired", ())}
    record["additions"] = list(dict.fromkeys([*old.get("additions", ()), *sorted(retired)]))
    if version < 7 and any(path.glob("checkpoints/*.pt")):
        retired.add(f"a checkpoint of format {version}")
    record["retired"] = sorted(retired)

    if "typed" not in old:  # Before format 5, any setting may have come from a flag.
        record["typed"] = _settings(record["settings"]).values()
    if record["typed"].pop("max-examples", None):
        record["typed"]["sizes"] = settings["sizes"]
    # Those formats read a user's data in other ways, so their checksums cannot be today's.
    is_built_in = settings["dataset"] in ("world", *PAPER_DATASETS)
    prefix = "" if is_built_in or old.get("first_format", version) >= 5 else "earlier "
    record["checksums"] = {prefix + split: old["checksums"][split] for split in SPLITS}

    record["dtypes"] = old.get("dtypes") or {"cpu": "float32"}
    newest = old.get("source", {})
    if old.get("made"):  # Formats 6 and 7 record a source and a dtype for each piece of work.
        sources = {name: old["sources"][made["source"]] for name, made in old["made"].items()}
        *_, newest = sources.values()
        edits = {name: source.differing(sources[name], newest) for name in old["trained"]}
        record["predates"] = {name: files for name, files in edits.items() if files}
        record["dtypes"] = {
            m["device"]: m["values"]["dtype"].split()[-1] for m in old["made"].values()
        }
        newest = newest | {k: v for made in old["made"].values() for k, v in made["late"].items()}
    return record | {"source": newest | {source.EARLIER: str(version)}}
