"""What the two HTML pages say: one about a run, and one about a sweep of runs."""

from collections import Counter
from collections.abc import Collection, Iterable
from itertools import cycle
from typing import Any

import metrics
import pages
from attention import nearest_words, word_attention
from changes import flat
from compare import NOTE, Arm, arms, headline, section, spelt
from data import Example
from errors import UserError
from flags import command_of
from pages import COLOURS, page
from pages import STYLE as STYLE
from pages import Html as Html
from pages import tag as tag
from prompter import ICap, Method
from results import COLUMNS, cells, notes, predictions, results, showcase
from rows import KINDS, Row
from runs import Run

SAMPLES, FAILURES, PICTURES = 6, 3, 3
_MEANINGS = {
    "unprompted": "The enhanced PLM with no prompt: the floor of recall.",
    "icap": "A prompter writes new prompts from the question and the facts so far.",
    "prompt": "Prompt-Tuning: the same prompt vectors at every step.",
    "prefix": "Prefix-Tuning: the same extra keys and values in every layer, at every step.",
    "finetune": "No prompt; the PLM itself is trained to recall.",
    "pointer": "A prompter writes a cloze: it picks a relation and points at a subject.",
    "qa": "The PLM is trained to answer with no chain.",
    "oracle": "The reader on gold chains: the ceiling of answering.",
    "-single": "The whole chain in one pass, not a fact at a time.",
    "-stopper": "The same chains, cut where the stopper says to stop.",
    "-reask": "After each step, the PLM fills in the fact's object again from its cloze.",
    "trained": "The number of trained parameters.",
    "Evi.R": "The share of a question's gold objects that its chain contains.",
    "Evi.R*": "The share of questions whose chain contains all of them.",
    "Ans.R": "The share of chains that contain the answer, unless that is yes or no.",
    "Ans.R^": "The same, without the questions that contain their own answer.",
    "EM": "The share of answers that are exactly right.",
    "F1": "The overlap of the answer's words with the gold answer's.",
}
_Predicted = dict[str, list[metrics.Prediction]]  # by row


def _legend(lines: list[list[str]]) -> Html:
    rows = [Row.parse(line[0]) for line in lines[1:]]
    shown = {*lines[0], *(row.family for row in rows), *(f"-{row.kind}" for row in rows)}
    return pages.glossary({term: text for term, text in _MEANINGS.items() if term in shown})


def _by_hops(gold: list[Example], predicted: _Predicted) -> list[Html]:
    lengths, blocks = Counter(len(example.facts) for example in gold), []
    scores: dict[tuple[str, str, int], list[float]] = {}
    for row, own in predicted.items():
        for example, prediction in zip(gold, own, strict=True):
            for metric, score in metrics.score_one(example, prediction).items():
                if metric == "em" or Row.parse(row).recalls:
                    scores.setdefault((metric, row, len(example.facts)), []).append(score)
    for metric in headline({metric for metric, _, _ in scores}):
        lines = [[COLUMNS[metric], *(f"{n} hop{'s' * (n > 1)}" for n in sorted(lengths))]]
        lines.append(["questions", *(str(lengths[n]) for n in sorted(lengths))])
        for row in predicted:
            found = [scores.get((metric, row, n)) for n in sorted(lengths)]
            if any(found):
                lines.append([row, *(f"{metrics.percent(v):.1f}" if v else "" for v in found)])
        blocks.append(pages.table(lines))
    return blocks


def _losses(run: Run) -> dict[str, list[dict[str, Any]]]:
    histories: dict[str, list[dict[str, Any]]] = {}
    for entry in run.history():
        histories.setdefault(entry["training"], []).append(entry)
    return histories


def _points(entries: list[dict[str, Any]], key: str) -> list[tuple[float, float]]:
    return [(entry["step"], entry[key]) for entry in entries if key in entry]


def _same(fact: str, other: str) -> bool:
    return fact.strip().lower() == other.strip().lower()


def _marked(text: str, hit: bool) -> Html:
    return tag("span", "✓ " if hit else "✗ ", text, class_="hit" if hit else "miss")


def _chain(title: str, facts: list[str], gold: Iterable[str], taught: Collection[str]) -> Html:
    items, gold = [], list(gold)
    for i, fact in enumerate(facts):
        hit = any(_same(fact, other) for other in gold)
        item = _marked(fact, hit) if hit or i < len(gold) else tag("small", f"surplus: {fact}")
        if facts[: i + 1].count(fact) > max(gold.count(fact), 1):
            item = tag("small", f"repeated: {fact}")
        invented = [" ", tag("mark", "never taught")] if taught and fact not in taught else []
        items.append(tag("li", item, *invented))
    return tag("div", tag("small", title), tag("ol", *items))


