"""Load and save models in the Hugging Face layout. Loading is strict, and runs no code."""

import pickle
import re
from pathlib import Path
from typing import Any, TypeVar

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from errors import UserError, download_remedy
from files import atomic, read_json, write_json
from model import Bart, Config, Encoder

Model = TypeVar("Model", Bart, Encoder)
KINDS = {"plm": ("bart",), "prompter": ("roberta", "bert")}  # the architectures for each role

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
IGNORED = (
    "classification_head.",
    "classifier.",
    "qa_outputs.",
    "lm_head.",
    "cls.",
    "pooler.",
    "embeddings.position_ids",
    "encoder.version",
    "decoder.version",
)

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


def find(name: str | Path, *filenames: str) -> Path:
    """Return the first of these files that the folder or the hub repository has."""
    cause = "the folder has no such file"
    remedy = "Check the name and the connection, or give a folder that holds the model's files."
    for filename in filenames:
        if isinstance(name, Path) or Path(name).is_dir():
            if Path(name, filename).is_file():
                return Path(name, filename)
            continue
        try:
            return Path(hf_hub_download(name, filename))
        except (EntryNotFoundError, HfHubHTTPError, HFValidationError) as error:
            cause = "it is not a folder, and the hub does not have it or cannot be reached"
            remedy = download_remedy(error, remedy)
        except Exception as error:  # The type depends on the hub's HTTP library, which varies.
            usual = "Check the connection and the free space, and run the command again."
            raise UserError(
                f"could not download {filename} of {name}: {error}. {download_remedy(error, usual)}"
            ) from None
    raise UserError(f"no {' or '.join(filenames)} for the model {name}: {cause}. {remedy}")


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


def load_config(name: str | Path, kinds: tuple[str, ...]) -> Config:
    """Read a model's architecture. Its generation options are ignored, as decoding is greedy."""
    theirs = read_json(find(name, "config.json"))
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


def read_tensors(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise UserError(
            f"cannot load {path} ({type(error).__name__}): it is cut short, damaged or holds more "
            "than tensors. Restore it from a copy; a download or a checkpoint can be deleted."
        ) from None


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    with atomic(path) as partial:
        on_host = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        # safetensors makes a file that only its owner can read, so we restore the usual mode.
        partial.unlink(missing_ok=True)
        partial.touch()
        usual = partial.stat().st_mode
        save_file(on_host, partial, metadata={"format": "pt"})
        partial.chmod(usual)


@torch.no_grad()
def copy_tensors(found: dict[str, Tensor], into: dict[str, Tensor], origin: object) -> None:
    """Copy tensors into a model's, converting their type. Names and shapes must match exactly."""
    problems = [f"{key} is missing" for key in into if key not in found]
    for key, tensor in found.items():
        if key not in into:
            problems.append(f"{key} is unknown")
        elif tensor.shape != into[key].shape:
            problems.append(f"{key} has shape {list(tensor.shape)}, not {list(into[key].shape)}")
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise UserError(f"{origin} does not fit the model: {'; '.join(problems[:3])}{more}")
    for key, tensor in into.items():
        tensor.copy_(found[key])


def under_their_names(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's tensors under the names that Hugging Face gives them."""
    renamed = {}
    for key, tensor in model.state_dict().items():
        for ours, theirs in BART_NAMES if isinstance(model, Bart) else ENCODER_NAMES:
            key = key.replace(ours, theirs)
        renamed[key] = tensor
    return renamed


def _read_weights(path: Path, name: str | Path) -> dict[str, Tensor]:
    """Read the tensors of one file, or of all the shards that an index lists."""
    if path.suffix != ".json":
        tensors = read_tensors(path)
        if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
            raise UserError(f"{path} holds more than tensors by name. Save the model's state_dict.")
        return tensors
    if not isinstance(shards := read_json(path).get("weight_map"), dict):
        raise UserError(f"{path} has no weight_map. Restore it.")
    each = (_read_weights(find(name, shard), name) for shard in sorted(set(shards.values())))
    return {key: tensor for tensors in each for key, tensor in tensors.items()}


def load_model(model_class: type[Model], config: Config, name: str | Path) -> Model:
    wholes = ("model.safetensors", "pytorch_model.bin")
    path = find(name, *(whole + index for whole in wholes for index in ("", ".index.json")))
    found: dict[str, Tensor] = {}
    for key, tensor in _read_weights(path, name).items():
        key = re.sub(r"^(model|roberta|bert)\.", "", key)
        key = key.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
        if config.kind == "bart" and key in (*TIED, "shared.weight"):
            first = found.setdefault("shared.weight", tensor)
            if first is not tensor and not torch.equal(first, tensor):
                raise UserError(f"{path} has untied embeddings ({key}), which are not implemented")
        elif not key.startswith(IGNORED):
            found[key] = tensor
    if config.kind == "bart":
        found.setdefault("final_logits_bias", torch.zeros(1, config.vocabulary))
    with torch.device("meta"):  # This skips the random initialisation.
        model = model_class(config)
    copy_tensors(found, under_their_names(model.to_empty(device="cpu")), path)
    return model.eval()


def save_bart(model: Bart, folder: str | Path) -> None:
    save_config(model.config, folder)
    tensors = {
        key if key == "final_logits_bias" else f"model.{key}": tensor
        for key, tensor in under_their_names(model).items()
    }
    write_tensors(Path(folder, "model.safetensors"), tensors)
