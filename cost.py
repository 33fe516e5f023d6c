"""The disk that a run's remaining trainings need. `commands/_estimate.py` has time and memory."""

import shutil
from typing import TYPE_CHECKING

import torch

from _support.moved import moved_names
from errors import UserError, warn
from rows import recipe_of
from runs import Run, method_class, own_tensors
from settings import SCRATCH


def disk_needed(run: Run, trainings: list[str]) -> tuple[int, int]:
    """Return the bytes of weights that will stay, and the most that checkpoints add meanwhile."""
    kept = temporary = 0
    for name in trainings:
        with torch.device("meta"):
            plm = run.bart(SCRATCH, "reader" if recipe_of(name) in ("oracle", "reader") else "plm")
            method = method_class(name)(run.parts(name, plm, pretrained=False))
        kept += sum(tensor.nbytes for tensor in own_tensors(method).values())
        trained = sum(p.nbytes for p in method.parameters() if p.requires_grad)
        # A checkpoint has the weights, AdamW's two moments and, except in enhancement, the best
        # epoch's weights. It exists twice while it is being replaced.
        copies = 3 * bool(run.settings.rounds) if name == "enhance" else 4
        temporary = max(temporary, 2 * copies * trained)
    return kept, temporary


def require_disk(run: Run, trainings: list[str]) -> None:
    """Refuse trainings whose weights will not fit, and warn if their checkpoints might not."""
    kept, temporary = disk_needed(run, trainings)
    free = shutil.disk_usage(run.path).free
    free += sum(run.checkpoint_path(name).stat().st_size for name in run.unfinished())
    message = (
        f"{run.path} has {free / 1e9:.3g} GB of disk. The weights will take {kept / 1e9:.3g} GB, "
        f"and checkpoints up to {temporary / 1e9:.3g} GB more. Free some space, choose another "
        "--out, or train fewer readers (--read-rows)."
    )
    if free < kept:
        raise UserError(message)
    if free < kept + temporary:
        warn(message)


if not TYPE_CHECKING:
    __getattr__ = moved_names(__name__)
