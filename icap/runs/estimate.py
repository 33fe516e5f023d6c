"""`--estimate`: run the real stages for a few steps, and scale up their time."""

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

from icap.checkpoints import Journal, Progress
from icap.devices import Machine
from icap.errors import UserError
from icap.markdown import markdown
from icap.runs import disk
from icap.runs.folder import Run
from icap.runs.job import Job
from icap.tokenizer import Tokenizer
from prompter import Method

_TRIAL_STEPS = 9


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
        began = time.perf_counter()
        results = super().map(work, some)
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
    def follow(self, training: Any, _: Any, __: Any, machine: Any) -> Iterator[Progress]:
        steps = training.steps
        self.entries.append({"training": training.name, "step": steps})
        per_epoch = math.ceil(len(training.pairs) / training.recipe.batch)
        skipped = max(steps - _TRIAL_STEPS, 0)
        epochs = math.ceil(steps / per_epoch)
        machine.repeats = epochs / (epochs - skipped // per_epoch)
        self.times = [time.perf_counter()]
        yield Progress(training.weights, skipped)
        machine.untaken += skipped * statistics.median(b - a for a, b in pairwise(self.times))
        machine.repeats = 1.0
        machine.forget_shapes()

    def record(self, step: int, losses: dict[str, torch.Tensor], *_: object) -> None:
        losses["loss"].item()  # This waits for the device.
        self.times.append(time.perf_counter())


class _Rehearsal(Run):
    def load(self, name: str) -> Method:
        """A barely trained model ends at random. Make it say as many tokens as `limit` allows."""
        method = super().load(name)
        method.plm.logit_bias[0, method.tokenizer.eos] = -1e4
        return method


def estimate(job: Job, run_stages: Callable[[Job], None]) -> str:
    """Return what `--estimate` prints. The job's run is already in a `stand_in`."""
    needed = disk.disk_needed(job)
    machine = _Sampling(**vars(job.run.machine))
    stopwatch = _Stopwatch()
    facts = map(Tokenizer.load(job.run.path / "plm").encode, islice(job.dataset.clozes, 1000))
    run = _Rehearsal(**vars(job.run))
    run.machine = machine
    run.limit = round(statistics.mean(map(len, facts))) + 1

    began = time.perf_counter()
    run_stages(replace(job, run=run, journal=stopwatch))
    seconds = time.perf_counter() - began + machine.untaken
    memory = machine.peak_bytes() / 1e9
    steps = {entry["training"]: entry["step"] for entry in stopwatch.entries}

    if job.args.json:
        known = {"memory_gb": memory} if memory else {}
        return json.dumps({"seconds": seconds, **known, **needed, "steps": steps})
    table = markdown([["training", "steps"], *([name, f"{n:,}"] for name, n in steps.items())])
    taken = f"{seconds / 60:.1f} minutes" if seconds < 7200 else f"{seconds / 3600:,.1f} hours"
    lines = [table, "", f"Time: {taken}"]
    if memory:
        lines.append(f"Peak memory: {memory:.1f} GB on {machine.device}")
    return "\n".join([*lines, disk.IN_WORDS.format(**needed)])
