"""The two promises: released programs keep working, and released run folders keep opening."""

import functools
import importlib
import json
import shutil

import interface
import pytest
import transformers
from conftest import CPU, EXAMPLE, ROOT, SMOKE, contents, output, refusal, start

import cost
import evaluate
import train
from corpora import load_dataset
from flags import parse_flags
from prepare import prepare
from prompter import Method, Pointer
from runs import Run

RELEASED = ROOT / "tests" / "released"


@pytest.fixture(params=["7d659c8", "e195f3c"])
def release(request):
    """The names and flags of a released commit, as `interface.py` printed them."""
    return json.loads((RELEASED / f"{request.param}.json").read_text())


def accepts_every_call(now, then):
    now, then = now.split(), then.split()
    by_position = [p.rstrip("=") for p in then if not p.startswith("*")]
    same_places = [p.rstrip("=") for p in now[: len(by_position)]] == by_position
    kept = all(p in now or p + "=" in now for p in then)
    return same_places and kept and all(p in then or p.endswith("=") for p in now)


def test_every_released_name_takes_the_arguments_that_it_took(release):
    broken = []
    for path, then in release["names"].items():
        module, *names = path.split(".")
        owner = functools.reduce(getattr, names[:-1], importlib.import_module(module))
        if not hasattr(owner, names[-1]) and names[-1] not in interface.members(owner):
            broken.append(f"{path} is gone")
        elif then is not None:
            now = interface.parameters(getattr(owner, names[-1]))
            if not accepts_every_call(now, then):
                broken.append(f"{path} took ({then}) and takes ({now})")
    assert not broken


@pytest.mark.parametrize("command", interface.COMMANDS)
def test_every_released_flag_and_choice_is_still_there(release, command):
    assert set(release[command]) <= set(interface.flags(command))


@pytest.mark.parametrize("name", ["run-v1", "run-v2", "run-v3"])
def test_a_finished_run_of_each_format_scores_answers_and_reports(capsys, tmp_path, name):
    folder = ROOT / "tests" / name
    stored = json.loads((folder / "results.json").read_text())
    assert json.loads(output(capsys, folder, "--json")).items() >= stored.items()
    for line in (folder / "predictions" / "icap-stopper.test.jsonl").read_text().splitlines():
        then = json.loads(line)
        now = json.loads(output(capsys, folder, "--ask", then["question"], "--json"))
        assert {key: now[key] for key in then} == then
    output(capsys, folder, "--report", tmp_path / "page.html")
    assert then["question"] in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_an_interrupted_released_run_goes_on_as_that_release_would_have(tmp_path, monkeypatch):
    """It ignored --prefix-lr for the single pass, and its readers swapped no names."""
    folder, update, updates = tmp_path / "run", train.update, []
    shutil.copytree(RELEASED / "interrupted", folder)
    monkeypatch.setattr(train, "update", lambda *args: updates.append(update(*args)))
    flags = "--preset tiny --method prefix --single-pass --prefix-lr 0.5 --width 8 --heads 2"
    flags += " --layers 1 --max-steps 6 --checkpoint-seconds 0 --device cpu"
    command = ["--dataset", str(EXAMPLE), *flags.split(), "--out", str(folder)]
    train.main(command)
    train.main(command)
    lines = (RELEASED / "uninterrupted-log.jsonl").read_text().splitlines()
    expected, found = [json.loads(line) for line in lines], Run.open(folder).history()
    assert [(e["training"], e["step"]) for e in found] == [
        (e["training"], e["step"]) for e in expected
    ]
    assert [e["loss"] for e in found] == pytest.approx([e["loss"] for e in expected], rel=1e-4)
    assert len(updates) == 2 + 3 * 6  # the rest of the prefix, the oracle and two readers


def test_a_released_run_can_be_the_base_of_a_variant(tmp_path):
    flags = ["--from", RELEASED / "interrupted", "--dataset", EXAMPLE, "--out", tmp_path]
    train.main([*map(str, flags), "--device", "cpu"])
    assert {"enhance", "icap", "oracle"} <= set(Run.open(tmp_path).trained)


