"""A user's table of facts."""

import csv
import io
import random
from collections import Counter
from itertools import pairwise, permutations
from pathlib import Path

import pytest
from conftest import EXAMPLE, refusal

import convert
from data import Template, Triple
from icap.corpora import load_dataset
from icap.errors import UserError
from icap.tools.tables import read_triples
from icap.tools.triples import dataset_rows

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
            case, order = rng.choice([str.upper, str.title, " {} ".format]), rng.sample(range(3), 3)
            rows = [[row[i] for i in order] for row in [list(map(case, Triple._fields)), *rows]]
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
        ("a,r,b\nc,r,d,e\n", "line 1 has: a, r, b. Pass --columns"),
        ("subject,relation,object\na,r,b, Jr.\n", "--columns"),
        ("subject,relation,object\na,r,b\n,r,c\n", "line 3: a cell is empty"),
        ('subject,relation,object\na,r,"b\nc,r,d\n', "quote"),
        ('subject,relation,object\na,r,"b\nc,r,d"\n', "holds whole rows"),
        ("Town,Area,Rank\nA,x,1\nB,x,Rank\nC,x,3\nD,y,4\nE,y,5\n", "--wide"),
        ("a,r,b;r;c\n", "--separator"),
        ("a r b\n", "too few columns"),
        ("".join(f"a{i},b{i},r\n" for i in range(30)), "--columns"),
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
    assert len(splits["train"]) == 10_000 and 0 < len(splits["test"]) <= 400
    assert max(len(row["facts"]) for row in splits["train"]) > 1
    assert "facts are in no question" in capsys.readouterr().err


def test_the_example_table_converts_and_too_small_a_one_is_refused(tmp_path):
    assert converted(EXAMPLE / "facts.csv", tmp_path / "a", "--hops", 2).steps == 2
    (tmp_path / "t.csv").write_text("s,r,o\na,r,b\n")
    assert "too few questions" in refusal(converted, tmp_path / "t.csv", tmp_path / "b")


def test_the_seed_draws_the_questions(tmp_path):
    first, again, other = (
        converted(EXAMPLE / "facts.csv", tmp_path / str(i), "--seed", seed)
        for i, seed in enumerate((1, 1, 2))
    )
    assert first == again != other


SHIPS = [
    Triple("Tern", "captain", "Windy Halyard"),
    Triple("Skua", "captain", "Salty Bowline"),
    Triple("Tern", "rig", "ketch"),
    Triple("Skua", "rig", "yawl"),
]


def written(tmp_path, header, line, name="t.csv"):
    """A table of SHIPS, with a line such as "{s},{r},{o}" for each fact."""
    lines = [line.format(s=s, r=r, o=o, n=n) for n, (s, r, o) in enumerate(SHIPS, 1)]
    (tmp_path / name).write_text("\n".join([header, *lines]), encoding="utf-8")
    return tmp_path / name


@pytest.mark.parametrize(
    "header, line",
    [
        ("Entity,Property,Value", "{s},{r},{o}"),
        ("source,relation,target", "{s},{r},{o}"),
        ("", "{s}|{r}|{o}"),
        ("| subject | relation | object |\n|---|---|---|", "| {s} | {r} | {o} |"),
        ("subject,relation,object", '"{s}", "{r}", "{o}"'),
        ("subject,relation,object", "{s},{r},{o}\n\ufeffSubject,Relation,Object"),
        ("subject,relation,object", "tail,head,predicate\n{o},{s},{r}"),
        ("subject,relation,object", "{s},{r},{o}\n{s},owner,"),
    ],
)
def test_a_long_table_with_one_reading_needs_no_flag(tmp_path, capsys, header, line):
    assert read_triples(written(tmp_path, header, line)) == SHIPS
    assert ("no object" in capsys.readouterr().err) == ("owner" in line)


