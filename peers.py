"""The same work on the Hugging Face stack, for `bench.py` and the tests. Needs the dev extra."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

from data import Context, Pair
from fast_ops import send
from model import Bart, Encoder, Ids
from prompter import ICap, Method, PromptTuning
from weights import save_config, under_their_names

IGNORE = -100  # the label that carries no loss


def twin(model: Bart | Encoder) -> Any:
    """Build the `transformers` model with the same weights and frozen parts, without dropout."""
    with tempfile.TemporaryDirectory() as folder:
        save_config(model.config, Path(folder))
        config = transformers.AutoConfig.from_pretrained(folder)
    tensors = under_their_names(model)
    if isinstance(model, Bart):
        theirs = transformers.BartForConditionalGeneration(config)
        theirs.final_logits_bias.copy_(tensors.pop("final_logits_bias"))
        tied = {
            f"{side}.embed_tokens.weight": model.tokens.weight for side in ("encoder", "decoder")
        }
        theirs.model.load_state_dict(tensors | tied)
    else:
        theirs = transformers.AutoModel.from_config(config, add_pooling_layer=False)
        theirs.load_state_dict(tensors)
    theirs.requires_grad_(model.encoder.norm.weight.requires_grad)
    theirs.get_input_embeddings().requires_grad_(model.tokens.weight.requires_grad)
    return theirs.to(model.tokens.weight.device).eval()


class Peer(nn.Module):
    """Plain fine-tuning. Sequences are padded to the batch's longest, or to `pad_to` tokens."""

    pad_to = (0, 0)  # source, target

    def __init__(self, ours: Method) -> None:
        super().__init__()
        self.bart, self.tokenizer = twin(ours.plm), ours.tokenizer
        self.bos, self.eos = ours.tokenizer.bos, ours.tokenizer.eos

    def pad(self, rows: Ids, least: int = 0, value: int = 1) -> tuple[Tensor, Tensor]:
        """Return the padded ids and their attention mask."""
        width = max(least, *map(len, rows))
        ids = torch.tensor([row + [value] * (width - len(row)) for row in rows])
        mask = torch.arange(width) < torch.tensor([len(row) for row in rows])[:, None]
        return send(ids, self.bart.device), send(mask.long(), self.bart.device)

    def targets(self, pairs: list[Pair]) -> tuple[Tensor, Tensor]:
        """Return the decoder's input `</s> <s> fact`, and its labels."""
        facts = [self.tokenizer.encode(pair.target) for pair in pairs]
        ids, _ = self.pad([[self.eos, self.bos, *fact] for fact in facts], self.pad_to[1])
        labels = [[IGNORE, *fact, self.eos] for fact in facts]
        return ids, self.pad(labels, self.pad_to[1], IGNORE)[0]

    def forward(self, pairs: list[Pair]) -> Tensor:
        ids, mask = self.pad([self.tokenizer.join(pair.context) for pair in pairs])
        decoder_ids, labels = self.targets(pairs)
        return self.bart(ids, mask, decoder_input_ids=decoder_ids, labels=labels).loss


class PromptTuningPeer(Peer):
    """`peft` prompts only the encoder, and before <s>. So <s> becomes its first prompt."""

    def __init__(self, ours: PromptTuning) -> None:
        super().__init__(ours)
        vectors = torch.cat([ours.plm.tokens.weight[[self.bos]], ours.vectors])
        config = peft.PromptTuningConfig(
            task_type="SEQ_2_SEQ_LM", num_virtual_tokens=len(vectors), num_transformer_submodules=1
        )
        self.model = peft.get_peft_model(self.bart, config).eval()
        self.model.prompt_encoder["default"].embedding.weight.data.copy_(vectors)

    def forward(self, pairs: list[Pair]) -> Tensor:
        ids, mask = self.pad([self.tokenizer.join(pair.context)[1:] for pair in pairs])
        decoder_ids, labels = self.targets(pairs)
        return self.model(ids, mask, decoder_input_ids=decoder_ids, labels=labels).loss


def _after_first(x: Tensor, inserted: Tensor) -> Tensor:
    return torch.cat([x[:, :1], inserted.to(x.dtype), x[:, 1:]], 1)


class ICapPeer(Peer):
    def __init__(self, ours: ICap) -> None:
        super().__init__(ours)
        self.prompter, self.prompter_tokenizer = twin(ours.prompter), ours.prompter_tokenizer
        self.slots, self.projection, self.stopper = copy.deepcopy(
            (ours.slots, ours.projection, ours.stopper)
        )
        self.lengths, self.stopper_weight = ours.lengths, ours.settings.stopper_weight

    def _inputs(self, model: Any, rows: Ids, prompts: Tensor) -> dict[str, Tensor]:
        ids, mask = self.pad(rows, self.pad_to[0])
        return {
            "inputs_embeds": _after_first(model.get_input_embeddings()(ids), prompts),
            "attention_mask": F.pad(mask, (prompts.shape[1], 0), value=1),
        }

    def _prompt(self, contexts: list[Context]) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """Return BART's encoder inputs, its decoder prompts, and the stopper's logits."""
        rows = [self.prompter_tokenizer.join(context) for context in contexts]
        slots = self.slots.expand(len(rows), -1, -1)
        states = self.prompter(**self._inputs(self.prompter, rows, slots)).last_hidden_state
        prompts = self.projection(states[:, 1 : 1 + len(self.slots)])
        encoder, decoder = prompts.split(self.lengths, 1)
        sources = [self.tokenizer.join(context) for context in contexts]
        return self._inputs(self.bart, sources, encoder), decoder, self.stopper(states[:, 0])

    def forward(self, pairs: list[Pair]) -> Tensor:
        inputs, prompts, stop = self._prompt([pair.context for pair in pairs])
        ids, labels = self.targets(pairs)
        loss = self.bart(
            **inputs,
            decoder_inputs_embeds=_after_first(self.bart.get_input_embeddings()(ids), prompts),
            labels=F.pad(labels, (prompts.shape[1], 0), value=IGNORE),
        ).loss
        last = send(torch.tensor([int(pair.last) for pair in pairs]), stop.device)
        return loss + self.stopper_weight * F.cross_entropy(stop, last)

    @torch.no_grad()
    def say(self, contexts: list[Context], limit: int) -> list[str]:
        inputs, prompts, _ = self._prompt(contexts)
        start = [self.eos] + [self.bos] * (self.lengths[1] + 1)

        # `generate` takes no decoder embeddings, so swap the prompts in at its first step.
        def swap(module: nn.Module, ids: object, x: Tensor) -> Tensor:
            return _after_first(x[:, [0, -1]], prompts) if x.shape[1] > 1 else x

        hook = self.bart.model.decoder.embed_tokens.register_forward_hook(swap)
        self.bart.generation_config.forced_eos_token_id = None
        outputs = self.bart.generate(
            **inputs,
            decoder_input_ids=self.pad([start] * len(contexts))[0],
            max_new_tokens=limit,
            num_beams=1,
            do_sample=False,
        )
        hook.remove()
        return [self.tokenizer.decode(row) for row in outputs[:, len(start) :].tolist()]

    def recall(self, questions: list[str], steps: int, limit: int) -> list[list[str]]:
        contexts: list[Context] = [(question,) for question in questions]
        for _ in range(steps):
            facts = self.say(contexts, limit)
            contexts = [(*context, fact) for context, fact in zip(contexts, facts, strict=True)]
        return [[str(fact) for fact in context[1:]] for context in contexts]
