"""A reader that says the deciding object before it chooses between two names."""

import json
from dataclasses import replace

import pytest
from conftest import output, smoke, text

import data
import evaluate
import train
from data import Dataset, Example, Triple
from icap.extras.citing import citation_of, cite
from icap.rows import Scope
from icap.tokenizer import Tokenizer
from model import Bart
from prompter import Method
from settings import Recipe, Settings

TRIPLES = (
    Triple("Red two", "director", "Frederick Bo"),
    Triple("Blue", "director", "Cy Dee"),
    Triple("Fred Bo", "birth", "1901"),
    Triple("Cy Dee", "birth", "1950"),
)


def choice(answer, triples=TRIPLES):
    return Example(
        f"{len(answer)} Red Two or Blue?", tuple(text(t) for t in triples), answer, triples
    )


@pytest.mark.parametrize(
    "answer, citation",
    [("Red Two", "1901"), ("Blue", "1950"), ("Cy Dee", ""), ("1950", ""), ("yes", "")],
)
def test_a_choice_cites_the_end_of_its_branch_and_other_answers_nothing(answer, citation):
    assert citation_of(choice(answer)) == citation


def test_a_branch_with_a_cycle_ends():
    cycle = (Triple("Blue", "r", "Al"), Triple("Al", "r", "Xu"), Triple("Xu", "r", "Al"))
    assert citation_of(choice("Blue", cycle)) == "Al"


@pytest.mark.parametrize("row", ["oracle", "icap", "qa"])
def test_every_rows_reader_learns_to_cite_and_only_its_answer_counts(parts, row):
    examples = [choice(answer) for answer in ("Red Two", "Blue", "yes", "Cy Dee; Blue")]
    dataset = Dataset(dict.fromkeys(data.SPLITS, examples), {}, 4)
    tokenizer, recipe = Tokenizer.from_words(dataset.texts), Recipe(1e-2, 60, 4)
    settings = Settings(cite=True, recipes=dict.fromkeys(["oracle", "reader", "qa"], recipe))
    plm = Bart(replace(parts.plm.config, vocabulary=tokenizer.size, init_std=0.06))
    parts = replace(parts, plm=plm, tokenizer=tokenizer, settings=settings)
    questions, chains = [e.question for e in examples], [[]] * 4
    reader = train.train_reader(row, parts, dataset, {"train": chains, "valid": chains})
    assert cite(reader, [(questions[1],)], 9) == [("1950", "Blue")]
    answers = evaluate.read_answers(reader, questions, chains, Scope.of(parts, dataset))
    assert answers == [example.answer for example in examples]


@pytest.mark.parametrize("cite", [True, False])
def test_asking_shows_the_citation_if_the_run_cites(tmp_path, capsys, monkeypatch, cite):
    smoke(tmp_path, "--cite" if cite else "--no-cite")
    monkeypatch.setattr(Method, "say", lambda _, contexts, limit: [("1950; Blue", 1.0)])
    reply = json.loads(output(capsys, tmp_path, "--ask", "Who", "--json"))
    expected = ("1950", "Blue") if cite else (None, "1950; Blue")
    assert (reply.get("citation"), reply["answer"]) == expected
    assert ("Citing: 1950\nAnswer: Blue" in output(capsys, tmp_path, "--ask", "Who")) == cite
