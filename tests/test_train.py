"""The loop and the stages."""

import json
from dataclasses import replace

import pytest
import torch
from conftest import (
    CPU,
    EXAMPLE,
    NO_SCALER,
    gradients,
    optimise,
    output,
    parse_flags,
    ragged,
    refusal,
    results,
    rows_of,
    save_bart,
    smoke,
)

import data
import evaluate
import train
from icap.method import describe
from icap.rows import Row
from icap.runs import Run
from icap.tokenizer import SPECIALS
from model import Bart
from prompter import METHODS, FineTuning, ICap, Method
from settings import Recipe, Settings

ROWS = {"unprompted", "icap", "icap-stopper", "qa", "oracle"} | {
    name + form for name in ("prompt", "prefix", "finetune") for form in ("", "-single")
}
ROWS |= {f"{name}-taught" for name in ("unprompted", "icap", "prompt", "prefix", "finetune")}
ON_TRIPLES = {"pointer", "pointer-stopper", "pointer-taught"}


def test_accumulation_gives_the_whole_batchs_gradient(parts, world):
    method, found = ICap(parts), []
    assert len({len(pair.target) for pair in ragged(world)}) > 2
    for size in (8, 2, 3):
        train.backward(method, method, ragged(world), replace(CPU, micro_batch=size), NO_SCALER)
        found.append(gradients(method))
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=1e-3, atol=1e-5)


def test_the_learning_rate_rises_for_six_percent_and_then_falls():
    shares = [train.schedule(step, 100) for step in range(1, 101)]
    assert shares[:6] == pytest.approx([i / 6 for i in range(1, 7)])
    assert shares[5:] == pytest.approx([i / 95 for i in range(95, 0, -1)])
    assert train.schedule(1, 1) == 1


def test_training_ends_with_the_best_epochs_weights(parts, world, monkeypatch):
    method, seen, scores = METHODS["prompt"](parts), [], iter([(0.1, 1), (0.5, 2), (0.5, 3)])

    def validate(*_):
        seen.append(method.vectors.clone())
        return next(scores)

    monkeypatch.setattr(evaluate, "validate", validate)
    optimise("prompt", method, Recipe(0.1, 3, 8), ragged(world), ragged(world))
    assert torch.equal(method.vectors, seen[1]) and not torch.equal(seen[1], seen[2])


def test_the_world_gets_every_row(finished):
    assert set(rows_of(finished)) == ROWS | ON_TRIPLES
    assert set(rows_of(finished)["qa"]) == {"n", "em", "f1"}
    assert "stop_accuracy" in rows_of(finished)["icap-stopper"]


@pytest.mark.parametrize(
    "name, metrics",
    [
        ("2wiki", "evi_r evi_r_star ans_r ans_r_hat em f1"),
        ("r4c", "ans_r ans_r_hat em f1"),
        ("lot", "evi_r evi_r_star em"),
    ],
)
def test_every_method_runs_on_each_of_the_papers_datasets(shared, tmp_path, name, metrics):
    flags = ["--dataset", name, "--data-dir", shared / "data", "--preset", "tiny", "--scatter"]
    rows = rows_of(smoke(tmp_path / "run", *flags, "--method", "all", "--max-examples", 3))
    assert set(rows) == ROWS | (ON_TRIPLES if name == "2wiki" else set())
    assert set(rows["icap"]) == {"n", "exact", *metrics.split()}


def test_the_small_preset_slices_the_papers_data_but_not_yours():
    assert parse_flags(["--dataset", "r4c", "--max-examples", "50"])[0].sizes == (50, 40, 50)
    assert parse_flags(["--dataset", str(EXAMPLE)])[0].sizes == (0, 0, 0)


@pytest.mark.parametrize("lengths", [(0, 2), (2, 0), (0, 0)])
def test_either_prompt_may_be_empty(tmp_path, lengths):
    names = ["icap", "prompt", "prefix"]
    flags = [flag for name in names for flag in (f"--{name}-lengths", *lengths)]
    run = Run.open(smoke(tmp_path, "--method", *names, *flags, "--steps", 1))
    assert run.trained["prompt"] == 16 * sum(lengths)
    assert len(json.loads(run.predictions_path("icap").read_text().split("\n")[0])["recalled"]) == 1


def changed_by(folder, finished, *flags):
    ours = Run.open(smoke(folder, "--stage", "enhance", *flags)).parts().plm.state_dict()
    plain = Run.open(finished).parts().plm.state_dict()
    return {key for key in plain if not torch.equal(plain[key], ours[key])}, set(plain)


