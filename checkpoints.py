"""What the training loop reports to: the log, the best epoch and, for a run folder, checkpoints."""

import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from devices import Machine
from errors import UserError
from files import atomic
from runs import Run
from weights import read_tensors

LOG_EVERY = 10  # steps; only then does the host wait for the device


class Progress:
    """How far one training has come: its step, its weights and its best weights."""

    def __init__(
        self,
        path: Path | None,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scaler: torch.GradScaler,
    ) -> None:
        """If `path` has a checkpoint, the model, the optimiser and the scaler go back to it."""
        self.path, self.optimizer, self.scaler = path, optimizer, scaler
        self.weights = {key: p for key, p in model.named_parameters() if p.requires_grad}
        saved = read_tensors(path) if path and path.exists() else {}
        self.step: int = saved.get("step", 0)
        self.best_score: tuple[float, float] = saved.get("best_score", (-1.0, 0.0))
        self.best: dict[str, Tensor] = saved.get("best", {})
        self.unlogged: list[float] = saved.get("unlogged", [])  # losses since the last log line
        if saved:
            model.load_state_dict(saved["weights"], strict=False)
            optimizer.load_state_dict(saved["optimizer"])
            scaler.load_state_dict(saved["scaler"] or scaler.state_dict())

    def keep_if_best(self, exact: float, loss: float) -> None:
        """More exact targets win, and a tie goes to the lower loss."""
        if (exact, -loss) > self.best_score:
            self.best_score = (exact, -loss)
            self.best = {key: p.detach().to("cpu", copy=True) for key, p in self.weights.items()}

    def finite(self) -> bool:
        return bool(torch.stack([w.isfinite().all() for w in self.weights.values()]).all())

    def save(self, step: int) -> None:
        self.step = step
        keys = ("step", "best_score", "best", "unlogged", "weights")
        state = {key: getattr(self, key) for key in keys}
        state |= {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}
        if self.path:
            with atomic(self.path) as partial, partial.open("wb") as file:
                torch.save(state, file)


class Journal:
    """`entries` is the log. Given a run, it also writes the log and checkpoints into its folder."""

    def __init__(self, run: Run | None = None) -> None:
        self.run, self._signal = run, 0
        self.entries: list[dict[str, Any]] = []

    def losses(self, name: str) -> dict[int, float]:
        """Of one training, by step. Each is the mean since the one before."""
        return {e["step"]: e["loss"] for e in self.entries if e["training"] == name}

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
        """Go back to the training's checkpoint, if any, and yield the number of steps it has done.

        At the end the model gets the weights of its best epoch.
        """
        run = self.run
        if run and run.has_moved_past(name):
            yield steps
            return
        progress = Progress(run.checkpoint_path(name) if run else None, model, optimizer, scaler)
        if run:
            run.begin(name, progress.step)
        self._name, self._steps, self._machine, self._progress = name, steps, machine, progress
        self._losses = [torch.tensor(loss, device=machine.device) for loss in progress.unlogged]
        began = time.monotonic()
        self._next_save = began + machine.checkpoint_seconds
        with machine.progress(name, steps, progress.step) as self._bar, self._deferring_signals():
            yield progress.step
            self._save_and_stop_if_asked(steps)
        model.load_state_dict(progress.best, strict=False)
        best = f", {100 * progress.best_score[0]:.1f}% of valid targets exact" * bool(progress.best)
        machine.tell(f"{name}: {steps} steps in {time.monotonic() - began:.0f} s{best}")
        del self._progress  # and with it the optimiser's state

    def record(self, step: int, loss: Tensor, ends_epoch: bool, valid: Sequence[float]) -> None:
        """`valid` is empty, or the share of exact targets and the loss on the valid split."""
        self._losses.append(loss)
        if step % LOG_EVERY == 0 or ends_epoch:
            self._log(step, valid)
            self._machine.forget_shapes()
            if self.run and self._machine.greatest(int(time.monotonic() >= self._next_save)):
                self._save(step, [])
        self._bar.update()
        self._save_and_stop_if_asked(step)

    def _log(self, step: int, valid: Sequence[float]) -> None:
        loss = self._machine.mean(torch.stack(self._losses).mean())
        self._losses.clear()
        self._check(math.isfinite(loss) and (step < self._steps or self._progress.finite()), step)
        entry = {"training": self._name, "step": step, "loss": loss}
        if valid:
            self._progress.keep_if_best(*valid)
            entry |= {"valid_exact": 100 * valid[0], "valid_loss": valid[1]}
        self.entries.append(entry)
        self._bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
        if self.run:
            self.run.log(entry)

    def _check(self, finite: bool, step: int) -> None:
        if not finite:
            raise UserError(
                f"training {self._name} gave a non-finite loss or weight by step {step}. "
                f"Try --dtype float32, or delete {self._progress.path} if it exists and lower the "
                "learning rate."
            )

    def _save(self, step: int, unlogged: list[float]) -> None:
        machine, began = self._machine, time.monotonic()
        self._check(self._progress.finite(), step)
        self._progress.unlogged = unlogged
        if machine.is_writer:
            self._progress.save(step)
        machine.barrier()  # so that every process sees how long it took
        now = time.monotonic()
        earned = (now - began) * (1 / machine.saving_share - 1)
        self._next_save = now + max(machine.checkpoint_seconds, earned)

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
