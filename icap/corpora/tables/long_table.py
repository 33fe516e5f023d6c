"""A table with a line for each fact: finding its subject, relation and object."""

import re
from collections import Counter
from collections.abc import Sequence

from icap.corpora.tables.lines import (
    Facts,
    Line,
    find_column,
    plain_heading,
    require_width,
    without_title,
)
from icap.errors import UserError, tell, warn

_HEADINGS = {
    "subject": "subj s head entity entity1",
    "relation": "relationship rel predicate property r p",
    "object": "obj o tail entity2 value",
}
_ENDS = {"source": "subject", "from": "subject", "target": "object", "to": "object"}
_REMEDY = (
    "Pass --columns SUBJECT RELATION OBJECT, by heading or by number, or pass --wide if each line "
    "is one thing and each column is an attribute."
)
# A further column may say whether each line is true.
_TRUE_MARK = r"\+?1(\.0+)?|\+|t|y|yes|✓|✔|true|pos"
_FALSE_MARK = r"0(\.0+)?|[-−]1(\.0+)?|[-−]|f|n|no|✗|✘|neg"
_SAYS_FALSE = (
    r"(is)?(false|untrue|nevertrue|incorrect|wrong|negative|negated|invalid|fake|corrupted|"
    r"refute[sd]|rejected|retracted|deprecated|contradiction)"
)


def facts(lines: list[Line], columns: Sequence[str]) -> Facts:
    """Yield each line's subject, relation and object. Joined files may have several headers."""
    width = max(len(line.cells) for line in lines)
    numbered = [int(c) - 1 for c in columns] if all(map(str.isdecimal, columns)) else []
    headers = [i for i, line in enumerate(lines[:20]) if header_columns(line, columns)]
    if columns and not numbered and not headers:
        raise UserError(f"{lines[0]}: no header here has the columns {', '.join(columns)}")
    if numbered and not 0 <= min(numbered) <= max(numbered) < width:
        raise UserError(f"--columns counts from 1, and the table has {width} columns")
    full = (i for i, line in enumerate(lines) if len(line.filled) >= 3)
    lines = without_title(lines, headers[0] if headers else next(full), least=3)

    for header, rows in _blocks(lines, columns):
        if numbered:
            taken = numbered
        elif header:
            taken = _only_reading(header, columns)
        else:
            taken = _three_columns(lines)
        _tell_columns(header, rows, taken)
        for line in rows:
            require_width(line, header)
        _refuse_false_lines(header, rows, set(range(width)) - {*taken})
        if header:
            _warn_of_namesakes(header, rows, taken)
        for line in rows:
            yield line.number, [line[i] for i in taken]


def _blocks(lines: list[Line], columns: Sequence[str]) -> list[tuple[Line | None, list[Line]]]:
    """Group the lines under their headers. A header that only comes again starts no new block."""
    blocks: list[tuple[Line | None, list[Line]]] = [(None, [])]
    for line in lines:
        header, rows = blocks[-1]
        if not header_columns(line, columns):
            rows.append(line)
        elif not header or line.cells != header.cells:
            blocks.append((line, []))
    return [(header, rows) for header, rows in blocks if header or rows]


def header_columns(line: Line, columns: Sequence[str]) -> list[list[int]]:
    """If the line is a header, list the columns that could be the subject, relation and object."""
    headings = list(map(plain_heading, line.cells))
    filled = line.filled
    if not all(map(str.isdecimal, columns)):
        choices = [find_column(headings, column) for column in columns]
    elif list(filter(None, headings)) == list(map(str, range(max(len(filled), 3)))):
        choices = [filled[:-2], filled[1:-1], filled[2:]]  # pandas writes the header 0,1,2.
    else:
        # A column such as subjectLabel is as likely to be the subject as the column subject itself.
        headings = [re.sub("(?<=.)(label|name)$", "", heading) for heading in headings]
        if len(filled) == 3:  # Beside other columns, these may be a fact's source or dates.
            headings = [_ENDS.get(heading, heading) for heading in headings]
        choices = []
        for role, others in _HEADINGS.items():
            wanted = [role] if role in headings else others.split()
            choices.append([i for i, heading in enumerate(headings) if heading in wanted])
    return choices if all(choices) else []


