"""The source of a run: our modules that training imports, and those from the user's folder."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType

import data
import icap
from icap.errors import UserError

Checksums = dict[str, str]  # by the file's name, such as "icap/rows.py"
EARLIER = "an earlier release"  # Among a run's checksums, this name marks an older format.
_PACKAGE = Path(icap.__file__).resolve().parent
_ROOT = Path(data.__file__).resolve().parent  # In an installed copy, this is the package too.
_ROOT_FILES = [f"{name}.py" for name in icap.ROOT_MODULES if name != "convert"]


def is_ours(name: str) -> bool:
    return name.startswith("icap/") or name in _ROOT_FILES


def _file_of(module: object) -> str:
    """Return a module's Python file, or "". A plain `getattr` would wake a lazy module."""
    is_module = issubclass(type(module), ModuleType)
    file = object.__getattribute__(module, "__dict__").get("__file__") if is_module else None
    return file if isinstance(file, str) and file.endswith(".py") else ""


def _folders() -> tuple[Path, ...]:
    """List where a user's modules can be: in the project, or beside the user's script."""
    script = _file_of(sys.modules.get("__main__"))
    if not script or "-packages" in script or script.startswith(sysconfig.get_path("stdlib")):
        return _ROOT, Path.cwd()  # A notebook, or a program such as a debugger, is running.
    return _ROOT, Path(script).resolve().parent


@cache
def _name_of(module: str, file: str, folders: tuple[Path, ...]) -> str:
    """Name a module's file in a way that is the same on any machine, or "" if it is no source."""
    path = Path(file).resolve()
    if path.parent == _ROOT and path.stem in icap.ROOT_MODULES:
        return path.name if path.name in _ROOT_FILES else ""
    if path.is_relative_to(_PACKAGE):
        is_on_demand = module == "icap.attention" or module.startswith("icap.tools")
        return "" if is_on_demand else path.relative_to(_PACKAGE.parent).as_posix()
    # A library may lie under one of the folders too, but it is imported from a folder of its own.
    depth = module.count(".") + (path.stem == "__init__")
    if not {*path.parents[depth : depth + 1]} & {*folders}:
        return ""
    name = path.relative_to(next(filter(path.is_relative_to, folders))).as_posix()
    return f"./{name}" if is_ours(name) else name  # It may be a user's own data.py.


def _loaded() -> dict[str, ModuleType]:
    """Return the loaded modules that are source."""
    folders = _folders()
    files = {key: (module, _file_of(module)) for key, module in list(sys.modules.items())}
    named = {_name_of(key, file, folders): module for key, (module, file) in files.items() if file}
    return {name: module for name, module in named.items() if name}


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""


def current() -> dict[str, str]:
    """Return the text of each file of the source."""
    paths = {name: _ROOT / name for name in _ROOT_FILES}
    paths |= {name: Path(_file_of(module)) for name, module in _loaded().items()}
    return {name: _read(paths[name]) for name in sorted(paths)}


def on_disk(names: Iterable[str]) -> Checksums:
    """Hash files that need not be loaded."""
    folders = (*_folders(), _PACKAGE.parent)
    texts = {name: [_read(folder / name) for folder in folders] for name in names}
    return {name: checksum(next(filter(None, texts[name]), "")) for name in texts}


def require_fresh() -> None:
    """Refuse to run code whose file has been edited since Python imported it, as in a notebook."""
    for name, module in _loaded().items():
        is_script = module is sys.modules.get("__main__")  # `%run` reads a script anew each time.
        if not is_script and checksum(_text_at_import(module)) != checksum(
            _read(Path(_file_of(module)))
        ):
            raise UserError(
                f"{name} changed after Python imported it, so the edit would not run. Restart "
                "Python, or the notebook's kernel."
            )


@cache
def _text_at_import(module: ModuleType) -> str:
    """Read a module's file when we first see it loaded. The text is empty if that is too late.

    Python caches a module's bytecode as it imports it, so a later edit shows in the files' times.
    """
    path = Path(_file_of(module))
    cached = Path(cache_from_source(str(path)))
    is_late = cached.exists() and icap.STARTED < path.stat().st_mtime > cached.stat().st_mtime
    return "" if is_late else _read(path)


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
    except (SyntaxError, ValueError):  # A file may be in the middle of an edit.
        code = text
    return hashlib.sha256(ascii(code).encode()).hexdigest()[:12]


def checksums() -> Checksums:
    return {name: checksum(text) for name, text in current().items()}


def differing(ours: Checksums, theirs: Checksums) -> list[str]:
    """Name the files that were changed, added or dropped, or else say that the release differs."""
    names = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))
    return [EARLIER] if EARLIER in names else names


for _module in _loaded().values():
    _text_at_import(_module)
