"""The rows of a run's table of results, and how each of them recalls.

A row's name is a family and perhaps a kind: `icap-stopper` is the family `icap`, of the kind
`stopper`. To add a kind, write one function and add it to `KINDS`.
"""

from collections import Counter
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from _support.text import listed
from data import Context, Dataset, Example, Pair, parse_triple, single_pass_pairs, step_pairs
from prompter import METHODS, Chain, FineTuning, Method, Parts, recall, recall_at_once
from settings import Settings

WITHOUT_RECALL = ("qa", "oracle")  # These rows have a reader, but recall nothing.


@dataclass(frozen=True)
class Scope:
    """What recall needs to know about the dataset, besides the questions."""

    steps: int  # the number of facts in a chain
    limit: int  # the most tokens in a fact or an answer
    relations: Sequence[str]
    unprompted: Callable[[], Method]  # This returns the enhanced PLM, with no prompt.
    reasking: bool = False
    # The facts that the PLM memorised. No model sees them here: they serve only to find `rivals`,
    # and to keep a single pass from being cut at a "; " inside a name.
    taught: Collection[str] = ()

    @staticmethod
    def of(parts: Parts, dataset: Dataset) -> "Scope":
        steps, limit = parts.settings.steps or dataset.steps, dataset.limit(parts.tokenizer.encode)
        return Scope(steps, limit, dataset.relations, partial(Method, parts), False, dataset.clozes)

    @cached_property
    def rivals(self) -> set[str]:
        """The facts that share a cloze with another fact, such as a parent's two children.

        The PLM gives one answer to a cloze, so re-asking could replace one true fact by the other.
        """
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
    """Mask each fact's object, and let the enhanced PLM fill it in again. This is ours.

    A prompted PLM often gets the subject and the relation right but garbles the object. It does
    better on the cloze, which is the form in which it memorised the fact. Facts in `keep` stay as
    they are.
    """
    facts, relations = listed(facts, "the facts"), listed(relations, "the relations")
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
    """One way to recall with a method."""

    recall: Callable[[Method, list[str], Scope], list[Chain]]
    # This tells whether a method gets the row, given the settings and whether --reask is on.
    offered: Callable[[type[Method], Settings, bool], bool]
    # A kind with `pairs` has a training of its own on those pairs, and `--method` can name it.
    pairs: Callable[[list[Example]], list[Pair]] | None = None
    # A kind with `cut` shortens its method's chains, which saves recalling them again.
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
        """The class of the row's model. For `qa` and `oracle`, that is a fine-tuned BART."""
        return Method if self.family == "unprompted" else METHODS.get(self.family, FineTuning)

    @property
    def training(self) -> str:
        """The name of the training that recalls for this row: `icap` for `icap-stopper`."""
        return str(self) if KINDS[self.kind].pairs else self.family

    @property
    def reader(self) -> str:
        """The name of the training that answers for this row: `reader-icap` for `icap`."""
        return f"reader-{self}" if self.recalls else self.family

    def variants(self, settings: Settings, reasking: bool = False) -> list["Row"]:
        """List the other rows that use this row's weights, such as `icap-stopper` for `icap`."""
        if self.kind or self.family not in METHODS:
            return []
        return [
            Row(self.family, name)
            for name, kind in KINDS.items()
            if not kind.pairs and kind.offered(self.method, settings, reasking)
        ]


def recipe_of(training: str) -> str:
    """Name a training's recipe. All the readers of recalled chains share one, `reader`."""
    return "reader" if training.startswith("reader-") else training


def recalled_rows(settings: Settings, methods: list[str], reasking: bool) -> list[str]:
    """List the rows that these methods give, followed by `unprompted`."""
    each = ([row, *row.variants(settings, reasking)] for row in map(Row.parse, methods))
    return [*(str(row) for rows in each for row in rows), "unprompted"]
