"""The HTML page about a run."""

import csv
import json
import re
import shutil
from html.parser import HTMLParser

import pytest
import torch
from conftest import contents, output, refusal, rows_of, smoke, start, variant
from matplotlib.figure import Figure

import evaluate
from icap import attention
from icap.runs import Run
from icap.tools import report
from model import Prompts
from prompter import ICap, Method
from scripts import bench


def page_of(folder, row=None):
    return report.run_page(Run.open(folder), row, {})


def test_a_fact_that_is_said_three_times_gets_one_tick(copied):
    run = Run.open(copied)
    run.save_chains(
        "icap", "test", [e.question for e in run.gold], [e.facts[:1] * 3 for e in run.gold]
    )
    assert page_of(copied, "icap").count(f"✓ {run.gold[0].facts[0]}") == 1


def test_the_report_is_self_contained_and_users_text_stays_text(tmp_path):
    text = '<script>alert("x")</script> & <img src=x>'
    row = {"question": text, "answer": text, "facts": [[text, "r", "o"], "a plain sentence"]}
    (folder := tmp_path / "<b>").mkdir()
    for split in ("train", "valid", "test"):
        (folder / f"{split}.jsonl").write_text(json.dumps(row))
    run = smoke(tmp_path / "run", "--dataset", folder, "--preset", "tiny")
    evaluate.main([str(run), "--report", str(tmp_path / "page.html")])
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda name, attributes: tags.extend([name, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert not {"script", "img", "b", "link", "src", "href"} & set(tags)
    assert text in texts and {"layer 1", "Why chains fail", "enhance"} <= set(texts)


def test_the_report_explains_itself_and_sets_a_baseline_beside_icap(finished, monkeypatch):
    monkeypatch.setattr(attention, "beyond_chance", lambda _, nearest: dict(nearest))
    page = page_of(finished)
    for part in ("<dt>Evi.R*</dt>", "<dt>-taught</dt>", "--width</dt><dd>16", "2 hops"):
        assert part in page
    assert re.search(
        "(?s)<small>icap-stopper</small>.*?<small>(unprompted|prompt|prefix|finetune|pointer)", page
    )
    assert re.search(r"prompts nearest to:\s+\S+ \(-?\d\.\d+\)", page)


def test_a_report_is_not_written_over_a_folder(finished):
    assert "Name a file" in refusal(evaluate.main, [str(finished), "--report", "."])


def test_the_report_introduces_the_method_and_says_nothing_of_failures_if_there_are_none(copied):
    run = Run.open(copied)
    run.save_chains("icap", "test", [e.question for e in run.gold], [e.facts for e in run.gold])
    page = page_of(copied, "icap")
    assert page.index("iCAP's prompter reads") < page.index("<table")
    assert "Why chains fail" not in page and "Our additions to the paper: filler, hiding" in page


@pytest.mark.parametrize(
    "name, magic",
    [("a.png", b"\x89PNG"), ("a.PDF", b"%PDF"), ("a.svg", b"<?xml"), ("a.csv", b"r")],
)
def test_a_report_is_written_by_its_suffix(finished, copied, tmp_path, capsys, name, magic):
    for runs in ([finished], [finished, copied, "--compare"]):
        output(capsys, *runs, "--report", tmp_path / name)
        assert (tmp_path / name).read_bytes().startswith(magic)
        (tmp_path / name).unlink()


def test_a_table_has_the_scores_and_no_formula(finished, tmp_path, capsys):
    output(capsys, finished, "--report", tmp_path / "a.csv")
    lines = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    scores = {(line["row"], line["metric"]): float(line["score"]) for line in lines}
    assert scores["oracle", "f1"] == rows_of(finished)["oracle"]["f1"] > 0
    formula = shutil.copytree(finished, tmp_path / "=1+1")
    output(capsys, finished, formula, "--compare", "--report", tmp_path / "b.csv")
    assert (tmp_path / "b.csv").read_text().splitlines()[1].startswith("'=1+1,")


def test_a_report_never_replaces_a_file_of_the_run(copied, tmp_path):
    before = contents(copied)
    (tmp_path / "link.html").symlink_to(copied / "run.json")
    for path in (copied / "test.jsonl", tmp_path / "link.html"):
        assert "Name a file" in refusal(evaluate.main, [str(copied), "--report", str(path)])
    assert contents(copied) == before


def test_a_shared_page_shows_no_folder_of_a_path(tmp_path, capsys):
    secret = tmp_path / "secret" / "{a}"
    template = "{object} / {relation} / {subject}"
    plm = smoke(secret / "first", "--template", template, "--stage", "enhance") / "plm"
    base = smoke(
        secret / "a" / "run", f"--plm={plm}", "--read-rows", "oracle", "--template", template
    )
    other = variant(
        base,
        secret / "b" / "run",
        "--reader",
        f"{shutil.copytree(plm, secret / 'reader')}/",
    )
    for runs in ([other], [base, other, "--compare"]):
        output(capsys, *runs, "--report", tmp_path / "page.html")
        page = (tmp_path / "page.html").read_text("utf-8")
        assert "secret" not in page
        assert "--compare" in runs or template in page


@pytest.mark.slow
def test_only_a_report_imports_matplotlib(finished):
    script = "import sys, evaluate; evaluate.main(); sys.exit('matplotlib' in sys.modules)"
    assert start("-c", script, finished).wait() == 0


def test_a_prompt_that_is_a_words_embedding_is_nearest_to_that_word(parts):
    method, ids = Method(parts), [*parts.tokenizer.encode("father born"), parts.tokenizer.mask]
    vectors = parts.plm.tokens.weight[ids][None] * 0.01
    assert attention.nearest_words(method, ("q",)) == []
    method.prompt = lambda contexts: (Prompts(vectors[:, :2], vectors[:, 2:]), None)
    expected = [(word, pytest.approx(1)) for word in ("father", "born", "<mask>")]
    assert attention.nearest_words(method, ("q",)) == expected


def test_the_attention_picture_has_the_weights_that_transformers_reports(parts, world):
    method, context = ICap(parts).eval(), (world.examples[0].question, world.examples[0].facts[0])
    theirs = bench.twin(method.prompter)
    theirs.set_attn_implementation("eager")
    x = method.prompter.tokens(torch.tensor(parts.tokenizer.join(context)))
    x = torch.cat([x[:1], method.slots, x[1:]])[None]
    layers = theirs(inputs_embeds=x, output_attentions=True).attentions
    expected = torch.stack([layer[0, :, 1:6].mean((0, 1)) for layer in layers])
    words, first = attention.word_attention(method, context), 6
    assert [word.text for word in words] == " ".join(context).split()
    for word, position in ((words[1], first + 1), (words[-1], -2)):
        ratios = torch.tensor(word.weights) / torch.tensor(words[0].weights)
        torch.testing.assert_close(ratios, expected[:, position] / expected[:, first])


@pytest.mark.parametrize("suffix", [".csv", ".html", ".png", ".pdf", ".svg"])
def test_a_report_replaces_only_a_report_and_has_no_date(
    finished, tmp_path, capsys, monkeypatch, suffix
):
    path = tmp_path / f"books{suffix}"
    if suffix in (".csv", ".html"):
        path.write_text("row,author,title\n<title>icap: my notes</title>")
    else:
        Figure().savefig(path)
    mine = path.read_bytes()
    assert "not a report of ours" in refusal(evaluate.main, [str(finished), "--report", str(path)])
    assert path.read_bytes() == mine
    path.write_bytes(b"")
    written = []
    for date in ("1000000000", "2000000000"):
        monkeypatch.setenv("SOURCE_DATE_EPOCH", date)
        output(capsys, finished, finished, "--compare", "--report", path)
        written.append(path.read_bytes())
    assert written[0] == written[1] != b""
