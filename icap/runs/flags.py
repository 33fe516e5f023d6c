"""The rarer flags of `train.py`, and the settings that flags give. `train.py` has the others."""

import argparse
import math
import shlex
import sys
from collections.abc import Iterable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from data import Template
from icap.devices import dtype_name
from icap.errors import UserError, explained
from icap.flag_types import COUNT, POSITIVE, REAL, number
from icap.rows import Row, method_names
from icap.runs.values import Values, changed, flag, flat, with_tuples
from prompter import METHODS
from settings import Settings, preset

STAGES = ("enhance", "prompt", "recall", "read")
RECIPE_PARTS = ("lr", "epochs", "batch", "lengths", "min-steps")
_MOST_PARAMETERS = 2_000_000_000  # A larger BART from scratch is refused.
_RECIPES = """--NAME-lr X             the peak learning rate
--NAME-epochs N         the number of epochs
--NAME-min-steps N      the least number of updates, however small the data
--NAME-batch N          the number of pairs in one update
--NAME-lengths LE LD    the number of encoder and of decoder prompts, where there are any
NAME is enhance, reader, or a name that --method takes."""


@explained()
def parse_flags(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    """Add the rarer flags to the parser, and parse. Only --help-all shows those flags."""
    program, *words = sys.argv if argv is None else ["train.py", *argv]
    command = [Path(program).name, *words]
    if program.endswith(".py"):
        command = ["python", program, *words]
    explain = "--help-all" in words
    parser.add_argument("--help-all", action="help", help="show every flag")
    group = parser.add_argument_group("rarer flags", _RECIPES if explain else None)

    def add(name: str, text: str = "", **how: Any) -> None:
        group.add_argument(f"--{name}", help=text if explain and text else argparse.SUPPRESS, **how)

    stages: dict[str, Any] = {"nargs": "+", "type": str.lower, "choices": STAGES, "default": STAGES}
    add("stage", "run only these stages", **stages)
    add("single-pass", "let each method say the whole chain at once", action="store_true")
    add("only-taught", "also recall with the search held to the taught facts", action="store_true")
    add("read-rows", "train readers only for these and the oracle", nargs="+", metavar="ROW")
    add("ignore-edits", "go on with a run although the source has changed", action="store_true")
    add("json", "print JSON in place of a table", action="store_true")
    add("data-dir", "keep the paper's datasets here (default: data)", type=Path)
    add("max-examples", "keep at most N questions of a split", type=POSITIVE, metavar="N")
    add("dtype", "fp32, bf16 or fp16 (default: suits the device)", type=dtype_name)
    add("compile", "train with torch.compile", action="store_true")
    add("checkpoint-seconds", "save this often (default: 180, or less often)", type=REAL)
    for setting in fields(Settings):
        if setting.metadata:
            add(flag(setting.name), **_parsing(setting.default, **setting.metadata))
    for name in _trainings():
        for part, kind in (("lr", REAL), ("epochs", POSITIVE), ("batch", POSITIVE)):
            add(flag(name, part), type=kind)
        add(flag(name, "min-steps"), type=COUNT)
        if name == "enhance" or (name != "reader" and Row(name).method.has_lengths):
            add(flag(name, "lengths"), type=COUNT, nargs=2)
    for name, default in _options().items():
        taken = ["base", "command", *vars(Settings()), *parser._option_string_actions]
        if name in taken or f"--{flag(name)}" in taken:
            raise UserError(f"a method has the option {name}, but that name is taken. Rename it.")
        if not isinstance(default, int | float | str):
            raise UserError(f"the default of the option {name} must be a number, text or a bool")
        text = f"a method's own option (default: {default})".replace("%", "%%")
        add(flag(name), **_parsing(default, text=text, least=-math.inf))
    return parser.parse_args(words, argparse.Namespace(command=shlex.join(command)))


def _parsing(default: object, least: float = 0, below: float = 2**63, **how: Any) -> dict[str, Any]:
    """Tell argparse how to read a value of the same type as `default`."""
    if isinstance(default, bool):
        return how | {"action": argparse.BooleanOptionalAction}
    is_number = isinstance(default, int | float)
    return how | {"type": number(type(default), least, below)} if is_number else how


def _trainings() -> list[str]:
    return ["enhance", *method_names(), "reader"]


def _options() -> dict[str, Any]:
    """Collect the hyperparameters that the methods declare. Two methods may share one."""
    defaults: dict[str, Any] = {}
    for method in METHODS.values():
        for name, default in method.options.items():
            if name in defaults and defaults[name] != default:
                clash = f"two methods give the option {name} different defaults"
                raise UserError(f"{clash}. Rename one.")
            defaults[name] = default
    return defaults


def _complete(settings: Settings) -> Settings:
    """Give every training its recipe, and every method its options."""
    recipes = {name: settings.recipe(name) for name in _trainings()}
    return replace(settings, recipes=recipes, options=_options() | settings.options)


def recipe_flags(trainings: Iterable[str]) -> list[str]:
    return [flag(name, part) for name in trainings for part in RECIPE_PARTS]


def given_flags(args: argparse.Namespace) -> Values:
    """Return the values of the flags that were given, of those that are about settings."""
    known = {*flat(_complete(preset("tiny", "world"))), "max-examples"} - {"dataset"}
    given = {flag(k): v for k, v in vars(args).items() if flag(k) in known and v is not None}
    return with_tuples(given)


def settings_for(given: Values, dataset: str) -> Settings:
    """Apply flags to a preset."""
    defaults = preset(given.get("preset"), dataset, given.get("scatter", True))
    # The dataset's folder may move, so only its name is recorded. Its content has checksums.
    values = _implied(given, defaults) | given | {"dataset": Path(dataset).resolve().name}
    if "max-examples" in given:
        most = given["max-examples"]
        values["sizes"] = tuple(min(n or most, most) for n in given.get("sizes", defaults.sizes))
    settings = changed(_complete(defaults), values)

    Template(settings.template)  # This refuses a bad one.
    if settings.width % settings.heads:
        raise UserError(f"--width {settings.width} must be a multiple of --heads {settings.heads}")
    if 28 * settings.layers * settings.width**2 > _MOST_PARAMETERS:
        raise UserError(f"--width and --layers give over {_MOST_PARAMETERS:,} parameters")
    if settings.mask == "items" and dataset != "lot":
        raise UserError("--mask items needs --dataset lot: only its facts are lists of objects")
    return settings


def _implied(given: Values, defaults: Settings) -> Values:
    """Some flags imply other values, unless those are given too."""
    implied = {"reader": given.get("plm", defaults.plm)}
    if "projection-std" in given:
        implied["plain-projection"] = False
    for name in _trainings():
        # A training takes the flags of the recipe that it falls back on. So `prefix-single` takes
        # --prefix-lr, and `balanced` takes --icap-lr.
        family = Row(name).family
        owners = [family, name] if family in defaults.recipes else ["icap", family, name]
        for owner in owners:
            if flag(owner, "epochs") in given:  # The user wants that many, so no minimum holds.
                implied[flag(name, "min-steps")] = 0
            for part in RECIPE_PARTS:
                if flag(owner, part) in given:
                    implied[flag(name, part)] = given[flag(owner, part)]
    return implied
