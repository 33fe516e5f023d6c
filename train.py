"""Train iCAP and its baselines: one loop, run by four stages. `flags.py` has the command line.

    enhance   the PLM memorises every fact
    prompt    each method learns to make the PLM say the next fact
    recall    each method recalls chains on its own
    read      a second BART learns to answer from those chains

Whatever the run folder already holds is skipped, so the same command resumes a run.
"""

import argparse
import math
import time
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import data
import devices
import evaluate
from checkpoints import Progress
from corpora import load_dataset
from data import Dataset, Pair
from devices import Machine
from errors import UserError, explained
from files import write_json
from filler import FillerTuning, ScatterTuning
from flags import parse_flags
from metrics import read_predictions
from model import Bart, Layer
from prepare import locked, prepare
from prompter import METHODS, FineTuning, Method
from results import results, table, worked_example
from runs import WITHOUT_RECALL, Run, method_class, method_of, seed_everything
from settings import Recipe
from weights import save_bart

WARM_UP = 0.06  # share of the steps
LOG_EVERY = 10  # steps; only then does the host wait for the device


def backward(
    method: Method, model: nn.Module, batch: list[Pair], machine: Machine, scaler: torch.GradScaler
) -> Tensor:
    """Accumulate the gradient of one batch. `model` is the method, or DDP around it.

    The loss is a mean over the *whole* batch's tokens, so it does not matter how the batch is
    divided among micro-batches and processes. DDP averages, hence the factor `processes`.
    """
    tokens = sum(len(method.tokenizer.encode(pair.target)) + 1 for pair in batch)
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
    (group,) = optimizer.param_groups
    group["lr"] = lr
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(group["params"], 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def schedule(step: int, steps: int) -> float:
    """The share of the peak learning rate at step 1 ... steps: up, then down."""
    warm_up = math.ceil(WARM_UP * steps)
    return min(step / warm_up, (steps + 1 - step) / (steps + 1 - warm_up))


def compile_layers(method: Method) -> None:
    """Layer by layer, for any batch shape: all share a few graphs, and weights keep their names."""
    torch.compiler.reset()
    for layer in method.modules():
        if isinstance(layer, Layer):
            layer.compile(dynamic=True)


def validate(method: Method, pairs: list[Pair], machine: Machine) -> tuple[float, float]:
    """The share of targets that greedy decoding would get exactly, and the loss per token."""

    def check(piece: list[Pair]) -> list[tuple[bool, float, int]]:
        loss, _, hits = method(piece)
        rows = hits.cpu().split([len(method.tokenizer.encode(p.target)) + 1 for p in piece])
        share = loss.item() / len(piece)
        return [(bool(row.all()), share, len(row)) for row in rows]

    method.eval()
    exact, loss, tokens = map(sum, zip(*machine.map(check, pairs), strict=True))
    method.train()
    return exact / len(pairs), loss / tokens


def fit(
    run: Run, name: str, method: Method, recipe: Recipe, train: list[Pair], valid: list[Pair]
) -> None:
    """Train whatever requires a gradient. End with the epoch that did best on `valid`, if given."""
    machine, seed = run.machine, run.settings.seed
    per_epoch = math.ceil(len(train) / recipe.batch)
    steps = max(per_epoch * recipe.epochs, recipe.min_steps)
    steps = min(steps, run.settings.max_steps or steps)

    model: nn.Module = method.to(machine.device).train()
    trainable = [parameter for parameter in method.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, weight_decay=0.0, fused=True)
    scaler = torch.GradScaler(machine.device.type, enabled=machine.dtype == torch.float16)
    progress = Progress(run.checkpoint_path(name), method, optimizer, scaler)
    run.write(partial(run.rewind_log, name, progress.step))
    if machine.compile:
        compile_layers(method)
    if machine.processes > 1:
        model = DistributedDataParallel(method, broadcast_buffers=False)

    losses: list[Tensor] = []
    epoch: list[list[Pair]] = []
    began = saved = time.monotonic()
    bar = tqdm(
        desc=name, total=steps, initial=progress.step, leave=False, disable=not machine.is_writer
    )
    for step in range(progress.step + 1, steps + 1):
        number, index = divmod(step - 1, per_epoch)
        if index == 0 or not epoch:
            epoch = data.batches(train, recipe.batch, f"{seed} {name} {number}")
        seed_everything(seed, name, step, machine.rank)
        losses.append(backward(method, model, epoch[index], machine, scaler))
        update(optimizer, scaler, recipe.lr * schedule(step, steps))
        bar.update()

        # The rest is bookkeeping: check, validate, log and save.
        epoch_ends = index + 1 == per_epoch or step == steps
        if step % LOG_EVERY and not epoch_ends:
            continue
        loss = machine.mean(torch.stack(losses).mean())
        losses.clear()
        save = time.monotonic() - saved >= machine.checkpoint_seconds
        if not math.isfinite(loss) or ((save or step == steps) and not progress.finite()):
            raise UserError(
                f"training {name} gave a non-finite loss or weight by step {step}. Try --dtype "
                f"float32, or delete {progress.path} if it exists and lower the learning rate."
            )
        entry = {"training": name, "step": step, "loss": loss}
        if valid and epoch_ends:
            exact, valid_loss = validate(method, valid, machine)
            progress.keep_if_best(exact, valid_loss)
            entry |= {"valid_exact": 100 * exact, "valid_loss": valid_loss}
        run.log(entry)
        bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
        if save and machine.is_writer:
            progress.save(step)
            saved = time.monotonic()
    bar.close()
    method.load_state_dict(progress.best, strict=False)
    best = f", {100 * progress.best_score[0]:.1f}% of valid targets exact" if valid else ""
    run.tell(f"{name}: {steps} steps in {time.monotonic() - began:.0f} s{best}")


def enhance(run: Run, dataset: Dataset) -> None:
    if "enhance" not in run.trained:
        _train_plm(run, dataset)
    if not run.known():
        evaluate.probe_knowledge(run, dataset)


def _train_plm(run: Run, dataset: Dataset) -> None:
    settings = run.settings
    seed_everything(settings.seed, "enhance")
    parts = run.parts("enhance", run.bart(settings.plm))
    method = FillerTuning(parts, dataset) if settings.filler else FineTuning(parts)
    if settings.enhance and settings.control != "random-model":  # which would erase it all
        pairs = data.enhance_pairs(dataset.clozes, settings.mask)
        fit(run, "enhance", method, settings.recipes["enhance"], pairs, valid=[])
        if settings.scatter:
            method = ScatterTuning(run.parts("scatter", parts.plm), dataset)
            fit(run, "scatter", method, settings.recipes["scatter"], pairs, valid=[])
    seed_everything(settings.seed, "control")
    plm = Bart(parts.plm.config) if settings.control == "random-model" else parts.plm.cpu()
    if settings.control == "random-embedding":
        nn.init.normal_(plm.tokens.weight, std=plm.config.init_std)
    run.finish("enhance", method, partial(save_bart, plm, run.path / "plm"))


def prompt(run: Run, dataset: Dataset, name: str) -> None:
    if name in run.trained:
        return
    seed_everything(run.settings.seed, name)
    method = method_class(name)(run.parts(name, run.bart()))
    view = data.single_pass_pairs if name.endswith("-single") else data.step_pairs
    train, valid = view(dataset.splits["train"]), view(dataset.splits["valid"])
    fit(run, name, method, run.settings.recipes[name], train, valid)
    run.finish(name, method)


def recall(run: Run, dataset: Dataset, row: str) -> None:
    """Only the questions go in. The reader needs chains for the train and valid splits too."""
    splits = ["test"] if dataset.read_by_rule else ["test", "valid", "train"]
    missing = [split for split in splits if not run.predictions_path(row, split).exists()]
    if not missing:
        return
    began, recaller = time.monotonic(), evaluate.recaller(run, row, run.load(method_of(row)))
    for split in missing:
        questions = [example.question for example in dataset.splits[split]]
        chains = run.machine.map(recaller, questions, f"recall {row}, {split}")
        if _gets_stopper_row(run, row):  # the same chains cut short, so no need to recall them
            stopped = [chain.stopped().facts for chain in chains]
            run.save_predictions(f"{row}-stopper", split, questions, stopped)
        run.save_predictions(row, split, questions, [chain.facts for chain in chains])
    run.tell(f"{row}: recalled in {time.monotonic() - began:.0f} s")


def _chains(run: Run, dataset: Dataset, row: str, split: str) -> list[list[str]]:
    """What a row's reader reads: the oracle gold chains, PLM-QA nothing, others their recall."""
    examples, path = dataset.splits[split], run.predictions_path(row, split)
    if row in WITHOUT_RECALL:
        return [list(example.facts) if row == "oracle" else [] for example in examples]
    if not path.exists():
        raise UserError(f"{run.path} has no chains for {row} yet. Run the recall stage first.")
    return [record["recalled"] for record in read_predictions(path, examples)]


def _train_reader(run: Run, dataset: Dataset, row: str) -> None:
    name, recipes = evaluate.reader_of(row), run.settings.recipes
    seed_everything(run.settings.seed, name)
    reader: Method
    if row == "oracle":  # from the original weights, which have memorised no fact
        reader = FineTuning(run.parts(name, run.bart(run.settings.reader)))
    elif row == "qa":  # from the enhanced PLM
        reader = FineTuning(run.parts(name, run.bart()))
    else:
        reader = run.load("oracle")
    train, valid = (
        data.reader_pairs(dataset.splits[split], _chains(run, dataset, row, split))
        for split in ("train", "valid")
    )
    fit(run, name, reader, recipes[row if row in WITHOUT_RECALL else "reader"], train, valid)
    run.finish(name, reader)


def read(run: Run, dataset: Dataset, row: str) -> None:
    """Train a row's reader and answer the test questions."""
    test, path = dataset.splits["test"], run.predictions_path(row)
    if path.exists() and "answer" in read_predictions(path, test)[0]:
        return
    questions, chains = [example.question for example in test], _chains(run, dataset, row, "test")
    if evaluate.reader_of(row) not in run.trained and (row == "qa" or not dataset.read_by_rule):
        _train_reader(run, dataset, row)
    answers = evaluate.answer(run, row, questions, chains)
    run.save_predictions(row, "test", questions, chains, answers)


def _gets_stopper_row(run: Run, name: str) -> bool:
    return method_class(name).has_stopper and run.settings.stopper_weight > 0


def recall_rows(run: Run, methods: list[str], reask: bool) -> list[str]:
    rows = []
    for name in methods:
        rows.append(name)
        if _gets_stopper_row(run, name):
            rows.append(f"{name}-stopper")
        if reask and name in METHODS:
            rows.append(f"{name}-reask")
    return [*rows, "unprompted"]


def run_stages(run: Run, dataset: Dataset, args: argparse.Namespace) -> None:
    methods = [name for name in args.method if name not in WITHOUT_RECALL]
    rows = recall_rows(run, methods, args.reask or (args.all_rows and bool(run.relations)))
    if "enhance" in args.stage:
        enhance(run, dataset)
    if "prompt" in args.stage:
        for name in methods:
            prompt(run, dataset, name)
    if "recall" in args.stage:
        for row in rows:
            recall(run, dataset, row)
    if "read" in args.stage:
        for row in ["oracle", *rows, *(["qa"] if "qa" in args.method else [])]:
            read(run, dataset, row)


@explained("Interrupted. Run the same command again to go on from the last checkpoint.")
def main(argv: list[str] | None = None) -> None:
    settings, args = parse_flags(argv)
    speed = {key: getattr(args, key) for key in ("micro_batch", "compile", "checkpoint_seconds")}
    with devices.start(args.device, args.dtype, **speed) as machine:
        with machine.writer_first():  # which downloads the data
            dataset = load_dataset(args.dataset, args.data_dir, settings.seed, settings.sizes)
        if args.reask:
            evaluate.check_reask(dataset.relations)
        with locked(args.out, machine):
            with machine.writer_first():
                run = prepare(args.out, settings, dataset, args.method, machine)
            sizes = " / ".join(str(len(split)) for split in dataset.splits.values())
            run.tell(
                f"{run.path}: {sizes} questions, {len(dataset.clozes)} facts, {machine.device}"
            )
            run_stages(run, dataset, args)
            if machine.is_writer:
                result = results(run)
                write_json(run.path / "results.json", result)
                print(worked_example(run) + table(result))


if __name__ == "__main__":
    main()
