"""Failures that a user can mend: one message with the cause and the remedy, no traceback."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    pass


@contextmanager
def explained(interrupted: str = "Interrupted.") -> Iterator[None]:
    """Wrap a command's main function. Any other exception is a bug and keeps its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # names in any script, on any console
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except KeyboardInterrupt:
        print(f"\n{interrupted}", file=sys.stderr)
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
