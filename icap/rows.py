"""The rows of a run's table: their names, which of them a command makes, and their figures.

A row's name is a family and perhaps a kind: `icap-stopper` is the family `icap`, of the kind
`stopper`. `evaluate.recall_chains` recalls for each kind.
"""

import argparse
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from data import Dataset, with_items
from icap.errors import UserError, warn
from icap.method import Parts
from icap.pointer import Pointer
from icap.search import Trie
from prompter import METHODS, FineTuning, ICap, Method
from settings import SUBJECT_FIRST, Settings

WITHOUT_RECALL = ("qa", "oracle")  # These rows have a reader, but recall nothing.


def all_methods() -> dict[str, type[Method]]:
    """Return the paper's methods, any that a user has added, and our pointer."""
    return METHODS | {"pointer": METHODS.get("pointer", Pointer)}


def all_options() -> dict[str, Any]:
    """Collect the hyperparameters that the methods declare. Two methods may share one."""
    defaults: dict[str, Any] = {}
    for name, default in (item for cls in all_methods().values() for item in cls.options.items()):
        if (
            not isinstance(default, int | float | str)
            or defaults.setdefault(name, default) != default
        ):
            raise UserError(f"the option {name} needs one default: a number, a text or a bool")
    return defaults


def method_names() -> list[str]:
    """List what --method accepts, such as `icap`, `prefix-single` and `qa`."""
    methods = all_methods()
    singles = [f"{name}-single" for name in methods if methods[name].has_single_pass]
    return [*methods, *singles, *WITHOUT_RECALL]


class Row(str):
    """A row's name, and all that follows from it."""

    def __init__(self, name: str) -> None:
        family, _, kind = name.rpartition("-")
        has_kind = kind in ("single", "stopper", "taught", "reask")  # Only stored runs re-ask.
        self.family = family if has_kind else str(name)  # a method, "unprompted", "qa" or "oracle"
        self.kind = kind if has_kind else ""
        self.recalls = self.family not in WITHOUT_RECALL
        # These name the trainings that recall and answer for the row: for `icap-stopper`, they
        # are `icap` and `reader-icap-stopper`.
        self.training = str(name) if self.kind == "single" else self.family
        self.reader = f"reader-{name}" if self.recalls else self.family

    @property
    def method(self) -> type[Method]:
        """The class of the row's model. Stored runs may have `balanced`, which is an iCAP."""
        others = {"unprompted": Method, "qa": FineTuning, "oracle": FineTuning, "balanced": ICap}
        if self.family not in others | all_methods():
            raise UserError(
                f"the method {self.family} is not registered here. Import the script that adds it "
                "to METHODS, and then call evaluate.main(), evaluate.load() or train.main()."
            )
        return (others | all_methods())[self.family]

    def variants(self, settings: Settings, only_taught: bool = False) -> list["Row"]:
        """List this row and those that use its weights, such as `icap-stopper` for `icap`."""
        if self not in (*all_methods(), "unprompted"):
            return [self]
        kinds = {"stopper": self.method.has_stopper and settings.has_stopper, "taught": only_taught}
        return [self, *(Row(f"{self}-{kind}") for kind in kinds if kinds[kind])]


@dataclass(frozen=True)
class Scope:
    """What recall needs to know about the dataset, besides the questions."""

    parts: Parts  # those of the enhanced PLM
    steps: int  # the number of facts in a chain
    # The facts that the PLM memorised. Only the kind "taught" chooses among them. Otherwise they
    # just keep a single pass from being cut at a "; " inside a name.
    taught: Collection[str] = ()

    @staticmethod
    def of(parts: Parts, dataset: Dataset) -> "Scope":
        dataset = with_items(dataset, parts.settings)
        parts = replace(parts, limit=dataset.limit(parts.tokenizer.encode))
        return Scope(parts, parts.settings.steps or dataset.steps, dataset.clozes)

    @property
    def limit(self) -> int:
        """The most tokens in a fact or an answer."""
        return self.parts.limit

    @cached_property
    def trie(self) -> Trie:
        """The taught facts, in the form that the search needs."""
        if not self.taught:
            raise UserError("--only-taught needs a list of taught facts, but this PLM has none")
        tokenizer = self.parts.tokenizer
        return Trie([*tokens, tokenizer.eos] for tokens in tokenizer.encode_all(self.taught))


