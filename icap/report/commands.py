"""What each of `evaluate.py`'s flags does with saved runs."""

import argparse
import json
import re
from pathlib import Path

from icap import devices
from icap.errors import explained, printable
from icap.files import read_lines, write_json
from icap.report import (
    averaging,
    compare,
    comparison_page,
    failures,
    probing,
    results,
    run_page,
    sharing,
    without_run,
)
from icap.report.pooling import Group, Scored
from icap.report.reasoner import Reasoner
from icap.report.scoring import Output
from icap.report.sides import sides_of
from icap.runs import source
from icap.runs.folder import Run
from icap.runs.job import Job
from icap.runs.values import flag

# A command has to fit one of these lines. "RUN …" is any number of runs, and "RUN RUN …" several.
_DATA = "--dataset [--split] [--seed] [--sizes] [--template]"
_FORMS = f"""RUN … [--against] [--by-hops] [--json]
RUN --report [--row] [--by-hops]
RUN --errors [--row] [--json]
RUN --probe [--row] [--by-hops] [--json]
RUN --ask [--row] [--only-taught] [--json]
RUN --ask-file [--row] [--only-taught] [--json]
RUN RUN … --compare [--by-hops] [--json]
RUN RUN … --compare --report [--row] [--by-hops]
--predictions {_DATA} [--by-hops] [--json]
--predictions {_DATA} --report [--by-hops]
--predictions {_DATA} --errors [--json]
--overlap {_DATA} [--json]""".splitlines()
_ALWAYS_ALLOWED = ("runs", "device", "dtype", "data_dir")


def summarise(job: Job, as_json: bool) -> None:
    """Save a run's results, and print them after one of its chains."""
    run = job.run
    if run.machine.rank == 0:
        group = Group([Scored(run)])
        result = results.results(group)
        if not (run.path / "results.json").exists():  # Any new work has deleted it.
            write_json(run.path / "results.json", result)
        table = results.worked_example(group.runs[0]) + results.table(group, result)
        print(json.dumps(result) if as_json else printable(table))


def open_on_device(path: str | Path, device: str | None, dtype: str | None) -> Run:
    run = Run.open(path)
    run.warn_if_edited()
    device = devices.device_for(run.settings.preset, device)
    run.machine = devices.Machine.on(device, dtype or devices.dtype_for(device, run.dtypes))
    return run


def carry_out(parser: argparse.ArgumentParser, argv: list[str] | None) -> None:
    with explained(out_of_memory="Close other programs, or choose a --device with more memory."):
        args = parser.parse_args(argv)
        _require_a_form(parser, args)
        source.require_fresh()
        if args.report:
            sharing.require_free(args.report)
            _report(args).write(args.report)
            text = f"Wrote {args.report}"
        elif args.ask is not None or args.ask_file:
            questions = read_lines(args.ask_file) if args.ask_file else {"--ask": args.ask}
            run = open_on_device(args.runs[0], args.device, args.dtype)
            text = Reasoner(run, args.row, args.only_taught).reply_to(questions, args.json)
        else:
            output = _output(args)
            text = (
                json.dumps(output.json) if args.json else "\n\n".join(filter(None, output.blocks))
            )
        print(printable(text))


def _output(args: argparse.Namespace) -> Output:
    if args.overlap:
        return without_run.overlap(args)
    if args.predictions:
        file = without_run.PredictionsFile(args)
        return file.errors() if args.errors else file.output(args.by_hops)
    if args.compare:  # A comparison lists the edited files itself, so it needs no warning.
        return compare.output(sides_of([Scored(Run.open(p)) for p in args.runs]), args.by_hops)
    if args.probe:
        run = open_on_device(args.runs[0], args.device, args.dtype)
        return probing.report(run, args.row, args.by_hops)
    group = averaging.group_of([Scored(open_on_device(path, "cpu", None)) for path in args.runs])
    if args.errors:
        row = results.showcase(group.run, args.row, list(group.scores))
        return failures.output(failures.of_run(group.runs[0], row)[1], group.cautions)
    return averaging.averaged(group, args.against, args.by_hops)


def _report(args: argparse.Namespace) -> sharing.Report:
    if args.predictions:
        return without_run.PredictionsFile(args).report(args.by_hops)
    if args.compare:
        sides = sides_of([Scored(Run.open(path)) for path in args.runs])
        return comparison_page.report(sides, args.row, args.by_hops)
    run = open_on_device(args.runs[0], args.device, args.dtype)
    return run_page.report(Group([Scored(run)]), args.row, args.by_hops)


def _require_a_form(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Refuse flags that do not go together, and show the forms that come nearest to them."""
    names = [name for name in vars(args) if name not in _ALWAYS_ALLOWED]
    given = {f"--{flag(name)}" for name in names if vars(args)[name] != parser.get_default(name)}
    shared = {}
    for form in _FORMS:
        allowed = set(re.findall(r"--[\w-]+", form))
        needed = set(re.findall(r"(?<!\[)--[\w-]+", form))
        fewest = form.count("RUN")
        has_runs = len(args.runs) >= fewest if "…" in form else len(args.runs) == fewest
        if has_runs and needed <= given <= allowed:
            return
        shared[form] = len(given & allowed)
    nearest = [form for form in _FORMS if shared[form] == max(shared.values())]
    parser.error("\n  ".join(["the arguments must fit one of these forms:", *nearest]))
