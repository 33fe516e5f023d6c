"""`--estimate`: rehearse each piece of a plan on a few questions, and scale up its time."""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import evaluate
import train
from _support.log import Log
from commands._plan import Plan
from cost import disk_needed
from data import Dataset
from devices import Machine
from errors import UserError
from prepare import Draft
from prompter import Method, Parts
from results import markdown
from rows import KINDS, Row, Scope
from runs import Run, method_class
from settings import ROUNDS

_TRIAL_STEPS = 9
_FORWARD_SHARE = 0.4  # Validating a pair costs this share of training on one.


def estimate_plan(draft: Draft, plan: Plan, as_json: bool) -> str:
    """Return what `--estimate` prints. It writes nothing into the run's folder."""
    machine, began = _Metered(**vars(draft.run.machine)), time.perf_counter()
    if machine.processes > 1:
        raise UserError("--estimate times one process. Run it without torchrun.")
    with tempfile.TemporaryDirectory(prefix="estimate-") as folder:
        run = replace(draft.run, path=Path(folder), machine=machine)
        draft.save_blueprints(run.path)
        watch = _Rehearsal(run, draft.dataset, _Stopwatch(machine)).follow(plan)
        kept, temporary = disk_needed(run, plan.trainings)
    if loan := plan.loan:
        kept += sum(loan.base.weights_path(name).stat().st_size for name in loan.trainings)
    cost: dict[str, Any] = {"seconds": time.perf_counter() - began + watch.untaken}
    cost |= _peak_memory(machine)
    cost |= {"disk_gb": kept / 1e9, "checkpoint_gb": temporary / 1e9, "steps": watch.steps}
    settings = run.settings
    cost["enhance_at_most"] = "enhance" in watch.steps and (
        settings.quick_enhance or settings.enhance_until > 0
    )
    if as_json:
        return json.dumps(cost)
    steps = [["training", "steps"], *([name, f"{n:,}"] for name, n in watch.steps.items())]
    minutes = cost["seconds"] / 60
    lines = [markdown(steps), ""]
    lines.append(
        f"Time: {minutes:.1f} minutes" if minutes < 120 else f"Time: {minutes / 60:,.1f} hours"
    )
    if cost["enhance_at_most"]:
        lines.append("Enhancement is priced at its most: every epoch, with every fact in full.")
    if "memory_gb" in cost:
        lines.append(f"Peak memory: {cost['memory_gb']:.1f} GB on {machine.device}")
    lines.append(
        f"Disk: {kept / 1e9:.3g} GB, and up to {temporary / 1e9:.3g} GB more for checkpoints"
    )
    return "\n".join(lines)


@dataclass(frozen=True)
class _Metered(Machine):
    """MPS does not record its peak memory, so this machine reads the memory before freeing it."""

    readings: list[int] = field(default_factory=list)

    def read_memory(self) -> None:
        if self.device.type == "mps":
            self.readings.append(torch.mps.driver_allocated_memory())

    def forget_shapes(self) -> None:
        self.read_memory()
        super().forget_shapes()


class _Stopwatch(Log):
    """Lets a training take only its last few steps, and works out what the others would cost."""

    def __init__(self, machine: _Metered) -> None:
        super().__init__()
        self.machine = machine
        self.steps: dict[str, int] = {}
        self.untaken = 0.0  # the seconds of all the work that was skipped
        self.validation = 0.0  # valid questions for each training question

    @contextmanager
    def resume(self, name: str, steps: int, model: nn.Module, *_: Any, **__: Any) -> Iterator[int]:
        self.steps[name], self._times = steps, [time.perf_counter()]
        trained = [p for p in model.parameters() if p.requires_grad and name not in ROUNDS]
        # A real training keeps a copy of its best epoch, which adds to the peak memory.
        self._best = [p.detach().to("cpu", copy=True) for p in trained]
        yield (skipped := max(steps - _TRIAL_STEPS, 0))
        step = statistics.median(after - before for before, after in pairwise(self._times))
        self.untaken += step * (skipped + steps * self.validation * _FORWARD_SHARE)
        del self._best

    def record(self, step: int, loss: Tensor, ends_epoch: bool, valid: Sequence[float]) -> None:
        loss.item()  # This waits for the device.
        self._times.append(time.perf_counter())
        self.machine.read_memory()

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
    """Goes through the stages of a plan with a few steps and questions, and saves nothing."""

    def __init__(self, run: Run, dataset: Dataset, watch: _Stopwatch) -> None:
        self.run, self.dataset, self.watch = run, dataset, watch
        self.unvalidated = replace(dataset, splits=dataset.splits | {"valid": []})
        self.sample = partial(self.watch.sample, size=run.machine.micro_batch)

    def follow(self, plan: Plan) -> _Stopwatch:
        if plan.enhances:
            self.enhance()
        for name in dict.fromkeys([*plan.methods, *(Row.parse(r).training for r in plan.recalls)]):
            self.prompt(name, plan)
        for row in map(Row.parse, plan.answers):
            if row.reader in plan.readers:
                self.read(row)
        return self.watch

    def _parts(self, validates: bool = True, extra: bool = False, reads: bool = False) -> Parts:
        splits = self.dataset.splits
        questions = len(splits["train"]) + extra * len(self.dataset.extra)
        self.watch.validation = validates * len(splits["valid"]) / questions
        return self.run.start_of("oracle" if reads else "enhance")

    def enhance(self) -> None:
        dataset, machine = self.dataset, self.run.machine
        parts = self._parts(validates=False)
        # A rehearsal cannot tell when the facts will be known, so it never stops early.
        parts = replace(parts, settings=replace(parts.settings, enhance_until=0.0))
        plm = Method(train.enhance_plm(parts, dataset, machine, self.watch))
        scope = _scope(plm, self.run.scope(), list(dataset.clozes))

        def probe(clozes: list[Any]) -> None:
            evaluate.knowledge(replace(dataset, clozes=dict(clozes)), scope, machine)

        self.sample(probe, list(dataset.clozes.items()))

    def prompt(self, name: str, plan: Plan) -> None:
        """Train the method if the plan says so, and recall for each row that uses its weights."""
        parts, machine = (
            self._parts(extra=method_class(name).takes_extra_questions),
            self.run.machine,
        )
        if name in plan.methods:
            method = train.train_method(name, parts, self.unvalidated, machine, self.watch)
        else:
            method = method_class(name)(self.run.parts(name, parts.plm))
        scope = _scope(method, self.run.scope(), list(self.dataset.clozes))
        for row in map(Row.parse, plan.recalls):
            if row.training == name:
                examples = [e for s in plan.recalls[str(row)] for e in self.dataset.splits[s]]
                recall = partial(evaluate.recall_chains, method, scope=scope, machine=machine)
                self.sample(partial(recall, kind=row.kind), [e.question for e in examples])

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
        reader = train.train_reader(str(row), parts, self.unvalidated, chains, machine, self.watch)
        scope = _scope(reader, self.run.scope(), [e.answer for e in splits["train"]])
        self.sample(answer, splits["test"])


def _peak_memory(machine: _Metered) -> dict[str, float]:
    """Return the peak on the GPU, or else that of the process. Windows does not report it."""
    if machine.device.type == "cuda":
        return {"memory_gb": torch.cuda.max_memory_reserved() / 1e9}
    if machine.device.type == "mps":
        return {"memory_gb": max(machine.readings, default=0) / 1e9}
    if sys.platform == "win32":
        return {}
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return {"memory_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9}
