"""`evaluate.py RUN --probe`: change what the PLM is given, and see what the prompts were doing."""

import argparse
import random
from collections.abc import Callable
from copy import copy
from typing import Any

import torch

import evaluate
from data import Context, Pair, single_pass_pairs, step_pairs
from icap import rows
from icap.errors import UserError
from icap.runs import Run
from icap.tools.compare import add_by_hops
from model import Prompts
from prompter import Method, next_facts

WAYS = {
    "own": "its own prompts",
    "mean": "the mean prompt",
    "swapped": "another step's prompts",
    "no_context": "no context for the PLM",
}
TRANSPLANT = (
    "{n} steps were given the prompts of a step with another relation and another subject. The PLM "
    "said the other relation in {relation:.1f}% of them, and the other subject in {subject:.1f}%."
)


def main(args: argparse.Namespace) -> rows.Output:
    run = Run.open(args.runs[0]).on(args.device, args.dtype)
    row = run.choose_row(args.row, run.usable_rows(), kind="")
    method = run.load(row.training)
    steps = (single_pass_pairs if row.kind == "single" else step_pairs)(run.gold)
    scope = run.scope(method.parts)
    scores = {}
    for way, variant in zip(WAYS, variants(method, steps), strict=True):
        questions = [example.question for example in run.gold]
        chains = evaluate.recall_chains(variant, questions, scope, row.kind, run.machine)
        scores[way] = evaluate.by_question(run.gold, [{"recalled": list(c)} for c in chains])

    result: rows.Results = {"row": row} | {way: rows.means(scores[way]) for way in WAYS}
    optional = {"transplant": transplant(run, method, steps), "cautions": run.cautions(True)}
    result |= {key: value for key, value in optional.items() if value}
    table = rows.table(f"{row}, with", {WAYS[way]: rows.cells(scores[way]) for way in WAYS})
    blocks = [rows.markdown(table), *result.get("cautions", ())]
    blocks += [TRANSPLANT.format(**result["transplant"])] if "transplant" in result else []
    return [result], blocks + ([add_by_hops(result, scores)] if args.by_hops else [])


def variants(method: Method, steps: list[Pair]) -> list[Method]:
    """Return the method in each of the `WAYS`."""
    contexts = list(dict.fromkeys(step.context for step in steps))
    mean = mean_prompt(method, contexts)

    def another(own: Context) -> Context:
        others = [step for step in random.sample(contexts, min(2, len(contexts))) if step != own]
        return others[0] if others else own

    swapped = prompted(method, lambda batch: method.prompt(list(map(another, batch)))[0])
    blind: Any = copy(method)
    blind.source = lambda context: method.tokenizer.join(())
    blind.prompt = method.prompt  # The prompter is still the original, which sees the context.
    return [method, prompted(method, lambda _: mean), swapped, blind]


def prompted(method: Method, prompts_for: Callable[[list[Context]], Prompts]) -> Method:
    """Return the same method, with other prompts. Its stopper still reads the real context."""
    changed: Any = copy(method)
    changed.prompt = lambda contexts: (prompts_for(contexts), method.prompt(contexts)[1])
    return changed


@torch.no_grad()
def mean_prompt(method: Method, contexts: list[Context]) -> Prompts:
    """Average what the method writes for up to 256 contexts. A static prompt stays as it is."""
    some = random.Random(0).sample(contexts, min(len(contexts), 256))
    written = [vars(method.prompt([context])[0]) for context in some]
    parts = {
        key: [each[key] for each in written] for key in written[0] if written[0][key] is not None
    }
    if not parts or any(len({part.shape for part in each}) > 1 for each in parts.values()):
        raise UserError("the method has no prompt vectors of a fixed length. Choose another --row.")
    means: Any = {key: sum(part.cpu().double() for part in parts[key]) / len(some) for key in parts}
    return Prompts(
        **{key: mean.float().to(method.plm.logit_bias.device) for key, mean in means.items()}
    )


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

    def say(batch: list[Any]) -> list[Any]:
        receiver = prompted(method, lambda _: method.prompt([donor for _, donor, _ in batch])[0])
        outputs = next_facts(receiver, [host for host, _, _ in batch], run.limit)
        return [template.parse(fact or "", run.relations) for fact, _ in outputs]

    said = evaluate.in_batches(method, run.machine, say, trials, "transplant")
    pairs = [(ours, theirs) for ours, (_, _, theirs) in zip(said, trials, strict=True) if ours]
    counts = {
        "relation": sum(ours.relation == theirs.relation for ours, theirs in pairs),
        "subject": sum(ours.subject == theirs.subject for ours, theirs in pairs),
    }
    return {"n": len(trials)} | {k: 100 * counts[k] / len(trials) for k in counts} if trials else {}
