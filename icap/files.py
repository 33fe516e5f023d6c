"""Text and JSON files. A failed read names the line at fault, and a write is all or nothing."""

import gzip
import json
import os
import re
import secrets
import stat
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from icap.errors import UserError


def read_text(path: Path) -> str:
    opener: Any = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            return file.read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise UserError(f"{path} is cut short, damaged or not a gzip file") from None


def read_lines(path: Path) -> dict[str, str]:
    """Return the lines that are not blank, each under its place ("FILE, line N")."""
    numbered = enumerate(read_text(path).split("\n"), 1)
    lines = {f"{path}, line {n}": line for n, line in numbered if line.strip()}
    if not lines:
        raise UserError(f"{path} is empty")
    return lines


def parse_json(text: str, path: Path, line: int = 1, numbers: type | None = None) -> Any:
    try:
        return json.loads(text, parse_int=numbers, parse_float=numbers)
    except json.JSONDecodeError as error:
        where = f"{path}, line {line + error.lineno - 1}"
        raise UserError(f"{where}: bad JSON at column {error.colno}: {error.msg}") from None
    except (RecursionError, ValueError):
        cause = "it is nested too deep, or a number is too long"
        raise UserError(f"{path}, line {line}: bad JSON: {cause}") from None


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def read_rows(path: Path, *keys: str) -> list[tuple[str, dict[str, Any]]]:
    """Read JSON Lines or a JSON array of records that have these keys, each with its place.

    Keys are lower-cased, and numbers stay as text.
    """
    text = read_text(path)
    if re.match(r'\s*{\s*(\n|"[^"]*"\s*:\s*[\[{]\s*\n)', text):  # The object spans lines.
        names = ", ".join(list(parse_json(text, path))[:12])
        raise UserError(f"{path} is one JSON object, with the keys {names}, not a list of records")
    if text.lstrip().startswith("["):
        records = enumerate(parse_json(text, path, numbers=str), 1)
        rows = [(f"{path}, record {number}", record) for number, record in records]
    else:
        lines = ((n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip())
        rows = [(f"{path}, line {n}", parse_json(line, path, n, str)) for n, line in lines]
    return [(origin, _record(origin, record, keys)) for origin, record in rows]


def _record(origin: str, record: object, keys: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise UserError(f"{origin}: each record must be one JSON object")
    lowered: dict[str, Any] = {}
    for key, value in record.items():
        if lowered.setdefault(key.strip().lower(), value) not in [value]:
            raise UserError(f'{origin}: the key "{key}" comes twice, in different letter case')
    missing = [key for key in keys if key not in lowered]
    if missing:
        layouts = f"It has {', '.join(list(lowered)[:12])}, but it needs {', '.join(keys)}."
        raise UserError(f'{origin}: the key "{missing[0]}" is missing from the record. {layouts}')
    return lowered


def stems(folder: Path, suffix: str = "") -> list[str]:
    """List the files' names without the suffix. Strays such as `icap (1).pt` are skipped."""
    names = (path.name.removesuffix(suffix) for path in folder.glob(f"*{suffix}"))
    return sorted(name for name in names if re.fullmatch(r"[\w-]+", name))


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It replaces `path` only once it is whole and on the disk.

    As with a plain write, a link stays a link and a file keeps its permissions.
    """
    if path.exists() and not path.is_file():
        raise UserError(f"cannot write {path}: it is a folder or a device. Name a file.")
    target = Path(os.path.realpath(path))
    # Each writer has a name of its own, because several may fetch the same file at once.
    partial = target.with_name(f"{target.name}.{secrets.token_hex(4)}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        mode = stat.S_IMODE((target if target.exists() else partial).stat().st_mode)
        _set_mode(partial, mode | stat.S_IWUSR)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        _set_mode(partial, mode)  # safetensors makes a new file, which only its owner can read.
        partial.replace(target)
    except (OSError, RuntimeError, SafetensorError) as error:  # Tensor writers raise these too.
        cause: BaseException = error
        while not isinstance(cause, OSError) and cause.__context__:  # torch.save wraps the cause.
            cause = cause.__context__
        raise UserError(f"could not write {path}: {cause}. Earlier files are intact.") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def _set_mode(path: Path, mode: int) -> None:
    if stat.S_IMODE(path.stat().st_mode) != mode:  # Some network drives refuse every chmod.
        with suppress(PermissionError):
            path.chmod(mode)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def json_lines(records: Iterable[object]) -> str:
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write_records(path: Path, records: Iterable[object]) -> None:
    write_text(path, json_lines(records))
