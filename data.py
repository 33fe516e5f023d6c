"""Questions with their chains of facts, and the training pairs that each stage makes of them.

The datasets themselves come from `world.py`, which invents one, and from `corpora.py`.
"""

import math
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from _support.citing import find_citation, with_citation
from _support.moved import moved_names
from _support.text import JOINER as JOINER
from _support.text import listed

SPLITS = ("train", "valid", "test")
Item = TypeVar("Item")


class Cloze(NamedTuple):
    """A sentence with a gap in it, stored as the text before and after the <mask>."""

    before: str
    after: str


class Triple(NamedTuple):
    """One fact, such as ("Red 2", "director", "Dean Parisot")."""

    subject: str
    relation: str
    object: str

    @property
    def text(self) -> str:
        return f"{self.object} is {self.relation} of {self.subject}"

    @property
    def clozes(self) -> list[Cloze]:
        """Three clozes, which mask the subject, the relation and the object, in that order."""
        return [
            Cloze(f"{self.object} is {self.relation} of", ""),
            Cloze(f"{self.object} is", f" of {self.subject}"),
            Cloze("", f" is {self.relation} of {self.subject}"),
        ]


@dataclass(frozen=True, slots=True)
class Example:
    """A question q, the chain of facts c_1 ... c_n that it needs, and its answer."""

    question: str
    facts: tuple[str, ...]
    answer: str
    triples: tuple[Triple, ...] = ()  # the same facts as triples, where the dataset has them
    hypernym: str = ""  # only in the LoT dataset: the right category, of those in the first fact
    origin: str = field(default="", compare=False)  # "FILE, line N", for error messages
    aliases: tuple[str, ...] = ()  # other answers that count as right

    def __post_init__(self) -> None:
        listed(self.facts, "an example's facts")

    @property
    def answers(self) -> tuple[str, ...]:
        return self.answer, *self.aliases

    @property
    def citation(self) -> str:
        return find_citation(self.question, self.triples, self.answer)


Context = tuple[str | Cloze, ...]  # a model's input, in parts that the tokenizer joins
Chains = Sequence[Iterable[str]]  # the facts of each question's chain
Splits = dict[str, list[Example]]
Clozes = dict[str, list[Cloze]]  # The last cloze of each fact is the one that masks its object.


class Pair(NamedTuple):
    """One input and its target. The stages of training differ only in how they make their pairs."""

    context: Context
    target: str
    last: bool = True  # whether the target ends its chain, which is the stopper's label


def enhance_pairs(clozes: Clozes, mask: str) -> list[Pair]:
    """Enhancement: a fact with one element masked -> the whole fact.

    The paper masks each of the three elements ("all"). Masking only the "object" is cheaper.
    """
    pairs = [
        Pair((cloze,), fact)
        for fact, forms in clozes.items()
        for cloze in (forms if mask == "all" else forms[-1:])
    ]
    return pairs + _item_pairs(clozes) if mask == "items" else pairs


def step_pairs(examples: list[Example]) -> list[Pair]:
    """Iterative prompting: q, c_1 ... c_(j-1) -> c_j, for every step j of every chain."""
    return [
        Pair((example.question, *example.facts[:j]), fact, last=j + 1 == len(example.facts))
        for example in examples
        for j, fact in enumerate(example.facts)
    ]


def single_pass_pairs(examples: list[Example]) -> list[Pair]:
    """The non-iterative setting: q -> c_1; ... ; c_n."""
    return [Pair((example.question,), JOINER.join(example.facts)) for example in examples]


def reader_pairs(examples: list[Example], chains: Chains, cite: bool = False) -> list[Pair]:
    """Reading: q and a chain -> the answer. The chain may be gold, recalled or empty."""
    pairs = []
    for example, chain in zip(examples, chains, strict=True):
        target = with_citation(example.citation, example.answer) if cite else example.answer
        pairs.append(Pair((example.question, *listed(chain, "a chain")), target))
    return pairs


