"""Experiments from Python: a call works, or it says what is wrong."""

import stat
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from conftest import EXAMPLE, cloze_of, smoke, text

import data
import evaluate
import train
from icap import attention
from icap.corpora import load_dataset
from icap.errors import UserError
from icap.rows import Scope, all_methods
from icap.runs import Run
from model import Prompts
from prompter import METHODS, FineTuning, ICap, Method, build_parts, recall, recall_at_once
from scripts import bench
from settings import TINY

QUICK = replace(TINY, width=16, max_steps=2)


def test_trained_parts_and_a_method_survive_torch_save(world, tmp_path):
    parts = train.enhance_plm(build_parts(world, QUICK), world)
    icap, questions = train.train_method("icap", parts, world), ["Who is the father of Acorn?"]
    torch.save((parts, icap, Scope.of(parts, world)), tmp_path / "all.pt")
    loaded, method, scope = torch.load(tmp_path / "all.pt", weights_only=False)
    expected = evaluate.recall_chains(icap, questions, Scope.of(parts, world))
    assert evaluate.recall_chains(method, questions, scope) == expected
    assert torch.equal(train.train_method("icap", loaded, world).slots, icap.slots)


@pytest.mark.parametrize(
    "call",
    [
        lambda method, scope, e: evaluate.recall_chains(method, e.question, scope),
        lambda method, scope, e: recall(method, e.question, 1, 9),
        lambda method, scope, e: recall_at_once(method, e.question, 9),
        lambda method, scope, e: method.say([e.question], 9),
        lambda method, scope, e: method.say([cloze_of(e.triples[0])], 9),
        lambda method, scope, e: method([data.Pair(e.question, e.answer)]),
        lambda method, scope, e: evaluate.read_answers(method, [e.question], [e.facts[0]], scope),
        lambda method, scope, e: evaluate.read_answers(method, "q", [e.facts], scope),
        lambda method, scope, e: evaluate.score([e], [e.facts[0]]),
        lambda method, scope, e: evaluate.score([e], [e.facts], "a"),
        lambda method, scope, e: data.reader_pairs([e], [e.facts[0]]),
        lambda method, scope, e: replace(e, facts=e.facts[0]),
    ],
)
def test_a_string_in_place_of_a_list_is_refused(parts, world, call):
    with pytest.raises(UserError, match="must be a (list|tuple)"):
        call(ICap(parts), Scope.of(parts, world), world.examples[0])


def test_too_long_an_input_is_refused_with_its_place(parts, world):
    with pytest.raises(UserError, match="question 2 is too long"):
        evaluate.recall_chains(ICap(parts), ["Who", "Who " * 600], Scope.of(parts, world))
    with pytest.raises(UserError, match="has 513 tokens, but the model reads 512"):
        Method(parts).say([("Who" + " Who" * 510,)], 1)


def test_a_method_built_by_hand_has_its_recipes_prompts_unless_lengths_are_given(world):
    class Mine(ICap):
        pass

    parts = build_parts(world, QUICK)
    found = [own(parts).lengths for own in (Mine, METHODS["prefix"], FineTuning)]
    assert found == [(6, 2), (10, 10), (0, 0)]
    assert [len(ICap(replace(parts, lengths=(n, 0))).slots) for n in (0, 3)] == [0, 3]


@pytest.mark.parametrize("training", [True, False])
def test_validation_leaves_a_method_in_the_mode_that_it_was_in(parts, training):
    method = ICap(parts).train(training)
    evaluate.validate(method, [data.Pair(("Who",), "father")])
    assert method.training == method.prompter.training == training


def test_a_dataset_and_its_folder_may_be_a_string_or_a_path(shared):
    assert load_dataset(EXAMPLE) == load_dataset(str(EXAMPLE))
    assert len(load_dataset(Path("r4c"), str(shared / "data"), sizes=(1, 1, 1)).examples) == 3


def test_looking_inside_gives_the_states_and_attention_that_transformers_reports(parts, world):
    method = ICap(parts)
    contexts = [pair.context for pair in data.step_pairs(world.examples)[:4]]
    inside, theirs = attention.look_inside(method, contexts, 5), bench.twin(parts.plm)
    theirs.set_attn_implementation("eager")
    assert inside.facts == [fact for fact, _ in method.say(contexts, 5)]
    assert not inside.encoder_mask.all()
    assert not inside.encoder_states[:, ~inside.encoder_mask].any()

    def embedded(ids, prompts):
        x = parts.plm.tokens(torch.tensor(ids))
        return torch.cat([x[:1], prompts, x[1:]])[None]

    for i, context in enumerate(contexts):
        source, own = method.source(context), (inside.prompts.encoder[i], inside.prompts.decoder[i])
        (said,) = parts.plm.generate([source], Prompts(own[0][None], own[1][None]), 5)
        expected = theirs(
            inputs_embeds=embedded(source, own[0]),
            decoder_inputs_embeds=embedded([2, 0, *said], own[1]),
            output_attentions=True,
            output_hidden_states=True,
        )
        S, T = inside.encoder_mask[i].sum(), inside.decoder_mask[i].sum()
        for ours, reference in [
            (inside.encoder_states[:, i, :S], expected.encoder_hidden_states[1:]),
            (inside.decoder_states[:, i, :T], expected.decoder_hidden_states[1:]),
            (inside.encoder_attention[:, i, :, :S, :S], expected.encoder_attentions),
            (inside.decoder_attention[:, i, :, :T, :T], expected.decoder_attentions),
            (inside.cross_attention[:, i, :, :T, :S], expected.cross_attentions),
        ]:
            torch.testing.assert_close(ours, torch.cat(reference), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", all_methods())
def test_every_method_can_be_looked_into(finished, name):
    method, contexts = Run.open(finished).load(name), [("Who is Acorn",), ("Who", "Acorn is")]
    inside = attention.look_inside(method, contexts, 4)
    assert inside.facts == [fact for fact, _ in method.say(contexts, 4)]
    torch.testing.assert_close(inside.cross_attention[0, :, 0].sum(-1), inside.decoder_mask.float())


@pytest.mark.parametrize(
    "flags",
    [
        "--max-steps 150 --enhance-lr 0.02 --no-filler",
        pytest.param("--plm facebook/bart-base --no-enhance", marks=pytest.mark.pretrained),
    ],
)
def test_the_plain_calls_of_transformers_say_what_a_runs_plm_says(tmp_path, flags):
    run = Run.open(smoke(tmp_path, "--stage", "enhance", "--max-examples", 2, *flags.split()))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "plm")
    bart = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "plm")
    ours, triples = run.load("unprompted"), [t for e in run.gold for t in e.triples]
    for cloze in (cloze_of(triples[0], name) for name in data.Triple._fields):
        typed = f"{cloze.before} <mask>{cloze.after}".strip()
        assert tokenizer(typed)["input_ids"] == ours.source((cloze,))
    clozes = [cloze_of(triple) for triple in triples]
    inputs = tokenizer(["<mask>" + c.after for c in clozes], padding=True, return_tensors="pt")
    said = tokenizer.batch_decode(bart.generate(**inputs), skip_special_tokens=True)
    assert said == [fact for fact, _ in ours.say([(cloze,) for cloze in clozes], 99)]
    assert "--plm" in flags or said == [text(triple) for triple in triples]


def test_weights_can_be_read_by_whoever_can_read_the_rest_of_the_run(finished):
    files = [path for path in finished.rglob("*.*") if path.suffix != ".lock"]
    assert len({stat.S_IMODE(path.stat().st_mode) for path in files}) == 1
