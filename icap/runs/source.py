"""The source of a result: our files that can change it, and the user's modules that were loaded."""

import ast
import difflib
import hashlib
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import data
import icap
from icap.errors import UserError
from icap.files import read_json, write_json
from icap.imports import Imported, imported, read
from prompter import METHODS

Texts = dict[str, str]  # each file's text, under a name such as "icap/rows.py"
Checksums = dict[str, str]
ENHANCING = ("icap/extras/enhancing.py", "icap/extras/phrases.py")  # Only enhancement uses these.

_PACKAGE = Path(icap.__file__).resolve().parent
_ROOT = Path(data.__file__).resolve().parent
_OUR_FILES = {path: path.relative_to(_PACKAGE.parent).as_posix() for path in _PACKAGE.rglob("*.py")}
_OUR_FILES |= {_ROOT / f"{name}.py": f"{name}.py" for name in icap.ROOT_MODULES}
# These only show results or convert data. A run has checksums of the data itself.
_NO_RESULTS = r"convert\.py|icap/report/.*|icap/corpora/(tables/.*|triples\.py|published\.py)"
_MOST_NAMED = 5


def is_ours(name: str) -> bool:
    return name.startswith("icap/") or name.removesuffix(".py") in icap.ROOT_MODULES


def _can_change_a_result(name: str) -> bool:
    """Strays such as `._rows.py` cannot."""
    return bool(re.fullmatch(r"[\w/]+\.py", name)) and not re.fullmatch(_NO_RESULTS, name)


def _loaded() -> Iterator[tuple[str, Imported]]:
    """Yield each loaded module that is source, under a name that is the same on every machine."""
    for module in imported():
        if module.path in _OUR_FILES:
            if _can_change_a_result(_OUR_FILES[module.path]):
                yield _OUR_FILES[module.path], module
        elif module.path.parent not in (_ROOT / "tests", _ROOT / "scripts"):
            depth = module.module.count(".") + 1 + (module.path.name == "__init__.py")
            name = "/".join(module.path.parts[-depth:])
            yield f"./{name}" if is_ours(name) else name, module  # It may be a user's `data.py`.


def current() -> Texts:
    """Return the source that is running. Of our files, one that is not loaded yet may still be."""
    texts = {name: module.text for name, module in _loaded()}
    for path, name in _OUR_FILES.items():
        if name not in texts and _can_change_a_result(name):
            texts[name] = read(path)
    return dict(sorted(texts.items()))


def require_fresh() -> None:
    """Refuse to run code whose file has been edited since Python imported it, as in a notebook."""
    touched = [(name, module) for name, module in _loaded() if module.text != read(module.path)]
    stale = {name for name, m in touched if checksum(m.text) != checksum(read(m.path))}
    if stale:
        raise UserError(
            f"{in_words(sorted(stale))} changed after Python imported it, so the edit would not "
            "run. Restart Python, or the notebook's kernel."
        )


def to_keep(texts: Texts) -> Texts:
    """Choose the texts that a run keeps. Any other module of the user's may hold a password."""
    defining = {kind.__module__ for method in METHODS.values() for kind in method.__mro__}
    kept = {name for name, module in _loaded() if module.module in ("__main__", *defining)}
    return {name: text for name, text in texts.items() if is_ours(name) or name in kept}


def keep(folder: Path, texts: Iterable[tuple[str, str]]) -> None:
    """Add files to a run's source.json. It never loses one, so any two origins have a diff."""
    path = folder / "source.json"
    named = {f"{name} {checksum(text)}": text for name, text in texts}
    write_json(path, named | (read_json(path) if path.exists() else {}))


def kept_in(folder: Path) -> dict[str, str]:
    """Return the texts that a run keeps, by checksum. The oldest formats keep none."""
    path = folder / "source.json"
    return {checksum(text): text for text in read_json(path).values()} if path.exists() else {}


def on_disk(names: Iterable[str]) -> Checksums:
    """Hash the files that importing these modules of the user's would load."""
    hashes = {}
    for name in names:
        paths = (Path(folder, name) for folder in sys.path)
        hashes[name] = next((checksum(read(path)) for path in paths if path.is_file()), "missing")
    return hashes


def _code(node: object) -> object:
    """Describe a syntax tree without its docstrings, in the same way under every Python."""
    if isinstance(node, list):
        return [_code(item) for item in node if not _is_a_docstring(item)]
    if isinstance(node, ast.AST):
        fields = [(key, value) for key, value in ast.iter_fields(node) if value not in (None, [])]
        return type(node).__name__, [(key, _code(value)) for key, value in fields]
    return node


def _is_a_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str)


@cache
def checksum(text: str) -> str:
    """Hash a file's code. An installed copy, whose imports name the package, hashes the same."""
    code: object = text.replace("from icap import ", "import ").replace("from icap.", "from ")
    try:
        code = _code(ast.parse(str(code)))
    except (SyntaxError, ValueError, RecursionError):  # A file may be in the middle of an edit.
        code = text
    return hashlib.sha256(ascii(code).encode()).hexdigest()[:12]


def checksums(texts: Texts) -> Checksums:
    return {name: checksum(text) for name, text in texts.items()}


def in_words(files: list[str]) -> str:
    """List files for a message. After an upgrade there are dozens."""
    if len(files) <= _MOST_NAMED:
        return ", ".join(files)
    return f"{', '.join(files[: _MOST_NAMED - 1])} and {len(files) - _MOST_NAMED + 1} other files"


def diff(name: str, before: str, after: str, context: int) -> list[str]:
    """Return the lines of a unified diff of one file."""
    old, new = before.splitlines(), after.splitlines()
    return list(difflib.unified_diff(old, new, f"a/{name}", f"b/{name}", n=context, lineterm=""))
