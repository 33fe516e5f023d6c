"""The rule for runs: a folder belongs to one set of settings, one dataset and one source."""

import argparse
import hashlib
import json
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock, Timeout

from data import Dataset, Template
from icap import corpora, devices, source
from icap.checkpoints import checkpoint_path, read_log
from icap.errors import UserError, tell
from icap.files import atomic, json_lines, write, write_json
from icap.pretrained import model_folder
from icap.rows import Plan, Row, additions, all_methods
from icap.runs import ROLES, Differences, Run, as_flag, stored_model, with_edits
from prompter import Method
from settings import MICRO_BATCH, SCRATCH, Recipe, Settings, Values, flag


@contextmanager
def open_run(
    args: argparse.Namespace, settings: Settings, dataset: Dataset, plan: Plan
) -> Iterator[Run]:
    """Go on with the run in the command's folder, or begin one there.

    `base` is the run that --from names, and `old` is the one that is in the folder already.
    """
    source.require_fresh()
    base = args.base
    path = args.out or _default_folder(settings, args.ignore_edits)
    record = _record_in(path)
    old = _started_in(path)
    if old and base:
        for name in old.borrowed or ["enhance"]:
            if old.fingerprint(name) != base.fingerprint(name):
                raise UserError(f"{path} has other weights than {base.path}. Choose another --out.")
        if old.started() == old.borrowed and not old.rows():  # It holds only copies, so it is free.
            old = None
    run = _described(path, args, settings, dataset, plan)
    earlier = old or base
    edits = earlier.edits() if earlier else []
    if old:
        run = _go_on(old, run, edits, args.ignore_edits)
    elif base:
        _borrow(base, run, edits, plan.methods if copies_methods(args) else [])
    for role in ROLES:
        name = getattr(settings, role)
        is_new = not earlier or name != getattr(earlier.settings, role)
        if is_new and name != SCRATCH and not Path(name).is_dir():  # It is on the hub.
            run.revisions[name] = f"{name.partition('@')[0]}@{model_folder(name).name}"

    device = devices.device_for(settings.preset, args.device)
    is_pretrained = settings.preset != "tiny" and settings.plm != SCRATCH
    dtype = args.dtype or devices.dtype_for(device, run.dtypes, is_pretrained)
    micro_batch = args.micro_batch or MICRO_BATCH[settings.preset]
    with devices.start(device, dtype, micro_batch=micro_batch, compile=args.compile) as machine:
        run.machine = machine
        with _locked(path, record) if machine.rank == 0 else nullcontext():
            if not old:
                run.note_dtype()
                machine.write(_begin, run, base, dataset)
            machine.write(_refresh, run, bool(edits))
            sizes = " / ".join(str(len(split)) for split in dataset.splits.values())
            tell(f"{path}: {sizes} questions, {len(dataset.clozes)} facts, {machine.device}")
            yield run
            run.note_imports()
            machine.write(run.save_record)


@contextmanager
def _locked(path: Path, record: bytes) -> Iterator[None]:
    """Keep other processes out of the folder, whose run.json must still be `record`."""
    try:
        lock = FileLock(path / ".training.lock").acquire(timeout=0)
    except Timeout:
        raise UserError(f"another process is training in {path}") from None
    with lock:
        if _record_in(path) != record:
            raise UserError(f"another process has just written to {path}. Try again.")
        yield


def _record_in(path: Path) -> bytes:
    """Read a folder's run.json, if it has one. Refuse a folder that holds something else."""
    if (path / "run.json").exists():
        return (path / "run.json").read_bytes()
    litter = r"(?i)\.ds_store|\._|\.directory|thumbs\.db|desktop\.ini|.*\.(lock|partial)$"
    if any(not re.match(litter, child.name) for child in path.glob("*")):
        raise UserError(f"{path} holds other files and is not a run. Choose another --out.")
    return b""


def _started_in(path: Path) -> Run | None:
    """Open the folder's run. A folder with no weights and no checkpoint is free."""
    run = Run.open(path) if (path / "run.json").exists() else None
    return run if run and run.started() else None


