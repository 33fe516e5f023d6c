"""Scattering for a plain sentence: a few of its words call up the whole of it.

    sentence   Shirley Temple served as Chief of Protocol of the United States
    input      of Protocol who Kiss and film Shirley Temple </s></s> Kiss and Tell is a comedy

A sentence names no subject and no relation, so we take its first words, the *opening*, for its
subject. The other sentences in an input are drawn at random, so no input is a chain.
"""

import random

from icap.tokenizer import Tokenizer

KEEPS_OPENING = 0.75
OTHER_SENTENCES = [0.45, 0.40, 0.15]  # These are the chances of no, one and two other sentences.
MENTIONED = 0.5  # This share of the other sentences is made to mention the opening.
Words = list[str]  # Each word has the space before it, so a run of words is joined with "".


def words_of(sentence: str) -> Words:
    """Split a sentence into words or, in a script without spaces, into characters."""
    if " " not in sentence:
        return list(sentence)
    return [f" {word}" for word in sentence.split()]


def cut_up(sentence: str) -> tuple[Words, list[Words]]:
    """Return an opening of two to four words, and the rest in phrases of one to three."""
    words = words_of(sentence)
    start = random.randint(2, 4)
    opening = words[:start]
    phrases = []
    while start < len(words):
        stop = start + random.randint(1, 3)
        phrases.append(words[start:stop])
        start = stop
    return opening, phrases


def mentioning(sentence: str, opening: Words) -> str:
    """Write some of an opening into a sentence, as a fact mentions the subject of the next one."""
    start = random.randrange(min(2, len(opening)))
    mention = opening[start : random.randint(start + 1, len(opening))]
    words = words_of(sentence)
    place = random.randint(min(2, len(words)), len(words))
    words[place : place + random.randint(0, 2)] = mention
    return "".join(words).strip()


class Phrases:
    """Draws the inputs for a dataset's sentences. `loose` holds the tokens of its questions."""

    def __init__(self, sentences: list[str], loose: list[int], tokenizer: Tokenizer) -> None:
        self.sentences = sentences
        self.loose = loose
        self.tokenizer = tokenizer

    def scattered(self, sentence: str) -> list[int]:
        """Return shuffled phrases of this sentence and of others, and then the others in full."""
        opening, phrases = cut_up(sentence)
        share = random.uniform(0.1, 0.8)
        shown = [phrase for phrase in phrases if random.random() < share]
        if random.random() < KEEPS_OPENING or not shown:
            shown.append(opening)

        # A sentence that stands in full has been said, so the PLM learns to pass over its phrases.
        (count,) = random.choices(range(len(OTHER_SENTENCES)), OTHER_SENTENCES)
        others = [other for other in random.choices(self.sentences, k=count) if other != sentence]
        whole = []
        for other in others:
            other_opening, other_phrases = cut_up(other)
            random.shuffle(other_phrases)
            shown += [other_opening, *other_phrases[: random.randint(0, 2)]]
            whole.append(mentioning(other, opening) if random.random() < MENTIONED else other)

        random.shuffle(shown)
        ids = []
        for phrase in shown:
            ids += random.choices(self.loose, k=random.randint(0, 2))
            ids += self.tokenizer.encode("".join(phrase))
        for text in whole:
            ids += self.tokenizer.separator + self.tokenizer.encode(text)
        return ids
