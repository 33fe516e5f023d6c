"""Time our code and the Hugging Face stack in turn, on the same batches with the same weights.

Before a piece of work is timed, both sides must give the same loss or the same text in fp32. The
learning rate is 0, so the optimiser does all its work and the weights stay equal.
"""

import argparse
import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import data
import devices
import peers
import train
from corpora import load_dataset
from data import Dataset, Pair
from devices import Machine
from errors import UserError, explained, warn_if_given
from flags import add_device_flags, number
from model import Bart, Config, Encoder
from prompter import FineTuning, ICap, Method, Parts, PromptTuning, recall
from results import markdown
from settings import Settings
from tokenizer import Tokenizer
from weights import load_config, load_model

Step = Callable[[Machine, list[Any]], Any]  # It does one batch, and returns the loss or the text.
AUTHORS_PADDING = (130, 50)
ONEDNN_PRODUCTS = ("aten::mkldnn_linear", "aten::mkldnn_linear_backward_input")
WORKS = ("train", "recall", "enhance", "prompt")
ROBERTA = Config("roberta", 50265, width=768, heads=12, inner=3072, layers=12)
SHAPES = {
    "tiny": Config("bart", 1000, width=32, heads=2, inner=64, layers=1, decoder_layers=1),
    "base": Config("bart", 50265, width=768, heads=12, inner=3072, layers=6, decoder_layers=6),
    "large": Config("bart", 50265, width=1024, heads=16, inner=4096, layers=12, decoder_layers=12),
}


def build_parts(args: argparse.Namespace, dataset: Dataset) -> Parts:
    if args.random:
        texts = [*dataset.clozes, *(example.question for example in dataset.examples)]
        shape = SHAPES[args.random]
        spare = shape.vocabulary - Tokenizer.from_words(texts).size
        tokenizer = Tokenizer.from_words([*texts, *(f"spare{i}" for i in range(spare))])
        roberta = replace(shape, kind="roberta") if args.random == "tiny" else ROBERTA
        plm, prompter = Bart(shape), (Encoder(roberta), tokenizer)
    else:
        plm = load_model(Bart, load_config(args.plm, ("bart",)), args.plm)
        tokenizer = Tokenizer.load(args.plm)
        encoder = load_model(
            Encoder, load_config(args.prompter, ("roberta", "bert")), args.prompter
        )
        prompter = encoder, Tokenizer.load(args.prompter)
    return Parts(plm, tokenizer, Settings(), (args.prompts, args.prompts), lambda: prompter)


def training_step(model: Method | peers.Peer, machine: Machine) -> Step:
    """Return a function that trains on one batch. Both sides use fused AdamW and clipping."""
    optimizer, scaler = train.build_optimizer(model, machine)
    if machine.compile and isinstance(model, Method):
        devices.compile_layers(model)

    def step(machine: Machine, batch: list[Pair]) -> Tensor:
        if isinstance(model, Method):
            loss = train.backward(model, model, batch, machine, scaler)
        else:
            with machine.autocast():
                loss = model(batch)
            scaler.scale(loss).backward()
        train.update(optimizer, scaler, lr=0.0)
        return loss.detach()

    return step


def seconds(work: Callable[[], object], machine: Machine) -> float:
    def now() -> float:
        if machine.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    began = now()
    work()
    return now() - began


def _flops(event: Any) -> int:
    if event.name() in ONEDNN_PRODUCTS:  # The profiler has no formula for these.
        rows, *_, weight = (shape for shape in event.shapes() if len(shape) == 2)
        return 2 * rows[0] * math.prod(weight)
    return event.flops() if event.name().endswith("mm") else 0


def profiled(work: Callable[[], Any], machine: Machine) -> tuple[Any, float, float]:
    """Return the work's result, the most bytes that it held, and its matrix products' FLOPs."""
    with torch.profiler.profile(profile_memory=True, with_flops=True) as profile:
        result = work()
    events = profile.profiler.kineto_results.events()
    changes = [
        event.nbytes()
        for event in sorted(events, key=lambda event: event.start_ns())
        if event.name() == "[memory]" and event.device_type().name.lower() == machine.device.type
    ]
    return result, max(accumulate(changes), default=0), sum(map(_flops, events))


def matrix_rate(machine: Machine) -> float:
    """Measure this machine's FLOP/s, as the best of several large matrix products."""
    rows = 2048 if machine.device.type == "cpu" else 65536
    x, w = (torch.randn(n, 768, device=machine.device, dtype=machine.dtype) for n in (rows, 3072))
    return 2 * rows * 768 * 3072 / min(seconds(lambda: x @ w.T, machine) for _ in range(10))


def race(
    work: str, sides: dict[str, Step], batches: list[list[Any]], machine: Machine
) -> dict[str, dict[str, Any]]:
    """Check and profile each side on the first batch, and then time all. Ours comes first."""
    exact, expected = replace(machine, dtype=torch.float32), None
    figures: dict[str, dict[str, Any]] = {}
    for side, step in sides.items():
        print(f"{work}: checking {side}", file=sys.stderr)
        step(exact, batches[0][:2])  # This allocates the optimiser's state.
        result, peak, flops = profiled(partial(step, exact, batches[0]), machine)
        expected = result if expected is None else expected
        loss = isinstance(result, Tensor)
        if not (math.isclose(result, expected, rel_tol=1e-4) if loss else result == expected):
            raise UserError(f"{work}: {side} gave {result}, but we gave {expected}")
        if machine.dtype != torch.float32:
            _, peak, flops = profiled(partial(step, machine, batches[0]), machine)
        figures[side] = {"peak_gb": peak / 1e9, "flops": flops, "times": []}
    rates = []
    for batch in batches:
        rates.append(matrix_rate(machine))  # We measure again, because a machine's speed drifts.
        for side, step in sides.items():
            figures[side]["times"].append(seconds(partial(step, machine, batch), machine))
    for own in figures.values():
        pairs = zip(own["times"], figures["ours"]["times"], strict=True)
        own["ratios"] = [theirs / ours for theirs, ours in pairs]
        own["speedup"] = statistics.median(own["ratios"])
        own["seconds"] = statistics.median(own["times"])
        own["gflops"] = own.pop("flops") / own["times"][0] / 1e9
        own["share"] = own["gflops"] * 1e9 / max(rates)
    return figures


