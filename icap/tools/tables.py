"""Reading a user's table of facts. Where two readings fit, it refuses and names the flag to use.

A *long* table has a line for each fact. A *wide* one has a line for each thing, and a column for
each of its attributes.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from data import Triple
from icap.corpora import look
from icap.errors import UserError, tell, warn
from icap.files import clean_text, read_text, tidy

MOST_FACTS = 500_000
HEADINGS = (
    "subject|subj|s|head|entity|entity1|source|from",
    "relation|relationship|rel|predicate|property|r|p",
    "object|obj|o|tail|entity2|value|target|to",
)
NO_VALUE = r"#(N/A|NULL!|REF!|VALUE!|DIV/0!|NAME\?|NUM!)|\\N"  # an error, or a database's null
MAYBE_NO_VALUE = r"(?i)[(<]?(n[./]?a\.?|null|none|nan|nil|unknown|missing)[)>]?|[-–—?.]+"
FALSE = r"""(?ix) 0(\.0+)? | [-−](1(\.0+)?)? | f | no? | ✗ | ✘ | never.?true | deprecated
    | (is.?)?(false|untrue|incorrect|wrong|neg\w*|invalid|fake|corrupted|re(fut|ject|tract)e[sd])"""
WRAPPING = r"^(\d+[.)] )?\W*|\W*(@[\w-]+)?$"  # a list marker, brackets, quotes or a language tag
Lines = dict[int, list[str]]  # the cells of each line that is not blank, by the line's number
Facts = Iterator[tuple[int, list[str]]]  # each fact's line number, and its three cells


def read_triples(
    path: Path, columns: Sequence[str] = (), wide: str | None = None, separator: str | None = None
) -> list[Triple]:
    """Read a table's facts, each of them once. The arguments are `convert.py`'s flags."""
    too_large = UserError(f"{path} is too large: the limits are {MOST_FACTS:,} facts and 50 MB")
    text = read_text(path) if path.stat().st_size <= 50_000_000 else None
    if text is None or text.count("\n") > MOST_FACTS + 1:
        raise too_large
    if re.match(r'\s*[\[{][\s\[{]*"', text):
        raise UserError(f"{path}, line 1: this is JSON. Export the facts as a CSV file.")
    separator = "\t" if separator in ("tab", r"\t") else separator
    lines = _split(path, text, separator or _separator(path, text, 2 if wide is None else 1))

    numbers: dict[Triple, int] = {}
    skipped = []
    for number, cells in _long(path, lines, columns) if wide is None else _wide(path, lines, wide):
        place = f"{path}, line {number}"
        if not cells[2] or any(re.fullmatch(NO_VALUE, cell) for cell in cells):
            skipped.append(place)
            continue
        numbers.setdefault(Triple(*(clean_text(cell, "a cell", place) for cell in cells)), number)
        if len(numbers) > MOST_FACTS:
            raise too_large
    if skipped:
        warn(f"{skipped[0]} has no object, or an error, so it is skipped ({len(skipped)} in all)")
    # Names keep their letter case, because it may tell two apart. Relations do not.
    name = _commonest((name for fact in numbers for name in fact[::2]), look)
    relation = _commonest((fact.relation for fact in numbers), lambda text: look(text).lower())
    numbers = {Triple(name[s], relation[r], name[o]): n for (s, r, o), n in numbers.items()}
    _check(path, numbers, may_have_ids=bool(columns) or wide is not None)
    return list(numbers)


def _commonest(texts: Iterable[str], key: Callable[[str], str]) -> dict[str, str]:
    """Map each text to the commonest of the spellings that have its key."""
    usual: dict[str, str] = {}
    return {text: usual.setdefault(key(text), text) for text, _ in Counter(texts).most_common()}


def _separator(path: Path, text: str, least: int) -> str:
    """Take tabs, or else the separator that the most lines have at least `least` times."""
    start = [re.sub('"[^"\t]*"', "", line) for line in text.split("\n", 1000)[:1000]]
    counts = {sign: sum(line.count(sign) >= least for line in start) for sign in ",;|\t"}
    best, second, *_ = sorted(counts, key=lambda sign: -counts[sign])
    if counts["\t"] > counts[best] / 2:
        return "\t"
    if counts[second] and counts[second] >= counts[best] - (best == ","):  # A title has commas.
        raise UserError(f"{path} can be split at {best!r} or {second!r}. Choose with --separator.")
    return best


def _split(path: Path, text: str, separator: str, quoting: bool = True) -> Lines:
    if len(separator) != 1 or separator in '"\n':
        raise UserError("--separator takes one character other than a quote, or the word tab")
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    lines = {}
    number = 1
    try:
        for cells in reader:
            # A quote that is left open swallows the next lines, with their separators.
            if any("\n" in cell and cell.count(separator) > 1 for cell in cells[:3]):
                raise UserError(f"{path}, line {number}: a cell holds whole rows. Close its quote.")
            if any(cell.strip(" \t-:") for cell in cells):  # Markdown's rule is a blank line too.
                lines[number] = list(map(tidy, cells))
            number = reader.line_num + 1
    except csv.Error as error:
        if quoting and separator not in ",;":  # Programs often write tabs and pipes with no quotes.
            return _split(path, text, separator, quoting=False)
        raise UserError(f"{path}, line {number}: {error}. Is a quote out of place?") from None
    return lines


@lru_cache(4096)
def _plain(heading: str) -> str:
    """Return the form in which headings are compared: "Subject_Label" is "subjectlabel"."""
    return re.sub(r"[\s_?:-]", "", look(heading)).lower()


def _find(cells: list[str], column: str) -> list[int]:
    """Find a column by its number from 1, or by any of the headings between "|"."""
    if column.isdecimal():
        return [i for i in range(len(cells)) if i + 1 == int(column)]
    headings = _plain(column).split("|")
    return [i for i, cell in enumerate(cells) if _plain(cell) in headings]


def _from_the_header(path: Path, lines: Lines, columns: Sequence[str], least: int) -> Lines:
    """Start at the first line that has these columns, or else `least` cells. Skip any title."""
    full = [number for number, cells in lines.items() if sum(map(bool, cells)) >= least][:20]
    if not full:
        raise UserError(f"{path} has too few columns. Does it need --wide or --separator?")
    top = next((n for n in full if all(_find(lines[n], column) for column in columns)), full[0])
    below = {cell for number in lines if number > top for cell in lines[number]}
    for number in [number for number in lines if number < top]:
        if number in full and any(
            cell in below for cell in lines[number] if cell.strip("0123456789")
        ):
            raise UserError(f"{path}, line {number} looks like a row, but stands above the header")
        tell(f"{path}, line {number} is taken for a title")
    return {number: cells for number, cells in lines.items() if number >= top}


def _long(path: Path, lines: Lines, columns: Sequence[str]) -> Facts:
    """Yield each line's subject, relation and object. Joined files may have several headers."""
    headings = HEADINGS if all(map(str.isdecimal, columns)) else columns
    lines = _from_the_header(path, lines, headings, least=3)
    top, first = next(iter(lines.items()))
    used = sorted({i for cells in lines.values() for i, cell in enumerate(cells) if cell})

    def is_header(cells: list[str]) -> bool:  # pandas writes the header 0,1,2.
        return all(_find(cells, name) for name in headings) or [*filter(None, cells)] == [*"012"]

    def named_in(header: list[str]) -> list[int]:
        return [i for column in columns or HEADINGS for i in _find(header, column)]

    taken = named_in(first)
    if not (columns or is_header(first)):
        taken = used if len(used) == 3 and _has_relations_in_the_middle(lines, used) else []
    if len(taken) != 3 or len({*taken}) != 3 or (len(used) > 3 and not columns):
        raise UserError(
            f"{path}, line {top} has: {', '.join(first)}. Pass --columns SUBJECT RELATION OBJECT, "
            "by heading or by number, or --wide if a line is a thing and a column an attribute."
        )
    for column in {*used} - {*taken}:
        # A column that we do not read may mark lines as false, as with 1 and -1.
        marks = {cells[column]: n for n, cells in lines.items() if any(cells[column : column + 1])}
        for mark in [mark for mark in marks if 1 < len(marks) <= 4 and re.fullmatch(FALSE, mark)]:
            raise UserError(
                f"{path}, line {marks[mark]}: column {column + 1} has {mark}, which may mark lines "
                "as false. Delete the lines that are false, and then that column."
            )
    for number, cells in lines.items():
        if is_header(cells):
            taken = named_in(cells) or taken
        elif any(cells[len(first) :]):
            raise UserError(f"{path}, line {number} has more cells than line {top}")
        else:
            yield number, ["".join(cells[i : i + 1]) for i in taken]


