"""What can differ between two runs: their settings, named like their flags, and their source."""

import hashlib
import os
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import data
import icap
from icap.settings import SCRATCH, Settings
from prompter import METHODS, Method

Values = dict[str, Any]  # settings by the names of their flags, such as {"icap-lr": 1e-4}
Source = dict[str, str]  # for each file or method: a file's name, a space and a checksum
ENHANCING = "icap/extras/enhancing.py"  # Only enhancement uses this file.


def flag(*words: str) -> str:
    return "-".join(words).replace("_", "-")


def flat(settings: Settings) -> Values:
    values = {flag(name): value for name, value in asdict(settings).items()}
    values |= {flag(name): value for name, value in values.pop("options").items()}
    for name, recipe in values.pop("recipes").items():
        values |= {flag(name, part): value for part, value in recipe.items()}
    return values | {"train-seed": settings.training_seed}


def changed(settings: Settings, values: Values) -> Settings:
    """Undo `flat`: return the settings with these values. Keys that they lack are ignored."""

    def new(fields: dict[str, Any], *prefix: str) -> dict[str, Any]:
        return {name: values.get(flag(*prefix, name), old) for name, old in fields.items()}

    recipes = {name: replace(own, **new(vars(own), name)) for name, own in settings.recipes.items()}
    settings = replace(settings, **new(vars(settings)))
    return replace(settings, recipes=recipes, options=new(settings.options))


def differing(ours: Values, theirs: Values) -> dict[str, list[Any]]:
    """Return both values of each key that differs. A key that either side lacks is skipped."""

    def plain(key: str, value: Any) -> Any:  # Two spellings of a model's folder are the same.
        is_folder = key in ("plm", "reader", "prompter") and value != SCRATCH
        return os.path.realpath(value) if is_folder else value

    keys = {k for k in ours.keys() & theirs.keys() if plain(k, ours[k]) != plain(k, theirs[k])}
    return {key: [ours[key], theirs[key]] for key in sorted(keys)}


def _checksum(*paths: Path) -> str:
    """Hash source files. An installed copy, whose imports name the package, hashes the same."""
    text = "".join(path.read_text(encoding="utf-8-sig", errors="replace") for path in paths)
    text = text.replace("from icap import ", "import ").replace("from icap.", "from ")
    return hashlib.sha256(text.encode()).hexdigest()[:12]


# These files can change a result. The others only store or show results.
_PACKAGE, _ROOT = Path(icap.__file__).resolve().parent, Path(data.__file__).resolve().parent
_PATHS = [path for part in (".", "extras", "corpora") for path in (_PACKAGE / part).glob("*.py")]
_FILES = {path: f"icap/{path.relative_to(_PACKAGE).as_posix()}" for path in _PATHS}
_FILES |= {_ROOT / f"{name}.py": f"{name}.py" for name in icap.ROOT_MODULES}
del _FILES[_ROOT / "convert.py"]
# The files are read at import, so this describes the code that is running.
SOURCE = {name: f"{name} {_checksum(path)}" for path, name in sorted(_FILES.items())}


def source() -> Source:
    """Describe our files, and for each method the files of the user's own that define it."""
    found = dict(SOURCE)
    for name, method in METHODS.items():
        classes = (own for own in method.__mro__ if issubclass(own, Method))
        files = (getattr(sys.modules.get(own.__module__), "__file__", "") for own in classes)
        paths = dict.fromkeys(Path(file or "").resolve() for file in files)
        theirs = [path for path in paths if path.is_file() and path not in _FILES]
        found[name] = f"{theirs[0].name} {_checksum(*theirs)}" if theirs else ""
    return found


def edited(ours: Source, theirs: Source) -> list[str]:
    """Name the files that differ."""
    entries = (entry for both in differing(ours, theirs).values() for entry in both)
    return sorted({entry.rpartition(" ")[0] for entry in entries if entry})
