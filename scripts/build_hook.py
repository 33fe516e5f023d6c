"""Builds the flat checkout into the package `icap`, so that an installed copy shadows nothing."""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

CHECKOUT_ONLY = ("bench", "peers")  # These need `transformers`.
_FOLDERS = ("_support", "commands")


class PackageHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # The flat files themselves go on the path.
            build_data["force_include_editable"] = {"launch.py": "icap/launch.py"}
            return
        root = Path(self.root)
        paths = [path for path in root.glob("[a-z]*.py") if path.stem not in CHECKOUT_ONLY]
        ours = "|".join([*(re.escape(path.stem) for path in paths), *_FOLDERS])
        paths += [path for folder in _FOLDERS for path in root.glob(f"{folder}/*.py")]
        self.folder = tempfile.TemporaryDirectory()
        Path(self.folder.name, "__init__.py").touch()
        for path in paths:
            text = path.read_text(encoding="utf-8")
            text = re.sub(rf"(?m)^( *)from ((?:{ours})(?:\.\w+)? import )", r"\1from icap.\2", text)
            text = re.sub(rf"(?m)^( *)import ({ours})\b", r"\1from icap import \2", text)
            copy = self.folder.name / path.relative_to(root)
            copy.parent.mkdir(exist_ok=True)
            copy.write_text(text, encoding="utf-8")
        build_data["force_include"][self.folder.name] = "icap"
