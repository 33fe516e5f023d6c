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
from icap.files import write_text
from icap.report import figures
from settings import PAPER, SMALL

SUFFIXES = (".html", ".png", ".pdf", ".svg", ".csv")
_PRESET_MODELS = {SMALL.plm, SMALL.prompter, PAPER.plm, PAPER.prompter}


@dataclass
class Report:
    page: Callable[[], str]  # A page may have to load a model, so it is made only if it is wanted.
    panels: list[figures.Panel]
    table: list[list[Any]]

    def write(self, path: Path) -> None:
        suffix = path.suffix.lower()
        if suffix == ".html":
            write_text(path, self.page())
        elif suffix == ".csv":
            text = io.StringIO()
            csv.writer(text, lineterminator="\n").writerows(
                map(_inert, line) for line in self.table
            )
            write_text(path, text.getvalue())
        elif self.panels:
            figures.save(self.panels, path)
        else:
            raise UserError("these runs have no score in common to draw")


def require_suffix(path: Path) -> None:
    """No file of a run has one of these suffixes, so a report never replaces one."""
    for name in (path, path.resolve()):  # A link is written through.
        if name.suffix.lower() not in SUFFIXES:
            raise UserError(f"cannot write {name}. Name a file that ends in {', '.join(SUFFIXES)}.")


def _inert(cell: object) -> object:
    """A spreadsheet would run a text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) else cell


def render(template: str, **values: Any) -> str:
    """Fill in a file of `templates/`. Jinja escapes every value."""
    pages = Environment(loader=PackageLoader("icap.report"), autoescape=True)
    return pages.get_template(template).render(svg=figures.inline, **values)


def last_part(path: object, hub_names: Collection[str] = ()) -> str:
    """Drop a path's folders. A model's name on the hub and a template are no paths."""
    text = str(path)
    if text in hub_names or text in _PRESET_MODELS or "{" in text:
        return text
    return re.split(r"[/\\]", text.rstrip("/\\"))[-1]


def without_folders(command: str, hub_names: Collection[str]) -> str:
    words = []
    for word in shlex.split(command):
        flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        # This is where a command with no --out trains, so a later --from has to name it in full.
        is_default_folder = re.fullmatch(r"runs/[\w.-]+", value)
        words.append(flag + equals + (value if is_default_folder else last_part(value, hub_names)))
    return shlex.join(words)
