"""iCAP on the Hugging Face stack, for the benchmark and the tests. Needs the dev extra."""

import copy
import tempfile
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

from data import Context, Pair
from icap.configs import save_config
from icap.fast_ops import send
from model import Bart, Encoder, Ids, under_their_names
from prompter import ICap

IGNORE = -100  # the label that carries no loss


def twin(model: Bart | Encoder) -> Any:
    """Build the `transformers` model with the same weights and frozen parts, without dropout."""
    with tempfile.TemporaryDirectory() as folder:
        save_config(model.config, folder)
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


def _after_first(x: Tensor, inserted: Tensor) -> Tensor:
    return torch.cat([x[:, :1], inserted.to(x.dtype), x[:, 1:]], 1)


class Peer(nn.Module):
    """A copy of our iCAP. Sequences are padded to the batch's longest, or to `pad_to` tokens."""

    pad_to = (0, 0)  # source, target

    def __init__(self, ours: ICap) -> None:
        super().__init__()
        self.bart, self.prompter = twin(ours.plm), twin(ours.prompter)
        self.tokenizer, self.prompter_tokenizer = ours.tokenizer, ours.prompter_tokenizer
        self.lengths, self.settings, self.fits = ours.lengths, ours.settings, ours.fits
        heads = ours.slots, ours.projection, ours.stopper
        self.slots, self.projection, self.stopper = copy.deepcopy(heads)
        self.bos, self.eos = ours.tokenizer.bos, ours.tokenizer.eos

    def pad(self, rows: Ids, least: int = 0, value: int = 1) -> tuple[Tensor, Tensor]:
        """Return the padded ids and their attention mask."""
        width = max(least, *map(len, rows))
        ids = torch.tensor([row + [value] * (width - len(row)) for row in rows])
        mask = torch.arange(width) < torch.tensor([len(row) for row in rows])[:, None]
        return send(ids, self.bart.device), send(mask.long(), self.bart.device)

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

    def forward(self, pairs: list[Pair]) -> tuple[Tensor, Tensor, None]:
        """Return the two summed losses, as `Method.forward` does."""
        inputs, prompts, stop = self._prompt([pair.context for pair in pairs])
        facts = [self.tokenizer.encode(pair.target) for pair in pairs]
        ids, _ = self.pad([[self.eos, self.bos, *fact] for fact in facts], self.pad_to[1])
        labels, _ = self.pad([[IGNORE, *fact, self.eos] for fact in facts], self.pad_to[1], IGNORE)
        loss = self.bart(
            **inputs,
            decoder_inputs_embeds=_after_first(self.bart.get_input_embeddings()(ids), prompts),
            labels=F.pad(labels, (prompts.shape[1], 0), value=IGNORE),
        ).loss
        last = send(torch.tensor([int(pair.last) for pair in pairs]), stop.device)
        tokens = sum(map(len, facts)) + len(facts)
        return loss * tokens, F.cross_entropy(stop, last, reduction="sum"), None

    @torch.no_grad()
    def say(self, contexts: list[Context], limit: int) -> list[tuple[str, float]]:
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
        return [(self.tokenizer.decode(row), 0.0) for row in outputs[:, len(start) :].tolist()]
