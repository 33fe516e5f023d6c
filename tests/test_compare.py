"""Means over runs, and paired differences between rows and between runs."""

import json
import random
import shutil
import statistics

import pytest
from conftest import EXAMPLE, output, refusal, smoke, staged, variant

import evaluate
from icap.runs import Run
from icap.tools.compare import difference


def test_against_pairs_each_row_with_one_question_by_question(finished, tmp_path, capsys):
    run = staged(finished, tmp_path / "a", [1, 2, 3])
    result = json.loads(output(capsys, run, "--against", "unprompted", "--json"))
    found = result["against"]["icap"]["evi_r_star"]
    assert (found["wins"], found["losses"], found["difference"]) == (3, 1, pytest.approx(200 / 7))
    assert "unprompted" not in result["against"] and "rows" in result
    assert "+28.6" in output(capsys, run, "--against", "unprompted")
    assert "Choose from" in refusal(evaluate.main, [str(run), "--against", "nothing"])


def test_compare_heads_each_run_with_what_differs_and_pools_seeds(finished, tmp_path, capsys):
    base = staged(finished, tmp_path / "base", [0, 1])
    first = staged(finished, tmp_path / "a", [1, 2, 3], stopper_weight=0.5)
    second = staged(finished, tmp_path / "b", [1, 2], stopper_weight=0.5, train_seed=1)
    (alone,) = json.loads(output(capsys, base, first, "--compare", "--json"))["others"]
    assert alone["changed"] == {"--stopper-weight": [0.1, 0.5]} and alone["path"] == str(first)
    assert alone["rows"]["icap"]["evi_r_star"]["difference"] == pytest.approx(100 / 7)
    (pooled,) = json.loads(output(capsys, base, first, second, "--compare", "--json"))["others"]
    found = pooled["rows"]["icap"]["evi_r_star"]
    assert (found["wins"], found["losses"], found["difference"]) == (2, 1, pytest.approx(50 / 7))
    assert "by seed: 28.6 in the base, 42.9, 28.6 here" in output(
        capsys, base, first, second, "--compare"
    )
    output(capsys, first, base, second, "--compare", "--report", tmp_path / "sweep.html")
    page = (tmp_path / "sweep.html").read_text(encoding="utf-8")
    assert all(f">{text}<" in page for text in ("--stopper-weight 0.5: icap", "Training loss"))
    assert page.index(">28.6</text>") < page.index(">35.7</text>")  # in the flag's order


def test_compare_refuses_other_test_questions(finished, tmp_path):
    other = smoke(tmp_path, "--seed", 1, "--stage", "enhance")
    assert "--train-seed" in refusal(evaluate.main, [str(finished), str(other), "--compare"])


@pytest.mark.parametrize("settings", [{"train_seed": 1}, {"seed": 1}, {}])
def test_runs_that_differ_only_in_a_seed_are_averaged(finished, tmp_path, capsys, settings):
    evaluate.main([str(finished), str(staged(finished, tmp_path / "a", [], **settings))])
    assert "over 2 runs" in capsys.readouterr().out


def test_runs_that_differ_in_a_setting_are_not_averaged(finished, tmp_path):
    other = staged(finished, tmp_path / "a", [], dropout=0.5)
    assert "differ in --dropout. Only" in refusal(evaluate.main, [str(finished), str(other)])


@pytest.mark.parametrize("questions", [20, 100, 400])
@pytest.mark.parametrize(
    "chances", [(0.01, 0, 0), (0.05, 0.01, 0), (0.24, 0.01, 0), (0.3, 0.3, 0), (0.1, 0.05, 0.3)]
)
def test_a_paired_interval_holds_the_true_difference_nineteen_times_in_twenty(questions, chances):
    rng, weights = random.Random(0), [*chances, 1 - sum(chances)]
    truth, covered = 100 * (chances[0] - chances[1] + chances[2] / 2), 0
    for _ in range(1000):
        found = difference(rng.choices([1, -1, 0.5, 0], weights, k=questions))
        covered += found["low"] <= truth <= found["high"]
    assert 925 <= covered <= (1000 if questions * chances[0] < 15 else 975)


def test_several_runs_give_a_mean_and_a_spread(finished, copied, capsys):
    run = Run.open(copied)
    perfect = [{"question": e.question, "recalled": e.facts} for e in run.gold]
    run.predictions_path("icap").write_text("\n".join(map(json.dumps, perfect)))
    first = json.loads(output(capsys, finished, "--json"))["rows"]["icap"]["evi_r"]
    both = json.loads(output(capsys, finished, copied, "--json"))
    assert first < 100 and both["rows"]["icap"]["evi_r"] == pytest.approx((first + 100) / 2)
    assert both["std"]["icap"]["evi_r"] == pytest.approx(statistics.stdev([first, 100]))
    assert "standard deviation over 2 runs" in output(capsys, finished, copied)


def test_compare_does_not_pool_an_edited_run_with_an_unedited_one(finished, tmp_path, capsys):
    base = staged(finished, tmp_path / "base", [0])
    repeat = staged(finished, tmp_path / "repeat", [0], train_seed=1)
    edited = Run.open(staged(finished, tmp_path / "edited", [0], train_seed=2))
    edited.source["prompter.py"] = "x"
    edited.save_record()
    found = json.loads(output(capsys, base, repeat, edited.path, "--compare", "--json"))
    assert found["pooled"] == [str(base), str(repeat)]
    assert [other["code_changed"] for other in found["others"]] == [["prompter.py"]]


