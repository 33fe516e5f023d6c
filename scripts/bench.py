"""Time iCAP's training step, recall and search against `transformers`: `python -m scripts.bench`.

Both sides have the same weights and batches, and must give the same loss or text in fp32. The
learning rate is 0, so the optimiser does all its work and the weights stay equal.
"""

import argparse
import copy
import json
import math
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import truediv
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

import data
import train
from icap import corpora, devices
from icap.devices import Machine, chunks, held_in, send
from icap.errors import UserError, explained
from icap.pretrained import TIED, Blueprint, save_config, their_names
from icap.rows import markdown
from icap.search import beam_search
from icap.tokenizer import Tokenizer
from model import Bart, Config, Encoder, Ids
from prompter import ICap, Parts, build_parts, recall
from settings import PAPER, SCRATCH, SMALL, Settings

Step = Callable[[Machine, list[Any]], Any]  # It does one batch, and returns the loss or the text.
AUTHORS_PROMPTS = (30, 30)
AUTHORS_PADDING = (130, 50)
ROBERTA = Config("roberta", 50265, width=768, heads=12, inner=3072, layers=12)
SHAPES = {
    "tiny": Config("bart", 1000, width=32, heads=2, inner=64, layers=1, decoder_layers=1),
    "base": replace(ROBERTA, kind="bart", layers=6, decoder_layers=6),
    "large": Config("bart", 50265, width=1024, heads=16, inner=4096, layers=12, decoder_layers=12),
}


def twin(model: Bart | Encoder) -> Any:
    """Build the `transformers` model with the same weights and frozen parts, without dropout."""
    with tempfile.TemporaryDirectory() as folder:
        save_config(model.config, Path(folder))
        config = transformers.AutoConfig.from_pretrained(folder)
    tensors = {theirs: model.state_dict()[ours] for theirs, ours in their_names(model).items()}
    if isinstance(model, Bart):
        theirs = transformers.BartForConditionalGeneration(config)
        theirs.final_logits_bias.copy_(tensors.pop("final_logits_bias"))
        tied = dict.fromkeys(TIED[:2], model.tokens.weight)
        theirs.model.load_state_dict(tensors | tied)
    else:
        theirs = transformers.AutoModel.from_config(config, add_pooling_layer=False)
        theirs.load_state_dict(tensors)
    theirs.requires_grad_(model.encoder.norm.weight.requires_grad)
    theirs.get_input_embeddings().requires_grad_(model.tokens.weight.requires_grad)
    return theirs.to(model.tokens.weight.device).eval()


def _after_first(x: Tensor, inserted: Any) -> Tensor:
    return torch.cat([x[:, :1], inserted.to(x.dtype), x[:, 1:]], 1)


class _Theirs(nn.Module):
    """A model of `transformers` behind the methods that `ICap` calls on ours."""

    def __init__(self, ours: Bart | Encoder) -> None:
        super().__init__()
        self.model = twin(ours)
        self.config = ours.config
        self.pad_to = (0, 0)  # In training, sources and targets get at least these lengths.

    def inputs(self, rows: Ids, prompts: Any, least: int) -> tuple[Tensor, Tensor]:
        """Pad to the longest row, or to `least` tokens. Return the embeddings and their mask."""
        width = max(least, *map(len, rows))
        ids = send(torch.tensor([row + [1] * (width - len(row)) for row in rows]), prompts.device)
        mask = torch.arange(width) < torch.tensor([len(row) for row in rows])[:, None]
        mask = send(F.pad(mask.long(), (prompts.shape[1], 0), value=1), prompts.device)
        return _after_first(self.model.get_input_embeddings()(ids), prompts), mask


class _TheirEncoder(_Theirs):
    def forward(self, ids: Ids, slots: Tensor) -> Tensor:
        x, mask = self.inputs(ids, slots, self.pad_to[0])
        return self.model(inputs_embeds=x, attention_mask=mask)[0][:, : 1 + slots.shape[1]]


