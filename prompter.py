"""iCAP, the loop that recalls a chain of facts, and the paper's baselines.

A question q needs the facts c_1 ... c_n, which a frozen pretrained language model (the PLM) has
memorised. At step j, a method reads the context (q, c_1 ... c_(j-1)) and supplies prompts that
make the PLM say c_j. A baseline uses the same prompts at every step, and iCAP writes new ones.

Shapes: B batch, Le and Ld encoder and decoder prompt lengths, D PLM width, d prompter width.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from data import Context, Dataset, Pair, split_chains, with_items
from icap.devices import seed_everything, send
from icap.errors import listed
from icap.method import Parts, PromptedPLM, describe
from icap.search import Trie, beam_search
from model import Prompts
from settings import Settings

Losses = dict[str, Tensor]  # terms of the objective, by name


class Method(PromptedPLM):
    """A frozen PLM with the paper's objective. A method supplies `prompt`, as iCAP does below."""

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
METHODS: dict[str, type[Method]] = {
    "icap": ICap,
    "prompt": PromptTuning,
    "prefix": PrefixTuning,
    "finetune": FineTuning,
}


def build_parts(dataset: Dataset, settings: Settings, run: Path | None = None) -> Parts:
    """Build the models that the settings name. A model from scratch gets the dataset's words.

    If the folder `run` holds an enhanced PLM, the parts have that one.
    """
    dataset = with_items(dataset, settings)
    plm = describe("plm", dataset, settings, run)
    prompter = describe("prompter", dataset, settings, run)
    seed_everything(settings.training_seed, "enhance")
    return Parts(
        plm.build(),
        plm.tokenizer,
        settings,
        prompter,
        limit=dataset.limit(plm.tokenizer.encode),
        template=dataset.template,
        relations=dataset.relations,
        triples=dataset.triples,
    )
