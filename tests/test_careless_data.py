"""Data that could silently give a wrong result gives the right one, or a message with the cause."""

import json

import pytest
from conftest import refusal, smoke

from data import Triple
from icap.corpora import load_dataset, parse_example
from icap.errors import UserError
from icap.tools.tables import read_triples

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
