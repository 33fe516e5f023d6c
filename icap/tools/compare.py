"""`evaluate.py RUN …`: the mean of runs that differ in a seed, and what other differences do."""

import argparse
import difflib
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import combinations
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import evaluate
from icap import rows, source
from icap.checkpoints import read_log
from icap.errors import UserError
from icap.files import Record, read_json
from icap.rows import HEADINGS, Output, Results, Row, Scores, Table, markdown, percent
from icap.runs import ROLES, Differences, Run, as_flag

Seeds = tuple[Run, ...]  # runs that differ only in a seed
NOTE = (
    "A win is a question with a higher score, and a loss one with a lower. An interval covers the "
    "draw of test questions, not the luck of training: repeat a run with --train-seed to see that."
)
scores_of = lru_cache(evaluate.scores_of)
fingerprint = lru_cache(Run.fingerprint)  # A file of weights can have gigabytes.


def main(args: argparse.Namespace) -> Output:
    runs = tuple(map(Run.open, args.runs))
    if args.compare:
        return comparison(sides_of(runs), args.by_hops)
    differing = sorted({what for pair in combinations(runs, 2) for what in unlike(*pair)})
    if differing:
        raise UserError(
            f"these runs differ in {', '.join(differing)}. Only runs that differ in a seed are "
            "averaged. To see what a difference does, use --compare."
        )
    result = average(runs) if runs[1:] else evaluate.results(runs[0], scores_of(runs[0]))
    by_row = pooled(runs)
    blocks = [rows.text(result), add_by_hops(result, by_row) if args.by_hops else ""]
    if args.against:
        if args.against not in by_row:
            raise UserError(f"there is no row {args.against}. Choose from: {', '.join(by_row)}.")
        theirs = by_row.pop(args.against)
        lines = [line for row in by_row for line in paired(row, by_row[row], theirs)]
        result["against"] = by_row_and_metric(lines)
        blocks += [f"Each row minus {args.against}:", markdown(paired_table(lines)), NOTE]
    return [result], blocks


# Pooling.


def unlike(run: Run, other: Run) -> set[str]:
    """Name the flags and the files that keep two runs from being pooled."""
    names = {*map(as_flag, run.differences(other, ["seed", "train-seed"]))}
    names |= {*source.differing(run.source, other.source)}
    for name in run.trained.keys() & other.trained.keys():
        names |= {*run.predates.get(name, ())} ^ {*other.predates.get(name, ())}
    return names


def distinct(runs: Seeds, row: Row) -> list[Run]:
    """Leave out each run whose row has the same chains and the same weights as an earlier one's."""

    def is_copy(run: Run, other: Run) -> bool:
        ours, theirs = (each.chains(row, "test", each.gold) for each in (run, other))
        # `unprompted` trains no method, so there the reader tells two trainings apart.
        names = (row.reader if row.family == "unprompted" else row.training, "enhance")
        return ours == theirs and all(fingerprint(run, n) == fingerprint(other, n) for n in names)

    return [run for i, run in enumerate(runs) if not any(is_copy(run, other) for other in runs[:i])]


@lru_cache
def seeds_of(runs: Seeds) -> dict[Row, list[Scores]]:
    """For each row that all the runs have, list the scores of each training."""
    shared = [row for row in scores_of(runs[0]) if all(row in scores_of(run) for run in runs)]
    return {row: [scores_of(run)[row] for run in distinct(runs, row)] for row in shared}


def pool(seeds: list[Scores]) -> Scores:
    """Pool the metrics that all the seeds have. A shared question counts once, by its mean."""
    scores: Scores = {}
    for metric in [metric for metric in seeds[0] if all(metric in seed for seed in seeds)]:
        questions = dict.fromkeys(question for seed in seeds for question in seed[metric])
        values = {q: [seed[metric][q] for seed in seeds if q in seed[metric]] for q in questions}
        scores[metric] = {question: sum(v) / len(v) for question, v in values.items()}
    return scores


def pooled(runs: Seeds) -> dict[Row, Scores]:
    return {row: pool(seeds) for row, seeds in seeds_of(runs).items()}


