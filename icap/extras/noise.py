"""Noise in the training of methods and readers. It keeps them from learning a shortcut."""

import random
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import accumulate, cycle, islice

from data import Dataset, Pair, Triple
from icap.checkpoints import Training
from icap.tokenizer import Tokenizer
from prompter import ICap


class Balanced(ICap):
    """iCAP in the paper's form, but trained with `balance`."""


def balance(training: Training, dataset: Dataset) -> Training:
    """Draw half of each batch evenly over the relations, so that iCAP asks for rare ones too."""
    pairs = training.pairs
    relations = dataset.relations
    triples = (dataset.template.parse(pair.target, relations) for pair in pairs)
    asked = [triple and triple.relation for triple in triples]
    counts = Counter(asked)
    ends = list(accumulate(1 / counts[relation] for relation in asked))

    def redrawn(pair: Pair) -> Pair:
        return pair if random.random() < 0.5 else random.choices(pairs, cum_weights=ends)[0]

    return replace(training, noise=lambda batch: training.noise(list(map(redrawn, batch))))


def hide_context(tokenizer: Tokenizer, batch: list[Pair]) -> list[Pair]:
    """Show the PLM only the prompts in half of the pairs. The prompter still sees the context.

    A PLM that always sees the context finds each subject there by itself. Some prompters from
    scratch then never learn to pass a name on. They fail on third hops, or learn facts by heart.
    """
    empty = tokenizer.join(())
    return [pair._replace(source=empty) if random.random() < 0.5 else pair for pair in batch]


def swap_names(training: Training, dataset: Dataset) -> Training:
    """Replace the names that a model could learn by heart.

    A reader from scratch learns its answers by heart, and cannot say a name that was never an
    answer. So the objects of its chains are replaced, and all that is left to learn is copying.

    A prompter learns the second fact by heart from the question's subject, and never looks at the
    name that it has just recalled. So in its later steps the question's subject is replaced.

    Each use of a pair needs new names, so the whole training is returned as one long epoch.
    """
    method = training.method
    pairs = training.pairs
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

    if not (names and any(pair.context[1:] for pair in pairs)):
        return training
    batch = min(training.recipe.batch, len(pairs))
    epoch = list(map(swapped, islice(cycle(pairs), max(training.steps * batch, len(pairs)))))
    recipe = replace(training.recipe, epochs=1, batch=batch, min_steps=0)
    return replace(training, pairs=epoch, recipe=recipe)
