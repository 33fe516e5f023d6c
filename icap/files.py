"""Users' files and their text. A failed read names its line, and a write is all or nothing."""

import gzip
import json
import os
import re
import shutil
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import regex

from icap.errors import UserError

Record = dict[str, Any]
MOST_CHARACTERS = 50_000  # No model here reads a longer text, and tokenising it takes time.
# Joiners and variation selectors show nothing themselves, but they shape Persian, Hindi and emoji.
_SHAPING = r"[\p{Join_Control}\p{Variation_Selector}]"
_INVISIBLE = regex.compile(rf"(?!{_SHAPING})\p{{Default_Ignorable_Code_Point}}")


def read_text(path: Path) -> str:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise UserError(f"{path} is cut short, damaged or not a gzip file") from None
    if b"\0" in content and content[:2] not in (b"\xff\xfe", b"\xfe\xff"):  # UTF-16 starts so.
        raise UserError(f"{path} has NUL bytes, so it is not text. Export it as CSV or JSON Lines.")
    try:
        return re.sub("\r\n?", "\n", content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8.") from None


def read_lines(path: Path) -> dict[str, str]:
    """Return the lines that are not blank, each under its place ("FILE, line N")."""
    numbered = enumerate(read_text(path).split("\n"), 1)
    return {f"{path}, line {number}": line for number, line in numbered if line.strip()}


def parse_json(text: str, place: object, numbers: type | None = None) -> Any:
    try:
        return json.loads(text, parse_int=numbers, parse_float=numbers)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{place}: bad JSON: {error}") from None


def read_json(path: Path, default: object = None) -> Any:
    """With a default, the file may be missing."""
    return parse_json(read_text(path), path) if default is None or path.exists() else default


def read_records(path: Path, *keys: str) -> dict[str, Record]:
    """Read JSON Lines or a JSON array. Each record stands under its place, and has these keys.

    Keys are lower-cased, and numbers stay as text.
    """
    lines = read_lines(path)
    if next(iter(lines.values()), "").lstrip().startswith("["):
        array = parse_json(read_text(path), path, numbers=str)
        records = {f"{path}, record {number}": record for number, record in enumerate(array, 1)}
    else:
        records = {place: parse_json(line, place, numbers=str) for place, line in lines.items()}
    for place, record in records.items():
        if not isinstance(record, dict):
            raise UserError(f"{place}: each record must be one JSON object")
        lowered = records[place] = {key.strip().lower(): value for key, value in record.items()}
        if len(lowered) < len(record):
            raise UserError(f"{place}: a key comes twice, in different letter case")
        if not lowered.keys() >= {*keys}:
            raise UserError(f"{place} has {', '.join(lowered)}, but it needs {', '.join(keys)}")
    return records


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It replaces `path` only once it is whole and on the disk."""
    target = path.resolve()  # As with a plain write, a link stays a link.
    partial = target.with_name(f"{target.name}.{os.getpid()}.partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    except (OSError, RuntimeError) as error:  # torch.save wraps the cause in a RuntimeError.
        cause: BaseException = error
        while cause.__context__:
            cause = cause.__context__
        raise UserError(f"could not write {path}: {cause}. Earlier files are intact.") from None
    finally:
        partial.unlink(missing_ok=True)


def write(path: Path, content: str | bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, value: object) -> None:
    write(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def json_lines(records: Iterable[object]) -> str:
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def tidy(text: str) -> str:
    """Give the text single spaces and one Unicode form, and drop characters that show nothing."""
    visible = text if text.isascii() else _INVISIBLE.sub("", text)
    return " ".join(unicodedata.normalize("NFC", visible).split())


def clean_text(value: object, what: str, place: str) -> str:
    """Tidy a user's text, or refuse it. `what` and `place` name the text in the message."""
    if not isinstance(value, str) or re.search(r"[\ud800-\udfff]", value):
        raise UserError(f"{place}: {what} must be text or a number")
    if len(value) > MOST_CHARACTERS:
        raise UserError(f"{place}: {what} is too long: over {MOST_CHARACTERS:,} characters")
    text = tidy(value)
    if not text:
        raise UserError(f"{place}: {what} is empty")
    return text
