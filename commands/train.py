"""`python train.py`: check the flags and the data, make a plan, and save each stage's work."""

import argparse
import json
from functools import partial

import devices
import evaluate
import metrics
import train
from checkpoints import Journal
from commands._asking import check_reask, reader_for
from commands._estimate import estimate_plan
from commands._plan import Plan, plan_command
from corpora import load_dataset
from cost import require_disk
from data import Dataset
from errors import explained, printable, warn
from files import write_json
from flags import data_flags, methods_for, parse_flags
from prepare import Draft, locked, refuse_other_files
from prompter import FineTuning
from results import results, table, worked_example
from rows import KINDS, Row
from runs import Run
from settings import Settings
from weights import save_bart


def main(argv: list[str] | None = None) -> None:
    with explained():
        settings, args = parse_flags(argv)
    interrupted = "Interrupted. Run the same command again to go on from the last checkpoint."
    with explained(interrupted, _memory_advice(settings, args)):
        _run(settings, args)


def _run(settings: Settings, args: argparse.Namespace) -> None:
    speed = ("micro_batch", "compile", "checkpoint_seconds", "saving_share")
    with devices.start(args.device, args.dtype, **{k: getattr(args, k) for k in speed}) as machine:
        with machine.writer_first():  # Only one process downloads the data.
            slicing = settings.seed, settings.sizes, settings.extra_questions
            dataset = load_dataset(args.dataset, args.data_dir, *slicing)
        args.method = methods_for(dataset, args)
        if args.reask:
            check_reask(dataset.relations)

        def make_plan() -> tuple[Draft, Plan]:
            draft = Draft.of(
                args.out, settings, dataset, args.method, machine, args.base, data_flags(args)
            )
            return draft, plan_command(draft.run, dataset, args, draft.loan)

        if args.estimate:
            refuse_other_files(args.out)
            print(estimate_plan(*make_plan(), args.json))
            return
        with locked(args.out, machine):
            with machine.writer_first():
                draft, plan = make_plan()
                run = draft.save()
                require_disk(run, plan.trainings)
            carry_out(plan, run, dataset)
            if machine.is_writer:
                _show(run, args)


def carry_out(plan: Plan, run: Run, dataset: Dataset) -> None:
    """Take the four stages in order. Each one saves its work, so the same command can resume."""
    if plan.enhances:
        _enhance(run, dataset)
    if plan.probes:
        probe_knowledge(run, dataset)
    for name in plan.methods:
        _prompt(run, dataset, name)
    for row, splits in plan.recalls.items():
        _recall(run, dataset, Row.parse(row), splits)
    for row in plan.answers:
        _read(run, dataset, row, trains=Row.parse(row).reader in plan.readers)


def _enhance(run: Run, dataset: Dataset) -> None:
    parts = train.enhance_plm(run.start_of("enhance"), dataset, run.machine, Journal(run))
    run.finish("enhance", FineTuning(parts), partial(save_bart, parts.plm, run.path / "plm"))


def probe_knowledge(run: Run, dataset: Dataset) -> None:
    """Record which facts the enhanced PLM knows, and warn if it knows few."""
    if known := evaluate.knowledge(dataset, run.scope(), run.machine):
        run.write(partial(write_json, run.path / "knowledge.json", known))
        if (share := metrics.percent([*known.values()])) < 50 and not run.settings.control:
            warn(
                f"the PLM knows only {share:.1f}% of the facts, so there is little to recall. "
                "Enhance it for longer or, if it is another run's, use that run's data and --seed."
            )


def _prompt(run: Run, dataset: Dataset, name: str) -> None:
    method = train.train_method(name, run.start_of(name), dataset, run.machine, Journal(run))
    run.finish(name, method)


def _recall(run: Run, dataset: Dataset, row: Row, splits: list[str]) -> None:
    """Recall and save a row's chains. The method is given the questions and nothing else."""
    method, scope = run.load(row.training), run.scope()
    run.tell(f"{row}: recalling")
    for split in splits:
        questions = [example.question for example in dataset.splits[split]]
        chains = evaluate.recall_chains(method, questions, scope, row.kind, run.machine)
        for other in row.variants(run.settings):
            if cut := KINDS[other.kind].cut:
                run.save_predictions(str(other), split, questions, map(cut, chains))
        run.save_predictions(str(row), split, questions, chains)


def _read(run: Run, dataset: Dataset, row: str, trains: bool) -> None:
    """Train a row's reader if it needs one, and answer the test questions."""
    test, name = dataset.splits["test"], Row.parse(row).reader
    questions, recalled = [e.question for e in test], run.chains(row, "test", test)
    if trains:
        chains = {s: run.chains(row, s, dataset.splits[s]) for s in ("train", "valid")}
        reader = train.train_reader(
            row, run.start_of(name), dataset, chains, run.machine, Journal(run)
        )
        run.finish(name, reader)
        del reader  # It is loaded again below, as it would be after an interruption.
    answers = [answer for _, answer in reader_for(run, row)(questions, recalled)]
    run.save_predictions(row, "test", questions, recalled, answers)


def _show(run: Run, args: argparse.Namespace) -> None:
    result = results(run)
    write_json(run.path / "results.json", result)
    print(json.dumps(result) if args.json else printable(worked_example(run) + table(result)))


def _memory_advice(settings: Settings, args: argparse.Namespace) -> str:
    """A micro-batch saves memory only if it is smaller than the batch, and the batch is large."""
    names = [*settings.rounds, *args.method, "oracle", "reader"]
    at_once = min(args.micro_batch, max(settings.recipes[name].batch for name in names))
    if at_once > 16:
        return (
            f"Run the command again with a smaller --micro-batch, such as {at_once // 4}. The "
            "total batch stays the same, and training goes on from the last checkpoint."
        )
    return (
        "The batches are already small, so the weights and the optimiser take most of it. Close "
        "other programs, choose a --device with more memory, or use a smaller --plm or --prompter."
    )