def cautions(runs: Seeds) -> list[str]:
    """A caution that holds only for some of the runs names them."""
    names: dict[str, list[str]] = {}
    for run in runs:
        for text in run.cautions():
            names.setdefault(text, []).append(run.path.name)
    return [t if len(names[t]) == len(runs) else f"{', '.join(names[t])}: {t}" for t in names]


def average(runs: Seeds) -> Results:
    result = evaluate.results(runs[0], pooled(runs))
    del result["bounds"], result["intervals"]
    result |= {"runs": len(runs), "std": {}, "trainings": {}}
    if cautions(runs):
        result["cautions"] = cautions(runs)
    if all(run.known() for run in runs):
        result["knowledge"] = mean(percent(run.known().values()) for run in runs)
    for row, seeds in seeds_of(runs).items():
        values = {m: [rows.means(seed)[m] for seed in seeds] for m in result["rows"][row]}
        result["rows"][row] = {metric: mean(v) for metric, v in values.items()}
        result["std"][row] = {metric: stdev(v) if v[1:] else 0.0 for metric, v in values.items()}
        result["trainings"][row] = len(seeds)
    return result


# Scores by the length of the chain, and paired differences.


def headline(metrics: Collection[str]) -> list[str]:
    """Choose the main metrics: those for recall, and one for the answer."""
    recall = "evi_r_star" if "evi_r_star" in metrics else "ans_r"
    return [metric for metric in (recall, "exact", "em") if metric in metrics]


def split_up(scores: Scores, by_hops: bool) -> dict[int, Scores]:
    """Split the scores by the length of the gold chain, or else return them whole under 0."""
    parts: dict[int, Scores] = {}
    for metric, values in scores.items():
        for question, value in values.items():
            hops = question.hops if by_hops else 0
            parts.setdefault(hops, {}).setdefault(metric, {})[question] = value
    return dict(sorted(parts.items()))


def in_hops(number: int) -> str:
    return "1 hop" if number == 1 else f"{number} hops"


def hops_table(by_row: Mapping[Any, Scores]) -> Table:
    """Tabulate the main metrics, with a column for each length and its number of questions."""
    lines: dict[str, dict[str, str]] = {}
    for row, scores in by_row.items():
        for hops, part in split_up(scores, True).items():
            figures = rows.means(part)
            for metric in headline(part):
                line = lines.setdefault(f"{row}, {HEADINGS[metric]}", {})
                line[f"{in_hops(hops)} ({figures['n']})"] = f"{figures[metric]:.1f}"
    return rows.table("row", lines)


def add_by_hops(result: Results, by_row: Mapping[Any, Scores]) -> str:
    """Add the scores by hops to a result, and return them as a table."""
    parts = {row: split_up(scores, True).items() for row, scores in by_row.items()}
    result["by_hops"] = {row: {n: rows.means(part) for n, part in parts[row]} for row in parts}
    return markdown(hops_table(by_row))


def difference(gaps: Collection[float]) -> dict[str, float]:
    """Return the mean of paired differences and its 95% interval in percent, wins and losses.

    One win and one loss are added for the interval (Bonett and Price, 2012), so that a few
    disagreements do not come out as certain.
    """
    padded = [*gaps, 1, -1]
    return {
        "difference": percent(gaps),
        "low": max(percent(padded) - rows.margin(padded), -100),
        "high": min(percent(padded) + rows.margin(padded), 100),
        "wins": sum(gap > 1e-9 for gap in gaps),
        "losses": sum(gap < -1e-9 for gap in gaps),
    }


def paired(label: str, ours: Scores, theirs: Scores, by_hops: bool = False) -> Iterator[Record]:
    """Subtract question by question. Yield a line for each metric, and perhaps for each length."""
    for hops, part in split_up(ours, by_hops).items():
        for metric in filter(theirs.__contains__, part):
            base = [theirs[metric][question] for question in part[metric]]
            this = part[metric].values()
            line = {"row": label, "hops": hops or None, "metric": metric}
            gaps = [new - old for new, old in zip(this, base, strict=True)]
            yield line | {"base": percent(base), "this": percent(this)} | difference(gaps)


