"""A user's own JSON Lines: the files of a dataset's folder, and files of predictions."""

import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from data import Example, Template, Triple
from icap.errors import UserError, warn
from icap.files import json_lines, read_rows, read_text, write_records
from icap.settings import MOST_STEPS
from icap.text import clean_text, tidy

_FILE_NAMES = {"train": "train(ing)?", "valid": "valid|validation|val|dev", "test": "test"}
Prediction = dict[str, Any]  # The keys are "question", "recalled" and perhaps "answer".


def _yes_or_no(answer: object) -> object:
    """JSON's true and false, and those words as text, are the answers yes and no."""
    return {"true": "yes", "false": "no"}.get(str(answer).strip().lower(), answer)


def parse_example(origin: str, record: dict[str, Any]) -> Example:
    if not isinstance(record["facts"], list):
        raise UserError(f'{origin}: "facts" must be a list of triples or sentences')
    if not record["facts"]:
        raise UserError(f'{origin}: the chain in "facts" is empty')
    if len(record["facts"]) > MOST_STEPS:
        raise UserError(f"{origin}: the chain is too long: over {MOST_STEPS} facts")
    text = partial(clean_text, origin=origin)
    facts, triples = [], []
    for i, fact in enumerate(record["facts"], 1):
        if isinstance(fact, str):
            facts.append(text(fact, f"fact {i}"))
        elif isinstance(fact, list) and len(fact) == 3:
            parts = zip(fact, Triple._fields, strict=True)
            triples.append(Triple(*(text(part, f"the {role} of fact {i}") for part, role in parts)))
            facts.append(Template().text(triples[-1]))
        else:
            raise UserError(f"{origin}: fact {i} is neither text nor [subject, relation, object]")
    hypernym = text(record["lot_hypernym"], "lot_hypernym") if "lot_hypernym" in record else ""
    if hypernym and len(facts) != 2:
        raise UserError(f"{origin}: a line with lot_hypernym needs exactly two facts")
    question, given = text(record["question"], "the question"), record["answer"]
    listed = given or [""] if isinstance(given, list) else [given]
    # An answer that is the object of a fact, such as the film "True", is a name and stays one.
    names = [triple.object for triple in triples]
    listed = [answer if answer in names else _yes_or_no(answer) for answer in listed]
    answer, *aliases = dict.fromkeys(text(answer, "the answer") for answer in listed)
    return Example(question, tuple(facts), answer, tuple(triples), hypernym, origin, tuple(aliases))


def _looks_flat(example: Example) -> bool:
    """Tell whether three "sentences" are probably one triple that lacks its inner brackets."""
    if len(example.facts) != 3 or example.triples:
        return False
    middle = example.facts[1]
    return middle[-1].isalnum() and len(middle.split()) <= (4 if middle.islower() else 1)


def read_examples(path: str | Path) -> list[Example]:
    if not (path := Path(path)).is_file():
        raise UserError(f"{path} is missing. A dataset has a train, a valid and a test file.")
    examples = [parse_example(*row) for row in read_rows(path, "question", "facts", "answer")]
    if not examples:
        raise UserError(f"{path}, line 1: the split is empty. It needs at least one question.")
    flat = list(filter(_looks_flat, examples))
    warn_of(flat, 'a line is read as three sentences. If "facts" is one triple, add inner brackets')
    return examples


def warn_of(examples: list[Example], trouble: str) -> None:
    if examples:
        warn(f"{trouble} ({len(examples)} in all; the first: {examples[0].origin})")


def split_path(folder: Path, split: str) -> Path:
    """Find SPLIT.jsonl, or else the one file with another usual name, such as dev.json."""
    usual, pattern = folder / f"{split}.jsonl", rf"({_FILE_NAMES[split]})\.jsonl?"
    found = sorted(p for p in folder.iterdir() if re.fullmatch(pattern, p.name.lower()))
    if usual.exists() or not found:
        return usual
    if len(found) > 1:
        raise UserError(f"{found[0]} and {found[1]} could both be the {split} split. Keep one.")
    return found[0]


def write_splits(splits: dict[str, list[dict[str, Any]]], folder: Path) -> str:
    """Write a dataset's files, but over no other content. Return a line about each file."""
    outputs, lines = {folder / f"{name}.jsonl": rows for name, rows in splits.items()}, []
    for path, rows in outputs.items():
        # A file that already holds just this is from an attempt that was cut short.
        if path.exists() and read_text(path) != json_lines(rows):
            raise UserError(f"{path} exists. Delete it, or choose another --out.")
        if not rows:
            raise UserError(f"no rows are left for {path}")
    for path, rows in outputs.items():
        write_records(path, rows)
        hops = sorted(Counter(len(row["facts"]) for row in rows).items())
        kinds = ", ".join(f"{count} of {n} hop{'s' * (n > 1)}" for n, count in hops)
        lines.append(f"{path}: {len(rows)} questions ({kinds})")
    return "\n".join(lines)


def read_predictions(path: Path, examples: list[Example]) -> list[Prediction]:
    """Read a file of predictions, and check that it has these questions in this order."""
    records = read_rows(path, "question", "recalled")
    if len(records) != len(examples):
        raise UserError(f"{path} has {len(records)} predictions for {len(examples)} questions")
    answered = "answer" in records[0][1]
    for (origin, record), example in zip(records, examples, strict=True):
        recalled, answer = record["recalled"], record.get("answer", "")
        if tidy(str(record["question"])) != tidy(example.question):
            raise UserError(f"{origin}: the split's question at this place is {example.question!r}")
        if not isinstance(recalled, list) or not all(isinstance(fact, str) for fact in recalled):
            raise UserError(f'{origin}: "recalled" must be a list of sentences')
        if not isinstance(answer, str | bool) or ("answer" in record) != answered:
            raise UserError(f'{origin}: "answer" must be text or a number, on every line or none')
        if answered:
            is_choice = example.answer in ("yes", "no")
            record["answer"] = str(_yes_or_no(answer) if is_choice else answer)
    return [record for _, record in records]
