"""Puts the root's files into the package `icap`, so that an installed copy shadows nothing."""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_NAMES = "settings|data|model|prompter|evaluate|train|convert"
_PACKAGED = ("*.py", "*.html", "*.css", "*.txt", "SHA256SUMS")


class PackageHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # The checkout itself goes on the path.
            return
        root = Path(self.root)
        paths = [root / f"{name}.py" for name in _NAMES.split("|")]
        for pattern in _PACKAGED:  # Files such as .DS_Store and ._model.py stay behind.
            paths += [path for path in root.glob(f"icap/**/{pattern}") if path.name[0] != "."]
        self.folder = tempfile.TemporaryDirectory()
        for path in paths:
            text = path.read_text(encoding="utf-8")
            text = re.sub(rf"(?m)^from ({_NAMES}) import ", r"from icap.\1 import ", text)
            text = re.sub(rf"(?m)^import ({_NAMES})$", r"from icap import \1", text)
            copy = Path(self.folder.name, path.relative_to(root).as_posix().removeprefix("icap/"))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text, encoding="utf-8")
        build_data["force_include"][self.folder.name] = "icap"
