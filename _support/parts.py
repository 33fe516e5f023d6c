"""The models and tokenizers that a method is built from, either pretrained or from scratch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from data import Dataset
from devices import seed_everything
from model import Bart, Config, Encoder
from settings import SCRATCH, TINY, Settings
from tokenizer import Tokenizer
from weights import KINDS, load_config, load_model


class _Unchosen(tuple):
    """Prompt lengths of (0, 0) that nobody chose, so that a method takes those of its recipe."""


@dataclass(frozen=True)
class Parts:
    """Everything that a method is built from. `build_parts` makes one."""

    plm: Bart
    tokenizer: Tokenizer
    settings: Settings
    lengths: tuple[int, int]  # the number of encoder prompts and of decoder prompts
    load_prompter: Callable[[], tuple[Encoder, Tokenizer]]
    relations: Sequence[str] = ()

    def lengths_for(self, method: type, registry: Mapping[str, type]) -> tuple[int, int]:
        """Return the prompt lengths for a class of method, such as `ICap(build_parts(...))`."""
        has_prompts = sum("prompt" in vars(base) for base in method.__mro__) > 1
        if not (isinstance(self.lengths, _Unchosen) and has_prompts):
            return self.lengths
        names = (name for base in method.__mro__ for name in registry if registry[name] is base)
        settings = self.settings if self.settings.recipes else TINY
        return settings.recipe(next(names, "icap")).lengths


def build_parts(dataset: Dataset, settings: Settings) -> Parts:
    """Build the models that the settings name. A model from scratch gets the dataset's words."""
    config, tokenizer = blueprint("plm", dataset, settings)
    seed_everything(settings.training_seed, "enhance")
    plm = build_bart(settings.plm, config, settings)
    # Unlike an inner function, a partial can be pickled, so `torch.save(parts, path)` works.
    texts = dataset.texts if settings.prompter == SCRATCH else ()
    load_prompter = partial(_load_prompter, texts, settings)
    return Parts(plm, tokenizer, settings, _Unchosen((0, 0)), load_prompter, dataset.relations)


def _load_prompter(texts: Iterable[str], settings: Settings) -> tuple[Encoder, Tokenizer]:
    config, tokenizer = _blueprint("prompter", texts, settings)
    return build_prompter(settings.prompter, config, settings), tokenizer


def blueprint(role: str, dataset: Dataset, settings: Settings) -> tuple[Config, Tokenizer]:
    """Return the shape and the tokenizer of one model. `role` is "plm" or "prompter"."""
    config, tokenizer = _blueprint(role, texts := dataset.texts, settings)
    if role == "plm" and settings.plm != SCRATCH:
        # The PLM generates text, so it must spell names as the dataset does, and its start and
        # end tokens must be the tokenizer's.
        tokenizer.learn_spellings([*texts, *dataset.names])
        config = replace(config, bos=tokenizer.bos, eos=tokenizer.eos)
    return config, tokenizer


def _blueprint(role: str, texts: Iterable[str], settings: Settings) -> tuple[Config, Tokenizer]:
    name, shape = getattr(settings, role), (settings.width, settings.heads, settings.layers)
    if name != SCRATCH:
        return load_config(name, KINDS[role]), Tokenizer.load(name)
    tokenizer = Tokenizer.from_words(texts)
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
