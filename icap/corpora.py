"""Where datasets come from: the built-in world, the paper's three, or a folder of JSON Lines."""

import ast
import hashlib
import random
import re
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from http.client import HTTPException
from itertools import product
from pathlib import Path
from unicodedata import normalize

import data
from data import JOINER, SPLITS, Cloze, Clozes, Dataset, Example, Prediction, Template, Triple
from icap.errors import UserError, tell, warn
from icap.files import Record, clean_text, read_lines, read_records, tidy, write
from settings import AUTHORS_TEMPLATE, MOST_STEPS


def load_dataset(
    name: str | Path,
    data_dir: str | Path = "data",
    seed: int = 0,
    sizes: Sequence[int] = (0, 0, 0),
    template: str = AUTHORS_TEMPLATE,
) -> Dataset:
    """Load "world", "2wiki", "r4c", "lot" or a folder. `sizes` slices the three splits."""
    name = dataset_name(str(name))
    wording = Template(template)
    splits = {}
    for split in SPLITS:
        examples = load_split(name, split, data_dir, seed, sizes)
        splits[split] = [example.reworded(Template(), wording) for example in examples]
    dataset = Dataset.of(splits, wording)
    for example in dataset.examples:
        if bool(example.hypernym) != bool(splits["train"][0].hypernym):
            raise UserError(f"{example.origin}: either every row has lot_hypernym or none has")
    train, valid = ([example.question for example in splits[split]] for split in SPLITS[:2])
    troubles = flaws("test", splits["test"], train + valid) + flaws("valid", splits["valid"], train)
    for trouble in troubles if name in CORPORA else troubles + twins(dataset.names):
        warn(trouble)
    if name not in CORPORA:
        return dataset
    corpus = CORPORA[name]
    clozes = corpus.clozes(Path(data_dir), dataset.clozes, any(sizes))
    return replace(dataset, clozes=clozes, steps=corpus.steps, has_lists=name == "lot")


def dataset_name(name: str) -> str:
    """A built-in dataset may be named in any letter case, unless a folder has that name."""
    is_built_in = name.lower() in ("world", *CORPORA) and not any(Path(name).glob("*.[jJ]*"))
    return name.lower() if is_built_in else name


def load_split(
    name: str, split: str, data_dir: str | Path, seed: int, sizes: Sequence[int] = (0, 0, 0)
) -> list[Example]:
    """Read a split in the authors' wording, and take a seeded slice of it."""
    if name == "world":
        examples = build_world(seed)[split]
    elif name in CORPORA:
        examples = CORPORA[name].read(Path(data_dir), split)
    else:
        examples = read_split(Path(name), split)
    return data.sample(examples, sizes[SPLITS.index(split)], f"{seed} {split}")


# The built-in world. Every object is drawn at random, so no fact can be guessed from another. Names
# reuse the same 48 words, so a model that has learnt to copy some names can copy all of them.

FIRST = """Acorn Bramble Cinder Dapple Ember Fennel Gorse Heron Inky Juniper Kestrel Lichen
Mallow Nettle Otter Pebble Quince Russet Sorrel Thistle Umber Velvet Wicker Yarrow"""
SECOND = """Applewhistle Bogglewick Crumblemoor Dozeley Elderpuff Fiddlefen Glimmerdale Hushwater
Inchmallow Jumbleby Kettlebrook Lanternfall Mumblemere Nibblenook Oddhollow Puddlegate Quillmarsh
Rumblewood Snugharrow Tumbledown Underbough Vapourvale Wobbleton Yawnford"""
HELD_OUT = 0.3
SIZES = {"train": 3000, "valid": 200, "test": 400}
Walk = tuple[Triple, ...]  # Each fact's object is the next fact's subject.


