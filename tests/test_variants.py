"""Variants of a run, made with --from, and edits to the source."""

import json
import os
import shutil
from dataclasses import replace

import pytest
from conftest import EXAMPLE, contents, edit_source, output, printed, refusal, smoke, variant

import evaluate
from icap import source
from icap.runs import Run
from settings import TINY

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
    variant(base, "variant", "--oracle-lr", 0.5)
    shutil.rmtree(base)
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


def test_after_an_edit_a_variant_has_a_lasting_caution_and_only_the_terminal_a_diff(
    finished, tmp_path, monkeypatch, capsys, trainings
):
    edit_source(monkeypatch, "prompter.py")
    edited = variant(finished, tmp_path, "--method", "icap")
    assert trainings == [*ICAP, "reader-unprompted"]
    monkeypatch.undo()
    caution = "Trained under other code (prompter.py): enhance, oracle."
    assert printed(capsys, edited)["cautions"] == [caution]
    (other,) = printed(capsys, finished, edited, "--compare")["others"]
    assert (other["changed"], other["code_changed"]) == ({}, ["prompter.py"])
    assert "\n+EDITED = True\n" in output(capsys, finished, edited, "--compare")
    output(capsys, finished, edited, "--compare", "--report", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert caution in page and "EDITED" not in page


def test_a_model_that_runs_under_other_code_says_so_wherever_it_runs(
    finished, tmp_path, monkeypatch, capsys
):
    edit_source(monkeypatch, "model.py")
    caution = "Trained under other code (model.py)"
    for flags in (["--ask", "Who"], ["--ask", "Who", "--json"], ["--probe"], ["--probe", "--json"]):
        assert caution in output(capsys, finished, *flags)
    output(capsys, finished, "--report", tmp_path / "page.html")
    assert caution in (tmp_path / "page.html").read_text("utf-8")
    evaluate.load(finished).ask("Who")
    assert caution in capsys.readouterr().err and caution not in output(capsys, finished)


@pytest.mark.parametrize("way", ["--from", "--ignore-edits"])
def test_after_an_edit_knowledge_is_measured_again(copied, tmp_path, monkeypatch, way):
    (copied / "knowledge.json").write_text(
        json.dumps(dict.fromkeys(Run.open(copied).known(), True))
    )
    flags = ["--from", copied, "--out", tmp_path / "new"] if way == "--from" else [way]
    run = Run.open(smoke(copied, *flags, "--stage", "prompt") if way != "--from" else copied)
    assert all(run.known().values())
    edit_source(monkeypatch, "model.py")
    smoke(copied, *flags, "--stage", "prompt")
    assert not any(Run.open(tmp_path / "new" if way == "--from" else copied).known().values())


def test_an_edited_recipe_for_enhancement_is_refused(finished, tmp_path, monkeypatch):
    monkeypatch.setitem(TINY.recipes, "enhance", replace(TINY.recipes["enhance"], lr=0.5))
    assert "--enhance-lr was" in refusal(variant, finished, tmp_path)


def test_a_variant_has_the_flags_that_were_typed_and_todays_defaults(tmp_path, monkeypatch):
    stage = ["--stage", "enhance"]
    base = smoke(tmp_path / "base", "--icap-batch", 3, "--prefix-lr", 0.5, *stage)
    monkeypatch.setitem(TINY.recipes, "icap", replace(TINY.recipes["icap"], lr=0.25, batch=9))
    first = variant(base, tmp_path / "first", *stage)
    second = variant(first, tmp_path / "second", "--method", "icap", "prefix", *stage)
    recipes = Run.open(second).settings.recipes
    assert (recipes["icap"].lr, recipes["icap"].batch, recipes["prefix"].lr) == (0.25, 3, 0.5)


def test_a_folder_that_came_from_another_base_is_refused(finished, tmp_path):
    other = smoke(tmp_path / "other", "--train-seed", 1, "--stage", "enhance")
    out = variant(other, tmp_path / "out", "--stage", "enhance")
    flags = ["--train-seed", 1, "--stage", "enhance"]
    assert f"has other weights than {finished}" in refusal(variant, finished, out, *flags)


def test_a_variant_of_a_smoke_run_is_told_that_its_plm_knows_nothing(finished, tmp_path, capsys):
    variant(finished, tmp_path, "--max-steps", 0, "--stage", "enhance")
    assert "the PLM knows only 0.0%" in capsys.readouterr().err


def test_a_copy_that_was_cut_short_leaves_nothing_to_a_later_run(finished, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("icap.opening.read_log", lambda *_: os.stat("/dev/null/full"))
        refusal(variant, finished, tmp_path)
    assert (tmp_path / "knowledge.json").exists()
    flags = ["--dataset", EXAMPLE, "--preset", "tiny", "--stage", "enhance"]
    assert not Run.open(smoke(tmp_path, *flags)).known().keys() & Run.open(finished).known()
    assert not list(tmp_path.glob("weights/*"))


def test_without_the_prompt_stage_a_variant_copies_the_methods_too(finished, tmp_path, trainings):
    flags = ["--method", "icap", "--stage", "recall", "read", "--steps", 1]
    assert "--icap-lr was" in refusal(variant, finished, tmp_path, *flags, "--icap-lr", 1)
    run = Run.open(variant(finished, tmp_path, *flags, "--max-steps", 1))
    assert trainings == [*ICAP[1:], "reader-unprompted"] and "icap" in run.borrowed
    assert {len(chain) for chain in run.chains("icap", "test", run.gold)} == {1}


def test_a_copy_from_before_an_edit_is_not_pooled_with_a_training_after_it(
    finished, tmp_path, monkeypatch, capsys
):
    edit_source(monkeypatch, "prompter.py")
    flags = ["--method", "icap", "--read-rows", "oracle", "--train-seed"]
    trained = [variant(finished, tmp_path / f"trained{seed}", *flags, seed) for seed in (1, 2)]
    copy = variant(finished, tmp_path / "copy", *flags, 3, "--stage", "recall", "read")
    sides = json.loads(output(capsys, finished, *trained, copy, "--compare", "--json"))["others"]
    assert [side.get("pooled") for side in sides] == [list(map(str, trained)), None]
    assert "differ in prompter.py" in refusal(evaluate.main, [str(trained[0]), str(copy)])


def test_a_variant_that_failed_before_its_first_step_takes_the_mended_code(
    finished, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        edit_source(patch, "prompter.py", "misspelt")
        patch.setattr("prompter.ICap.prompt", lambda *_: misspelt)  # noqa: F821
        with pytest.raises(NameError):
            variant(finished, tmp_path, "--method", "icap", "--stopper-weight", 3)
    edit_source(monkeypatch, "prompter.py", "mended")
    run = Run.open(variant(finished, tmp_path, "--method", "icap", "--stage", "prompt"))
    assert json.loads((run.path / "source.json").read_bytes())["prompter.py"].endswith("mended\n")


@pytest.mark.parametrize(
    "text, same",
    [
        ('"""A title."""\ndef f(x):  # why\n    """What."""\n\n    return (x,\n  "#")\n', True),
        ('def f(x):\n    return x, "# "\n', False),
        ("def f(x):\n    return x, 0\n", False),
        ("def f(x:\n", False),
    ],
)
def test_comments_docstrings_and_layout_are_no_edit(text, same):
    assert (source.checksum(text) == source.checksum("def f(x):\n    return x, '#'")) == same


def test_a_checksum_is_the_same_under_every_python():
    assert (
        source.checksum("class A:\n    def f(self, x=None):\n        return f'{x!r:>3}', 0")
        == "f5030e32d431"
    )
