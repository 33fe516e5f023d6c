"""Two ways to spend less time on enhancement: `--quick-enhance` and `--enhance-until`."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

import data
from data import Cloze, Dataset, Pair
from devices import Machine
from evaluate import validate
from fast_ops import linear, send
from prompter import FineTuning, Parts

Steps = Iterator[tuple[int, list[Pair], bool]]  # what `data.epochs` yields
Epochs = Callable[[Sequence[Pair], int, str, int, int], Steps]

_SURE_BELOW = 0.3  # A target is learnt once each of its tokens has a loss below this.
_REVIEW_EVERY = 3  # A learnt target comes up again in every third epoch.
_WHOLE_SHARE = 0.25  # This share of the epochs, at the end, has whole targets and every word.
_NEARLY = 0.8  # With --enhance-until, they start once this share of that goal is learnt.


def with_shortcuts(
    name: str, tuning: FineTuning, parts: Parts, dataset: Dataset, machine: Machine
) -> tuple[FineTuning, Epochs]:
    """Return what a round of enhancement trains, and the function that yields its batches."""
    settings, bare = parts.settings, FineTuning(parts)
    goal = settings.enhance_until / 100 if name == "enhance" else 0.0
    epochs: Epochs = data.epochs
    if settings.quick_enhance and name != "scatter":  # Scattering has to train the encoder.
        tuning = QuickTuning(parts, tuning, data.enhance_pairs(dataset.clozes, settings.mask))
        # Under respelling, the end of a target is no copy of the cloze, so it has to be taught.
        epochs = partial(tuning.epochs, _WHOLE_SHARE if name == "enhance" else 1, goal, machine)
    if not goal:
        return tuning, epochs
    probes = data.enhance_pairs(dataset.clozes, "items" if settings.mask == "items" else "object")

    def until_known(pairs: Sequence[Pair], size: int, seed: str, done: int, steps: int) -> Steps:
        # The check comes before an epoch, and not after it, so that a resumed run repeats it.
        starts = done % math.ceil(len(pairs) / size) == 0
        for step, batch, ends in epochs(pairs, size, seed, done, steps):
            may_end = starts and getattr(tuning, "whole", True)  # Short targets never suffice.
            if may_end and _knows(bare, probes, goal, machine):
                return
            yield step, batch, ends
            starts = ends

    return tuning, until_known


def _knows(plm: FineTuning, probes: list[Pair], goal: float, machine: Machine) -> bool:
    """Tell whether the PLM completes this share of the clozes. Give up early if it cannot."""
    missed = 0
    for piece in data.batches(probes, machine.micro_batch * machine.processes, "probes"):
        missed += round((1 - validate(plm, piece, machine)[0]) * len(piece))
        if (len(probes) - missed) / len(probes) < goal:
            return False
    return True


class QuickTuning(FineTuning):
    """Enhancement with four shortcuts, for a pretrained PLM.

    1. The encoder is frozen. The decoder learns the facts as fast without it.
    2. A target is short: it ends one token after the gap, as the rest only copies the cloze.
    3. The softmax covers only the tokens that the facts use.
    4. A target that is already learnt is left out of two epochs in three.

    The second and third leave errors, so the last epochs do without them.
    """

    def __init__(self, parts: Parts, tuning: FineTuning, pairs: list[Pair]) -> None:
        super().__init__(parts)
        self.plm.encoder.requires_grad_(False)
        vars(self).update(source=tuning.source, prompt=tuning.prompt)  # This keeps its noise.
        self.places = {pair: place for place, pair in enumerate(pairs)}
        self.epoch, self.whole = 0, True
        self.words = torch.tensor(sorted({t for pair in pairs for t in self.labels(pair)}))
        # For each pair, this is the last epoch in which it was not learnt. Checkpoints keep it.
        self.missed_in = torch.full((len(pairs),), -1)

    def labels(self, pair: Pair) -> list[int]:
        """Return the tokens to predict. A short "Paris is capital of France" is "Paris is"."""
        tokens, cloze = [*self.tokenizer.encode(pair.target), self.tokenizer.eos], pair.context[0]
        if self.whole or not isinstance(cloze, Cloze):
            return tokens
        return tokens[: len(self.tokenizer.encode(pair.target.removesuffix(cloze.after))) + 1]

    def size(self, pair: Pair) -> int:
        return len(self.labels(pair))

    def forward(self, pairs: list[Pair]) -> tuple[Tensor, Tensor, Tensor]:
        contexts, rows = [pair.context for pair in pairs], [self.labels(pair) for pair in pairs]
        plm, (prompts, _) = self.plm, self.prompt(contexts)
        memories = plm.encode([self.source(context) for context in contexts], prompts)
        states = plm.decode([row[:-1] for row in rows], prompts, memories, None)
        labels = torch.tensor([token for row in rows for token in row])
        if self.whole:
            logits = plm.logits(states)
        else:
            words, labels = send(self.words, states.device), torch.searchsorted(self.words, labels)
            logits = linear(states, plm.tokens.weight[words], plm.logit_bias[0, words])
        losses = F.cross_entropy(logits, send(labels, states.device), reduction="none")
        sure = losses.detach() < _SURE_BELOW
        for pair, own in zip(pairs, sure.cpu().split(list(map(len, rows))), strict=True):
            if not own.all():
                self.missed_in[self.places[pair]] = self.epoch
        return losses.sum(), losses.new_zeros(()), sure

    def epochs(
        self,
        whole_share: float,
        goal: float,
        machine: Machine,
        pairs: Sequence[Pair],
        size: int,
        seed: str,
        done: int,
        steps: int,
    ) -> Steps:
        """Yield batches as `data.epochs` does, but only of the pairs that are due.

        The steps are numbered as if no pair were left out, so the learning rate keeps its schedule.
        """
        per_epoch = math.ceil(len(pairs) / size)
        count = math.ceil(steps / per_epoch)
        first_whole = count - math.ceil(whole_share * count)
        for epoch in range(done // per_epoch, count):
            self.epoch, self.whole, start = epoch, epoch >= first_whole, epoch * per_epoch
            missed_in = machine.greatest_of_each(self.missed_in).tolist()
            learnt = {pair for pair in pairs if missed_in[self.places[pair]] < epoch - 1}
            nearly = goal and len(learnt) >= _NEARLY * goal * len(pairs)
            if nearly and not self.whole and done <= start:
                continue  # Go straight on to the whole targets.
            # The first epoch of whole targets has every pair.
            others = [pair for i, pair in enumerate(pairs) if (i + epoch) % _REVIEW_EVERY]
            left_out = learnt.intersection(others) if epoch != first_whole else set()
            due = [pair for pair in pairs if pair not in left_out]
            span = min(per_epoch, steps - start)
            batches = data.batches(due, size, f"{seed} {epoch}")[:span]
            for number, batch in enumerate(batches, 1):
                if (step := start + number * span // len(batches)) > done:
                    yield step, batch, number == len(batches)
