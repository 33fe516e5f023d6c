"""Converters for 2Wiki, R4C and LoT, from the files that their authors published."""

import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from icap.corpora.records import parse_example
from icap.errors import UserError, tell
from icap.files import read_json, read_rows, require_keys

Record = dict[str, Any]


@contextmanager
def _expecting(kind: str, origin: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise UserError(f"{origin}: not in the format of {kind}: {cause}") from None


def _records(path: Path, kind: str, *keys: str) -> list[tuple[str, Record]]:
    records = read_rows(path, parse_int=int)
    for origin, record in records:
        require_keys(origin, record, kind, *keys)
    return records


def _checked(origin: str, row: Record) -> Record:
    """Refuse now what training would refuse later, so that the message names the original."""
    parse_example(origin, json.loads(json.dumps(row), parse_int=str, parse_float=str))
    return row


def wiki_rows(path: Path) -> list[Record]:
    rows, records = [], _records(path, "2Wiki", "question", "evidences", "answer")
    for origin, record in records:
        with _expecting("2Wiki", origin):
            question, facts = record["question"], record["evidences"]
            if facts and isinstance(facts, str):  # The Hugging Face hub exports it so.
                facts = json.loads(facts, parse_float=str)
            if not facts:
                continue
            row = {"question": question, "facts": facts, "answer": record["answer"]}
        rows.append(_checked(origin, row))
    if records and not rows:
        raise UserError(
            f"{path} has no evidence. 2Wiki's official test file has none, so the paper "
            "splits the dev file in two: pass that file as --dev."
        )
    _tell_dropped(path, len(rows), len(records), "have no evidence")
    return rows


def _tell_dropped(path: Path, kept: int, total: int, cause: str) -> None:
    if kept < total:
        tell(f"{path}: dropped {total - kept} of {total} rows that {cause}")


def r4c_rows(path: Path, hotpot: dict[str, Record]) -> list[Record]:
    """Take the first of each question's three derivations, as sentences."""
    rows = []
    with _expecting("R4C", str(path)):
        derivations = read_json(path).items()
    for key, versions in derivations:
        origin = f"{path}, question {key}"
        if key not in hotpot:
            raise UserError(f"{origin} is in none of the --hotpot files")
        with _expecting("R4C", origin):
            facts = [" ".join(triple).strip() for _, _, triple in (versions or [[]])[0]]
        rows += [_checked(origin, hotpot[key] | {"facts": facts})] if facts else []
    _tell_dropped(path, len(rows), len(derivations), "have no derivation")
    return rows


def hotpot_questions(paths: list[Path]) -> dict[str, Record]:
    questions = {}
    for path in paths:
        for origin, record in _records(path, "HotpotQA", "question", "answer"):
            with _expecting("HotpotQA", origin):
                own = record["_id" if "_id" in record else "id"]
                questions[own] = {key: record[key] for key in ("question", "answer")}
    return questions


# LoT has one wording for a property that is true, and another for one that is false.
LOT_WORDING = {
    "/r/IsA": ("is a", "is not a"),
    "hypernym": ("is a", "is not a"),
    "meronym": ("has a", "does not have a"),
    "/r/PartOf": ("is part of", "is not part of"),
    "/r/CapableOf": ("is capable of", "is not capable of"),
    "/r/Desires": ("desires", "does not desire"),
    "/r/Antonym": ("is not a", "is a"),
}


def _lot_answer(value: object) -> str:
    if value not in (0, 1, "0", "1", "0.0", "1.0"):
        raise ValueError(f"the answer is {value!r}, not 0 or 1")
    return "yes" if value in (1, "1", "1.0") else "no"


def lot_rows(path: Path) -> list[Record]:
    """Convert LoT's records. The first fact is only its subject, until `merge_hypernyms` runs."""
    rows, records = [], _records(path, "LoT", "phrase", "metadata", "answer")
    for origin, record in records:
        with _expecting("LoT", origin):
            rule, fact = (record["metadata"].get(key) for key in ("implicit_rule", "property"))
            if not rule or not fact:
                continue
            if fact["predicate"] not in LOT_WORDING:
                raise UserError(f"{origin}: the predicate {fact['predicate']} is unknown")
            verb = LOT_WORDING[fact["predicate"]][fact["validity"] == "never true"]
            row = {
                "question": record["phrase"],
                "facts": [rule["subject"], f"A {fact['subject']} {verb} {fact['object']}."],
                "answer": _lot_answer(record["answer"]),
                "lot_hypernym": rule["object"],
            }
        rows.append(_checked(origin, row))
    _tell_dropped(path, len(rows), len(records), "lack the rule or the property")
    return rows


def merge_hypernyms(rows: list[Record]) -> None:
    """Step 1 cannot know which hypernym step 2 will need, so the first fact lists them all."""
    hypernyms: dict[str, set[str]] = {}
    for row in rows:
        hypernyms.setdefault(row["facts"][0], set()).add(row["lot_hypernym"])
    for row in rows:
        subject = row["facts"][0]
        row["facts"][0] = f"A {subject} is a {', '.join(sorted(hypernyms[subject]))}."


def published_splits(
    name: str, paths: dict[str, Path], hotpot: list[Path], train_share: float, seed: int
) -> dict[str, list[Record]]:
    """Convert the files in `paths`, whose keys are "train", "valid", "test" or "dev"."""
    questions = hotpot_questions(hotpot)
    read: Any = {"2wiki": wiki_rows, "r4c": partial(r4c_rows, hotpot=questions), "lot": lot_rows}
    splits = {split: read[name](path) for split, path in paths.items()}
    if name == "lot":
        merge_hypernyms([row for rows in splits.values() for row in rows])

    def divide(rows: list[Record], share: float) -> tuple[list[Record], list[Record]]:
        chosen = set(random.Random(seed).sample(range(len(rows)), round(share * len(rows))))
        others = [row for i, row in enumerate(rows) if i not in chosen]
        return [rows[i] for i in sorted(chosen)], others

    if "train" in splits:
        splits["train"], _ = divide(splits["train"], train_share)
    if "dev" in splits:
        splits["valid"], splits["test"] = divide(splits.pop("dev"), 0.5)
    return splits
