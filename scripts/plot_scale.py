"""Score the stored predictions for 2Wiki at several sizes, print their table and draw their plot.

Run it from the root, as `python -m scripts.plot_scale`. It needs matplotlib.
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

import metrics
from corpora import load_dataset, read_predictions
from errors import explained
from results import markdown

_DOCS = Path(__file__).parent.parent / "docs"
_METHODS = {"icap": "iCAP", "prefix": "Prefix-Tuning", "finetune": "Fine-tuning"}
_SIZES = (200, 600, 2000)
_REPEAT = "2000-seed1"  # This run trains iCAP and Prefix-Tuning again, with another seed.

_Scores = dict[str, dict[str, list[float]]]  # For each run and method, each question's Evi.R*.


def _scores(data_dir: Path) -> _Scores:
    test = load_dataset("2wiki", data_dir, sizes=(2000, 100, 500)).splits["test"]
    runs = {str(size): list(_METHODS) for size in _SIZES}
    runs[_REPEAT] = ["icap", "prefix"]
    scores: _Scores = {}
    for run, methods in runs.items():
        scores[run] = {}
        for method in methods:
            path = _DOCS / "predictions" / "scale" / f"{method}-{run}.test.jsonl.gz"
            scores[run][method] = metrics.score(test, read_predictions(path, test))["evi_r_star"]
    return scores


def _gap(values: list[float], base: list[float]) -> str:
    """Return the paired difference from the base, with its 95% interval."""
    differences = [ours - theirs for ours, theirs in zip(values, base, strict=True)]
    return "{difference:+.1f} ({low:+.1f} to {high:+.1f})".format(**metrics.difference(differences))


def _table(scores: _Scores) -> str:
    lines = [["Training questions", "Method", "Evi.R*", "Minus iCAP (95% interval)"]]
    for run, methods in scores.items():
        label = run.replace("-seed", ", seed ")
        for method, values in methods.items():
            gap = "" if method == "icap" else _gap(values, methods["icap"])
            lines.append([label, method, f"{metrics.percent(values):.1f}", gap])
    return markdown(lines)


def _plot(scores: _Scores) -> Figure:
    figure = Figure(figsize=(6, 3.4), dpi=120, layout="constrained")
    axes = figure.subplots()
    for place, (method, label) in enumerate(_METHODS.items()):
        colour, runs = f"C{place}", [scores[str(size)][method] for size in _SIZES]
        sizes = [size * 1.04 ** (place - 1) for size in _SIZES]  # The bars stand side by side.
        axes.plot(sizes, [*map(metrics.percent, runs)], "o-", color=colour, label=label)
        for size, values in zip(sizes, runs, strict=True):
            low, high = metrics.bounds(values)
            axes.vlines(size, low, high, color=colour)
        if repeat := scores[_REPEAT].get(method):
            axes.plot(sizes[-1], metrics.percent(repeat), "o", color=colour, fillstyle="none")
    axes.set(xscale="log", xlabel="Training questions", ylabel="Whole chains recalled (%)")
    axes.set_ylim(bottom=0)
    axes.set_xticks(_SIZES, [f"{size:,}" for size in _SIZES])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("data"), help="the paper's data")
    with explained():
        scores = _scores(parser.parse_args().data_dir)
    print(_table(scores))
    _plot(scores).savefig(_DOCS / "more-questions.png")
