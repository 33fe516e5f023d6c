"""Variants of a run, paired comparisons, and edits to the source."""

import json
import random
import shutil

import pytest
from conftest import EXAMPLE, contents, output, refusal, smoke

import changes
import evaluate
import metrics
import train
from runs import Run


def variant(base, out, *flags):
    train.main(["--from", str(base), "--out", str(out), "--device", "cpu", *map(str, flags)])
    return out


@pytest.fixture
def trainings(monkeypatch):
    """The names of those that really run."""
    names, optimise = [], train.optimise
    monkeypatch.setattr(train, "optimise", lambda n, *rest: names.append(n) or optimise(n, *rest))
    return names


ICAP = ["icap", "reader-icap", "reader-icap-stopper"]


def test_a_variant_trains_only_what_changes_and_ends_like_a_run_of_its_own(
    finished, tmp_path, trainings
):
    flags = ["--icap-lengths", 2, 1, "--method", "icap", "prefix", "--reask"]
    ours = contents(variant(finished, tmp_path / "variant", *flags))
    assert trainings == [*ICAP, "reader-icap-reask"]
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


def test_an_edit_is_named_by_training_scoring_and_asking_and_a_variant_takes_it_up(
    finished, tmp_path, monkeypatch, capsys, trainings
):
    base = shutil.copytree(finished, tmp_path / "base")
    monkeypatch.setitem(changes.SOURCE, "prompter.py", "edited")
    for command in (
        lambda: smoke(base),
        lambda: evaluate.main([str(base)]),
        lambda: evaluate.main([str(base), "--ask", "Who"]),
        lambda: evaluate.load(base),
    ):
        command()
        said = capsys.readouterr().err
        assert "prompter.py changed since" in said and f"--from {base}" in said
    edited = variant(base, tmp_path / "edited", "--method", "icap")
    assert trainings == [*ICAP, "reader-unprompted"]
    (other,) = json.loads(output(capsys, base, edited, "--compare", "--json"))["others"]
    assert (other["changed"], other["code_changed"]) == ({}, ["prompter.py"])
    evaluate.main([str(edited)])
    assert "changed since" not in capsys.readouterr().err


def staged(finished, folder, right, **settings):
    """A copy in which iCAP recalls just these questions' chains, and the floor the first's."""
    run = Run.open(shutil.copytree(finished, folder))
    gold = run.gold()
    for row, own in (("icap", right), ("unprompted", [0])):
        chains = [e.facts if i in own else [] for i, e in enumerate(gold)]
        run.save_predictions(row, "test", [e.question for e in gold], chains)
    record = json.loads((folder / "run.json").read_text())
    record["settings"] |= settings
    (folder / "run.json").write_text(json.dumps(record))
    return folder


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
    assert "Evi.R* of icap by --stopper-weight" in page and "Training loss of icap" in page
    assert page.index("<title>28.6 ±") < page.index("<title>35.7 ±")  # in the flag's order


def test_compare_refuses_other_test_questions(finished, tmp_path):
    other = smoke(tmp_path, "--seed", 1, "--stage", "enhance")
    assert "--train-seed" in refusal(evaluate.main, [str(finished), str(other), "--compare"])


@pytest.mark.parametrize(
    "settings, warning",
    [({"train_seed": 1}, ""), ({"seed": 1}, ""), ({}, "twice"), ({"dropout": 0.5}, "--dropout")],
)
def test_averaging_warns_unless_only_a_seed_differs(finished, tmp_path, capsys, settings, warning):
    evaluate.main([str(finished), str(staged(finished, tmp_path / "a", [], **settings))])
    said = capsys.readouterr()
    assert "over 2 runs" in said.out and warning in said.err
    assert ("--compare" in said.err) == bool(warning)


@pytest.mark.parametrize("questions", [20, 100, 400])
@pytest.mark.parametrize(
    "chances", [(0.01, 0, 0), (0.05, 0.01, 0), (0.24, 0.01, 0), (0.3, 0.3, 0), (0.1, 0.05, 0.3)]
)
def test_a_paired_interval_holds_the_true_difference_nineteen_times_in_twenty(questions, chances):
    rng, weights = random.Random(0), [*chances, 1 - sum(chances)]
    truth, covered = 100 * (chances[0] - chances[1] + chances[2] / 2), 0
    for _ in range(1000):
        found = metrics.difference(rng.choices([1, -1, 0.5, 0], weights, k=questions))
        covered += found["low"] <= truth <= found["high"]
    assert 925 <= covered <= (1000 if questions * chances[0] < 15 else 975)
