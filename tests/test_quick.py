"""Spending less time on enhancement: `--quick-enhance` and `--enhance-until`."""

import json
import signal
from dataclasses import replace

import pytest
import torch
from conftest import CPU, SMOKE, contents, output, smoke
from test_devices import torchrun

import data
import evaluate
import train
from _support.log import Log
from _support.quick import QuickTuning
from data import Pair, Triple
from flags import command_of, parse_flags
from prompter import FineTuning, Method
from runs import Run
from settings import Recipe, preset

# This PLM learns its few facts long before the last epoch.
LEARNING = "--no-filler --width 32 --max-examples 2 --max-steps 999 --stage enhance".split()
LEARNING += "--enhance-batch 4 --enhance-lr 1e-2 --enhance-epochs 400 --enhance-until 75".split()


@pytest.fixture
def pairs(world):
    return data.enhance_pairs(world.clozes, "object")[:12]


@pytest.fixture
def quick(parts, pairs):
    return QuickTuning(parts, FineTuning(parts), pairs)


def enhanced(parts, world, recipe, **settings):
    """Return the PLM after enhancement on six facts, the share that it knows, and the last step."""
    dataset, log = replace(world, clozes=dict(list(world.clozes.items())[:6])), Log()
    recipes = dict.fromkeys(["enhance", "respell", "scatter"], recipe)
    settings = replace(parts.settings, filler=False, recipes=recipes, **settings)
    after = train.enhance_plm(replace(parts, settings=settings), dataset, journal=log)
    known, _ = evaluate.validate(Method(after), data.enhance_pairs(dataset.clozes, "object"))
    return after.plm, known, max(log.losses("enhance"), default=0)


@pytest.mark.parametrize("quick", [False, True])
def test_enhancement_ends_once_the_facts_are_known(parts, world, quick):
    recipe = Recipe(1e-2, 600, 6)
    _, known, step = enhanced(parts, world, recipe, quick_enhance=quick, enhance_until=100)
    assert known == 1 and 0 < step < 600


def test_enhancement_ends_at_its_most_if_the_facts_are_not_known(parts, world):
    _, known, step = enhanced(parts, world, Recipe(1e-5, 3, 3), enhance_until=50)
    assert known == 0 and step == 6


@pytest.mark.parametrize("round_, frozen", [("respell", True), ("scatter", False)])
def test_only_scattering_trains_the_encoder(parts, world, round_, frozen):
    plm, *_ = enhanced(parts, world, Recipe(1e-2, 2, 6), quick_enhance=True, **{round_: True})
    for name, same in (("encoder", frozen), ("decoder", False)):
        before, after = (getattr(model, name).layers[0].up.weight for model in (parts.plm, plm))
        assert torch.equal(before, after) == same


def test_respelling_teaches_whole_targets_from_its_first_step(parts, world, monkeypatch):
    forward, kinds = QuickTuning.forward, []
    monkeypatch.setattr(
        QuickTuning, "forward", lambda own, pairs: kinds.append(own.whole) or forward(own, pairs)
    )
    enhanced(parts, world, Recipe(1e-5, 4, 6), quick_enhance=True, respell=True)
    assert kinds == [False] * 3 + [True] * 5


def test_a_short_target_ends_one_token_after_the_gap(quick, parts):
    fact, encode = (
        Triple("Velvet Rumblewood", "composer", "Quince Inchmallow"),
        parts.tokenizer.encode,
    )
    subject, _, object_ = (Pair((cloze,), fact.text) for cloze in fact.clozes)
    quick.whole = False
    assert quick.labels(object_) == encode("Quince Inchmallow is")
    assert quick.labels(subject) == [*encode(fact.text), parts.tokenizer.eos]


def test_with_whole_targets_the_loss_is_that_of_plain_enhancement(quick, parts, pairs):
    torch.testing.assert_close(quick(pairs)[0], Method(parts)(pairs)[0])


