"""The command line of `train.py`, whose defaults come from a preset, and of `evaluate.py`."""

import argparse
import math
import shlex
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from _support.moved import moved_names
from changes import differing
from corpora import CORPORA, MOST_STEPS, built_in
from data import Dataset
from devices import Machine, device_for
from errors import UserError, warn
from prompter import METHODS, FineTuning
from rows import KINDS, WITHOUT_RECALL, Row, recalled_rows
from runs import Run
from settings import MICRO_BATCH, ROUNDS, SCRATCH, Recipe, Settings, preset
from variant import check_base

STAGES = ("enhance", "prompt", "recall", "read")
_MOST_PARAMETERS = 2_000_000_000  # in a BART from scratch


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
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: by the device")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Teach a frozen BART to recall a chain of facts, one step at a time.",
        allow_abbrev=False,
    )
    count, positive = number(int, 0, 2**63), number(int, 1, 2**63)
    switch = argparse.BooleanOptionalAction

    add = parser.add_argument_group("what to run").add_argument
    add("--dataset", help="world (default), 2wiki, r4c, lot, or your folder")
    add("--data-dir", type=Path, help="the paper's data (default: data)")
    add("--out", type=Path, help="the run folder (default: runs/DATASET, then any seed)")
    add("--from", dest="base", type=Path, metavar="RUN", help="take its settings, PLM and oracle")
    add("--seed", type=number(int, 0), help="also draws the slice and the world (default: 0)")
    add("--train-seed", type=number(int, 0), help="of training alone (default: as --seed)")
    add("--preset", type=str.lower, choices=list(MICRO_BATCH), help="default: tiny for the world")
    add(
        "--method",
        nargs="+",
        type=str.lower,
        choices=[*method_names(), "all"],
        help="default: icap",
    )
    add("--single-pass", action="store_true", help="each method says the whole chain at once")
    add("--reask", action="store_true", help="add a NAME-reask row for each iterative method")
    add("--stage", nargs="+", type=str.lower, choices=STAGES, default=STAGES, help="run just these")
    add("--read-rows", nargs="+", metavar="ROW", help="train readers only for these and the oracle")
    add("--estimate", action="store_true", help="only print the time, memory and disk it will take")
    add("--json", action="store_true", help="print JSON in place of a table")

    add = parser.add_argument_group("size").add_argument
    add("--sizes", type=count, nargs=3, metavar="N", help="train, valid, test questions; 0: all")
    add("--extra-questions", type=count, metavar="N", help="for the pointer and the oracle reader")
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
    add("--mask", choices=["object", "all", "items"], help="which elements enhancement masks")
    add("--filler", action=switch, help="bury each cloze in random words during enhancement")
    add("--respell", action=switch, help="then go on with subjects spelt in other ways")
    add("--scatter", action=switch, help="then go on with each subject moved among other names")
    add("--control", choices=["random-model", "random-embedding"], help="reset the enhanced PLM")
    add("--steps", type=number(int, 1, MOST_STEPS + 1), help="facts to recall for each question")
    add("--projection-std", type=number(float, 0), help="of iCAP's projection at the start")
    add("--plain-projection", action=switch, help="with a bias, and PyTorch's own first weights")
    add("--uniform-prompts", action=switch, help="start Prompt-Tuning from noise, not from words")
    add("--clip-apart", action=switch, help="clip the projection and the stopper each on its own")
    add("--stopper-weight", type=number(float, 0), help="of the stopper's loss; 0: no stopper row")
    add("--freeze-prompter", action=switch, help="train only the slots, projection and stopper")
    add("--swap-names", action=switch, help="vary the names that models would learn by heart")
    add("--cite", action=switch, help="readers say the deciding object before a choice of names")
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
        method = Row.parse(name).method
        if name in ROUNDS or (method.has_prompt_vectors and method is not FineTuning):
            add(f"--{name}-lengths", type=count, nargs=2, help=argparse.SUPPRESS)

    add_device_flags(parser)
    add = parser.add_argument_group("speed and memory").add_argument
    add("--compile", action="store_true", help="torch.compile the layers for training")
    add("--micro-batch", type=positive, metavar="N", help="rows on a device at a time")
    add(
        "--checkpoint-seconds",
        type=number(float, 0),
        help="default: 180, or more if saving is slow",
    )
    return parser


def _given(args: argparse.Namespace, kind: type, prefix: str = "") -> dict[str, Any]:
    """The fields of a dataclass that were set by flags."""
    values = {f.name: getattr(args, prefix + f.name, None) for f in fields(kind)}
    return {k: tuple(v) if isinstance(v, list) else v for k, v in values.items() if v is not None}


