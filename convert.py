"""Make a folder for `--dataset` from a table of triples, or 2Wiki, R4C or LoT as published."""

import argparse
import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from corpora import parse_example
from errors import UserError, explained, tell, warn_if_given
from files import read_json, read_records, read_rows, write_records
from triples import dataset_rows, read_triples

Row = dict[str, Any]


@contextmanager
def _expecting(kind: str, origin: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise UserError(f"{origin}: not in the format of {kind}: {cause}") from None


def _records(path: Path) -> list[tuple[str, Row]]:
    return read_rows(path, parse_int=int)


def _checked(origin: str, row: Row) -> Row:
    """Refuse now what training would refuse later, so that the message names the original."""
    parse_example(origin, json.loads(json.dumps(row), parse_int=str, parse_float=str))
    return row


def wiki_rows(path: Path) -> list[Row]:
    rows, records = [], _records(path)
    for origin, record in records:
        with _expecting("2Wiki", origin):
            question, facts = record["question"], record.get("evidences")
            if facts and isinstance(facts, str):  # The Hugging Face hub exports it so.
                facts = json.loads(facts, parse_float=str)
            if not facts:
                continue
            row = {"question": question, "facts": facts, "answer": record["answer"]}
        rows.append(_checked(origin, row))
    if records and not rows:
        raise UserError(
            f"{path} has no evidence. 2Wiki's official test file has none, so the paper "
            "splits the dev file in two: pass that file as --dev."
        )
    _tell_dropped(path, len(rows), len(records), "have no evidence")
    return rows


def _tell_dropped(path: Path, kept: int, total: int, cause: str) -> None:
    if kept < total:
        tell(f"{path}: dropped {total - kept} of {total} rows that {cause}")


def r4c_rows(path: Path, hotpot: dict[str, Row]) -> list[Row]:
    """Take the first of each question's three derivations, as sentences."""
    rows = []
    with _expecting("R4C", str(path)):
        derivations = read_json(path).items()
    for key, versions in derivations:
        origin = f"{path}, question {key}"
        if key not in hotpot:
            raise UserError(f"{origin} is in none of the --hotpot files")
        with _expecting("R4C", origin):
            facts = [" ".join(triple).strip() for _, _, triple in (versions or [[]])[0]]
        rows += [_checked(origin, hotpot[key] | {"facts": facts})] if facts else []
    _tell_dropped(path, len(rows), len(derivations), "have no derivation")
    return rows


def hotpot_questions(paths: list[Path]) -> dict[str, Row]:
    questions = {}
    for path in paths:
        for origin, record in _records(path):
            with _expecting("HotpotQA", origin):
                own = record["_id" if "_id" in record else "id"]
                questions[own] = {key: record[key] for key in ("question", "answer")}
    return questions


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


def _lot_answer(value: object) -> str:
    if value not in (0, 1, "0", "1", "0.0", "1.0"):
        raise ValueError(f"the answer is {value!r}, not 0 or 1")
    return "yes" if value in (1, "1", "1.0") else "no"


def lot_rows(path: Path) -> list[Row]:
    """Convert LoT's records. The first fact is only its subject, until `merge_hypernyms` runs."""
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
                "answer": _lot_answer(record["answer"]),
                "lot_hypernym": rule["object"],
            }
        rows.append(_checked(origin, row))
    _tell_dropped(path, len(rows), len(records), "lack the rule or the property")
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
    add("format", type=str.lower, choices=["triples", "2wiki", "r4c", "lot"])
    add("table", type=Path, nargs="?", metavar="FILE", help="for triples: a CSV or TSV file")
    shape = parser.add_mutually_exclusive_group().add_argument
    shape("--columns", nargs=3, metavar=("S", "R", "O"), help="by heading, or by number from 1")
    shape("--wide", nargs="?", const="", metavar="KEY", help="each line is a thing, named in KEY")
    add("--hops", type=int, choices=range(1, 7), default=3, help="the longest chain (default: 3)")
    add("--out", type=Path, required=True, help="the folder to write")
    for split in ("train", "valid", "test"):
        add(f"--{split}", type=Path, metavar="FILE", help=f"becomes {split}.jsonl")
    add("--dev", type=Path, metavar="FILE", help="halved at random into valid and test")
    add("--hotpot", type=Path, nargs="+", metavar="FILE", help="HotpotQA's files, for r4c")
    add("--train-share", type=float, default=1.0, help="how much of --train to keep")
    add("--seed", type=int, default=0)
    return parser


def convert(args: argparse.Namespace) -> dict[str, list[Row]]:
    if args.format == "triples":
        columns, wide = getattr(args, "columns", None) or (), getattr(args, "wide", None)
        return dataset_rows(read_triples(args.table, columns, wide), args.hops, args.seed)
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


def _samples(records: list[Row]) -> str:
    """Show three questions with their facts, so that a table that was misread is noticed."""
    by_length = {len(record["facts"]): record for record in reversed(records)}
    shown = [by_length[length] for length in sorted(by_length)][:3]
    shown += [record for record in records[:6] if record not in shown][: 3 - len(shown)]
    lines = ["Check that these read as you meant:"]
    for record in shown:
        lines += [f"  {record['question']}", *(f"    {fact.text}" for fact in record["facts"])]
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    if (
        args.format == "triples" and args.wide and not args.table
    ):  # In `triples --wide FILE`, the file was taken for KEY.
        args.table, args.wide = Path(args.wide), ""
    has_splits = bool(args.train or args.valid or args.test or args.dev)
    if args.format == "triples" and (has_splits or not args.table):
        parser.error("triples takes one FILE, and makes the splits itself")
    if args.format != "triples" and (args.table or not has_splits):
        parser.error("give at least one of --train, --valid, --test and --dev")
    if args.dev and (args.valid or args.test):
        parser.error("--dev takes the place of --valid and --test")
    if bool(args.hotpot) != (args.format == "r4c"):
        parser.error("r4c, and only r4c, needs --hotpot for its questions and answers")
    if not 0 < args.train_share <= 1:
        parser.error("--train-share must be above 0 and at most 1")
    if args.columns and len({column.lower() for column in args.columns}) < 3:
        parser.error("--columns needs three different columns")
    if not args.table:
        warn_if_given(parser, args, "it is for triples", "hops", "columns", "wide")
    if not args.train:
        warn_if_given(parser, args, "there is no --train", "train-share")
    if not (args.table or args.dev or args.train_share < 1):
        warn_if_given(parser, args, "nothing is drawn at random", "seed")
    with explained():
        splits = convert(args)
        outputs = {args.out / f"{name}.jsonl": rows for name, rows in splits.items()}
        for path, rows in outputs.items():
            # A file that already holds just this is from an attempt that was cut short.
            if path.exists() and [r for _, r in read_records(path)] != json.loads(json.dumps(rows)):
                raise UserError(f"{path} exists. Delete it, or choose another --out.")
            if not rows:
                raise UserError(f"no rows are left for {path}")
        for path, rows in outputs.items():
            write_records(path, rows)
        if args.table:
            tell(_samples(splits["train"]))
        print("\n".join(f"{path}: {len(rows)} questions" for path, rows in outputs.items()))


if __name__ == "__main__":
    main()
