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
import json
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import data
import evaluate
from data import Chains, Dataset, Pair
from icap import corpora, extras, opening, rows
from icap.checkpoints import Journal, Progress
from icap.devices import CPU, Machine, dtype_name, held_in, seed_everything
from icap.errors import UserError, explained, printable, tell, warn
from icap.files import write_json
from icap.method import check_fit, describe_reader
from icap.rows import Row
from icap.runs import Run
from model import Bart, Layer
from prompter import FineTuning, Losses, Method, Parts, build_parts
from settings import PRESETS, SCRATCH, Recipe, Settings, flag, preset

Noise = Callable[[list[Pair]], list[Pair]]  # It changes a batch before its step.
STAGES = ("enhance", "prompt", "recall", "read")
WARM_UP = 0.06  # The learning rate rises during this share of the steps.
LOG_EVERY = 10  # Reading the loss makes the CPU wait for the GPU, so we do it every ten steps.
# With PyTorch's 65,536, a pretrained model's first updates overflow in float16 and are skipped.
FIRST_LOSS_SCALE = 128.0


@explained("Interrupted. Run the same command again to go on from the last checkpoint.")
def main(argv: list[str] | None = None) -> None:
    """Take the four stages in order, and skip whatever the run's folder already holds."""
    # Load. The flags override a preset of `settings.py`.
    args = parse_flags(sys.argv[1:] if argv is None else argv)
    settings = settings_from(args)
    dataset = corpora.load_dataset(
        args.dataset, args.data_dir, settings.seed, settings.sizes, settings.template
    )
    dataset = data.with_items(dataset, settings)
    splits = data.for_training(dataset, settings).splits
    questions = {split: [example.question for example in splits[split]] for split in splits}
    plan = rows.Plan(args, settings, dataset)  # A row is a line of results, such as "icap-stopper".

    with opening.open_run(args, settings, dataset, plan) as run:
        machine = run.machine
        journal = Journal(run.path, args.checkpoint_seconds)

        # Build.
        parts = build_parts(dataset, run.pinned_settings(), run.path)
        check_fit(parts, dataset, plan.slots, needs_reader="oracle" not in run.trained)

        # Enhance.
        if "enhance" in args.stage and "enhance" not in run.trained:
            parts = enhance_plm(parts, dataset, machine, journal)
            run.save("enhance", Method(parts))
        if "enhance" in run.trained and not run.known():
            known = evaluate.knowledge(dataset, run.scope(parts), machine)
            parts.plm.cpu()  # From here on, only copies of the PLM go to the GPU.
            machine.write(write_json, run.path / "knowledge.json", known)
        scope = run.scope(parts)
        warn_if_ignorant(run.known(), dataset, settings)

        # Prompt.
        for name in plan.to_prompt:
            if name not in run.trained:
                run.require("enhance")
                run.save(name, train_method(name, parts, dataset, machine, journal))

        # Recall.
        for row in plan.to_recall:
            for split in plan.splits_for(row):
                if run.has_chains(row, split):
                    continue
                tell(f"{row}: recalling for {split}")
                method = run.load(row.training, parts)
                chains = evaluate.recall_chains(method, questions[split], scope, row.kind, machine)
                cut = f"{row}-stopper"  # That row has the same chains, cut short.
                if cut in plan.to_recall and not run.has_chains(cut, split):
                    run.save_chains(cut, split, questions[split], [c.stopped() for c in chains])
                run.save_chains(row, split, questions[split], chains)
                del method  # This frees its memory before the next model is loaded.

        # Read.
        for row in plan.to_read:
            if run.has_answers(row):
                continue
            read = {split: run.chains(row, split, splits[split]) for split in plan.splits_for(row)}
            if row not in plan.with_reader:
                run.save_answers(row, list(map(evaluate.lot_rule, questions["test"], read["test"])))
                continue
            if row.reader not in run.trained:
                start = replace(parts, plm=reader_start(row, parts, run))
                run.save(row.reader, train_reader(row, start, dataset, read, machine, journal))
            reader = run.load(row.reader, parts)
            answers = evaluate.read_answers(reader, questions["test"], read["test"], scope, machine)
            run.save_answers(row, answers)
            del reader

        # Print.
        if machine.rank == 0:
            result = evaluate.results(run, evaluate.scores_of(run))
            write_json(run.path / "results.json", result)
            print(json.dumps(result) if args.json else printable(run.sample() + rows.text(result)))


