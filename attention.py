"""Inside a step: the PLM's states, what the models attend to, and the words nearest the prompts."""

from collections.abc import Collection
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from data import Context
from model import Attention, Layer, Memory, Prompts, Rows, Stack, attention_weights, embed
from prompter import Chain, ICap, Method


class Inside(NamedTuple):
    """One step of recall, as padded tensors. Padding is on the right, and holds zeros.

    The encoder has S positions: `<s> prompts context </s>`. The decoder has T positions:
    `</s> prompts <s> fact`. A prefix adds keys in front of those of an attention matrix.
    """

    facts: list[str]  # what the PLM said for each of the B contexts
    prompts: Prompts
    encoder_mask: Tensor  # [B, S], False at padding
    decoder_mask: Tensor  # [B, T]
    encoder_states: Tensor  # [layers, B, S, D], the output of each layer
    decoder_states: Tensor  # [layers, B, T, D]
    encoder_attention: Tensor  # [layers, B, heads, S, S]
    decoder_attention: Tensor  # [layers, B, heads, T, T]
    cross_attention: Tensor  # [layers, B, heads, T, S]


@torch.no_grad()
def look_inside(method: Method, contexts: list[Context], limit: int) -> Inside:
    """Take one step, as `method.say` does, and return what the PLM was given and computed."""
    plm = method.eval().plm
    prompts, _ = method.prompt(contexts)
    clozes = map(method.written_cloze, contexts)
    sources = [method.source((c,) if c else own) for c, own in zip(clozes, contexts, strict=True)]
    said = plm.generate(sources, prompts, limit)

    # Go through the same tokens once more, with hooks that keep what each layer computes.
    seen: dict[nn.Module, Tensor] = {}

    def keep(module: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        attends = isinstance(module, Attention)
        seen[module] = _padded_weights(module, *inputs) if attends else inputs[1].pad(output)

    with ExitStack() as hooks:
        for module in plm.modules():
            if isinstance(module, Attention | Layer):
                hooks.enter_context(module.register_forward_hook(keep))
        memories = plm.encode(sources, prompts)
        targets = [[plm.config.eos, plm.config.bos, *tokens] for tokens in said]
        x, rows = embed(plm.tokens, targets, prompts.decoder)
        plm.decoder(x, rows, sources=memories, prefixes=prompts.decoder_prefix)

    def stacked(stack: Stack, block: str = "") -> Tensor:
        return torch.stack([seen[layer.get_submodule(block)] for layer in stack.layers])

    return Inside(
        facts=list(map(method.tokenizer.decode, said)),
        prompts=prompts,
        encoder_mask=embed(plm.tokens, sources, prompts.encoder)[1].real,
        decoder_mask=rows.real,
        encoder_states=stacked(plm.encoder),
        decoder_states=stacked(plm.decoder),
        encoder_attention=stacked(plm.encoder, "attention"),
        decoder_attention=stacked(plm.decoder, "attention"),
        cross_attention=stacked(plm.decoder, "cross"),
    )


def _padded_weights(block: Attention, x: Tensor, rows: Rows, memory: Memory) -> Tensor:
    """Recompute a block's attention weights, which the fused kernel never forms."""
    queries = block.split_heads(rows.pad(block.query(x)))
    weights = attention_weights(queries, memory.keys, block.visible(queries, memory))
    return weights * rows.real[:, None, :, None]


class Word(NamedTuple):
    part: int  # 0 for the question, and j for the j-th fact
    text: str
    weights: list[float]  # There is one for each layer. A layer's sum to 1 over all the words.


@torch.no_grad()
def slot_attention(method: ICap, context: tuple[str, ...]) -> Tensor:
    """Return the slots' mean attention to each position of the input: [layers, T]."""
    # Fused attention never forms the weights, so recompute them from the queries and keys.
    blocks = [block for block in method.prompter.modules() if isinstance(block, Attention)]
    seen: dict[nn.Module, Tensor] = {}
    hooks = [
        linear.register_forward_hook(lambda module, _, output: seen.update({module: output}))
        for block in blocks
        for linear in (block.query, block.key)
    ]
    method.prompt([context])
    for hook in hooks:
        hook.remove()
    layers = []
    for block in blocks:
        queries = block.split_heads(seen[block.query][None, 1 : 1 + len(method.slots)].float())
        keys = block.split_heads(seen[block.key][None].float())
        everything = keys.new_ones((), dtype=torch.bool)
        layers.append(attention_weights(queries, keys, everything).mean((0, 1, 2)))
    return torch.stack(layers).cpu()


def word_attention(method: ICap, context: tuple[str, ...]) -> list[Word]:
    """Sum the attention over each word's tokens. Special tokens and the slots are left out."""
    if not len(method.slots):
        return []
    tokenizer, weights = method.prompter_tokenizer, slot_attention(method, context)
    position = 1 + len(method.slots)
    words: list[tuple[int, str, Tensor]] = []
    for part, text in enumerate(context):
        for word, tokens in tokenizer.words(text):
            words.append((part, word, weights[:, [position + i for i in tokens]].sum(1)))
        position += len(tokenizer.encode(text)) + len(tokenizer.separator)
    total = torch.stack([weight for _, _, weight in words]).sum(0).clamp_min(1e-30)
    return [Word(part, text, (weight / total).tolist()) for part, text, weight in words]


def most_attended(words: list[Word], count: int = 4) -> list[str]:
    """Return the words that get the most attention, averaged over the layers."""
    ranked = sorted(words, key=lambda word: -sum(word.weights))
    return list(dict.fromkeys(word.text for word in ranked))[:count]


@torch.no_grad()
def nearest_words(method: Method, context: tuple[str, ...]) -> list[tuple[str, float]]:
    """For each prompt vector, return the PLM's most similar token and the cosine between them.

    Prompts stand in for token embeddings, so this is the nearest thing to reading them. The
    encoder's prompts come first.
    """
    prompts, _ = method.prompt([context])
    sides = [side[0] for side in (prompts.encoder, prompts.decoder) if side is not None]
    if not sides:
        return []
    table = method.plm.tokens.weight[: method.tokenizer.size]
    cosines, tokens = (F.normalize(torch.cat(sides).float()) @ F.normalize(table).T).max(1)
    return list(zip(map(method.tokenizer.word, tokens.tolist()), cosines.tolist(), strict=True))


def closest(nearest: list[tuple[str, float]], count: int = 4) -> str:
    """Format the best matches of `nearest_words` as one line."""
    best: dict[str, float] = {}
    for word, cosine in sorted(nearest, key=lambda pair: -pair[1]):
        best.setdefault(word, cosine)
    return ", ".join(f"{word} ({cosine:.2f})" for word, cosine in list(best.items())[:count])


def describe_step(
    method: Method, question: str, chain: Chain, j: int, taught: Collection[str] = ()
) -> dict[str, Any]:
    """Return the chain's fact j, counted from 0, and what the method can tell of how it came."""
    step: dict[str, Any] = {"fact": chain.facts[j]}
    if taught:
        step["taught"] = chain.facts[j] in taught
    if method.has_stopper and method.settings.stopper_weight > 0 and chain.stops:
        step["stop"] = chain.stops[j]
    context = (question, *chain.facts[: j if chain.stops else 0])  # A single pass has one context.
    if isinstance(method, ICap):
        step["attended"] = most_attended(word_attention(method, context))
    if cloze := method.written_cloze(context):
        step["cloze"] = "<mask>".join(cloze)
    if nearest := nearest_words(method, context):
        step["nearest"] = nearest
    return step
