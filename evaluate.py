"""Recall a chain for each question, read an answer from the chain, and score both.

`python evaluate.py` scores saved runs, compares them, asks one a question, or writes a report.
"""

import icap  # noqa: F401  It comes before torch, because it sets how torch's threads wait.

# isort: split
import argparse
import json
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from data import SPLITS, Chains, Context, Dataset, Example, Pair, enhance_pairs
from icap import devices
from icap.corpora.records import Prediction, read_predictions
from icap.devices import Machine
from icap.errors import UserError, explained, printable
from icap.files import read_lines, write_json, write_text
from icap.report import compare, pages, results
from icap.report.replies import Reasoner
from icap.rows import KINDS, Row, Scope
from icap.runs.flags import COUNT, DTYPES
from icap.runs.folder import Run
from icap.text import listed, tidy
from prompter import Chain, Method

Where = Machine | None  # With no machine, a model runs where it already is.


def recall_chains(
    method: Method, questions: list[str], scope: Scope, kind: str = "", machine: Where = None
) -> list[Chain]:
    """Recall a fixed number of facts, unless `kind` is "stopper" or "single"."""
    for number, question in enumerate(listed(questions, "the questions"), 1):
        if not method.fits((question,)):
            raise UserError(f"question {number} is too long for this method's models")
    recall, machine = KINDS[kind].recall, _ready(method, machine)
    return machine.map(lambda batch: recall(method, batch, scope), questions, "recall")


def read_answers(
    reader: Method, questions: list[str], chains: Chains, scope: Scope, machine: Where = None
) -> list[str]:
    """Give the reader each question with its chain, and return the answers."""
    pairs = zip(listed(questions, "the questions"), chains, strict=True)
    contexts: list[Context] = [(question, *listed(chain, "a chain")) for question, chain in pairs]
    said = _ready(reader, machine).map(partial(reader.say, limit=scope.limit), contexts, "answer")
    return [text for text, _ in said]


def lot_rule(hypothesis: str, facts: Sequence[str]) -> str:
    """LoT is read by a rule, and not by a reader. A chain is a category and then a property."""
    negated = [re.search(r"\bnot\b", fact) is not None for fact in facts]
    if len(facts) != 2 or negated[0]:
        return ""
    return "no" if negated[1] != ("is the opposite of" in hypothesis) else "yes"


def knowledge(dataset: Dataset, scope: Scope, machine: Where = None) -> dict[str, bool]:
    """For each fact, tell whether the PLM completes its cloze exactly, with no prompt."""
    plm, probes = scope.unprompted(), enhance_pairs(dataset.clozes, "object")
    if plm.tokenizer.mask >= plm.plm.config.vocabulary:
        return {}  # This PLM has no <mask>, so it cannot be given a cloze.
    clozes = [probe.context for probe in probes]
    said = _ready(plm, machine).map(partial(plm.say, limit=scope.limit), clozes, "knowledge")
    return {own.target: text == own.target for own, (text, _) in zip(probes, said, strict=True)}


def validate(method: Method, pairs: Sequence[Pair], machine: Where = None) -> tuple[float, float]:
    """Return the share of targets that greedy decoding would get right, and the loss per token."""

    def check(piece: list[Pair]) -> list[tuple[bool, float, int]]:
        loss, _, hits = method(piece)
        by_pair = hits.cpu().split([method.size(pair) for pair in piece])
        share = loss.item() / len(piece)
        return [(bool(own.all()), share, len(own)) for own in by_pair]

    was_training, machine = method.training, _ready(method, machine)
    exact, loss, tokens = map(sum, zip(*machine.map(check, pairs), strict=True))
    method.train(was_training)
    return exact / len(pairs), loss / tokens


def _ready(method: Method, machine: Where) -> Machine:
    """Put the method on the machine, switch dropout off, and return the machine."""
    machine = machine or Machine(method.plm.logit_bias.device)
    method.to(machine.device).eval()
    return machine


# The metrics, as the paper's authors compute them. docs/method.md says what they reward.


def _plain(text: str) -> str:
    """Return the form in which texts are compared: case, spacing and Unicode form never count."""
    return tidy(text).lower()