def warn_if_ignorant(known: dict[str, bool], dataset: Dataset, settings: Settings) -> None:
    # Of the facts that share a cloze, the PLM can say only one.
    clozes = {forms[-1] for forms in dataset.clozes.values()}
    if known and not settings.control and sum(known.values()) < len(clozes) / 2:
        warn(
            f"the PLM knows only {rows.percent(known.values()):.1f}% of the facts. Enhance it for "
            "longer or, if it is another run's, use that run's code, data and --template."
        )


def reader_start(row: Row, parts: Parts, run: Run) -> Bart:
    """Choose the weights that a row's reader starts from."""
    if row == "oracle":  # It learns on gold chains, and must not know the facts beforehand.
        seed_everything(parts.settings.training_seed, "oracle")
        return describe_reader(parts).build()
    # `qa` gets no chain, so it has to answer from what the PLM has memorised. Any other reader is
    # the oracle, which goes on learning on the row's chains. Only a copy of it goes to the GPU.
    return run.load("unprompted" if row == "qa" else "oracle", parts).plm.cpu()


@dataclass(frozen=True)
class Training:
    """What one call of the training loop fits, and to what."""

    name: str
    method: Method  # Whatever requires a gradient is trained.
    recipe: Recipe  # the rate, the epochs and the batch size
    pairs: list[Pair]
    valid: Sequence[Pair] = ()
    noises: Sequence[Noise] = ()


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
    splits = data.for_training(dataset, settings).splits
    pairs_of = data.single_pass_pairs if row.kind == "single" else data.step_pairs
    train = pairs_of(splits["train"])
    valid = pairs_of(splits["valid"])
    seed_everything(settings.training_seed, name)
    method = row.method(replace(parts, plm=deepcopy(parts.plm), lengths=recipe.lengths))

    # This noise is ours.
    if settings.swap_names:
        train, recipe = extras.swap_names(method, train, recipe, dataset)
    noises = (
        [partial(extras.hide_context, method.tokenizer)] if method.hides_context(settings) else []
    )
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
    splits = data.for_training(dataset, settings).splits
    train = data.reader_pairs(splits["train"], chains["train"])
    valid = data.reader_pairs(splits["valid"], chains["valid"])
    if settings.swap_names:  # This noise is ours.
        train, recipe = extras.swap_names(reader, train, recipe, dataset)
    return optimise(Training(row.reader, reader, recipe, train, valid), machine, journal)


def optimise(training: Training, machine: Machine = CPU, journal: Journal | None = None) -> Method:
    """The one training loop. Return the method as it was after its best epoch."""
    began = time.monotonic()
    name = training.name
    method = training.method.to(machine.device).train()
    if machine.compile:
        compile_layers(method)
    model = DistributedDataParallel(method) if machine.processes > 1 else method
    optimizer = build_optimizer(method, training.recipe.lr)
    peak_rates = [group["lr"] for group in optimizer.param_groups]
    # The scaler keeps small gradients from vanishing in float16. Otherwise it does nothing.
    fp16 = machine.dtype == torch.float16
    scaler = torch.GradScaler(machine.device.type, FIRST_LOSS_SCALE, enabled=fp16)

    weights = {key: p for key, p in method.named_parameters() if p.requires_grad}
    progress = Progress(name, machine, weights, optimizer, scaler)
    journal = journal or Journal()  # It keeps the losses and, in a run's folder, the checkpoints.
    journal.resume(progress)

    seed = method.settings.training_seed
    steps = training.recipe.steps(len(training.pairs), method.settings.max_steps)
    batches = data.epochs(
        training.pairs, training.recipe.batch, f"{seed} {name}", progress.step, steps
    )
    with (
        held_in(machine.dtype, method.frozen_matrices()),
        journal.deferring_signals(),
        machine.progress(name, steps, progress.step) as bar,
    ):
        for step, batch, ends_epoch in batches:
            seed_everything(seed, name, step, machine.rank)
            for noise in training.noises:
                batch = noise(batch)
            for group, peak in zip(optimizer.param_groups, peak_rates, strict=True):
                group["lr"] = peak * schedule(step, steps)

            progress.add(backward(method, model, batch, machine, scaler))
            update(method, optimizer, scaler)

            valid = {}
            if ends_epoch and training.valid:
                exact, loss = evaluate.validate(method, training.valid, machine)
                valid = {"valid_exact": 100 * exact, "valid_loss": loss}
                # The epoch with the most right steps wins, and a tie goes to the lower loss.
                progress.keep_if_best((exact, -loss))
            if ends_epoch or step % LOG_EVERY == 0:
                bar.set_postfix_str(f"loss {journal.log(progress, valid):.3f}", refresh=False)
            journal.save_if_due(progress)
            bar.update()
    progress.require_finite()
    method.load_state_dict(progress.best, strict=False)
    tell(f"{name}: {steps} steps in {time.monotonic() - began:.0f} s")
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
    # The authors clip the projection and the stopper separately. Otherwise there is one group.
    apart = ("projection", "stopper") if method.settings.clip_apart else ()
    groups: dict[str, list[nn.Parameter]] = {}
    for key, weight in method.named_parameters():
        part = key.partition(".")[0]
        groups.setdefault(part if part in apart else "", []).append(weight)
    for weights in groups.values():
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


