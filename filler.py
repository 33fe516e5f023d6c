"""Enhancement for a PLM that starts from scratch.

Pretraining makes BART robust: it still finds a cloze among other words, and after a few odd
decoder inputs. A PLM that has only seen bare clozes does not, so no prompt can draw a fact out of
it. The prompter then memorises the training facts instead: its loss falls and it recalls nothing.
"""

import random

import torch
from torch import Tensor

from data import Context, Dataset
from model import Prompts, send
from prompter import FineTuning, Parts


class FillerTuning(FineTuning):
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

    def source(self, context: Context) -> list[int]:
        """Bury the cloze in words like those that will follow a prompt."""

        def filler(words: list[int], most: int) -> list[int]:
            return random.choices(words, k=random.randint(0, most))

        bos, *cloze, eos = super().source(context)
        before, after = filler(self.question_words, 10), filler(self.question_words, 3)
        if random.random() < 0.5:  # another fact, as in the context of every step but the first
            tail = random.choice(self.facts) + filler(self.question_words, 2)
        elif random.random() < 0.6:
            tail = filler(self.all_words, 12)
        else:
            tail = filler(self.question_words, 10)
        buried = [bos, *before, *cloze, *after, *tail, eos]
        return buried if len(buried) <= self.plm.config.positions else [bos, *cloze, eos]

    def prompt(self, contexts: list[Context]) -> tuple[Prompts, Tensor | None]:
        """Fill 0 to Ld decoder slots with random tokens."""
        shape = (len(contexts), random.randint(0, self.lengths[1]))
        tokens = send(torch.randint(self.plm.config.vocabulary, shape), self.plm.logit_bias.device)
        return Prompts(decoder=self.plm.tokens(tokens)), None
