"""`python train.py`: the flags, the four stages of the paper, and their one training loop.

    enhance   The PLM memorises every fact.                          enhance_plm
    prompt    A method learns to make the PLM say the next fact.     train_method
    recall    The method recalls chains, with no gold facts.         evaluate.recall_chains
    read      A second BART learns to answer from those chains.      train_reader

`settings.py` has the rates and the epochs. Whatever a stage takes from `extras` is an addition of
ours, and the `paper` preset uses none. Only `main` needs a run folder.
"""

import icap  # noqa: F401  It comes before torch, because it sets how torch's threads wait.

# isort: split
import argparse
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

import data
import evaluate
from data import Chains, Dataset, Pair
from icap import extras
from icap.checkpoints import Journal
from icap.devices import CPU, Machine, seed_everything
from icap.fast_ops import held_in
from icap.flag_types import COUNT, POSITIVE
from icap.rows import KINDS, Row, method_names
from model import Bart, Layer
from prompter import FineTuning, Losses, Method, Parts
from settings import PRESETS, SCRATCH, Recipe

if TYPE_CHECKING:
    from icap.runs.folder import Run
    from icap.runs.job import Job

Noise = Callable[[list[Pair]], list[Pair]]  # It changes a batch before its step.
WARM_UP = 0.06  # The learning rate rises during this share of the steps.
# With PyTorch's 65,536, a pretrained model's first updates overflow in float16 and are skipped.
FIRST_LOSS_SCALE = 128.0
INTRODUCTION = """Teach a frozen BART to recall a chain of facts, one step at a time.

examples:
  python train.py                    train iCAP on the built-in world, in minutes
  python train.py --method all       add every baseline to that run
  python train.py --dataset 2wiki    use real questions and pretrained models"""


def main(argv: list[str] | None = None) -> None:
    from icap.report.commands import summarise
    from icap.runs import estimate, flags, opening

    args = flags.parse_flags(build_parser(), argv)
    # The flags override a preset of `settings.py`. The job has those settings and their dataset.
    with opening.open_run(args) as job:
        if args.estimate:
            print(estimate.estimate(job, run_stages))
        else:
            run_stages(job)
            summarise(job, args.json)  # It prints the means of `evaluate.score_one`.


def run_stages(job: "Job") -> None:
    """Take the four stages in order. The job skips whatever the run's folder already holds.

    Each `del` frees a model's memory before the next one is loaded.
    """
    run = job.run
    dataset = job.dataset
    machine = run.machine

    if job.to_train("enhance"):
        parts = run.parts(run.original("plm"))
        run.save_plm(enhance_plm(parts, dataset, machine, job.journal).plm)
        del parts
    if job.lacks_knowledge():
        job.save_knowledge(evaluate.knowledge(dataset, run.scope(run.load("unprompted")), machine))

    for name in job.to_train("prompt"):
        parts = run.parts(run.enhanced_plm())
        run.save_weights(name, train_method(name, parts, dataset, machine, job.journal))
        del parts

    # A `Row` names one line of the results, such as "icap", "icap-stopper" or "oracle".
    for row, splits in job.to_recall():
        method = run.load(row.training)
        scope = run.scope(method)
        for split in splits:
            questions = job.questions(split)
            chains = evaluate.recall_chains(method, questions, scope, row.kind, machine)
            if job.lacks_chains(f"{row}-stopper", split):  # That row cuts the same chains short.
                run.save_chains(f"{row}-stopper", split, questions, [c.stopped() for c in chains])
            run.save_chains(row, split, questions, chains)
        del method, scope

    for row in job.to_answer():
        read = {split: job.chains(row, split) for split in job.splits_for(row)}
        if row.reader in job.to_train("read"):
            parts = run.reader_parts(reader_start(row, run))
            reader = train_reader(row, parts, dataset, read, machine, job.journal)
            run.save_weights(row.reader, reader)
            del parts, reader
        run.save_answers(row, job.questions("test"), evaluate.answer(run, row, read["test"]))


