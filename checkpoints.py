"""How far one training has come: its step, its best weights, and the checkpoint that holds both."""

from pathlib import Path

import torch
from torch import Tensor, nn

from files import atomic
from weights import read_tensors


class Progress:
    def __init__(
        self,
        path: Path,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scaler: torch.GradScaler,
    ) -> None:
        """If `path` has a checkpoint, the model, the optimiser and the scaler go back to it."""
        self.path, self.optimizer, self.scaler = path, optimizer, scaler
        self.weights = {key: p for key, p in model.named_parameters() if p.requires_grad}
        self.step = 0
        self.best_score = (-1.0, 0.0)
        self.best: dict[str, Tensor] = {}
        if path.exists():
            saved = read_tensors(path)
            self.step, self.best_score, self.best = (
                saved["step"],
                saved["best_score"],
                saved["best"],
            )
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
        state = {
            "step": step,
            "best_score": self.best_score,
            "best": self.best,
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "weights": self.weights,
        }
        with atomic(self.path) as partial, partial.open("wb") as file:
            torch.save(state, file)
