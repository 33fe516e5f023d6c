"""Before any training: check that the data fits the models, then create or reopen the run."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from _support.parts import blueprint
from changes import differing, flat, inputs, recipe_keys, taking
from data import Dataset, Example
from devices import Machine
from errors import UserError, warn
from model import SCRATCH_INIT_STD as SCRATCH_INIT_STD
from model import Config
from rows import Row
from runs import Run
from settings import SCRATCH, Settings, preset
from tokenizer import Tokenizer
from variant import Loan
from weights import KINDS, load_config, save_config

Blueprint = tuple[Config, Tokenizer]
_LITTER = r"(?i)\.ds_store|\._|\.directory|thumbs\.db|desktop\.ini"  # File managers leave these.


def _check_lengths(dataset: Dataset, role: str, blueprint: Blueprint, prompts: int) -> None:
    config, tokenizer = blueprint
    for example in (*dataset.examples, *dataset.extra):
        length = len(tokenizer.join((example.question, *example.facts)))
        what = "the question and its facts"
        if (answer := len(tokenizer.encode(example.answer)) + 2) > length:
            length, what = answer, "the answer"
        if length + prompts > config.positions:
            raise UserError(
                f"{example.origin}: too long: {length} tokens for {what} and {prompts} for "
                f"prompts, but the {role} has {config.positions} positions. "
                "Shorten that line or the prompts."
            )


def _checksum(examples: list[Example]) -> str:
    digest = hashlib.sha256()
    for e in examples:
        row = [e.question, e.facts, e.answer, e.triples, e.hypernym, *e.aliases]
        digest.update(json.dumps(row).encode())
    return digest.hexdigest()


def _in_words(differences: dict[str, list[Any]]) -> str:
    if "seed" in differences:  # The training seed follows it by default, and goes without saying.
        differences.pop("train-seed", None)
    return "; ".join(
        f"the data of the {key.split()[0]} split has changed"
        if key.endswith(" data")
        else f"--{key} was {was} and is now {now}"
        for key, (was, now) in differences.items()
    )


def _keeping_defaults(run: Run, settings: Settings) -> Settings:
    """Let a run keep the defaults that it has trained with, if an upgrade has changed them."""
    changed, then, now = differing(run.settings, settings), run.settings.given, settings.given
    if now is None:  # These settings did not come from a command line.
        now = {key: key for key in differing(settings, preset(settings.preset, settings.dataset))}
    if then is not None:
        used = {key for name in _started(run) for key in inputs(name, run.settings)}
        chosen = {*then, *now, *(changed.keys() - used)}
    else:
        # Format 1 does not record which settings came from flags. It lacked the `later` settings,
        # and there `prefix-single` ignored a flag such as --prefix-lr.
        later = {"swap-names", "uniform-prompts", "plain-projection", "clip-apart", "hide-context"}
        later |= {"quick-enhance", "enhance-until"}
        chosen = set(flat(replace(settings, recipes={}))) - later | {*now} & later
        for name in settings.recipes:
            chosen |= {key for key in recipe_keys(name) if now.get(key, "").startswith(name)}
    other_run = changed.keys() & {"preset", "dataset", "seed"}
    kept = [] if other_run else [key for key in changed if key not in chosen]
    for key in kept:
        warn(
            f"{run.path} keeps the --{key} it began with: {changed[key][0]}, not {changed[key][1]}"
        )
    given = None if then is None else {k: f for k, f in then.items() if k not in changed} | now
    return replace(taking(settings, run.settings, kept), given=given)


def _reopen(path: Path, machine: Machine) -> Run | None:
    """Open the folder's run. A run that holds no work yet counts as none."""
    run = Run.open(path, machine) if (path / "run.json").exists() else None
    return run if run and _started(run) else None


def _started(run: Run) -> list[str]:
    return [*run.trained, *run.unfinished(), *(["recall"] if run.rows() else [])]


def _continuing(old: Run, wanted: Run) -> Settings:
    """Return the settings to go on with. Refuse a change that saved work depends on."""
    then, now = old.settings, wanted.settings
    merged = replace(now, recipes=then.recipes | now.recipes, options=then.options | now.options)
    settings = _keeping_defaults(old, merged)
    differences = old.differences(replace(wanted, settings=settings), _started(old))
    # The dtype may change, because float32 is the remedy for a training that overflows.
    was, dtype = differences.pop("dtype", ("", ""))
    if was and dtype not in was.split():
        warn(f"{old.path} was trained in {was}, so only its unfinished work gets {dtype}")
    if differences:
        raise UserError(
            f"{old.path} is a different run: {_in_words(differences)}. "
            "Repeat its flags and data, or choose another --out."
        )
    for name in old.trained:
        old.require(name)
    old.warn_if_source_changed()
    return settings


