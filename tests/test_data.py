"""Datasets, their files, and batches. The property tests draw from seeded generators."""

import functools
import hashlib
import http.server
import json
import random
import re
import shutil
import threading
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from conftest import EXAMPLE, refusal, smoke, text, write_records

import data
import evaluate
from data import Cloze, Example, Pair, Template, Triple
from icap import corpora, extras
from icap.corpora import WIKI_RELATIONS, build_world, load_dataset, read_split
from icap.errors import UserError
from icap.runs import Run
from settings import AUTHORS_TEMPLATE, PAPER, SMALL, SUBJECT_FIRST

WORDS = ["is", "of", "Red", "2", "Żuławski", "北京", "भारत", "</s>", "a;b", '"q"', "\\", "😀"]
GOOD = {"question": "Who?", "answer": "Ann", "facts": [["Bo", "father", "Ann"], "Ann is old."]}


def phrase(rng):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, 4)))


@pytest.mark.parametrize("seed", range(3))
def test_the_world_holds_out_the_facts_of_valid_and_test(seed):
    splits = build_world(seed)
    facts = {name: {f for e in split for f in e.facts} for name, split in splits.items()}
    assert [len(split) for split in splits.values()] == [3000, 200, 400]
    assert not facts["train"] & (facts["valid"] | facts["test"])
    assert len({e.question for split in splits.values() for e in split}) == 3600
    assert {len(e.facts) for e in splits["test"]} == {1, 2, 3}
    assert splits == build_world(seed) != build_world(seed + 1)


def test_each_stage_has_its_view_of_an_example():
    triple = Triple("Red 2", "director", "Dean")
    example = Example("q", (text(triple), "b c d"), "a", (triple,))
    assert data.step_pairs([example]) == [
        Pair(("q",), "Dean is director of Red 2", last=False),
        Pair(("q", "Dean is director of Red 2"), "b c d", last=True),
    ]
    assert data.single_pass_pairs([example]) == [Pair(("q",), "Dean is director of Red 2; b c d")]
    assert data.reader_pairs([example], [["x"]]) == [Pair(("q", "x"), "a")]
    clozes = data.clozes_of({"test": [example]}, Template())
    assert [pair.context for pair in data.enhance_pairs(clozes, "object")] == [
        (Cloze("", " is director of Red 2"),),
        (Cloze("b c", ""),),
    ]
    assert len(data.enhance_pairs(clozes, "all")) == 6


@pytest.mark.parametrize(
    "pattern", [AUTHORS_TEMPLATE, SUBJECT_FIRST, "({subject} | {relation} | {object})."]
)
def test_a_template_can_be_undone_and_its_clozes_mask_each_element(pattern):
    rng, template = random.Random(0), Template(pattern)
    for _ in range(1000):
        # An object that holds the template's own " is " could be cut from its fact in two ways.
        triple = Triple(phrase(rng), rng.choice(WIKI_RELATIONS), phrase(rng).replace("is", "was"))
        assert template.parse(template.text(triple), WIKI_RELATIONS) == triple
        for name, element in triple._asdict().items():
            before, after = template.cloze(triple, name)
            assert (before + element + after).replace(" ", "") == template.text(triple).replace(
                " ", ""
            )


@pytest.mark.parametrize(
    "pattern",
    ["{subject} is {object}", "{subject} {relation} {subject}", "{subject}{relation} {object}"]
    + ["{subject} {relation} {object} {x}", "{subject!r} {relation} {object}", ""],
)
def test_a_template_without_its_three_fields_is_refused(tmp_path, pattern):
    assert "once each" in refusal(smoke, tmp_path / "run", "--template", pattern)
    assert not (tmp_path / "run").exists()


def test_a_template_words_the_authors_2wiki_and_its_clozes(shared):
    dataset = load_dataset("2wiki", shared / "data", sizes=(5, 1, 1), template=SUBJECT_FIRST)
    for example in dataset.examples:
        for fact, (subject, relation, object_) in zip(example.facts, example.triples, strict=True):
            assert fact == f"{relation} of {subject} is {object_}"
            assert dataset.clozes[fact][-1] == Cloze(f"{relation} of {subject} is", "")