def build_world(seed: int) -> data.Splits:
    """Training chains use none of the held-out facts; valid and test chains use only those."""
    rng = random.Random(seed)
    names = [" ".join(words) for words in product(FIRST.split(), SECOND.split())]
    rng.shuffle(names)
    people, films, cities = names[:300], names[300:500], names[-30:]
    facts = []
    for person in people:
        father, spouse = rng.sample([other for other in people if other != person], 2)
        facts.append(Triple(person, "father", father))
        facts.append(Triple(person, "spouse", spouse))
        facts.append(Triple(person, "place of birth", rng.choice(cities)))
    for film in films:
        facts.append(Triple(film, "director", rng.choice(people)))
        facts.append(Triple(film, "composer", rng.choice(people)))
    rng.shuffle(facts)
    cut = round(HELD_OUT * len(facts))
    held_out, seen = (walks(some, 3, rng, most=100_000) for some in (facts[:cut], facts[cut:]))
    chains = {"train": seen, "valid": held_out, "test": held_out[SIZES["valid"] :]}
    return {split: list(map(_world_example, chains[split][: SIZES[split]])) for split in chains}


def walks(facts: list[Triple], hops: int, rng: random.Random, most: int) -> list[Walk]:
    """Return shuffled chains of 1 to `hops` different facts, at most `most` of each length."""
    leaving: dict[str, list[Triple]] = {}
    for fact in facts:
        leaving.setdefault(fact.subject, []).append(fact)
    longest: list[Walk] = [(fact,) for fact in facts]
    chains = longest.copy() if len(facts) <= most else rng.sample(longest, most)
    for _ in range(hops - 1):
        ways = [(walk, leaving[walk[-1].object]) for walk in longest if walk[-1].object in leaving]
        if sum(len(onward) for _, onward in ways) > most:  # We cannot list all, so we draw some.
            ways = [(walk, [rng.choice(onward)]) for walk, onward in rng.choices(ways, k=most)]
        steps = ((*walk, fact) for walk, onward in ways for fact in onward if fact not in walk)
        longest = list(dict.fromkeys(steps))
        chains += longest
    return rng.sample(chains, len(chains))


def describe(chain: Walk) -> str:
    """Say where a walk ends, as in "the father of the director of Red 2"."""
    return "".join(f"the {fact.relation} of " for fact in reversed(chain)) + chain[0].subject


def _world_example(chain: Walk) -> Example:
    question = f"Who is {describe(chain)}?"
    if chain[-1].relation == "place of birth":
        question = f"Where was {describe(chain[:-1]) if chain[1:] else chain[0].subject} born?"
    facts = tuple(map(Template().text, chain))
    return Example(question, facts, chain[-1].object, chain, origin="the built-in world")


# The authors' own splits of the paper's three datasets. They are fetched on first use.

COMMIT = "26f0fbfc5eebe99524d8d773a17533eb1ee57b8d"
URL = f"https://raw.githubusercontent.com/sunlab-osu/IterPrompt/{COMMIT}"
_SUMS = read_lines(Path(__file__).with_name("SHA256SUMS")).values()
SHA256 = {name: checksum for checksum, name in map(str.split, _SUMS)}
WIKI_RELATIONS = (
    "director, producer, composer, performer, editor, presenter, creator, publisher, "
    "manufacturer, father, mother, spouse, child, sibling, country, country of citizenship, "
    "country of origin, date of birth, date of death, place of birth, place of death, "
    "place of burial, place of detention, cause of death, publication date, inception, "
    "educated at, employer, occupation, award received, founded by, has part, student of, "
    "doctoral advisor"
).split(", ")


def fetch_lines(data_dir: Path, name: str) -> list[str]:
    """Return the lines of one file. A file that is already there is used without the network."""
    path = data_dir / name
    if not path.exists():
        tell(f"downloading {URL}/{name}")
        try:
            with urllib.request.urlopen(f"{URL}/{name}", timeout=60) as response:
                write(path, response.read())
        except (OSError, HTTPException) as error:
            raise UserError(f"could not download that: {error}. Save it as {path}.") from None
    # A copy that gained a BOM, CRLF or blank lines on its way here is still the same data.
    lines = read_lines(path).values()
    if hashlib.sha256("\n".join([*lines, ""]).encode()).hexdigest() != SHA256[name]:
        raise UserError(f"{path} has the wrong checksum. Delete it to have it downloaded again.")
    return [line.strip() for line in lines]


