"""What needs only a dataset: scoring a file of predictions, and the overlap of the splits."""

import argparse
from contextlib import suppress
from typing import NamedTuple

import evaluate
from data import SPLITS, Example, Prediction, Template
from icap import corpora, rows
from icap.errors import UserError
from icap.tools.compare import add_by_hops
from settings import AUTHORS_TEMPLATE, SUBJECT_FIRST


class File(NamedTuple):
    examples: list[Example]  # in the file's wording
    predictions: list[Prediction]
    template: Template
    cautions: list[str]


def main(args: argparse.Namespace) -> rows.Output:
    if args.overlap:
        return overlap(args)
    file = read(args)
    scores = evaluate.by_question(file.examples, file.predictions)
    result: rows.Results = rows.means(scores) | (
        {"cautions": file.cautions} if file.cautions else {}
    )
    blocks = [rows.markdown(rows.table("questions", {len(file.examples): rows.cells(scores)}))]
    blocks += [add_by_hops(result, {"predictions": scores})] if args.by_hops else []
    return [result], blocks + file.cautions


def _examples(args: argparse.Namespace, split: str) -> list[Example]:
    name = corpora.dataset_name(args.dataset)
    return corpora.load_split(name, split, args.data_dir, args.seed, args.sizes)


def read(args: argparse.Namespace) -> File:
    """With no --template, the file is taken to have the one of our wordings that fits it better."""
    examples = _examples(args, args.split)
    predictions = corpora.read_predictions(args.predictions, examples)
    relations = {triple.relation for example in examples for triple in example.triples}
    facts = [fact for prediction in predictions for fact in prediction["recalled"]]

    def fit(template: Template) -> tuple[int, int]:
        gold = {template.text(triple) for example in examples for triple in example.triples}
        return len(gold.intersection(facts)), sum(bool(template.parse(f, relations)) for f in facts)

    patterns = [args.template] if args.template else [AUTHORS_TEMPLATE, SUBJECT_FIRST]
    template = max(map(Template, patterns), key=fit)
    learnt_on = []
    for split in SPLITS[: SPLITS.index(args.split)]:
        with suppress(UserError):  # A file can be scored with only its own split at hand.
            learnt_on += [example.question for example in _examples(args, split)]
    worded = [example.reworded(Template(), template) for example in examples]
    return File(worded, predictions, template, corpora.flaws(args.split, examples, learnt_on))


def overlap(args: argparse.Namespace) -> rows.Output:
    """Count the valid and test questions by the share of their facts that training also has."""
    seen = {fact for example in _examples(args, "train") for fact in example.facts}
    counts = {}
    for split in ("valid", "test"):
        shares = [sum(f in seen for f in e.facts) / len(e.facts) for e in _examples(args, split)]
        counts[split] = {
            "n": len(shares),
            "none": shares.count(0),
            "under_half": sum(0 < share < 0.5 for share in shares),
            "half_or_more": sum(0.5 <= share < 1 for share in shares),
            "all": shares.count(1),
        }
    lines = {s: {k: f"{n:,} ({n / c['n']:.1%})" for k, n in c.items()} for s, c in counts.items()}
    return [counts], [rows.markdown(rows.table("facts in training", lines))]
