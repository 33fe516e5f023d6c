"""The training noise of `filler.py`: filler, scattering, respelling and swapped names."""

import random
import re
from dataclasses import replace
from itertools import pairwise

import pytest

import data
import train
from data import Dataset, Example, Triple
from filler import FillerTuning, RespellTuning, ScatterTuning, with_names_swapped
from prompter import Method, build_parts
from settings import TINY, Recipe, Settings, preset
from tokenizer import Tokenizer


def test_filler_surrounds_and_splits_the_cloze_and_fills_decoder_slots(parts, world):
    random.seed(0)
    method, context = FillerTuning(parts, world), data.enhance_pairs(world.clozes, "object")[0][0]
    cloze, whole = parts.tokenizer.join(context)[1:-1], set()
    for source in (method.source(context) for _ in range(300)):
        rest = source[source.index(parts.tokenizer.mask) :]
        whole.add(rest[: len(cloze)] == cloze)
        remaining = iter(rest)
        assert all(token in remaining for token in cloze)  # all there, in order
    assert whole == {True, False}
    slots = [method.prompt([context])[0].decoder for _ in range(60)]
    assert {None if own is None else own.shape[1] for own in slots} == {None, 1, 2}


def test_scattering_leaves_one_unsaid_subject_for_the_cue(parts, world):
    random.seed(0)
    method, rivals, opened = ScatterTuning(parts, world), 0, 0
    for triple in list(method.triples.values()) * 5:
        names, sentences = method.scatter(triple)
        said = [data.parse_triple(sentence, world.relations) for sentence in sentences]
        done = {t.subject for t in said if t.text in world.clozes and t.relation == triple.relation}
        mentioned = {*names, *(t.object for t in said), *(t.subject for t in said)}
        fitting = {name for name in mentioned if (name, triple.relation) in method.known}
        assert fitting - done == {triple.subject}
        rivals += len(done)
        opened += triple.subject not in names
    assert rivals > 0 and opened > 0


def test_a_scattered_source_has_the_cue_and_then_the_subject(parts, world):
    method = ScatterTuning(parts, world)
    for cloze, triple in method.triples.items():
        source = method.source((cloze,))
        text = parts.tokenizer.decode(source[source.index(parts.tokenizer.mask) :])
        assert re.fullmatch(f"is {triple.relation} of.* {triple.subject}.*", text)


def test_respelling_varies_a_subject_but_never_into_another_one(parts):
    triples = (Triple("Al van Bo", "r", "a"), Triple("Al Bo", "r", "b"), Triple("(film)", "s", "b"))
    splits = {"train": [Example("q", tuple(t.text for t in triples), "a", triples)]}
    tokenizer = Tokenizer.from_words(["a b is r of Al van Van Bo (film)"])
    method = RespellTuning(replace(parts, tokenizer=tokenizer), Dataset(splits, {}, 1))
    random.seed(0)
    sources = [method.source((triples[0].clozes[-1],)) for _ in range(500)]
    shown = {tokenizer.decode(source).removeprefix("is r of ") for source in sources}
    assert shown > {"Al van Bo", "Al Van Bo", "Van Bo", "Al van Bo (film)"} and "Al Bo" not in shown
    assert not any(tokenizer.encode("unheard")[0] in source for source in sources)


@pytest.fixture
def swapper(world):
    return Method(build_parts(world, Settings(swap_names=True, width=8)))


def test_a_later_step_keeps_its_fact_under_another_subject_of_the_question(world, swapper):
    pairs = data.step_pairs(world.splits["train"])
    swapped, _ = with_names_swapped(pairs, world, Recipe(1, 2, 8), swapper)
    later = [(old, new) for old, new in zip(pairs, swapped, strict=False) if old.context[1:]]
    assert [pair[1:] for pair in swapped[: len(pairs)]] == [pair[1:] for pair in pairs]
    assert {p for p in swapped if not p.context[1:]} == {p for p in pairs if not p.context[1:]}
    assert sum(old != new for old, new in later) > 0.9 * len(later)
    for old, new in later:
        was, now = (data.parse_triple(pair.context[1], world.relations) for pair in (old, new))
        assert new.context[0] == old.context[0].replace(was.subject, now.subject)
        wanted = data.parse_triple(new.target, world.relations).subject
        assert data.parse_triple(new.context[-1], world.relations).object == wanted


