"""Enhancement with noise, so that what the PLM memorises can be reached by a prompt.

A PLM that has met each fact only as one bare cloze knows it only in that form. Under a prompt it
gets something else: odd vectors, then a question, then other facts. The noise never shows a
question or a chain, only loose words and unrelated facts and names.
"""

import random

import torch
from torch import Tensor

from data import Cloze, Context, Dataset
from model import Prompts, send
from prompter import FineTuning, Parts


def filler(words: list[int], most: int) -> list[int]:
    return random.choices(words, k=random.randint(0, most))


class NoisyTuning(FineTuning):
    def disturb(self, context: Context) -> list[int]:
        raise NotImplementedError

    def source(self, context: Context) -> list[int]:
        ids = self.disturb(context)
        return ids if len(ids) <= self.plm.config.positions else self.tokenizer.join(context)

    def prompt(self, contexts: list[Context]) -> tuple[Prompts, Tensor | None]:
        """Fill 0 to Ld decoder slots with random tokens."""
        shape = (len(contexts), random.randint(0, self.lengths[1]))
        tokens = send(torch.randint(self.plm.config.vocabulary, shape), self.plm.logit_bias.device)
        return Prompts(decoder=self.plm.tokens(tokens)), None


class FillerTuning(NoisyTuning):
    """For a PLM from scratch. Without this, the prompter memorises the training facts instead of
    eliciting any: its loss falls, and it recalls no held-out fact."""

    def __init__(self, parts: Parts, dataset: Dataset) -> None:
        super().__init__(parts)
        encode, train = self.tokenizer.encode, dataset.splits["train"]
        asked = {token for example in train for token in encode(example.question)}
        names = {
            name for e in dataset.examples for t in e.triples for name in (t.subject, t.object)
        }
        named = {token for name in names for token in encode(name)}
        self.question_words = [*sorted(asked - named), self.tokenizer.eos]
        self.facts = [encode(fact) for fact in dataset.clozes]
        self.all_words = sorted(asked.union(*self.facts))

    def disturb(self, context: Context) -> list[int]:
        """Bury the cloze in words like those that will follow a prompt."""
        bos, *cloze, eos = self.tokenizer.join(context)
        before, after = filler(self.question_words, 10), filler(self.question_words, 3)
        if random.random() < 0.5:  # another fact, as in the context of every step but the first
            tail = random.choice(self.facts) + filler(self.question_words, 2)
        elif random.random() < 0.6:
            tail = filler(self.all_words, 12)
        else:
            tail = filler(self.question_words, 10)
        return [bos, *before, *cloze, *after, *tail, eos]


class ScatterTuning(NoisyTuning):
    """For a pretrained PLM that already knows the facts, when training questions are few.

    A few hundred questions teach a prompter to name a relation, but not to spell out a subject.
    So the PLM learns to find the subject further on, among other names, as in a context.
    """

    def __init__(self, parts: Parts, dataset: Dataset) -> None:
        super().__init__(parts)
        triples = sorted({triple for example in dataset.examples for triple in example.triples})
        self.triples = {triple.clozes[-1]: triple for triple in triples}
        self.names = [name for triple in triples for name in (triple.subject, triple.object)]
        self.known = {(triple.subject, triple.relation) for triple in triples}
        questions = [example.question for example in dataset.splits["train"]]
        self.words = [token for question in questions for token in self.tokenizer.encode(question)]

    def mention(self, name: str) -> list[int]:
        """As a question or a fact might have it: re-capitalised, or opening a part."""
        name = name.title() if random.random() < 0.5 else name
        if random.random() < 0.3:
            return self.tokenizer.separator + self.tokenizer.encode(name)
        return self.tokenizer.encode(" " + name)

    def disturb(self, context: Context) -> list[int]:
        bos, *cloze, eos = self.tokenizer.join(context)
        if random.random() < 0.15:  # the bare form stays known
            return [bos, *cloze, eos]
        pieces = [filler(self.words, 5) for _ in range(3)]
        if isinstance(context[0], Cloze) and (triple := self.triples.get(context[0])):
            cloze = self.tokenizer.join((Cloze("", f" is {triple.relation} of"),))[1:-1]
            others = random.choices(self.names, k=random.randint(0, 2))
            unrelated = [name for name in others if (name, triple.relation) not in self.known]
            pieces += [self.mention(name) for name in (triple.subject, *unrelated)]
        random.shuffle(pieces)
        rest = [token for piece in pieces for token in piece]
        return [bos, *filler(self.words, 2), *cloze, *rest, eos]
