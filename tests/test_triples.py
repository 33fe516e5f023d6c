"""A user's table of facts."""

import csv
import io
import random
from itertools import pairwise
from pathlib import Path

import pytest
from conftest import EXAMPLE, refusal

import convert
from corpora import load_dataset
from data import Triple
from errors import UserError
from triples import dataset_rows, read_triples

FACTS = [
    Triple("Tern", "captain", 'Windy "Gale" Halyard'),
    Triple("Skua, the Elder", "captain", "Zoë; Keel"),
    Triple("Zoë; Keel", "born", "3.10"),
    Triple("007", "captain", "NA"),
]


def converted(table, out, *flags):
    convert.main(["triples", str(table), "--out", str(out), *map(str, flags)])
    return load_dataset(str(out), Path())


def test_a_table_as_spreadsheets_save_it_gives_the_same_facts(tmp_path):
    rng, path = random.Random(0), tmp_path / "facts.csv"
    for _ in range(300):
        rows = [list(fact) for fact in (*FACTS, FACTS[0])]
        rows[1][1] = rng.choice(["captain", "Captain"])
        if rng.random() < 0.7:
            case, order = rng.choice([str.upper, str.title, " {} ".format]), rng.sample(range(4), 4)
            rows = [[*row, "a note"] for row in [list(map(case, Triple._fields)), *rows]]
            rows = [[row[i] for i in order] for row in rows]
        rows = rng.choice([[], [["Ships, 1890"]], [["Ships", "", ""], []]]) + rows
        rows.insert(rng.randrange(len(rows)), rng.choice([[], ["", "", ""]]))
        text, quoting = io.StringIO(), rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        options = {"delimiter": rng.choice(",;\t"), "lineterminator": rng.choice(["\n", "\r\n"])}
        csv.writer(text, quoting=quoting, **options).writerows(rows)
        path.write_bytes(text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig"])))
        assert read_triples(path) == FACTS, text.getvalue()


@pytest.mark.parametrize(
    "text, cause",
    [
        ("a,r,b\nc,r,d,e\n", "line 2: more than three columns"),
        ("subject,relation,object\na,r,b, Jr.\n", "line 2 has more cells"),
        ("subject,relation,object\na,r,b\nc,r\n", "line 3: the object is empty"),
        ('subject,relation,object\na,r,"b\nc,r,d\n', "quote"),
        ("a,r,b;r;c\n", "either of two separators"),
        ("a r b\n", "no rows of three columns"),
        ("".join(f"a{i},b{i},r\n" for i in range(30)), "does not look like relations"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_triples(tmp_path / "t.csv")


def random_facts(rng, count, names):
    """With cycles, loops, and relations of several objects."""
    drawn = (
        Triple(f"n{rng.randrange(names)}", rng.choice("abcd"), f"n{rng.randrange(names)}")
        for _ in range(count)
    )
    return list(dict.fromkeys(drawn))


@pytest.mark.parametrize("count", [8, 40, 150, 400])
def test_questions_are_true_walks_and_none_is_in_two_splits(count, capsys):
    facts = random_facts(random.Random(count), count, count // 2)
    splits = dataset_rows(facts, 3, 0)
    held_out = "only held-out facts" in capsys.readouterr().err
    questions = {split: {row["question"] for row in rows} for split, rows in splits.items()}
    used = {split: {f for row in rows for f in row["facts"]} for split, rows in splits.items()}
    assert sum(map(len, questions.values())) == len(set().union(*questions.values()))
    assert set().union(*used.values()) == set(facts)
    assert held_out == (count == 400) == (not used["train"] & (used["valid"] | used["test"]))
    for row in splits["test"]:
        chain, ends = row["facts"], {row["facts"][0].subject}
        assert all(a.object == b.subject for a, b in pairwise(chain)) and len(chain) <= 3
        for step in chain:
            ends = {f.object for f in facts if f.subject in ends and f.relation == step.relation}
        answers = row["answer"] if isinstance(row["answer"], list) else [row["answer"]]
        assert set(answers) == ends and answers[0] == chain[-1].object
    assert splits == dataset_rows(facts, 3, 0) != dataset_rows(facts, 3, 1)


def test_a_table_with_a_billion_walks_gives_a_bounded_dataset(capsys):
    into = [Triple(f"n{i}", "member", f"hub{i % 2}") for i in range(4000)]
    out = [Triple(f"hub{i % 2}", f"r{i}", f"n{i}") for i in range(12000)]
    splits = dataset_rows(into + out, 4, 0)
    assert len(splits["train"]) == 10_000 and len(splits["test"]) == 400
    assert max(len(row["facts"]) for row in splits["train"]) == 4
    assert "facts are in no question" in capsys.readouterr().err


def test_the_example_table_converts_and_too_small_a_one_is_refused(tmp_path):
    assert converted(EXAMPLE / "facts.csv", tmp_path / "a", "--hops", 2).steps == 2
    (tmp_path / "t.csv").write_text("a,r,b\n")
    assert "too few questions" in refusal(converted, tmp_path / "t.csv", tmp_path / "b")


def test_the_seed_draws_the_questions(tmp_path):
    first, again, other = (
        converted(EXAMPLE / "facts.csv", tmp_path / str(i), "--seed", seed)
        for i, seed in enumerate((1, 1, 2))
    )
    assert first == again != other