def _methods(args: argparse.Namespace) -> list[str]:
    if args.single_pass and ("all" in args.method or not set(args.method) & set(METHODS)):
        warn("--single-pass has no effect: --method names no iterative baseline")
    if "all" in args.method:
        return method_names()
    if not args.single_pass:
        return list(dict.fromkeys(args.method))
    names = [str(Row(name, "single")) if name in METHODS else name for name in args.method]
    for name in names:
        if name not in method_names():
            raise UserError(f"{Row.parse(name).family} has no single pass; name a baseline")
    return list(dict.fromkeys(names))


def _defaults(args: argparse.Namespace) -> Settings:
    """A preset, or the settings of the run that --from names. Also fills in the data's flags."""
    if not args.base:
        args.dataset = built_in(args.dataset or "world") or args.dataset
        name = args.preset or ("tiny" if args.dataset == "world" else "small")
        return preset(name, args.dataset)
    if not args.out or args.out.resolve() == args.base.resolve():
        raise UserError("--from needs an --out of its own")
    # Once a variant has its copies, it no longer needs the run that it came from.
    gone = not args.base.exists() and (args.out / "run.json").exists()
    base = args.base = Run.open(args.out if gone else args.base)
    args.dataset = args.dataset or base.data_flags.get("dataset", base.settings.dataset)
    if not (built_in(args.dataset) or Path(args.dataset).is_dir()):
        raise UserError(f"{base.path} was trained on {args.dataset}. Say where that is: --dataset")
    args.dataset = built_in(args.dataset) or args.dataset
    if args.dataset in CORPORA:
        args.data_dir = args.data_dir or Path(base.data_flags.get("data-dir", "data"))
    if not args.method:
        args.method = [name for name in method_names() if name in base.trained]
        args.method += ["icap"] * (not any(Row.parse(name).recalls for name in args.method))
        args.reask |= any(row.kind == "reask" for row in base.rows())
    recipes = preset(base.settings.preset, args.dataset).recipes | base.settings.recipes
    return replace(base.settings, recipes=recipes)


def _settings(args: argparse.Namespace, defaults: Settings) -> Settings:
    values, recipes = _given(args, Settings), {}
    given = {name: f"no-{name}" if value is False else name for name, value in values.items()}
    for name in _trainings():
        own: dict[str, Any] = {}
        # A form of a method, such as its single pass, takes the method's flags and then its own.
        for owner in (Row.parse(name).family, name):
            found = _given(args, Recipe, owner.replace("-", "_") + "_")
            if "epochs" in found:  # then that many are meant, not the preset's minimum
                own["min_steps"], given[f"{name}-min_steps"] = 0, f"{owner}-epochs"
            own |= found
            given |= {f"{name}-{part}": f"{owner}-{part}" for part in found}
        recipes[name] = replace(defaults.recipe(name), **own)
    if args.plm and not args.reader and not args.base:
        values["reader"], given["reader"] = args.plm, "plm"
    if (
        "projection_std" in values
        and defaults.plain_projection
        and "plain_projection" not in values
    ):
        values["plain_projection"], given["plain_projection"] = False, "projection-std"
    if most := args.max_examples:
        values["sizes"] = tuple(min(n or most, most) for n in values.get("sizes", defaults.sizes))
        given["sizes"] = "max-examples"
    values["dataset"] = Path(args.dataset).resolve().name  # it may move; its content is checked
    given = {key.replace("_", "-"): flag.replace("_", "-") for key, flag in given.items()}
    return replace(defaults, recipes=recipes, given=given, **values)


def parse_flags(argv: list[str] | None) -> tuple[Settings, argparse.Namespace]:
    """The settings, which a run folder records, and the other flags, which may change."""
    args = _parser().parse_args(argv)
    defaults = _defaults(args)
    settings = _settings(args, defaults if args.base else replace(defaults, reader=defaults.plm))
    if args.base:
        check_base(args.base, settings)
    if settings.width % settings.heads:
        raise UserError(f"--width {settings.width} must be a multiple of --heads {settings.heads}")
    if 28 * settings.layers * settings.width**2 > _MOST_PARAMETERS:
        raise UserError(f"--width and --layers give over {_MOST_PARAMETERS:,} parameters")
    if settings.mask == "items" and args.dataset != "lot":
        raise UserError("--mask items needs --dataset lot: only its facts are lists of objects")
    if args.data_dir and args.dataset not in CORPORA:
        warn(f"--data-dir has no effect: it is for {', '.join(CORPORA)}")
    args.seed, args.data_dir = settings.seed, args.data_dir or Path("data")
    args.method = args.method or ["icap"]
    args.all_rows = "all" in args.method
    args.method = _methods(args)
    if args.reask and not set(args.method) & set(METHODS):
        raise UserError("--reask works between the steps of a chain; name an iterative method")
    if args.reask and not any(METHODS[name].can_reask for name in METHODS.keys() & args.method):
        warn("--reask has no effect: the PLM already sees nothing but a cloze")
    seeds = f"-seed{settings.seed}" * bool(settings.seed)
    seeds += f"-train-seed{settings.train_seed}" * (settings.training_seed != settings.seed)
    args.out = args.out or Path("runs", settings.dataset + seeds)
    args.micro_batch = args.micro_batch or MICRO_BATCH[settings.preset]
    args.saving_share = 0.05 if args.checkpoint_seconds is None else 1.0
    if args.checkpoint_seconds is None:
        args.checkpoint_seconds = Machine.checkpoint_seconds
    args.device = device_for(settings.preset, args.device)
    args.dtype = args.dtype or _default_dtype(settings, args)
    return settings, args


