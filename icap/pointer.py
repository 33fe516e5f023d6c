"""The pointer: a prompter that writes words, where iCAP writes vectors."""

from difflib import SequenceMatcher
from typing import NamedTuple

import regex
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from data import Cloze, Context, Pair, Triple
from icap.devices import send
from icap.method import Generate, Parts
from icap.tokenizer import TOKEN, Tokenizer
from model import Prompts
from prompter import Losses, Method

_LONGEST_SPAN = 25  # A subject has at most this many words and signs.


class Pointer(Method):
    """It picks a relation and points at a subject in the context. The PLM sees only that cloze.

    In training it is told the relation and the subject, so its training never runs the PLM.
    """

    has_prompter = True
    has_stopper = True
    has_lengths = False
    has_single_pass = False
    needs_triples = True
    recipe_name = "pointer"

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.prompter, self.prompter_tokenizer = parts.load_prompter()
        self.relations = list(parts.relations)
        self.template = parts.template
        self.triples = {self.template.text(triple): triple for triple in parts.triples}
        d = self.prompter.config.width
        self.relation = nn.Linear(d, len(self.relations))
        self.stopper = nn.Linear(d, 2)
        self.ends = nn.Linear(d, 2)

    def scores(self, contexts: list[Context]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Score the relations [B, R], the subject's first and last token [B, T], and stopping."""
        ids = [self.prompter_tokenizer.join(context) for context in contexts]
        states = self.prompter.read(ids)  # [B, T, d]
        padding = ~states.any(2, keepdim=True)
        first, last = self.ends(states).masked_fill(padding, -torch.inf).unbind(2)
        return self.relation(states[:, 0]), first, last, self.stopper(states[:, 0])

    def prompt(self, contexts: list[Context]) -> tuple[Prompts, Tensor | None]:
        return Prompts(), self.scores(contexts)[-1]  # It writes no vectors.

    def size(self, pair: Pair) -> int:
        return 3  # It predicts the relation and the two ends of the subject.

    def forward(self, pairs: list[Pair]) -> tuple[Tensor, Losses, Tensor]:
        labels = []
        for pair in pairs:
            triple = self.triples.get(pair.target) or self.template.parse(
                pair.target, self.relations
            )
            assert triple, "the pointer learns only from triples"
            span = mention(self.prompter_tokenizer, triple.subject, pair.context)
            labels.append((self.relations.index(triple.relation), *span))
        *scores, stop = (score.float() for score in self.scores([pair.context for pair in pairs]))
        gold = send(torch.tensor(labels), stop.device).T
        losses = [F.cross_entropy(s, g, reduction="sum") for s, g in zip(scores, gold, strict=True)]
        hits = torch.stack([score.argmax(1) for score in scores]) == gold
        others = {"stopper": self.stopper_loss(pairs, stop)}
        return losses[0] + losses[1] + losses[2], others, hits.T.flatten()

    @torch.no_grad()
    def point(self, contexts: list[Context]) -> list[tuple[Cloze, float]]:
        """For each context, return the cloze and the probability that the chain is over."""
        scores = [score.float().cpu() for score in self.scores(contexts)]
        written = []
        for context, relation, first, last, stop in zip(contexts, *scores, strict=True):
            subject = best_span(self.prompter_tokenizer, context, first.tolist(), last.tolist())
            cloze = self.template.cloze(Triple(subject, self.relations[relation.argmax()], ""))
            written.append((cloze, stop.softmax(0)[1].item()))
        return written

    def say(
        self,
        contexts: list[Context],
        limit: int,
        generate: Generate | None = None,
        prompts: Prompts | None = None,
    ) -> list[tuple[str, float]]:
        clozes, stops = zip(*self.point(contexts), strict=True)
        sources = [self.source((cloze,)) for cloze in clozes]
        outputs = (generate or self.plm.generate)(sources, prompts or Prompts(), limit)
        return list(zip(map(self.tokenizer.decode, outputs), stops, strict=True))

    def shown(self, contexts: list[Context]) -> list[Context]:
        return [(cloze,) for cloze, _ in self.point(contexts)]

    def fits(self, context: Context) -> bool:
        length = len(self.prompter_tokenizer.join(context))
        return super().fits(context) and length <= self.prompter.config.positions


class _Located(NamedTuple):
    text: str  # with the space before it
    part: int  # the index of its part of the context
    first: int  # the index of its first token
    last: int


def _locate(tokenizer: Tokenizer, context: Context) -> list[_Located]:
    """Find the tokens of each word or sign of the context in `join(context)`."""
    located = []
    start = 1  # This is the index of the part's first token, after <s>.
    for part, text in enumerate(map(str, context)):
        for word, span in tokenizer.words(text, TOKEN):
            last = start + span.stop - 1  # A sign may lie inside the token before it.
            located.append(_Located(word, part, min(start + span.start, last), last))
        start += len(tokenizer.encode(text)) + len(tokenizer.separator)
    return located


def mention(tokenizer: Tokenizer, name: str, context: Context) -> tuple[int, int]:
    """Return the first and last token of a name's last mention in `join(context)`.

    Letter case does not count. If the whole name is not there, its longest part that is there
    stands in for it. If no word of it is there, the span is <s>.
    """
    words = _locate(tokenizer, context)[::-1]
    ours = [word.text.strip().lower() for word in words]
    theirs = [word.strip().lower() for word in regex.findall(TOKEN, name)[::-1]]
    i, _, size = SequenceMatcher(None, ours, theirs, autojunk=False).find_longest_match()
    return (words[i + size - 1].first, words[i].last) if size else (0, 0)


def best_span(tokenizer: Tokenizer, context: Context, first: list[float], last: list[float]) -> str:
    """Return the words, within one part, whose first and last token score best together."""
    words = _locate(tokenizer, context)
    spans = (
        words[i : j + 1]
        for i in range(len(words))
        for j in range(i, min(i + _LONGEST_SPAN, len(words)))
        if words[i].part == words[j].part
    )
    best = max(spans, key=lambda span: first[span[0].first] + last[span[-1].last])
    return "".join(word.text for word in best).strip()