def _default_folder(settings: Settings, ignore_edits: bool) -> Path:
    """Of runs/world, runs/world-2 and so on, return the one with this source, or a free one."""
    name = settings.dataset
    if settings.seed:
        name += f"-seed{settings.seed}"
    if settings.training_seed != settings.seed:
        name += f"-train-seed{settings.train_seed}"
    paths = [Path("runs", name), *(Path("runs", f"{name}-{n}") for n in range(2, 1000))]
    runs = {path: _started_in(path) for path in paths}
    # The folder runs/books-2 may be that of a dataset called books-2.
    earlier = [run for run in runs.values() if run and run.settings.dataset == settings.dataset]
    for run in reversed(earlier):
        if ignore_edits or not run.edits():
            return run.path
    if earlier:
        tell(f"{earlier[-1].path} was trained under other code ({', '.join(earlier[-1].edits())})")
    return next(path for path in paths if not runs[path])


def _described(
    path: Path, args: argparse.Namespace, settings: Settings, dataset: Dataset, plan: Plan
) -> Run:
    """Return the run that the command asks for, as if its folder were empty."""
    recipes = {name: settings.recipes[name] for name in plan.recipes}
    options = {key: settings.options[key] for row in plan.methods for key in row.method.options}
    checksums = {}
    for split, examples in dataset.splits.items():
        # A split is hashed in the authors' wording, so its checksum is the same under any template.
        worded = (example.reworded(dataset.template, Template()) for example in examples)
        lines = ([e.question, e.facts, e.answer, e.triples, e.hypernym, *e.aliases] for e in worded)
        checksums[split] = hashlib.sha256("".join(map(json.dumps, lines)).encode()).hexdigest()
    data_flags = {}  # With these, --from finds the data from any directory.
    if args.dataset in corpora.CORPORA:
        data_flags["data-dir"] = str(args.data_dir.resolve())
    elif args.dataset != "world":
        data_flags["dataset"] = str(Path(args.dataset).resolve())
    is_lot = bool(dataset.splits["test"][0].hypernym)
    return Run(
        path,
        devices.CPU,
        replace(settings, recipes=recipes, options=options),
        checksums,
        source.checksums(),
        dataset.relations,
        settings.steps or dataset.steps,
        typed=args.typed,
        data_flags=data_flags,
        additions=additions(settings, plan.methods, bool(dataset.relations), is_lot),
    )


def _refuse(differences: Differences, start: str, remedy: str) -> None:
    changes = []
    for key, (was, now) in differences.items():
        change = f"{as_flag(key)} was {was} and is now {now}"
        changes.append(f"the {key} has changed" if key.endswith(" data") else change)
    if changes:
        raise UserError(f"{start}: {'; '.join(changes)}. {remedy}")


def _recipe_flags(names: Collection[str]) -> set[str]:
    return {flag(f"{name}-{part}") for name in names for part in Recipe.__dataclass_fields__}


def _go_on(old: Run, new: Run, edits: list[str], ignore_edits: bool) -> Run:
    """Add the command to the old run. Only what belongs to an unstarted training may differ."""
    remedy = f"Choose another --out, and add --from {old.path} to reuse its PLM."
    if edits and not ignore_edits:
        raise UserError(
            f"{old.path} was trained under other code ({', '.join(edits)}). If that bears on no "
            f"result, pass --ignore-edits. {remedy}"
        )
    started = ["reader" if name.startswith("reader-") else name for name in old.started()]
    used = {key for name in started for key in all_methods().get(Row(name).family, Method).options}
    unused = set(map(flag, new.settings.options.keys() - used))
    unused |= _recipe_flags(new.settings.recipes.keys() - started)
    _refuse(old.differences(new, unused), f"{old.path} is another run", remedy)
    for name in old.trained:
        old.require(name)

    if edits:
        old.predates = with_edits(old.predates, old.started(), edits)
        old.source, old.late = new.source, []
    recipes = old.settings.recipes | new.settings.recipes
    options = old.settings.options | new.settings.options
    old.settings = replace(old.settings, recipes=recipes, options=options)
    old.typed = {key: value for key, value in old.typed.items() if key not in unused} | new.typed
    old.data_flags = new.data_flags
    old.additions = list(dict.fromkeys(old.additions + new.additions))
    return old


# Variants. `--from BASE` inherits the base's flags, and copies the trainings that they leave alone.


_OF_METHODS = """prompter projection-std plain-projection stopper-weight freeze-prompter clip-apart
random-prompter uniform-prompts hide-context copy-embeddings""".split()


def copies_methods(args: argparse.Namespace) -> bool:
    """A variant that recalls without the prompt stage takes its base's trained methods."""
    return "recall" in args.stage and "prompt" not in args.stage


