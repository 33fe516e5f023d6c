"""Noisy enhancement, which teaches the PLM to answer under a prompt.

A PLM that has met each fact as one bare cloze knows it only in that form. Under a prompt it meets
something else: odd vectors, a question and other facts. The noise prepares it for that. It never
shows a question or a chain, only loose words, and facts and names that are drawn at random.

The noise changes only the pairs of a batch. The loss stays that of `prompter.py`.
"""

import random
from dataclasses import replace

import torch
from torch import Tensor

from data import Cloze, Dataset, Pair, Triple
from icap.extras.phrases import Phrases
from icap.fast_ops import send
from icap.text import tidy
from model import Prompts
from prompter import FineTuning, Method

BLIND = 0.4  # This share of a triple's inputs is blind.
BARE = 0.2  # This share of any fact's inputs is its bare cloze.
RESPELT = 0.3  # This share of the names loses words, and half as many gain some.
UNSCORED = -100  # `F.cross_entropy` skips a label of this value.


class Memorising(FineTuning):
    """Fine-tuning that heeds what the noise adds to a pair. Without noise, it is the same."""

    def logits(self, pairs: list[Pair], prompts: Prompts) -> Tensor:
        if pairs[0].lead:
            leads = send(torch.tensor([pair.lead for pair in pairs]), self.plm.logit_bias.device)
            prompts = replace(prompts, decoder=self.plm.tokens(leads))
        return super().logits(pairs, prompts)

    def labels(self, pair: Pair) -> list[int]:
        return [UNSCORED] * pair.given + super().labels(pair)[pair.given :]


def filler(words: list[int], most: int) -> list[int]:
    """Draw between 0 and `most` of these tokens."""
    return random.choices(words, k=random.randint(0, most))


def with_random_prompts(method: Method, batch: list[Pair]) -> list[Pair]:
    """Fill some of the decoder's prompt positions with random tokens, as many for every pair."""
    length = random.randint(0, method.lengths[1])
    rows = torch.randint(method.plm.config.vocabulary, (len(batch), length)).tolist()
    return [pair._replace(lead=tuple(row)) for pair, row in zip(batch, rows, strict=True)]


def with_source(method: Method, pair: Pair, ids: list[int]) -> Pair:
    """Give the PLM these tokens in place of the pair's cloze, unless they are too many for it."""
    source = [method.tokenizer.bos, *ids, method.tokenizer.eos]
    if len(source) > method.plm.config.positions:
        return pair
    return pair._replace(source=source)


class Filler:
    """The noise for a PLM from scratch. It stands in for pretraining.

    Without it the PLM ignores prompts, so the prompter memorises the training facts itself. Its
    loss falls, but it recalls no held-out fact.
    """

    def __init__(self, method: Method, dataset: Dataset) -> None:
        self.method = method
        encode = method.tokenizer.encode
        asked = {token for example in dataset.splits["train"] for token in encode(example.question)}
        named = {token for name in dataset.names for token in encode(name)}
        self.question_words = [*sorted(asked - named), method.tokenizer.eos]
        self.facts = [encode(fact) for fact in dataset.clozes]
        self.all_words = sorted(asked.union(*self.facts))

    def __call__(self, batch: list[Pair]) -> list[Pair]:
        return [self.buried(pair) for pair in with_random_prompts(self.method, batch)]

    def buried(self, pair: Pair) -> Pair:
        """Bury the cloze in words like those that will follow a prompt."""
        cloze = self.method.tokenizer.join(pair.context)[1:-1]
        before = filler(self.question_words, 6)
        after = filler(self.question_words, 3)
        if random.random() < 0.5:  # Open a gap in the cloze, so that no word has a fixed position.
            cut = random.randrange(len(cloze))
            cloze[cut:cut] = filler(self.question_words, 14)
        if random.random() < 0.5:  # Add another fact, as every context but the first has one.
            tail = random.choice(self.facts) + filler(self.question_words, 2)
        elif random.random() < 0.6:
            tail = filler(self.all_words, 12)
        else:
            tail = filler(self.question_words, 10)
        return with_source(self.method, pair, before + cloze + after + tail)


