import json
from pathlib import Path

import pytest
from conftest import EXAMPLE, refusal, start

import convert
import evaluate
from icap.corpora import load_dataset, read_split
from icap.files import tidy
from icap.tools import published


def converted(out, kind, path, *flags):
    convert.main([kind, "--train", str(path), "--out", str(out), *map(str, flags)])
    return read_split(out, "train")


def authors_chains(shared, name):
    examples = load_dataset(name, shared / "data").examples
    return {tidy(e.question): tuple(map(tidy, e.facts)) for e in examples}


def test_2wiki_gives_the_authors_statements_from_json_and_json_lines(shared, tmp_path):
    path, theirs = shared / "samples" / "2wiki_ids.json", authors_chains(shared, "2wiki")
    ours = converted(tmp_path / "a", "2wiki", path)
    assert len(ours) == 100 and all(e.facts == theirs[e.question] for e in ours)
    (tmp_path / "lines").write_text("\n".join(map(json.dumps, json.loads(path.read_bytes()))))
    assert converted(tmp_path / "b", "2wiki", tmp_path / "lines") == ours


def test_r4c_gives_the_authors_facts(shared, tmp_path):
    samples, theirs = shared / "samples", authors_chains(shared, "r4c")
    hotpot = samples / "hotpot_dev_distractor_sample.json"
    ours = converted(tmp_path, "r4c", samples / "r4c_dev_csf_sample.json", "--hotpot", hotpot)
    assert len(ours) == 71 and all(sorted(e.facts) == sorted(theirs[e.question]) for e in ours)
    assert sum(e.facts != theirs[e.question] for e in ours) == 14


def test_lot_drops_and_counts_partial_rows_and_is_scored_as_lot(shared, tmp_path, capsys):
    path = shared / "samples" / "lot_hypernyms_training_mix_short_dev.jsonl"
    ours = converted(tmp_path, "lot", path)
    assert len(ours) == 57 and "dropped 43 of 100" in capsys.readouterr().err
    scores = evaluate.score(ours, [example.facts for example in ours])
    assert scores == dict.fromkeys(["evi_r", "evi_r_star", "exact", "em"], 100)
    assert all(example.facts[1] in path.read_text() for example in ours)  # LoT's own wording


def test_a_subjects_hypernyms_are_merged():
    pairs = [("pear", "fruit"), ("owl", "bird"), ("pear", "food")]
    rows = [{"facts": [subject], "lot_hypernym": hypernym} for subject, hypernym in pairs]
    published.merge_hypernyms(rows)
    assert [row["facts"][0] for row in rows[:2]] == ["A pear is a food, fruit.", "A owl is a bird."]


def test_dev_is_halved_train_is_sampled_and_nothing_is_overwritten(tmp_path):
    path, out = tmp_path / "in.json", tmp_path / "out"
    rows = [{"question": f"q{i}", "answer": i, "evidences": [["s", "r", i]]} for i in range(20)]
    path.write_text(json.dumps(rows))
    converted(out, "2wiki", path, "--dev", path, "--train-share", 0.1)
    splits = load_dataset(str(out), Path()).splits
    assert [len(split) for split in splits.values()] == [2, 10, 10]
    assert not set(splits["valid"]) & set(splits["test"])
    assert "exists" in refusal(converted, out, "2wiki", path)
    (out / "test.jsonl").unlink()  # as after a full disk
    converted(out, "2wiki", path, "--dev", path, "--train-share", 0.1)
    assert load_dataset(str(out), Path()).splits == splits


def test_2wiki_from_the_hub_and_a_row_with_no_evidence(tmp_path, capsys):
    rows = [{"question": "q", "answer": "o", "evidences": e} for e in ('[["s", "r", "o"]]', "[]")]
    (tmp_path / "in").write_text(json.dumps(rows))
    (example,) = converted(tmp_path, "2wiki", tmp_path / "in")
    assert example.facts == ("o is r of s",) and "dropped 1 of 2" in capsys.readouterr().err


def test_hotpot_may_say_id_and_must_have_each_question(tmp_path):
    (hotpot := tmp_path / "hotpot").write_text('{"id": 7, "question": "q", "answer": "a"}')
    assert published.hotpot_questions([hotpot]) == {"7": {"question": "q", "answer": "a"}}
    (path := tmp_path / "in").write_text('{"7": [[["title", 0, ["s", "is", "o"]]]]}')
    assert published.r4c_rows(path, published.hotpot_questions([hotpot])) == [
        {"question": "q", "answer": "a", "facts": ["s is o"]}
    ]
    path.write_text('{"8": []}')
    assert "question 8 is in none" in refusal(converted, tmp_path, "r4c", path, "--hotpot", hotpot)


def test_a_closed_pipe_loses_no_file_and_gives_no_traceback(tmp_path):
    process = start("convert.py", "triples", EXAMPLE / "facts.csv", "--out", tmp_path)
    process.stdout.close()
    assert "Traceback" not in process.stderr.read() and process.wait()
    assert len(load_dataset(str(tmp_path), Path()).splits["test"]) > 0


def test_files_that_cannot_be_converted_say_why(tmp_path):
    path = tmp_path / "test.json"
    path.write_text('[{"question": "q", "answer": "", "evidences": []}]')
    assert "official test file has none" in refusal(converted, tmp_path, "2wiki", path)
    assert "it needs phrase" in refusal(converted, tmp_path, "lot", path)


@pytest.mark.parametrize(
    "content, found",
    [
        ('{"id": 1, "question": "q", "answer": "a", "paragraphs": []}', "answer, paragraphs, but"),
        ('[{"_id": 1, "question": "q", "answer": "a", "context": []}]', "answer, context, but"),
        ('{"data": [{"question": "q"}]}', "has data, but"),
        ('{\n "data": [\n  {"question": "q"}\n ]\n}', "line 1: bad JSON"),
        ('{"data": [\n{"question": "q"}\n]}', "line 1: bad JSON"),
    ],
)
def test_a_file_in_another_layout_is_told_what_it_has_and_what_is_needed(tmp_path, content, found):
    (tmp_path / "in.json").write_text(content)
    message = refusal(converted, tmp_path / "out", "2wiki", tmp_path / "in.json")
    assert found in message and "official" not in message


def test_converting_loads_no_torch():
    assert (
        start("-c", "import convert, sys; print('torch' in sys.modules)").communicate()[0]
        == "False\n"
    )
