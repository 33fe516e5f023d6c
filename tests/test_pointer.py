"""The pointer, and the extra questions that it and the oracle reader learn from."""

import json
from dataclasses import replace

import pytest
import torch
from conftest import EXAMPLE, cloze_of, contents, optimise, output, refusal, rows_of, smoke

import data
import evaluate
import train
from icap.corpora import load_dataset
from icap.extras.citing import citation_of
from icap.extras.pointer import Pointer, best_span, mention
from icap.tokenizer import Tokenizer
from settings import TINY, Recipe

CONTEXT = ("Who is Red Two (Film)?", "Al Bo is director of Red two (film)", "x is y of Cy")


@pytest.mark.parametrize(
    "name", ["words", pytest.param("distilbert/distilroberta-base", marks=pytest.mark.pretrained)]
)
@pytest.mark.parametrize(
    "subject, found",
    [("Red Two (Film)", "Red two (film)"), ("Al Bo (actor)", "Al Bo"), ("cy", "Cy")],
)
def test_a_subjects_label_is_its_last_mention_and_decodes_to_it(name, subject, found):
    tokenizer = Tokenizer.from_words(CONTEXT) if name == "words" else Tokenizer.load(name)
    span, ids = mention(tokenizer, subject, CONTEXT), tokenizer.join(CONTEXT)
    assert tokenizer.decode(ids[span[0] : span[1] + 1]) == found
    assert best_span(tokenizer, CONTEXT, *torch.eye(len(ids))[list(span)].tolist()) == found
    assert mention(tokenizer, "Nobody", CONTEXT) == (0, 0)


def test_the_pointer_learns_without_the_plm_and_shows_it_only_the_cloze(parts, world, monkeypatch):
    method, examples = Pointer(replace(parts, relations=world.relations)), world.splits["train"][:6]
    pairs, seen = data.step_pairs(examples), []
    monkeypatch.setattr(method.plm, "encode", None)
    optimise("pointer", method, Recipe(1e-2, 150, 32), pairs)
    monkeypatch.setattr(method.plm, "generate", lambda ids, *_: seen.extend(ids) or ids)
    said = method.say([pair.context for pair in pairs], 9)
    assert seen == [parts.tokenizer.join((cloze_of(t),)) for e in examples for t in e.triples]
    assert [stop > 0.5 for _, stop in said] == [pair.last for pair in pairs]


def test_asking_and_the_report_show_the_cloze(finished, capsys, tmp_path):
    assert "asked: <mask> is " in output(capsys, finished, "--ask", "Who is", "--row", "pointer")
    output(capsys, finished, "--report", tmp_path / "page.html", "--row", "pointer-stopper")
    assert "&lt;mask&gt; is " in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_free_form_facts_are_refused_with_the_reason(tmp_path):
    for split in data.SPLITS:
        row = {"question": split, "answer": "a", "facts": ["A sentence."]}
        (tmp_path / f"{split}.jsonl").write_text(json.dumps(row))
    flags = ["--dataset", tmp_path, "--preset", "tiny", "--method", "pointer"]
    assert "train.jsonl, line 1 has a free-form" in refusal(smoke, tmp_path / "run", *flags)


def test_extra_questions_share_no_fact_with_valid_or_test(shared):
    plain, dataset = (
        load_dataset("2wiki", shared / "data", 0, (200, 400, 1000), n) for n in (0, 9000)
    )
    held_out = {f for split in ("valid", "test") for e in dataset.splits[split] for f in e.facts}
    assert len(dataset.extra) == 9000 and replace(dataset, extra=[]) == plain
    assert not any(held_out & {*e.facts} for e in dataset.extra)
    assert not {*dataset.extra} & {*dataset.examples}


def test_extra_questions_teach_just_the_pointer_and_the_oracle(tmp_path, finished, capsys):
    flags = ["--method", "icap", "pointer", "--extra-questions", 20, "--read-rows", "pointer"]
    ours, theirs = contents(smoke(tmp_path, *flags)), contents(finished)
    trained = {name for name in ours if name.endswith(".safetensors")}
    same = {name for name in trained if ours[name] == theirs[name]}
    assert same == {"plm/model.safetensors", "weights/icap.safetensors"} and len(trained) == 5
    assert "had 20 extra questions" in capsys.readouterr().out
    assert {row for row, own in rows_of(tmp_path).items() if "em" in own} == {"pointer", "oracle"}
    assert evaluate.load(tmp_path, "icap").ask("Who").answer is None
    assert "predictions/icap.test.jsonl" in ours and "predictions/icap.train.jsonl" not in ours
    assert all("em" in own for own in rows_of(smoke(tmp_path, *flags[:-2])).values())


def test_extra_questions_have_the_valid_splits_mix_of_kinds(shared):
    dataset = load_dataset("2wiki", shared / "data", 0, (10, 400, 10), 1000)
    valid, extra = (
        sum(bool(citation_of(e)) for e in own) / len(own)
        for own in (dataset.splits["valid"], dataset.extra)
    )
    assert extra == pytest.approx(valid, abs=0.01) and extra > 0.3  # training has 0.17


def test_more_extra_questions_than_there_are_and_an_unknown_row_are_refused(tmp_path):
    flags = ["--dataset", EXAMPLE, "--preset", "tiny", "--extra-questions", 99]
    assert "is too many" in refusal(smoke, tmp_path, *flags)
    assert "has no icop" in refusal(smoke, tmp_path, "--read-rows", "icop")
    assert not (tmp_path / "run.json").exists()


def test_the_oracle_reads_the_gold_chains_of_the_extra_questions(parts, monkeypatch):
    dataset, seen = load_dataset("world", sizes=(4, 4, 4), extra=9), []
    monkeypatch.setattr(train, "optimise", lambda training, *_: seen.extend(training.pairs))
    gold = {name: [e.facts for e in split] for name, split in dataset.splits.items()}
    train.train_reader("oracle", replace(parts, settings=TINY), dataset, gold)
    assert seen[4:] == [data.Pair((e.question, *e.facts), e.answer) for e in dataset.extra]
    assert len(seen) == 4 + 9


def test_an_extra_question_that_would_leak_a_fact_is_not_used(tmp_path):
    def write(split, *facts):
        records = [
            {"question": split + f, "answer": "a", "facts": ["lone " + split + f, f]} for f in facts
        ]
        (tmp_path / f"{split}.jsonl").write_text("\n".join(map(json.dumps, records)))

    write("train", "a", "b", "c", "in valid", "in test")
    write("valid", "in valid")
    write("test", "in test")
    for seed in range(6):
        dataset = load_dataset(str(tmp_path), seed=seed, sizes=(1, 0, 0), extra=2)
        assert {example.facts[1] for example in dataset.extra} <= {"a", "b", "c"}
        assert not {*dataset.extra} & {*dataset.examples}