def _sample(example: Example, own: dict[str, metrics.Prediction], taught: Collection[str]) -> Html:
    """Show one question with each of these rows' chains, beside its gold chain."""
    sides = []
    for row, predicted in own.items():
        answer: object = "not read yet"
        if "answer" in predicted:
            answer = _marked(predicted["answer"], bool(metrics.score_one(example, predicted)["em"]))
        chain = _chain(row, predicted["recalled"], example.facts, taught)
        sides.append(tag("div", chain, "Answer: ", answer))
    facts = tag("ol", *(tag("li", fact) for fact in example.facts))
    sides.append(tag("div", tag("small", "Gold"), facts, f"Answer: {' or '.join(example.answers)}"))
    return tag("article", tag("h3", example.question), tag("div", *sides, class_="grid pair"))


def _baseline(row: str, result: dict[str, Any]) -> list[str]:
    """Return the other method that recalls best, in a list that is empty if there is none."""
    rows = [Row.parse(name) for name in result["rows"]]
    others = [str(r) for r in rows if r.recalls and KINDS[r.kind].pairs]
    others = [name for name in others if Row.parse(name).family != Row.parse(row).family]
    scores = {name: result["rows"][name] for name in others}
    ranked = sorted(others, key=lambda n: [-scores[n][m] for m in headline(scores[n])])
    return sorted(ranked, key=lambda name: name == "unprompted")[:1]


def _layers(method: ICap, context: tuple[str, ...]) -> list[Html]:
    words, layers = word_attention(method, context), []
    for layer in range(method.prompter.config.layers if words else 0):
        strongest = max(word.weights[layer] for word in words) or 1
        line: list[object] = []
        for i, word in enumerate(words):
            weight = word.weights[layer]
            shade = f"background: rgb(255 170 0 / {weight / strongest:.2f})"
            line.append(" | " if i and word.part != words[i - 1].part else " ")
            line.append(tag("span", word.text, style=shade, title=f"{weight:.1%}"))
        label = tag("small", f"layer {layer + 1}")
        layers.append(tag("div", label, tag("div", *line), class_="layer"))
    return layers


def _picture(method: Method, question: str, facts: list[str]) -> list[Html]:
    steps = []
    for step, fact in enumerate(facts):
        context = (question, *facts[:step])
        inside = _layers(method, context) if isinstance(method, ICap) else []
        if cloze := method.written_cloze(context):
            asked = tag("div", "<mask>".join(cloze))
            inside.append(tag("div", tag("small", "asked"), asked, class_="layer"))
        if nearest := nearest_words(method, context):
            words = " · ".join(f"{word} {cosine:.2f}" for word, cosine in nearest)
            inside.append(tag("div", tag("small", "nearest"), tag("div", words), class_="layer"))
        steps += [tag("h4", f"Step {step + 1} recalls: {fact}"), *inside] if inside else []
    return [tag("article", tag("h3", question), *steps, class_="attention")] if steps else []


def first_errors(
    gold: list[Example], chains: list[list[str]], known: dict[str, bool]
) -> Counter[tuple[int, bool | None]]:
    """Count chains by their first wrong step, and by whether the PLM knew that step's fact."""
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
    return [tag("p", summary), *([pages.table(lines)] if counts else [])]


def report(run: Run, row: str | None = None) -> str:
    """Return the page about one run."""
    row, result, gold, taught = showcase(run, row), results(run), run.gold(), run.taught()
    predicted, shown = predictions(run), [row, *_baseline(row, result)]
    chains = [prediction["recalled"] for prediction in predicted[row]]

    def samples(numbers: Iterable[int]) -> list[Html]:
        return [_sample(gold[i], {r: predicted[r][i] for r in shown}, taught) for i in numbers]

    body = [pages.table(cells(result), "scores"), tag("p", " ".join(notes(result)))]
    body += [tag("h2", "Rows and metrics"), _legend(cells(result))]
    body += [
        tag("h2", "By number of hops"),
        tag("div", *_by_hops(gold, predicted), class_="grid pair"),
    ]
    settings = pages.glossary({f"--{key}": spelt(v) for key, v in flat(run.settings).items()})
    body += [tag("h2", "Command and settings"), tag("pre", command_of(run))]
    if run.borrowed:
        body.append(tag("p", f"Borrowed from another run with --from: {', '.join(run.borrowed)}."))
    body.append(tag("details", tag("summary", "Every setting"), settings))
    body += [tag("h2", "Loss"), tag("p", "Blue: training. Orange: the valid split.")]
    curves = [
        pages.curves(
            name, [(COLOURS[0], _points(log, "loss")), (COLOURS[1], _points(log, "valid_loss"))]
        )
        for name, log in _losses(run).items()
    ]
    body.append(tag("div", *curves, class_="grid"))
    body += [tag("h2", f"Chains of {row}"), tag("p", "The first test questions, right or wrong.")]
    body += samples(range(len(gold))[:SAMPLES])

    method = run.load(Row.parse(row).training)
    several_hops_first = sorted(range(len(gold)), key=lambda i: len(gold[i].facts) == 1)[:PICTURES]
    pictures = [
        p for i in several_hops_first for p in _picture(method, gold[i].question, chains[i])
    ]
    legend = (
        "A layer's line shades the attention from the prompt slots to the context, averaged over "
        "heads and slots, without special tokens. The last line has each prompt vector's nearest "
        "word among the PLM's embeddings, with the cosine: the encoder's, then the decoder's."
    )
    if not method.has_prompt_vectors:
        legend = "The cloze that the pointer wrote is all that the PLM sees."
    body.append(tag("h2", "What the prompter attends to, and what it writes"))
    body += [tag("p", legend if pictures else f"{row} has no prompt vectors."), *pictures]

    failed = [i for i in range(SAMPLES, len(gold)) if first_errors([gold[i]], [chains[i]], {})]
    body += [
        tag("h2", "Why chains fail"),
        *_failures(run, gold, chains),
        *samples(failed[:FAILURES]),
    ]
    return page("icap: {dataset}, {preset} preset, seed {seed}".format(**vars(run.settings)), body)


