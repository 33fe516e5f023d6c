"""What every method shares: the parts that it is built from, and a frozen PLM that says facts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from data import Context, Dataset, Pair, Template, Triple
from icap.errors import UserError, warn
from icap.pretrained import KINDS, WEIGHTS, Blueprint, load_config, model_folder
from icap.tokenizer import Tokenizer
from model import Bart, Config, Encoder, Ids, Prompts
from settings import AUTHORS_TEMPLATE, SCRATCH, SUBJECT_FIRST, Recipe, Settings

Generate = Callable[[Ids, Prompts, int], Ids]  # a way to decode, such as `Bart.generate`


@dataclass(frozen=True)
class Parts:
    """Everything that a method is built from. `prompter.build_parts` makes one."""

    plm: Bart
    tokenizer: Tokenizer
    settings: Settings
    prompter: Blueprint  # Each method that wants a prompter builds its own.
    lengths: tuple[int, int] | None = None  # (Le, Ld), or None for those of the method's recipe
    limit: int = 0  # the most tokens in a recalled fact or an answer
    template: Template = Template()
    relations: Sequence[str] = ()
    triples: Sequence[Triple] = field(default=(), repr=False)

    def load_prompter(self) -> tuple[Encoder, Tokenizer]:
        """Return an untrained prompter and its tokenizer."""
        prompter = self.prompter.build()
        if self.settings.freeze_embeddings:
            prompter.tokens.requires_grad_(False)
        if self.settings.freeze_prompter:
            prompter.requires_grad_(False)
        if self.settings.copies_embeddings:  # This is our stand-in for a pretrained prompter.
            prompter.tokens.load_state_dict(self.plm.tokens.state_dict())
        return prompter, self.prompter.tokenizer


class PromptedPLM(nn.Module):
    """A frozen PLM and a way to prompt it. `prompter.Method` adds the objective."""

    has_prompter = False  # It calls `parts.load_prompter`.
    has_stopper = False  # It gives the probability that a step is the last.
    has_lengths = True  # Its numbers of prompts can be chosen, as with --icap-lengths.
    has_single_pass = True  # It can also be trained to say the whole chain at once.
    needs_triples = False  # It cannot learn from plain sentences.
    recipe_name = "icap"  # Built by hand, the method takes its prompts' lengths from this recipe.
    # The method's own hyperparameters, with their defaults. {"depth": 2} adds the flag --depth.
    options: ClassVar[dict[str, Any]] = {}

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self.parts = parts
        self.plm = parts.plm.requires_grad_(False)
        self.tokenizer = parts.tokenizer
        self.settings = parts.settings
        recipe = self.settings.recipes.get(self.recipe_name, Recipe(0, 0, 0))
        self.lengths = parts.lengths or recipe.lengths  # (Le, Ld)

    @classmethod
    def hides_context(cls, settings: Settings) -> bool:
        """Only a prompter that writes vectors can make up for a context that the PLM lacks."""
        return settings.hide_context and cls.has_prompter and cls.has_lengths

    def prompt(self, contexts: list[Context]) -> tuple[Prompts, Tensor | None]:
        """Return the prompts for these contexts, and the stopper's logits [B, 2] if it has any."""
        return Prompts(), None

    def source(self, context: Context) -> list[int]:
        """Return the tokens that the PLM's encoder reads beside the prompts."""
        return self.tokenizer.join(context)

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
        stops = stop_probabilities(stop, len(contexts))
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
        """List the matrices that are not trained. Under autocast they are held in 16 bits.

        The embedding table is one, as it is the output layer too. So embeddings are rounded, which
        autocast alone would not do, and the logits differ a little from those of plain autocast.
        """
        matrices = [module.weight for module in self.modules() if isinstance(module, nn.Linear)]
        return [w for w in (self.plm.tokens.weight, *matrices) if not w.requires_grad]


def stop_probabilities(stop: Tensor | None, count: int) -> list[float]:
    """Turn the stopper's logits into the probability that each step is the last."""
    return [0.0] * count if stop is None else stop.float().softmax(1)[:, 1].tolist()


