"""The root holds the paper, and imports point one way."""

import ast
import re
import shutil

import pytest
from conftest import ROOT
from tutorial_cells import CELLS, short, solved

import icap
import prompter

# Each floor imports only from itself and from those below it.
FLOORS = {
    "footing": """icap imports shadowing torchrun errors text lists markdown single_pass files
        hub tensors devices fast_ops flag_types tokenizer tokenizer_files""",
    "program": """settings data model prompter evaluate train
        building search rows checkpoints attention extras corpora""",
    "workbench": "runs report convert",
}
FLOOR_OF = {name: i for i, names in enumerate(FLOORS.values()) for name in names.split()}


def imported(path):
    """The modules of ours that a file imports as it is loaded."""
    found = set()
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                own = ROOT / name.replace(".", "/")
                found.add(name if own.is_dir() or own.with_suffix(".py").exists() else node.module)
    return {name for name in found if name.split(".")[0] in ("icap", *icap.ROOT_MODULES)}


def floor(module):
    return FLOOR_OF[module.removeprefix("icap.").split(".")[0].replace("__init__", "icap")]


def test_imports_point_one_way():
    for path in [*(ROOT / f"{name}.py" for name in icap.ROOT_MODULES), *ROOT.glob("icap/**/*.py")]:
        own = floor(".".join(path.relative_to(ROOT).with_suffix("").parts))
        assert not [name for name in imported(path) if floor(name) > own], path


@pytest.mark.slow
def test_the_readmes_python_and_the_tutorial_run_without_the_workbench(checkout):
    root, python = checkout
    for folder in ("runs", "report"):
        shutil.rmtree(root / "icap" / folder)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    cells = ["import matplotlib; matplotlib.use('agg')", example, *map(solved, CELLS)]
    (root / "lesson.py").write_text("\n".join(map(short, cells)), "utf-8")
    done = python("lesson.py")
    assert "evi_r_star" in done.stdout and "That is right" in done.stdout, done.stderr


def test_the_readmes_map_names_the_files_that_there_are():
    section = (ROOT / "README.md").read_text("utf-8").partition("## Reading the code")[2]
    assert {*re.findall(r"(?m)^\| `(\w+)\.py`", section)} == {*icap.ROOT_MODULES} - {"convert"}
    for name in re.findall(r"`([\w/]+(?:\.py|/))`", section.partition("| Page")[0]):
        assert (ROOT / name).exists() or (ROOT / "icap" / name).exists(), name


def test_a_checkout_has_one_copy_of_each_module():
    assert icap.prompter is prompter
