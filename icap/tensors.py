"""Files of tensors. Reading runs no code, and copying into a model is strict."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from icap.errors import UserError, is_out_of_memory
from icap.files import atomic, read_json
from icap.hub import find


def read_tensors(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A pickle that is cut short can raise almost anything.
        if is_out_of_memory(error) or isinstance(error, PermissionError):
            raise
        raise UserError(
            f"cannot load {path} ({type(error).__name__}): it is cut short, damaged or holds more "
            "than tensors. Restore it from a copy; a download or a checkpoint can be deleted."
        ) from None


def read_weights(name: str | Path) -> dict[str, Tensor]:
    """Read a model's tensors from its one file, or from all the shards that an index lists."""
    wholes = ("model.safetensors", "pytorch_model.bin")
    paths = [find(name, *(whole + index for whole in wholes for index in ("", ".index.json")))]
    if paths[0].suffix == ".json":
        shards = read_json(paths[0]).get("weight_map")
        if not isinstance(shards, dict):
            raise UserError(f"{paths[0]} has no weight_map. Restore it.")
        paths = [find(name, shard) for shard in sorted(set(shards.values()))]
    weights: dict[str, Tensor] = {}
    for path in paths:
        tensors = read_tensors(path)
        if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
            raise UserError(f"{path} holds more than tensors by name. Save the model's state_dict.")
        weights |= tensors
    return weights


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    with atomic(path) as partial:
        on_host = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        save_file(on_host, partial, metadata={"format": "pt"})


@torch.no_grad()
def copy_tensors(stored: dict[str, Tensor], into: dict[str, Tensor], origin: object) -> None:
    """Copy tensors into a model's, converting their type. Names and shapes must match exactly."""
    problems = [f"{key} is missing" for key in into if key not in stored]
    for key, tensor in stored.items():
        if key not in into:
            problems.append(f"{key} is unknown")
        elif tensor.shape != into[key].shape:
            problems.append(f"{key} has shape {list(tensor.shape)}, not {list(into[key].shape)}")
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise UserError(f"{origin} does not fit the model: {'; '.join(problems[:3])}{more}")
    for key, tensor in into.items():
        tensor.copy_(stored[key])
