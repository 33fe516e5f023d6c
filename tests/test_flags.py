"""The flags give the settings, and limits are refused at once."""

import json
import re
import shutil
from dataclasses import replace

import pytest
from conftest import EXAMPLE, contents, output, parse_flags, refusal, smoke

import evaluate
import train
from icap.errors import UserError
from icap.runs import Run
from prompter import METHODS
from settings import TINY, preset


def warnings(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]


def test_a_recipe_follows_only_its_own_flags():
    recipes = parse_flags("--prefix-lr 0.5 --prefix-single-batch 5".split())[0].recipes
    assert recipes["prefix-single"] == replace(TINY.recipes["prefix"], batch=5)
    assert recipes["prefix"] == replace(TINY.recipes["prefix"], lr=0.5)


@pytest.mark.parametrize(
    "flags", ["--width " + "8" * 20, "--width 800000", "--layers 99999999", "--steps 1000000000"]
)
def test_an_absurd_size_is_refused_before_anything_is_written(tmp_path, capsys, flags):
    with pytest.raises(SystemExit) as stopped:
        train.main([*flags.split(), "--out", str(tmp_path / "run")])
    assert flags.split()[0] in capsys.readouterr().err + str(stopped.value.code)
    assert not (tmp_path / "run").exists()


def test_a_model_folder_may_be_spelt_another_way(tmp_path, finished):
    flags = ["--no-enhance", "--stage", "enhance", "--plm"]
    smoke(tmp_path, *flags, f"{finished}/plm/")
    smoke(tmp_path, *flags, f"{finished}/weights/../plm")
    shutil.copytree(finished / "plm", tmp_path / "another")
    assert "--plm was" in refusal(smoke, tmp_path, *flags, tmp_path / "another")


def test_any_flag_can_be_corrected_until_something_has_been_trained(tmp_path):
    corrected = tmp_path / "corrected"
    assert "has not trained" in refusal(smoke, corrected, "--width", 8, "--stage", "prompt")
    assert contents(smoke(corrected)) == contents(smoke(tmp_path / "straight"))


def test_a_dataset_may_be_named_in_any_letter_case(tmp_path):
    assert (
        Run.open(smoke(tmp_path, "--dataset", "World", "--stage", "enhance")).settings.dataset
        == "world"
    )


def test_a_run_is_not_scored_as_if_on_another_split(finished, capsys):
    with pytest.raises(SystemExit):
        evaluate.main([str(finished), "--split", "valid"])
    assert "--overlap --dataset [--split]" in capsys.readouterr().err


@pytest.mark.parametrize("preset", ["tiny", "small"])
def test_the_baselines_get_as_many_updates_as_icap(preset):
    recipes = parse_flags(["--preset", preset])[0].recipes
    assert (
        len({recipes[name].steps(4321) for name in ("icap", "prompt", "prefix", "finetune")}) == 1
    )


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
    smoke(tmp_path / "doubtful", *flags, tmp_path, "--steps", 1)
    brackets, leak, chosen_on, steps = warnings(capsys)
    assert "valid questions also stand in training" in chosen_on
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
    parser = train.build_parser()
    for flag in parser._option_string_actions:
        assert re.sub("^.*-(lr|epochs|min-steps|batch|lengths)$", r"--NAME-\1", flag) in whole


def test_a_methods_own_option_is_a_flag_like_any_other(tmp_path, monkeypatch, capsys, trainings):
    class Mine(METHODS["prompt"]):
        options = {"own_size": 2, "loud": False}

    monkeypatch.setitem(METHODS, "mine", Mine)
    base = smoke(tmp_path / "base", "--method", "icap", "mine", "--read-rows", "oracle", "--loud")
    assert [Run.open(base).load("mine").option(name) for name in Mine.options] == [2, True]
    changed = ["--method", "mine", "--loud", "--own-size", 3]
    assert "--own-size was 2 and is now 3" in refusal(smoke, base, *changed)
    trainings.clear()
    other = smoke(tmp_path / "other", "--from", base, "--own-size", 3, "--read-rows", "oracle")
    assert trainings == ["icap", "mine"]
    assert "--own-size 2 → 3" in output(capsys, base, other, "--compare")
    Mine.options = {"width": 3}
    assert "that name is taken" in refusal(smoke, tmp_path / "clash")


def test_plain_enhancement_of_a_pretrained_plm_has_a_lower_rate_of_its_own():
    def rate(flags):
        return parse_flags(f"--preset small {flags}".split())[0].recipes["enhance"].lr

    assert rate("--no-scatter") < rate("") and rate("--no-scatter --enhance-lr 1") == 1


def test_a_datasets_name_does_not_choose_its_enhancement():
    settings = [parse_flags(["--dataset", name])[0] for name in ("lot", "r4c", "2wiki", "mine")]
    assert len({(own.scatter, own.recipes["enhance"]) for own in settings}) == 1


def test_zero_turns_a_limit_off():
    settings, _ = parse_flags("--max-steps 0 --steps 0".split())
    assert (settings.max_steps, settings.steps) == (0, 0)


@pytest.mark.parametrize(
    "name", ["oracle", "reader", "qa", "finetune", "finetune-single", "pointer"]
)
def test_a_training_without_prompts_has_no_flag_for_their_number(name, capsys):
    with pytest.raises(SystemExit):
        parse_flags([f"--{name}-lengths", 1, 1])
    assert "unrecognized arguments" in capsys.readouterr().err


def test_a_misspelt_preset_or_choice_is_refused_from_python_too():
    with pytest.raises(UserError, match="no preset smal. Choose from: tiny, small"):
        preset("smal", "world")
    for choice in ({"mask": "objects"}, {"control": "random"}):
        with pytest.raises(UserError, match="must be one of"):
            replace(TINY, **choice)


def test_a_recipe_that_the_command_does_not_use_gets_a_warning(tmp_path, capsys):
    smoke(tmp_path, "--method", "prefix", "--single-pass", "--prefix-lr", 1, "--stage", "enhance")
    assert "warning: the recipe of prefix has no effect on prefix-single" in warnings(capsys)