class _TheirBart(_Theirs):
    @property
    def logit_bias(self) -> Tensor:  # A method finds its device by this.
        return self.model.final_logits_bias

    @property
    def tokens(self) -> nn.Embedding:
        return self.model.get_input_embeddings()

    def forward(self, sources: Ids, targets: Ids, prompts: Any) -> Tensor:
        x, mask = self.inputs(sources, prompts.encoder, self.pad_to[0])
        rows = [[self.config.eos, self.config.bos, *target] for target in targets]
        y, _ = self.inputs(rows, prompts.decoder, self.pad_to[1])
        logits = self.model(inputs_embeds=x, attention_mask=mask, decoder_inputs_embeds=y).logits
        first = 1 + prompts.decoder.shape[1]  # This is the position of <s>.
        scored = [
            (i, first + j) for i, target in enumerate(targets) for j in range(len(target) + 1)
        ]
        return logits[send(torch.tensor(scored), x.device).unbind(1)]

    def generate(self, sources: Ids, prompts: Any, limit: int, width: int = 1) -> Ids:
        x, mask = self.inputs(sources, prompts.encoder, 0)
        start = [self.config.eos] + [self.config.bos] * (prompts.decoder.shape[1] + 1)

        # `generate` takes no decoder embeddings, so we swap the prompts in at its first step.
        def swap(module: nn.Module, ids: object, y: Tensor) -> Tensor:
            if y.shape[1] == 1:
                return y
            return _after_first(y[:, [0, -1]], prompts.decoder.repeat_interleave(width, 0))

        self.model.generation_config.forced_eos_token_id = None
        ids = send(torch.tensor([start] * len(sources)), x.device)
        with self.model.model.decoder.embed_tokens.register_forward_hook(swap):
            inputs = {"inputs_embeds": x, "attention_mask": mask, "decoder_input_ids": ids}
            search = {"num_beams": width, "length_penalty": 0.0} if width > 1 else {}
            outputs = self.model.generate(**inputs, max_new_tokens=limit, **search)
        return outputs[:, len(start) :].tolist()


def peer_of(ours: ICap) -> Any:
    """Copy our iCAP, with their two models in place of ours."""
    theirs = {id(ours.plm): _TheirBart(ours.plm), id(ours.prompter): _TheirEncoder(ours.prompter)}
    return copy.deepcopy(ours, memo=theirs)


def _parts(random: str, dataset: data.Dataset) -> Parts:
    shape = SHAPES.get(random)
    if not shape:
        return build_parts(dataset, Settings(plm=SMALL.plm, prompter=PAPER.prompter))
    spare = shape.vocabulary - Tokenizer.from_words(dataset.texts).size
    words = Tokenizer.from_words([*dataset.texts, *(f"spare{i}" for i in range(spare))])
    prompter = replace(shape, kind="roberta") if random == "tiny" else ROBERTA
    return Parts(Bart(shape), words, Settings(), Blueprint(SCRATCH, prompter, words))


def sides(icap: ICap, peer: Any, steps: int) -> dict[str, dict[str, Step]]:
    """For each piece of work, return a step for each side. Ours comes first."""
    optimizers = {model: train.build_optimizer(model, lr=0.0) for model in (icap, peer)}

    def training(model: Any, pad_to: tuple[int, int], machine: Machine, batch: list[Any]) -> Any:
        fp16 = machine.dtype == torch.float16
        peer.plm.pad_to = peer.prompter.pad_to = pad_to
        scaler = torch.GradScaler(machine.device.type, train.FIRST_LOSS_SCALE, enabled=fp16)
        losses = train.backward(model, model, batch, machine, scaler)
        train.update(model, optimizers[model], scaler)
        return losses["loss"].item()

    def limit_for(batch: list[Any]) -> int:
        """An untrained prompter seldom ends a fact, so both stop at the longest gold length."""
        return max(len(icap.tokenizer.encode(fact)) for e in batch for fact in e.facts) + 1

    def recalling(model: Any, machine: Machine, batch: list[Any]) -> Any:
        loop = partial(recall, model, steps=steps, limit=limit_for(batch))
        return [chain.facts for chain in machine.map(loop, [e.question for e in batch])]

    def searching(model: Any, search: Any, machine: Machine, batch: list[Any]) -> Any:
        """Search for the last fact of each chain. Neither side looks for a repeated fact."""
        generate = partial(search, width=SMALL.beams)
        say = partial(model.say, limit=limit_for(batch), generate=generate)
        return [fact for fact, _ in machine.map(say, [(e.question, *e.facts[:-1]) for e in batch])]

    searches = {"ours": partial(beam_search, icap.plm), "peer": peer.plm.generate}
    both = {"ours": icap, "peer": peer}
    padded: dict[str, Step] = {"padded": partial(training, peer, AUTHORS_PADDING)}
    return {
        "train": {side: partial(training, both[side], (0, 0)) for side in both} | padded,
        "recall": {side: partial(recalling, both[side]) for side in both},
        "search": {side: partial(searching, both[side], searches[side]) for side in both},
    }


