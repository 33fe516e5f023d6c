"""Text and JSON files: reads that name the line at fault, and writes that are all or nothing."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from errors import UserError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None


def parse_json(text: str, path: Path, line: int = 1, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        where = f"{path}, line {line + error.lineno - 1}"
        raise UserError(f"{where}: bad JSON at column {error.colno}: {error.msg}") from None


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def read_records(path: Path, **options: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of a JSON Lines file, after its place ("FILE, line N")."""
    # Not splitlines(), which also splits at characters that a JSON string may hold.
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            record = parse_json(line.strip(), path, number, **options)
            if not isinstance(record, dict):
                raise UserError(f"{path}, line {number}: each line must be one JSON object")
            yield f"{path}, line {number}", record


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It replaces `path` only once it is whole and on the disk."""
    partial = path.with_name(path.name + ".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError, SafetensorError) as error:  # the last two: tensor writers
        cause: BaseException = error
        while not isinstance(cause, OSError) and cause.__context__:  # torch.save buries it
            cause = cause.__context__
        raise UserError(
            f"could not write {path}: {cause}. If the disk is full, free "
            "some space and run the command again. Earlier files are intact."
        ) from None
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def write_records(path: Path, records: Iterable[object]) -> None:
    write_text(path, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
