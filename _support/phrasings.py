"""Other ways to ask a table's training questions, so that a model copes with typed ones."""

import random

from world import Walk, describe

_COPIES = 4  # Each training question is asked in this many more ways, as far as there is room.
# In each phrasing, {r} is the last relation of the walk, and {x} describes that fact's subject.
_PHRASINGS = [
    "Who is the {r} of {x}?",
    "Who was the {r} of {x}?",
    "What was the {r} of {x}?",
    "What's the {r} of {x}?",
    "Where is the {r} of {x}?",
    "When was the {r} of {x}?",
    "What is the name of the {r} of {x}?",
    "What is {x}'s {r}?",
    "What {r} does {x} have?",
    "Which {r} did {x} have?",
    "Which {r} is {x} in?",
    "In which {r} was {x}?",
    "Which {r} belongs to {x}?",
    "{x} has which {r}?",
    "{x} {r}?",
    "{r} of {x}?",
    "Tell me the {r} of {x}.",
    "Can you give me {x}'s {r}?",
    "Do you know what the {r} of {x} is?",
    "I would like to know the {r} for {x}.",
]
_INNER_PHRASINGS = ["the {r} of {x}", "the {r} of {x}", "{x}'s {r}"]  # for the earlier relations


def other_phrasings(chains: list[Walk], seed: int) -> list[tuple[Walk, str]]:
    """Return new questions for the chains. Every chain gets one before any gets a second."""
    rounds: list[list[tuple[Walk, str]]] = [[] for _ in range(_COPIES)]
    for chain in chains:
        rng = random.Random(f"{seed} {describe(chain)}")
        for own, phrasing in zip(rounds, rng.sample(_PHRASINGS, _COPIES), strict=True):
            subject = chain[0].subject
            for fact in chain[:-1]:
                subject = rng.choice(_INNER_PHRASINGS).format(r=fact.relation, x=subject)
            own.append((chain, phrasing.format(r=chain[-1].relation, x=subject)))
    return [pair for own in rounds for pair in own]
