"""The root holds the paper, and imports point one way."""

import ast
import re
import shutil

import pytest
from conftest import ROOT, SMOKE, start
from tutorial_cells import CELLS, short, solved

import icap
import prompter

# A file imports only those before it.
ORDER = """icap errors files settings tokenizer devices model pretrained data corpora search method
prompter extras pointer checkpoints rows source runs opening evaluate train attention
compare predictions failures probe ask report tables triples published convert""".split()
FILES = [*ROOT.glob("*.py"), *ROOT.glob("icap/**/*.py")]


def imported(path):
    """The last part of each module of ours that a file imports, in a function or anywhere else."""
    names = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            is_package = node.module in ("icap", "icap.tools")
            names += [alias.name for alias in node.names] if is_package else [node.module]
    return {name.removeprefix("icap.").removeprefix("tools.") for name in names} & {*ORDER}


def test_imports_point_one_way():
    for path in FILES:
        place = ORDER.index(path.stem.replace("__init__", "icap"))
        assert imported(path) <= {*ORDER[:place]}, path


IMPORTING = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("lazy", sys.argv[1])
spec.loader = importlib.util.LazyLoader(spec.loader)
sys.modules["lazy"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["lazy"])
hooks = list(sys.meta_path)
import icap
assert sys.meta_path == hooks
lazy = sys.modules.pop("lazy")  # torch itself looks into every module as it loads.
from icap import prompter
methods = dict(prompter.METHODS)
from icap import source, train
sys.modules["lazy"] = lazy
print(len(source.current()), prompter.METHODS == methods)
"""


def test_importing_adds_no_hook_and_no_method_and_wakes_no_lazy_module(tmp_path):
    (tmp_path / "lazy.py").write_text("import a_dependency_that_is_missing")
    out, err = start("-c", IMPORTING, tmp_path / "lazy.py").communicate()
    assert out.split() == [str(ORDER.index("train") + 1), "True"], err


@pytest.mark.slow
def test_training_the_readmes_python_and_the_tutorial_run_without_the_tools(checkout):
    root, python = checkout
    shutil.rmtree(root / "icap" / "tools")
    assert "| icap " in python("train.py", *SMOKE).stdout
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    cells = ["import matplotlib; matplotlib.use('agg')", example, *map(solved, CELLS)]
    (root / "lesson.py").write_text("\n".join(map(short, cells)), "utf-8")
    done = python("lesson.py")
    assert "evi_r_star" in done.stdout and "That is right" in done.stdout, done.stderr


def test_the_files_that_the_readme_says_to_copy_are_those_that_the_prompter_needs():
    needed = {"prompter"}
    for name in reversed(ORDER):  # A file imports only those before it, so one pass is enough.
        for path in [path for path in FILES if path.stem == name and name in needed]:
            needed |= imported(path)
    text = re.search(r"(?s)loop of your own, (.*?)\n\n", (ROOT / "README.md").read_text("utf-8"))[1]
    assert {*re.findall(r"`(\w+)\.py`", text)} == needed - {"icap"} | {"__init__"}


def test_the_readmes_map_names_the_files_that_there_are():
    section = (ROOT / "README.md").read_text("utf-8").partition("## Reading the code")[2]
    assert {*re.findall(r"(?m)^\| `(\w+)\.py`", section)} == {*icap.ROOT_MODULES} - {"convert"}
    for name in re.findall(r"`([\w/]+(?:\.py|/))`", section.partition("| Page")[0]):
        assert (ROOT / name).exists() or (ROOT / "icap" / name).exists(), name


def test_a_checkout_has_one_copy_of_each_module():
    assert icap.prompter is prompter


def test_the_source_does_not_grow():
    """Lower this number when you can. To add something, first take something out."""
    paths = [*FILES, *ROOT.glob("scripts/*.py")]
    assert sum(len(path.read_bytes().splitlines()) for path in paths) <= 8000
