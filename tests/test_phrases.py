"""The inputs from which enhancement teaches a plain sentence."""

import random

import pytest

from data import span_clozes
from icap.extras import Phrases, mentioning, words_of
from icap.tokenizer import Tokenizer


class Letters:
    """A tokenizer whose tokens are characters, so that an input can be read."""

    separator = ["|"]
    encode = staticmethod(list)


def inputs(sentences, sentence):
    random.seed(0)
    phrases = Phrases(sentences, [" ~"], Letters())
    return ["".join(phrases.scattered(sentence)) for _ in range(500)]


def words(text):
    return set(text.replace("|", " ").split())


@pytest.fixture
def grid():
    """Neither its subject nor its object alone tells one of these sentences from the others."""
    return [
        f"The s{i} {'does not have' if (i + j) % 2 else 'has'} a o{j}"
        for i in range(30)
        for j in range(30)
    ]


def test_phrases_are_added_until_they_tell_the_sentence_from_the_others(grid):
    assert all({"s3", "o4"} <= words(text) for text in inputs(grid, "The s3 does not have a o4"))


def test_most_inputs_do_not_give_away_a_common_word(grid):
    alone = [text for text in inputs(grid, "The s3 does not have a o4") if "|" not in text]
    assert 0.05 < sum("not" in words(text) for text in alone) / len(alone) < 0.3


def test_a_common_word_stays_if_the_sentence_cannot_be_found_without_it():
    sentences = [f"The s{i} {verb} boats" for i in range(50) for verb in ("builds", "sells")]
    alone = [text for text in inputs(sentences, "The s3 sells boats") if "|" not in text]
    assert len(alone) > 100 and all("sells" in words(text) for text in alone)


def test_a_subject_that_another_sentence_mentions_is_not_among_the_phrases_too():
    sentences = [f"The s{i} is near o{i}" for i in range(50)]
    parts = [text.partition("|") for text in inputs(sentences, sentences[3])]
    mentioned = [phrases for phrases, _, whole in parts if "s3" in words(whole)]
    assert len(mentioned) > 100 and not any("s3" in words(phrases) for phrases in mentioned)


@pytest.mark.parametrize("sentences", [["Yes"], ["雨", "雨が降る"], ["a b", "b a", "a b c", "a a"]])
def test_tiny_sentences_and_those_with_the_same_words_get_inputs_too(sentences):
    for sentence in sentences:
        assert all(text.strip(" ~|") for text in inputs(sentences, sentence))


def test_a_mention_is_never_only_the_first_word():
    random.seed(0)
    opening = [" The", " Tern", " sails"]
    assert all("Tern" in mentioning("x y z", opening) for _ in range(100))


def test_most_inputs_make_the_plm_find_the_opening_from_the_other_words():
    sentences = [f"The s{i} is near o{i} p{i} q{i} r{i}" for i in range(50)]
    alone = [text for text in inputs(sentences, sentences[3]) if "|" not in text]
    assert 0.2 < sum("s3" in words(text) for text in alone) / len(alone) < 0.6


def test_a_name_sometimes_lacks_one_of_its_words():
    sentences = [f"Ann{i} Lee{i} sails" for i in range(50)]
    alone = [words(text) for text in inputs(sentences, sentences[3]) if "|" not in text]
    assert sum("Ann3" in shown and "Lee3" not in shown for shown in alone) > 10
    assert all(shown & {"Ann3", "Lee3"} for shown in alone)


@pytest.mark.parametrize(
    "sentence",
    ["Mark は東京の大学で物理を学んだ", "Mark 在北京大学学习物理", "Mark เรียนฟิสิกส์ที่กรุงเทพ"],
)
def test_one_space_does_not_make_two_words_of_a_script_without_spaces(sentence):
    words = words_of(sentence)
    assert "".join(words) == f" {sentence}" and words[0] == " Mark" and len(words) > 8
    assert len(span_clozes(sentence)[-1].before) > len(sentence) / 2
    assert [word for word, _ in Tokenizer.from_words([sentence]).words(sentence)] == [
        w.strip() for w in words
    ]


def test_phrases_identify_a_sentence_only_if_no_other_has_all_their_words(grid):
    rng, phrases = random.Random(0), Phrases(grid, [], Letters())
    for sentence in rng.sample(grid, 200):
        some = rng.sample(words_of(sentence), rng.randint(1, 4))
        holders = [other for other in grid if {word.strip() for word in some} <= words(other)]
        assert phrases.identify([some]) == (len(holders) == 1)
