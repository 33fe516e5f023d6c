"""What the prompter looks at, reduced the way the paper's attention picture is."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from model import Attention, attention_weights
from prompter import Chain, ICap, Method


class Word(NamedTuple):
    part: int  # 0: the question; j: the j-th fact
    text: str
    weights: list[float]  # for each layer; a layer's weights sum to 1 over the words


@torch.no_grad()
def slot_attention(method: ICap, context: tuple[str, ...]) -> Tensor:
    """[layers, T]: the attention paid to each input position, averaged over heads and slots."""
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
    """Special tokens and the slots are dropped, and a word gets the sum over its tokens."""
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
    """By the mean over layers."""
    ranked = sorted(words, key=lambda word: -sum(word.weights))
    return list(dict.fromkeys(word.text for word in ranked))[:count]


def describe_step(method: Method, question: str, chain: Chain, j: int) -> dict[str, Any]:
    """The chain's fact j, counted from 0, and whatever this method can tell about how it came."""
    step: dict[str, Any] = {"fact": chain.facts[j]}
    if method.has_stopper and method.settings.stopper_weight > 0 and chain.stops:
        step["stop"] = chain.stops[j]
    if isinstance(method, ICap):
        step["attended"] = most_attended(word_attention(method, (question, *chain.facts[:j])))
    return step
