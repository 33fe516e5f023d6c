"""The rows of a run's table of results, and their kinds.

A row's name is a family and perhaps a kind: `icap-stopper` is the family `icap`, of the kind
`stopper`. `evaluate.recall_chains` recalls for the kinds that stand here. To add a kind, write a
function that recalls, and add it to `KINDS`.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property

from data import Dataset, Example, Pair, single_pass_pairs, with_items
from icap.errors import UserError
from icap.search import Trie
from prompter import METHODS, Chain, FineTuning, Method, Parts
from settings import Settings

WITHOUT_RECALL = ("qa", "oracle")  # These rows have a reader, but recall nothing.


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


@dataclass(frozen=True)
class Kind:
    """One way to recall with a method."""

    # This is None for the kinds that stand in `evaluate.recall_chains`.
    recall: Callable[[Method, list[str], Scope], list[Chain]] | None
    # This tells whether a method gets the row, given the settings and whether --only-taught is on.
    offered: Callable[[type[Method], Settings, bool], bool]
    # A kind with `pairs` has a training of its own on those pairs, and `--method` can name it.
    pairs: Callable[[list[Example]], list[Pair]] | None = None


def _no_reasking(method: Method, questions: list[str], scope: Scope) -> list[Chain]:
    raise UserError("icap no longer re-asks. Choose another --row, and pass --only-taught.")


KINDS = {
    "": Kind(None, lambda method, settings, _: True),
    "single": Kind(None, lambda method, settings, _: method.has_single_pass, single_pass_pairs),
    "stopper": Kind(None, lambda method, settings, _: method.has_stopper and settings.has_stopper),
    "taught": Kind(None, lambda method, settings, only_taught: only_taught),  # This one is ours.
    "reask": Kind(_no_reasking, lambda *_: False),  # Only stored runs have such rows.
}


def _has_training(kind: str) -> bool:
    """Tell whether rows of this kind have weights of their own. `icap-stopper` uses iCAP's."""
    return not kind or KINDS[kind].pairs is not None


class Row(str):
    """A row's name, and all that follows from it."""

    def __init__(self, name: str) -> None:
        family, _, kind = name.rpartition("-")
        has_kind = family and kind in KINDS
        self.family = family if has_kind else str(name)  # a method, "unprompted", "qa" or "oracle"
        self.kind = kind if has_kind else ""
        self.recalls = self.family not in WITHOUT_RECALL
        # These name the trainings that recall and answer for the row: for `icap-stopper`, they
        # are `icap` and `reader-icap-stopper`.
        self.training = str(name) if _has_training(self.kind) else self.family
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

    def given_chain(self, example: Example) -> list[str]:
        """A row that recalls nothing is given its chain: the gold one, or for `qa` none."""
        return list(example.facts) if self == "oracle" else []

    def variants(self, settings: Settings, only_taught: bool = False) -> list["Row"]:
        """List the other rows that use this row's weights, such as `icap-stopper` for `icap`."""
        if self not in (*METHODS, "unprompted"):
            return []
        return [
            Row(f"{self}-{name}")
            for name, kind in KINDS.items()
            if not _has_training(name) and kind.offered(self.method, settings, only_taught)
        ]


def method_names() -> list[str]:
    """List what --method accepts, such as `icap`, `prefix-single` and `qa`."""
    names = [
        f"{family}-{name}" if name else family
        for name, kind in KINDS.items()
        for family, method in METHODS.items()
        if _has_training(name) and kind.offered(method, Settings(), False)
    ]
    return [*names, *WITHOUT_RECALL]
