"""`python train.py`: the flags, the four stages of the paper, and their one training loop.

    enhance   The PLM memorises every fact.                          enhance_plm
    prompt    A method learns to make the PLM say the next fact.     train_method
    recall    The method recalls chains, with no gold facts.         evaluate.recall_chains
    read      A second BART learns to answer from those chains.      train_reader

Each stage builds the paper's training. `extras.adapt` then adds the noise and the further pairs
that the settings ask for. It never replaces the method or its loss.
"""

import icap  # noqa: F401  It comes before torch, because it sets how torch's threads wait.

# isort: split
import argparse
import math
from collections.abc import Mapping
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import data
import evaluate
from data import Chains, Dataset, Pair
from icap import extras
from icap.checkpoints import Journal, Training
from icap.devices import CPU, Machine, seed_everything
from icap.rows import KINDS, Row, method_names
from icap.runs import flags, opening
from icap.runs.estimate import estimate
from icap.runs.folder import Run
from icap.runs.job import Job
from model import Bart, Layer
from prompter import FineTuning, Method, Parts

WARM_UP = 0.06  # The learning rate rises during this share of the steps.
# With PyTorch's 65,536, a pretrained model's first updates overflow in float16 and are skipped.
FIRST_LOSS_SCALE = 128.0
INTRODUCTION = """Teach a frozen BART to recall a chain of facts, one step at a time.

examples:
  python train.py                    train iCAP on the built-in world, in minutes
  python train.py --method all       add every baseline to that run
  python train.py --dataset 2wiki    use real questions and pretrained models"""


def main(argv: list[str] | None = None) -> None:
    args = flags.parse_flags(build_parser(), argv)
    with opening.open_run(args) as job:
        if args.estimate:
            print(estimate(job, run_stages))
        else:
            run_stages(job)
            evaluate.summarise(job, args.json)


def run_stages(job: Job) -> None:
    """Take the four stages in order. The job skips whatever the run's folder already holds."""
    run = job.run
    dataset = job.dataset
    machine = run.machine

    if job.to_train("enhance"):
        parts = run.parts(run.original("plm"))
        run.save_plm(enhance_plm(parts, dataset, machine, job.journal).plm)
        del parts  # This frees its memory before the next model is loaded.
    if job.lacks_knowledge():
        job.save_knowledge(evaluate.knowledge(dataset, run.scope(), machine))

    for name in job.to_train("prompt"):
        parts = run.parts(run.enhanced_plm())
        run.save_weights(name, train_method(name, parts, dataset, machine, job.journal))
        del parts

    # A `Row` names one line of the results, such as "icap", "icap-stopper" or "oracle".
    for row, split in job.to_recall():
        method = run.load(row.training)
        questions = job.questions(split)
        chains = evaluate.recall_chains(method, questions, run.scope(), row.kind, machine)
        if job.lacks_chains(f"{row}-stopper", split):  # That row cuts the same chains short.
            run.save_chains(f"{row}-stopper", split, questions, [c.stopped() for c in chains])
        run.save_chains(row, split, questions, chains)
        del method

    for row in job.to_answer():
        read = {split: job.chains(row, split) for split in job.splits_for(row)}
        if row.reader in job.to_train("read"):
            parts = run.reader_parts(reader_start(row, run))
            reader = train_reader(row, parts, dataset, read, machine, job.journal)
            run.save_weights(row.reader, reader)
            del parts, reader
        run.save_answers(row, job.questions("test"), evaluate.answer(run, row, read["test"]))


def reader_start(row: Row, run: Run) -> Bart:
    """Choose the weights that a row's reader starts from."""
    if row == "oracle":  # It learns on gold chains, and must not know the facts beforehand.
        return run.original("reader")
    if row == "qa":  # It gets no chain, so it has to answer from what the PLM has memorised.
        return run.enhanced_plm()
    return run.load("oracle").plm  # It goes on learning, on the chains that its row recalled.


