"""What needs only a dataset: scoring a file of predictions, and the overlap of the splits."""

import argparse
from contextlib import suppress

import evaluate
from data import SPLITS, Example, Prediction, Template
from icap.corpora import load_split, take
from icap.corpora.flaws import flaws
from icap.corpora.records import asks, read_predictions
from icap.errors import UserError
from icap.files import read_rows
from icap.markdown import markdown
from icap.report import failures, figures, scoring, sharing
from icap.report.scoring import Output
from icap.runs.values import as_flags
from settings import AUTHORS_TEMPLATE, SUBJECT_FIRST

_SEEDS_TRIED = 10


def _examples(args: argparse.Namespace, split: str) -> list[Example]:
    whole = load_split(args.dataset, split, args.data_dir, args.seed)
    return take(whole, split, args.sizes, args.seed)


class PredictionsFile:
    """The file of `evaluate.py --predictions`, scored as one row that is called "predictions"."""

    def __init__(self, args: argparse.Namespace) -> None:
        whole = load_split(args.dataset, args.split, args.data_dir, args.seed)
        self.taken = take(whole, args.split, args.sizes, args.seed)
        self.predictions = _read(args, whole, self.taken)
        self.relations = sorted({triple.relation for e in whole for triple in e.triples})
        # With no --template, the file is taken to have the one of our wordings that fits it better.
        patterns = [args.template] if args.template else [AUTHORS_TEMPLATE, SUBJECT_FIRST]
        self.template = max(map(Template, patterns), key=self._fit)
        self.examples = self._worded(self.template)
        self.rows = {"predictions": scoring.score(self.examples, self.predictions)}

        learnt_on = []
        for split in SPLITS[: SPLITS.index(args.split)]:
            with suppress(UserError):  # A file can be scored with only its own split at hand.
                learnt_on += [example.question for example in _examples(args, split)]
        self.cautions = flaws(args.split, self.examples, learnt_on)

    def _worded(self, template: Template) -> list[Example]:
        return [example.reworded(Template(), template) for example in self.taken]

    def _fit(self, template: Template) -> tuple[float, int]:
        chains = [prediction["recalled"] for prediction in self.predictions]
        parsed = [template.parse(fact, self.relations) for chain in chains for fact in chain]
        return evaluate.score(self._worded(template), chains)["exact"], sum(map(bool, parsed))

    def output(self, by_hops: bool) -> Output:
        scores = self.rows["predictions"]
        table = scoring.table({str(len(self.examples)): scores}, "questions")
        output = Output(scoring.means(scores), [markdown(table)])
        if by_hops:
            output.add_by_hops(self.rows)
        output.add_cautions(self.cautions)
        return output

    def errors(self) -> Output:
        misses = failures.find(self.examples, self.predictions, self.template, self.relations)
        return failures.output(failures.counts(misses, len(self.examples)), self.cautions)

    def report(self, by_hops: bool) -> sharing.Report:
        def page() -> str:
            raise UserError("only a run has a page. For predictions, name a .csv file or a figure.")

        series = [("", [self.rows["predictions"]], 0)]
        panels = figures.score_panels(series, "of the predictions", by_hops)
        return sharing.Report(page, panels, scoring.records(self.rows, by_hops), self.cautions)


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


def overlap(args: argparse.Namespace) -> Output:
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
    return Output(counts, [markdown(lines)])
