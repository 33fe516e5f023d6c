"""The flags of `train.py`. Their defaults come from a preset, or from the run that --from names."""

import argparse
import math
import shlex
import textwrap
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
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
_MOST_PARAMETERS = 2_000_000_000  # A larger BART from scratch is refused.
_INTRODUCTION = """Teach a frozen BART to recall a chain of facts, one step at a time.

examples:
  python train.py                    train iCAP on the built-in world, in minutes
  python train.py --method all       add every baseline to that run
  python train.py --dataset 2wiki    use real questions and pretrained models"""
_RECIPES = """--NAME-lr X             the peak learning rate
--NAME-epochs N         the number of epochs
--NAME-min-steps N      the least number of updates, however small the data
--NAME-batch N          the number of pairs in one update
--NAME-lengths LE LD    the number of encoder and of decoder prompts
"""
_TAKEN = ("base", "all_rows", "saving_share", "recipes", "given", "options")  # No option has these.
# --help shows these flags, and --help-all shows the others too.
_COMMON = """help help_all dataset out base seed train_seed preset method estimate sizes plm device
micro_batch""".split()


def number(kind: type, least: float, below: float = math.inf) -> Callable[[str], Any]:
    """Return an argparse type for a number that is at least `least`, and below `below`."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not least <= value < below:
            bound = f" and below {below}" if below < math.inf else ""
            raise argparse.ArgumentTypeError(f"must be at least {least}{bound}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse uses it in "invalid int value".
    return parse


_COUNT, _POSITIVE, _REAL = number(int, 0, 2**63), number(int, 1, 2**63), number(float, 0)


def _percent(text: str) -> float:
    value = float(text.removesuffix("%"))
    if not (value == 0 or 1 < value <= 100):
        raise argparse.ArgumentTypeError(f"must be a percentage such as 97, or 0, not {text}")
    return value


def method_names() -> list[str]:
    """List what --method accepts, such as `icap`, `prefix-single` and `qa`."""
    rows = [Row(name, kind) for kind in KINDS if KINDS[kind].pairs for name in METHODS]
    offered = [row for row in rows if KINDS[row.kind].offered(row.method, Settings(), False)]
    return [*map(str, offered), *WITHOUT_RECALL]


def _trainings() -> list[str]:
    return [*ROUNDS, *method_names(), "reader"]


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("device").add_argument
    add("--device", help="cuda, mps or cpu (default: the first that works)")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: suits the device")


def _parser(explain_all: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        usage="%(prog)s [FLAG ...]",
        description=_INTRODUCTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--help-all", action="store_true", help="show every flag")
    _add_run_flags(parser)
    _add_model_flags(parser)
    _add_recipe_flags(parser)
    add_device_flags(parser)
    add = parser.add_argument_group("speed and memory").add_argument
    add("--compile", action="store_true", help="train with torch.compile")
    add("--micro-batch", type=_POSITIVE, metavar="N", help="put N pairs on the device at a time")
    add("--checkpoint-seconds", type=_REAL, help="save this often (default: 180, or less often)")
    _add_option_flags(parser)
    if not explain_all:
        for group in parser._action_groups:
            group.description = None
        for action in parser._actions:
            if action.dest not in _COMMON:
                action.help = argparse.SUPPRESS
    return parser


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    add, methods = parser.add_argument_group("what to run").add_argument, [*method_names(), "all"]
    names: dict[str, Any] = {"nargs": "+", "type": str.lower, "metavar": "NAME"}
    add("--dataset", metavar="NAME", help="world (default), 2wiki, r4c, lot, or your folder")
    add("--data-dir", type=Path, help="keep the paper's datasets here (default: data)")
    add("--out", type=Path, metavar="RUN", help="the run's folder (default: runs/DATASET)")
    add("--from", dest="base", type=Path, metavar="RUN", help="reuse this run's settings and PLM")
    add("--seed", type=number(int, 0), help="the seed of the data and the training (default: 0)")
    add("--train-seed", type=number(int, 0), metavar="SEED", help="another seed for training only")
    add("--preset", type=str.lower, choices=list(MICRO_BATCH), help="the models and their recipes")
    add("--method", choices=methods, **names, help="%(choices)s (default: icap)")
    add("--single-pass", action="store_true", help="let each method say the whole chain at once")
    add(
        "--reask", action="store_true", help="also recall with the PLM filling in each object again"
    )
    add("--stage", choices=STAGES, default=STAGES, **names, help="run only these of %(choices)s")
    add("--read-rows", nargs="+", metavar="ROW", help="train readers only for these and the oracle")
    add("--estimate", action="store_true", help="only print the time, memory and disk it will take")
    add("--json", action="store_true", help="print JSON in place of a table")

    add = parser.add_argument_group("size").add_argument
    add("--sizes", type=_COUNT, nargs=3, metavar="N", help="train, valid, test questions (0: all)")
    add("--extra-questions", type=_COUNT, metavar="N", help="give the pointer and oracle N more")
    add("--max-examples", type=_POSITIVE, metavar="N", help="keep at most N questions of a split")
    add("--max-steps", type=_POSITIVE, metavar="N", help="stop each training after N updates")


def _add_model_flags(parser: argparse.ArgumentParser) -> None:
    switch = argparse.BooleanOptionalAction
    add = parser.add_argument_group("models: a hub name, a folder, or scratch").add_argument
    add("--plm", help="the BART that memorises and recalls the facts")
    add("--reader", help="the BART that answers (default: the same as --plm)")
    add("--prompter", help="the RoBERTa or BERT that writes the prompts")
    add("--width", type=_POSITIVE, help="the width of models from scratch")
    add("--heads", type=_POSITIVE, help="their number of attention heads")
    add("--layers", type=_POSITIVE, help="their number of layers in an encoder or a decoder")
    add("--dropout", type=number(float, 0, 1), help="the dropout rate of whatever is trained")
    add("--freeze-embeddings", action=switch, help="never train token embeddings")

    add = parser.add_argument_group("ablations").add_argument
    add("--enhance", action=switch, help="make the PLM memorise the facts first")
    add("--quick-enhance", action=switch, help="take shortcuts in enhancing a pretrained PLM")
    add("--enhance-until", type=_percent, metavar="PERCENT", help="stop once so many are known")
    add("--mask", choices=["object", "all", "items"], help="which elements enhancement masks")
    add("--filler", action=switch, help="bury each cloze in random words during enhancement")
    add("--respell", action=switch, help="go on enhancing with subjects spelt in other ways")
    add("--scatter", action=switch, help="go on enhancing with each subject among other names")
    add("--control", choices=["random-model", "random-embedding"], help="reset the enhanced PLM")
    add("--steps", type=number(int, 1, MOST_STEPS + 1), help="recall this many facts in a chain")
    add("--projection-std", type=_REAL, help="the spread of the initial weights of the projection")
    add("--plain-projection", action=switch, help="use PyTorch's default linear layer for that")
    add("--hide-context", action=switch, help="hide the context from the PLM in half of training")
    add("--uniform-prompts", action=switch, help="start Prompt-Tuning from noise, not from words")
    add("--clip-apart", action=switch, help="clip the projection and the stopper separately")
    add("--stopper-weight", type=_REAL, help="the weight of the stopper's loss (0: no stopper)")
    add("--freeze-prompter", action=switch, help="train only the slots, projection and stopper")
    add("--swap-names", action=switch, help="vary the names that models would learn by heart")
    add("--cite", action=switch, help="let readers say what decides a choice between names")
    add("--random-prompter", action=switch, help="keep the prompter's shape but not its weights")


def _add_recipe_flags(parser: argparse.ArgumentParser) -> None:
    trainings = textwrap.fill(f"NAME is one of {', '.join(_trainings())}.", 76)
    group = parser.add_argument_group("recipes", _RECIPES + trainings)
    add = partial(group.add_argument, help=argparse.SUPPRESS)
    for name in _trainings():
        add(f"--{name}-lr", type=_REAL)
        add(f"--{name}-epochs", type=_POSITIVE)
        add(f"--{name}-min-steps", type=_COUNT)
        add(f"--{name}-batch", type=_POSITIVE)
        method = Row.parse(name).method
        if name in ROUNDS or (method.has_prompt_vectors and method is not FineTuning):
            add(f"--{name}-lengths", type=_COUNT, nargs=2)


def _option_defaults() -> dict[str, Any]:
    """Collect the hyperparameters that the methods declare. Two methods may share one."""
    defaults: dict[str, Any] = {}
    for method in METHODS.values():
        for name, default in method.options.items():
            if defaults.setdefault(name, default) != default:
                raise UserError(
                    f"two methods give the option {name} different defaults. Rename one."
                )
    return defaults


def _add_option_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the methods' own options").add_argument
    for name, default in _option_defaults().items():
        flag, kind = "--" + name.replace("_", "-"), type(default)
        if flag in parser._option_string_actions or name in _TAKEN:
            raise UserError(f"a method has the option {name}, but that name is taken. Rename it.")
        if kind not in (bool, int, float, str):
            raise UserError(f"the default of the option {name} must be a number, text or a bool")
        how: Any = {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind}
        add(flag, **how, help=f"default: {default}".replace("%", "%%"))


def _given(args: argparse.Namespace, kind: type, prefix: str = "") -> dict[str, Any]:
    """Return the fields of a dataclass that were set by flags."""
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
    """Return a preset, or the settings of the --from run. Also fill in the data's flags."""
    if not args.base:
        args.dataset = built_in(args.dataset or "world") or args.dataset
        name = args.preset or ("tiny" if args.dataset == "world" else "small")
        quick = bool(args.quick_enhance) if args.plm == SCRATCH else args.quick_enhance
        return preset(name, args.dataset, quick)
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
    usual = preset(base.settings.preset, args.dataset, base.settings.quick_enhance)
    return replace(base.settings, recipes=usual.recipes | base.settings.recipes)


