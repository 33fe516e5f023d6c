"""The manual's code runs, and its figures are those of the stored predictions."""

import re

import nbclient
import nbformat
import pytest
from conftest import CPU, ROOT, SMOKE, printed, smoke

import data
import prompter
from flags import parse_flags
from prompter import METHODS
from results import COLUMNS, results
from runs import Run


def test_the_readmes_python_runs(tmp_path, monkeypatch, capsys):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    monkeypatch.setattr("settings.TINY", parse_flags(SMOKE)[0])
    monkeypatch.setattr("world.SIZES", dict.fromkeys(data.SPLITS, 5))
    exec(code, {})
    assert "evi_r_star" in capsys.readouterr().out


@pytest.mark.slow
def test_the_tutorial_runs_from_the_root_and_shows_what_it_claims(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    notebook = nbformat.read(ROOT / "docs" / "tutorial.ipynb", as_version=4)
    claim = "assert scores['icap']['evi_r_star'] > scores['prompt']['evi_r_star'] + 20"
    notebook.cells.append(nbformat.v4.new_code_cell(claim))
    nbclient.execute(notebook, cwd=ROOT, timeout=1200)


def test_the_manuals_new_prompter_runs_through_every_stage(tmp_path, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/ablations.md").read_text(), re.S)
    monkeypatch.setitem(METHODS, "bag", None)  # so that the entry goes away after the test
    exec(code, vars(prompter).copy())
    run = Run.open(smoke(tmp_path, "--method", "bag", "--reask", "--bag-lr", 0.01), CPU)
    assert type(run.load("bag")).__name__ == "BagOfWords"
    assert "em" in results(run)["rows"]["bag-reask"]


@pytest.mark.parametrize("row", ["pointer", "pointer-stopper", "oracle", "unprompted"])
def test_the_stored_predictions_give_the_documented_figures(shared, capsys, row):
    flags = ["--dataset", "2wiki", "--data-dir", shared / "data", "--sizes", 100, 200, 1000]
    path = ROOT / "docs" / "predictions" / f"{row}.test.jsonl.gz"
    scores = printed(capsys, "--predictions", path, *flags)
    page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    cells = re.search(rf"\| {row} +\|.*", page)[0].split("|")[3:-1]
    shown = {m: cell.split()[0] for m, cell in zip(COLUMNS, cells, strict=True) if cell.strip()}
    assert len(shown) >= 2 and shown == {m: f"{scores[m]:.1f}" for m in shown}


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_each_seeds_stored_predictions_give_its_documented_recall(shared, capsys, seed):
    flags = ["--dataset", "2wiki", "--data-dir", shared / "data", "--sizes", 200, 40, 100]
    page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    shown = re.findall(r"\| `(\w+)` \| (\d+) \| (\d+) \| (\d+) \|", page)
    assert len(shown) == 6
    for row, *by_seed in shown:
        path = ROOT / "docs" / "predictions" / f"seed{seed}" / f"{row}.test.jsonl.gz"
        scores = printed(capsys, "--predictions", path, "--seed", seed, *flags)
        assert scores["evi_r_star"] == int(by_seed[seed]), row


def test_lots_stored_predictions_give_the_documented_figures(shared, capsys):
    flags = ["--dataset", "lot", "--data-dir", shared / "data", "--sizes", 2000, 100, 300]
    page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    shown = re.findall(r"\| `(lot-\w+)` \| `(\w+)` \|(.*)", page)
    assert len(shown) == 6
    for run, row, cells in shown:
        path = ROOT / "docs" / "predictions" / run / f"{row}.test.jsonl.gz"
        scores = printed(capsys, "--predictions", path, *flags)
        figures = [f"{scores[metric]:.1f}" for metric in ("evi_r", "evi_r_star", "em")]
        assert re.findall(r"(\S+) ±", cells) == figures, path
