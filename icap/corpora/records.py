"""A user's own JSON Lines: the files of a dataset's folder, and files of predictions."""

import ast
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data import Example, Prediction, Template, Triple
from icap.errors import UserError, warn
from icap.files import json_lines, read_rows, read_text, write_records
from icap.text import clean_text, counted, tidy, visible
from settings import MOST_STEPS

_FILE_NAMES = {"train": "train(ing)?", "valid": "valid|validation|val|dev", "test": "test"}
_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+(?:\.\d+)?(?![\d.])"""
_LIST_AS_TEXT = rf"\s*[\[({{]\s*(?:(?:{_ITEM})[\s,]*)+[\])}}]\s*"


@dataclass(frozen=True)
class Reading:
    """The rules for a dataset's lines. A run of an older format keeps those that it began with."""

    true_is_yes: bool = True
    mends_text: bool = True  # Invisible characters go, and a list that was saved as text is a list.

    def text(self, value: object, what: str, origin: str) -> str:
        if self.mends_text and isinstance(value, str):
            value = visible(value)
        return clean_text(value, what, origin)

    def unpacked(self, value: object) -> object:
        """A list that went through a CSV file comes back as the text "['Rush Ford', 'Rush']"."""
        if self.mends_text and isinstance(value, str) and re.fullmatch(_LIST_AS_TEXT, value):
            items = re.findall(_ITEM, value)
            with suppress(SyntaxError, ValueError):
                return [ast.literal_eval(item) if item[0] in "'\"" else item for item in items]
        return value


TODAY = Reading()


def _yes_or_no(answer: object) -> object:
    """JSON's true and false, and those words as text, are the answers yes and no."""
    return {"true": "yes", "false": "no"}.get(str(answer).strip().lower(), answer)


def parse_example(origin: str, record: dict[str, Any], reading: Reading = TODAY) -> Example:
    facts, triples = _parse_facts(origin, record["facts"], reading)
    hypernym = ""
    if "lot_hypernym" in record:
        hypernym = reading.text(record["lot_hypernym"], "lot_hypernym", origin)
        if len(facts) != 2:
            raise UserError(f"{origin}: a line with lot_hypernym needs exactly two facts")
    question = reading.text(record["question"], "the question", origin)

    # An answer that a fact gives, such as the film "True" or the range "[0, 1]", stays as it is.
    given = record["answer"]
    if not any(str(given) in fact for fact in facts):
        given = reading.unpacked(given)
    answers = (given or [""]) if isinstance(given, list) else [given]
    if reading.true_is_yes:
        names = [triple.object for triple in triples]
        answers = [answer if answer in names else _yes_or_no(answer) for answer in answers]
    answer, *aliases = dict.fromkeys(reading.text(text, "the answer", origin) for text in answers)
    return Example(question, tuple(facts), answer, tuple(triples), hypernym, origin, tuple(aliases))


def _parse_facts(origin: str, chain: object, reading: Reading) -> tuple[list[str], list[Triple]]:
    """Return the text of every fact, and those of the facts that are triples."""
    if not isinstance(chain, list):
        raise UserError(f'{origin}: "facts" must be a list of triples or sentences')
    if not chain:
        raise UserError(f'{origin}: the chain in "facts" is empty')
    if len(chain) > MOST_STEPS:
        raise UserError(f"{origin}: the chain is too long: over {MOST_STEPS} facts")
    facts = []
    triples = []
    for i, fact in enumerate(map(reading.unpacked, chain), 1):
        if isinstance(fact, str):
            facts.append(reading.text(fact, f"fact {i}", origin))
        elif isinstance(fact, list) and len(fact) == 3:
            named = zip(fact, Triple._fields, strict=True)
            parts = (reading.text(part, f"the {role} of fact {i}", origin) for part, role in named)
            triples.append(Triple(*parts))
            facts.append(Template().text(triples[-1]))
        else:
            raise UserError(f"{origin}: fact {i} is neither text nor [subject, relation, object]")
    return facts, triples


