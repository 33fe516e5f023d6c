"""Train iCAP and its baselines: one loop, and four stages that take and return values.

    enhance   the PLM memorises every fact                             enhance_plm
    prompt    a method learns to make the PLM say the next fact        train_method
    recall    the method recalls chains on its own                     evaluate.recall_chains
    read      a second BART learns to answer from those chains         train_reader

The command, at the end, makes the same calls and saves what they return. `flags.py` has its flags.
"""

import argparse
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import cost
import data
import devices
import evaluate
from checkpoints import LOG_EVERY as LOG_EVERY
from checkpoints import Journal
from corpora import load_dataset
from data import Dataset, Pair
from devices import CPU, Machine, seed_everything
from devices import compile_layers as compile_layers
from errors import explained
from evaluate import validate
from files import write_json
from filler import rounds, with_names_swapped
from flags import data_flags, methods_for, parse_flags, rows_for
from model import Bart
from prepare import locked, prepare
from prompter import METHODS, FineTuning, Method, Parts
from results import results, table, worked_example
from rows import KINDS, Row, recalled_rows, recipe_of
from runs import Run
from settings import Recipe
from weights import save_bart

WARM_UP = 0.06  # share of the steps


def optimise(
    name: str,
    method: Method,
    recipe: Recipe,
    train: list[Pair],
    valid: Sequence[Pair] = (),
    machine: Machine = CPU,
    journal: Journal | None = None,
) -> dict[int, float]:
    """Train whatever requires a gradient, and keep the best epoch on `valid`. Return the losses."""
    seed, journal = method.settings.training_seed, journal or Journal()
    steps = recipe.steps(len(train), method.settings.max_steps)
    model = machine.place(method.train())
    optimizer, scaler = build_optimizer(method, machine)
    with journal.resume(name, steps, method, optimizer, scaler, machine) as done:
        for step, batch, ends in data.epochs(train, recipe.batch, f"{seed} {name}", done, steps):
            seed_everything(seed, name, step, machine.rank)
            loss = backward(method, model, batch, machine, scaler)
            update(optimizer, scaler, recipe.lr * schedule(step, steps))
            score = validate(method, valid, machine) if valid and ends else ()
            journal.record(step, loss, ends, score)
    method.eval()
    return journal.losses(name)


def build_optimizer(
    model: nn.Module, machine: Machine
) -> tuple[torch.optim.Optimizer, torch.GradScaler]:
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    apart = isinstance(model, Method) and model.settings.clip_apart
    groups: dict[str, list[Tensor]] = {}  # each is clipped on its own
    for name, parameter in trainable.items():
        own = apart and name.startswith(("projection.", "stopper."))
        groups.setdefault(name.partition(".")[0] if own else "", []).append(parameter)
    scaler = torch.GradScaler(machine.device.type, enabled=machine.dtype == torch.float16)
    parameters = [{"params": group} for group in groups.values()]
    return torch.optim.AdamW(parameters, weight_decay=0.0, fused=True), scaler


def backward(
    method: Method, model: nn.Module, batch: list[Pair], machine: Machine, scaler: torch.GradScaler
) -> Tensor:
    """Accumulate the gradient of one batch. `model` is the method, or DDP around it.

    The loss is a mean over the *whole* batch's tokens, so it does not matter how the batch is
    divided among micro-batches and processes. DDP averages, hence the factor `processes`.
    """
    tokens = sum(map(method.size, batch))
    mine = batch[machine.rank :: machine.processes]
    # A process with no rows must still join the exchange of gradients: it adds zero.
    weight = machine.processes if mine else 0
    pieces = data.chunks(mine or batch[:1], machine.micro_batch)
    total = torch.zeros((), device=machine.device)
    for piece in pieces:
        waits = isinstance(model, DistributedDataParallel) and piece is not pieces[-1]
        with model.no_sync() if waits else nullcontext():  # type: ignore[operator]
            with machine.autocast():
                loss, stop_loss, _ = model(piece)
            loss = weight * (
                loss / tokens + method.settings.stopper_weight * stop_loss / len(batch)
            )
            scaler.scale(loss).backward()
        total += loss.detach()
    return total


