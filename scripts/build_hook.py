"""Puts the root's files into the package `icap`, so that an installed copy shadows nothing."""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_ROOT_MODULES = ("data", "model", "prompter", "evaluate", "train", "convert")


class PackageHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # The checkout itself goes on the path.
            return
        root, ours = Path(self.root), "|".join(_ROOT_MODULES)
        paths = [root / f"{name}.py" for name in _ROOT_MODULES]
        package = [p for p in root.glob("icap/**/*") if p.is_file() and p.suffix != ".pyc"]
        self.folder = tempfile.TemporaryDirectory()
        for path in [*paths, *package]:
            text = path.read_text(encoding="utf-8")
            text = re.sub(rf"(?m)^from ({ours}) import ", r"from icap.\1 import ", text)
            text = re.sub(rf"(?m)^import ({ours})$", r"from icap import \1", text)
            copy = Path(self.folder.name, path.relative_to(root).as_posix().removeprefix("icap/"))
            copy.parent.mkdir(exist_ok=True)
            copy.write_text(text, encoding="utf-8")
        build_data["force_include"][self.folder.name] = "icap"
