"""Data that could silently give a wrong result gives the right one, or a message with the cause."""

import json
from dataclasses import replace

import numpy as np
import pytest
from conftest import refusal, smoke

import data
import evaluate
from data import Triple
from icap.corpora import load_dataset, parse_example
from icap.errors import UserError
from icap.extras import swap_names
from icap.tools.tables import read_triples
from prompter import Method, build_parts
from settings import TINY, Recipe

BOOKS = [
    Triple("Amber Tide", "author", "Una O'Reed"),
    Triple("Una O'Reed", "birthplace", "Saltby"),
    Triple("Low Sun", "author", "Ivo Marsh-Lee"),
    Triple("Ivo Marsh-Lee", "birthplace", "Fenwick"),
]
LINES = [",".join(fact) for fact in BOOKS]


def table(tmp_path, *lines, **flags):
    (tmp_path / "t.csv").write_text("\n".join(lines), "utf-8")
    return read_triples(tmp_path / "t.csv", **flags)


@pytest.mark.parametrize(
    "heading, true, false",
    [
        ("label", "1", "-1"),
        ("gold", "1.0", "0.0"),
        ("holds", "Yes", "No"),
        ("note", "", "FALSE"),
        ("rank", "normal", "deprecated"),
        ("is_false", "", "x"),
        ("negated", "0", "1"),
    ],
)
def test_lines_that_a_column_marks_as_false_never_become_facts(tmp_path, heading, true, false):
    header, rows = f"subject,relation,object,{heading}", [f"{line},{true}" for line in LINES]
    if heading != "negated":
        assert table(tmp_path, header, *rows, columns="123") == BOOKS
    with pytest.raises(UserError, match="column 4 has .*, which may mark lines as false"):
        table(tmp_path, header, *rows, f"Low Sun,author,Nobody,{false}", columns="123")


def test_a_column_of_numbers_is_no_verdict(tmp_path):
    rows = [f"{line},{i}" for i, line in enumerate(LINES)]
    assert table(tmp_path, "subject,relation,object,id", *rows, columns="123") == BOOKS


@pytest.mark.parametrize("above", [1, 3])
def test_facts_above_a_header_are_not_dropped_as_titles(tmp_path, above):
    with pytest.raises(UserError, match="line [12] looks like a row"):
        table(tmp_path, *LINES[:above], "subject,relation,object", *LINES[above:])
    assert table(tmp_path, "Books, authors, towns", "subject,relation,object", *LINES) == BOOKS


@pytest.mark.parametrize("header", ["employee,boss,city", "Employee,Boss,City"])
def test_a_wide_tables_title_is_not_taken_for_its_header(tmp_path, header):
    rows = ["Ann,Bob,Rome", "Bob,Cy,Oslo", "Cy,Di,Pisa", "Di,Ann,Rome"]
    with pytest.raises(UserError, match="line 1 may be a title"):
        table(tmp_path, "Staff list,Acme,draft", header, *rows, wide="")
    clean = table(tmp_path, header, *rows, wide="")
    assert table(tmp_path, "Staff list,Acme,draft", header, *rows, wide="employee") == clean


def test_a_databases_null_is_no_name(tmp_path):
    nulls = [r"Low Sun,sequel,\N", r"\N,author,Una O'Reed"]
    assert table(tmp_path, "subject,relation,object", *LINES, *nulls) == BOOKS


def test_a_nul_byte_is_refused(tmp_path):
    with pytest.raises(UserError, match="has NUL bytes"):
        table(tmp_path, LINES[0], f"\0{LINES[1]}")


TWINS = ["Una O’Reed", "Una\u200b O'Reed", "Una O'Re\u00aded", "Un\u0430 O'Reed", "Ｕna O'Reed"]


@pytest.mark.parametrize("twin", TWINS)
def test_spellings_that_look_the_same_are_one_name(tmp_path, twin):
    lines = [LINES[0], f"{twin},birthplace,Saltby", *LINES[2:]]
    assert table(tmp_path, "subject,relation,object", *lines) == BOOKS


def folder_with(tmp_path, **splits):
    for split, rows in splits.items():
        records = [
            {"question": question, "facts": facts, "answer": "a"} for question, facts in rows
        ]
        (tmp_path / f"{split}.jsonl").write_text(json.dumps(records))
    return tmp_path


