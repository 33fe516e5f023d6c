"""The installed commands.

The source files import each other by their flat names. A wheel keeps them inside one folder,
`icap/`, so that they shadow nothing, and only these commands put that folder on the path.
"""

import sys
from importlib import import_module
from pathlib import Path


def _run(name: str) -> None:
    sys.path.insert(0, str(Path(__file__).parent))
    import_module(name).main()


def train() -> None:
    _run("train")


def evaluate() -> None:
    _run("evaluate")


def convert() -> None:
    _run("convert")