def reader_start(row: Row, run: "Run") -> Bart:
    """Choose the weights that a row's reader starts from."""
    if row == "oracle":  # It learns on gold chains, and must not know the facts beforehand.
        return run.original("reader")
    if row == "qa":  # It gets no chain, so it has to answer from what the PLM has memorised.
        return run.enhanced_plm()
    # It goes on learning, on the chains that its row recalled. Only its copy goes to the GPU.
    return run.load("oracle").plm.cpu()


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
    add("--sizes", type=COUNT, nargs=3, metavar="N", help="train, valid, test (0: all)")
    add("--preset", type=str.lower, choices=PRESETS, help="the models and their recipes")
    add("--plm", help="the BART that memorises the facts: a hub name, a folder, or scratch")
    add("--method", nargs="+", type=str.lower, choices=methods, metavar="NAME", help="%(choices)s")
    add("--seed", type=COUNT, help="the seed of the data and the training (default: 0)")
    add("--train-seed", type=COUNT, metavar="SEED", help="another seed for training only")
    add("--out", type=Path, metavar="RUN", help="the run's folder (default: runs/DATASET)")
    add("--from", dest="base", type=Path, metavar="RUN", help="reuse this run's flags and PLM")
    add("--device", help="cuda, mps or cpu (default: the first that works)")
    add("--micro-batch", type=POSITIVE, metavar="N", help="N pairs on the device at a time")
    add("--estimate", action="store_true", help="only print the time, memory and disk it will take")
    return parser


@dataclass(frozen=True)
class Training:
    """What one call of the training loop fits, and to what."""

    name: str
    method: Method  # Whatever requires a gradient is trained.
    recipe: Recipe  # the rate, the epochs and the batch size
    pairs: list[Pair]
    valid: Sequence[Pair] = ()
    noises: Sequence[Noise] = ()

    @property
    def weights(self) -> dict[str, Tensor]:
        return {key: p for key, p in self.method.named_parameters() if p.requires_grad}

    @property
    def steps(self) -> int:
        return self.recipe.steps(len(self.pairs), self.method.settings.max_steps)


def enhance_plm(
    parts: Parts, dataset: Dataset, machine: Machine = CPU, journal: Journal | None = None
) -> Parts:
    """Return the same parts, with a copy of the PLM that has memorised the dataset's facts."""
    settings = parts.settings
    plm = deepcopy(parts.plm)
    if settings.enhances:
        dataset = data.with_items(dataset, settings)
        recipe = settings.recipe("enhance")
        method = extras.Memorising(replace(parts, plm=plm, lengths=recipe.lengths))
        pairs = data.enhance_pairs(dataset.clozes, settings.mask)
        # The paper shows the PLM bare clozes. Our noise prepares it for prompts and questions.
        noises: list[Noise] = []
        if settings.scatter:
            noises.append(extras.Scattering(method, dataset))
            if settings.plm != SCRATCH:  # A pretrained decoder learns as fast without the encoder.
                plm.encoder.requires_grad_(False)
        elif settings.filler:
            noises.append(extras.Filler(method, dataset))
        optimise(Training("enhance", method, recipe, pairs, (), noises), machine, journal)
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
    settings = parts.settings
    recipe = settings.recipe(name)
    chosen = data.for_training(dataset, settings)
    pairs_of = KINDS[row.kind].pairs or data.step_pairs  # "single" has `data.single_pass_pairs`.
    train = pairs_of(chosen.splits["train"])
    valid = pairs_of(chosen.splits["valid"])
    seed_everything(settings.training_seed, name)
    method = row.method(replace(parts, plm=deepcopy(parts.plm), lengths=recipe.lengths))

    # The rest is ours.
    if isinstance(method, extras.Pointer):  # Its training runs no PLM, so any question will do.
        method.learn_triples([*dataset.splits["train"], *dataset.splits["valid"], *dataset.extra])
        train = train + data.step_pairs(chosen.extra)
    if settings.swap_names:
        train, recipe = with_swapped_names(method, train, recipe, dataset)
    noises: list[Noise] = []
    if isinstance(method, extras.Balanced):
        noises.append(extras.balance(train, dataset))
    if extras.hides_context(type(method), settings):
        noises.append(partial(extras.hide_context, method.tokenizer))
    return optimise(Training(name, method, recipe, train, valid, noises), machine, journal)


def train_reader(
    row: str,
    parts: Parts,
    dataset: Dataset,
    chains: Mapping[str, Chains],
    machine: Machine = CPU,
    journal: Journal | None = None,
) -> Method:
    """Train a copy of the BART in `parts` to answer.

    `chains` has a chain for each "train" and "valid" question that `data.for_training` keeps.
    """
    row = Row(row)
    settings = parts.settings
    recipe = settings.recipe("reader" if row.recalls else row)
    reader = FineTuning(replace(parts, plm=deepcopy(parts.plm), lengths=(0, 0)))
    chosen = data.for_training(dataset, settings)
    train = data.reader_pairs(chosen.splits["train"], chains["train"])
    valid = data.reader_pairs(chosen.splits["valid"], chains["valid"])

    # The rest is ours.
    if row == "oracle":  # It reads gold chains, so any question will do.
        train += data.reader_pairs(chosen.extra, [example.facts for example in chosen.extra])
    if settings.cite:
        train = extras.cited(train, chosen.splits["train"] + chosen.extra)
        valid = extras.cited(valid, chosen.splits["valid"])
    if settings.swap_names:
        train, recipe = with_swapped_names(reader, train, recipe, dataset)
    return optimise(Training(row.reader, reader, recipe, train, valid), machine, journal)


