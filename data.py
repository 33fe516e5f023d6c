"""Questions with their chains of facts, each stage's view of them, and batches.

The datasets come from `world.py` (built in) and `corpora.py` (the paper's, and a user's own).
"""

import math
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import pairwise
from typing import NamedTuple, TypeVar

SPLITS = ("train", "valid", "test")
JOINER = "; "  # between the facts of a single-pass target, and after a citation
Item = TypeVar("Item")


class Cloze(NamedTuple):
    """The text before and after a <mask>."""

    before: str
    after: str


Context = tuple[str | Cloze, ...]  # a model's input: parts that the tokenizer joins


class Triple(NamedTuple):
    subject: str
    relation: str
    object: str

    @property
    def text(self) -> str:
        return f"{self.object} is {self.relation} of {self.subject}"

    @property
    def clozes(self) -> list[Cloze]:
        """With the subject, the relation and, last, the object masked."""
        return [
            Cloze(f"{self.object} is {self.relation} of", ""),
            Cloze(f"{self.object} is", f" of {self.subject}"),
            Cloze("", f" is {self.relation} of {self.subject}"),
        ]


def parse_triple(fact: str, relations: Iterable[str]) -> Triple | None:
    """Undo `Triple.text`. Only known relations count, because names contain " is " and " of "."""
    # The longest first: "country of origin" before "country".
    for relation in sorted(relations, key=len, reverse=True):
        before, _, after = fact.partition(f" is {relation} of ")
        if before and after:
            return Triple(after, relation, before)
    return None