def update(optimizer: torch.optim.Optimizer, scaler: torch.GradScaler, lr: float) -> None:
    scaler.unscale_(optimizer)
    for group in optimizer.param_groups:
        group["lr"] = lr
        nn.utils.clip_grad_norm_(group["params"], 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def schedule(step: int, steps: int) -> float:
    """The share of the peak learning rate at step 1 ... steps: up, then down."""
    warm_up = math.ceil(WARM_UP * steps)
    return min(step / warm_up, (steps + 1 - step) / (steps + 1 - warm_up))


def enhance_plm(
    parts: Parts, dataset: Dataset, machine: Machine = CPU, journal: Journal | None = None
) -> Parts:
    """The same parts, with a copy of the PLM that has memorised the dataset's facts."""
    settings, parts = parts.settings, replace(parts, plm=deepcopy(parts.plm))
    pairs = data.enhance_pairs(dataset.clozes, settings.mask)
    for name, tuning in rounds(settings).items():
        recipe = settings.recipes[name]
        method = tuning(replace(parts, lengths=recipe.lengths), dataset)
        optimise(name, method, recipe, pairs, (), machine, journal)
    seed_everything(settings.training_seed, "control")
    plm = Bart(parts.plm.config) if settings.control == "random-model" else parts.plm.cpu()
    if settings.control == "random-embedding":
        nn.init.normal_(plm.tokens.weight, std=plm.config.init_std)
    return replace(parts, plm=plm.eval())


def train_method(
    name: str,
    parts: Parts,
    dataset: Dataset,
    machine: Machine = CPU,
    journal: Journal | None = None,
) -> Method:
    """A method, such as "icap" or "prefix-single", trained on its own copy of the PLM."""
    row, recipe = Row.parse(name), parts.settings.recipe(name)
    view = KINDS[row.kind].pairs or data.step_pairs
    seed_everything(parts.settings.training_seed, name)
    parts = replace(parts, plm=deepcopy(parts.plm), lengths=recipe.lengths)
    method = METHODS[row.family](parts)
    train = view(dataset.splits["train"] + (dataset.extra if method.writes_clozes else []))
    train, recipe = with_names_swapped(train, dataset, recipe, method)
    optimise(name, method, recipe, train, view(dataset.splits["valid"]), machine, journal)
    return method


def train_reader(
    row: str,
    parts: Parts,
    dataset: Dataset,
    chains: Mapping[str, Sequence[Iterable[str]]],
    machine: Machine = CPU,
    journal: Journal | None = None,
) -> Method:
    """A copy of the BART in `parts`, trained to answer from the train and valid splits' chains."""
    name, parts = Row.parse(row).reader, replace(parts, plm=deepcopy(parts.plm))
    reader, recipe = FineTuning(parts), parts.settings.recipes[recipe_of(name)]
    view = partial(data.reader_pairs, cite=parts.settings.cite)
    train, valid = (view(dataset.splits[s], chains[s]) for s in ("train", "valid"))
    if row == "oracle":
        train += view(dataset.extra, [example.facts for example in dataset.extra])
    train, recipe = with_names_swapped(train, dataset, recipe, reader)
    optimise(name, reader, recipe, train, valid, machine, journal)
    return reader


# The command. Each stage skips what the run folder already holds, so the same command resumes.


def enhance(run: Run, dataset: Dataset) -> None:
    if "enhance" not in run.trained:
        parts = enhance_plm(run.start_of("enhance"), dataset, run.machine, Journal(run))
        run.finish("enhance", FineTuning(parts), partial(save_bart, parts.plm, run.path / "plm"))
    if not run.known():
        evaluate.probe_knowledge(run, dataset)


def prompt(run: Run, dataset: Dataset, name: str) -> None:
    if name not in run.trained:
        run.finish(name, train_method(name, run.start_of(name), dataset, run.machine, Journal(run)))


def recall(run: Run, dataset: Dataset, row: str, for_reader: bool = True) -> None:
    """Only the questions go in. A reader needs chains for the train and valid splits too."""
    splits = ["test", "valid", "train"] if for_reader and not dataset.read_by_rule else ["test"]
    own = Row.parse(row)
    missing = [split for split in splits if not run.predictions_path(row, split).exists()]
    if not missing:
        return
    method, scope = run.load(own.training), run.scope()
    run.tell(f"{row}: recalling")
    for split in missing:
        questions = [example.question for example in dataset.splits[split]]
        chains = evaluate.recall_chains(method, questions, scope, own.kind, run.machine)
        for other in own.variants(run.settings):
            if cut := KINDS[other.kind].cut:
                run.save_predictions(str(other), split, questions, map(cut, chains))
        run.save_predictions(row, split, questions, chains)


def read(run: Run, dataset: Dataset, row: str) -> None:
    """Train a row's reader and answer the test questions."""
    test, name = dataset.splits["test"], Row.parse(row).reader
    if run.has_answers(row):
        return
    questions, recalled = [e.question for e in test], run.chains(row, "test", test)
    if name not in run.trained and not run.rule(row):
        chains = {s: run.chains(row, s, dataset.splits[s]) for s in ("train", "valid")}
        reader = train_reader(row, run.start_of(name), dataset, chains, run.machine, Journal(run))
        run.finish(name, reader)
    answers = evaluate.answer(run, row, questions, recalled)
    run.save_predictions(row, "test", questions, recalled, answers)


def run_stages(run: Run, dataset: Dataset, args: argparse.Namespace) -> None:
    recalled, answered = rows_for(run.settings, dataset, args)
    if "enhance" in args.stage:
        enhance(run, dataset)
    for name in args.method if "prompt" in args.stage else ():
        if Row.parse(name).recalls:
            prompt(run, dataset, name)
    for row in recalled if "recall" in args.stage else ():
        recall(run, dataset, row, for_reader=row in answered)
    for row in answered if "read" in args.stage else ():
        read(run, dataset, row)


@explained("Interrupted. Run the same command again to go on from the last checkpoint.")
def main(argv: list[str] | None = None) -> None:
    settings, args = parse_flags(argv)
    speed = ("micro_batch", "compile", "checkpoint_seconds", "saving_share")
    with devices.start(args.device, args.dtype, **{k: getattr(args, k) for k in speed}) as machine:
        with machine.writer_first():  # which downloads the data
            slicing = settings.seed, settings.sizes, settings.extra_questions
            dataset = load_dataset(args.dataset, args.data_dir, *slicing)
        args.method = methods_for(dataset, args)
        if args.reask:
            evaluate.check_reask(dataset.relations)
        if args.estimate:
            stages = enhance_plm, train_method, train_reader
            print(cost.estimate(settings, dataset, args, machine, stages))
            return
        with locked(args.out, machine):
            with machine.writer_first():
                run = prepare(
                    args.out, settings, dataset, args.method, machine, args.base, data_flags(args)
                )
                cost.check_disk(run, dataset, args)
            run_stages(run, dataset, args)
            if machine.is_writer:
                result = results(run)
                write_json(run.path / "results.json", result)
                print(json.dumps(result) if args.json else worked_example(run) + table(result))


def recall_rows(run: Run, methods: list[str], reask: bool) -> list[str]:
    return recalled_rows(run.settings, methods, reask)


def fit(
    run: Run, name: str, method: Method, recipe: Recipe, train: list[Pair], valid: list[Pair]
) -> None:
    """`optimise`, with a run's settings and machine, and its log and checkpoints."""
    method.settings = run.settings
    optimise(name, method, recipe, train, valid, run.machine, Journal(run))


if __name__ == "__main__":
    main()