def _only_reading(header: Line, columns: Sequence[str]) -> list[int]:
    choices = header_columns(header, columns)
    if any(len(candidates) > 1 for candidates in choices):
        named = " ".join("|".join(header[i] for i in candidates[:4]) for candidates in choices)
        raise UserError(f"{header}: two readings fit. Pass --columns {named}.")
    return [candidates[0] for candidates in choices]


def _tell_columns(header: Line | None, rows: list[Line], taken: list[int]) -> None:
    if len(set(taken)) < 3:
        raise UserError("--columns needs three different columns")
    named = [f"{i + 1} ({header[i]})" if header else i + 1 for i in taken]
    roles = "the subject is column {}, the relation {} and the object {}".format(*named)
    tell(f"{header} is the header: {roles}" if header else f"{rows[0]} is the first fact: {roles}")


def _three_columns(lines: list[Line]) -> list[int]:
    """With no header, take three columns in their order, if nothing suggests another reading."""
    top = lines[0]
    used = sorted({i for line in lines for i in line.filled})
    if len(used) > 3:
        line = max(lines, key=lambda line: len(line.filled) > 3)
        raise UserError(f"{line}: more than three columns, and no known header. {_REMEDY}")
    if len(lines) == 1:
        return used
    first, middle, last = (Counter(line[i].lower() for line in lines if line[i]) for i in used)
    # A name may be both a subject and an object, but a relation is seldom either. Where no name
    # is, we go by the fact that relations repeat more than names do.
    is_names = len(middle.keys() & (first | last).keys()) > len(middle) / 3
    is_names |= len(middle) > max(100, 2 * len(first))
    links = bool(first.keys() & last.keys()) and len(middle) <= max(len(last), 10)
    repeats = len(middle) < len(last) and len(middle) <= max(len(lines) / 2, 2 * len(first))
    if is_names or not (links or repeats):
        raise UserError(f"{top}: the middle column does not look like relations. {_REMEDY}")
    # A header's cells come up on no other line. In a wide table, each name has one line.
    others = {line[i].lower() for line in lines if line.cells != top.cells for i in used}
    could_be_wide = len(first) == len(lines) and middle[top[used[1]].lower()] == 1 and not links
    if could_be_wide or others.isdisjoint(top[i].lower() for i in used):
        raise UserError(f"{top} could be a header or a fact. {_REMEDY}")
    return used


def _refuse_false_lines(header: Line | None, rows: list[Line], unused: set[int]) -> None:
    """Refuse a table in which a column that we do not read marks some of the lines as false."""
    for column in sorted(unused):
        first_with: dict[str, Line] = {}  # each of the column's values, with its first line
        for line in rows:
            first_with.setdefault(line[column].lower(), line)
        first_with.pop("", None)
        if len(first_with) > 6:  # That is too many for a verdict.
            continue
        true = [mark for mark in first_with if re.fullmatch(_TRUE_MARK, mark)]
        false = [mark for mark in first_with if re.fullmatch(_FALSE_MARK, mark)]
        if header and re.fullmatch(_SAYS_FALSE, plain_heading(header[column])):
            marks = [mark for mark in first_with if mark not in (*false, "false")]
        else:
            marks = [mark for mark in first_with if re.fullmatch(_SAYS_FALSE, plain_heading(mark))]
            # One other value may be the column's heading, or stand for "unknown".
            if true and len(true) + len(false) >= len(first_with) - 1:
                marks += false
        if marks:
            line = first_with[marks[0]]
            name = f"{column + 1} ({header[column]})" if header else column + 1
            raise UserError(
                f"{line}: column {name} has {line[column]}, which may mark the line as false. "
                "Delete the lines that are false, or else that column."
            )


def _warn_of_namesakes(header: Line, rows: list[Line], taken: list[int]) -> None:
    """A column of names, such as subjectLabel, may have its IDs in another, such as subject."""

    def stem(column: int) -> str:
        return re.sub("(label|name|id)$", "", plain_heading(header[column]))

    subject, _, object_ = taken
    pairs = [(i, j) for i in (subject, object_) for j in header.filled if stem(i) == stem(j)]
    ids: dict[str, set[str]] = {}
    for line in rows:
        for name, id_ in ((line[i], line[j]) for i, j in pairs if i != j and line[j]):
            known = ids.setdefault(name, set())
            if len(known) == 1 and id_ not in known:
                warn(f"{line}: {name} has several IDs, but is read as one thing")
            known.add(id_)
