"""The rule for runs: which folder a command takes, and when it may go on with the run there."""

import argparse
import re
import shlex
from dataclasses import replace
from itertools import count
from pathlib import Path

from icap.errors import UserError, tell
from icap.rows import Row
from icap.runs import source, variants
from icap.runs.flags import STAGES, given_flags, recipe_flags
from icap.runs.folder import Run
from icap.runs.migrate import FORMAT
from icap.runs.values import Values, as_flags, differing, flag, flat
from prompter import METHODS
from settings import Settings


def default_folder(settings: Settings, now: source.Checksums, ignore_edits: bool) -> Path:
    """Return the first of runs/world, runs/world-2 and so on that is new or has this source."""
    name = settings.dataset
    if settings.seed:
        name += f"-seed{settings.seed}"
    if settings.training_seed != settings.seed:
        name += f"-train-seed{settings.train_seed}"
    if ignore_edits:
        return _newest(name)
    for number in count(1):
        path = Path("runs", f"{name}-{number}" if number > 1 else name)
        run = Run.started_in(path)
        edits = run.edited_since(now) if run else []
        if not edits:
            break
        tell(f"{source.in_words(edits)} changed since {path} was trained, so this is another run")
    return path


def _newest(name: str) -> Path:
    """Return the one of runs/world, runs/world-2 and so on that has the highest number."""
    numbered = {1: Path("runs", name)}
    for path in Path("runs").glob("*"):
        match = re.fullmatch(rf"{re.escape(name)}-(\d+)", path.name)
        if match and Run.started_in(path):
            numbered[int(match[1])] = path
    return numbered[max(numbered)]


def with_old_defaults(
    old: Run, settings: Settings, typed: Values, now: source.Checksums
) -> Settings:
    """A run that began under other code keeps the defaults that it had."""
    if old.retired and "enhance" not in old.trained:  # See `migrate.take_up_enhancement`.
        recipes = old.settings.recipes | {"enhance": settings.recipes["enhance"]}
        old.settings = replace(old.settings, scatter=settings.scatter, recipes=recipes)
    is_older = old.first_format < FORMAT or any(o.edited_since(now) for o in old.own_work())
    is_another_run = (old.settings.preset, old.settings.seed) != (settings.preset, settings.seed)
    if not is_older or is_another_run:
        return settings
    return variants.with_defaults_of(old, settings, [*old.typed, *typed, "sizes"])


def go_on(old: Run, new: Run, args: argparse.Namespace) -> Run:
    """Add the command to the old run. Only what belongs to an unstarted training may differ."""
    edits = old.edited_since(source.checksums(new.running))
    if edits and args.ignore_edits:
        old.warn_if_edited()
    elif edits:
        raise UserError(
            f"{source.in_words(edits)} changed since {old.path} was trained. If that bears on no "
            f"result, pass --ignore-edits. Otherwise {_way_out(old, new, args)}"
        )
    differences = old.differences(new, _unused(old, new.settings))
    if differences:
        raise UserError(
            f"{old.path} is another run: {variants.in_words(differences)}. "
            f"Repeat its flags, or {_way_out(old, new, args)}"
        )
    for name in old.trained:
        old.require(name)

    recipes = old.settings.recipes | new.settings.recipes
    options = old.settings.options | new.settings.options
    old.settings = replace(old.settings, recipes=recipes, options=options)
    # An earlier command may have given an unstarted training a value that no longer holds.
    outdated = differing(old.typed, flat(old.settings))
    old.typed = {key: value for key, value in old.typed.items() if key not in outdated} | new.typed
    old.machine = new.machine
    old.running = new.running
    old.data_flags = new.data_flags
    return old


def _unused(old: Run, settings: Settings) -> list[str]:
    """List the recipes' flags and the options that none of the old run's trainings has used."""
    recipes = set(settings.recipes)
    options = set(settings.options)
    for row in map(Row, old.started()):
        recipes.discard("reader" if row.startswith("reader-") else row)
        if row.family in METHODS:
            options -= row.method.options.keys()
    return [*recipe_flags(recipes), *map(flag, options)]


def _way_out(old: Run, new: Run, args: argparse.Namespace) -> str:
    """Return advice that ends in a command, which runs what the user asked for in a new folder."""
    command = _without(args.command, "--out")
    stages = STAGES[: max(map(STAGES.index, args.stage)) + 1]
    if {*stages} != {*args.stage}:  # A new folder needs the earlier stages too.
        command = f"{_without(command, '--stage')} {as_flags({'stage': stages})}"

    differences = differing(flat(old.settings), flat(new.settings))
    # A PLM that was cut short by --max-steps is not the one that a longer run asks for.
    has_plm = "enhance" in old.trained and "max-steps" not in differences
    if not has_plm or variants.why_another_plm(old, new):
        if args.base:  # The base cannot help either, so its flags are spelt out.
            inherited = {"dataset": args.dataset, "data-dir": args.data_dir, "method": args.method}
            command = f"{_without(command, '--from')} {as_flags(new.typed | inherited)}"
        return f"train another PLM in a new folder: {command} --out NEW"

    # The variant would inherit the old run's flags, so those that this command lacks are undone.
    given = given_flags(args)
    undone = {key: now for key, (_, now) in differences.items() if key not in (*given, "dataset")}
    more = {"from": old.path, "out": "NEW", **undone}
    if "--method" not in args.command:
        more["method"] = args.method
    return f"try the change on the same PLM: {_without(command, '--from')} {as_flags(more)}"


def _without(command: str, name: str) -> str:
    """Take a flag and its values out of a command."""
    kept = []
    is_dropped = False
    for word in shlex.split(command):
        if word.startswith("--"):
            is_dropped = word.partition("=")[0] == name
        if not is_dropped:
            kept.append(word)
    return shlex.join(kept)
