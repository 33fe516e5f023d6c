"""A table with a line for each thing, and a column for each of its attributes."""

import re
from collections import Counter

from icap.corpora.tables.lines import (
    Facts,
    Line,
    find_column,
    plain_heading,
    require_width,
    without_title,
)
from icap.errors import UserError, tell, warn
from icap.text import tidy


def facts(lines: list[Line], key: str) -> Facts:
    """Yield a fact for each filled cell: the line's name, the column's heading, and the cell."""
    header, *rows = _from_the_header(lines, key)
    used = {i for line in (header, *rows) for i in line.filled}
    unheaded = used - {*header.filled}
    keys = find_column(list(map(plain_heading, header.cells)), key or header[min(used)])
    if len(keys) != 1 or (not key and (unheaded or _may_be_a_title(header, rows))):
        raise UserError(
            f"{header} may be a title, or lack the column of names. Choose that with --wide "
            f"HEADING or --wide NUMBER. The line has: {', '.join(map(tidy, header.cells))}"
        )
    (subject,) = keys
    relations = ", ".join(header[i] for i in header.filled if i != subject)
    tell(f"{header} is the header: the subject is column {subject + 1}; relations: {relations}")
    if unheaded - {subject}:
        warn(f"{header}: a column that has no heading is left out")

    headings = set(map(plain_heading, header.cells)) - {""}
    seen: dict[str, set[tuple[str, ...]]] = {}  # the lines that each name has had
    for line in rows:
        plain = list(map(plain_heading, line.cells))
        if {*plain} - {""} == headings:  # The header comes again, perhaps in another order.
            subject = plain.index(plain_heading(header[subject]))
            header = line
            continue
        name = line[subject]
        if plain_heading(name) in headings or (line.after_gap and headings & {*plain}):
            raise UserError(f"{line} looks like the header of another table. Split the file.")
        if not name:
            raise UserError(f"{line} has no name. If another column has them, pass --wide KEY.")
        if line.after_gap and line is not rows[0]:
            warn(f"{line} follows a blank line, and is read under the same header")
        if name in seen and tuple(line.cells) not in seen[name]:
            warn(f"{line}: {name} has an earlier line too, and is read as one thing")
        seen.setdefault(name, set()).add(tuple(line.cells))
        require_width(line, header)
        attributes = [[header[i], line[i]] for i in line.filled if i != subject and header[i]]
        if not attributes:  # The line is then counted as skipped.
            attributes = [["", ""]]
        for relation, object_ in attributes:
            yield line.number, [name, relation, object_]


def _from_the_header(lines: list[Line], key: str) -> list[Line]:
    """The header is the first line that has the key, or else the first with enough cells."""
    width = max(len(line.filled) for line in lines)
    least = 3 if width > 3 else 2
    full = [i for i, line in enumerate(lines) if len(line.filled) >= least]
    top = full[0]
    if key and not key.isdecimal():
        with_key = (
            i for i in full[:20] if plain_heading(key) in map(plain_heading, lines[i].cells)
        )
        top = next(with_key, top)
    return without_title(lines, top, least)


def _may_be_a_title(header: Line, rows: list[Line]) -> bool:
    """A line may be a title if it has a date, or if the line under it looks more like a header."""
    if re.search(r"\d+([-/.])\d+\1\d+", " ".join(header.cells)):
        return True
    if not rows:
        return False
    second, *others = rows
    first_cell = plain_heading(second[header.filled[0]])
    if first_cell in ("name", "id", "title") and first_cell not in map(plain_heading, header.cells):
        return True

    # A heading comes up nowhere else, and is unlike the cells under it.
    uses = Counter(line[i] for line in others for i in line.filled)
    cells = [second[i] for i in second.filled]
    if any(uses[cell] or re.search(r"\d", cell) for cell in cells):
        return False
    for i in second.filled:
        under = [line[i] for line in others if line[i]]
        are_numbers = all(re.search(r"\d", cell) for cell in under)
        are_names = second[i].islower() and all(cell[0].isupper() for cell in under)
        recur = len(under) > 2 and sum(uses[cell] > 1 for cell in under) >= 2 / 3 * len(under)
        if len(under) > 1 and (are_numbers or are_names or recur):
            return True
    return False