def _default_dtype(settings: Settings, args: argparse.Namespace) -> str | None:
    """A run keeps its own, and a variant its base's. None leaves the choice to the device."""
    machine = Machine.on(args.device)
    own = Run.open(args.out) if (args.out / "run.json").exists() else None
    if earlier := own if own and (own.trained or own.unfinished()) else args.base:
        return earlier.dtypes.get(machine.device.type)
    pretrained = settings.preset != "tiny" and settings.plm != SCRATCH
    return "bfloat16" if pretrained and machine.has_fast_bf16 else None


def methods_for(dataset: Dataset, args: argparse.Namespace) -> list[str]:
    """`--method all` leaves out what the data cannot have. Named, such a method is refused."""
    free = [e for e in (*dataset.examples, *dataset.extra) if len(e.triples) < len(e.facts)]
    unfit = [name for name in args.method if free and Row.parse(name).method.needs_triples]
    if unfit and not args.all_rows:
        raise UserError(
            f"--method {unfit[0]} learns each fact's subject and relation, but {free[0].origin} "
            "has a free-form sentence, not a triple"
        )
    return [name for name in args.method if name not in unfit]


def rows_for(
    settings: Settings, dataset: Dataset, args: argparse.Namespace
) -> tuple[list[str], list[str]]:
    """The rows that the command recalls, and those that it answers."""
    methods = [name for name in args.method if Row.parse(name).recalls]
    rows = recalled_rows(
        settings, methods, args.reask or (args.all_rows and bool(dataset.relations))
    )
    wanted = getattr(args, "read_rows", None) or [*rows, "qa"]
    if unknown := {*wanted} - {*rows, "qa", "oracle"}:
        raise UserError(f"--read-rows has no {min(unknown)}. Choose from: {', '.join(rows)}.")
    others = [*rows, "qa"] if "qa" in args.method else rows
    return rows, ["oracle", *(row for row in others if row in wanted)]


def data_flags(args: argparse.Namespace) -> dict[str, str]:
    """Where the data was found, so that --from finds it from any directory."""
    if args.dataset in CORPORA:
        return {"data-dir": str(args.data_dir.resolve())}
    return {} if args.dataset == "world" else {"dataset": str(Path(args.dataset).resolve())}


def command_of(run: Run) -> str:
    """A command that trains this run's rows with its settings."""
    settings = run.settings
    words = ["python", "train.py", "--dataset", run.data_flags.get("dataset", settings.dataset)]
    defaults = preset(settings.preset, settings.dataset)
    recipes = {name: defaults.recipe(name) for name in settings.recipes}
    defaults = replace(defaults, recipes=recipes, dataset=settings.dataset, reader=settings.plm)
    changed = {key: new for key, (_, new) in differing(defaults, settings).items()}
    changed |= {
        key: getattr(settings, key) for key in changed.keys() & {"plm", "reader", "prompter"}
    }
    for name, recipe in settings.recipes.items():
        if f"{name}-epochs" in changed and recipe.min_steps:  # which that flag would set to 0
            changed[f"{name}-min-steps"] = recipe.min_steps
    if settings.training_seed == settings.seed:
        changed.pop("train-seed", None)
    methods = [name for name in method_names() if name in run.trained and name != "oracle"]
    changed = {"preset": settings.preset, "method": tuple(methods or ["icap"])} | changed
    for key, value in changed.items():
        words.append(f"--no-{key}" if value is False else f"--{key}")
        if not isinstance(value, bool):
            words += map(str, value) if isinstance(value, tuple) else [str(value)]
    return shlex.join(words + ["--reask"] * any(row.kind == "reask" for row in run.rows()))


if not TYPE_CHECKING:
    __getattr__ = moved_names(__name__)
