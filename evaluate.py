"""Recall, answer, score. Then the same for a saved run: `load(path).ask(question)`.

`metrics.py` has the formulas, `results.py` the table and `report.py` the HTML page.
"""

import argparse
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import devices
import metrics
from attention import describe_step
from compare import compared, scored
from corpora import clean_text
from data import JOINER, Context, Dataset, Example, Pair, enhance_pairs
from devices import CPU, Machine
from errors import UserError, explained, warn
from files import read_lines, write_json, write_text
from flags import parse_evaluate_flags
from prompter import Chain, Method
from report import report, sweep
from results import Reply, on_dataset, showcase
from rows import KINDS, Row, Scope
from runs import Run

Chains = Sequence[Iterable[str]]  # for each question, a `Chain` or a list of facts
_Reading = tuple[str, str]  # a citation, which may be empty, and an answer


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
    return [answer for _, answer in _read(reader, questions, chains, scope, machine)]


def _read(
    reader: Method, questions: list[str], chains: Chains, scope: Scope, machine: Machine
) -> list[_Reading]:
    contexts: list[Context] = [(q, *chain) for q, chain in zip(questions, chains, strict=True)]
    if not reader.settings.cite:
        return [("", text) for text in _say(reader, contexts, scope.limit, machine, "answer")]
    texts = _say(reader, contexts, 2 * scope.limit, machine, "answer")
    return [text.partition(JOINER)[::2] if JOINER in text else ("", text) for text in texts]


def score(examples: list[Example], chains: Chains, answers: Sequence[str] = ()) -> dict[str, float]:
    """The paper's metrics, in percent."""
    predictions = metrics.as_predictions([e.question for e in examples], chains, answers)
    scores = metrics.score(examples, predictions)
    return {metric: metrics.percent(values) for metric, values in scores.items()}


def knowledge(dataset: Dataset, scope: Scope, machine: Machine = CPU) -> dict[str, bool]:
    """Whether the PLM, with no prompt, completes each fact from its cloze."""
    unprompted = scope.unprompted()
    mask = "items" if unprompted.settings.mask == "items" else "object"  # one cloze for each fact
    probes = enhance_pairs(dataset.clozes, mask)
    if unprompted.tokenizer.mask >= unprompted.plm.config.vocabulary:
        return {}  # a PLM with no <mask> cannot be asked
    said = _say(unprompted, [p.context for p in probes], scope.limit, machine, "knowledge")
    return {probe.target: text == probe.target for probe, text in zip(probes, said, strict=True)}


def _say(
    method: Method, contexts: list[Context], limit: int, machine: Machine, label: str
) -> list[str]:
    say = partial(method.to(machine.device).eval().say, limit=limit)
    return [text for text, _ in machine.map(say, contexts, label)]


def validate(method: Method, pairs: Sequence[Pair], machine: Machine) -> tuple[float, float]:
    """The share of targets that greedy decoding would get exactly, and the loss per token."""

    def check(piece: list[Pair]) -> list[tuple[bool, float, int]]:
        loss, _, hits = method(piece)
        rows = hits.cpu().split([method.size(pair) for pair in piece])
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
    read: Callable[[list[str], Chains], list[_Reading]] | None  # None before the read stage
    machine: Machine
    taught: Collection[str]

    def ask(self, question: str) -> Reply:
        return self.ask_all({"--ask": question})[0]

    def ask_all(self, by_origin: dict[str, str]) -> list[Reply]:
        """The keys say where each question stands, for error messages."""
        method, questions, replies = self.method, [], []
        for origin, question in by_origin.items():
            questions.append(clean_text(question, "the question", origin))
            if not method.fits((questions[-1],)):
                raise UserError(f"{origin}: the question is too long for this run's models")
        chains = recall_chains(method, questions, self.scope, self.kind, self.machine)
        readings = self.read(questions, chains) if self.read else [("", None)] * len(questions)
        for question, chain, (citation, answer) in zip(questions, chains, readings, strict=True):
            describe = partial(describe_step, method, question, chain, taught=self.taught)
            steps = [describe(j) for j in range(len(chain.facts))]
            unknown = method.tokenizer.unknown_words(question)
            replies.append(Reply(question, chain.facts, answer, steps, unknown, citation))
        return replies


