"""Noisy enhancement, which teaches the PLM to answer under a prompt. Nothing else uses this file.

A PLM that has met each fact as one bare cloze knows it only in that form. Under a prompt it meets
something else: odd vectors, a question and other facts. The noise prepares it for that. It never
shows a question or a chain, only loose words, and facts and names that are drawn at random.
"""

import random

import torch
from torch import Tensor
from torch.nn import functional as F

from data import Cloze, Context, Dataset, Pair, Triple
from icap.fast_ops import send
from icap.parts import Parts
from icap.settings import SCRATCH
from icap.text import tidy
from model import Prompts
from prompter import FineTuning

BLIND, BARE = 0.4, 0.2  # These shares of `ScatterTuning`'s inputs are not scattered.
RESPELT = 0.3  # This share of the names loses words, and half as many gain some.


def filler(words: list[int], most: int) -> list[int]:
    """Draw between 0 and `most` of these tokens."""
    return random.choices(words, k=random.randint(0, most))


class NoisyTuning(FineTuning):
    """Fine-tuning in which a subclass disturbs each input."""

    def disturb(self, context: Context) -> list[int]:
        raise NotImplementedError

    def source(self, context: Context) -> list[int]:
        ids = self.disturb(context)
        return ids if len(ids) <= self.plm.config.positions else self.tokenizer.join(context)

    def prompt(self, contexts: list[Context]) -> tuple[Prompts, Tensor | None]:
        """Fill some of the decoder's prompt positions with random tokens."""
        shape = (len(contexts), random.randint(0, self.lengths[1]))
        if not shape[1]:  # MPS is reported to crash on empty tensors.
            return Prompts(), None
        tokens = send(torch.randint(self.plm.config.vocabulary, shape), self.plm.logit_bias.device)
        return Prompts(decoder=self.plm.tokens(tokens)), None


class FillerTuning(NoisyTuning):
    """Enhancement for a PLM from scratch. The noise stands in for pretraining.

    Without it the PLM ignores prompts, so the prompter memorises the training facts itself. Its
    loss falls, but it recalls no held-out fact.
    """

    def __init__(self, parts: Parts, dataset: Dataset) -> None:
        super().__init__(parts)
        encode, train = self.tokenizer.encode, dataset.splits["train"]
        asked = {token for example in train for token in encode(example.question)}
        named = {token for name in dataset.names for token in encode(name)}
        self.question_words = [*sorted(asked - named), self.tokenizer.eos]
        self.facts = [encode(fact) for fact in dataset.clozes]
        self.all_words = sorted(asked.union(*self.facts))

    def disturb(self, context: Context) -> list[int]:
        """Bury the cloze in words like those that will follow a prompt."""
        bos, *cloze, eos = self.tokenizer.join(context)
        before, after = filler(self.question_words, 6), filler(self.question_words, 3)
        if random.random() < 0.5:  # Open a gap in the cloze, so that no word has a fixed position.
            cut = random.randrange(len(cloze))
            cloze[cut:cut] = filler(self.question_words, 14)
        if random.random() < 0.5:  # Add another fact, as every context but the first has one.
            tail = random.choice(self.facts) + filler(self.question_words, 2)
        elif random.random() < 0.6:
            tail = filler(self.all_words, 12)
        else:
            tail = filler(self.question_words, 10)
        return [bos, *before, *cloze, *after, *tail, eos]


