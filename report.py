"""One self-contained HTML page about a run: no scripts, no network. All data goes through `tag`."""

from collections import Counter
from html import escape
from typing import Any

import metrics
from attention import word_attention
from data import Example
from prompter import ICap
from results import cells, notes, predictions, results, showcase
from runs import Run, method_of

SAMPLES, FAILURES, PICTURES = 6, 3, 3
STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 62rem; margin: 0 auto; padding: 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccd } h3, h4 { margin: .6rem 0 .3rem }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-size: .9rem }
th, td { padding: .25rem .6rem; text-align: right; white-space: nowrap }
tr { border-bottom: 1px solid #e3e6ec } tr > :first-child { text-align: left }
.grid { display: grid; gap: .5rem 1.5rem;
        grid-template-columns: repeat(auto-fill, minmax(min(14rem, 45%), 1fr)) }
.pair { grid-template-columns: repeat(auto-fit, minmax(min(20rem, 100%), 1fr)) }
article { border: 1px solid #ccd; border-radius: 6px; padding: .3rem 1rem 1rem; margin: 1rem 0 }
ol { margin: 0; padding-left: 1.5rem } figure { margin: 0 } small { color: #566 }
.hit { color: #116329 } .miss { color: #b3261e }
.layer { display: grid; grid-template-columns: 4rem 1fr; font-size: .9rem; margin: .15rem 0 }
.layer span { padding: 0 .1rem; border-radius: 3px }
svg text { font-size: 11px; fill: #566 } polyline { fill: none; stroke-width: 1.5 }
"""


class Html(str):
    """Markup. Any other string is text."""


def tag(name: str, *children: object, **attributes: object) -> Html:
    inside = "".join(c if isinstance(c, Html) else escape(str(c)) for c in children)
    options = "".join(f' {k.rstrip("_")}="{escape(str(v))}"' for k, v in attributes.items())
    return Html(f"<{name}{options}>{inside}</{name}>")


def _table(lines: list[list[str]]) -> Html:
    rows = [
        tag("tr", *(tag("td" if i else "th", cell) for cell in line))
        for i, line in enumerate(lines)
    ]
    return tag("div", tag("table", *rows), class_="scroll")


def _curve(name: str, entries: list[dict[str, Any]]) -> Html:
    last = entries[-1]["step"]
    top = max(max(e["loss"], e.get("valid_loss", 0)) for e in entries) or 1
    shapes = [tag("path", d="M34 8V108H232", fill="none", stroke="#99a")]
    for key, colour in (("loss", "#2563eb"), ("valid_loss", "#d97706")):
        points = [
            (round(34 + 196 * e["step"] / last, 1), round(108 - 100 * e[key] / top, 1))
            for e in entries
            if key in e
        ]
        points = points[:: len(points) // 400 + 1]  # no finer than the picture
        shapes.append(
            tag("polyline", points=" ".join(f"{x},{y}" for x, y in points), stroke=colour)
        )
        shapes += [tag("circle", cx=x, cy=y, r=2.5, fill=colour) for x, y in points[-1:]]
    for x, y, label in ((0, 14, f"{top:.2g}"), (20, 110, "0"), (170, 122, f"step {last}")):
        shapes.append(tag("text", label, x=x, y=y))
    picture = tag(
        "svg", tag("title", f"Loss of {name}"), *shapes, viewBox="0 0 240 126", role="img"
    )
    return tag("figure", tag("figcaption", name), picture)


def _same(fact: str, other: str) -> bool:
    return fact.strip().lower() == other.strip().lower()


def _marked(text: str, hit: bool) -> Html:
    return tag("span", "✓ " if hit else "✗ ", text, class_="hit" if hit else "miss")


def _sample(example: Example, predicted: metrics.Prediction) -> Html:
    def chain(title: str, facts: list[str], others: list[str], needed: int) -> Html:
        items = []
        for i, fact in enumerate(facts):
            hit = any(_same(fact, other) for other in others)
            item = _marked(fact, hit) if hit or i < needed else tag("small", f"surplus: {fact}")
            items.append(tag("li", item))
        return tag("div", tag("small", title), tag("ol", *items))

    gold, recalled = list(example.facts), predicted["recalled"]
    sides = chain("Recalled", recalled, gold, len(gold)), chain("Gold", gold, recalled, len(gold))
    answer: list[object] = ["not read yet"]
    if "answer" in predicted:
        answer = [_marked(predicted["answer"], _same(predicted["answer"], example.answer))]
    return tag(
        "article",
        tag("h3", example.question),
        tag("div", *sides, class_="grid pair"),
        tag("div", "Answer: ", *answer, f" (gold: {example.answer})"),
    )


def _picture(method: ICap, question: str, facts: list[str]) -> Html:
    steps = []
    for step, fact in enumerate(facts):
        words = word_attention(method, (question, *facts[:step]))
        steps.append(tag("h4", f"Step {step + 1} recalls: {fact}"))
        for layer in range(method.prompter.config.layers if words else 0):
            strongest = max(word.weights[layer] for word in words) or 1
            line: list[object] = []
            for i, word in enumerate(words):
                weight = word.weights[layer]
                shade = f"background: rgb(255 170 0 / {weight / strongest:.2f})"
                line.append(" | " if i and word.part != words[i - 1].part else " ")
                line.append(tag("span", word.text, style=shade, title=f"{weight:.1%}"))
            label = tag("small", f"layer {layer + 1}")
            steps.append(tag("div", label, tag("div", *line), class_="layer"))
    return tag("article", tag("h3", question), *steps, class_="attention")


def first_errors(
    gold: list[Example], chains: list[list[str]], known: dict[str, bool]
) -> Counter[tuple[int, bool | None]]:
    """Chains by the step that first leaves the gold chain, and whether the PLM knew that fact."""
    counts: Counter[tuple[int, bool | None]] = Counter()
    for example, chain in zip(gold, chains, strict=True):
        for step, fact in enumerate(example.facts):
            if step >= len(chain) or not _same(fact, chain[step]):
                counts[step + 1, known.get(fact)] += 1
                break
    return counts


def _failures(run: Run, gold: list[Example], chains: list[list[str]]) -> list[Html]:
    counts = first_errors(gold, chains, run.known())
    kinds: dict[bool | None, str] = {True: "PLM knew it", False: "did not know it"}
    if any(knew is None for _, knew in counts):
        kinds[None] = "not probed"
    lines = [["first wrong step", "chains", *kinds.values()]]
    for step in sorted({step for step, _ in counts}):
        row = [counts[step, knew] for knew in kinds]
        lines.append([str(value) for value in (step, sum(row), *row)])
    summary = (
        f"{len(gold) - counts.total()} of {len(gold)} chains begin with the whole gold chain, word "
        "for word and in order. The others are counted at their first wrong step. The PLM knew a "
        "fact if it completes the fact's cloze exactly; then the prompt is what failed."
    )
    return [tag("p", summary), *([_table(lines)] if counts else [])]


def report(run: Run, row: str | None = None) -> str:
    row, result, gold = showcase(run, row), results(run), run.gold()
    predicted = predictions(run)[row]
    samples = list(zip(gold, predicted, strict=True))
    histories: dict[str, list[dict[str, Any]]] = {}
    for entry in run.history():
        histories.setdefault(entry["training"], []).append(entry)

    title = f"icap: {run.settings.dataset}, {run.settings.preset} preset, seed {run.settings.seed}"
    body = [tag("h1", title), _table(cells(result)), tag("p", " ".join(notes(result)))]
    body += [tag("h2", "Loss"), tag("p", "Blue: training. Orange: the valid split.")]
    body.append(tag("div", *(_curve(*item) for item in histories.items()), class_="grid"))
    body += [tag("h2", f"Chains of {row}"), tag("p", "The first test questions, right or wrong.")]
    body += [_sample(*sample) for sample in samples[:SAMPLES]]
    body.append(tag("h2", "What the prompter attends to"))
    method = run.load(method_of(row))
    if isinstance(method, ICap):
        legend = (
            "Attention from the prompt slots to the context, averaged over heads and slots, "
            "without special tokens. In each line the darkest word has the most weight."
        )
        body.append(tag("p", legend))
        several_hops_first = sorted(samples, key=lambda sample: len(sample[0].facts) == 1)
        body += [
            _picture(method, e.question, p["recalled"]) for e, p in several_hops_first[:PICTURES]
        ]
    else:
        body.append(tag("p", f"{row} has no prompter."))
    body += [
        tag("h2", "Why chains fail"),
        *_failures(run, gold, [p["recalled"] for p in predicted]),
    ]
    failed = [(e, p) for e, p in samples[SAMPLES:] if first_errors([e], [p["recalled"]], {})]
    body += [_sample(*sample) for sample in failed[:FAILURES]]

    meta = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head = tag("head", Html(meta), tag("title", title), tag("style", Html(STYLE)))
    return "<!doctype html>\n" + tag("html", head, tag("body", *body), lang="en") + "\n"
