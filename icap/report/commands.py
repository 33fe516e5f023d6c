"""What each of `evaluate.py`'s flags does with saved runs."""

import argparse
import json
from pathlib import Path

from icap import devices
from icap.errors import explained, printable
from icap.files import read_lines, write_json
from icap.report import (
    averaging,
    compare,
    comparison_page,
    failures,
    results,
    run_page,
    sharing,
    without_run,
)
from icap.report.reasoner import Reasoner
from icap.report.results import scored
from icap.report.sides import sides_of
from icap.runs import source
from icap.runs.folder import Run
from icap.runs.job import Job


def summarise(job: Job, as_json: bool) -> None:
    """Save a run's results, and print them after one of its chains."""
    run = job.run
    if run.machine.rank == 0:
        scored_run = scored(run)
        result = results.results(scored_run)
        if not (run.path / "results.json").exists():  # Any new work has deleted it.
            write_json(run.path / "results.json", result)
        table = results.worked_example(scored_run) + results.table(result)
        print(json.dumps(result) if as_json else printable(table))


def open_on_device(path: str | Path, device: str | None, dtype: str | None) -> Run:
    run = Run.open(path)
    run.warn_if_edited()
    device = devices.device_for(run.settings.preset, device)
    run.machine = devices.Machine.on(device, dtype or devices.dtype_for(device, run.dtypes))
    return run


def carry_out(args: argparse.Namespace) -> None:
    with explained(out_of_memory="Close other programs, or choose a --device with more memory."):
        source.require_fresh()
        print(printable(_write_report(args) if args.report else _text(args)))


def _text(args: argparse.Namespace) -> str:
    if args.overlap:
        return without_run.overlap(args)
    if args.predictions:
        return without_run.score_file(args)
    if args.ask is not None or args.ask_file:
        questions = read_lines(args.ask_file) if args.ask_file else {"--ask": args.ask}
        run = open_on_device(args.runs[0], args.device, args.dtype)
        return Reasoner(run, args.row, args.only_taught).reply_to(questions, args.json)
    if args.compare:  # A comparison lists the edited files itself, so it needs no warning.
        sides = sides_of([scored(Run.open(path)) for path in args.runs])
        return compare.as_json(sides) if args.json else compare.as_text(sides)

    runs = [scored(open_on_device(path, "cpu", None)) for path in args.runs]
    if args.errors:
        run = runs[0].run
        row = results.showcase(run, args.row)
        counts = failures.counts(failures.of_run(runs[0], row), len(run.gold), run.known())
        return failures.report({"row": row} | counts, args.json)
    return averaging.averaged(runs, args.against, args.json)


def _write_report(args: argparse.Namespace) -> str:
    sharing.require_suffix(args.report)
    if args.compare:
        sides = sides_of([scored(Run.open(path)) for path in args.runs])
        report = comparison_page.report(sides, args.row)
    else:
        run = open_on_device(args.runs[0], args.device, args.dtype)
        report = run_page.report(scored(run), args.row)
    report.write(args.report)
    return f"Wrote {args.report}"


def clash_of(args: argparse.Namespace) -> str:
    """Say what is wrong with flags that do not go together. The result is empty if they do."""
    on_data = bool(args.predictions or args.overlap)
    asks = args.ask is not None or args.ask_file
    if on_data == bool(args.runs) or on_data != bool(args.dataset):
        return "give either run folders, or --dataset with --predictions or --overlap"
    if args.runs and (args.split != "test" or args.seed or any(args.sizes) or args.template):
        return "a run is scored on its own test split, so it takes no flag about the data"
    if args.compare and (len(args.runs) < 2 or asks or args.against):
        return "--compare takes two or more run folders, and --json or --report"
    if args.errors and (asks or args.compare or args.report or args.against or args.overlap):
        return "--errors takes one run folder or --predictions. A run's --report shows them too."
    if (asks or args.errors or (args.report and not args.compare)) and len(args.runs) > 1:
        return "--ask, --ask-file, --errors and, without --compare, --report take one run folder"
    if args.report and args.json:
        return "--report takes no --json"
    if args.only_taught and not asks:
        return (
            "--only-taught goes with --ask or --ask-file. For rows of scores, give it to train.py."
        )
    if args.row and not (args.runs and (asks or args.errors or args.report)):
        return "--row goes with a run folder, and --ask, --ask-file, --errors or --report"
    return ""