def contains(facts: Sequence[str], text: str) -> bool:
    return any(_plain(text) in _plain(fact) for fact in facts)


def evidence(example: Example, recalled: Sequence[str]) -> list[bool]:
    """Tell whether each gold object was recalled. Plain sentences have none, and LoT has steps."""
    if example.hypernym:
        second = _plain(recalled[1]) if len(recalled) > 1 else None
        return [contains(recalled[:1], example.hypernym), second == _plain(example.facts[1])]
    return [contains(recalled, entity) for entity in {triple.object for triple in example.triples}]


def f1(answer: str, gold: str) -> float:
    """Return the F1 of two *sets* of words, as the authors do. This is not SQuAD's F1."""
    ours, theirs = ({w.strip("?.,\"'") for w in _plain(text).split()} for text in (answer, gold))
    return 2 * len(ours & theirs) / (len(ours) + len(theirs))


def score_one(example: Example, prediction: Prediction) -> dict[str, float]:
    """Return the metrics that apply to this question, each from 0 to 1."""
    scores: dict[str, float] = {}
    recalled, golds = prediction["recalled"], list(map(_plain, (example.answer, *example.aliases)))
    if found := evidence(example, recalled):
        scores["evi_r"] = sum(found) / len(found)
        scores["evi_r_star"] = all(found)
    # The paper's metrics look only for objects. This stricter one wants every fact, word for word.
    scores["exact"] = set(map(_plain, example.facts)) <= set(map(_plain, recalled))
    if golds[0] not in ("yes", "no"):
        scores["ans_r"] = any(contains(recalled, gold) for gold in golds)
        if not any(contains([example.question], gold) for gold in golds):
            scores["ans_r_hat"] = scores["ans_r"]
    if example.hypernym:
        said = prediction.get("answer", lot_rule(example.question, recalled))
        scores["em"] = _plain(said) in golds
    elif "answer" in prediction:
        scores["em"] = _plain(prediction["answer"]) in golds
        scores["f1"] = max(f1(prediction["answer"], gold) for gold in golds)
    return scores


def score(examples: list[Example], chains: Chains, answers: Sequence[str] = ()) -> dict[str, float]:
    """Return the metrics in percent, each as a mean over the questions that it applies to."""
    predictions: list[Prediction] = [{"recalled": listed(chain, "a chain")} for chain in chains]
    if listed(answers, "the answers"):
        predictions = [p | {"answer": said} for p, said in zip(predictions, answers, strict=True)]
    return results.means([score_one(*both) for both in zip(examples, predictions, strict=True)])


# Saved runs, and the command.


def answer(run: Run, row: Row, questions: list[str], chains: Chains) -> list[str]:
    """Answer with the row's trained reader, or on LoT with the rule."""
    if run.gold[0].hypernym and row != "qa":
        return list(map(lot_rule, questions, map(list, chains)))
    return read_answers(run.load(row.reader), questions, chains, run.scope(), run.machine)


def scored(run: Run) -> results.Scored:
    """Score each row's stored predictions, question by question."""
    predictions = {row: read_predictions(run.predictions_path(row), run.gold) for row in run.rows()}
    scores = {row: list(map(score_one, run.gold, own)) for row, own in predictions.items()}
    return results.Scored(run, predictions, scores)


def summarise(run: Run, as_json: bool) -> None:
    """Save a run's results, and print them after one of its chains."""
    if run.machine.rank == 0:
        write_json(run.path / "results.json", result := results.results(own := scored(run)))
        table = results.worked_example(own) + results.table(result)
        print(json.dumps(result) if as_json else printable(table))


def load(
    path: str | Path, row: str | None = None, device: str | None = None, dtype: str | None = None
) -> Reasoner:
    """Open a run folder for questions. By default this takes iCAP with its stopper."""
    return Reasoner(_open(path, device, dtype), row, False, lot_rule)


def _open(path: str | Path, device: str | None, dtype: str | None) -> Run:
    run = Run.open(path)
    run.warn_if_edited()
    device = devices.device_for(run.settings.preset, device)
    run.machine = Machine.on(device, dtype or devices.dtype_for(device, run.dtypes))
    return run


