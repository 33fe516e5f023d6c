"""The HTML page about a run."""

import csv
import html
import json
import re
import shlex
import shutil
from html.parser import HTMLParser

import pytest
import torch
from conftest import contents, output, refusal, rows_of, scored, smoke, start, variant
from matplotlib import font_manager
from matplotlib.figure import Figure

import evaluate
import train
from data import Example
from icap import attention
from icap.report import figures, run_page
from icap.report.pooling import Group
from icap.runs.folder import Run
from model import Prompts
from prompter import ICap, Method
from scripts import bench


def page_of(folder, row=None):
    return run_page.report(Group([scored(Run.open(folder))]), row).page()


def test_a_fact_that_is_said_three_times_gets_one_tick():
    marks = run_page.marks(Example("q", ("a", "b", "c"), ""), ["A", "a", "x", "a"])
    assert [mark for _, mark in marks] == ["hit", "repeat", "miss", "surplus"]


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
    monkeypatch.setattr("icap.report.steps._CHANCE", 30)  # Models this narrow never beat chance.
    page = page_of(finished)
    for part in ("<dt>Evi.R*</dt>", "<dt>-taught</dt>", "--width 16", "2 hops", "never taught"):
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
    flags = ["--from", "my base", "--train-seed", 1, "--max-steps", 3, "--read-rows", "oracle"]
    for method in ("icap", "icap", "prefix"):
        smoke("variant", *flags, "--method", method)
    page = page_of("variant")
    commands = html.unescape(re.search("(?s)<pre>(.*?)</pre>", page)[1]).splitlines()
    assert len(commands) == 3 and all(own.startswith("python train.py ") for own in commands)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(elsewhere)
    for command in commands:
        train.main(shlex.split(command)[2:])
    assert contents(elsewhere / "variant") == contents(tmp_path / "variant")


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
        "--cite",
    )
    for runs in ([other], [base, other, "--compare"]):
        output(capsys, *runs, "--report", tmp_path / "page.html")
        page = (tmp_path / "page.html").read_text("utf-8")
        assert "secret" not in page and "copied the PLM" in page
        assert "--compare" in runs or page.count(template) == 2
    assert "run (2)" in page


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


def test_a_tenfold_fall_of_the_loss_is_the_same_height_anywhere_and_zero_is_drawn():
    curve = figures.Curve("icap", {1: 10.0, 2: 1.0, 3: 0.1, 4: 0.0}, 0)
    axes = Figure().add_subplot()
    figures.LossPanel("icap", [curve]).draw(axes, {})
    ten, one, tenth, zero = axes.transData.transform(axes.lines[0].get_xydata())[:, 1]
    assert ten - one == pytest.approx(one - tenth) and axes.bbox.y0 < zero < tenth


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


def test_many_curves_differ_in_colour_and_their_legend_covers_none():
    curves = [figures.Curve(f"--icap-lr 0.00{i}", {1: 2.0, 9: 1 / (1 + i)}, i) for i in range(14)]
    figure = figures._figure([figures.LossPanel("loss", curves)], ["A caution."], {})
    figure.draw_without_rendering()
    (axes,), (legend,) = figure.axes, figure.legends
    assert len({line.get_color() for line in axes.lines}) == len(legend.texts) == 14
    assert not legend.get_window_extent().overlaps(axes.get_tightbbox())
    assert axes.get_window_extent().height > 2 * figure.dpi


@pytest.mark.filterwarnings("error")
def test_names_that_no_font_has_stay_apart_under_a_plain_warning(monkeypatch, capsys):
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", list)
    panels = [[figures.LossPanel("loss", [figures.Curve(name, {1: 2.0}, 0)])] for name in "甲乙"]
    assert "甲" in figures.inline(*panels[0]) and not capsys.readouterr().err
    assert figures.drawn(panels[0], "png") != figures.drawn(panels[1], "png")
    assert "no font here has 甲" in capsys.readouterr().err


def test_an_installed_font_draws_what_the_usual_one_lacks(monkeypatch):
    stix = font_manager.findfont("STIXGeneral")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [stix])
    assert figures._fonts_for("a の 甲") == (["DejaVu Sans", "STIXGeneral"], {ord("甲")})
