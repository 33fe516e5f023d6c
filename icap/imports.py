"""The text of each module as Python imported it, which a later edit to its file does not change.

A notebook lives longer than its files do. A run must record the code that ran, so we read a file
when it is imported. Installed libraries are left alone.
"""

import sys
import sysconfig
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).parent
_LIBRARIES = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")]
_GENERATED = ("_remote_module", "sitecustomize", "usercustomize")  # torch and Python add these.
_texts: dict[str, str] = {}  # by file


class Imported(NamedTuple):
    module: str
    path: Path
    text: str


def read(path: str | Path) -> str:
    return Path(path).read_text(encoding="utf-8-sig", errors="replace")


@cache
def _is_a_library(file: str) -> bool:
    path = Path(file)
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    is_known = is_installed or any(map(path.is_relative_to, _LIBRARIES))
    return bool(is_known) and not path.is_relative_to(_PACKAGE)


def _file_of(module: object) -> str:
    """Return a module's file, or "". `getattr` would make a lazy module load itself."""
    return getattr(module, "__dict__", {}).get("__file__") or ""


def _counts(module: str, file: str) -> bool:
    if not file.endswith(".py") or module.startswith(_GENERATED) or _is_a_library(file):
        return False
    package = sys.modules.get(module.partition(".")[0])  # A library may generate modules elsewhere.
    return not _is_a_library(_file_of(package)) and Path(file).is_file()


def imported() -> Iterator[Imported]:
    """Yield the loaded modules that are no library's, the running script among them."""
    for name, module in list(sys.modules.items()):
        file = _file_of(module)
        if _counts(name, file):
            # `%run` reads a script anew each time, into an empty namespace. Its text goes there.
            texts = vars(module).setdefault("__icap__", {}) if name == "__main__" else _texts
            if file not in texts:
                texts[file] = read(file)
            yield Imported(name, Path(file).resolve(), texts[file])


class _Watcher:
    """Python asks it for each module that it imports. It reads the file, and finds nothing."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        if name in sys.modules or any(map(_is_a_library, path or ())):
            return  # After a reload, other modules still hold the code that came first.
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and _counts(name, spec.origin):
            _texts[spec.origin] = read(spec.origin)


def watch() -> None:
    """Read the modules that are loaded already, and from now on each as it is imported."""
    list(imported())
    sys.meta_path.insert(0, _Watcher())
