"""Putting a typed question into the letter case and punctuation that a run was trained on."""

from collections.abc import Iterable

import regex

from tokenizer import WORD, Tokenizer

_LONGEST_NAME = 25  # words and signs


def _only_spellings(texts: Iterable[str]) -> dict[str, str]:
    """Map each text's lower case to the text, unless several texts have that lower case."""
    spellings: dict[str, set[str]] = {}
    for text in texts:
        spellings.setdefault(text.lower(), set()).add(text)
    return {lower: min(own) for lower, own in spellings.items() if len(own) == 1}


class Speller:
    """Turns "what is the capital of france" into "What is the capital of France?"."""

    def __init__(self, tokenizer: Tokenizer, names: Iterable[str], sample_question: str) -> None:
        self._mark = sample_question[-1] if sample_question[-1] in "?？" else ""
        self._names = _only_spellings(names)
        # A tokenizer that can spell any word has no vocabulary that would tell us the right case.
        vocabulary = tokenizer.backend.get_vocab() if tokenizer.has_whole_words else ()
        self._known = {word.strip() for word in vocabulary}
        self._words = _only_spellings(self._known)

    def __call__(self, question: str) -> str:
        # Each piece is a word or a sign, with the space before it.
        pieces = regex.findall(WORD, question.lower() if question.isupper() else question)
        spelt = ""
        while pieces:
            count, text = self._name(pieces) or (1, self._word(pieces[0].strip(), not spelt))
            spelt += " " * pieces[0].startswith(" ") + text
            del pieces[:count]
        return spelt if spelt[-1] in "?？.。!" else spelt + self._mark

    def _name(self, pieces: list[str]) -> tuple[int, str] | None:
        """If the pieces start with a known name, return the longest, and how many pieces it has."""
        for count in range(min(len(pieces), _LONGEST_NAME), 0, -1):
            typed = "".join(pieces[:count]).strip()
            if name := self._names.get(typed.lower()):
                # A name stays as it was typed if the model can read it so, as with "Red Two".
                if self._known:
                    readable = all(piece.strip() in self._known for piece in pieces[:count])
                else:
                    readable = not typed.islower()
                return count, typed if readable else name
        return None

    def _word(self, word: str, first: bool) -> str:
        if not self._known:
            return word.capitalize() if first and word.islower() else word
        choices = [word.capitalize()] * first + [word, word.lower()]
        known = next((choice for choice in choices if choice in self._known), word)
        return self._words.get(word.lower(), known)
