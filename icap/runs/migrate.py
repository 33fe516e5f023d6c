"""Opening a run of an older format. CHANGELOG.md says what each format lacks."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from icap.checkpoints import save_checkpoint
from icap.corpora.records import Reading
from icap.errors import warn
from icap.files import read_json, stems
from icap.runs import source
from icap.runs.values import Values, by_flag, flag
from icap.tensors import read_tensors
from icap.tokenizer import Tokenizer
from settings import AUTHORS_TEMPLATE, PAPER_DATASETS, Settings

FORMAT = 7
# Older records describe source files and copies under these keys, which nothing reads any more.
_UNUSED_KEYS = ("sources", "trained_in", "borrowed_with", "flags")
# A setting that an older format lacks had this value then, whatever its default is now.
_OLD_DEFAULTS = {"train_seed": None, "extra_questions": 0, "template": AUTHORS_TEMPLATE}
_WERE_OFF = "swap_names cite hide_context uniform_prompts plain_projection clip_apart".split()
# Our settings have moved to the root, so a settings.py in an older run is its user's.
_MOVED = {"icap/settings.py": "settings.py", "settings.py": "./settings.py"}
_RETIRED = ("respell", "quick_enhance", "enhance_until")


def migrate(record: dict[str, Any], version: int, folder: Path) -> dict[str, Any]:
    """Return an older record as one of today's. The run's other files are the same."""
    if version < 4:
        record = _to_format_4(record)
    if version < 5:
        record = _to_format_5(record, version)
    if version < 6:
        record = _to_format_6(record, folder)
    if record["settings"]["dataset"] not in ("world", *PAPER_DATASETS):
        # Sentences in scripts without spaces had other clozes, which must not shut the run out.
        record["checksums"].pop("enhancement", None)
    return record


def _to_format_6(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Format 5 has one source and dtype for a whole run, and lists the weights that are older."""
    settings = record["settings"] = {"beams": 1, "prefix_space": False} | record["settings"]
    checksums = record.pop("source")
    if (folder / "source.json").exists():  # Today's checksums leave the comments out.
        texts = read_json(folder / "source.json")
        checksums = {name: source.checksum(texts[name]) for name in checksums}
    device, dtype = [*record.pop("dtypes").items()][-1]
    seed = settings["seed"] if settings["train_seed"] is None else settings["train_seed"]
    values = {"train-seed": seed, "max-steps": settings["max_steps"], "dtype": dtype}
    hardware = record.pop("hardware", {})
    predates = record.pop("predates", {})
    record.pop("keeps_defaults", None)

    recalled = sorted(path.stem for path in folder.glob("predictions/*.jsonl"))
    record |= {"made": {}, "sources": []}
    for work in [*record["trained"], *stems(folder / "checkpoints", ".pt"), *recalled]:
        files = checksums | dict.fromkeys(predates.get(work, ()), "older")
        origin = {"values": values, "device": device, "hardware": hardware.get(work, {})}
        record["made"][work] = origin | {"source": len(record["sources"])}
        record["sources"].append({_MOVED.get(name, name): files[name] for name in files})
    return record


def _to_format_5(record: dict[str, Any], version: int) -> dict[str, Any]:
    # Format 4 has entries such as {"lora": "lora.py 3f2a…"}, and an empty one for each of ours.
    entries = [entry.rpartition(" ") for entry in record.get("source", {}).values() if entry]
    return {key: value for key, value in record.items() if key not in _UNUSED_KEYS} | {
        "settings": {"copy_embeddings": False} | record["settings"],
        "source": {name: checksum for name, _, checksum in entries},
        "typed": _typed(record["settings"], record["flags"]),
        # A variant listed only its own flags, and not those of its base.
        "flags_unknown": version == 1 or bool(record.get("borrowed")),
        "first_format": version,
    }


def _to_format_4(record: dict[str, Any]) -> dict[str, Any]:
    settings = dict(record["settings"])
    # Format 1 recorded no flags, so any of its settings may have come from one.
    flags = settings.pop("given", {name: flag(name) for name in settings})
    retired = []
    for name in _RETIRED:
        if settings.pop(name, False):
            retired.append(flag(name))
    if settings["scatter"]:
        retired.append("scatter as a second round")
    if settings["dataset"] == "lot" and not any(settings["sizes"]):
        retired.append("only the facts that chains mention")
    for name in ("respell", "scatter"):
        settings["recipes"].pop(name, None)
    return record | {
        "settings": _OLD_DEFAULTS | dict.fromkeys(_WERE_OFF, False) | settings,
        "flags": [name.removeprefix("no-") for name in flags.values()],
        "retired": retired if settings["enhance"] else [],
        "dtypes": record.get("dtypes") or {"cpu": "float32"},
    }


def _typed(settings: dict[str, Any], flags: list[str]) -> Values:
    """An older format names the flags that were typed. Their values are in its settings."""
    values = by_flag(settings)
    names = {"sizes" if name == "max-examples" else name for name in flags} - {"dataset"}
    return {name: values[name] for name in sorted(names) if values.get(name) is not None}


def reading_of(first_format: int) -> Reading:
    """A run goes on reading its data as it did when it began."""
    return Reading(true_is_yes=first_format >= 4, mends_text=first_format >= 5)


def began_with_lists(first_format: int, settings: Settings) -> bool:
    """Before format 5, LoT was taught as the authors' lists unless `--mask items` was given."""
    return first_format < 5 and settings.mask != "items"


def reader_tokenizer(first_format: int, settings: Settings, tokenizer: Tokenizer) -> Tokenizer:
    """Formats 4 and 5 had the prefix space before an answer, but not before a reader's inputs.

    That held only for triples whose wording does not begin with the object.
    """
    if first_format not in (4, 5) or settings.template.startswith("{object}"):
        return tokenizer
    for_answers: Any = deepcopy(tokenizer)
    for_answers.add_prefix_space()
    for_answers.join = tokenizer.join
    return for_answers


def take_up_enhancement(folder: Path, retired: list[str]) -> None:
    """Let today's enhancement start from the weights at which a retired one was cut short."""
    rounds = [folder / "checkpoints" / f"{name}.pt" for name in ("enhance", "respell", "scatter")]
    saved = [path for path in rounds if path.exists()]
    if saved:
        warn(f"icap no longer has {', '.join(retired)}. Enhancement starts again from {saved[-1]}.")
        save_checkpoint(rounds[0], {"weights": read_tensors(saved[-1])["weights"]})
    for path in rounds[1:]:
        path.unlink(missing_ok=True)
