"""`python evaluate.py`: score saved runs, compare them, ask one a question, or write a report."""

import argparse
from functools import partial
from pathlib import Path

import devices
from commands._asking import dtype_for, reasoner_for
from compare import compared, scored
from corpora import CORPORA, built_in
from data import SPLITS
from errors import explained, printable, warn, warn_if_given
from files import read_lines, write_text
from flags import add_device_flags, number
from report import report, sweep
from results import on_dataset
from runs import Run


def main(argv: list[str] | None = None) -> None:
    args = parse_evaluate_flags(argv)
    with explained(out_of_memory="Close other programs, or choose a --device with more memory."):
        print(printable(_on_runs(args) if args.runs else on_dataset(args)))


def _on_runs(args: argparse.Namespace) -> str:
    runs, asks = [Run.open(path) for path in args.runs], args.ask is not None or args.ask_file
    runs_a_model = asks or (args.report and not args.compare)
    device = devices.device_for(runs[0].settings.preset, args.device) if runs_a_model else "cpu"
    with devices.start(device, args.dtype or dtype_for(runs[0], device)) as machine:
        for run in runs:
            run.machine = machine
            if not args.compare:  # A comparison lists the edited files itself.
                run.warn_if_source_changed()
        if asks:
            return _replies(runs[0], args)
        if args.report:
            page = sweep(runs, args.row) if args.compare else report(runs[0], args.row)
            write_text(args.report, page)
            return f"Wrote {args.report}"
        return compared(runs, args.json) if args.compare else scored(runs, args.against, args.json)


def _replies(run: Run, args: argparse.Namespace) -> str:
    questions = read_lines(args.ask_file) if args.ask_file else {"--ask": args.ask}
    replies = reasoner_for(run, args.row, args.reask).ask_all(questions)
    if not args.json:
        return "\n\n".join(map(str, replies))
    if unknown := dict.fromkeys(word for reply in replies for word in reply.unknown):
        warn(f"outside this run's vocabulary, read as <unk>: {', '.join(unknown)}")
    return "\n".join(reply.as_json() for reply in replies)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Score a run, ask it a question, or score a file of predictions.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "runs", nargs="*", type=Path, metavar="RUN", help="one run, or several to average"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--ask", metavar="QUESTION", help="recall a chain and answer")
    add("--ask-file", type=Path, metavar="FILE", help="do that for each line of a file")
    add("--report", type=Path, metavar="FILE.html", help="write one self-contained page")
    add("--against", metavar="ROW", help="also subtract this row from every other")
    add("--predictions", type=Path, metavar="FILE", help="score this file; needs --dataset")
    add("--overlap", action="store_true", help="count the facts that test shares with training")
    parser.add_argument("--compare", action="store_true", help="subtract the first run from others")
    add = parser.add_argument_group("with --ask, --ask-file or --report").add_argument
    add("--row", help="the row of the table to show (default: icap-stopper, if the run has it)")
    add("--reask", action="store_true", help="let the PLM fill in each fact's object again")
    add = parser.add_argument_group("with --predictions or --overlap").add_argument
    add("--dataset", help="world, 2wiki, r4c, lot, or your folder")
    add("--split", type=str.lower, choices=SPLITS, default="test", help="default: test")
    add("--data-dir", type=Path, default=Path("data"), help="the paper's data (default: data)")
    add("--seed", type=int, default=0, help="the seed of the built-in world and of the slice")
    add("--sizes", type=number(int, 0), nargs=3, metavar="N", help="the slice, as in train.py")
    add_device_flags(parser)
    return parser


def parse_evaluate_flags(argv: list[str] | None) -> argparse.Namespace:
    parser = _parser()
    args = parser.parse_args(argv)
    on_data, asks = args.predictions or args.overlap, args.ask is not None or args.ask_file
    if on_data and (args.runs or not args.dataset):
        parser.error("--predictions and --overlap take --dataset and no run folder")
    if not on_data and (not args.runs or args.dataset):
        parser.error("give a run folder, or --dataset with --predictions or --overlap")
    if args.compare and (len(args.runs) < 2 or asks or args.against):
        parser.error("--compare takes two or more run folders, and --json or --report")
    if (asks or (args.report and not args.compare)) and len(args.runs) > 1:
        parser.error("--ask, --ask-file and, without --compare, --report take one run folder")
    if args.report and args.json:
        parser.error("--report takes no --json")
    if (args.reask and not asks) or (args.row and not (asks or args.report)):
        parser.error("--reask goes with --ask or --ask-file, and --row with those or --report")

    idle = partial(warn_if_given, parser, args)
    if args.runs:
        idle("a run is scored on its own test split", "split", "seed", "sizes", "data-dir")
    elif (name := built_in(args.dataset)) != "world" and not args.sizes:
        idle("it draws the built-in world, and the slice of --sizes", "seed")
    if not args.runs and name not in CORPORA:
        idle(f"it is for {', '.join(CORPORA)}", "data-dir")
    if args.overlap:
        idle("--overlap covers valid and test", "split")
    if not (asks or (args.report and not args.compare)):
        idle("scoring runs no model", "device", "dtype")
    return args
