"""`--errors` counts why chains fail, and stop accuracy counts only chains that were stopped."""

import json

import pytest
from conftest import ROOT, output, printed, results

import evaluate
from data import Example, Template, Triple
from icap.runs import Run
from icap.tools import failures
from prompter import Chain

TRIPLES = (Triple("Red 2", "director", "Al"), Triple("Al", "father", "Bo"))
GOLD = Example("q", tuple(map(Template().text, TRIPLES)), "Bo", TRIPLES)


def counted(example, chain):
    return failures.count([example], [{"recalled": chain}], Template(), {})


@pytest.mark.parametrize(
    "second, cause",
    [
        ("Cy is director of Al", "relation"),
        ("no fact at all", "relation"),
        ("Cy is father of Di", "subject"),
        ("Cy is father of AL", "object"),
    ],
)
def test_a_miss_has_the_cause_of_its_first_missing_fact(second, cause):
    counts = counted(GOLD, [GOLD.facts[0], second])
    assert (
        counts["failed"]
        == counts["by_hop"]["2"][cause]
        == counts["by_relation"]["father"][cause]
        == 1
    )


def test_a_chain_with_all_its_evidence_is_no_miss_and_a_sentence_has_no_parts():
    assert counted(GOLD, ["x", *GOLD.facts[::-1]])["failed"] == 0
    counts = counted(Example("q", ("A b.", "C d."), "d"), ["a b.", "C d. And more."])
    assert counts["by_hop"] == {"2": {"sentence": 1}}


def test_a_runs_errors_are_those_of_its_file_and_of_its_page(finished, capsys, tmp_path):
    of_run = printed(capsys, finished, "--errors", "--row", "icap")
    path = finished / "predictions" / "icap.test.jsonl"
    of_file = printed(
        capsys, "--predictions", path, "--dataset", "world", "--sizes", 0, 0, 7, "--errors"
    )
    assert of_file.items() <= of_run.items() and of_run["failed"] == of_run["not_known"] == 7
    for key in ("by_hop", "by_relation"):
        assert sum(sum(counts.values()) for counts in of_run[key].values()) == 7
    sentence = output(capsys, finished, "--errors").splitlines()[0].partition(" In ")[0]
    output(capsys, finished, "--report", tmp_path / "page.html")
    assert sentence in (tmp_path / "page.html").read_text("utf-8")


def test_stored_chains_are_counted_by_their_causes(shared, capsys):
    flags = [
        "--dataset",
        "2wiki",
        "--data-dir",
        shared / "data",
        "--sizes",
        200,
        40,
        100,
        "--errors",
    ]
    paths = sorted(ROOT.glob("tests/chains/icap.seed*"))
    seeds = [printed(capsys, "--predictions", p, "--seed", i, *flags) for i, p in enumerate(paths)]
    totals = {cause: sum(seed["causes"][cause] for seed in seeds) for cause in seeds[0]["causes"]}
    assert totals == {"relation": 28, "subject": 16, "object": 4}


@pytest.mark.parametrize("fires, accuracy", [(True, 100), (False, 0)])
def test_a_stopper_that_never_fires_gets_no_credit(copied, fires, accuracy):
    run = Run.open(copied)
    stops = [[0.25] * (len(e.facts) - 1) + [0.75 if fires else 0.25] for e in run.gold]
    chains = [Chain(list(e.facts), own).stopped() for e, own in zip(run.gold, stops, strict=True)]
    run.save_chains("icap-stopper", "test", [e.question for e in run.gold], chains)
    assert results(run)["rows"]["icap-stopper"]["stop_accuracy"] == accuracy


def test_a_metric_that_a_user_adds_gets_a_column(finished, monkeypatch, capsys):
    def score_one(example, prediction, usual=evaluate.score_one):
        return usual(example, prediction) | {"brevity": 1 / len(example.facts)}

    monkeypatch.setattr(evaluate, "score_one", score_one)
    assert output(capsys, finished).splitlines()[0].endswith(" brevity |")


def test_the_stoppers_probabilities_are_stored_beside_the_answers(finished):
    for row, has_stops in [("icap", True), ("icap-stopper", True), ("prefix", False)]:
        first = json.loads(Run.open(finished).predictions_path(row).read_text().splitlines()[0])
        assert "answer" in first and ("stopped" in first) == (row == "icap-stopper")
        assert len(first.get("stops", [])) == (len(first["recalled"]) if has_stops else 0)
        assert all(0 < stop < 1 for stop in first.get("stops", []))
