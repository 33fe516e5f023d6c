"""Before any training: describe the models, and check that the data fits them."""

from dataclasses import replace
from pathlib import Path

from data import Dataset
from icap.configs import load_config, save_config
from icap.errors import UserError, warn
from icap.parts import describe
from icap.rows import Row
from icap.runs.folder import Run
from icap.settings import SCRATCH
from icap.tokenizer import Tokenizer
from model import Config

Model = tuple[Config, Tokenizer]
Models = dict[str, Model]  # by role: "plm", "prompter" and "reader"


def describe_models(run: Run, dataset: Dataset, methods: list[Row], earlier: Run | None) -> Models:
    """Take each model from the earlier run if that has the same one, or else describe it anew."""
    settings, changed, models = run.settings, run.differences(earlier or run).keys(), {}
    for role, deciding in {"plm": [], "prompter": ["prompter", "width", "heads", "layers"]}.items():
        if earlier and not changed & deciding:
            folder = earlier.path / role
            models[role] = load_config(folder, role), Tokenizer.load(folder)
        else:
            models[role] = describe(role, dataset.texts, settings, dataset.names)
            _check_words(dataset, getattr(settings, role), *models[role])
    plm, tokenizer = models["reader"] = models["plm"]
    if settings.reader not in (SCRATCH, settings.plm):
        kept = earlier and "reader" not in changed and earlier.path / "reader"
        own = load_config(kept or settings.reader, "reader")
        if own.vocabulary != plm.vocabulary or own.positions < plm.positions:
            raise UserError(f"--reader {settings.reader} needs the PLM's vocabulary and positions")
        models["reader"] = replace(own, bos=plm.bos, eos=plm.eos), tokenizer
    if settings.enhance and tokenizer.mask >= plm.vocabulary:
        raise UserError(f"{settings.plm} has no embedding for <mask>. Pass --no-enhance.")

    run.limit = run.limit or dataset.limit(tokenizer.encode)
    prompts = max(max(recipe.lengths) for recipe in settings.recipes.values())
    _check_lengths(dataset, "PLM", models["plm"], prompts)
    if slots := [sum(settings.recipes[row].lengths) for row in methods if row.method.has_prompter]:
        _check_lengths(dataset, "prompter", models["prompter"], max(slots))
    if unread := [e for e in dataset.extra if tokenizer.unknown_words(f"{e.question} {e.answer}")]:
        warn(f"{len(unread)} of the {len(dataset.extra)} extra questions have words read as <unk>")
    if longer := sum(len(example.facts) > run.steps for example in dataset.splits["test"]):
        warn(f"{longer} test chains are longer than the {run.steps} facts that --steps recalls")
    return models


def save_models(models: Models, folder: Path) -> None:
    for role, (config, tokenizer) in models.items():
        save_config(config, folder / role)
        if role != "reader":  # It uses the PLM's tokenizer.
            tokenizer.save(folder / role)


def _check_lengths(dataset: Dataset, role: str, model: Model, prompts: int) -> None:
    config, tokenizer = model
    for e in (*dataset.examples, *dataset.extra):
        length = max(len(tokenizer.join(own)) for own in ((e.question, *e.facts), (e.answer,)))
        if length + prompts > config.positions:
            raise UserError(
                f"{e.origin}: too long: {length} tokens for the question and its facts or for the "
                f"answer, and {prompts} for prompts, but the {role} reads {config.positions}"
            )


def _check_words(dataset: Dataset, name: str, config: Config, tokenizer: Tokenizer) -> None:
    rows = tokenizer.size - (tokenizer.mask == tokenizer.size - 1)  # Some BARTs lack <mask>.
    if rows > config.vocabulary:
        raise UserError(f"{name} has only {config.vocabulary} rows for {tokenizer.size} tokens")
    texts = [*dataset.clozes, *(example.question for example in dataset.examples)]
    unknown = list(dict.fromkeys(word for text in texts for word in tokenizer.unknown_words(text)))
    if unknown:
        trouble = f"{name} reads {len(unknown)} words as <unk>: {', '.join(unknown[:5])}"
        unsayable = any(map(tokenizer.unknown_words, dataset.clozes))
        if config.kind == "bart" and tokenizer.has_whole_words and unsayable:
            raise UserError(f"{trouble}. It could never say their facts. Use --plm scratch.")
        warn(trouble)
