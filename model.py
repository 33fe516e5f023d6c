"""The paper's two pretrained models: BART is the PLM, and RoBERTa or BERT is the prompter.

Both are ordinary transformers, built from one attention class and one layer class. `Prompts` lists
the places where a prompt can enter BART. `icap/pretrained.py` loads the pretrained weights.

For speed, a batch is *packed*: its sequences stand end to end, so that no linear layer computes
anything for padding. Only attention needs a padded grid, with one row for each sequence.

       packed [N, D]                        padded [B, T, D]
                        --- Rows.pad -->     a1 a2 a3
    a1 a2 a3 b1 c1 c2                        b1 .  .
                        <-- Rows.pack --     c1 c2 .

Shapes: B sequences, T tokens in the longest one, N tokens in all, S keys, L prompt length,
D width, H heads, V vocabulary.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from icap.devices import Linear, fused_is_faster, linear, send
from icap.errors import UserError

Ids = list[list[int]]  # one list of token ids for each sequence
# The PLM's encoder reads its prompts at this index of `<s> text </s>`. -1 puts them after the text.
ENCODER_PROMPTS_AT = 1
SCRATCH_INIT_STD = 0.06  # Narrow models learn faster with this than with the usual 0.02.


@dataclass(frozen=True)
class Config:
    kind: str  # "bart", "roberta" or "bert"
    vocabulary: int
    width: int
    heads: int
    inner: int  # width inside the feed-forward block
    layers: int
    decoder_layers: int = 0
    positions: int = 512  # the longest sequence, prompts included
    token_types: int = 1
    eps: float = 1e-5
    dropout: float = 0.0
    init_std: float = 0.02
    bos: int = 0
    eos: int = 2

    @staticmethod
    def scratch(kind: str, vocabulary: int, width: int, heads: int, layers: int) -> "Config":
        config = Config(kind, vocabulary, width, heads, 4 * width, layers)
        decoder_layers = layers if kind == "bart" else 0
        return replace(config, decoder_layers=decoder_layers, init_std=SCRATCH_INIT_STD)

    @property
    def first_position(self) -> int:
        """BART and RoBERTa leave the first two entries of their position tables unused."""
        return 0 if self.kind == "bert" else 2


@dataclass(frozen=True)
class Prompts:
    """What a prompting method may add to BART. Any part can be absent.

    A part that is the same for every sequence may lack its dimension B, or have B = 1.
    """

    encoder: Tensor | None = None  # [B, L, D], in place of token embeddings
    decoder: Tensor | None = None
    encoder_prefix: Tensor | None = None  # [B, layers, 2, L, D], extra keys and values
    decoder_prefix: Tensor | None = None
    cross_prefix: Tensor | None = None

    @property
    def decoder_start(self) -> int:
        """The position of a target's first token, which follows `</s> prompts <s>`."""
        return 2 if self.decoder is None else 2 + self.decoder.shape[-2]


@dataclass(frozen=True)
class Rows:
    """Records where each of the N packed tokens lies in the padded B x T grid."""

    real: Tensor  # [B, T], False at padding
    cells: Tensor  # [N], each token's index in the flattened grid
    columns: Tensor  # [N], each token's position in its sequence; always on the CPU

    @staticmethod
    def of(lengths: list[int], device: torch.device) -> "Rows":
        real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        cells = real.flatten().nonzero()[:, 0]
        return Rows(send(real, device), send(cells, device), cells % max(lengths))

    def where(self, chosen: Tensor) -> Tensor:
        """Turn a mask over the N tokens into their packed indices, on the device."""
        return send(chosen.nonzero()[:, 0], self.cells.device)

    def pad(self, x: Tensor) -> Tensor:  # [N, D] -> [B, T, D]
        B, T = self.real.shape
        return x.new_zeros(B * T, x.shape[1]).index_put_((self.cells,), x).view(B, T, -1)

    def pack(self, x: Tensor) -> Tensor:  # [B, T, D] -> [N, D]
        return x.flatten(0, 1).index_select(0, self.cells)


class Memory(NamedTuple):
    """The keys and values that an attention block attends to."""

    keys: Tensor  # [B, H, S, D/H]
    values: Tensor
    real: Tensor  # [B, S]
    visible: Tensor | None = None  # [B, T, S], in place of the usual mask


