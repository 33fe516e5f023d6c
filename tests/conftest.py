import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch

import data
import evaluate
import train
from icap import ROOT_MODULES, corpora, pretrained, source
from icap.corpora import load_dataset
from icap.devices import CPU
from icap.files import json_lines, write
from icap.pretrained import Blueprint
from icap.runs import Run
from icap.tokenizer import Tokenizer
from model import Bart, Config
from prompter import Parts
from settings import SCRATCH, Settings

ROOT = Path(__file__).parent.parent
EXAMPLE = ROOT / "example"
NO_SCALER = torch.GradScaler("cpu", enabled=False)
# Enough to pass through every stage in a moment.
SMOKE = "--width 16 --heads 2 --layers 1 --max-examples 7 --max-steps 2 --device cpu".split()
torch.set_num_threads(1)  # models this small gain nothing from more
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore Ctrl-C
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and nohup would ignore this


text, cloze_of, parse_triple = data.Template().text, data.Template().cloze, data.Template().parse


def pytest_collection_modifyitems(items):
    """The longest test starts first, so that the other worker can take over what it holds up."""
    items.sort(key=lambda item: "default_run_learns" not in item.name)


def parse_flags(argv):
    """The settings that a command's flags give, and the flags."""
    args = train.parse_flags(list(map(str, argv)))
    return train.settings_from(args), args


def optimise(name, method, recipe, pairs, valid=(), machine=CPU, journal=None):
    return train.optimise(train.Training(name, method, recipe, pairs, valid), machine, journal)


def write_records(path, records):
    write(path, json_lines(records))


def save_bart(model, folder):
    pretrained.save_config(model.config, folder)
    pretrained.save_weights(model, folder)


def results(run):
    return evaluate.results(run, evaluate.scores_of(run))


@pytest.fixture(autouse=True, scope="session")
def worlds_are_built_once():
    """Building a world takes longer than most tests' training does."""
    build = corpora.build_world
    cached = cache(lambda seed, sizes: build(seed))
    corpora.build_world = lambda seed: cached(seed, str(corpora.SIZES))
    source._folders = tuple  # The tests are no script of a user's.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    path = Path(os.environ.get("ICAP_SHARED", ROOT.parent / "shared"))
    if not (path / "data").is_dir():
        pytest.skip(f"needs the authors' data at {path}; set ICAP_SHARED")
    return path


@pytest.fixture(scope="session")
def world():
    return load_dataset("world", Path(), sizes=(24, 4, 4))


@pytest.fixture
def parts(world):
    """Two-layer models with weights large enough that every input matters."""
    tokenizer = Tokenizer.from_words([*world.clozes, *(e.question for e in world.examples), "a; a"])
    config = Config("bart", tokenizer.size, 32, 4, 48, layers=2, decoder_layers=2, init_std=0.2)
    encoder = replace(config, kind="roberta", width=24, decoder_layers=0)
    return Parts(
        Bart(config), tokenizer, Settings(), Blueprint(SCRATCH, encoder, tokenizer), (3, 2)
    )


def smoke(out, *flags):
    train.main([*SMOKE, "--out", str(out), *map(str, flags)])
    return out


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A run with every row. Copy it before changing it."""
    return smoke(tmp_path_factory.mktemp("finished"), "--method", "all")


def edit_source(monkeypatch, name, line="EDITED = True"):
    """Let commands in this process take one of our files for edited."""
    texts = source.current()
    monkeypatch.setattr(source, "current", lambda: texts | {name: f"{texts[name]}{line}\n"})


def variant(base, out, *flags):
    train.main(["--from", str(base), "--out", str(out), "--device", "cpu", *map(str, flags)])
    return out


def refusal(function, *args):
    """The message with which a command ends."""
    with pytest.raises(SystemExit) as stopped:
        function(*args)
    assert str(stopped.value.code).startswith("error: ")
    return stopped.value.code


def start(*args, **options):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *map(str, args)]
    return subprocess.Popen(command, cwd=ROOT, env=environment, **pipes, **options)


def contents(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".lock"]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def output(capsys, *flags):
    capsys.readouterr()
    evaluate.main(list(map(str, flags)))
    return capsys.readouterr().out


def staged(finished, folder, right, **settings):
    """A copy in which iCAP recalls just these questions' chains, and the floor the first's."""
    run = Run.open(shutil.copytree(finished, folder))
    for row, own in (("icap", right), ("unprompted", [0])):
        chains = [e.facts if i in own else [] for i, e in enumerate(run.gold)]
        run.save_chains(row, "test", [e.question for e in run.gold], chains)
    run.settings = replace(run.settings, **settings)
    run.save_record()
    return folder


def ragged(world):
    return data.single_pass_pairs(world.splits["train"])[:8]


def rows_of(folder):
    return json.loads((folder / "results.json").read_text())["rows"]


def gradients(module):
    found = {key: p.grad for key, p in module.named_parameters() if p.grad is not None}
    module.zero_grad()
    return found


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved")


def printed(capsys, *flags):
    return json.loads(output(capsys, *flags, "--json"))


@pytest.fixture
def trainings(monkeypatch):
    """The names of those that really run."""
    names, real = [], train.optimise
    monkeypatch.setattr(train, "optimise", lambda t, *rest: names.append(t.name) or real(t, *rest))
    return names


def copy_source(root):
    shutil.copytree(ROOT / "icap", root / "icap")
    for name in ROOT_MODULES:
        shutil.copy(ROOT / f"{name}.py", root)
    return root


@pytest.fixture
def checkout(tmp_path):
    """A copy of the source that a test may edit, and a function that runs a command in it."""
    root = copy_source(tmp_path / "checkout")

    def run(*words):
        command, environment = [sys.executable, *map(str, words)], os.environ | {"PYTHONPATH": ""}
        return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)

    return root, run
