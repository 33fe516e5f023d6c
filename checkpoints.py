"""Checkpoints: saving a training as it goes, and taking it up again after an interruption."""

import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from _support.log import LOG_EVERY as LOG_EVERY
from _support.log import BestEpoch, Log
from devices import Machine
from files import atomic
from runs import Run
from weights import read_tensors


class Progress(BestEpoch):
    """All that a checkpoint holds: the step, the weights, the best weights and the optimiser."""

    def __init__(
        self,
        path: Path | None,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scaler: torch.GradScaler,
    ) -> None:
        """If `path` has a checkpoint, the model, the optimiser and the scaler go back to it."""
        super().__init__(model)
        self.path, self.optimizer, self.scaler = path, optimizer, scaler
        saved = read_tensors(path) if path and path.exists() else {}
        self.step: int = saved.get("step", 0)
        self.unlogged: list[float] = saved.get("unlogged", [])  # losses since the last log entry
        # Quick enhancement also has to remember which facts it has missed.
        self.missed_in: Tensor = getattr(model, "missed_in", torch.zeros(1))
        if saved:
            self.missed_in.copy_(saved.get("missed_in", self.missed_in))
            self.best_score, self.best = saved["best_score"], saved["best"]
            model.load_state_dict(saved["weights"], strict=False)
            optimizer.load_state_dict(saved["optimizer"])
            scaler.load_state_dict(saved["scaler"] or scaler.state_dict())

    def save(self, step: int) -> None:
        self.step = step
        keys = ("step", "best_score", "best", "unlogged", "missed_in", "weights")
        state = {key: getattr(self, key) for key in keys}
        state |= {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}
        if self.path:
            with atomic(self.path) as partial, partial.open("wb") as file:
                torch.save(state, file)


class Journal(Log):
    """A training log. Given a run, it also writes the log and checkpoints into the run's folder."""

    def __init__(self, run: Run | None = None) -> None:
        super().__init__()
        self.run, self._signal = run, 0

    @contextmanager
    def resume(
        self,
        name: str,
        steps: int,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scaler: torch.GradScaler,
        machine: Machine,
    ) -> Iterator[int]:
        """Go back to the training's checkpoint, if any, and yield the number of steps it holds."""
        run = self.run
        if run and run.has_moved_past(name):
            yield steps
            return
        path = run.checkpoint_path(name) if run else None
        self._progress = progress = Progress(path, model, optimizer, scaler)
        if run:
            run.begin(name, progress.step)
        self._next_save = time.monotonic() + machine.checkpoint_seconds
        following = self._following(name, steps, model, machine, progress, progress.step)
        with following, self._deferring_signals():
            self._losses = [torch.tensor(loss, device=machine.device) for loss in progress.unlogged]
            yield progress.step
            self._save_and_stop_if_asked(steps)
        del self._progress  # This frees the optimiser's state.

    def record(self, step: int, loss: Tensor, ends_epoch: bool, valid: Sequence[float]) -> None:
        super().record(step, loss, ends_epoch, valid)
        self._save_and_stop_if_asked(step)

    def _log(self, step: int, valid: Sequence[float]) -> None:
        super()._log(step, valid)
        if self.run:
            self.run.log(self.entries[-1])
            if self._machine.greatest(int(time.monotonic() >= self._next_save)):
                self._save(step, [])

    def _remedy(self) -> str:
        if not self.run:
            return super()._remedy()
        path = self._progress.path
        return f"Try --dtype float32, or delete {path} if it exists and lower the learning rate."

    def _save(self, step: int, unlogged: list[float]) -> None:
        machine, began = self._machine, time.monotonic()
        self._check(self._progress.finite(), step)
        self._progress.unlogged = unlogged
        machine.greatest_of_each(self._progress.missed_in)  # Each process saw only some facts.
        if machine.is_writer:
            self._progress.save(step)
        machine.barrier()  # Every process waits, so that all of them see how long the save took.
        now = time.monotonic()
        # After a slow save, train for long enough that saving keeps to its share of the time.
        pause = (now - began) * (1 / machine.saving_share - 1)
        self._next_save = now + max(machine.checkpoint_seconds, pause)

    @contextmanager
    def _deferring_signals(self) -> Iterator[None]:
        """Ctrl-C and SIGTERM wait for the end of the step. A second Ctrl-C does not."""

        def defer(number: int, _: object) -> None:
            if self._signal == number == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal = number

        self._signal = 0
        can_save = self.run and threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if can_save else ()
        heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
        handlers = {number: signal.signal(number, defer) for number in heeded}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _save_and_stop_if_asked(self, step: int) -> None:
        machine = self._machine
        if number := machine.greatest(self._signal):
            self._save(step, [machine.mean(loss) for loss in self._losses])
            machine.tell(f"\n{self._name}: saved at step {step}, from where the command will go on")
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