def test_with_short_targets_a_word_that_no_fact_uses_is_no_rival(quick, parts, pairs):
    quick.whole, mask = False, parts.tokenizer.mask
    before = quick(pairs)[0]
    parts.plm.logit_bias[0, mask] = 100
    assert quick(pairs)[0] == before
    parts.plm.logit_bias[0, quick.words[0]] = 100
    assert quick(pairs)[0] > before + 100


def epochs_of(quick, pairs, goal, missed):
    """List each epoch's number, its kind and its pairs, if only the `missed` are never learnt."""
    seen = {}
    for _, batch, _ in quick.epochs(0.25, goal, CPU, pairs, 4, "seed", 0, 8 * 3):
        seen.setdefault((quick.epoch, quick.whole), set()).update(batch)
        quick.missed_in[[pairs.index(pair) for pair in batch if pair in missed]] = quick.epoch
    return seen


def test_a_learnt_fact_comes_up_in_every_third_epoch_and_in_the_first_whole_one(quick, pairs):
    seen = epochs_of(quick, pairs, 0, missed=pairs[:1])
    assert list(seen) == [(epoch, epoch >= 6) for epoch in range(8)]
    assert all(pairs[0] in due for due in seen.values())
    assert seen[0, False] == seen[6, True] == set(pairs)
    for pair in pairs[1:]:
        assert sum(pair in seen[epoch, False] for epoch in (1, 2, 3)) == 1


@pytest.mark.parametrize("missed, expected", [(1, [0, 6, 7]), (6, list(range(8)))])
def test_whole_targets_start_as_soon_as_the_goal_is_near(quick, pairs, missed, expected):
    assert [epoch for epoch, _ in epochs_of(quick, pairs, 0.97, pairs[:missed])] == expected


