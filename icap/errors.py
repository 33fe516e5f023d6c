"""Errors that a user can mend. Each gives its cause and its remedy, with no traceback."""

import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from icap import torchrun


class UserError(Exception):
    pass


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot give orders to the terminal."""
    controls = r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
    return re.sub(controls, lambda match: ascii(match[0])[1:-1], text)


def tell(message: str) -> None:
    """Print on stderr, from the first process only. Work goes on if nobody is reading."""
    if torchrun.rank() == 0:
        with suppress(OSError):
            print(printable(message), file=sys.stderr)


def warn(message: str) -> None:
    tell(f"warning: {message}")


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA, MPS, the CPU's allocator and the system each have their own words for it."""
    signs = "out of memory|can't allocate memory|cannot allocate memory|bad_alloc"
    return isinstance(error, MemoryError) or bool(re.search(signs, str(error).lower()))


@contextmanager
def explained(
    interrupted: str = "Interrupted.", out_of_memory: str = "Close other programs."
) -> Iterator[None]:
    """Wrap a command's main function. Any other exception is a bug and keeps its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every console can show every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` causes this. Commands print last, so no work is lost.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        tell(f"\n{interrupted}")
        sys.exit(130)
    except Exception as error:
        if not isinstance(error, UserError) and is_out_of_memory(error):
            sys.exit(f"error: out of memory. {out_of_memory}")
        if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            cause = str(error).strip().partition("\n")[0]
            sys.exit(
                "error: --compile failed. It needs a C++ compiler, and on a GPU Triton too. Run "
                f"the command without that flag. torch says: {cause}"
            )
        if isinstance(error, UserError | OSError):
            sys.exit(printable(f"error: {error}"))
        raise
