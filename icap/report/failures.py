"""Why chains fail: `evaluate.py --errors`, and the same tables on a run's page.

A chain fails if it lacks some of its evidence, as Evi.R* counts that. Plain sentences have no
Evi.R*, so there `exact` decides. A chain is counted once, by the first gold fact that it lacks.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import evaluate
from data import Example, Prediction, Template, Triple
from icap.markdown import Table, markdown
from icap.report.pooling import Scored
from icap.report.scoring import Output
from icap.rows import Row
from icap.text import look

CAUSES = {
    "relation": "relation never asked",
    "subject": "wrong subject",
    "object": "wrong object",
    "sentence": "sentence never said",
}
Counts = dict[str, Any]  # docs/formats.md lists the keys.


class Miss(NamedTuple):
    question: int  # its index in the split
    hop: int  # the missing fact's place in the gold chain, from 1
    fact: str
    relation: str  # This is empty for a plain sentence.
    cause: str
    is_short: bool  # whether the recalled chain has fewer facts than the gold one


def find(
    examples: list[Example],
    predictions: list[Prediction],
    template: Template,
    relations: Sequence[str],
) -> list[Miss]:
    misses = []
    for i, (example, prediction) in enumerate(zip(examples, predictions, strict=True)):
        triple_of = {template.text(triple): triple for triple in example.triples}
        hits = _hits(example, prediction, triple_of)
        if all(hits):
            continue
        j = hits.index(False)
        fact = example.facts[j]
        triple = triple_of.get(fact)
        recalled = (template.parse(text, relations) for text in prediction["recalled"])
        relation = triple.relation if triple else ""
        cause = _cause(triple, recalled) if triple else "sentence"
        is_short = len(prediction["recalled"]) < len(example.facts)
        misses.append(Miss(i, j + 1, fact, relation, cause, is_short))
    return misses


def _hits(example: Example, prediction: Prediction, triple_of: dict[str, Triple]) -> list[bool]:
    """Apply the metric to each gold fact on its own."""
    if example.hypernym:
        return evaluate.evidence(example, prediction["recalled"])
    hits = []
    for fact in example.facts:
        triples = (triple_of[fact],) if fact in triple_of else ()
        scores = evaluate.score_one(replace(example, facts=(fact,), triples=triples), prediction)
        hits.append(bool(scores.get("evi_r_star", True) if example.triples else scores["exact"]))
    return hits


def _cause(gold: Triple, recalled: Iterable[Triple | None]) -> str:
    asked = [triple for triple in recalled if triple and triple.relation == gold.relation]
    if not asked:
        return "relation"
    if all(look(triple.subject).lower() != look(gold.subject).lower() for triple in asked):
        return "subject"
    return "object"


def of_run(scored: Scored, row: Row) -> tuple[list[Miss], Counts]:
    run = scored.run
    template = Template(run.settings.template)
    misses = find(run.gold, scored.predictions[row], template, run.relations)
    return misses, {"row": row} | counts(misses, len(run.gold), run.known())


def counts(misses: list[Miss], questions: int, known: dict[str, bool] | None = None) -> Counts:
    """Count the misses by cause: in all, by hop and by relation. A run also has `known`."""
    causes = [cause for cause in CAUSES if cause != "sentence"]
    if any(miss.cause == "sentence" for miss in misses):
        causes = [*causes, "sentence"] if any(miss.relation for miss in misses) else ["sentence"]

    def by_cause(some: Iterable[Miss]) -> dict[str, int]:
        return dict.fromkeys(causes, 0) | Counter(miss.cause for miss in some)

    hops = sorted({miss.hop for miss in misses})
    relations = Counter(miss.relation for miss in misses if miss.relation).most_common()
    result: Counts = {"n": questions, "failed": len(misses), "causes": by_cause(misses)}
    result["too_short"] = sum(miss.is_short for miss in misses)
    result["by_hop"] = {str(hop): by_cause(m for m in misses if m.hop == hop) for hop in hops}
    result["by_relation"] = {
        r: by_cause(m for m in misses if m.relation == r) for r, _ in relations
    }
    if known and all(miss.fact in known for miss in misses):
        result["not_known"] = sum(not known[miss.fact] for miss in misses)
    return result


def summary(result: Counts) -> str:
    """Say what was counted. The counts do not show which part is to blame, so this names none."""
    text = f"{result['failed']} of {result['n']} chains"
    if "row" in result:
        text += f" of {result['row']}"
    text += " lack a gold fact."
    if result["failed"]:
        text += " Each is counted by the first fact that it lacks."
        if result.get("not_known"):
            text += f" In {result['not_known']}, the PLM cannot complete that fact's cloze either."
        elif "not_known" in result:
            text += " The PLM can complete the cloze of each such fact."
        if result["too_short"]:
            text += f" {result['too_short']} of the chains ended with fewer facts than they need."
    return text


def tables(result: Counts) -> list[Table]:
    def table(title: str, rows: dict[str, dict[str, int]]) -> Table:
        lines = [[title, "chains", *(CAUSES[cause] for cause in result["causes"])]]
        for name, numbers in rows.items():
            lines.append([name, str(sum(numbers.values())), *map(str, numbers.values())])
        return lines

    if not result["failed"]:
        return []
    by_hop = table("hop", result["by_hop"] | {"all": result["causes"]})
    return [by_hop, table("relation", result["by_relation"])] if result["by_relation"] else [by_hop]


def output(result: Counts, cautions: list[str]) -> Output:
    printed = Output(result, [summary(result), *map(markdown, tables(result))])
    printed.add_cautions(cautions)
    return printed
