"""The report about one run. This file gathers what it shows, and `templates/` lays the page out."""

from functools import partial
from typing import Any, NamedTuple

from data import Example
from evaluate import score_one
from icap.attention import word_attention
from icap.checkpoints import losses_in
from icap.report import compare, failures, figures, probing, results, scoring, sharing
from icap.report.pooling import Group, Scored
from icap.report.steps import describe_step, details
from icap.rows import Row
from icap.runs.values import flat
from prompter import ICap, Method

SAMPLES = 6
PICTURES = 3
PROBED = 50  # A probe recalls each chain four times, so the page takes only this many questions.


class Marked(NamedTuple):
    """A recalled fact, as the page shows it."""

    fact: str
    mark: str  # "hit", "miss", "repeat" or "surplus"


def report(group: Group, wanted: str | None = None, by_hops: bool = False) -> sharing.Report:
    row = results.showcase(group.run, wanted, list(group.scores))
    series = [(str(name), seeds, 0) for name, seeds in group.seeds.items()]
    panels = figures.score_panels(series, "by row", by_hops)
    records = scoring.records(group.scores, by_hops)
    for record in records:
        record["trained"] = group.run.trained.get(record["row"].training, 0)
    return sharing.Report(partial(_page, group, row, panels), panels, records, group.cautions)


def _page(group: Group, row: Row, panels: list[figures.Panel]) -> str:
    (scored,) = group.runs
    run = group.run
    result = results.results(group)
    method = run.load(row.training)
    show = partial(sharing.last_part, hub_names=run.revisions)
    # Beside each of the row's chains stands that of the best other method.
    others = [r for r in scored.scores if r.recalls and r.family != row.family and not r.kind]
    others.sort(key=lambda r: (r == "unprompted", -sum(result["rows"][r].values())))
    misses, counts = failures.of_run(scored, row)
    return sharing.render(
        "run.html",
        title="icap: {dataset}, {preset} preset, seed {seed}".format(**vars(run.settings)),
        scored=scored,
        taught=run.taught(),
        scores=results.cells(group, result),
        cautions=group.cautions,
        notes=results.notes(group, result),
        panels=panels,
        by_hops=scoring.table_by_hops(group.scores),
        commands=[sharing.without_folders(command, run.revisions) for command in run.commands],
        history=compare.history(run, show),
        settings={
            k: show(compare.spelt(value), f"--{k}") for k, value in flat(run.settings).items()
        },
        losses=_loss_panels(scored),
        shown=[row, *others[:1]],
        samples=range(len(run.gold))[:SAMPLES],
        marks=marks,
        score_one=score_one,
        probe=probing.probe(run, Row(row.training), method, run.gold[:PROBED]),
        pictures=_pictures(scored, row, method),
        failure_summary=failures.summary(counts),
        failure_tables=failures.tables(counts),
        failed_samples=[miss.question for miss in misses if miss.question >= SAMPLES][:3],
    )


def marks(example: Example, recalled: list[str]) -> list[Marked]:
    """A gold fact is a hit only the first time that it is said."""
    gold = [fact.lower() for fact in example.facts]
    lowered = [fact.lower() for fact in recalled]
    marked = []
    for j, fact in enumerate(recalled):
        if lowered[j] in gold and lowered[: j + 1].count(lowered[j]) <= gold.count(lowered[j]):
            mark = "hit"
        elif j >= len(gold):
            mark = "surplus"
        else:
            mark = "repeat" if lowered[j] in lowered[:j] else "miss"
        marked.append(Marked(fact, mark))
    return marked


def _loss_panels(scored: Scored) -> list[figures.LossPanel]:
    """Draw each training's loss beside its valid loss, and then each of its other losses."""
    log = scored.run.log
    panels = []
    for name, key in dict.fromkeys((entry["training"], key) for entry in log for key in entry):
        train = figures.Curve("train", losses_in(log, name, key), 0)
        if key == "loss":
            valid = figures.Curve("valid", losses_in(log, name, "valid_loss"), 1)
            panels.append(figures.LossPanel(name, [train, valid]))
        elif key.endswith("_loss") and key != "valid_loss" and any(train.losses.values()):
            panels.append(figures.LossPanel(f"{name}: {key}", [train]))
    return panels


def _pictures(scored: Scored, row: Row, method: Method) -> dict[str, list[Any]]:
    """For the first few questions of several hops, describe each step of the row's recall."""
    pictures: dict[str, list[Any]] = {}
    pairs = zip(scored.run.gold, scored.predictions[row], strict=True)
    for example, prediction in sorted(pairs, key=lambda pair: len(pair[0].facts) == 1)[:PICTURES]:
        chain = prediction["recalled"]
        for j, fact in enumerate(chain):
            context = (example.question, *chain[:j])
            words = word_attention(method, context) if isinstance(method, ICap) else []
            description = details(describe_step(method, context))
            if description:
                pictures.setdefault(example.question, []).append((fact, description, words))
    return pictures
