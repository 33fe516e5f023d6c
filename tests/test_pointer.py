"""The pointer."""

import json
from dataclasses import replace

import pytest
import torch
from conftest import cloze_of, optimise, output, refusal, rows_of, smoke

import data
import evaluate
from icap.pointer import Pointer, best_span, mention
from icap.pretrained import model_folder
from icap.runs import Run
from icap.tokenizer import Tokenizer
from settings import Recipe

CONTEXT = ("Who is Red Two (Film)?", "Al Bo is director of Red two (film)", "x is y of Cy")


@pytest.mark.parametrize(
    "name", ["words", pytest.param("distilbert/distilroberta-base", marks=pytest.mark.pretrained)]
)
@pytest.mark.parametrize(
    "subject, found",
    [("Red Two (Film)", "Red two (film)"), ("Al Bo (actor)", "Al Bo"), ("cy", "Cy")],
)
def test_a_subjects_label_is_its_last_mention_and_decodes_to_it(name, subject, found):
    tokenizer = (
        Tokenizer.from_words(CONTEXT) if name == "words" else Tokenizer.load(model_folder(name))
    )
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


def test_asking_shows_the_cloze(finished, capsys):
    assert "asked: <mask> is " in output(capsys, finished, "--ask", "Who is", "--row", "pointer")


def test_free_form_facts_are_refused_with_the_reason(tmp_path):
    for split in data.SPLITS:
        row = {"question": split, "answer": "a", "facts": ["A sentence."]}
        (tmp_path / f"{split}.jsonl").write_text(json.dumps(row))
    flags = ["--dataset", tmp_path, "--preset", "tiny", "--method", "pointer"]
    assert "train.jsonl, line 1 has a sentence" in refusal(smoke, tmp_path / "run", *flags)


def test_only_the_named_rows_get_a_reader_and_more_can_follow(tmp_path):
    assert "has no icop" in refusal(smoke, tmp_path, "--read-rows", "icop")
    smoke(tmp_path, "--method", "icap", "pointer", "--read-rows", "pointer")
    assert {row for row, own in rows_of(tmp_path).items() if "em" in own} == {"pointer", "oracle"}
    assert evaluate.load(tmp_path, "icap").ask("Who").answer is None
    assert not Run.open(tmp_path).has_chains("icap", "train")
    smoke(tmp_path, "--method", "icap", "pointer")
    assert all("em" in own for own in rows_of(tmp_path).values())
