"""The models and tokenizers that a method is built from, either pretrained or from scratch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from data import Dataset
from devices import seed_everything
from model import Bart, Config, Encoder
from settings import SCRATCH, Settings
from tokenizer import Tokenizer
from weights import KINDS, load_config, load_model


@dataclass(frozen=True)
class Parts:
    """Everything that a method is built from. `build_parts` makes one."""

    plm: Bart
    tokenizer: Tokenizer
    settings: Settings
    lengths: tuple[int, int]  # the number of encoder prompts and of decoder prompts
    load_prompter: Callable[[], tuple[Encoder, Tokenizer]]
    relations: Sequence[str] = ()


def build_parts(dataset: Dataset, settings: Settings) -> Parts:
    """Build the models that the settings name. A model from scratch gets the dataset's words."""

    def load_prompter() -> tuple[Encoder, Tokenizer]:
        config, tokenizer = blueprint("prompter", dataset, settings)
        return build_prompter(settings.prompter, config, settings), tokenizer

    config, tokenizer = blueprint("plm", dataset, settings)
    seed_everything(settings.training_seed, "enhance")
    plm = build_bart(settings.plm, config, settings)
    return Parts(plm, tokenizer, settings, (0, 0), load_prompter, dataset.relations)


def blueprint(role: str, dataset: Dataset, settings: Settings) -> tuple[Config, Tokenizer]:
    """Return the shape and the tokenizer of one model. `role` is "plm" or "prompter"."""
    name, shape = getattr(settings, role), (settings.width, settings.heads, settings.layers)
    if name == SCRATCH:
        tokenizer = Tokenizer.from_words(dataset.texts)
        return Config.scratch(KINDS[role][0], tokenizer.size, *shape), tokenizer
    config, tokenizer = load_config(name, KINDS[role]), Tokenizer.load(name)
    if role == "plm":
        # The PLM generates text, so it must spell names as the dataset does, and its start and
        # end tokens must be the tokenizer's.
        tokenizer.learn_spellings([*dataset.texts, *dataset.names])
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
