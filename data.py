"""Facts and their wording, questions with their chains, and the training pairs of each stage.

The datasets themselves come from `icap/corpora.py`.
"""

import math
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

from icap.errors import Item, UserError, listed
from icap.tokenizer import words_in
from settings import AUTHORS_TEMPLATE, Settings

SPLITS = ("train", "valid", "test")
JOINER = "; "  # It stands between the facts of a single pass.


class Triple(NamedTuple):
    """One fact, such as ("Red 2", "director", "Dean Parisot")."""

    subject: str
    relation: str
    object: str


class Cloze(NamedTuple):
    """A sentence with a gap in it, stored as the text before and after the <mask>."""

    before: str
    after: str


@dataclass(frozen=True)
class Template:
    """The wording of a triple, such as "{relation} of {subject} is {object}"."""

    pattern: str = AUTHORS_TEMPLATE

    def __post_init__(self) -> None:
        fields = re.fullmatch(r"[^{}]*{(\w+)}[^{}]+{(\w+)}[^{}]+{(\w+)}[^{}]*", self.pattern)
        if not fields or set(fields.groups()) != set(Triple._fields):
            raise UserError(
                f"the template {self.pattern!r} must have {{subject}}, {{relation}} and "
                "{object} once each, with text between them and no other braces"
            )

    def text(self, triple: Triple) -> str:
        return self.pattern.format(**triple._asdict())

    def cloze(self, triple: Triple, masked: str = "object") -> Cloze:
        sides = self.pattern.split("{" + masked + "}")
        before, after = (side.format(**triple._asdict()) for side in sides)
        return Cloze(before.rstrip(), after)

    def parse(self, fact: str, relations: Iterable[str]) -> Triple | None:
        """Undo `text`. Only known relations count, because names contain " is " and " of " too."""
        # Where a fact can be cut in two ways, the subject gets the words, as in "Love is Blind".
        shape = re.escape(self.pattern).replace(r"\{subject\}", "(?P<subject>.+)")
        shape = shape.replace(r"\{object\}", "(?P<object>.+?)")
        # The longest relation is tried first, so "country of origin" is not taken for "country".
        for relation in sorted((r for r in relations if r in fact), key=len, reverse=True):
            match = re.fullmatch(shape.replace(r"\{relation\}", re.escape(relation)), fact)
            if match:
                return Triple(match["subject"], relation, match["object"])
        return None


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
    def chain(self) -> list[str]:
        """The facts to recall. The search never says a fact twice, so each is listed once."""
        return list(dict.fromkeys(self.facts))

    def reworded(self, old: Template, new: Template) -> "Example":
        """Word the triples by another template. Facts that are plain sentences stay as they are."""
        texts = {old.text(triple): new.text(triple) for triple in self.triples}
        return replace(self, facts=tuple(texts.get(fact, fact) for fact in self.facts))


Context = tuple[str | Cloze, ...]  # a model's input, in parts that the tokenizer joins
Chains = Sequence[Iterable[str]]  # the facts of each question's chain
Prediction = dict[str, Any]  # a recalled chain and its answer. docs/formats.md lists the keys.
Splits = dict[str, list[Example]]
Clozes = dict[str, list[Cloze]]  # The last cloze of each fact is the one that masks its object.


@dataclass(frozen=True)
class Dataset:
    """The questions of the three splits, and the facts that they need."""

    splits: Splits
    clozes: Clozes  # the facts that the PLM is to memorise
    steps: int  # how many facts every iterative method recalls
    template: Template = Template()
    has_lists: bool = False  # The clozes are LoT's lists, and `with_items` has yet to see them.

    @staticmethod
    def of(splits: Splits, template: Template | None = None) -> "Dataset":
        """Make a dataset from the "train", "valid" and "test" questions."""
        template = template or Template()
        steps = max(len(example.chain) for split in splits.values() for example in split)
        return Dataset(splits, clozes_of(splits, template), steps, template)

    @property
    def examples(self) -> list[Example]:
        return [example for split in self.splits.values() for example in split]

    @property
    def triples(self) -> list[Triple]:
        return sorted({triple for example in self.examples for triple in example.triples})

    @property
    def relations(self) -> list[str]:
        return sorted({triple.relation for triple in self.triples})

    @property
    def names(self) -> list[str]:
        return sorted({name for triple in self.triples for name in (triple.subject, triple.object)})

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


def clozes_of(splits: Splits, template: Template) -> Clozes:
    """Collect the facts of *all* splits: the paper studies how to recall what a PLM knows."""
    clozes: Clozes = {}
    for example in (example for split in splits.values() for example in split):
        triples = {template.text(triple): triple for triple in example.triples}
        for fact in example.facts:
            if fact in clozes:
                continue
            if fact in triples:
                clozes[fact] = [template.cloze(triples[fact], name) for name in Triple._fields]
            else:
                clozes[fact] = span_clozes(fact)
    return clozes