def test_a_method_that_the_base_lacks_is_compared_with_icap_and_drawn(tmp_path, capsys):
    base = staged(smoke(tmp_path / "trained"), tmp_path / "base", [0, 1, 2])
    mine = smoke(tmp_path / "mine", "--from", base, "--method", "pointer", "--train-seed", 1)
    (other,) = json.loads(output(capsys, base, mine, "--compare", "--json"))["others"]
    assert other["rows"]["pointer - icap"]["evi_r_star"]["difference"] == pytest.approx(-300 / 7)
    assert "pointer-stopper - icap-stopper" in other["rows"]
    text = output(capsys, base, mine, "--compare")
    assert "--method icap → pointer" in text and "-42.9" in text and "Left out" not in text
    for flags in ([], ["--row", "pointer"]):
        output(capsys, base, mine, "--compare", "--report", tmp_path / "page.html", *flags)
        page = (tmp_path / "page.html").read_text(encoding="utf-8")
        assert all(f">{text}<" in page for text in ("base: icap", "mine: pointer", "42.9"))


def test_seeds_pool_on_the_rows_that_they_share(finished, tmp_path, capsys):
    base = staged(finished, tmp_path / "base", [0])
    repeat = staged(finished, tmp_path / "repeat", [0, 1], train_seed=1)
    (repeat / "predictions" / "prefix.test.jsonl").unlink()
    other = staged(finished, tmp_path / "other", [], stopper_weight=0.5)
    said = output(capsys, base, repeat, other, "--compare")
    assert f"Base: {base} + {repeat}" in said and "by seed: 14.3, 28.6 in the base" in said
    assert "prefix," not in said and "prefix-single" in said


def test_copies_of_one_trained_method_count_as_one_seed(finished, tmp_path, capsys):
    flags = ["--method", "icap", "--read-rows", "oracle", "--train-seed"]
    copy = variant(finished, tmp_path / "copy", *flags, 1, "--stage", "recall", "read")
    retrained = variant(finished, tmp_path / "retrained", *flags, 2)
    averaged = json.loads(output(capsys, finished, copy, retrained, "--json"))
    assert (averaged["trainings"]["icap"], averaged["trainings"]["oracle"]) == (2, 1)
    other = staged(finished, tmp_path / "other", [0], stopper_weight=0.5)
    said = output(capsys, finished, copy, other, "--compare")
    assert "by seed: 0.0 in the base," in said


def test_other_training_data_and_another_dtype_are_named_and_never_pooled(tmp_path, capsys):
    folder = shutil.copytree(EXAMPLE, tmp_path / "mine")
    flags = ["--dataset", folder, "--preset", "tiny", "--max-examples", 99, "--read-rows", "oracle"]
    base = smoke(tmp_path / "base", *flags)
    half = smoke(tmp_path / "half", *flags, "--train-seed", 1, "--dtype", "bfloat16")
    (folder / "train.jsonl").write_text((folder / "train.jsonl").read_text().partition("\n")[2])
    fewer = smoke(tmp_path / "fewer", *flags, "--train-seed", 2)
    for other, what in ((half, "--dtype"), (fewer, "train data")):
        (found,) = json.loads(output(capsys, base, other, "--compare", "--json"))["others"]
        assert set(found["changed"]) == {what, "--train-seed"} and found["other_plm"]
        assert f"differ in {what}." in refusal(evaluate.main, [str(base), str(other)])


def test_runs_with_different_plms_are_never_the_same(finished, copied, tmp_path, capsys):
    assert ": the same" in output(capsys, finished, copied, "--compare")
    other = smoke(tmp_path / "other", "--no-filler", "--stage", "enhance")
    shutil.copy(other / "plm" / "model.safetensors", copied / "plm")
    said = output(capsys, finished, copied, "--compare")
    assert ": another PLM" in said and "the same" not in said.lower()


def test_a_row_that_only_lacks_answers_counts_as_equal(finished, copied, capsys):
    run = Run.open(copied)
    run.save_chains(
        "icap", "test", [e.question for e in run.gold], run.chains("icap", "test", run.gold)
    )
    assert "| icap " not in output(capsys, finished, copied, "--compare")


def test_a_figure_shows_each_methods_plain_row_and_its_valid_loss(finished, tmp_path, capsys):
    base = staged(finished, tmp_path / "base", [0])
    moved = staged(finished, tmp_path / "a", [1], stopper_weight=0.5)
    stopped = Run.open(staged(finished, tmp_path / "b", [0], stopper_weight=0.7))
    gold = stopped.gold
    stopped.save_chains("icap-stopper", "test", [e.question for e in gold], [e.facts for e in gold])
    output(capsys, base, moved, stopped.path, "--compare", "--report", tmp_path / "a.svg")
    figure = (tmp_path / "a.svg").read_text("utf-8")
    assert ">Valid loss<" in figure and "icap-stopper" not in figure
