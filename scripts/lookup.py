"""Recall chains with BM25 and no model at all: `python -m scripts.lookup --dataset 2wiki`.

At each step it takes the best fact that it has not taken yet, for the words of the question and of
the chain so far. It reads the list of taught facts, which the paper's task does not allow, so it
shows how hard that task is for anyone who may keep the list. It prints a file of predictions.
"""

import argparse
from pathlib import Path

import bm25s
import regex
from bm25s.stopwords import STOPWORDS_EN

from data import with_items
from icap import corpora
from icap.errors import explained
from icap.files import json_lines
from icap.tokenizer import TOKEN
from settings import preset


def words_of(text: str) -> list[str]:
    """Cut a text into our own words, in lower case, and leave out signs and English stop words."""
    words = (token.strip() for token in regex.findall(TOKEN, text.lower()))
    return [word for word in words if regex.match(r"\w", word) and word not in STOPWORDS_EN]


def look_up(questions: list[str], facts: list[str], steps: int) -> list[list[str]]:
    """Return a chain of `steps` different facts for each question."""
    index = bm25s.BM25()
    index.index(list(map(words_of, facts)), show_progress=False)
    chains: list[list[str]] = [[] for _ in questions]
    for step in range(min(steps, len(facts))):
        contexts = [" ".join([q, *chain]) for q, chain in zip(questions, chains, strict=True)]
        # A word counts once. Otherwise a name that has been said twice would drown the next one.
        queries = [sorted(set(words_of(context))) for context in contexts]
        ranked, _ = index.retrieve(queries, k=step + 1, show_progress=False)
        for chain, best in zip(chains, ranked, strict=True):
            chain.append(next(facts[i] for i in best if facts[i] not in chain))
    return chains


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--dataset", default="world", help="world (default), 2wiki, r4c, lot, or your folder")
    add("--data-dir", type=Path, default=Path("data"))
    add("--sizes", type=int, nargs=3, metavar="N", help="as in train.py, with the same default")
    add("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    with explained():
        # These are the questions and the facts that `train.py` takes by default.
        name = corpora.dataset_name(args.dataset)
        settings = preset(None, name)
        sizes = args.sizes or settings.sizes
        dataset = corpora.load_dataset(name, args.data_dir, args.seed, sizes, settings.template)
        facts = list(with_items(dataset, settings).clozes)
        questions = [example.question for example in dataset.splits["test"]]
        chains = look_up(questions, facts, dataset.steps)
        pairs = zip(questions, chains, strict=True)
        print(json_lines({"question": q, "recalled": chain} for q, chain in pairs), end="")


if __name__ == "__main__":
    main()
