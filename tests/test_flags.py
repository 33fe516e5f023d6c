"""A flag takes effect, or the command says that it has none. Limits are refused at once."""

import json
import re
import shutil

import interface
import pytest
from conftest import EXAMPLE, contents, output, refusal, smoke

import train
from changes import differing
from flags import command_of, parse_evaluate_flags, parse_flags
from prompter import METHODS
from runs import Run


def warnings(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]


def idle(capsys):
    return {line.split()[1] for line in warnings(capsys) if "has no effect" in line}


def test_a_single_pass_takes_its_methods_flags_and_then_its_own():
    flags = "--method prefix --single-pass --prefix-lr 0.5 --prefix-batch 3 --prefix-single-batch 5"
    recipe = parse_flags(flags.split())[0].recipes["prefix-single"]
    assert (recipe.lr, recipe.batch) == (0.5, 5)


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--method prefix --single-pass --prefix-lr 0.5 --dropout 0.1 --steps 3", ""),
        ("--freeze-prompter --icap-epochs 1 --reader-lr 0.1 --train-seed 3 --swap-names", ""),
        ("--random-prompter --data-dir elsewhere", "--random-prompter --data-dir"),
        ("--prefix-lr 0.5 --scatter-epochs 2", "--prefix-lr --scatter-epochs"),
        ("--method prefix --stopper-weight 0 --icap-lr 1", "--stopper-weight --icap-lr"),
        ("--no-enhance --mask all --no-filler --enhance-lr 1", "--mask --no-filler --enhance-lr"),
        ("--no-filler --enhance-lengths 0 4", "--enhance-lengths"),
        ("--read-rows qa icap", "--read-rows"),
        ("--method qa --single-pass", "--single-pass"),
    ],
)
def test_training_names_just_the_flags_that_do_nothing(tmp_path, capsys, flags, expected):
    smoke(tmp_path, *flags.split(), "--stage", "enhance")
    assert idle(capsys) == set(expected.split())


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("RUN --split valid --seed 1 --dtype float16", "--split --seed --dtype"),
        ("RUN --ask Who --dtype float16", ""),
        ("--overlap --dataset lot --split valid --seed 1 --data-dir x", "--split --seed"),
        ("--predictions p --dataset world --split valid --seed 1 --data-dir x", "--data-dir"),
    ],
)
def test_evaluating_names_just_the_flags_that_do_nothing(capsys, flags, expected):
    parse_evaluate_flags(flags.split())
    assert idle(capsys) == set(expected.split())


@pytest.mark.parametrize(
    "flags", ["--width " + "8" * 20, "--width 800000", "--layers 99999999", "--steps 1000000000"]
)
def test_an_absurd_size_is_refused_before_anything_is_written(tmp_path, capsys, flags):
    with pytest.raises(SystemExit) as stopped:
        train.main([*flags.split(), "--out", str(tmp_path / "run")])
    assert flags.split()[0] in capsys.readouterr().err + str(stopped.value.code)
    assert not (tmp_path / "run").exists()


def test_a_dataset_may_be_named_in_any_letter_case():
    assert parse_flags(["--dataset", "2Wiki"])[0] == parse_flags(["--dataset", "2wiki"])[0]


def test_a_model_folder_may_be_spelt_another_way(tmp_path, finished):
    flags = ["--no-enhance", "--stage", "enhance", "--plm"]
    smoke(tmp_path, *flags, f"{finished}/plm/")
    smoke(tmp_path, *flags, f"{finished}/weights/../plm")
    shutil.copytree(finished / "plm", tmp_path / "another")
    assert "--plm was" in refusal(smoke, tmp_path, *flags, tmp_path / "another")


def test_a_flag_can_be_corrected_until_something_that_depends_on_it_has_been_trained(tmp_path):
    corrected, wrong = tmp_path / "corrected", ["--projection-std", 9, "--steps", 1]
    assert "has not trained" in refusal(smoke, corrected, "--width", 8, "--stage", "prompt")
    smoke(corrected, *wrong, "--stage", "enhance")
    assert contents(smoke(corrected)) == contents(smoke(tmp_path / "straight"))
    assert "--steps was 0" in refusal(smoke, corrected, "--steps", 1)


def test_a_borrowed_plm_that_knows_little_or_lacks_the_words_is_not_passed_over(
    tmp_path, finished, capsys
):
    flags = ["--plm", finished / "plm", "--no-enhance", "--stage", "enhance"]
    smoke(tmp_path / "a", *flags)
    assert any("knows only 0.0% of the facts" in line for line in warnings(capsys))
    message = refusal(smoke, tmp_path / "b", *flags, "--dataset", EXAMPLE, "--preset", "tiny")
    assert "words as <unk>: " in message and "Kittiwake" in message


