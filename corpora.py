"""Where datasets come from: the built-in world, the paper's three, or a user's folder."""

import random
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from _support.text import clean_text as clean_text
from _support.text import tidy as tidy
from data import (
    JOINER,
    SPLITS,
    Cloze,
    Clozes,
    Dataset,
    Example,
    Splits,
    Triple,
    clozes_of,
    parse_triple,
)
from download import fetch_lines
from errors import UserError, warn
from files import read_rows
from metrics import Prediction
from world import build_world

MOST_STEPS = 512  # No model here could read a chain of more facts.
_FILE_NAMES = {"train": "train(ing)?", "valid": "valid|validation|val|dev", "test": "test"}
WIKI_RELATIONS = (
    "director, producer, composer, performer, editor, presenter, creator, publisher, "
    "manufacturer, father, mother, spouse, child, sibling, country, country of citizenship, "
    "country of origin, date of birth, date of death, place of birth, place of death, "
    "place of burial, place of detention, cause of death, publication date, inception, "
    "educated at, employer, occupation, award received, founded by, has part, student of, "
    "doctoral advisor"
).split(", ")


def _authors_rows(root: Path, folder: str, split: str) -> Iterator[tuple[str, list[str], str]]:
    """For each line, yield its place, the question with what follows it, and the answer."""
    name = f"{folder}/RD_Oracle/{split}"
    sources, targets = fetch_lines(root, f"{name}.source"), fetch_lines(root, f"{name}.target")
    for number, (source, target) in enumerate(zip(sources, targets, strict=True), 1):
        parts = [part.strip() for part in source.split("</s></s>")]
        yield f"{root}/{name}.source, line {number}", parts, target.strip()


def _wiki(root: Path, split: str) -> list[Example]:
    examples = []
    for origin, (question, *facts), answer in _authors_rows(root, "dataset_2wiki_0.1", split):
        triples = tuple(filter(None, (parse_triple(fact, WIKI_RELATIONS) for fact in facts)))
        examples.append(Example(question, tuple(facts), answer, triples, origin=origin))
    return examples


def _r4c(root: Path, split: str) -> list[Example]:
    return [
        Example(question, tuple(facts), answer, origin=origin)
        for origin, (question, *facts), answer in _authors_rows(root, "dataset_r4c", split)
    ]


def _lot(root: Path, split: str) -> list[Example]:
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


def _r4c_clozes(root: Path, splits: Splits) -> Clozes:
    clozes = _authors_clozes(root, "dataset_r4c")
    return {fact: clozes[fact] for fact in clozes_of(splits)}


def _lot_clozes(root: Path, splits: Splits) -> Clozes:
    """LoT's knowledge is grouped by subject and relation. Take the subjects that chains mention."""
    facts = [fact.split() for fact in clozes_of(splits)]
    openings = {" ".join(words[:i]) for words in facts for i in range(len(words))}
    # A group's first cloze masks the relation, so the subject is what stands before the mask.
    groups = _authors_clozes(root, "dataset_lot")
    return {fact: forms for fact, forms in groups.items() if forms[0].before in openings}


@dataclass(frozen=True)
class Corpus:
    read: Callable[[Path, str], list[Example]]
    steps: int
    clozes: Callable[[Path, Splits], Clozes] = lambda root, splits: clozes_of(splits)


CORPORA = {
    "2wiki": Corpus(_wiki, steps=4),
    "r4c": Corpus(_r4c, steps=4, clozes=_r4c_clozes),
    "lot": Corpus(_lot, steps=2, clozes=_lot_clozes),
}


def parse_example(origin: str, record: dict[str, Any]) -> Example:
    for key in ("question", "facts", "answer"):
        if key not in record:
            raise UserError(f'{origin}: the key "{key}" is missing')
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
            facts.append(triples[-1].text)
        else:
            raise UserError(
                f"{origin}: fact {i} is neither a sentence nor a triple [subject, relation, object]"
            )
    hypernym = text(record["lot_hypernym"], "lot_hypernym") if "lot_hypernym" in record else ""
    if hypernym and len(facts) != 2:
        raise UserError(f"{origin}: a line with lot_hypernym needs exactly two facts")
    question, given = text(record["question"], "the question"), record["answer"]
    listed = given or [""] if isinstance(given, list) else [given]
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
        raise UserError(
            f"{path} is missing. A dataset has train.jsonl, valid.jsonl and test.jsonl."
        )
    examples = [parse_example(*row) for row in read_rows(path)]
    if not examples:
        raise UserError(f"{path}, line 1: the split is empty. It needs at least one question.")
    _warn_of(
        list(filter(_looks_flat, examples)),
        'a line is read as three sentences. If "facts" is one triple, add inner brackets: [[…]]',
    )
    return examples


def _warn_of(examples: list[Example], trouble: str) -> None:
    if examples:
        warn(f"{trouble} ({len(examples)} in all; the first: {examples[0].origin})")