def span_clozes(sentence: str) -> list[Cloze]:
    """Mask each third of a plain sentence in turn. The last third stands in for an object."""
    words = words_in(sentence)
    cuts = sorted({len(words) * i // 3 for i in range(4)})
    return [
        Cloze(sentence[: words[first].start()].rstrip(), sentence[words[stop - 1].end() :])
        for first, stop in pairwise(cuts)
    ]


def with_items(dataset: Dataset, settings: Settings) -> Dataset:
    """Choose the facts that LoT teaches. Any other dataset is returned as it is.

    The authors teach lists, such as "A bird has a wing, tail." But a chain needs one item, such as
    "A bird has a tail." The other two choices are ours.
    """
    if not dataset.has_lists:
        return dataset
    clozes = dataset.clozes
    if settings.mask == "items":  # Keep the lists, and add each item with its relation masked.
        clozes = clozes | {
            f"{no_objects.before} {item}.": [Cloze(no_relation.before, f" {item}.")]
            for no_relation, no_objects in clozes.values()
            for item in no_relation.after.strip(" .").split(", ")
        }
    elif settings.scatter:  # Teach only the chains' own facts, as on every other dataset.
        clozes = clozes_of(dataset.splits, dataset.template)
    return replace(dataset, clozes=clozes, has_lists=False)


def for_training(dataset: Dataset, settings: Settings) -> Dataset:
    """Keep the questions that methods and readers may learn from. By default, that is all of them.

    The valid split picks the best epoch, so it too loses the chains that are too long.
    """

    def short(examples: list[Example]) -> list[Example]:
        return [e for e in examples if len(e.chain) <= (settings.train_hops or math.inf)]

    train = short(dataset.splits["train"])
    wanted = settings.train_questions
    if not train:
        raise UserError(f"--train-hops {settings.train_hops} leaves no training question")
    if wanted > len(train):
        raise UserError(f"--train-questions {wanted} is too many: there are {len(train)} to choose")
    train = sample(train, wanted, f"{settings.seed} questions")
    splits = dataset.splits | {"train": train, "valid": short(dataset.splits["valid"])}
    return replace(dataset, splits=splits)


class Pair(NamedTuple):
    """One input and its target. The stages of training differ only in how they make their pairs."""

    context: Context
    target: str
    last: bool = True  # whether the target ends its chain, which is the stopper's label
    # The paper leaves the rest empty. Our training noise, in `icap/extras.py`, fills it in.
    source: list[int] | None = None  # tokens for the PLM to read in place of the context
    lead: tuple[int, ...] = ()  # tokens that stand in for the decoder's prompts
    given: int = 0  # how many of the target's first tokens the loss leaves out


def enhance_pairs(clozes: Clozes, mask: str) -> list[Pair]:
    """Enhancement: a fact with one element masked -> the whole fact.

    The paper masks each of the three elements ("all"). Masking only the "object" is cheaper.
    """
    return [
        Pair((cloze,), fact)
        for fact, forms in clozes.items()
        for cloze in (forms if mask == "all" else forms[-1:])
    ]


def step_pairs(examples: list[Example]) -> list[Pair]:
    """Iterative prompting: q, c_1 ... c_(j-1) -> c_j, for every step j of every chain."""
    return [
        Pair((example.question, *example.chain[:j]), fact, last=j + 1 == len(example.chain))
        for example in examples
        for j, fact in enumerate(example.chain)
    ]


def single_pass_pairs(examples: list[Example]) -> list[Pair]:
    """The non-iterative setting: q -> c_1; ... ; c_n."""
    return [Pair((example.question,), JOINER.join(example.chain)) for example in examples]


def split_chains(texts: list[str], taught: Iterable[str]) -> list[list[str]]:
    """Cut the text of each single pass into its facts, at every "; ".

    A name can contain "; " too. If a taught fact has "Love; Actually", no text is cut between
    those two words.
    """
    seam = re.compile(f"([^ ;]*){JOINER}(?=([^ ;]*))")
    inside = {words for fact in taught if JOINER in fact for words in seam.findall(fact)}
    chains = []
    for text in texts:
        starts = [match.end() for match in seam.finditer(text) if match.groups() not in inside]
        spans = pairwise([0, *starts, len(text) + len(JOINER)])
        chains.append([text[start : stop - len(JOINER)] for start, stop in spans])
    return chains


def reader_pairs(examples: list[Example], chains: Chains) -> list[Pair]:
    """Reading: q and a chain -> the answer. The chain may be gold, recalled or empty."""
    return [
        Pair((example.question, *listed(chain, "a chain")), example.answer)
        for example, chain in zip(examples, chains, strict=True)
    ]


def epochs(
    pairs: Sequence[Pair], size: int, seed: str, done: int, steps: int
) -> Iterator[tuple[int, list[Pair], bool]]:
    """For each step after `done`, yield its number, its batch, and whether it ends an epoch."""
    per_epoch = math.ceil(len(pairs) / size)
    for step in range(done + 1, steps + 1):
        number, index = divmod(step - 1, per_epoch)
        if index == 0 or step == done + 1:
            # Only the seed decides an epoch's order, so a resumed run gets the same batches.
            shuffled = random.Random(f"{seed} {number}").sample(pairs, len(pairs))
        batch = shuffled[index * size : (index + 1) * size]
        yield step, batch, index + 1 == per_epoch or step == steps


def sample(items: Sequence[Item], size: int, seed: str) -> list[Item]:
    """Draw `size` items, or for 0 all, in their order. A larger sample holds every smaller one."""
    order = list(range(len(items)))
    random.Random(seed).shuffle(order)
    return [items[i] for i in sorted(order[: size or None])]
