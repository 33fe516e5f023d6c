"""iCAP, the loop that recalls a chain of facts, and the paper's baselines.

A question q needs the facts c_1 ... c_n, which a frozen pretrained language model (the PLM) has
memorised. At step j, a method reads the context (q, c_1 ... c_(j-1)) and supplies prompts that
make the PLM say c_j. A baseline uses the same prompts at every step, and iCAP writes new ones.

Shapes: B batch, Le and Ld encoder and decoder prompt lengths, D PLM width, d prompter width.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from data import Context, Dataset, Pair, Template, with_items
from icap import building
from icap.devices import seed_everything
from icap.fast_ops import send
from icap.lists import listed
from icap.search import Trie, beam_search
from icap.single_pass import split_chains
from icap.tokenizer import Tokenizer
from model import Bart, Encoder, Ids, Prompts, Stack
from settings import Settings

Generate = Callable[[Ids, Prompts, int], Ids]  # a way to decode, such as `Bart.generate`
Losses = dict[str, Tensor]  # terms of the objective, by name


@dataclass(frozen=True)
class Parts:
    """Everything that a method is built from. `build_parts`, at the end of the file, makes one."""

    plm: Bart
    tokenizer: Tokenizer
    settings: Settings
    lengths: tuple[int, int] | None  # (Le, Ld), or None for those of the method's recipe
    new_prompter: Callable[[], tuple[Encoder, Tokenizer]] | None = None
    relations: Sequence[str] = ()
    template: Template = Template()
    limit: int = 0  # the most tokens in a recalled fact or an answer

    def load_prompter(self) -> tuple[Encoder, Tokenizer]:
        """Return an untrained prompter and its tokenizer."""
        assert self.new_prompter, "these parts were put together without a prompter"
        prompter, tokenizer = self.new_prompter()
        if self.settings.freeze_embeddings:
            prompter.tokens.requires_grad_(False)
        if self.settings.freeze_prompter:
            prompter.requires_grad_(False)
        if self.settings.copies_embeddings:  # This is our stand-in for a pretrained prompter.
            prompter.tokens.load_state_dict(self.plm.tokens.state_dict())
        return prompter, tokenizer


class Method(nn.Module):
    """A frozen PLM and a way to prompt it. This base class adds no prompt at all."""

    has_prompter = False  # It calls `parts.load_prompter`.
    has_stopper = False  # It gives the probability that a step is the last.
    has_lengths = True  # Its numbers of prompts can be chosen, as with --icap-lengths.
    has_single_pass = True  # It can also be trained to say the whole chain at once.
    recipe_name = "icap"  # Built by hand, the method takes its prompts' lengths from this recipe.
    # The method's own hyperparameters, with their defaults. {"depth": 2} adds the flag --depth.
    options: ClassVar[dict[str, Any]] = {}

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.parts = parts
        self.plm = parts.plm.requires_grad_(False)
        self.tokenizer = parts.tokenizer
        self.settings = parts.settings
        self.lengths = parts.lengths or self.settings.recipe(self.recipe_name).lengths  # (Le, Ld)

    def prompt(self, contexts: list[Context]) -> tuple[Prompts, Tensor | None]:
        """Return the prompts for these contexts, and the stopper's logits [B, 2] if it has any."""
        return Prompts(), None

    def source(self, context: Context) -> list[int]:
        """Return the tokens that the PLM's encoder reads beside the prompts."""
        return self.tokenizer.join(context)

    def forward(self, pairs: list[Pair]) -> tuple[Tensor, Losses, Tensor]:
        """The paper's objective. Return the PLM's loss, the others, and which tokens were right.

        The PLM's loss is a sum over the target tokens. Each other loss is a sum over the pairs.
        """
        device = self.plm.logit_bias.device
        prompts, stop = self.prompt([pair.context for pair in pairs])
        logits = self.logits(pairs, prompts).float()  # A softmax needs 32 bits.
        tokens = [token for pair in pairs for token in self.labels(pair)]
        labels = send(torch.tensor(tokens), device)
        loss = F.cross_entropy(logits, labels, reduction="sum")  # -log p(c_j | prompts, context)

        others = self.auxiliary_losses(pairs, prompts, logits)
        if stop is not None:
            others["stopper"] = self.stopper_loss(pairs, stop)
        return loss, others, logits.detach().max(1).indices == labels

    def stopper_loss(self, pairs: list[Pair], stop: Tensor) -> Tensor:
        last = send(torch.tensor([int(pair.last) for pair in pairs]), stop.device)
        return self.settings.stopper_weight * F.cross_entropy(stop.float(), last, reduction="sum")

    def auxiliary_losses(self, pairs: list[Pair], prompts: Prompts, logits: Tensor) -> Losses:
        """A method may add losses here. Each is logged apart, and none helps to pick the epoch."""
        return {}

    def logits(self, pairs: list[Pair], prompts: Prompts) -> Tensor:
        """Run the prompted PLM on the gold facts. There is a row for each token to predict."""
        sources = [pair.source or self.source(pair.context) for pair in pairs]
        return self.plm(sources, [self.tokenizer.encode(pair.target) for pair in pairs], prompts)

    def labels(self, pair: Pair) -> list[int]:
        return [*self.tokenizer.encode(pair.target), self.tokenizer.eos]

    @torch.no_grad()
    def say(
        self,
        contexts: list[Context],
        limit: int,
        generate: Generate | None = None,
        prompts: Prompts | None = None,
    ) -> list[tuple[str, float]]:
        """For each context, return what the PLM says and the probability that the chain is over.

        If you give `prompts`, the PLM gets those in place of the method's own.
        """
        generate = generate or self.plm.generate  # By default the PLM decodes greedily.
        written, stop = self.prompt(contexts)
        sources = [self.source(context) for context in contexts]
        outputs = generate(sources, prompts or written, limit)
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
        return len(self.labels(pair))

    @property
    def limit(self) -> int:
        """The most tokens that a recalled fact may have."""
        return self.parts.limit

    def option(self, name: str) -> Any:
        """Return the value of one of `options`: the flag's if it was given, or else the default."""
        return self.settings.options.get(name, self.options[name])

    def frozen_matrices(self) -> list[Tensor]:
        """List the matrices that are not trained. Under autocast they are held in 16 bits."""
        matrices = [module.weight for module in self.modules() if isinstance(module, nn.Linear)]
        return [w for w in (self.plm.tokens.weight, *matrices) if not w.requires_grad]

    def train(self, mode: bool = True) -> "Method":
        """Switch dropout on or off as usual, but leave it off in a frozen encoder or decoder."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, Stack):
                module.train(mode and any(weight.requires_grad for weight in module.parameters()))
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
        d = self.prompter.config.width
        D = self.plm.config.width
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
    ended: bool | None = None  # whether the stopper ended the chain, or None if it was not asked

    def __iter__(self) -> Iterator[str]:
        return iter(self.facts)

    def stopped(self) -> "Chain":
        """Apply the stopper: cut the chain after the first step that it takes for the last."""
        for j, stop in enumerate(self.stops, 1):
            if stop > STOP_ABOVE:
                return Chain(self.facts[:j], self.stops[:j], ended=True)
        return Chain(self.facts, self.stops, ended=False)


def recall(
    method: Method, questions: list[str], steps: int, limit: int, taught: Trie | None = None
) -> list[Chain]:
    """Iterative prompting. Recall `steps` facts for each question, of at most `limit` tokens each.

    Every method takes the same number of steps. `Chain.stopped` cuts off the surplus afterwards.
    """
    chains = [Chain() for _ in listed(questions, "the questions")]
    unfinished = list(range(len(questions)))
    for _ in range(steps):
        # A context is the question and the facts so far. The prompted PLM says the next fact.
        contexts: list[Context] = [(questions[i], *chains[i].facts) for i in unfinished]
        outputs = next_facts(method, contexts, limit, taught) if contexts else []
        for i, (fact, stop) in zip(unfinished.copy(), outputs, strict=True):
            if fact is not None and method.fits((questions[i], *chains[i].facts, fact)):
                chains[i].facts.append(fact)
                chains[i].stops.append(stop)
            else:  # The search found nothing new, or the models have no room for another fact.
                unfinished.remove(i)
    return chains


def next_facts(
    method: Method, contexts: list[Context], limit: int, taught: Trie | None = None
) -> Sequence[tuple[str | None, float]]:
    """Take one step of recall. The paper decodes greedily, and the search is our addition.

    The search finds the likeliest fact that the chain lacks, or None if its beams hold no such
    fact. Given `taught`, it considers only those facts.
    """
    width = method.settings.beams
    if width == 1 and taught is None:
        return method.say(contexts, limit)

    def is_new(i: int, tokens: list[int]) -> bool:
        return method.tokenizer.decode(tokens) not in ("", *contexts[i][1:])

    search = partial(beam_search, method.plm, width=width, is_new=is_new, taught=taught)
    return [(fact or None, stop) for fact, stop in method.say(contexts, limit, search)]


def recall_at_once(
    method: Method, questions: list[str], limit: int, taught: Iterable[str] = ()
) -> list[Chain]:
    """The paper's non-iterative setting: the PLM says the whole chain in a single pass."""
    contexts: list[Context] = [(question,) for question in listed(questions, "the questions")]
    texts = [text or "" for text, _ in next_facts(method, contexts, limit)]
    chains = [Chain(facts) for facts in split_chains(texts, taught)]
    if method.settings.beams > 1:  # Here too, a search says no fact twice.
        chains = [Chain([fact for fact in dict.fromkeys(chain) if fact]) for chain in chains]
    for question, chain in zip(questions, chains, strict=True):
        while chain.facts and not method.fits((question, *chain.facts)):
            chain.facts.pop()
    return chains