class Cache:
    """The keys and values that one decoder layer has made so far, during generation."""

    def __init__(self, room: int) -> None:
        self.room = room  # how many tokens may follow the first ones
        self.used = 0
        self.visible: Tensor | None = None  # A beam search keeps its beams apart with this mask.

    def extend(self, new: Memory) -> Memory:
        B, H, S, head_width = new.keys.shape
        if self.used == 0:
            self.keys, self.values = new.keys.new_empty(2, B, H, S + self.room, head_width)
        start = self.used
        self.used += S
        self.keys[:, :, start : self.used] = new.keys
        self.values[:, :, start : self.used] = new.values
        keys, values = self.keys[:, :, : self.used], self.values[:, :, : self.used]
        return Memory(keys, values, new.real, self.visible)


def attention_weights(queries: Tensor, keys: Tensor, visible: Tensor) -> Tensor:
    """Return softmax(Q K' / sqrt(D/H)) over the visible keys: [B, H, T, S]."""
    scores = queries @ keys.mT / queries.shape[-1] ** 0.5
    return scores.masked_fill(~visible, -torch.inf).softmax(-1)


class Attention(nn.Module):
    def __init__(self, config: Config, causal: bool = False) -> None:
        super().__init__()
        self.heads = config.heads
        self.dropout = config.dropout
        self.causal = causal
        self.query = Linear(config.width, config.width)
        self.key = Linear(config.width, config.width)
        self.value = Linear(config.width, config.width)
        self.out = Linear(config.width, config.width)

    def split_heads(self, x: Tensor) -> Tensor:  # [B, T, D] -> [B, H, T, D/H]
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def memory(self, x: Tensor, rows: Rows, prefix: Tensor | None) -> Memory:
        keys = rows.pad(self.key(x))
        values = rows.pad(self.value(x))
        real = rows.real
        if prefix is not None:
            extra = prefix.to(keys.dtype).expand(len(keys), -1, -1, -1)  # [B, 2, L, D]
            keys = torch.cat([extra[:, 0], keys], 1)
            values = torch.cat([extra[:, 1], values], 1)
            real = F.pad(real, (extra.shape[2], 0), value=True)
        keys, values = self.split_heads(keys), self.split_heads(values)
        if not torch.is_grad_enabled():  # Decoding would otherwise copy them for every token.
            keys, values = keys.contiguous(), values.contiguous()
        return Memory(keys, values, real)

    def visible(self, queries: Tensor, memory: Memory) -> Tensor:
        """Tell which keys each query may see: no padding and, in a decoder, no later token."""
        if memory.visible is not None:
            return memory.visible[:, None]
        if not self.causal:
            return memory.real[:, None, None, :]
        # The T queries belong to the last T of the S keys. A prefix or a cache comes first.
        # Padding is on the right, so no real token can see it.
        T = queries.shape[2]
        S = memory.keys.shape[2]
        return memory.real.new_ones(T, S).tril(S - T)

    def forward(self, x: Tensor, rows: Rows, memory: Memory) -> Tensor:
        queries = self.split_heads(rows.pad(self.query(x)))
        visible = self.visible(queries, memory)
        dropout = self.dropout if self.training else 0.0
        if fused_is_faster(queries):  # One kernel can do the two lines under `else`.
            mixed = F.scaled_dot_product_attention(queries, *memory[:2], visible, dropout)
        else:
            weights = attention_weights(queries, memory.keys, visible)
            mixed = F.dropout(weights, dropout) @ memory.values
        return self.out(rows.pack(mixed.transpose(1, 2).flatten(2)))