@pytest.mark.parametrize(
    "header, line, columns",
    [
        ("subject,subjectLabel,predicate,object", "id{n},{s},{r},{o}", "subjectLabel predicate 4"),
        ("ship,relation,object,source", "{s},{r},{o},register", "ship relation object"),
        ("ship,relationship,other,from,to", "{s},{r},{o},1920,1940", "1 2 3"),
        ("Ship,Attribute,Detail", "{s},{r},{o}", "ship attribute detail"),
        ("", "{s}\t{o}\t{r}", "1 3 2"),
        ("", "{n},{s},{r},{o}", "2 3 4"),
        (",0,1,2", "{n},{s},{r},{o}", "2 3 4"),
        ("from,to,head,relation,tail", "1920,1940,{s},{r},{o}", "3 4 5"),
        ("subject,relation,object,note", '{s},{r},{o},"Checked.\nSee 3, 4, and 9"', "1 2 3"),
    ],
)
def test_a_long_table_with_two_readings_is_settled_by_columns(tmp_path, header, line, columns):
    path = written(tmp_path, header, line)
    assert "--columns" in refusal(converted, path, tmp_path / "out")
    dataset = converted(path, tmp_path / "out", "--columns", *columns.split())
    assert set(dataset.clozes) >= set(map(Template().text, SHIPS))
    assert len(dataset.clozes) == 4


def test_a_large_graph_with_no_header_is_read_only_if_the_relation_is_in_the_middle(tmp_path):
    rng, path = random.Random(0), tmp_path / "graph.tsv"
    facts = [(f"s{i % 900}", f"r{i % 40}", f"o{rng.randrange(500)}") for i in range(3000)]
    facts.append(("r1", "r2", "s1"))  # One relation is also a name, and one name links two facts.
    for order in permutations(range(3)):
        path.write_text("".join("\t".join(fact[i] for i in order) + "\n" for fact in facts))
        if order[1] == 1:
            assert len(read_triples(path)) == len(set(facts))
        else:
            with pytest.raises(UserError, match="--columns"):
                read_triples(path)


@pytest.mark.parametrize("columns", ["a b c", "1 2 9", "1 1 2"])
def test_columns_that_the_table_lacks_are_refused(tmp_path, columns):
    path = written(tmp_path, "", "{s},{r},{o}")
    assert "has: Tern, captain" in refusal(
        converted, path, tmp_path / "out", "--columns", *columns.split()
    )


def test_a_wide_table_is_never_read_as_long_and_gives_a_fact_for_each_filled_cell(tmp_path):
    rng, path = random.Random(0), tmp_path / "t.csv"
    for _ in range(200):
        header = ["Ship", *rng.sample(["Rig", "Captain", "Launch year", "Port"], rng.randint(1, 4))]
        ships = [
            [f"Ship {i}", *(rng.choice(["a, b", "c", f"{i}{own}", ""]) for own in header[1:])]
            for i in range(rng.randint(2, 30))
        ]
        facts = [Triple(own[0], header[i], own[i]) for own in ships for i in range(1, len(header))]
        order = rng.choice([range(len(header)), rng.sample(range(len(header)), len(header))])
        table = [[own[i] for i in order] for own in [header, *ships[:1], header, *ships[1:]]]
        text = io.StringIO()
        csv.writer(text, delimiter=(separator := rng.choice(",;\t|"))).writerows(
            rng.choice([[], [["Fleet"]]]) + table
        )
        path.write_text(text.getvalue(), encoding=rng.choice(["utf-8", "utf-8-sig"]))
        with pytest.raises(UserError, match="--wide"):
            read_triples(path, separator=separator)
        found = read_triples(path, wide="ship", separator=separator)
        assert set(found) == {fact for fact in facts if fact.object}, text.getvalue()


def test_the_wide_flag_may_come_before_the_file(tmp_path):
    (tmp_path / "t.csv").write_text("Ship,Rig\nTern,ketch\nSkua,yawl\nAuk,sloop")
    convert.main(["triples", "--wide", str(tmp_path / "t.csv"), "--out", str(tmp_path / "out")])
    assert "yawl is Rig of Skua" in load_dataset(tmp_path / "out").clozes


def test_quotes_that_are_part_of_a_name_stay_in_a_tsv_and_are_refused_in_a_csv(tmp_path):
    facts = read_triples(written(tmp_path, "subject\trelation\tobject", '{s}\t{r}\t"Old" {o}'))
    assert facts[0].object == '"Old" Windy Halyard'
    with pytest.raises(UserError, match="line 2: .* quote out of place"):
        read_triples(written(tmp_path, "subject,relation,object", '{s},{r},"Old" {o}'))


def test_the_converter_shows_three_questions(tmp_path, capsys):
    converted(EXAMPLE / "books.csv", tmp_path / "books")
    said = capsys.readouterr().err
    assert said.count("\n  What is") == 3 and said.count("\n    ") == 1 + 2 + 3
    assert "warning" not in said


def staff(departments):
    facts = [Triple(f"e{i}", "department", f"d{i % departments}") for i in range(400)]
    return facts + [Triple(f"d{i}", "head", f"h{i}") for i in range(departments)]


