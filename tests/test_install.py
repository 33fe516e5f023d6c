"""The package as users get it: in a new environment, with its dependencies really resolved."""

import json
import re
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest
from conftest import EXAMPLE, ROOT, SMOKE
from tutorial_cells import CELLS, SET_UP, short, solved

PRETRAINED = [
    *("--plm", "facebook/bart-base", "--reader", "facebook/bart-base"),
    *("--prompter", "google/bert_uncased_L-2_H-128_A-2", "--preset", "small"),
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


@pytest.mark.full
def test_the_newest_and_the_oldest_dependencies_train_and_open_each_others_runs(tmp_path_factory):
    listed = re.search(r"(?s)\ndependencies = \[(.*?)]", (ROOT / "pyproject.toml").read_text())[1]
    bounds = [f"{name}=={least}" for name, least in re.findall(r'"(.+)>=([\d.]+)', listed)]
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
    """The package, installed from a copy in which a Mac has left its files."""
    folder, copy = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("copy") / "icap"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "tests", "docs", "data"))
    for name in (".DS_Store", "._rows.py"):
        (copy / "icap" / name).write_bytes(b"\x00\x05\xff")
    call(folder, sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", ".", copy)
    return folder


@pytest.mark.slow
def test_the_package_shadows_nothing_and_counts_as_the_same_source(site, finished, tmp_path):
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "icap"}
    for name in ("settings", "data", "model", "train", "evaluate", "prompter"):  # a user's own
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    code = (
        "import sys; from icap import corpora, devices, evaluate, prompter, rows, settings, train"
    )
    code += "; print(evaluate.load(sys.argv[1]).ask('Who').answer)"
    command = ["env", f"PYTHONPATH={site}", sys.executable, "-c", code, finished]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "other code" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "source", ["a git URL", pytest.param("an archive", marks=pytest.mark.full)]
)
def test_the_tutorial_sets_itself_up_in_a_folder_of_the_users_own(tmp_path, source):
    """As on Colab, this Python has torch and pip, but it has no icap and ran no ensurepip."""
    call(tmp_path, sys.executable, "-m", "venv", "--without-pip", "host")
    (packages,) = tmp_path.glob("host/lib/*/site-packages")
    (packages / "installed.pth").write_text("\n".join(p for p in sys.path if "site-packages" in p))
    (empty := tmp_path / "empty").mkdir()
    (empty / "model.py").write_text("raise SystemExit('the wrong module')")
    set_up = SET_UP.replace('""', repr(ROOT.as_uri()), 1)
    cells = [solved(short(cell)) for cell in CELLS]
    if source == "an archive":
        set_up = re.search(r"%pip install .*", (ROOT / "README.md").read_text("utf-8"))[0]
        cells = cells[:2]
        call(ROOT, "git", "archive", "--prefix", "icap/", "--output", empty / "icap.zip", "HEAD")
    script = [set_up, *cells, "print(prompter.__name__)"]
    (tmp_path / "lesson.ipy").write_text("\n".join(script), encoding="utf-8")
    python = ["env", "MPLBACKEND=agg", "OMP_NUM_THREADS=1", tmp_path / "host" / "bin" / "python"]
    assert call(empty, *python, "-m", "IPython", "../lesson.ipy").endswith("icap.prompter\n")


@pytest.mark.slow
def test_the_installed_commands_work_beside_a_users_own_model_py(site, tmp_path):
    (tmp_path / "model.py").write_text("raise SystemExit('the wrong module')")
    python = [tmp_path, "env", f"PYTHONPATH={site}", sys.executable]
    assert "questions" in call(
        *python, site / "bin/icap-convert", "triples", EXAMPLE / "facts.csv", "--out", "mine"
    )
    assert "| icap " in call(
        *python, site / "bin/icap-train", *SMOKE, "--dataset", "mine", "--preset", "tiny"
    )
    assert "Answer:" in call(
        *python, site / "bin/icap-evaluate", ROOT / "tests/formats/1", "--ask", "Who"
    )
