"""The HTML page about a run."""

import html
import json
import re
import shlex
from html.parser import HTMLParser

import pytest
import torch
from conftest import contents, refusal, smoke

import evaluate
import train
from data import Example
from icap import attention
from icap.report import pages as report
from icap.runs.folder import Run
from model import Prompts
from prompter import ICap, Method
from scripts import bench


def test_failures_are_counted_at_their_first_wrong_step():
    chains = [["a", "b", "extra"], ["A", "x"], ["a"], ["x", "x"]]
    assert [report.first_error(Example("q", ("a", "b"), ""), own) for own in chains] == [
        None,
        1,
        1,
        0,
    ]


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


def test_the_report_explains_itself_and_sets_a_baseline_beside_icap(finished):
    page = report.run_page(evaluate.scored(Run.open(finished)))
    for part in ("<dt>Evi.R*</dt>", "<dt>-reask</dt>", "--width 16", "2 hops", "never taught"):
        assert part in page
    assert re.search(
        "(?s)<small>icap-stopper</small>.*?<small>(prompt|prefix|finetune|pointer)", page
    )
    assert re.search(r"prompts nearest to: (\S+ \(-?\d\.\d\d\)(, )?)+<", page)


def test_a_report_is_not_written_over_a_folder(finished):
    assert "Name a file" in refusal(evaluate.main, [str(finished), "--report", "."])


def test_the_reports_commands_reproduce_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    smoke("my base", "--seed", 2, "--train-seed", 0, "--read-rows", "oracle")
    variant = ["--from", "my base", "--train-seed", 1, "--max-steps", 3, "--read-rows", "oracle"]
    for method in ("icap", "icap", "prefix"):
        smoke("variant", *variant, "--method", method)
    page = report.run_page(evaluate.scored(Run.open("variant")))
    commands = html.unescape(re.search("(?s)<pre>(.*?)</pre>", page)[1]).splitlines()
    assert len(commands) == 3 and all(own.startswith("python train.py ") for own in commands)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    for command in commands:
        train.main(shlex.split(command)[2:])
    assert contents(elsewhere / "variant") == contents(tmp_path / "variant")


def test_the_report_introduces_the_method_and_says_nothing_of_failures_if_there_are_none(copied):
    run = Run.open(copied)
    run.save_predictions(
        "icap", "test", [e.question for e in run.gold], [e.facts for e in run.gold]
    )
    page = report.run_page(evaluate.scored(run), "icap")
    assert page.index("iCAP's prompter reads") < page.index("<table")
    assert "Why chains fail" not in page and "Our additions to the paper: filler, hiding" in page


def test_a_loss_axis_is_logarithmic():
    chart = report.loss_chart("loss", [(0, [(1, 1.0), (2, 0.1), (4, 0.01)])])
    assert chart["lines"] == [(0, [(0.25, 2 / 3), (0.5, 1 / 3), (1, 0)])]
    assert (chart["bottom"], chart["top"]) == (0.01, 10)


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