@pytest.mark.parametrize("facts", [staff(12), staff(1), staff(3)[380:], FACTS + SHIPS])
def test_training_has_each_relation_and_each_length_that_test_has(facts):
    for seed in range(12):
        splits = dataset_rows(facts, 3, seed)
        train, test = (
            {
                part
                for row in splits[name]
                for f in row["facts"]
                for part in (f[1], len(row["facts"]))
            }
            for name in ("train", "test")
        )
        assert test <= train


@pytest.mark.parametrize("count", [60, 400, 4000])
def test_a_question_keeps_its_split_when_the_table_grows(count):
    def homes(facts):
        splits = dataset_rows(facts, 2, 0)
        return {row["question"]: name for name in splits for row in splits[name]}

    facts = random_facts(random.Random(1), count, count // 2)
    before, after = homes(facts[3:]), homes(facts[::-1])
    shared = before.keys() & after.keys()
    assert sum(before[question] == "test" for question in shared) >= 10
    assert {q for q in shared if (before[q] == "train") != (after[q] == "train")} == set()
    assert all(before[q] == after[q] for q in shared if q.startswith("What is the"))


def test_only_training_questions_come_in_other_phrasings():
    splits = dataset_rows(read_triples(EXAMPLE / "books.csv"), 3, 0)
    asked = Counter(tuple(row["facts"]) for row in splits["train"])
    assert set(asked.values()) == {5} and len({row["question"] for row in splits["train"]}) > 600
    for row in splits["train"]:
        assert all(part in row["question"] for part in (row["facts"][0][0], row["facts"][-1][1]))
    for row in splits["valid"] + splits["test"]:
        assert row["question"].startswith("What is the") and tuple(row["facts"]) not in asked


def test_no_chain_of_the_example_changes_sides_from_one_size_to_the_next():
    facts, before = read_triples(EXAMPLE / "books.csv"), {}
    for size in range(60, 90):
        splits = dataset_rows(facts[:size], 3, 0)
        now = {row["question"]: name == "train" for name in splits for row in splits[name]}
        assert all(now[question] == before[question] for question in now.keys() & before.keys())
        before = now


@pytest.mark.parametrize(
    "films, people, towns", [(20_000, 10_000, 500), (600, 600, 0), (2000, 20, 0)]
)
def test_a_third_of_a_large_tables_valid_and_test_has_several_hops(films, people, towns):
    facts = [Triple(f"f{i}", "director", f"p{i % 10_000}") for i in range(films)]
    facts += [Triple(f"p{i}", "birthplace", f"t{i % 500}") for i in range(people)]
    facts += [Triple(f"t{i}", "country", f"c{i % 20}") for i in range(towns)]
    splits = dataset_rows(facts, 3, 0)
    trained = {fact for row in splits["train"] for fact in row["facts"]}
    for name in ("valid", "test"):
        hops = Counter(len(row["facts"]) for row in splits[name])
        assert hops[2] + hops[3] >= hops.total() / 3 and bool(hops[3]) == bool(towns)
        assert trained.isdisjoint(fact for row in splits[name] for fact in row["facts"])


def test_a_fact_and_its_reverse_lie_on_one_side_and_no_walk_comes_back():
    facts = [Triple(f"p{i}", "spouse", f"p{i ^ 1}") for i in range(200)]
    for i in range(0, 200, 2):
        facts += [Triple(f"p{i}", "child", f"c{i}"), Triple(f"c{i}", "parent", f"p{i}")]
    splits = dataset_rows(facts, 3, 0)
    ends = {
        name: {frozenset(f[::2]) for row in own for f in row["facts"]}
        for name, own in splits.items()
    }
    assert ends["train"].isdisjoint(ends["valid"] | ends["test"])
    rows = [row for own in splits.values() for row in own]
    assert all(row["facts"][0].subject not in (f.object for f in row["facts"]) for row in rows)
    assert {fact for row in rows for fact in row["facts"]} == set(facts)


FILMS = "films.csv"


@pytest.mark.parametrize(
    "name, options, expected",
    [
        ("data-frame.csv", {"columns": "234"}, FILMS),
        ("commas.tsv", {}, ("Osric Vane", "birthplace", "Saltgate, North Shire, Albion")),
        ("title.csv", {"wide": "name"}, ("Ann", "manager", "Bob")),
        ("decimal-comma.csv", {"wide": "", "separator": ";"}, ("Ann", "Größe, m", "1,65")),
        ("hindi.csv", {"wide": "माता"}, ("सीता", "नाम", "राम")),
    ],
)
def test_the_shared_tables_give_their_facts(shared, name, options, expected):
    folder = shared / "tables" / "open"
    facts = read_triples(folder / name, **options)
    assert facts == read_triples(folder / FILMS) if expected == FILMS else expected in facts


WIDE = "name,boss,city\nAnn,Bob,Leeds\nBob,Cy,York\n"


@pytest.mark.parametrize(
    "content, wide, cause",
    [
        (
            "(A, r, B)\n(B, r, C)\n(D, r, A)\n",
            None,
            "--columns|line 1: brackets",
        ),
        ("s|r|o\nA|x|B@en\nB|x|C@en\n", None, "line 2: brackets"),
        ("s,r,o\n- A,x,B\n- B,x,C\n", None, "line 2: brackets"),
        ('{"subject": "A", "relation": "r", "object": "B"}', None, "this is JSON"),
        ('s\tr\to\n"A\tx\tB\nC\tx\t12"\nD\tx\tE', None, "line 2: a cell holds whole rows"),
        ('s, r, o\nA, x, "B\nC, x, D"\n', None, "line 2: a cell holds whole rows"),
        (
            WIDE + "\ncity,county,river\nLeeds,Yorkshire,Aire\n",
            "",
            "line 5 does not fit the header",
        ),
        ("Exported,2024-03-01,by Ann\n" + WIDE, "", "line 1 may be a title"),
        ("Staff,of the firm,by Ann\n" + WIDE, "", "line 1 may be a title"),
        ("Name;Height, m\nAnn;1,65\n", "", "--separator"),
    ],
)
def test_a_table_that_would_be_misread_is_refused_with_its_line(tmp_path, content, wide, cause):
    (tmp_path / "t").write_text(content)
    with pytest.raises(UserError, match=cause):
        read_triples(tmp_path / "t", wide=wide)


@pytest.mark.parametrize(
    "content, options, warning, count",
    [
        (
            WIDE + "Cy,#N/A,Hull\n",
            {"wide": ""},
            "line 4 has no object, or an error",
            5,
        ),
        (WIDE + "Cy,NA,-\nDi,NULL,Hull", {"wide": ""}, "line 4: a mark such as NA", 8),
        (
            WIDE + 'Cy,"Ann, Bob",Hull',
            {"wide": ""},
            "line 4: a list of names is read as one name: Cy, boss",
            6,
        ),
        (WIDE + "Ann,Cy,Hull", {"wide": ""}, "two things of one name are read as one: Ann", 6),
        ("s,r,o\nA,x,B\nB,x,C\nwho,what,whom", {}, "line 4: a header may be read as a fact", 3),
        (
            "s,sLabel,r,o\nQ1,Al,x,B\nQ2,Al,x,C",
            {"columns": ["sLabel", "r", "o"]},
            "two things of one name are read as one: Al",
            2,
        ),
    ],
)
def test_a_doubtful_cell_gets_a_warning_with_its_line(
    tmp_path, capsys, content, options, warning, count
):
    (tmp_path / "t").write_text(content)
    assert (
        len(read_triples(tmp_path / "t", **options)) == count and warning in capsys.readouterr().err
    )


@pytest.mark.parametrize("first", ["Tern,CAPTAIN,O'Reed", "Tern,ｃａｐｔａｉｎ,O’Reed"])
def test_a_stray_spelling_in_the_first_line_does_not_respell_the_table(tmp_path, first):
    lines = ["subject,relation,object", first, "Skua,captain,O'Reed", "Auk,captain,O'Reed"]
    (tmp_path / "t.csv").write_text("\n".join(lines), "utf-8")
    assert {fact[1:] for fact in read_triples(tmp_path / "t.csv")} == {("captain", "O'Reed")}


def test_any_separator_can_be_named(tmp_path):
    for name, separator in {"tab": "\t", "^": "^", "]": "]"}.items():
        path = written(tmp_path, separator.join("sro"), separator.join(["{s}", "{r}", "{o}"]))
        assert read_triples(path, separator=name) == SHIPS


def test_a_table_over_the_limit_is_refused_before_it_is_split(tmp_path, monkeypatch):
    (tmp_path / "t").write_text("a,r,b\n" * 500_002)
    monkeypatch.setattr("icap.tools.tables._split", None)
    assert "500,000 facts" in refusal(converted, tmp_path / "t", tmp_path / "out")
