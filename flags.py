"""The command line of `train.py`, whose defaults come from a preset, and of `evaluate.py`."""

import argparse
import math
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from data import SPLITS
from errors import UserError
from prompter import METHODS, FineTuning
from rows import KINDS, WITHOUT_RECALL, Row
from settings import MICRO_BATCH, ROUNDS, Recipe, Settings, preset

STAGES = ("enhance", "prompt", "recall", "read")


def number(kind: type, least: float, below: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        value = kind(text)
        if not least <= value < below:
            bound = f" and below {below}" if below < math.inf else ""
            raise argparse.ArgumentTypeError(f"must be at least {least}{bound}, not {text}")
        return value

    parse.__name__ = kind.__name__  # for argparse's "invalid int value"
    return parse


def method_names() -> list[str]:
    rows = [Row(name, kind) for kind in KINDS if KINDS[kind].pairs for name in METHODS]
    offered = [row for row in rows if KINDS[row.kind].offered(row.method, Settings(), False)]
    return [*map(str, offered), *WITHOUT_RECALL]


def _trainings() -> list[str]:
    return [*ROUNDS, *method_names(), "reader"]


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("device").add_argument
    add("--device", help="default: cuda, else mps, else cpu")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: 16 bits on CUDA")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Teach a frozen BART to recall a chain of facts, one step at a time.",
        allow_abbrev=False,
    )
    count, positive, switch = number(int, 0), number(int, 1), argparse.BooleanOptionalAction

    add = parser.add_argument_group("what to run").add_argument
    add("--dataset", default="world", help="world (default), 2wiki, r4c, lot, or your folder")
    add("--data-dir", type=Path, default=Path("data"), help="the paper's data (default: data)")
    add("--out", type=Path, help="the run folder (default: runs/DATASET, or runs/DATASET-seedN)")
    add("--seed", type=count, default=0, help="also draws the slice and the built-in world")
    add("--preset", choices=list(MICRO_BATCH), help="default: tiny for the world, else small")
    add("--method", nargs="+", choices=[*method_names(), "all"], default=["icap"])
    add("--single-pass", action="store_true", help="each method says the whole chain at once")
    add("--reask", action="store_true", help="add a NAME-reask row for each iterative method")
    add("--stage", nargs="+", choices=STAGES, default=STAGES, help="run just these")

    add = parser.add_argument_group("size").add_argument
    add("--sizes", type=count, nargs=3, metavar="N", help="train, valid, test questions; 0: all")
    add("--max-examples", type=positive, metavar="N", help="at most N questions in each split")
    add("--max-steps", type=positive, metavar="N", help="at most N updates in each training")

    add = parser.add_argument_group("models: a hub name, a folder, or scratch").add_argument
    add("--plm", help="a BART")
    add("--reader", help="a BART with the PLM's vocabulary (default: the same as --plm)")
    add("--prompter", help="a RoBERTa or a BERT")
    add("--width", type=positive, help="of models from scratch")
    add("--heads", type=positive, help="of models from scratch")
    add("--layers", type=positive, help="in each stack of models from scratch")
    add("--dropout", type=number(float, 0, 1), help="in whatever is being trained")
    add("--freeze-embeddings", action=switch, help="never train token embeddings")

    add = parser.add_argument_group("ablations").add_argument
    add("--enhance", action=switch, help="make the PLM memorise the facts first")
    add("--mask", choices=["object", "all"], help="which elements enhancement masks")
    add("--filler", action=switch, help="bury each cloze in random words during enhancement")
    add("--scatter", action=switch, help="then go on with each subject moved among other names")
    add("--control", choices=["random-model", "random-embedding"], help="reset the enhanced PLM")
    add("--steps", type=positive, help="facts to recall for each question")
    add("--projection-std", type=number(float, 0), help="of iCAP's projection at the start")
    add("--stopper-weight", type=number(float, 0), help="of the stopper's loss; 0: no stopper row")
    add("--freeze-prompter", action=switch, help="train only the slots, projection and stopper")
    add("--random-prompter", action=switch, help="keep the prompter's shape but not its weights")

    add = parser.add_argument_group(
        "recipes",
        "--NAME-lr X, --NAME-epochs N, --NAME-min-steps N and --NAME-batch N, "
        f"for NAME in {', '.join(_trainings())}. "
        "--NAME-lengths LE LD sets a prompting method's encoder and decoder prompt lengths.",
    ).add_argument
    for name in _trainings():
        add(f"--{name}-lr", type=number(float, 0), help=argparse.SUPPRESS)
        add(f"--{name}-epochs", type=positive, help=argparse.SUPPRESS)
        add(f"--{name}-min-steps", type=count, help=argparse.SUPPRESS)
        add(f"--{name}-batch", type=positive, help=argparse.SUPPRESS)
        if name in ROUNDS or Row.parse(name).method is not FineTuning:
            add(f"--{name}-lengths", type=count, nargs=2, help=argparse.SUPPRESS)

    add_device_flags(parser)
    add = parser.add_argument_group("speed and memory").add_argument
    add("--compile", action="store_true", help="torch.compile the layers for training")
    add("--micro-batch", type=positive, metavar="N", help="rows on a device at a time")
    add("--checkpoint-seconds", type=number(float, 0), default=180, help="default: 180")
    return parser


