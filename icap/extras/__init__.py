"""Our additions to the paper. A stage builds the paper's training, and `adapt` adds to it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import data
from data import Dataset
from icap.checkpoints import Training
from icap.extras.citing import answer_after_citing as answer_after_citing
from icap.extras.citing import cited
from icap.extras.enhancing import Filler, Scattering
from icap.extras.items import with_items as with_items
from icap.extras.noise import Balanced, balance, hide_context, swap_names
from icap.extras.pointer import Pointer
from icap.rows import WITHOUT_RECALL, Row
from icap.settings import SCRATCH, SUBJECT_FIRST, Settings
from prompter import METHODS, Method

# These are all of our methods. They join the paper's as soon as this package is imported, so that
# a script finds METHODS["pointer"] without having to call anything first.
METHODS.update(pointer=Pointer, balanced=Balanced)


def adapt(training: Training, dataset: Dataset) -> Training:
    """Add whatever the settings ask for. Under the `paper` preset, that is nothing."""
    if training.name == "enhance":
        return _adapt_enhancement(training, dataset)
    if answers(training.name):
        return _adapt_reader(training, dataset)
    return _adapt_method(training, dataset)


def _adapt_enhancement(training: Training, dataset: Dataset) -> Training:
    method = training.method
    if method.settings.scatter:
        if method.settings.plm != SCRATCH:  # The decoder learns as fast without the encoder.
            method.plm.encoder.requires_grad_(False)
        return replace(training, noise=Scattering(method, dataset))
    if method.settings.filler:
        return replace(training, noise=Filler(method, dataset))
    return training


def _adapt_method(training: Training, dataset: Dataset) -> Training:
    method = training.method
    if isinstance(method, Pointer):  # It never runs the PLM in training, so any question will do.
        method.learn_triples([*dataset.splits["train"], *dataset.splits["valid"], *dataset.extra])
        training = replace(training, pairs=training.pairs + data.step_pairs(dataset.extra))
    if method.settings.swap_names:
        training = swap_names(training, dataset)
    if _hides_context(type(method), method.settings):
        training = replace(training, noise=partial(hide_context, method.tokenizer))
    if isinstance(method, Balanced):
        training = balance(training, dataset)
    return training


def _adapt_reader(training: Training, dataset: Dataset) -> Training:
    settings = training.method.settings
    if training.name == "oracle":  # It reads gold chains, so any question will do.
        extra = data.reader_pairs(dataset.extra, [example.facts for example in dataset.extra])
        training = replace(training, pairs=training.pairs + extra)
    if settings.cite:
        pairs = cited(training.pairs, dataset.splits["train"] + dataset.extra)
        valid = cited(training.valid, dataset.splits["valid"])
        training = replace(training, pairs=pairs, valid=valid)
    if settings.swap_names:
        training = swap_names(training, dataset)
    return training


def _hides_context(method: type[Method], settings: Settings) -> bool:
    return settings.hide_context and method.has_prompter and not issubclass(method, Pointer)


def answers(training: str) -> bool:
    """Tell whether a training is that of a reader, which says answers and not facts."""
    return training in WITHOUT_RECALL or training.startswith("reader-")


def additions(settings: Settings, rows: Sequence[Row], has_triples: bool = True) -> list[str]:
    """Name the additions that a run with these settings and rows has."""
    methods = [row.method for row in rows if row.family in METHODS]
    has_prompter = any(method.has_prompter for method in methods)
    used = {
        "subject-first wording": settings.template == SUBJECT_FIRST and has_triples,
        "prefix space": settings.prefix_space,
        "scattering": settings.enhances and settings.scatter,
        "filler": settings.enhances and settings.filler and not settings.scatter,
        "list items": settings.enhances and settings.mask == "items",
        "beam search": settings.beams > 1,
        "hiding the context": any(_hides_context(method, settings) for method in methods),
        "copied embeddings": settings.copies_embeddings and has_prompter,
        "swapped names": settings.swap_names and has_triples,
        "extra questions": settings.extra_questions,
        "citing": settings.cite,
        "balancing": any(issubclass(method, Balanced) for method in methods),
        "the pointer": any(issubclass(method, Pointer) for method in methods),
        "only taught facts": any(row.kind == "taught" for row in rows),
        "re-asking": any(row.kind == "reask" for row in rows),
    }
    return [name for name, on in used.items() if on]
