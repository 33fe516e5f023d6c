"""`--from BASE`: what a variant inherits, what it copies, and when it is refused."""

import argparse
import shutil
from collections.abc import Collection

from icap.checkpoints import read_log
from icap.errors import UserError, tell, warn
from icap.files import atomic, write_records
from icap.rows import Row
from icap.runs import source
from icap.runs.flags import recipe_flags
from icap.runs.folder import Run
from icap.runs.migrate import FORMAT
from icap.runs.values import Differences, Values, as_flags, changed, differing, flag, flat
from settings import SCRATCH, Settings

NOTHING_CHANGED = (
    "The edit changed nothing that ran: every weight and prediction equals the base's. An edit to "
    "enhancement or to the oracle needs a run without --from."
)
# These settings bear only on what follows the PLM. Any other, such as a new one, bears on the PLM.
_OF_METHODS = """prompter projection-std plain-projection stopper-weight freeze-prompter
random-prompter uniform-prompts clip-apart hide-context copy-embeddings""".split()
_OF_ORACLE = [
    "reader",
    "cite",
    "swap-names",
    "extra-questions",
    "extra data",
    "train-hops",
    "train-questions",
]
_FREE = ["train-seed", "max-steps", "dtype", "steps", "beams"]  # A copy serves any such values.
_AFTER_THE_METHODS = [*_FREE, "reader", "cite", *recipe_flags(["oracle", "reader", "qa"])]


def _after_the_plm(settings: Settings) -> list[str]:
    """List the values that may change while the enhanced PLM stays the same."""
    keys = [*_OF_METHODS, *_OF_ORACLE, *_FREE, *map(flag, settings.options)]
    if settings.plm != SCRATCH:
        keys += ["width", "heads", "layers"]
    return keys + recipe_flags(settings.recipes.keys() - {"enhance"})


def in_words(differences: Differences) -> str:
    return "; ".join(
        f"the {key} has changed" if " " in key else f"--{key} was {was} and is now {now}"
        for key, (was, now) in differences.items()
    )


def copies_methods(args: argparse.Namespace) -> bool:
    """A variant that recalls without the prompt stage takes its base's trained methods."""
    return "recall" in args.stage and "prompt" not in args.stage


def _is_taken_as_it_is(base: Run, ignore_edits: bool) -> bool:
    """After an upgrade, nothing can be told from the edits or from the defaults that differ."""
    return ignore_edits or base.first_format < FORMAT


def inherited_flags(base: Run, given: Values) -> Values:
    """Return a variant's flags: those that were typed for its base, and then its own."""
    typed = base.typed | given
    if "sizes" in given and "max-examples" not in given:
        typed.pop("max-examples", None)
    return typed


def with_defaults_of(run: Run, settings: Settings, free: Collection[str]) -> Settings:
    """Work that other code made keeps its defaults. Only the `free` values may be today's."""
    differences = differing(flat(run.settings), flat(settings))
    kept = {key: was for key, (was, _) in differences.items() if key not in (*free, "dataset")}
    if kept:
        warn(f"keeping the defaults that {run.path} began with: {as_flags(kept)}")
    return changed(settings, kept)


def with_defaults_of_copies(
    base: Run, settings: Settings, given: Values, args: argparse.Namespace
) -> Settings:
    """Keep the defaults that bear on what is copied, if the base began under other code."""
    if not _is_taken_as_it_is(base, args.ignore_edits):
        return settings
    free = [*given, "sizes"] if "max-examples" in given else [*given]
    if not base.flags_unknown:
        free += _AFTER_THE_METHODS if copies_methods(args) else _after_the_plm(settings)
    return with_defaults_of(base, settings, free)


def why_another_plm(base: Run, run: Run, ignore_edits: bool = False) -> str:
    """Say why the run cannot use the base's PLM. The result is empty if it can."""
    differences = base.differences(run, _after_the_plm(run.settings))
    if differences:
        return in_words(differences)
    if "enhance" in base.made and not _is_taken_as_it_is(base, ignore_edits):
        for name in base.made["enhance"].edited_since(source.checksums(run.running)):
            if name in source.ENHANCING:
                return f"its PLM is from before the edit to {name}"
    return ""


def borrow(base: Run, run: Run, methods: list[Row], args: argparse.Namespace) -> None:
    """Record in a new variant what it copies from its base. Refuse one that needs another PLM."""
    refusal = f"--from borrows from {base.path}, but"
    reason = why_another_plm(base, run, args.ignore_edits)
    if reason:
        raise UserError(f"{refusal} {reason}. That needs a run without --from.")

    names = ["enhance"]
    oracle_differs = base.differences(run).keys() & {*_OF_ORACLE, *recipe_flags(["oracle"])}
    if "oracle" in base.trained and not oracle_differs:
        names.append("oracle")
    if copies_methods(args):
        names += [row.training for row in methods if row.recalls]
        differences = base.differences(run, _AFTER_THE_METHODS)
        if differences:
            raise UserError(f"{refusal} {in_words(differences)}. That needs the prompt stage.")
    for name in names:
        base.require(name)

    run.base = str(base.path)
    run.borrowed = names
    run.retired = base.retired
    run.trained = {name: base.trained[name] for name in names}
    run.made = {name: base.made[name] for name in names}
    now = source.checksums(run.running)
    edits = sorted({file for origin in run.made.values() for file in origin.edited_since(now)})
    message = f"borrowed from {base.path}: {', '.join(names)}"
    if edits:
        message += f", trained before the edits to {source.in_words(edits)}"
    tell(message)


def copy_borrowed(base: Run, run: Run) -> None:
    for path in [*map(base.weights_path, run.borrowed), *base.path.glob("knowledge.json")]:
        with atomic(run.path / path.relative_to(base.path)) as partial:
            shutil.copyfile(path, partial)
    texts = source.kept_in(base.path)
    files = [file for origin in run.made.values() for file in origin.source.items()]
    # A user's files stay in the run that imported them.
    ours = [(name, texts[code]) for name, code in files if source.is_ours(name) and code in texts]
    source.keep(run.path, ours)
    entries = (entry for entry in read_log(base.path) if entry["training"] in run.borrowed)
    write_records(run.path / "log.jsonl", entries)


def require_same_base(base: Run, old: Run) -> None:
    """Refuse --from where the folder already holds weights that are not the base's."""
    for name in old.borrowed or ["enhance"]:
        if old.fingerprint(name) != base.fingerprint(name):
            what = "PLM" if name == "enhance" else name
            raise UserError(
                f"{old.path} is another run: its {what} is not the one in {base.path}. "
                "Choose another --out."
            )


def edit_changed_nothing(base: Run, run: Run) -> bool:
    """Tell whether the source was edited, and yet all that the run has made equals the base's."""
    if not (base.edits(run) and run.own_work()):
        return False
    for row in run.rows():
        if row not in base.rows():
            return False
        for ours, theirs in zip(run.predictions(row), base.predictions(row), strict=True):
            if any(ours[key] != theirs[key] for key in ours.keys() & theirs.keys()):
                return False
    # The weights come last, because their files can have gigabytes.
    return all(run.fingerprint(name) == base.fingerprint(name) for name in run.trained)