class Plan:
    """The rows that a command of `train.py` asks for."""

    def __init__(self, args: argparse.Namespace, settings: Settings, dataset: Dataset) -> None:
        plain = [
            example for example in dataset.examples if len(example.triples) < len(example.facts)
        ]
        names = args.method or ["pointer" if settings.preset == "pointer" else "icap"]
        only_taught = args.only_taught or ("all" in names and settings.enhances)
        if "all" in names:
            names = [n for n in method_names() if not (plain and Row(n).method.needs_triples)]
        elif args.single_pass:
            names = [f"{name}-single" if name in all_methods() else name for name in names]
        named = list(map(Row, dict.fromkeys(names)))
        for row in named:
            if row not in method_names():
                raise UserError(f"{row.family} has no single pass; name a baseline")
            if plain and row.method.needs_triples:
                raise UserError(f"{row} learns from triples, but {plain[0].origin} has a sentence")

        self.methods = [row for row in named if row.recalls]
        trained = [*self.methods, Row("unprompted")]
        self.recalled = [row for each in trained for row in each.variants(settings, only_taught)]
        wanted = args.read_rows
        # The pointer answers best with its stopper, so its preset saves the time of other readers.
        if settings.preset == "pointer" and self.recalled[1:] == ["pointer-stopper", "unprompted"]:
            wanted = wanted or ["pointer-stopper", "qa"]
        for name in {*(wanted or ())} - {*self.recalled, *WITHOUT_RECALL}:
            raise UserError(f"--read-rows has no {name}. Choose from: {', '.join(self.recalled)}.")
        others = [*self.recalled, *(row for row in named if row == "qa")]
        self.answered = [Row("oracle"), *(row for row in others if not wanted or row in wanted)]
        # On LoT, a rule turns a chain into the answer. `qa` has no chain for a rule to read.
        by_rule = dataset.splits["test"][0].hypernym
        self.with_reader = [row for row in self.answered if row == "qa" or not by_rule]
        self.recipes = ["enhance", *map(str, named), "oracle", "reader"]
        for name in {*method_names()} - {*self.recipes}:
            if any(vars(args)[f"{name}_{part}".replace("-", "_")] for part in ("lr", "epochs")):
                warn(f"the recipe of {name} has no effect on {', '.join(named)}")
        self.slots = [sum(settings.recipe(r).lengths) for r in named if r.method.has_prompter]

        # A stage that the command leaves out has nothing to do.
        self.to_prompt = self.methods if "prompt" in args.stage else []
        self.to_recall = self.recalled if "recall" in args.stage else []
        self.to_read = self.answered if "read" in args.stage else []

    def splits_for(self, row: Row) -> list[str]:
        """A row needs chains for the test split, and for the others if a reader learns on them."""
        return ["test", "valid", "train"] if row in self.with_reader else ["test"]


def additions(settings: Settings, rows: list[Row], has_triples: bool, is_lot: bool) -> list[str]:
    """Name our additions to the paper that a run with these settings, rows and data has."""
    methods = [row.method for row in rows if row.family in all_methods()]
    has_items = settings.mask == "items" or (is_lot and settings.scatter)
    used = {
        "subject-first wording": settings.template == SUBJECT_FIRST and has_triples,
        "prefix space": settings.prefix_space,
        "scattering": settings.enhances and settings.scatter,
        "filler": settings.enhances and settings.filler and not settings.scatter,
        "list items": settings.enhances and has_items,
        "beam search": settings.beams > 1,
        "hiding the context": any(method.hides_context(settings) for method in methods),
        "copied embeddings": settings.copies_embeddings and any(m.has_prompter for m in methods),
        "swapped names": settings.swap_names and has_triples,
        "the pointer": any(row.family == "pointer" for row in rows),
        "only taught facts": any(row.kind == "taught" for row in rows),
    }
    return [name for name, is_on in used.items() if is_on]


# A row's figures.

HEADINGS = {
    "evi_r": "Evi.R",
    "evi_r_star": "Evi.R*",
    "exact": "exact",
    "ans_r": "Ans.R",
    "ans_r_hat": "Ans.R^",
    "em": "EM",
    "f1": "F1",
}
INTERVAL = "{:.1f} ({:.1f}-{:.1f})"


