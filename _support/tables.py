"""Reading a user's table of facts. Where two readings fit, it refuses and names the flag to use.

A *long* table has a line for each fact. A *wide* one has a line for each thing, and a column for
each of its attributes.
"""

import csv
import io
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from _support.text import clean_text, tidy
from data import Triple
from errors import UserError, tell, warn
from files import read_text

_SEPARATORS = ",;\t|"
_HEADINGS = {
    "subject": "subject subj s head entity entity1 source from",
    "relation": "relation relationship rel predicate property r p",
    "object": "object obj o tail entity2 value target to",
}
# If several headings could be the subject or the object, a pair from an earlier line wins.
_PAIRS = [
    "subject-object subj-obj s-o head-tail entity1-entity2",
    "subject-value entity-value source-target",
    "from-to",
]
_REMEDY = (
    "Pass --columns SUBJECT RELATION OBJECT, by heading or by number, or pass --wide if each line "
    "is one thing and each column is an attribute."
)
_Line = tuple[str, list[str]]  # its place ("FILE, line N") and its cells


def read_facts(path: Path, columns: Sequence[str], wide: str | None) -> list[Triple]:
    """Read a table's facts. `wide` is the column of names, or "" for the first column."""
    lines, separator = _table(path, columns, least=3 if wide is None else 2)
    cells = _long(lines, columns, separator) if wide is None else _wide(lines, wide)
    facts, skipped = [], []
    for origin, parts in cells:
        if parts[2].strip():
            named = zip(parts, Triple._fields, strict=True)
            facts.append(Triple(*(clean_text(part, f"the {role}", origin) for part, role in named)))
        else:
            skipped.append(origin)
    if skipped:
        warn(f"lines with no object are skipped ({len(skipped)} in all; the first: {skipped[0]})")
    return facts


def _table(path: Path, columns: Sequence[str], least: int) -> tuple[list[_Line], str]:
    """Split at the separator that gives a header, or else the most lines of `least` cells."""
    if path.suffix.lower() == ".xls" or zipfile.is_zipfile(path):
        raise UserError(f"{path} is a spreadsheet or an archive. Export the table as CSV (UTF-8).")
    text = read_text(path)
    if re.search(r"(?m)\A(#.*\n|\n)*(<\S+>|_:\S+)\s+<\S+>\s+.*\.\s*$|^@prefix ", text):
        raise UserError(
            f"{path} is N-Triples or Turtle. Export the labels of its subjects, relations and "
            "objects as three columns of a CSV file."
        )
    tables = {separator: _split(path, text, separator) for separator in _SEPARATORS}

    def fit(separator: str) -> tuple[bool, int]:
        lines, _ = tables[separator]
        headed = any(_readings(cells, columns) for _, cells in lines[:20])
        return headed, sum(len(_filled(cells)) >= least for _, cells in lines)

    best, second = sorted(tables, key=fit, reverse=True)[:2]
    if not fit(best)[1]:
        raise UserError(
            f"{path} has no rows of three columns between , ; | or tabs. For two columns with a "
            "header, pass --wide."
        )
    if fit(best) == fit(second):
        raise UserError(
            f"{path} can be split at either of two separators, {best!r} and {second!r}. Add the "
            "header subject, relation, object with the one that you mean, or quote the cells."
        )
    lines, bad_quote = tables[best]
    # Programs often write tabs and pipes with no quoting at all. With commas, that is a mistake.
    if bad_quote and best in ",;":
        raise UserError(f'{bad_quote}: a quote is out of place. Write "A" B as """A"" B".')
    return lines, best


def _split(path: Path, text: str, separator: str) -> tuple[list[_Line], str]:
    """Return the lines, and the place of any bad quote. If there is one, quotes stay as text."""
    unpadded = re.sub(rf'(?m)" +(?=[{separator}]|$)', '"', text)
    start, bad_quote = 1, ""
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
        options = {"quoting": quoting, "skipinitialspace": True, "strict": True}
        reader = csv.reader(io.StringIO(unpadded), delimiter=separator, **options)  # type: ignore[arg-type]
        lines, start = [], 1
        try:
            for cells in reader:
                # A line of dashes, as under a Markdown table's header, counts as blank.
                if "".join(cells).strip(" \t-:"):
                    lines.append((f"{path}, line {start}", cells))
                start = reader.line_num + 1
            return lines, bad_quote
        except csv.Error:
            bad_quote = f"{path}, line {start}"
    return [], bad_quote


