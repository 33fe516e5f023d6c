"""The source of a run: our files that can change a result, and the user's own modules."""

import difflib
import hashlib
import re
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import data
import icap

Texts = dict[str, str]  # each file's text, under a name such as "icap/settings.py"
Checksums = dict[str, str]
ENHANCING = ("icap/extras/enhancing.py", "icap/extras/phrases.py")  # Only enhancement uses these.

_PACKAGE = Path(icap.__file__).resolve().parent
_ROOT = Path(data.__file__).resolve().parent
# These only show results or convert data. A run has checksums of the data itself.
_NO_RESULTS = r"convert\.py|icap/report/.*|icap/corpora/(tables/.*|triples\.py|published\.py)"
_LIBRARIES = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")]
_GENERATED = ("_remote_module", "sitecustomize", "usercustomize")  # torch and Python add these.
_MOST_NAMED = 5
_IMPORT_IN_A_FUNCTION = r"(?m)^[ \t]+(?:from|import) (\w+)"


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")


def _python_files(folder: Path) -> dict[Path, str]:
    """Name a package's files, as in "icap/rows.py". Strays such as `._rows.py` are left out."""
    names = {path: path.relative_to(folder.parent).as_posix() for path in folder.rglob("*.py")}
    return {path: name for path, name in names.items() if re.fullmatch(r"[\w/]+\.py", name)}


_OUR_FILES = _python_files(_PACKAGE) | {_ROOT / f"{n}.py": f"{n}.py" for n in icap.ROOT_MODULES}
# The files are read on import, so an edit during a training is not taken for the running code.
OURS: Texts = {
    name: _read(path) for path, name in _OUR_FILES.items() if not re.fullmatch(_NO_RESULTS, name)
}


def current() -> Texts:
    """Return the source of the command that is running."""
    texts = dict(OURS)
    for name, module in list(sys.modules.items()):
        package = sys.modules.get(name.partition(".")[0])
        file = _file_of(module)
        if name.startswith(_GENERATED) or not _is_the_users(file):
            continue
        if not _is_a_library(_file_of(package)):  # A library may generate modules elsewhere.
            texts[_file_name(name, Path(file))] = _read(Path(file))

    # A module that a function imports may not be loaded yet, but it will be.
    unread = list(texts.values())
    while unread:
        for name in re.findall(_IMPORT_IN_A_FUNCTION, unread.pop()):
            for path, file_name in _files_behind(name).items():
                if file_name not in texts and _is_the_users(str(path)):
                    texts[file_name] = _read(path)
                    unread.append(texts[file_name])
    return dict(sorted(texts.items()))


def _file_of(module: object) -> str:
    """Return a module's file, or "". `getattr` would make a lazy module load itself."""
    return getattr(module, "__dict__", {}).get("__file__") or ""


def _is_a_library(file: str) -> bool:
    is_installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
    return bool(is_installed) or any(map(Path(file).is_relative_to, _LIBRARIES))


def _is_the_users(file: str) -> bool:
    if not file.endswith(".py") or _is_a_library(file):
        return False
    path = Path(file).resolve()
    return path.is_file() and path not in _OUR_FILES and not path.is_relative_to(_ROOT / "tests")


def _file_name(module: str, path: Path) -> str:
    """Name a file from its package down, so that the name is the same on every machine."""
    depth = module.count(".") + 1
    if path.name == "__init__.py":
        depth += 1
    return "/".join(path.parts[-depth:])


def _files_behind(name: str) -> dict[Path, str]:
    """Find the files that `import name` could load, without running any."""
    if name in sys.modules:
        folders = getattr(sys.modules[name], "__dict__", {}).get("__path__", [])
    else:
        spec = find_spec(name)
        if not spec:
            return {}
        if spec.submodule_search_locations is None:
            return {Path(spec.origin or ""): f"{name}.py"}
        folders = spec.submodule_search_locations
    files: dict[Path, str] = {}
    for folder in folders:
        if not _is_a_library(folder):
            files |= _python_files(Path(folder))
    return files


def checksums(texts: Texts) -> Checksums:
    """Hash each file. An installed copy, whose imports name the package, hashes the same."""
    hashes = {}
    for name, text in texts.items():
        plain = text.replace("from icap import ", "import ").replace("from icap.", "from ")
        hashes[name] = hashlib.sha256(plain.encode()).hexdigest()[:12]
    return hashes


def edited(before: Checksums, after: Checksums) -> list[str]:
    """Name the files that were changed, added or dropped. The oldest runs have no source at all."""
    if not before or not after:
        return []
    return sorted(name for name in before | after if before.get(name) != after.get(name))


def in_words(files: list[str]) -> str:
    """List files for a message. After an upgrade there are dozens."""
    if len(files) <= _MOST_NAMED:
        return ", ".join(files)
    return f"{', '.join(files[: _MOST_NAMED - 1])} and {len(files) - _MOST_NAMED + 1} other files"


def diff(name: str, before: Texts, after: Texts) -> list[str]:
    """Return the lines of a unified diff of one file."""
    old = before.get(name, "").splitlines()
    new = after.get(name, "").splitlines()
    return list(difflib.unified_diff(old, new, f"a/{name}", f"b/{name}", n=2, lineterm=""))
