"""A run's settings as one flat dictionary, whose keys are the names of the flags."""

import os
import shlex
from dataclasses import asdict, replace
from typing import Any

from settings import SCRATCH, Settings

Values = dict[str, Any]  # such as {"icap-lr": 1e-4}
Differences = dict[str, list[Any]]  # such as {"icap-lr": [1e-4, 3e-4]}
MODEL_ROLES = ("plm", "reader", "prompter")


def flag(*words: str) -> str:
    return "-".join(words).replace("_", "-")


def flat(settings: Settings) -> Values:
    return by_flag(asdict(settings)) | {"train-seed": settings.training_seed}


def by_flag(settings: dict[str, Any]) -> Values:
    """Flatten settings in the nested form that run.json has. The oldest formats lack options."""
    values = {flag(name): value for name, value in settings.items()}
    values |= {flag(name): value for name, value in values.pop("options", {}).items()}
    for name, recipe in values.pop("recipes").items():
        values |= {flag(name, part): value for part, value in recipe.items()}
    return values


def changed(settings: Settings, values: Values) -> Settings:
    """Undo `flat`: return the settings with these values. Keys that they lack are ignored."""

    def updated(fields: dict[str, Any], *prefix: str) -> dict[str, Any]:
        return {name: values.get(flag(*prefix, name), old) for name, old in fields.items()}

    recipes = {
        name: replace(recipe, **updated(vars(recipe), name))
        for name, recipe in settings.recipes.items()
    }
    settings = replace(settings, **updated(vars(settings)))
    return replace(settings, recipes=recipes, options=updated(settings.options))


def with_tuples(values: Values) -> Values:
    """Turn the lists of argparse and of JSON into the tuples that settings hold."""
    return {key: tuple(v) if isinstance(v, list) else v for key, v in values.items()}


def differing(ours: Values, theirs: Values) -> Differences:
    """Return both values of each key that differs. A key that either side lacks is skipped."""

    def plain(key: str, value: Any) -> Any:  # Two spellings of a model's folder are the same.
        return os.path.realpath(value) if key in MODEL_ROLES and value != SCRATCH else value

    shared = sorted(ours.keys() & theirs.keys())
    return {k: [ours[k], theirs[k]] for k in shared if plain(k, ours[k]) != plain(k, theirs[k])}


def as_flags(values: Values) -> str:
    """Write values as the flags of a command line."""
    words = []
    for key, value in values.items():
        if isinstance(value, bool):
            words.append(f"--{key}" if value else f"--no-{key}")
        elif isinstance(value, tuple | list):
            words += [f"--{key}", *map(str, value)]
        elif str(value).startswith("-"):  # argparse would take -1e-05 for a flag.
            words.append(f"--{key}={value}")
        else:
            words += [f"--{key}", str(value)]
    return shlex.join(words)
