"""iCAP, the loop that recalls a chain of facts, and the paper's baselines.

A question q needs the facts c_1 ... c_n, which a frozen pretrained language model (the PLM) has
memorised. At step j, a method reads the context (q, c_1 ... c_(j-1)) and supplies prompts that
make the PLM say c_j. A baseline uses the same prompts at every step, and iCAP writes new ones.

Shapes: B batch, Le and Ld encoder and decoder prompt lengths, D PLM width, d prompter width.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from data import Context, Pair
from icap.fast_ops import send
from icap.parts import Parts
from icap.parts import build_parts as build_parts  # It builds the models that a method is given.
from icap.text import listed, split_chains
from model import Prompts, Stack


class Method(nn.Module):
    """A frozen PLM and a way to prompt it. This base class adds no prompt at all."""

    has_prompter = False  # It calls `parts.load_prompter`.
    has_stopper = False  # It gives the probability that a step is the last.
    has_single_pass = True  # It can also be trained to say the whole chain at once.
    # The method's own hyperparameters, with their defaults. {"depth": 2} adds the flag --depth.
    options: ClassVar[dict[str, Any]] = {}

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.plm = parts.plm.requires_grad_(False)
        self.tokenizer, self.settings = parts.tokenizer, parts.settings
        name = next((name for name, kind in METHODS.items() if isinstance(self, kind)), "icap")
        self.lengths = parts.lengths or self.settings.recipe(name).lengths  # (Le, Ld)

    def prompt(self, contexts: list[Context]) -> tuple[Prompts, Tensor | None]:
        """Return the prompts for these contexts, and the stopper's logits [B, 2] if it has any."""
        return Prompts(), None

    def source(self, context: Context) -> list[int]:
        """Return the tokens that the PLM's encoder reads beside the prompts."""
        return self.tokenizer.join(context)

    def forward(self, pairs: list[Pair]) -> tuple[Tensor, Tensor, Tensor]:
        """The paper's objective. Return the PLM's loss, the stopper's, and which tokens were right.

        Both losses are sums: the PLM's over the target tokens, and the stopper's over the pairs.
        """
        prompts, stop = self.prompt([pair.context for pair in pairs])
        sources = [pair.source or self.source(pair.context) for pair in pairs]
        targets = [self.tokenizer.encode(pair.target) for pair in pairs]
        logits = self.plm(sources, targets, prompts).float()  # A softmax needs 32 bits.
        flat = [token for target in targets for token in (*target, self.tokenizer.eos)]
        labels = send(torch.tensor(flat), logits.device)
        loss = F.cross_entropy(logits, labels, reduction="sum")  # -log p(c_j | prompts, context)
        stop_loss = loss.new_zeros(())
        if stop is not None:
            last = send(torch.tensor([int(pair.last) for pair in pairs]), logits.device)
            stop_loss = F.cross_entropy(stop.float(), last, reduction="sum")
        return loss, stop_loss, logits.detach().max(1).indices == labels

    @torch.no_grad()
    def say(self, contexts: list[Context], limit: int) -> list[tuple[str, float]]:
        """For each context, return what the PLM says and the probability that the chain is over."""
        prompts, stop = self.prompt(contexts)
        outputs = self.plm.generate([self.source(context) for context in contexts], prompts, limit)
        stops = [0.0] * len(contexts) if stop is None else stop.float().softmax(1)[:, 1].tolist()
        return list(zip(map(self.tokenizer.decode, outputs), stops, strict=True))

    def shown(self, contexts: list[Context]) -> list[Context]:
        """Return the contexts that `say` gives the PLM, for display. A method may rewrite them."""
        return contexts

    def fits(self, context: Context) -> bool:
        """Tell whether the models have enough positions for the context and the prompts."""
        return len(self.tokenizer.join(context)) + self.lengths[0] <= self.plm.config.positions

    def size(self, pair: Pair) -> int:
        """Count the predictions that `forward` makes for a pair: the target's tokens, and </s>."""
        return len(self.tokenizer.encode(pair.target)) + 1

    def option(self, name: str) -> Any:
        """Return the value of one of `options`: the flag's if it was given, or else the default."""
        return self.settings.options.get(name, self.options[name])

    def train(self, mode: bool = True) -> "Method":
        """Switch dropout on or off as usual, but leave it off in a frozen encoder or decoder."""
        super().train(mode)
        for stack in (module for module in self.modules() if isinstance(module, Stack)):
            stack.train(mode and any(weight.requires_grad for weight in stack.parameters()))
        return self


