"""What the training loop reports to. `checkpoints.Journal` extends it to save into a run folder."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from devices import Machine
from errors import UserError

LOG_EVERY = 10  # Reading the loss makes the CPU wait for the GPU, so we do it every ten steps.


class BestEpoch:
    """The weights that are being trained, and a copy of them from the best epoch so far."""

    def __init__(self, model: nn.Module) -> None:
        self.weights = {key: p for key, p in model.named_parameters() if p.requires_grad}
        self.best_score: tuple[float, float] = (-1.0, 0.0)
        self.best: dict[str, Tensor] = {}

    def keep_if_best(self, exact: float, loss: float) -> None:
        """The epoch with the most exact targets wins, and a tie goes to the lower loss."""
        if (exact, -loss) > self.best_score:
            self.best_score = (exact, -loss)
            self.best = {key: p.detach().to("cpu", copy=True) for key, p in self.weights.items()}

    def finite(self) -> bool:
        return bool(torch.stack([w.isfinite().all() for w in self.weights.values()]).all())


class Log:
    """Shows a training's progress, keeps its best epoch, and collects its losses in `entries`."""

    def __init__(self) -> None:
        self.entries: list[dict[str, Any]] = []

    def losses(self, name: str) -> dict[int, float]:
        """Return one training's losses by step. Each is the mean since the previous entry."""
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
        """Yield the number of steps that are already done. Without checkpoints, that is zero."""
        with self._following(name, steps, model, machine, BestEpoch(model), 0):
            yield 0

    @contextmanager
    def _following(
        self, name: str, steps: int, model: nn.Module, machine: Machine, kept: BestEpoch, done: int
    ) -> Iterator[None]:
        """Follow one training. When it ends, the model gets the weights of its best epoch."""
        self._name, self._steps, self._machine, self._kept = name, steps, machine, kept
        self._step = done
        self._losses: list[Tensor] = []  # since the last entry
        began = time.monotonic()
        with machine.progress(name, steps, done) as self._bar:
            yield
        model.load_state_dict(kept.best, strict=False)
        best = f", {100 * kept.best_score[0]:.1f}% of valid targets exact" if kept.best else ""
        machine.tell(f"{name}: {self._step} steps in {time.monotonic() - began:.0f} s{best}")
        del self._kept  # This frees the copy of the weights.

    def record(self, step: int, loss: Tensor, ends_epoch: bool, valid: Sequence[float]) -> None:
        """Note one step. `valid` is empty, or holds the two scores of `evaluate.validate`."""
        self._losses.append(loss)
        before, self._step = self._step, step  # Quick enhancement skips some numbers.
        if step // LOG_EVERY > before // LOG_EVERY or ends_epoch:
            self._log(step, valid)
        self._bar.update(step - before)

    def _log(self, step: int, valid: Sequence[float]) -> None:
        loss = self._machine.mean(torch.stack(self._losses).mean())
        self._losses.clear()
        self._check(math.isfinite(loss) and (step < self._steps or self._kept.finite()), step)
        entry = {"training": self._name, "step": step, "loss": loss}
        if valid:
            self._kept.keep_if_best(*valid)
            entry |= {"valid_exact": 100 * valid[0], "valid_loss": valid[1]}
        self.entries.append(entry)
        self._bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
        self._machine.forget_shapes()

    def _check(self, finite: bool, step: int) -> None:
        if not finite:
            raise UserError(
                f"training {self._name} gave a non-finite loss or weight by step {step}. "
                f"{self._remedy()}"
            )

    def _remedy(self) -> str:
        return "Train in float32, or lower the learning rate."