def main(argv: list[str] | None = None) -> None:
    args = parse_flags(argv)
    with explained(out_of_memory="Close other programs, or choose a --device with more memory."):
        if not args.runs:
            text = results.overlap(args) if args.overlap else results.score_file(args, score_one)
        elif args.ask is not None or args.ask_file:
            questions = read_lines(args.ask_file) if args.ask_file else {"--ask": args.ask}
            run = _open(args.runs[0], args.device, args.dtype)
            text = Reasoner(run, args.row, args.reask, lot_rule).reply_to(questions, args.json)
        elif args.compare and args.report:  # A comparison lists the edited files itself.
            text = pages.comparison_page([scored(Run.open(path)) for path in args.runs], args.row)
        elif args.compare:
            text = compare.compared([scored(Run.open(path)) for path in args.runs], args.json)
        elif args.report:
            text = pages.run_page(scored(_open(args.runs[0], args.device, args.dtype)), args.row)
        else:
            each = [scored(_open(path, "cpu", None)) for path in args.runs]
            text = compare.averaged(each, args.against, args.json)
        if args.report:
            write_text(args.report, text)
        print(printable(f"Wrote {args.report}" if args.report else text))


def parse_flags(argv: list[str] | None) -> argparse.Namespace:
    description = "Score a run, ask it a question, or score a file of predictions."
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    add = parser.add_argument
    add("runs", nargs="*", type=Path, metavar="RUN", help="one run, or several to average")
    add("--json", action="store_true", help="print JSON in place of a table")
    add("--compare", action="store_true", help="subtract the first run from the others")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--ask", metavar="QUESTION", help="recall a chain and answer")
    add("--ask-file", type=Path, metavar="FILE", help="do that for each line of a file")
    add("--report", type=Path, metavar="FILE.html", help="write one self-contained page")
    add("--against", metavar="ROW", help="also subtract this row from every other")
    add("--predictions", type=Path, metavar="FILE", help="score this file; needs --dataset")
    add("--overlap", action="store_true", help="count the facts that test shares with training")
    add = parser.add_argument_group("with --ask, --ask-file or --report").add_argument
    add("--row", help="the row of the table to show (default: icap-stopper, if the run has it)")
    add("--reask", action="store_true", help="let the PLM fill in each fact's object again")
    add("--device", help="cuda, mps or cpu (default: the first that works)")
    add("--dtype", choices=DTYPES, help="default: the one that the run was trained in")
    add = parser.add_argument_group("with --predictions or --overlap").add_argument
    add("--dataset", help="world, 2wiki, r4c, lot, or your folder")
    add("--split", type=str.lower, choices=SPLITS, default="test", help="default: test")
    add("--data-dir", type=Path, default=Path("data"), help="the paper's data (default: data)")
    add("--seed", type=int, default=0, help="the seed of the built-in world and of the slice")
    add("--sizes", type=COUNT, nargs=3, default=(0, 0, 0), metavar="N", help="as in train.py")
    add("--template", type=tidy, help="the file's wording, if it is not that of a preset")

    args = parser.parse_args(argv)
    on_data, asks = args.predictions or args.overlap, args.ask is not None or args.ask_file
    if bool(on_data) == bool(args.runs) or bool(on_data) != bool(args.dataset):
        parser.error("give either run folders, or --dataset with --predictions or --overlap")
    if args.runs and (args.split != "test" or args.seed or any(args.sizes) or args.template):
        parser.error("a run is scored on its own test split, so it takes no flag about the data")
    if args.compare and (len(args.runs) < 2 or asks or args.against):
        parser.error("--compare takes two or more run folders, and --json or --report")
    if (asks or (args.report and not args.compare)) and len(args.runs) > 1:
        parser.error("--ask, --ask-file and, without --compare, --report take one run folder")
    if args.report and args.json:
        parser.error("--report takes no --json")
    if (args.reask and not asks) or (args.row and not (asks or args.report)):
        parser.error("--reask goes with --ask or --ask-file, and --row with those or --report")
    return args


if __name__ == "__main__":
    main()
