"""The one training loop, and the stages of the paper that use it.

    enhance   The PLM memorises every fact.                          enhance_plm
    prompt    A method learns to make the PLM say the next fact.     train_method
    recall    The method recalls chains, with no gold facts.         evaluate.recall_chains
    read      A second BART learns to answer from those chains.      train_reader

`python train.py` makes these calls and saves what they return: see `commands/train.py`.
"""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

import data
from _support.log import Log
from _support.moved import moved_names
from _support.quick import Epochs, with_shortcuts
from data import Chains, Dataset, Pair
from devices import CPU, Machine, seed_everything
from evaluate import validate
from filler import hiding_the_context, rounds, with_names_swapped
from model import Bart
from prompter import METHODS, FineTuning, Method, Parts
from rows import KINDS, Row, recipe_of
from settings import Recipe

WARM_UP = 0.06  # The learning rate rises during this share of the steps.
# With PyTorch's 65,536, a pretrained model's first updates overflow in float16 and are skipped.
_FIRST_LOSS_SCALE = 128.0


def optimise(
    name: str,
    method: Method,
    recipe: Recipe,
    train: list[Pair],
    valid: Sequence[Pair] = (),
    machine: Machine = CPU,
    journal: Log | None = None,
    epochs: Epochs = data.epochs,
) -> dict[int, float]:
    """Train whatever requires a gradient, and keep the best epoch on `valid`. Return the losses."""
    seed, journal = method.settings.training_seed, journal or Log()
    steps = recipe.steps(len(train), method.settings.max_steps)
    model = machine.place(method.train())
    optimizer, scaler = build_optimizer(method, machine)
    with journal.resume(name, steps, method, optimizer, scaler, machine) as done:
        for step, batch, ends in epochs(train, recipe.batch, f"{seed} {name}", done, steps):
            seed_everything(seed, name, step, machine.rank)
            loss = backward(method, model, batch, machine, scaler)
            update(optimizer, scaler, recipe.lr * schedule(step, steps))
            score = validate(method, valid, machine) if valid and ends else ()
            journal.record(step, loss, ends, score)
    method.eval()
    return journal.losses(name)


def backward(
    method: Method, model: nn.Module, batch: list[Pair], machine: Machine, scaler: torch.GradScaler
) -> Tensor:
    """Accumulate one batch's gradient. `model` is the method, or its wrapper for several GPUs."""
    # The loss is a mean over the *whole* batch, so cutting the batch into pieces changes nothing.
    tokens, stopper_weight = sum(map(method.size, batch)), method.settings.stopper_weight
    total = torch.zeros((), device=machine.device)
    for piece, weight in machine.micro_batches(model, batch):
        with machine.autocast():
            loss, stop_loss, _ = model(piece)
        loss = weight * (loss / tokens + stopper_weight * stop_loss / len(batch))
        scaler.scale(loss).backward()
        total += loss.detach()
    return total


def update(optimizer: torch.optim.Optimizer, scaler: torch.GradScaler, lr: float) -> None:
    """Clip the gradient and take one step. The scaler does nothing, except in float16."""
    scaler.unscale_(optimizer)
    for group in optimizer.param_groups:
        group["lr"] = lr
        nn.utils.clip_grad_norm_(group["params"], 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def schedule(step: int, steps: int) -> float:
    """Return the share of the peak learning rate. It rises linearly, and then falls linearly."""
    warm_up = math.ceil(WARM_UP * steps)
    return min(step / warm_up, (steps + 1 - step) / (steps + 1 - warm_up))


def build_optimizer(
    model: nn.Module, machine: Machine
) -> tuple[torch.optim.Optimizer, torch.GradScaler]:
    # The authors clip the projection and the stopper separately, so each can have its own group.
    apart = isinstance(model, Method) and model.settings.clip_apart
    groups: dict[str, list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        separate = apart and name.startswith(("projection.", "stopper."))
        if parameter.requires_grad:
            groups.setdefault(name.partition(".")[0] if separate else "", []).append(parameter)
    fp16 = machine.dtype == torch.float16
    scaler = torch.GradScaler(machine.device.type, _FIRST_LOSS_SCALE, enabled=fp16)
    parameters = [{"params": group} for group in groups.values()]
    return torch.optim.AdamW(parameters, weight_decay=0.0, fused=True), scaler


def enhance_plm(
    parts: Parts, dataset: Dataset, machine: Machine = CPU, journal: Log | None = None
) -> Parts:
    """Return the same parts, with a copy of the PLM that has memorised the dataset's facts."""
    settings, parts = parts.settings, replace(parts, plm=deepcopy(parts.plm))
    pairs = data.enhance_pairs(dataset.clozes, settings.mask)
    # The paper has one round of plain fine-tuning. The other rounds and the shortcuts are ours.
    for name, tuning in rounds(settings).items():
        recipe = settings.recipe(name)
        own = replace(parts, lengths=recipe.lengths)
        method, epochs = with_shortcuts(name, tuning(own, dataset), own, dataset, machine)
        optimise(name, method, recipe, pairs, (), machine, journal, epochs)
    # The paper's two controls erase the PLM's knowledge, to show that the facts come from there.
    seed_everything(settings.training_seed, "control")
    plm = Bart(parts.plm.config) if settings.control == "random-model" else parts.plm.cpu()
    if settings.control == "random-embedding":
        nn.init.normal_(plm.tokens.weight, std=plm.config.init_std)
    return replace(parts, plm=plm.eval())


def train_method(
    name: str, parts: Parts, dataset: Dataset, machine: Machine = CPU, journal: Log | None = None
) -> Method:
    """Train a method, such as "icap" or "prefix-single", on its own copy of the PLM."""
    row, recipe = Row.parse(name), parts.settings.recipe(name)
    pairs_of = KINDS[row.kind].pairs or data.step_pairs
    seed_everything(parts.settings.training_seed, name)
    method = METHODS[row.family](replace(parts, plm=deepcopy(parts.plm), lengths=recipe.lengths))
    extra = dataset.extra if method.takes_extra_questions else []
    train, valid = pairs_of(dataset.splits["train"] + extra), pairs_of(dataset.splits["valid"])
    # These two kinds of noise are ours. They are for models from scratch, and are otherwise off.
    train, recipe = with_names_swapped(train, dataset, recipe, method)
    with hiding_the_context(method):
        optimise(name, method, recipe, train, valid, machine, journal)
    return method


def train_reader(
    row: str,
    parts: Parts,
    dataset: Dataset,
    chains: Mapping[str, Chains],
    machine: Machine = CPU,
    journal: Log | None = None,
) -> Method:
    """Train a copy of the BART in `parts` to answer, given the "train" and "valid" chains."""
    name, parts = Row.parse(row).reader, replace(parts, plm=deepcopy(parts.plm))
    reader, recipe = FineTuning(parts), parts.settings.recipe(recipe_of(name))
    pairs_of = partial(data.reader_pairs, cite=parts.settings.cite)
    train, valid = (pairs_of(dataset.splits[s], chains[s]) for s in ("train", "valid"))
    if row == "oracle":  # The oracle reads gold chains, which the extra questions have too.
        train += pairs_of(dataset.extra, [example.facts for example in dataset.extra])
    train, recipe = with_names_swapped(train, dataset, recipe, reader)
    optimise(name, reader, recipe, train, valid, machine, journal)
    return reader


if not TYPE_CHECKING:
    __getattr__ = moved_names(__name__)

if __name__ == "__main__":
    from commands.train import main

    main()
