"""A command that a refusal suggests parses, and trains the run that was asked for."""

import shlex

import pytest
from conftest import EXAMPLE, SMOKE, edit_source, parse_flags, refusal, smoke

import train
from icap.runs.folder import Run
from icap.runs.values import differing, flat

QUICK = ["--stage", "enhance", "prompt"]


def follow(message):
    words = shlex.split(message.rpartition(": python train.py ")[2])
    assert words.count("--stage") == 1
    train.main(words)
    return Run.open("NEW")


@pytest.mark.parametrize(
    "before, now, borrows",
    [
        ("", "--stopper-weight 0.5", True),
        ("--steps 2", "", True),
        ("--icap-epochs 1 --icap-lengths 1 1", "", True),
        ("--no-hide-context --train-seed 4 --method icap prefix", "--cite", True),
        ("--projection-std 1e-5 --plain-projection", "--method prefix", True),
        ("", "--icap-lr 0.5 --stage recall", True),
        ("", "--enhance-lr 0.5 --stage prompt", False),
        ("--control random-embedding", "", False),
        ("", "--max-steps 3", False),
        ("", f"--dataset {EXAMPLE} --preset tiny", False),
    ],
)
def test_after_other_flags(tmp_path, monkeypatch, before, now, borrows):
    monkeypatch.chdir(tmp_path)
    smoke("my run", *QUICK, *before.split())
    run = follow(refusal(smoke, "my run", *QUICK, *now.split()))
    wanted, args = parse_flags([*SMOKE, *now.split()])
    assert differing(flat(run.settings), flat(wanted)) == {}
    assert list(run.trained) == ["enhance", *(args.method or ["icap"])]
    assert bool(run.borrowed) == borrows


@pytest.mark.parametrize("file, borrows", [("model.py", True), ("icap/extras/enhancing.py", False)])
def test_after_an_edit_to_a_variant(tmp_path, monkeypatch, file, borrows):
    monkeypatch.chdir(tmp_path)
    smoke("base", *QUICK, "--icap-lr", 0.5, "--method", "prefix")
    command = ["--from=base", "--out", "variant", *QUICK, "--prefix-batch", "3"]
    train.main(command)
    edit_source(monkeypatch, file)
    run = follow(refusal(train.main, command))
    assert run.settings == Run.open("variant").settings and "prefix" in run.trained
    assert bool(run.borrowed) == borrows
