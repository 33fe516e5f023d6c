"""iCAP, the baselines, and the loop that recalls a chain of facts.

A question q needs the facts c_1 ... c_n, which a frozen PLM has memorised. At step j a method
sees the context (q, c_1 ... c_(j-1)) and supplies prompts that make the PLM say c_j. The
baselines use the same prompts at every step. iCAP writes new ones from the context, and so
does our pointer, in words.

Shapes: B batch, Le and Ld encoder and decoder prompt lengths, D PLM width, d prompter width.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from data import Cloze, Context, Dataset, Pair, Triple, parse_triple, split_chains
from devices import seed_everything
from fast_ops import send
from model import Bart, Config, Encoder, Prompts
from settings import SCRATCH, Settings
from tokenizer import Tokenizer
from weights import KINDS, load_config, load_model

STOP_ABOVE = 0.5  # the stopper's probability that ends a chain


@dataclass(frozen=True)
class Parts:
    """What a method is built from. `build_parts`, at the end, makes them."""

    plm: Bart
    tokenizer: Tokenizer
    settings: Settings
    lengths: tuple[int, int]  # Le, Ld
    load_prompter: Callable[[], tuple[Encoder, Tokenizer]]
    relations: Sequence[str] = ()


class Method(nn.Module):
    """A frozen PLM and a way to prompt it. This base class adds no prompt: the floor."""

    has_single_pass = True  # can also be trained to say the whole chain at once
    has_prompter = False  # calls parts.load_prompter
    has_stopper = False
    writes_clozes = False  # in words, in place of prompt vectors; it needs triples

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.plm = parts.plm.requires_grad_(False)
        self.tokenizer, self.settings = parts.tokenizer, parts.settings
        self.lengths = parts.lengths

    def prompt(self, contexts: list[Context]) -> tuple[Prompts, Tensor | None]:
        """The prompts for these contexts, and the stopper's logits [B, 2] if there is one."""
        return Prompts(), None

    def source(self, context: Context) -> list[int]:
        return self.tokenizer.join(context)

    def fits(self, context: Context) -> bool:
        return len(self.tokenizer.join(context)) + self.lengths[0] <= self.plm.config.positions

    def size(self, pair: Pair) -> int:
        """How many predictions `forward` makes for this row: the target's tokens, and </s>."""
        return len(self.tokenizer.encode(pair.target)) + 1

    def forward(self, pairs: list[Pair]) -> tuple[Tensor, Tensor, Tensor]:
        """The PLM's loss summed over tokens, the stopper's over rows, and each token's hit."""
        contexts = [pair.context for pair in pairs]
        targets = [self.tokenizer.encode(pair.target) for pair in pairs]
        prompts, stop = self.prompt(contexts)
        logits = self.plm([self.source(context) for context in contexts], targets, prompts)
        flat = [token for target in targets for token in (*target, self.tokenizer.eos)]
        labels = send(torch.tensor(flat), logits.device)
        loss = F.cross_entropy(logits, labels, reduction="sum")  # -log p(c_j | prompts, context)
        stop_loss = loss.new_zeros(())
        if stop is not None:
            last = send(torch.tensor([int(pair.last) for pair in pairs]), logits.device)
            stop_loss = F.cross_entropy(stop, last, reduction="sum")
        return loss, stop_loss, logits.detach().max(1).indices == labels

    @torch.no_grad()
    def say(self, contexts: list[Context], limit: int) -> list[tuple[str, float]]:
        """For each context: the PLM's text, and the probability that this step is the last."""
        prompts, stop = self.prompt(contexts)
        outputs = self.plm.generate([self.source(context) for context in contexts], prompts, limit)
        stops = [0.0] * len(contexts) if stop is None else stop.float().softmax(1)[:, 1].tolist()
        return list(zip(map(self.tokenizer.decode, outputs), stops, strict=True))

    def train(self, mode: bool = True) -> "Method":
        """Frozen parts run without dropout."""
        for part in self.children():
            part.train(mode and any(p.requires_grad for p in part.parameters()))
        self.training = mode
        return self


def random_words(table: nn.Embedding, count: int) -> Tensor:
    return table.weight[torch.randint(table.num_embeddings, (count,))].detach()


class ICap(Method):
    """The context-aware prompter: prompts = projection(prompter(slots, context))."""

    has_single_pass = False
    has_prompter = True
    has_stopper = True

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.prompter, self.prompter_tokenizer = parts.load_prompter()
        d, D = self.prompter.config.width, self.plm.config.width
        # Slots start as random words. As small noise they would look alike to a pretrained
        # prompter, and it would write the same vector into every prompt position.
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


