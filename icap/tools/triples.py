"""A dataset from a table of facts: walk along the facts, and ask where each walk ends."""

import random
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Any

from data import Template, Triple
from icap.corpora import HELD_OUT, SIZES, Walk, describe, walks
from icap.errors import UserError, tell, warn
from icap.files import read_text
from settings import SUBJECT_FIRST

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
    rng = random.Random(f"{seed} {describe(chain)}")
    questions = []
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
        self.facts = facts
        self.hops = hops
        self.seed = seed
        self.boost = 0.0  # This is added to the share of questions that are set aside.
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
            reached = list(dict.fromkeys(fact.object for facts in onward for fact in facts))
            if len(reached) > _MOST_ANSWERS:
                return []
        return list(dict.fromkeys([chain[-1].object, *reached]))

    def chains(self, without: set[Triple]) -> list[Walk]:
        """Draw walks that can be asked about, and that never come back to a name."""
        facts = [f for f in self.facts if f not in without and self.answers((f,))]
        chains = walks(facts, self.hops, random.Random(self.seed), SIZES["train"])
        chains = [c for c in chains if len({c[0].subject, *(f.object for f in c)}) > len(c)]
        return sorted(filter(self.answers, chains), key=lambda chain: self.draw("order", chain))

    def tied(self, chain: Walk) -> set[Triple]:
        """Add the facts that give a chain away: reverses, and other answers. Give up at 100."""
        tied = set(chain)
        unvisited = list(chain)
        while unvisited and len(tied) < 100:
            subject, relation, object_ = unvisited.pop()
            reverses = self.by_ends.get((object_, subject), [])
            new = {*self.by_key[subject, relation], *reverses} - tied
            tied |= new
            unvisited += sorted(new)
        return set() if unvisited else tied

    def divide(self, holds_out: bool) -> tuple[_Splits, set[Triple]]:
        """Return the three splits, and the facts that are held out for valid and test."""
        spared, candidates = self._set_aside()
        splits, used = self._valid_and_test(candidates, holds_out)
        held = used if holds_out else set()

        train = [chain for chain in spared if held.isdisjoint(chain)]
        others = self.chains(without=held) if held else self.every
        train += [chain for chain in others if self.side(chain) == "train"]
        train = train[: SIZES["train"]]
        covered = _features(*train)
        for split, chains in splits.items():
            splits[split] = [chain for chain in chains if _features(chain) <= covered]
        return {"train": train, **splits}, held

    def _set_aside(self) -> tuple[list[Walk], list[Walk]]:
        """Of the chains that are not for training, return those that it needs, and the others."""
        covered = _features(*(chain for chain in self.every if self.side(chain) == "train"))
        spared = []
        by_question = {}
        for chain in self.every:
            if self.side(chain) == "train":
                continue
            if _features(chain) <= covered:
                by_question[_question(chain).lower()] = chain
            else:  # Training lacks this kind of chain, so it gets the first one.
                spared.append(chain)
                covered |= _features(chain)
        return spared, list(by_question.values())

    def _valid_and_test(self, chains: list[Walk], holds_out: bool) -> tuple[_Splits, set[Triple]]:
        """Fill valid and test, the longer chains first. Return them, and all their facts."""
        splits: _Splits = {"valid": [], "test": []}
        used: set[Triple] = set()
        asked: set[str] = set()
        sizes = Counter(fact.relation for fact in self.facts)
        # This is how many of each relation's facts may still be held out.
        room = Counter({name: min(max(HELD_OUT * n, 1), n - 1) for name, n in sizes.items()})

        for longer in (True, False):
            # A third of a split has several hops, if the table gives any such chain.
            most = {s: min(3 * len(splits[s]) or SIZES[s], SIZES[s]) for s in splits}
            share = 2 / 3 if longer else 1
            candidates = [chain for chain in chains if (len(chain) > 1) == longer]
            homes = list(map(self.side, candidates))
            if len(homes) > 1 and len({*homes}) == 1 and not all(splits.values()):
                homes[0] = "test" if homes[0] == "valid" else "valid"  # Each split needs a chain.

            for chain, split in zip(candidates, homes, strict=True):
                tied = self.tied(chain) if holds_out or not longer else set(chain)
                if not tied or _question(chain).lower() in asked:
                    continue
                # The PLM is taught only the facts of some chain, so a tied fact needs a question.
                added = [chain, *((fact,) for fact in sorted(tied - used - {*chain}))]
                cost = Counter(fact.relation for fact in tied - used)
                fits = len(splits[split]) + len(added) <= most[split] * share
                can_be_spared = cost <= room if holds_out else len(added) == 1
                if fits and can_be_spared:
                    asked |= {_question(walk).lower() for walk in added}
                    splits[split] += added
                    used |= tied
                    room -= cost
        return splits, used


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
    train = splits["train"]
    used = {fact for chains in splits.values() for chain in chains for fact in chain}
    unused = [(f,) for f in facts if f not in used and f not in held and table.answers((f,))]
    splits["train"] = (train + unused)[:_MOST_TRAINING]
    left_out = len(facts) - len(used) - (len(splits["train"]) - len(train))
    if left_out:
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
        answers = table.answers(chain)
        answer = answers if len(answers) > 1 else answers[0]
        return {"question": question, "answer": answer, "facts": chain}

    rows = {split: [record(chain, split) for chain in splits[split]] for split in splits}
    spare = [*product((1, 2, 3, 4), train)][: max(SIZES["train"] - len(rows["train"]), 0)]
    rows["train"] += [record(chain, "train", phrasing) for phrasing, chain in spare]
    return rows
