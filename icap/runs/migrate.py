"""Opening the run.json of an older format. CHANGELOG.md says what each format lacks."""

from pathlib import Path
from typing import Any

from icap.checkpoints import save_checkpoint
from icap.errors import warn
from icap.settings import AUTHORS_TEMPLATE
from icap.tensors import read_tensors

FORMAT = 4
# Older records describe source files and copies under these keys, which nothing reads any more.
UNUSED_KEYS = ("sources", "trained_in", "borrowed_with")
# A setting that an older format lacks had this value then, whatever its default is now.
_OLD_DEFAULTS = {"train_seed": None, "extra_questions": 0, "template": AUTHORS_TEMPLATE}
_WERE_OFF = "swap_names cite hide_context uniform_prompts plain_projection clip_apart".split()
_RETIRED = ("respell", "quick_enhance", "enhance_until")


def migrate(record: dict[str, Any]) -> dict[str, Any]:
    """Return a record of format 1, 2 or 3 as one of today's. The run's other files are the same."""
    settings = dict(record["settings"])
    # Format 1 recorded no flags, so any of its settings may have come from one.
    flags = settings.pop("given", {name: name.replace("_", "-") for name in settings})
    retired = [name.replace("_", "-") for name in _RETIRED if settings.pop(name, False)]
    retired += ["scatter as a second round"] * settings["scatter"]
    if settings["dataset"] == "lot" and not any(settings["sizes"]):
        retired.append("only the facts that chains mention")
    for name in ("respell", "scatter"):
        settings["recipes"].pop(name, None)
    return record | {
        "settings": _OLD_DEFAULTS | dict.fromkeys(_WERE_OFF, False) | settings,
        "flags": sorted({flag.removeprefix("no-") for flag in flags.values()}),
        "keeps_defaults": True,
        "retired": retired if settings["enhance"] else [],
        "dtypes": record.get("dtypes") or {"cpu": "float32"},
    }


def take_up_enhancement(folder: Path, retired: list[str]) -> None:
    """Let today's enhancement start from the weights at which a retired one was cut short."""
    rounds = [folder / "checkpoints" / f"{name}.pt" for name in ("enhance", "respell", "scatter")]
    if saved := [path for path in rounds if path.exists()]:
        warn(f"icap no longer has {', '.join(retired)}. Enhancement starts again from {saved[-1]}.")
        save_checkpoint(rounds[0], {"weights": read_tensors(saved[-1])["weights"]})
    for path in rounds[1:]:
        path.unlink(missing_ok=True)