def _authors_lines(root: Path, name: str) -> Iterator[tuple[str, str]]:
    return zip(
        fetch_lines(root, f"{name}.source"), fetch_lines(root, f"{name}.target"), strict=True
    )


def _authors_examples(root: Path, folder: str, split: str) -> Iterator[Example]:
    name = f"{folder}/RD_Oracle/{split}"
    for number, (source, answer) in enumerate(_authors_lines(root, name), 1):
        question, *facts = (part.strip() for part in source.split("</s></s>"))
        yield Example(question, tuple(facts), answer, origin=f"{root}/{name}.source, line {number}")


def _authors_clozes(root: Path, folder: str) -> Clozes:
    clozes: Clozes = {}
    for source, fact in _authors_lines(root, f"{folder}/KE/train"):
        before, _, after = source.partition("<mask>")
        clozes.setdefault(fact, []).append(Cloze(before.rstrip(), after))
    return clozes


def read_2wiki(root: Path, split: str) -> list[Example]:
    parse = Template().parse
    examples = []
    for example in _authors_examples(root, "dataset_2wiki_0.1", split):
        triples = filter(None, (parse(fact, WIKI_RELATIONS) for fact in example.facts))
        examples.append(replace(example, triples=tuple(triples)))
    return examples


def read_r4c(root: Path, split: str) -> list[Example]:
    return list(_authors_examples(root, "dataset_r4c", split))


def read_lot(root: Path, split: str) -> list[Example]:
    chains = fetch_lines(root, f"dataset_lot/IP_single/{split}.target")
    rows = zip(_authors_examples(root, "dataset_lot", split), chains, strict=True)
    return [replace(e, facts=tuple(chain.split(JOINER)), hypernym=e.facts[0]) for e, chain in rows]


def r4c_clozes(root: Path, usual: Clozes, is_slice: bool) -> Clozes:
    clozes = _authors_clozes(root, "dataset_r4c")
    return {fact: clozes[fact] for fact in usual}


def lot_clozes(root: Path, usual: Clozes, is_slice: bool) -> Clozes:
    """LoT's knowledge is grouped by subject and relation. A slice takes its chains' subjects."""
    openings = {" ".join(words[:i]) for words in map(str.split, usual) for i in range(len(words))}
    # A group's first cloze masks the relation, so the subject is what stands before the mask.
    groups = _authors_clozes(root, "dataset_lot").items()
    return {fact: forms for fact, forms in groups if not is_slice or forms[0].before in openings}


@dataclass(frozen=True)
class Corpus:
    read: Callable[[Path, str], list[Example]]  # It words triples by the default `Template()`.
    steps: int
    clozes: Callable[[Path, Clozes, bool], Clozes] = lambda root, usual, is_slice: usual


CORPORA = {
    "2wiki": Corpus(read_2wiki, steps=4),
    "r4c": Corpus(read_r4c, steps=4, clozes=r4c_clozes),
    "lot": Corpus(read_lot, steps=2, clozes=lot_clozes),
}


# A user's own JSON Lines: the files of a dataset's folder, and files of predictions.

_FILE_NAMES = {"train": "train(ing)?", "valid": "valid|validation|val|dev", "test": "test"}
_YES_OR_NO = {"true": "yes", "false": "no"}


