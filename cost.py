"""What a command will cost: the disk that it needs and, for `--estimate`, its time and memory."""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import evaluate
from checkpoints import Journal
from data import Dataset
from devices import Machine
from errors import UserError, warn
from flags import rows_for
from prepare import prepare
from prompter import Method, Parts
from results import markdown
from rows import KINDS, Row, Scope, recipe_of
from runs import Run, method_class, own_tensors
from settings import ROUNDS, SCRATCH, Settings

_TRIAL_STEPS = 9
_FORWARD_SHARE = 0.4  # of a training step; validation costs that much for a row
# `enhance_plm`, `train_method` and `train_reader`, from train.py, which imports this file.
_Stages = tuple[Callable[..., Parts], Callable[..., Method], Callable[..., Method]]


def _trainings(run: Run, dataset: Dataset, args: argparse.Namespace) -> list[str]:
    """Those that the command has yet to do."""
    read = rows_for(run.settings, dataset, args)[1]
    by_stage = {
        "enhance": ["enhance"],
        "prompt": [name for name in args.method if Row.parse(name).recalls],
        "read": [Row.parse(row).reader for row in read if not run.rule(row)],
    }
    names = [name for stage, own in by_stage.items() if stage in args.stage for name in own]
    return [name for name in names if name not in run.trained]


def _disk(run: Run, trainings: list[str]) -> tuple[int, int]:
    """The bytes of weights that these will leave, and the most that checkpoints add meanwhile."""
    kept = passing = 0
    for name in trainings:
        with torch.device("meta"):
            plm = run.bart(SCRATCH, "reader" if recipe_of(name) in ("oracle", "reader") else "plm")
            method = method_class(name)(run.parts(name, plm, pretrained=False))
        kept += sum(tensor.nbytes for tensor in own_tensors(method).values())
        trained = sum(p.nbytes for p in method.parameters() if p.requires_grad)
        # Weights, two moments and the best epoch's weights; twice while the file is replaced.
        copies = 3 * bool(run.settings.rounds) if name == "enhance" else 4
        passing = max(passing, 2 * copies * trained)
    return kept, passing


def check_disk(run: Run, dataset: Dataset, args: argparse.Namespace) -> None:
    kept, passing = _disk(run, _trainings(run, dataset, args))
    free = shutil.disk_usage(run.path).free
    free += sum(run.checkpoint_path(name).stat().st_size for name in run.unfinished())
    message = (
        f"{run.path} has {free / 1e9:.3g} GB of disk. The weights will take {kept / 1e9:.3g} GB, "
        f"and checkpoints up to {passing / 1e9:.3g} GB more. Free some space, choose another "
        "--out, or train fewer readers (--read-rows)."
    )
    if free < kept:
        raise UserError(message)
    if free < kept + passing:
        warn(message)