@dataclass
class Chain:
    facts: list[str] = field(default_factory=list)
    stops: list[float] = field(default_factory=list)  # the stopper's probability at each step

    def __iter__(self) -> Iterator[str]:
        return iter(self.facts)

    def stopped(self) -> "Chain":
        """Up to the first step that the stopper takes for the last."""
        end = next((j for j, stop in enumerate(self.stops, 1) if stop > STOP_ABOVE), None)
        return Chain(self.facts[:end], self.stops[:end])


def recall(
    method: Method,
    questions: list[str],
    steps: int,
    limit: int,
    *,
    use_stopper: bool = False,
    revise: Callable[[list[str]], list[str]] | None = None,
) -> list[Chain]:
    """Recall `steps` facts for each question, each of at most `limit` tokens."""
    chains = [Chain() for _ in questions]
    unfinished = list(range(len(questions)))
    for _ in range(steps):
        said = method.say([(questions[i], *chains[i].facts) for i in unfinished], limit)
        facts = [fact for fact, _ in said]
        if revise:
            facts = revise(facts)
        going_on = []
        for i, fact, (_, stop) in zip(unfinished, facts, said, strict=True):
            if not method.fits((questions[i], *chains[i].facts, fact)):
                continue  # the models have no positions left: the chain ends here
            chains[i].facts.append(fact)
            chains[i].stops.append(stop)
            if not (use_stopper and stop > STOP_ABOVE):
                going_on.append(i)
        unfinished = going_on
        if not unfinished:
            break
    return chains


def reask(
    facts: list[str],
    unprompted: Method,
    relations: Sequence[str],
    limit: int,
    keep: Container[str] = (),
) -> list[str]:
    """Mask each fact's object and let the enhanced PLM fill it in. Not part of the paper.

    A prompted PLM often gets the subject and the relation right and garbles the object. The
    cloze is the very form in which it memorised the fact. Facts in `keep` are left alone.
    """
    triples = [None if fact in keep else parse_triple(fact, relations) for fact in facts]
    clozes: list[Context] = [(triple.clozes[-1],) for triple in triples if triple]
    answers = iter(unprompted.say(clozes, limit) if clozes else [])
    return [
        next(answers)[0] if triple else fact for fact, triple in zip(facts, triples, strict=True)
    ]


def recall_at_once(
    method: Method, questions: list[str], limit: int, taught: Iterable[str] = ()
) -> list[Chain]:
    """The single-pass setting: one text holds the whole chain."""
    said = method.say([(question,) for question in questions], limit)
    chains = [Chain(facts) for facts in split_chains([text for text, _ in said], taught)]
    for question, chain in zip(questions, chains, strict=True):
        while chain.facts and not method.fits((question, *chain.facts)):
            chain.facts.pop()
    return chains


class PromptTuning(Method):
    """The same prompt vectors for every context, started from random tokens' embeddings."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.vectors = nn.Parameter(random_words(self.plm.tokens, sum(self.lengths)))
        if self.settings.uniform_prompts:
            nn.init.uniform_(self.vectors, -0.5, 0.5)

    def prompt(self, contexts: list[Context]) -> tuple[Prompts, Tensor | None]:
        encoder, decoder = self.vectors.expand(len(contexts), -1, -1).split(self.lengths, 1)
        return Prompts(encoder, decoder), None


class PrefixTuning(Method):
    """Keys and values in every attention block: Le in encoder and cross, Ld in the decoder."""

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
    """No prompt; the PLM itself is trained. Enhancement and the readers use this class too."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.plm.requires_grad_(True)
        self.plm.tokens.requires_grad_(not self.settings.freeze_embeddings)


