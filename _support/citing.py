"""Citing, which is ours: before it chooses between two names, the reader says what decides.

For "Which film came out first?", the reader learns to write "13 January 1880; Shackles Of Gold".
"""

from collections.abc import Sequence
from difflib import get_close_matches

from _support.text import JOINER


def find_citation(question: str, triples: Sequence[tuple[str, str, str]], answer: str) -> str:
    """Follow the facts from the answer to their end, as in film -> director -> date of birth.

    The result is empty unless the answer is one of the names that the chain starts from.
    """
    objects = {subject.lower(): object_ for subject, _, object_ in triples}
    if answer.lower() not in objects or answer in objects.values():
        return ""
    end = objects.pop(answer.lower())
    later = [subject for subject in objects if subject not in question.lower()]
    # The match is fuzzy, because two facts may spell the same name differently.
    while found := get_close_matches(end.lower(), later, 1, 0.5):
        later.remove(found[0])
        end = objects[found[0]]
    return "" if JOINER in end else end


def with_citation(citation: str, answer: str) -> str:
    """Return the reader's target. The answer "A; B" cites "A", so that it is read back whole."""
    if not citation and JOINER in answer:
        citation = answer.partition(JOINER)[0]
    return citation + JOINER + answer if citation else answer


def split_citation(text: str) -> tuple[str, str]:
    """Undo `with_citation`. Return the citation, which may be empty, and the answer."""
    citation, joiner, answer = text.partition(JOINER)
    return (citation, answer) if joiner else ("", text)