def _has_relations_in_the_middle(lines: Lines, used: list[int]) -> bool:
    """With no header, the first line's relation comes up again, and relations are seldom names."""
    facts = dict.fromkeys(
        tuple("".join(c[i : i + 1]).lower() for i in used) for c in lines.values()
    )
    first, middle, last = (Counter(fact[i] for fact in facts) for i in range(3))
    repeats = next(iter(middle.values())) > 1 and len(middle) < len(last)
    are_few = len(middle) <= max(100, 2 * len(first))
    return repeats and are_few and len(middle.keys() & (first | last).keys()) <= len(middle) / 3


def _wide(path: Path, lines: Lines, key: str) -> Facts:
    """Yield a fact for each filled cell: the line's name, the column's heading, and the cell."""
    least = 3 if max(map(len, lines.values()), default=0) > 3 else 2
    (top, header), *rows = _from_the_header(path, lines, [key or "1"], least).items()
    subjects = _find(header, key or "1")
    if len(subjects) != 1 or (not key and _may_be_a_header([cells for _, cells in rows])):
        raise UserError(
            f"{path}, line {top} may be a title, or lack the column of names. Name that column, "
            f"as in --wide HEADING. The line has: {', '.join(header)}"
        )
    for number, cells in rows:
        name = "".join(cells[subjects[0] : subjects[0] + 1])
        if cells == header:
            continue
        if _plain(name) in map(_plain, header) or any(cells[len(header) :]):
            raise UserError(f"{path}, line {number} does not fit the header, or has no name")
        for i, (heading, cell) in enumerate(zip(header, cells, strict=False)):
            if cell and i not in subjects:
                yield number, [name, heading, cell]


