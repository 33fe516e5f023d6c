"""Tests on the pretend accelerator. `test_devices.py` runs them in a process of their own."""

import signal
from dataclasses import replace

import pretend
import pytest
import torch
from conftest import SMOKE, output, rows_of
from tutorial_cells import CELLS, short, solved

import data
import evaluate
import model
import train
from icap import devices
from icap.checkpoints import Journal, read_log
from icap.devices import Machine
from icap.extras import Filler, Memorising, Scattering
from icap.rows import Row, Scope, all_methods
from icap.runs import Run
from prompter import ICap
from settings import Recipe
from train import LOG_EVERY

METHODS = all_methods()
MACHINE = Machine(pretend.DEVICE)


@pytest.fixture(autouse=True)
def on_the_device(monkeypatch):
    monkeypatch.setattr(devices, "_pick_device", lambda _: pretend.DEVICE)
    pretend.waits.clear()
    forward = model.Stack.forward

    def never_on_the_host(stack, x, *args, **options):
        assert x.device == pretend.DEVICE
        return forward(stack, x, *args, **options)

    monkeypatch.setattr(model.Stack, "forward", never_on_the_host)


def command(out, *flags):
    train.main([*SMOKE, "--max-examples", "3", "--out", str(out), *map(str, flags)])


def test_every_stage_and_method_runs_answers_and_reports(tmp_path, capsys):
    rows = [*METHODS, "icap-taught", "prefix-single"]
    flags = "--method all --scatter --control random-embedding --steps 2".split()
    command(tmp_path, *flags, "--max-steps", 1, "--read-rows", "icap", "pointer-stopper", "qa")
    assert "pretend" in capsys.readouterr().err
    assert sum("em" in scores for scores in rows_of(tmp_path).values()) == 4
    for row in rows:
        assert "  1. " in output(capsys, tmp_path, "--ask", "Who is", "--row", row)
    for row in ("icap", "pointer"):
        assert "Wrote" in output(capsys, tmp_path, "--report", tmp_path / "a.html", "--row", row)
        assert ("layer 1" in (tmp_path / "a.html").read_text("utf-8")) == (row == "icap")
    assert evaluate.load(tmp_path).method.slots.device == pretend.DEVICE


def test_a_training_resumes_where_it_stopped(tmp_path, monkeypatch):
    flags, update, calls = ["--max-steps", 4, "--stage", "enhance", "prompt"], train.update, []
    command(tmp_path / "whole", *flags)

    def stopping(*args):
        calls.append(update(*args))
        if len(calls) in (2, 7):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(train, "update", stopping)
    for _ in range(2):
        with pytest.raises(SystemExit):
            command(tmp_path / "cut", *flags)
    command(tmp_path / "cut", *flags)
    assert read_log(tmp_path / "cut") == read_log(tmp_path / "whole")


@pytest.mark.parametrize("name", [*METHODS, "filler", "scatter"])
def test_the_host_waits_only_for_log_lines_in_training(parts, world, name):
    class Counting(Journal):
        def save_if_due(self, progress):
            super().save_if_due(progress)
            if pretend.waits:
                waited.append(progress.step)
            pretend.waits.clear()

    parts, waited = replace(parts, relations=world.relations), []
    noisy = {"filler": Filler, "scatter": Scattering}
    method = Memorising(parts) if name in noisy else METHODS[name](parts)
    pairs = (
        data.enhance_pairs(world.clozes, "object")
        if name in noisy
        else data.step_pairs(world.examples)
    )
    pairs = pairs[: LOG_EVERY + 2]
    noises = [noisy[name](method, world)] if name in noisy else []
    train.optimise(
        train.Training(name, method, Recipe(1e-3, 1, 1), pairs, (), noises), MACHINE, Counting()
    )
    assert waited == [LOG_EVERY, len(pairs)]


def test_the_host_waits_once_for_each_decoded_token(parts, world, monkeypatch):
    plm, sizes = parts.plm.to(pretend.DEVICE), []
    logits = plm.logits

    def one_row_ends(states):  # at each step, so that rows are dropped too
        sizes.append(len(states))
        scores = logits(states)
        scores[:, plm.config.eos] = -99
        scores[0, plm.config.eos] = 99
        return scores

    monkeypatch.setattr(plm, "logits", one_row_ends)
    plm.generate([[0, 5, 2]] * 5, model.Prompts(), 9)
    assert sizes == [5, 4, 3, 2, 1] and len(pretend.waits) == 5


@pytest.mark.parametrize("module", ["model", "prompter"])
def test_a_tensor_that_is_left_on_the_host_is_caught(parts, world, monkeypatch, module):
    method = ICap(parts).to(pretend.DEVICE)
    monkeypatch.setattr(f"{module}.send", lambda tensor, device: tensor)
    with pytest.raises(RuntimeError, match="two devices"):
        method(data.step_pairs(world.splits["train"])[:2])


def test_reading_a_value_counts_as_a_wait():
    x = torch.ones(2, device=pretend.DEVICE)
    assert (x.sum().item(), x.tolist(), bool(x[0]), len(x[x > 0])) == (2, [1, 1], True, 2)
    assert len(pretend.waits) == 4


def test_inference_stays_where_the_model_is(parts, world):
    method, examples = ICap(parts).to(pretend.DEVICE), world.splits["test"]
    scope, questions = Scope.of(parts, world), [example.question for example in examples]
    method.settings = replace(method.settings, beams=2)
    chains = evaluate.recall_chains(method, questions, scope, "taught")
    evaluate.read_answers(method, questions, chains, scope)
    evaluate.validate(method, data.step_pairs(examples))
    evaluate.knowledge(world, scope)
    assert method.slots.device == pretend.DEVICE


def test_the_tutorial_uses_the_device(monkeypatch, capsys):
    monkeypatch.setattr("matplotlib.pyplot.show", lambda: None)
    names = {}
    for cell in CELLS:
        exec(solved(short(cell, steps=1)), names)
    assert capsys.readouterr().out.count("That is right") == 5


def test_a_reader_starts_from_an_oracle_that_is_not_on_the_device(finished):
    run = Run.open(finished).on(None, None)
    assert run.machine == MACHINE
    assert train.reader_start(Row("icap"), run.parts(), run).tokens.weight.is_cpu
