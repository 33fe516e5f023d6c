"""Mending a typed question, so that the models read it as they read the dataset's."""

from collections import Counter
from collections.abc import Iterable
from functools import partial

import regex

from icap.tokenizer import TOKEN

_LONGEST_NAME = 25  # words and signs
_MARKS = "?？.。!！…"
_LIST_MARKER = r"^(?:\(?\d{1,4}[.):]|[-*•–—]|Q\d*[.:])\s+"
_QUOTED = rf"""(?:"([^"]+)"|'(.+)'|[“„«‘「](.+)[”“»’」])[{_MARKS}, ]*"""


def _only_spellings(texts: Iterable[str]) -> dict[str, str]:
    """Map each text's lower case to the text, unless several texts have that lower case."""
    spellings: dict[str, set[str]] = {}
    for text in texts:
        spellings.setdefault(text.lower(), set()).add(text)
    return {lower: min(forms) for lower, forms in spellings.items() if len(forms) == 1}


class Speller:
    """Turns "1. what is the capital of france??" into "What is the capital of France?".

    A word that the dataset has, in the letter case in which it was typed, is left as it is.
    """

    def __init__(self, questions: list[str], names: list[str], whole_words: bool) -> None:
        self._questions = set(questions)
        self._whole_words = whole_words
        self._names = _only_spellings(names)
        self._known = {word.strip() for word in regex.findall(TOKEN, " ".join(questions + names))}
        self._words = _only_spellings(self._known)
        ends = Counter(question[-1] if question[-1] in _MARKS else "" for question in questions)
        self._mark = ends.most_common(1)[0][0]
        self._capital = sum(question[0].isupper() for question in questions) > len(questions) / 2

    def __call__(self, typed: str) -> str:
        question = typed
        unlisted = partial(regex.sub, _LIST_MARKER, "")
        for unwrap in (unlisted, self._unquoted, unlisted, self._mended):
            if question not in self._questions:  # A question of the dataset is never changed.
                question = unwrap(question) or question
        return question

    def _unquoted(self, question: str) -> str:
        match = regex.fullmatch(_QUOTED, question)
        return match[match.lastindex or 0].strip() if match else question

    def _mended(self, question: str) -> str:
        # Each piece is a word or a sign, with the space before it.
        spelt = ""
        pieces = regex.findall(TOKEN, question.lower() if question.isupper() else question)
        while "".join(pieces).strip(_MARKS + " "):  # A mark that ends a name goes with the name.
            count, text = self._name(pieces) or (1, self._word(pieces[0].strip(), not spelt))
            spelt += f" {text}" if pieces[0].startswith(" ") else text
            del pieces[:count]
        return spelt + self._mark if spelt else ""

    def _name(self, pieces: list[str]) -> tuple[int, str] | None:
        """If the pieces start with a known name, return the longest, and how many pieces it has."""
        for count in range(min(len(pieces), _LONGEST_NAME), 0, -1):
            typed = "".join(pieces[:count]).strip()
            name = self._names.get(typed.lower())
            if name:
                # With a film called "The Director", "the director" still means the relation.
                known = all(piece.strip() in self._known for piece in pieces[:count])
                return count, typed if known else name
        return None

    def _word(self, word: str, first: bool) -> str:
        if first and self._capital and word.islower():
            readable = word.capitalize() in self._known or not self._whole_words
            word = word.capitalize() if readable else word
        # A tokenizer that can spell any word needs no more help.
        if word in self._known or not self._whole_words:
            return word
        return word.lower() if word.lower() in self._known else self._words.get(word.lower(), word)