class Pointer(Method):
    """iCAP's sibling, which writes words: "<mask> is RELATION of SUBJECT". Not in the paper.

    It picks the relation and points at the subject in the context, and the PLM sees just that
    cloze. It is told both for each training step, so its training never runs the PLM.
    """

    has_single_pass = False
    has_prompter = has_stopper = writes_clozes = True

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self.prompter, self.prompter_tokenizer = parts.load_prompter()
        self.relations, d = list(parts.relations), self.prompter.config.width
        self.relation, self.stopper = nn.Linear(d, len(self.relations)), nn.Linear(d, 2)
        self.ends = nn.Linear(d, 2)

    def scores(self, contexts: list[Context]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Of the relation [B, R], the subject's first and last token [B, T], the stopper [B, 2]."""
        ids = [self.prompter_tokenizer.join(context) for context in contexts]
        states = self.prompter.read(ids)  # [B, T, d]
        padding = ~states.any(2, keepdim=True)
        first, last = self.ends(states).masked_fill(padding, -torch.inf).unbind(2)
        return self.relation(states[:, 0]), first, last, self.stopper(states[:, 0])

    def size(self, pair: Pair) -> int:
        return 3

    def forward(self, pairs: list[Pair]) -> tuple[Tensor, Tensor, Tensor]:
        labels = []
        for context, target, last in pairs:
            triple = parse_triple(target, self.relations)
            assert triple, "the pointer learns only from triples"
            span = self.prompter_tokenizer.mention(triple.subject, context)
            labels.append((self.relations.index(triple.relation), *span, last))
        scores = self.scores([pair.context for pair in pairs])
        gold = send(torch.tensor(labels), scores[0].device).T
        losses = [F.cross_entropy(s, g, reduction="sum") for s, g in zip(scores, gold, strict=True)]
        hits = torch.stack([score.argmax(1) for score in scores[:3]]) == gold[:3]
        return losses[0] + losses[1] + losses[2], losses[3], hits.T.flatten()

    @torch.no_grad()
    def point(self, contexts: list[Context]) -> list[tuple[Cloze, float]]:
        """For each context: the cloze, and the probability that this step is the last."""
        written, scores = [], (score.float().cpu() for score in self.scores(contexts))
        for context, relation, first, last, stop in zip(contexts, *scores, strict=True):
            subject = self.prompter_tokenizer.best_span(context, first.tolist(), last.tolist())
            cloze = Triple(subject, self.relations[relation.argmax()], "").clozes[-1]
            written.append((cloze, stop.softmax(0)[1].item()))
        return written

    def say(self, contexts: list[Context], limit: int) -> list[tuple[str, float]]:
        clozes, stops = zip(*self.point(contexts), strict=True)
        said = super().say([(cloze,) for cloze in clozes], limit)
        return [(fact, stop) for (fact, _), stop in zip(said, stops, strict=True)]

    def fits(self, context: Context) -> bool:
        length = len(self.prompter_tokenizer.join(context))
        return super().fits(context) and length <= self.prompter.config.positions


METHODS: dict[str, type[Method]] = {
    "icap": ICap,
    "prompt": PromptTuning,
    "prefix": PrefixTuning,
    "finetune": FineTuning,
    "pointer": Pointer,
}


def build_parts(dataset: Dataset, settings: Settings) -> Parts:
    """The models that the settings name: pretrained, or from scratch with the dataset's words."""

    def load_prompter() -> tuple[Encoder, Tokenizer]:
        config, tokenizer = blueprint("prompter", dataset, settings)
        return build_prompter(settings.prompter, config, settings), tokenizer

    config, tokenizer = blueprint("plm", dataset, settings)
    seed_everything(settings.training_seed, "enhance")
    plm = build_bart(settings.plm, config, settings)
    return Parts(plm, tokenizer, settings, (0, 0), load_prompter, dataset.relations)


def blueprint(role: str, dataset: Dataset, settings: Settings) -> tuple[Config, Tokenizer]:
    """The shape and the tokenizer of the "plm" or the "prompter"."""
    name, shape = getattr(settings, role), (settings.width, settings.heads, settings.layers)
    if name != SCRATCH:
        config, tokenizer = load_config(name, KINDS[role]), Tokenizer.load(name)
        if role == "plm":  # which has to write, and to end where the tokenizer says
            tokenizer.learn_spellings([*dataset.texts, *dataset.names])
            config = replace(config, bos=tokenizer.bos, eos=tokenizer.eos)
        return config, tokenizer
    tokenizer = Tokenizer.from_words(dataset.texts)
    return Config.scratch(KINDS[role][0], tokenizer.size, *shape), tokenizer


def build_bart(name: str | Path, config: Config, settings: Settings) -> Bart:
    config = replace(config, dropout=settings.dropout)
    return Bart(config) if name == SCRATCH else load_model(Bart, config, name)


def build_prompter(name: str, config: Config, settings: Settings) -> Encoder:
    config = replace(config, dropout=settings.dropout)
    random = name == SCRATCH or settings.random_prompter
    prompter = Encoder(config) if random else load_model(Encoder, config, name)
    prompter.tokens.requires_grad_(not settings.freeze_embeddings)
    return prompter.requires_grad_(False) if settings.freeze_prompter else prompter
