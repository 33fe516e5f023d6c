"""Run folders that were stored by a release keep opening, answering and training.

CHANGELOG.md names the commit of each format. 3-own-method and 4 are from a little before theirs.
NAME.jsonl is the log of the cut run NAME when its commit does not cut it.
In 3-true/run.json, the path of the data has been cut to its last part.
"""

import json
import shutil
from dataclasses import replace

import pytest
import transformers
from conftest import EXAMPLE, ROOT, contents, output, refusal, variant

import evaluate
import train
from icap.checkpoints import read_log
from icap.runs.folder import Run
from settings import AUTHORS_TEMPLATE, TINY

FORMATS = ROOT / "tests" / "formats"
SMALL = "--width 8 --heads 2 --layers 1 --device cpu"


def go_on(tmp_path, name, flags):
    folder = tmp_path / name
    if not folder.exists():
        shutil.copytree(FORMATS / name, folder)
    words = [str(EXAMPLE) if word == "EXAMPLE" else word for word in f"{SMALL} {flags}".split()]
    train.main([*words, "--out", str(folder)])
    return folder


@pytest.mark.parametrize("name", ["1", "2", "3", "3-own-method", "4", "5", "6", "7"])
def test_a_finished_run_of_each_format_scores_answers_and_reports(capsys, tmp_path, name):
    folder = FORMATS / name
    before, stored = contents(folder), json.loads((folder / "results.json").read_text())
    found = json.loads(output(capsys, folder, "--json"))
    assert (found["knowledge"], found["parameters"]) == (stored["knowledge"], stored["parameters"])
    assert all(found["rows"][row].items() >= own.items() for row, own in stored["rows"].items())
    for line in (folder / "predictions" / "icap-stopper.test.jsonl").read_text().splitlines():
        then = json.loads(line)
        now = json.loads(output(capsys, folder, "--ask", then["question"], "--json"))
        assert all(now[key] == then[key] for key in ("question", "recalled", "answer"))
    output(capsys, folder, "--report", tmp_path / "page.html")
    assert then["question"] in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert contents(folder) == before and Run.open(folder).settings.template == AUTHORS_TEMPLATE


@pytest.mark.parametrize(
    "name, flags, updates",
    [
        # That release ignored --prefix-lr for the single pass, and its readers swapped no names.
        (
            "1-cut",
            "--dataset EXAMPLE --preset tiny --method prefix --single-pass --prefix-lr 0.5",
            20,
        ),
        # This one was cut in enhancement, and its iCAP did not hide the context.
        ("2-cut", "--max-examples 3", 3 + 5 * 6),
        ("3-cut", "--max-examples 3 --method prefix", 3 + 3 * 6),
    ],
)
def test_a_cut_run_goes_on_as_its_release_would_have(tmp_path, monkeypatch, name, flags, updates):
    update, taken = train.update, []
    monkeypatch.setattr(train, "update", lambda *args: taken.append(update(*args)))
    for stages in ("--stage enhance", ""):
        folder = go_on(tmp_path, name, f"{flags} --max-steps 6 {stages}")
    expected = map(json.loads, (FORMATS / f"{name}.jsonl").read_text().splitlines())
    for found, entry in zip(read_log(folder), expected, strict=True):
        assert found.pop("training") == entry.pop("training")
        for key in ("start", "stopper_loss"):  # Those releases did not log these.
            found.pop(key, None)
        assert found == pytest.approx(entry, rel=1e-4)
    assert len(taken) == updates


def test_a_run_cut_in_a_retired_round_goes_on_from_its_weights(tmp_path, monkeypatch, capsys):
    key, starts, update = "plm.decoder.norm.bias", [], train.update
    reached = train.torch.load(FORMATS / "3-rounds/checkpoints/respell.pt")["weights"][key]
    monkeypatch.setattr(
        train, "update", lambda m, *a: starts.append(m.state_dict()[key].clone()) or update(m, *a)
    )
    flags = "--max-examples 3 --max-steps 6 --scatter --no-filler --method prefix"
    run = Run.open(go_on(tmp_path, "3-rounds", flags))
    assert "no longer has respell, quick-enhance" in capsys.readouterr().err
    assert reached.any() and starts[0].equal(reached)
    assert "reader-prefix" in run.trained and not [*run.path.glob("checkpoints/*")]


@pytest.mark.parametrize(
    "name, flags",
    [
        ("2", "--train-seed 1"),
        ("3", "--cite --extra-questions 2"),
        ("4", "--ignore-edits"),
        ("5", "--ignore-edits"),
        ("6", "--ignore-edits --beams 2"),
        ("7", "--ignore-edits --train-hops 2"),
    ],
)
def test_a_finished_run_takes_a_new_method_but_no_other_setting(tmp_path, name, flags):
    flags += " --max-examples 3 --max-steps 30 --method prompt --read-rows prompt"
    assert "--dropout was" in refusal(go_on, tmp_path, name, f"{flags} --dropout 0.5")
    found = contents(go_on(tmp_path, name, flags) / "weights")
    assert contents(FORMATS / name / "weights").items() < found.items()
    assert "reader-prompt.safetensors" in found


def test_an_old_run_is_the_base_of_a_variant_whose_plm_transformers_reads(tmp_path):
    flags = ["--from", FORMATS / "1-cut", "--dataset", EXAMPLE, "--out", tmp_path]
    train.main([*map(str, flags), "--device", "cpu"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "plm")
    assert tokenizer("What is")["input_ids"] == Run.open(tmp_path).load("icap").source(("What is",))


def test_a_run_that_read_true_and_false_as_words_goes_on_reading_them_so(tmp_path):
    flags = f"--dataset {FORMATS / '3-true-data'} --preset tiny --max-steps 1 --read-rows oracle"
    run = Run.open(go_on(tmp_path, "3-true", flags))
    assert "oracle" in run.trained and [e.answer for e in run.gold] == ["true", "false"]
    assert Run.open(variant(run.path, tmp_path / "variant", "--stage", "enhance")).gold == run.gold


def test_a_variant_of_an_older_run_keeps_its_typed_flags_and_gets_todays_defaults(tmp_path):
    settings = Run.open(variant(FORMATS / "4", tmp_path, "--stage", "enhance")).settings
    assert (settings.width, settings.max_steps, settings.copy_embeddings) == (8, 30, True)


@pytest.mark.parametrize("name", ["4", "5"])
def test_an_older_run_recalls_again_with_the_defaults_that_its_methods_had(tmp_path, name):
    old, run = (
        Run.open(FORMATS / name),
        Run.open(variant(FORMATS / name, tmp_path, "--stage", "recall", "read")),
    )
    assert run.settings == old.settings and run.made["icap"] == old.made["icap"]
    assert run.chains("icap", "test", run.gold) == old.chains("icap", "test", old.gold)


def test_a_run_that_began_before_the_search_keeps_its_decoding(tmp_path, monkeypatch):
    monkeypatch.setattr("settings.TINY", replace(TINY, beams=4))
    flags = "--max-examples 3 --max-steps 30 --method prompt --read-rows oracle --ignore-edits"
    assert Run.open(go_on(tmp_path, "5", flags)).settings.beams == 1
    assert (
        Run.open(variant(FORMATS / "5", tmp_path / "new", "--stage", "recall")).settings.beams == 4
    )


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 8}')
    assert "Upgrade" in refusal(evaluate.main, [str(tmp_path)])


def test_a_misspelt_key_of_the_record_is_refused(copied):
    path = copied / "run.json"
    path.write_text(path.read_text().replace('"trained"', '"traind"'))
    assert "is damaged" in refusal(evaluate.main, [str(copied)])