class PromptTuning(Method):
    """A baseline that trains one set of prompt vectors, and uses it for every context."""

    recipe_name = "prompt"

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

    recipe_name = "prefix"

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        config = self.plm.config
        Le, Ld = self.lengths

        def prefix(layers: int, length: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(layers, 2, length, config.width) * config.init_std)

        self.encoder = prefix(config.layers, Le)
        self.decoder = prefix(config.decoder_layers, Ld)
        self.cross = prefix(config.decoder_layers, Le)

    def prompt(self, contexts: list[Context]) -> tuple[Prompts, Tensor | None]:
        return Prompts(None, None, self.encoder, self.decoder, self.cross), None


class FineTuning(Method):
    """A baseline that trains the PLM itself. Enhancement and the readers use this class too."""

    has_lengths = False
    recipe_name = "finetune"

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.plm.requires_grad_(True)
        self.plm.tokens.requires_grad_(not self.settings.freeze_embeddings)


# A line here gives a method its name in --method, its flags and its rows of results.
# `icap/extras/__init__.py` adds our own two methods to these four.
METHODS: dict[str, type[Method]] = {
    "icap": ICap,
    "prompt": PromptTuning,
    "prefix": PrefixTuning,
    "finetune": FineTuning,
}


def build_parts(dataset: Dataset, settings: Settings) -> Parts:
    """Build the models that the settings name. A model from scratch gets the dataset's words."""
    dataset = with_items(dataset, settings)
    config, tokenizer = building.describe("plm", settings.plm, dataset, settings)
    seed_everything(settings.training_seed, "enhance")
    plm = building.build_bart(settings.plm, config, settings)
    # Unlike an inner function, a partial can be pickled, so `torch.save(parts, path)` works.
    new_prompter = partial(building.new_prompter, dataset, settings)
    limit = dataset.limit(tokenizer.encode)
    relations = dataset.relations
    return Parts(plm, tokenizer, settings, None, new_prompter, relations, dataset.template, limit)
