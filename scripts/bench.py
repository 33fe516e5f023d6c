"""Time iCAP's training step and recall against the Hugging Face stack: `python -m scripts.bench`.

Both sides have the same weights and batches, and must give the same loss or text in fp32. The
learning rate is 0, so the optimiser does all its work and the weights stay equal.
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import truediv
from pathlib import Path
from typing import Any

import torch

import data
import train
from icap import corpora, devices
from icap.devices import Machine
from icap.errors import UserError, explained
from icap.runs.flags import DTYPES, POSITIVE
from icap.settings import PAPER, SMALL, Settings
from icap.text import chunks, markdown
from icap.tokenizer import Tokenizer
from model import Bart, Config, Encoder
from prompter import ICap, Parts, build_parts, recall
from scripts.peers import peer_of

Step = Callable[[Machine, list[Any]], Any]  # It does one batch, and returns the loss or the text.
AUTHORS_PROMPTS, AUTHORS_PADDING = (30, 30), (130, 50)
ROBERTA = Config("roberta", 50265, width=768, heads=12, inner=3072, layers=12)
SHAPES = {
    "tiny": Config("bart", 1000, width=32, heads=2, inner=64, layers=1, decoder_layers=1),
    "base": replace(ROBERTA, kind="bart", layers=6, decoder_layers=6),
    "large": Config("bart", 50265, width=1024, heads=16, inner=4096, layers=12, decoder_layers=12),
}


def _parts(random: str, dataset: data.Dataset) -> Parts:
    if not (shape := SHAPES.get(random)):
        return build_parts(dataset, Settings(plm=SMALL.plm, prompter=PAPER.prompter))
    spare = shape.vocabulary - Tokenizer.from_words(dataset.texts).size
    words = Tokenizer.from_words([*dataset.texts, *(f"spare{i}" for i in range(spare))])
    prompter = Encoder(replace(shape, kind="roberta") if random == "tiny" else ROBERTA)
    return Parts(Bart(shape), words, Settings(), None, lambda: (prompter, words))


def sides(icap: ICap, steps: int, machine: Machine) -> dict[str, dict[str, Step]]:
    """For each piece of work, return a step for each side. Ours comes first."""
    peer = peer_of(icap)
    optimizers = {own: train.build_optimizer(own, lr=0.0) for own in (icap, peer)}

    def training(model: Any, pad_to: tuple[int, int], machine: Machine, batch: list[Any]) -> Any:
        fp16 = machine.dtype == torch.float16
        peer.plm.pad_to = peer.prompter.pad_to = pad_to
        scaler = torch.GradScaler(machine.device.type, train.FIRST_LOSS_SCALE, enabled=fp16)
        loss = train.backward(model, model, batch, machine, scaler)
        train.update(model, optimizers[model], scaler)
        return loss.item()

    def recalling(model: Any, machine: Machine, batch: list[Any]) -> Any:
        # An untrained prompter seldom ends a fact, so both stop where the longest gold fact does.
        limit = max(len(icap.tokenizer.encode(fact)) for e in batch for fact in e.facts) + 1
        loop = partial(recall, model, steps=steps, limit=limit)
        return [chain.facts for chain in machine.map(loop, [e.question for e in batch])]

    both = {"ours": icap, "peer": peer}
    padded: dict[str, Step] = {"padded": partial(training, peer, AUTHORS_PADDING)}
    return {
        "train": {side: partial(training, own, (0, 0)) for side, own in both.items()} | padded,
        "recall": {side: partial(recalling, own) for side, own in both.items()},
    }


def race(steps: dict[str, Step], batches: list[list[Any]], machine: Machine) -> dict[str, Any]:
    """Check that the sides agree, and then time them in turn on each batch."""
    with torch.compiler.set_stance("force_eager"):  # Graphs for fp32 would use up Dynamo's limit.
        exact = replace(machine, dtype=torch.float32)
        ours, *others = (step(exact, batches[0]) for step in steps.values())
    for own in others:
        if not (math.isclose(own, ours, rel_tol=1e-4) if isinstance(own, float) else own == ours):
            raise UserError(f"the peer gave {own}, but we gave {ours}")
    times: dict[str, list[float]] = {side: [] for side in steps}
    for batch in [batches[0], *batches]:  # The first pass only warms up.
        for side, step in steps.items():
            began = time.perf_counter()
            step(machine, batch)  # Each step ends by reading a result, which waits for the device.
            times[side].append(time.perf_counter() - began)
    ratios = {side: list(map(truediv, own[1:], times["ours"][1:])) for side, own in times.items()}
    return {side: {"times": times[side][1:], "ratios": ratios[side]} for side in steps}


def measure(args: argparse.Namespace, machine: Machine) -> dict[str, Any]:
    name = "world" if args.random else "2wiki"
    dataset = corpora.load_dataset(name, args.data_dir, sizes=(2000, 1, 1))
    icap = ICap(replace(_parts(args.random, dataset), lengths=AUTHORS_PROMPTS)).to(machine.device)
    examples, steps = dataset.splits["train"], sides(icap, dataset.steps, machine)
    drawn = data.epochs(data.step_pairs(examples), args.batch, "bench", 0, args.repeats)
    batches: Any = {"train": [own for _, own, _ in drawn], "recall": chunks(examples, args.batch)}
    if args.compile:  # Past its limit of graphs, Dynamo would silently run the plain code.
        torch._dynamo.config.fail_on_recompile_limit_hit = True
        train.compile_layers(icap)
        del steps["recall"]  # Decoding is never compiled.
    return {work: race(steps[work], batches[work][: args.repeats], machine) for work in steps}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--json", action="store_true")
    add("--random", choices=list(SHAPES), help="random weights and the world: no download")
    add("--data-dir", type=Path, default=Path("data"))
    add("--batch", type=POSITIVE, default=16)
    add("--repeats", type=POSITIVE, default=5, help="batches to time (default: 5)")
    add("--compile", action="store_true", help="compile our layers, and time only training")
    add("--device")
    add("--dtype", choices=DTYPES)
    args = parser.parse_args(argv)
    with explained(), devices.start(args.device, args.dtype, args.batch, args.compile) as machine:
        result = measure(args, machine)
    lines, gains = [["work", "median s", "our speed-up", "range"]], dict[str, float]()
    for work, side, own in ((w, s, own) for w in result for s, own in result[w].items()):
        seconds, gain = (statistics.median(own[key]) for key in ("times", "ratios"))
        spread = f"{min(own['ratios']):.2f}–{max(own['ratios']):.2f}"
        lines.append([f"{work}, {side}", f"{seconds:.3g}", f"{gain:.2f}×", spread])
        gains |= {f"{work}_vs_{side}": gain} if side != "ours" else {}
    print(json.dumps(result | gains) if args.json else markdown(lines))


if __name__ == "__main__":
    main()
