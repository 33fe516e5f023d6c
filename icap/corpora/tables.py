"""Reading a user's table of facts. Where two readings fit, it refuses and names the flag to use.

A *long* table has a line for each fact. A *wide* one has a line for each thing, and a column for
each of its attributes. docs/formats.md states the rules. `read_triples` checks what they give.
"""

import csv
import io
import re
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from data import Triple
from icap.errors import UserError, tell, warn
from icap.files import read_text
from icap.text import clean_text, tidy

_MOST_LINES, _MOST_BYTES = 500_000, 50_000_000
_HEADINGS = {
    "subject": "subj s head entity entity1",
    "relation": "relationship rel predicate property r p",
    "object": "obj o tail entity2 value",
}
_OTHER_FORMATS = {
    "N-Triples or Turtle": r"(?m)\A(#.*\n|\n)*(<\S+>|_:\S+)\s+<\S+>\s+.*\.\s*$|^@prefix ",
    "JSON": r'\A\s*(\[\s*)*(\{\s*"[^"]*"\s*:|\[\s*")',
}
_REMEDY = (
    "Pass --columns SUBJECT RELATION OBJECT, by heading or by number, or pass --wide if each line "
    "is one thing and each column is an attribute."
)
_SPREADSHEET_ERROR = r"#(N/A|NULL!|REF!|VALUE!|DIV/0!|NAME\?|NUM!)"
_MAYBE_MISSING = r"(?i)[(<]?(n[./]?a\.?|null|none|nan|nat|nil|unknown|missing)[)>]?|\\N|[-–—?.]+"
# Brackets, quotes, list markers, language tags and data types, at either end of a name.
_CLOSERS = r"""[)\]}>"'”’.,; ]"""
_WRAPPING = rf"""^(\d+[.)] |[-*•] )?[(\[{{<"'“‘ ]*|(?<!{_CLOSERS}){_CLOSERS}*(@[\w-]+|\^\^\S+)?$"""


@dataclass(slots=True)
class Line:
    path: Path
    number: int
    cells: list[str]
    after_gap: bool = False

    def __str__(self) -> str:
        return f"{self.path}, line {self.number}"

    def __getitem__(self, column: int) -> str:
        return self.cells[column].strip() if column < len(self.cells) else ""

    @property
    def filled(self) -> list[int]:
        return [i for i, cell in enumerate(self.cells) if cell.strip()]


def _cells(
    path: Path, columns: Sequence[str], wide: str | None, separator: str | None
) -> Iterator[tuple[int, list[str]]]:
    """Yield each fact's line number and cells. `wide` is the key, or "" for the first column."""
    if path.suffix.lower() == ".xls" or zipfile.is_zipfile(path):
        raise UserError(f"{path} is a spreadsheet or an archive. Export the table as CSV (UTF-8).")
    if path.stat().st_size > _MOST_BYTES or (text := read_text(path)).count("\n") > _MOST_LINES + 1:
        raise UserError(f"{path} is too large: the limits are {_MOST_LINES:,} facts and 50 MB")
    for name, pattern in _OTHER_FORMATS.items():
        if re.search(pattern, text[:100_000]):
            raise UserError(f"{path}, line 1: this is {name}. Export the facts as a CSV file.")
    least = 3 if wide is None else 2
    separator = separator or _separator(path, text, columns, least)
    separator = "\t" if separator in ("tab", r"\t") else separator
    if len(separator) != 1 or separator in '"\r\n':
        raise UserError("--separator takes one character other than a quote, or the word tab")
    lines, bad_quote = _split(path, text, separator)
    # Programs often write tabs and pipes with no quoting at all. With commas, that is a mistake.
    if bad_quote and separator in ",;":
        raise UserError(f'{path}, line {bad_quote}: a quote is out of place. Double it: ""')
    if (width := max((len(line.filled) for line in lines), default=0)) < least:
        raise UserError(f"{path} has no rows of three columns. Does it need --wide or --separator?")
    # A quote that is left open swallows the next lines. Their separators, unlike prose's commas,
    # have no space after them, unless all of the file's do.
    spaced = text.count(separator) <= 2 * text.count(f"{separator} ") + 1
    between = re.escape(separator) + ("" if spaced else "(?! )")
    for line in lines:
        if any("\n" in cell and len(re.findall(between, cell)) >= width - 1 for cell in line.cells):
            raise UserError(f"{line} has a cell that holds whole rows. Is a quote left open?")
    return _long(lines, columns) if wide is None else _wide(lines, wide, width)


