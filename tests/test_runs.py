"""Run folders: an interrupted run loses nothing, and a changed or damaged one is refused."""

import os
import shutil
import signal
from dataclasses import replace

import pytest
import torch
from conftest import CPU, EXAMPLE, SMOKE, contents, output, refusal, smoke, start

import evaluate
import train
from prepare import locked
from runs import Run
from settings import TINY

# Several epochs, dropout and filler: everything that a resumed run has to get right.
LONGER = "--max-steps 14 --icap-batch 4 --dropout 0.1 --scatter --checkpoint-seconds 0".split()


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return contents(smoke(tmp_path_factory.mktemp("whole"), *LONGER))


KILLED_WHILE_SAVING = """
import os, signal, sys, pathlib, train
replace, seen = pathlib.Path.replace, []
def dying(partial, path):
    seen.append(path.name)
    if seen.count(sys.argv[1]) == int(sys.argv[2]):
        os.truncate(partial, 10)
        os.kill(os.getpid(), signal.SIGKILL)
    replace(partial, path)
pathlib.Path.replace = dying
train.main(sys.argv[3:])
"""


@pytest.mark.slow
def test_a_run_killed_while_saving_ends_byte_for_byte_like_one_that_was_not(
    tmp_path, uninterrupted
):
    for name, count in [
        ("run.json", 1),
        ("enhance.pt", 9),
        ("scatter.pt", 4),
        ("icap.pt", 3),
        ("icap.safetensors", 1),
    ]:
        process = start("-c", KILLED_WHILE_SAVING, name, count, *SMOKE, *LONGER, "--out", tmp_path)
        process.communicate()
        assert process.returncode == -signal.SIGKILL
    assert contents(smoke(tmp_path, *LONGER)) == uninterrupted
    assert not any(name.startswith("checkpoints") for name in uninterrupted)


def fail_at_update(monkeypatch, number, fail):
    update, calls = train.update, []

    def failing(optimizer, *args):
        calls.append(1)
        update(optimizer, *args)
        if len(calls) == number:
            fail(optimizer)

    monkeypatch.setattr(train, "update", failing)
    return calls


@pytest.mark.parametrize("number, update", [(signal.SIGINT, 6), (signal.SIGTERM, 14 + 14 + 3)])
def test_a_signal_saves_at_the_next_step_and_no_step_is_taken_twice(
    tmp_path, monkeypatch, capsys, uninterrupted, number, update
):
    """The second falls between two log lines, and neither run has reached a timed checkpoint."""
    calls = fail_at_update(monkeypatch, update, lambda _: signal.raise_signal(number))
    with pytest.raises(SystemExit, match=str(128 + number)):
        smoke(tmp_path, *LONGER, "--checkpoint-seconds", 999)
    assert "saved at step" in capsys.readouterr().err and len(calls) == update
    smoke(tmp_path, *LONGER, "--stage", "enhance", "prompt")
    assert len(calls) == 3 * 14 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert contents(smoke(tmp_path, *LONGER)) == uninterrupted


def test_a_run_stopped_in_its_second_round_does_not_repeat_the_first(
    tmp_path, monkeypatch, uninterrupted
):
    calls = fail_at_update(monkeypatch, 14 + 2, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit):
        smoke(tmp_path, *LONGER, "--checkpoint-seconds", 999)
    found = contents(smoke(tmp_path, *LONGER, "--stage", "enhance"))
    assert len(calls) == 2 * 14
    assert found["plm/model.safetensors"] == uninterrupted["plm/model.safetensors"]


def test_a_second_ctrl_c_stops_at_once_and_says_how_to_go_on(tmp_path, monkeypatch, capsys):
    fail_at_update(monkeypatch, 1, lambda _: [signal.raise_signal(signal.SIGINT) for _ in "12"])
    with pytest.raises(SystemExit, match="130"):
        smoke(tmp_path)
    assert "same command again" in capsys.readouterr().err and not Run.open(tmp_path).unfinished()


@pytest.mark.parametrize(
    "fail, cause",
    [
        (
            lambda optimizer: optimizer.param_groups[0]["params"][0].data.fill_(torch.nan),
            "non-finite",
        ),
        (lambda _: torch.empty(2**60, dtype=torch.uint8), "smaller --micro-batch"),
    ],
)
def test_a_failed_step_leaves_the_last_good_checkpoint(
    tmp_path, monkeypatch, uninterrupted, fail, cause
):
    fail_at_update(monkeypatch, 6, fail)
    assert cause in refusal(smoke, tmp_path, *LONGER)
    assert torch.load(tmp_path / "checkpoints" / "enhance.pt")["step"] == 5
    assert contents(smoke(tmp_path, *LONGER)) == uninterrupted


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_leaves_the_last_good_checkpoint(tmp_path, monkeypatch, uninterrupted):
    partial = tmp_path / "checkpoints" / "enhance.pt.partial"
    fail_at_update(monkeypatch, 6, lambda _: partial.symlink_to("/dev/full"))
    assert "No space left" in refusal(smoke, tmp_path, *LONGER)
    assert torch.load(tmp_path / "checkpoints" / "enhance.pt")["step"] == 5
    assert contents(smoke(tmp_path, *LONGER)) == uninterrupted