def _settings(args: argparse.Namespace, defaults: Settings) -> Settings:
    values, recipes = _given(args, Settings), {}
    options = {name: getattr(args, name.replace("-", "_")) for name in _option_defaults()}
    options = {name: value for name, value in options.items() if value is not None}
    given = {k: f"no-{k}" if value is False else k for k, value in (values | options).items()}
    values["options"] = _option_defaults() | defaults.options | options
    for name in _trainings():
        own: dict[str, Any] = {}
        # `prefix-single` takes --prefix-lr, unless --prefix-single-lr is given too.
        for owner in (Row.parse(name).family, name):
            found = _given(args, Recipe, owner.replace("-", "_") + "_")
            if "epochs" in found:  # The user wants just that many, so the minimum is lifted.
                own["min_steps"], given[f"{name}-min_steps"] = 0, f"{owner}-epochs"
            own |= found
            given |= {f"{name}-{part}": f"{owner}-{part}" for part in found}
        recipes[name] = replace(defaults.recipe(name), **own)
    if args.enhance_epochs and args.enhance_until is None and not args.base:
        values["enhance_until"], given["enhance_until"] = 0.0, "enhance-epochs"  # just that many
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
    # The folder may move, so only its name is recorded. Its content has checksums.
    values["dataset"] = Path(args.dataset).resolve().name
    given = {key.replace("_", "-"): flag.replace("_", "-") for key, flag in given.items()}
    return replace(defaults, recipes=recipes, given=given, **values)