def _looks_flat(example: Example) -> bool:
    """Tell whether three "sentences" are probably one triple that lacks its inner brackets.

    A triple's subject or object stands in the question or in the answer, but a sentence does not.
    """
    if len(example.facts) != 3 or example.triples:
        return False
    texts = " ".join([example.question, example.answer, *example.aliases]).casefold()
    return any(end.casefold() in texts for end in example.facts[::2])


def read_examples(path: str | Path, reading: Reading = TODAY) -> list[Example]:
    path = Path(path)
    if not path.is_file():
        raise UserError(f"{path} is missing. A dataset has a train, a valid and a test file.")
    rows = read_rows(path, "question", "facts", "answer")
    examples = [parse_example(origin, record, reading) for origin, record in rows]
    if not examples:
        raise UserError(f"{path}, line 1: the split is empty. It needs at least one question.")
    flat = list(filter(_looks_flat, examples))
    if flat:
        trouble = 'a line is read as three sentences. If "facts" is one triple, add inner brackets'
        warn(f"{trouble} ({len(flat)} in all; the first: {flat[0].origin})")
    return examples


def split_path(folder: Path, split: str) -> Path:
    """Find SPLIT.jsonl, or else the one file with another usual name, such as dev.json."""
    usual = folder / f"{split}.jsonl"
    pattern = rf"({_FILE_NAMES[split]})\.jsonl?"
    paths = sorted(path for path in folder.iterdir() if re.fullmatch(pattern, path.name.lower()))
    if usual.exists() or not paths:
        return usual
    if len(paths) > 1:
        raise UserError(f"{paths[0]} and {paths[1]} could both be the {split} split. Keep one.")
    return paths[0]


def write_splits(splits: dict[str, list[dict[str, Any]]], folder: Path) -> str:
    """Write a dataset's files, but over no other content. Return a line about each file."""
    outputs = {folder / f"{name}.jsonl": rows for name, rows in splits.items()}
    for path, rows in outputs.items():
        # A file that already holds just this is from an attempt that was cut short.
        if path.exists() and read_text(path) != json_lines(rows):
            raise UserError(f"{path} exists. Delete it, or choose another --out.")
        if not rows:
            raise UserError(f"no rows are left for {path}")
    lines = []
    for path, rows in outputs.items():
        write_records(path, rows)
        hops = sorted(Counter(len(row["facts"]) for row in rows).items())
        kinds = ", ".join(f"{count} of {counted(n, 'hop')}" for n, count in hops)
        lines.append(f"{path}: {len(rows)} questions ({kinds})")
    return "\n".join(lines)


def read_predictions(path: Path, examples: list[Example]) -> list[Prediction]:
    """Read a file of predictions, and check that it has these questions in this order."""
    records = read_rows(path, "question", "recalled")
    if len(records) != len(examples):
        raise UserError(f"{path} has {len(records)} predictions for {len(examples)} questions")
    answered = bool(records) and "answer" in records[0][1]
    for (origin, record), example in zip(records, examples, strict=True):
        if not asks(record, example):
            raise UserError(f"{origin}: the split's question at this place is {example.question!r}")
        recalled = record["recalled"]
        if not isinstance(recalled, list) or not all(isinstance(fact, str) for fact in recalled):
            raise UserError(f'{origin}: "recalled" must be a list of sentences')
        answer = record.get("answer", "")
        if not isinstance(answer, str | bool) or ("answer" in record) != answered:
            raise UserError(f'{origin}: "answer" must be text or a number, on every line or none')
        if answered:
            is_choice = example.answer in ("yes", "no")
            record["answer"] = str(_yes_or_no(answer) if is_choice else answer)
        if not isinstance(record.get("stopped", False), bool):
            raise UserError(f'{origin}: "stopped" must be true or false')
        if "stops" in record:  # `read_rows` leaves numbers as text.
            try:
                record["stops"] = list(map(float, record["stops"]))
            except (TypeError, ValueError):
                raise UserError(f'{origin}: "stops" must be a list of numbers') from None
    return [record for _, record in records]


def asks(prediction: Prediction, example: Example) -> bool:
    """Tell whether a prediction is for this example's question."""
    return tidy(visible(str(prediction["question"]))) == tidy(visible(example.question))