def test_the_same_command_skips_finished_work(copied, monkeypatch):
    before = contents(copied)
    monkeypatch.setattr(Run, "bart", None)  # no model is even loaded
    assert contents(smoke(copied, "--method", "all")) == before


def test_stages_and_methods_can_be_added_one_at_a_time(tmp_path, finished):
    assert "has not trained enhance" in refusal(smoke, tmp_path, "--stage", "prompt")
    for stage in ("enhance", "prompt", "recall", "read"):
        smoke(tmp_path, "--stage", stage)
    smoke(tmp_path, "--method", "prefix", "--single-pass")
    ours, theirs = contents(tmp_path / "weights"), contents(finished / "weights")
    assert "reader-prefix-single.safetensors" in ours
    assert all(ours[name] == theirs[name] for name in ours)


def test_other_settings_are_refused_by_name(copied):
    before = contents(copied)
    message = refusal(smoke, copied, "--icap-lr", 0.5, "--dropout", 0.2)
    assert "--dropout was 0.0 and is now 0.2" in message and "--icap-lr was" in message
    assert contents(copied) == before


def test_a_run_keeps_a_default_that_has_since_changed_but_never_overrides_a_flag(
    tmp_path, monkeypatch, capsys
):
    smoke(tmp_path, "--icap-batch", 4, "--stage", "enhance", "prompt")
    monkeypatch.setitem(TINY.recipes, "icap", replace(TINY.recipes["icap"], lr=0.5))
    smoke(tmp_path, "--icap-batch", 4, "--stage", "prompt")
    assert "keeps the --icap-lr it began with: 0.0015, not 0.5" in capsys.readouterr().err
    assert "--icap-lr was 0.0015" in refusal(smoke, tmp_path, "--icap-batch", 4, "--icap-lr", 0.5)
    assert "--icap-batch was 4 and is now 32" in refusal(smoke, tmp_path)


def test_changed_data_is_refused_but_a_resaved_file_is_not(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "mine")
    flags = ["--dataset", folder, "--preset", "tiny", "--stage", "enhance"]
    smoke(tmp_path / "run", *flags)
    path = folder / "valid.jsonl"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    smoke(tmp_path / "run", *flags)
    path.write_bytes(path.read_bytes().replace(b"?", b"??"))
    assert "the valid split has changed" in refusal(smoke, tmp_path / "run", *flags)


def test_a_second_process_and_a_folder_of_other_files_are_refused(tmp_path):
    with locked(tmp_path / "busy", CPU):
        assert "another process" in refusal(smoke, tmp_path / "busy")
    assert "holds other files" in refusal(smoke, tmp_path)


def test_missing_or_truncated_weights_are_an_error(copied):
    path = copied / "weights" / "icap.safetensors"
    path.write_bytes(path.read_bytes()[:200])
    assert "cut short" in refusal(evaluate.main, [str(copied), "--ask", "Who?"])
    path.unlink()
    assert "icap.safetensors are missing" in refusal(evaluate.main, [str(copied), "--ask", "Who?"])
    assert "icap.safetensors are missing" in refusal(smoke, copied)


def test_files_that_an_operating_system_leaves_do_no_harm(copied, tmp_path, capsys):
    before = output(capsys, copied)
    for name in (".DS_Store", "predictions/._icap.test.jsonl", "predictions/icap (1).test.jsonl"):
        (copied / name).write_bytes(b"\x00\x05\xff")
    assert output(capsys, smoke(copied)) == before
    (tmp_path / "new").mkdir()
    (tmp_path / "new" / "Thumbs.db").touch()
    assert "enhance" in Run.open(smoke(tmp_path / "new", "--stage", "enhance")).trained


def test_a_damaged_log_line_is_left_out_with_a_warning(copied, capsys):
    whole, path = Run.open(copied).history(), copied / "log.jsonl"
    path.write_bytes(b'{"trai\xff\n[1]\n{"step": 1}\n' + path.read_bytes())
    assert Run.open(copied).history() == whole
    assert capsys.readouterr().err.count("is damaged") == 3