def parse_flags(argv: list[str] | None) -> tuple[Settings, argparse.Namespace]:
    """Return the settings, which a run folder records, and the other flags, which may change."""
    args = _parser().parse_args(argv)
    if args.help_all:
        _parser(explain_all=True).parse_args(["--help"])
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
    if args.quick_enhance and settings.plm == SCRATCH:
        warn("--quick-enhance is for a pretrained PLM. It leaves a new PLM's encoder untrained.")
    if args.data_dir and args.dataset not in CORPORA:
        warn(f"--data-dir has no effect: it is for {', '.join(CORPORA)}")
    args.seed, args.data_dir = settings.seed, args.data_dir or Path("data")
    args.method = args.method or ["pointer" if settings.preset == "pointer" else "icap"]
    # The pointer answers best with its stopper, so that preset saves the time of other readers.
    if settings.preset == "pointer" and {*args.method} - {"oracle"} == {"pointer"}:
        args.read_rows = args.read_rows or (
            ["pointer-stopper"] if settings.stopper_weight else None
        )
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
    """A resumed run keeps its dtype, and a variant takes its base's. None lets the device pick."""
    machine = Machine.on(args.device)
    own = Run.open(args.out) if (args.out / "run.json").exists() else None
    if earlier := own if own and (own.trained or own.unfinished()) else args.base:
        return earlier.dtypes.get(machine.device.type)
    pretrained = settings.preset != "tiny" and settings.plm != SCRATCH
    return "bfloat16" if pretrained and machine.has_fast_bf16 else None


