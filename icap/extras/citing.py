"""Citing: before it chooses between two names, the reader says what decides.

For "Which film came out first?", the reader learns to write "13 January 1880; Shackles Of Gold".
"""

from collections.abc import Sequence
from difflib import get_close_matches

from data import Context, Example, Pair
from icap.text import JOINER
from prompter import FineTuning


def citation_of(example: Example) -> str:
    """Follow the facts from the answer to their end, as in film -> director -> date of birth.

    The result is empty unless the answer is one of the names that the chain starts from.
    """
    question, answer = example.question, example.answer
    objects = {subject.lower(): object_ for subject, _, object_ in example.triples}
    if answer.lower() not in objects or answer in objects.values():
        return ""
    end = objects.pop(answer.lower())
    later = [subject for subject in objects if subject not in question.lower()]
    # The match is fuzzy, because two facts may spell the same name differently.
    while found := get_close_matches(end.lower(), later, 1, 0.5):
        later.remove(found[0])
        end = objects[found[0]]
    return "" if JOINER in end else end


def cited(pairs: Sequence[Pair], examples: list[Example]) -> list[Pair]:
    """Put each example's citation before its answer."""
    changed = []
    for pair, example in zip(pairs, examples, strict=False):
        # The answer "A; B" cites "A" if it has nothing else to cite, so that it is read back whole.
        first, joiner, _ = pair.target.partition(JOINER)
        citation = citation_of(example) or (first if joiner else "")
        changed.append(pair._replace(target=citation + JOINER + pair.target) if citation else pair)
    return changed


class CitingReader(FineTuning):
    """A reader that has learnt to cite. It says only the answer, unless it is asked to `cite`."""

    def cite(self, contexts: list[Context], limit: int) -> list[tuple[str, str]]:
        """For each context, return the citation, which may be empty, and the answer."""
        said = (text.partition(JOINER) for text, _ in super().say(contexts, 2 * limit))
        return [(first, rest) if joiner else ("", first) for first, joiner, rest in said]

    def say(self, contexts: list[Context], limit: int) -> list[tuple[str, float]]:
        return [(answer, 0.0) for _, answer in self.cite(contexts, limit)]
