"""The paper's three datasets: the authors' own splits, and converters for the published files.

The authors' splits are fetched on first use, and checked.
"""

import hashlib
import json
import random
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any

from data import Cloze, Clozes, Dataset, Example, Template
from icap.corpora.records import parse_example
from icap.errors import UserError, tell
from icap.files import atomic, read_json, read_rows, read_text
from icap.hub import download_remedy
from icap.text import JOINER

COMMIT = "26f0fbfc5eebe99524d8d773a17533eb1ee57b8d"
URL = f"https://raw.githubusercontent.com/sunlab-osu/IterPrompt/{COMMIT}"
_SUMS = read_text(Path(__file__).with_name("SHA256SUMS")).splitlines()
SHA256 = {name: checksum for checksum, name in map(str.split, _SUMS)}
WIKI_RELATIONS = (
    "director, producer, composer, performer, editor, presenter, creator, publisher, "
    "manufacturer, father, mother, spouse, child, sibling, country, country of citizenship, "
    "country of origin, date of birth, date of death, place of birth, place of death, "
    "place of burial, place of detention, cause of death, publication date, inception, "
    "educated at, employer, occupation, award received, founded by, has part, student of, "
    "doctoral advisor"
).split(", ")
Record = dict[str, Any]


def fetch_lines(data_dir: Path, name: str) -> list[str]:
    """Return the lines of one file. A file that is already there is used without the network."""
    path, url = data_dir / name, f"{URL}/{name}"
    if not path.exists():
        tell(f"downloading {url}")
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                content = response.read()
        except (OSError, HTTPException) as error:
            remedy = f"{download_remedy(error)} You can also save the file as {path}."
            raise UserError(f"could not download {url}: {error}. {remedy}") from None
        if hashlib.sha256(content).hexdigest() != SHA256[name]:
            raise UserError(f"{url} arrived with the wrong checksum and was not kept. Try again.")
        with atomic(path) as partial:
            partial.write_bytes(content)
    # A copy that gained a BOM, CRLF or blank lines on its way here is still the same data.
    lines = [line for line in read_text(path).split("\n") if line.strip()]
    if hashlib.sha256("\n".join([*lines, ""]).encode()).hexdigest() != SHA256[name]:
        raise UserError(f"{path} has the wrong checksum. Delete it to have it downloaded again.")
    return lines


def _authors_rows(root: Path, folder: str, split: str) -> Iterator[tuple[str, list[str], str]]:
    """For each line, yield its place, the question with what follows it, and the answer."""
    name = f"{folder}/RD_Oracle/{split}"
    sources, targets = fetch_lines(root, f"{name}.source"), fetch_lines(root, f"{name}.target")
    for number, (source, target) in enumerate(zip(sources, targets, strict=True), 1):
        parts = [part.strip() for part in source.split("</s></s>")]
        yield f"{root}/{name}.source, line {number}", parts, target.strip()


def read_2wiki(root: Path, split: str) -> list[Example]:
    examples, parse = [], Template().parse
    for origin, (question, *facts), answer in _authors_rows(root, "dataset_2wiki_0.1", split):
        triples = tuple(filter(None, (parse(fact, WIKI_RELATIONS) for fact in facts)))
        examples.append(Example(question, tuple(facts), answer, triples, origin=origin))
    return examples


def read_r4c(root: Path, split: str) -> list[Example]:
    return [
        Example(question, tuple(facts), answer, origin=origin)
        for origin, (question, *facts), answer in _authors_rows(root, "dataset_r4c", split)
    ]


def read_lot(root: Path, split: str) -> list[Example]:
    chains = fetch_lines(root, f"dataset_lot/IP_single/{split}.target")
    rows = zip(_authors_rows(root, "dataset_lot", split), chains, strict=True)
    return [
        Example(question, tuple(chain.strip().split(JOINER)), answer, (), hypernym, origin)
        for (origin, (question, hypernym, _), answer), chain in rows
    ]


def _authors_clozes(root: Path, folder: str) -> Clozes:
    sources = fetch_lines(root, f"{folder}/KE/train.source")
    clozes: Clozes = {}
    for source, fact in zip(sources, fetch_lines(root, f"{folder}/KE/train.target"), strict=True):
        before, _, after = source.strip().partition("<mask>")
        clozes.setdefault(fact.strip(), []).append(Cloze(before.rstrip(), after))
    return clozes


