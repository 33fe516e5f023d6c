"""Before any training: check that the data fits the models, then create or reopen the run."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

from filelock import FileLock, Timeout

from data import Dataset, Example
from devices import Machine
from errors import UserError
from model import SCRATCH_INIT_STD as SCRATCH_INIT_STD
from model import Config
from prompter import blueprint
from rows import recipe_of
from runs import Run, method_class
from settings import ROUNDS, SCRATCH, TINY_EPOCHS_CHANGED, Settings
from tokenizer import Tokenizer
from weights import KINDS, load_config, save_config

Blueprint = tuple[Config, Tokenizer]


def _check_lengths(dataset: Dataset, role: str, blueprint: Blueprint, prompts: int) -> None:
    config, tokenizer = blueprint
    for example in dataset.examples:
        length = len(tokenizer.join((example.question, *example.facts)))
        what = "the question and its facts"
        if (answer := len(tokenizer.encode(example.answer)) + 2) > length:
            length, what = answer, "the answer"
        if length + prompts > config.positions:
            raise UserError(
                f"{example.origin}: too long: {length} tokens for {what} and {prompts} for "
                f"prompts, but the {role} has {config.positions} positions. "
                "Shorten the row or the prompts."
            )


def _checksum(examples: list[Example]) -> str:
    digest = hashlib.sha256()
    for e in examples:
        digest.update(json.dumps([e.question, e.facts, e.answer, e.triples, e.hypernym]).encode())
    return digest.hexdigest()


def _with_former_defaults(settings: Settings, run: Run) -> Settings:
    """So that the command which began a run under an earlier release still goes on with it."""
    recipes = dict(settings.recipes)
    for name in recipes.keys() & run.settings.recipes.keys():
        old, new = run.settings.recipes[name], recipes[name]
        by_default = old.min_steps and new.min_steps  # --NAME-epochs sets this to 0
        if by_default and (old.epochs, new.epochs) in TINY_EPOCHS_CHANGED:
            recipes[name] = replace(new, epochs=old.epochs)
    return replace(settings, recipes=recipes)


def _differences(run: Run, settings: Settings, dataset: Dataset, names: list[str]) -> list[str]:
    old, new = asdict(run.settings), asdict(settings)
    old_recipes, new_recipes = old.pop("recipes"), new.pop("recipes")
    # A recipe may change until its training has left something in the folder.
    started = {*run.trained, *(path.stem for path in run.path.glob("checkpoints/*.pt"))}
    if "enhance" in run.trained or started & set(ROUNDS[1:]):  # one PLM comes out of all rounds
        started |= set(ROUNDS)
    started = set(map(recipe_of, started))
    for name in started & set(names) & set(old_recipes):
        old |= {f"{name}-{key}": value for key, value in old_recipes[name].items()}
        new |= {f"{name}-{key}": value for key, value in new_recipes[name].items()}
    differences = [
        f"--{key.replace('_', '-')} was {old[key]} and is now {new[key]}"
        for key in sorted(old)
        if old[key] != new[key]
    ]
    return differences or [
        f"the data of the {split} split has changed"
        for split, examples in dataset.splits.items()
        if _checksum(examples) != run.checksums[split]
    ]


@contextmanager
def locked(path: Path, machine: Machine) -> Iterator[None]:
    """The operating system frees the lock when the process ends, however it ends."""
    if not machine.is_writer:
        yield
        return
    lock = FileLock(path / ".lock", timeout=0)
    path.mkdir(parents=True, exist_ok=True)
    held = {child.name for child in path.iterdir()}
    if held and not held & {"run.json", ".lock"}:
        raise UserError(f"{path} holds other files and is not a run. Choose another --out.")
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
        (path / ".lock").touch()  # some platforms delete it; it marks the folder as ours


def prepare(
    path: Path, settings: Settings, dataset: Dataset, methods: list[str], machine: Machine
) -> Run:
    names = [*settings.rounds, *methods, "oracle", "reader"]
    run = Run.open(path, machine) if (path / "run.json").exists() else None
    settings = _with_former_defaults(settings, run) if run else settings
    recipes = {name: settings.recipes[name] for name in names}
    if run:
        if differences := _differences(run, settings, dataset, names):
            raise UserError(
                f"{path} is a different run: {'; '.join(differences)}. "
                "Repeat its flags and data, or choose another --out."
            )
        for name in run.trained:
            run.require(name)
        run.settings = replace(settings, recipes=run.settings.recipes | recipes)
        blueprints = {
            role: (load_config(path / role, kinds), Tokenizer.load(path / role))
            for role, kinds in KINDS.items()
        }
    else:
        blueprints = {role: blueprint(role, dataset, settings) for role in KINDS}

    config, tokenizer = blueprints["plm"]
    if settings.enhance and tokenizer.mask >= config.vocabulary:
        raise UserError(
            f"{settings.plm} has no embedding for <mask>, so it cannot be enhanced. "
            "Choose another --plm, or pass --no-enhance."
        )
    _check_lengths(dataset, "PLM", blueprints["plm"], max(max(r.lengths) for r in recipes.values()))
    if slots := [sum(r.lengths) for n, r in recipes.items() if method_class(n).has_prompter]:
        _check_lengths(dataset, "prompter", blueprints["prompter"], max(slots))

    if run is None:
        run = Run(
            path,
            machine,
            replace(settings, recipes=recipes),
            checksums={split: _checksum(examples) for split, examples in dataset.splits.items()},
            relations=dataset.relations,
            steps=settings.steps or dataset.steps,
            limit=dataset.limit(tokenizer.encode),
        )
        _create(run, blueprints, dataset)
    if machine.is_writer:
        run.save_record()
        run.remove_old_checkpoints()
    sizes = " / ".join(str(len(split)) for split in dataset.splits.values())
    run.tell(f"{path}: {sizes} questions, {len(dataset.clozes)} facts, {machine.device}")
    return run


def _create(run: Run, blueprints: dict[str, Blueprint], dataset: Dataset) -> None:
    settings = run.settings
    reader = plm = blueprints["plm"][0]
    if settings.reader not in (SCRATCH, settings.plm):
        reader = load_config(settings.reader, ("bart",))
        if reader.vocabulary != plm.vocabulary or reader.positions < plm.positions:
            raise UserError(f"--reader {settings.reader} needs the PLM's vocabulary and positions")
    save_config(reader, run.path / "reader")
    for role, (config, tokenizer) in blueprints.items():
        save_config(config, run.path / role)
        tokenizer.save(run.path / role)
    run.save_gold(dataset.splits["test"])
