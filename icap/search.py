"""A beam search for the next fact, which can be held to the facts that were taught.

Greedy decoding takes the likeliest token each time. A beam search keeps several beginnings, so it
has something else to say when its best fact turns out to be in the chain already.

Shapes: B sequences, N beams in all, V vocabulary.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from icap.devices import send
from model import Bart, Cache, Ids, Prompts, embed


class Beam(NamedTuple):
    """The beginning of a fact."""

    score: float = 0.0  # the sum of its tokens' log probabilities
    tokens: tuple[int, ...] = ()
    places: tuple[int, ...] = ()  # where the decoder's caches hold the tokens that it has read


@torch.no_grad()
def beam_search(
    plm: Bart,
    sources: Ids,
    prompts: Prompts,
    limit: int,
    width: int,
    is_new: Callable[[int, list[int]], bool] = lambda i, tokens: True,
    taught: "Trie | None" = None,
) -> Ids:
    """For each source i, return the likeliest tokens that pass `is_new`, or none if nothing does.

    As in `Bart.generate`, the tokens end before </s>, and there are at most `limit` of them.
    """
    decoder = Decoder(plm, sources, prompts, limit, width)
    beams = [[Beam()] for _ in sources]
    best = [Beam(-math.inf) for _ in sources]  # the likeliest new fact so far
    while any(beams):
        beams, log_probs = decoder.read(beams)  # [N, V]
        if taught:
            taught.forbid_others(log_probs, beams)
        for i, candidates in enumerate(extended(beams, log_probs, width)):
            beams[i] = []
            for beam in candidates:
                if not beam.score > best[i].score:  # A score only falls, so this beam cannot win.
                    break
                if beam.tokens[-1] == plm.config.eos:
                    beam = beam._replace(tokens=beam.tokens[:-1])
                elif len(beam.tokens) < decoder.limit:
                    beams[i].append(beam)
                    continue
                if is_new(i, list(beam.tokens)):
                    best[i] = beam
    return [list(beam.tokens) for beam in best]


def extended(beams: list[list[Beam]], log_probs: Tensor, width: int) -> list[list[Beam]]:
    """For each source, return the `width` best ways to add a token to a beam, the best first."""
    top = log_probs.topk(min(width, log_probs.shape[1]))
    choices = map(zip, top.values.tolist(), top.indices.tolist())  # There is one for each beam.
    longer = []
    for rivals in beams:
        candidates = [
            Beam(beam.score + log_prob, (*beam.tokens, token), beam.places)
            for beam in rivals
            for log_prob, token in next(choices)
        ]
        longer.append(sorted(candidates, reverse=True)[:width])
    return longer


class Decoder:
    """Runs the PLM's decoder on beams, one token at a time.

    The beams of a source stand side by side, as the tokens of one sequence would. So they share
    the encoder's states and one cache, which is never copied or reordered. A mask lets each beam
    see the start of the sequence and its own tokens, but not those of its rivals.
    """

    def __init__(self, plm: Bart, sources: Ids, prompts: Prompts, limit: int, width: int) -> None:
        self.plm = plm
        self.start = prompts.decoder_start
        self.limit = min(limit, plm.config.positions - self.start)
        self.memories = plm.encode(sources, prompts)
        self.caches = [Cache(self.limit * width) for _ in plm.decoder.layers]
        self.first_states = plm.decode([[] for _ in sources], prompts, self.memories, self.caches)
        self.shared = self.caches[0].used  # Every beam sees this many places.

    def read(self, beams: list[list[Beam]]) -> tuple[list[list[Beam]], Tensor]:
        """Read each beam's last token. Return the beams, and the next token's log probabilities."""
        length = max(len(beam.tokens) for rivals in beams for beam in rivals)
        if length == 0:
            return beams, self._log_probs(self.first_states)
        used = self.caches[0].used
        beams = [
            [beam._replace(places=(*beam.places, used + j)) for j, beam in enumerate(rivals)]
            for rivals in beams
        ]
        last_tokens = [[beam.tokens[-1] for beam in rivals] for rivals in beams]
        x, rows, _ = embed(self.plm.tokens, last_tokens)
        rows = replace(rows, columns=torch.zeros_like(rows.columns))  # All have the same position.

        places = torch.tensor([beam.places for rivals in beams for beam in rivals])
        own = torch.zeros(len(x), used + rows.real.shape[1], dtype=torch.bool)
        visible = rows.pad(send(own.scatter(1, places, True), x.device))
        visible[:, :, : self.shared] = True
        for cache in self.caches:
            cache.visible = visible
        start = self.start + length - 1
        states = self.plm.decoder(x, rows, start=start, sources=self.memories, caches=self.caches)
        return beams, self._log_probs(states)

    def _log_probs(self, states: Tensor) -> Tensor:
        return self.plm.logits(states).log_softmax(1, torch.float32)


class Trie:
    """Tells which tokens may come next, if a beam is to become one of the taught facts.

    This is the constrained decoding of GENRE (De Cao et al., 2021). The tree grows only where a
    beam goes, so a long list of facts costs little.
    """

    def __init__(self, facts: Iterable[list[int]]) -> None:
        """Each fact is a list of tokens that ends in </s>."""
        self.facts_after: dict[tuple[int, ...], Ids] = {(): list(facts)}
        self.tokens_after: dict[tuple[int, ...], Tensor] = {}

    def next_tokens(self, tokens: tuple[int, ...]) -> Tensor:
        if tokens not in self.tokens_after:
            branches = defaultdict(list)
            for fact in self.facts_after.pop(tokens):
                branches[fact[len(tokens)]].append(fact)
            self.facts_after |= {(*tokens, token): facts for token, facts in branches.items()}
            self.tokens_after[tokens] = torch.tensor(list(branches))
        return self.tokens_after[tokens]

    def forbid_others(self, log_probs: Tensor, beams: list[list[Beam]]) -> None:
        """Rule out every other token. Those that are left keep their log probabilities."""
        forbidden = torch.ones(log_probs.shape, dtype=torch.bool)
        for row, beam in enumerate(beam for rivals in beams for beam in rivals):
            forbidden[row, self.next_tokens(beam.tokens)] = False
        log_probs.masked_fill_(send(forbidden, log_probs.device), -torch.inf)
