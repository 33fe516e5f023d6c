"""Our additions to the paper. A stage builds the paper's training, and `adapt` adds to it.

Importing this package also registers the methods `pointer` and `balanced`, and the `-reask` rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import data
from data import Dataset, Pair
from icap.checkpoints import Training
from icap.extras import reasking as reasking
from icap.extras.citing import CitingReader, cited
from icap.extras.enhancing import FillerTuning, ScatterTuning
from icap.extras.noise import Balanced, balance, hide_context, swap_names
from icap.extras.pointer import Pointer
from icap.parts import Parts
from icap.rows import WITHOUT_RECALL, Row
from icap.settings import SUBJECT_FIRST, Settings


def adapt(training: Training, parts: Parts, dataset: Dataset) -> Training:
    """Add whatever the settings ask for. Under the `paper` preset, that is nothing."""
    settings, name, method = parts.settings, training.name, training.method
    if name == "enhance":
        noisy = ScatterTuning if settings.scatter else FillerTuning if settings.filler else None
        return replace(training, method=noisy(parts, dataset)) if noisy else training

    # The oracle and the pointer never run the PLM in training, so any question will do for them.
    extra, pairs = dataset.extra, training.pairs
    if name == "oracle":
        pairs = pairs + data.reader_pairs(extra, [example.facts for example in extra])
    elif isinstance(method, Pointer):
        pairs = pairs + data.step_pairs(extra)
    training = replace(training, pairs=pairs)
    if settings.cite and answers(name):
        pairs = cited(pairs, dataset.splits["train"] + extra)
        valid = cited(training.valid, dataset.splits["valid"])
        training = replace(training, method=CitingReader(parts), pairs=pairs, valid=valid)
    if settings.swap_names:
        training = swap_names(training, dataset)
    if answers(name) and dataset.relations and not dataset.template.pattern.startswith("{object}"):
        training = replace(training, pairs=spaced(training.pairs), valid=spaced(training.valid))
    if settings.hide_context and method.has_prompter and not isinstance(method, Pointer):
        training = replace(training, noise=partial(hide_context, parts.tokenizer))
    return balance(training, dataset) if isinstance(method, Balanced) else training


def spaced(pairs: Sequence[Pair]) -> list[Pair]:
    """Let a reader say " Mecca", the token that it reads after "is", and not "M" and "ecca"."""
    return [pair._replace(target=f" {pair.target}") for pair in pairs]


def answers(training: str) -> bool:
    """Tell whether a training is that of a reader, which says answers and not facts."""
    return training in WITHOUT_RECALL or training.startswith("reader-")


def additions(settings: Settings, rows: Sequence[Row], has_triples: bool = True) -> list[str]:
    """Name the additions that a run with these settings and rows has."""
    families = {row.family for row in rows}
    used = {
        "subject-first wording": settings.template == SUBJECT_FIRST and has_triples,
        "scattering": settings.enhances and settings.scatter,
        "filler": settings.enhances and settings.filler and not settings.scatter,
        "list items": settings.enhances and settings.mask == "items",
        "hiding the context": settings.hide_context and families & {"icap", "balanced"},
        "swapped names": settings.swap_names and has_triples,
        "extra questions": settings.extra_questions,
        "citing": settings.cite,
        "balancing": "balanced" in families,
        "the pointer": "pointer" in families,
        "re-asking": any(row.kind == "reask" for row in rows),
    }
    return [name for name, on in used.items() if on]