def r4c_clozes(root: Path, dataset: Dataset, whole: bool) -> Clozes:
    clozes = _authors_clozes(root, "dataset_r4c")
    return {fact: clozes[fact] for fact in dataset.clozes}


def lot_clozes(root: Path, dataset: Dataset, whole: bool) -> Clozes:
    """LoT's knowledge is grouped by subject and relation. A slice takes its chains' subjects."""
    facts = [fact.split() for fact in dataset.clozes]
    openings = {" ".join(words[:i]) for words in facts for i in range(len(words))}
    # A group's first cloze masks the relation, so the subject is what stands before the mask.
    groups = _authors_clozes(root, "dataset_lot")
    return {fact: forms for fact, forms in groups.items() if whole or forms[0].before in openings}


def with_items(dataset: Dataset) -> Dataset:
    """From LoT's list "A bird has a wing, tail.", also teach "A bird has a wing." and so on."""
    items = {
        f"{no_objects.before} {item}.": [Cloze(no_relation.before, f" {item}.")]
        for no_relation, no_objects in dataset.clozes.values()
        for item in no_relation.after.strip(" .").split(", ")
    }
    return replace(dataset, clozes=dataset.clozes | items)


def _converted(path: Path, records: list[Any], row_of: Callable[[Any], Record]) -> list[Record]:
    """Convert each (place, record). Those that give no facts are dropped and counted."""
    rows = []
    for origin, record in records:
        try:
            row = row_of(record)
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
            raise UserError(f"{origin} is not in the published format: {cause}") from None
        if row["facts"]:
            parse_example(origin, row)  # This refuses now what training would refuse later.
            rows.append(row)
    if dropped := len(records) - len(rows):
        tell(f"{path}: dropped {dropped} of {len(records)} rows that have no chain of facts")
    return rows


def wiki_rows(path: Path) -> list[Record]:
    def row_of(record: Record) -> Record:
        facts = record["evidences"]
        if facts and isinstance(facts, str):  # The Hugging Face hub exports it so.
            facts = json.loads(facts, parse_int=str, parse_float=str)
        return {"question": record["question"], "facts": facts, "answer": record["answer"]}

    records = read_rows(path, "question", "evidences", "answer")
    if not (rows := _converted(path, records, row_of)) and records:
        raise UserError(
            f"{path} has no evidence. 2Wiki's official test file has none, so the paper "
            "splits the dev file in two: pass that file as --dev."
        )
    return rows


def hotpot_questions(paths: list[Path]) -> dict[str, Record]:
    """Keep only each question and its answer, by ID, as HotpotQA's paragraphs are large."""
    questions = {}
    for path in paths:
        for origin, record in read_rows(path, "question", "answer"):
            if (own := record.get("_id", record.get("id"))) is None:
                raise UserError(f'{origin} is not in the format of HotpotQA: it has no "_id"')
            questions[str(own)] = {key: record[key] for key in ("question", "answer")}
    return questions


def r4c_rows(path: Path, hotpot: dict[str, Record]) -> list[Record]:
    """Take the first of each question's three derivations, as sentences."""
    if not isinstance(derivations := read_json(path), dict):
        raise UserError(f"{path} is not one object with a key for each question, as R4C is")
    if lacking := derivations.keys() - hotpot.keys():
        raise UserError(f"{path}, question {min(lacking)} is in none of the --hotpot files")

    def row_of(key: str) -> Record:
        facts = [" ".join(triple).strip() for _, _, triple in (derivations[key] or [[]])[0]]
        return hotpot[key] | {"facts": facts}

    return _converted(path, [(f"{path}, question {key}", key) for key in derivations], row_of)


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
    rule, fact = (record["metadata"].get(key) for key in ("implicit_rule", "property"))
    if not rule or not fact:
        return {"facts": []}
    if fact["predicate"] not in LOT_WORDING:
        raise ValueError(f"the predicate {fact['predicate']} is unknown")
    if record["answer"] not in (False, True, "0", "1", "0.0", "1.0"):
        raise ValueError(f"the answer is {record['answer']}, not 0 or 1")
    verb = LOT_WORDING[fact["predicate"]][fact["validity"] == "never true"]
    return {
        "question": record["phrase"],
        "facts": [rule["subject"], f"A {fact['subject']} {verb} {fact['object']}."],
        "answer": "yes" if float(record["answer"]) else "no",
        "lot_hypernym": rule["object"],
    }


def lot_rows(path: Path) -> list[Record]:
    return _converted(path, read_rows(path, "phrase", "metadata", "answer"), _lot_row)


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
