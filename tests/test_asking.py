"""Asking a saved run new questions."""

import json

import pytest
import torch
from conftest import EXAMPLE, output, refusal, rows_of, smoke

import convert
import evaluate
from icap.corpora import load_dataset
from icap.errors import UserError
from icap.runs import Run
from icap.tokenizer import Tokenizer
from icap.tools.ask import Speller


@pytest.fixture(scope="module")
def ships(tmp_path_factory):
    flags = ["--dataset", EXAMPLE, "--preset", "tiny", "--max-examples", 99]
    return smoke(tmp_path_factory.mktemp("ships"), *flags)


def test_ask_shows_each_step_and_names_unknown_words(finished, capsys):
    text = output(capsys, finished, "--ask", "Who is the zebra?", "--row", "icap")
    assert "does not know the word zebra" in text and "\n  3. " in text and "Answer:" in text
    assert "too long" in refusal(evaluate.main, [str(finished), "--ask", "Who " * 600])
    assert "empty" in refusal(evaluate.main, [str(finished), "--ask", " "])


def test_asked_questions_can_be_scored_as_predictions(tmp_path, capsys):
    run = smoke(tmp_path / "run", "--dataset", EXAMPLE, "--preset", "tiny")
    questions = [example.question for example in Run.open(run).gold]
    (tmp_path / "q.txt").write_bytes("\r\n\r\n".join(questions).encode("utf-8-sig"))
    lines = output(capsys, run, "--ask-file", tmp_path / "q.txt", "--json")
    (tmp_path / "p.jsonl").write_text(lines)
    flags = ["--predictions", tmp_path / "p.jsonl", "--dataset", EXAMPLE, "--json"]
    assert json.loads(output(capsys, *flags)).items() <= rows_of(run)["icap-stopper"].items()
    step = json.loads(lines.split("\n")[0])["steps"][0]
    assert set(step) == {"fact", "taught", "stop"}
    (tmp_path / "q.txt").write_text("Who?\n" + "Who " * 600)
    assert "line 2" in refusal(evaluate.main, [str(run), "--ask-file", str(tmp_path / "q.txt")])


def test_only_a_fact_that_was_never_taught_is_marked(finished, monkeypatch):
    reasoner, taught = evaluate.load(finished, "icap"), Run.open(finished).gold[0].facts[0]
    said = iter([taught, "Nobody is father of Nobody", taught])
    monkeypatch.setattr(reasoner.method, "say", lambda *_: [(next(said), 0.0)])
    reply = reasoner.ask("Who")
    assert [step["taught"] for step in reply.steps] == [True, False, True]
    assert str(reply).count("(never taught)") == 1


def test_load_takes_a_string_and_asks_like_the_run_did(finished):
    stored = json.loads((finished / "predictions/prefix.test.jsonl").read_text().split("\n")[0])
    reply = evaluate.load(str(finished), "prefix", "cpu").ask(stored["question"])
    assert (reply.facts, reply.answer) == (stored["recalled"], stored["answer"])


def test_a_huge_question_is_refused_before_it_is_tokenised(finished, monkeypatch):
    monkeypatch.setattr(Tokenizer, "encode", None)
    assert "50,000 characters" in refusal(evaluate.main, [str(finished), "--ask", "a " * 10**6])


def test_a_list_of_questions_gives_a_list_of_replies(finished):
    reasoner, questions = evaluate.load(finished), ["Who", "Where was Acorn born?", "Who"]
    together, alone = reasoner.ask(questions), map(reasoner.ask, questions)
    for reply, expected in zip(together, alone, strict=True):
        assert (reply.question, reply.facts) == (expected.question, expected.facts)
    assert reasoner.ask([]) == []
    with pytest.raises(UserError, match="question 2: the question is empty"):
        reasoner.ask(["Who", " "])


def test_a_run_is_asked_in_the_dtype_that_it_was_trained_in(tmp_path, monkeypatch, capsys):
    run, seen = smoke(tmp_path, "--dtype", "bfloat16"), set()
    assert evaluate.load(run, device="cpu").machine.dtype == torch.bfloat16
    assert evaluate.load(run, device="cpu", dtype="float32").machine.dtype == torch.float32
    monkeypatch.setattr("model.fused_is_faster", lambda queries: seen.add(queries.dtype))
    output(capsys, run, "--ask", "Who", "--device", "cpu")
    assert seen == {torch.bfloat16}


