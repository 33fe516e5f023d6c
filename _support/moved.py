"""Released names that now live in another module, and can still be imported from the old one."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

# For each old module: the new modules, and the names that each of them now holds.
_MOVED = {
    "train": {
        "commands.train": "main",
        "commands._released": "enhance prompt recall read run_stages recall_rows fit",
        "checkpoints": "Journal",
        "corpora": "load_dataset",
        "devices": "compile_layers",
        "flags": "parse_flags",
        "runs": "Run",
        "_support.log": "LOG_EVERY",
    },
    "evaluate": {
        "commands.evaluate": "main",
        "commands._asking": "Reasoner load check_reask",
        "commands.train": "probe_knowledge",
        "commands._released": "recaller answer ask reader_of",
        "report": "report",
        "results": "Reply",
        "runs": "Run",
    },
    "prompter": {"rows": "reask", "_support.parts": "blueprint build_bart build_prompter"},
    "data": {"corpora": "take", "_support.text": "split_chains"},
    "metrics": {"corpora": "read_predictions"},
    "flags": {"commands.evaluate": "parse_evaluate_flags"},
    "cost": {"commands._released": "check_disk estimate"},
}
_PREFIX = __name__.removesuffix("_support.moved")  # This is "icap." in an installed copy.


def moved_names(module: str) -> Callable[[str], Any]:
    """Return a `__getattr__` for the module, which imports a name's new home on first use."""
    table = _MOVED.get(module.removeprefix(_PREFIX), {})
    homes = {name: home for home, names in table.items() for name in names.split()}

    def find(name: str) -> Any:
        if name == "__all__":  # `from train import *` asks for this list.
            return [own for own in (*vars(sys.modules[module]), *homes) if own[0] != "_"]
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(import_module(_PREFIX + homes[name]), name)

    return find
