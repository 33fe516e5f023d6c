"""Variants of a run, made with --from, and edits to the source."""

import json
import shutil

import pytest
from conftest import EXAMPLE, contents, output, refusal, smoke

import evaluate
import train
from icap import corpora
from icap.runs import changes
from icap.runs.folder import Run


def variant(base, out, *flags):
    train.main(["--from", str(base), "--out", str(out), "--device", "cpu", *map(str, flags)])
    return out


ICAP = ["icap", "reader-icap", "reader-icap-stopper"]


def test_a_variant_copies_the_plm_and_the_oracle_and_ends_like_a_run_of_its_own(
    finished, tmp_path, trainings
):
    flags = ["--icap-lengths", 2, 1, "--method", "icap"]
    ours = contents(variant(finished, tmp_path / "variant", *flags))
    assert trainings == [*ICAP, "reader-unprompted"]
    theirs = contents(smoke(tmp_path / "whole", *flags))
    assert ours.keys() == theirs.keys()
    assert {name for name in ours if ours[name] != theirs[name]} == {"run.json", "log.jsonl"}


def test_a_variant_has_its_bases_methods_and_outlives_it(tmp_path, trainings, monkeypatch):
    monkeypatch.chdir(EXAMPLE.parent)
    base = smoke(
        tmp_path / "base", "--dataset", "example", "--preset", "tiny", "--method", "prefix"
    )
    monkeypatch.chdir(tmp_path)
    trainings.clear()
    variant(base, "variant", "--oracle-lr", 0.5, "--stage", "recall")
    shutil.rmtree(base)
    variant(base, "variant", "--oracle-lr", 0.5)
    assert trainings == ["oracle", "reader-prefix", "reader-unprompted"]
    assert evaluate.load("variant").ask("Who").answer is not None


@pytest.mark.parametrize("flag", ["--seed 1", "--mask all", "--enhance-lr 1", "--sizes 3 3 3"])
def test_a_flag_that_would_change_the_plm_or_the_data_is_refused_by_name(finished, tmp_path, flag):
    assert f"{flag.split()[0]} was" in refusal(variant, finished, tmp_path / "run", *flag.split())
    assert not (tmp_path / "run").exists()


def test_another_training_seed_keeps_the_data_the_plm_and_the_oracle(finished, tmp_path):
    ours = contents(variant(finished, tmp_path, "--train-seed", 1, "--method", "icap"))
    theirs = contents(finished)
    for name in ("test.jsonl", "plm/model.safetensors", "weights/oracle.safetensors"):
        assert ours[name] == theirs[name]
    assert ours["weights/icap.safetensors"] != theirs["weights/icap.safetensors"]


def test_an_edit_is_named_by_scoring_and_asking_and_a_comparison_says_what_came_before_it(
    finished, tmp_path, monkeypatch, capsys, trainings
):
    monkeypatch.setitem(changes.SOURCE, "prompter.py", "prompter.py edited")
    for command in (lambda: evaluate.main([str(finished)]), lambda: evaluate.load(finished)):
        command()
        assert "prompter.py changed since" in capsys.readouterr().err
    edited = variant(finished, tmp_path, "--method", "icap")
    assert trainings == [*ICAP, "reader-unprompted"]
    (other,) = json.loads(output(capsys, finished, edited, "--compare", "--json"))["others"]
    assert (other["changed"], other["code_changed"]) == ({}, ["prompter.py"])
    said = output(capsys, finished, edited, "--compare")
    assert "enhance was copied from before the edit to prompter.py" in said
    evaluate.main([str(edited)])
    assert "changed since" not in capsys.readouterr().err


def test_a_plm_from_before_an_edit_to_enhancement_is_not_borrowed(finished, tmp_path, monkeypatch):
    assert changes.ENHANCING in changes.SOURCE
    monkeypatch.setitem(changes.SOURCE, changes.ENHANCING, f"{changes.ENHANCING} edited")
    assert "before the edit to icap/extras/enhancing.py" in refusal(
        variant, finished, tmp_path / "run"
    )
    assert not (tmp_path / "run").exists()


def test_without_the_prompt_stage_a_variant_copies_the_methods_too(finished, tmp_path, trainings):
    flags = ["--method", "icap", "--stage", "recall", "read", "--steps", 1]
    assert "--icap-lr was" in refusal(variant, finished, tmp_path, *flags, "--icap-lr", 1)
    run = Run.open(variant(finished, tmp_path, *flags, "--max-steps", 1))
    assert trainings == [*ICAP[1:], "reader-unprompted"] and "icap" in run.borrowed
    assert {len(chain) for chain in run.chains("icap", "test", run.gold)} == {1}


def test_a_variant_that_cites_does_not_borrow_readers_that_do_not(finished, tmp_path, trainings):
    variant(finished, tmp_path, "--cite", "--method", "icap")
    assert trainings == ["icap", "oracle", *ICAP[1:], "reader-unprompted"]


def test_changed_extra_questions_are_refused_on_resuming_and_not_borrowed(
    tmp_path, trainings, monkeypatch
):
    flags = ["--extra-questions", 3, "--method", "icap", "pointer", "--read-rows", "oracle"]
    base, drawn = smoke(tmp_path / "base", *flags), corpora._extra_questions
    monkeypatch.setattr(corpora, "_extra_questions", lambda *args: drawn(*args)[1:])
    assert "the extra data has changed" in refusal(smoke, base, *flags)
    trainings.clear()
    variant(base, tmp_path / "other", *flags)
    assert trainings == ["icap", "pointer", "oracle"]
