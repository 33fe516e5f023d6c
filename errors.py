"""Errors that a user can mend. Each gives its cause and its remedy, with no traceback."""

import argparse
import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class UserError(Exception):
    pass


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot give orders to the terminal."""
    controls = r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
    return re.sub(controls, lambda found: ascii(found[0])[1:-1], text)


def tell(message: str) -> None:
    """Print on stderr, from the first process only. Work goes on if nobody is reading."""
    if os.environ.get("RANK", "0") == "0":
        with suppress(BrokenPipeError):
            print(printable(message), file=sys.stderr)


def warn(message: str) -> None:
    tell(f"warning: {message}")


def warn_if_given(
    parser: argparse.ArgumentParser, args: argparse.Namespace, why: str, *flags: str
) -> None:
    for flag in flags:
        if getattr(args, name := flag.replace("-", "_")) != parser.get_default(name):
            warn(f"--{flag} has no effect: {why}")


def download_remedy(error: BaseException | None, usual: str) -> str:
    """Return the remedy for a bad certificate or for too many requests, or else the usual one."""
    while error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return (
                "The server's certificate could not be verified. Behind a proxy, set SSL_CERT_FILE "
                "and REQUESTS_CA_BUNDLE to its certificate. On a Mac, run Python's "
                "Install Certificates.command."
            )
        status = getattr(getattr(error, "response", None), "status_code", None)
        if 429 in (status, getattr(error, "code", None)):
            return (
                "The server has had too many requests from this address. Wait a few minutes. "
                "For a model, you can also set HF_TOKEN, or share one downloaded folder."
            )
        error = error.__cause__ or error.__context__
    return usual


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
    except (UserError, OSError) as error:
        sys.exit(printable(f"error: {error}"))
    except (MemoryError, RuntimeError) as error:
        # CUDA and MPS say the first, the CPU's allocator says the second.
        signs = ("out of memory", "can't allocate memory")
        if isinstance(error, RuntimeError) and not any(sign in str(error) for sign in signs):
            raise
        sys.exit(f"error: out of memory. {out_of_memory}")