def by_row_and_metric(lines: Iterable[Record]) -> dict[str, Record]:
    nested: dict[str, Record] = {}
    for line in lines:
        figures = {key: line[key] for key in ("difference", "low", "high", "wins", "losses")}
        nested.setdefault(line["row"], {})[line["metric"]] = figures
    return nested


def paired_table(lines: list[Record]) -> Table:
    shown = [*headline({line["metric"] for line in lines}), "stop_accuracy"]
    pattern = "{base:.1f}|{this:.1f}|{difference:+.1f}|{low:+.1f} to {high:+.1f}|{wins}|{losses}"
    table = [["row", "metric", "base", "this", "difference", "95% interval", "wins", "losses"]]
    for line in [line for line in lines if line["metric"] in shown]:
        row = f"{line['row']}, {in_hops(line['hops'])}" if line["hops"] else line["row"]
        metric = HEADINGS.get(line["metric"], "stop accuracy")
        table.append([row, metric, *pattern.format(**line).split("|")])
    return table


# --compare. A side is one run, or several that differ only in --train-seed. The first is the base.


def methods_of(side: Seeds) -> list[str]:
    """List the methods that all of a side's runs have recalled with, iCAP first."""
    shared = [row for row in side[0].rows() if all(row in run.rows() for run in side)]
    return [row for row in shared if row.recalls and row == row.training != "unprompted"]


def sides_of(runs: Seeds) -> list[Seeds]:
    def is_repeat(run: Run, other: Run) -> bool:
        is_new_seed = run.settings.training_seed != other.settings.training_seed
        return is_new_seed and bool(methods_of((run, other))) and not unlike(run, other)

    def test_of(run: Run) -> list[object]:  # The facts' wording may differ.
        return [(example.question, example.answer, example.triples) for example in run.gold]

    sides: list[Seeds] = []
    for run in runs:
        if test_of(run) != test_of(runs[0]):
            raise UserError(
                f"{runs[0].path} and {run.path} have different test questions, so they cannot be "
                "paired. To repeat a run on the same data, use --train-seed, not --seed."
            )
        for i, side in enumerate(sides):
            if all(is_repeat(run, other) for other in side):
                sides[i] += (run,)
                break
        else:
            sides.append((run,))
    return sides if len(sides) > 1 else [(run,) for run in runs]  # Or else seeds are compared.


def partners(base: Seeds, side: Seeds) -> dict[Row, Row]:
    """Pair each row with the base's of the same name, or `mine-stopper` with `icap-stopper`."""
    theirs = seeds_of(base)
    known = methods_of(base)
    new = {*methods_of(side)} - {*known}
    pairs = {}
    for row in seeds_of(side):
        if known and row.training in new:
            same_kind = Row(f"{known[0]}-{row.kind}")
            pairs[row] = same_kind if same_kind in theirs else Row(known[0])
        elif row in theirs:
            pairs[row] = row
    return pairs


def paired_lines(base: Seeds, side: Seeds, by_hops: bool) -> list[Record]:
    ours, theirs = pooled(side), pooled(base)
    lines: list[Record] = []
    for row, partner in partners(base, side).items():
        label = row if row == partner else f"{row} - {partner}"
        lines += paired(label, ours[row], theirs[partner], by_hops)
    return lines


def changed(base: Seeds, side: Seeds) -> Differences:
    changes = {as_flag(k): both for k, both in base[0].differences(side[0], ["train-seed"]).items()}
    seeds = [sorted(run.settings.training_seed for run in runs) for runs in (base, side)]
    if seeds[0] != seeds[1]:
        changes["--train-seed"] = [each if each[1:] else each[0] for each in seeds]
    new = [name for name in methods_of(side) if name not in methods_of(base)]
    return changes | ({"--method": [methods_of(base)[:1], new]} if new else {})


