"""Opening a run for training: check the command, choose and lock the folder, and prepare it."""

import argparse
import hashlib
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock, Timeout

from data import Dataset, Example, Template
from icap import corpora, devices
from icap.checkpoints import Journal
from icap.errors import UserError, explained, tell, warn
from icap.files import write_json, write_records
from icap.parts import describe, load_config, save_config
from icap.rows import Row, method_names
from icap.runs import flags, migrate, rule
from icap.runs.changes import source
from icap.runs.folder import Run
from icap.runs.job import Job, methods_for, require_disk, stand_in
from icap.settings import MICRO_BATCH, SCRATCH, Settings
from icap.tokenizer import Tokenizer
from model import Config

# File managers leave these, and so does a command that was killed as it began.
_LITTER = r"(?i)\.ds_store|\._|\.directory|thumbs\.db|desktop\.ini|.*\.lock$|run\.json\.partial"
_INTERRUPTED = "Interrupted. Run the same command again to go on from the last checkpoint."
_NO_MEMORY = "Go on with a smaller --micro-batch, which keeps the batch, or use smaller models."
Model = tuple[Config, Tokenizer]
Models = dict[str, Model]  # by role: "plm", "prompter" and "reader"


@contextmanager
def open_run(args: argparse.Namespace) -> Iterator[Job]:
    """Check the flags and the data, create or reopen the run, and yield the command's job."""
    with explained(_INTERRUPTED, _NO_MEMORY):
        base, given = _base(args), flags.given_flags(args)
        settings = flags.settings_for(given, args.dataset, base.settings if base else None)
        args.method = args.method or ["pointer" if settings.preset == "pointer" else "icap"]
        path = args.out or rule.default_folder(settings, args.ignore_edits)
        record, old = _record(path), Run.started_in(path)
        if old:
            settings = rule.settings_to_go_on(old, settings, given, args.ignore_edits)
        earlier, device = old or base, devices.device_for(settings.preset, args.device)
        pretrained = settings.preset != "tiny" and settings.plm != SCRATCH
        dtype = devices.dtype_for(device, earlier.dtypes if earlier else {}, pretrained)
        size = args.micro_batch or MICRO_BATCH[settings.preset]
        with devices.start(device, args.dtype or dtype, size, args.compile) as machine:
            dataset = _load(args, settings, machine)
            methods = methods_for(args, dataset)
            run = _new_run(path, machine, settings, dataset, methods)
            run.flags, run.data_flags = sorted(given), _data_flags(args)
            if old:
                run = rule.go_on(old, run)
            elif base:
                rule.borrow(base, run, methods, args)
            run.commands = [*dict.fromkeys([*(earlier or run).commands, args.command])]
            models = describe_models(run, dataset, methods, earlier)
            job = Job(run, dataset, methods, args, Journal(path, args.checkpoint_seconds))
            sizes = " / ".join(str(len(split)) for split in dataset.splits.values())
            tell(f"{path}: {sizes} questions, {len(dataset.clozes)} facts, {machine.device}")
            with stand_in(run) if args.estimate else _locked(run, record):
                machine.write(lambda: _prepare(job, models, old, base))
                require_disk(job)
                yield job


def _base(args: argparse.Namespace) -> Run | None:
    """Open the run that --from names, if any, and fill in the flags that it has defaults for."""
    base, found = None, {}
    if args.base:
        if not args.out or args.out.resolve() == args.base.resolve():
            raise UserError("--from needs an --out of its own")
        # Once a variant has its copies, it no longer needs the run that it came from.
        base = (not args.base.exists() and Run.started_in(args.out)) or Run.open(args.base)
        found = {"dataset": base.settings.dataset} | base.data_flags
        names = [name for name in method_names() if name in base.trained]
        if not args.method and any(Row(name).recalls for name in names):
            args.method, args.reask = names, args.reask or "reask" in {r.kind for r in base.rows()}
    name = args.dataset or found.get("dataset", "world")
    if base and not (corpora.built_in(name) or Path(name).is_dir()):
        raise UserError(f"{base.path} was trained on {name}. Say where that is: --dataset")
    args.dataset = corpora.built_in(name) or name
    args.data_dir = args.data_dir or Path(found.get("data-dir", "data"))
    return base