def load(path: str | Path, row: str | None = None, device: str | None = None) -> Reasoner:
    """A run folder's row: by default iCAP with its stopper, on the best device there is."""
    run = Run.open(path)
    run.machine = Machine.on(devices.device_for(run.settings.preset, device))
    run.warn_if_source_changed()
    return _reasoner(run, row, reasking=False)


def _reasoner(run: Run, name: str | None, reasking: bool) -> Reasoner:
    row = Row.parse(showcase(run, name))
    if reasking:
        check_reask(run.relations)
        if row.training != row.family:
            raise UserError("--reask works between the steps of a chain; name an iterative row")
        if not row.kind and Row(row.family, "reask").reader in run.trained:
            row = Row(row.family, "reask")
    read = _reader(run, str(row)) if row.reader in run.trained or run.rule(str(row)) else None
    method, scope = run.load(row.training), run.scope(reasking)
    return Reasoner(method, row.kind, scope, read, run.machine, run.taught())


def _reader(run: Run, row: str) -> Callable[[list[str], Chains], list[_Reading]]:
    if rule := run.rule(row):
        return lambda questions, chains: [("", a) for a in map(rule, questions, map(list, chains))]
    return partial(_read, run.load(reader_of(row)), scope=run.scope(), machine=run.machine)


def _replies(run: Run, args: argparse.Namespace) -> str:
    questions = read_lines(args.ask_file) if args.ask_file else {"--ask": args.ask}
    replies = _reasoner(run, args.row, args.reask).ask_all(questions)
    if not args.json:
        return "\n\n".join(map(str, replies))
    if unknown := dict.fromkeys(word for reply in replies for word in reply.unknown):
        warn(f"outside this run's vocabulary, read as <unk>: {', '.join(unknown)}")
    return "\n".join(reply.as_json() for reply in replies)


def _on_runs(args: argparse.Namespace) -> str:
    runs_a_model = args.ask is not None or args.ask_file or (args.report and not args.compare)
    preset = Run.open(args.runs[0]).settings.preset
    device = devices.device_for(preset, args.device) if runs_a_model else "cpu"
    with devices.start(device, args.dtype) as machine:
        runs = [Run.open(path, machine) for path in args.runs]
        for run in [] if args.compare else runs:  # which lists the edits itself
            run.warn_if_source_changed()
        if args.ask is not None or args.ask_file:
            return _replies(runs[0], args)
        if args.report:
            page = sweep(runs, args.row) if args.compare else report(runs[0], args.row)
            write_text(args.report, page)
            return f"Wrote {args.report}"
        return compared(runs, args.json) if args.compare else scored(runs, args.against, args.json)


def main(argv: list[str] | None = None) -> None:
    args = parse_evaluate_flags(argv)
    with explained():
        print(_on_runs(args) if args.runs else on_dataset(args))


# The calls above, for a `Run`.


def probe_knowledge(run: Run, dataset: Dataset) -> None:
    if known := knowledge(dataset, run.scope(), run.machine):
        run.write(partial(write_json, run.path / "knowledge.json", known))
        if (share := metrics.percent([*known.values()])) < 50 and not run.settings.control:
            warn(
                f"the PLM knows only {share:.1f}% of the facts, so there is little to recall. "
                "Enhance it for longer or, if it is another run's, use that run's data and --seed."
            )


def recaller(
    run: Run, row: str, method: Method, reasking: bool = False
) -> Callable[[list[str]], list[Chain]]:
    recall, scope = KINDS[Row.parse(row).kind].recall, run.scope(reasking)
    return lambda questions: recall(method, questions, scope)


def answer(run: Run, row: str, questions: list[str], chains: list[list[str]]) -> list[str]:
    return [said for _, said in _reader(run, row)(questions, chains)]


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
