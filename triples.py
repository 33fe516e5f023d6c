"""A dataset from a table of facts: walk along the facts, and ask where each walk ends."""

import random
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from _support.phrasings import other_phrasings
from _support.tables import read_facts
from data import SPLITS, Triple
from errors import UserError, tell, warn
from world import HELD_OUT, SIZES, Walk, describe, walks

_ENOUGH_TO_HOLD_OUT = 300  # A table with fewer facts needs them all for training.
_MOST_HELD_OUT = 1500  # facts
_MOST_ANSWERS = 20  # A question with more answers is not asked.
_MOST_TRAINING = 10_000  # questions
_NOT_A_NOUN = (
    r"^(is|are|was|were|has|have|had|wrote|likes|owns|knows|born)\b"
    r"|\b(in|of|by|at|to|on|from|with|for|as)$|^\w{2,}[^e\W]ed$"
)

_Objects = dict[tuple[str, str], list[str]]  # by subject and relation
_Chains = dict[str, list[Walk]]  # by split


def read_triples(
    path: str | Path, columns: Sequence[str] = (), wide: str | None = None
) -> list[Triple]:
    """Read a table's facts, each of them once. The other arguments are `convert.py`'s flags."""
    facts = list(dict.fromkeys(_in_one_case(path, read_facts(Path(path), columns, wide))))
    odd = [fact for fact in facts if not _is_noun(fact.relation)]
    if odd := list({fact.relation: fact for fact in odd}.values()):
        warn(
            f'some relations do not read as nouns, as in "{_question((odd[0],))}" Rename them, as '
            f"from 'was born in' to 'birthplace': {', '.join(fact.relation for fact in odd[:8])}"
        )
    return facts


