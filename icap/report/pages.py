"""The two HTML pages: one about a run, and one that compares runs."""

from collections import Counter
from itertools import cycle
from pathlib import Path

from data import Example
from icap.attention import word_attention
from icap.checkpoints import read_log
from icap.errors import UserError
from icap.files import read_json
from icap.report import markup
from icap.report.compare import NOTE, Side, headline, history, section, sides, spelt
from icap.report.markup import COLOURS, Html, grid, tag
from icap.report.replies import describe_step, details
from icap.report.results import COLUMNS, Scored, cells, means, notes, results, showcase
from icap.rows import Row
from icap.runs.changes import flat
from icap.runs.folder import Run
from prompter import ICap, Method

SAMPLES, FAILURES, PICTURES = 6, 3, 3
_WORDING = read_json(Path(__file__).with_name("wording.json"))  # the page's longer texts
_LEGEND = markup.glossary("What the rows and the metrics mean", _WORDING["meanings"])


def _losses(run: Run, key: str = "loss") -> dict[str, list[tuple[float, float]]]:
    """Return each training's curve, as (step, loss) points."""
    curves: dict[str, list[tuple[float, float]]] = {}
    for entry in (entry for entry in read_log(run.path) if key in entry):
        curves.setdefault(entry["training"], []).append((entry["step"], entry[key]))
    return curves


def _by_hops(scored: Scored) -> list[list[str]]:
    """Tabulate the main metrics by the length of the gold chain."""
    hops = [len(example.facts) for example in scored.run.gold]
    lengths = sorted(set(hops))
    lines = [["row", "metric", *(f"{n} hop{'s' * (n > 1)} ({hops.count(n)})" for n in lengths)]]
    for row, scores in scored.scores.items():
        each = [means([s for s, h in zip(scores, hops, strict=True) if h == n]) for n in lengths]
        for metric in headline(means(scores)):
            figures = (f"{own[metric]:.1f}" if metric in own else "" for own in each)
            lines.append([row, COLUMNS[metric], *figures])
    return lines


def _same(fact: str, other: str) -> bool:
    return fact.strip().lower() == other.strip().lower()


def _marked(text: str, hit: bool) -> Html:
    return tag("span", "✓ " if hit else "✗ ", text, class_="hit" if hit else "miss")


def _samples(scored: Scored, numbers: list[int], row: Row) -> list[Html]:
    """Show each question with the row's chain, the best other method's, and the gold chain."""
    others = [r for r in scored.scores if r.recalls and r.family != row.family and not r.kind]
    others.sort(key=lambda r: (r == "unprompted", -sum(means(scored.scores[r]).values())))
    articles, taught = [], scored.run.taught()
    for number in numbers:
        example, sides = scored.run.gold[number], []
        for own in [row, *others[:1]]:
            said, items = scored.predictions[own][number], []
            for i, fact in enumerate(said["recalled"]):
                hit = any(_same(fact, gold) for gold in example.facts)
                surplus = i >= len(example.facts) and (not hit or fact in said["recalled"][:i])
                item = tag("small", f"surplus: {fact}") if surplus else _marked(fact, hit)
                invented = [" ", tag("mark", "never taught")] * bool(taught and fact not in taught)
                items.append(tag("li", item, *invented))
            right = bool(scored.scores[own][number].get("em"))
            answer = _marked(said["answer"], right) if "answer" in said else "not read yet"
            sides.append(tag("div", tag("small", own), tag("ol", *items), "Answer: ", answer))
        chain = tag("ol", *(tag("li", fact) for fact in example.facts))
        answers = " or ".join([example.answer, *example.aliases])
        sides.append(tag("div", tag("small", "Gold"), chain, f"Answer: {answers}"))
        articles.append(tag("article", tag("h3", example.question), grid(sides, "pair")))
    return articles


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
        if told := details(describe_step(method, context)):
            steps += [tag("h4", f"Step {step + 1} recalls: {fact}"), tag("small", told)]
            steps += _layers(method, context) if isinstance(method, ICap) else []
    return [tag("article", tag("h3", question), *steps, class_="attention")] if steps else []


def first_error(example: Example, chain: list[str]) -> int | None:
    """Return the index of the first gold fact that the chain lacks at its place."""
    said = chain + [""] * len(example.facts)
    wrong = (j for j, fact in enumerate(example.facts) if not _same(fact, said[j]))
    return next(wrong, None)


def _failures(run: Run, errors: dict[int, int]) -> list[Html]:
    """Count chains by their first wrong step, and by whether the PLM knew that step's fact."""
    known = run.known()
    counts = Counter((j + 1, known.get(run.gold[i].facts[j])) for i, j in errors.items())
    kinds: dict[bool | None, str] = {True: "PLM knew it", False: "did not know it"}
    kinds |= {None: "not probed"} if any(knew is None for _, knew in counts) else {}
    lines = [["first wrong step", "chains", *kinds.values()]]
    for step in sorted({step for step, _ in counts}):
        row = [counts[step, knew] for knew in kinds]
        lines.append([str(value) for value in (step, sum(row), *row)])
    summary = _WORDING["failures"].format(whole=len(run.gold) - len(errors), total=len(run.gold))
    return [tag("h2", "Why chains fail"), tag("p", summary), markup.table(lines)]