def test_doubtful_data_gets_a_warning_and_clean_data_none(tmp_path, capsys):
    flags = ["--preset", "tiny", "--control", "random-model", "--stage", "enhance", "--dataset"]
    smoke(tmp_path / "clean", *flags, EXAMPLE, "--max-examples", 99)
    assert warnings(capsys) == []
    row = {"question": "Who?", "answer": "Windy", "facts": [["Tern", "captain", "Windy"]]}
    for split, facts in {
        "train": row["facts"],
        "valid": row["facts"],
        "test": row["facts"][0],
    }.items():
        (tmp_path / f"{split}.jsonl").write_text(json.dumps(row | {"facts": facts}))
    smoke(tmp_path / "doubtful", *flags, tmp_path)
    brackets, leak, steps = warnings(capsys)
    assert "test.jsonl, line 1" in brackets and "inner brackets" in brackets
    assert "also stand in training" in leak and "longer than the 1 facts" in steps


def test_help_fits_one_screen_and_help_all_has_the_rest(capsys, monkeypatch):
    def shown(flag):
        with pytest.raises(SystemExit, match="0"):
            train.main([flag])
        return capsys.readouterr().out

    monkeypatch.setenv("COLUMNS", "80")
    short, whole = shown("--help"), shown("--help-all")
    assert len(short.splitlines()) <= 50 and short.count("python train.py") == 3
    assert "--from" in short and "--clip-apart" not in short
    for flag in {entry.split()[0] for entry in interface.flags("train")}:
        assert re.sub("^.*-(lr|epochs|min-steps|batch|lengths)$", r"--NAME-\1", flag) in whole


def test_a_methods_own_option_is_a_flag_like_any_other(tmp_path, monkeypatch, capsys, trainings):
    class Mine(METHODS["prompt"]):
        options = {"own_size": 2, "loud": False}

    monkeypatch.setitem(METHODS, "mine", Mine)
    base = smoke(tmp_path / "base", "--method", "icap", "mine", "--read-rows", "oracle", "--loud")
    assert [Run.open(base).load("mine").option(name) for name in Mine.options] == [2, True]
    assert "--loud" in command_of(Run.open(base)) and "--own-size" not in command_of(Run.open(base))
    changed = ["--method", "mine", "--loud", "--own-size", 3]
    assert "--own-size was 2 and is now 3" in refusal(smoke, base, *changed)
    trainings.clear()
    other = smoke(tmp_path / "other", "--from", base, "--own-size", 3, "--read-rows", "oracle")
    assert trainings == ["mine"] and not idle(capsys)
    assert "--own-size 2 → 3" in output(capsys, base, other, "--compare")
    smoke(tmp_path / "idle", "--own-size", 3, "--stage", "enhance")
    assert idle(capsys) == {"--own-size"}
    Mine.options = {"width": 3}
    assert "that name is taken" in refusal(smoke, tmp_path / "clash")


def test_respelling_plain_sentences_and_unknown_extra_words_get_a_warning(tmp_path, capsys):
    for split in ("train", "valid", "test"):
        rows = [
            {"question": f"{split}{i}", "answer": "a", "facts": [f"{split}{i} b"]} for i in "123"
        ]
        (tmp_path / f"{split}.jsonl").write_text(json.dumps(rows))
    flags = "--preset tiny --sizes 1 0 0 --extra-questions 2 --respell --stage enhance".split()
    smoke(tmp_path / "run", "--dataset", tmp_path, *flags)
    said = capsys.readouterr().err
    assert "--respell has no effect" in said and "2 of the 2 extra questions have words" in said


def test_without_its_shortcuts_the_pointer_preset_stands_for_eight_flags():
    flags = "--dataset 2wiki --no-scatter --respell --method pointer --extra-questions 1500"
    flags += " --enhance-epochs 8 --oracle-epochs 1 --read-rows pointer-stopper"
    long, theirs = parse_flags(flags.split())
    short, ours = parse_flags("--dataset 2wiki --preset pointer --no-quick-enhance".split())
    assert (ours.method, ours.read_rows) == (theirs.method, theirs.read_rows)
    assert set(differing(long, short)) == {"preset", "enhance-min-steps", "oracle-min-steps"}
    for name, pairs in (("enhance", 853), ("oracle", 1700)):  # The minimums are for small tables.
        assert long.recipes[name].steps(pairs) == short.recipes[name].steps(pairs)
    assert parse_flags(["--dataset", str(EXAMPLE), "--preset", "pointer"])[0].extra_questions == 0
