"""Errors that a user can mend. Each gives its cause and its remedy, with no traceback."""

import argparse
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class UserError(Exception):
    pass


def tell(message: str) -> None:
    """Print on stderr, from the first process only. Work goes on if nobody is reading."""
    if os.environ.get("RANK", "0") == "0":
        with suppress(BrokenPipeError):
            print(message, file=sys.stderr)


def warn(message: str) -> None:
    tell(f"warning: {message}")


def warn_if_given(
    parser: argparse.ArgumentParser, args: argparse.Namespace, why: str, *flags: str
) -> None:
    for flag in flags:
        if getattr(args, name := flag.replace("-", "_")) != parser.get_default(name):
            warn(f"--{flag} has no effect: {why}")


@contextmanager
def explained(interrupted: str = "Interrupted.") -> Iterator[None]:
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
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        # CUDA and MPS say the first, the CPU's allocator says the second.
        signs = ("out of memory", "can't allocate memory")
        if isinstance(error, RuntimeError) and not any(sign in str(error) for sign in signs):
            raise
        sys.exit(
            "error: out of memory. Run the command again with a smaller --micro-batch: "
            "the total batch stays the same, and training goes on from the last checkpoint."
        )