def _only_for(trainings: list[str], settings: Settings) -> Settings:
    """Drop the recipes and options of other trainings, so that their defaults may still change."""
    declared = {option for name in trainings for option in Row.parse(name).method.options}
    options = {name: value for name, value in settings.options.items() if name in declared}
    return replace(settings, recipes={n: settings.recipes[n] for n in trainings}, options=options)


def _require_same_data(base: Run, variant: Run) -> None:
    found = base.differences(variant, ["enhance"])
    if changed := {k: found[k] for k in found if k.endswith(" data") or k in ("seed", "sizes")}:
        raise UserError(f"--from needs the data of {base.path}, but {_in_words(changed)}")


def refuse_other_files(path: Path) -> None:
    held = {child.name for child in path.glob("*") if not re.match(_LITTER, child.name)}
    if held and not held & {"run.json", ".lock"}:
        raise UserError(f"{path} holds other files and is not a run. Choose another --out.")


@contextmanager
def locked(path: Path, machine: Machine) -> Iterator[None]:
    """Keep other processes out of the folder. The system frees the lock if this one dies."""
    if not machine.is_writer:
        yield
        return
    lock = FileLock(path / ".lock", timeout=0)
    path.mkdir(parents=True, exist_ok=True)
    refuse_other_files(path)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(
            f"another process is training in {path}. Wait for it, or choose another --out."
        ) from None
    try:
        yield
    finally:
        lock.release()
        (path / ".lock").touch()  # This marks the folder as ours, and some systems delete it.


@dataclass(frozen=True)
class Draft:
    """A run that has passed every check, but of which nothing has been written yet."""

    run: Run
    dataset: Dataset
    old: Run | None  # what the folder already holds, if the command resumes
    loan: Loan | None  # what the run will borrow, if it is a new variant
    blueprints: dict[str, Blueprint]

    @staticmethod
    def of(
        path: Path,
        settings: Settings,
        dataset: Dataset,
        methods: list[str],
        machine: Machine,
        base: Run | None = None,
        data_flags: dict[str, str] | None = None,
    ) -> "Draft":
        names, given = [*settings.rounds, *methods, "oracle", "reader"], settings.given or {}
        settings = _only_for(names, settings)
        parts = dataset.splits | ({"extra": dataset.extra} if dataset.extra else {})
        checksums = {name: _checksum(examples) for name, examples in parts.items()}
        dtypes = {machine.device.type: str(machine.dtype).removeprefix("torch.")}
        run = Run(path, machine, settings, checksums, dataset.relations, 0, 0, dtypes=dtypes)
        if old := _reopen(path, machine):
            settings = _continuing(old, run)
            run = replace(old, settings=settings, checksums=checksums, dtypes=old.dtypes | dtypes)
        elif base:
            _require_same_data(base, run)
        blueprints = {role: _blueprint(role, old or base, settings, dataset) for role in KINDS}
        _check_models(settings, dataset, blueprints, _changed_roles(old or base, settings), names)

        run.limit = run.limit or dataset.limit(blueprints["plm"][1].encode)
        run.steps, run.data_flags = settings.steps or dataset.steps, data_flags or run.data_flags
        loan = Loan.of(base, run, methods) if base and not old else None
        _warn_of_futility(run, dataset, methods, given)
        sizes = " / ".join(str(len(split)) for split in dataset.splits.values())
        run.tell(f"{path}: {sizes} questions, {len(dataset.clozes)} facts, {machine.device}")
        return Draft(run, dataset, old, loan, blueprints)

    def save(self) -> Run:
        """Create the run's folder, or bring it up to date."""
        run = self.run
        if run.machine.is_writer:
            if not self.old:
                # An earlier attempt may have left files here, though it trained nothing.
                for path in [run.path / "run.json", *run.path.glob("predictions/*.jsonl")]:
                    path.unlink(missing_ok=True)
                run.save_gold(self.dataset.splits["test"])
                run.save_history([])
            self.save_blueprints(run.path)
            if self.loan:
                self.loan.copy_into(run)
            run.save_record()
            run.remove_old_checkpoints()
        return run

    def save_blueprints(self, folder: Path) -> None:
        """Write the models' shapes and tokenizers, unless the folder already has the right ones."""
        settings, old = self.run.settings, self.old if folder == self.run.path else None
        if not old or "reader" in differing(old.settings, settings):
            save_config(_reader_config(settings, self.blueprints["plm"][0]), folder / "reader")
        for role in _changed_roles(old, settings):
            config, tokenizer = self.blueprints[role]
            save_config(config, folder / role)
            tokenizer.save(folder / role)


