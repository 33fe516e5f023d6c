"""Run folders: an interrupted run loses nothing, and a changed or damaged one is refused."""

import os
import shutil
import signal

import pytest
import torch
from conftest import EXAMPLE, SMOKE, contents, edit_source, output, refusal, smoke, start
from filelock import FileLock

import evaluate
import train
from icap import source
from icap.checkpoints import read_log
from icap.runs import Run
from settings import TINY

# Several epochs, dropout and noise: everything that a resumed run has to get right.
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

    def failing(method, optimizer, *args):
        calls.append(1)
        update(method, optimizer, *args)
        if len(calls) == number:
            fail(optimizer)

    monkeypatch.setattr(train, "update", failing)
    return calls


@pytest.mark.parametrize(
    "number, update",
    [(signal.SIGINT, 6), (signal.SIGTERM, 17), (signal.SIGHUP, 3), (signal.SIGUSR1, 17)],
)
def test_a_signal_saves_at_the_next_step_and_no_step_is_taken_twice(
    tmp_path, monkeypatch, capsys, uninterrupted, number, update
):
    """Some fall between two log lines, and no run has reached a timed checkpoint."""
    calls = fail_at_update(monkeypatch, update, lambda _: signal.raise_signal(number))
    with pytest.raises(SystemExit, match=str(128 + number)):
        smoke(tmp_path, *LONGER, "--checkpoint-seconds", 999)
    assert "saved at step" in capsys.readouterr().err and len(calls) == update
    smoke(tmp_path, *LONGER, "--stage", "enhance", "prompt")
    assert len(calls) == 2 * 14 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert contents(smoke(tmp_path, *LONGER)) == uninterrupted


def test_a_second_ctrl_c_stops_at_once_and_says_how_to_go_on(tmp_path, monkeypatch, capsys):
    fail_at_update(monkeypatch, 1, lambda _: [signal.raise_signal(signal.SIGINT) for _ in "12"])
    with pytest.raises(SystemExit, match="130"):
        smoke(tmp_path)
    assert "same command again" in capsys.readouterr().err and not [*tmp_path.glob("*/*.pt")]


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
    partial = tmp_path / "checkpoints" / f"enhance.pt.{os.getpid()}.partial"
    fail_at_update(monkeypatch, 6, lambda _: partial.symlink_to("/dev/full"))
    assert "No space left" in refusal(smoke, tmp_path, *LONGER)
    assert torch.load(tmp_path / "checkpoints" / "enhance.pt")["step"] == 5
    assert contents(smoke(tmp_path, *LONGER)) == uninterrupted


def test_the_same_command_skips_finished_work(copied, monkeypatch):
    before = contents(copied)
    monkeypatch.setattr("model.Stack.forward", None)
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


def test_changed_data_is_refused_but_a_resaved_file_is_not(tmp_path):
    folder = shutil.copytree(EXAMPLE, tmp_path / "mine")
    flags = ["--dataset", folder, "--preset", "tiny", "--stage", "enhance"]
    smoke(tmp_path / "run", *flags)
    path = folder / "valid.jsonl"
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    smoke(tmp_path / "run", *flags)
    path.write_bytes(path.read_bytes().replace(b"?", b"??"))
    assert "the valid data has changed" in refusal(smoke, tmp_path / "run", *flags)


def test_a_second_process_and_a_folder_of_other_files_are_refused(tmp_path):
    with FileLock(tmp_path / "busy" / ".training.lock"):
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


def test_a_log_line_that_was_cut_short_is_left_out(copied):
    whole, path = read_log(copied), copied / "log.jsonl"
    path.write_bytes(path.read_bytes() + b'{"trai\xff')
    assert read_log(copied) == whole


def test_the_recipe_of_a_method_that_has_not_started_and_the_speed_may_change(tmp_path):
    smoke(tmp_path, "--stage", "enhance", "--icap-lr", 9)
    smoke(tmp_path, "--stage", "prompt", "--micro-batch", 3, "--checkpoint-seconds", 9)
    assert Run.open(tmp_path).settings.recipes["icap"] == TINY.recipes["icap"]


