"""Make a folder for `--dataset` from a table of triples, or 2Wiki, R4C or LoT as published."""

import argparse
from collections import Counter
from pathlib import Path

from icap.errors import UserError, explained
from icap.files import json_lines, read_text, write
from icap.tools.published import published_splits
from icap.tools.tables import read_triples
from icap.tools.triples import dataset_rows


@explained()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("format", type=str.lower, choices=["triples", "2wiki", "r4c", "lot"])
    add("table", type=Path, nargs="?", metavar="FILE", help="for triples: a CSV or TSV file")
    shape = parser.add_mutually_exclusive_group().add_argument
    shape("--columns", nargs=3, metavar=("S", "R", "O"), help="by heading, or by number from 1")
    shape("--wide", nargs="?", const="", metavar="KEY", help="each line is a thing, named in KEY")
    add("--separator", metavar="CHAR", help="what stands between the cells; tab for a tab")
    add("--hops", type=int, choices=range(1, 7), help="the longest chain (default: 3)")
    add("--out", type=Path, required=True, help="the folder to write")
    for split in ("train", "valid", "test"):
        add(f"--{split}", type=Path, metavar="FILE", help=f"becomes {split}.jsonl")
    add("--dev", type=Path, metavar="FILE", help="halved at random into valid and test")
    add("--hotpot", type=Path, nargs="+", default=[], metavar="FILE", help="the questions, for r4c")
    add("--train-share", type=float, default=1.0, help="how much of --train to keep")
    add("--seed", type=int, default=0)
    args = parser.parse_intermixed_args(argv)

    is_table = args.format == "triples"
    paths = {name: vars(args)[name] for name in ("train", "valid", "test", "dev")}
    paths = {name: path for name, path in paths.items() if path}
    if is_table and args.wide and not args.table:  # In `--wide FILE`, the file was taken for KEY.
        args.table = Path(args.wide)
        args.wide = ""
    if is_table and (paths or not args.table):
        parser.error("triples takes one FILE, and makes the splits itself")
    if not is_table and (args.table or not paths):
        parser.error("give at least one of --train, --valid, --test and --dev")
    if not is_table and (args.columns or args.wide is not None or args.separator or args.hops):
        parser.error("--columns, --wide, --separator and --hops are for triples")
    if args.dev and (args.valid or args.test):
        parser.error("--dev takes the place of --valid and --test")
    if bool(args.hotpot) != (args.format == "r4c"):
        parser.error("r4c, and only r4c, needs --hotpot for its questions and answers")
    if not 0 < args.train_share <= 1 or (args.train_share < 1 and not args.train):
        parser.error("--train-share needs --train, and must be above 0 and at most 1")
    if is_table:
        facts = read_triples(args.table, args.columns or (), args.wide, args.separator)
        splits = dataset_rows(facts, args.hops or 3, args.seed)
    else:
        splits = published_splits(args.format, paths, args.hotpot, args.train_share, args.seed)

    outputs = {args.out / f"{name}.jsonl": rows for name, rows in splits.items()}
    for path, rows in outputs.items():
        # A file that already holds just this is from an attempt that was cut short.
        if path.exists() and read_text(path) != json_lines(rows):
            raise UserError(f"{path} exists. Delete it, or choose another --out.")
        if not rows:
            raise UserError(f"no rows are left for {path}")
    for path, rows in outputs.items():
        write(path, json_lines(rows))
    for path, rows in outputs.items():
        hops = dict(sorted(Counter(len(row["facts"]) for row in rows).items()))
        print(f"{path}: {len(rows)} questions, by their number of hops {hops}")


if __name__ == "__main__":
    main()
