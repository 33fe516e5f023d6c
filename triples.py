"""A dataset from a table of facts: read the table, walk it, and ask where each walk ends."""

import csv
import io
import random
import re
from collections import Counter
from pathlib import Path
from typing import Any

from corpora import clean_text, tidy
from data import Triple
from errors import UserError, tell, warn
from files import read_text
from world import HELD_OUT, SIZES, Walk, describe, walks

_HEADINGS = {
    "subject": "subject head source from s subj entity entity1",
    "relation": "relation predicate property relationship r p rel",
    "object": "object tail target to o obj value entity2",
}
_ENOUGH_TO_HOLD_OUT = 300  # A table with fewer facts needs them all for training.
_MOST_ANSWERS = 20  # A question with more answers is not asked.
_MOST_TRAINING = 10_000  # questions

_Line = tuple[int, list[str]]  # its number and its cells
_Objects = dict[tuple[str, str], list[str]]  # by subject and relation


def _lines(text: str, separator: str) -> list[_Line]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        return [(reader.line_num, cells) for cells in reader if any(map(str.strip, cells))]
    except csv.Error:  # A quote never closes, perhaps because this is the wrong separator.
        return []


def _filled(cells: list[str]) -> list[int]:
    return [i for i, cell in enumerate(cells) if cell.strip()]


def _header(cells: list[str]) -> list[int]:
    """Find the columns of the subject, the relation and the object, if these cells name them."""
    names = ["".join(filter(str.isalnum, cell)).lower() for cell in cells]
    places = [[names.index(n) for n in known.split() if n in names] for known in _HEADINGS.values()]
    return [own[0] for own in places] if all(places) else []


def _table(path: Path) -> list[_Line]:
    """Split at the separator that gives a header, or else the most lines of three cells."""

    def fit(lines: list[_Line]) -> tuple[bool, int]:
        headed = any(_header(cells) for _, cells in lines[:20])
        return headed, sum(len(_filled(cells)) >= 3 for _, cells in lines)

    text = read_text(path)
    tables = (_lines(text, separator) for separator in ",;\t")
    best, second = sorted(tables, key=fit, reverse=True)[:2]
    if not fit(best)[1]:
        raise UserError(
            f"{path} has no rows of three columns between , or ; or tabs, or an open quote"
        )
    if fit(best) == fit(second):
        raise UserError(
            f"{path} has three columns with either of two separators. Add the header "
            "subject, relation, object, with the one that you mean."
        )
    return best


def _unheaded_columns(path: Path, lines: list[_Line]) -> list[int]:
    number, first = lines[0]
    used = sorted({i for _, cells in lines for i in _filled(cells)})
    remedy = "Name the columns subject, relation and object in a header."
    if len(used) > 3:
        number = next((n for n, cells in lines if len(_filled(cells)) > 3), number)
        raise UserError(f"{path}, line {number}: more than three columns. {remedy}")
    subjects, relations, objects = (Counter("".join(c[i : i + 1]) for _, c in lines) for i in used)
    if len(relations) > max(len(lines) / 2, 2 * min(len(subjects), len(objects)), 10):
        raise UserError(f"{path}: the middle column does not look like relations. {remedy}")
    if len(relations) * 2 < len(lines) and relations[first[used[1]]] == 1:
        warn(f"{path}, line {number} is read as a fact, though no other has its relation. {remedy}")
    return used


def read_triples(path: str | Path) -> list[Triple]:
    """Read a table's facts, each of them once, in the file's order."""
    lines = _table(path := Path(path))
    if headers := [i for i, (_, cells) in enumerate(lines[:20]) if _header(cells)]:
        top, columns = headers[0], _header(lines[headers[0]][1])
        body = [line for line in lines[top:] if line[1] != lines[top][1]]
    else:
        top = next(i for i, (_, cells) in enumerate(lines) if len(_filled(cells)) >= 3)
        body, columns = lines[top:], _unheaded_columns(path, lines[top:])
    for number, cells in lines[:top]:
        tell(f"{path}, line {number} is taken for a title: {tidy(' '.join(cells))[:60]}")
    facts, width = [], max(len(lines[top][1]), max(columns) + 1)
    for number, cells in body:
        origin, padded = f"{path}, line {number}", cells + [""] * width
        if _filled(cells[width:]):
            raise UserError(f"{origin} has more cells than the header. Is a name's quoting lost?")
        if any(re.search(r"\n.*([,;\t]).*\1", cell) for cell in cells):
            raise UserError(f"{origin} ends a cell that holds whole rows. Is a quote left open?")
        parts = zip(columns, Triple._fields, strict=True)
        facts.append(Triple(*(clean_text(padded[i], f"the {role}", origin) for i, role in parts)))
    return list(dict.fromkeys(_in_one_case(path, facts)))


