"""No fault passes for a result: what distorts a score is said wherever the score is shown."""

import json

import pytest
from conftest import output, printed, refusal, smoke, variant, write_records

import evaluate
from icap.checkpoints import read_log
from icap.corpora import load_dataset
from icap.runs import Run


def everywhere(capsys, tmp_path, run, other):
    """All that shows the scores of `run`."""
    for flags in ([run], [other, run, "--compare"], [run, other, "--compare"]):
        yield output(capsys, *flags)
        yield output(capsys, *flags, "--json")
        for name in ("a.html", "a.csv", "a.svg"):
            output(capsys, *flags, "--report", tmp_path / name)
            yield (tmp_path / name).read_text("utf-8")
    yield output(capsys, run, "--errors")
    yield output(capsys, run, "--probe")


def test_a_valid_loss_that_is_not_finite_ends_the_command(finished, tmp_path):
    flags = ["--method", "icap", "--icap-lr", 1e30, "--max-steps", 1]
    message = refusal(variant, finished, tmp_path, *flags)
    assert "icap diverged" in message and "learning rate" in message and "32" not in message
    assert (
        "icap" not in Run.open(tmp_path).trained
        and "NaN" not in (tmp_path / "log.jsonl").read_text()
    )


def test_a_training_that_diverged_is_named_beside_the_scores(finished, tmp_path, capsys):
    flags = ["--method", "icap", "finetune", "--read-rows", "oracle", "--finetune-lr", 9]
    run = variant(finished, tmp_path / "run", *flags)
    assert "training of finetune diverged" in capsys.readouterr().out
    assert all("finetune diverged" in text for text in everywhere(capsys, tmp_path, run, finished))
    assert Run.open(finished).cautions() == []


@pytest.mark.parametrize(
    "losses, valid, diverged",
    [
        ([1.2, 135, 3], [], True),
        ([1.2], [135], True),
        ([1.2, 0.1], [float("nan")], True),  # An older format may hold this.
        ([1.2, 1.9, 0.1], [], False),
        ([0.008, 0.5], [1.2], False),  # A reader knows its training answers from the start.
        ([1.2, 0.1], [1, 9], False),  # This is overfitting.
    ],
)
def test_divergence_is_a_loss_far_above_the_first(copied, losses, valid, diverged):
    log = [{"training": "qa", "step": i, "loss": loss} for i, loss in enumerate(losses)]
    log += [log[-1] | {"step": 9 + i, "valid_loss": loss} for i, loss in enumerate(valid)]
    write_records(copied / "log.jsonl", log)
    assert len(read_log(copied)) == len(log) and bool(Run.open(copied).cautions()) == diverged


def dataset(folder, **splits):
    for split, rows in splits.items():
        records = [{"question": q, "answer": a, "facts": [["s", "r", a]]} for q, a in rows]
        write_records(folder / f"{split}.jsonl", records)
    return folder


def test_leaks_and_repeats_are_named_beside_the_scores(tmp_path, capsys):
    test = [("New?", "a"), ("old", "b"), ("new", "A"), ("New?", "c")]
    folder = dataset(tmp_path / "secret", train=[("Old?", "b")], valid=[("v", "d")], test=test)
    run = smoke(tmp_path / "run", "--dataset", folder, "--preset", "tiny", "--read-rows", "oracle")
    leak, repeat, contradiction = Run.open(run).cautions()
    assert "in training" in leak and "(1 in all; the first: test.jsonl, line 2)" in leak
    assert "(2 in all; the first: test.jsonl, line 3)" in repeat
    assert (
        "different answer" in contradiction
        and "1 in all; the first: test.jsonl, line 4" in contradiction
    )
    for text in everywhere(capsys, tmp_path, run, run):
        assert "also stand in training" in text and "repeat an earlier" in text
    file = ["--predictions", run / "predictions/icap.test.jsonl", "--dataset", folder]
    assert printed(capsys, *file)["cautions"] == [leak, repeat, contradiction]
    (folder / "train.jsonl").unlink()
    assert repeat in output(capsys, *file) and repeat in output(capsys, *file, "--errors")


def test_twins_are_shown_as_they_are_written_with_what_differs(tmp_path, capsys):
    dataset(
        tmp_path, train=[("a", "岬(北)"), ("b", "岬（北)")], valid=[("c", "x")], test=[("d", "x")]
    )
    load_dataset(tmp_path)
    said = capsys.readouterr().err
    assert "岬(北) and 岬（北)" in said and "\\uff08" in said


@pytest.mark.parametrize(
    "facts, warns",
    [
        (["a fern is a plant", "plants need shade", "shade is under trees"], False),
        (["蕨は植物だ", "植物は日陰を好む", "日陰は木の下だ"], False),
        (["fern", "is a kind of plant that needs", "shade"], True),
    ],
)
def test_three_sentences_are_not_taken_for_a_triple(tmp_path, capsys, facts, warns):
    for split in ("train", "valid", "test"):
        record = {"question": f"What does a fern need, {split}?", "answer": "shade", "facts": facts}
        (tmp_path / f"{split}.jsonl").write_text(json.dumps(record))
    load_dataset(tmp_path)
    assert ("inner brackets" in capsys.readouterr().err) == warns


def test_errors_count_the_chains_that_were_cut_short_and_blame_nothing(copied, capsys):
    run = Run.open(copied)
    (copied / "knowledge.json").write_text(json.dumps(dict.fromkeys(run.known(), True)))
    longer = sum(len(example.facts) > 1 for example in run.gold)
    for row in ("icap", "unprompted"):
        run.save_chains(
            row, "test", [e.question for e in run.gold], [e.facts[:1] for e in run.gold]
        )
        said = output(capsys, copied, "--errors", "--row", row)
        assert f"{longer} of the chains ended with fewer facts" in said and "prompts" not in said


@pytest.mark.parametrize("parts, evidence", [(1, 0), (2, 100), (3, 0)])
def test_a_lot_chain_has_evidence_only_if_it_has_two_parts(parts, evidence):
    facts = ("A wren is a bird.", "A bird has a tail.")
    example = evaluate.Example("A wren has a tail.", facts, "yes", hypernym="bird")
    assert evaluate.score([example], [[*facts, "More."][:parts]])["evi_r"] == evidence
