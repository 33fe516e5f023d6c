"""The models and tokenizers that a method is built from, either pretrained or from scratch."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from data import Dataset, Template
from icap.configs import ARCHITECTURES, load_config
from icap.devices import seed_everything
from icap.settings import SCRATCH, Settings
from icap.tokenizer import Tokenizer
from model import Bart, Config, Encoder, load_model


@dataclass(frozen=True)
class Parts:
    """Everything that a method is built from. `build_parts` makes one."""

    plm: Bart
    tokenizer: Tokenizer
    settings: Settings
    lengths: tuple[int, int] | None  # the numbers of prompts, or None for the method's recipe's
    load_prompter: Callable[[], tuple[Encoder, Tokenizer]]
    relations: Sequence[str] = ()
    template: Template = Template()


def build_parts(dataset: Dataset, settings: Settings) -> Parts:
    """Build the models that the settings name. A model from scratch gets the dataset's words."""
    config, tokenizer = describe("plm", dataset.texts, settings, dataset.names)
    seed_everything(settings.training_seed, "enhance")
    plm = build_bart(settings.plm, config, settings)
    # Unlike an inner function, a partial can be pickled, so `torch.save(parts, path)` works.
    load = partial(_load_prompter, dataset.texts if settings.prompter == SCRATCH else (), settings)
    return Parts(plm, tokenizer, settings, None, load, dataset.relations, dataset.template)


def _load_prompter(texts: Iterable[str], settings: Settings) -> tuple[Encoder, Tokenizer]:
    config, tokenizer = describe("prompter", texts, settings)
    return build_prompter(settings.prompter, config, settings), tokenizer


def describe(
    role: str, texts: Iterable[str], settings: Settings, names: Iterable[str] = ()
) -> tuple[Config, Tokenizer]:
    """Return the shape and the tokenizer of one model. `role` is "plm" or "prompter"."""
    name, shape = getattr(settings, role), (settings.width, settings.heads, settings.layers)
    if name == SCRATCH:
        tokenizer = Tokenizer.from_words(texts)
        return Config.scratch(ARCHITECTURES[role][0], tokenizer.size, *shape), tokenizer
    config, tokenizer = load_config(name, role), Tokenizer.load(name)
    if role == "plm":
        # The PLM generates text, so it must spell names as the dataset does, and its start and
        # end tokens must be the tokenizer's.
        tokenizer.learn_spellings([*texts, *names])
        config = replace(config, bos=tokenizer.bos, eos=tokenizer.eos)
    return config, tokenizer


def build_bart(name: str | Path, config: Config, settings: Settings) -> Bart:
    config = replace(config, dropout=settings.dropout)
    return Bart(config) if name == SCRATCH else load_model(Bart, config, name)


def build_prompter(name: str, config: Config, settings: Settings) -> Encoder:
    config = replace(config, dropout=settings.dropout)
    random = name == SCRATCH or settings.random_prompter
    prompter = Encoder(config) if random else load_model(Encoder, config, name)
    prompter.tokens.requires_grad_(not settings.freeze_embeddings)
    return prompter.requires_grad_(False) if settings.freeze_prompter else prompter
