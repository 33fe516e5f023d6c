"""The rule for runs: when a command may go on in a folder, and what `--from` may borrow."""

import argparse
import shutil
from collections.abc import Iterable
from dataclasses import replace
from itertools import count, product
from pathlib import Path

from icap.checkpoints import read_log
from icap.errors import UserError, tell, warn
from icap.files import atomic, write_records
from icap.rows import Row
from icap.runs.changes import ENHANCING, Values, changed, differing, edited, flag, flat, source
from icap.runs.flags import RECIPE_PARTS, as_flags
from icap.runs.folder import Run
from icap.settings import SCRATCH, Settings
from prompter import METHODS

# These settings bear only on what follows the PLM. Any other, such as a new one, bears on the PLM.
_OF_METHODS = """prompter projection-std plain-projection stopper-weight freeze-prompter
random-prompter uniform-prompts clip-apart hide-context""".split()
_OF_ORACLE = ["reader", "cite", "swap-names", "extra-questions", "extra data"]
_FREE = ["train-seed", "max-steps", "dtype", "steps"]  # A copy serves whatever values these have.


def _recipe_flags(names: Iterable[str]) -> list[str]:
    return [flag(name, part) for name, part in product(names, RECIPE_PARTS)]


def _in_words(differences: Values) -> str:
    return "; ".join(
        f"the {key} has changed" if " " in key else f"--{key} was {was} and is now {now}"
        for key, (was, now) in differences.items()
    )


def _bearing_on_plm(base: Run, run: Run) -> Values:
    """Return the differences between two runs that call for other data or another PLM."""
    later = [*_OF_METHODS, *_OF_ORACLE, *_FREE, *map(flag, run.settings.options)]
    later += ["width", "heads", "layers"] if run.settings.plm != SCRATCH else []
    return base.differences(run, later + _recipe_flags(run.settings.recipes.keys() - {"enhance"}))


def default_folder(settings: Settings, ignore_edits: bool) -> Path:
    """Return the first of runs/world, runs/world-2 and so on that is new or has this source."""
    name = settings.dataset + f"-seed{settings.seed}" * bool(settings.seed)
    name += f"-train-seed{settings.train_seed}" * (settings.training_seed != settings.seed)
    for number in count(1):
        run = Run.started_in(path := Path("runs", name + f"-{number}" * (number > 1)))
        if ignore_edits or not run or not (files := edited(run.source, source())):
            break
        tell(f"{', '.join(files)} changed since {path} was trained, so this is another run")
    return path


def settings_to_go_on(old: Run, settings: Settings, given: Values, ignore_edits: bool) -> Settings:
    """Refuse edited source. A run that began under other code keeps the defaults that it had."""
    if (files := edited(old.source, source())) and not ignore_edits:
        raise UserError(
            f"{', '.join(files)} changed since {old.path} was trained. To try the change on the "
            f"same PLM, pass --from {old.path} --out NEW. To train all anew, choose another --out. "
            "If the change bears on no result, pass --ignore-edits."
        )
    old.note_edits(old.started(), files)
    old.keeps_defaults |= bool(files)
    if old.retired and "enhance" not in old.trained:  # See `migrate.take_up_enhancement`.
        recipes = old.settings.recipes | {"enhance": settings.recipes["enhance"]}
        old.settings = replace(old.settings, scatter=settings.scatter, recipes=recipes)
    found, chosen = differing(flat(old.settings), flat(settings)), {*old.flags, *given, "sizes"}
    kept = {key: was for key, (was, _) in found.items() if key not in chosen}
    if not (kept and old.keeps_defaults) or found.keys() & {"dataset", "preset", "seed"}:
        return settings
    warn(f"{old.path} keeps the defaults that it began with: {as_flags(kept)}")
    return changed(settings, kept)


def go_on(old: Run, new: Run) -> Run:
    """Add the command to the old run. Only what belongs to an unstarted training may differ."""
    then, now, names = old.settings, new.settings, old.started()
    started = {"reader" if name.startswith("reader-") else name for name in names}
    in_use = {o for row in map(Row, names) if row.family in METHODS for o in row.method.options}
    unused = [*map(flag, now.options.keys() - in_use), *_recipe_flags(now.recipes.keys() - started)]
    if found := old.differences(new, ["dtype", *unused]):
        values = {key: value for key, (_, value) in found.items() if " " not in key}
        command = as_flags({"from": old.path, "out": "NEW"} | values)
        way = f"try the change on the same PLM: python train.py {command}"
        if "enhance" not in old.trained or _bearing_on_plm(old, new):
            way = "choose another --out. That needs a PLM of its own, so --from cannot help."
        why = f"{old.path} is another run: {_in_words(found)}."
        raise UserError(f"{why} Repeat its flags, or {way}")
    for name in old.trained:
        old.require(name)
    recipes, options = then.recipes | now.recipes, then.options | now.options
    old.settings, old.machine = replace(then, recipes=recipes, options=options), new.machine
    old.flags, old.data_flags = sorted({*old.flags, *new.flags}), new.data_flags
    old.source, old.dtypes = old.source | new.source, old.dtypes | new.dtypes
    return old


def borrow(base: Run, run: Run, methods: list[Row], args: argparse.Namespace) -> None:
    """Record in a new variant what it copies from its base. Refuse one that needs another PLM."""
    edits, refusal = edited(base.source, run.source), f"--from borrows from {base.path}, but"
    if found := _bearing_on_plm(base, run):
        raise UserError(f"{refusal} {_in_words(found)}. That needs a run without --from.")
    if ENHANCING in edits and not args.ignore_edits:
        raise UserError(f"{refusal} its PLM is from before the edit to {ENHANCING}. Drop --from.")
    other_oracle = base.differences(run).keys() & {*_OF_ORACLE, *_recipe_flags(["oracle"])}
    names = ["enhance"] + ["oracle"] * ("oracle" in base.trained and not other_oracle)
    if "recall" in args.stage and "prompt" not in args.stage:
        names += [row.training for row in methods if row.recalls]
        of_readers = ["reader", "cite", *_recipe_flags(["oracle", "reader", "qa"])]
        if found := base.differences(run, _FREE + of_readers):
            raise UserError(f"{refusal} {_in_words(found)}. That needs the prompt stage.")
    for name in names:
        base.require(name)
    run.borrowed, run.retired = names, base.retired
    run.trained = {n: base.trained[n] for n in names}
    run.predates = {name: base.predates[name] for name in names if name in base.predates}
    run.note_edits(names, edits)
    before = f", trained before the edits to {', '.join(edits)}" * bool(edits)
    tell(f"borrowed from {base.path}: {', '.join(names)}{before}")


def copy_borrowed(base: Run, run: Run) -> None:
    for path in [*map(base.weights_path, run.borrowed), *base.path.glob("knowledge.json")]:
        with atomic(run.path / path.relative_to(base.path)) as partial:
            shutil.copyfile(path, partial)
    entries = (entry for entry in read_log(base.path) if entry["training"] in run.borrowed)
    write_records(run.path / "log.jsonl", entries)
