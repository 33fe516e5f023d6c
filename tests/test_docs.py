"""The manual's code runs, and its figures are those of the stored predictions."""

import random
import re
import shutil

import nbclient
import nbformat
import pytest
import torch
from conftest import CPU, ROOT, SMOKE, printed, smoke
from tutorial_cells import CELLS, SET_UP, short, solved

import data
import prompter
from flags import parse_flags
from prompter import METHODS
from results import results
from runs import Run
from scripts import plot_scale


@pytest.mark.slow
def test_the_tutorial_runs_from_the_root_and_shows_what_it_claims(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    notebook = nbformat.read(ROOT / "docs" / "tutorial.ipynb", as_version=4)
    claim = "none, prompt, prefix, ours, _ = (own['evi_r_star'] for own in scores.values())\n"
    claim += "assert ours > 95 and ours > prefix > max(prompt, none) + 10"
    notebook.cells.append(nbformat.v4.new_code_cell(claim))
    nbclient.execute(notebook, cwd=ROOT, timeout=1200)


def test_the_tutorials_cells_run_again_in_any_order_and_its_checks_know_a_solution(
    monkeypatch, capsys
):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("matplotlib.pyplot.show", lambda: None)
    cells, names = [short(cell) for cell in CELLS], {}
    for cell in cells:
        exec(cell, names)
    assert capsys.readouterr().out.count("Not yet") == 3
    for cell in random.Random(0).sample(cells, len(cells)):
        exec(cell, names)
        assert torch.is_grad_enabled() and METHODS["icap"] is prompter.ICap
    capsys.readouterr()
    for cell in cells[-6:]:
        exec(solved(cell), names)
    assert capsys.readouterr().out.count("That is right") == 3


def test_the_readme_has_the_tutorials_set_up_lines():
    assert SET_UP in (ROOT / "README.md").read_text("utf-8")


def test_the_manuals_python_runs(tmp_path, finished, monkeypatch, capsys):
    """The page goes on from the README's example."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished, "runs/world")
    monkeypatch.setattr("settings.TINY", parse_flags(SMOKE)[0])
    monkeypatch.setattr("world.SIZES", dict.fromkeys(data.SPLITS, 5))
    pages = "".join((ROOT / name).read_text("utf-8") for name in ("README.md", "docs/python.md"))
    exec("".join(re.findall(r"```python\n(.*?)```", pages, re.S)), names := {})
    assert "evi_r_star" in capsys.readouterr().out and len(names["replies"]) == 2


def test_the_manuals_new_prompter_runs_through_every_stage(tmp_path, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/ablations.md").read_text(), re.S)
    monkeypatch.setitem(METHODS, "bag", None)  # so that the entry goes away after the test
    exec(code, vars(prompter).copy())
    run = Run.open(smoke(tmp_path, "--method", "bag", "--reask", "--hidden", 5), CPU)
    assert run.load("bag").writer[1].out_features == 5
    assert "em" in results(run)["rows"]["bag-reask"]


@pytest.mark.parametrize("row", ["pointer", "pointer-stopper", "oracle", "unprompted"])
def test_the_stored_predictions_give_the_documented_figures(shared, capsys, row):
    flags = ["--dataset", "2wiki", "--data-dir", shared / "data", "--sizes", 100, 200, 1000]
    path = ROOT / "docs" / "predictions" / f"{row}.test.jsonl.gz"
    scores = printed(capsys, "--predictions", path, *flags)
    page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    cells = re.search(rf"\| {row} +\|.*", page)[0].split("|")[2:-1]
    columns = ("evi_r_star", "em")
    shown = {m: cell.split()[0] for m, cell in zip(columns, cells, strict=True) if cell.strip()}
    assert shown and shown == {m: f"{scores[m]:.1f}" for m in shown}


def test_the_pointer_presets_stored_predictions_give_its_documented_figures(shared, capsys):
    flags = ["--dataset", "2wiki", "--data-dir", shared / "data", "--sizes", 200, 40, 100]
    path = ROOT / "docs" / "predictions" / "short" / "pointer-stopper.test.jsonl.gz"
    scores = printed(capsys, "--predictions", path, *flags)
    page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    assert f"| `--preset pointer` | {scores['evi_r_star']:.0f} | {scores['em']:.0f} |" in page


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_each_seeds_stored_predictions_give_its_documented_recall(shared, capsys, seed):
    flags = ["--dataset", "2wiki", "--data-dir", shared / "data", "--sizes", 200, 40, 100]
    page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    shown = re.findall(r"\| `(\w+)` \| (\d+) \| (\d+) \| (\d+) \|", page)
    assert len(shown) == 4
    for row, *by_seed in shown:
        path = ROOT / "docs" / "predictions" / f"seed{seed}" / f"{row}.test.jsonl.gz"
        scores = printed(capsys, "--predictions", path, "--seed", seed, *flags)
        assert scores["evi_r_star"] == int(by_seed[seed]), row


def test_the_predictions_at_each_size_give_the_documented_table(shared):
    table = plot_scale._table(plot_scale._scores(shared / "data"))
    assert table in (ROOT / "docs" / "results.md").read_text(encoding="utf-8")


def test_lots_stored_predictions_give_the_documented_figures(shared, capsys):
    flags = ["--dataset", "lot", "--data-dir", shared / "data", "--sizes", 2000, 100, 300]
    page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    shown = re.findall(r"\| `(lot-\w+)` \| `(\w+)` \|(.*)", page)
    assert len(shown) == 6
    for run, row, cells in shown:
        path = ROOT / "docs" / "predictions" / run / f"{row}.test.jsonl.gz"
        scores = printed(capsys, "--predictions", path, *flags)
        figures = [f"{scores[metric]:.1f}" for metric in ("evi_r_star", "em")]
        assert re.findall(r"(\S+) \(", cells) == figures, path
