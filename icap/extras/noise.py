"""Noise in the training of methods and readers. It keeps them from learning a shortcut."""

import random
from collections import Counter
from collections.abc import Callable
from functools import cache
from itertools import accumulate, cycle, islice

from data import Dataset, Pair, Triple
from icap.extras.pointer import Pointer
from icap.tokenizer import Tokenizer
from prompter import ICap, Method
from settings import Settings


class Balanced(ICap):
    """iCAP in the paper's form, but trained with `balance`."""


def balance(pairs: list[Pair], dataset: Dataset) -> Callable[[list[Pair]], list[Pair]]:
    """Draw half of each batch evenly over the relations, so that iCAP asks for rare ones too."""
    relations = dataset.relations
    triples = (dataset.template.parse(pair.target, relations) for pair in pairs)
    asked = [triple and triple.relation for triple in triples]
    counts = Counter(asked)
    ends = list(accumulate(1 / counts[relation] for relation in asked))

    def redrawn(pair: Pair) -> Pair:
        return pair if random.random() < 0.5 else random.choices(pairs, cum_weights=ends)[0]

    return lambda batch: list(map(redrawn, batch))


def hides_context(method: type[Method], settings: Settings) -> bool:
    """Only a prompter that writes vectors can make up for a hidden context."""
    return settings.hide_context and method.has_prompter and not issubclass(method, Pointer)


def hide_context(tokenizer: Tokenizer, batch: list[Pair]) -> list[Pair]:
    """Show the PLM only the prompts in half of the pairs. The prompter still sees the context.

    A PLM that always sees the context finds each subject there by itself. Some prompters from
    scratch then never learn to pass a name on. They fail on third hops, or learn facts by heart.
    """
    empty = tokenizer.join(())
    return [pair._replace(source=empty) if random.random() < 0.5 else pair for pair in batch]


def can_swap(pairs: list[Pair], dataset: Dataset) -> bool:
    """Names are swapped in triples, so some context must have a fact."""
    return bool(dataset.names) and any(pair.context[1:] for pair in pairs)


def swap_names(method: Method, pairs: list[Pair], count: int, dataset: Dataset) -> list[Pair]:
    """Go round the pairs until there are `count`, and replace names that could be learnt by heart.

    A reader from scratch learns its answers by heart, and cannot say a name that was never an
    answer. So the objects of its chains are replaced, and all that is left to learn is copying.

    A prompter learns the second fact by heart from the question's subject, and never looks at the
    name that it has just recalled. So in its later steps the question's subject is replaced.
    """
    names = dataset.names
    relations = dataset.relations
    rng = random.Random(method.settings.training_seed)
    triple_of = cache(lambda fact: dataset.template.parse(fact, relations))

    def swappable(question: str, chain: list[Triple], target: str) -> list[str]:
        if triple_of(target):  # This pair is a step of recall.
            return [t.subject for t in chain if t.subject in question and t.subject not in target]
        objects = [t.object for t in chain if t.object not in question]
        # If the answer is not one of the objects, it may depend on them, as in a comparison.
        return objects if target in objects else []

    def swapped(pair: Pair) -> Pair:
        question, *facts = map(str, pair.context)
        chain = [triple for triple in map(triple_of, facts) if triple]
        new = {name: rng.choice(names) for name in swappable(question, chain, pair.target)}
        for name in [name for name in new if name in question]:
            question = new[name].join(question.rsplit(name, 1))
        for i, triple in enumerate(map(triple_of, facts)):
            if triple:
                subject, object_ = (new.get(name, name) for name in (triple.subject, triple.object))
                facts[i] = dataset.template.text(Triple(subject, triple.relation, object_))
        other = Pair((question, *facts), new.get(pair.target, pair.target), pair.last)
        return other if method.fits(other.context) else pair

    return list(map(swapped, islice(cycle(pairs), count)))