class Layer(nn.Module):
    """Self-attention, cross-attention (in a decoder) and feed-forward, each as norm(x + f(x))."""

    def __init__(self, config: Config, decoder: bool) -> None:
        super().__init__()
        self.attention = Attention(config, causal=decoder)
        self.attention_norm = nn.LayerNorm(config.width, config.eps)
        if decoder:
            self.cross = Attention(config)
            self.cross_norm = nn.LayerNorm(config.width, config.eps)
        self.up = Linear(config.width, config.inner)
        self.down = Linear(config.inner, config.width)
        self.final_norm = nn.LayerNorm(config.width, config.eps)
        self.drop = nn.Dropout(config.dropout)

    def forward(
        self,
        x: Tensor,
        rows: Rows,
        *,
        source: Memory | None,
        prefix: Tensor | None,
        cache: Cache | None,
        keep: Tensor | None,
    ) -> Tensor:
        memory = self.attention.memory(x, rows, prefix)
        if cache is not None:
            memory = cache.extend(memory)
        if keep is not None:  # The other tokens have given their keys and values, and can go.
            x = x.index_select(0, keep)
            rows = replace(rows, cells=rows.cells[keep])
        x = self.attention_norm(x + self.drop(self.attention(x, rows, memory)))
        if source is not None:
            x = self.cross_norm(x + self.drop(self.cross(x, rows, source)))
        return self.final_norm(x + self.drop(self.down(F.gelu(self.up(x)))))


class Stack(nn.Module):
    """An encoder or a decoder, which turns embeddings [N, D] into final states.

    If `keep` lists the tokens whose states the caller needs, the last layer computes only those.
    """

    def __init__(self, config: Config, decoder: bool = False) -> None:
        super().__init__()
        self.first_position = config.first_position
        self.longest = config.positions
        self.positions = nn.Embedding(config.first_position + config.positions, config.width)
        self.norm = nn.LayerNorm(config.width, config.eps)
        self.drop = nn.Dropout(config.dropout)
        depth = config.decoder_layers if decoder else config.layers
        self.layers: Any = nn.ModuleList(Layer(config, decoder) for _ in range(depth))

    def train(self, mode: bool = True) -> "Stack":
        """Switch dropout on or off as usual, but leave it off if the weights are frozen."""
        return super().train(mode and any(weight.requires_grad for weight in self.parameters()))

    def forward(
        self,
        x: Tensor,
        rows: Rows,
        *,
        start: int = 0,
        sources: list[Memory] | None = None,
        prefixes: Tensor | None = None,
        caches: list[Cache] | None = None,
        keep: Tensor | None = None,
    ) -> Tensor:
        length = start + int(rows.columns.max()) + 1
        if length > self.longest:
            raise UserError(f"an input has {length} tokens, but the model reads {self.longest}")
        positions = send(rows.columns + self.first_position + start, x.device)
        x = self.drop(self.norm(x + self.positions(positions)))
        for i, layer in enumerate(self.layers):
            x = layer(
                x,
                rows,
                source=None if sources is None else sources[i],
                prefix=prefix_of(prefixes, i),
                cache=None if caches is None else caches[i],
                keep=keep if i == len(self.layers) - 1 else None,
            )
        return x


def prefix_of(prefixes: Tensor | None, layer: int) -> Tensor | None:
    return None if prefixes is None else prefixes[..., layer, :, :, :]


def embed(
    table: nn.Embedding, ids: Ids, prompts: Tensor | None = None, at: int = 1
) -> tuple[Tensor, Rows, Tensor]:
    """Look up and pack the tokens, with the prompts [B, L, D] at index `at` of each sequence.

    Return the embeddings [N, D], their rows, and a mask [N] that is True at the prompts.
    """
    L = 0 if prompts is None else prompts.shape[-2]
    tokens: list[int] = []
    marks: list[bool] = []
    for row in ids:
        before, after = row[:at], row[at:]
        tokens += before + [0] * L + after  # Any token will do to hold a prompt's place.
        marks += [False] * len(before) + [True] * L + [False] * len(after)
    rows = Rows.of([len(row) + L for row in ids], table.weight.device)
    x = table(send(torch.tensor(tokens), table.weight.device))
    is_prompt = torch.tensor(marks)
    if prompts is not None:
        vectors = prompts.expand(len(ids), -1, -1).flatten(0, 1)
        x = x.index_put((rows.where(is_prompt),), vectors.to(x.dtype))
    return x, rows, is_prompt


def initialise(model: nn.Module, std: float) -> None:
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=std)
        if isinstance(module, nn.Linear):
            nn.init.zeros_(module.bias)