class ICap(Method):
    """The iterative context-aware prompter: prompts = projection(prompter(slots, context)).

    The slots are trained vectors that the prompter reads in front of the context. Its output at
    each slot becomes one prompt. Its output at <s> tells the stopper whether this step is the last.
    """

    has_single_pass = False
    has_prompter = True
    has_stopper = True

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.prompter, self.prompter_tokenizer = parts.load_prompter()
        d, D = self.prompter.config.width, self.plm.config.width
        # The slots start as random words. If they started as small noise, they would look alike to
        # a pretrained prompter, and it would write the same vector into every prompt position.
        self.slots = nn.Parameter(random_words(self.prompter.tokens, sum(self.lengths)))
        self.projection = nn.Linear(d, D, bias=self.settings.plain_projection)
        if not self.settings.plain_projection:
            nn.init.normal_(self.projection.weight, std=self.settings.projection_std)
        self.stopper = nn.Sequential(
            nn.Linear(d, 500), nn.Tanh(), nn.Linear(500, 100), nn.Tanh(), nn.Linear(100, 2)
        )

    def prompt(self, contexts: list[Context]) -> tuple[Prompts, Tensor | None]:
        ids = [self.prompter_tokenizer.join(context) for context in contexts]
        states = self.prompter(ids, self.slots.expand(len(ids), -1, -1))  # [B, 1 + Le + Ld, d]
        encoder, decoder = self.projection(states[:, 1:]).split(self.lengths, 1)  # [B, L, D]
        return Prompts(encoder, decoder), self.stopper(states[:, 0])

    def fits(self, context: Context) -> bool:
        length = len(self.prompter_tokenizer.join(context)) + len(self.slots)
        return super().fits(context) and length <= self.prompter.config.positions


def random_words(table: nn.Embedding, count: int) -> Tensor:
    words = torch.randint(table.num_embeddings, (count,))
    return table(send(words, table.weight.device)).detach()


STOP_ABOVE = 0.5  # The stopper ends a chain when its probability is above this.


@dataclass
class Chain:
    """The facts that were recalled for one question."""

    facts: list[str] = field(default_factory=list)
    stops: list[float] = field(default_factory=list)  # the stopper's probability at each step

    def __iter__(self) -> Iterator[str]:
        return iter(self.facts)

    def stopped(self) -> "Chain":
        """Return the chain up to the first step that the stopper takes for the last."""
        end = next((j for j, stop in enumerate(self.stops, 1) if stop > STOP_ABOVE), None)
        return Chain(self.facts[:end], self.stops[:end])


def recall(
    method: Method, questions: list[str], steps: int, limit: int, *, use_stopper: bool = False
) -> list[Chain]:
    """Iterative prompting. Recall up to `steps` facts, of at most `limit` tokens each."""
    chains = [Chain() for _ in listed(questions, "the questions")]
    # At first, each context is just the question. A chain that has ended loses its entry here.
    contexts: dict[int, Context] = {i: (question,) for i, question in enumerate(questions)}
    for _ in range(steps):
        if not contexts:
            break
        # The method prompts the PLM with each context, and the PLM says the next fact.
        said = method.say(list(contexts.values()), limit)
        for i, (fact, stop) in zip(list(contexts), said, strict=True):
            # The fact joins the chain, and the context of the next step.
            context = (*contexts.pop(i), fact)
            if method.fits(context):
                chains[i].facts.append(fact)
                chains[i].stops.append(stop)
                # The chain goes on, unless the stopper says that this step was the last.
                if not (use_stopper and stop > STOP_ABOVE):
                    contexts[i] = context
    return chains


def recall_at_once(
    method: Method, questions: list[str], limit: int, taught: Iterable[str] = ()
) -> list[Chain]:
    """The paper's non-iterative setting: the PLM says the whole chain in a single pass."""
    said = method.say([(question,) for question in listed(questions, "the questions")], limit)
    chains = [Chain(facts) for facts in split_chains([text for text, _ in said], taught)]
    for question, chain in zip(questions, chains, strict=True):
        while chain.facts and not method.fits((question, *chain.facts)):
            chain.facts.pop()
    return chains


class PromptTuning(Method):
    """A baseline that trains one set of prompt vectors, and uses it for every context."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.vectors = nn.Parameter(random_words(self.plm.tokens, sum(self.lengths)))
        if self.settings.uniform_prompts:
            nn.init.uniform_(self.vectors, -0.5, 0.5)

    def prompt(self, contexts: list[Context]) -> tuple[Prompts, Tensor | None]:
        encoder, decoder = self.vectors.expand(len(contexts), -1, -1).split(self.lengths, 1)
        return Prompts(encoder, decoder), None


class PrefixTuning(Method):
    """A baseline that trains extra keys and values for every attention block of the PLM."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        config, (Le, Ld) = self.plm.config, self.lengths

        def prefix(layers: int, length: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(layers, 2, length, config.width) * config.init_std)

        self.encoder = prefix(config.layers, Le)
        self.decoder = prefix(config.decoder_layers, Ld)
        self.cross = prefix(config.decoder_layers, Le)

    def prompt(self, contexts: list[Context]) -> tuple[Prompts, Tensor | None]:
        return Prompts(None, None, self.encoder, self.decoder, self.cross), None


class FineTuning(Method):
    """A baseline that trains the PLM itself. Enhancement and the readers use this class too."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.plm.requires_grad_(True)
        self.plm.tokens.requires_grad_(not self.settings.freeze_embeddings)


# A line here gives a method its name in --method, its flags and its rows of results.
METHODS: dict[str, type[Method]] = {
    "icap": ICap,
    "prompt": PromptTuning,
    "prefix": PrefixTuning,
    "finetune": FineTuning,
}
