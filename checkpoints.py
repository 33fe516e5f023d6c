"""What the training loop reports to: the log, the best epoch and, for a run folder, checkpoints."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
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
        return all(weight.isfinite().all() for weight in self.weights.values())

    def save(self, step: int) -> None:
        self.step = step
        state = {key: getattr(self, key) for key in ("step", "best_score", "best", "weights")}
        state |= {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}
        if self.path:
            with atomic(self.path) as partial, partial.open("wb") as file:
                torch.save(state, file)


class Journal:
    """`entries` is the log. Given a run, it also writes the log and checkpoints into its folder."""

    def __init__(self, run: Run | None = None) -> None:
        self.run = run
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
        progress = Progress(run.checkpoint_path(name) if run else None, model, optimizer, scaler)
        if run:
            run.write(partial(run.rewind_log, name, progress.step))
        self._name, self._steps, self._machine, self._progress = name, steps, machine, progress
        self._losses: list[Tensor] = []
        began = self._saved = time.monotonic()
        with machine.progress(name, steps, progress.step) as self._bar:
            yield progress.step
        model.load_state_dict(progress.best, strict=False)
        best = f", {100 * progress.best_score[0]:.1f}% of valid targets exact" * bool(progress.best)
        machine.tell(f"{name}: {steps} steps in {time.monotonic() - began:.0f} s{best}")
        del self._progress  # and with it the optimiser's state

    def record(self, step: int, loss: Tensor, ends_epoch: bool, valid: Sequence[float]) -> None:
        """`valid` is empty, or the share of exact targets and the loss on the valid split."""
        machine, progress = self._machine, self._progress
        self._losses.append(loss)
        self._bar.update()
        if step % LOG_EVERY and not ends_epoch:
            return
        mean = machine.mean(torch.stack(self._losses).mean())
        self._losses.clear()
        save = time.monotonic() - self._saved >= machine.checkpoint_seconds
        if not math.isfinite(mean) or ((save or step == self._steps) and not progress.finite()):
            raise UserError(
                f"training {self._name} gave a non-finite loss or weight by step {step}. "
                f"Try --dtype float32, or delete {progress.path} if it exists and lower the "
                "learning rate."
            )
        entry = {"training": self._name, "step": step, "loss": mean}
        if valid:
            progress.keep_if_best(*valid)
            entry |= {"valid_exact": 100 * valid[0], "valid_loss": valid[1]}
        self.entries.append(entry)
        self._bar.set_postfix(loss=f"{mean:.3f}", refresh=False)
        if self.run:
            self.run.log(entry)
        if save and machine.is_writer:
            progress.save(step)
            self._saved = time.monotonic()
