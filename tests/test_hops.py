"""Training on shorter chains or fewer questions, and the scores by the length of the chain."""

import csv
from dataclasses import replace

import pytest
from conftest import SMOKE, output, parse_flags, printed, refusal, smoke, staged, variant

import data
import train
from icap.corpora import load_dataset
from icap.runs import Run
from prompter import build_parts
from settings import TINY


def test_a_larger_choice_of_questions_holds_each_smaller_one():
    world = load_dataset("world", sizes=(200, 30, 30))
    few, more = (data.for_training(world, replace(TINY, train_questions=n)) for n in (10, 50))
    assert set(few.splits["train"]) < set(more.splits["train"]) and len(few.splits["train"]) == 10
    assert few.splits["train"] != world.splits["train"][:10]
    assert (few.clozes, few.splits["test"], few.steps) == (world.clozes, world.splits["test"], 3)


def test_no_method_or_reader_sees_a_longer_chain_and_the_plm_is_reused(
    finished, tmp_path, monkeypatch
):
    seen, optimise = {}, train.optimise
    monkeypatch.setattr(train, "optimise", lambda t, *a: optimise(seen.setdefault(t.name, t), *a))
    flags = ["--method", "icap", "prefix-single", "qa", "--train-hops", 2, "--train-questions", 2]
    run = Run.open(variant(finished, tmp_path, *flags))
    assert run.borrowed == ["enhance"] and run.gold == Run.open(finished).gold
    assert {"icap", "oracle", "qa", "reader-icap"} <= seen.keys() and run.steps == 3
    hops = {e.question: len(e.facts) for e in load_dataset("world").examples}
    for training in seen.values():
        assert len({pair.context[0] for pair in training.pairs}) == 2 and training.valid
        assert {hops[pair.context[0]] for pair in [*training.pairs, *training.valid]} <= {1, 2}

    world = load_dataset("world", sizes=(7, 7, 7))
    settings, _ = parse_flags([*SMOKE, *flags])
    train.train_method("prompt", build_parts(world, settings), world)
    assert seen["prompt"].pairs == seen["icap"].pairs


def test_a_choice_that_the_data_cannot_give_is_refused_before_any_training(tmp_path):
    assert "there are 7" in refusal(smoke, tmp_path / "run", "--train-questions", 8)
    flags = ["--dataset", tmp_path, "--preset", "tiny", "--train-hops", 1]
    for split in data.SPLITS:
        (tmp_path / f"{split}.jsonl").write_text(
            '{"question": "q", "answer": "a", "facts": ["a b", "c d"]}'
        )
    assert "leaves no training question" in refusal(smoke, tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()
    (tmp_path / "train.jsonl").write_text('{"question": "r", "answer": "a", "facts": ["a b"]}')
    assert "reader-icap" in Run.open(smoke(tmp_path / "run", *flags)).trained  # with no valid chain


def test_a_comparison_says_when_the_numbers_of_updates_differ(finished, tmp_path, capsys):
    flags = ["--method", "icap", "--stage", "prompt", "recall", "--read-rows", "oracle"]
    short = variant(finished, tmp_path / "short", *flags, "--max-steps", 1)
    same = variant(finished, tmp_path / "same", *flags, "--train-questions", 3)
    assert "icap had 1 updates, and in the base 2" in output(capsys, finished, short, "--compare")
    found = printed(capsys, finished, short, same, "--compare")["others"]
    assert [other["updates"] for other in found] == [{"icap": [2, 1]}, {}]
    output(capsys, finished, same, "--compare", "--report", tmp_path / "curve.svg")
    figure = (tmp_path / "curve.svg").read_text("utf-8")
    assert figure.index("--train-questions 3: icap<") < figure.index("--train-questions 0: icap<")


@pytest.fixture
def by_length(finished, tmp_path):
    """Two runs. One recalls just the chains of one fact, and the other all of the longer ones."""
    hops = [len(example.facts) for example in Run.open(finished).gold]
    short, long = (
        [i for i, n in enumerate(hops) if (n == 1) == is_one] for is_one in (True, False)
    )
    runs = (
        staged(finished, tmp_path / "a", short),
        staged(finished, tmp_path / "b", long, train_seed=1),
    )
    return *runs, hops


def as_a_file(run):
    path = run / "predictions/icap.test.jsonl"
    return ["--predictions", path, "--dataset", "world", "--sizes", 0, 0, 7]


def exact(by_hops):
    return {length: scores["exact"] for length, scores in by_hops.items()}


def test_by_hops_splits_a_run_a_mean_a_comparison_and_a_file(by_length, capsys):
    short, long, hops = by_length
    right = {str(n): 100 * (n == 1) for n in hops}
    of_run = printed(capsys, short, "--by-hops")["by_hops"]["icap"]
    assert exact(of_run) == right and of_run["2"]["n"] == hops.count(2)
    assert "by_hops" not in printed(capsys, short)
    assert exact(printed(capsys, short, long, "--by-hops")["by_hops"]["icap"]) == dict.fromkeys(
        right, 50
    )

    compared = printed(capsys, short, long, "--compare", "--by-hops")
    assert compared["by_hops"]["icap"] == of_run
    assert exact(compared["others"][0]["by_hops"]["icap"]) == {n: 100 - right[n] for n in right}
    lines = output(capsys, short, long, "--compare", "--by-hops").replace(" ", "")
    assert (
        "|icap,1hop|exact|100.0|0.0|-100.0|" in lines
        and "|icap,2hops|exact|0.0|100.0|+100.0|" in lines
    )

    file = as_a_file(short)
    assert printed(capsys, *file, "--by-hops")["by_hops"] == {"predictions": of_run}
    for flags in ([short], file):
        assert f"2 hops ({hops.count(2)})" in output(capsys, *flags, "--by-hops")


def test_by_hops_gives_a_table_a_column_and_a_figure_a_panel_for_each_length(
    by_length, capsys, tmp_path
):
    short, long, hops = by_length
    file = as_a_file(short)
    for flags, column in [
        ([short], "score"),
        (file, "score"),
        ([short, long, "--compare"], "base"),
    ]:
        output(capsys, *flags, "--by-hops", "--report", tmp_path / "a.csv")
        lines = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
        ours = [x for x in lines if x["metric"] == "exact" and x["row"] in ("icap", "predictions")]
        assert {int(x["hops"]): float(x[column]) for x in ours} == {n: 100 * (n == 1) for n in hops}
        output(capsys, *flags, "--by-hops", "--report", tmp_path / "a.svg")
        assert ", 2 hops<" in (tmp_path / "a.svg").read_text("utf-8")