def _given(args: argparse.Namespace, kind: type, prefix: str = "") -> dict[str, Any]:
    """The fields of a dataclass that were set by flags."""
    values = {f.name: getattr(args, prefix + f.name, None) for f in fields(kind)}
    return {k: tuple(v) if isinstance(v, list) else v for k, v in values.items() if v is not None}


def _methods(args: argparse.Namespace) -> list[str]:
    if "all" in args.method:
        return method_names()
    if not args.single_pass:
        return list(dict.fromkeys(args.method))
    names = [str(Row(name, "single")) if name in METHODS else name for name in args.method]
    for name in names:
        if name not in method_names():
            raise UserError(f"{Row.parse(name).family} has no single pass; name a baseline")
    return list(dict.fromkeys(names))


def parse_flags(argv: list[str] | None) -> tuple[Settings, argparse.Namespace]:
    """The settings, which a run folder records, and the other flags, which may change."""
    args = _parser().parse_args(argv)
    base = preset(args.preset or ("tiny" if args.dataset == "world" else "small"), args.dataset)
    recipes: dict[str, Recipe] = {}
    for name in _trainings():
        given = _given(args, Recipe, name.replace("-", "_") + "_")
        if "epochs" in given:  # then that many are meant, not the preset's minimum
            given.setdefault("min_steps", 0)
        recipes[name] = replace(base.recipe(name), **given)
    settings = replace(base, recipes=recipes, **_given(args, Settings))
    most = args.max_examples
    train, valid, test = (min(size or most, most) if most else size for size in settings.sizes)
    settings = replace(
        settings,
        dataset=Path(args.dataset).resolve().name,  # a folder may move; its content is checked
        reader=args.reader or settings.plm,
        sizes=(train, valid, test),
    )
    if settings.width % settings.heads:
        raise UserError(f"--width {settings.width} must be a multiple of --heads {settings.heads}")
    args.all_rows = "all" in args.method
    args.method = _methods(args)
    if args.reask and not set(args.method) & set(METHODS):
        raise UserError("--reask works between the steps of a chain; name an iterative method")
    args.out = args.out or Path(
        "runs", settings.dataset + (f"-seed{args.seed}" if args.seed else "")
    )
    args.micro_batch = args.micro_batch or MICRO_BATCH[settings.preset]
    return settings, args


def _evaluate_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Score a run, ask it a question, or score a file of predictions.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "runs", nargs="*", type=Path, metavar="RUN", help="several: mean and spread"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--ask", metavar="QUESTION", help="recall a chain and answer")
    add("--report", type=Path, metavar="FILE.html", help="write one self-contained page")
    add("--predictions", type=Path, metavar="FILE", help="score this file; needs --dataset")
    add("--overlap", action="store_true", help="the test-train overlap; needs --dataset")
    add = parser.add_argument_group("with --ask or --report").add_argument
    add("--row", help="the row of the table to show (default: icap-stopper, if the run has it)")
    add("--reask", action="store_true", help="with --ask: re-ask each fact's object")
    add = parser.add_argument_group("with --predictions or --overlap").add_argument
    add("--dataset", help="world, 2wiki, r4c, lot, or your folder")
    add("--split", choices=SPLITS, default="test", help="default: test")
    add("--data-dir", type=Path, default=Path("data"), help="the paper's data (default: data)")
    add("--seed", type=int, default=0, help="of the built-in world")
    add_device_flags(parser)
    return parser


def parse_evaluate_flags(argv: list[str] | None) -> argparse.Namespace:
    parser = _evaluate_parser()
    args = parser.parse_args(argv)
    on_dataset, shows = args.predictions or args.overlap, args.ask is not None or args.report
    if on_dataset and (args.runs or not args.dataset):
        parser.error("--predictions and --overlap take --dataset and no run folder")
    if not on_dataset and (not args.runs or args.dataset):
        parser.error("give a run folder, or --dataset with --predictions or --overlap")
    if shows and (len(args.runs) > 1 or args.json):
        parser.error("--ask and --report take one run folder and no --json")
    if (args.reask and args.ask is None) or (args.row and not shows):
        parser.error("--reask goes with --ask, and --row with --ask or --report")
    return args
