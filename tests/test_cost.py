"""What a command costs: `--estimate`, the check of the disk, and the time spent on saving."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from conftest import contents, refusal, smoke

import train
from icap import checkpoints
from icap.checkpoints import read_log
from icap.runs import estimate as estimating
from icap.runs.folder import Run
from model import Bart
from prompter import Method


def estimate(capsys, out, *flags):
    capsys.readouterr()
    smoke(out, *flags, "--estimate", "--json")
    return json.loads(capsys.readouterr().out)


def test_an_estimate_has_the_runs_steps_and_disk_and_creates_nothing(tmp_path, finished, capsys):
    found = estimate(capsys, tmp_path / "run", "--method", "all")
    assert not (tmp_path / "run").exists()
    assert found["steps"] == {e["training"]: e["step"] for e in read_log(finished)}
    weights = [data for name, data in contents(finished).items() if name.endswith(".safetensors")]
    headers = sum(8 + int.from_bytes(data[:8], "little") for data in weights)
    assert found["disk_gb"] * 1e9 == pytest.approx(sum(map(len, weights)) - headers)
    assert 0.05 < found["memory_gb"] < 50


def test_an_estimate_leaves_out_what_is_finished_or_borrowed(tmp_path, finished, capsys):
    assert estimate(capsys, finished)["steps"] == {}
    flags = ["--from", finished, "--method", "prefix", "--prefix-lr", 1, "--read-rows", "prefix"]
    assert set(estimate(capsys, tmp_path, *flags)["steps"]) == {"prefix", "reader-prefix"}


def test_an_estimate_counts_every_step_and_question_but_does_only_a_few(
    tmp_path, monkeypatch, capsys
):
    """By this clock a step takes a second, and so does decoding one row."""
    ticks, update, generate = [], train.update, Bart.generate

    def decoding(plm, sources, *args):
        ticks.extend(sources)
        return generate(plm, sources, *args)

    monkeypatch.setattr(estimating, "time", SimpleNamespace(perf_counter=lambda: len(ticks)))
    monkeypatch.setattr(train, "update", lambda *args: ticks.append(update(*args)))
    monkeypatch.setattr(Bart, "generate", decoding)
    flags = ["--sizes", 40, 1, 20, "--max-examples", 40, "--max-steps", 30, "--micro-batch", 8]
    flags += ["--enhance-batch", 8, "--icap-batch", 8, "--steps", 2, "--read-rows", "oracle"]
    seconds, spent = estimate(capsys, tmp_path, *flags)["seconds"], len(ticks)
    ticks.clear()
    smoke(tmp_path, *flags)
    assert seconds == pytest.approx(len(ticks), rel=0.01) and spent < len(ticks) / 3


def test_an_estimate_counts_validation_after_every_epoch(copied, monkeypatch, capsys):
    """By this clock only validating takes time: a second for each pair."""
    ticks, forward = [], Method.forward

    def counting(method, pairs):
        ticks.extend(pairs * (not method.training))
        return forward(method, pairs)

    monkeypatch.setattr(estimating, "time", SimpleNamespace(perf_counter=lambda: len(ticks)))
    monkeypatch.setattr(Method, "forward", counting)
    flags = ["--from", copied, "--method", "icap", "--max-steps", 40, "--icap-batch", 2]
    seconds = estimate(capsys, copied / "new", *flags, "--stage", "prompt")["seconds"]
    ticks.clear()
    smoke(copied / "new", *flags, "--stage", "prompt")
    assert seconds == pytest.approx(len(ticks)) and ticks


def test_an_estimate_is_refused_where_the_command_is(finished, tmp_path):
    assert "--width was 16" in refusal(smoke, finished, "--width", 32, "--estimate")
    (tmp_path / "notes.txt").touch()
    assert "holds other files" in refusal(smoke, tmp_path, "--estimate")


@pytest.mark.parametrize(
    "flags",
    [
        "--method icap prefix --prefix-lr 1",
        "--method icap --oracle-lr 0.5",  # The oracle is not borrowed.
        "--method pointer --steps 2 --read-rows pointer-stopper",
        "--method icap qa --train-seed 1 --stage prompt read --read-rows qa",
    ],
)
def test_the_estimate_of_a_variant_has_just_the_trainings_that_it_runs(
    finished, tmp_path, capsys, trainings, flags
):
    found = estimate(capsys, tmp_path, "--from", finished, *flags.split())
    trainings.clear()
    smoke(tmp_path, "--from", finished, *flags.split())
    assert trainings and list(found["steps"]) == trainings
    stored = sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors"))
    stored -= sum(
        Run.open(tmp_path).weights_path(n).stat().st_size for n in Run.open(tmp_path).borrowed
    )
    assert found["disk_gb"] * 1e9 == pytest.approx(stored, rel=0.06)


def test_a_run_that_cannot_fit_on_the_disk_is_refused_and_a_tight_one_warned(
    tmp_path, monkeypatch, capsys
):
    needed, disk = estimate(capsys, tmp_path)["disk_gb"] * 1e9, SimpleNamespace()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    disk.free = needed - 9
    assert "GB of disk" in refusal(smoke, tmp_path) and not read_log(tmp_path)
    disk.free = needed + 9
    assert "GB of disk" in (smoke(tmp_path), capsys.readouterr().err)[1]
    disk.free = 0  # and nothing is left to train
    assert "GB of disk" not in (smoke(tmp_path), capsys.readouterr().err)[1]


@pytest.mark.parametrize(
    "flags, expected", [([], [10, 30, 50]), (["--checkpoint-seconds", 180], [10, 20, 30, 40, 50])]
)
def test_slow_saves_are_spread_out_unless_a_flag_says_how_often(
    tmp_path, monkeypatch, flags, expected
):
    """By this clock a step takes 20 seconds, and so does a save."""
    steps, saves = [], []
    clock = SimpleNamespace(monotonic=lambda: 20 * (len(steps) + len(saves)))
    monkeypatch.setattr(checkpoints, "time", clock)
    monkeypatch.setattr(
        checkpoints, "save_checkpoint", lambda _, state: saves.append(state["step"])
    )
    monkeypatch.setattr(train, "update", lambda *_: steps.append(1))
    one_epoch = "--stage enhance --max-steps 50 --max-examples 40 --enhance-batch 1".split()
    smoke(tmp_path, *flags, *one_epoch)
    assert saves == expected


def test_on_a_mac_the_estimate_reads_the_memory_before_freeing_it(monkeypatch):
    held = [0]
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: held[0])
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: held.insert(0, 0))
    machine = estimating._Sampling(torch.device("mps"), micro_batch=1)
    for size in (2e9, 5e9, 1e9):
        machine.map(lambda batch: held.insert(0, batch[0]) or batch, [size])
    assert machine.peak_bytes() == 5e9