class Question(NamedTuple):
    number: int  # its place in the split
    text: str
    hops: int  # the length of its gold chain


Scores = dict[str, dict[Question, float]]  # for each metric, the questions that it applies to
Table = list[list[str]]  # The first line holds the headings.
Results = dict[str, Any]  # docs/formats.md lists the keys.
Output = tuple[list[Any], list[str]]  # what a tool prints: lines of JSON, or else blocks of text


def percent(values: Collection[float]) -> float:
    return 100 * sum(values) / len(values)


def means(scores: Scores) -> dict[str, float]:
    """Return each metric in percent, and under "n" the number of questions."""
    figures = {metric: percent(values.values()) for metric, values in scores.items()}
    return {"n": max(map(len, scores.values()), default=0), **figures}


def margin(values: Collection[float]) -> float:
    """Return 1.96 standard errors of the mean, in percent: half the width of a 95% interval."""
    mean = sum(values) / len(values)
    return 100 * 1.96 * math.sqrt(sum((value - mean) ** 2 for value in values)) / len(values)


def half_width(values: Collection[float]) -> float:
    """Two 0s and two 1s are added first, so that 100% of a few questions is not certain."""
    return margin([*values, 0, 0, 1, 1])


def bounds(values: Collection[float]) -> list[float]:
    """Return the ends of a 95% interval (Agresti and Coull, 1998)."""
    centre = percent([*values, 0, 0, 1, 1])
    return [max(centre - half_width(values), 0.0), min(centre + half_width(values), 100.0)]


def cells(scores: Scores) -> dict[str, str]:
    """Write each metric with its interval."""
    return {m: INTERVAL.format(percent(v.values()), *bounds(v.values())) for m, v in scores.items()}


def table(title: str, lines: Mapping[Any, Mapping[str, str]]) -> Table:
    """Lay out cells by line and column. A metric of a user's own comes last, under its key."""
    keys = dict.fromkeys(key for line in lines.values() for key in line)
    columns = [key for key in {"trained": ""} | HEADINGS | keys if key in keys]
    body = [[str(name), *(line.get(key, "") for key in columns)] for name, line in lines.items()]
    return [[title, *(HEADINGS.get(key, key) for key in columns)], *body]


def markdown(lines: Table) -> str:
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    padded = [
        [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]
        for first, *rest in [lines[0], rule, *lines[1:]]
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)


def summary(result: Results) -> tuple[Table, list[str]]:
    """Return the table of one run's results or of a mean of several, and the notes under it."""
    lines = {}
    notes = [f"Our additions to the paper: {', '.join(result['additions']) or 'none'}."]
    if "knowledge" in result:
        notes.append(
            f"Knowledge: the PLM completes {result['knowledge']:.1f}% of the facts exactly."
        )
    for row, figures in result["rows"].items():
        lines[row] = {"trained": f"{result['parameters'][row]:,}"}
        for metric in [key for key in figures if key not in ("n", "stop_accuracy")]:
            lines[row][metric] = f"{figures[metric]:.1f}"
            if "bounds" in result:
                lines[row][metric] = INTERVAL.format(
                    figures[metric], *result["bounds"][row][metric]
                )
            elif result["trainings"][row] > 1:  # Copies of one training have no spread.
                lines[row][metric] += f" ±{result['std'][row][metric]:.1f}"
        if "stop_accuracy" in figures:
            notes.append(
                f"{row} ends {figures['stop_accuracy']:.1f}% of chains at the gold length."
            )
    if lines:
        spread = "brackets hold a 95% interval"
        if "runs" in result:
            spread = f"± is the standard deviation over {result['runs']} runs"
            if min(result["trainings"].values()) < result["runs"]:
                spread += ", in which copies of one training count once"
        notes.append(f"{figures['n']:.0f} test questions; {spread}.")
    return table("row", lines), notes


def text(result: Results) -> str:
    lines, notes = summary(result)
    body = markdown(lines) if result["rows"] else "No method has recalled anything yet."
    return "\n".join([body, "", *result.get("cautions", ()), *notes])
