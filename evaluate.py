"""Recall a chain for each question, read an answer from the chain, and score both.

`metrics.py` has the formulas. `python evaluate.py` works on saved runs: see `commands/evaluate.py`.
"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import metrics
from _support.citing import split_citation
from _support.moved import moved_names
from _support.text import listed
from data import Chains, Context, Dataset, Example, Pair, enhance_pairs
from devices import Machine
from errors import UserError
from prompter import Chain, Method
from rows import KINDS, Scope


def recall_chains(
    method: Method,
    questions: list[str],
    scope: Scope,
    kind: str = "",
    machine: Machine | None = None,
) -> list[Chain]:
    """Recall a fixed number of facts, unless `kind` is "stopper", "reask" or "single"."""
    for number, question in enumerate(listed(questions, "the questions"), 1):
        if not method.fits((question,)):
            raise UserError(f"question {number} is too long for this method's models")
    recall, machine = KINDS[kind].recall, _ready(method, machine)
    return machine.map(lambda batch: recall(method, batch, scope), questions, "recall")


def read_answers(
    reader: Method,
    questions: list[str],
    chains: Chains,
    scope: Scope,
    machine: Machine | None = None,
) -> list[str]:
    """Give the reader each question with its chain, and return the answers."""
    return [answer for _, answer in _read(reader, questions, chains, scope, machine)]


def score(examples: list[Example], chains: Chains, answers: Sequence[str] = ()) -> dict[str, float]:
    """Return the paper's metrics, in percent."""
    predictions = metrics.as_predictions([e.question for e in examples], chains, answers)
    scores = metrics.score(examples, predictions)
    return {metric: metrics.percent(values) for metric, values in scores.items()}


def knowledge(dataset: Dataset, scope: Scope, machine: Machine | None = None) -> dict[str, bool]:
    """For each fact, tell whether the PLM completes its cloze exactly, with no prompt."""
    unprompted = scope.unprompted()
    mask = "items" if unprompted.settings.mask == "items" else "object"  # one cloze for each fact
    probes = enhance_pairs(dataset.clozes, mask)
    if unprompted.tokenizer.mask >= unprompted.plm.config.vocabulary:
        return {}  # This PLM has no <mask>, so it cannot be given a cloze.
    said = _say(unprompted, [p.context for p in probes], scope.limit, machine, "knowledge")
    return {probe.target: text == probe.target for probe, text in zip(probes, said, strict=True)}


def validate(
    method: Method, pairs: Sequence[Pair], machine: Machine | None = None
) -> tuple[float, float]:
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


def _say(
    method: Method, contexts: list[Context], limit: int, machine: Machine | None, label: str
) -> list[str]:
    say = partial(method.say, limit=limit)
    return [text for text, _ in _ready(method, machine).map(say, contexts, label)]


def _ready(method: Method, machine: Machine | None) -> Machine:
    """Switch dropout off and return the machine. If none is given, the method stays where it is."""
    machine = machine or Machine(method.plm.logit_bias.device)
    method.to(machine.device).eval()
    return machine


# The paper ends here. The rest is ours.


def _read(
    reader: Method, questions: list[str], chains: Chains, scope: Scope, machine: Machine | None
) -> list[tuple[str, str]]:
    """Return each answer after its citation, which is empty unless the reader learnt to cite."""
    pairs = zip(listed(questions, "the questions"), chains, strict=True)
    contexts: list[Context] = [(question, *listed(chain, "a chain")) for question, chain in pairs]
    if not reader.settings.cite:
        return [("", text) for text in _say(reader, contexts, scope.limit, machine, "answer")]
    return list(map(split_citation, _say(reader, contexts, 2 * scope.limit, machine, "answer")))


if TYPE_CHECKING:
    from commands._asking import load as load  # `load(path).ask(question)` asks a saved run.
else:
    __getattr__ = moved_names(__name__)

if __name__ == "__main__":
    from commands.evaluate import main

    main()
