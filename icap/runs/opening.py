"""Opening a run for training: from a command's flags to a job in a prepared folder."""

import argparse
import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import data
from data import Dataset, Example, Template
from icap import corpora, devices
from icap.building import save_config
from icap.checkpoints import Journal
from icap.devices import Machine
from icap.errors import UserError, explained, tell
from icap.files import write_json, write_records
from icap.rows import Row, method_names
from icap.runs import checking, disk, estimate, flags, locking, migrate, rule, source, variants
from icap.runs.folder import Run
from icap.runs.job import Job, methods_for
from settings import MICRO_BATCH, SCRATCH, Settings

_INTERRUPTED = "Interrupted. Run the same command again to go on from the last checkpoint."
_NO_MEMORY = "Go on with a smaller --micro-batch, which keeps the batch, or use smaller models."


@contextmanager
def open_run(args: argparse.Namespace) -> Iterator[Job]:
    """Check the flags and the data, create or reopen the run, and yield the command's job.

    Three runs can be involved. `base` is the one that --from names, `old` is the one that is
    already in the folder, and `run` is the one that the command works on.
    """
    with explained(_INTERRUPTED, _NO_MEMORY):
        source.require_fresh()
        running = source.current()
        now = source.checksums(running)

        # The settings and the folder.
        base = _open_base(args)
        given = flags.given_flags(args)
        typed = variants.inherited_flags(base, given) if base else given
        settings = flags.settings_for(typed, args.dataset)
        if base:
            settings = variants.with_defaults_of_copies(base, settings, given, args)
        args.method = args.method or ["pointer" if settings.preset == "pointer" else "icap"]
        path = args.out or rule.default_folder(settings, now, args.ignore_edits)
        record = locking.record_in(path)
        old = Run.started_in(path)
        if old and base:
            variants.require_same_base(base, old)
            if not old.own_work() and base.path != path:  # It holds only copies, so it is free.
                old = None
        if old:
            settings = rule.with_old_defaults(old, settings, typed, now)
        earlier = old or base

        with _start_machine(args, settings, earlier) as machine:
            # The run that the command asks for, and what the rule for runs makes of that.
            run = Run(path, machine, running, settings=settings, checksums={}, relations=[])
            run.typed = typed
            if earlier:
                run.first_format = earlier.first_format
                run.revisions = dict(earlier.revisions)
            dataset = _load_dataset(args, run)
            methods = methods_for(args, dataset, settings)
            _describe(run, dataset, methods, args)
            if old:
                run = rule.go_on(old, run, args)
            elif base:
                variants.borrow(base, run, methods, args)
            else:
                checking.check_template(dataset)
            run.commands = list(dict.fromkeys([*(earlier or run).commands, args.command]))

            # All else that can be refused before the folder is touched.
            models = checking.describe_models(run, dataset, earlier)
            checking.check_data(run, dataset, methods, models)
            _, tokenizer = models["plm"]
            run.limit = run.limit or dataset.limit(tokenizer.encode)
            journal = Journal(path, args.checkpoint_seconds, before_save=run.note)
            job = Job(run, dataset, methods, args, journal)
            job.require_earlier_stages()

            sizes = " / ".join(str(len(split)) for split in dataset.splits.values())
            tell(f"{path}: {sizes} questions, {len(dataset.clozes)} facts, {machine.device}")
            with _hold_folder(job, record):
                if not old:
                    machine.write(lambda: _begin(run, base, dataset, models))
                machine.write(lambda: _tidy(run))
                if base:
                    job.warn_if_ignorant(run.known())
                disk.require_disk(job)
                yield job
                if base and not args.estimate and variants.edit_changed_nothing(base, run):
                    tell(variants.NOTHING_CHANGED)


def _open_base(args: argparse.Namespace) -> Run | None:
    """Open the run that --from names, if any. It has the defaults for the data and the methods."""
    base = None
    defaults = {"dataset": "world", "data-dir": "data"}
    if args.base:
        if not args.out or args.out.resolve() == args.base.resolve():
            raise UserError("--from needs an --out of its own")
        if not args.base.exists():  # Once a variant has its copies, it no longer needs its base.
            base = Run.started_in(args.out)
        base = base or Run.open(args.base)
        defaults |= {"dataset": base.settings.dataset} | base.data_flags
        names = [name for name in method_names() if name in base.trained]
        if not args.method and any(Row(name).recalls for name in names):
            args.method = names
            args.only_taught |= any(row.kind == "taught" for row in base.rows())
    name = args.dataset or defaults["dataset"]
    if base and not (corpora.built_in(name) or Path(name).is_dir()):
        raise UserError(f"{base.path} was trained on {name}. Say where that is: --dataset")
    args.dataset = corpora.built_in(name) or name
    args.data_dir = args.data_dir or Path(defaults["data-dir"])
    return base


