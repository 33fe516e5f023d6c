"""The package as users get it: in a new environment, with its dependencies really resolved."""

import json
import re
import subprocess
import sys
from importlib.metadata import version

import pytest
from conftest import EXAMPLE, ROOT, SMOKE

pytestmark = pytest.mark.slow
PRETRAINED = [
    *("--plm", "facebook/bart-base", "--reader", "facebook/bart-base"),
    *("--prompter", "google/bert_uncased_L-2_H-128_A-2", "--preset", "small", "--no-scatter"),
    *("--dataset", EXAMPLE, "--max-examples", 2, "--max-steps", 1, "--device", "cpu"),
    *("--stage", "enhance", "prompt", "recall"),
]


def call(folder, *command):
    return subprocess.check_output(list(map(str, command)), cwd=folder, text=True)


def install(folder, *requirements):
    """No extra is installed, so nothing but icap's own bounds holds a dependency back."""
    call(folder, sys.executable, "-m", "venv", folder)
    pip = [folder / "bin" / "python", "-m", "pip", "install", "--quiet"]
    call(folder, *pip, f"torch=={version('torch').partition('+')[0]}", *requirements[1:])
    call(folder, *pip, *requirements)
    return folder / "bin"


@pytest.mark.pretrained
def test_the_newest_and_the_oldest_dependencies_train_and_open_each_others_runs(tmp_path_factory):
    listed = re.search(r"(?s)\ndependencies = \[(.*?)]", (ROOT / "pyproject.toml").read_text())[1]
    bounds = [f"{name}=={least}" for name, least in re.findall(r'"(.+)>=(.+)"', listed)]
    oldest = [bound for bound in bounds if not bound.startswith("torch")]
    here = tmp_path_factory.mktemp("work")
    ends = {
        "newest": install(tmp_path_factory.mktemp("newest"), f"git+{ROOT.as_uri()}"),
        "oldest": install(tmp_path_factory.mktemp("oldest"), ROOT, *oldest),
    }
    for kind, flags in {"scratch": SMOKE, "pretrained": PRETRAINED}.items():
        for end, other in (("newest", "oldest"), ("oldest", "newest")):
            out = here / f"{end}-{kind}"
            assert "| icap " in call(here, ends[end] / "icap-train", *flags, "--out", out)
            path = out / "predictions" / "icap.test.jsonl"
            stored = json.loads(path.read_text().splitlines()[0])
            asking = ["--ask", stored["question"], "--row", "icap", "--json"]
            asked = json.loads(call(here, ends[other] / "icap-evaluate", out, *asking))
            assert asked["recalled"] == stored["recalled"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    call(folder, sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", ".", ROOT)
    return folder


def test_the_package_shadows_nothing_and_counts_as_the_same_source(site, finished, tmp_path):
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "icap"}
    for name in ("data", "model", "train", "evaluate", "prompter"):  # a user's own
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    code = "import sys; from icap.evaluate import load; print(load(sys.argv[1]).ask('Who').answer)"
    command = ["env", f"PYTHONPATH={site}", sys.executable, "-c", code, finished]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "changed since" not in done.stderr


def test_the_tutorials_code_runs_against_the_package(site, tmp_path):
    cells = json.loads((ROOT / "docs" / "tutorial.ipynb").read_text(encoding="utf-8"))["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    short = code.replace("settings.TINY", "replace(settings.TINY, max_steps=2, width=16)")
    script = f"from dataclasses import replace\n{short}\nprint(prompter.__name__)"
    (tmp_path / "lesson.py").write_text(script, encoding="utf-8")
    environment = ["env", f"PYTHONPATH={site}", "MPLBACKEND=agg", "OMP_NUM_THREADS=1"]
    assert short != code
    assert call(tmp_path, *environment, sys.executable, "lesson.py").endswith("icap.prompter\n")


def test_the_package_has_the_released_names_and_opens_the_released_runs(site, tmp_path):
    python = ["env", f"PYTHONPATH={site}", sys.executable]
    assert call(tmp_path, *python, ROOT / "tests" / "first_imports.py", "icap.") == "all imported\n"
    for name in ("run-v1", "run-v2"):
        command = [site / "bin" / "icap-evaluate", ROOT / "tests" / name, "--ask", "Who"]
        assert "Answer:" in call(tmp_path, *python, *command)