def span_clozes(sentence: str) -> list[Cloze]:
    """Mask each third of a sentence in turn. The last third stands in for an object."""
    words = list(re.finditer(r"\S+" if " " in sentence else r"\S", sentence))
    cuts = sorted({len(words) * i // 3 for i in range(4)})
    return [
        Cloze(sentence[: words[first].start()].rstrip(), sentence[words[stop - 1].end() :])
        for first, stop in pairwise(cuts)
    ]


@dataclass(frozen=True, slots=True)
class Example:
    question: str
    facts: tuple[str, ...]  # the gold chain
    answer: str
    triples: tuple[Triple, ...] = ()  # those facts that are triples
    hypernym: str = ""  # LoT only: the gold one among those that the first fact lists
    origin: str = field(default="", compare=False)  # "FILE, line N", for messages
    aliases: tuple[str, ...] = ()  # other answers that score; none is trained on

    @property
    def answers(self) -> tuple[str, ...]:
        return self.answer, *self.aliases

    @property
    def citation(self) -> str:
        """What decides a choice between names: the end of the branch that starts at the answer.

        For "Which film has the older director?" that is film -> director -> date of birth.
        """
        objects = {triple.subject.lower(): triple.object for triple in self.triples}
        if self.answer.lower() not in objects or self.answer in objects.values():
            return ""
        end = objects.pop(self.answer.lower())
        later = [subject for subject in objects if subject not in self.question.lower()]
        while found := get_close_matches(end.lower(), later, 1, 0.5):  # facts spell names variously
            later.remove(found[0])
            end = objects[found[0]]
        return "" if JOINER in end else end


Splits = dict[str, list[Example]]
Clozes = dict[str, list[Cloze]]  # for each fact, with its object's cloze last


@dataclass(frozen=True)
class Dataset:
    splits: Splits
    clozes: Clozes  # what the PLM is to memorise
    steps: int  # how many facts every iterative method recalls
    # More training questions, for what never runs the PLM. So their facts need not be memorised.
    extra: list[Example] = field(default_factory=list)

    @property
    def examples(self) -> list[Example]:
        return [example for split in self.splits.values() for example in split]

    @property
    def read_by_rule(self) -> bool:
        """LoT needs no trained reader."""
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
        """How many tokens a recalled fact or an answer may have."""
        texts = [*self.clozes, *(example.answer for example in self.splits["train"])]
        return max(len(encode(text)) for text in texts) + 1


def clozes_of(splits: Splits) -> Clozes:
    """The facts of *all* splits: the paper studies the recall of what a PLM already knows."""
    clozes = {}
    for split in splits.values():
        for example in split:
            triples = {triple.text: triple for triple in example.triples}
            for fact in example.facts:
                if fact not in clozes:
                    clozes[fact] = triples[fact].clozes if fact in triples else span_clozes(fact)
    return clozes


def take(splits: Splits, sizes: Sequence[int], seed: int) -> Splits:
    """A seeded random slice of each split, in the split's order. Size 0 takes all of it."""
    sliced = {}
    for name, size in zip(SPLITS, sizes, strict=True):
        order = list(range(len(splits[name])))
        random.Random(f"{seed} {name}").shuffle(order)
        sliced[name] = [splits[name][i] for i in sorted(order[: size or None])]
    return sliced


class Pair(NamedTuple):
    """One training row. The stages differ only in how they make these."""

    context: Context
    target: str
    last: bool = True  # the stopper's label


def enhance_pairs(clozes: Clozes, mask: str) -> list[Pair]:
    """A fact with one element masked -> the whole fact."""
    pairs = [
        Pair((cloze,), fact)
        for fact, forms in clozes.items()
        for cloze in (forms if mask == "all" else forms[-1:])
    ]
    return pairs + _item_pairs(clozes) if mask == "items" else pairs


def _item_pairs(clozes: Clozes) -> list[Pair]:
    """From LoT's "A bird has a wing, tail.": "A bird <mask> wing." -> "A bird has a wing." """
    return [
        Pair((Cloze(no_relation.before, f" {item}."),), f"{no_objects.before} {item}.")
        for no_relation, no_objects in clozes.values()
        for item in dict.fromkeys(no_relation.after.strip(" .").split(", "))
    ]


def step_pairs(examples: list[Example]) -> list[Pair]:
    """q, c_1 ... c_(j-1) -> c_j"""
    return [
        Pair((example.question, *example.facts[:j]), fact, last=j + 1 == len(example.facts))
        for example in examples
        for j, fact in enumerate(example.facts)
    ]


def single_pass_pairs(examples: list[Example]) -> list[Pair]:
    """q -> c_1; ... ; c_n"""
    return [Pair((example.question,), JOINER.join(example.facts)) for example in examples]


def split_chains(texts: list[str], taught: Iterable[str]) -> list[list[str]]:
    """Undo that join, except between two words that a taught fact joins the same way."""

    def seams(parts: list[str]) -> list[tuple[str, str]]:
        return [(a.split(" ")[-1], b.split(" ")[0]) for a, b in pairwise(parts)]

    inside = {seam for fact in taught if JOINER in fact for seam in seams(fact.split(JOINER))}
    chains = []
    for parts in (text.split(JOINER) for text in texts):
        chain = parts[:1]
        for seam, part in zip(seams(parts), parts[1:], strict=True):
            chain.append(chain.pop() + JOINER + part if seam in inside else part)
        chains.append(chain)
    return chains


def reader_pairs(
    examples: list[Example], chains: Sequence[Iterable[str]], cite: bool = False
) -> list[Pair]:
    """q and a chain (gold, recalled or empty) -> the answer, or "citation; answer" """
    pairs = []
    for example, chain in zip(examples, chains, strict=True):
        target = example.answer
        if cite and (citation := example.citation):
            target = citation + JOINER + target
        elif cite and (head := target.partition(JOINER)[0]) not in ("", target):
            target = head + JOINER + target  # or its first part would be taken for a citation
        pairs.append(Pair((example.question, *chain), target))
    return pairs


def chunks(items: Sequence[Item], size: int) -> list[list[Item]]:
    return [list(items[i : i + size]) for i in range(0, len(items), size)]


def batches(pairs: Sequence[Item], size: int, seed: str) -> list[list[Item]]:
    """One epoch. Its order depends on the seed alone, so a resumed run meets the same batches."""
    return chunks(random.Random(seed).sample(pairs, len(pairs)), size)


def epochs(
    pairs: Sequence[Item], size: int, seed: str, done: int, steps: int
) -> Iterator[tuple[int, list[Item], bool]]:
    """For each step after `done`: its number, its batch, and whether it ends an epoch."""
    per_epoch = math.ceil(len(pairs) / size)
    for step in range(done + 1, steps + 1):
        number, index = divmod(step - 1, per_epoch)
        if index == 0 or step == done + 1:
            epoch = batches(pairs, size, f"{seed} {number}")
        yield step, epoch[index], index + 1 == per_epoch or step == steps
