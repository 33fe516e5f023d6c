"""What a command costs: the disk that it needs, and `--estimate`."""

import json
import math
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any

import torch

from icap.checkpoints import Journal, Progress, Training
from icap.devices import Machine
from icap.errors import UserError, warn
from icap.runs.folder import Run, is_reader, own_tensors
from icap.runs.job import Job
from icap.settings import SCRATCH
from icap.text import markdown
from icap.tokenizer import Tokenizer
from prompter import Method

_TRIAL_STEPS = 9
_DISK = "The weights will take {disk_gb:.3g} GB, and checkpoints up to {checkpoint_gb:.3g} GB more."


def disk_needed(job: Job) -> dict[str, float]:
    """Return the GB of weights that will stay, and the most that checkpoints add meanwhile."""
    run, kept, temporary = job.run, 0, 0
    for name in [*job.to_train("enhance"), *job.to_train("prompt"), *job.to_train("read")]:
        with torch.device("meta"):
            method = run.build(name, run.bart(SCRATCH, "reader" if is_reader(name) else "plm"))
        kept += sum(tensor.nbytes for tensor in own_tensors(name, method).values())
        # A checkpoint has the weights, AdamW's two moments and the best epoch's weights. It exists
        # twice while it is being replaced.
        trained = sum(p.nbytes for p in method.parameters() if p.requires_grad)
        temporary = max(temporary, 2 * 4 * trained)
    return {"disk_gb": kept / 1e9, "checkpoint_gb": temporary / 1e9}


def require_disk(job: Job) -> None:
    """Refuse trainings whose weights will not fit, and warn if their checkpoints might not."""
    needed, free = disk_needed(job), shutil.disk_usage(job.run.path).free / 1e9
    free += sum(path.stat().st_size for path in job.run.path.glob("checkpoints/*")) / 1e9
    message = f"{job.run.path} has {free:.3g} GB of disk. {_DISK.format(**needed)}"
    if free < needed["disk_gb"]:
        raise UserError(f"{message} Free some space, or train fewer readers (--read-rows).")
    if free < sum(needed.values()):
        warn(message)


@contextmanager
def stand_in(run: Run) -> Iterator[None]:
    """Move the run to a temporary copy of its folder, so that an estimate changes nothing."""
    if run.machine.processes > 1:
        raise UserError("--estimate times one process. Run it without torchrun.")
    with tempfile.TemporaryDirectory(prefix="estimate-") as folder:
        if run.path.exists():
            shutil.copytree(run.path, folder, ignore=lambda *_: ["checkpoints"], dirs_exist_ok=True)
        run.path = Path(folder)
        yield


@dataclass
class _Sampling(Machine):
    """Does one batch of each `map`, and notes the seconds that the other batches would take."""

    untaken: float = 0.0
    repeats: float = 1.0  # During a training, each validation stands for this many.
    memory: list[int] = field(default_factory=list)

    def map(self, work: Callable[[Any], Any], items: Sequence[Any], label: str = "") -> list[Any]:
        some = items[:: max(len(items) // self.micro_batch, 1)][: self.micro_batch]
        began, results = time.perf_counter(), super().map(work, some)
        self.untaken += (time.perf_counter() - began) * (self.repeats * len(items) / len(some) - 1)
        return list(islice(cycle(results), len(items)))

    def forget_shapes(self) -> None:
        if self.device.type == "mps":  # MPS records no peak, so we read the memory before freeing.
            self.memory.append(torch.mps.driver_allocated_memory())
        super().forget_shapes()

    def peak_bytes(self) -> int:
        """Return the GPU's peak, or else that of the process. Windows does not report it."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_reserved()
        if self.memory or sys.platform == "win32":
            return max(self.memory, default=0)
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class _Stopwatch(Journal):
    """Lets a training take only its last few steps, and notes what the others would cost."""

    @contextmanager
    def follow(self, training: Training, _: Any, __: Any, machine: Any) -> Iterator[Progress]:
        self.entries.append({"training": training.name, "step": (steps := training.steps)})
        per_epoch = math.ceil(len(training.pairs) / training.recipe.batch)
        skipped, epochs = max(steps - _TRIAL_STEPS, 0), math.ceil(steps / per_epoch)
        machine.repeats = epochs / (epochs - skipped // per_epoch)
        self.times = [time.perf_counter()]
        yield Progress(training.weights, skipped)
        machine.untaken += skipped * statistics.median(b - a for a, b in pairwise(self.times))
        machine.repeats = 1.0
        machine.forget_shapes()

    def record(self, step: int, loss: torch.Tensor, *_: object) -> None:
        loss.item()  # This waits for the device.
        self.times.append(time.perf_counter())


class _Rehearsal(Run):
    def load(self, name: str) -> Method:
        """A barely trained model ends at random. Make it say as many tokens as `limit` allows."""
        method = super().load(name)
        method.plm.logit_bias[0, method.tokenizer.eos] = -1e4
        return method


def estimate(job: Job, run_stages: Callable[[Job], None]) -> str:
    """Run the real stages for a few steps, and scale up their time. `job` is in a `stand_in`."""
    disk, machine, watch = disk_needed(job), _Sampling(**vars(job.run.machine)), _Stopwatch()
    facts = map(Tokenizer.load(job.run.path / "plm").encode, islice(job.dataset.clozes, 1000))
    run, began = _Rehearsal(**vars(job.run)), time.perf_counter()
    run.machine, run.limit = machine, round(statistics.mean(map(len, facts))) + 1
    run_stages(replace(job, run=run, journal=watch))
    seconds, memory = time.perf_counter() - began + machine.untaken, machine.peak_bytes() / 1e9
    steps = {entry["training"]: entry["step"] for entry in watch.entries}
    if job.args.json:
        known = {"memory_gb": memory} if memory else {}
        return json.dumps({"seconds": seconds, **known, **disk, "steps": steps})
    table = markdown([["training", "steps"], *([name, f"{n:,}"] for name, n in steps.items())])
    taken = f"{seconds / 60:.1f} minutes" if seconds < 7200 else f"{seconds / 3600:,.1f} hours"
    peak = f"Peak memory: {memory:.1f} GB on {machine.device}\n" * bool(memory)
    return f"{table}\n\nTime: {taken}\n{peak}{_DISK.format(**disk)}"