class Encoder(nn.Module):
    """RoBERTa or BERT, which serves as the prompter."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocabulary, config.width)
        self.token_types = nn.Embedding(config.token_types, config.width)
        self.encoder = Stack(config)
        initialise(self, config.init_std)

    def forward(self, ids: Ids, slots: Tensor) -> Tensor:
        """Read `<s> slots text </s>`. Return the states of <s> and the slots: [B, 1 + L, D]."""
        x, rows, is_slot = embed(self.tokens, ids, slots)
        keep = rows.where((rows.columns == 0) | is_slot)
        states = self.encoder(x + self.token_types.weight[0], rows, keep=keep)
        return states.view(len(ids), 1 + slots.shape[1], -1)

    def read(self, ids: Ids) -> Tensor:
        """Read text with no slots. Return every token's state, and zeros for padding: [B, T, D]."""
        x, rows, _ = embed(self.tokens, ids)
        return rows.pad(self.encoder(x + self.token_types.weight[0], rows))


class Bart(nn.Module):
    """The encoder-decoder that serves as the PLM, and as the reader."""

    logit_bias: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocabulary, config.width)  # also the output layer
        self.encoder = Stack(config)
        self.decoder = Stack(config, decoder=True)
        self.register_buffer("logit_bias", torch.zeros(1, config.vocabulary))
        initialise(self, config.init_std)

    def encode(self, sources: Ids, prompts: Prompts) -> list[Memory]:
        """Read `<s> prompts text </s>`. Return what each decoder layer will attend to."""
        x, rows, _ = embed(self.tokens, sources, prompts.encoder, at=ENCODER_PROMPTS_AT)
        x = self.encoder(x, rows, prefixes=prompts.encoder_prefix)
        return [
            layer.cross.memory(x, rows, prefix_of(prompts.cross_prefix, i))
            for i, layer in enumerate(self.decoder.layers)
        ]

    def decode(
        self, targets: Ids, prompts: Prompts, sources: list[Memory], caches: list[Cache] | None
    ) -> Tensor:
        """Read `</s> prompts <s> target`. Return the states from <s> on, packed."""
        ids = [[self.config.eos, self.config.bos, *target] for target in targets]
        x, rows, is_prompt = embed(self.tokens, ids, prompts.decoder)
        keep = rows.where((rows.columns > 0) & ~is_prompt)
        return self.decoder(
            x, rows, sources=sources, prefixes=prompts.decoder_prefix, caches=caches, keep=keep
        )

    def logits(self, states: Tensor) -> Tensor:  # [N, D] -> [N, V]
        return linear(states, self.tokens.weight, self.logit_bias[0])

    def forward(self, sources: Ids, targets: Ids, prompts: Prompts) -> Tensor:
        """Return the logits that predict each `target </s>`, packed: [N, V]."""
        return self.logits(self.decode(targets, prompts, self.encode(sources, prompts), None))

    @torch.no_grad()
    def generate(self, sources: Ids, prompts: Prompts, limit: int) -> Ids:
        """Decode greedily. Return each sequence's tokens before </s>, at most `limit` of them."""
        start = prompts.decoder_start
        limit = min(limit, self.config.positions - start)
        memories = self.encode(sources, prompts)
        caches = [Cache(limit) for _ in self.decoder.layers]
        outputs: Ids = [[] for _ in sources]
        unfinished = list(range(len(sources)))  # These sequences have not written </s> yet.
        states = self.decode(outputs, prompts, memories, caches)
        for step in range(limit):
            likeliest = self.logits(states).max(1).indices  # This is argmax, but faster in bf16.
            for i, token in zip(unfinished, likeliest.tolist(), strict=True):
                if token != self.config.eos:
                    outputs[i].append(token)
            unfinished = [i for i in unfinished if len(outputs[i]) > step]
            if not unfinished or step + 1 == limit:
                break
            # The caches hold the earlier tokens, so the decoder reads only the new one. A finished
            # sequence has none, and so it costs nothing in the linear layers.
            x, rows, _ = embed(self.tokens, [output[step:] for output in outputs])
            states = self.decoder(x, rows, start=start + step, sources=memories, caches=caches)
        return outputs
