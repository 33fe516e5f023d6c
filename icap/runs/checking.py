"""Before any training: describe a run's models, and check that they suit its data."""

from dataclasses import replace

from data import Dataset
from icap.building import describe, load_config
from icap.errors import UserError, warn
from icap.rows import Row
from icap.runs.folder import Run
from icap.tokenizer import Tokenizer
from model import Config
from settings import AUTHORS_TEMPLATE, SCRATCH, SUBJECT_FIRST

Model = tuple[Config, Tokenizer]
Models = dict[str, Model]  # by role: "plm", "prompter" and "reader"
_MOST_MISREAD = 0.1  # Under any template, a few facts can be read in two ways.


def describe_models(run: Run, dataset: Dataset, earlier: Run | None) -> Models:
    """Take each model from the earlier run if that has the same one, or else describe it anew."""
    settings = run.settings
    changed = run.differences(earlier or run).keys()
    models = {}
    for role, deciding in {"plm": [], "prompter": ["prompter", "width", "heads", "layers"]}.items():
        if earlier and not changed & deciding:
            models[role] = (
                load_config(earlier.path / role, role),
                Tokenizer.load(earlier.path / role),
            )
        else:
            models[role] = describe(role, run.original_name(role), dataset, settings)
            _check_words(dataset, getattr(settings, role), *models[role])

    plm, tokenizer = models["plm"]
    reader = plm
    if settings.reader not in (SCRATCH, settings.plm):
        if earlier and "reader" not in changed:
            reader = load_config(earlier.path / "reader", "reader")
        else:
            reader = load_config(run.original_name("reader"), "reader")
        if reader.vocabulary != plm.vocabulary or reader.positions < plm.positions:
            raise UserError(f"--reader {settings.reader} needs the PLM's vocabulary and positions")
    models["reader"] = replace(reader, bos=plm.bos, eos=plm.eos), tokenizer
    return models


def check_data(run: Run, dataset: Dataset, methods: list[Row], models: Models) -> None:
    """Refuse data that the models cannot read, and warn of what they will read badly."""
    settings = run.settings
    plm, tokenizer = models["plm"]
    if settings.enhance and tokenizer.mask >= plm.vocabulary:
        raise UserError(f"{settings.plm} has no embedding for <mask>. Pass --no-enhance.")
    prompts = max(max(recipe.lengths) for recipe in settings.recipes.values())
    _check_lengths(dataset, "PLM", models["plm"], prompts)
    slots = [sum(settings.recipes[row].lengths) for row in methods if row.method.has_prompter]
    if slots:
        _check_lengths(dataset, "prompter", models["prompter"], max(slots))

    unread = [e for e in dataset.extra if tokenizer.unknown_words(f"{e.question} {e.answer}")]
    if unread:
        warn(f"{len(unread)} of the {len(dataset.extra)} extra questions have words read as <unk>")
    longer = sum(len(example.facts) > run.steps for example in dataset.splits["test"])
    if longer:
        warn(f"{longer} test chains are longer than the {run.steps} facts that --steps recalls")


def check_template(dataset: Dataset) -> None:
    """Refuse a wording that hides where a name ends. Recalled facts have to be parsed back."""
    template = dataset.template
    if template.pattern in (AUTHORS_TEMPLATE, SUBJECT_FIRST):
        return
    triples = dataset.triples
    relations = dataset.relations
    misread = [t for t in triples if template.parse(template.text(t), relations) != t]
    if len(misread) > _MOST_MISREAD * len(triples):
        raise UserError(
            f"under --template {template.pattern!r}, {len(misread)} of {len(triples)} facts cannot "
            f"be parsed back, such as {template.text(misread[0])!r}. Between the parts, put words "
            "or signs that the names do not contain."
        )


def _check_lengths(dataset: Dataset, role: str, model: Model, prompts: int) -> None:
    config, tokenizer = model
    for example in (*dataset.examples, *dataset.extra):
        contexts = [(example.question, *example.facts), (example.answer,)]
        length = max(len(tokenizer.join(context)) for context in contexts)
        if length + prompts > config.positions:
            raise UserError(
                f"{example.origin}: too long: {length} tokens for the question and its facts or "
                f"for the answer, and {prompts} for prompts, but the {role} reads "
                f"{config.positions}"
            )


def _check_words(dataset: Dataset, name: str, config: Config, tokenizer: Tokenizer) -> None:
    rows = tokenizer.size
    if tokenizer.mask == rows - 1:  # Some BARTs have no row for <mask>.
        rows -= 1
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
