"""Keeping the root's modules apart from a user's own `data.py` or `evaluate.py`.

The root's files import one another by plain names, as a lesson should. A wheel has them inside the
package, with those imports rewritten. A checkout does the same while it is being imported, for
each name that leads to somebody else's file, as it can after `pip install -e .`
"""

import re
import sys
from collections.abc import Collection, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType

ROOT_MODULES = ("settings", "data", "model", "prompter", "evaluate", "train", "convert")
_PACKAGE = Path(__file__).resolve().parent
_IS_INSTALLED = (_PACKAGE / "train.py").exists()
_ROOT_FILES = {name: _PACKAGE.with_name(f"{name}.py") for name in ROOT_MODULES}


def _is_taken(name: str) -> bool:
    spec = sys.modules[name].__spec__ if name in sys.modules else PathFinder.find_spec(name)
    return not (spec and spec.origin and Path(spec.origin).resolve() == _ROOT_FILES[name])


PACKAGED = [name for name in ROOT_MODULES if _IS_INSTALLED or _is_taken(name)]


def rewritten(text: str, names: Collection[str]) -> str:
    """Make a file import these modules from the package."""
    either = "|".join(names)
    text = re.sub(rf"(?m)^from ({either}) import ", r"from icap.\1 import ", text)
    return re.sub(rf"(?m)^import ({either})$", r"from icap import \1", text)


class _Loader(SourceFileLoader):
    def get_code(self, name: str) -> CodeType:
        return compile(rewritten(self.get_source(name) or "", PACKAGED), self.path, "exec")


class _Finder:
    """Python asks it for each module that it imports. It answers only for our own files."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, _: object = None, /
    ) -> ModuleSpec | None:
        if name in [f"icap.{module}" for module in PACKAGED]:
            path = [str(_PACKAGE.parent)]
        elif name in PACKAGED or not (name in ROOT_MODULES or name.startswith("icap.")):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


def avoid() -> None:
    if PACKAGED and not _IS_INSTALLED:
        sys.meta_path.insert(0, _Finder())
