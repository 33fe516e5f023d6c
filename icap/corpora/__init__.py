"""Where datasets come from: the built-in world, the paper's three, or a user's folder."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from data import SPLITS, Clozes, Dataset, Example, Template, clozes_of
from icap.corpora import papers
from icap.corpora.flaws import flaws, twins
from icap.corpora.records import TODAY, Reading, read_examples, split_path
from icap.corpora.world import build_world
from icap.errors import UserError, warn
from icap.lists import sample
from settings import AUTHORS_TEMPLATE


@dataclass(frozen=True)
class Corpus:
    read: Callable[[Path, str], list[Example]]  # It words triples by the default `Template()`.
    steps: int
    # This replaces the usual clozes. It is told whether the dataset is whole, or a slice.
    clozes: Callable[[Path, Dataset, bool], Clozes] | None = None


CORPORA = {
    "2wiki": Corpus(papers.read_2wiki, steps=4),
    "r4c": Corpus(papers.read_r4c, steps=4, clozes=papers.r4c_clozes),
    "lot": Corpus(papers.read_lot, steps=2, clozes=papers.lot_clozes),
}


def built_in(name: str) -> str | None:
    """Return the built-in dataset of this name, in any letter case, or None for a folder."""
    known = ("world", *CORPORA)
    if name in known or (name.lower() in known and not any(Path(name).glob("*.[jJ]*"))):
        return name if name in known else name.lower()
    return None


def load_split(
    name: str | Path, split: str, data_dir: str | Path, seed: int, reading: Reading = TODAY
) -> list[Example]:
    name = built_in(str(name)) or str(name)
    if name == "world":
        return build_world(seed)[split]
    if name in CORPORA:
        return CORPORA[name].read(Path(data_dir), split)
    if not Path(name).is_dir():
        raise UserError(f"the dataset {name} is not world, {', '.join(CORPORA)} or a folder")
    return read_examples(split_path(Path(name), split), reading)


def take(examples: list[Example], split: str, sizes: Sequence[int], seed: int) -> list[Example]:
    """Take a seeded random slice of a split, in the split's order. Size 0 takes all of it."""
    return sample(examples, sizes[SPLITS.index(split)], f"{seed} {split}")


def _extra_questions(pool: list[Example], dataset: Dataset, seed: int) -> list[Example]:
    """List the questions that are not in the dataset and share no fact with valid or test.

    They are ordered so that any first few have the valid split's mix of kinds. That matters because
    2Wiki's training split has few choices between names, and a reader needs thousands.
    """

    from icap.extras.citing import citation_of  # This loads torch, which convert.py does without.

    def kind(example: Example) -> tuple[bool, bool]:
        return bool(citation_of(example)), example.answer in ("yes", "no")

    def turn(example: Example) -> float:
        its_kind = kind(example)
        drawn[its_kind] += 1
        return drawn[its_kind] / (wanted[its_kind] + 1)

    wanted = Counter(map(kind, dataset.splits["valid"]))
    drawn: Counter[tuple[bool, bool]] = Counter()
    asked = {example.question for example in dataset.examples}
    relations = set(dataset.relations)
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
    template: str = AUTHORS_TEMPLATE,
    reading: Reading = TODAY,
) -> Dataset:
    """Load "world", "2wiki", "r4c", "lot" or a folder. `sizes` slices the three splits."""
    name = built_in(str(name)) or str(name)
    wording = Template(template)
    whole = {}
    for split in SPLITS:
        examples = load_split(name, split, data_dir, seed, reading)
        whole[split] = [example.reworded(Template(), wording) for example in examples]
    splits = {split: take(whole[split], split, sizes, seed) for split in SPLITS}
    corpus = CORPORA.get(name)
    steps = corpus.steps if corpus else max(len(example.facts) for example in splits["train"])
    dataset = Dataset(splits, clozes_of(splits, wording), steps, wording)
    if corpus and corpus.clozes:
        clozes = corpus.clozes(Path(data_dir), dataset, splits == whole)
        dataset = replace(dataset, clozes=clozes, has_lists=name == "lot")
    train, valid = ([example.question for example in splits[split]] for split in SPLITS[:2])
    troubles = flaws("test", splits["test"], train + valid) + flaws("valid", splits["valid"], train)
    for trouble in troubles if corpus else troubles + twins(dataset.examples):
        warn(trouble)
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