def describe(role: str, dataset: Dataset, settings: Settings, run: Path | None) -> Blueprint:
    """Describe the "plm" or the "prompter". A model that the run's folder has comes from there."""
    name = getattr(settings, role)
    if run and (run / role / "config.json").exists():
        config = load_config(run / role, role)
        tokenizer = Tokenizer.load(run / role)
        name = str(run / role) if (run / role / WEIGHTS[0]).exists() else name
    elif name == SCRATCH:
        tokenizer = Tokenizer.from_words([*dataset.texts, *dataset.names])
        shape = (settings.width, settings.heads, settings.layers)
        config = Config.scratch(KINDS[role][0], tokenizer.size, *shape)
    else:
        config = load_config(model_folder(name), role)
        tokenizer = Tokenizer.load(model_folder(name), settings.prefix_space)
        if role == "plm":
            # The PLM generates text, so it must spell names as the dataset does, and its start and
            # end tokens must be the tokenizer's.
            tokenizer.learn_spellings([*dataset.texts, *dataset.names])
            config = replace(config, bos=tokenizer.bos, eos=tokenizer.eos)
    if role == "prompter" and settings.random_prompter:
        name = SCRATCH
    return Blueprint(name, replace(config, dropout=settings.dropout), tokenizer)


def describe_reader(parts: Parts) -> Blueprint:
    """Describe the BART that answers, as it is before any training. It has the PLM's tokenizer."""
    name = parts.settings.reader
    config = plm = parts.plm.config
    if name not in (SCRATCH, parts.settings.plm):
        config = load_config(model_folder(name), "reader", plm.dropout)
        if config.vocabulary != plm.vocabulary or config.positions < plm.positions:
            raise UserError(f"--reader {name} needs the PLM's vocabulary and positions")
    return Blueprint(name, replace(config, bos=plm.bos, eos=plm.eos), parts.tokenizer)


def check_fit(parts: Parts, dataset: Dataset, slots: list[int], needs_reader: bool) -> None:
    """Refuse, before any training, data that the models cannot read. Prompters have `slots`."""
    settings = parts.settings
    if settings.enhance and parts.tokenizer.mask >= parts.plm.config.vocabulary:
        raise UserError(f"{settings.plm} has no embedding for <mask>. Pass --no-enhance.")
    prompts = max(max(recipe.lengths) for recipe in settings.recipes.values())
    _check_model(Blueprint(settings.plm, parts.plm.config, parts.tokenizer), dataset, prompts)
    if slots:
        _check_model(parts.prompter, dataset, max(slots))
    steps = settings.steps or dataset.steps
    longer = sum(len(example.chain) > steps for example in dataset.splits["test"])
    if longer:
        warn(f"{longer} test chains are longer than the {steps} facts that --steps recalls")
    if needs_reader:
        describe_reader(parts)
    template = dataset.template
    if template.pattern not in (AUTHORS_TEMPLATE, SUBJECT_FIRST):
        # Recalled facts have to be parsed back. Under any template, a few have two readings.
        misread = [
            t for t in parts.triples if template.parse(template.text(t), parts.relations) != t
        ]
        if len(misread) > len(parts.triples) / 10:
            raise UserError(
                f"facts such as {template.text(misread[0])!r} cannot be parsed back. Between the "
                "parts of --template, put words or signs that the names do not contain."
            )


def _check_model(model: Blueprint, dataset: Dataset, prompts: int) -> None:
    config, tokenizer = model.config, model.tokenizer
    if tokenizer.size - (tokenizer.mask == tokenizer.size - 1) > config.vocabulary:
        raise UserError(f"{model.name} has only {config.vocabulary} rows for its tokens")
    unknown = []
    for example in dataset.examples:
        texts = (example.question, *example.facts)
        unknown += [word for text in texts for word in tokenizer.unknown_words(text)]
        length = max(len(tokenizer.join(texts)), len(tokenizer.join((example.answer,))))
        if length + prompts > config.positions:
            raise UserError(
                f"{example.origin}: too long: {length} tokens and {prompts} prompts, but the "
                f"{config.kind} model reads {config.positions}"
            )
    if unknown:
        trouble = f"{model.name} reads words as <unk>: {', '.join([*dict.fromkeys(unknown)][:5])}"
        unsayable = any(map(tokenizer.unknown_words, dataset.clozes))
        if config.kind == "bart" and tokenizer.has_whole_words and unsayable:
            raise UserError(f"{trouble}. It could never say their facts. Use --plm scratch.")
        warn(trouble)
