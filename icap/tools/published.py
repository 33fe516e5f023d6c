"""Converters for 2Wiki, R4C and LoT, from the files that their makers published."""

import json
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from icap.corpora import parse_example
from icap.errors import UserError, tell
from icap.files import Record, read_json, read_records


def _converted(path: Path, records: Record, row_of: Callable[[Any], Record]) -> list[Record]:
    """Convert each record, by its place. Those that give no facts are dropped and counted."""
    rows = []
    for origin, record in records.items():
        try:
            row = row_of(record)
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
            raise UserError(f"{origin} is not in the published format: {cause}") from None
        if row["facts"]:
            parse_example(row, origin)  # This refuses now what training would refuse later.
            rows.append(row)
    dropped = len(records) - len(rows)
    if dropped:
        tell(f"{path}: dropped {dropped} of {len(records)} rows that have no chain of facts")
    return rows


def wiki_rows(path: Path) -> list[Record]:
    def row_of(record: Record) -> Record:
        facts = record["evidences"]
        if facts and isinstance(facts, str):  # The Hugging Face hub exports it so.
            facts = json.loads(facts, parse_int=str, parse_float=str)
        return {"question": record["question"], "facts": facts, "answer": record["answer"]}

    records = read_records(path, "question", "evidences", "answer")
    rows = _converted(path, records, row_of)
    if records and not rows:
        raise UserError(
            f"{path} has no evidence. 2Wiki's official test file has none, so the paper "
            "splits the dev file in two: pass that file as --dev."
        )
    return rows


def hotpot_questions(paths: list[Path]) -> dict[str, Record]:
    """Keep only each question and its answer, by ID, as HotpotQA's paragraphs are large."""
    questions = {}
    for path in paths:
        for origin, record in read_records(path, "question", "answer").items():
            id_ = record.get("_id", record.get("id"))
            if id_ is None:
                raise UserError(f'{origin} is not in the format of HotpotQA: it has no "_id"')
            questions[str(id_)] = {key: record[key] for key in ("question", "answer")}
    return questions


def r4c_rows(path: Path, hotpot: dict[str, Record]) -> list[Record]:
    """Take the first of each question's three derivations, as sentences."""
    derivations = read_json(path)
    if not isinstance(derivations, dict):
        raise UserError(f"{path} is not one object with a key for each question, as R4C is")
    lacking = derivations.keys() - hotpot.keys()
    if lacking:
        raise UserError(f"{path}, question {min(lacking)} is in none of the --hotpot files")

    def row_of(key: str) -> Record:
        facts = [" ".join(triple).strip() for _, _, triple in (derivations[key] or [[]])[0]]
        return hotpot[key] | {"facts": facts}

    return _converted(path, {f"{path}, question {key}": key for key in derivations}, row_of)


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


def _lot_row(record: Record) -> Record:
    """Convert one record. Its first fact is only the subject, until `merge_hypernyms` runs."""
    rule = record["metadata"].get("implicit_rule")
    fact = record["metadata"].get("property")
    if not rule or not fact:
        return {"facts": []}
    if fact["predicate"] not in LOT_WORDING:
        raise ValueError(f"the predicate {fact['predicate']} is unknown")
    if record["answer"] not in (False, True, "0", "1", "0.0", "1.0"):
        raise ValueError(f"the answer is {record['answer']}, not 0 or 1")
    if_true, if_false = LOT_WORDING[fact["predicate"]]
    verb = if_false if fact["validity"] == "never true" else if_true
    return {
        "question": record["phrase"],
        "facts": [rule["subject"], f"A {fact['subject']} {verb} {fact['object']}."],
        "answer": "yes" if float(record["answer"]) else "no",
        "lot_hypernym": rule["object"],
    }


def lot_rows(path: Path) -> list[Record]:
    return _converted(path, read_records(path, "phrase", "metadata", "answer"), _lot_row)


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