def _filled(cells: list[str]) -> list[int]:
    return [i for i, cell in enumerate(cells) if cell.strip()]


def _name(heading: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", heading))).lower()


def _readings(cells: list[str], columns: Sequence[str]) -> list[tuple[int, ...]]:
    """If these cells are a header, list the best choices of subject, relation and object."""
    names = list(map(_name, cells))
    if not all(map(str.isdecimal, columns)):
        return list(product(*(_matches(names, column) for column in columns)))
    # A column such as subjectLabel is as likely to be the subject as the column subject itself.
    names = [re.sub("(?<=.)(label|name)$", "", name) for name in names]
    places = []
    for role, known in _HEADINGS.items():
        wanted = [role] if role in names else known.split()
        places.append([i for i, name in enumerate(names) if name in wanted])

    def rank(reading: tuple[int, ...]) -> tuple[list[bool], bool]:
        subject, relation, object_ = (names[i] for i in reading)
        return [f"{subject}-{object_}" in line.split() for line in _PAIRS], len(relation) > 1

    best = max(map(rank, product(*places)), default=None)
    return [reading for reading in product(*places) if rank(reading) == best]


def _matches(names: list[str], column: str) -> list[int]:
    """Find a column by its heading, or else by its number from 1."""
    named = [i for i, name in enumerate(names) if name and name == _name(column)]
    return [int(column) - 1] if column.isdecimal() and 0 < int(column) <= len(names) else named


def _long(lines: list[_Line], columns: Sequence[str], separator: str) -> Iterator[_Line]:
    """Yield each line's subject, relation and object. Joined files may have several headers."""
    numbered = [int(c) - 1 for c in columns] if all(map(str.isdecimal, columns)) else []
    headers = [i for i, (_, cells) in enumerate(lines[:20]) if _readings(cells, columns)]
    if columns and not numbered and not headers:
        raise UserError(f"{lines[0][0]}: no header here has the columns {', '.join(columns)}")
    width = max(len(cells) for _, cells in lines)
    if numbered and not 0 <= min(numbered) <= max(numbered) < width:
        raise UserError(f"--columns counts from 1, and the table has {width} columns")
    lines = _without_title(lines, headers[0] if headers else None, least=3)
    if not headers:
        taken = numbered or _unheaded_columns(lines)
        _tell_columns(lines[0][0], [], taken)
        if _stands_apart(lines, taken):
            warn(f"{lines[0][0]} is read as a fact. If it is a header, give --columns its words.")
    relations: set[str] = set()
    for origin, cells in lines:
        if readings := _readings(cells, columns):
            if readings[1:] and not numbered:
                choices = (" ".join(tidy(cells[i]) for i in own) for own in readings[::-1][:3])
                raise UserError(
                    f"{origin}: two readings fit. Pass --columns {' or '.join(choices)}."
                )
            taken, width = numbered or list(readings[0]), len(cells)
            _tell_columns(origin, cells, taken)
            continue
        parts = [_cell(origin, cells, i, width) for i in taken]
        relations.add(tidy(parts[1]))
        for later in (line for cell in cells for line in cell.split("\n")[1:]):
            if "".join(later.split(separator)[taken[1] :][:1]).strip() in relations - {""}:
                raise UserError(f"{origin} has a cell that holds whole rows. Is a quote left open?")
        yield origin, parts


def _wide(lines: list[_Line], key: str) -> Iterator[_Line]:
    """Yield a fact for each filled cell: the line's name, the column's heading, and the cell."""
    least = min(3, max(len(_filled(cells)) for _, cells in lines) - 1)
    lines = _without_title(lines, None, max(least, 2))
    first = min(_filled(cells)[0] for _, cells in lines)
    header: list[str] = []
    for origin, cells in lines:
        names = list(map(_name, cells))
        if not header or {*names} - {""} == {*map(_name, header)} - {""}:
            key = key or cells[first]
            if len(found := _matches(names, key)) != 1:
                raise UserError(
                    f"{origin}: say which column names the things, with --wide HEADING or "
                    f"--wide NUMBER. The headings are: {', '.join(map(tidy, cells))}"
                )
            header, (subject,) = cells, found
            others = [i for i in _filled(header) if i != subject]
            relations = ", ".join(tidy(header[i]) for i in others)
            tell(f"{origin}: the subject is {_column(header, subject)}; relations: {relations}")
            if len(others) < len({i for _, own in lines for i in _filled(own)} - {subject}):
                warn(f"{origin}: a column that has no heading is left out")
            continue
        if not (name := _cell(origin, cells, subject, len(header)).strip()):
            raise UserError(f"{origin} has no name. If another column has them, pass --wide KEY.")
        if not (filled := [i for i in _filled(cells) if i in others]):
            yield origin, [name, "", ""]
        yield from ((origin, [name, header[i], cells[i]]) for i in filled)


def _without_title(lines: list[_Line], top: int | None, least: int) -> list[_Line]:
    """Drop the lines above the table, which starts at `top` or else at the first full line."""
    if top is None:
        top = next(i for i, (_, cells) in enumerate(lines) if len(_filled(cells)) >= least)
    for origin, cells in lines[:top]:
        tell(f"{origin} is taken for a title: {tidy(' '.join(cells))[:60]}")
    return lines[top:]


def _cell(origin: str, cells: list[str], column: int, width: int) -> str:
    if _filled(cells[width:]):
        raise UserError(f"{origin} has more cells than the header. Is a name's quoting lost?")
    return cells[column] if column < len(cells) else ""


def _column(header: list[str], i: int) -> str:
    return f"column {i + 1}" + (f" ({tidy(header[i])})" if i < len(header) else "")


def _tell_columns(origin: str, header: list[str], taken: list[int]) -> None:
    roles = zip(Triple._fields, taken, strict=True)
    tell(f"{origin}: " + ", ".join(f"the {role} is {_column(header, i)}" for role, i in roles))


def _stands_apart(lines: list[_Line], taken: list[int]) -> bool:
    """Tell whether the first line could be a header: none of its cells comes up again."""
    first, *rest = ([tidy(cell).lower() for cell in cells] for _, cells in lines)
    own = {first[i] for i in taken if i < len(first)}
    return bool(rest) and own.isdisjoint(cell for cells in rest if cells != first for cell in cells)


def _unheaded_columns(lines: list[_Line]) -> list[int]:
    """Take three columns for subject, relation and object, if nothing suggests another reading."""
    used, origin = sorted({i for _, cells in lines for i in _filled(cells)}), lines[0][0]
    if len(used) > 3:
        origin = next((own for own, cells in lines if len(_filled(cells)) > 3), origin)
        raise UserError(
            f"{origin}: more than three columns, with unfamiliar headings or none. {_REMEDY}"
        )
    first, middle, last = (
        Counter(tidy(cells[i]).lower() for _, cells in lines if i in _filled(cells)) for i in used
    )
    # A name may be both a subject and an object, but a relation is seldom either. Where no name
    # is, we go by the fact that relations repeat more than names do.
    is_names = len(middle.keys() & (first | last).keys()) > len(middle) / 3
    is_names |= len(middle) > max(100, 2 * len(first))
    links = bool(first.keys() & last.keys()) and len(middle) <= max(len(last), 10)
    repeats = len(middle) < len(last) and len(middle) <= max(len(lines) / 2, 2 * len(first))
    if lines[1:] and (is_names or not (links or repeats)):
        raise UserError(f"{origin}: the middle column does not look like relations. {_REMEDY}")
    # In a wide table, each name has one line, and the middle column's heading is no value of it.
    could_be_wide = len(first) == len(lines) > 1 and list(middle.values())[0] == 1 and not links
    if could_be_wide or _stands_apart(lines, used):
        raise UserError(f"{origin} could be a header or a fact. {_REMEDY}")
    return used
