"""The built-in world: invented facts, and questions that take one to three of them.

Every object is drawn at random, so no fact can be guessed from another. Names reuse the same
48 words, so a model that has learnt to copy some names can copy all of them.
"""

import random
from itertools import product

from data import Example, Splits, Template, Triple

FIRST = """Acorn Bramble Cinder Dapple Ember Fennel Gorse Heron Inky Juniper Kestrel Lichen
Mallow Nettle Otter Pebble Quince Russet Sorrel Thistle Umber Velvet Wicker Yarrow"""
SECOND = """Applewhistle Bogglewick Crumblemoor Dozeley Elderpuff Fiddlefen Glimmerdale Hushwater
Inchmallow Jumbleby Kettlebrook Lanternfall Mumblemere Nibblenook Oddhollow Puddlegate Quillmarsh
Rumblewood Snugharrow Tumbledown Underbough Vapourvale Wobbleton Yawnford"""
PEOPLE = 300
FILMS = 200
CITIES = 30
HELD_OUT = 0.3
SIZES = {"train": 3000, "valid": 200, "test": 400}
Walk = tuple[Triple, ...]  # Each fact's object is the next fact's subject.


def _facts(rng: random.Random) -> list[Triple]:
    names = [" ".join(words) for words in product(FIRST.split(), SECOND.split())]
    rng.shuffle(names)
    people = names[:PEOPLE]
    films = names[PEOPLE : PEOPLE + FILMS]
    cities = names[-CITIES:]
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


def describe(chain: Walk) -> str:
    """Say where a walk ends, as in "the father of the director of Red 2"."""
    return "".join(f"the {fact.relation} of " for fact in reversed(chain)) + chain[0].subject


def walks(facts: list[Triple], hops: int, rng: random.Random, most: int) -> list[Walk]:
    """Return shuffled chains of 1 to `hops` different facts, at most `most` of each length."""
    leaving: dict[str, list[Triple]] = {}
    for fact in facts:
        leaving.setdefault(fact.subject, []).append(fact)
    longest: list[Walk] = [(fact,) for fact in facts]
    chains = longest.copy() if len(facts) <= most else rng.sample(longest, most)
    for _ in range(hops - 1):
        ways = [
            (chain, leaving[chain[-1].object]) for chain in longest if chain[-1].object in leaving
        ]
        if sum(len(onward) for _, onward in ways) > most:  # We cannot list all, so we draw some.
            ways = [(chain, [rng.choice(onward)]) for chain, onward in rng.choices(ways, k=most)]
        steps = ((*chain, fact) for chain, onward in ways for fact in onward if fact not in chain)
        longest = list(dict.fromkeys(steps))
        chains += longest
    return rng.sample(chains, len(chains))


def _example(chain: Walk) -> Example:
    question = f"Who is {describe(chain)}?"
    if chain[-1].relation == "place of birth":
        question = f"Where was {describe(chain[:-1]) if chain[1:] else chain[0].subject} born?"
    facts = tuple(map(Template().text, chain))
    return Example(question, facts, chain[-1].object, chain, origin="the built-in world")


def build_world(seed: int) -> Splits:
    """Training chains use none of the held-out facts; valid and test chains use only those."""
    rng = random.Random(seed)
    facts = _facts(rng)
    rng.shuffle(facts)
    cut = round(HELD_OUT * len(facts))
    held_out, seen = (walks(some, 3, rng, most=100_000) for some in (facts[:cut], facts[cut:]))
    chains = {
        "train": seen[: SIZES["train"]],
        "valid": held_out[: SIZES["valid"]],
        "test": held_out[SIZES["valid"] :][: SIZES["test"]],
    }
    return {split: list(map(_example, chains[split])) for split in chains}