def test_a_version_1_run_opens_and_answers(capsys):
    folder = ROOT / "tests" / "run-v1"
    stored = json.loads((folder / "results.json").read_text())
    assert json.loads(output(capsys, folder, "--json")).items() >= stored.items()
    lines = output(capsys, folder, "--ask", "Where was the teacher of Pip born?").splitlines()
    assert lines[1::2] == [
        "  1. Wren is teacher of Pip",
        "  2. Elm is birthplace of Wren",
        "Answer: Elm",
    ]


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 4}')
    assert "Upgrade" in refusal(evaluate.main, [str(tmp_path)])


LESSON = ["prompter", "data", "model", "train", "evaluate"]
FOOTING = "settings tokenizer weights devices fast_ops metrics rows filler files errors".split()


def test_the_five_lesson_files_load_nothing_that_knows_of_folders_flags_or_reports():
    code = f"import sys, {', '.join(LESSON)}; from train import optimise; print(*sys.modules)"
    loaded = {name.partition(".")[0] for name in start("-c", code).communicate()[0].split()}
    ours = {"commands", *(path.stem for path in ROOT.glob("*.py"))}
    assert loaded & ours == {*LESSON, *FOOTING}


def test_the_root_has_the_released_modules_and_no_others():
    names = json.loads((RELEASED / "e195f3c.json").read_text())["names"]
    assert {path.stem for path in ROOT.glob("*.py")} == {name.split(".")[0] for name in names}


def test_every_released_name_works_as_a_programs_first_import():
    out, err = start("tests/first_imports.py", "").communicate()
    assert out == "all imported\n", err


def test_a_star_import_still_brings_the_names_that_have_moved():
    exec("from train import *", names := {})
    assert {"main", "fit", "optimise"} <= set(names) and not hasattr(train, "nothing")


def test_the_released_stage_functions_do_what_the_command_does(tmp_path, finished, capsys):
    settings, args = parse_flags([*SMOKE, "--out", str(tmp_path), "--json"])
    dataset = load_dataset("world", sizes=settings.sizes)
    assert "icap" in json.loads(cost.estimate(settings, dataset, args, CPU, ()))["steps"]
    run = prepare(tmp_path, settings, dataset, ["icap"], CPU)
    cost.check_disk(run, dataset, args)
    train.enhance(run, dataset)
    train.prompt(run, dataset, "icap")
    train.recall(run, dataset, "icap")
    for row in ("oracle", "icap"):
        train.read(run, dataset, row)
    assert set(run.trained) == {"enhance", "icap", "oracle", "reader-icap"}
    train.run_stages(run, dataset, args)
    ours, theirs = contents(tmp_path / "predictions"), contents(finished / "predictions")
    assert len(ours) == 10 and ours.items() <= theirs.items()
    assert "Answer:" in evaluate.ask(run, "Who", None, False)


def test_a_method_that_only_says_it_writes_clozes_has_the_pointers_traits():
    class Mine(Method):
        writes_clozes = True

    for trait in ("has_prompt_vectors", "can_reask", "needs_triples", "takes_extra_questions"):
        assert getattr(Mine, trait) == getattr(Pointer, trait) != getattr(Method, trait)


def test_a_run_of_format_2_goes_on_with_its_recipe_and_lends_a_plm_that_transformers_reads(
    tmp_path, capsys
):
    folder = shutil.copytree(ROOT / "tests" / "run-v2", tmp_path / "run")
    before = contents(folder / "weights")
    flags = "--width 8 --heads 2 --layers 1 --max-examples 3 --max-steps 30 --train-seed 1"
    train.main([*flags.split(), "--device", "cpu", "--method", "prompt", "--out", str(folder)])
    assert "keeps the --hide-context it began with: False" in capsys.readouterr().err
    assert before.items() < contents(folder / "weights").items()
    train.main(["--from", str(folder), "--out", str(tmp_path / "new"), "--stage", "enhance"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "new" / "plm")
    assert tokenizer("Who is")["input_ids"] == Run.open(folder).load("icap").source(("Who is",))