class ScatterTuning(NoisyTuning):
    """Enhancement for a pretrained PLM. Each time, a fact gets one of three inputs.

    bare        Its cloze.
    blind       Loose words. The decoder is given "director of Red 2 is", and the loss covers only
                the object. So the object is recalled from the decoder's own words, and no prompt
                can garble it once the subject has been said.
    scattered   The relation, and then the subject among loose words and other names. A few hundred
                questions teach a prompter to name a relation, but not to spell out a subject.
    """

    def __init__(self, parts: Parts, dataset: Dataset) -> None:
        super().__init__(parts)
        if self.settings.plm != SCRATCH:  # The decoder learns as fast without the encoder.
            self.plm.encoder.requires_grad_(False)
        self.template, self.all = dataset.template, dataset.triples
        self.triples: dict[object, Triple] = {self.template.cloze(t): t for t in self.all}
        self.known = {(triple.subject.lower(), triple.relation) for triple in self.all}
        self.by_relation: dict[str, list[Triple]] = {}
        for triple in self.all:
            self.by_relation.setdefault(triple.relation, []).append(triple)
        questions = [example.question for example in dataset.splits["train"]]
        self.words = [token for question in questions for token in self.tokenizer.encode(question)]

    def forward(self, pairs: list[Pair]) -> tuple[Tensor, Tensor, Tensor]:
        """This is `Method.forward`, but the loss leaves out what a blind decoder is given."""
        tokenizer, sources, scored, labels = self.tokenizer, [], [], []
        targets = [tokenizer.encode(pair.target) for pair in pairs]
        for pair, target in zip(pairs, targets, strict=True):
            (cloze,), given = pair.context, 0
            gap_is_last = isinstance(cloze, Cloze) and not cloze.after.strip(" .")
            if gap_is_last and random.random() < BLIND:
                sources.append([tokenizer.bos, *filler(self.words, 12), tokenizer.eos])
                given = min(len(tokenizer.encode(cloze[0])), len(target))
            else:
                sources.append(self.source(pair.context))
            scored += [i >= given for i in range(len(target) + 1)]
            labels += [*target[given:], tokenizer.eos]
        prompts, _ = self.prompt([pair.context for pair in pairs])
        states = self.plm.decode(targets, prompts, self.plm.encode(sources, prompts), None)
        kept = send(torch.tensor(scored).nonzero()[:, 0], states.device)
        logits = self.plm.logits(states[kept]).float()
        gold = send(torch.tensor(labels), states.device)
        loss = F.cross_entropy(logits, gold, reduction="sum")
        return loss, loss.new_zeros(()), logits.detach().max(1).indices == gold

    def respelt(self, triple: Triple) -> str:
        """Spell the subject as a question might: in Title Case, or with fewer or more words."""
        words = triple.subject.split()
        if len(words) > 2 and random.random() < RESPELT:
            kept = random.sample(range(len(words)), random.randint(2, len(words) - 1))
            words = [words[i] for i in sorted(kept)]
        if random.random() < RESPELT / 2:  # Insert the end of a name, such as "(film)".
            place, other = random.randint(1, len(words)), random.choice(self.all).subject.split()
            words[place:place] = other[random.randrange(len(other)) :][-2:]
        name = " ".join(words)
        if (name.lower(), triple.relation) in self.known:  # It must not become another subject.
            name = triple.subject
        return name.title() if random.random() < 0.5 else name

    def scatter(self, triple: Triple) -> tuple[list[str], list[Triple]]:
        """Draw names and facts, in which the subject is the first name that lacks its relation."""

        def unrelated(name: str) -> bool:
            return (name.lower(), triple.relation) not in self.known

        # A comparison has a second subject. Its turn comes later, or its fact has been said.
        rival = random.choice(self.by_relation[triple.relation])
        wanted, said = [triple], list[Triple]()
        if rival.subject != triple.subject and unrelated(rival.object):
            choices = [([triple], []), ([triple, rival], []), ([rival, triple], [rival])]
            ((wanted, said),) = random.choices(choices, [0.4, 0.25, 0.35])
        names, others = list(map(self.respelt, wanted)), random.choices(self.all, k=len(wanted))
        if random.random() < 0.5 or not all(unrelated(other.subject) for other in others):
            return names, said
        # On a later hop, the subjects are the objects of earlier facts. Here those are made up.
        earlier = [other._replace(object=name) for other, name in zip(others, names, strict=True)]
        return list(map(self.respelt, others)), earlier + said

    def disturb(self, context: Context) -> list[int]:
        tokenizer, triple = self.tokenizer, self.triples.get(context[0])
        if random.random() < BARE / (1 - BLIND):
            cloze = triple and self.template.cloze(triple._replace(subject=self.respelt(triple)))
            return tokenizer.join((cloze,) if cloze else context)
        names, facts = self.scatter(triple) if triple else ([], [])
        if triple:  # The cloze loses its subject. A plain sentence gets only the loose words.
            before, after = map(tidy, self.template.cloze(triple._replace(subject="")))
            context = (Cloze(before, f" {after}".rstrip()),)
        ids = [*filler(self.words, 2), *tokenizer.join(context)[1:-1], *filler(self.words, 9)]
        for name in names:
            ids += tokenizer.encode(f" {name}") + filler(self.words, 2)
        for fact in facts:
            ids += tokenizer.separator + tokenizer.encode(self.template.text(fact))
        return [tokenizer.bos, *ids, tokenizer.eos]
