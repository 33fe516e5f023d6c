"""`evaluate.py RUN --probe`: change what the PLM is given, and see what the prompts were doing."""

import random
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import torch

import evaluate
from data import Context, Example, Pair, step_pairs
from icap.errors import UserError
from icap.markdown import Table, markdown
from icap.report import results, scoring
from icap.report.cautions import cautions
from icap.report.scoring import Output
from icap.rows import KINDS, Row
from icap.runs.folder import Run
from model import Prompts
from prompter import Method, next_facts

WAYS = {
    "own": "its own prompts",
    "mean": "the mean prompt",
    "swapped": "another step's prompts",
    "no_context": "no context for the PLM",
}
_MOST_AVERAGED = 256  # steps


class Probe(NamedTuple):
    scores: dict[str, scoring.Scores]  # for each of the `WAYS`
    transplant: dict[str, float]  # docs/formats.md lists the keys.

    def table(self) -> Table:
        return scoring.table({WAYS[way]: self.scores[way] for way in WAYS}, "recall with")

    def sentences(self) -> list[str]:
        n = scoring.means(self.scores["own"])["n"]
        lines = [f"{n} test questions; brackets hold a 95% interval."]
        if self.transplant:
            lines.append(
                "{n} steps were given the prompts of a step with another relation and another "
                "subject. The PLM said the other relation in {relation:.1f}% of them, and the "
                "other subject in {subject:.1f}%.".format(**self.transplant)
            )
        return lines


def report(run: Run, wanted: str | None, by_hops: bool) -> Output:
    row = results.showcase(run, wanted, run.usable_rows(), kind="")
    found = probe(run, row, run.load(row.training), run.gold)
    if not found:
        raise UserError(f"{row} has no prompt vectors of a fixed length. Choose another --row.")
    result: dict[str, Any] = {way: scoring.means(scores) for way, scores in found.scores.items()}
    output = Output({"row": row} | result, [f"The prompts of {row}:", markdown(found.table())])
    if found.transplant:
        output.json["transplant"] = found.transplant
    output.blocks.append("\n".join(found.sentences()))
    output.add_cautions(cautions(run))
    if by_hops:
        output.add_by_hops(found.scores)
    return output


def probe(run: Run, row: Row, method: Method, examples: list[Example]) -> Probe | None:
    """Recall in each of the four ways. The result is None for a method that has no mean prompt."""
    steps = (KINDS[row.kind].pairs or step_pairs)(examples)
    contexts = list(dict.fromkeys(step.context for step in steps))
    mean = mean_prompt(method, contexts)
    if all(part is None for part in vars(mean).values()):
        return None

    def another(own: Context) -> Context:
        others = [step for step in random.sample(contexts, min(2, len(contexts))) if step != own]
        return others[0] if others else own

    def swapped(batch: list[Context]) -> Prompts:
        return method.prompt(list(map(another, batch)))[0]

    blind: Any = copy(method)
    blind.source = lambda context: method.tokenizer.join(())
    changed = [method, prompted(method, lambda _: mean), prompted(method, swapped), blind]

    questions = [example.question for example in examples]
    scope = run.scope(method)
    scores = {}
    for way, variant in zip(WAYS, changed, strict=True):
        chains = evaluate.recall_chains(variant, questions, scope, row.kind, run.machine)
        scores[way] = scoring.score(examples, [{"recalled": list(chain)} for chain in chains])
    return Probe(scores, transplant(run, method, steps))


def prompted(method: Method, prompts_for: Callable[[list[Context]], Prompts]) -> Method:
    """Return the same method, with other prompts. Its stopper still reads the real context."""
    changed: Any = copy(method)
    changed.prompt = lambda contexts: (prompts_for(contexts), method.prompt(contexts)[1])
    return changed


@torch.no_grad()
def mean_prompt(method: Method, contexts: list[Context]) -> Prompts:
    """Average what the method writes for these contexts. A static prompt stays exactly as it is.

    Prompts whose length depends on the context have no mean, so then the result is empty.
    """
    some = random.Random(0).sample(contexts, min(len(contexts), _MOST_AVERAGED))
    sums: dict[str, Any] = {}
    for context in some:
        for name, part in vars(method.prompt([context])[0]).items():
            if part is None:
                continue
            if name in sums and sums[name].shape != part.shape:
                return Prompts()
            sums[name] = sums.get(name, 0) + part.cpu().double()
    device = method.plm.logit_bias.device
    return Prompts(**{name: (total / len(some)).float().to(device) for name, total in sums.items()})


def transplant(run: Run, method: Method, steps: list[Pair]) -> dict[str, float]:
    """Give each gold step another one's prompts, and count what the PLM then takes from them.

    Only steps that differ in both the relation and the subject can show whose fact was said.
    """
    template = method.parts.template
    triple_of = {template.text(t): t for example in run.gold for t in example.triples}
    hosts = [step for step in steps if step.target in triple_of]
    rng = random.Random(0)
    trials = []
    for host in hosts:
        ours = triple_of[host.target]
        for donor in rng.sample(hosts, min(len(hosts), 50)):
            theirs = triple_of[donor.target]
            if theirs.relation != ours.relation and theirs.subject != ours.subject:
                trials.append((host.context, donor.context, theirs))
                break

    def compare(batch: list[Any]) -> list[tuple[bool, bool]]:
        contexts, donors, triples = map(list, zip(*batch, strict=True))
        receiver = prompted(method, lambda _: method.prompt(donors)[0])
        parse = partial(template.parse, relations=run.relations)
        said = [parse(fact or "") for fact, _ in next_facts(receiver, contexts, run.limit)]
        return [
            (ours.relation == theirs.relation, ours.subject == theirs.subject)
            if ours
            else (False, False)
            for ours, theirs in zip(said, triples, strict=True)
        ]

    if not trials:
        return {}
    outcomes = evaluate.in_batches(method, run.machine, compare, trials, "transplant")
    relation, subject = map(evaluate.percent, zip(*outcomes, strict=True))
    return {"n": len(trials), "relation": relation, "subject": subject}
