"""Keeping a run's folder to one command at a time."""

import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, SoftFileLock, Timeout

from icap.errors import UserError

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
    with ExitStack() as held:
        try:
            _acquire(folder, held)
        except Timeout as error:
            remedy = f"If none is, delete {error.lock_file}."
            raise UserError(f"another process is training here. {remedy}") from None
        if record_in(folder) != record:
            raise UserError(f"another process has just written to {folder}. Try again.")
        yield


def _acquire(folder: Path, held: ExitStack) -> None:
    """Take one kind of lock, and make sure that nobody holds the other.

    The system's lock is better, because it ends with its process. Where there is none, a marker
    file stands in. Of two machines that share a folder, one may have locks and the other not.
    """
    path = folder / ".training.lock"
    marker = SoftFileLock(folder / ".training.soft.lock", timeout=0.2)
    if _has_locks(folder):
        held.enter_context(FileLock(path, timeout=0))
        if sys.platform != "win32":  # There the lock deletes its file itself.
            held.callback(path.unlink, missing_ok=True)
        marker.acquire()
        marker.release()
    else:
        held.enter_context(marker)
        if path.exists():
            raise Timeout(str(path))


def _has_locks(folder: Path) -> bool:
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.NamedTemporaryFile(dir=folder, suffix=".lock") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True