def read_split(folder: Path, split: str) -> list[Example]:
    """Read SPLIT.jsonl, or else the one file with another usual name, such as dev.json."""
    if not folder.is_dir():
        raise UserError(f"the dataset {folder} is not world, {', '.join(CORPORA)} or a folder")
    pattern = rf"({_FILE_NAMES[split]})\.jsonl?"
    others = [path for path in folder.iterdir() if re.fullmatch(pattern, path.name.lower())]
    paths = list(folder.glob(f"{split}.jsonl")) or sorted(others)
    if not paths:
        raise UserError(f"{folder / split}.jsonl is missing. A dataset has train, valid and test.")
    if len(paths) > 1:
        raise UserError(f"{paths[0]} and {paths[1]} could both be the {split} split. Keep one.")
    records = read_records(paths[0], "question", "facts", "answer")
    if not records:
        raise UserError(f"{paths[0]} is empty. A split needs at least one question.")
    return [parse_example(record, place) for place, record in records.items()]


def parse_example(record: Record, place: str = "the example") -> Example:
    """Make an example from one line of a dataset. `place` names the line in a message."""
    question = clean_text(record["question"], "the question", place)
    chain = _unpacked(record["facts"])
    if not isinstance(chain, list | tuple) or not 0 < len(chain) <= MOST_STEPS:
        raise UserError(f'{place}: "facts" must be a list of 1 to {MOST_STEPS} facts')
    facts = []
    triples = []
    for i, fact in enumerate(map(_unpacked, chain), 1):
        if isinstance(fact, str):
            facts.append(clean_text(fact, f"fact {i}", place))
        elif isinstance(fact, list | tuple) and len(fact) == 3:
            named = zip(fact, Triple._fields, strict=True)
            triples.append(
                Triple(*(clean_text(x, f"the {r} of fact {i}", place) for x, r in named))
            )
            facts.append(Template().text(triples[-1]))
        else:
            raise UserError(f"{place}: fact {i} is neither text nor [subject, relation, object]")
    # A triple's subject or object stands in the question or in the answer, but a sentence does not.
    asked = f"{question} {record['answer']}".lower()
    if len(facts) == 3 and not triples and any(end.lower() in asked for end in facts[::2]):
        warn(f'{place} has three sentences. If "facts" is one triple, add inner brackets.')
    if len(set(facts)) < len(facts):
        warn(f"{place} lists a fact twice. It is recalled only once.")
    hypernym = ""
    if "lot_hypernym" in record:
        hypernym = clean_text(record["lot_hypernym"], "lot_hypernym", place)
        if len(facts) != 2:
            raise UserError(f"{place}: a line with lot_hypernym needs exactly two facts")

    # An answer that a fact gives, such as the film "True" or the range "[0, 1]", stays as it is.
    given = record["answer"]
    if not any(str(given) in fact for fact in facts):
        given = _unpacked(given)
    objects = [triple.object for triple in triples]
    answers = (given or [""]) if isinstance(given, list) else [given]
    answers = [a if a in objects else _YES_OR_NO.get(str(a).strip().lower(), a) for a in answers]
    answer, *aliases = dict.fromkeys(clean_text(text, "the answer", place) for text in answers)
    return Example(question, tuple(facts), answer, tuple(triples), hypernym, place, tuple(aliases))


