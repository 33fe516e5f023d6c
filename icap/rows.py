"""The rows of a run's table of results, and how each of them recalls.

A row's name is a family and perhaps a kind: `icap-stopper` is the family `icap`, of the kind
`stopper`. To add a kind, write one function and add it to `KINDS`.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from data import Dataset, Example, Pair, Template, single_pass_pairs, step_pairs
from icap.errors import UserError
from icap.parts import Parts
from icap.settings import Settings
from prompter import METHODS, Chain, FineTuning, Method, recall, recall_at_once

WITHOUT_RECALL = ("qa", "oracle")  # These rows have a reader, but recall nothing.


@dataclass(frozen=True)
class Scope:
    """What recall needs to know about the dataset, besides the questions."""

    steps: int  # the number of facts in a chain
    limit: int  # the most tokens in a fact or an answer
    relations: Sequence[str]
    unprompted: Callable[[], Method]  # This returns the enhanced PLM, with no prompt.
    # The facts that the PLM memorised. No model sees them here. They keep a single pass from being
    # cut at a "; " inside a name, and re-asking from replacing one true fact by another.
    taught: Collection[str] = ()
    template: Template = Template()

    @staticmethod
    def of(parts: Parts, dataset: Dataset) -> "Scope":
        steps, limit = parts.settings.steps or dataset.steps, dataset.limit(parts.tokenizer.encode)
        unprompted = partial(Method, replace(parts, lengths=(0, 0)))
        return Scope(steps, limit, dataset.relations, unprompted, dataset.clozes, dataset.template)

    @cached_property
    def rivals(self) -> set[str]:
        """The taught facts that share their cloze with another, as a parent's two children do."""
        taught = {fact: self.template.parse(fact, self.relations) for fact in self.taught}
        objects = Counter(triple[:2] for triple in taught.values() if triple)
        return {fact for fact, triple in taught.items() if triple and objects[triple[:2]] > 1}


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


def stepwise(
    method: Method, questions: list[str], scope: Scope, stops: bool = False
) -> list[Chain]:
    return recall(method, questions, scope.steps, scope.limit, use_stopper=stops)


def _at_once(method: Method, questions: list[str], scope: Scope) -> list[Chain]:
    return recall_at_once(method, questions, scope.steps * scope.limit, scope.taught)


KINDS = {
    "": Kind(stepwise, lambda *_: True, pairs=step_pairs),
    "single": Kind(_at_once, lambda method, *_: method.has_single_pass, pairs=single_pass_pairs),
    "stopper": Kind(
        partial(stepwise, stops=True),
        lambda method, settings, _: method.has_stopper and settings.stopper_weight > 0,
        cut=Chain.stopped,
    ),
}


class Row(str):
    """A row's name, and all that follows from it."""

    def __init__(self, name: str) -> None:
        family, _, kind = name.rpartition("-")
        # The family is a method, "unprompted", "qa" or "oracle".
        self.family, self.kind = (family, kind) if family and kind in KINDS else (str(name), "")
        self.recalls = self.family not in WITHOUT_RECALL
        # These name the trainings that recall and answer for the row: for `icap-stopper`, they
        # are `icap` and `reader-icap-stopper`.
        self.training = str(name) if KINDS[self.kind].pairs else self.family
        self.reader = f"reader-{name}" if self.recalls else self.family

    @property
    def method(self) -> type[Method]:
        """The class of the row's model. For `qa` and `oracle`, that is a fine-tuned BART."""
        if self.family == "unprompted":
            return Method
        if self.recalls and self.family not in METHODS:
            raise UserError(
                f"the method {self.family} is not registered here. Import the script that adds it "
                "to METHODS, and then call evaluate.main(), evaluate.load() or train.main()."
            )
        return METHODS.get(self.family, FineTuning)

    def variants(self, settings: Settings, reasking: bool = False) -> list["Row"]:
        """List the other rows that use this row's weights, such as `icap-stopper` for `icap`."""
        return [
            Row(f"{self}-{name}")
            for name, kind in KINDS.items()
            if self in METHODS and not kind.pairs and kind.offered(self.method, settings, reasking)
        ]


def method_names() -> list[str]:
    """List what --method accepts, such as `icap`, `prefix-single` and `qa`."""
    names = [
        f"{family}-{name}" if name else family
        for name, kind in KINDS.items()
        for family, method in METHODS.items()
        if kind.pairs and kind.offered(method, Settings(), False)
    ]
    return [*names, *WITHOUT_RECALL]
