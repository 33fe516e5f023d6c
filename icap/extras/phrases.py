"""Scattering for a plain sentence: a few of its words call up the whole of it.

    sentence   Shirley Temple served as Chief of Protocol of the United States
    input      Protocol who Kiss Tell film Shirley Temple </s></s> Kiss and Tell is a comedy

A sentence names no subject and no relation, so we take its first words, the *opening*, for its
subject. The other sentences in an input are drawn at random, so no input is a chain.
"""

import random
from functools import lru_cache, reduce
from itertools import pairwise
from operator import and_

import numpy as np

from icap.text import words_in
from icap.tokenizer import Tokenizer

# A PLM that can nearly always copy the opening never learns to find it from the other words.
KEEPS_OPENING = 0.35
OTHER_SENTENCES = [0.45, 0.40, 0.15]  # These are the chances of no, one and two other sentences.
MENTIONED = 0.7  # This often, the opening stands only inside one of the other sentences.
COMMON = 0.05  # A word is common if more than this share of the sentences have it.
TERSE = 0.75  # This often, a sentence's phrases lose their common words.
LEFT_OUT = 0.15  # This share of any words goes too, as a question may leave out a middle name.
_MOST_CACHED = 4096  # words
Words = list[str]  # Each word has any space before it, so a run of words is joined with "".


def words_of(sentence: str) -> Words:
    starts = [0, *(word.end() for word in words_in(sentence))]
    first, *others = (sentence[start:stop] for start, stop in pairwise(starts))
    return [f" {first}", *others]


def cut_up(sentence: str) -> tuple[Words, list[Words]]:
    """Return an opening of two to four words, and the rest in shuffled phrases of one to three."""
    words = words_of(sentence)
    start = random.randint(2, 4)
    opening = words[:start]
    phrases = []
    while start < len(words):
        stop = start + random.randint(1, 3)
        phrases.append(words[start:stop])
        start = stop
    random.shuffle(phrases)
    return opening, phrases


def mentioning(sentence: str, opening: Words) -> str:
    """Write some of an opening into a sentence, as a fact mentions the subject of the next one."""
    second = min(1, len(opening) - 1)  # A mention has this word, as the first may be just "The".
    mention = opening[random.randint(0, second) : random.randint(second + 1, len(opening))]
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
        self.sentences_with: dict[str, list[int]] = {}
        for number, sentence in enumerate(sentences):
            for word in set(words_of(sentence)):
                self.sentences_with.setdefault(word, []).append(number)
        self.bits = lru_cache(_MOST_CACHED)(self._bits)

    def scattered(self, sentence: str) -> list[int]:
        """Return shuffled phrases of this sentence and of others, and then the others in full."""
        opening, shown = self.cues(sentence)
        (count,) = random.choices(range(len(OTHER_SENTENCES)), OTHER_SENTENCES)
        others = [other for other in random.choices(self.sentences, k=count) if other != sentence]
        whole = others.copy()
        if others and random.random() < MENTIONED:
            which = random.randrange(len(others))
            whole[which] = mentioning(others[which], opening)
        elif random.random() < KEEPS_OPENING or not self.identify(shown):
            shown.append(opening)
        spare = [word for phrase in shown for word in phrase if random.random() < LEFT_OUT]
        shown = self.without(spare, shown)

        # A sentence that stands in full has been said, so the PLM learns to pass over its phrases.
        for other in others:
            its_opening, its_phrases = self.cues(other)
            shown += [its_opening, *its_phrases[:2]]

        random.shuffle(shown)
        ids = []
        for phrase in filter(None, shown):
            ids += random.choices(self.loose, k=random.randint(0, 2))
            ids += self.tokenizer.encode("".join(phrase))
        for text in whole:
            ids += self.tokenizer.separator + self.tokenizer.encode(text)
        return ids

    def cues(self, sentence: str) -> tuple[Words, list[Words]]:
        """Return the opening and some phrases: at least enough to tell the sentence from others."""
        opening, phrases = cut_up(sentence)
        share = random.uniform(0.1, 0.8)
        count = sum(random.random() < share for _ in phrases)
        while count < len(phrases) and not self.identify([opening, *phrases[:count]]):
            count += 1
        phrases = phrases[:count]
        if random.random() < TERSE:
            opening, *phrases = self.terse([opening, *phrases], subject=opening[:2])
        return opening, phrases

    def terse(self, cues: list[Words], subject: Words) -> list[Words]:
        """Leave out the common words, the commonest first.

        A question puts things in its own words. If "is not" were always there to be copied, the PLM
        would not need to learn which facts have it, and could just agree with what it is asked.
        """
        counts = {word: len(self.sentences_with[word]) for cue in cues for word in cue}
        common = [word for word in counts if counts[word] > COMMON * len(self.sentences)]
        common.sort(key=counts.__getitem__, reverse=True)
        return self.without([word for word in common if word not in subject], cues)

    def without(self, spare: Words, cues: list[Words]) -> list[Words]:
        """Leave out each of these words in turn, if the sentence can be found without it."""
        for gone in spare:
            shorter = [[word for word in cue if word != gone] for cue in cues]
            if self.identify(shorter):
                cues = shorter
        return cues

    def identify(self, phrases: list[Words]) -> bool:
        """Tell whether only one sentence has all the words of these phrases."""
        words = [word for phrase in phrases for word in phrase]
        if any(len(self.sentences_with[word]) == 1 for word in words):
            return True
        return bool(words) and reduce(and_, map(self.bits, words)).bit_count() == 1

    def _bits(self, word: str) -> int:
        """Return a bit for each sentence, set if it has the word. Large sets intersect slowly."""
        has_word = np.zeros(len(self.sentences), bool)
        has_word[self.sentences_with[word]] = True
        return int.from_bytes(np.packbits(has_word).tobytes(), "big")
