"""The disk that a command's trainings will take."""

import shutil

import torch

from icap.errors import UserError, warn
from icap.runs.folder import is_reader, tensors_to_save
from icap.runs.job import Job
from settings import SCRATCH

IN_WORDS = (
    "The weights will take {disk_gb:.3g} GB, and checkpoints up to {checkpoint_gb:.3g} GB more."
)


def disk_needed(job: Job) -> dict[str, float]:
    """Return the GB of weights that will stay, and the most that checkpoints add meanwhile."""
    run = job.run
    kept = 0
    temporary = 0
    for name in [*job.to_train("enhance"), *job.to_train("prompt"), *job.to_train("read")]:
        with torch.device("meta"):
            method = run.build(name, run.bart(SCRATCH, "reader" if is_reader(name) else "plm"))
        kept += sum(tensor.nbytes for tensor in tensors_to_save(name, method).values())
        # A checkpoint has the weights, AdamW's two moments and the best epoch's weights. It exists
        # twice while it is being replaced.
        trained = sum(p.nbytes for p in method.parameters() if p.requires_grad)
        temporary = max(temporary, 2 * 4 * trained)
    return {"disk_gb": kept / 1e9, "checkpoint_gb": temporary / 1e9}


def require_disk(job: Job) -> None:
    """Refuse trainings whose weights will not fit, and warn if their checkpoints might not."""
    folder = job.run.path
    needed = disk_needed(job)
    checkpoints = sum(path.stat().st_size for path in folder.glob("checkpoints/*"))
    free = (shutil.disk_usage(folder).free + checkpoints) / 1e9
    message = f"{folder} has {free:.3g} GB of disk. {IN_WORDS.format(**needed)}"
    if free < needed["disk_gb"]:
        raise UserError(f"{message} Free some space, or train fewer readers (--read-rows).")
    if free < sum(needed.values()):
        warn(message)
