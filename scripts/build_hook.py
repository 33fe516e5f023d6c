"""Builds the flat checkout into the package `icap`, so that an installed copy shadows nothing."""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

CHECKOUT_ONLY = ("bench", "peers")  # they need `transformers`


class PackageHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # the flat files themselves go on the path
            build_data["force_include_editable"] = {"launch.py": "icap/launch.py"}
            return
        paths = [p for p in Path(self.root).glob("[a-z]*.py") if p.stem not in CHECKOUT_ONLY]
        ours = "|".join(re.escape(path.stem) for path in paths)
        self.folder = tempfile.TemporaryDirectory()
        Path(self.folder.name, "__init__.py").touch()
        for path in paths:
            text = path.read_text(encoding="utf-8")
            text = re.sub(rf"(?m)^( *)from ({ours}) import ", r"\1from icap.\2 import ", text)
            text = re.sub(rf"(?m)^( *)import ({ours})\b", r"\1from icap import \2", text)
            Path(self.folder.name, path.name).write_text(text, encoding="utf-8")
        build_data["force_include"][self.folder.name] = "icap"
