"""Cutting the text of a single pass into the facts of a chain."""

from collections.abc import Iterable
from itertools import pairwise

JOINER = "; "  # It stands between the facts of a single pass, and after a citation.


def _seams(parts: list[str]) -> list[tuple[str, str]]:
    """Return the two words around each cut."""
    return [(left.split(" ")[-1], right.split(" ")[0]) for left, right in pairwise(parts)]


def split_chains(texts: list[str], taught: Iterable[str]) -> list[list[str]]:
    """Cut each text into its facts, at every "; ".

    A name can contain "; " too. If a taught fact has "Love; Actually", no text is cut between
    those two words.
    """
    inside = {seam for fact in taught if JOINER in fact for seam in _seams(fact.split(JOINER))}
    chains = []
    for text in texts:
        parts = text.split(JOINER)
        chain = parts[:1]
        for seam, part in zip(_seams(parts), parts[1:], strict=True):
            if seam in inside:
                chain[-1] += JOINER + part
            else:
                chain.append(part)
        chains.append(chain)
    return chains