def _unrelated(name: str, settings: Settings) -> set[str]:
    """List the flags that have no bearing on a training. Any other, such as a new one, has."""
    flags = {"train-seed", "max-steps", "dtype", "steps", "beams"}  # A copy serves any of these.
    flags |= _recipe_flags(settings.recipes.keys() - {name, "enhance"})
    if name != "oracle":
        flags |= {"reader", "retired features"}
    if name in ("enhance", "oracle"):
        flags |= {*_OF_METHODS, *map(flag, settings.options)}
        if settings.plm != SCRATCH:
            flags |= {"width", "heads", "layers"}
    if name == "enhance":
        flags |= {"swap-names", "train-hops", "train-questions"}
    return flags


def inherited(base: Run, args: argparse.Namespace) -> Values:
    """Return the flags that a variant takes from its base.

    They are those that were typed. With --ignore-edits, or after an upgrade, what the variant
    copies also keeps the defaults that it was made with.
    """
    if not (args.ignore_edits or source.EARLIER in base.source):
        return base.typed
    copied = list(base.trained) if copies_methods(args) else ["enhance"]
    free = set.intersection({*base.values()}, *(_unrelated(n, base.settings) for n in copied))
    kept = {key: value for key, value in base.settings.values().items() if key not in free}
    return kept | base.typed


def _borrow(base: Run, run: Run, edits: list[str], methods: list[Row]) -> None:
    """Record in a new variant what it copies from its base. Refuse one that needs another PLM."""

    def differences(name: str) -> Differences:
        return base.differences(run, _unrelated(name, run.settings))

    start = f"--from cannot copy from {base.path}"
    _refuse(differences("enhance"), start, "That needs a run without --from.")
    for row in methods:
        _refuse(differences(row), start, "That needs the prompt stage.")
    oracle = ["oracle"] if "oracle" in base.trained and not differences("oracle") else []
    run.borrowed = ["enhance", *oracle, *map(str, methods)]
    for name in run.borrowed:
        base.require(name)
        run.trained[name] = base.trained[name]
    run.predates = with_edits(base.predates, run.borrowed, edits)
    run.limit = base.limit
    run.revisions = dict(base.revisions)
    run.dtypes = dict(base.dtypes)
    tell(f"borrowed from {base.path}: {', '.join(run.borrowed)}")


def _begin(run: Run, base: Run | None, dataset: Dataset) -> None:
    """Start a run in a folder that holds no work. A command that was cut may have left files."""
    replace(run, trained={}).save_record()  # So a copy that is cut short starts again.
    for folder in (*ROLES, "weights", "predictions"):
        shutil.rmtree(run.path / folder, ignore_errors=True)
    for name in ("knowledge.json", "results.json", "source.json", "log.jsonl"):
        (run.path / name).unlink(missing_ok=True)
    test = [asdict(replace(e, origin=Path(e.origin).name)) for e in dataset.splits["test"]]
    write(run.path / "test.jsonl", json_lines(test))
    write_json(run.path / "questions.json", [example.question for example in dataset.examples])
    if base:
        stored_model(base.path, "plm").save(run.path / "plm")
        patterns = ["reader/*.json", "knowledge.json"]
        if {*run.borrowed} - {"enhance", "oracle"}:
            patterns.append("prompter/*.json")
        files = [path for pattern in patterns for path in base.path.glob(pattern)]
        for path in [*files, *map(base.weights_path, run.borrowed)]:
            with atomic(run.path / path.relative_to(base.path)) as partial:
                shutil.copyfile(path, partial)
        log = [entry for entry in read_log(base.path) if entry["training"] in run.borrowed]
        write(run.path / "log.jsonl", json_lines(log))


def _refresh(run: Run, is_edited: bool) -> None:
    """Save the record and our files' text, and clear away what is left over or out of date."""
    stale = [*run.path.rglob("*.partial"), *(checkpoint_path(run.path, n) for n in run.trained)]
    if is_edited:  # Under other code, the same weights may know nothing.
        stale += [run.path / "knowledge.json", run.path / "source.json"]
    for path in stale:
        path.unlink(missing_ok=True)
    if not (run.path / "source.json").exists():
        texts = {name: text for name, text in source.current().items() if source.is_ours(name)}
        write_json(run.path / "source.json", texts)
    run.save_record()
