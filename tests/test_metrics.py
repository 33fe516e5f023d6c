import gzip
import json
import random
import re

import pytest
from conftest import EXAMPLE, ROOT, refusal, rows_of

import evaluate
import metrics
from corpora import load_split
from data import Example, Triple
from results import COLUMNS


def printed(capsys, *flags):
    evaluate.main([*map(str, flags), "--json"])
    return json.loads(capsys.readouterr().out)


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


@pytest.mark.parametrize("row", ["pointer", "pointer-stopper", "oracle", "unprompted"])
def test_the_stored_predictions_give_the_documented_figures(shared, capsys, row):
    flags = ["--dataset", "2wiki", "--data-dir", shared / "data", "--sizes", 100, 200, 1000]
    path = ROOT / "docs" / "predictions" / f"{row}.test.jsonl.gz"
    scores = printed(capsys, "--predictions", path, *flags)
    page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    cells = re.search(rf"\| {row} +\|.*", page)[0].split("|")[3:-1]
    shown = {m: cell.split()[0] for m, cell in zip(COLUMNS, cells, strict=True) if cell.strip()}
    assert len(shown) >= 2 and shown == {m: f"{scores[m]:.1f}" for m in shown}


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_each_seeds_stored_predictions_give_its_documented_recall(shared, capsys, seed):
    flags = ["--dataset", "2wiki", "--data-dir", shared / "data", "--sizes", 200, 40, 100]
    page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    shown = re.findall(r"\| `(\w+)` \| (\d+) \| (\d+) \| (\d+) \|", page)
    assert len(shown) == 6
    for row, *by_seed in shown:
        path = ROOT / "docs" / "predictions" / f"seed{seed}" / f"{row}.test.jsonl.gz"
        scores = printed(capsys, "--predictions", path, "--seed", seed, *flags)
        assert scores["evi_r_star"] == int(by_seed[seed]), row


def test_lots_stored_predictions_give_the_documented_figures(shared, capsys):
    flags = ["--dataset", "lot", "--data-dir", shared / "data", "--sizes", 2000, 100, 300]
    page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    shown = re.findall(r"\| `(lot-\w+)` \| `(\w+)` \|(.*)", page)
    assert len(shown) == 6
    for run, row, cells in shown:
        path = ROOT / "docs" / "predictions" / run / f"{row}.test.jsonl.gz"
        scores = printed(capsys, "--predictions", path, *flags)
        figures = [f"{scores[metric]:.1f}" for metric in ("evi_r", "evi_r_star", "em")]
        assert re.findall(r"(\S+) ±", cells) == figures, path
