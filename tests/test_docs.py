"""The manual's code runs, and its figures are those of the stored predictions."""

import random
import re
import shutil
from dataclasses import replace
from functools import cache

import nbclient
import nbformat
import pytest
import torch
from conftest import ROOT, SMOKE, parse_flags, printed, refusal, results, smoke
from safetensors.torch import load_file
from tutorial_cells import CELLS, SOLUTIONS, short, solved

import data
import evaluate
import prompter
from icap import corpora
from icap.runs import Run
from prompter import METHODS


@pytest.mark.full
def test_the_tutorial_runs_from_the_root_and_shows_what_it_claims(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    notebook = nbformat.read(ROOT / "docs" / "tutorial.ipynb", as_version=4)
    claim = "none, prompt, prefix, ours, _ = (own['evi_r_star'] for own in scores.values())\n"
    # The notebook says 90 to 100: a prompter may learn to pass on the subject but not the relation.
    claim += "assert ours > 85 and ours > prefix + 10 and prefix > max(prompt, none) + 10"
    notebook.cells.append(nbformat.v4.new_code_cell(claim))
    nbclient.execute(notebook, cwd=ROOT, timeout=1200)


def test_the_tutorials_cells_run_again_in_any_order_and_its_checks_know_a_solution(
    monkeypatch, capsys
):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("matplotlib.pyplot.show", lambda: None)
    monkeypatch.setitem(METHODS, "mine", prompter.ICap)  # so that it goes away after the test
    cells, names = [short(cell) for cell in CELLS], {}
    for cell in cells:
        exec(cell, names)
    said = capsys.readouterr().out
    assert said.count("Not yet") == 5 and re.search(r"plm +0 tensors.*\n.*\nprompter +[1-9]", said)
    for cell in random.Random(0).sample(cells, len(cells)):
        exec(cell, names)
        assert torch.is_grad_enabled() and METHODS["icap"] is prompter.ICap
    capsys.readouterr()
    for cell in cells[-6:]:
        exec(solved(cell), names)
    assert capsys.readouterr().out.count("That is right") == 5


MISTAKES = [
    (" + method.settings.stopper_weight * F.cross_entropy(stop, last)", "", "loss is missing"),
    ("method.settings.stopper_weight * ", "", "lacks its weight"),
    ("targets, prompts)", "targets, model.Prompts())", "not given the prompts"),
    ("[*target, tokenizer.eos]", "target", "</s>"),
    ("F.cross_entropy(logits,", "F.cross_entropy(logits.softmax(1),", "no softmax"),
    ("device=machine.device))", "device=machine.device), reduction='sum')", "not their sum"),
    ("return fact_loss +", "return 0.0 or fact_loss.item() or", "no .item()"),
    ("        optimizer.zero_grad()\n", "", "add up"),
    ("        loss.backward()\n", "", "backward() is missing"),
    ("optimizer.step()", "optimizer.zero_grad(); optimizer.step()", "before you zero"),
    ("optimizer.step()", "torch.optim.AdamW(method.parameters()).step()", "optimiser once"),
    ("random.sample(pairs, 32)", "pairs[:32]", "at random"),
    ("random.sample(pairs, 32)", "pairs", "32 pairs"),
    ("method.eval()", "method", ".eval()"),
    ("(question, *facts)", "question", "is a tuple"),
    ("(question, *facts)", "(question, *facts[-1:])", "every fact so far"),
    ("stop > 0.5", "False", "end the chain"),
    ("break", "return facts[:-1]", "belongs to the chain"),
    ("range(steps):\n        ((", "range(99):\n        ((", "`steps` steps"),
]


def test_the_assignments_checks_name_the_usual_mistakes(monkeypatch, capsys):
    monkeypatch.setattr("matplotlib.pyplot.show", lambda: None)
    monkeypatch.setitem(METHODS, "mine", prompter.ICap)
    names = {}
    for cell in CELLS:
        exec(solved(short(cell)), names)
    for right, wrong, hint in MISTAKES:
        (solution,) = [solution for solution in SOLUTIONS if right in solution]
        exec(solution.replace(right, wrong), names)
        capsys.readouterr()
        names[re.match(r"def my(\w+)", solution).expand(r"check\1")]()
        assert hint in capsys.readouterr().out, wrong


def test_the_manuals_python_runs(tmp_path, finished, monkeypatch, capsys):
    """The page goes on from the README's example."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished, "runs/world")
    monkeypatch.setattr("settings.TINY", parse_flags(SMOKE)[0])
    monkeypatch.setattr("icap.corpora.SIZES", dict.fromkeys(data.SPLITS, 5))
    pages = "".join((ROOT / name).read_text("utf-8") for name in ("README.md", "docs/python.md"))
    exec("".join(re.findall(r"```python\n(.*?)```", pages, re.S)), names := {})
    assert "evi_r_star" in capsys.readouterr().out and len(names["replies"]) == 2


BAG, LORA, WRITER = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/ablations.md").read_text("utf-8"), re.S
)


def test_the_manuals_new_prompter_runs_through_every_stage(tmp_path, monkeypatch):
    monkeypatch.setitem(METHODS, "bag", None)  # so that the entry goes away after the test
    exec(BAG, vars(prompter).copy())
    run = Run.open(smoke(tmp_path, "--method", "bag", "--only-taught", "--hidden", 5))
    assert run.load("bag").writer[1].out_features == 5
    assert "em" in results(run)["rows"]["bag-taught"]


def test_the_manuals_prefix_writer_trains_searches_and_is_probed(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(METHODS, "writer", None)
    exec(WRITER, vars(prompter).copy())
    smoke(tmp_path, "--method", "writer", "--beams", 2, "--read-rows", "oracle")
    assert '"size_loss"' in (tmp_path / "log.jsonl").read_text()
    assert printed(capsys, tmp_path, "--probe")["row"] == "writer"


@pytest.mark.slow
def test_the_manuals_lora_lives_in_a_script_that_counts_as_source(checkout):
    root, python = checkout
    (root / "lora.py").write_text(LORA)
    flags = [*SMOKE, "--method", "lora", "--read-rows", "lora", "--out", "a"]
    assert "| lora " in python("lora.py", *flags).stdout
    saved = load_file(root / "a/weights/lora.safetensors")
    assert sum(tensor.numel() for tensor in saved.values()) == Run.open(root / "a").trained["lora"]
    assert all(tensor.any() for tensor in saved.values())
    assert "lora is not registered" in refusal(evaluate.main, [str(root / "a"), "--ask", "Who"])
    assert (
        "Answer:"
        in python("-c", "import lora, evaluate; evaluate.main()", "a", "--ask", "Who").stdout
    )
    python("-c", "import lora, evaluate; evaluate.main()", "a", "--report", "page.html")
    assert "<small>lora</small>" in (root / "page.html").read_text("utf-8")
    (root / "lora.py").write_text(LORA.replace("+ self.b(", "+ 2 * self.b("))
    assert "under other code (lora.py)" in python("lora.py", *flags).stderr
    assert (
        "lora: 2 steps"
        in python("lora.py", "--from", "a", "--out", "b", "--read-rows", "lora").stderr
    )
    assert "b: other code (lora.py)" in python("evaluate.py", "a", "b", "--compare").stdout


@pytest.mark.parametrize(
    "study, dataset, metrics",
    [
        ("200", "2wiki", ["evi_r_star", "exact"]),
        ("2000", "2wiki", ["evi_r_star", "exact"]),
        ("paper", "2wiki", ["evi_r_star", "exact"]),
        ("lot", "lot", ["evi_r_star", "exact", "em"]),
        ("r4c", "r4c", ["ans_r", "exact"]),
    ],
)
def test_the_stored_predictions_give_the_documented_figures(
    shared, capsys, monkeypatch, study, dataset, metrics
):
    corpus = corpora.CORPORA[dataset]
    monkeypatch.setitem(corpora.CORPORA, dataset, replace(corpus, read=cache(corpus.read)))
    sizes = {"2000": (2000, 100, 500), "paper": (1000, 100, 500)}.get(study, (200, 40, 100))
    flags = ["--dataset", dataset, "--data-dir", shared / "data", "--sizes", *sizes]
    page, folder = (
        (ROOT / "docs/results.md").read_text("utf-8"),
        ROOT / f"docs/predictions/{study}",
    )
    rows = {path.name.split(".")[0] for path in folder.iterdir()}
    assert len(rows) >= 2
    for row in rows:
        paths = sorted(folder.glob(f"{row}.seed*"))  # "seed0.train1" is another training seed.
        seeds = [
            printed(capsys, "--predictions", p, "--seed", p.name.split(".")[1][4:], *flags)
            for p in paths
        ]
        if "ans_r" in metrics:  # It leaves out the yes-or-no questions, so the page rounds it.
            seeds = [own | {"ans_r": round(own["ans_r"], 1)} for own in seeds]
        cells = [", ".join(f"{own[key]:g}" for own in seeds) for key in metrics]
        assert f"| `{row}` | {' | '.join(cells)} |" in page


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8")) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs, (page, name, anchor)
