"""Keeping a run's folder to one command at a time."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from icap.errors import UserError
from icap.files import NO_LOCKS

# File managers leave these, and so does a command that was killed as it began.
_LITTER = r"(?i)\.ds_store|\._|\.directory|thumbs\.db|desktop\.ini|.*\.lock$|run\.json.*\.partial"


def record_in(folder: Path) -> bytes:
    """Read a folder's run.json, if it has one. Refuse a folder that holds something else."""
    if (folder / "run.json").exists():
        return (folder / "run.json").read_bytes()
    if any(not re.match(_LITTER, child.name) for child in folder.glob("*")):
        raise UserError(f"{folder} holds other files and is not a run. Choose another --out.")
    return b""


@contextmanager
def locked(folder: Path, record: bytes) -> Iterator[None]:
    """Keep other processes out of the folder, whose run.json must still be `record`."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = _acquire(folder)
    except Timeout as error:
        remedy = f"If none is, delete {error.lock_file}."
        raise UserError(f"another process is training here. {remedy}") from None
    try:
        if record_in(folder) != record:
            raise UserError(f"another process has just written to {folder}. Try again.")
        yield
    finally:
        # A leftover file would count as held where flock is missing. Other locks delete their own.
        if sys.platform != "win32" and not isinstance(lock, SoftFileLock):
            Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


def _acquire(folder: Path) -> BaseFileLock:
    path = folder / ".training.lock"
    lock: BaseFileLock = FileLock(path, timeout=0)
    try:
        lock.acquire()
    except (OSError, NotImplementedError) as error:  # An older filelock raises the second.
        if isinstance(error, OSError) and error.errno not in NO_LOCKS:
            raise
        # This file system has no locks, so a file that only one process can create stands in.
        path.unlink(missing_ok=True)
        lock = SoftFileLock(folder / ".training.soft.lock", timeout=0)
        lock.acquire()
    return lock