def _data_flags(args: argparse.Namespace) -> dict[str, str]:
    """Record where the data was found, so that --from finds it from any directory."""
    if args.dataset in corpora.CORPORA:
        return {"data-dir": str(args.data_dir.resolve())}
    return {} if args.dataset == "world" else {"dataset": str(Path(args.dataset).resolve())}


def _record(path: Path) -> bytes:
    """Read a folder's run.json, if it has one. Refuse a folder that holds something else."""
    if (path / "run.json").exists():
        return (path / "run.json").read_bytes()
    if any(not re.match(_LITTER, child.name) for child in path.glob("*")):
        raise UserError(f"{path} holds other files and is not a run. Choose another --out.")
    return b""


def _load(args: argparse.Namespace, settings: Settings, machine: devices.Machine) -> Dataset:
    drawn = settings.seed, settings.sizes, settings.extra_questions, settings.template
    if machine.processes > 1:  # Only one process downloads the data.
        machine.write(lambda: corpora.load_dataset(args.dataset, args.data_dir, *drawn))
    dataset = corpora.load_dataset(args.dataset, args.data_dir, *drawn)
    return corpora.papers.with_items(dataset) if settings.mask == "items" else dataset


def _checksum(examples: list[Example], template: Template) -> str:
    """Hash a split in the authors' wording, so that the checksum is the same under any template."""
    reworded = (example.reworded(template, Template()) for example in examples)
    records = ([e.question, e.facts, e.answer, e.triples, e.hypernym, *e.aliases] for e in reworded)
    return hashlib.sha256("".join(map(json.dumps, records)).encode()).hexdigest()


def _new_run(
    path: Path, machine: devices.Machine, settings: Settings, dataset: Dataset, methods: list[Row]
) -> Run:
    """Describe the run that the command asks for, as if its folder were empty."""
    recipes = {str(n): settings.recipes[n] for n in ["enhance", *methods, "oracle", "reader"]}
    options = {name: settings.options[name] for row in methods for name in row.method.options}
    splits = dataset.splits | ({"extra": dataset.extra} if dataset.extra else {})
    checksums = {split: _checksum(examples, dataset.template) for split, examples in splits.items()}
    settings = replace(settings, recipes=recipes, options=options)
    run = Run(path, machine, settings, checksums, dataset.relations, source=source())
    run.steps = settings.steps or dataset.steps
    run.dtypes = {machine.device.type: str(machine.dtype).removeprefix("torch.")}
    return run


def _prepare(job: Job, models: Models, old: Run | None, base: Run | None) -> None:
    """Write all that is known before training. A copy that is cut short starts again."""
    run, test = job.run, job.dataset.splits["test"]
    if run.retired and "enhance" not in run.trained:
        migrate.take_up_enhancement(run.path, run.retired)
        run.retired = []
    if not old:
        replace(run, trained={}).save_record()
        write_records(run.path / "log.jsonl", [])
    if base and not old:
        rule.copy_borrowed(base, run)
    write_records(run.path / "test.jsonl", (asdict(replace(e, origin="")) for e in test))
    write_json(run.path / "questions.json", [example.question for example in job.dataset.examples])
    for role, (config, tokenizer) in models.items():
        save_config(config, run.path / role)
        if role != "reader":  # It uses the PLM's tokenizer.
            tokenizer.save(run.path / role)
    run.save_record()
    for name in run.trained:  # A crash just after a training can leave its checkpoint.
        run.checkpoint_path(name).unlink(missing_ok=True)


