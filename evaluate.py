"""Recall a chain for each question, read an answer from the chain, and score both.

`python evaluate.py` scores saved runs, compares them, asks one a question, or writes a report.
"""

import icap  # noqa: F401  It comes before torch, because it sets how torch's threads wait.

# isort: split
import argparse
import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import data
from data import SPLITS, Chains, Context, Dataset, Example, Pair, Prediction
from icap import rows, source
from icap.devices import Machine, dtype_name, held_in, keeping_random_state, seed_everything
from icap.errors import UserError, explained, listed, printable
from icap.files import tidy
from icap.method import stop_probabilities
from icap.rows import Question, Results, Row, Scope, Scores
from icap.runs import Run
from prompter import STOP_ABOVE, Chain, Method, recall, recall_at_once
from settings import flag

Where = Machine | None  # With no machine, a model runs where it already is.


def recall_chains(
    method: Method, questions: list[str], scope: Scope, kind: str = "", machine: Where = None
) -> list[Chain]:
    """Recall a chain for each question. `kind` may be "", "stopper", "single" or "taught".

    A `Scope` holds what recall must know of the dataset, such as the number of facts in a chain.
    """
    for number, question in enumerate(listed(questions, "the questions"), 1):
        if not method.fits((question,)):
            raise UserError(f"question {number} is too long for this method's models")
    if kind not in ("", "stopper", "single", "taught"):
        raise UserError(f"there is no way to recall a row of the kind {kind}. Choose another.")
    taught = scope.trie if kind == "taught" else None

    def recall_batch(batch: list[str]) -> list[Chain]:
        if kind == "single":
            return recall_at_once(method, batch, scope.steps * scope.limit, scope.taught)
        chains = recall(method, batch, scope.steps, scope.limit, taught)
        return [chain.stopped() for chain in chains] if kind == "stopper" else chains

    return in_batches(method, machine, recall_batch, questions, "recall")


def read_answers(
    reader: Method, questions: list[str], chains: Chains, scope: Scope, machine: Where = None
) -> list[str]:
    """Give the reader each question with its chain, and return the answers."""
    pairs = zip(listed(questions, "the questions"), chains, strict=True)
    contexts: list[Context] = [(question, *listed(chain, "a chain")) for question, chain in pairs]
    outputs = in_batches(
        reader, machine, partial(reader.say, limit=scope.limit), contexts, "answer"
    )
    return [text for text, _ in outputs]


def lot_rule(hypothesis: str, facts: Sequence[str]) -> str:
    """LoT is read by a rule, and not by a reader. A chain is a category and then a property."""
    negated = [re.search(r"\bnot\b", fact) is not None for fact in facts]
    if len(facts) != 2 or negated[0]:
        return ""
    return "no" if negated[1] != ("is the opposite of" in hypothesis) else "yes"


def knowledge(dataset: Dataset, scope: Scope, machine: Where = None) -> dict[str, bool]:
    """For each fact, tell whether the PLM completes its cloze exactly, with no prompt."""
    plm = Method(scope.parts)
    if plm.tokenizer.mask >= plm.plm.config.vocabulary:
        return {}  # This PLM has no <mask>, so it cannot be given a cloze.
    probes = data.enhance_pairs(data.with_items(dataset, plm.settings).clozes, "object")
    clozes = [probe.context for probe in probes]
    outputs = in_batches(plm, machine, partial(plm.say, limit=scope.limit), clozes, "knowledge")
    facts = [probe.target for probe in probes]
    return {fact: text == fact for fact, (text, _) in zip(facts, outputs, strict=True)}


def validate(method: Method, pairs: Sequence[Pair], machine: Where = None) -> tuple[float, float]:
    """Return the share of steps that would go right, and the PLM's loss per token.

    A step goes right if greedy decoding says its target, and any stopper tells if it is the last.
    """

    def check(piece: list[Pair]) -> list[tuple[bool, float, int]]:
        loss, _, hits = method(piece)
        by_pair = hits.cpu().split([method.size(pair) for pair in piece])
        right = [bool(pair_hits.all()) for pair_hits in by_pair]
        if method.has_stopper and method.settings.has_stopper:
            _, stop = method.prompt([pair.context for pair in piece])
            for i, probability in enumerate(stop_probabilities(stop, len(piece))):
                right[i] &= (probability > STOP_ABOVE) == piece[i].last
        share = loss.item() / len(piece)
        return [(is_right, share, len(h)) for is_right, h in zip(right, by_pair, strict=True)]

    was_training = method.training
    checked = in_batches(method, machine, check, pairs)
    method.train(was_training)
    exact, loss, tokens = map(sum, zip(*checked, strict=True))
    return exact / len(pairs), loss / tokens


