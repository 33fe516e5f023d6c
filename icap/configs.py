"""A model's config.json in the Hugging Face layout, and saving a BART in that layout."""

from pathlib import Path
from typing import Any

from icap.errors import UserError
from icap.files import read_json, write_json
from icap.hub import find
from icap.tensors import write_tensors
from model import Bart, Config, under_their_names

ARCHITECTURES = {"plm": ("bart",), "reader": ("bart",), "prompter": ("roberta", "bert")}
# These tables map the fields of our `Config` to the keys of Hugging Face's config.json.
BART_FIELDS = {
    "width": "d_model",
    "heads": "encoder_attention_heads",
    "inner": "encoder_ffn_dim",
    "layers": "encoder_layers",
    "decoder_layers": "decoder_layers",
    "init_std": "init_std",
    "bos": "bos_token_id",
    "eos": "eos_token_id",
}
ENCODER_FIELDS = {
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "inner": "intermediate_size",
    "layers": "num_hidden_layers",
    "token_types": "type_vocab_size",
    "eps": "layer_norm_eps",
    "init_std": "initializer_range",
}


def _fixed(config: Config) -> dict[str, Any]:
    """Return the options that `model.py` implements in only one way."""
    if config.kind != "bart":
        return {"hidden_act": "gelu", "position_embedding_type": "absolute"}
    return {
        "activation_function": "gelu",
        "scale_embedding": False,
        "normalize_before": False,
        "decoder_attention_heads": config.heads,
        "decoder_ffn_dim": config.inner,
        "decoder_start_token_id": config.eos,
    }


def load_config(name: str | Path, role: str) -> Config:
    """Read a model's architecture. Its generation options are ignored, as decoding is greedy."""
    theirs, kinds = read_json(find(name, "config.json")), ARCHITECTURES[role]
    kind = theirs.get("model_type", "bert")  # The oldest BERT files name no type.
    if kind not in kinds:
        raise UserError(f"{name} is a {kind} model, but a {' or '.join(kinds)} is needed here")
    theirs.setdefault("layer_norm_eps", 1e-12)
    fields = BART_FIELDS if kind == "bart" else ENCODER_FIELDS
    try:
        config = Config(
            kind=kind,
            vocabulary=theirs["vocab_size"],
            # Only RoBERTa counts its two unused positions.
            positions=theirs["max_position_embeddings"] - (2 if kind == "roberta" else 0),
            **{field: theirs[key] for field, key in fields.items()},
        )
    except KeyError as error:
        raise UserError(f"the config.json of {name} has no {error}") from None
    for key, value in _fixed(config).items():
        if theirs.get(key, value) != value:
            raise UserError(f"{name} has {key} = {theirs[key]}; only {value} is implemented")
    return config


def save_config(config: Config, folder: str | Path) -> None:
    fields = BART_FIELDS if config.kind == "bart" else ENCODER_FIELDS
    theirs = {
        "model_type": config.kind,
        "vocab_size": config.vocabulary,
        "max_position_embeddings": config.positions + (2 if config.kind == "roberta" else 0),
        **{key: getattr(config, field) for field, key in fields.items()},
        **_fixed(config),
    }
    write_json(Path(folder, "config.json"), theirs)
    if config.kind == "bart":  # These make `transformers` generate as `Bart.generate` does.
        generation = dict.fromkeys(["decoder_start_token_id", "eos_token_id"], config.eos)
        generation |= {"pad_token_id": config.eos, "forced_bos_token_id": config.bos}
        generation["max_length"] = config.positions
        write_json(Path(folder, "generation_config.json"), generation)


def save_bart(model: Bart, folder: str | Path) -> None:
    save_config(model.config, folder)
    tensors = {
        key if key == "final_logits_bias" else f"model.{key}": tensor
        for key, tensor in under_their_names(model).items()
    }
    write_tensors(Path(folder, "model.safetensors"), tensors)