def sides_of(work: str, parts: Parts, dataset: Dataset, machine: Machine) -> dict[str, Step]:
    if work == "enhance":
        plm = FineTuning(parts).to(machine.device)
        return {
            "ours": training_step(plm, machine),
            "peer": training_step(peers.Peer(plm), machine),
        }
    if work == "prompt":  # Both sides have only encoder prompts, as peft has no others.
        ours = PromptTuning(replace(parts, lengths=(parts.lengths[0], 0))).to(machine.device)
        peer = peers.PromptTuningPeer(ours)
        return {"ours": training_step(ours, machine), "peer": training_step(peer, machine)}
    icap = ICap(parts).to(machine.device)
    twin = peers.ICapPeer(icap)
    if work == "train":
        step = training_step(twin, machine)

        def padded(lengths: tuple[int, int], machine: Machine, batch: list[Pair]) -> Tensor:
            twin.pad_to = lengths
            return step(machine, batch)

        return {
            "ours": training_step(icap, machine),
            "peer": partial(padded, (0, 0)),
            "padded": partial(padded, AUTHORS_PADDING),
        }

    def recalling(loop: Callable[..., list[Any]], machine: Machine, batch: list[Any]) -> list[Any]:
        # An untrained prompter seldom ends a fact, so stop where the longest gold fact does.
        limit = max(len(parts.tokenizer.encode(fact)) for e in batch for fact in e.facts) + 1
        questions = [example.question for example in batch]
        chains = machine.map(partial(loop, steps=dataset.steps, limit=limit), questions)
        return [getattr(chain, "facts", chain) for chain in chains]

    return {
        "ours": partial(recalling, partial(recall, icap)),
        "peer": partial(recalling, twin.recall),
    }


def measure(args: argparse.Namespace, machine: Machine) -> dict[str, Any]:
    torch.manual_seed(0)
    name = args.dataset or ("world" if args.random else "2wiki")
    dataset = load_dataset(name, args.data_dir, sizes=(2000, 1, 1))
    parts, examples = build_parts(args, dataset), dataset.splits["train"]
    rows: dict[str, list[Any]] = {
        "train": data.step_pairs(examples),
        "recall": examples,
        "enhance": data.enhance_pairs(dataset.clozes, "all"),
        "prompt": data.step_pairs(examples),
    }
    result: dict[str, Any] = {"dataset": name, "matrix_gflops": matrix_rate(machine) / 1e9}
    for work in args.work:
        batches = data.batches(rows[work], args.batch, "bench")[: args.repeats]
        result[work] = race(work, sides_of(work, parts, dataset, machine), batches, machine)
        for side in list(result[work])[1:]:
            result[f"{work}_vs_{side}"] = result[work][side]["speedup"]
    return result


def table(result: dict[str, Any]) -> str:
    lines = [["work", "median s", "our speed-up", "range", "peak GB", "of matrix rate"]]
    for work in filter(result.get, WORKS):
        for side, own in result[work].items():
            spread = f"{min(own['ratios']):.2f}–{max(own['ratios']):.2f}"
            gain = ["", ""] if side == "ours" else [f"{own['speedup']:.2f}×", spread]
            time_taken, peak = f"{own['seconds']:.3g}", f"{own['peak_gb']:.2f}"
            lines.append([f"{work}, {side}", time_taken, *gain, peak, f"{own['share']:.0%}"])
    return markdown(lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--json", action="store_true")
    add("--work", nargs="+", choices=WORKS, default=WORKS)
    add("--plm", default="facebook/bart-base")
    add("--prompter", default="FacebookAI/roberta-base")
    add("--random", choices=list(SHAPES), help="random weights of this BART's shape: no download")
    add("--dataset", help="default: 2wiki, or with --random the built-in world")
    add("--data-dir", type=Path, default=Path("data"))
    add("--prompts", type=number(int, 1), default=30, help="the prompt length (default: 30)")
    add("--batch", type=number(int, 1), default=16)
    add("--repeats", type=number(int, 1), default=5, help="batches to time (default: 5)")
    add("--compile", action="store_true", help="compile our layers")
    add_device_flags(parser)
    args = parser.parse_args(argv)
    if args.random:
        warn_if_given(parser, args, "--random loads no model", "plm", "prompter")
    options = {"micro_batch": args.batch, "compile": args.compile}
    advice = "Try a smaller --batch, or time one --work at a time."
    with (
        explained(out_of_memory=advice),
        devices.start(args.device, args.dtype, **options) as machine,
    ):
        result = measure(args, machine)
    note = (
        f"{result['dataset']}, {machine.device}, {machine.dtype}, {torch.get_num_threads()} "
        f"threads; matrix rate at the start {result['matrix_gflops']:.0f} GFLOP/s"
    )
    print(json.dumps(result) if args.json else f"{table(result)}\n\n{note}")


if __name__ == "__main__":
    main()
