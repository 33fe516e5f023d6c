"""Models in Hugging Face's files: config.json and weights, from a folder or from the hub."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from huggingface_hub import snapshot_download, try_to_load_from_cache
from torch import Tensor, nn

from icap.errors import OUT_OF_MEMORY, UserError
from icap.files import read_json, write, write_json
from icap.tokenizer import Tokenizer
from model import Bart, Config, Encoder
from settings import SCRATCH

WEIGHTS = ("model.safetensors", "pytorch_model.bin")
KINDS = {"plm": ("bart",), "reader": ("bart",), "prompter": ("roberta", "bert")}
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
# Any value of these keys calls for another architecture, other weights or code of the model's own.
UNSUPPORTED = ("add_cross_attention", "pruned_heads", "quantization_config", "auto_map")
# Each pair rewrites one piece of our name for a parameter into Hugging Face's, in this order.
BART_NAMES = [
    ("tokens.", "shared."),
    ("logit_bias", "final_logits_bias"),
    (".positions.", ".embed_positions."),
    (".norm.", ".layernorm_embedding."),
    (".attention.", ".self_attn."),
    (".attention_norm.", ".self_attn_layer_norm."),
    (".cross.", ".encoder_attn."),
    (".cross_norm.", ".encoder_attn_layer_norm."),
    (".query.", ".q_proj."),
    (".key.", ".k_proj."),
    (".value.", ".v_proj."),
    (".out.", ".out_proj."),
    (".up.", ".fc1."),
    (".down.", ".fc2."),
    (".final_norm.", ".final_layer_norm."),
]
ENCODER_NAMES = [
    ("tokens.", "embeddings.word_embeddings."),
    ("token_types.", "embeddings.token_type_embeddings."),
    ("encoder.positions.", "embeddings.position_embeddings."),
    ("encoder.norm.", "embeddings.LayerNorm."),
    (".layers.", ".layer."),
    (".attention.", ".attention.self."),
    (".self.out.", ".output.dense."),
    (".attention_norm.", ".attention.output.LayerNorm."),
    (".up.", ".intermediate.dense."),
    (".down.", ".output.dense."),
    (".final_norm.", ".output.LayerNorm."),
]
# BART's one embedding table is stored under any of these names, or under several.
TIED = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")
# These keys belong to task heads and bookkeeping. Any other unknown key is an error.
IGNORED = r"(classifi\w+|qa_outputs|lm_head|cls|pooler)\..*|.*\.(version|position_ids)"


@dataclass(frozen=True)
class Blueprint:
    """All that it takes to build a model."""

    name: str  # where its weights are: a folder, a name on the hub, or SCRATCH
    config: Config
    tokenizer: Tokenizer

    def build(self) -> Any:
        model_class = Bart if self.config.kind == "bart" else Encoder
        if self.name == SCRATCH:
            return model_class(self.config)
        with torch.device("meta"):  # This skips the random initialisation.
            model = model_class(self.config)
        load_weights(model.to_empty(device="cpu"), model_folder(self.name))
        return model.eval()

    def save(self, folder: Path) -> None:
        self.tokenizer.save(folder)
        save_config(self.config, folder)


def model_folder(name: str) -> Path:
    """Return the folder of a model's files. From the hub, they all come from one commit.

    That is the commit in the cache if there is one, so a cached model needs no network.
    """
    if Path(name).is_dir():
        return Path(name)
    repository, _, revision = name.partition("@")
    try:
        cached = try_to_load_from_cache(repository, "config.json", revision=revision or None)
        if isinstance(cached, str):
            folder = Path(cached).parent
            revision = folder.name
            if (folder / "tokenizer.json").exists() and any((folder / w).exists() for w in WEIGHTS):
                return folder
        for file in WEIGHTS:  # The last pattern matches the file's shards too.
            files = ["config.json", "*token*.json", "vocab.*", "merges.txt", f"{file}*"]
            files.append(file.replace(".", "-*."))
            folder = Path(
                snapshot_download(repository, revision=revision or None, allow_patterns=files)
            )
            if any(folder.glob(f"{file}*")):
                break
    except Exception as error:  # The hub's errors depend on its release and its HTTP library.
        raise UserError(f"{name} is not a folder, and the hub did not give it: {error}") from None
    return folder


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


def load_config(folder: Path, role: str, dropout: float = 0.0) -> Config:
    """Read a model's architecture. Its dropout and its generation options are ours to choose."""
    path = folder / "config.json"
    # `transformers` takes these values where a file has none. The oldest BERTs name no type.
    theirs = {"model_type": "bert", "layer_norm_eps": 1e-12, "decoder_attention_heads": 16}
    theirs |= read_json(path)
    kind: Any = theirs["model_type"]
    if kind not in KINDS[role]:
        raise UserError(f"{folder} is a {kind} model, but a {' or '.join(KINDS[role])} is needed")
    for key in sorted({*_keys(kind).values()} - {*theirs}):
        raise UserError(f"{path} has no {key}")
    values: Any = {field: theirs[key] for field, key in _keys(kind).items()}
    if kind == "roberta":  # Only RoBERTa counts its two unused positions.
        values["positions"] -= 2
    config = Config(kind, dropout=dropout, **values)
    for key, value in (_fixed(config) | {"is_causal": kind == "bart"}).items():
        if theirs.get(key, value) != value:
            raise UserError(f"{path} has {key} = {theirs[key]}; only {value} is implemented")
    for key in filter(theirs.get, UNSUPPORTED):
        raise UserError(f"{path} has {key}, which is not implemented")
    return config