def _split_path(folder: Path, split: str) -> Path:
    """Find SPLIT.jsonl, or else the one file with another usual name, such as dev.json."""
    usual, pattern = folder / f"{split}.jsonl", rf"({_FILE_NAMES[split]})\.jsonl?"
    found = sorted(p for p in folder.iterdir() if re.fullmatch(pattern, p.name.lower()))
    if usual.exists() or not found:
        return usual
    if len(found) > 1:
        raise UserError(f"{found[0]} and {found[1]} could both be the {split} split. Keep one.")
    return found[0]


def built_in(name: str) -> str | None:
    """Return the built-in dataset of this name, in any letter case, or None for a folder."""
    known = ("world", *CORPORA)
    if name in known or (name.lower() in known and not any(Path(name).glob("*.[jJ]*"))):
        return name if name in known else name.lower()
    return None


def load_split(name: str | Path, split: str, data_dir: str | Path, seed: int) -> list[Example]:
    name, data_dir = built_in(str(name)) or str(name), Path(data_dir)
    if name == "world":
        return build_world(seed)[split]
    if name in CORPORA:
        return CORPORA[name].read(data_dir, split)
    if not Path(name).is_dir():
        raise UserError(f"the dataset {name} is not world, {', '.join(CORPORA)} or a folder")
    return read_examples(_split_path(Path(name), split))


def take(splits: Splits, sizes: Sequence[int], seed: int) -> Splits:
    """Take a seeded random slice of each split, in the split's order. Size 0 takes all of it."""
    sliced = {}
    for name, size in zip(SPLITS, sizes, strict=True):
        order = list(range(len(splits[name])))
        random.Random(f"{seed} {name}").shuffle(order)
        sliced[name] = [splits[name][i] for i in sorted(order[: size or None])]
    return sliced


def _extra_questions(pool: list[Example], dataset: Dataset, seed: int) -> list[Example]:
    """List the questions that are not in the dataset and share no fact with valid or test.

    They are ordered so that any first few have the valid split's mix of kinds. That matters because
    2Wiki's training split has few choices between names, and a reader needs thousands.
    """

    def kind(example: Example) -> tuple[bool, bool]:
        return bool(example.citation), example.answer in ("yes", "no")

    def turn(example: Example) -> float:
        drawn[own := kind(example)] += 1
        return drawn[own] / (wanted[own] + 1)

    wanted, drawn = Counter(map(kind, dataset.splits["valid"])), Counter[tuple[bool, bool]]()
    asked, relations = {example.question for example in dataset.examples}, set(dataset.relations)
    held_out = {fact for s in SPLITS[1:] for example in dataset.splits[s] for fact in example.facts}
    usable = [
        example
        for example in random.Random(f"{seed} extra").sample(pool, len(pool))
        if example.question not in asked
        and held_out.isdisjoint(example.facts)
        and relations.issuperset(triple.relation for triple in example.triples)
    ]
    return sorted(usable, key=turn)


def load_dataset(
    name: str | Path,
    data_dir: str | Path = Path("data"),
    seed: int = 0,
    sizes: Sequence[int] = (0, 0, 0),
    extra: int = 0,
) -> Dataset:
    """Load "world", "2wiki", "r4c", "lot" or a folder. `sizes` slices the three splits."""
    name, data_dir = built_in(str(name)) or str(name), Path(data_dir)
    whole = {split: load_split(name, split, data_dir, seed) for split in SPLITS}
    splits = take(whole, sizes, seed)
    asked = {example.question.lower() for example in splits["train"]}
    seen = [example for example in splits["test"] if example.question.lower() in asked]
    _warn_of(seen, "test questions also stand in training, which flatters the scores")
    if name in CORPORA:
        dataset = Dataset(splits, CORPORA[name].clozes(data_dir, splits), CORPORA[name].steps)
    else:
        dataset = Dataset(splits, clozes_of(splits), max(len(e.facts) for e in splits["train"]))
    for example in dataset.examples:
        if bool(example.hypernym) != bool(splits["train"][0].hypernym):
            raise UserError(f"{example.origin}: either every row has lot_hypernym or none has")
    usable = _extra_questions(whole["train"], dataset, seed) if extra else []
    if len(usable) < extra:
        raise UserError(
            f"--extra-questions {extra} is too many: {len(usable)} training questions lie outside "
            "the slice (--sizes) and share no fact with its valid and test questions"
        )
    return replace(dataset, extra=usable[:extra])


def read_predictions(path: Path, examples: list[Example]) -> list[Prediction]:
    """Read a file of predictions, and check that it has these questions in this order."""
    records = read_rows(path)
    if len(records) != len(examples):
        raise UserError(f"{path} has {len(records)} predictions for {len(examples)} questions")
    for (origin, record), example in zip(records, examples, strict=True):
        recalled = record.get("recalled")
        if tidy(str(record.get("question"))) != tidy(example.question):
            raise UserError(f"{origin}: the split's question at this place is {example.question!r}")
        if not isinstance(recalled, list) or not all(isinstance(fact, str) for fact in recalled):
            raise UserError(f'{origin}: "recalled" must be a list of sentences')
        if not isinstance(record.get("answer", ""), str):
            raise UserError(f'{origin}: "answer" must be text or a number')
        if ("answer" in record) != ("answer" in records[0][1]):
            raise UserError(f'{origin}: either every line has an "answer" or none has')
    return [record for _, record in records]
