"""The rows of a run's table. A row is a family, such as `icap`, and a kind, such as `stopper`.

A new kind of row is one function and one entry of `KINDS`.
"""

from collections import Counter
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from data import Context, Dataset, Example, Pair, parse_triple, single_pass_pairs, step_pairs
from prompter import METHODS, Chain, FineTuning, Method, Parts, recall, recall_at_once
from settings import Settings

WITHOUT_RECALL = ("qa", "oracle")  # rows that are only a reader


@dataclass(frozen=True)
class Scope:
    """All that recall is told besides the questions."""

    steps: int  # facts in a chain
    limit: int  # tokens in a fact or an answer
    relations: Sequence[str]
    unprompted: Callable[[], Method]  # the enhanced PLM
    reasking: bool = False
    taught: Collection[str] = ()  # only for `rivals`, and to tell where a single pass is not cut

    @staticmethod
    def of(parts: Parts, dataset: Dataset) -> "Scope":
        steps, limit = parts.settings.steps or dataset.steps, dataset.limit(parts.tokenizer.encode)
        return Scope(steps, limit, dataset.relations, partial(Method, parts), False, dataset.clozes)

    @cached_property
    def rivals(self) -> set[str]:
        """The facts that share their cloze with another. Re-asking would swap one for the other."""
        triples = list(filter(None, (parse_triple(fact, self.relations) for fact in self.taught)))
        objects = Counter((triple.subject, triple.relation) for triple in triples)
        return {triple.text for triple in triples if objects[triple.subject, triple.relation] > 1}


def reask(
    facts: list[str],
    unprompted: Method,
    relations: Sequence[str],
    limit: int,
    keep: Container[str] = (),
) -> list[str]:
    """Mask each fact's object and let the enhanced PLM fill it in. Not part of the paper.

    A prompted PLM often gets the subject and the relation right and garbles the object. The
    cloze is the very form in which it memorised the fact. Facts in `keep` are left alone.
    """
    triples = [None if fact in keep else parse_triple(fact, relations) for fact in facts]
    clozes: list[Context] = [(triple.clozes[-1],) for triple in triples if triple]
    answers = iter(unprompted.say(clozes, limit) if clozes else [])
    return [
        next(answers)[0] if triple else fact for fact, triple in zip(facts, triples, strict=True)
    ]


def _stepwise(
    method: Method, questions: list[str], scope: Scope, stops: bool = False, reasks: bool = False
) -> list[Chain]:
    def reasked(facts: list[str]) -> list[str]:
        unprompted = scope.unprompted().to(method.plm.logit_bias.device).eval()
        return reask(facts, unprompted, scope.relations, scope.limit, keep=scope.rivals)

    revise = reasked if reasks or scope.reasking else None
    return recall(method, questions, scope.steps, scope.limit, use_stopper=stops, revise=revise)


def _at_once(method: Method, questions: list[str], scope: Scope) -> list[Chain]:
    return recall_at_once(method, questions, scope.steps * scope.limit, scope.taught)


@dataclass(frozen=True)
class Kind:
    recall: Callable[[Method, list[str], Scope], list[Chain]]
    # Whether a method gets this row, given the settings and whether re-asking is wanted.
    offered: Callable[[type[Method], Settings, bool], bool]
    # If given, the row is trained on its own, on these pairs, and `--method` names it.
    pairs: Callable[[list[Example]], list[Pair]] | None = None
    # If given, the row's chains are its method's, cut like this. That saves recalling them again.
    cut: Callable[[Chain], Chain] | None = None


KINDS = {
    "": Kind(_stepwise, lambda method, *_: True, pairs=step_pairs),
    "single": Kind(_at_once, lambda method, *_: method.has_single_pass, pairs=single_pass_pairs),
    "stopper": Kind(
        partial(_stepwise, stops=True),
        lambda method, settings, _: method.has_stopper and settings.stopper_weight > 0,
        cut=Chain.stopped,
    ),
    "reask": Kind(
        partial(_stepwise, reasks=True),
        lambda method, _, wanted: wanted and method.can_reask,
    ),
}


@dataclass(frozen=True)
class Row:
    family: str  # a method, "unprompted", "qa" or "oracle"
    kind: str = ""

    @staticmethod
    def parse(name: str) -> "Row":
        family, _, kind = name.rpartition("-")
        return Row(family, kind) if family and kind in KINDS else Row(name)

    def __str__(self) -> str:
        return f"{self.family}-{self.kind}" if self.kind else self.family

    @property
    def recalls(self) -> bool:
        return self.family not in WITHOUT_RECALL

    @property
    def method(self) -> type[Method]:
        """Whatever is not a method (a reader, PLM-QA) is a fine-tuned BART."""
        return Method if self.family == "unprompted" else METHODS.get(self.family, FineTuning)

    @property
    def training(self) -> str:
        """The name of the training whose weights recall this row."""
        return str(self) if KINDS[self.kind].pairs else self.family

    @property
    def reader(self) -> str:
        """The name of the training whose weights answer."""
        return f"reader-{self}" if self.recalls else self.family

    def variants(self, settings: Settings, reasking: bool = False) -> list["Row"]:
        """The other rows that come from an iterative method's weights."""
        if self.kind or self.family not in METHODS:
            return []
        return [
            Row(self.family, name)
            for name, kind in KINDS.items()
            if not kind.pairs and kind.offered(self.method, settings, reasking)
        ]


def recipe_of(training: str) -> str:
    """All the readers of recalled chains share one recipe."""
    return "reader" if training.startswith("reader-") else training


def recalled_rows(settings: Settings, methods: list[str], reasking: bool) -> list[str]:
    each = ([row, *row.variants(settings, reasking)] for row in map(Row.parse, methods))
    return [*(str(row) for rows in each for row in rows), "unprompted"]
