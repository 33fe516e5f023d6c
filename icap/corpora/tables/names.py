"""The names in a table's facts: one spelling for each, and checks for what breaks a chain."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from data import Triple
from icap.errors import UserError, warn
from icap.text import look

_MAYBE_MISSING = r"(?i)[(<]?(n[./]?a\.?|null|none|nan|nat|nil|unknown|missing)[)>]?|[-–—?.]+"
# Brackets, quotes, list markers, language tags and data types, at either end of a name.
_CLOSERS = r"""[)\]}>"'”’.,; ]"""
_WRAPPING = rf"""^(\d+[.)] |[-*•] )?[(\[{{<"'“‘ ]*|(?<!{_CLOSERS}){_CLOSERS}*(@[\w-]+|\^\^\S+)?$"""
LineOf = dict[Triple, int]  # each fact, with the number of its first line


def warn_of_lines(path: Path, numbers: list[int], trouble: str) -> None:
    if numbers:
        shown = ", ".join(map(str, sorted({*numbers})[:20]))
        warn(f"{path}, line {shown}: {trouble} ({len(numbers):,} in all)")


def _commonest(texts: Iterable[str], key: Callable[[str], str]) -> dict[str, str]:
    """Map each text to the commonest of the texts that have the same key."""
    by_key: dict[str, str] = {}
    return {text: by_key.setdefault(key(text), text) for text, _ in Counter(texts).most_common()}


def with_one_spelling(path: Path, line_of: LineOf) -> LineOf:
    """Merge names that look the same, and relations that differ only in letter case too.

    Names keep their letter case, because it may tell two apart.
    """
    name = _commonest((name for fact in line_of for name in (fact.subject, fact.object)), look)
    relation = _commonest(
        (fact.relation for fact in line_of),
        lambda text: unicodedata.normalize("NFKC", look(text)).lower(),
    )
    merged: LineOf = {}
    respelt = []
    for fact, number in line_of.items():
        usual = Triple(name[fact.subject], relation[fact.relation], name[fact.object])
        merged.setdefault(usual, number)
        if (usual.subject, usual.object) != (fact.subject, fact.object):
            respelt.append(number)
    warn_of_lines(path, respelt, "a name that looks like a commoner one is read as that one")
    return merged


def check(path: Path, line_of: LineOf, is_wide: bool) -> None:
    """Warn of facts that may not be meant as they are read."""

    def warn_of(facts: Iterable[Triple], trouble: str) -> None:
        warn_of_lines(path, [line_of[fact] for fact in facts], trouble)

    marks = (fact for fact in line_of if any(re.fullmatch(_MAYBE_MISSING, part) for part in fact))
    warn_of(marks, "a mark such as NA or - is read as a name. If it means none, empty the cell")
    if not is_wide:
        uses = Counter(part for fact in line_of for part in fact)
        lone = (fact for fact in line_of if all(uses[part] == 1 for part in fact))
        warn_of(
            lone, "a line that shares nothing with the others is read as a fact. Is it a header?"
        )
    first_spelling: dict[str, str] = {}
    cased = []
    for fact in line_of:
        for name in (fact.subject, fact.object):
            first_spelling.setdefault(name.lower(), name)
        if any(first_spelling[name.lower()] != name for name in (fact.subject, fact.object)):
            cased.append(fact)
    warn_of(cased, "names that differ only in letter case stay apart")

    # A chain goes on where an object is a subject too. These checks find what prevents that.
    subjects = {fact.subject for fact in line_of}
    bare_subjects = {re.sub(_WRAPPING, "", name) for name in subjects}
    ends = [fact for fact in line_of if fact.object not in subjects]
    wrapped = [fact for fact in ends if re.sub(_WRAPPING, "", fact.object) in bare_subjects]
    trouble = "no chain goes on, because names carry brackets, quotes, tags or list markers"
    if wrapped and len(ends) == len(line_of):
        raise UserError(f"{path}, line {line_of[wrapped[0]]}: {trouble}, as in {wrapped[0].object}")
    warn_of(wrapped, trouble)
    lists = [f for f in ends if subjects.intersection(re.split(r" ?[,;|/&] ?| and ", f.object))]
    headings = ", ".join(dict.fromkeys(fact.relation for fact in lists))
    warn_of(lists, f"a list of names under {headings} is read as one name. Give each a line")
