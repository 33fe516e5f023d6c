"""Turn 2Wiki, R4C or LoT, as their authors publish them, into a folder for `--dataset DIR`."""

import argparse
import json
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from corpora import parse_example
from errors import UserError, explained
from files import parse_json, read_json, read_records, read_text, write_records

Row = dict[str, Any]


@contextmanager
def _expecting(kind: str, origin: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise UserError(f"{origin}: not in the format of {kind}: {cause}") from None


def _records(path: Path) -> list[tuple[str, Row]]:
    """Of a JSON list or of JSON Lines."""
    text = read_text(path)
    if not text.lstrip().startswith("["):
        return list(read_records(path))
    return [(f"{path}, record {i}", record) for i, record in enumerate(parse_json(text, path), 1)]


def _checked(origin: str, row: Row) -> Row:
    """Refuse now, naming the original's record, what training would refuse later."""
    parse_example(origin, json.loads(json.dumps(row), parse_int=str, parse_float=str))
    return row


def wiki_rows(path: Path) -> list[Row]:
    rows = []
    for origin, record in _records(path):
        with _expecting("2Wiki", origin):
            question = record["question"]
            if not record.get("evidences"):
                raise UserError(
                    f"{origin} has no evidence. 2Wiki's official test file has none, so the paper "
                    "splits the dev file in two: pass that file as --dev."
                )
            row = {"question": question, "facts": record["evidences"], "answer": record["answer"]}
        rows.append(_checked(origin, row))
    return rows


def r4c_rows(path: Path, hotpot: dict[str, Row]) -> list[Row]:
    """The first of each question's three derivations, as sentences."""
    rows = []
    with _expecting("R4C", str(path)):
        derivations = read_json(path).items()
    for key, versions in derivations:
        origin = f"{path}, question {key}"
        if key not in hotpot:
            raise UserError(f"{origin} is in none of the --hotpot files")
        with _expecting("R4C", origin):
            facts = [" ".join(triple).strip() for _, _, triple in versions[0]]
        rows.append(_checked(origin, hotpot[key] | {"facts": facts}))
    return rows


def hotpot_questions(paths: list[Path]) -> dict[str, Row]:
    questions = {}
    for path in paths:
        for origin, record in _records(path):
            with _expecting("HotpotQA", origin):
                questions[record["_id"]] = {key: record[key] for key in ("question", "answer")}
    return questions


# How LoT words a property: when it is true, and when it is not.
LOT_WORDING = {
    "/r/IsA": ("is a", "is not a"),
    "hypernym": ("is a", "is not a"),
    "meronym": ("has a", "does not have a"),
    "/r/PartOf": ("is part of", "is not part of"),
    "/r/CapableOf": ("is capable of", "is not capable of"),
    "/r/Desires": ("desires", "does not desire"),
    "/r/Antonym": ("is not a", "is a"),
}


def lot_rows(path: Path) -> list[Row]:
    """The first fact is left as the subject alone, for `merge_hypernyms`."""
    rows, records = [], _records(path)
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
                "answer": ("no", "yes")[record["answer"]],
                "lot_hypernym": rule["object"],
            }
        rows.append(_checked(origin, row))
    dropped = f"dropped {len(records) - len(rows)} of {len(records)} rows"
    print(f"{path}: {dropped} that lack the rule or the property", file=sys.stderr)
    return rows


def merge_hypernyms(rows: list[Row]) -> None:
    """Step 1 cannot know which hypernym step 2 will need, so the first fact lists them all."""
    hypernyms: dict[str, set[str]] = {}
    for row in rows:
        hypernyms.setdefault(row["facts"][0], set()).add(row["lot_hypernym"])
    for row in rows:
        subject = row["facts"][0]
        row["facts"][0] = f"A {subject} is a {', '.join(sorted(hypernyms[subject]))}."


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("format", choices=["2wiki", "r4c", "lot"])
    add("--out", type=Path, required=True, help="the folder to write")
    for split in ("train", "valid", "test"):
        add(f"--{split}", type=Path, metavar="FILE", help=f"becomes {split}.jsonl")
    add("--dev", type=Path, metavar="FILE", help="halved at random into valid and test")
    add("--hotpot", type=Path, nargs="+", metavar="FILE", help="HotpotQA's files, for r4c")
    add("--train-share", type=float, default=1.0, help="of --train; the paper keeps 0.1 of 2Wiki")
    add("--seed", type=int, default=0)
    return parser


def convert(args: argparse.Namespace) -> dict[str, list[Row]]:
    hotpot = hotpot_questions(args.hotpot or [])
    read = {"2wiki": wiki_rows, "r4c": lambda path: r4c_rows(path, hotpot), "lot": lot_rows}
    paths = {name: getattr(args, name) for name in ("train", "valid", "test", "dev")}
    splits = {name: read[args.format](path) for name, path in paths.items() if path}
    if args.format == "lot":
        merge_hypernyms([row for rows in splits.values() for row in rows])

    def divide(rows: list[Row], share: float) -> tuple[list[Row], list[Row]]:
        chosen = set(random.Random(args.seed).sample(range(len(rows)), round(share * len(rows))))
        others = [row for i, row in enumerate(rows) if i not in chosen]
        return [rows[i] for i in sorted(chosen)], others

    if "train" in splits:
        splits["train"], _ = divide(splits["train"], args.train_share)
    if "dev" in splits:
        splits["valid"], splits["test"] = divide(splits.pop("dev"), 0.5)
    return splits


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    if not (args.train or args.valid or args.test or args.dev):
        parser.error("give at least one of --train, --valid, --test and --dev")
    if args.dev and (args.valid or args.test):
        parser.error("--dev takes the place of --valid and --test")
    if bool(args.hotpot) != (args.format == "r4c"):
        parser.error("r4c, and only r4c, needs --hotpot for its questions and answers")
    if not 0 < args.train_share <= 1:
        parser.error("--train-share must be above 0 and at most 1")
    with explained():
        outputs = {args.out / f"{name}.jsonl": rows for name, rows in convert(args).items()}
        for path, rows in outputs.items():
            if path.exists():
                raise UserError(f"{path} exists. Delete it, or choose another --out.")
            if not rows:
                raise UserError(f"no rows are left for {path}")
        for path, rows in outputs.items():
            write_records(path, rows)
            print(f"{path}: {len(rows)} questions")


if __name__ == "__main__":
    main()