def test_a_dataset_drops_invisible_characters_and_warns_of_other_twins(tmp_path, capsys):
    facts = [[[name, "r", "o"]] for name in ("Una O'Reed", TWINS[1], TWINS[0])]
    folder_with(tmp_path, train=[("a", facts[0])], valid=[("b", facts[1])], test=[("c", facts[2])])
    assert load_dataset(tmp_path).names == ["Una O'Reed", "Una O’Reed", "o"]
    assert "Una O'Reed and Una O’Reed, which differ in" in capsys.readouterr().err


@pytest.mark.parametrize(
    "one, other, words",
    [
        ("train", "test", "test questions also stand in training"),
        ("valid", "test", "test questions also stand in training or valid"),
        ("train", "valid", "valid questions also stand in training"),
    ],
)
def test_a_held_out_question_in_another_split_is_counted(tmp_path, capsys, one, other, words):
    splits = {split: [(split, ["a b"])] for split in ("train", "valid", "test")}
    splits[one].append(("Who's there?", ["a b"]))
    splits[other].append(("who’s  there", ["a b"]))
    load_dataset(folder_with(tmp_path, **splits))
    (warning,) = capsys.readouterr().err.splitlines()
    assert words in warning and "(1 in all" in warning


@pytest.mark.parametrize(
    "text, answers",
    [
        ("['Rush Ford', \"O'Reed\"]", ["Rush Ford", "O'Reed"]),
        ("['Rush Ford' 'Rush']", ["Rush Ford", "Rush"]),
        ("[1954]", ["1954"]),
        ("[0, 1]", ["[0, 1]"]),
        ("[citation needed]", ["[citation needed]"]),
    ],
)
def test_a_list_that_was_saved_as_text_is_a_list(text, answers):
    example = parse_example({"question": "q", "facts": ["It is in [0, 1]."], "answer": text})
    assert [example.answer, *example.aliases] == answers


def test_a_template_whose_facts_cannot_be_parsed_back_is_refused(tmp_path):
    flags = ["--stage", "enhance", "--template"]
    assert "cannot be parsed back" in refusal(
        smoke, tmp_path, *flags, "{relation}: {subject} {object}"
    )
    smoke(tmp_path, *flags, "{relation}: {subject} -> {object}")


@pytest.mark.parametrize("save", [str, json.dumps, lambda chain: str(np.array(chain))])
def test_a_chain_that_was_saved_as_text_is_its_facts(save):
    record = {"question": "q", "answer": "a", "facts": list(map(tuple, BOOKS[:2]))}
    for chain in (record["facts"], ["A b, c.", "D [e]."]):
        example = parse_example(record | {"facts": chain})
        assert parse_example(record | {"facts": save(chain)}) == example


def test_recall_takes_as_many_steps_as_the_longest_chain_of_any_split(tmp_path):
    folder_with(
        tmp_path, train=[("a", ["a b"])], valid=[("b", ["a b"])], test=[("c", ["a b", "c d"])]
    )
    assert load_dataset(tmp_path).steps == 2


def test_a_fact_that_a_chain_lists_twice_is_taught_and_expected_once(capsys):
    example = parse_example({"question": "q", "answer": "a", "facts": ["a b", "c d", "a b", "c d"]})
    assert "lists a fact twice" in capsys.readouterr().err
    assert [pair[1:3] for pair in data.step_pairs([example])] == [("a b", False), ("c d", True)]
    assert data.single_pass_pairs([example])[0].target == "a b; c d"
    assert evaluate.score_one(example, {"recalled": ["a b", "c d"], "stopped": True})[
        "stop_accuracy"
    ]


def test_swapping_a_marked_name_writes_no_unknown_token(shared):
    dataset = load_dataset(shared / "cases" / "marked-name")
    method = Method(build_parts(dataset, replace(TINY, width=8)))
    pairs, _ = swap_names(method, data.step_pairs(dataset.examples), Recipe(1, 9, 8), dataset)
    assert {pair.context[0] for pair in pairs} > {example.question for example in dataset.examples}
    assert not any(method.tokenizer.unknown_words(" ".join(pair.context)) for pair in pairs)


@pytest.mark.parametrize(
    "content, is_text",
    [(b"PAR1\x15\x04\x00\xff", False), (b"PK\x03\x04\x00\xe9", False)]
    + [("é".encode(name), True) for name in ("utf-16", "latin-1")],
)
def test_only_a_text_file_is_told_to_be_saved_as_utf_8(tmp_path, content, is_text):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(UserError, match="as UTF-8" if is_text else "it is not text. Export"):
        read_triples(tmp_path / "file")
