"""Recall, answer, score. Then the same for a saved run: `load(path).ask(question)`.

`metrics.py` has the formulas, `results.py` the table and `report.py` the HTML page.
"""

import argparse
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import devices
import metrics
from attention import describe_step
from corpora import clean_text
from data import Context, Dataset, Example, Pair, enhance_pairs
from devices import CPU, Machine
from errors import UserError, explained
from files import write_json, write_text
from flags import parse_evaluate_flags
from prompter import Chain, Method
from report import report
from results import Reply, combine, on_dataset, results, showcase, table
from rows import KINDS, Row, Scope
from runs import Run

Chains = Sequence[Iterable[str]]  # for each question, a `Chain` or a list of facts


def recall_chains(
    method: Method, questions: list[str], scope: Scope, kind: str = "", machine: Machine = CPU
) -> list[Chain]:
    """`kind` is "" for a fixed number of steps, or "stopper", "reask" or "single"."""
    recall = KINDS[kind].recall
    method.to(machine.device).eval()
    return machine.map(lambda batch: recall(method, batch, scope), questions, "recall")


def read_answers(
    reader: Method, questions: list[str], chains: Chains, scope: Scope, machine: Machine = CPU
) -> list[str]:
    contexts: list[Context] = [(q, *chain) for q, chain in zip(questions, chains, strict=True)]
    return _say(reader, contexts, scope, machine, "answer")


def score(examples: list[Example], chains: Chains, answers: Sequence[str] = ()) -> dict[str, float]:
    """The paper's metrics, in percent."""
    predictions = metrics.as_predictions([e.question for e in examples], chains, answers)
    scores = metrics.score(examples, predictions)
    return {metric: metrics.percent(values) for metric, values in scores.items()}


def knowledge(dataset: Dataset, scope: Scope, machine: Machine = CPU) -> dict[str, bool]:
    """Whether the PLM, with no prompt, completes each fact from its cloze."""
    unprompted, probes = scope.unprompted(), enhance_pairs(dataset.clozes, "object")
    if unprompted.tokenizer.mask >= unprompted.plm.config.vocabulary:
        return {}  # a PLM with no <mask> cannot be asked
    said = _say(unprompted, [probe.context for probe in probes], scope, machine, "knowledge")
    return {probe.target: text == probe.target for probe, text in zip(probes, said, strict=True)}


def _say(
    method: Method, contexts: list[Context], scope: Scope, machine: Machine, label: str
) -> list[str]:
    say = partial(method.to(machine.device).eval().say, limit=scope.limit)
    return [text for text, _ in machine.map(say, contexts, label)]


def validate(method: Method, pairs: Sequence[Pair], machine: Machine) -> tuple[float, float]:
    """The share of targets that greedy decoding would get exactly, and the loss per token."""

    def check(piece: list[Pair]) -> list[tuple[bool, float, int]]:
        loss, _, hits = method(piece)
        rows = hits.cpu().split([len(method.tokenizer.encode(p.target)) + 1 for p in piece])
        share = loss.item() / len(piece)
        return [(bool(row.all()), share, len(row)) for row in rows]

    method.eval()
    exact, loss, tokens = map(sum, zip(*machine.map(check, pairs), strict=True))
    method.train()
    return exact / len(pairs), loss / tokens


@dataclass(frozen=True)
class Reasoner:
    """One row of a saved run, ready for questions."""

    method: Method
    kind: str
    scope: Scope
    read: Callable[[list[str], Chains], list[str]] | None  # None before the read stage
    machine: Machine

    def ask(self, question: str) -> Reply:
        question, method = clean_text(question, "the question", "--ask"), self.method
        if not method.fits((question,)):
            raise UserError("the question is too long for this run's models. Shorten it.")
        (chain,) = recall_chains(method, [question], self.scope, self.kind, self.machine)
        steps = [describe_step(method, question, chain, j) for j in range(len(chain.facts))]
        answer = self.read([question], [chain])[0] if self.read else None
        return Reply(question, chain.facts, answer, steps, method.tokenizer.unknown_words(question))


def load(path: str | Path, row: str | None = None, device: str | None = None) -> Reasoner:
    """A run folder's row: by default iCAP with its stopper, on the best device there is."""
    return _reasoner(Run.open(path, Machine.on(device)), row, reasking=False)


def _reasoner(run: Run, name: str | None, reasking: bool) -> Reasoner:
    row = reads = Row.parse(showcase(run, name))
    if reasking:
        check_reask(run.relations)
        if row.training != row.family:
            raise UserError("--reask works between the steps of a chain; name an iterative row")
        if Row(str(row), "reask").reader in run.trained:
            reads = Row(str(row), "reask")
    read = _reader(run, str(reads)) if reads.reader in run.trained or run.rule(str(row)) else None
    return Reasoner(run.load(row.training), row.kind, run.scope(reasking), read, run.machine)


def _reader(run: Run, row: str) -> Callable[[list[str], Chains], list[str]]:
    if rule := run.rule(row):
        return lambda questions, chains: list(map(rule, questions, map(list, chains)))
    return partial(read_answers, run.load(reader_of(row)), scope=run.scope(), machine=run.machine)


def _on_runs(args: argparse.Namespace) -> str:
    with devices.start(args.device, args.dtype) as machine:
        run, *others = runs = [Run.open(path, machine) for path in args.runs]
        if args.ask is not None:
            return ask(run, args.ask, args.row, args.reask)
        if args.report:
            write_text(args.report, report(run, args.row))
            return f"Wrote {args.report}"
        result = combine(runs) if others else results(run)
        return json.dumps(result) if args.json else table(result)


def main(argv: list[str] | None = None) -> None:
    args = parse_evaluate_flags(argv)
    with explained():
        print(_on_runs(args) if args.runs else on_dataset(args))


# The calls above, for a `Run`.


def probe_knowledge(run: Run, dataset: Dataset) -> None:
    if known := knowledge(dataset, run.scope(), run.machine):
        run.write(partial(write_json, run.path / "knowledge.json", known))


def recaller(
    run: Run, row: str, method: Method, reasking: bool = False
) -> Callable[[list[str]], list[Chain]]:
    recall, scope = KINDS[Row.parse(row).kind].recall, run.scope(reasking)
    return lambda questions: recall(method, questions, scope)


def answer(run: Run, row: str, questions: list[str], chains: list[list[str]]) -> list[str]:
    return _reader(run, row)(questions, chains)


def ask(run: Run, question: str, row: str | None, reasking: bool) -> str:
    return str(_reasoner(run, row, reasking).ask(question))


def reader_of(row: str) -> str:
    return Row.parse(row).reader


def check_reask(relations: list[str]) -> None:
    if not relations:
        raise UserError(
            "--reask masks the object of 'OBJECT is RELATION of SUBJECT', but this dataset's "
            "facts are free-form sentences, not triples"
        )


if __name__ == "__main__":
    main()
