"""The authors' own splits of the paper's three datasets. They are fetched on first use."""

import hashlib
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path

from data import Cloze, Clozes, Dataset, Example, Template
from icap.errors import UserError, tell
from icap.files import atomic, read_text
from icap.hub import download_remedy
from icap.single_pass import JOINER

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


def fetch_lines(data_dir: Path, name: str) -> list[str]:
    """Return the lines of one file. A file that is already there is used without the network."""
    path = data_dir / name
    url = f"{URL}/{name}"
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
    sources = fetch_lines(root, f"{name}.source")
    targets = fetch_lines(root, f"{name}.target")
    for number, (source, target) in enumerate(zip(sources, targets, strict=True), 1):
        parts = [part.strip() for part in source.split("</s></s>")]
        yield f"{root}/{name}.source, line {number}", parts, target.strip()


def read_2wiki(root: Path, split: str) -> list[Example]:
    examples = []
    parse = Template().parse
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