def _may_be_a_header(rows: list[list[str]]) -> bool:
    """A heading comes up nowhere else, and is unlike all of the cells under it."""
    uses = Counter(cell for cells in rows for cell in cells)

    def kind(cell: str) -> tuple[bool, ...]:
        return bool(re.search(r"\d", cell)), cell.islower(), uses[cell] > 1

    if len(rows) < 3 or any(kind(cell)[0] or uses[cell] > 1 for cell in rows[0]):
        return False
    return any(kind(top) not in map(kind, under) for top, *under in zip(*rows, strict=False))


def _check(path: Path, numbers: dict[Triple, int], may_have_ids: bool) -> None:
    """Warn of the facts that may not be meant as they are read."""

    def warn_of(facts: Iterable[Triple], trouble: str) -> None:
        facts = list(facts)
        for fact in facts[:1]:
            warn(
                f"{path}, line {numbers[fact]}: {trouble}: {', '.join(fact)} ({len(facts)} in all)"
            )

    # A chain goes on where an object is a subject too.
    subjects = {fact.subject for fact in numbers}
    bare = {re.sub(WRAPPING, "", name).lower() for name in subjects} - {""}
    ends = [fact for fact in numbers if fact.object not in subjects]
    wrapped = [fact for fact in ends if re.sub(WRAPPING, "", fact.object).lower() in bare]
    trouble = "brackets, quotes, tags or letter case keep a chain from going on"
    if wrapped and len(ends) == len(numbers):
        raise UserError(f"{path}, line {numbers[wrapped[0]]}: {trouble}, as in {wrapped[0].object}")
    warn_of(wrapped, trouble)
    lists = (f for f in ends if subjects.intersection(re.split(r" ?[,;|/&] ?| and ", f.object)))
    warn_of(lists, "a list of names is read as one name")
    marks = (fact for fact in numbers if re.fullmatch(MAYBE_NO_VALUE, fact.object))
    warn_of(marks, "a mark such as NA is read as a name")
    uses = Counter(part for fact in numbers for part in (*fact, fact[:2]))
    warn_of(
        (f for f in numbers if all(uses[part] == 1 for part in f)), "a header may be read as a fact"
    )
    if may_have_ids:
        warn_of((f for f in numbers if uses[f[:2]] > 1), "two things of one name are read as one")