def in_batches(
    method: Method,
    machine: Where,
    work: Callable[[list[Any]], Iterable[Any]],
    items: Sequence[Any],
    label: str = "",
) -> list[Any]:
    """Put the method on the machine and switch dropout off. Then do `work` on batches of items.

    Each batch is seeded, so a way of decoding that samples gives the same result every time.
    """
    seed = method.settings.training_seed
    machine = machine or Machine(method.plm.logit_bias.device)
    method.to(machine.device).eval()

    def seeded_work(batch: list[Any]) -> Iterable[Any]:
        seed_everything(seed, batch)
        return work(batch)

    with held_in(machine.dtype, method.frozen_matrices()), keeping_random_state(machine.device):
        return machine.map(seeded_work, items, label)


# The metrics. They are the authors', except for `exact` and the stop accuracy. docs/method.md says
# what each of them rewards.


def _plain(text: str) -> str:
    """Return the form in which texts are compared: case, spacing and Unicode form never count."""
    return tidy(text).lower()


def contains(facts: Sequence[str], text: str) -> bool:
    return any(_plain(text) in _plain(fact) for fact in facts)


def evidence(example: Example, recalled: Sequence[str]) -> list[bool]:
    """Tell whether each gold object was recalled. Plain sentences have none, and LoT has steps."""
    if example.hypernym:
        if len(recalled) != 2:  # Then no fact can be told for the first or the second step.
            return [False, False]
        first, second = recalled
        return [contains([first], example.hypernym), _plain(second) == _plain(example.facts[1])]
    return [contains(recalled, entity) for entity in {triple.object for triple in example.triples}]


def f1(answer: str, gold: str) -> float:
    """Return the F1 of two *sets* of words, as the authors do. This is not SQuAD's F1."""
    ours, theirs = ({w.strip("?.,\"'") for w in _plain(text).split()} for text in (answer, gold))
    return 2 * len(ours & theirs) / (len(ours) + len(theirs))


def score_one(example: Example, prediction: Prediction) -> dict[str, float]:
    """Return the metrics that apply to this question, each from 0 to 1."""
    scores: dict[str, float] = {}
    recalled = prediction["recalled"]
    golds = [_plain(gold) for gold in (example.answer, *example.aliases)]
    hits = evidence(example, recalled)
    if hits:
        scores["evi_r"] = sum(hits) / len(hits)
        scores["evi_r_star"] = all(hits)
    # The paper's metrics look only for objects. This stricter one wants every fact, word for word.
    scores["exact"] = set(map(_plain, example.facts)) <= set(map(_plain, recalled))
    if golds[0] not in ("yes", "no"):
        scores["ans_r"] = any(contains(recalled, gold) for gold in golds)
        if not any(contains([example.question], gold) for gold in golds):
            scores["ans_r_hat"] = scores["ans_r"]
    if example.hypernym:
        verdict = prediction.get("answer", lot_rule(example.question, recalled))
        scores["em"] = _plain(verdict) in golds
    elif "answer" in prediction:
        scores["em"] = _plain(prediction["answer"]) in golds
        scores["f1"] = max(f1(prediction["answer"], gold) for gold in golds)
    if "stopped" in prediction:  # A chain that merely ran out of steps earns the stopper nothing.
        scores["stop_accuracy"] = prediction["stopped"] and len(recalled) == len(example.chain)
    return scores


def score(examples: list[Example], chains: Chains, answers: Sequence[str] = ()) -> dict[str, float]:
    """Return the metrics in percent, each as a mean over the questions that it applies to."""
    predictions: list[Prediction] = [{"recalled": listed(chain, "a chain")} for chain in chains]
    if listed(answers, "the answers"):
        for prediction, text in zip(predictions, answers, strict=True):
            prediction["answer"] = text
    return {m: rows.percent(s.values()) for m, s in by_question(examples, predictions).items()}


def by_question(examples: list[Example], predictions: list[Prediction]) -> Scores:
    """For each metric, return the score of each question that it applies to."""
    scores: Scores = {}
    for number, (example, prediction) in enumerate(zip(examples, predictions, strict=True)):
        question = Question(number, example.question, len(example.chain))
        for metric, value in score_one(example, prediction).items():
            scores.setdefault(metric, {})[question] = float(value)
    return scores


# Saved runs.


def scores_of(run: Run) -> dict[Row, Scores]:
    """Score each row of a run. A row that was given its chains is scored only on its answers."""
    by_row = {}
    for row in run.rows():
        defaults = {"stopped": True} if row.kind == "stopper" else {}
        scores = by_question(run.gold, [defaults | each for each in run.predictions(row)])
        by_row[row] = {m: scores[m] for m in scores if row.recalls or m in ("em", "f1")}
    return by_row


def results(run: Run, by_row: dict[Row, Scores]) -> Results:
    """Return what `--json` prints for a run with these scores."""
    is_lot = bool(run.gold[0].hypernym)
    additions = rows.additions(run.settings, list(by_row), bool(run.relations), is_lot)
    result: Results = {"additions": list(dict.fromkeys(additions + run.additions))}
    if run.known():
        result["knowledge"] = rows.percent(run.known().values())
    optional = {"predates": run.predates, "cautions": run.cautions()}
    result |= {key: value for key, value in optional.items() if value}
    result |= {"rows": {}, "parameters": {}, "bounds": {}, "intervals": {}}
    for row, scores in by_row.items():
        result["rows"][row] = rows.means(scores)
        result["parameters"][row] = run.trained.get(row.training, 0)
        result["bounds"][row] = {m: rows.bounds(v.values()) for m, v in scores.items()}
        result["intervals"][row] = {m: rows.half_width(v.values()) for m, v in scores.items()}
    return result


