"""The `paper` preset follows the authors, and runs that began without that stay as they were."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from conftest import (
    NO_SCALER,
    ROOT,
    output,
    parse_flags,
    rows_of,
    smoke,
)
from safetensors.torch import load_file

import train
from icap.rows import Row, additions
from icap.runs import Run
from prompter import ICap, PromptTuning
from settings import PAPER, SMALL, Recipe, preset

SCRATCH = "--preset paper --plm scratch --prompter scratch".split()


def test_the_paper_preset_has_none_of_our_additions():
    paper = preset("paper", "lot")
    assert additions(paper, [Row("icap")], True, True) == []
    assert paper.template.startswith("{object} is")
    assert paper.recipes["qa"].batch == 8


def test_prompts_and_the_projection_start_as_the_authors_do(parts):
    parts = replace(parts, settings=PAPER, lengths=(40, 40))
    vectors, projection = PromptTuning(parts).vectors, ICap(parts).projection
    assert 0.49 < vectors.abs().max() <= 0.5 and vectors.std() > 0.27
    bound = projection.in_features**-0.5
    assert projection.bias is not None and 0.9 * bound < projection.weight.abs().max() <= bound


def test_a_projections_deviation_still_takes_effect_under_paper(parts):
    settings = parse_flags(["--preset", "paper", "--projection-std", "3"])[0]
    assert ICap(replace(parts, settings=settings)).projection.weight.std() > 2


@pytest.mark.parametrize("settings, squared", [(PAPER, 3), (SMALL, 1)])
def test_the_authors_clip_three_parts_each_on_its_own(parts, monkeypatch, settings, squared):
    method = ICap(replace(parts, settings=settings))
    optimizer = train.build_optimizer(method, 0.5)
    trained = [p for p in method.parameters() if p.requires_grad]
    for parameter in trained:
        parameter.grad = torch.ones_like(parameter)
    monkeypatch.setattr(optimizer, "zero_grad", lambda: None)
    train.update(method, optimizer, NO_SCALER)
    assert sum(p.grad.square().sum().item() for p in trained) == pytest.approx(squared, rel=1e-3)
    assert {group["lr"] for group in optimizer.param_groups} == {0.5}


def test_a_released_paper_run_keeps_the_set_up_that_it_began_with(capsys):
    folder = ROOT / "tests" / "formats" / "1-paper"
    assert Run.open(folder).load("icap").projection.bias is None
    assert "  1. " in output(capsys, folder, "--ask", "What is")


def test_every_stage_runs_on_a_plm_that_is_published_as_one_fp16_pickle(tmp_path, finished):
    model = shutil.copytree(finished / "plm", tmp_path / "model")
    tensors = {key: tensor.half() for key, tensor in load_file(model / "model.safetensors").items()}
    (model / "model.safetensors").unlink()
    del tensors["final_logits_bias"]
    torch.save(tensors, model / "pytorch_model.bin")
    run = smoke(tmp_path / "run", *SCRATCH, "--plm", model, "--method", "icap", "prompt", "qa")
    assert set(rows_of(run)) == {"unprompted", "icap", "prompt", "qa", "oracle"}
    assert json.loads((run / "run.json").read_text())["settings"]["clip_apart"]


@pytest.mark.parametrize(
    "name, enhance, icap, prompt",
    [
        ("2wiki", Recipe(5e-5, 30, 64), Recipe(8e-5, 70, 32, (30, 30)), (8e-3, (80, 80))),
        ("r4c", Recipe(8e-5, 100, 256), Recipe(8e-5, 40, 32, (30, 30)), (4e-3, (60, 60))),
        ("lot", Recipe(8e-5, 150, 192), Recipe(8e-5, 50, 128, (60, 60)), (4e-3, (80, 80))),
    ],
)
def test_the_paper_preset_has_the_authors_values(name, enhance, icap, prompt):
    settings, _ = parse_flags(["--dataset", name, "--preset", "paper"])
    recipes = settings.recipes
    assert (recipes["enhance"], recipes["icap"]) == (enhance, icap)
    assert (recipes["prompt-single"].lr, recipes["prompt-single"].lengths) == prompt
    assert (settings.reader, settings.sizes, settings.mask) == (
        "facebook/bart-large",
        (0,) * 3,
        "all",
    )
