"""Use a trained run: probe, recall, answer, and the command that scores, asks and reports.

`metrics.py` has the formulas, `results.py` the table and `report.py` the HTML page.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import devices
import metrics
from attention import most_attended, word_attention
from corpora import clean_text, load_split
from data import SPLITS, Context, Dataset, enhance_pairs
from errors import UserError, explained
from files import write_json, write_text
from flags import add_device_flags
from prompter import Chain, ICap, Method, reask, recall, recall_at_once
from report import report
from results import COLUMNS, combine, markdown, results, showcase, table
from runs import WITHOUT_RECALL, Run, method_of


def probe_knowledge(run: Run, dataset: Dataset) -> None:
    """Record whether the enhanced PLM, with no prompt, completes each fact from its cloze."""
    unprompted = run.load("unprompted")
    if unprompted.tokenizer.mask >= unprompted.plm.config.vocabulary:
        return  # a PLM with no <mask> cannot be asked
    probes = enhance_pairs(dataset.clozes, "object")
    say = partial(unprompted.say, limit=run.limit)
    said = run.machine.map(say, [probe.context for probe in probes], "knowledge")
    known = {p.target: text == p.target for p, (text, _) in zip(probes, said, strict=True)}
    run.write(partial(write_json, run.path / "knowledge.json", known))


def check_reask(relations: list[str]) -> None:
    if not relations:
        raise UserError(
            "--reask masks the object of 'OBJECT is RELATION of SUBJECT', but this dataset's "
            "facts are free-form sentences, not triples"
        )


def recaller(
    run: Run, row: str, method: Method, reasking: bool = False
) -> Callable[[list[str]], list[Chain]]:
    """Questions -> chains, the way this row of the table recalls them."""
    if row.endswith("-single"):
        return partial(recall_at_once, method, limit=run.steps * run.limit)
    revise = None
    if reasking or row.endswith("-reask"):
        enhanced = run.load("unprompted")
        revise = partial(reask, unprompted=enhanced, relations=run.relations, limit=run.limit)
    stops = row.endswith("-stopper")
    return partial(
        recall, method, steps=run.steps, limit=run.limit, use_stopper=stops, revise=revise
    )


def reader_of(row: str) -> str:
    return row if row in WITHOUT_RECALL else f"reader-{row}"


def answer(run: Run, row: str, questions: list[str], chains: list[list[str]]) -> list[str]:
    if run.gold()[0].hypernym and row != "qa":
        return list(map(metrics.lot_rule, questions, chains))
    contexts: list[Context] = [(q, *chain) for q, chain in zip(questions, chains, strict=True)]
    say = partial(run.load(reader_of(row)).say, limit=run.limit)
    return [text for text, _ in run.machine.map(say, contexts)]


def ask(run: Run, question: str, row: str | None, reasking: bool) -> str:
    """The chain step by step, with what the prompter attended to, and the answer."""
    row = showcase(run, row)
    if reasking:
        check_reask(run.relations)
        if row.endswith("-single"):
            raise UserError("--reask works between the steps of a chain; name an iterative row")
    method = run.load(method_of(row))
    if not method.fits((question,)):
        raise UserError("the question is too long for this run's models. Shorten it.")
    lines = [question]
    if unknown := method.tokenizer.unknown_words(question):
        lines.append(f"Outside this run's vocabulary, read as <unk>: {', '.join(unknown)}")

    with run.machine.autocast():
        (chain,) = recaller(run, row, method, reasking)([question])
    for step, fact in enumerate(chain.facts):
        lines.append(f"  {step + 1}. {fact}")
        if isinstance(method, ICap):
            words = most_attended(word_attention(method, (question, *chain.facts[:step])))
            stop = f"stop probability {chain.stops[step]:.2f}; " * (run.settings.stopper_weight > 0)
            lines.append(f"     {stop}most attended: {', '.join(words)}")

    if reasking and reader_of(f"{row}-reask") in run.trained:
        row = f"{row}-reask"
    if reader_of(row) in run.trained or run.gold()[0].hypernym:
        lines.append(f"Answer: {answer(run, row, [question], [chain.facts])[0]}")
    else:
        lines.append("No answer: the read stage has not run for this row.")
    return "\n".join(lines)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Score a run, ask it a question, or score a file of predictions.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "runs", nargs="*", type=Path, metavar="RUN", help="several: mean and spread"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--ask", metavar="QUESTION", help="recall a chain and answer")
    add("--report", type=Path, metavar="FILE.html", help="write one self-contained page")
    add("--predictions", type=Path, metavar="FILE", help="score this file; needs --dataset")
    add("--overlap", action="store_true", help="the test-train overlap; needs --dataset")
    add = parser.add_argument_group("with --ask or --report").add_argument
    add("--row", help="the row of the table to show (default: icap-stopper, if the run has it)")
    add("--reask", action="store_true", help="with --ask: re-ask each fact's object")
    add = parser.add_argument_group("with --predictions or --overlap").add_argument
    add("--dataset", help="world, 2wiki, r4c, lot, or your folder")
    add("--split", choices=SPLITS, default="test", help="default: test")
    add("--data-dir", type=Path, default=Path("data"), help="the paper's data (default: data)")
    add("--seed", type=int, default=0, help="of the built-in world")
    add_device_flags(parser)
    return parser


def _on_dataset(args: argparse.Namespace) -> str:
    load = partial(load_split, args.dataset, data_dir=args.data_dir, seed=args.seed)
    if args.overlap:
        counts = metrics.overlap({split: load(split) for split in SPLITS})
        lines = [["training facts", "questions", "none", "under half", "half or more", "all"]]
        for split, row in counts.items():
            n, *bins = row.values()
            lines.append([split, f"{n:,}", *(f"{k:,} ({k / n:.1%})" for k in bins)])
        return json.dumps(counts) if args.json else markdown(lines)
    examples = load(args.split)
    scores = metrics.score(examples, metrics.read_predictions(args.predictions, examples))
    means = {metric: metrics.percent(scores[metric]) for metric in COLUMNS if metric in scores}
    if args.json:
        return json.dumps({"n": len(examples), **means})
    figures = [f"{mean:.1f} ±{metrics.interval(scores[m]):.1f}" for m, mean in means.items()]
    return markdown([["questions", *(COLUMNS[m] for m in means)], [str(len(examples)), *figures]])


def _on_runs(args: argparse.Namespace) -> str:
    with devices.start(args.device, args.dtype) as machine:
        run, *others = runs = [Run.open(path, machine) for path in args.runs]
        if args.ask is not None:
            return ask(run, clean_text(args.ask, "the question", "--ask"), args.row, args.reask)
        if args.report:
            write_text(args.report, report(run, args.row))
            return f"Wrote {args.report}"
        result = combine(runs) if others else results(run)
        return json.dumps(result) if args.json else table(result)


def main(argv: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(argv)
    on_dataset, shows = args.predictions or args.overlap, args.ask is not None or args.report
    if on_dataset and (args.runs or not args.dataset):
        parser.error("--predictions and --overlap take --dataset and no run folder")
    if not on_dataset and (not args.runs or args.dataset):
        parser.error("give a run folder, or --dataset with --predictions or --overlap")
    if shows and (len(args.runs) > 1 or args.json):
        parser.error("--ask and --report take one run folder and no --json")
    if (args.reask and args.ask is None) or (args.row and not shows):
        parser.error("--reask goes with --ask, and --row with --ask or --report")
    with explained():
        print(_on_dataset(args) if on_dataset else _on_runs(args))


if __name__ == "__main__":
    main()