# The flags.

INTRODUCTION = """Teach a frozen BART to recall a chain of facts, one step at a time.

examples:
  python train.py                    train iCAP on the built-in world, in minutes
  python train.py --method all       add every baseline to that run
  python train.py --dataset 2wiki    use real questions and pretrained models"""
RECIPES = """--NAME-lr X             the peak learning rate
--NAME-epochs N         the number of epochs
--NAME-min-steps N      the least number of updates, however small the data
--NAME-batch N          the number of pairs in one update
--NAME-lengths LE LD    the number of encoder and of decoder prompts, where there are any
NAME is enhance, reader, or a name that --method takes."""


def build_parser(show_all: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        usage="%(prog)s [FLAG ...]",
        description=INTRODUCTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    methods = [*rows.method_names(), "all"]
    add("--dataset", metavar="NAME", help="world (default), 2wiki, r4c, lot, or your folder")
    add("--sizes", type=number(int), nargs=3, metavar="N", help="train, valid, test (0: all)")
    add("--preset", type=str.lower, choices=PRESETS, help="the models and their recipes")
    add("--plm", help="the BART that memorises the facts: a hub name, a folder, or scratch")
    add("--method", nargs="+", type=str.lower, choices=methods, metavar="NAME", help="%(choices)s")
    add("--seed", type=number(int), help="the seed of the data and the training (default: 0)")
    add("--train-seed", type=number(int), metavar="SEED", help="another seed for training only")
    add("--out", type=Path, metavar="RUN", help="the run's folder (default: runs/DATASET)")
    add("--from", dest="base", type=Run.open, metavar="RUN", help="reuse its flags and PLM")
    add("--device", help="cuda, mps or cpu (default: the first that works)")
    add("--micro-batch", type=number(int, 1), metavar="N", help="N pairs on the device at a time")
    add("--help-all", action="help", help="show every flag")
    group = parser.add_argument_group("rarer flags", RECIPES if show_all else None)

    def rare(name: str, help: str = "", **how: Any) -> None:
        group.add_argument(f"--{flag(name)}", help=(show_all and help) or argparse.SUPPRESS, **how)

    def of_type(default: object, least: float = 0, below: float = math.inf, **how: Any) -> Any:
        """Tell argparse how to read a value of the same type as `default`."""
        if isinstance(default, bool):
            return how | {"action": argparse.BooleanOptionalAction}
        is_number = isinstance(default, int | float)
        return how | {"type": number(type(default), least, below)} if is_number else how

    rare("stage", "run only these", nargs="+", type=str.lower, choices=STAGES, default=STAGES)
    rare("single-pass", "let each method say the whole chain at once", action="store_true")
    rare("only-taught", "also recall with the search held to the taught facts", action="store_true")
    rare("read-rows", "train readers only for these and the oracle", nargs="+", metavar="ROW")
    rare("ignore-edits", "go on with a run although the source has changed", action="store_true")
    rare("json", "print JSON in place of a table", action="store_true")
    rare("data-dir", "keep the paper's datasets here (default: data)", type=Path)
    rare("max-examples", "keep at most N questions of a split", type=number(int, 1), metavar="N")
    rare("dtype", "fp32, bf16 or fp16 (default: suits the device)", type=dtype_name)
    rare("compile", "train with torch.compile", action="store_true")
    rare("checkpoint-seconds", "save this often (default: 180, or less often)", type=number(float))
    for setting in fields(Settings):
        if setting.metadata:
            rare(setting.name, **of_type(setting.default, **setting.metadata))
    for name in ["enhance", *rows.method_names(), "reader"]:
        rare(f"{name}-lr", type=number(float))
        rare(f"{name}-epochs", type=number(int, 1))
        rare(f"{name}-min-steps", type=number(int))
        rare(f"{name}-batch", type=number(int, 1))
        if name == "enhance" or (name != "reader" and Row(name).method.has_lengths):
            rare(f"{name}-lengths", type=number(int), nargs=2)
    for name, default in rows.all_options().items():
        if f"--{flag(name)}" in parser._option_string_actions or name in ("base", "typed"):
            raise UserError(f"a method has the option {name}, but that name is taken. Rename it.")
        rare(name, "a method's own option", **of_type(default, least=-math.inf))
    return parser


def number(kind: type, least: float = 0, below: float = math.inf) -> Callable[[str], Any]:
    """Return an argparse type that refuses a number outside this range."""

    def in_range(text: str) -> Any:
        if not least <= kind(text) < below:
            raise argparse.ArgumentTypeError(f"must be at least {least} and below {below:g}")
        return kind(text)

    in_range.__name__ = kind.__name__  # argparse uses it in "invalid int value".
    return in_range


def parse_flags(argv: list[str]) -> argparse.Namespace:
    """Parse the flags. Under --from, the base run has the defaults for the data and the methods."""
    args = build_parser("--help-all" in argv).parse_args(argv)
    base = args.base
    defaults = {"dataset": "world", "data-dir": "data"}
    if base:
        if not args.out or args.out.resolve() == base.path.resolve():
            raise UserError("--from needs an --out of its own")
        defaults |= {"dataset": base.settings.dataset} | base.data_flags
        names = [name for name in rows.method_names() if name in base.trained]
        if not args.method and any(Row(name).recalls for name in names):
            args.method = names
            args.only_taught |= any(row.kind == "taught" for row in base.rows())
    args.dataset = corpora.dataset_name(args.dataset or defaults["dataset"])
    args.data_dir = args.data_dir or Path(defaults["data-dir"])
    return args


def settings_from(args: argparse.Namespace) -> Settings:
    """Apply the flags to a preset, and keep in `args.typed` those that were about settings."""
    given = {flag(name): value for name, value in vars(args).items() if value is not None}
    # Some flags imply other values, unless those are given too.
    implied: dict[str, Any] = {
        key.replace("-epochs", "-min-steps"): 0 for key in given if key.endswith("-epochs")
    }
    if "projection-std" in given:
        implied["plain-projection"] = False
    typed = (opening.inherited(args.base, args) if args.base else {}) | implied | given
    settings = preset(typed.get("preset"), args.dataset, typed.get("scatter", True))
    if args.max_examples:
        sizes = typed.get("sizes", settings.sizes)
        typed["sizes"] = [min(size or args.max_examples, args.max_examples) for size in sizes]

    recipes = {name: settings.recipe(name) for name in ["enhance", *rows.method_names(), "reader"]}
    settings = replace(settings, recipes=recipes, options=rows.all_options() | settings.options)
    args.typed = {key: typed[key] for key in settings.values() if key in typed and key != "dataset"}
    # The dataset's folder may move, so only its name is recorded. Its content has checksums.
    names = {"dataset": Path(args.dataset).resolve().name, "reader": typed.get("plm", settings.plm)}
    settings = settings.with_values(names | args.typed)

    if settings.width % settings.heads:
        raise UserError(f"--width {settings.width} must be a multiple of --heads {settings.heads}")
    if 28 * settings.layers * settings.width**2 > 2e9:
        raise UserError("--width and --layers give a model of over two billion parameters")
    if settings.mask == "items" and args.dataset != "lot":
        raise UserError("--mask items needs --dataset lot: only its facts are lists of objects")
    return settings


if __name__ == "__main__":
    main()