def describe(base: Seeds, side: Seeds) -> Record:
    """Say how a side differs from the base. docs/formats.md lists the keys."""
    old, new = base[0], side[0]
    before, after = ({e["training"]: e["step"] for e in read_log(run.path)} for run in (old, new))
    trainings = {row.training: partner.training for row, partner in partners(base, side).items()}
    updates = {name: [before.get(trainings.get(name, name)), after[name]] for name in after}
    edits = source.differing(old.source, new.source)
    plms = [{fingerprint(run, "enhance") for run in runs} for runs in (base, side)]
    return {
        "path": str(new.path),
        "changed": changed(base, side),
        "code_changed": edits,
        "diff": {name: _diff(name, old, new) for name in edits if _diff(name, old, new)},
        "updates": {name: both for name, both in updates.items() if both[0] not in (None, both[1])},
        "other_plm": plms[0] != plms[1],
        "predates": new.predates,
        "rows": by_row_and_metric(paired_lines(base, side, False)),
    }


def _diff(name: str, old: Run, new: Run) -> str:
    """Return the diff of one of our files. A run keeps no text of a user's."""
    versions = []
    for run in (old, new):
        texts = read_json(run.path / "source.json", {}) if source.is_ours(name) else {}
        text = texts.get(name) or texts.get(f"{name} {run.source.get(name)}", "")
        versions.append(text.splitlines())
    lines = difflib.unified_diff(versions[0], versions[1], f"a/{name}", f"b/{name}", lineterm="")
    return "\n".join(lines) if all(versions) else ""


def spelt(flag: str, value: object) -> str:
    """Write a flag's value. A model's folder loses its path, as a report may be shared."""
    if isinstance(value, tuple | list):
        return " ".join(map(str, value))
    return Path(str(value)).name if flag.strip("-") in ROLES else str(value)


def section(base: Seeds, side: Seeds, facts: Record, by_hops: bool) -> tuple[str, Table, list[str]]:
    """Put `describe`'s facts into words: what differs, the differences that it made, and notes."""
    changes = [f"{k} {spelt(k, a)} → {spelt(k, b)}" for k, (a, b) in facts["changed"].items()]
    changes += [f"other code ({name})" for name in facts["code_changed"]]
    if facts["other_plm"]:
        changes.append("another PLM")
    notes = []
    for name, (old, new) in facts["updates"].items():
        notes.append(f"{name} had {new:,} updates, and in the base {old:,}. See --NAME-min-steps.")
    for row, partner in partners(base, side).items():
        if len(base + side) > 2 and row in methods_of(side):
            metric = headline(seeds_of(side)[row][0])[0]
            theirs, ours = by_seed(base, partner, metric), by_seed(side, row, metric)
            notes.append(f"{HEADINGS[metric]} of {row} by seed: {theirs} in the base, {ours} here.")
    lines = paired_lines(base, side, False) + (paired_lines(base, side, True) if by_hops else [])
    moved = {line["row"] for line in lines if line["wins"] or line["losses"]}
    equal = [row for row in seeds_of(side) if row in facts["rows"] and row not in moved]
    if equal:
        notes.append(f"Equal on every question: {', '.join(equal)}.")
    table = paired_table([line for line in lines if line["row"] not in equal])
    return "; ".join(changes) or "the same settings and source", table, notes


def by_seed(side: Seeds, row: Row, metric: str) -> str:
    return ", ".join(f"{rows.means(scores)[metric]:.1f}" for scores in seeds_of(side)[row])


def comparison(sides: list[Seeds], by_hops: bool) -> Output:
    base = sides[0]
    records = []
    blocks = []
    for side in sides:
        paths = [str(run.path) for run in side]
        record: Record = {"base": paths[0]} if side is base else describe(base, side)
        optional = {"pooled": paths if paths[1:] else [], "cautions": cautions(side)}
        records.append(record)
        record |= {key: value for key, value in optional.items() if value}
        by_length = add_by_hops(record, pooled(side)) if by_hops else ""
        if side is base:
            blocks += ["\n".join([f"Base: {' + '.join(paths)}", *cautions(base)]), by_length]
        else:
            heading, table, notes = section(base, side, record, by_hops)
            blocks += [f"{' + '.join(paths)}: {heading}", *record["diff"].values()]
            blocks += [markdown(table) if table[1:] else "", "\n".join(cautions(side) + notes)]
    return [records[0] | {"others": records[1:]}], [*blocks, NOTE]
