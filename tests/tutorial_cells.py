"""The tutorial's cells, as the tests run them."""

import json
import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
_CELLS = json.loads((DOCS / "tutorial.ipynb").read_text(encoding="utf-8"))["cells"]
SET_UP, *CELLS = ("".join(cell["source"]) for cell in _CELLS if cell["cell_type"] == "code")
SOLUTIONS = re.findall(r"```python\n(.*?)```", (DOCS / "solutions.md").read_text("utf-8"), re.S)


def short(cell, steps=2):
    """The same cell, with small models, few steps and few questions."""
    small = f"__import__('dataclasses').replace(settings.TINY, max_steps={steps}, width=16)"
    cell = cell.replace("steps=1000", f"steps={steps}")
    return cell.replace("settings.TINY", small).replace('("world")', '("world", sizes=(30, 4, 20))')


def solved(cell):
    return next((own for own in SOLUTIONS if own.split("\n")[0] == cell.split("\n")[0]), cell)
