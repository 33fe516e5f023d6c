"""Our additions to the paper. The stages in `train.py` call each of them by name."""

from collections.abc import Sequence

from data import with_items
from icap.extras.citing import answer_after_citing, cited
from icap.extras.enhancing import Filler, Memorising, Scattering
from icap.extras.noise import Balanced, balance, can_swap, hide_context, hides_context, swap_names
from icap.extras.pointer import Pointer
from icap.rows import Row
from prompter import METHODS
from settings import SUBJECT_FIRST, Settings

__all__ = [
    "Balanced",
    "Filler",
    "Memorising",
    "Pointer",
    "Scattering",
    "additions",
    "answer_after_citing",
    "balance",
    "can_swap",
    "cited",
    "hide_context",
    "hides_context",
    "swap_names",
    "with_items",
]

# These are all of our methods. They join the paper's as soon as this package is imported, so that
# a script finds METHODS["pointer"] without having to call anything first.
METHODS.update(pointer=Pointer, balanced=Balanced)


def additions(
    settings: Settings, rows: Sequence[Row], has_triples: bool, is_lot: bool
) -> list[str]:
    """Name the additions that a run with these settings, rows and data has."""
    methods = [row.method for row in rows if row.family in METHODS]
    has_prompter = any(method.has_prompter for method in methods)
    has_items = settings.mask == "items" or (is_lot and settings.scatter)
    used = {
        "subject-first wording": settings.template == SUBJECT_FIRST and has_triples,
        "prefix space": settings.prefix_space,
        "scattering": settings.enhances and settings.scatter,
        "filler": settings.enhances and settings.filler and not settings.scatter,
        "list items": settings.enhances and has_items,
        "beam search": settings.beams > 1,
        "hiding the context": any(hides_context(method, settings) for method in methods),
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
