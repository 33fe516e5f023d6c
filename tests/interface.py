"""Prints a checkout's public names, signatures and flags: `python tests/interface.py FOLDER`."""

import argparse
import ast
import dataclasses
import importlib
import inspect
import json
import sys
from pathlib import Path
from unittest import mock

COMMANDS = ("train", "evaluate", "convert", "bench")


def defined_in(path):
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.AnnAssign):
            yield node.target.id
        elif isinstance(node, ast.Assign):
            yield from (n.id for n in ast.walk(node.targets[0]) if isinstance(n, ast.Name))


def parameters(thing):
    """Such as "a b= *c=": b has a default, and c is keyword-only. None if it is no function."""
    if not (inspect.isfunction(thing) or inspect.isclass(thing)):
        return None
    try:
        found = inspect.signature(thing).parameters.values()
    except ValueError:
        return None
    stars = {"KEYWORD_ONLY": "*", "VAR_POSITIONAL": "...", "VAR_KEYWORD": "**"}
    return " ".join(
        stars.get(p.kind.name, "") + p.name + "=" * (p.default is not p.empty) for p in found
    )


def members(thing):
    if not inspect.isclass(thing):
        return set()
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    return {*vars(thing), *(field.name for field in fields)}


def names(folder):
    found = {}
    for path in sorted(Path(folder).glob("*.py")):
        module = importlib.import_module(path.stem)
        for name in (name for name in defined_in(path) if not name.startswith("_")):
            thing = getattr(module, name)
            found[f"{path.stem}.{name}"] = parameters(thing)
            for member in sorted(m for m in members(thing) if not m.startswith("_")):
                found[f"{path.stem}.{name}.{member}"] = parameters(getattr(thing, member, None))
    return found


def flags(command):
    """Each flag, and each of its choices."""
    with mock.patch.object(argparse.ArgumentParser, "format_help", autospec=True) as format_help:
        format_help.return_value = ""
        try:
            importlib.import_module(command).main(["--help"])
        except SystemExit:
            actions = format_help.call_args.args[0]._actions
    return [
        f"{flag} {choice}".strip()
        for action in actions
        for flag in action.option_strings or [action.dest]
        for choice in ["", *(action.choices or ())]
    ]


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    print(json.dumps({"names": names(sys.argv[1]), **{c: flags(c) for c in COMMANDS}}, indent=0))