def test_the_controls_reset_what_they_say(tmp_path, finished):
    assert changed_by(tmp_path / "a", finished, "--control", "random-embedding")[0] == {
        "tokens.weight"
    }
    changed, everything = changed_by(tmp_path / "b", finished, "--control", "random-model")
    assert {key for key in everything if key.endswith("weight")} <= changed


def test_another_runs_plm_can_be_used_unchanged_with_a_frozen_prompter(tmp_path, finished):
    flags = ["--plm", finished / "plm", "--no-enhance", "--reader", "scratch"]
    flags += ["--freeze-prompter", "--stopper-weight", 0]
    assert not changed_by(tmp_path, finished, *flags)[0]
    run = Run.open(smoke(tmp_path, *flags))
    assert run.trained["icap"] == 8 * 16 + 16 * 16 + 17 * 500 + 501 * 100 + 101 * 2
    assert "icap-stopper" not in results(run)["rows"]


def test_a_plm_without_a_mask_row_cannot_be_enhanced(tmp_path, parts):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    save_bart(Bart(replace(parts.plm.config, vocabulary=4)), tmp_path / "plm")
    (tmp_path / "plm" / "vocab.txt").write_text("\n".join(words))
    assert "no embedding for <mask>" in refusal(smoke, tmp_path / "run", "--plm", tmp_path / "plm")


def test_a_tokenizer_larger_than_the_embedding_table_is_refused(tmp_path, parts):
    save_bart(Bart(replace(parts.plm.config, vocabulary=9)), tmp_path / "plm")
    parts.tokenizer.save(tmp_path / "plm")
    assert "has only 9 rows" in refusal(smoke, tmp_path / "run", "--plm", tmp_path / "plm")


def test_a_bart_with_word_pieces_is_credited_with_the_facts_it_has_memorised(tmp_path, parts):
    words = (
        "[PAD] [UNK] is of , 北 京 中 国 首 都 paris capital fr ##ance ? [CLS] [SEP] [MASK]".split()
    )
    save_bart(Bart(replace(parts.plm.config, vocabulary=len(words))), tmp_path / "plm")
    (tmp_path / "plm" / "vocab.txt").write_text("\n".join(words), encoding="utf-8")
    facts = [["中国", "首都", "北京"], ["France", "capital", "Paris,France"]]
    for split in data.SPLITS:
        row = {"question": "首都?", "answer": "北京", "facts": facts}
        (tmp_path / f"{split}.jsonl").write_text(json.dumps(row))
    flags = ["--dataset", tmp_path, "--preset", "tiny", "--plm", tmp_path / "plm", "--no-filler"]
    run = smoke(tmp_path / "run", *flags, "--max-steps", 100, "--stage", "enhance")
    assert results(Run.open(run))["knowledge"] == 100


@pytest.mark.parametrize(
    "name", ["bytes", pytest.param("facebook/bart-base", marks=pytest.mark.pretrained)]
)
def test_a_pretrained_plm_writes_each_fact_as_the_dataset_does(tmp_path, parts, world, name):
    if name == "bytes":  # BART's kind of tokenizer, with no merges
        name, tokens = str(tmp_path), [*SPECIALS, "Ġ", *map(chr, range(33, 127))]
        save_bart(Bart(replace(parts.plm.config, vocabulary=len(tokens))), tmp_path)
        (tmp_path / "vocab.json").write_text(json.dumps({t: i for i, t in enumerate(tokens)}))
        (tmp_path / "merges.txt").write_text("#version: 0.2\n")
    tokenizer = describe("plm", world, Settings(plm=name), None).tokenizer
    facts = list(world.clozes)
    assert [tokenizer.decode(tokenizer.encode(fact)) for fact in facts] == facts


@pytest.mark.pretrained
@pytest.mark.parametrize("random", [False, True])
def test_bert_tiny_prompts_a_plm_with_another_vocabulary(tmp_path, random):
    flags = ["--prompter", "google/bert_uncased_L-2_H-128_A-2", "--freeze-prompter"]
    run = Run.open(smoke(tmp_path, *flags, *["--random-prompter"] * random))
    assert (run.load("icap").prompter.encoder.norm.weight == 1).all() == random
    assert "em" in results(run)["rows"]["icap"]


def test_the_loop_clips_follows_the_schedule_and_shuffles_each_epoch(parts, world, monkeypatch):
    method, backward, batches, steps = FineTuning(parts), train.backward, [], []

    def step(optimizer):
        (group,) = optimizer.param_groups
        norm = torch.nn.utils.get_total_norm([p.grad for p in group["params"]])
        steps.append((group["lr"], norm.item()))

    monkeypatch.setattr(torch.optim.AdamW, "step", step)
    monkeypatch.setattr(train, "backward", lambda *a: batches.append(a[2]) or backward(*a))
    optimise("any", method, Recipe(0.6, 3, 99), data.step_pairs(world.splits["train"]))
    assert steps == [pytest.approx((lr, 1), rel=1e-3) for lr in (0.6, 0.4, 0.2)]
    assert batches[0] != batches[1] and set(batches[0]) == set(batches[1])