def prepare(
    path: Path,
    settings: Settings,
    dataset: Dataset,
    methods: list[str],
    machine: Machine,
    base: Run | None = None,
    data_flags: dict[str, str] | None = None,
) -> Run:
    """Check, and then create or reopen the run. With a `base`, a new run is a variant of that."""
    return Draft.of(path, settings, dataset, methods, machine, base, data_flags).save()


def _changed_roles(earlier: Run | None, settings: Settings) -> list[str]:
    """List the models whose shape and tokenizer cannot be taken from the earlier run."""
    if not earlier:
        return list(KINDS)
    changed = differing(earlier.settings, settings).keys()
    return ["prompter"] if changed & {"prompter", "width", "heads", "layers"} else []


def _blueprint(role: str, earlier: Run | None, settings: Settings, dataset: Dataset) -> Blueprint:
    if earlier and role not in _changed_roles(earlier, settings):
        return load_config(earlier.path / role, KINDS[role]), Tokenizer.load(earlier.path / role)
    return blueprint(role, dataset, settings)


def _reader_config(settings: Settings, plm: Config) -> Config:
    if settings.reader in (SCRATCH, settings.plm):
        return plm
    own = load_config(settings.reader, ("bart",))
    if own.vocabulary != plm.vocabulary or own.positions < plm.positions:
        raise UserError(f"--reader {settings.reader} needs the PLM's vocabulary and positions")
    return replace(own, bos=plm.bos, eos=plm.eos)


def _check_models(
    settings: Settings,
    dataset: Dataset,
    blueprints: dict[str, Blueprint],
    fresh: list[str],
    names: list[str],
) -> None:
    config, tokenizer = blueprints["plm"]
    if settings.enhance and tokenizer.mask >= config.vocabulary:
        raise UserError(
            f"{settings.plm} has no embedding for <mask>, so it cannot be enhanced. "
            "Choose another --plm, or pass --no-enhance."
        )
    lengths = {name: settings.recipes[name].lengths for name in names}
    _check_lengths(dataset, "PLM", blueprints["plm"], max(map(max, lengths.values())))
    if slots := [sum(own) for name, own in lengths.items() if Row.parse(name).method.has_prompter]:
        _check_lengths(dataset, "prompter", blueprints["prompter"], max(slots))
    if unread := [e for e in dataset.extra if tokenizer.unknown_words(f"{e.question} {e.answer}")]:
        warn(
            f"{len(unread)} of the {len(dataset.extra)} extra questions have words that the "
            "models lack and read as <unk>. Raise --sizes, or use pretrained models."
        )
    for role in fresh:
        _check_words(dataset, role, blueprints[role], getattr(settings, role))


def _check_words(dataset: Dataset, role: str, blueprint: Blueprint, name: str) -> None:
    config, tokenizer = blueprint
    rows = tokenizer.size - (tokenizer.mask == tokenizer.size - 1)  # Some BARTs lack <mask>.
    if rows > config.vocabulary:
        raise UserError(
            f"the tokenizer of {name} has {tokenizer.size} tokens, but its embedding table has "
            f"only {config.vocabulary} rows. Save the model with its own tokenizer."
        )
    texts = [*dataset.clozes, *(example.question for example in dataset.examples)]
    unknown = list(dict.fromkeys(word for text in texts for word in tokenizer.unknown_words(text)))
    if unknown:
        trouble = f"{name} reads {len(unknown)} of the data's words as <unk>: "
        trouble += ", ".join(unknown[:5]) + " and more" * (len(unknown) > 5)
        unsayable = any(map(tokenizer.unknown_words, dataset.clozes))
        if role == "plm" and tokenizer.has_whole_words and unsayable:
            raise UserError(f"{trouble}. It could never say their facts. Use --plm scratch.")
        warn(trouble)


def _warn_of_futility(
    run: Run, dataset: Dataset, methods: list[str], given: dict[str, str]
) -> None:
    """Warn of flags that change nothing, and of test chains that are too long to recall."""
    trainings = ["enhance", "recall", *(name for name in methods if name != "oracle")]
    if not dataset.read_by_rule:
        trainings.append("reader-unprompted")  # This brings in the oracle's settings too.
    used = {key for name in trainings for key in inputs(name, run.settings)}
    if not dataset.relations:
        used.discard("swap-names")
    if run.settings.cite and not any(e.citation for e in dataset.splits["train"] + dataset.extra):
        used.discard("cite")
    for flag in sorted({*given.values()} - {given[key] for key in used & given.keys()}):
        warn(f"--{flag} has no effect: nothing that this command trains depends on it")
    if "respell" in run.settings.rounds and not dataset.relations:
        warn("--respell has no effect: with no triples, its round only repeats the plain clozes")
    if longer := sum(len(example.facts) > run.steps for example in dataset.splits["test"]):
        warn(
            f"{longer} test chains are longer than the {run.steps} facts that are recalled, so "
            "they cannot be recalled whole. --steps sets that number."
        )