def test_after_an_edit_the_default_folder_is_a_new_one(tmp_path, monkeypatch, capsys, trainings):
    monkeypatch.chdir(tmp_path)
    texts = source.current()
    for version, folder, trains in [
        ("a", "world", 1),
        ("b", "world-2", 1),
        ("a", "world", 0),
        ("b", "world-2", 0),
    ]:
        monkeypatch.setattr(source, "current", lambda text=version: texts | {"model.py": text})
        trainings.clear()
        train.main([*SMOKE, "--stage", "enhance"])
        said = capsys.readouterr().err
        assert f"runs/{folder}: 7" in said and len(trainings) == trains
        assert ("runs/world was trained under other code (model.py)" in said) == (
            version == "b" and trains
        )


def test_after_an_edit_a_named_folder_is_refused_unless_edits_are_ignored(
    copied, monkeypatch, capsys, finished
):
    before = contents(copied)
    edit_source(monkeypatch, "settings.py")
    message = refusal(smoke, copied)
    assert all(part in message for part in ("settings.py", "--from", "--ignore-edits"))
    assert contents(copied) == before
    assert contents(smoke(copied, "--ignore-edits") / "weights") == contents(finished / "weights")
    for flags in ([copied], [finished, copied, "--compare"]):
        assert "Trained under other code (settings.py): enhance, icap" in output(capsys, *flags)


def test_a_training_that_was_finished_with_ignore_edits_needs_the_flag_no_more(
    tmp_path, monkeypatch
):
    fail_at_update(monkeypatch, 1, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        smoke(tmp_path, "--stage", "enhance")
    edit_source(monkeypatch, "model.py")
    smoke(tmp_path, "--stage", "enhance", "--ignore-edits")
    run = Run.open(smoke(tmp_path, "--stage", "prompt"))
    assert "icap" in run.trained and run.predates == {"enhance": ["model.py"]}


@pytest.mark.parametrize("flags", [[], ["--ignore-edits"]])
def test_a_dataset_never_takes_the_folder_of_one_whose_name_has_a_number(
    tmp_path, monkeypatch, flags
):
    monkeypatch.chdir(tmp_path)
    command = [*SMOKE, "--preset", "tiny", "--stage", "enhance", "--dataset"]
    for name in ("books", "books-2"):
        train.main([*command, shutil.copytree(EXAMPLE, name)])
    before = contents("runs/books-2")
    edit_source(monkeypatch, "model.py")
    train.main([*command, "books", *flags])
    assert contents("runs/books-2") == before
    assert Run.open("runs/books" if flags else "runs/books-3").edits() == []


def test_a_stage_that_lacks_its_input_says_which(finished, tmp_path):
    flags = ["--from", finished, "--method", "oracle", "--stage", "read"]
    assert "no chains for unprompted" in refusal(smoke, tmp_path / "a", *flags)
    assert "has not trained icap" in refusal(smoke, tmp_path / "b", "--stage", "enhance", "recall")


def test_ignoring_edits_goes_on_with_the_newest_default_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for flags in ([], [], ["prompt", "--ignore-edits"]):
        edit_source(monkeypatch, "model.py")
        train.main([*SMOKE, "--stage", "enhance", *flags])
    assert sorted(path.name for path in tmp_path.glob("runs/*")) == ["world", "world-2"]
    assert Run.open("runs/world").predates == {}
    assert Run.open("runs/world-2").predates == {"enhance": ["model.py"]}


def test_the_same_data_in_a_renamed_folder_is_the_same_data(tmp_path, capsys, trainings):
    flags = ["--preset", "tiny", "--read-rows", "oracle", "--dataset"]
    run = smoke(tmp_path / "run", *flags, EXAMPLE)
    renamed = shutil.copytree(EXAMPLE, tmp_path / "renamed")
    trainings.clear()
    smoke(run, *flags, renamed)
    assert trainings == []
    other = smoke(tmp_path / "other", "--from", run, "--train-seed", 1, *flags, renamed)
    assert "over 2 runs" in output(capsys, run, other)
    assert "--dataset" not in output(capsys, run, other, "--compare")


def test_a_job_scripts_variables_count_only_under_torchrun(tmp_path, monkeypatch):
    for name in ("WORLD_SIZE", "RANK", "LOCAL_RANK"):
        monkeypatch.setenv(name, "3")
    assert "| icap " in start("train.py", *SMOKE, "--out", tmp_path).communicate(timeout=99)[0]