class Scattering:
    """The noise for a pretrained PLM. Each time, a fact gets one of these inputs.

    bare        Its cloze.
    blind       Loose words. The decoder is given "director of Red 2 is", and the loss covers only
                the object. So the object is recalled from the decoder's own words, and no prompt
                can garble it once the subject has been said.
    scattered   The relation, and then the subject among loose words and other names. A few hundred
                questions teach a prompter to name a relation, but not to spell out a subject.

    A plain sentence has no object, so it is never blind. `phrases.py` scatters it.
    """

    def __init__(self, method: Method, dataset: Dataset) -> None:
        self.method = method
        self.tokenizer = method.tokenizer
        self.template = dataset.template
        self.triples = dataset.triples
        self.triple_of = {self.template.text(triple): triple for triple in self.triples}
        self.known = {(triple.subject.lower(), triple.relation) for triple in self.triples}
        self.by_relation: dict[str, list[Triple]] = {}
        for triple in self.triples:
            self.by_relation.setdefault(triple.relation, []).append(triple)
        questions = [example.question for example in dataset.splits["train"]]
        self.words = [token for question in questions for token in self.tokenizer.encode(question)]
        sentences = [fact for fact in dataset.clozes if fact not in self.triple_of]
        self.phrases = Phrases(sentences, self.words, self.tokenizer)

    def __call__(self, batch: list[Pair]) -> list[Pair]:
        return with_random_prompts(self.method, [self.drawn(pair) for pair in batch])

    def drawn(self, pair: Pair) -> Pair:
        """Draw one of the inputs for a fact."""
        triple = self.triple_of.get(pair.target)
        if triple is None:
            if random.random() < BARE:
                return pair
            return with_source(self.method, pair, self.phrases.scattered(pair.target))

        cloze = self.template.cloze(triple)
        if pair.context != (cloze,):  # `--mask all` also masks the subject and the relation.
            return pair
        ends_in_object = not cloze.after.strip(" .")
        if ends_in_object and random.random() < BLIND:
            given = len(self.tokenizer.encode(cloze.before))
            return with_source(self.method, pair, filler(self.words, 12))._replace(given=given)
        if random.random() < BARE / (1 - BLIND):
            cloze = self.template.cloze(triple._replace(subject=self.respelt(triple)))
            return with_source(self.method, pair, self.tokenizer.join((cloze,))[1:-1])
        return with_source(self.method, pair, self.scattered(triple))

    def scattered(self, triple: Triple) -> list[int]:
        """Return a cloze that lacks its subject, then loose words, then names, then facts."""
        names, facts = self.names_and_facts(triple)
        before, after = map(tidy, self.template.cloze(triple._replace(subject="")))
        cloze = self.tokenizer.join((Cloze(before, f" {after}".rstrip()),))[1:-1]
        ids = filler(self.words, 2) + cloze + filler(self.words, 9)
        for name in names:
            ids += self.tokenizer.encode(f" {name}") + filler(self.words, 2)
        for fact in facts:
            ids += self.tokenizer.separator + self.tokenizer.encode(self.template.text(fact))
        return ids

    def names_and_facts(self, triple: Triple) -> tuple[list[str], list[Triple]]:
        """Draw names and facts. The triple's subject is the first name whose fact is missing."""

        def unrelated(name: str) -> bool:
            return (name.lower(), triple.relation) not in self.known

        # A comparison has a second subject. Its turn comes later, or its fact has been said.
        rival = random.choice(self.by_relation[triple.relation])
        asked = [triple]
        facts: list[Triple] = []
        if rival.subject != triple.subject and unrelated(rival.object):
            choices = [([triple], []), ([triple, rival], []), ([rival, triple], [rival])]
            ((asked, facts),) = random.choices(choices, [0.4, 0.25, 0.35])
        names = list(map(self.respelt, asked))
        others = random.choices(self.triples, k=len(asked))
        if random.random() < 0.5 or not all(unrelated(other.subject) for other in others):
            return names, facts
        # On a later hop, the subjects are the objects of earlier facts. Here those are made up.
        earlier = [other._replace(object=name) for other, name in zip(others, names, strict=True)]
        return list(map(self.respelt, others)), earlier + facts

    def respelt(self, triple: Triple) -> str:
        """Spell the subject as a question might: in Title Case, or with fewer or more words."""
        words = triple.subject.split()
        if len(words) > 2 and random.random() < RESPELT:
            kept = random.sample(range(len(words)), random.randint(2, len(words) - 1))
            words = [words[i] for i in sorted(kept)]
        if random.random() < RESPELT / 2:  # Insert the end of a name, such as "(film)".
            place = random.randint(1, len(words))
            other = random.choice(self.triples).subject.split()
            words[place:place] = other[random.randrange(len(other)) :][-2:]
        name = " ".join(words)
        if (name.lower(), triple.relation) in self.known:  # It must not become another subject.
            name = triple.subject
        return name.title() if random.random() < 0.5 else name
