"""Why chains fail: `evaluate.py --errors`, and the same tables on a run's page.

A chain fails if it lacks some of its evidence, as Evi.R* counts that. Plain sentences have no
Evi.R*, so there `exact` decides. A chain is counted once, by the first gold fact that it lacks.
"""

import argparse
from dataclasses import replace

import evaluate
from data import Example, Prediction, Template
from icap import rows
from icap.files import Record
from icap.runs import Run
from icap.tools import predictions

CAUSES = {
    "relation": "relation never asked",
    "subject": "wrong subject",
    "object": "wrong object",
    "sentence": "sentence never said",
}


def main(args: argparse.Namespace) -> rows.Output:
    if args.predictions:
        file = predictions.read(args)
        result = count(file.examples, file.predictions, file.template, {})
        cautions = file.cautions
    else:
        run = Run.open(args.runs[0])
        result = of_run(run, run.choose_row(args.row, run.rows()))
        cautions = run.cautions()
    result |= {"cautions": cautions} if cautions else {}
    return [result], [summary(result), *map(rows.markdown, tables(result)), *cautions]


def of_run(run: Run, row: str) -> Record:
    template = Template(run.settings.template)
    return {"row": row} | count(run.gold, run.predictions(row), template, run.known())


def hits(example: Example, prediction: Prediction, template: Template) -> list[bool]:
    """Apply the metric to each gold fact on its own."""
    if example.hypernym:
        return evaluate.evidence(example, prediction["recalled"])
    found = []
    for fact in example.facts:
        triples = tuple(triple for triple in example.triples if template.text(triple) == fact)
        scores = evaluate.score_one(replace(example, facts=(fact,), triples=triples), prediction)
        found.append(bool(scores.get("evi_r_star", True) if example.triples else scores["exact"]))
    return found


def count(
    examples: list[Example], predicted: list[Prediction], template: Template, known: dict[str, bool]
) -> Record:
    """Count the failures by cause: in all, by hop and by relation. docs/formats.md has the keys."""
    relations = {triple.relation for example in examples for triple in example.triples}
    zeros = dict.fromkeys(list(CAUSES)[:3] if relations else ["sentence"], 0)
    result: Record = {"n": len(examples), "failed": 0, "too_short": 0, "causes": zeros.copy()}
    result |= {"by_hop": {}, "by_relation": {}} | ({"not_known": 0} if known else {})
    for example, prediction in zip(examples, predicted, strict=True):
        found = hits(example, prediction, template)
        if all(found):
            continue
        hop = found.index(False)
        tallies = [result["causes"], result["by_hop"].setdefault(str(hop + 1), zeros.copy())]
        cause = "sentence"
        for gold in [t for t in example.triples if template.text(t) == example.facts[hop]][:1]:
            said = filter(
                None, (template.parse(fact, relations) for fact in prediction["recalled"])
            )
            subjects = [
                triple.subject.lower() for triple in said if triple.relation == gold.relation
            ]
            cause = "object" if gold.subject.lower() in subjects else "subject"
            cause = cause if subjects else "relation"
            tallies.append(result["by_relation"].setdefault(gold.relation, zeros.copy()))
        for tally in tallies:
            tally[cause] += 1
        result["failed"] += 1
        result["too_short"] += len(prediction["recalled"]) < len(example.chain)
        if known:
            result["not_known"] += known.get(example.facts[hop]) is False
    return result


def summary(result: Record) -> str:
    text = "{failed} of {n} chains of {row} lack a gold fact.".format(
        **{"row": "the file"} | result
    )
    if result.get("not_known"):
        text += f" In {result['not_known']}, the PLM cannot complete that fact's cloze either."
    if result["too_short"]:
        text += f" {result['too_short']} of the chains ended with fewer facts than they need."
    return text


def tables(result: Record) -> list[rows.Table]:
    def table(title: str, counts: dict[str, dict[str, int]]) -> rows.Table:
        lines = {
            name: {CAUSES[c]: str(n) for c, n in counts[name].items()} for name in sorted(counts)
        }
        return rows.table(title, lines)

    both = {"hop": result["by_hop"], "relation": result["by_relation"]}
    return [table(title, counts) for title, counts in both.items() if counts]
