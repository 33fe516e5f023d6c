"""The paper's metrics, as its authors compute them. docs/method.md says what they reward."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from _support.moved import moved_names
from _support.text import listed, tidy
from data import Example, Splits

Prediction = dict[str, Any]  # The keys are "question", "recalled" and perhaps "answer".


def _plain(text: str) -> str:
    """Return the form in which texts are compared: case, spacing and Unicode form never count."""
    return tidy(text).lower()


def contains(facts: Sequence[str], text: str) -> bool:
    return any(_plain(text) in _plain(fact) for fact in facts)


def _objects_found(example: Example, recalled: Sequence[str]) -> list[bool]:
    return [contains(recalled, entity) for entity in {triple.object for triple in example.triples}]


def _lot_steps_found(example: Example, recalled: Sequence[str]) -> list[bool]:
    second = _plain(recalled[1]) if len(recalled) > 1 else None
    return [contains(recalled[:1], example.hypernym), second == _plain(example.facts[1])]


def evidence(example: Example, recalled: Sequence[str]) -> list[bool]:
    """Tell whether each piece of gold evidence was recalled. Plain sentences have no evidence."""
    return scoring_of(example).evidence(example, recalled)


def f1(answer: str, gold: str) -> float:
    """Return the F1 of two *sets* of words, as the authors do. This is not SQuAD's F1."""
    ours, theirs = ({w.strip("?.,\"'") for w in text.lower().split()} for text in (answer, gold))
    return 2 * len(ours & theirs) / (len(ours) + len(theirs))


def lot_rule(hypothesis: str, facts: Sequence[str]) -> str:
    """Answer a LoT question from its chain, which must be a category and then a property."""
    negated = [re.search(r"\bnot\b", fact) is not None for fact in facts]
    if len(facts) != 2 or negated[0]:
        return ""
    return "no" if negated[1] != ("is the opposite of" in hypothesis) else "yes"


class Scoring(NamedTuple):
    """How a dataset is read and scored."""

    evidence: Callable[[Example, Sequence[str]], list[bool]]
    rule: Callable[[str, Sequence[str]], str] | None = None  # It replaces a trained reader.


def scoring_of(example: Example) -> Scoring:
    return Scoring(_lot_steps_found, lot_rule) if example.hypernym else Scoring(_objects_found)


def as_predictions(
    questions: Sequence[str], chains: Iterable[Iterable[str]], answers: Sequence[str] = ()
) -> list[Prediction]:
    pairs = zip(listed(questions, "the questions"), chains, strict=True)
    records = [{"question": q, "recalled": listed(chain, "a chain")} for q, chain in pairs]
    if not listed(answers, "the answers"):
        return records
    return [record | {"answer": answer} for record, answer in zip(records, answers, strict=True)]


def score_one(example: Example, prediction: Prediction) -> dict[str, float]:
    """Return the metrics that apply to this question, each from 0 to 1."""
    scores: dict[str, float] = {}
    recalled, golds = prediction["recalled"], [answer.lower() for answer in example.answers]
    if found := evidence(example, recalled):
        scores["evi_r"] = sum(found) / len(found)
        scores["evi_r_star"] = all(found)
    if golds[0] not in ("yes", "no"):
        scores["ans_r"] = any(contains(recalled, gold) for gold in golds)
        if not any(contains([example.question], gold) for gold in golds):
            scores["ans_r_hat"] = scores["ans_r"]
    answer, rule = prediction.get("answer"), scoring_of(example).rule
    if answer is None and rule:
        answer = rule(example.question, recalled)
    if answer is not None:
        scores["em"] = _plain(answer) in map(_plain, golds)
        if not rule:
            scores["f1"] = max(f1(tidy(answer), tidy(gold)) for gold in golds)
    return scores


def score(examples: list[Example], predictions: list[Prediction]) -> dict[str, list[float]]:
    """For each metric, return the scores of the questions that it applies to."""
    scores: dict[str, list[float]] = {}
    for example, prediction in zip(examples, predictions, strict=True):
        for metric, value in score_one(example, prediction).items():
            scores.setdefault(metric, []).append(float(value))
    return scores


def percent(values: Sequence[float]) -> float:
    return 100 * sum(values) / len(values)


def interval(values: Sequence[float]) -> float:
    """Return half the width of a 95% interval, in percent.

    Two 0s and two 1s are added first (the "plus four" rule), so that 100% of a few questions does
    not come out as certain.
    """
    padded = [*values, 0, 0, 1, 1]
    mean = sum(padded) / len(padded)
    return 100 * 1.96 * math.sqrt(sum((value - mean) ** 2 for value in padded)) / len(padded)


def bounds(values: Sequence[float]) -> list[float]:
    """Return the two ends of that interval (Agresti and Coull, 1998), in percent.

    Its centre is the mean with the four added values, and not the plain mean.
    """
    centre, margin = percent([*values, 0, 0, 1, 1]), interval(values)
    return [max(centre - margin, 0.0), min(centre + margin, 100.0)]


def difference(differences: Sequence[float]) -> dict[str, float]:
    """Return the mean of paired differences and its 95% interval in percent, wins and losses.

    One win and one loss are added for the interval (Bonett and Price, 2012), so that a few
    disagreements do not come out as certain.
    """
    padded = [*differences, 1, -1]
    centre = sum(padded) / len(padded)
    margin = 1.96 * math.sqrt(sum((value - centre) ** 2 for value in padded)) / len(padded)
    return {
        "difference": percent(differences),
        "low": 100 * max(centre - margin, -1),
        "high": 100 * min(centre + margin, 1),
        "wins": sum(value > 1e-9 for value in differences),
        "losses": sum(value < -1e-9 for value in differences),
    }


def overlap(splits: Splits) -> dict[str, dict[str, int]]:
    """Count the valid and test questions by the share of their facts that training also has."""
    seen = {fact for example in splits["train"] for fact in example.facts}
    counts = {}
    for split in ("valid", "test"):
        shares = [sum(f in seen for f in e.facts) / len(e.facts) for e in splits[split]]
        counts[split] = {
            "n": len(shares),
            "none": shares.count(0),
            "under_half": sum(0 < share < 0.5 for share in shares),
            "half_or_more": sum(0.5 <= share < 1 for share in shares),
            "all": shares.count(1),
        }
    return counts


if not TYPE_CHECKING:
    __getattr__ = moved_names(__name__)