def _start_machine(
    args: argparse.Namespace, settings: Settings, earlier: Run | None
) -> AbstractContextManager[Machine]:
    device = devices.device_for(settings.preset, args.device)
    pretrained = settings.preset != "tiny" and settings.plm != SCRATCH
    dtype = args.dtype or devices.dtype_for(device, earlier.dtypes if earlier else {}, pretrained)
    micro_batch = args.micro_batch or MICRO_BATCH[settings.preset]
    return devices.start(device, dtype, micro_batch, args.compile)


def _load_dataset(args: argparse.Namespace, run: Run) -> Dataset:
    settings = run.settings
    load = partial(
        corpora.load_dataset,
        args.dataset,
        args.data_dir,
        settings.seed,
        settings.sizes,
        settings.extra_questions,
        settings.template,
        migrate.reading_of(run.first_format),
    )
    if run.machine.processes > 1:  # Only one process downloads the data.
        run.machine.write(load)
    dataset = load()
    if migrate.began_with_lists(run.first_format, settings):
        return replace(dataset, has_lists=False)
    return data.with_items(dataset, settings)


def _checksum(records: Iterable[object]) -> str:
    return hashlib.sha256("".join(map(json.dumps, records)).encode()).hexdigest()


def _split_checksum(examples: list[Example], template: Template) -> str:
    """Hash a split in the authors' wording, so that the checksum is the same under any template."""
    reworded = (example.reworded(template, Template()) for example in examples)
    return _checksum(
        [e.question, e.facts, e.answer, e.triples, e.hypernym, *e.aliases] for e in reworded
    )


def _describe(run: Run, dataset: Dataset, methods: list[Row], args: argparse.Namespace) -> None:
    """Fill in the record of the run that the command asks for, as if its folder were empty."""
    settings = run.settings
    recipes = {str(n): settings.recipes[n] for n in ["enhance", *methods, "oracle", "reader"]}
    options = {name: settings.options[name] for row in methods for name in row.method.options}
    run.settings = replace(settings, recipes=recipes, options=options)
    run.relations = dataset.relations
    run.steps = settings.steps or dataset.steps

    for name, examples in (dataset.splits | {"extra": dataset.extra}).items():
        if examples:
            run.checksums[name] = _split_checksum(examples, dataset.template)
    if settings.enhances:
        run.checksums["enhancement"] = _checksum(data.enhance_pairs(dataset.clozes, settings.mask))
    # With these, --from finds the data from any directory.
    if args.dataset in corpora.CORPORA:
        run.data_flags = {"data-dir": str(args.data_dir.resolve())}
    elif args.dataset != "world":
        run.data_flags = {"dataset": str(Path(args.dataset).resolve())}


def _hold_folder(job: Job, record: bytes) -> AbstractContextManager[None]:
    if job.args.estimate:
        return estimate.stand_in(job.run)
    if job.run.machine.rank == 0:
        return locking.locked(job.run.path, record)
    return nullcontext()


def _begin(run: Run, base: Run | None, dataset: Dataset, models: checking.Models) -> None:
    """Start a run in a folder that holds no work. A command that was cut may have left files."""
    replace(run, trained={}, made={}).save_record()  # So a copy that is cut short starts again.
    stale = ("knowledge.json", "results.json", "source.json", "plm/*.safetensors")
    for pattern in (*stale, "weights/*", "predictions/*"):
        for path in run.path.glob(pattern):
            path.unlink()
    write_records(run.path / "log.jsonl", [])
    if base:
        variants.copy_borrowed(base, run)

    test = [asdict(replace(e, origin=Path(e.origin).name)) for e in dataset.splits["test"]]
    write_records(run.path / "test.jsonl", test)
    write_json(run.path / "questions.json", [example.question for example in dataset.examples])
    for role, (config, tokenizer) in models.items():
        save_config(config, run.path / role)
        if role != "reader":  # It uses the PLM's tokenizer.
            tokenizer.save(run.path / role)
    run.save_record()


def _tidy(run: Run) -> None:
    """Clear away what a crash or an older release has left."""
    for path in [*run.path.rglob("*.partial"), *map(run.checkpoint_path, run.trained)]:
        path.unlink(missing_ok=True)
    if run.retired and "enhance" not in run.trained:
        migrate.take_up_enhancement(run.path, run.retired)
        run.retired = []
