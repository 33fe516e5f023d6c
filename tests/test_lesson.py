"""The method from Python, what each row is made of, and that it all learns."""

import json

import pytest
import torch
from conftest import SMOKE, parse_flags, rows_of, smoke

import data
import evaluate
import train
from data import Cloze
from icap.checkpoints import Journal, read_log
from icap.corpora import load_dataset
from icap.rows import Scope
from icap.runs import Run
from prompter import Chain, ICap, Method, build_parts


def test_python_with_no_folder_gives_what_the_command_gives(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings, _ = parse_flags(SMOKE)
    dataset, run, journal = load_dataset("world", sizes=(7, 7, 7)), Run.open(finished), Journal()
    fresh = build_parts(dataset, settings)
    before = fresh.plm.tokens.weight.clone()
    parts = train.enhance_plm(fresh, dataset, journal=journal)
    icap = train.train_method("icap", parts, dataset, journal=journal)
    test = dataset.splits["test"]
    chains = evaluate.recall_chains(icap, [e.question for e in test], Scope.of(parts, dataset))
    torch.testing.assert_close(icap.state_dict(), run.load("icap").state_dict(), rtol=0, atol=0)
    assert [chain.facts for chain in chains] == run.chains("icap", "test", test)
    assert evaluate.score(test, chains).items() <= rows_of(finished)["icap"].items()
    assert journal.entries == [
        e for e in read_log(run.path) if e["training"] in ("enhance", "icap")
    ]
    assert torch.equal(fresh.plm.tokens.weight, before) and not list(tmp_path.iterdir())


def test_training_a_method_leaves_the_plm_that_it_was_given_alone(world):
    parts = build_parts(world, parse_flags(SMOKE)[0])
    before = parts.plm.tokens.weight.clone()
    assert not torch.equal(train.train_method("finetune", parts, world).plm.tokens.weight, before)
    assert torch.equal(parts.plm.tokens.weight, before)


@pytest.mark.parametrize("flags, copies", [([], True), (["--no-copy-embeddings"], False)])
def test_the_worlds_prompter_starts_with_a_copy_of_the_plms_embeddings(world, flags, copies):
    icap = ICap(build_parts(world, parse_flags([*SMOKE, *flags])[0]))
    ours, theirs = icap.prompter.tokens.weight, icap.plm.tokens.weight
    assert torch.equal(ours, theirs) == copies and ours.data_ptr() != theirs.data_ptr()
    assert ours.requires_grad and not theirs.requires_grad


def test_a_method_knows_how_long_a_fact_may_be(finished, world):
    run, parts = Run.open(finished), build_parts(world, parse_flags(SMOKE)[0])
    assert run.load("icap").limit == run.limit > 0
    assert ICap(parts).limit == Scope.of(parts, world).limit > 0


@pytest.mark.parametrize("flags", [["--scatter"], ["--mask", "items"]])
def test_python_teaches_lot_the_facts_that_the_command_teaches(shared, tmp_path, flags):
    flags = ["--dataset", "lot", "--data-dir", shared / "data", "--preset", "tiny", *flags]
    run = Run.open(smoke(tmp_path, *flags, "--stage", "enhance"))
    dataset = load_dataset("lot", shared / "data", sizes=(7, 7, 7))
    parts = train.enhance_plm(build_parts(dataset, run.settings), dataset)
    torch.testing.assert_close(parts.plm.state_dict(), run.parts().plm.state_dict(), rtol=0, atol=0)
    scope = Scope.of(parts, dataset)
    assert evaluate.knowledge(dataset, scope) == run.known() and {*scope.taught} == {*run.known()}
    assert run.known().keys() != dataset.clozes.keys()


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """A run whose models say set things, with what each training was given and started from."""
    optimise, trainings = train.optimise, {}

    def say(method, contexts, limit, search=None):
        if search:
            return [(f"Taught is father of {len(c)}", 0.0) for c in contexts]
        if isinstance(contexts[0][0], Cloze):
            return [("Mended" + context[0].after, 0.0) for context in contexts]
        if method.lengths == (0, 0):  # a reader answers with the last thing that it read
            return [(context[-1], 0.0) for context in contexts]
        return [(f"Garbled is father of {len(c)}", float(len(c) == 2)) for c in contexts]

    def spy(training, *rest):
        start = training.method.plm.tokens.weight.clone()
        method = optimise(training, *rest)
        end = method.plm.tokens.weight.clone()
        trainings[training.name] = vars(training) | {"start": start, "end": end}
        return method

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Method, "say", say)
        patch.setattr(train, "optimise", spy)
        methods = ["--method", "icap", "finetune", "prefix-single", "qa", "--only-taught"]
        run = Run.open(smoke(tmp_path_factory.mktemp("scripted"), *methods))
    return run, trainings, load_dataset("world", sizes=(7, 7, 7)).splits