def test_a_valid_target_is_exact_only_if_every_token_is(parts):
    method, word = Method(parts), parts.tokenizer.encode("father")[0]
    parts.plm.logit_bias[0, word] = 100  # right but for the end
    assert evaluate.validate(method, [data.Pair(("Who",), "father")], CPU)[0] == 0


def test_a_group_of_parameters_keeps_its_own_rate_and_is_clipped_with_the_rest(
    parts, world, monkeypatch
):
    method, seen = ICap(parts), []
    others = [p for p in method.parameters() if p.requires_grad and p is not method.slots]
    groups = [{"params": others}, {"params": [method.slots], "lr": 6.0}]
    monkeypatch.setattr(train, "build_optimizer", lambda _, lr: torch.optim.AdamW(groups, lr))

    def step(optimizer):
        norm = torch.nn.utils.get_total_norm([p.grad for p in (*others, method.slots)])
        seen.append((*(group["lr"] for group in optimizer.param_groups), norm.item()))

    monkeypatch.setattr(torch.optim.AdamW, "step", step)
    optimise("any", method, Recipe(0.6, 3, 99), data.step_pairs(world.splits["train"]))
    assert seen == [pytest.approx((lr, 10 * lr, 1), rel=1e-3) for lr in (0.6, 0.4, 0.2)]


def test_the_output_names_the_additions_that_were_on(finished, tmp_path, capsys):
    line = "filler, hiding the context, copied embeddings, the pointer, only taught"
    assert line in output(capsys, finished)
    smoke(
        tmp_path,
        "--no-filler",
        "--no-hide-context",
        "--no-copy-embeddings",
        "--read-rows",
        "oracle",
    )
    assert "Our additions to the paper: none." in capsys.readouterr().out


def test_every_part_follows_the_template_and_two_wordings_can_be_compared(
    finished, tmp_path, capsys, monkeypatch
):
    asked, say = [], Method.say

    def saying(method, contexts, limit, *_):
        asked.extend(context[0] for context in contexts if isinstance(context[0], data.Cloze))
        return [("Al: father = Bo", stop) for _, stop in say(method, contexts, limit)]

    monkeypatch.setattr(Method, "say", saying)
    flags = [
        "--template",
        "{subject}: {relation} = {object}",
        "--method",
        "icap",
        "pointer",
    ]
    run = Run.open(smoke(tmp_path, *flags, "--scatter", "--swap-names", "--read-rows", "oracle"))
    assert all(" = " in fact for fact in [*run.known(), *run.gold[0].facts])
    assert asked and all(own.before.endswith(" =") for own in asked)
    (other,) = json.loads(output(capsys, finished, tmp_path, "--compare", "--json"))["others"]
    assert other["changed"]["--template"][1] == flags[1] and "exact" in other["rows"]["icap"]


@pytest.mark.parametrize("name", ["icap", "pointer"])
@pytest.mark.parametrize("weight, counts", [(0.1, True), (0, False)])
def test_a_valid_step_is_right_only_if_the_stopper_is_too(parts, world, name, weight, counts):
    parts = replace(parts, settings=Settings(stopper_weight=weight), relations=world.relations)
    method, pairs = Row(name).method(parts), data.step_pairs(world.examples)
    method.forward = lambda piece: (torch.ones(()), {}, torch.ones(sum(map(method.size, piece))))
    list(method.stopper.parameters())[-1].data = torch.tensor([-99.0, 99.0])  # It always stops.
    share = sum(pair.last for pair in pairs) / len(pairs)
    assert share < 1 and evaluate.validate(method, pairs)[0] == (share if counts else 1)


def test_a_method_with_tied_layers_is_saved_and_loads_as_it_was(tmp_path, monkeypatch):
    class Tied(ICap):
        def __init__(self, parts):
            super().__init__(parts)
            self.emb, self.table = self.prompter.tokens, self.plm.tokens
            self.register_buffer("corner", self.slots.data[1:, 1:].T)

    trained, optimise = {}, train.optimise
    monkeypatch.setitem(METHODS, "tied", Tied)
    monkeypatch.setattr(
        train, "optimise", lambda t, *a: trained.setdefault(t.name, optimise(t, *a))
    )
    loaded = Run.open(smoke(tmp_path, "--method", "tied", "--read-rows", "oracle")).load("tied")
    torch.testing.assert_close(loaded.state_dict(), trained["tied"].state_dict(), rtol=0, atol=0)
    assert loaded.emb is loaded.prompter.tokens
