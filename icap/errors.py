"""Errors that a user can mend. Each gives its cause and its remedy, with no traceback."""

import io
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

Item = TypeVar("Item")
# Job scripts often export RANK or WORLD_SIZE for other programs, so they count only under torchrun.
TORCHRUN = dict(os.environ) if "TORCHELASTIC_RUN_ID" in os.environ else {}
OUT_OF_MEMORY = r"(?i)out of memory|can(no|')t allocate memory|bad_alloc|MemoryError"


class UserError(Exception):
    pass


def listed(items: Iterable[Item], what: str) -> list[Item]:
    """Return the items as a list. A string is refused, as it would be read letter by letter."""
    if isinstance(items, str):
        raise UserError(f"{what} must be a list, not a string. Write [{items[:40]!r}] for one.")
    return list(items)


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot give orders to the terminal."""
    controls = r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
    return re.sub(controls, lambda match: ascii(match[0])[1:-1], text)


def tell(message: str) -> None:
    """Print on stderr, from the first process only. Work goes on if nobody is reading."""
    if TORCHRUN.get("RANK", "0") == "0":
        with suppress(OSError):
            print(printable(message), file=sys.stderr)


def warn(message: str) -> None:
    tell(f"warning: {message}")


@contextmanager
def explained(interrupted: str = "Interrupted.") -> Iterator[None]:
    """Wrap a command's main function. Any other exception is a bug and keeps its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every console can show every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except KeyboardInterrupt:
        tell(f"\n{interrupted}")
        sys.exit(130)
    except (UserError, OSError) as error:
        sys.exit(printable(f"error: {error}"))
    except (RuntimeError, MemoryError) as error:
        if re.search(OUT_OF_MEMORY, repr(error)):
            sys.exit("error: out of memory. In training, go on with a smaller --micro-batch.")
        raise