def clozes_of(splits: Splits) -> Clozes:
    """Collect the facts of *all* splits: the paper studies how to recall what a PLM knows."""
    clozes = {}
    for split in splits.values():
        for example in split:
            triples = {triple.text: triple for triple in example.triples}
            for fact in example.facts:
                if fact not in clozes:
                    clozes[fact] = triples[fact].clozes if fact in triples else span_clozes(fact)
    return clozes


@dataclass(frozen=True)
class Dataset:
    splits: Splits
    clozes: Clozes  # the facts that the PLM is to memorise
    steps: int  # how many facts every iterative method recalls
    # Extra questions for the pointer and the oracle reader. Neither uses the PLM in training, so
    # the PLM need not memorise their facts.
    extra: list[Example] = field(default_factory=list)

    @property
    def examples(self) -> list[Example]:
        return [example for split in self.splits.values() for example in split]

    @property
    def read_by_rule(self) -> bool:
        """On LoT, a rule turns a chain into the answer, so no reader is trained."""
        return bool(self.splits["test"][0].hypernym)

    @property
    def relations(self) -> list[str]:
        return sorted({triple.relation for example in self.examples for triple in example.triples})

    @property
    def names(self) -> list[str]:
        triples = (triple for example in self.examples for triple in example.triples)
        return sorted({name for triple in triples for name in (triple.subject, triple.object)})

    @property
    def texts(self) -> set[str]:
        """Every text that a model will read or write."""
        texts = {text for e in self.examples for text in (e.question, e.answer, *e.facts)}
        sides = {side for forms in self.clozes.values() for cloze in forms for side in cloze}
        return {*texts, *sides, *self.clozes, JOINER.join("aa")}

    def limit(self, encode: Callable[[str], list[int]]) -> int:
        """Return how many tokens a recalled fact or an answer may have."""
        texts = [*self.clozes, *(example.answer for example in self.splits["train"])]
        return max(len(encode(text)) for text in texts) + 1


def chunks(items: Sequence[Item], size: int) -> list[list[Item]]:
    return [list(items[i : i + size]) for i in range(0, len(items), size)]


def batches(pairs: Sequence[Item], size: int, seed: str) -> list[list[Item]]:
    """Shuffle one epoch. Only the seed decides the order, so a resumed run gets the same one."""
    return chunks(random.Random(seed).sample(pairs, len(pairs)), size)


def epochs(
    pairs: Sequence[Item], size: int, seed: str, done: int, steps: int
) -> Iterator[tuple[int, list[Item], bool]]:
    """For each step after `done`, yield its number, its batch, and whether it ends an epoch."""
    per_epoch = math.ceil(len(pairs) / size)
    for step in range(done + 1, steps + 1):
        number, index = divmod(step - 1, per_epoch)
        if index == 0 or step == done + 1:
            epoch = batches(pairs, size, f"{seed} {number}")
        yield step, epoch[index], index + 1 == per_epoch or step == steps


# The paper ends here. The rest is ours.


def parse_triple(fact: str, relations: Iterable[str]) -> Triple | None:
    """Undo `Triple.text`. Only known relations count, because names contain " is " and " of "."""
    # The longest relation is tried first, so "country of origin" is not taken for "country".
    for relation in sorted(relations, key=len, reverse=True):
        before, _, after = fact.partition(f" is {relation} of ")
        if before and after:
            return Triple(after, relation, before)
    return None


def span_clozes(sentence: str) -> list[Cloze]:
    """Mask each third of a plain sentence in turn. The last third stands in for an object."""
    words = list(re.finditer(r"\S+" if " " in sentence else r"\S", sentence))
    cuts = sorted({len(words) * i // 3 for i in range(4)})
    return [
        Cloze(sentence[: words[first].start()].rstrip(), sentence[words[stop - 1].end() :])
        for first, stop in pairwise(cuts)
    ]


def _item_pairs(clozes: Clozes) -> list[Pair]:
    """From LoT's list "A bird has a wing, tail.", teach "A bird has a wing." and so on."""
    return [
        Pair((Cloze(no_relation.before, f" {item}."),), f"{no_objects.before} {item}.")
        for no_relation, no_objects in clozes.values()
        for item in dict.fromkeys(no_relation.after.strip(" .").split(", "))
    ]


if not TYPE_CHECKING:
    __getattr__ = moved_names(__name__)
