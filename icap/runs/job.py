"""One command's work on a run: what the folder still lacks, and what that will cost."""

import argparse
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

from data import Dataset
from icap.checkpoints import Journal, Progress, Training
from icap.devices import Machine
from icap.errors import UserError, tell, warn
from icap.extras import Balanced, Pointer, reasking
from icap.files import write_json
from icap.rows import KINDS, WITHOUT_RECALL, Row, method_names
from icap.runs.folder import Run, is_reader, own_tensors
from icap.settings import SCRATCH
from icap.text import markdown
from icap.tokenizer import Tokenizer
from prompter import METHODS, Chain, Method

_TRIAL_STEPS = 9
_DISK = "The weights will take {disk_gb:.3g} GB, and checkpoints up to {checkpoint_gb:.3g} GB more."


def methods_for(args: argparse.Namespace, dataset: Dataset) -> list[Row]:
    """Expand `all`, without the methods that do not suit the data. Refuse one that is named."""
    free = [e for e in (*dataset.examples, *dataset.extra) if len(e.triples) < len(e.facts)]
    offered = list(map(Row, method_names()))
    unfit = [row for row in offered if free and issubclass(row.method, Pointer | Balanced)]
    if args.reask:
        reasking.require_triples(bool(dataset.relations))
    if "all" in args.method:
        args.reask = bool(dataset.relations)
        return [row for row in offered if row not in unfit]
    rows = [Row(f"{n}-single" if args.single_pass and n in METHODS else n) for n in args.method]
    for row in rows:
        if row not in offered:
            raise UserError(f"{row.family} has no single pass; name a baseline")
        if row in unfit:
            raise UserError(f"{row} learns from triples, but {free[0].origin} has a free-form fact")
    if args.reask and not METHODS.keys() & rows:
        raise UserError("--reask works between the steps of a chain; name an iterative method")
    return list(dict.fromkeys(rows))


@dataclass
class Job:
    run: Run
    dataset: Dataset
    methods: list[Row]
    args: argparse.Namespace
    journal: Journal

    def __post_init__(self) -> None:
        """List the rows that the command recalls, and the rows that it answers."""
        settings, wanted, rows = self.run.settings, self.args.read_rows, []
        for row in (row for row in self.methods if row.recalls):
            rows += [row, *row.variants(settings, self.args.reask)]
        # The pointer answers best with its stopper, so its preset saves the time of other readers.
        if settings.preset == "pointer" and rows == ["pointer", "pointer-stopper"]:
            wanted = wanted or ["pointer-stopper", "qa"]
        self.recalled = rows = [*rows, Row("unprompted")]
        if unknown := {*(wanted or ())} - {*rows, *WITHOUT_RECALL}:
            raise UserError(f"--read-rows has no {min(unknown)}. Choose from: {', '.join(rows)}.")
        others = [*rows, *(row for row in self.methods if row == "qa")]
        self.answered = [Row("oracle"), *(row for row in others if not wanted or row in wanted)]
        # On LoT, a rule turns a chain into the answer. `qa` has no chain for a rule to read.
        by_rule = self.dataset.splits["test"][0].hypernym
        self.with_reader = [row for row in self.answered if row == "qa" or not by_rule]

    def questions(self, split: str) -> list[str]:
        return [example.question for example in self.dataset.splits[split]]

    def to_train(self, stage: str) -> list[str]:
        """List the stage's unfinished trainings, if the command has that stage."""
        methods = [row.training for row in self.methods if row.recalls]
        readers = [row.reader for row in self.with_reader]
        names = {"enhance": ["enhance"], "prompt": methods, "read": readers}[stage]
        return [name for name in names if stage in self.args.stage and name not in self.run.trained]

    def lacks_knowledge(self) -> bool:
        return "enhance" in self.args.stage and not self.run.known()

    def save_knowledge(self, known: dict[str, bool]) -> None:
        self.run.machine.write(lambda: write_json(self.run.path / "knowledge.json", known))
        expected = self.run.settings.control or self.args.estimate
        if sum(known.values()) < len(known) / 2 and not expected:
            warn(
                f"the PLM knows only {sum(known.values()) / len(known):.1%} of the facts. Enhance "
                "it for longer or, if it is another run's, use that run's data and --template."
            )

    def to_recall(self) -> Iterator[tuple[Row, str]]:
        """Yield each row and split that lacks chains. A row with a reader needs all the splits."""
        for row in self.recalled if "recall" in self.args.stage else ():
            for split in ["test", "valid", "train"] if row in self.with_reader else ["test"]:
                if not self.run.predictions_path(row, split).exists():
                    tell(f"{row}: recalling the {split} split")
                    yield row, split

    def save_chains(self, row: Row, split: str, chains: list[Chain]) -> None:
        """Save a row's chains, and first those of the rows that are cut from them."""
        run, questions = self.run, self.questions(split)
        for other in row.variants(run.settings):
            if (cut := KINDS[other.kind].cut) and not run.predictions_path(other, split).exists():
                run.save_predictions(other, split, questions, [*map(cut, chains)])
        run.save_predictions(row, split, questions, chains)

    def to_answer(self) -> list[Row]:
        rows = self.answered if "read" in self.args.stage else []
        return [row for row in rows if not self.run.has_answers(row)]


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
