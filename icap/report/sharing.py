"""What every report has: a page, a figure and a table, written by the file's suffix.

A report is made to be shared, so it shows no folder of a path, and a user's text stays text.
"""

import csv
import io
import re
import shlex
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from icap.errors import UserError
from icap.files import atomic
from icap.report import figures
from settings import PAPER, SMALL

# For each suffix, this is how a file begins if it is one of our reports.
_OURS = {
    ".html": rb"\s*<!doctype html>.{0,200}<title>icap: ",
    ".png": rb".{0,100}Software\0icap",
    ".pdf": rb"%PDF-1\.4\n%\xac\xdc.*/Creator \(icap\)",
    ".svg": rb".{0,1000}<dc:title>icap</dc:title>",
    ".csv": rb"(run,)?row,(hops,)?metric,(score|base,this,difference),low,high,",
}
_PRESET_MODELS = {SMALL.plm, SMALL.prompter, PAPER.plm, PAPER.prompter}


@dataclass
class Report:
    page: Callable[[], str]  # A page may have to load a model, so it is made only if it is wanted.
    panels: list[figures.Panel]
    records: list[dict[str, Any]]  # the lines of the table
    cautions: list[str]

    def write(self, path: Path) -> None:
        kind = path.suffix[1:].lower()
        if kind == "html":
            content = self.page().encode()
        elif not self.panels:
            raise UserError("there is no score to show yet")
        elif kind == "csv":
            content = self._table().encode()
        else:
            content = figures.drawn(self.panels, kind, self.cautions)
        with atomic(path) as partial:
            partial.write_bytes(content)

    def _table(self) -> str:
        """Every line has the cautions, so that no filter loses them. An empty column is dropped."""
        records = [
            record | {"cautions": " ".join(self.cautions) or None} for record in self.records
        ]
        columns = [key for key in records[0] if any(record[key] is not None for record in records)]
        lines = [[_inert(record[key]) for key in columns] for record in records]
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([columns, *lines])
        return text.getvalue()


def require_free(path: Path) -> None:
    """A report takes the place of an empty file or of an earlier report, but of nothing else."""
    beginning = _OURS.get(path.suffix.lower())
    if not beginning:
        raise UserError(f"cannot write {path}. Name a file that ends in {', '.join(_OURS)}.")
    content = path.read_bytes() if path.is_file() else b""
    if content and not re.match(beginning, content, re.DOTALL):
        raise UserError(f"{path} exists, and is not a report of ours. Name a file that is new.")


def _inert(cell: object) -> object:
    """A spreadsheet would run a text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell


def render(template: str, **values: Any) -> str:
    """Fill in a file of `templates/`. Jinja escapes every value."""
    pages = Environment(loader=PackageLoader("icap.report"), autoescape=True)
    return pages.get_template(template).render(svg=figures.inline, **values)


def last_part(value: object, flag: str = "", hub_names: Collection[str] = ()) -> str:
    """Drop a path's folders. The value of --template and a model's name on the hub are no paths."""
    text = str(value)
    if flag == "--template" or text in hub_names or text in _PRESET_MODELS:
        return text
    return re.split(r"[/\\]", text.rstrip("/\\"))[-1]


def without_folders(command: str, hub_names: Collection[str]) -> str:
    words = []
    flag = ""
    for word in shlex.split(command):
        start = ""
        if word.startswith("--"):
            flag, equals, word = word.partition("=")
            start = flag + equals
        # This is where a command with no --out trains, so a later --from has to name it in full.
        is_default_folder = re.fullmatch(r"runs/[\w.-]+", word)
        words.append(start + (word if is_default_folder else last_part(word, flag, hub_names)))
    return shlex.join(words)