CHAINS = {
    "icap": [f"Garbled is father of {step}" for step in (1, 2, 3)],
    "icap-stopper": [f"Garbled is father of {step}" for step in (1, 2)],
    "icap-taught": [f"Taught is father of {step}" for step in (1, 2, 3)],
    "prefix-single": ["Garbled is father of 1"],
}


@pytest.mark.parametrize("row", CHAINS)
def test_each_kind_of_row_recalls_in_its_way_and_its_reader_learns_from_that(scripted, row):
    run, trainings, splits = scripted
    assert run.chains(row, "test", splits["test"]) == [CHAINS[row]] * 7
    assert {p["answer"] for p in run.predictions(row)} == {CHAINS[row][-1]}
    for given, split in (("pairs", "train"), ("valid", "valid")):
        expected = data.reader_pairs(splits[split], [CHAINS[row]] * 7)
        assert trainings[f"reader-{row}"][given] == expected


def test_each_training_gets_its_own_view_of_the_training_split(scripted):
    run, trainings, splits = scripted
    examples = splits["train"]
    assert trainings["icap"]["pairs"] == data.step_pairs(examples)
    assert trainings["icap"]["valid"] == data.step_pairs(splits["valid"])
    assert trainings["prefix-single"]["pairs"] == data.single_pass_pairs(examples)
    assert trainings["oracle"]["pairs"] == data.reader_pairs(examples, [e.facts for e in examples])
    assert trainings["qa"]["pairs"] == data.reader_pairs(examples, [[]] * 7)
    taught = {pair.target for pair in trainings["enhance"]["pairs"]}
    assert taught == {fact for split in splits.values() for e in split for fact in e.facts}
    assert run.known() == dict.fromkeys(taught, False)  # it says "Mended" for every object


def test_each_training_starts_from_the_right_weights(scripted):
    _, trainings, _ = scripted
    enhanced, oracle = trainings["enhance"]["end"], trainings["oracle"]
    assert not torch.equal(enhanced, trainings["enhance"]["start"])
    assert not torch.allclose(oracle["start"], enhanced, atol=0.02)
    for name, own in trainings.items():
        if name not in ("enhance", "oracle"):
            assert torch.equal(own["start"], oracle["end"] if "reader" in name else enhanced), name


def test_a_single_pass_does_not_cut_a_name_that_holds_the_joiner(parts, monkeypatch):
    facts = ["Al is director of Love; Actually", "A; B; C is child of Al", "x is y of z"]
    monkeypatch.setattr(Method, "say", lambda *_: [("; ".join(facts), 0.0)])
    scope = Scope(parts, 3, facts)
    assert evaluate.recall_chains(Method(parts), ["q"], scope, "single") == [Chain(facts)]


@pytest.mark.slow
def test_the_default_run_learns_to_recall_held_out_facts(tmp_path):
    train.main(["--out", str(tmp_path), "--device", "cpu"])
    result = json.loads((tmp_path / "results.json").read_text())
    scores = result["rows"]
    assert result["knowledge"] > 95 and scores["oracle"]["em"] > 95
    assert scores["unprompted"]["evi_r_star"] < 50 < 98 <= scores["icap"]["evi_r_star"]
    assert scores["icap-stopper"]["stop_accuracy"] > 90 and scores["icap-stopper"]["em"] > 90
