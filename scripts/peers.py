"""iCAP on the Hugging Face stack, for the benchmark and the tests. Needs the dev extra."""

import copy
import tempfile
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

from icap.fast_ops import send
from icap.parts import save_config
from model import TIED, Bart, Encoder, Ids, under_their_names
from prompter import ICap


def twin(model: Bart | Encoder) -> Any:
    """Build the `transformers` model with the same weights and frozen parts, without dropout."""
    with tempfile.TemporaryDirectory() as folder:
        save_config(model.config, folder)
        config = transformers.AutoConfig.from_pretrained(folder)
    tensors = under_their_names(model)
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
        self.model, self.config = twin(ours), ours.config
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

    def generate(self, sources: Ids, prompts: Any, limit: int) -> Ids:
        x, mask = self.inputs(sources, prompts.encoder, 0)
        start = [self.config.eos] + [self.config.bos] * (prompts.decoder.shape[1] + 1)

        # `generate` takes no decoder embeddings, so we swap the prompts in at its first step.
        def swap(module: nn.Module, ids: object, y: Tensor) -> Tensor:
            return _after_first(y[:, [0, -1]], prompts.decoder) if y.shape[1] > 1 else y

        self.model.generation_config.forced_eos_token_id = None
        ids = send(torch.tensor([start] * len(sources)), x.device)
        with self.model.model.decoder.embed_tokens.register_forward_hook(swap):
            inputs = {"inputs_embeds": x, "attention_mask": mask, "decoder_input_ids": ids}
            outputs = self.model.generate(**inputs, max_new_tokens=limit, num_beams=1)
        return outputs[:, len(start) :].tolist()


def peer_of(ours: ICap) -> Any:
    """Copy our iCAP, with their two models in place of ours."""
    theirs = {id(ours.plm): _TheirBart(ours.plm), id(ours.prompter): _TheirEncoder(ours.prompter)}
    return copy.deepcopy(ours, memo=theirs)
