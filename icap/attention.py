"""Inside a step: the PLM's states, what the models attend to, and the words nearest the prompts."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from data import Context
from model import Attention, Layer, Prompts, Stack, attention_weights, embed
from prompter import Method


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
    sources = [method.source(context) for context in method.shown(contexts)]
    outputs = plm.generate(sources, prompts, limit)

    with _watching(plm) as seen:  # Go through the same tokens once more.
        memories = plm.encode(sources, prompts)
        targets = [[plm.config.eos, plm.config.bos, *tokens] for tokens in outputs]
        x, rows, _ = embed(plm.tokens, targets, prompts.decoder)
        plm.decoder(x, rows, sources=memories, prefixes=prompts.decoder_prefix)

    def stacked(stack: Stack, block: str = "") -> Tensor:
        return torch.stack([seen[layer.get_submodule(block)] for layer in stack.layers])

    return Inside(
        facts=list(map(method.tokenizer.decode, outputs)),
        prompts=prompts,
        encoder_mask=embed(plm.tokens, sources, prompts.encoder)[1].real,
        decoder_mask=rows.real,
        encoder_states=stacked(plm.encoder),
        decoder_states=stacked(plm.decoder),
        encoder_attention=stacked(plm.encoder, "attention"),
        decoder_attention=stacked(plm.decoder, "attention"),
        cross_attention=stacked(plm.decoder, "cross"),
    )


@contextmanager
def _watching(model: nn.Module) -> Iterator[dict[nn.Module, Tensor]]:
    """Keep each layer's padded output, and each attention block's weights, while the model runs."""
    seen: dict[nn.Module, Tensor] = {}

    def keep(module: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, rows, *memory = inputs
        if isinstance(module, Attention):  # The fused kernel never forms the weights.
            queries = module.split_heads(rows.pad(module.query(x)))
            weights = attention_weights(queries, memory[0].keys, module.visible(queries, *memory))
            seen[module] = weights * rows.real[:, None, :, None]
        elif len(output) == len(x):  # A last layer may compute only some tokens.
            seen[module] = rows.pad(output)

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, Attention | Layer):
                hooks.enter_context(module.register_forward_hook(keep))
        yield seen


class Word(NamedTuple):
    part: int  # 0 for the question, and j for the j-th fact
    text: str
    weights: list[float]  # There is one for each layer. A layer's sum to 1 over all the words.


@torch.no_grad()
def word_attention(method: Any, context: tuple[str, ...]) -> list[Word]:
    """Return the slots' mean attention to each word, if the prompter reads what iCAP's does."""
    if not len(getattr(method, "slots", ())):
        return []
    tokenizer = method.prompter_tokenizer
    read = []
    hook = method.prompter.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0]))
    with _watching(method.prompter) as seen, hook:
        method.prompt([context])
    if read != [[tokenizer.join(context)]]:
        return []
    layers = torch.cat([weights for block, weights in seen.items() if isinstance(block, Attention)])
    position = 1 + len(method.slots)
    weights = layers[:, :, 1:position].float().mean((1, 2)).cpu()  # [layers, T]
    words: list[tuple[int, str, Tensor]] = []
    for part, text in enumerate(context):
        for word, tokens in tokenizer.words(text):
            words.append((part, word.strip(), weights[:, [position + i for i in tokens]].sum(1)))
        position += len(tokenizer.encode(text)) + len(tokenizer.separator)
    total = torch.stack([weight for _, _, weight in words]).sum(0).clamp_min(1e-30)
    return [Word(part, text, (weight / total).tolist()) for part, text, weight in words]


@torch.no_grad()
def nearest_words(method: Method, context: tuple[str, ...]) -> list[tuple[str, float]]:
    """For each prompt vector, return the PLM's most similar token and the cosine between them.

    Prompts stand in for token embeddings, so this is the nearest thing to reading them. The
    encoder's prompts come first.
    """
    prompts, _ = method.prompt([context])
    sides = [side.flatten(0, -2) for side in (prompts.encoder, prompts.decoder) if side is not None]
    if not sides:
        return []
    table = method.plm.tokens.weight[: method.tokenizer.size]
    cosines, tokens = (F.normalize(torch.cat(sides).float()) @ F.normalize(table).T).max(1)
    return list(zip(map(method.tokenizer.word, tokens.tolist()), cosines.tolist(), strict=True))


def beyond_chance(method: Method, nearest: list[tuple[str, float]]) -> dict[str, float]:
    """Keep the words that a random vector would come so near to less than once in 1,000 times.

    It exceeds a cosine of c with one of V words in D dimensions with a chance below V exp(-Dc²/2).
    """
    least = math.sqrt(2 * math.log(1000 * method.tokenizer.size) / method.plm.config.width)
    return {word: cosine for word, cosine in nearest if cosine > least}
