"""What `evaluate.py` prints about a dataset with no run: `--predictions` and `--overlap`."""

import argparse
import json
from collections.abc import Callable
from typing import Any

from data import Example, Template
from icap.corpora import load_split, take
from icap.corpora.records import Prediction, read_predictions
from icap.report.results import COLUMNS, bounds, by_metric, means, percent, with_bounds
from icap.settings import AUTHORS_TEMPLATE, SUBJECT_FIRST
from icap.text import markdown


def _examples(args: argparse.Namespace, split: str) -> list[Example]:
    whole = load_split(args.dataset, split, args.data_dir, args.seed)
    return take(whole, split, args.sizes, args.seed)


def score_file(args: argparse.Namespace, score: Callable[[Example, Prediction], Any]) -> str:
    """Only `exact` depends on the wording. With no --template, the better of ours counts."""
    examples = _examples(args, args.split)
    pairs = list(zip(examples, read_predictions(args.predictions, examples), strict=True))
    patterns = [args.template] if args.template else [AUTHORS_TEMPLATE, SUBJECT_FIRST]
    each = ([score(e.reworded(Template(), Template(p)), own) for e, own in pairs] for p in patterns)
    scores = max(each, key=lambda own: means(own)["exact"])
    if args.json:
        return json.dumps({"n": len(examples), **means(scores)})
    figures = {COLUMNS[m]: with_bounds(percent(v), bounds(v)) for m, v in by_metric(scores).items()}
    return markdown([["questions", *figures], [str(len(examples)), *figures.values()]])


def overlap(args: argparse.Namespace) -> str:
    """Count the valid and test questions by the share of their facts that training also has."""
    seen, counts = {fact for example in _examples(args, "train") for fact in example.facts}, {}
    lines = [["training facts", "questions", "none", "under half", "half or more", "all"]]
    for split in ("valid", "test"):
        shares = [sum(f in seen for f in e.facts) / len(e.facts) for e in _examples(args, split)]
        bins = {
            "none": shares.count(0),
            "under_half": sum(0 < share < 0.5 for share in shares),
            "half_or_more": sum(0.5 <= share < 1 for share in shares),
            "all": shares.count(1),
        }
        counts[split] = {"n": (n := len(shares)), **bins}
        lines.append([split, f"{n:,}", *(f"{k:,} ({k / n:.1%})" for k in bins.values())])
    return json.dumps(counts) if args.json else markdown(lines)
