"""Which settings and which source files each training depends on.

This decides which flags get a warning that they have no effect, which may still change after a run
has begun, and what `--from` can borrow. Here a setting is named like its flag, such as `icap-lr`.
"""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from prompter import FineTuning, PromptTuning
from rows import Row, recipe_of
from settings import ROUNDS, SCRATCH, Recipe, Settings

# An edit to one of these files can change a result. The other files store or show results, or they
# supply data and settings, which are compared by value.
_SOURCE_FILES = """checkpoints data evaluate fast_ops filler model prompter rows tokenizer train
weights _support/citing _support/log _support/parts _support/quick _support/text
_support/traits commands/train""".split()
_SHAPE = {"width", "heads", "layers"}
_TUNING = {"dropout", "freeze-embeddings"}
_ROUNDS = {"mask", "filler", "respell", "scatter", "quick-enhance", "enhance-until"}
_PROJECTION = {"projection-std", "plain-projection"}
_PROMPTER = {"prompter", "freeze-prompter", "clip-apart", "hide-context", *_PROJECTION}
_LOOP = {"train-seed", "max-steps"}
_OTHERS = {
    "enhance",
    "control",
    "steps",
    "reader",
    "stopper-weight",
    "random-prompter",
    "swap-names",
    "extra-questions",
    "cite",
    "uniform-prompts",
}


def _fingerprint(path: Path) -> str:
    """Hash a source file. An installed copy, whose imports name the package, hashes the same."""
    text = path.read_text(encoding="utf-8-sig")
    text = text.replace("from icap import ", "import ").replace("from icap.", "from ")
    return hashlib.sha256(text.encode()).hexdigest()[:12]


# The files are read at import, so this describes the code that is running.
SOURCE = {f"{n}.py": _fingerprint(Path(__file__).parent / f"{n}.py") for n in _SOURCE_FILES}


def changed_files(source: dict[str, str], other: dict[str, str]) -> set[str]:
    return {name for name in source.keys() & other.keys() if source[name] != other[name]}


def _key(*words: str) -> str:
    return "-".join(words).replace("_", "-")


def recipe_keys(name: str) -> set[str]:
    return {_key(name, field.name) for field in fields(Recipe)}


def flat(settings: Settings) -> dict[str, Any]:
    """Return every setting by name. Two spellings of one folder get the same value."""
    values = {_key(name): value for name, value in asdict(settings).items()}
    del values["given"]
    values |= {_key(name): value for name, value in values.pop("options").items()}
    for name, recipe in values.pop("recipes").items():
        values |= {_key(name, part): value for part, value in recipe.items()}
    for role in ("plm", "reader", "prompter"):
        if values[role] != SCRATCH and os.path.isdir(values[role]):
            values[role] = os.path.realpath(values[role])
        values[role] = values[role].rstrip("/")
    return values | {"train-seed": settings.training_seed}


def differing(settings: Settings, other: Settings) -> dict[str, tuple[Any, Any]]:
    """Return both values of each setting that differs. One that either side lacks is skipped."""
    ours, theirs = flat(settings), flat(other)
    return {k: (ours[k], theirs[k]) for k in sorted(ours) if theirs.get(k, ours[k]) != ours[k]}


def taking(settings: Settings, other: Settings, keys: Iterable[str]) -> Settings:
    """Return `settings`, with the values of `other` for the settings named in `keys`."""

    def values(source: Any, *prefix: str) -> dict[str, Any]:
        return {name: v for name, v in vars(source).items() if _key(*prefix, name) in keys}

    recipes = {
        name: replace(recipe, **values(other.recipes.get(name, recipe), name))
        for name, recipe in settings.recipes.items()
    }
    options = settings.options | {k: v for k, v in other.options.items() if _key(k) in keys}
    return replace(settings, recipes=recipes, options=options, **values(other))


def inputs(name: str, settings: Settings) -> set[str]:
    """Name the settings that decide a training's weights.

    `name` may also be "recall", for the settings that decide a chain once the weights are given.
    """

    def shape(model: str) -> set[str]:
        return _SHAPE if model == SCRATCH else set()

    # A setting that this file does not list, such as the data's or a new one, decides everything.
    listed = _SHAPE | _TUNING | _ROUNDS | _PROMPTER | _LOOP | _OTHERS
    keys = {_key(field.name) for field in fields(Settings)} - listed | shape(settings.plm)
    if name == "recall":
        return keys | {"steps"}
    if name in ROUNDS:  # The rounds make one PLM, so each depends on the settings of all.
        keys |= {"enhance", "control", "train-seed"}
        if settings.rounds:
            keys = keys.union(_LOOP, _TUNING, _ROUNDS, *map(recipe_keys, settings.rounds))
        return keys - {"respell-lengths", *([] if settings.filler else ["enhance-lengths"])}
    keys |= _LOOP | recipe_keys(recipe_of(name))
    if name == "oracle":
        return keys | _TUNING | {"reader", "swap-names", "extra-questions", "cite"}
    if name != recipe_of(name):
        recalling = Row.parse(name.removeprefix("reader-")).training
        return keys.union(*(inputs(other, settings) for other in ("oracle", "recall", recalling)))
    row = Row.parse(name)
    method = row.method
    keys |= set(map(_key, method.options))
    if issubclass(method, FineTuning) or method.has_prompter:
        keys |= _TUNING
    if method.has_prompter:
        keys |= _PROMPTER | (shape(settings.prompter) or {"random-prompter"})
    if not method.has_prompt_vectors:
        keys -= {*_PROJECTION, "hide-context"}
    if method.takes_extra_questions:
        keys |= {"extra-questions"}
    if settings.plain_projection:
        keys -= {"projection-std"}
    if issubclass(method, PromptTuning):
        keys |= {"uniform-prompts"}
    if method.has_stopper:
        keys |= {"stopper-weight"}
    if not row.recalls:
        keys |= {"cite"}
    if row.recalls and not row.kind:  # Only an iterative method has facts in its contexts.
        keys |= {"swap-names"}
    return keys | inputs("enhance", settings)


def conflicts(trainings: Iterable[str], old: Settings, new: Settings) -> list[str]:
    """Describe each changed setting that matters to one of these trainings."""
    used = {key for name in trainings for either in (old, new) for key in inputs(name, either)}
    changed = differing(old, new)
    if "seed" in changed:  # which is also the default of the other
        changed.pop("train-seed", None)
    return [f"--{k} was {was} and is now {now}" for k, (was, now) in changed.items() if k in used]
