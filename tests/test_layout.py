"""The root holds the paper, and imports point one way."""

import ast
import re

from conftest import ROOT

import icap
import prompter

LESSON = ["data", "model", "prompter", "evaluate", "train"]
LAYERS = [
    "icap torchrun errors text lists markdown single_pass files",
    "hub tensors settings devices fast_ops",
    "data model",
    "tokenizer_files tokenizer parts search",
    "prompter",
    "rows checkpoints attention",
    "extras",
    "corpora",
    "runs",
    "report",
    "evaluate convert",
    "train",
]
LAYER_OF = {name: i for i, names in enumerate(LAYERS) for name in names.split()}


def imported(path):
    """The modules of ours that a file imports, anywhere in it."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                own = ROOT / name.replace(".", "/")
                found.add(name if own.is_dir() or own.with_suffix(".py").exists() else node.module)
    return {name for name in found if name.split(".")[0] in ("icap", *icap.ROOT_MODULES)}


def layer(module):
    return LAYER_OF[module.removeprefix("icap.").split(".")[0].replace("__init__", "icap")]


def test_the_root_has_the_five_files_and_the_converter():
    assert {path.stem for path in ROOT.glob("*.py")} == {*LESSON, "convert"}


def test_imports_point_one_way():
    for path in [*ROOT.glob("*.py"), *ROOT.glob("icap/**/*.py")]:
        own = layer(".".join(path.relative_to(ROOT).with_suffix("").parts))
        assert not [name for name in imported(path) if layer(name) > own], path


def test_the_lesson_reaches_our_additions_in_two_places():
    for name in LESSON:
        path = ROOT / f"{name}.py"
        used = set(re.findall(r"extras\.(\w+)", path.read_text(encoding="utf-8")))
        assert used == {"train": {"adapt"}, "evaluate": {"answer_after_citing"}}.get(name, set())


def test_a_checkout_has_one_copy_of_each_module():
    assert icap.prompter is prompter
