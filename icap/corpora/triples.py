"""A dataset from a table of facts: walk along the facts, and ask where each walk ends."""

import random
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Any

from data import Template, Triple
from icap.corpora.world import HELD_OUT, SIZES, Walk, describe, walks
from icap.errors import UserError, tell, warn
from icap.files import read_text
from icap.settings import SUBJECT_FIRST

_ENOUGH_TO_HOLD_OUT = 300  # A table with fewer facts needs them all for training.
_MOST_ANSWERS = 20  # A question with more answers is not asked.
_MOST_TRAINING = 10_000  # questions
# Training asks each question in four more of these ways, so that a model copes with typed ones.
# {r} is the last relation of the walk, and {x} describes that fact's subject.
_PHRASINGS = read_text(Path(__file__).with_name("phrasings.txt")).splitlines()
_INNER_PHRASINGS = ["the {r} of {x}", "the {r} of {x}", "{x}'s {r}"]  # for the earlier relations
_ADVICE = "If these read badly, make each relation a noun, such as birthplace for was born in."
_Splits = dict[str, list[Walk]]


def _question(chain: Walk) -> str:
    return f"What is {describe(chain)}?"


def _rephrased(chain: Walk, seed: int) -> list[str]:
    rng, questions = random.Random(f"{seed} {describe(chain)}"), []
    for phrasing in rng.sample(_PHRASINGS, 4):
        subject = chain[0].subject
        for fact in chain[:-1]:
            subject = rng.choice(_INNER_PHRASINGS).format(r=fact.relation, x=subject)
        questions.append(phrasing.format(r=chain[-1].relation, x=subject))
    return questions


def _features(*chains: Walk) -> set[str | int]:
    """Return the lengths and relations of these chains. Training must have all those of test."""
    return {*map(len, chains), *(fact.relation for chain in chains for fact in chain)}


class _Table:
    """A table's facts, and the questions that they allow."""

    def __init__(self, facts: list[Triple], hops: int, seed: int) -> None:
        self.facts, self.hops, self.seed, self.boost = facts, hops, seed, 0.0
        self.by_key: dict[tuple[str, ...], list[Triple]] = {}  # by subject and relation
        self.by_ends: dict[tuple[str, ...], list[Triple]] = {}  # by subject and object
        for fact in facts:
            self.by_key.setdefault(fact[:2], []).append(fact)
            self.by_ends.setdefault(fact[::2], []).append(fact)
        self.every = self.chains(without=set())

    def draw(self, purpose: str, chain: Walk) -> float:
        """Draw a number by a question's words alone, so it stays the same when the table grows."""
        return random.Random(f"{self.seed} {purpose} {describe(chain)}".lower()).random()

    def side(self, chain: Walk) -> str:
        """Name the split that a question is for. A longer one is more often for valid or test."""
        if self.draw("side", chain) >= (HELD_OUT if chain[1:] else HELD_OUT / 2) + self.boost:
            return "train"
        return "valid" if self.draw("valid", chain) < 1 / 3 else "test"

    def answers(self, chain: Walk) -> list[str]:
        """List the ends of all walks along the same relations, or nothing if there are too many."""
        reached = [chain[0].subject]
        for step in chain:
            onward = (self.by_key.get((n, step.relation), [])[: _MOST_ANSWERS + 1] for n in reached)
            reached = list(dict.fromkeys(fact.object for own in onward for fact in own))
            if len(reached) > _MOST_ANSWERS:
                return []
        return list(dict.fromkeys([chain[-1].object, *reached]))

    def chains(self, without: set[Triple]) -> list[Walk]:
        """Draw walks that can be asked about, and that never come back to a name."""
        facts = [f for f in self.facts if f not in without and self.answers((f,))]
        found = walks(facts, self.hops, random.Random(self.seed), SIZES["train"])
        found = [c for c in found if len({c[0].subject, *(f.object for f in c)}) > len(c)]
        return sorted(filter(self.answers, found), key=lambda chain: self.draw("order", chain))

    def tied(self, chain: Walk) -> set[Triple]:
        """Add the facts that give a chain away: reverses, and other answers. Give up at 100."""
        found, todo = set(chain), list(chain)
        while todo and len(found) < 100:
            new = {*self.by_key[todo[-1][:2]], *self.by_ends.get(todo.pop()[::-2], [])} - found
            found, todo = found | new, todo + sorted(new)
        return set() if todo else found

    def divide(self, holds_out: bool) -> tuple[_Splits, set[Triple]]:
        """Return the three splits, and the facts that are held out for valid and test."""
        covered = _features(*(chain for chain in self.every if self.side(chain) == "train"))
        spared, aside, asked = [], {}, set[str]()
        for chain in (chain for chain in self.every if self.side(chain) != "train"):
            if _features(chain) <= covered:
                aside[_question(chain).lower()] = chain
            else:  # Training lacks this kind of chain, so it gets the first one.
                spared.append(chain)
                covered |= _features(chain)
        splits: _Splits = {"valid": [], "test": []}
        held, sizes = set[Triple](), Counter(fact.relation for fact in self.facts)
        room = Counter({name: min(max(HELD_OUT * n, 1), n - 1) for name, n in sizes.items()})
        for longer in (True, False):
            # A third of a split has several hops, if the table gives any such chain.
            most = {s: min(3 * len(own) or SIZES[s], SIZES[s]) for s, own in splits.items()}
            chains = [chain for chain in aside.values() if (len(chain) > 1) == longer]
            homes = list(map(self.side, chains))
            if homes[1:] and len({*homes}) == 1 and not all(splits.values()):  # Each needs one.
                homes[0] = "test" if homes[0] == "valid" else "valid"
            for chain, split in zip(chains, homes, strict=True):
                tied = self.tied(chain) if holds_out or not longer else set(chain)
                # The PLM is taught only the facts of some chain, so a tied fact needs a question.
                added = [chain, *((fact,) for fact in sorted(tied - held - {*chain}))]
                cost = Counter(fact.relation for fact in tied - held)
                fits = len(splits[split]) + len(added) <= most[split] * (2 / 3 if longer else 1)
                is_new = _question(chain).lower() not in asked
                if tied and fits and is_new and (cost <= room if holds_out else not added[1:]):
                    asked |= {_question(own).lower() for own in added}
                    splits[split] += added
                    held, room = held | tied, room - cost
        held = held if holds_out else set()
        train = [c for c in spared if held.isdisjoint(c)]
        others = self.chains(without=held) if held else self.every
        train += [chain for chain in others if self.side(chain) == "train"]
        covered = _features(*(train := train[: SIZES["train"]]))
        kept = {s: [c for c in own if _features(c) <= covered] for s, own in splits.items()}
        return {"train": train, **kept}, held