def save_config(config: Config, folder: Path) -> None:
    theirs = {key: getattr(config, field) for field, key in _keys(config.kind).items()}
    if config.kind == "roberta":
        theirs["max_position_embeddings"] += 2
    write_json(folder / "config.json", {"model_type": config.kind} | theirs | _fixed(config))
    if config.kind == "bart":  # These make `transformers` generate as `Bart.generate` does.
        generation = dict.fromkeys(["decoder_start_token_id", "eos_token_id"], config.eos)
        generation |= {"pad_token_id": config.eos, "forced_bos_token_id": config.bos}
        write_json(folder / "generation_config.json", generation | {"max_length": config.positions})


def their_names(model: nn.Module) -> dict[str, str]:
    """Map Hugging Face's name for each of the model's tensors to ours."""
    names = {}
    for name in model.state_dict():
        renamed = name
        for ours, theirs in BART_NAMES if isinstance(model, Bart) else ENCODER_NAMES:
            renamed = renamed.replace(ours, theirs)
        names[renamed] = name
    return names


def load_weights(model: Bart | Encoder, folder: Path) -> None:
    """Fill the model from a folder's one file of weights, or from the shards of its index."""
    paths = [path for file in WEIGHTS for path in sorted(folder.glob(f"{file}*"))][:1]
    if not paths:
        raise UserError(f"{folder} has no {' or '.join(WEIGHTS)}")
    if paths[0].suffix == ".json":
        paths = [folder / shard for shard in {*read_json(paths[0])["weight_map"].values()}]
    names = their_names(model) | dict.fromkeys(TIED, "tokens.weight")
    weights: dict[str, Tensor] = {}
    for key, tensor in (item for path in paths for item in read_tensors(path).items()):
        key = re.sub(r"^(model|roberta|bert)\.", "", key)
        key = key.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
        if key in names or not re.fullmatch(IGNORED, key):
            first = weights.setdefault(names.get(key, key), tensor)
            if first is not tensor and not torch.equal(first, tensor):
                raise UserError(f"{folder} has untied embeddings ({key}): not implemented")
    if isinstance(model, Bart):
        weights.setdefault("logit_bias", torch.zeros(1, model.config.vocabulary))
    fill(model, weights, folder)


def save_weights(model: Bart, folder: Path) -> None:
    ours = model.state_dict()
    tensors = {f"model.{theirs}": ours[name] for theirs, name in their_names(model).items()}
    tensors["final_logits_bias"] = tensors.pop("model.final_logits_bias")
    write_tensors(folder / WEIGHTS[0], tensors)


def fill(model: nn.Module, tensors: dict[str, Tensor], origin: Path) -> None:
    """Copy tensors into a model, converting their type. Names and shapes must match exactly."""
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:400]
        raise UserError(f"{origin} does not fit the model. {cause}") from None


def read_tensors(path: Path) -> Any:
    """Read a file of tensors. No code in it is run."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A pickle that is cut short can raise almost anything.
        if re.search(f"{OUT_OF_MEMORY}|PermissionError|FileNotFound", repr(error)):
            raise
        raise UserError(f"{path} is cut short, damaged or holds more than tensors") from None


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    # safetensors refuses tensors that share memory, as those of tied layers do, so it gets copies.
    copies = {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    write(path, safetensors.torch.save(copies, metadata={"format": "pt"}))
