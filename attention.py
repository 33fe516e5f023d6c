"""Inside a step: what the prompter attends to, and which words its prompts lie nearest to."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from model import Attention, attention_weights
from prompter import Chain, ICap, Method


class Word(NamedTuple):
    part: int  # 0 for the question, and j for the j-th fact
    text: str
    weights: list[float]  # There is one for each layer. A layer's sum to 1 over all the words.


@torch.no_grad()
def slot_attention(method: ICap, context: tuple[str, ...]) -> Tensor:
    """Return the slots' mean attention to each position of the input: [layers, T]."""
    # Fused attention never forms the weights, so recompute them from the queries and keys.
    blocks = [block for block in method.prompter.modules() if isinstance(block, Attention)]
    seen: dict[torch.nn.Module, Tensor] = {}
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
    if cloze := method.written_prompt(context):
        step["cloze"] = cloze
    if nearest := nearest_words(method, context):
        step["nearest"] = nearest
    return step
