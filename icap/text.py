"""Plain text: checking what comes in, cutting up what a model writes, and tables."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TypeVar

from icap.errors import UserError

JOINER = "; "  # It stands between the facts of a single pass, and after a citation.
_MOST_CHARACTERS = 50_000  # No model here reads a longer text, and tokenising it takes time.
_Item = TypeVar("_Item")


def listed(items: Iterable[_Item], what: str) -> list[_Item]:
    """Return the items as a list. A string is refused, as it would be read letter by letter."""
    if isinstance(items, str):
        raise UserError(f"{what} must be a list, not a string. Write [{items[:40]!r}] for one.")
    return list(items)


def chunks(items: Sequence[_Item], size: int) -> list[list[_Item]]:
    return [list(items[i : i + size]) for i in range(0, len(items), size)]


def tidy(text: str) -> str:
    """Give the text single spaces and one Unicode form."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def clean_text(value: object, what: str, origin: str) -> str:
    """Tidy a user's text, or refuse it. `what` and `origin` name the text in the message."""
    if not isinstance(value, str):
        raise UserError(f"{origin}: {what} must be text or a number")
    if len(value) > _MOST_CHARACTERS:
        raise UserError(f"{origin}: {what} is too long: over {_MOST_CHARACTERS:,} characters")
    if re.search(r"[\ud800-\udfff]", value):
        raise UserError(f"{origin}: {what} has half of a \\u surrogate pair, which is not text")
    if not value.strip():
        raise UserError(f"{origin}: {what} is empty")
    return tidy(value)


def split_chains(texts: list[str], taught: Iterable[str]) -> list[list[str]]:
    """Cut each text of a single pass into its facts, at every "; ".

    A name can contain "; " too. If a taught fact has "Love; Actually", no text is cut between
    those two words.
    """

    def seams(parts: list[str]) -> list[tuple[str, str]]:
        return [(a.split(" ")[-1], b.split(" ")[0]) for a, b in pairwise(parts)]

    inside = {seam for fact in taught if JOINER in fact for seam in seams(fact.split(JOINER))}
    chains = []
    for parts in (text.split(JOINER) for text in texts):
        chain = parts[:1]
        for seam, part in zip(seams(parts), parts[1:], strict=True):
            chain.append(chain.pop() + JOINER + part if seam in inside else part)
        chains.append(chain)
    return chains


def markdown(lines: list[list[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    padded = [
        [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]
        for first, *rest in [lines[0], rule, *lines[1:]]
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)
