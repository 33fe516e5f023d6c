"""Following a training: its log of losses, its checkpoints, and going on after an interruption."""

import json
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from icap.devices import Machine
from icap.errors import UserError, tell, warn
from icap.files import atomic, write_records
from icap.tensors import read_tensors

if TYPE_CHECKING:
    from train import Training

LOG_EVERY = 10  # Reading the loss makes the CPU wait for the GPU, so we do it every ten steps.
# A closed terminal sends SIGHUP, and a cluster's scheduler warns of the time limit with SIGUSR1.
STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
Entry = dict[str, Any]  # docs/formats.md lists the keys of log.jsonl.


@dataclass
class Progress:
    """How far a training has come. With the optimiser and the scaler, this is a checkpoint."""

    weights: dict[str, Tensor]  # the parameters that are being trained
    step: int = 0
    best_score: tuple[float, float] = (-1.0, 0.0)
    best: dict[str, Tensor] = field(default_factory=dict)  # the weights of the best epoch so far
    recent: dict[str, list[Any]] = field(default_factory=dict)  # each loss, since the last entry

    def keep_if_best(self, score: tuple[float, float]) -> None:
        if score > self.best_score:
            self.best_score = score
            self.best = {key: p.detach().to("cpu", copy=True) for key, p in self.weights.items()}