@pytest.mark.parametrize("flag", ["--quick-enhance", "--no-quick-enhance"])
def test_a_run_that_is_stopped_again_and_again_ends_like_one_that_is_not(
    tmp_path, monkeypatch, flag
):
    update, calls = train.update, []
    monkeypatch.setattr(train, "update", lambda *args: calls.append(update(*args)))
    whole = contents(smoke(tmp_path / "whole", *LEARNING, flag))
    steps = len(calls)
    assert Run.open(tmp_path / "whole").history()[-1]["step"] < 400 * 3 and steps > 20

    def stopping(*args):
        calls.append(update(*args))
        if (len(calls) - steps) in (4, 9, steps // 2, steps - 5, steps - 1, steps):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(train, "update", stopping)
    for _ in range(6):
        with pytest.raises(SystemExit):
            smoke(tmp_path / "cut", *LEARNING, flag)
    assert contents(smoke(tmp_path / "cut", *LEARNING, flag)) == whole and len(calls) == 2 * steps


@pytest.mark.slow
def test_two_processes_agree_on_which_facts_are_due_and_when_to_end(tmp_path):
    torchrun("train.py", *SMOKE, *LEARNING, "--quick-enhance", "--out", tmp_path)
    run = Run.open(tmp_path)
    assert sum(run.known().values()) >= 0.75 * len(run.known())
    assert run.history()[-1]["step"] < 400 * 3


@pytest.mark.parametrize(
    "flags, quick, until",
    [
        ("", False, 0),
        ("--dataset 2wiki", False, 0),
        ("--dataset 2wiki --quick-enhance", True, 97),
        ("--dataset 2wiki --preset paper", False, 0),
        ("--dataset 2wiki --preset pointer", True, 97),
        ("--dataset example --preset pointer", False, 0),
        ("--dataset 2wiki --preset pointer --plm scratch", False, 0),
        ("--dataset 2wiki --preset pointer --enhance-epochs 3", True, 0),
        ("--dataset 2wiki --preset pointer --enhance-epochs 3 --enhance-until 90%", True, 90),
    ],
)
def test_the_shortcuts_are_on_where_they_suit(flags, quick, until):
    settings, _ = parse_flags(flags.split())
    assert (settings.quick_enhance, settings.enhance_until) == (quick, until)


def test_the_shortcuts_come_and_go_with_their_recipes():
    def recipe(flags):
        return parse_flags(f"--dataset 2wiki {flags}".split())[0].recipes["enhance"]

    assert recipe("--quick-enhance") == recipe("--preset pointer") != recipe("")
    assert recipe("--preset pointer --no-quick-enhance").lr == recipe("").lr


def test_a_run_from_before_the_shortcuts_goes_on_without_them(
    tmp_path, finished, capsys, monkeypatch
):
    flags = ["--preset", "pointer", "--plm", finished / "plm", "--prompter", "scratch"]
    smoke(tmp_path, *flags, "--no-quick-enhance", "--stage", "enhance")
    before, record = Run.open(tmp_path).settings, json.loads((tmp_path / "run.json").read_text())
    for key in ("quick_enhance", "enhance_until"):
        del record["settings"][key]
    del record["settings"]["given"]["quick-enhance"]
    (tmp_path / "run.json").write_text(json.dumps(record | {"format": 2}))
    # The shortcuts now become the default, as they are on 2Wiki.
    monkeypatch.setattr("flags.preset", lambda name, dataset, _: preset(name, dataset, True))
    smoke(tmp_path, *flags, "--stage", "enhance", "prompt")
    assert Run.open(tmp_path).settings == before and "pointer" in Run.open(tmp_path).trained
    assert "keeps the --quick-enhance it began with: False" in capsys.readouterr().err


def test_a_share_in_place_of_a_percentage_is_refused(capsys):
    with pytest.raises(SystemExit):
        parse_flags(["--enhance-until", "0.97"])
    assert "a percentage such as 97" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--no-quick-enhance",
        "--preset small --quick-enhance",
        "--plm scratch",
        "--enhance-epochs 3",
        "--enhance-epochs 3 --enhance-until 97",
    ],
)
def test_a_reports_command_gives_the_same_enhancement(tmp_path, flags):
    settings, _ = parse_flags(f"--dataset 2wiki --preset pointer {flags}".split())
    again, _ = parse_flags(command_of(Run(tmp_path, CPU, settings, {}, [], 4, 9)).split()[2:])
    assert again == settings


@pytest.mark.parametrize("flags", [[], ["--quick-enhance"], ["--enhance-until", 2]])
def test_an_estimate_says_if_it_priced_the_most_that_enhancement_can_take(tmp_path, capsys, flags):
    flags = [*flags, "--stage", "enhance", "--max-steps", 40, "--estimate"]
    smoke(tmp_path, *flags, "--json")
    found, may_be_less = json.loads(capsys.readouterr().out), flags[0] != "--stage"
    assert found["enhance_at_most"] == may_be_less and found["steps"] == {"enhance": 40}
    smoke(tmp_path, *flags)
    assert ("priced at its most" in capsys.readouterr().out) == may_be_less


def test_an_estimate_prices_every_epoch_even_if_the_plm_knows_the_facts(tmp_path, capsys):
    known = smoke(tmp_path / "known", *LEARNING) / "plm"
    capsys.readouterr()
    smoke(tmp_path / "run", *LEARNING, "--plm", known, "--max-steps", 9, "--estimate", "--json")
    assert json.loads(capsys.readouterr().out)["steps"] == {"enhance": 9}


def test_a_plm_that_already_knows_the_facts_is_left_as_it_is(tmp_path, capsys):
    known = smoke(tmp_path / "known", *LEARNING) / "plm"
    flags = ["--plm", known, "--stage", "enhance", "prompt", "recall", "--max-steps", 2]
    run = smoke(tmp_path / "run", *LEARNING, *flags)
    assert contents(run / "plm")["model.safetensors"] == contents(known)["model.safetensors"]
    assert "Wrote" in output(capsys, run, "--report", tmp_path / "page.html")