def run_page(scored: Scored, wanted: str | None = None) -> str:
    run, result = scored.run, results(scored)
    row, gold = showcase(run, wanted), run.gold
    body = [tag("p", _WORDING["introduction"]), markup.table(cells(result), "scores")]
    body += [tag("p", " ".join(notes(result))), _LEGEND]
    body += [tag("h2", "By number of hops (and questions)"), markup.table(_by_hops(scored))]
    body += [tag("h2", "Command and settings"), tag("pre", "\n".join(run.commands))]
    body += [tag("p", remark) for remark in history(run)]
    settings = {f"--{key}": spelt(value) for key, value in flat(run.settings).items()}
    body.append(markup.glossary("Every setting", settings))

    train, valid = _losses(run), _losses(run, "valid_loss")
    lines = {name: [(COLOURS[0], train[name]), (COLOURS[1], valid.get(name, []))] for name in train}
    body += [tag("h2", "Loss"), tag("p", _WORDING["losses"])]
    body += [grid([markup.curves(name, own) for name, own in lines.items()])]
    body += [tag("h2", f"Chains of {row}"), tag("p", "The first test questions, right or wrong.")]
    body += _samples(scored, [*range(len(gold))][:SAMPLES], row)

    method, chains = run.load(row.training), [own["recalled"] for own in scored.predictions[row]]
    shown = sorted(range(len(gold)), key=lambda i: len(gold[i].facts) == 1)[:PICTURES]
    if pictures := [own for i in shown for own in _picture(method, gold[i].question, chains[i])]:
        body.append(tag("h2", "What the prompter attends to, and what it writes"))
        body += [tag("p", _WORDING["pictures"]), *pictures]
    if errors := {i: j for i, j in enumerate(map(first_error, gold, chains)) if j is not None}:
        body += _failures(run, errors)
        body += _samples(scored, [i for i in errors if i >= SAMPLES][:FAILURES], row)
    title = "icap: {dataset}, {preset} preset, seed {seed}".format(**vars(run.settings))
    return markup.page(title, body)


def _plotted(others: list[Side], wanted: str | None) -> list[Row]:
    """Choose a row to plot for the base and for each other side: `wanted`, or one that differs."""
    choices = {row for side in others for pair in side.partners.items() for row in pair}
    if not all(side.partners for side in others) or wanted not in [*choices, None]:
        raise UserError(f"--row must be one that the runs share: {', '.join(sorted(choices))}")

    def choose(side: Side) -> tuple[Row, Row]:
        pairs = side.partners.items()
        return min(pairs, key=lambda p: (wanted not in p, p[0] in side.equal, "unprompted" in p))

    pairs = list(map(choose, others))
    return [pairs[0][1], *(row for row, _ in pairs)]


def _axis(plotted: list[tuple[Side, Row]]) -> tuple[str, list[str]]:
    """Sort and label the sides by the one setting that varies. Failing that, number them."""
    flags = {flag for side, _ in plotted for flag in side.changed} - {"--train-seed"}
    flags = {flag for flag in flags if not flag.endswith("-min-steps")}  # --NAME-epochs resets it.
    if len(flags) != 1 or "--method" in flags or any(side.code_changed for side, _ in plotted):
        return "run", [f"{i} {row}" for i, (_, row) in enumerate(plotted, 1)]
    value = {side: side.run.values().get(min(flags).removeprefix("--")) for side, _ in plotted}
    plotted.sort(key=lambda pair: (value[pair[0]] is not None, value[pair[0]]))
    return min(flags), [spelt(value[side]) for side, _ in plotted]


def comparison_page(each: list[Scored], wanted: str | None = None) -> str:
    base, *others = every = sides(each)
    axis, labels = _axis(plotted := list(zip(every, _plotted(others, wanted), strict=True)))
    title, plots = " and ".join(dict.fromkeys(row for _, row in plotted)), []
    for metric in headline(set.intersection(*(set(side.scores[row]) for side, row in plotted))):
        figures = (side.figures(row, metric) for side, row in plotted)
        dots = [(label, *own) for label, own in zip(labels, figures, strict=True)]
        plots.append(markup.intervals(f"{COLUMNS[metric]} of {title} by {axis}", dots))
    body, lines = [tag("p", _WORDING["dots"])], []
    for colour, label, (side, row) in zip(cycle(COLOURS), labels, plotted, strict=False):
        body.append(tag("div", tag("span", "■ ", style=f"color: {colour}"), f"{label}: {side}"))
        lines += [(colour, c) for own in side.each if (c := _losses(own.run).get(row.training))]
    plots += [markup.curves(f"Training loss of {title}", lines)] if lines else []
    body += [grid(plots, "wide"), _LEGEND, tag("h2", f"Differences from {base}"), tag("p", NOTE)]
    for heading, table, remarks in (section(side, base) for side in others):
        tables = [markup.table(table, "paired")] if table[1:] else []
        body += [tag("h3", heading), *tables, tag("p", " ".join(remarks))]
    return markup.page(f"icap: a comparison by {axis} on {base.run.settings.dataset}", body)