def _separator(path: Path, text: str, columns: Sequence[str], least: int) -> str:
    """Take the separator that gives a known header, or else tabs, or else the one on most lines."""
    start = "\n".join(text.lstrip("\n").split("\n", 1000)[:1000])
    tables = {separator: _split(path, start, separator)[0] for separator in "\t|;,"}
    for separator, lines in tables.items():
        if least == 3 and any(_header(line, columns) for line in lines[:20]):
            return separator
    counts = Counter(s for s, own in tables.items() for line in own if len(line.filled) >= least)
    (best, most), (second, fewer), *_ = *counts.most_common(), (",", 0), (",", 0)
    if counts["\t"] > most / 2:
        return "\t"
    if fewer and fewer >= most - (best == ","):  # A title may have given commas one line more.
        raise UserError(f"{path} can be split at {best!r} or {second!r}. Choose with --separator.")
    return best


def _split(path: Path, text: str, separator: str, quoting: int = 0) -> tuple[list[Line], int]:
    """Return the lines, and the number of one with a bad quote. Then all quotes stay as text."""
    csv.field_size_limit(2**31 - 1)
    edge = re.escape(separator)  # The reader refuses spaces after a closing quote, so they go.
    unpadded = re.sub(rf'(?m)(?<![^{edge}\n]) *("[^"]*(?:""[^"]*)*") *(?={edge}|$)', r"\1", text)
    options = {"delimiter": separator, "quoting": quoting, "skipinitialspace": True, "strict": True}
    reader = csv.reader(io.StringIO(unpadded), **options)  # type: ignore[arg-type]
    lines, start, after_gap = [], 1, False
    try:
        for cells in reader:
            # The dashes under a Markdown table's header count as a blank line.
            blank = all(re.fullmatch(r"(:?-{3,}:?)?", cell.strip()) for cell in cells)
            lines += [] if blank else [Line(path, start, cells, after_gap)]
            start, after_gap = reader.line_num + 1, blank
    except csv.Error:
        return _split(path, text, separator, csv.QUOTE_NONE)[0], start
    return lines, 0


def _name(heading: str) -> str:
    return re.sub(r"[\s_?:\ufeff-]", "", unicodedata.normalize("NFKC", heading)).lower()


def _matches(names: list[str], column: str) -> list[int]:
    """Find a column by its number from 1, or else by its heading."""
    if column.isdecimal() and 0 < int(column) <= len(names):
        return [int(column) - 1]
    return [i for i, name in enumerate(names) if name and name == _name(column)]


def _header(line: Line, columns: Sequence[str]) -> list[list[int]]:
    """If the line is a header, list the columns that could be the subject, relation and object."""
    names = list(map(_name, line.cells))
    if not all(map(str.isdecimal, columns)):
        found = [_matches(names, column) for column in columns]
    elif [name for name in names if name] == list(map(str, range(max(len(line.filled), 3)))):
        found = [line.filled[:-2], line.filled[1:-1], line.filled[2:]]  # as pandas writes it
    else:
        # A column such as subjectLabel is as likely to be the subject as the column subject itself.
        names = [re.sub("(?<=.)(label|name)$", "", name) for name in names]
        if len(line.filled) == 3:  # Beside other columns, these may be a fact's source or dates.
            ends = {"source": "subject", "from": "subject", "target": "object", "to": "object"}
            names = [ends.get(name, name) for name in names]
        known = ([role] if role in names else others.split() for role, others in _HEADINGS.items())
        found = [[i for i, name in enumerate(names) if name in wanted] for wanted in known]
    return found if all(found) else []


