"""Following a training: its log of losses, its checkpoints, and going on after an interruption."""

import json
import math
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from icap.devices import Machine
from icap.errors import UserError, tell
from icap.files import Record, atomic, json_lines, write
from icap.pretrained import read_tensors

# A closed terminal sends SIGHUP, and a cluster's scheduler warns of the time limit with SIGUSR1.
STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


@dataclass
class Progress:
    """How far a training has come. This is what a checkpoint holds."""

    name: str
    machine: Machine
    weights: Mapping[str, Tensor]  # the parameters that are being trained
    optimizer: torch.optim.Optimizer
    scaler: torch.GradScaler
    step: int = 0
    best_score: tuple[float, float] = (-1.0, 0.0)
    best: dict[str, Tensor] = field(default_factory=dict)  # the weights of the best epoch so far
    recent: dict[str, list[Tensor]] = field(default_factory=dict)  # the losses yet to be logged

    def add(self, losses: dict[str, Tensor]) -> None:
        self.step += 1
        for name, loss in losses.items():
            self.recent.setdefault(name, []).append(loss)

    def keep_if_best(self, score: tuple[float, float]) -> None:
        if score > self.best_score:
            self.best_score = score
            self.best = {key: p.detach().to("cpu", copy=True) for key, p in self.weights.items()}

    def require_finite(self, loss: float | None = None) -> None:
        """End a training whose loss is not finite. With no loss, look at the weights."""
        weights = self.weights.values()
        if not (all(w.isfinite().all() for w in weights) if loss is None else math.isfinite(loss)):
            raise UserError(
                f"{self.name} diverged: it had a non-finite loss or weight by step {self.step}. "
                "Delete its checkpoint, if it has one, and lower the learning rate."
            )


class Journal:
    """Collects the losses. Given a run's folder, it also writes the log and checkpoints there."""

    def __init__(self, folder: Path | None = None, checkpoint_seconds: float | None = None) -> None:
        self.folder = folder
        self.checkpoint_seconds = checkpoint_seconds
        self.entries: list[Record] = []  # docs/formats.md lists the keys.
        self._signal = 0  # the number of a signal that waits for the end of the step
        self._saved = 0.0
        self._save_took = 0.0

    def losses(self, name: str, key: str = "loss") -> dict[int, float]:
        """Return one training's losses by step. Each is the mean since the previous entry."""
        return losses_in(self.entries, name, key)

    def log(self, progress: Progress, valid: dict[str, float]) -> float:
        """Note the mean of each loss since the last entry, and return the whole objective's."""
        machine = progress.machine
        recent = progress.recent
        figures = {name: machine.mean(torch.stack(recent[name]).mean()) for name in recent}
        if len(recent["loss"]) == progress.step:  # A divergence is told by the very first loss.
            figures["start"] = machine.mean(recent["loss"][0])
        recent.clear()
        progress.require_finite(sum([*figures.values(), *valid.values()]))
        self.entries.append({"training": progress.name, "step": progress.step} | figures | valid)
        if self.folder and machine.rank == 0:
            with (self.folder / "log.jsonl").open("a", encoding="utf-8") as file:
                file.write(json_lines(self.entries[-1:]))
        machine.forget_shapes()
        return figures["loss"]

    def resume(self, progress: Progress) -> None:
        """Go back to the training's checkpoint, if it has one."""
        self._saved = time.monotonic()
        if not self.folder:
            return
        if checkpoint_path(self.folder, progress.name).exists():
            saved = read_tensors(checkpoint_path(self.folder, progress.name))
            vars(progress).update({key: saved[key] for key in ("step", "best_score", "best")})
            for name, losses in saved["recent"].items():
                progress.recent[name] = list(torch.tensor(losses, device=progress.machine.device))
            for key, weight in progress.weights.items():
                weight.detach().copy_(saved["weights"][key])
            # The groups and their rates stay as `build_optimizer` made them.
            moments = {"state": saved["optimizer"]["state"]}
            progress.optimizer.load_state_dict(progress.optimizer.state_dict() | moments)
            progress.scaler.load_state_dict(saved["scaler"] or progress.scaler.state_dict())
        # The steps after the checkpoint are about to be taken again, so their entries go.
        log = read_log(self.folder)
        kept = [e for e in log if e["training"] != progress.name or e["step"] <= progress.step]
        progress.machine.write(write, self.folder / "log.jsonl", json_lines(kept))

    def save_if_due(self, progress: Progress) -> None:
        """Save a checkpoint if it is time for one. After a signal, save one and stop."""
        machine = progress.machine
        pause = self.checkpoint_seconds
        if pause is None:  # We save every three minutes, unless that takes over 5% of the time.
            pause = max(180, 19 * self._save_took)
        began = time.monotonic()
        number = machine.greatest(self._signal)
        if not self.folder or not (number or machine.greatest(int(began >= self._saved + pause))):
            return
        progress.require_finite()
        state = {key: vars(progress)[key] for key in ("weights", "step", "best_score", "best")}
        state["recent"] = {key: list(map(machine.mean, v)) for key, v in progress.recent.items()}
        state["optimizer"] = progress.optimizer.state_dict()
        state["scaler"] = progress.scaler.state_dict()
        machine.write(_save, checkpoint_path(self.folder, progress.name), state)
        self._saved = time.monotonic()
        self._save_took = self._saved - began
        if number:
            tell(f"\n{progress.name}: saved at step {progress.step}, from where it will go on")
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Let a signal to stop wait for the end of the step. A second Ctrl-C does not wait."""

        def defer(number: int, _: object) -> None:
            if self._signal == number == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal = number

        can_save = self.folder and threading.current_thread() is threading.main_thread()
        with ExitStack() as handlers:
            for number in signal.Signals if can_save else ():
                if number.name in STOP_SIGNALS and signal.getsignal(number) != signal.SIG_IGN:
                    handlers.callback(signal.signal, number, signal.signal(number, defer))
            yield


def checkpoint_path(folder: Path, name: str) -> Path:
    return folder / "checkpoints" / f"{name}.pt"


def _save(path: Path, state: dict[str, Any]) -> None:
    with atomic(path) as partial, partial.open("wb") as file:
        torch.save(state, file)


def read_log(folder: Path) -> list[Record]:
    """Read a run's log. A line that a crash has cut short is left out."""
    path = folder / "log.jsonl"
    entries = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):
            entries.append(json.loads(line))
    return entries


def losses_in(log: list[Record], training: str, key: str = "loss") -> dict[int, float]:
    return {e["step"]: e[key] for e in log if e["training"] == training and key in e}


def has_diverged(log: list[Record], name: str) -> bool:
    """Tell whether a training's loss rose far above the one that it began with."""
    losses = [*losses_in(log, name, "start").values(), *losses_in(log, name).values()]
    valid = losses_in(log, name, "valid_loss").values()
    # The first loss is that of a single batch, so the bound leaves room for its noise. Only the
    # valid loss shows the last update. Overfitting raises it too, but not this far.
    rose = any(loss > 1.5 * losses[0] + 2 for loss in losses)
    return rose or not all(loss < losses[0] + 20 for loss in valid)
