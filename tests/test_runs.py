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
from conftest import CPU, EXAMPLE, ROOT, SMOKE, contents, output, refusal, rows_of, smoke, start

import evaluate
import report
import train
from data import Example
from prepare import locked
from runs import Run
from settings import TINY

# Several epochs, dropout and filler: everything that a resumed run has to get right.
LONGER = "--max-steps 14 --icap-batch 4 --dropout 0.1 --scatter --checkpoint-seconds 0".split()


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "moved")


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


def test_the_report_explains_itself_and_sets_a_baseline_beside_icap(finished):
    page = report.report(Run.open(finished))
    for part in ("<dt>Evi.R*</dt>", "<dt>-reask</dt>", "--width 16", "2 hops", "never taught"):
        assert part in page
    assert re.search("<small>icap-stopper</small>.*?<small>(prompt|prefix|finetune|pointer)", page)
    assert re.search(r"nearest</small><div>(\S+ -?\d\.\d\d( · )?){8}<", page)


def test_asked_questions_can_be_scored_as_predictions(tmp_path, capsys):
    run = smoke(tmp_path / "run", "--dataset", EXAMPLE, "--preset", "tiny")
    questions = [example.question for example in Run.open(run).gold()]
    (tmp_path / "q.txt").write_bytes("\r\n\r\n".join(questions).encode("utf-8-sig"))
    lines = output(capsys, run, "--ask-file", tmp_path / "q.txt", "--json")
    (tmp_path / "p.jsonl").write_text(lines)
    flags = ["--predictions", tmp_path / "p.jsonl", "--dataset", EXAMPLE, "--json"]
    assert json.loads(output(capsys, *flags)).items() <= rows_of(run)["icap-stopper"].items()
    step = json.loads(lines.split("\n")[0])["steps"][0]
    assert set(step) == {"fact", "taught", "stop", "nearest"} and len(step["nearest"]) == 6 + 2
    (tmp_path / "q.txt").write_text("Who?\n" + "Who " * 600)
    assert "line 2" in refusal(evaluate.main, [str(run), "--ask-file", str(tmp_path / "q.txt")])


def test_only_a_fact_that_was_never_taught_is_marked(finished, monkeypatch):
    reasoner, taught = evaluate.load(finished, "icap"), Run.open(finished).gold()[0].facts[0]
    said = iter([taught, "Nobody is father of Nobody", taught])
    monkeypatch.setattr(reasoner.method, "say", lambda *_: [(next(said), 0.0)])
    reply = reasoner.ask("Who")
    assert [step["taught"] for step in reply.steps] == [True, False, True]
    assert str(reply).count("(never taught)") == 1


def test_asking_reads_no_test_question_beyond_the_first(copied, capsys):
    for path in (copied / "test.jsonl", *copied.glob("predictions/*")):
        path.write_text(path.read_text().split("\n")[0] + "\nnot JSON")
    assert "Answer:" in output(capsys, copied, "--ask", "Who")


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


def test_a_report_is_not_written_over_a_folder(finished):
    assert "Name a file" in refusal(evaluate.main, [str(finished), "--report", "."])


def test_a_download_that_drops_says_what_to_do(tmp_path, monkeypatch):
    def dropping(*_):
        raise Exception("peer closed connection")

    monkeypatch.setattr("weights.hf_hub_download", dropping)
    assert "Check the connection" in refusal(smoke, tmp_path, "--plm", "some/model")


PROGRESS = """
import tqdm.std, devices
clock = [0]
tqdm.std.time = lambda: clock[0]
with devices.CPU.progress("icap", 600) as bar:
    for _ in range(600):
        clock[0] += 1
        bar.set_postfix_str("loss 0.5", refresh=False)
        bar.update()
"""


def test_off_a_terminal_progress_is_a_few_plain_lines_or_none(monkeypatch):
    lines = start("-c", PROGRESS).communicate()[1].splitlines()
    assert 5 < len(lines) < 20
    assert all(re.fullmatch(r"icap: step \d+ of 600, loss 0.5, [\d:]+ left", x) for x in lines)
    monkeypatch.setenv("TQDM_DISABLE", "1")
    assert start("-c", PROGRESS).communicate()[1] == ""
