"""Cutting a table's file into lines and cells, and what long and wide tables share."""

import csv
import io
import re
import unicodedata
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from icap.errors import UserError, tell
from icap.files import read_text
from icap.text import tidy, visible

MOST_LINES = 500_000
MOST_BYTES = 50_000_000
_OTHER_FORMATS = {
    "N-Triples or Turtle": r"(?m)\A(#.*\n|\n)*(<\S+>|_:\S+)\s+<\S+>\s+.*\.\s*$|^@prefix ",
    "JSON": r'\A\s*(\[\s*)*(\{\s*"[^"]*"\s*:|\[\s*")',
}
Facts = Iterator[tuple[int, list[str]]]  # each fact's line number, and its three cells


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


def read_table(path: Path) -> str:
    """Return the file's text. Refuse a file that is too large, or is no table."""
    if path.suffix.lower() == ".xls" or zipfile.is_zipfile(path):
        raise UserError(f"{path} is a spreadsheet or an archive. Export the table as CSV (UTF-8).")
    too_large = UserError(f"{path} is too large: the limits are {MOST_LINES:,} facts and 50 MB")
    if path.stat().st_size > MOST_BYTES:
        raise too_large
    text = read_text(path)
    if text.count("\n") > MOST_LINES + 1:
        raise too_large
    if "\0" in text:
        number = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{path}, line {number} has a NUL byte. Save the file as UTF-8 text.")
    for name, pattern in _OTHER_FORMATS.items():
        if re.search(pattern, text[:100_000]):
            raise UserError(f"{path}, line 1: this is {name}. Export the facts as a CSV file.")
    return text


def split_table(path: Path, text: str, separator: str, least: int) -> list[Line]:
    """Split the whole text. Refuse it if its quotes are broken, or no line has `least` cells."""
    if separator in ("tab", r"\t"):
        separator = "\t"
    if len(separator) != 1 or separator in '"\r\n':
        raise UserError("--separator takes one character other than a quote, or the word tab")
    lines, bad_quote = split(path, text, separator)
    # Programs often write tabs and pipes with no quoting at all. With commas, that is a mistake.
    if bad_quote and separator in ",;":
        raise UserError(f'{path}, line {bad_quote}: a quote is out of place. Double it: ""')
    width = max((len(line.filled) for line in lines), default=0)
    if width < least:
        raise UserError(f"{path} has no rows of three columns. Does it need --wide or --separator?")

    # A quote that is left open swallows the next lines. Their separators, unlike prose's commas,
    # have no space after them, unless all of the file's do.
    spaced = text.count(separator) <= 2 * text.count(f"{separator} ") + 1
    between = re.escape(separator) + ("" if spaced else "(?! )")
    for line in lines:
        if any("\n" in cell and len(re.findall(between, cell)) >= width - 1 for cell in line.cells):
            raise UserError(f"{line} has a cell that holds whole rows. Is a quote left open?")
    return lines


def split(path: Path, text: str, separator: str, quoting: int = 0) -> tuple[list[Line], int]:
    """Return the lines, and the number of one with a bad quote. Then all quotes stay as text."""
    csv.field_size_limit(2**31 - 1)
    edge = re.escape(separator)  # The reader refuses spaces after a closing quote, so they go.
    unpadded = re.sub(rf'(?m)(?<![^{edge}\n]) *("[^"]*(?:""[^"]*)*") *(?={edge}|$)', r"\1", text)
    options = {"delimiter": separator, "quoting": quoting, "skipinitialspace": True, "strict": True}
    reader = csv.reader(io.StringIO(unpadded), **options)  # type: ignore[arg-type]
    lines = []
    number = 1
    after_gap = False
    try:
        for cells in reader:
            # The dashes under a Markdown table's header count as a blank line.
            is_blank = all(re.fullmatch(r"(:?-{3,}:?)?", cell.strip()) for cell in cells)
            if not is_blank:
                lines.append(Line(path, number, cells, after_gap))
            number = reader.line_num + 1
            after_gap = is_blank
    except csv.Error as error:
        if quoting == csv.QUOTE_NONE:
            raise UserError(f"{path}, line {number} cannot be read: {error}") from None
        lines, _ = split(path, text, separator, csv.QUOTE_NONE)
        return lines, number
    return lines, 0


def plain_heading(heading: str) -> str:
    """Return the form in which headings are compared: "Subject_Label" is "subjectlabel"."""
    return re.sub(r"[\s_?:-]", "", unicodedata.normalize("NFKC", visible(heading))).lower()


def find_column(headings: list[str], column: str) -> list[int]:
    """Find a column by its number from 1, or else among the plain headings."""
    if column.isdecimal() and 0 < int(column) <= len(headings):
        return [int(column) - 1]
    return [i for i, name in enumerate(headings) if name and name == plain_heading(column)]


def without_title(lines: list[Line], top: int, least: int) -> list[Line]:
    """Drop the lines above `lines[top]`. Refuse to drop what may be facts of `least` cells."""
    full = [line for line in lines[:top] if len(line.filled) >= least]
    below = {line[i] for line in lines[top + 1 :] for i in line.filled} if full else set()
    for line in full:
        # A title may have commas too, but it is short, and has no name or relation of the table.
        if len(full) > 2 or any(line[i] in below and not line[i].isdecimal() for i in line.filled):
            raise UserError(
                f"{line} looks like a row, but stands above the header in line "
                f"{lines[top].number}. Move the header to the top, or delete the lines above it."
            )
    for line in lines[:top]:
        tell(f"{line} is taken for a title: {tidy(' '.join(line.cells))[:60]}")
    return lines[top:]


def require_width(line: Line, header: Line | None) -> None:
    if header and line.filled[-1] >= len(header.cells):
        raise UserError(f"{line} has more cells than the header. Is a name's quoting lost?")
