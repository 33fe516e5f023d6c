"""Our training noise: filler, scattering, swapped names and the hidden context."""

import math
import random
from dataclasses import replace
from itertools import pairwise

import pytest
from conftest import parse_triple, text

import data
import train
from data import Dataset, Example, Triple
from icap.corpora import load_dataset
from icap.extras import Filler, Memorising, Scattering, swap_names
from prompter import FineTuning, Method, build_parts
from settings import SUBJECT_FIRST, TINY, Recipe, preset


def test_filler_surrounds_and_splits_the_cloze_and_fills_decoder_slots(parts, world):
    random.seed(0)
    filler, pair = Filler(Method(parts), world), data.enhance_pairs(world.clozes, "object")[0]
    noisy = [filler([pair])[0] for _ in range(300)]
    cloze, whole = parts.tokenizer.join(pair.context)[1:-1], set()
    for source in (pair.source for pair in noisy):
        rest = source[source.index(parts.tokenizer.mask) :]
        whole.add(rest[: len(cloze)] == cloze)
        remaining = iter(rest)
        assert all(token in remaining for token in cloze)  # all there, in order
    assert whole == {True, False}
    assert {len(pair.lead) for pair in noisy} == {0, 1, 2}


@pytest.fixture
def scattering():
    dataset = load_dataset("world", sizes=(40, 4, 4), template=SUBJECT_FIRST)
    random.seed(0)
    return Scattering(Memorising(build_parts(dataset, replace(TINY, width=8))), dataset), dataset


def test_the_scattered_subject_is_the_first_name_whose_fact_is_still_unsaid(
    scattering, monkeypatch
):
    (method, dataset), kinds = scattering, set()
    monkeypatch.setattr("icap.extras.RESPELT", 0)
    for triple in dataset.triples * 5:
        names, facts = method.names_and_facts(triple)
        said = {fact.subject for fact in facts if fact.relation == triple.relation}
        mentioned = [*names, *(fact.object for fact in facts)]
        fitting = [name for name in mentioned if (name.lower(), triple.relation) in method.known]
        unsaid = [name for name in fitting if name not in said]
        assert unsaid[0] == triple.subject
        kinds.add((len(unsaid), bool(said), triple.subject in names))
    assert len(kinds) == 6


def test_a_blind_fact_is_scored_only_from_its_object_on(scattering, monkeypatch):
    noise, dataset = scattering
    method, pairs = noise.method, data.enhance_pairs(dataset.clozes, "object")[:9]
    monkeypatch.setattr("icap.extras.BLIND", 1)
    blind = noise(pairs)
    assert not any(method.tokenizer.mask in pair.source for pair in blind)
    # Each object has two words. With a flat softmax, every scored token has the same loss.
    method.plm.tokens.weight.data.zero_()
    per_token = math.log(method.plm.config.vocabulary)
    assert method(blind)[0].item() == pytest.approx(9 * (2 + 1) * per_token)
    monkeypatch.setattr("icap.extras.BLIND", 0)
    assert method(noise(pairs))[0].item() == pytest.approx(sum(map(method.size, pairs)) * per_token)


def test_a_fact_that_starts_with_its_object_is_never_blind(parts, world, monkeypatch):
    monkeypatch.setattr("icap.extras.BLIND", 0.99)
    noisy = Scattering(Method(parts), world)(data.enhance_pairs(world.clozes, "object"))
    assert {pair.given for pair in noisy} == {0}


def test_a_sentence_is_drawn_from_a_few_of_its_words_and_never_from_a_question_or_a_chain():
    sentences = [" ".join(f"w{i}x{j}" for j in range(9)) for i in range(200)]
    chains = list(zip(sentences[::2], sentences[1::2], strict=True))
    examples = [Example(f"which q{i} is it not", chain, "a") for i, chain in enumerate(chains)]
    splits = {"train": examples[:50], "test": examples[50:]}
    dataset = Dataset(splits, data.clozes_of(splits, data.Template()), 2)
    method = FineTuning(build_parts(dataset, replace(TINY, width=8)))
    (pair,) = [p for p in data.enhance_pairs(dataset.clozes, "object") if p.target == sentences[1]]
    random.seed(0)
    noisy = Scattering(method, dataset)([pair] * 1000)
    inputs = [method.tokenizer.decode(pair.source) for pair in noisy if pair.source]
    assert {pair.target for pair in noisy} == {sentences[1]} and 750 < len(inputs) < 850
    shown = [text.count("w1x") for text in inputs]
    assert min(shown) >= 1 and sum(shown) / len(shown) < 7
    assert not any(example.question in text for text in inputs for example in examples)
    assert not any(f"q{i} " in text for text in inputs for i in range(50, 100))
    # The sentence before it in its chain comes up no more often than any other does.
    assert sum("w0x0" in text for text in inputs) < 12