def _unpacked(value: object) -> object:
    """A list that went through a CSV file comes back as text, such as "[('Al', 'age', 3)]"."""
    item = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+(?:\.\d+)?(?![\d.])"""
    inner = rf"[\[({{]\s*(?:(?:{item})[\s,]*)+[\])}}]"  # NumPy writes no commas.
    outer = rf"\s*[\[({{]\s*((?:(?:{item}|{inner})[\s,]*)+)[\])}}]\s*"
    match = re.fullmatch(outer, value) if isinstance(value, str) else None
    with suppress(SyntaxError, ValueError):
        texts = re.findall(f"{inner}|{item}", match[1]) if match else []
        return [ast.literal_eval(x) if x[0] in "'\"" else _unpacked(x) for x in texts] or value
    return value


def read_predictions(path: Path, examples: list[Example]) -> list[Prediction]:
    """Read a file of predictions, and check that it has these questions in this order."""
    records = read_records(path, "question", "recalled")
    remedy = "If its run had --sizes or --seed, give those here too."
    if len(records) != len(examples):
        raise UserError(f"{path} has {len(records)} lines for {len(examples)} questions. {remedy}")
    answered = any("answer" in record for record in records.values())
    for (place, record), example in zip(records.items(), examples, strict=True):
        if tidy(str(record["question"])) != tidy(example.question):
            raise UserError(f"{place}: the split's question is {example.question!r}. {remedy}")
        recalled = record["recalled"]
        if not isinstance(recalled, list) or not all(isinstance(fact, str) for fact in recalled):
            raise UserError(f'{place}: "recalled" must be a list of sentences')
        if not isinstance(record.get("stopped", False), bool):
            raise UserError(f'{place}: "stopped" must be true or false')
        if answered:
            if not isinstance(record.get("answer"), str | bool):
                raise UserError(f'{place}: "answer" must be text, on every line or on none')
            answer = str(record["answer"])
            is_choice = example.answer in ("yes", "no")
            record["answer"] = (
                _YES_OR_NO.get(answer.strip().lower(), answer) if is_choice else answer
            )
    return list(records.values())


# What is amiss in a dataset that can still be used.

_PLAIN_MARKS = str.maketrans("‘’ʼ′´“”„″‐‑‒–—−", "'" * 5 + '"' * 4 + "-" * 6)
_AS_LATIN = str.maketrans(
    "АВЕКМНОРСТХаеіорсухΑΒΕΖΗΙΚΜΝΟΡΤΥΧο", "ABEKMHOPCTXaeiopcyxABEZHIKMNOPTYXo"
)


def look(text: str) -> str:
    """Return a key that is equal for spellings that look the same, as do O’Connor and O'Connor."""
    if text.isascii():
        return text
    # NFKC undoes ligatures and full-width forms. A superscript stays, because 10² is not 102.
    text = re.sub("[^²³¹⁰-₟]+", lambda run: normalize("NFKC", run[0]), text.translate(_PLAIN_MARKS))
    # A name that is all Cyrillic or Greek is meant to be so.
    return text.translate(_AS_LATIN) if re.search("[A-Za-z]", text) else text


def twins(names: Iterable[str]) -> list[str]:
    """Say if some names look the same but are spelt differently, and show the first two."""
    first: dict[str, str] = {}
    pairs = [(first[look(n)], n) for n in names if first.setdefault(look(n), n) != n]
    return [
        f"Names that look the same stay apart ({len(pairs)} in all). The first are {one} and "
        f"{other}, which differ in {ascii(''.join(sorted({*one} ^ {*other})))}."
        for one, other in pairs[:1]
    ]


def flaws(split: str, examples: list[Example], learnt_on: Iterable[str]) -> list[str]:
    """Say what distorts the scores of a split. `learnt_on` holds the earlier splits' questions."""

    def plain(text: str) -> str:
        return look(text).casefold().strip(" ?.!。")

    known = set(map(plain, learnt_on))
    answers: dict[str, set[str]] = {}  # those of each question, where it first stands
    leaked, repeated, contradicted = [], [], []
    for example in examples:
        question = plain(example.question)
        golds = set(map(plain, (example.answer, *example.aliases)))
        place = Path(example.origin).name  # The folders stay out, as a report may be shared.
        if question in known:
            leaked.append(place)
        if question in answers:
            repeated.append(place)
        if answers.setdefault(question, golds).isdisjoint(golds):
            contradicted.append(place)
    earlier = "training or valid" if split == "test" else "training"
    troubles = {
        f"also stand in {earlier}, which flatters the scores": leaked,
        "repeat an earlier one, so they weigh more and the intervals are too narrow": repeated,
        "repeat an earlier one with a different answer, so one of the two must fail": contradicted,
    }
    return [
        f"Some {split} questions {trouble} ({len(places)} in all; the first: {places[0]})."
        for trouble, places in troubles.items()
        if places
    ]