def build_parser() -> argparse.ArgumentParser:
    """These are the common flags. `icap/runs/flags.py` adds the others."""
    parser = argparse.ArgumentParser(
        usage="%(prog)s [FLAG ...]",
        description=INTRODUCTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    methods = [*method_names(), "all"]
    add("--dataset", metavar="NAME", help="world (default), 2wiki, r4c, lot, or your folder")
    add("--sizes", type=flags.COUNT, nargs=3, metavar="N", help="train, valid, test (0: all)")
    add("--preset", type=str.lower, choices=flags.PRESETS, help="the models and their recipes")
    add("--plm", help="the BART that memorises the facts: a hub name, a folder, or scratch")
    add("--method", nargs="+", type=str.lower, choices=methods, metavar="NAME", help="%(choices)s")
    add("--seed", type=flags.COUNT, help="the seed of the data and the training (default: 0)")
    add("--train-seed", type=flags.COUNT, metavar="SEED", help="another seed for training only")
    add("--out", type=Path, metavar="RUN", help="the run's folder (default: runs/DATASET)")
    add("--from", dest="base", type=Path, metavar="RUN", help="reuse this run's flags and PLM")
    add("--device", help="cuda, mps or cpu (default: the first that works)")
    add("--micro-batch", type=flags.POSITIVE, metavar="N", help="N pairs on the device at a time")
    add("--estimate", action="store_true", help="only print the time, memory and disk it will take")
    return parser


def enhance_plm(
    parts: Parts, dataset: Dataset, machine: Machine = CPU, journal: Journal | None = None
) -> Parts:
    """Return the same parts, with a copy of the PLM that has memorised the dataset's facts."""
    settings = parts.settings
    plm = deepcopy(parts.plm)
    if settings.enhances:
        recipe = settings.recipe("enhance")  # A recipe has the rate, the epochs and the batch size.
        method = FineTuning(replace(parts, plm=plm, lengths=recipe.lengths))
        pairs = data.enhance_pairs(dataset.clozes, settings.mask)
        # A `Training` holds what `optimise` needs: a name, a method, a recipe and the pairs.
        training = Training("enhance", method, recipe, pairs)
        plm = optimise(extras.adapt(training, dataset), machine, journal).plm
    # The paper's two controls erase the PLM's knowledge, to show that the facts come from there.
    seed_everything(settings.training_seed, "control")
    plm = Bart(plm.config) if settings.control == "random-model" else plm.cpu()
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
    """Train a method, such as "icap" or "prefix-single", on its own copy of the PLM."""
    row = Row(name)
    recipe = parts.settings.recipe(name)
    usual_pairs = data.single_pass_pairs if row.kind == "single" else data.step_pairs
    pairs_of = KINDS[row.kind].pairs or usual_pairs  # A kind of row that you add may bring its own.
    train = pairs_of(dataset.splits["train"])
    valid = pairs_of(dataset.splits["valid"])
    seed_everything(parts.settings.training_seed, name)
    method = row.method(replace(parts, plm=deepcopy(parts.plm), lengths=recipe.lengths))
    training = Training(name, method, recipe, train, valid)
    return optimise(extras.adapt(training, dataset), machine, journal)


def train_reader(
    row: str,
    parts: Parts,
    dataset: Dataset,
    chains: Mapping[str, Chains],
    machine: Machine = CPU,
    journal: Journal | None = None,
) -> Method:
    """Train a copy of the BART in `parts` to answer, given the "train" and "valid" chains."""
    row = Row(row)
    recipe = parts.settings.recipe("reader" if row.recalls else row)
    train = data.reader_pairs(dataset.splits["train"], chains["train"])
    valid = data.reader_pairs(dataset.splits["valid"], chains["valid"])
    reader = FineTuning(replace(parts, plm=deepcopy(parts.plm), lengths=(0, 0)))
    training = Training(row.reader, reader, recipe, train, valid)
    return optimise(extras.adapt(training, dataset), machine, journal)


def optimise(training: Training, machine: Machine = CPU, journal: Journal | None = None) -> Method:
    """Train whatever requires a gradient. Return the method as it was after its best epoch."""
    recipe = training.recipe
    steps = training.steps
    method = training.method.to(machine.device).train()
    if machine.compile:
        compile_layers(method)
    model = DistributedDataParallel(method) if machine.processes > 1 else method
    optimizer = build_optimizer(method, recipe.lr)
    peak_rates = [group["lr"] for group in optimizer.param_groups]
    # The scaler keeps small gradients from vanishing in float16. Otherwise it does nothing.
    fp16 = machine.dtype == torch.float16
    scaler = torch.GradScaler(machine.device.type, FIRST_LOSS_SCALE, enabled=fp16)

    seed = method.settings.training_seed
    journal = journal or Journal()  # It keeps the losses and, in a run's folder, the checkpoints.
    with journal.follow(training, optimizer, scaler, machine) as progress:  # This may resume.
        order = f"{seed} {training.name}"
        batches = data.epochs(training.pairs, recipe.batch, order, progress.step, steps)
        for step, batch, ends_epoch in batches:
            seed_everything(seed, training.name, step, machine.rank)
            for group, peak in zip(optimizer.param_groups, peak_rates, strict=True):
                group["lr"] = peak * schedule(step, steps)
            loss = backward(method, model, training.noise(batch), machine, scaler)
            update(method, optimizer, scaler)

            score: tuple[float, ...] = ()
            if ends_epoch and training.valid:
                exact, valid_loss = evaluate.validate(method, training.valid, machine)
                score = (exact, valid_loss)
                # The epoch with the most exact targets wins, and a tie goes to the lower loss.
                if (exact, -valid_loss) > progress.best_score:
                    progress.best_score = (exact, -valid_loss)
                    weights = progress.weights.items()
                    progress.best = {key: p.detach().to("cpu", copy=True) for key, p in weights}
            journal.record(step, loss, ends_epoch, score)
    method.load_state_dict(progress.best, strict=False)
    return method.eval()


def backward(
    method: Method, model: nn.Module, batch: list[Pair], machine: Machine, scaler: torch.GradScaler
) -> Tensor:
    """Accumulate one batch's gradient. `model` is the method, or its wrapper for several GPUs."""
    # The loss is a mean over the *whole* batch, so cutting the batch into pieces changes nothing.
    tokens = sum(map(method.size, batch))
    stopper_weight = method.settings.stopper_weight
    # DDP averages the processes' gradients, so the loss is weighted by their number. A process
    # that gets no share of the batch must still join in, so it takes one pair with weight zero.
    mine = batch[machine.rank :: machine.processes]
    weight = machine.processes if mine else 0
    mine = mine or batch[:1]
    mixed = machine.dtype != torch.float32  # Then most of the forward pass runs in 16 bits.
    size = machine.micro_batch
    total = torch.zeros((), device=machine.device)
    for start in range(0, len(mine), size):
        # The processes exchange their gradients only once, after the last piece.
        waits = isinstance(model, DistributedDataParallel) and start + size < len(mine)
        with model.no_sync() if waits else nullcontext():  # type: ignore[operator]
            with torch.autocast(machine.device.type, machine.dtype) if mixed else nullcontext():
                loss, stop_loss, _ = model(mine[start : start + size])
            loss = weight * (loss / tokens + stopper_weight * stop_loss / len(batch))
            scaler.scale(loss).backward()
        total += loss.detach()
    return total


def update(method: Method, optimizer: torch.optim.Optimizer, scaler: torch.GradScaler) -> None:
    """Clip the gradient and take one step."""
    scaler.unscale_(optimizer)
    # The authors clip the projection and the stopper separately from the rest.
    apart = ("projection", "stopper") if method.settings.clip_apart else ()
    clipped: dict[str, list[Tensor]] = {}
    for key, weight in method.named_parameters():
        part = key.partition(".")[0]
        clipped.setdefault(part if part in apart else "", []).append(weight)
    for weights in clipped.values():
        nn.utils.clip_grad_norm_(weights, 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def build_optimizer(method: Method, lr: float) -> torch.optim.Optimizer:
    """A group of parameters may have an "lr" of its own. The schedule scales each group's rate."""
    groups = [{"params": [weight for weight in method.parameters() if weight.requires_grad]}]
    return torch.optim.AdamW(groups, lr, weight_decay=0.0, fused=True)


def schedule(step: int, steps: int) -> float:
    """Return the share of the peak learning rate. It rises linearly, and then falls linearly."""
    warm_up = math.ceil(WARM_UP * steps)
    return min(step / warm_up, (steps + 1 - step) / (steps + 1 - warm_up))


def compile_layers(method: Method) -> None:
    """Compile each layer for any batch shape. The layers share graphs, and keep their names."""
    torch.compiler.reset()
    for layer in method.modules():
        if isinstance(layer, Layer):
            layer.compile(dynamic=True)


if __name__ == "__main__":
    main()