def test_names_stay_where_no_row_has_a_fact_or_the_new_row_would_not_fit(world, swapper):
    recipe, examples = Recipe(1, 1, 1), world.splits["train"]
    single, steps = data.single_pass_pairs(examples), data.step_pairs(examples)
    assert with_names_swapped(single, world, Recipe(1, 3, 8), swapper) == (single, Recipe(1, 3, 8))
    swapper.fits = lambda context: False
    assert with_names_swapped(steps, world, recipe, swapper) == (steps, recipe)


def test_swapped_names_keep_a_chain_connected_and_its_answer_at_the_end(world, swapper):
    examples = world.splits["train"]
    pairs = data.reader_pairs(examples, [e.facts for e in examples])
    pairs[0] = pairs[0]._replace(target="yes")
    swapped, recipe = with_names_swapped(pairs, world, Recipe(1, 2, 8, min_steps=30), swapper)
    assert recipe.steps(len(swapped)) == 30 and swapped[0] == pairs[0]
    assert len({pair.target for pair in swapped[1 :: len(pairs)]}) > 5
    for pair, example in zip(swapped[1:], examples[1:], strict=False):
        chain = [data.parse_triple(fact, world.relations) for fact in pair.context[1:]]
        assert all(a.object == b.subject for a, b in pairwise(chain))
        assert (chain[0].subject, chain[-1].object) == (example.triples[0].subject, pair.target)


@pytest.mark.parametrize("swap", [False, True])
def test_a_reader_and_a_method_meet_other_names_only_if_asked(parts, world, monkeypatch, swap):
    seen, examples = [], world.splits["train"]
    monkeypatch.setattr(
        train, "optimise", lambda name, method, recipe, pairs, *_: seen.extend(pairs)
    )
    gold = {name: [e.facts for e in split] for name, split in world.splits.items()}
    parts = replace(parts, settings=replace(TINY, swap_names=swap))
    train.train_reader("oracle", parts, world, gold)
    assert ({pair.target for pair in seen} > {e.answer for e in examples}) == swap
    seen.clear()
    train.train_method("icap", parts, world)
    assert ({pair.context[0] for pair in seen} > {e.question for e in examples}) == swap


def test_each_round_of_enhancement_trains_with_its_own_noise(parts, world, monkeypatch):
    shown, context = {}, next(iter(world.clozes.values()))[-1:]

    def note(name, method, *_):
        shown[name] = {parts.tokenizer.decode(method.source(tuple(context))) for _ in range(50)}

    monkeypatch.setattr(train, "optimise", note)
    recipes = dict.fromkeys(["enhance", "respell", "scatter"], Recipe(1, 1, 1))
    settings = Settings(filler=False, respell=True, scatter=True, recipes=recipes)
    train.enhance_plm(replace(parts, settings=settings), world)
    (plain,) = shown["enhance"]
    opening = plain.partition(" of ")[0]
    assert shown["respell"] > {plain} and all(text.startswith(opening) for text in shown["respell"])
    assert not all(text.startswith(opening) for text in shown["scatter"])


@pytest.mark.parametrize(
    "name, hide, share", [("icap", True, 0.5), ("icap", False, 0), ("prefix", True, 0)]
)
def test_only_a_prompters_training_hides_the_context(world, monkeypatch, name, hide, share):
    def hidden(method):
        return sum(len(method.source(("Who",))) == 2 for _ in range(400)) / 400

    def look(name, method, *_):
        seen.extend([hidden(method.train()), hidden(method.eval())])

    monkeypatch.setattr(train, "optimise", look)
    parts, seen = build_parts(world, replace(TINY, hide_context=hide)), []
    method = train.train_method(name, parts, world)
    assert seen == [pytest.approx(share, rel=0.15), 0] and hidden(method.train()) == 0


def test_the_context_is_hidden_only_on_the_world():
    cases = [("tiny", "world"), ("tiny", "mine"), ("small", "2wiki"), ("paper", "2wiki")]
    assert [preset(*case).hide_context for case in cases] == [True, False, False, False]
