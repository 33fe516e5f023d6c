"""Puts the root's files into the package `icap`, so that an installed copy shadows nothing."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_PACKAGED = ("*.py", "*.html", "*.css", "*.txt", "SHA256SUMS")


class PackageHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # The checkout itself goes on the path.
            return
        root = Path(self.root)
        shadowing = runpy.run_path(str(root / "icap" / "shadowing.py"))
        names = shadowing["ROOT_MODULES"]
        paths = [root / f"{name}.py" for name in names]
        for pattern in _PACKAGED:  # Files such as .DS_Store and ._model.py stay behind.
            paths += [path for path in root.glob(f"icap/**/{pattern}") if path.name[0] != "."]
        self.folder = tempfile.TemporaryDirectory()
        for path in paths:
            text = shadowing["rewritten"](path.read_text(encoding="utf-8"), names)
            copy = Path(self.folder.name, path.relative_to(root).as_posix().removeprefix("icap/"))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text, encoding="utf-8")
        build_data["force_include"][self.folder.name] = "icap"