def _without_title(lines: list[Line], top: int) -> list[Line]:
    for line in lines[:top]:
        tell(f"{line} is taken for a title: {tidy(' '.join(line.cells))[:60]}")
    return lines[top:]


def _require_width(line: Line, header: Line | None) -> None:
    if header and line.filled[-1] >= len(header.cells):
        raise UserError(f"{line} has more cells than the header. Is a name's quoting lost?")


def _long(lines: list[Line], columns: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    """Yield each line's subject, relation and object. Joined files may have several headers."""
    numbered = [int(c) - 1 for c in columns] if all(map(str.isdecimal, columns)) else []
    headers = [i for i, line in enumerate(lines[:20]) if _header(line, columns)]
    width, header = max(len(line.cells) for line in lines), None
    if columns and not numbered and not headers:
        raise UserError(f"{lines[0]}: no header here has the columns {', '.join(columns)}")
    if numbered and not 0 <= min(numbered) <= max(numbered) < width:
        raise UserError(f"--columns counts from 1, and the table has {width} columns")
    full = (i for i, line in enumerate(lines) if len(line.filled) >= 3)
    lines = _without_title(lines, headers[0] if headers else next(full))
    taken = numbered or ([] if headers else _three_columns(lines))
    ids, first_ids = list[tuple[int, int]](), dict[str, str]()
    for line in lines:
        if (found := _header(line, columns)) and not (header and line.cells == header.cells):
            if not numbered and any(own[1:] for own in found):
                choices = " ".join("|".join(line[i] for i in own[:4]) for own in found)
                raise UserError(f"{line}: two readings fit. Pass --columns {choices}.")
            header, taken = line, numbered or [own[0] for own in found]
            # A column of names, such as subjectLabel, may have its IDs in another, such as subject.
            stems = [re.sub("(label|name|id)$", "", _name(line[i])) for i in range(width)]
            ids = [(i, j) for i in taken[::2] for j in {*line.filled} - {i} if stems[i] == stems[j]]
        if line is header or line is lines[0]:
            if len(set(taken)) < 3:
                raise UserError("--columns needs three different columns")
            named = (f"{i + 1} ({header[i]})" if header else i + 1 for i in taken)
            roles = "the subject is column {}, the relation {} and the object {}".format(*named)
            tell(f"{line} is {'the header' if header else 'the first fact'}: {roles}")
        if not found:
            _require_width(line, header)
            for name, its_id in ((line[i], line[j]) for i, j in ids if line[j]):
                if first_ids.setdefault(name, its_id) not in (its_id, ""):
                    warn(f"{line}: {name} has several IDs, but is read as one thing")
                    first_ids[name] = ""  # One warning is enough.
            yield line.number, [line[i] for i in taken]


def _three_columns(lines: list[Line]) -> list[int]:
    """With no header, take three columns in their order, if nothing suggests another reading."""
    top, used = lines[0], sorted({i for line in lines for i in line.filled})
    if len(used) > 3:
        line = max(lines, key=lambda line: len(line.filled) > 3)
        raise UserError(f"{line}: more than three columns, and no known header. {_REMEDY}")
    first, middle, last = (Counter(line[i].lower() for line in lines if line[i]) for i in used)
    # A name may be both a subject and an object, but a relation is seldom either. Where no name
    # is, we go by the fact that relations repeat more than names do.
    is_names = len(middle.keys() & (first | last).keys()) > len(middle) / 3
    is_names |= len(middle) > max(100, 2 * len(first))
    links = bool(first.keys() & last.keys()) and len(middle) <= max(len(last), 10)
    repeats = len(middle) < len(last) and len(middle) <= max(len(lines) / 2, 2 * len(first))
    if lines[1:] and (is_names or not (links or repeats)):
        raise UserError(f"{top}: the middle column does not look like relations. {_REMEDY}")
    # A header's cells come up on no other line. In a wide table, each name has one line.
    others = {line[i].lower() for line in lines if line.cells != top.cells for i in used}
    could_be_wide = len(first) == len(lines) and middle[top[used[1]].lower()] == 1 and not links
    if lines[1:] and (could_be_wide or others.isdisjoint(top[i].lower() for i in used)):
        raise UserError(f"{top} could be a header or a fact. {_REMEDY}")
    return used


def _wide(lines: list[Line], key: str, width: int) -> Iterator[tuple[int, list[str]]]:
    """Yield a fact for each filled cell: the line's name, the column's heading, and the cell."""
    full = [i for i, line in enumerate(lines) if len(line.filled) >= max(min(3, width - 1), 2)]
    with_key = (i for i in full[:20] if key and _name(key) in map(_name, lines[i].cells))
    top = full[0] if key.isdecimal() else next(with_key, full[0])
    header, *rows = lines = _without_title(lines, top)
    names, used = list(map(_name, header.cells)), {i for line in lines for i in line.filled}
    # A line with a date, with a heading missing, or above the word "name" may be a title.
    unheaded, headings = used - {*header.filled}, {*names} - {""}
    below = {_name(row[min(used)]) for row in rows[:1]} & {"name", "id", "title"} - headings
    doubtful = re.search(r"\d+([-/.])\d+\1\d+", " ".join(header.cells)) or unheaded or below
    if len(found := _matches(names, key or header[min(used)])) != 1 or (doubtful and not key):
        raise UserError(
            f"{header} may be a title, or lack the column of names. Choose that with --wide "
            f"HEADING or --wide NUMBER. The line has: {', '.join(map(tidy, header.cells))}"
        )
    subject, seen = found[0], set[object]()
    relations = ", ".join(header[i] for i in header.filled if i != subject)
    tell(f"{header} is the header: the subject is column {subject + 1}; relations: {relations}")
    if unheaded - {subject}:
        warn(f"{header}: a column that has no heading is left out")
    for line in rows:
        if {*(own := list(map(_name, line.cells)))} - {""} == headings:  # The header comes again.
            header, subject = line, own.index(_name(header[subject]))
            continue
        if _name(line[subject]) in headings or (line.after_gap and headings & {*own}):
            raise UserError(f"{line} looks like the header of another table. Split the file.")
        if not line[subject]:
            raise UserError(f"{line} has no name. If another column has them, pass --wide KEY.")
        if line.after_gap and line is not rows[0]:
            warn(f"{line} follows a blank line, and is read under the same header")
        if line[subject] in seen and tuple(line.cells) not in seen:
            warn(f"{line}: {line[subject]} has an earlier line too, and is read as one thing")
        seen |= {line[subject], tuple(line.cells)}
        _require_width(line, header)
        filled = [[header[i], line[i]] for i in line.filled if i != subject and header[i]]
        yield from ((line.number, [line[subject], *cells]) for cells in filled or [["", ""]])


def read_triples(
    path: Path, columns: Sequence[str] = (), wide: str | None = None, separator: str | None = None
) -> list[Triple]:
    """Read a table's facts, each of them once. The other arguments are `convert.py`'s flags."""
    lines, skipped = dict[Triple, int](), list[int]()
    for number, cells in _cells(path, columns, wide, separator):
        if not cells[2] or any(re.fullmatch(_SPREADSHEET_ERROR, cell) for cell in cells):
            skipped.append(number)
            continue
        named, place = zip(cells, Triple._fields, strict=True), f"{path}, line {number}"
        fact = Triple(*(clean_text(cell, f"the {role}", place) for cell, role in named))
        lines.setdefault(fact, number)
        if len(lines) > _MOST_LINES:
            raise UserError(f"{path} is too large: the limit is {_MOST_LINES:,} facts")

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
