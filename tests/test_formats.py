"""Run folders that were stored by a release keep opening, answering and training.

CHANGELOG.md names the commit of each format. 3-own-method and 4 are from a little before theirs.
7-cut.jsonl is the log of 7-cut when its commit does not cut it.
In run.json, a path has been cut to its last part. The runs 7-* have lost their source.json.
"""

import json
import shutil

import pytest
import transformers
from conftest import EXAMPLE, ROOT, contents, output, printed, refusal, variant

import evaluate
import train
from icap.checkpoints import read_log
from icap.runs import Run
from settings import AUTHORS_TEMPLATE

FORMATS = ROOT / "tests" / "formats"
FINISHED = "1 2 3 3-own-method 4 5 6 7 7-baselines 7-lot 8".split()
SMALL = "--width 8 --heads 2 --layers 1 --device cpu"


def go_on(tmp_path, name, flags):
    folder = tmp_path / name
    if not folder.exists():
        shutil.copytree(FORMATS / name, folder)
    words = [str(EXAMPLE) if word == "EXAMPLE" else word for word in f"{SMALL} {flags}".split()]
    train.main([*words, "--out", str(folder)])
    return folder


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_of_each_format_scores_answers_reports_and_compares(capsys, tmp_path, name):
    folder = FORMATS / name
    before, stored = contents(folder), json.loads((folder / "results.json").read_text())
    found = printed(capsys, folder)
    assert (found["knowledge"], found["parameters"]) == (stored["knowledge"], stored["parameters"])
    assert all(found["rows"][row].items() >= own.items() for row, own in stored["rows"].items())
    assert {*stored.get("additions", ())} <= {*found["additions"]}
    run = Run.open(folder)
    for row in run.rows():
        if row.recalls and row not in ("mine", "icap-reask"):
            predictions = run.predictions(row)
            replies = evaluate.load(folder, row).ask([each["question"] for each in predictions])
            for then, now in zip(predictions, replies, strict=True):
                assert (now.facts, now.answer) == (then["recalled"], then.get("answer", now.answer))
    output(capsys, folder, "--report", tmp_path / "page.html")
    assert then["question"] in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "the same settings" in output(capsys, folder, folder, "--compare")
    assert contents(folder) == before and run.settings.template == AUTHORS_TEMPLATE


def test_a_reply_of_an_earlier_release_says_so_in_place_of_the_files(capsys):
    assert "under other code (an earlier release)" in output(capsys, FORMATS / "7", "--ask", "Who")


def test_a_stored_reader_that_cites_gives_only_its_answer(monkeypatch):
    reasoner = evaluate.load(FORMATS / "7-baselines", "balanced")
    monkeypatch.setattr(reasoner.reader, "say", lambda contexts, limit: [("1950; Blue; Red", 0.0)])
    assert reasoner.ask("Who").answer == "Blue; Red"


@pytest.mark.parametrize("name", sorted({*FINISHED, "1-cut", "1-paper", "3-cut", "3-true"} - {"1"}))
def test_a_run_of_each_format_is_the_base_of_a_variant(tmp_path, name):
    data = {"1-cut": EXAMPLE, "1-paper": EXAMPLE, "3-true": "3-true-data", "7-lot": "7-lot-data"}
    flags = ["--dataset", FORMATS / data[name]] if name in data else []
    flags += [
        "--reader",
        "scratch",
        "--method",
        "prompt",
        "--max-steps",
        1,
        "--read-rows",
        "prompt",
    ]
    old, new = Run.open(FORMATS / name), Run.open(variant(FORMATS / name, tmp_path, *flags))
    assert new.fingerprint("enhance") == old.fingerprint("enhance") and new.has_answers("prompt")
    assert not (old.retired and "oracle" in new.borrowed)


def test_a_cut_run_of_format_7_goes_on_as_its_release_would_have(tmp_path):
    flags = "--max-examples 3 --max-steps 6 --method finetune --read-rows finetune"
    assert "(an earlier release)" in refusal(go_on, tmp_path, "7-cut", flags)
    folder = go_on(tmp_path, "7-cut", f"{flags} --ignore-edits")
    expected = map(json.loads, (FORMATS / "7-cut.jsonl").read_text().splitlines())
    for found, entry in zip(read_log(folder), expected, strict=True):
        assert found.pop("training") == entry.pop("training")
        assert found == pytest.approx(entry, rel=1e-4)


@pytest.mark.parametrize("name", ["1-cut", "2-cut", "3-cut", "3-rounds"])
def test_an_earlier_cut_run_opens_as_far_as_it_got_and_is_left_as_it_is(tmp_path, capsys, name):
    assert "No method has recalled" in output(capsys, FORMATS / name)
    assert "a checkpoint of format" in refusal(go_on, tmp_path, name, "--ignore-edits")
    assert contents(tmp_path / name) == contents(FORMATS / name)


def test_an_old_run_is_the_base_of_a_variant_whose_plm_transformers_reads(tmp_path):
    flags = ["--from", FORMATS / "1-cut", "--dataset", EXAMPLE, "--out", tmp_path]
    train.main([*map(str, flags), "--device", "cpu"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "plm")
    assert tokenizer("What is")["input_ids"] == Run.open(tmp_path).load("icap").source(("What is",))


@pytest.mark.parametrize("name", ["4", "5"])
def test_an_older_run_recalls_again_with_the_defaults_that_its_methods_had(tmp_path, name):
    old, run = (
        Run.open(FORMATS / name),
        Run.open(variant(FORMATS / name, tmp_path, "--stage", "recall", "read")),
    )
    assert run.settings.values() == old.settings.values() and run.fingerprint(
        "icap"
    ) == old.fingerprint("icap")
    assert run.chains("icap", "test", run.gold) == old.chains("icap", "test", old.gold)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 9}')
    assert "Upgrade" in refusal(evaluate.main, [str(tmp_path)])


def test_a_misspelt_key_of_the_record_is_refused(copied):
    path = copied / "run.json"
    path.write_text(path.read_text().replace('"trained"', '"traind"'))
    assert "is damaged" in refusal(evaluate.main, [str(copied)])
