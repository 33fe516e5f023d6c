"""The built-in world: 1,300 invented facts, and questions that take one to three of them.

Every object is drawn at random, so no fact can be guessed from another. Names reuse the same
48 words, so a model that has learnt to copy some names can copy all of them.
"""

import random
from itertools import product

from data import Example, Splits, Triple

FIRST = """Acorn Bramble Cinder Dapple Ember Fennel Gorse Heron Inky Juniper Kestrel Lichen
Mallow Nettle Otter Pebble Quince Russet Sorrel Thistle Umber Velvet Wicker Yarrow"""
SECOND = """Applewhistle Bogglewick Crumblemoor Dozeley Elderpuff Fiddlefen Glimmerdale Hushwater
Inchmallow Jumbleby Kettlebrook Lanternfall Mumblemere Nibblenook Oddhollow Puddlegate Quillmarsh
Rumblewood Snugharrow Tumbledown Underbough Vapourvale Wobbleton Yawnford"""
PEOPLE, FILMS, CITIES = 300, 200, 30
HELD_OUT = 0.3
SIZES = {"train": 3000, "valid": 200, "test": 400}


def _facts(rng: random.Random) -> list[Triple]:
    names = [" ".join(words) for words in product(FIRST.split(), SECOND.split())]
    rng.shuffle(names)
    people, films, cities = names[:PEOPLE], names[PEOPLE : PEOPLE + FILMS], names[-CITIES:]
    facts = []
    for person in people:
        father, spouse = rng.sample([other for other in people if other != person], 2)
        facts.append(Triple(person, "father", father))
        facts.append(Triple(person, "spouse", spouse))
        facts.append(Triple(person, "place of birth", rng.choice(cities)))
    for film in films:
        facts.append(Triple(film, "director", rng.choice(people)))
        facts.append(Triple(film, "composer", rng.choice(people)))
    return facts


def _example(chain: tuple[Triple, ...]) -> Example:
    phrase = chain[0].subject
    for triple in chain[:-1]:
        phrase = f"the {triple.relation} of {phrase}"
    if chain[-1].relation == "place of birth":
        question = f"Where was {phrase} born?"
    else:
        question = f"Who is the {chain[-1].relation} of {phrase}?"
    facts = tuple(triple.text for triple in chain)
    return Example(question, facts, chain[-1].object, chain, origin="the built-in world")


def _questions(facts: list[Triple], rng: random.Random) -> list[Example]:
    """Every chain of one to three of these facts, shuffled."""
    chains: list[tuple[Triple, ...]] = [(fact,) for fact in facts]
    for hops in (1, 2):
        chains += [
            (*chain, fact)
            for chain in chains
            if len(chain) == hops
            for fact in facts
            if fact.subject == chain[-1].object and fact not in chain
        ]
    return [_example(chain) for chain in rng.sample(chains, len(chains))]


def build_world(seed: int) -> Splits:
    """Training chains use none of the held-out facts; valid and test chains use only those."""
    rng = random.Random(seed)
    facts = _facts(rng)
    rng.shuffle(facts)
    cut = round(HELD_OUT * len(facts))
    held_out, seen = _questions(facts[:cut], rng), _questions(facts[cut:], rng)
    return {
        "train": seen[: SIZES["train"]],
        "valid": held_out[: SIZES["valid"]],
        "test": held_out[SIZES["valid"] :][: SIZES["test"]],
    }
