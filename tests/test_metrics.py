import gzip
import json
import random

import pytest
from conftest import EXAMPLE, output, printed, refusal, rows_of, text

import evaluate
from data import Example, Triple
from icap.corpora import load_dataset, load_split
from icap.rows import bounds


@pytest.mark.parametrize("name", ["2wiki", "r4c", "lot"])
def test_scores_equal_those_of_the_authors_scripts(shared, capsys, name):
    path = shared / "scoring" / f"{name}-valid.jsonl"
    expected = json.loads((shared / "scoring" / "expected.json").read_text())[path.name]
    where = ["--dataset", name, "--split", "valid", "--data-dir", shared / "data"]
    found = printed(capsys, "--predictions", path, *where)
    assert bool(found.pop("cautions", None)) == (name == "lot")  # Only LoT repeats questions.
    assert 0 < found.pop("exact") < 100 and found == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("split", ["valid", "test"])
def test_the_lot_rule_is_always_right_on_gold_chains(shared, split):
    for example in load_split("lot", split, shared / "data", 0):
        assert evaluate.lot_rule(example.question, example.facts) == example.answer


def test_the_lot_rule_matches_not_as_a_word():
    assert evaluate.lot_rule("", ["A knot is a tie.", "A tie has a notch."]) == "yes"
    assert evaluate.lot_rule("a is the opposite of b", ["A a is a c.", "A c is not a b."]) == "yes"
    assert evaluate.lot_rule("", ["A a is not a c.", "A c is a b."]) == ""
    assert evaluate.lot_rule("", ["A a is a c."]) == ""


def test_2wiki_overlaps_as_little_as_the_paper_says(shared, capsys):
    counts = printed(capsys, "--overlap", "--dataset", "2wiki", "--data-dir", shared / "data")
    for split in ("valid", "test"):
        assert counts[split]["none"] > 0.7 * 6288 and 0 < counts[split]["all"] < 0.02 * 6288


def test_a_worked_score():
    triples = (Triple("a", "r", "Bo"), Triple("b", "r", "Bo"), Triple("c", "r", "New York"))
    example = Example("Is it New York?", ("", "", ""), "New York", triples)
    scores = evaluate.score_one(example, {"recalled": ["a BOAT"], "answer": "york, York city."})
    assert scores == {
        "evi_r": 0.5,
        "evi_r_star": False,
        "exact": False,
        "ans_r": False,
        "em": False,
        "f1": 0.5,
    }


def test_gold_scores_full_marks_and_more_output_never_lowers_recall(world):
    rng, facts = random.Random(0), list(world.clozes)
    for example in world.examples * 10:
        gold = evaluate.score_one(example, {"recalled": example.facts, "answer": example.answer})
        assert set(gold.values()) == {1}
        recalled = rng.sample([*example.facts, *rng.sample(facts, 2)], 2)
        less = evaluate.score_one(example, {"recalled": recalled})
        more = evaluate.score_one(example, {"recalled": [*recalled, rng.choice(facts)]})
        assert all(0 <= less[metric] <= more[metric] <= 1 for metric in less)
        assert less["evi_r_star"] <= less["evi_r"]
        a, b = rng.sample(facts, 2)
        assert 0 < evaluate.f1(a, b) == evaluate.f1(b, a.upper()) <= 1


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
    example = Example("Who?", (text(triple),), "Zoë Keel", (triple,))
    untidy = "Zoe\u0308  Keel"
    scores = evaluate.score_one(example, {"recalled": [f"{untidy} is it"], "answer": untidy})
    assert not scores.pop("exact") and len(scores) == 6 and set(scores.values()) == {1}


def test_gzipped_predictions_of_a_slice_score_as_their_run_does(finished, tmp_path, capsys):
    packed = gzip.compress((finished / "predictions" / "icap.test.jsonl").read_bytes())
    (path := tmp_path / "icap.test.jsonl.gz").write_bytes(packed)
    flags = ["--predictions", path, "--dataset", "world", "--sizes", 7, 7, 7]
    assert printed(capsys, *flags) == rows_of(finished)["icap"]
    path.write_bytes(packed[:-20])
    assert "cut short" in refusal(printed, capsys, *flags)


def test_the_bounds_are_agresti_and_coulls_and_the_table_shows_them(finished, capsys):
    assert bounds([1] * 100) == pytest.approx([95.44, 100], abs=0.01)
    assert bounds([1] + [0] * 9) == pytest.approx([0, 42.92], abs=0.01)
    assert printed(capsys, finished)["bounds"]["icap"]["evi_r_star"] == bounds([0] * 7)
    assert " 0.0 (0.0-41.0) " in output(capsys, finished)


def test_exact_wants_every_fact_word_for_word_in_any_order():
    triples = (Triple("Red 2", "director", "Dean"), Triple("Dean", "father", "Al"))
    example = Example("q", tuple(map(text, triples)), "Al", triples)
    first, second = example.facts
    for chain, exact in [([second, "x", first.upper()], 100), ([first, "Al is father of Bo"], 0)]:
        assert (
            evaluate.score([example], [chain]).items()
            >= {"evi_r_star": 100, "exact": exact}.items()
        )


@pytest.mark.parametrize(
    "pattern, flagged",
    [("{relation} of {subject} is {object}", False), ("{subject}, {relation}: {object}", True)],
)
def test_a_file_of_predictions_is_exact_in_its_own_wording(tmp_path, capsys, pattern, flagged):
    test = load_dataset(EXAMPLE, template=pattern).splits["test"]
    (tmp_path / "p").write_text(
        json.dumps([{"question": e.question, "recalled": e.facts} for e in test])
    )
    flags = [
        "--predictions",
        tmp_path / "p",
        "--dataset",
        EXAMPLE,
        *["--template", pattern] * flagged,
    ]
    assert printed(capsys, *flags)["exact"] == 100


def test_2wikis_official_predictions_are_named_as_another_layout(tmp_path):
    (tmp_path / "p").write_text('{"answer": {"1": "a"}, "sp": {}, "evidence": {}}')
    message = refusal(
        evaluate.main, ["--predictions", str(tmp_path / "p"), "--dataset", str(EXAMPLE)]
    )
    assert "has answer, sp, evidence, but" in message and "question, recalled" in message
