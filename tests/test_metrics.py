import gzip
import json
import random

import pytest
from conftest import EXAMPLE, output, printed, refusal, rows_of

import evaluate
import metrics
from corpora import load_split
from data import Example, Triple


@pytest.mark.parametrize("name", ["2wiki", "r4c", "lot"])
def test_scores_equal_those_of_the_authors_scripts(shared, capsys, name):
    path = shared / "scoring" / f"{name}-valid.jsonl"
    expected = json.loads((shared / "scoring" / "expected.json").read_text())[path.name]
    where = ["--dataset", name, "--split", "valid", "--data-dir", shared / "data"]
    assert printed(capsys, "--predictions", path, *where) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("split", ["valid", "test"])
def test_the_lot_rule_is_always_right_on_gold_chains(shared, split):
    for example in load_split("lot", split, shared / "data", 0):
        assert metrics.lot_rule(example.question, example.facts) == example.answer


def test_the_lot_rule_matches_not_as_a_word():
    assert metrics.lot_rule("", ["A knot is a tie.", "A tie has a notch."]) == "yes"
    assert metrics.lot_rule("a is the opposite of b", ["A a is a c.", "A c is not a b."]) == "yes"
    assert metrics.lot_rule("", ["A a is not a c.", "A c is a b."]) == ""
    assert metrics.lot_rule("", ["A a is a c."]) == ""


def test_2wiki_overlaps_as_little_as_the_paper_says(shared, capsys):
    counts = printed(capsys, "--overlap", "--dataset", "2wiki", "--data-dir", shared / "data")
    for split in ("valid", "test"):
        assert counts[split]["none"] > 0.7 * 6288 and 0 < counts[split]["all"] < 0.02 * 6288


def test_a_worked_score():
    triples = (Triple("a", "r", "Bo"), Triple("b", "r", "Bo"), Triple("c", "r", "New York"))
    example = Example("Is it New York?", ("", "", ""), "New York", triples)
    scores = metrics.score_one(example, {"recalled": ["a BOAT"], "answer": "york, York city."})
    assert scores == {"evi_r": 0.5, "evi_r_star": False, "ans_r": False, "em": False, "f1": 0.5}


def test_gold_scores_full_marks_and_more_output_never_lowers_recall(world):
    rng, facts = random.Random(0), list(world.clozes)
    for example in world.examples * 10:
        gold = metrics.score_one(example, {"recalled": example.facts, "answer": example.answer})
        assert set(gold.values()) == {1}
        recalled = rng.sample([*example.facts, *rng.sample(facts, 2)], 2)
        less = metrics.score_one(example, {"recalled": recalled})
        more = metrics.score_one(example, {"recalled": [*recalled, rng.choice(facts)]})
        assert all(0 <= less[metric] <= more[metric] <= 1 for metric in less)
        assert less["evi_r_star"] <= less["evi_r"]
        a, b = rng.sample(facts, 2)
        assert 0 < metrics.f1(a, b) == metrics.f1(b, a.upper()) <= 1


def test_the_interval_is_the_plus_four_interval():
    assert metrics.interval([0, 1] * 48) == pytest.approx(9.8)
    assert metrics.interval([1] * 96) == pytest.approx(196 * (0.98 * 0.02 / 100) ** 0.5)


def test_predictions_must_line_up_with_the_split(tmp_path):
    examples, path = load_split(str(EXAMPLE), "test", tmp_path, 0), tmp_path / "p.jsonl"
    lines = [json.dumps({"question": e.question, "recalled": []}) for e in examples]
    flags = ["--predictions", str(path), "--dataset", str(EXAMPLE)]
    path.write_text("\n".join(lines[1:]))
    assert f"for {len(examples)} questions" in refusal(evaluate.main, flags)
    path.write_text("\n".join(lines[::-1]))
    assert "line 1: the split's question" in refusal(evaluate.main, flags)


def test_unicode_form_and_spacing_do_not_change_a_score():
    triple = Triple("Red 2", "director", "Zoë Keel")
    example = Example("Who?", (triple.text,), "Zoë Keel", (triple,))
    untidy = "Zoe\u0308  Keel"
    scores = metrics.score_one(example, {"recalled": [f"{untidy} is it"], "answer": untidy})
    assert len(scores) == 6 and set(scores.values()) == {1}


def test_gzipped_predictions_of_a_slice_score_as_their_run_does(finished, tmp_path, capsys):
    packed = gzip.compress((finished / "predictions" / "icap.test.jsonl").read_bytes())
    (path := tmp_path / "icap.test.jsonl.gz").write_bytes(packed)
    flags = ["--predictions", path, "--dataset", "world", "--sizes", 7, 7, 7]
    assert printed(capsys, *flags) == rows_of(finished)["icap"]
    path.write_bytes(packed[:-20])
    assert "cut short" in refusal(printed, capsys, *flags)


def test_the_bounds_are_agresti_and_coulls_and_the_table_shows_them(finished, capsys):
    assert metrics.bounds([1] * 100) == pytest.approx([95.44, 100], abs=0.01)
    assert metrics.bounds([1] + [0] * 9) == pytest.approx([0, 42.92], abs=0.01)
    assert printed(capsys, finished)["bounds"]["icap"]["evi_r_star"] == metrics.bounds([0] * 7)
    assert " 0.0 (0.0-41.0) " in output(capsys, finished)
