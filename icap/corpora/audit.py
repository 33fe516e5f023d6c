"""Turning a table's cells into facts, and checking that they are what the user meant."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from data import Triple
from icap.corpora.tables import MOST_LINES, read_cells
from icap.errors import UserError, warn
from icap.text import clean_text

_SPREADSHEET_ERROR = r"#(N/A|NULL!|REF!|VALUE!|DIV/0!|NAME\?|NUM!)"
_MAYBE_MISSING = r"(?i)[(<]?(n[./]?a\.?|null|none|nan|nat|nil|unknown|missing)[)>]?|\\N|[-–—?.]+"
# Brackets, quotes, list markers, language tags and data types, at either end of a name.
_CLOSERS = r"""[)\]}>"'”’.,; ]"""
_WRAPPING = rf"""^(\d+[.)] |[-*•] )?[(\[{{<"'“‘ ]*|(?<!{_CLOSERS}){_CLOSERS}*(@[\w-]+|\^\^\S+)?$"""


def read_triples(
    path: Path, columns: Sequence[str] = (), wide: str | None = None, separator: str | None = None
) -> list[Triple]:
    """Read a table's facts, each of them once. The other arguments are `convert.py`'s flags."""
    lines, skipped = dict[Triple, int](), list[int]()
    for number, cells in read_cells(path, columns, wide, separator):
        if not cells[2] or any(re.fullmatch(_SPREADSHEET_ERROR, cell) for cell in cells):
            skipped.append(number)
            continue
        named, place = zip(cells, Triple._fields, strict=True), f"{path}, line {number}"
        fact = Triple(*(clean_text(cell, f"the {role}", place) for cell, role in named))
        lines.setdefault(fact, number)
        if len(lines) > MOST_LINES:
            raise UserError(f"{path} is too large: the limit is {MOST_LINES:,} facts")

    def tell_of(trouble: str, numbers: list[int]) -> None:
        if shown := ", ".join(map(str, sorted({*numbers})[:20])):
            warn(f"{path}, line {shown}: {trouble} ({len(numbers):,} in all)")

    def warn_of(trouble: str, facts: Iterable[Triple]) -> None:
        tell_of(trouble, [lines[fact] for fact in facts])

    tell_of("a fact with no object, or with an error such as #N/A, is skipped", skipped)
    marks = (fact for fact in lines if any(re.fullmatch(_MAYBE_MISSING, part) for part in fact))
    warn_of("a mark such as NA or - is read as a name. If it means none, empty the cell", marks)
    uses, spellings = Counter(part for fact in lines for part in fact), dict[str, str]()
    lone = (fact for fact in lines if wide is None and all(uses[part] == 1 for part in fact))
    warn_of("a line that shares nothing with the others is read as a fact. Is it a header?", lone)
    cased = (f for f in lines if any(spellings.setdefault(x.lower(), x) != x for x in f[::2]))
    warn_of("names that differ only in letter case stay apart", cased)

    # A chain goes on where an object is a subject too. These checks find what prevents that.
    subjects = {fact.subject for fact in lines}
    bare = {re.sub(_WRAPPING, "", name) for name in subjects}
    loose = [fact for fact in lines if fact.object not in subjects]
    wrapped = [fact for fact in loose if re.sub(_WRAPPING, "", fact.object) in bare]
    trouble = "no chain goes on, because names carry brackets, quotes, tags or list markers"
    if wrapped and len(loose) == len(lines):
        raise UserError(f"{path}, line {lines[wrapped[0]]}: {trouble}, as in {wrapped[0].object}")
    warn_of(trouble, wrapped)
    lists = [f for f in loose if subjects.intersection(re.split(r" ?[,;|/&] ?| and ", f.object))]
    headings = ", ".join(dict.fromkeys(fact.relation for fact in lists))
    warn_of(f"a list of names under {headings} is read as one name. Give each a line", lists)

    # Each relation gets its commonest letter case. Names keep theirs, which may tell two apart.
    relations = [name for name, _ in Counter(fact.relation for fact in lines).most_common()]
    plain = {name: unicodedata.normalize("NFKC", name).lower() for name in relations}
    usual = {plain[name]: name for name in reversed(relations)}
    facts = (fact._replace(relation=usual[plain[fact.relation]]) for fact in lines)
    return list(dict.fromkeys(facts))