def race(
    steps: dict[str, Step], batches: list[list[Any]], machine: Machine, frozen: list[Tensor]
) -> dict[str, Any]:
    """Check that the sides agree, and then time them in turn on each batch."""
    with torch.compiler.set_stance("force_eager"):  # Graphs for fp32 would use up Dynamo's limit.
        exact = replace(machine, dtype=torch.float32)
        ours, *others = (step(exact, batches[0]) for step in steps.values())
    for theirs in others:
        is_loss = isinstance(ours, float)
        if not (math.isclose(theirs, ours, rel_tol=1e-4) if is_loss else theirs == ours):
            raise UserError(f"the peer gave {theirs}, but we gave {ours}")
    times: dict[str, list[float]] = {side: [] for side in steps}
    with held_in(machine.dtype, frozen):  # The peer is spared the casts too.
        for batch in [batches[0], *batches]:  # The first pass only warms up.
            for side, step in steps.items():
                began = time.perf_counter()
                step(machine, batch)  # It ends by reading a result, which waits for the device.
                times[side].append(time.perf_counter() - began)
    ratios = {side: list(map(truediv, times[side][1:], times["ours"][1:])) for side in times}
    return {side: {"times": times[side][1:], "ratios": ratios[side]} for side in steps}


def measure(args: argparse.Namespace, machine: Machine) -> dict[str, Any]:
    name = "world" if args.random else "2wiki"
    dataset = corpora.load_dataset(name, args.data_dir, sizes=(2000, 1, 1))
    icap = ICap(replace(_parts(args.random, dataset), lengths=AUTHORS_PROMPTS)).to(machine.device)
    examples = dataset.splits["train"]
    peer = peer_of(icap)
    steps = sides(icap, peer, dataset.steps)
    frozen = icap.frozen_matrices() + peer.frozen_matrices()
    drawn = data.epochs(data.step_pairs(examples), args.batch, "bench", 0, args.repeats)
    batches: Any = {
        "train": [pairs for _, pairs, _ in drawn],
        "recall": chunks(examples, args.batch),
        "search": chunks(examples, args.batch),
    }
    if args.compile:  # Past its limit of graphs, Dynamo would silently run the plain code.
        torch._dynamo.config.fail_on_recompile_limit_hit = True
        train.compile_layers(icap)
        del steps["recall"], steps["search"]  # Decoding is never compiled.
    return {
        work: race(steps[work], batches[work][: args.repeats], machine, frozen) for work in steps
    }


@explained()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--json", action="store_true")
    add("--random", choices=list(SHAPES), help="random weights and the world: no download")
    add("--data-dir", type=Path, default=Path("data"))
    add("--batch", type=train.number(int, 1), default=16)
    add("--repeats", type=train.number(int, 1), default=5, help="batches to time (default: 5)")
    add("--compile", action="store_true", help="compile our layers, and time only training")
    add("--device")
    add("--dtype", help="fp32, bf16 or fp16")
    args = parser.parse_args(argv)
    with devices.start(
        args.device, args.dtype, micro_batch=args.batch, compile=args.compile
    ) as machine:
        result = measure(args, machine)
    lines = [["work", "median s", "our speed-up", "range"]]
    gains = {}
    for work, by_side in result.items():
        for side, measured in by_side.items():
            seconds = statistics.median(measured["times"])
            gain = statistics.median(measured["ratios"])
            spread = f"{min(measured['ratios']):.2f}–{max(measured['ratios']):.2f}"
            lines.append([f"{work}, {side}", f"{seconds:.3g}", f"{gain:.2f}×", spread])
            if side != "ours":
                gains[f"{work}_vs_{side}"] = gain
    print(json.dumps(result | gains) if args.json else markdown(lines))


if __name__ == "__main__":
    main()