def load(
    path: str | Path,
    row: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    only_taught: bool = False,
) -> Any:
    """Open a run folder for questions. By default this takes iCAP with its stopper."""
    reasoner = import_module("icap.tools.ask").Reasoner
    return reasoner(Run.open(path).on(device, dtype), row, only_taught)


# A command has to fit one of these forms, each of which names its tool in `icap/tools/`.
_DATA = "--dataset [--split] [--seed] [--sizes] [--template]"
_FORMS = {
    "RUN … [--against] [--by-hops] [--json]": "compare",
    "RUN RUN … --compare [--by-hops] [--json]": "compare",
    "RUN --report [--row] [--by-hops]": "report",
    "RUN RUN … --compare --report [--row] [--by-hops]": "report",
    "RUN --errors [--row] [--json]": "failures",
    "RUN --probe [--row] [--by-hops] [--json]": "probe",
    "RUN --ask [--row] [--only-taught] [--json]": "ask",
    "RUN --ask-file [--row] [--only-taught] [--json]": "ask",
    f"--predictions {_DATA} [--by-hops] [--json]": "predictions",
    f"--predictions {_DATA} --report [--by-hops]": "report",
    f"--predictions {_DATA} --errors [--json]": "failures",
    f"--overlap {_DATA} [--json]": "predictions",
}


@explained()
def main(argv: list[str] | None = None) -> None:
    parser = build_parser()
    args = parser.parse_args(argv)
    given = {
        f"--{flag(name)}" for name, value in vars(args).items() if value != parser.get_default(name)
    }
    given -= {"--runs", "--device", "--dtype", "--data-dir"}
    for form, tool in _FORMS.items():
        needed = set(re.findall(r"(?<!\[)--[\w-]+", form))
        spare_runs = len(args.runs) - form.count("RUN")
        has_runs = spare_runs == 0 or (spare_runs > 0 and "…" in form)
        if has_runs and needed <= given <= set(re.findall(r"--[\w-]+", form)):
            source.require_fresh()
            records, blocks = import_module(f"icap.tools.{tool}").main(args)
            lines = "\n".join(map(json.dumps, records))
            print(lines if args.json else printable("\n\n".join(filter(None, blocks))))
            return
    parser.error("\n  ".join(["the arguments must fit one of these forms:", *_FORMS]))


def build_parser() -> argparse.ArgumentParser:
    description = "Score a run, ask it a question, or score a file of predictions."
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    add = parser.add_argument
    add("runs", nargs="*", type=Path, metavar="RUN", help="one run, or several to average")
    add("--json", action="store_true", help="print JSON in place of a table")
    add("--report", type=Path, metavar="FILE", help="write a .html, .png, .pdf, .svg or .csv file")
    add("--by-hops", action="store_true", help="give the scores by the length of the gold chain")
    add("--against", metavar="ROW", help="also subtract this row from every other")
    add("--compare", action="store_true", help="subtract the first run from the others")
    add("--errors", action="store_true", help="count why chains fail, in a run or in --predictions")
    add("--probe", action="store_true", help="test what the prompts do, by changing them")
    add("--ask", metavar="QUESTION", help="recall a chain and answer")
    add("--ask-file", type=Path, metavar="FILE", help="do that for each line of a file")
    add("--predictions", type=Path, metavar="FILE", help="score this file; needs --dataset")
    add("--overlap", action="store_true", help="count the facts that test shares with training")
    add = parser.add_argument_group("with --ask, --errors, --probe or --report").add_argument
    add("--row", help="the row of the table to show (default: one of iCAP's, if the run has it)")
    add("--only-taught", action="store_true", help="recall only facts that the PLM was taught")
    add("--device", help="cuda, mps or cpu (default: the first that works)")
    add("--dtype", type=dtype_name, help="fp32, bf16 or fp16 (default: that of the run's training)")
    add = parser.add_argument_group("with --predictions or --overlap").add_argument
    add("--dataset", help="world, 2wiki, r4c, lot, or your folder")
    add("--split", type=str.lower, choices=SPLITS, default="test", help="default: test")
    add("--data-dir", type=Path, default=Path("data"), help="the paper's data (default: data)")
    add("--seed", type=int, default=0, help="the seed of the built-in world and of the slice")
    add("--sizes", type=int, nargs=3, default=[0, 0, 0], metavar="N", help="as in train.py")
    add("--template", type=tidy, help="the file's wording, if it is not that of a preset")
    return parser


if __name__ == "__main__":
    main()