@contextmanager
def _locked(run: Run, record: bytes) -> Iterator[None]:
    """Keep other processes out of the folder, whose run.json must still be `record`."""
    run.path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path := run.path / ".training.lock", timeout=0)
    try:
        if run.machine.rank == 0 and lock.acquire() and _record(run.path) != record:
            raise Timeout(str(path))
        yield
    except Timeout:
        raise UserError(f"another process is training here. If none is, delete {path}.") from None
    finally:
        if lock.is_locked and sys.platform != "win32":  # Windows deletes the file itself.
            path.unlink(missing_ok=True)  # Where flock is missing, a leftover file counts as held.
        lock.release()


def describe_models(run: Run, dataset: Dataset, methods: list[Row], earlier: Run | None) -> Models:
    """Take each model from the earlier run if that has the same one, or else describe it anew."""
    settings, changed, models = run.settings, run.differences(earlier or run).keys(), {}
    for role, deciding in {"plm": [], "prompter": ["prompter", "width", "heads", "layers"]}.items():
        if earlier and not changed & deciding:
            folder = earlier.path / role
            models[role] = load_config(folder, role), Tokenizer.load(folder)
        else:
            models[role] = describe(role, dataset.texts, settings, dataset.names)
            _check_words(dataset, getattr(settings, role), *models[role])
    plm, tokenizer = models["reader"] = models["plm"]
    if settings.reader not in (SCRATCH, settings.plm):
        kept = earlier and "reader" not in changed and earlier.path / "reader"
        own = load_config(kept or settings.reader, "reader")
        if own.vocabulary != plm.vocabulary or own.positions < plm.positions:
            raise UserError(f"--reader {settings.reader} needs the PLM's vocabulary and positions")
        models["reader"] = replace(own, bos=plm.bos, eos=plm.eos), tokenizer
    if settings.enhance and tokenizer.mask >= plm.vocabulary:
        raise UserError(f"{settings.plm} has no embedding for <mask>. Pass --no-enhance.")

    run.limit = run.limit or dataset.limit(tokenizer.encode)
    prompts = max(max(recipe.lengths) for recipe in settings.recipes.values())
    _check_lengths(dataset, "PLM", models["plm"], prompts)
    if slots := [sum(settings.recipes[row].lengths) for row in methods if row.method.has_prompter]:
        _check_lengths(dataset, "prompter", models["prompter"], max(slots))
    if unread := [e for e in dataset.extra if tokenizer.unknown_words(f"{e.question} {e.answer}")]:
        warn(f"{len(unread)} of the {len(dataset.extra)} extra questions have words read as <unk>")
    if longer := sum(len(example.facts) > run.steps for example in dataset.splits["test"]):
        warn(f"{longer} test chains are longer than the {run.steps} facts that --steps recalls")
    return models


def _check_lengths(dataset: Dataset, role: str, model: Model, prompts: int) -> None:
    config, tokenizer = model
    for e in (*dataset.examples, *dataset.extra):
        length = max(len(tokenizer.join(own)) for own in ((e.question, *e.facts), (e.answer,)))
        if length + prompts > config.positions:
            raise UserError(
                f"{e.origin}: too long: {length} tokens for the question and its facts or for the "
                f"answer, and {prompts} for prompts, but the {role} reads {config.positions}"
            )


def _check_words(dataset: Dataset, name: str, config: Config, tokenizer: Tokenizer) -> None:
    rows = tokenizer.size - (tokenizer.mask == tokenizer.size - 1)  # Some BARTs lack <mask>.
    if rows > config.vocabulary:
        raise UserError(f"{name} has only {config.vocabulary} rows for {tokenizer.size} tokens")
    texts = [*dataset.clozes, *(example.question for example in dataset.examples)]
    unknown = list(dict.fromkeys(word for text in texts for word in tokenizer.unknown_words(text)))
    if unknown:
        trouble = f"{name} reads {len(unknown)} words as <unk>: {', '.join(unknown[:5])}"
        unsayable = any(map(tokenizer.unknown_words, dataset.clozes))
        if config.kind == "bart" and tokenizer.has_whole_words and unsayable:
            raise UserError(f"{trouble}. It could never say their facts. Use --plm scratch.")
        warn(trouble)