def _is_noun(relation: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", relation)
    return not re.search(_NOT_A_NOUN, words.lower())


def _in_one_case(path: str | Path, facts: list[Triple]) -> list[Triple]:
    """Give each relation its commonest letter case. Names keep theirs, which may tell two apart."""
    names: dict[str, str] = {}
    for name in (name for fact in facts for name in (fact.subject, fact.object)):
        if (first := names.setdefault(name.lower(), name)) != name:
            warn(f"{path}: names that differ in letter case stay apart, such as {first} and {name}")
            break
    spellings = Counter(fact.relation for fact in facts).most_common()
    plain = {own: unicodedata.normalize("NFKC", own).lower() for own, _ in spellings}
    usual = {plain[relation]: relation for relation, _ in reversed(spellings)}
    return [fact._replace(relation=usual[plain[fact.relation]]) for fact in facts]


def _answers(chain: Walk, objects: _Objects) -> list[str]:
    """List the ends of all walks along the same relations, or nothing if there are too many."""
    reached = [chain[0].subject]
    for fact in chain:
        onward = (objects.get((name, fact.relation), [])[: _MOST_ANSWERS + 1] for name in reached)
        reached = list(dict.fromkeys(name for names in onward for name in names))
        if len(reached) > _MOST_ANSWERS:
            return []
    return list(dict.fromkeys([chain[-1].object, *reached]))


def _question(chain: Walk) -> str:
    return f"What is {describe(chain)}?"


def _draw(seed: int, *texts: str) -> float:
    """Draw a number from 0 to 1 that depends on these texts alone, and not on the rest of a table.

    Every choice of a split is made with it, so a question keeps its split when the table grows.
    """
    return random.Random(f"{seed} {texts}".lower()).random()


def dataset_rows(facts: list[Triple], hops: int, seed: int) -> dict[str, list[dict[str, Any]]]:
    """Make the records of train.jsonl, valid.jsonl and test.jsonl, and say how they were split."""
    rng, objects = random.Random(seed), _Objects()
    for fact in facts:
        objects.setdefault((fact.subject, fact.relation), []).append(fact.object)

    def askable(some: list[Triple]) -> list[Walk]:
        few = [fact for fact in some if len(objects[fact[:2]]) <= _MOST_ANSWERS]
        chains = [c for c in walks(few, hops, rng, SIZES["train"]) if _answers(c, objects)]
        return sorted(chains, key=lambda chain: _draw(seed, "order", _question(chain)))

    held: set[tuple[str, str]] = set()
    if len(facts) >= _ENOUGH_TO_HOLD_OUT:
        share = HELD_OUT
        while share * len(facts) > _MOST_HELD_OUT:  # Halving keeps the share steady as facts come.
            share /= 2
        held = {key for key in objects if _draw(seed, *key) < share}
        seen = askable([fact for fact in facts if fact[:2] not in held])
        unseen = askable([fact for fact in facts if fact[:2] in held])
        tell(f"{len(facts):,} different facts. Valid and test chains use only held-out facts.")
    else:
        seen = askable(facts)
        unseen = _new_questions(seen, seed)
        tell(
            f"{len(facts):,} different facts. Under {_ENOUGH_TO_HOLD_OUT} are too few to hold any "
            "out: test questions are new, but training chains also use their facts."
        )
    splits = _divide(seen, unseen, held, seed)
    if not all(splits.values()):
        raise UserError(
            f"{len(facts)} facts give too few questions. Each split needs one, training needs each "
            f"relation and length of chain that test has, and none may have over {_MOST_ANSWERS} "
            "answers."
        )
    _ask_for_unused_facts(splits, facts, held, objects)
    records = {split: [_record(chain, objects) for chain in own] for split, own in splits.items()}
    room = max(SIZES["train"] - len(splits["train"]), 0)
    for chain, question in other_phrasings(splits["train"], seed)[:room]:
        records["train"].append(_record(chain, objects) | {"question": question})
    return records


def _new_questions(chains: list[Walk], seed: int) -> list[Walk]:
    """Choose a small table's valid and test questions. If there are enough, all are multi-hop."""
    longer = [chain for chain in chains if len(chain) > 1]
    pool = longer if len(longer) >= 10 else chains
    pool = sorted(pool, key=lambda chain: _draw(seed, _question(chain)))
    drawn = sum(_draw(seed, _question(chain)) < HELD_OUT for chain in pool)
    # Valid and test need a question each, so a very small table gives up those it can best spare.
    uses = Counter(fact.relation for chain in chains for fact in chain)
    if drawn < 4:
        pool.sort(key=lambda chain: min(uses[fact.relation] for fact in chain) == 1)
    return pool[: max(drawn, min(4, len(pool) - 1))]


def _divide(seen: list[Walk], unseen: list[Walk], held: set[tuple[str, str]], seed: int) -> _Chains:
    """Make the three splits from the chains for training and those that were set aside.

    If a chain that was set aside has a relation or a length that training lacks, training gets that
    chain, and its facts are taken out of `held`.
    """

    def features(chain: Walk) -> set[str | int]:
        return {len(chain), *(fact.relation for fact in chain)}

    new = {_question(chain).lower(): chain for chain in unseen}
    train = [chain for chain in seen if _question(chain).lower() not in new][: SIZES["train"]]
    covered, freed, before = set().union(*map(features, train)), set(), len(train)
    for question, chain in list(new.items()):
        if not features(chain) <= covered:
            train.append(new.pop(question))
            covered |= features(chain)
            freed |= held & {fact[:2] for fact in chain}
    if moved := len(train) - before:
        tell(f"Training lacked a relation or a length of chain, so it gets {moved} more.")
    held -= freed
    rest = [chain for chain in new.values() if freed.isdisjoint(fact[:2] for fact in chain)]
    rest.sort(key=lambda chain: _draw(seed, "order", _question(chain)))
    valid = [chain for chain in rest if _draw(seed, "valid", _question(chain)) < 1 / 3]
    valid = valid if 0 < len(valid) < len(rest) else rest[:1]
    taken = set(valid)
    test = [chain for chain in rest if chain not in taken]
    return dict(zip(SPLITS, (train, valid[: SIZES["valid"]], test[: SIZES["test"]]), strict=True))


def _ask_for_unused_facts(
    splits: _Chains, facts: list[Triple], held: set[tuple[str, str]], objects: _Objects
) -> None:
    """The PLM is taught only the facts that some chain has, so the others get a question each."""
    home = {_question(chain).lower(): split for split in splits for chain in splits[split]}
    left_out, used = 0, {fact for chains in splits.values() for chain in chains for fact in chain}
    for fact in (fact for fact in facts if fact not in used):
        split = home.get(_question((fact,)).lower(), "valid" if fact[:2] in held else "train")
        if len(splits[split]) < _MOST_TRAINING and _answers((fact,), objects):
            splits[split].append((fact,))
        else:
            left_out += 1
    if left_out:
        warn(
            f"{left_out:,} facts are in no question, so the PLM will not learn them. The limits "
            f"are {_MOST_TRAINING:,} training questions, and {_MOST_ANSWERS} answers to each."
        )


def _record(chain: Walk, objects: _Objects) -> dict[str, Any]:
    answers = _answers(chain, objects)
    answer = answers if answers[1:] else answers[0]
    return {"question": _question(chain), "answer": answer, "facts": chain}
