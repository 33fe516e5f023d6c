"""Citing: before it chooses between two names, the reader says what decides.

For "Which film came out first?", the reader learns to write "13 January 1880; Shackles Of Gold".
"""

from collections.abc import Sequence
from difflib import get_close_matches

from data import Context, Example, Pair
from icap.single_pass import JOINER
from prompter import Method


def citation_of(example: Example) -> str:
    """Follow the facts from the answer to their end, as in film -> director -> date of birth.

    The result is empty unless the answer is one of the names that the chain starts from.
    """
    answer = example.answer
    objects = {subject.lower(): object_ for subject, _, object_ in example.triples}
    if answer.lower() not in objects or answer in objects.values():
        return ""
    end = objects.pop(answer.lower())
    later = [subject for subject in objects if subject not in example.question.lower()]
    # The match is fuzzy, because two facts may spell the same name differently.
    while True:
        matches = get_close_matches(end.lower(), later, 1, 0.5)
        if not matches:
            return "" if JOINER in end else end
        later.remove(matches[0])
        end = objects[matches[0]]


def cited(pairs: Sequence[Pair], examples: list[Example]) -> list[Pair]:
    """Put each example's citation before its answer."""
    changed = []
    for pair, example in zip(pairs, examples, strict=False):
        # The answer "A; B" cites "A" if it has nothing else to cite, so that it is read back whole.
        first, joiner, _ = pair.target.partition(JOINER)
        citation = citation_of(example) or (first if joiner else "")
        changed.append(pair._replace(target=citation + JOINER + pair.target) if citation else pair)
    return changed


def cite(reader: Method, contexts: list[Context], limit: int) -> list[tuple[str, str]]:
    """For each context, return the reader's citation, which may be empty, and its answer."""
    readings = []
    for text, _ in reader.say(contexts, 2 * limit):
        first, joiner, rest = text.partition(JOINER)
        readings.append((first, rest) if joiner else ("", first))
    return readings


def answer_after_citing(
    reader: Method, contexts: list[Context], limit: int
) -> list[tuple[str, float]]:
    """This is `reader.say` with the citations left out."""
    return [(answer, 0.0) for _, answer in cite(reader, contexts, limit)]
