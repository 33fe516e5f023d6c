"""Reading a user's table of facts. Where two readings fit, it refuses and names the flag to use.

A *long* table has a line for each fact. A *wide* one has a line for each thing, and a column for
each of its attributes. docs/formats.md states the rules.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from data import Triple
from icap.corpora.tables import lines, long_table, names, wide_table
from icap.errors import UserError
from icap.text import clean_text, visible

# These are a spreadsheet's errors, and a database's mark for a missing value.
_NO_VALUE = r"#(N/A|NULL!|REF!|VALUE!|DIV/0!|NAME\?|NUM!)|\\N"


def read_triples(
    path: Path, columns: Sequence[str] = (), wide: str | None = None, separator: str | None = None
) -> list[Triple]:
    """Read a table's facts, each of them once.

    The arguments are `convert.py`'s flags. `wide` is None for a long table. For a wide one it names
    the column of names, or is "" for the first column.
    """
    is_wide = wide is not None
    text = lines.read_table(path)
    if not separator:
        separator = _separator(path, text, columns, is_wide)
    table = lines.split_table(path, text, separator, least=2 if is_wide else 3)
    rows = long_table.facts(table, columns) if wide is None else wide_table.facts(table, wide)

    line_of: dict[Triple, int] = {}
    skipped = []
    for number, cells in rows:
        cells = [visible(cell).strip() for cell in cells]
        if not cells[2] or any(re.fullmatch(_NO_VALUE, cell) for cell in cells):
            skipped.append(number)
            continue
        place = f"{path}, line {number}"
        named = zip(cells, Triple._fields, strict=True)
        fact = Triple(*(clean_text(cell, f"the {role}", place) for cell, role in named))
        line_of.setdefault(fact, number)
        if len(line_of) > lines.MOST_LINES:
            raise UserError(f"{path} is too large: the limit is {lines.MOST_LINES:,} facts")
    trouble = "a fact with no object, or with an error such as #N/A, is skipped"
    names.warn_of_lines(path, skipped, trouble)

    line_of = names.with_one_spelling(path, line_of)
    names.check(path, line_of, is_wide)
    return list(line_of)


def _separator(path: Path, text: str, columns: Sequence[str], is_wide: bool) -> str:
    """Take the separator that gives a known header, or else tabs, or else the one on most lines."""
    start = "\n".join(text.lstrip("\n").split("\n", 1000)[:1000])
    least = 2 if is_wide else 3
    counts = {}
    for separator in "\t|;,":
        table, _ = lines.split(path, start, separator)
        if not is_wide and any(long_table.header_columns(line, columns) for line in table[:20]):
            return separator
        counts[separator] = sum(len(line.filled) >= least for line in table)

    best, second, *_ = sorted(counts, key=lambda separator: -counts[separator])
    if not counts[best]:
        return ","
    if counts["\t"] > counts[best] / 2:
        return "\t"
    lead = 1 if best == "," else 0  # A title may have given commas one line more.
    if counts[second] and counts[second] >= counts[best] - lead:
        raise UserError(f"{path} can be split at {best!r} or {second!r}. Choose with --separator.")
    return best
