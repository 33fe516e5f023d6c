"""The report about one run. This file gathers what it shows, and `templates/` lays the page out."""

from functools import partial
from typing import Any, NamedTuple

from data import Example
from evaluate import by_metric, means
from icap.attention import word_attention
from icap.checkpoints import read_log
from icap.markdown import Table
from icap.report import compare, failures, figures, results, sharing
from icap.report.results import Results, Scored
from icap.report.steps import describe_step, details
from icap.rows import Row
from icap.runs.values import flat
from icap.text import counted
from prompter import ICap

SAMPLES = 6
PICTURES = 3


class Marked(NamedTuple):
    """A recalled fact, as the page shows it."""

    fact: str
    mark: str  # "hit", "miss", "repeat" or "surplus"


def report(scored: Scored, wanted: str | None = None) -> sharing.Report:
    row = results.showcase(scored.run, wanted)
    result = results.results(scored)
    panels = _score_panels(result)
    table: list[list[Any]] = [["row", "metric", "score", "low", "high", "questions", "trained"]]
    for name, scores in scored.scores.items():
        for metric, values in by_metric(scores).items():
            score = [result["rows"][name][metric], *result["bounds"][name][metric]]
            table.append([name, metric, *score, len(values), result["parameters"][name]])
    return sharing.Report(partial(_page, scored, row, result, panels), panels, table)


def _score_panels(result: Results) -> list[figures.Panel]:
    rows = result["rows"]
    panels: list[figures.Panel] = []
    for metric in results.headline({metric for scores in rows.values() for metric in scores}):
        dots = [
            figures.Dot(row, scores[metric], result["bounds"][row][metric], [], 0)
            for row, scores in rows.items()
            if metric in scores
        ]
        name = results.heading(metric)
        panels.append(figures.ScorePanel(f"{name} by row", name, dots))
    return panels


def _page(scored: Scored, row: Row, result: Results, panels: list[figures.Panel]) -> str:
    run = scored.run
    show = partial(sharing.last_part, hub_names=run.revisions)
    # Beside each of the row's chains stands that of the best other method.
    others = [r for r in scored.scores if r.recalls and r.family != row.family and not r.kind]
    others.sort(key=lambda r: (r == "unprompted", -sum(means(scored.scores[r]).values())))
    misses = failures.of_run(scored, row)
    counts = failures.counts(misses, len(run.gold), run.known()) | {"row": row}
    return sharing.render(
        "run.html",
        title="icap: {dataset}, {preset} preset, seed {seed}".format(**vars(run.settings)),
        scored=scored,
        taught=run.taught(),
        scores=results.cells(result),
        notes=results.notes(result),
        panels=panels,
        by_hops=_by_hops(scored),
        commands=[sharing.without_folders(command, run.revisions) for command in run.commands],
        history=compare.history(run, show),
        settings={key: show(compare.spelt(value)) for key, value in flat(run.settings).items()},
        losses=_loss_panels(scored),
        shown=[row, *others[:1]],
        samples=range(len(run.gold))[:SAMPLES],
        marks=marks,
        pictures=_pictures(scored, row),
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


def _by_hops(scored: Scored) -> Table:
    """Tabulate the main metrics by the length of the gold chain."""
    hops = [len(example.facts) for example in scored.run.gold]
    lengths = sorted(set(hops))
    lines = [["row", "metric", *(f"{counted(n, 'hop')} ({hops.count(n)})" for n in lengths)]]
    for row, scores in scored.scores.items():
        each = [means([s for s, h in zip(scores, hops, strict=True) if h == n]) for n in lengths]
        for metric in results.headline(means(scores)):
            cells = (f"{mean[metric]:.1f}" if metric in mean else "" for mean in each)
            lines.append([row, results.heading(metric), *cells])
    return lines


def _loss_panels(scored: Scored) -> list[figures.LossPanel]:
    log = read_log(scored.run.path)
    panels = []
    for name in dict.fromkeys(entry["training"] for entry in log):
        train = figures.curve(log, name, "loss", "train", 0)
        valid = figures.curve(log, name, "valid_loss", "valid", 1)
        panels.append(figures.LossPanel(name, [train, valid]))
    return panels


def _pictures(scored: Scored, row: Row) -> dict[str, list[Any]]:
    """For the first few questions of several hops, describe each step of the row's recall."""
    method = scored.run.load(row.training)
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