def _in_one_case(path: Path, facts: list[Triple]) -> list[Triple]:
    """Give each relation its commonest letter case. Names keep theirs, which may tell two apart."""
    names: dict[str, str] = {}
    for name in (name for fact in facts for name in (fact.subject, fact.object)):
        if (first := names.setdefault(name.lower(), name)) != name:
            warn(f"{path}: names that differ in letter case stay apart, such as {first} and {name}")
            break
    spellings = Counter(fact.relation for fact in facts).most_common()
    usual = {relation.lower(): relation for relation, _ in reversed(spellings)}
    return [fact._replace(relation=usual[fact.relation.lower()]) for fact in facts]


def _answers(chain: Walk, objects: _Objects) -> list[str]:
    """List the ends of all walks along the same relations, or nothing if there are too many."""
    reached = [chain[0].subject]
    for fact in chain:
        onward = (objects.get((name, fact.relation), [])[: _MOST_ANSWERS + 1] for name in reached)
        reached = list(dict.fromkeys(name for names in onward for name in names))
        if len(reached) > _MOST_ANSWERS:
            return []
    return list(dict.fromkeys([chain[-1].object, *reached]))


def _held_out(chains: list[Walk], objects: _Objects, size: float) -> set[tuple[str, str]]:
    """Hold out the facts of whole chains, as facts drawn one by one would seldom connect."""
    chosen: set[tuple[str, str]] = set()
    for chain in sorted(chains, key=lambda chain: len(chain) == 1):
        for key in {(fact.subject, fact.relation) for fact in chain} - chosen:
            chosen.add(key)
            size -= len(objects[key])
        if size <= 0:
            break
    return chosen


def _question(chain: Walk) -> str:
    return f"What is {describe(chain)}?"


def _one_per_question(chains: list[Walk]) -> list[Walk]:
    return list({_question(chain).lower(): chain for chain in chains}.values())


def dataset_rows(facts: list[Triple], hops: int, seed: int) -> dict[str, list[dict[str, Any]]]:
    """Make the records of train.jsonl, valid.jsonl and test.jsonl, and say how they were split."""
    rng, objects = random.Random(seed), _Objects()
    for fact in facts:
        objects.setdefault((fact.subject, fact.relation), []).append(fact.object)

    def askable(some: list[Triple]) -> list[Walk]:
        few = [fact for fact in some if len(objects[fact[:2]]) <= _MOST_ANSWERS]
        return [
            chain for chain in walks(few, hops, rng, SIZES["train"]) if _answers(chain, objects)
        ]

    seen = askable(facts)
    if len(facts) >= _ENOUGH_TO_HOLD_OUT:
        held = _held_out(seen, objects, min(HELD_OUT * len(facts), SIZES["train"] / 2))
        seen = askable([fact for fact in facts if fact[:2] not in held])
        unseen = _one_per_question(askable([fact for fact in facts if fact[:2] in held]))
        case = "Valid and test chains use only held-out facts, which no training chain has."
    else:
        longer = _one_per_question([chain for chain in seen if len(chain) > 1])
        unseen = longer if len(longer) >= 10 else _one_per_question(seen)
        held, unseen = set(), unseen[: max(2, round(HELD_OUT * len(unseen)))]
        case = (
            f"Under {_ENOUGH_TO_HOLD_OUT} facts are too few to hold any out: test questions are "
            "new, but training chains also use their facts."
        )
    cut = min(max(len(unseen) // 3, 1), SIZES["valid"])
    splits = {"train": [], "valid": unseen[:cut], "test": unseen[cut:][: SIZES["test"]]}
    home = {_question(chain).lower(): split for split in splits for chain in splits[split]}
    splits["train"] = [chain for chain in seen if _question(chain).lower() not in home]
    del splits["train"][SIZES["train"] :]
    if not all(splits.values()):
        raise UserError(
            f"{len(facts)} facts give too few questions: at least three are needed, each with at "
            f"most {_MOST_ANSWERS} answers"
        )

    # The PLM is taught only the facts that some chain has, so the others get a question each.
    left_out, used = 0, {fact for chains in splits.values() for chain in chains for fact in chain}
    for fact in (fact for fact in facts if fact not in used):
        split = home.get(_question((fact,)).lower(), "valid" if fact[:2] in held else "train")
        if len(splits[split]) < _MOST_TRAINING and _answers((fact,), objects):
            splits[split].append((fact,))
        else:
            left_out += 1
    tell(f"{len(facts):,} different facts. {case}")
    if left_out:
        warn(
            f"{left_out:,} facts are in no question, so the PLM will not learn them. The limits "
            f"are {_MOST_TRAINING:,} training questions, and {_MOST_ANSWERS} answers to each."
        )
    return {split: [_row(chain, objects) for chain in own] for split, own in splits.items()}


def _row(chain: Walk, objects: _Objects) -> dict[str, Any]:
    answers = _answers(chain, objects)
    answer = answers if answers[1:] else answers[0]
    return {"question": _question(chain), "answer": answer, "facts": chain}