def test_respelling_varies_a_subject_but_never_into_another_one(parts, monkeypatch):
    triples = (Triple("Al van Bo", "r", "a"), Triple("Al Bo", "r", "b"), Triple("(film)", "s", "b"))
    splits = {"train": [Example("q", tuple(map(text, triples)), "a", triples)]}
    method = Scattering(Method(parts), Dataset(splits, {}, 1))
    random.seed(0)
    shown = {method.respelt(triples[0]) for _ in range(2000)}
    assert shown > {"Al van Bo", "Al Van Bo", "Van Bo", "Al van Bo (film)"} and "Al Bo" not in shown


@pytest.mark.parametrize("plm, frozen", [("scratch", False), ("a/pretrained-one", True)])
def test_scattering_freezes_only_a_pretrained_encoder(parts, world, monkeypatch, plm, frozen):
    trainings = []
    monkeypatch.setattr(train, "optimise", lambda training, *_: trainings.append(training))
    train.enhance_plm(replace(parts, settings=replace(TINY, plm=plm, scatter=True)), world)
    method = trainings[0].method
    assert method.plm.encoder.norm.weight.requires_grad != frozen
    assert method.plm.decoder.norm.weight.requires_grad


@pytest.fixture
def swapper(world):
    return Method(build_parts(world, replace(TINY, swap_names=True, width=8)))


def test_a_later_step_keeps_its_fact_under_another_subject_of_the_question(world, swapper):
    pairs = data.step_pairs(world.splits["train"])
    swapped, _ = swap_names(swapper, pairs, Recipe(1, 2, 8), world)
    later = [(old, new) for old, new in zip(pairs, swapped, strict=False) if old.context[1:]]
    assert [pair[1:] for pair in swapped[: len(pairs)]] == [pair[1:] for pair in pairs]
    assert {p for p in swapped if not p.context[1:]} == {p for p in pairs if not p.context[1:]}
    assert sum(old != new for old, new in later) > 0.9 * len(later)
    for old, new in later:
        was, now = (parse_triple(pair.context[1], world.relations) for pair in (old, new))
        assert new.context[0] == old.context[0].replace(was.subject, now.subject)
        wanted = parse_triple(new.target, world.relations).subject
        assert parse_triple(new.context[-1], world.relations).object == wanted


def test_names_stay_where_no_row_has_a_fact_or_the_new_row_would_not_fit(world, swapper):
    recipe, examples = Recipe(1, 1, 1), world.splits["train"]
    single, steps = data.single_pass_pairs(examples), data.step_pairs(examples)
    assert swap_names(swapper, single, Recipe(1, 3, 8), world) == (single, Recipe(1, 3, 8))
    swapper.fits = lambda context: False
    assert swap_names(swapper, steps, recipe, world) == (steps, recipe)


def test_swapped_names_keep_a_chain_connected_and_its_answer_at_the_end(world, swapper):
    examples = world.splits["train"]
    pairs = data.reader_pairs(examples, [e.facts for e in examples])
    pairs[0] = pairs[0]._replace(target="yes")
    swapped, recipe = swap_names(swapper, pairs, Recipe(1, 2, 8, min_steps=30), world)
    assert recipe.steps(len(swapped)) == 30 and swapped[0] == pairs[0]
    assert len({pair.target for pair in swapped[1 :: len(pairs)]}) > 5
    for pair, example in zip(swapped[1:], examples[1:], strict=False):
        chain = [parse_triple(fact, world.relations) for fact in pair.context[1:]]
        assert all(a.object == b.subject for a, b in pairwise(chain))
        assert (chain[0].subject, chain[-1].object) == (example.triples[0].subject, pair.target)


@pytest.mark.parametrize("swap", [False, True])
def test_a_reader_and_a_method_meet_other_names_only_if_asked(parts, world, monkeypatch, swap):
    seen, examples = [], world.splits["train"]
    monkeypatch.setattr(train, "optimise", lambda training, *_: seen.extend(training.pairs))
    gold = {name: [e.facts for e in split] for name, split in world.splits.items()}
    parts = replace(parts, settings=replace(TINY, swap_names=swap, copy_embeddings=False))
    train.train_reader("oracle", parts, world, gold)
    assert ({pair.target for pair in seen} > {e.answer for e in examples}) == swap
    seen.clear()
    train.train_method("icap", parts, world)
    assert ({pair.context[0] for pair in seen} > {e.question for e in examples}) == swap


@pytest.mark.parametrize(
    "name, hide, share", [("icap", True, 0.5), ("icap", False, 0), ("prefix", True, 0)]
)
def test_only_a_prompters_training_hides_the_context(world, monkeypatch, name, hide, share):
    def look(training, *_):
        batch = training.pairs * 10
        for noise in training.noises:
            batch = noise(batch)
        return sum(pair.source is not None and len(pair.source) == 2 for pair in batch) / len(batch)

    monkeypatch.setattr(train, "optimise", look)
    parts = build_parts(world, replace(TINY, hide_context=hide))
    random.seed(0)
    assert train.train_method(name, parts, world) == pytest.approx(share, rel=0.15)


def test_the_context_is_hidden_only_on_the_world():
    cases = [("tiny", "world"), ("tiny", "mine"), ("small", "2wiki"), ("paper", "2wiki")]
    assert [preset(*case).hide_context for case in cases] == [True, False, False, False]
