"""What needs only a dataset: scoring a file of predictions, and the overlap of the splits."""

import argparse
import json

import evaluate
from data import SPLITS, Example, Prediction, Template
from evaluate import by_metric, means
from icap.corpora import load_split, take
from icap.corpora.records import asks, read_predictions
from icap.errors import UserError
from icap.files import read_rows
from icap.markdown import markdown
from icap.report import failures
from icap.report.intervals import bounds, percent, with_bounds
from icap.report.results import heading
from icap.runs.values import as_flags
from settings import AUTHORS_TEMPLATE, SUBJECT_FIRST

_SEEDS_TRIED = 10


def _examples(args: argparse.Namespace, split: str) -> list[Example]:
    whole = load_split(args.dataset, split, args.data_dir, args.seed)
    return take(whole, split, args.sizes, args.seed)


def score_file(args: argparse.Namespace) -> str:
    """Return what `evaluate.py --predictions` prints, with or without --errors."""
    whole = load_split(args.dataset, args.split, args.data_dir, args.seed)
    examples = take(whole, args.split, args.sizes, args.seed)
    predictions = _read(args, whole, examples)

    def worded(template: Template) -> list[Example]:
        return [example.reworded(Template(), template) for example in examples]

    def fit(template: Template) -> tuple[float, int]:
        exact = means(list(map(evaluate.score_one, worded(template), predictions)))["exact"]
        facts = (fact for prediction in predictions for fact in prediction["recalled"])
        return exact, sum(template.parse(fact, relations) is not None for fact in facts)

    # With no --template, the file is taken to have the one of our two wordings that fits it better.
    relations = sorted({triple.relation for example in whole for triple in example.triples})
    patterns = [args.template] if args.template else [AUTHORS_TEMPLATE, SUBJECT_FIRST]
    template = max(map(Template, patterns), key=fit)
    examples = worded(template)
    if args.errors:
        misses = failures.find(examples, predictions, template, relations)
        return failures.report(failures.counts(misses, len(examples)), args.json)

    scores = list(map(evaluate.score_one, examples, predictions))
    if args.json:
        return json.dumps({"n": len(examples), **means(scores)})
    figures = {heading(m): with_bounds(percent(v), bounds(v)) for m, v in by_metric(scores).items()}
    return markdown([["questions", *figures], [str(len(examples)), *figures.values()]])


def _read(args: argparse.Namespace, whole: list[Example], taken: list[Example]) -> list[Prediction]:
    """Read the predictions. If they are for another slice, name the flags that give that one."""
    try:
        return read_predictions(args.predictions, taken)
    except UserError as error:
        raise UserError(f"{error}{_advice(args, whole, taken)}") from None


def _advice(args: argparse.Namespace, whole: list[Example], taken: list[Example]) -> str:
    """Return what to add to the refusal of a file. That is nothing if its questions are right."""
    records = [record for _, record in read_rows(args.predictions, "question", "recalled")]

    def are_for(examples: list[Example]) -> bool:
        return len(records) == len(examples) and all(map(asks, records, examples))

    if are_for(taken) or not records:
        return ""
    sizes = list(args.sizes)
    sizes[SPLITS.index(args.split)] = len(records)
    for seed in dict.fromkeys([args.seed, *range(_SEEDS_TRIED)]):
        if args.dataset == "world":  # Each seed has a world of its own.
            whole = load_split("world", args.split, args.data_dir, seed)
        if are_for(take(whole, args.split, sizes, seed)):
            flags = {"sizes": sizes} if len(records) != len(taken) else {}
            if seed != args.seed:
                flags["seed"] = seed
            return f". They fit with {as_flags(flags)}"
    return ". If the run had --sizes or --seed, give those here too."


def overlap(args: argparse.Namespace) -> str:
    """Count the valid and test questions by the share of their facts that training also has."""
    seen = {fact for example in _examples(args, "train") for fact in example.facts}
    counts = {}
    lines = [["training facts", "questions", "none", "under half", "half or more", "all"]]
    for split in ("valid", "test"):
        shares = [sum(f in seen for f in e.facts) / len(e.facts) for e in _examples(args, split)]
        total = len(shares)
        bins = {
            "none": shares.count(0),
            "under_half": sum(0 < share < 0.5 for share in shares),
            "half_or_more": sum(0.5 <= share < 1 for share in shares),
            "all": shares.count(1),
        }
        counts[split] = {"n": total, **bins}
        lines.append([split, f"{total:,}", *(f"{n:,} ({n / total:.1%})" for n in bins.values())])
    return json.dumps(counts) if args.json else markdown(lines)