@pytest.mark.parametrize(
    "typed",
    ["what is the captain of tern", "WHAT IS THE CAPTAIN OF TERN?", "What Is The captain Of Tern"],
)
def test_letter_case_and_a_missing_question_mark_make_no_difference(ships, monkeypatch, typed):
    reasoner, seen = evaluate.load(ships), []
    monkeypatch.setattr(reasoner.method, "say", lambda c, _: seen.extend(c) or [("Tern", 1.0)])
    reply = reasoner.ask(typed)
    assert seen[0] == ("What is the captain of Tern?",)
    assert (reply.question, reply.unknown) == (typed, [])
    assert "Read as: What is the captain of Tern?" in str(reply)
    assert reply.record()["read_as"] == "What is the captain of Tern?"


QUESTIONS = [
    "What is the code of Iceland?",
    "Is turkey a dish of Turkey?",
    "Name a river.",
    "1. Why?",
]
NAMES = ["IS", "Iceland", "turkey", "Turkey", "New York", "York", "Al Jr.", "Help!", "The Code"]


@pytest.mark.parametrize("whole_words", [True, False])
@pytest.mark.parametrize(
    "form",
    [
        "{}",
        "{}?",
        "{}??",
        "{} ?",
        "{}.",
        "{}?!",
        "{}？",
        '"{}?"',
        "“{}”?",
        "'{}'",
        "1. {}",
        "12) {}?",
    ]
    + ["- {}", "• {}?", '3. "{}??"', "Q: {}"],
)
def test_end_marks_quotes_and_list_markers_make_no_difference(whole_words, form):
    spell = Speller(QUESTIONS, NAMES, whole_words)
    for name in ("Iceland", "New York", "Al Jr.", "Help!", "turkey", "Turkey", "IS"):
        assert spell(form.format(f"What is the code of {name}")) == f"What is the code of {name}?"


@pytest.mark.parametrize("whole_words", [True, False])
def test_the_speller_mends_names_but_no_word_that_is_right(whole_words):
    spell = Speller(QUESTIONS, NAMES, whole_words)
    assert list(map(spell, QUESTIONS)) == QUESTIONS
    for marked in ('"New York"', "[New York]", "“new york”", "'New York'"):
        assert spell(f"What is the code of {marked}?") == "What is the code of New York?"
    assert spell("what is the code of new york") == "What is the code of New York?"


def test_no_question_of_the_dataset_is_changed(ships):
    questions = [example.question for example in load_dataset(EXAMPLE).examples]
    assert list(map(evaluate.load(ships).spell, questions)) == questions


@pytest.mark.parametrize(
    "question, fact, doubt",
    [
        ("What is the captain of Gannet?", "Barnacle Buoy is captain of Gannet", None),
        ("What is the captain of Nobody?", "Barnacle Buoy is captain of Gannet", "the word Nobody"),
        ("What is the captain of Gannet?", "Tern is captain of Tern", "Fact 1 was never taught"),
    ],
)
def test_a_doubtful_answer_says_so_on_its_line_and_in_json(
    ships, monkeypatch, question, fact, doubt
):
    reasoner = evaluate.load(ships, "icap")  # It goes on past the stopper, with an untaught fact.
    monkeypatch.setattr(reasoner.method, "say", lambda c, _: [("Tern" if c[0][1:] else fact, 1.0)])
    reply = reasoner.ask(question)
    last, record = str(reply).splitlines()[-1], reply.record()
    if doubt:
        assert last.startswith("Answer:") and doubt in last and doubt in record["doubts"][0]
    else:
        assert "Doubtful" not in last and "doubts" not in record


def test_control_characters_never_reach_the_terminal(tmp_path, capsys):
    (tmp_path / "t.csv").write_text(
        "".join(f"a\x1b[2J{i},r\x07,b\x9b{i}\n" for i in range(9)), "utf-8"
    )
    convert.main(["triples", str(tmp_path / "t.csv"), "--out", str(tmp_path / "data")])
    run = smoke(tmp_path / "run", "--dataset", tmp_path / "data", "--preset", "tiny")
    evaluate.main([str(run), "--ask", "Who\x1b[2J"])
    said = "".join(capsys.readouterr()) + refusal(evaluate.main, ["no\x1bwhere"])
    assert "a\\x1b[2J" in said and not {*"\x1b\x07\x9b"} & {*said}