class _Stopwatch(Journal):
    """Lets a training take only its last few steps, and works out what the others would cost."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: dict[str, int] = {}
        self.untaken = 0.0  # seconds
        self.validation = 0.0  # valid rows for each training row

    @contextmanager
    def resume(self, name: str, steps: int, model: nn.Module, *_: Any, **__: Any) -> Iterator[int]:
        self.steps[name], self._times = steps, [time.perf_counter()]
        trained = [p for p in model.parameters() if p.requires_grad and name not in ROUNDS]
        self._best = [p.detach().to("cpu", copy=True) for p in trained]  # for the memory it takes
        yield (skipped := max(steps - _TRIAL_STEPS, 0))
        step = statistics.median(after - before for before, after in pairwise(self._times))
        self.untaken += step * (skipped + steps * self.validation * _FORWARD_SHARE)
        del self._best

    def record(self, step: int, loss: Tensor, ends_epoch: bool, valid: Sequence[float]) -> None:
        loss.item()  # waits for the device
        self._times.append(time.perf_counter())

    def sample(self, work: Callable[[list[Any]], object], items: list[Any], size: int) -> None:
        """Do the work on one batch, spread over the items, and count the rest as untaken."""
        some, began = items[:: max(len(items) // size, 1)][:size], time.perf_counter()
        work(some)
        self.untaken += (time.perf_counter() - began) * (len(items) / len(some) - 1)


def _scope(method: Method, scope: Scope, texts: Sequence[str]) -> Scope:
    """A barely trained model ends at random. Make it say as many tokens as these texts have."""
    method.plm.logit_bias[0, method.tokenizer.eos] = -1e4
    length = statistics.mean(len(method.tokenizer.encode(text)) for text in texts[:1000])
    return replace(scope, limit=round(length) + 1, unprompted=lambda: method)


class _Rehearsal:
    """Each stage of the command, on a few rows, with nothing saved."""

    def __init__(self, run: Run, dataset: Dataset, stages: _Stages) -> None:
        self.run, self.dataset, self.watch = run, dataset, _Stopwatch()
        self.enhance_plm, self.train_method, self.train_reader = stages
        self.unvalidated = replace(dataset, splits=dataset.splits | {"valid": []})
        self.sample = partial(self.watch.sample, size=run.machine.micro_batch)

    def _parts(self, validates: bool = True, extra: bool = False, reads: bool = False) -> Parts:
        splits = self.dataset.splits
        rows = len(splits["train"]) + extra * len(self.dataset.extra)
        self.watch.validation = validates * len(splits["valid"]) / rows
        return self.run.start_of("oracle" if reads else "enhance")

    def enhance(self) -> None:
        dataset, machine = self.dataset, self.run.machine
        plm = Method(self.enhance_plm(self._parts(validates=False), dataset, machine, self.watch))
        scope = _scope(plm, self.run.scope(), list(dataset.clozes))

        def probe(clozes: list[Any]) -> None:
            evaluate.knowledge(replace(dataset, clozes=dict(clozes)), scope, machine)

        self.sample(probe, list(dataset.clozes.items()))

    def prompt(self, name: str, recalled: dict[str, list[str]], trains: bool) -> None:
        """Train the method, and recall the questions of each row that it serves."""
        parts, machine = self._parts(extra=Row.parse(name).method.writes_clozes), self.run.machine
        if trains:
            method = self.train_method(name, parts, self.unvalidated, machine, self.watch)
        else:
            method = method_class(name)(self.run.parts(name, parts.plm))
        scope = _scope(method, self.run.scope(), list(self.dataset.clozes))
        for row in map(Row.parse, recalled):
            if row.training == name and not KINDS[row.kind].cut:
                recall = partial(evaluate.recall_chains, method, scope=scope, machine=machine)
                self.sample(partial(recall, kind=row.kind), recalled[str(row)])

    def read(self, row: Row) -> None:
        def chain(facts: Sequence[str]) -> list[str]:
            whole = row.recalls and not KINDS[row.kind].cut
            return list(islice(cycle(facts), self.run.steps if whole else len(facts)))

        def answer(examples: list[Any]) -> None:
            questions, chains = [e.question for e in examples], [chain(e.facts) for e in examples]
            evaluate.read_answers(reader, questions, chains, scope, machine)

        splits, machine = self.unvalidated.splits, self.run.machine
        chains = {s: [chain(e.facts * (row.family != "qa")) for e in splits[s]] for s in splits}
        parts = self._parts(extra=row.family == "oracle", reads=row.family != "qa")
        reader = self.train_reader(str(row), parts, self.unvalidated, chains, machine, self.watch)
        scope = _scope(reader, self.run.scope(), [e.answer for e in splits["train"]])
        self.sample(answer, splits["test"])


def _peak_memory(machine: Machine) -> dict[str, float]:
    """On CUDA the device's, else the process's, which Windows does not tell."""
    if machine.device.type == "cuda":
        return {"memory_gb": torch.cuda.max_memory_reserved() / 1e9}
    if machine.device.type == "mps":
        return {"memory_gb": torch.mps.driver_allocated_memory() / 1e9}
    if sys.platform == "win32":
        return {}
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return {"memory_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9}


def _rehearse(run: Run, dataset: Dataset, args: argparse.Namespace, stages: _Stages) -> _Stopwatch:
    rehearsal, trainings = _Rehearsal(run, dataset, stages), _trainings(run, dataset, args)
    rows, read = rows_for(run.settings, dataset, args)
    recalled = {}
    for row in rows if "recall" in args.stage else ():
        family = [row, *map(str, Row.parse(row).variants(run.settings))]
        examples = dataset.splits["test"]
        if {*family} & {*read} and not dataset.read_by_rule:
            examples = dataset.examples
        if not (args.out / "predictions" / run.predictions_path(row).name).exists():
            recalled[row] = [example.question for example in examples]
    if "enhance" in trainings:
        rehearsal.enhance()
    for name in dict.fromkeys(Row.parse(row).training for row in rows):
        if name in trainings or any(Row.parse(row).training == name for row in recalled):
            rehearsal.prompt(name, recalled, trains=name in trainings)
    for own in map(Row.parse, read):
        if own.reader in trainings:
            rehearsal.read(own)
    return rehearsal.watch


def estimate(
    settings: Settings,
    dataset: Dataset,
    args: argparse.Namespace,
    machine: Machine,
    stages: _Stages,
) -> str:
    """What `--estimate` prints. What --out has finished, or --from lends, costs nothing."""
    if machine.processes > 1:
        raise UserError("--estimate times one process. Run it without torchrun.")
    began = time.perf_counter()
    with tempfile.TemporaryDirectory(prefix="estimate-") as folder:  # for configurations alone
        run = prepare(Path(folder), settings, dataset, args.method, machine)
        if (args.out / "run.json").exists():
            run.trained = Run.open(args.out).trained
        elif args.base:
            run.trained = {k: v for k, v in args.base.trained.items() if k in ("enhance", "oracle")}
        watch = _rehearse(run, dataset, args, stages)
        kept, passing = _disk(run, _trainings(run, dataset, args))
    cost: dict[str, Any] = {"seconds": time.perf_counter() - began + watch.untaken}
    cost |= _peak_memory(machine)
    cost |= {"disk_gb": kept / 1e9, "checkpoint_gb": passing / 1e9, "steps": watch.steps}
    if args.json:
        return json.dumps(cost)
    steps = [["training", "steps"], *([name, f"{n:,}"] for name, n in watch.steps.items())]
    minutes = cost["seconds"] / 60
    lines = [markdown(steps), ""]
    lines.append(
        f"Time: {minutes:.1f} minutes" if minutes < 120 else f"Time: {minutes / 60:,.1f} hours"
    )
    if "memory_gb" in cost:
        lines.append(f"Peak memory: {cost['memory_gb']:.1f} GB on {machine.device}")
    lines.append(
        f"Disk: {kept / 1e9:.3g} GB, and up to {passing / 1e9:.3g} GB more for checkpoints"
    )
    return "\n".join(lines)