@pytest.mark.parametrize(
    "given, read", [(True, "yes"), (False, "no"), ("true", "yes"), ("False", "no")]
)
def test_true_and_false_are_the_answers_yes_and_no(tmp_path, given, read):
    (tmp_path / "test.jsonl").write_text(json.dumps(GOOD | {"answer": given}))
    (example,) = read_split(tmp_path, "test")
    assert example.answer == read and "ans_r" not in evaluate.score([example], [[]])


def test_span_clozes_mask_all_of_a_sentence_between_them():
    rng = random.Random(0)
    for sentence in (f"{phrase(rng)} {phrase(rng)}" for _ in range(300)):
        clozes = data.span_clozes(sentence)
        spans = [sentence.removeprefix(c.before).removesuffix(c.after).strip() for c in clozes]
        assert all(spans) and re.fullmatch(" ?".join(map(re.escape, spans)), sentence)
        assert (
            " ".join(spans) == sentence or "北京" in sentence
        )  # Only that word can be cut in two.


def test_an_epoch_has_every_row_once_in_an_order_set_by_the_seed():
    rng = random.Random(0)
    for _ in range(200):
        rows, size = list(range(rng.randint(20, 90))), rng.randint(1, 30)

        def epoch(seed, rows=rows, size=size):
            return [
                batch for _, batch, _ in data.epochs(rows, size, seed, 0, -(-len(rows) // size))
            ]

        batches = epoch("a")
        assert sorted(sum(batches, [])) == rows
        assert all(len(batch) == size for batch in batches[:-1]) and batches[-1]
        assert batches == epoch("a") != epoch("b")


def test_files_as_people_save_them_give_the_clean_result(tmp_path):
    rng, path = random.Random(0), tmp_path / "train.jsonl"

    def untidy(words):
        return (
            rng.choice(["", " ", "\t"])
            + words.replace(" ", rng.choice([" ", "  ", "\u2028"]))
            + " "
        )

    for _ in range(100):
        expected, lines = [], []
        for _ in range(3):
            question, answer, sentence, *triple = (phrase(rng) for _ in range(6))
            triple = Triple(*triple)
            expected.append(Example(question, (text(triple), sentence), answer, (triple,)))
            facts = [list(map(untidy, triple)), untidy(sentence)]
            row = {
                "id": [1],
                "facts": facts,
                "answer": untidy(answer),
                "question": untidy(question),
            }
            lines += [
                json.dumps(row, ensure_ascii=rng.random() < 0.5),
                *rng.choice([[], ["", " "]]),
            ]
        saved = rng.choice(["", "\ufeff"]) + rng.choice(["\n", "\r\n"]).join(lines)
        path.write_bytes(saved.encode())
        assert read_split(tmp_path, "train") == expected


def test_numbers_are_read_as_they_are_written(tmp_path):
    (tmp_path / "test.jsonl").write_text(
        '{"question": "q", "answer": 3.10, "facts": [["a", "b", 1977]]}'
    )
    (example,) = read_split(tmp_path, "test")
    assert (example.answer, example.facts) == ("3.10", ("1977 is b of a",))


@pytest.mark.parametrize(
    "line, cause",
    [
        (b'{"question": ', "bad JSON"),
        (b"[1]", "one JSON object"),
        pytest.param(b"[" * 20000, "bad JSON", id="deep"),
        ({"Answer": "Bo"}, "comes twice"),
        ({"answer": []}, "the answer is empty"),
        ({"facts": ["a"] * 513}, "1 to 512 facts"),
        (b'{"question": "caf\xe9"}', "not UTF-8"),
        (b'{"question": "q", "facts": ["a"]}', "it needs question, facts, answer"),
        ({"question": " "}, "the question is empty"),
        ({"question": "\ud83d"}, "must be text"),
        ({"answer": None}, "the answer must be text or a number"),
        ({"facts": []}, "1 to 512 facts"),
        ({"facts": "a"}, "must be a list"),
        ({"facts": [["a", "b"]]}, "fact 1 is neither"),
        ({"facts": ["a", ["a", "", "c"]]}, "the relation of fact 2 is empty"),
        ({"lot_hypernym": "bird"}, "every row"),
        ({"question": "word " * 600}, "too long"),
        ({"answer": "word " * 600}, "too long"),
    ],
)
def test_a_bad_row_is_refused_before_training_with_file_line_and_cause(tmp_path, line, cause):
    folder = shutil.copytree(EXAMPLE, tmp_path / "mine")
    line = line if isinstance(line, bytes) else json.dumps(GOOD | line).encode()
    (folder / "valid.jsonl").write_bytes(json.dumps(GOOD).encode() + b"\r\n\r\n" + line)
    message = refusal(smoke, tmp_path / "run", "--dataset", folder, "--preset", "tiny")
    assert "valid.jsonl, line 3" in message and cause in message
    assert not list(tmp_path.glob("run/*/*"))


def test_an_empty_or_missing_split_is_refused(tmp_path):
    with pytest.raises(UserError, match="train.jsonl is missing"):
        load_dataset(str(tmp_path), Path())
    (tmp_path / "train.jsonl").write_text("\n")
    with pytest.raises(UserError, match="train.jsonl.* is empty"):
        load_dataset(str(tmp_path), Path())


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves one file on loopback in place of the authors' repository."""
    (tmp_path / "remote").mkdir()
    (tmp_path / "remote" / "a.txt").write_bytes(b"one\ntwo\n")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "remote")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(corpora, "URL", f"http://127.0.0.1:{httpd.server_port}")
        monkeypatch.setitem(corpora.SHA256, "a.txt", hashlib.sha256(b"one\ntwo\n").hexdigest())
        yield tmp_path / "remote" / "a.txt"
        httpd.shutdown()


def test_a_file_is_downloaded_once(server, tmp_path):
    assert corpora.fetch_lines(tmp_path / "data", "a.txt") == ["one", "two"]
    server.unlink()
    assert corpora.fetch_lines(tmp_path / "data", "a.txt") == ["one", "two"]
    with pytest.raises(UserError, match="could not download .*404"):
        corpora.fetch_lines(tmp_path / "elsewhere", "a.txt")


def test_a_wrong_checksum_is_refused_but_windows_line_ends_are_not(server, tmp_path):
    server.write_text("one\n")
    for _ in ("as it arrives", "from the disk"):
        with pytest.raises(UserError, match="wrong checksum. Delete"):
            corpora.fetch_lines(tmp_path, "a.txt")
    server.write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n\r\n")
    assert corpora.fetch_lines(server.parent, "a.txt") == ["one", "two"]


@pytest.mark.parametrize(
    "name, sizes, facts",
    [
        ("2wiki", [15488, 6288, 6288], 55322),
        ("r4c", [2378, 1105, 1104], 11064),
        ("lot", [9393, 1239, 1246], 4097),
    ],
)
def test_the_papers_datasets_load_whole(shared, name, sizes, facts):
    dataset = load_dataset(name, shared / "data")
    assert [len(split) for split in dataset.splits.values()] == sizes
    assert len(dataset.clozes) == facts
    if name == "2wiki":
        assert all(e.facts == tuple(text(t) for t in e.triples) for e in dataset.examples)


def test_a_lot_slice_takes_the_clozes_of_the_subjects_it_mentions(shared):
    dataset = load_dataset("lot", shared / "data", sizes=(2, 1, 1))
    facts = [fact for example in dataset.examples for fact in example.facts]
    subjects = {forms[0].before for forms in dataset.clozes.values()}
    assert all(any(fact.startswith(subject + " ") for fact in facts) for subject in subjects)
    assert all(any(fact.startswith(subject + " ") for subject in subjects) for fact in facts)


def test_masking_items_adds_each_listed_object_once_with_its_relation_masked():
    fact = "A bird does not have a stump, tree trunk, stump."
    forms = [Cloze("A bird", " stump, tree trunk, stump."), Cloze("A bird does not have a", ".")]
    dataset = extras.with_items(
        data.Dataset({}, {fact: forms}, 2, has_lists=True), replace(PAPER, mask="items")
    )
    assert data.enhance_pairs(dataset.clozes, "items") == [
        Pair((forms[1],), fact),
        Pair((Cloze("A bird", " stump."),), "A bird does not have a stump."),
        Pair((Cloze("A bird", " tree trunk."),), "A bird does not have a tree trunk."),
    ]


def test_lots_second_facts_are_taught_whole_only_as_items(shared):
    dataset = load_dataset("lot", shared / "data", sizes=(20, 20, 1))
    wanted = {e.facts[1] for e in dataset.splits["train"] + dataset.splits["valid"]}
    assert wanted <= extras.with_items(dataset, replace(PAPER, mask="items")).clozes.keys()
    assert len(wanted & dataset.clozes.keys()) < len(wanted) / 2


def test_an_item_that_was_taught_is_probed_and_counts_as_taught(shared, tmp_path):
    flags = ["--dataset", "lot", "--data-dir", shared / "data", "--preset", "tiny"]
    run = Run.open(smoke(tmp_path, *flags, "--mask", "items", "--stage", "enhance"))
    assert {example.facts[1] for example in run.gold} <= set(run.known())


def test_with_scattering_lot_is_taught_its_chains_facts_and_the_output_says_so(
    shared, tmp_path, capsys
):
    flags = ["--dataset", "lot", "--data-dir", shared / "data", "--preset", "tiny", "--scatter"]
    run = Run.open(smoke(tmp_path, *flags, "--stage", "enhance"))
    examples = load_dataset("lot", shared / "data", sizes=(7, 7, 7)).examples
    assert set(run.known()) == {fact for example in examples for fact in example.facts}
    assert "scattering, list items" in capsys.readouterr().out


def test_lot_is_taught_the_same_facts_by_name_and_from_a_converted_folder(shared, tmp_path):
    lot = load_dataset("lot", shared / "data", sizes=(7, 7, 7))
    for name, examples in lot.splits.items():
        rows = [asdict(example) | {"lot_hypernym": example.hypernym} for example in examples]
        write_records(tmp_path / f"{name}.jsonl", rows)
    assert extras.with_items(load_dataset(tmp_path), SMALL) == extras.with_items(lot, SMALL) != lot
    assert extras.with_items(lot, PAPER).clozes == lot.clozes


def test_a_recalled_sentence_that_was_never_taught_is_marked(tmp_path):
    flags = ["--dataset", EXAMPLE / "sentences", "--preset", "tiny", "--scatter"]
    reasoner = evaluate.load(smoke(tmp_path, *flags, "--read-rows", "oracle"), "icap")
    facts = iter([min(reasoner.taught), "The Tern flies."])
    reasoner.method.say = lambda contexts, limit: [(next(facts), 0.0)]
    reply = reasoner.ask("where is the tern based")
    assert [step["taught"] for step in reply.steps] == [True, False]
    assert "The Tern flies.  (never taught)" in str(reply)


def test_masking_items_is_refused_where_facts_are_no_lists(tmp_path):
    assert "needs --dataset lot" in refusal(smoke, tmp_path, "--mask", "items")


def test_a_dataset_may_have_other_usual_file_names_arrays_and_capitals(tmp_path):
    for split, name in {"train": "Train.json", "valid": "dev.jsonl", "test": "test.json"}.items():
        rows = map(json.loads, (EXAMPLE / f"{split}.jsonl").read_text().splitlines())
        rows = [{key.title(): value for key, value in row.items()} for row in rows]
        (tmp_path / name).write_text(json.dumps(rows, indent=2))
    assert load_dataset(str(tmp_path)) == load_dataset(str(EXAMPLE))
    shutil.copy(tmp_path / "dev.jsonl", tmp_path / "val.jsonl")
    with pytest.raises(UserError, match="could both be the valid split"):
        load_dataset(str(tmp_path))


def test_the_first_of_several_answers_is_trained_on_and_the_best_match_scores(tmp_path):
    row = {"question": "q", "answer": ["Ann Lee", "Bo Li"], "facts": ["a fact"]}
    for split in data.SPLITS:
        (tmp_path / f"{split}.jsonl").write_text(json.dumps(row))
    (example,) = load_dataset(str(tmp_path)).splits["test"]
    assert data.reader_pairs([example], [[]])[0].target == "Ann Lee"
    scores = evaluate.score_one(example, {"recalled": ["bo li is it"], "answer": "Bo Li"})
    assert scores == {"exact": 0, "ans_r": 1, "ans_r_hat": 1, "em": 1, "f1": 1}
