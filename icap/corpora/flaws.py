"""What is amiss in a dataset that can still be used: leaks, repeats, and names that look alike."""

import unicodedata
from collections.abc import Iterable
from difflib import ndiff
from pathlib import Path

from data import Example
from icap.text import look

_LEARNT_ON = {"test": "training or valid", "valid": "training"}


def _plain(text: str) -> str:
    """Return a key that is equal for two texts, however they are typed."""
    return look(text).casefold().strip(" ?.!？。")


def _place(example: Example) -> str:
    """Name the file and the line. The folders stay out, as a report may be shared."""
    return Path(example.origin).name


def flaws(split: str, examples: list[Example], learnt_on: Iterable[str]) -> list[str]:
    """Say what distorts the scores of a split. `learnt_on` holds the earlier splits' questions."""
    known = set(map(_plain, learnt_on))
    firsts: dict[str, Example] = {}
    leaked, repeated, contradicted = [], [], []
    for example in examples:
        question = _plain(example.question)
        if question in known:
            leaked.append(_place(example))
        if question in firsts:
            first = firsts[question]
            both = f"{_place(example)}, after {_place(first)}"
            repeated.append(both)
            if _answers(example).isdisjoint(_answers(first)):
                contradicted.append(both)
        firsts.setdefault(question, example)

    troubles = {
        f"also stand in {_LEARNT_ON.get(split)}, which flatters the scores": leaked,
        "repeat an earlier one, so they weigh more and the intervals are too narrow": repeated,
        "repeat an earlier one with a different answer, so one of the two must fail": contradicted,
    }
    return [
        f"Some {split} questions {trouble} ({len(places)} in all; the first: {places[0]})."
        for trouble, places in troubles.items()
        if places
    ]


def _answers(example: Example) -> set[str]:
    return set(map(_plain, (example.answer, *example.aliases)))


def twins(examples: list[Example]) -> list[str]:
    """Say if some names look the same but are spelt differently, and show the first two."""
    by_look: dict[str, dict[str, Example]] = {}
    for example in examples:
        for subject, _, object_ in example.triples:
            for name in (subject, object_):
                by_look.setdefault(look(name), {}).setdefault(name, example)
    groups = [spellings for spellings in by_look.values() if len(spellings) > 1]
    if not groups:
        return []
    one, other, *_ = groups[0]
    places = " and ".join(f"{name} ({_place(groups[0][name])})" for name in (one, other))
    differing = dict.fromkeys(line[2] for line in ndiff(one, other) if line[0] in "+-")
    characters = ", ".join(f"U+{ord(c):04X} {unicodedata.name(c, '')}" for c in differing)
    return [
        f"Names that look the same stay apart ({len(groups)} in all). The first are {places}, "
        f"which differ in {characters}."
    ]
