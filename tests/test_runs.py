"""Run folders: nothing is lost, and a finished run can be asked and shown."""

import json
import os
import re
import shutil
import signal
import statistics
from dataclasses import replace
from html.parser import HTMLParser

import huggingface_hub
import pytest
import torch
from conftest import CPU, EXAMPLE, ROOT, SMOKE, refusal, smoke, start

import evaluate
import report
import train
from data import Example
from prepare import locked
from runs import Run
from settings import TINY

# Several epochs, dropout and filler: everything that a resumed run has to get right.
LONGER = "--max-steps 14 --icap-batch 4 --dropout 0.1 --scatter --checkpoint-seconds 0".split()


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved")


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return contents(smoke(tmp_path_factory.mktemp("whole"), *LONGER))


def output(capsys, *flags):
    capsys.readouterr()
    evaluate.main(list(map(str, flags)))
    return capsys.readouterr().out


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


def test_ctrl_c_says_how_to_go_on_and_only_the_rest_is_done(
    tmp_path, monkeypatch, capsys, uninterrupted
):
    calls = fail_at_update(monkeypatch, 6, lambda _: signal.default_int_handler(0, None))
    with pytest.raises(SystemExit, match="130"):
        smoke(tmp_path, *LONGER)
    assert "same command again" in capsys.readouterr().err
    smoke(tmp_path, *LONGER, "--stage", "enhance")
    assert len(calls) == 14 + 14 + 1
    assert contents(smoke(tmp_path, *LONGER)) == uninterrupted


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


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 3}')
    assert "Upgrade" in refusal(evaluate.main, [str(tmp_path)])


def test_an_unknown_model_or_an_unreachable_hub_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name in ("nobody/nothing", "./no/such/folder"):
        assert "Check the name and the connection" in refusal(smoke, tmp_path, "--plm", name)


def test_a_version_1_run_opens_and_answers(capsys):
    folder = ROOT / "tests" / "run-v1"
    stored = json.loads((folder / "results.json").read_text())
    assert json.loads(output(capsys, folder, "--json")) == stored
    lines = output(capsys, folder, "--ask", "Where was the teacher of Pip born?").splitlines()
    assert lines[1::2] == [
        "  1. Wren is teacher of Pip",
        "  2. Elm is birthplace of Wren",
        "Answer: Elm",
    ]


def test_ask_shows_each_step_and_names_unknown_words(finished, capsys):
    text = output(capsys, finished, "--ask", "Who is the zebra?", "--row", "icap", "--reask")
    assert "read as <unk>: zebra" in text and "Answer:" in text
    assert len(re.findall(r"stop probability \d\.\d\d; most attended: \S+", text)) == 3
    assert "too long" in refusal(evaluate.main, [str(finished), "--ask", "Who " * 600])
    assert "empty" in refusal(evaluate.main, [str(finished), "--ask", " "])


def test_several_runs_give_a_mean_and_a_spread(finished, copied, capsys):
    run = Run.open(copied, CPU)
    perfect = [{"question": e.question, "recalled": e.facts} for e in run.gold()]
    run.predictions_path("icap").write_text("\n".join(map(json.dumps, perfect)))
    first = json.loads(output(capsys, finished, "--json"))["rows"]["icap"]["evi_r"]
    both = json.loads(output(capsys, finished, copied, "--json"))
    assert first < 100 and both["rows"]["icap"]["evi_r"] == pytest.approx((first + 100) / 2)
    assert both["std"]["icap"]["evi_r"] == pytest.approx(statistics.stdev([first, 100]))
    assert "standard deviation over 2 runs" in output(capsys, finished, copied)


def test_failures_are_counted_at_their_first_wrong_step():
    chains = [["a", "b", "extra"], ["A", "x"], ["a"], ["x", "x"]]
    counts = report.first_errors(
        [Example("q", ("a", "b"), "")] * 4, chains, {"a": True, "b": False}
    )
    assert counts == {(2, False): 2, (1, True): 1}


def test_the_report_is_self_contained_and_users_text_stays_text(tmp_path):
    text = '<script>alert("x")</script> & <img src=x>'
    row = {"question": text, "answer": text, "facts": [[text, "r", "o"], "a plain sentence"]}
    (folder := tmp_path / "<b>").mkdir()
    for split in ("train", "valid", "test"):
        (folder / f"{split}.jsonl").write_text(json.dumps(row))
    run = smoke(tmp_path / "run", "--dataset", folder, "--preset", "tiny")
    evaluate.main([str(run), "--report", str(tmp_path / "page.html")])
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda name, attributes: tags.extend([name, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert not {"script", "img", "b", "link", "src", "href"} & set(tags)
    assert text in texts and {"layer 1", "Why chains fail", "enhance"} <= set(texts)