def methods_for(dataset: Dataset, args: argparse.Namespace) -> list[str]:
    """Drop the methods that do not suit the data from `--method all`. Refuse one that is named."""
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
    """Return the rows that the command recalls, and the rows that it answers."""
    methods = [name for name in args.method if Row.parse(name).recalls]
    rows = recalled_rows(
        settings, methods, args.reask or (args.all_rows and bool(dataset.relations))
    )
    wanted = getattr(args, "read_rows", None) or [*rows, "qa"]
    if unknown := {*wanted} - {*rows, "qa", "oracle"}:
        raise UserError(f"--read-rows has no {min(unknown)}. Choose from: {', '.join(rows)}.")
    if "qa" in (getattr(args, "read_rows", None) or ()) and "qa" not in args.method:
        warn("--read-rows qa has no effect: --method does not name qa")
    others = [*rows, "qa"] if "qa" in args.method else rows
    return rows, ["oracle", *(row for row in others if row in wanted)]


def data_flags(args: argparse.Namespace) -> dict[str, str]:
    """Record where the data was found, so that --from finds it from any directory."""
    if args.dataset in CORPORA:
        return {"data-dir": str(args.data_dir.resolve())}
    return {} if args.dataset == "world" else {"dataset": str(Path(args.dataset).resolve())}


def command_of(run: Run) -> str:
    """Return a command that trains this run's rows with its settings."""
    settings = run.settings
    words = ["python", "train.py", "--dataset", run.data_flags.get("dataset", settings.dataset)]
    defaults = preset(settings.preset, settings.dataset, settings.quick_enhance)
    usual = preset(settings.preset, settings.dataset, False if settings.plm == SCRATCH else None)
    defaults = replace(defaults, quick_enhance=usual.quick_enhance)
    recipes = {name: defaults.recipe(name) for name in settings.recipes}
    defaults = replace(defaults, recipes=recipes, dataset=settings.dataset, reader=settings.plm)
    defaults = replace(defaults, options=dict.fromkeys(settings.options) | _option_defaults())
    changed = {key: new for key, (_, new) in differing(defaults, settings).items()}
    changed |= {
        key: getattr(settings, key) for key in changed.keys() & {"plm", "reader", "prompter"}
    }
    for name, recipe in settings.recipes.items():
        if f"{name}-epochs" in changed and recipe.min_steps:  # That flag would lift the minimum.
            changed[f"{name}-min-steps"] = recipe.min_steps
    if "enhance-epochs" in changed and settings.enhance_until:  # That flag would lift this too.
        changed["enhance-until"] = settings.enhance_until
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
