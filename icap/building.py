"""Building and saving a model: its config.json, its tokenizer and its weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from data import Dataset
from icap.errors import UserError
from icap.files import read_json, write_json
from icap.hub import find
from icap.tensors import write_tensors
from icap.tokenizer import Tokenizer
from model import Bart, Config, Encoder, load_model, under_their_names
from settings import SCRATCH, Settings

ARCHITECTURES = {"plm": ("bart",), "reader": ("bart",), "prompter": ("roberta", "bert")}
# For each field of our `Config`, these are the keys in BART's config.json and in an encoder's.
FIELDS = {
    "vocabulary": ("vocab_size", "vocab_size"),
    "positions": ("max_position_embeddings", "max_position_embeddings"),
    "width": ("d_model", "hidden_size"),
    "heads": ("encoder_attention_heads", "num_attention_heads"),
    "inner": ("encoder_ffn_dim", "intermediate_size"),
    "layers": ("encoder_layers", "num_hidden_layers"),
    "init_std": ("init_std", "initializer_range"),
    "decoder_layers": ("decoder_layers", None),
    "bos": ("bos_token_id", None),
    "eos": ("eos_token_id", None),
    "token_types": (None, "type_vocab_size"),
    "eps": (None, "layer_norm_eps"),
}


def _keys(kind: str) -> dict[str, str]:
    keys = {field: bart if kind == "bart" else encoder for field, (bart, encoder) in FIELDS.items()}
    return {field: key for field, key in keys.items() if key}


def _fixed(config: Config) -> dict[str, Any]:
    """Return the options that change the states, and that `model.py` has in only one form."""
    if config.kind == "bart":
        return {
            "activation_function": "gelu",
            "scale_embedding": False,
            "normalize_before": False,
            "tie_word_embeddings": True,
            "decoder_attention_heads": config.heads,
            "decoder_ffn_dim": config.inner,
            "decoder_start_token_id": config.eos,
        }
    fixed = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
    if config.kind == "roberta":  # It counts positions from its padding token's id plus one.
        fixed["pad_token_id"] = config.first_position - 1
    return fixed


# Any value of these keys calls for another architecture, other weights or code of the model's own.
_UNSUPPORTED = ("add_cross_attention", "pruned_heads", "quantization_config", "auto_map")
# `transformers` takes these values where a config.json has none.
_THEIR_DEFAULTS = {"layer_norm_eps": 1e-12, "decoder_attention_heads": 16}


def load_config(name: str | Path, role: str) -> Config:
    """Read a model's architecture. Its dropout and its generation options are ours to choose."""
    theirs = _THEIR_DEFAULTS | read_json(find(name, "config.json"))
    kind = theirs.get("model_type", "bert")  # The oldest BERT files name no type.
    if kind not in ARCHITECTURES[role]:
        needed = " or ".join(ARCHITECTURES[role])
        raise UserError(f"{name} is a {kind} model, but a {needed} is needed here")
    for key in _keys(kind).values():
        if key not in theirs:
            raise UserError(f"the config.json of {name} has no {key}")
    if kind == "roberta":  # Only RoBERTa counts its two unused positions.
        theirs["max_position_embeddings"] -= 2
    config = Config(kind, **{field: theirs[key] for field, key in _keys(kind).items()})
    for key, value in (_fixed(config) | {"is_causal": kind == "bart"}).items():
        if theirs.get(key, value) != value:
            raise UserError(f"{name} has {key} = {theirs[key]}; only {value} is implemented")
    for key in _UNSUPPORTED:
        if theirs.get(key):
            raise UserError(f"the config.json of {name} has {key}, which is not implemented")
    return config


def save_config(config: Config, folder: str | Path) -> None:
    theirs = {key: getattr(config, field) for field, key in _keys(config.kind).items()}
    if config.kind == "roberta":
        theirs["max_position_embeddings"] += 2
    write_json(Path(folder, "config.json"), {"model_type": config.kind} | theirs | _fixed(config))
    if config.kind == "bart":  # These make `transformers` generate as `Bart.generate` does.
        generation = dict.fromkeys(["decoder_start_token_id", "eos_token_id"], config.eos)
        generation |= {"pad_token_id": config.eos, "forced_bos_token_id": config.bos}
        generation["max_length"] = config.positions
        write_json(Path(folder, "generation_config.json"), generation)


def save_bart(model: Bart, folder: str | Path) -> None:
    save_config(model.config, folder)
    tensors = {f"model.{key}": tensor for key, tensor in under_their_names(model).items()}
    tensors["final_logits_bias"] = tensors.pop("model.final_logits_bias")
    write_tensors(Path(folder, "model.safetensors"), tensors)


def new_prompter(dataset: Dataset, settings: Settings) -> tuple[Encoder, Tokenizer]:
    config, tokenizer = describe("prompter", settings.prompter, dataset, settings)
    return build_prompter(settings.prompter, config, settings), tokenizer


def describe(
    role: str, name: str, dataset: Dataset, settings: Settings
) -> tuple[Config, Tokenizer]:
    """Return the shape and the tokenizer of the model `name`. `role` is "plm" or "prompter"."""
    if name == SCRATCH:
        tokenizer = Tokenizer.from_words(dataset.texts)
        shape = (settings.width, settings.heads, settings.layers)
        return Config.scratch(ARCHITECTURES[role][0], tokenizer.size, *shape), tokenizer
    config = load_config(name, role)
    tokenizer = Tokenizer.load(name)
    if settings.prefix_space:
        tokenizer.add_prefix_space()
    if role == "plm":
        # The PLM generates text, so it must spell names as the dataset does, and its start and
        # end tokens must be the tokenizer's.
        tokenizer.learn_spellings([*dataset.texts, *dataset.names])
        config = replace(config, bos=tokenizer.bos, eos=tokenizer.eos)
    return config, tokenizer


def build_bart(name: str | Path, config: Config, settings: Settings) -> Bart:
    config = replace(config, dropout=settings.dropout)
    return Bart(config) if name == SCRATCH else load_model(Bart, config, name)


def build_prompter(name: str, config: Config, settings: Settings) -> Encoder:
    config = replace(config, dropout=settings.dropout)
    random = name == SCRATCH or settings.random_prompter
    return Encoder(config) if random else load_model(Encoder, config, name)