def _axis(every: list[Arm]) -> tuple[str | None, list[tuple[str, Arm]]]:
    """Find the one flag that varies, and sort the sides by it. If none does, number the sides."""
    flags = {flag for arm in every for flag in arm.changed}
    flags = flags - {"--train-seed"} or flags
    if len(flags) > 1:  # --NAME-epochs also resets --NAME-min-steps, which is no second flag.
        flags = {flag for flag in flags if not flag.endswith("-min-steps")}
    if len(flags) != 1 or any(arm.code_changed for arm in every):
        return None, [(str(number), arm) for number, arm in enumerate(every, 1)]
    (flag,) = flags
    values = [(arm.runs[0].decisive().get(flag.removeprefix("--")), arm) for arm in every]
    values.sort(key=lambda pair: (pair[0] is not None, pair[0]))
    return flag, [(spelt(value), arm) for value, arm in values]


def _plotted_rows(every: list[Arm], wanted: str | None) -> list[str]:
    """Choose the row to plot for each side. A new method stands beside the base's method."""
    base, choices = every[0], []
    for row in base.scores:
        paired = [[r for r, other in arm.partners(base).items() if other == row] for arm in every]
        if all(paired):
            # Prefer the row that was asked for, and after that a method that the base lacks.
            choices.append([min(own, key=lambda r: (r != wanted, r == row)) for own in paired])
    if not (found := [rows for rows in choices if wanted in [*rows, None]]):
        names = dict.fromkeys(row for rows in choices for row in rows)
        raise UserError(f"--row must be one that the runs can be compared on: {', '.join(names)}")

    def dullness(rows: list[str]) -> tuple[bool, ...]:
        scores = [arm.scores[row] for arm, row in zip(every, rows, strict=True)]
        return len(set(rows)) == 1, all(own == scores[0] for own in scores), "unprompted" in rows

    return min(found, key=dullness)


def sweep(runs: list[Run], row: str | None = None) -> str:
    """Return the page that compares several runs."""
    base, *others = every = arms(runs)
    rows = _plotted_rows(every, row)
    flag, labelled = _axis(every)
    if len(names := dict.fromkeys(rows)) > 1 and flag in (None, "--method"):
        labelled = [(f"{i + 1} {rows[i]}", arm) for i, arm in enumerate(every)]
        flag = None
    coloured = [(colour, *pair) for colour, pair in zip(cycle(COLOURS), labelled, strict=False)]

    key = [
        tag("div", tag("span", "■ ", style=f"color: {colour}"), f"{flag or 'run'} {label}: {arm}")
        for colour, label, arm in coloured
    ]
    plots, title = [], " and ".join(names)
    available = (set(arm.scores[own]) for arm, own in zip(every, rows, strict=True))
    for metric in headline(set.intersection(*available)):
        dots = []
        for colour, label, arm in coloured:
            own = rows[every.index(arm)]
            values = arm.values(own, metric)
            mean, margin = metrics.percent(values), metrics.interval(values)
            singles = arm.by_seed(own, metric)
            dots.append(pages.Dot(colour, label, mean, margin, singles, metrics.bounds(values)))
        caption = f"{COLUMNS[metric]} of {title} by {flag or 'run'}, with 95% intervals"
        plots.append(pages.intervals(caption, dots, joined=bool(flag)))
    methods, plms = [], []
    for colour, _, arm in coloured:
        for log in map(_losses, arm.runs):
            entries = log.get(Row.parse(rows[every.index(arm)]).training)
            methods += [(colour, _points(entries, "loss"))] if entries else []
            plms += [(colour, _points(log["enhance"], "loss"))] if "enhance" in log else []
    if methods:
        plots.append(pages.curves(f"Training loss of {title}", list(methods)))
    if any(points != plms[0][1] for _, points in plms):
        plots.append(pages.curves("Training loss of enhance", list(plms)))

    body = [*key, tag("p", "A ring is a single training seed." * any(a.runs[1:] for a in every))]
    body += [tag("div", *plots, class_="grid wide")]
    body += [tag("h2", f"Paired differences from {base}"), tag("p", NOTE)]
    for heading, figures, remarks in (section(arm, base) for arm in others):
        tables = [pages.table(figures, "paired")] if figures[1:] else []
        body += [tag("h3", heading), *tables, tag("p", " ".join(remarks))]
    body += [tag("h2", "Rows and metrics"), _legend(cells(results(runs[0])))]
    return page(f"icap: {flag or 'a comparison'} on {runs[0].settings.dataset}", body)