class Journal:
    """Collects the losses. Given a run's folder, it also writes the log and checkpoints there."""

    def __init__(
        self,
        folder: Path | None = None,
        checkpoint_seconds: float | None = None,
        before_save: Callable[[str], None] = lambda name: None,
    ) -> None:
        self.before_save = before_save  # With it, a run records what made a checkpoint.
        self.folder = folder
        self.checkpoint_seconds = checkpoint_seconds
        self.entries: list[Entry] = []
        self._signal = 0  # the number of a signal that waits for the end of the step

    def losses(self, name: str, key: str = "loss") -> dict[int, float]:
        """Return one training's losses by step. Each is the mean since the previous entry."""
        return losses_in(self.entries, name, key)

    @contextmanager
    def follow(
        self, training: "Training", optimizer: Optimizer, scaler: torch.GradScaler, machine: Machine
    ) -> Iterator[Progress]:
        """Go back to the training's checkpoint, if it has one, and yield its progress."""
        began = time.monotonic()
        name = training.name
        progress = Progress(training.weights)
        self._name = name
        self._steps = training.steps
        self._progress = progress
        self._optimizer = optimizer
        self._scaler = scaler
        self._machine = machine
        self._path = None
        folder = self.folder
        if folder:
            self._path = folder / "checkpoints" / f"{name}.pt"
            if self._path.exists():
                self._restore(read_tensors(self._path))
            # The steps after the checkpoint are about to be taken again, so their entries go.
            log = read_log(folder)
            kept = [e for e in log if e["training"] != name or e["step"] <= progress.step]
            machine.write(lambda: write_records(folder / "log.jsonl", kept))
        self._saved = time.monotonic()
        self._save_took = 0.0

        with machine.progress(name, self._steps, progress.step) as self._bar, self._signals():
            yield progress

        message = f"{name}: {self._steps} steps in {time.monotonic() - began:.0f} s"
        if progress.best:
            message += f", {100 * progress.best_score[0]:.1f}% of valid targets exact"
        tell(message)
        del self._progress, self._optimizer  # This frees the optimiser's state.

    def record(
        self, step: int, losses: dict[str, Tensor], ends_epoch: bool, valid: Sequence[float]
    ) -> None:
        """Note one step. `valid` is empty, or holds the two scores of `evaluate.validate`."""
        progress = self._progress
        machine = self._machine
        progress.step = step
        for name, loss in losses.items():
            progress.recent.setdefault(name, []).append(loss)
        self._bar.update()
        if step % LOG_EVERY == 0 or ends_epoch:
            self._log(valid)
            # By default we save every three minutes, unless that takes over 5% of the time.
            chosen = self.checkpoint_seconds
            pause = max(180, 19 * self._save_took) if chosen is None else chosen
            if self._path and machine.greatest(int(time.monotonic() >= self._saved + pause)):
                self._save(self._path)
        number = machine.greatest(self._signal) if self._path else 0
        if self._path and number:
            self._save(self._path)
            tell(f"\n{self._name}: saved at step {step}, from where the command will go on")
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _log(self, valid: Sequence[float]) -> None:
        step = self._progress.step
        recent = self._progress.recent
        figures = {name: self._machine.mean(torch.stack(recent[name]).mean()) for name in recent}
        if len(recent["loss"]) == step:  # A report tells a divergence by the very first loss.
            figures["start"] = self._machine.mean(recent["loss"][0])
        recent.clear()
        if valid:
            figures |= {"valid_exact": 100 * valid[0], "valid_loss": valid[1]}
        self._require_finite(sum(figures.values()), weights_too=step == self._steps)
        entry = {"training": self._name, "step": step, **figures}
        self.entries.append(entry)
        if self.folder and self._machine.rank == 0:
            with (self.folder / "log.jsonl").open("a", encoding="utf-8") as file:
                file.write(json.dumps(entry) + "\n")
        self._bar.set_postfix_str(f"loss {figures['loss']:.3f}", refresh=False)
        self._machine.forget_shapes()

    def _require_finite(self, loss: float, weights_too: bool) -> None:
        weights = self._progress.weights.values() if weights_too else ()
        if not (math.isfinite(loss) and all(weight.isfinite().all() for weight in weights)):
            raise UserError(
                f"{self._name} diverged: it had a non-finite loss or weight by step "
                f"{self._progress.step}. Use float32, or delete its checkpoint, if it has one, "
                "and lower the learning rate."
            )

    def _restore(self, saved: dict[str, Any]) -> None:
        progress = self._progress
        optimizer = self._optimizer
        for key in saved.keys() & {"step", "best_score", "best"}:
            setattr(progress, key, saved[key])
        for name, losses in saved.get("recent", {}).items():
            progress.recent[name] = list(torch.tensor(losses, device=self._machine.device))
        for key in progress.weights.keys() & saved["weights"].keys():
            progress.weights[key].detach().copy_(saved["weights"][key])
        if progress.step:  # The groups and their rates stay as `build_optimizer` made them.
            moments = {"state": saved["optimizer"]["state"]}
            optimizer.load_state_dict(optimizer.state_dict() | moments)
            self._scaler.load_state_dict(saved["scaler"] or self._scaler.state_dict())

    def _save(self, path: Path) -> None:
        began = time.monotonic()
        self._require_finite(0.0, weights_too=True)
        mean = self._machine.mean
        recent = {name: list(map(mean, losses)) for name, losses in self._progress.recent.items()}
        state = vars(self._progress) | {"recent": recent, "scaler": self._scaler.state_dict()}
        state["optimizer"] = self._optimizer.state_dict()
        self.before_save(self._name)
        self._machine.write(lambda: save_checkpoint(path, state))
        self._saved = time.monotonic()
        self._save_took = self._saved - began

    @contextmanager
    def _signals(self) -> Iterator[None]:
        """A signal to stop waits for the end of the step. A second Ctrl-C does not."""

        def defer(number: int, _: object) -> None:
            if self._signal == number == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal = number

        self._signal = 0
        can_save = self.folder and threading.current_thread() is threading.main_thread()
        numbers = [n for n in signal.Signals if n.name in STOP_SIGNALS] if can_save else []
        heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
        handlers = {number: signal.signal(number, defer) for number in heeded}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    with atomic(path) as partial, partial.open("wb") as file:
        torch.save(state, file)


def losses_in(log: list[Entry], training: str, key: str = "loss") -> dict[int, float]:
    return {e["step"]: e[key] for e in log if e["training"] == training and key in e}


def read_log(folder: Path) -> list[Entry]:
    path = folder / "log.jsonl"
    entries = []
    # What follows the last newline is empty, or a line that was cut short.
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    for number, line in enumerate(lines, 1):
        with suppress(ValueError, RecursionError):
            match json.loads(line):
                case {"training": str(), "step": int(), "loss": float() | int()} as entry:
                    entries.append(entry)
                    continue
        if line.strip():
            warn(f"{path}, line {number} is damaged, and is left out of the loss curves")
    return entries