def dataset_rows(facts: list[Triple], hops: int, seed: int) -> dict[str, list[dict[str, Any]]]:
    """Make the records of train.jsonl, valid.jsonl and test.jsonl, and say how they were split."""
    table = _Table(facts, hops, seed)
    # If a split would be empty, more questions are set aside. Failing that, no fact is held out.
    for holds_out, step in product([len(facts) >= _ENOUGH_TO_HOLD_OUT, False], range(10)):
        table.boost = step / 10
        splits, held = table.divide(holds_out)
        if all(splits.values()):
            break
    else:
        raise UserError(
            f"{len(facts)} facts give too few questions. Each split needs one, and training needs "
            f"each relation that test has. No question may have over {_MOST_ANSWERS} answers."
        )
    train, used = splits["train"], {f for own in splits.values() for chain in own for f in chain}
    unused = [(f,) for f in facts if f not in used and f not in held and table.answers((f,))]
    splits["train"] = (train + unused)[:_MOST_TRAINING]
    if left_out := len(facts) - len(used) - (len(splits["train"]) - len(train)):
        warn(f"{left_out:,} facts are in no question, so the PLM will not learn them")
    how = "use only held-out facts" if held else "are new, but training chains may use their facts"
    tell(f"{len(facts):,} different facts. Valid and test chains {how}. {_ADVICE}")
    for chain in sorted({len(chain): chain for chain in train}.values(), key=len)[:3]:
        tell("\n    ".join([f"  {_question(chain)}", *map(Template(SUBJECT_FIRST).text, chain)]))

    def record(chain: Walk, split: str, phrasing: int = 0) -> dict[str, Any]:
        # A question never stands on the other side, so a chain that has to is asked in other words.
        at_home = table.side(chain) == split and not phrasing
        question = _question(chain) if at_home else f"Which is {describe(chain)}?"
        if split == "train" and not at_home:
            question = _rephrased(chain, seed)[phrasing - 1]
        answer, *more = answers = table.answers(chain)
        return {"question": question, "answer": answers if more else answer, "facts": chain}

    rows = {split: [record(chain, split) for chain in own] for split, own in splits.items()}
    spare = [*product((1, 2, 3, 4), train)][: max(SIZES["train"] - len(rows["train"]), 0)]
    rows["train"] += [record(chain, "train", phrasing) for phrasing, chain in spare]
    return rows