def with_swapped_names(
    method: Method, pairs: list[Pair], recipe: Recipe, dataset: Dataset
) -> tuple[list[Pair], Recipe]:
    """Each use of a pair gets other names, so the recipe's epochs become one long epoch."""
    if not extras.can_swap(pairs, dataset):
        return pairs, recipe
    recipe, count = recipe.in_one_epoch(len(pairs), method.settings.max_steps)
    return extras.swap_names(method, pairs, count, dataset), recipe


def optimise(training: Training, machine: Machine = CPU, journal: Journal | None = None) -> Method:
    """The one training loop. Return the method as it was after its best epoch."""
    method = training.method.to(machine.device).train()
    if machine.compile:
        compile_layers(method)
    model = machine.shared(method)  # With one process, this is the method itself.
    optimizer = build_optimizer(method, training.recipe.lr)
    peak_rates = [group["lr"] for group in optimizer.param_groups]
    # The scaler keeps small gradients from vanishing in float16. Otherwise it does nothing.
    fp16 = machine.dtype == torch.float16
    scaler = torch.GradScaler(machine.device.type, FIRST_LOSS_SCALE, enabled=fp16)

    seed = method.settings.training_seed
    steps = training.steps
    journal = journal or Journal()  # It keeps the losses and, in a run's folder, the checkpoints.
    with (
        held_in(machine.dtype, method.frozen_matrices()),
        journal.follow(training, optimizer, scaler, machine) as progress,  # This may resume.
    ):
        order = f"{seed} {training.name}"
        batches = data.epochs(training.pairs, training.recipe.batch, order, progress.step, steps)
        for step, batch, ends_epoch in batches:
            seed_everything(seed, training.name, step, machine.rank)
            for noise in training.noises:
                batch = noise(batch)
            for group, peak in zip(optimizer.param_groups, peak_rates, strict=True):
                group["lr"] = peak * schedule(step, steps)

            losses = backward(method, model, batch, machine, scaler)
            update(method, optimizer, scaler)

            score: tuple[float, ...] = ()
            if ends_epoch and training.valid:
                exact, valid_loss = evaluate.validate(method, training.valid, machine)
                score = (exact, valid_loss)
                # The epoch with the most exact targets wins, and a tie goes to the lower loss.
                progress.keep_if_best((exact, -valid_loss))
            journal.record(step, losses, ends_epoch, score)
    method.load_state_dict(progress.best, strict=False)
    return method.eval()


def backward(
    method: Method, model: nn.Module, batch: list[Pair], machine: Machine, scaler: torch.GradScaler
) -> Losses:
    """Run the forward and the backward pass, one micro-batch at a time. Return the losses."""
    # A loss is a mean over the *whole* batch, so cutting the batch into pieces changes nothing.
    tokens = sum(map(method.size, batch))
    mixed = machine.dtype != torch.float32  # Then most of the forward pass runs in 16 bits.
    totals: Losses = {}
    for piece, weight in machine.pieces(batch, model):
        with torch.autocast(machine.device.type, machine.dtype) if mixed else nullcontext():
            loss, others, _ = model(piece)
        losses = {f"{name}_loss": weight * other / len(batch) for name, other in others.items()}
        losses["loss"] = sum(losses.values(), weight * loss / tokens)  # the whole objective
        scaler.scale(losses["loss"]).backward()
        for name in losses:
            totals[name] = totals.get(name, 0) + losses[name].detach()
    return totals


def update(method: Method, optimizer: torch.optim.Optimizer, scaler: torch.GradScaler) -> None:
    """Clip the gradient and take one step."""
    scaler.unscale_(optimizer)
    for weights in clipped_together(method):
        nn.utils.clip_grad_norm_(weights, 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def clipped_together(method: Method) -> list[list[Tensor]]:
    """The authors clip the projection and the stopper separately. Otherwise there is one group."""
    apart = ("projection", "stopper") if method.settings.clip_apart else ()
    groups: dict[str, list[Tensor]] = {}
    for key, weight in method.named_parameters():
        part = key.partition(".")[0]
        groups.setdefault(part if part in apart else "", []).append(weight)
    return list(groups.values())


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
